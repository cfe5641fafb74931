"""What to suggest for a key that a recipe cannot have. A key that only looks alike is never suggested."""

import difflib
import re
from collections.abc import Iterable

from megatrain_cli.recipe.schema import KEYS, SECTIONS

# What transformers, TRL, axolotl and LLaMA-Factory call our keys, and what people guess. A dotted name counts only in
# its section.
_OTHER_NAMES = {
    "model.path": "base_model model_name model_name_or_path pretrained_model_name_or_path model.name model.id",
    "model.revision": "model_revision revision_of_model",
    "model.overrides": "overrides_of_model_config model_config",
    "model.add_tokens": "add_special_tokens additional_special_tokens new_special_tokens",
    "model.attention": "attn_implementation",
    "lora.rank": "lora_r lora_rank lora.r",
    "lora.alpha": "lora_alpha",
    "lora.dropout": "lora_dropout",
    "lora.targets": "lora_target lora_target_modules lora_target_parameters target_modules target_parameters",
    "lora.also_train": "additional_target lora_modules_to_save modules_to_save",
    "data.path": "dataset datasets dataset_name data_files train_file data.name data.file data.dir dataset_mixer",
    "data.chat_template": "chat_template_jinja chat_template_path",
    "data.template_arguments": "chat_template_kwargs",
    "data.max_length": "cutoff_len max_len max_seq_len max_seq_length model_max_length sequence_len",
    "data.too_long": "excess_length_strategy",
    "data.packing": "neat_packing sample_packing",
    "data.shuffle": "shuffle_dataset",
    "data.eval_path": "eval_dataset test_datasets validation_file",
    "data.eval_fraction": "val_set_size val_size test_split_size",
    "objective.name": "rl stage",
    "objective.beta": "dpo_beta pref_beta rl_beta",
    "objective.rewards": "reward_funcs reward_weights",
    "objective.group_size": "num_generations",
    "objective.max_new_tokens": "max_completion_length",
    "objective.mask_cut_off": "mask_truncated_completions",
    "objective.teacher": "teacher_model teacher_model_name_or_path",
    "objective.teacher_revision": "teacher_model_revision",
    "objective.updates": "steps_per_generation",
    "objective.clip_ratio": "clip_ratio_low objective.epsilon",
    "objective.clip_ratio_high": "epsilon_high",
    "train.batch_size": "global_batch_size",
    "train.epochs": "num_epochs num_train_epochs",
    "train.max_steps": "num_steps train.steps",
    "train.eval_every": "eval_steps",
    "train.patience": "early_stopping_patience early_stopping_steps",
    "optimizer.lr": "learning_rate max_lr",
    "optimizer.eps": "adam_epsilon optimizer.epsilon",
    "optimizer.schedule": "lr_scheduler lr_scheduler_type scheduler",
    "resources.compile": "torch_compile",
    "output.dir": "output_dir output.path",
    "output.checkpoint_every": "save_steps",
    "output.keep": "save_total_limit",
    "output.loggers": "report_to",
}
# Their keys whose job is done here in another way, so that the value cannot be copied.
_OTHER_WAYS = {
    "train.batch_size counts a whole step's examples, on all GPUs. The step is split up to fit by itself.": (
        "gradient_accumulation_steps micro_batch_size per_device_train_batch_size"
    ),
    "optimizer.betas takes both, as in [0.9, 0.999].": "adam_beta1 adam_beta2 beta1 beta2",
    "train.precision is that of the arithmetic, and output.dtype that of the export.": "bf16 dtype fp16 torch_dtype",
    "output.checkpoint_every takes a number of steps, epoch, or a time.": "save_strategy saves_per_epoch",
    "train.eval_every takes a number of steps, or epoch.": "eval_strategy evals_per_epoch evaluation_strategy",
    "data.train_on says what a chat trains.": (
        "assistant_only_loss completion_only_loss mask_history train_on_inputs train_on_prompt"
    ),
    "lora.rank turns LoRA on, for every linear layer.": "adapter finetuning_type lora_target_linear use_peft",
    "optimizer.min_lr takes the last rate itself, not a share of the peak.": "cosine_min_lr_ratio min_lr_rate",
    "data.chat_template takes chatml, a Jinja file, or a model whose template to borrow.": "template",
    "data.path takes entries such as {path: FILE, max_rows: 1000}.": "max_samples num_samples",
    "data.path takes entries such as {path: org/name, name: SUBSET, split: train}.": (
        "dataset_config dataset_train_split"
    ),
    "data.columns maps our names to the data's, as in {text: body}.": "dataset_text_field field_messages",
    "data.shuffle=false keeps the rows in order.": "curriculum_sampling disable_shuffling",
    "model.path takes an adapter's folder too.": "adapter_name_or_path lora_model_dir",
    "model.init=random starts from random weights.": "reinit_weights train_from_scratch",
    "model.freeze lists the weights that do not train.": "freeze_trainable_layers unfrozen_parameters",
    "output.loggers lists the trackers, such as [wandb].": "use_tensorboard use_wandb wandb_project",
    "It is not needed: the planner fits the run into memory, and chooses the kernels.": (
        "activation_offloading deepspeed flash_attention flash_attn fsdp fsdp_config gradient_checkpointing "
        "load_in_4bit load_in_8bit quantization_bit use_liger_kernel"
    ),
    "Every step is logged.": "logging_steps",
    "The same command resumes a run.": "auto_resume_from_checkpoints resume_from_checkpoint",
}
_HINTS = {name: f"Did you mean {key}?" for key, names in _OTHER_NAMES.items() for name in names.split()}
_HINTS |= {name: hint for hint, names in _OTHER_WAYS.items() for name in names.split()}

