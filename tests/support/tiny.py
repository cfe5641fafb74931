"""Tiny random models and data, and a way to train them through the product."""

import json
import random
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from megatrain_cli.core.placement import TeacherPlacement
from megatrain_cli.plan.placing import plan_of
from megatrain_cli.plan.planner import make_plan
from megatrain_cli.recipe.load import load_recipe
from megatrain_cli.setup import planning
from megatrain_cli.train.run import run_training
from tests.support import warm
from tests.support.oracle import Outcome, load_plainly
from tests.support.paths import CHECKOUT

VOCABULARY = 97
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 56,
    "num_hidden_layers": 5,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
    "pad_token_id": 3,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
WINDOWED = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 2}
QUIRKS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 6, "head_dim": 16},
    "ministral": {"sliding_window": 6, "head_dim": 8},
    "qwen2": WINDOWED,
    "qwen3": {**WINDOWED, "head_dim": 16},
}
# A large eps keeps AdamW from turning the rounding in a near-zero gradient into a full step.
OPTIMIZER = {"lr": 1e-2, "eps": 1e-4, "weight_decay": 0.1, "max_grad_norm": 0.5}


def save_model(folder, family="llama", *, dtype=torch.float32, shard_size="5GB", **changes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **(SHAPE | QUIRKS[family] | changes)))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:  # as built, norms are all ones and biases all zeros, which hides mix-ups
                weight += 0.1 * torch.randn_like(weight)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def tensors_in(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def edit_tensors(model, edit):
    edited = tensors_in(model)
    edit(edited)
    save_file(edited, model / "model.safetensors")


def edit_config(model, **changes):
    (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | changes))


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def flip_bit(path, bit):
    content = bytearray(path.read_bytes())
    content[bit // 8] ^= 1 << bit % 8
    path.write_bytes(content)


def random_rows(count, shortest=2, longest=24, seed=0, vocabulary=VOCABULARY):
    """Unequal rows, each with a prompt and some later gaps that are not trained."""
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        ids = [rng.randrange(vocabulary) for _ in range(rng.randint(shortest, longest))]
        prompt = rng.randrange(len(ids))
        labels = [-100 if index < prompt or rng.random() < 0.1 else token for index, token in enumerate(ids)]
        rows.append({"input_ids": ids, "labels": [*labels[:-1], ids[-1]]})
    return rows


def in_steps(rows, size):
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def write_recipe(folder, model, rows, settings=None):
    """`settings` has dotted keys."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    dotted = {
        "model.path": str(model),
        "data.path": str(folder / "rows.jsonl"),
        "data.shuffle": False,
        "train.batch_size": 4,
        "train.precision": "fp32",
        "resources.device": "cpu",
        "resources.compile": False,
        "output.dir": str(folder / "run"),
        "output.dtype": "fp32",
        "output.checkpoint_every": None,
        **optimizer_keys(OPTIMIZER),
        **(settings or {}),
    }
    sections = {}
    for key, value in dotted.items():
        section, name = key.split(".")
        sections.setdefault(section, {})[name] = value
    (folder / "recipe.yaml").write_text(json.dumps(sections))
    return folder / "recipe.yaml"


def optimizer_keys(optimizer):
    return {f"optimizer.{name}": value for name, value in optimizer.items()}


def force_placement(patch, teacher=None, **choices):
    """Left to itself, the planner would keep all of a tiny model on a GPU, and stream nothing."""
    choices = {"resident_layers": 0, "resident_embedding": False, "resident_head": False, "kept_layers": 0} | choices
    choices = {"keeps_attention": True, "layers_kept_on_host": 0, "resident_adapters": False} | choices

    def forced(job, budgets, rates=None):
        of_teacher = job.teacher and TeacherPlacement(**teacher or {})
        return plan_of(job, budgets, replace(make_plan(job, budgets, rates).placement, teacher=of_teacher, **choices))

    patch.setattr(planning, "make_plan", forced)


def train(folder, model, rows, settings=None, *, events=None, saved_on_host=0, **placement):
    """In this process, which saves the seconds that importing torch takes."""
    recipe = load_recipe(str(write_recipe(folder, model, rows, settings)), [])
    with pytest.MonkeyPatch.context() as patch:
        force_placement(patch, **placement, **{"layers_saved_on_host": saved_on_host} if saved_on_host else {})
        run_training(recipe, (events if events is not None else []).append)
    return read_outcome(folder / "run")


def read_metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def read_outcome(run):
    model, loading = load_plainly(run / "model", dtype="auto", output_loading_info=True)
    assert not loading["missing_keys"] and not loading["mismatched_keys"]
    columns = ([line[name] for line in read_metrics(run)] for name in ("loss", "grad_norm", "lr"))
    return Outcome(*columns, {name: weight.detach() for name, weight in model.named_parameters()})


def assert_matches(outcome, oracle, norm_tolerance=2e-5):
    assert outcome.losses == pytest.approx(oracle.losses, rel=1e-5)
    assert outcome.norms == pytest.approx(oracle.norms, rel=norm_tolerance)
    assert outcome.rates == pytest.approx(oracle.rates, rel=1e-12)
    # A step moves a weight by up to 1e-2. Near a gradient of zero, lr / eps magnifies its rounding a hundred times.
    torch.testing.assert_close(outcome.weights, oracle.weights, rtol=0, atol=3e-5)


def assert_identical(outcome, other):
    assert (outcome.losses, outcome.norms) == (other.losses, other.norms)
    torch.testing.assert_close(outcome.weights, other.weights, rtol=0, atol=0)


def megatrain_command(*arguments, prelude=None):
    """`prelude` is Python that runs first, to plant a fault."""
    start = ["-c", f"{prelude}\nfrom megatrain_cli.cli.app import main; main()"] if prelude else ["-m", "megatrain_cli"]
    return [sys.executable, *start, *map(str, arguments)]


def megatrain(*arguments, prelude=None, **options):
    command = megatrain_command(*arguments, prelude=prelude)
    return warm.run(command, capture_output=True, text=True, cwd=CHECKOUT, **options)
