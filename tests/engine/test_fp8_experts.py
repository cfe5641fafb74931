"""Whole steps of a mixture of experts with train.precision=fp8."""

from collections import Counter

import pytest
import torch

from megatrain_cli.models.ops.fp8 import weights
from megatrain_cli.train.trainer import Trainer
from tests.support import families
from tests.support.oracle import load_plainly, train_plainly
from tests.support.peft_oracle import train_lora
from tests.support.quantized_models import save_quantized
from tests.support.tiny import edit_config, optimizer_keys, random_rows, train

pytestmark = pytest.mark.slow

ROWS = random_rows(4, shortest=24)
# With so large an eps, an update is close to linear in the gradient.
OPTIMIZER = {"lr": 1e-2, "eps": 1.0, "weight_decay": 0.0, "max_grad_norm": None}
SETTINGS = optimizer_keys(OPTIMIZER) | {"train.precision": "fp8", "resources.micro_batch_tokens": 48}


def cosine(first, second):
    return torch.cosine_similarity(*(torch.cat([part.flatten() for part in parts]) for parts in (first, second)), 0)


@pytest.fixture(autouse=True)
def only_the_experts(monkeypatch):
    """On such weights, the rounding of attention's projections would drown the experts'."""
    monkeypatch.setattr(weights, "_linears_in_fp8", lambda *_: ())


def test_whole_or_in_groups_each_stack_is_cast_once_a_visit_and_learns_as_in_fp32(tmp_path, monkeypatch):
    model = families.save("gpt_oss", tmp_path / "model")
    edit_config(model, num_experts_per_tok=12)  # all of them, so that no rounding changes a choice
    start = load_plainly(model).state_dict()
    exact = train_plainly(model, [ROWS], **OPTIMIZER)
    cast_stack, train_step = weights.cast_stack, Trainer.train_step
    casts = Counter()

    def counting(stack, into, *others):
        casts[len(stack)] += into.transposed is not None
        cast_stack(stack, into, *others)

    def from_zero(trainer, step):
        casts.clear()
        train_step(trainer, step)

    monkeypatch.setattr(weights, "cast_stack", counting)
    monkeypatch.setattr(Trainer, "train_step", from_zero)
    for group, in_backward in (0, {12: 6}), (5, {5: 12, 2: 6}):  # of two stacks in three layers
        outcome = train(tmp_path / str(group), model, ROWS, SETTINGS, experts_in_group=group)
        assert casts == in_backward
        for stack in ("gate_up_proj", "down_proj", "gate_up_proj_bias", "router.weight"):
            names = [name for name in start if name.endswith(stack)]
            updates = ([run.weights[name] - start[name] for name in names] for run in (outcome, exact))
            assert 0.98 < cosine(*updates) < 0.998, "in bf16 it is 0.999"


def test_adapters_on_quantised_experts_learn_as_in_bf16(tmp_path):
    model, _ = save_quantized("mxfp4", tmp_path)
    runs = [train_lora(tmp_path / name, model, ROWS, SETTINGS | {"train.precision": name}) for name in ("fp8", "bf16")]
    names = [name for name in runs[0].start if "experts" in name]
    updates = ([run.outcome.weights[name] - run.start[name] for name in names] for run in runs)
    assert 0.9 < cosine(*updates) < 0.999