# These take their meaning from their section: data.revision is not a misplaced model.revision.
_GENERAL_NAMES = ("allow", "alpha", "dir", "dropout", "dtype", "format", "init", "keep", "name", "path", "revision")


def key_hint(typed: str) -> str:
    """A sentence about a key that is misspelt, misplaced or another trainer's. Empty if its meaning is not known."""
    heading, _, name = typed.lower().replace("-", "_").rpartition(".")
    # A heading may be `optimiser` or `training`.
    section = respelt(heading, SECTIONS) or next((title for title in SECTIONS if heading.startswith(title[:5])), None)
    if heading and section is None:  # the batch_size under `eval` is not the training's
        return ""
    if f"{section}.{name}" in KEYS:
        return f"Did you mean {section}.{name}?"
    if hint := _HINTS.get(f"{section}.{name}") or _HINTS.get(name):
        return hint
    nearby = {} if section else {title: [title] for title in SECTIONS}
    elsewhere: dict[str, list[str]] = {}
    for key in KEYS:
        key_section, _, key_name = key.partition(".")
        if key_section == section:
            nearby[key_name] = [key]
        elif key_name not in _GENERAL_NAMES or (section is None and key_name != "name"):
            elsewhere.setdefault(key_name, []).append(key)
    for candidates in (nearby, elsewhere):
        if meant := respelt(name, candidates):
            return f"Did you mean {' or '.join(candidates[meant])}?"
    other_name = respelt(name, _HINTS)
    return _HINTS[other_name] if other_name else ""


def respelt(typed: str, names: Iterable[str]) -> str | None:
    """The name of which `typed` is a slip of the keyboard. One with another word in it, or one more, is not that."""
    alike = [name for name in names if _has_the_same_words(typed, name)]
    return next(iter(difflib.get_close_matches(typed, alike, n=1, cutoff=0.75)), None)


def _has_the_same_words(typed: str, name: str) -> bool:
    if typed.replace("_", "") == name.replace("_", ""):
        return True
    typed_words = re.split("[_.]", typed)
    words = re.split("[_.]", name)
    return len(typed_words) == len(words) and all(map(_is_slip, typed_words, words))


def _is_slip(typed: str, word: str) -> bool:
    if typed[:1] != word[:1] or abs(len(typed) - len(word)) > 1 or re.findall(r"\d", typed) != re.findall(r"\d", word):
        return False
    return sorted(typed) == sorted(word) or difflib.SequenceMatcher(None, typed, word).ratio() >= 0.75
