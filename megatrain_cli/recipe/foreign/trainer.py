"""What the three trainers take over from transformers' Trainer: the batch, the optimizer, evaluation and saving."""

import json
import math
from contextlib import suppress
from pathlib import Path

from megatrain_cli.recipe.foreign import keys
from megatrain_cli.recipe.foreign.config import NO_KEYS, Config
from megatrain_cli.recipe.values import parse_flag

_ADAMW = ("adamw", "adamw_hf", "adamw_torch", "adamw_torch_fused", "adamw_apex_fused", "paged_adamw_32bit")
_SMALL_ADAMW = (
    *("adamw_8bit", "adamw_bnb_8bit", "adamw_torch_4bit", "adamw_torch_8bit", "paged_adamw_8bit"),
    *("ao_adamw_4bit", "ao_adamw_8bit", "ao_adamw_fp8"),
)
_SCHEDULES = {
    "linear": "linear",
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
    "constant": "constant",
    "constant_with_warmup": "constant",
    "warmup_stable_decay": "wsd",
}


def read_model(config: Config, key: str, revision_key: str, adapter_key: str | None = None) -> None:
    """The model, or the adapter that the run starts from and its base."""
    translation = config.translation
    translation.model_path = config.text(key)
    if (revision := config.text(revision_key)) != "main":
        translation.model_revision = revision
    adapters = config.names(adapter_key, ",") if adapter_key else []
    if translation.model_path is None:
        config.refuse(key, "the config names no model", instead="model.path")
    elif adapter_key and adapters:
        if len(adapters) > 1 or translation.model_revision or config.flag("create_new_adapter"):
            config.refuse(adapter_key, "a run goes on with one adapter as it is. `megatrain convert` merges it first")
        config.draft.set("model.path", adapters[0], adapter_key)
        config.draft.set("model.base", translation.model_path, key)
    else:
        config.draft.set("model.path", translation.model_path)
        if translation.model_revision is not None:
            config.draft.set("model.revision", translation.model_revision)
    if config.flag("trust_remote_code"):
        config.draft.set("model.trust_remote_code", True)


def read_balancing(config: Config, key: str, objective: str, *, is_on_by_default: bool = False) -> None:
    """The weight of the experts' balancing loss. Where it is on by default, it has the weight in the model's config."""
    translation = config.translation
    weight = config.number(key)
    if weight is None and not is_on_by_default:
        return
    model = translation.model
    if weight is None:
        if objective != "sft" and model is not None and model.balancing_weight:
            translation.note(f"{objective.upper()} has no balancing loss for the experts here.")
        elif objective == "sft" and model is None:
            translation.note("If the model has experts, model.overrides.output_router_logits=true balances them.")
        elif model is not None and model.balancing_weight:
            config.draft.set("model.overrides", {"output_router_logits": True}, f"{translation.trainer}'s default")
    elif model is not None and model.balancing_weight is None:
        config.drop(key, keys.UNUSED)
    elif objective == "sft":
        config.draft.set("model.overrides", {"output_router_logits": weight > 0, "router_aux_loss_coef": weight}, key)
    else:
        config.only(key, ["0"], f"{objective.upper()} has no balancing loss for the experts here")


