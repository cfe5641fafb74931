"""What is suggested for a key that a recipe cannot have."""

import dataclasses
import random
import re

import pytest
from transformers import TrainingArguments

from megatrain_cli.errors import InputError
from megatrain_cli.recipe.hints import key_hint
from megatrain_cli.recipe.schema import KEYS, SECTIONS
from tests.engine.test_freeze import layout_of

# Of transformers' TrainingArguments, those that have a counterpart here. No other may get a hint.
COUNTERPARTS = {
    "adam_beta1": "optimizer.betas",
    "adam_beta2": "optimizer.betas",
    "adam_epsilon": "optimizer.eps",
    "bf16": "train.precision",
    "eval_steps": "train.eval_every",
    "eval_strategy": "train.eval_every",
    "fp16": "train.precision",
    "gradient_accumulation_steps": "train.batch_size",
    "learning_rate": "optimizer.lr",
    "lr_scheduler_type": "optimizer.schedule",
    "max_grad_norm": "optimizer.max_grad_norm",
    "max_steps": "train.max_steps",
    "num_train_epochs": "train.epochs",
    "output_dir": "output.dir",
    "per_device_train_batch_size": "train.batch_size",
    "report_to": "output.loggers",
    "save_steps": "output.checkpoint_every",
    "save_strategy": "output.checkpoint_every",
    "save_total_limit": "output.keep",
    "seed": "train.seed",
    "torch_compile": "resources.compile",
    "warmup_ratio": "optimizer.warmup_ratio",
    "warmup_steps": "optimizer.warmup_steps",
    "weight_decay": "optimizer.weight_decay",
}
# Keys of TRL, axolotl and LLaMA-Factory that look like one of ours, and mean something else.
LOOK_ALIKES = """
    adam_epsilon2 dataset_dir deepspeed delta device_map eos_token eval_batch_size eval_max_new_tokens export_dir
    flash_attention gc_steps generation_batch_size hub_token max_memory max_prompt_length min_new_tokens
    pad_token ppo_epochs ref_model reward_model run_name special_tokens
    train_on_eos weight_dtype world_size
"""


def suggested(typed):
    found = re.search(r"[a-z]+\.[a-z_]+", key_hint(typed))
    return found and found[0]


def test_another_trainers_key_leads_to_its_counterpart_or_nowhere():
    names = [field.name for field in dataclasses.fields(TrainingArguments)] + LOOK_ALIKES.split()
    for heading in ("", *(f"{section}." for section in SECTIONS)):
        assert {name: suggested(heading + name) for name in names} == {name: COUNTERPARTS.get(name) for name in names}


@pytest.mark.parametrize(
    ("typed", "key"),
    [
        ("train.micro_batch_size", "train.batch_size"),
        ("val_set_size", "data.eval_fraction"),
        ("cutoff_len", "data.max_length"),
        ("template", "data.chat_template"),
        ("data.max_samples", "data.path"),
        ("train.cosine_min_lr_ratio", "optimizer.min_lr"),
        ("early_stopping_patience", "train.patience"),
        ("chat_template_kwargs", "data.template_arguments"),
        ("optimizer.beta", "optimizer.betas"),
        ("train.beta", "objective.beta"),
        ("training.Learning-Rat", "optimizer.lr"),
        ("model.name", "model.path"),
        ("model.dtype", "train.precision"),
        ("data.revision", None),
        ("wandb.name", None),
        ("eval.batch_size", None),
    ],
)
def test_a_key_is_read_in_its_section(typed, key):
    assert suggested(typed) == key


def test_a_slip_in_any_key_is_still_found():
    rng = random.Random(0)
    for key in KEYS:
        section, name = key.split(".")
        at = rng.choice([index for index in range(1, len(name)) if name[index] != "_"])
        assert suggested(f"{section}.{name[:at]}{name[at]}{name[at:]}") == key


def test_a_freeze_pattern_that_is_like_no_name_gets_no_hint():
    with pytest.raises(InputError, match=r"matches no parameter\. A pattern"):
        layout_of(["*vision*"])