def count_replicas(config: Config, implied: int | None = None, gpus_a_replica: int = 1) -> int:
    """How many batches a step had side by side. `implied` is the number of GPUs, where the config says."""
    translation = config.translation
    gpus = translation.gpus or implied
    if gpus is None:
        several = [key for key in ("deepspeed", "fsdp", "fsdp_config") if config.has(key)]
        cause = f"{several[0]} suggests several GPUs, but the" if several else "The"
        translation.note(f"{cause} batch is that of one GPU. If the config ran on more, add --gpus N.")
        return 1
    if gpus % gpus_a_replica:
        translation.raw.add_mistake((), f"--gpus must be a multiple of {gpus_a_replica}, which share each batch.")
    return max(1, gpus // gpus_a_replica)


def set_batch(config: Config, rows: int, accumulated: int, replicas: int, packed_length: int | None = None) -> None:
    """The whole step's batch. A packed row holds several examples, so then it is the tokens that stay the same."""
    total = rows * accumulated * replicas
    product = f"{rows} a GPU x {accumulated} accumulated x {replicas} in parallel"
    if packed_length is None:
        config.draft.set("train.batch_size", total, product)
    else:
        config.draft.set("train.batch_tokens", total * packed_length, f"packed rows of {packed_length}: {product}")


def read_duration(config: Config, epochs_key: str, default_epochs: int) -> int | None:
    """The steps or the epochs. Returns the steps, if the config fixes them."""
    if config.peek("max_steps") in ("-1", "0"):
        config.take("max_steps")
    elif (steps := config.count("max_steps")) is not None:
        config.draft.set("train.max_steps", steps)
        if config.has(epochs_key):
            config.drop(epochs_key, "max_steps takes its place")
        return steps
    config.copy(epochs_key, "train.epochs", default_epochs)
    return None


def read_optimizer(config: Config, key: str, default_rate: float | None) -> None:
    name = config.text(key)
    if name in _SMALL_ADAMW:
        config.drop(key, "AdamW's state is fp32 and lies in RAM. If that is short, `megatrain profile` has remedies")
    elif name in _ADAMW:
        config.drop(key, "What megatrain does anyway")
    elif name is not None:
        config.refuse(key, "the optimizer is AdamW")
    if default_rate is None and not config.has("learning_rate"):
        config.refuse("learning_rate", "the config must have one", instead="optimizer.lr")
    config.copy("learning_rate", "optimizer.lr", default_rate)
    config.copy("weight_decay", "optimizer.weight_decay")
    config.copy("adam_epsilon", "optimizer.eps")
    if config.has("adam_beta1", "adam_beta2"):
        betas = [config.number("adam_beta1"), config.number("adam_beta2")]
        filled = [usual if beta is None else beta for beta, usual in zip(betas, (0.9, 0.999), strict=True)]
        config.draft.set("optimizer.betas", filled, "adam_beta1, adam_beta2")
    if (norm := config.number("max_grad_norm")) is not None:
        config.draft.set("optimizer.max_grad_norm", norm or None)
    _check_deepspeed(config)


def _check_deepspeed(config: Config) -> None:
    """DeepSpeed's own file may replace the optimizer or the schedule."""
    settings = config.take("deepspeed")
    if settings is None:
        return
    if isinstance(settings, str):
        for folder in (Path(), config.translation.folder):
            with suppress(OSError, ValueError, RecursionError):
                settings = json.loads((folder / settings).read_bytes())
                break
    if not isinstance(settings, dict):
        config.translation.note("DeepSpeed's file was not found, and is taken to set no optimizer or schedule.")
        settings = {}
    optimizer = settings.get("optimizer")
    is_adam = not isinstance(optimizer, dict) or str(optimizer.get("type")).lower() in ("adam", "adamw")
    if not is_adam:
        config.refuse("deepspeed", "it names another optimizer than AdamW")
    elif settings.get("scheduler"):
        config.refuse("deepspeed", "it has a schedule of its own", instead="optimizer.schedule")
    else:
        config.drop("deepspeed", keys.MEMORY)


def read_schedule(config: Config, key: str, default: str) -> bool:
    """The schedule and its floor. Returns whether it has a warm-up, which transformers' `constant` never does."""
    name = config.text(key) or default
    arguments = config.section("lr_scheduler_kwargs")
    if name not in _SCHEDULES:
        config.refuse(key, "megatrain does not have that schedule", instead="optimizer.schedule")
        return True
    config.draft.set("optimizer.schedule", _SCHEDULES[name], config.origin(key))
    if name == "cosine_with_min_lr":
        arguments.copy("min_lr", "optimizer.min_lr")
        read_floor(arguments, "min_lr_rate")
    elif name == "warmup_stable_decay":
        _read_decay(config, arguments)
    arguments.only("num_cycles", ["0.5"], "the cosine falls once")
    arguments.finish(NO_KEYS)
    if name != "constant":
        return True
    for unused in filter(config.has, ("warmup_steps", "warmup_ratio")):
        config.drop(unused, "The schedule `constant` has no warm-up there")
    return False


def _read_decay(config: Config, arguments: Config) -> None:
    """The arguments of transformers' warmup_stable_decay."""
    read_floor(arguments, "min_lr_ratio")
    arguments.only("warmup_type", ["linear"], "the warm-up is linear")
    arguments.only("decay_type", ["cosine"], "the decay is a cosine")
    if arguments.take("num_stable_steps") is not None:
        config.translation.note("The rate stays at its peak until the decay, which ends with the run.")
    if arguments.has("num_decay_steps"):
        arguments.copy("num_decay_steps", "optimizer.decay_steps")
    elif config.translation.trainer == "LLaMA-Factory":
        after_warmup = 1 - (config.number("warmup_ratio") or 0)
        config.draft.set("optimizer.decay_ratio", round(after_warmup * 2 / 3, 4), "LLaMA-Factory's default")
    else:
        arguments.refuse("num_decay_steps", "that schedule needs it", instead="optimizer.decay_steps")


def read_floor(config: Config, key: str) -> None:
    """The last rate, given as a share of the peak."""
    if share := config.number(key):
        with suppress(TypeError, ValueError):  # a bad peak has a complaint of its own
            peak = float(config.draft.get("optimizer.lr"))
            config.draft.set("optimizer.min_lr", share * peak, f"{config.name(key)} x the rate")


def read_warmup(config: Config) -> None:
    steps = config.number("warmup_steps")
    if not steps:
        config.copy("warmup_ratio", "optimizer.warmup_ratio")
        return
    if steps < 1:
        config.draft.set("optimizer.warmup_ratio", steps, "warmup_steps")
    else:
        config.draft.set("optimizer.warmup_steps", int(steps))
    if config.has("warmup_ratio"):
        config.drop("warmup_ratio", "warmup_steps takes its place")


def read_precision(config: Config, *, default_is_mixed: bool) -> None:
    if config.flag("fp8"):
        config.refuse("fp8", "megatrain's fp8 has scales of its own, and so rounds otherwise", "train.precision")
    words = {key: str(config.take(key)) for key in ("bf16", "bfloat16", "fp16", "float16", "float32")}
    chosen = [key for key, word in words.items() if parse_flag(word) or word == "full"]
    if "bf16" in chosen or "bfloat16" in chosen:
        config.draft.set("train.precision", "bf16")
    elif "fp16" in chosen or "float16" in chosen:
        config.translation.note("There is no fp16 arithmetic here. It is bf16 where that is native, and else fp32.")
    elif chosen or parse_flag(words["bf16"]) is False or not (default_is_mixed or config.has("bf16")):
        config.draft.set("train.precision", "fp32", "neither bf16 nor fp16 is on")


def read_seed(config: Config) -> None:
    config.copy("seed", "train.seed", 42)
    if config.has("data_seed"):
        config.drop("data_seed", "train.seed also orders the data")
    strategy = config.text("train_sampling_strategy")
    if strategy == "sequential":
        config.draft.set("data.shuffle", False, "train_sampling_strategy")
    elif strategy is not None:
        config.drop("train_sampling_strategy", keys.LOADING)


def evaluation_strategy(config: Config) -> str | None:
    return config.text(config.spelling("eval_strategy", "evaluation_strategy"))


def read_evaluation(config: Config, strategy: str | None, total_steps: int | None, patience_key: str | None) -> None:
    """When to evaluate and to stop. The held-out rows must be set already."""
    draft = config.draft
    related = ["eval_steps", "evals_per_epoch", *filter(None, [patience_key])]
    has_rows = draft.get("data.eval_path") is not None or draft.get("data.eval_fraction") is not None
    if not has_rows or strategy is None or parse_flag(strategy) is False:
        for key in filter(config.has, related):
            config.drop(key, keys.UNUSED)
        return
    key = config.spelling("eval_steps", "logging_steps")
    if strategy == "steps":
        _set_interval(config, key, "train.eval_every", total_steps, 10 if config.translation.trainer == "TRL" else 500)
    else:
        draft.set("train.eval_every", "epoch")
        if config.has("eval_steps"):
            config.drop("eval_steps", keys.UNUSED)
    if patience_key is None or not config.has(patience_key):
        return
    is_rarer = strategy == "steps" or config.number("evals_per_epoch") not in (None, 0, 1)
    if is_rarer and draft.get("train.eval_every") == "epoch" and not draft.is_given("train.eval_every"):
        config.refuse(patience_key, "it counts evaluations, so their interval must be in steps", "train.eval_every")
    else:
        config.copy(patience_key, "train.patience")


def read_output(config: Config, total_steps: int | None) -> None:
    if (folder := config.text("output_dir")) is not None:
        config.draft.set("output.dir", folder)
    strategy = config.text("save_strategy")
    if strategy is not None and parse_flag(strategy) is False:
        config.draft.set("output.checkpoint_every", None, "save_strategy")
    elif strategy == "epoch":
        config.draft.set("output.checkpoint_every", "epoch", "save_strategy")
    elif config.has("save_steps"):
        _set_interval(config, "save_steps", "output.checkpoint_every", total_steps, 500)
    if config.has("save_steps") and strategy not in (None, "steps", "best"):
        config.drop("save_steps", keys.UNUSED)
    if config.number("save_total_limit"):
        config.copy("save_total_limit", "output.keep")
    resumed = config.text("resume_from_checkpoint")
    if resumed is not None and parse_flag(resumed) is None:
        config.refuse("resume_from_checkpoint", "only megatrain's own runs resume. Its weights can be model.path")
    elif resumed is not None:
        config.drop("resume_from_checkpoint", keys.SAVING)
    config.only("do_train", ["true"], "this config does not train")
    trackers = config.names("report_to", ",")
    if loggers := [name for name in ("tensorboard", "wandb") if name in trackers]:
        config.draft.set("output.loggers", loggers, "report_to")
    if set(trackers) - set(loggers):
        config.drop("report_to", keys.LOGGING)


def _set_interval(config: Config, key: str, ours: str, total_steps: int | None, default: int) -> None:
    """Below 1, transformers reads an interval as a share of the run."""
    interval = config.number(key) or default
    if interval >= 1:
        config.draft.set(ours, int(interval), config.origin(key))
    elif total_steps is not None:
        config.draft.set(ours, math.ceil(interval * total_steps), f"{key} x max_steps")
    elif not config.draft.is_given(ours):
        config.draft.set(ours, "epoch", f"in place of {key}")
        config.translation.note(f"{key} is a share of the run, and has become once an epoch. {ours} also takes steps.")
