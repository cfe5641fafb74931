"""A config for `trl sft`, `trl dpo` or `trl grpo`."""

from pathlib import Path

from megatrain_cli.quantities import counted
from megatrain_cli.recipe import values
from megatrain_cli.recipe.foreign import data, keys, trainer, weights
from megatrain_cli.recipe.foreign.config import NO_KEYS, Config, Entry, KeyTables
from megatrain_cli.recipe.rewards import RewardEntry
from megatrain_cli.recipe.syntax import describe

_OF_GRPO = ("reward_funcs", "reward_model_name_or_path", "num_generations")
_OF_SFT = ("packing", "assistant_only_loss", "completion_only_loss", "dataset_text_field")
_OF_DPO = ("beta", "precompute_ref_log_probs", "label_smoothing", "max_prompt_length")
_LOSSES = {"sft": ("nll", "chunked_nll"), "dpo": ("sigmoid",), "grpo": ("dapo",)}
_UPDATES = "objective.updates"
# Those of trl.rewards that a built-in reward stands in for.
_REWARDS = {
    "accuracy_reward": "math",
    "reasoning_accuracy_reward": "math",
    "think_format_reward": r"pattern:(?s)\A<think>(?!.*<think>).*?</think>",
}
_LORA_KEYS = (
    "lora_r",
    "lora_alpha",
    "lora_dropout",
    "lora_target_modules",
    "lora_target_parameters",
    "lora_modules_to_save",
    "use_rslora",
)


def translate(config: Config) -> None:
    translation = config.translation
    trainer.read_model(config, "model_name_or_path", "model_revision")
    strategy = trainer.evaluation_strategy(config)
    entries = _read_sources(config, is_evaluated=strategy in ("steps", "epoch"))
    if isinstance(path := config.draft.given.get("data.path"), str):
        entries = [{"path": path}]
    columns = translation.inspector.columns(entries[0]) if entries else None
    objective = _objective(config, columns)
    trainer.read_balancing(config, "router_aux_loss_coef", objective, is_on_by_default=True)
    _read_lora(config, objective)
    rows = config.count("per_device_train_batch_size") or 8
    accumulated = config.count("gradient_accumulation_steps") or 1
    replicas = trainer.count_replicas(config, config.count("num_processes"), _gpus_a_replica(config))
    if objective != "sft":
        config.draft.set("objective.name", objective)
        config.copy("beta", "objective.beta")
        config.only("disable_dropout", ["true"], f"{objective.upper()} runs without dropout")
    if objective == "grpo":
        read_grpo(config, rows, accumulated, replicas)
        if config.flag("shuffle_dataset") is False:
            config.draft.set("data.shuffle", False, "shuffle_dataset")
    else:
        config.only("loss_type", _LOSSES[objective], "megatrain does not have that loss")
        trainer.set_batch(config, rows, accumulated, replicas, _read_length(config))
        if config.has("shuffle_dataset"):
            config.drop("shuffle_dataset", "Each epoch is shuffled, there as here")
    _read_layout(config, objective, columns)
    total_steps = trainer.read_duration(config, "num_train_epochs", 3)
    trainer.read_optimizer(config, "optim", 2e-5 if objective == "sft" else 1e-6)
    if trainer.read_schedule(config, "lr_scheduler_type", "linear"):
        trainer.read_warmup(config)
    trainer.read_precision(config, default_is_mixed=True)
    trainer.read_seed(config)
    trainer.read_evaluation(config, strategy, total_steps, None)
    trainer.read_output(config, total_steps)
    if config.has("env"):
        config.drop("env", "Set the environment in the shell")
    config.finish(keys.TRL, keys.TRANSFORMERS)


def _objective(config: Config, columns: list[str] | None) -> str:
    """TRL is told this on its command line, so the keys and the rows have to show it."""
    if (given := config.draft.given.get("objective.name")) in tuple(_LOSSES):
        return str(given)
    has_pairs = columns is not None and {"chosen", "rejected"} <= set(columns)
    if config.has(*_OF_GRPO):
        objective = "grpo"
    elif not config.has(*_OF_SFT) and (config.has(*_OF_DPO) or has_pairs or "sigmoid" in str(config.peek("loss_type"))):
        objective = "dpo"
    else:
        objective = "sft"
    config.translation.note(f"This is taken for a config of `trl {objective}`. If it is not, add objective.name=...")
    return objective


def _gpus_a_replica(config: Config) -> int:
    sizes = config.section("parallelism_config")
    gpus = (sizes.count("tp_size") or 1) * (sizes.count("cp_size") or 1) * (sizes.count("sp_size") or 1)
    sizes.finish(KeyTables({keys.RANKS: "dp_* *_backend *_handler"}, {}))
    return gpus


def _read_sources(config: Config, *, is_evaluated: bool) -> list[Entry]:
    if config.has("datasets"):
        entries = []
        for item in config.entries("datasets"):
            entries += data.read_sources(item)
            if item.has("columns"):
                item.drop("columns", "A row's format says which columns are read")
            if item.has("fraction"):
                item.refuse("fraction", "a source has a `weight` here, and not a share of the whole", "data.path")
            item.finish(NO_KEYS)
        for key in filter(config.has, ("dataset_name", "dataset_config", "dataset_train_split", "dataset_test_split")):
            config.drop(key, "datasets takes its place")
        data.set_sources(config, "datasets", "data.path", entries)
        data.read_held_out(config, "test_split_size", entries)
        return entries
    if config.has("dataset_mixer", "dataset_mixture"):
        key = config.spelling("dataset_mixer", "dataset_mixture")
        config.refuse(key, "that belongs to a script of its own, and not to TRL", instead="data.path")
        return []
    path = config.text("dataset_name")
    source = {"path": path, "name": config.text(config.spelling("dataset_config", "dataset_config_name"))}
    entries = [source | {"split": config.text("dataset_train_split")}] if path else []
    data.set_sources(config, "dataset_name", "data.path", entries)
    if is_evaluated and path:
        held_out = source | {"split": config.text("dataset_test_split") or "test"}
        data.set_sources(config, "dataset_test_split", "data.eval_path", [held_out])
    elif config.has("dataset_test_split"):
        config.drop("dataset_test_split", keys.UNUSED)
    return entries


def _read_lora(config: Config, objective: str) -> None:
    if not config.flag("use_peft"):
        for key in filter(config.has, _LORA_KEYS):
            config.drop(key, keys.UNUSED)
        return
    config.copy("lora_r", "lora.rank", 16)
    config.copy("lora_alpha", "lora.alpha", 32)
    weights.read_rank_stabilised(config, "use_rslora")
    weights.read_dropout(config, objective, 0.05)
    modules = config.names("lora_target_modules")
    weights.set_targets(config, "lora_target_modules", modules, config.names("lora_target_parameters"))
    config.copy("lora_modules_to_save", "lora.also_train")


def _read_length(config: Config) -> int | None:
    """Sets data.max_length. Returns it if TRL would pack the rows."""
    key = config.spelling("max_length", "max_seq_length")
    is_unlimited = config.is_null(key)
    length = None if is_unlimited else config.count(key) or 1024
    if length is not None:
        config.draft.set("data.max_length", length, config.origin(key))
    for limit in filter(config.has, ("max_prompt_length", "max_completion_length")):
        config.take(limit)
        config.translation.note(f"{limit} is left out, as in today's TRL. Only data.max_length limits a pair.")
    strategy = config.text("packing_strategy")
    if not config.flag("packing"):
        return None
    if strategy not in (None, "bfd", "ffd"):
        config.refuse("packing_strategy", "examples are packed whole, and never see each other")
    if length is None:
        config.refuse("packing", "a packed batch has no size without max_length", instead="train.batch_tokens")
    return length


def _read_layout(config: Config, objective: str, columns: list[str] | None) -> None:
    """How a row becomes tokens, and which of those are trained. TRL goes by the row's columns."""
    draft = config.draft
    data.set_template_file(config, config.spelling("chat_template_path", "chat_template"))
    has_chats = columns is None or not {"messages", "conversations"}.isdisjoint(columns)
    has_prompts = columns is not None and ("prompt" in columns or objective != "sft")
    data.check_special_token(config, "eos_token", has_chats=has_chats or draft.get("data.chat_template") is not None)
    if has_prompts or columns is None:
        draft.set("data.prompt_style", "plain", "TRL gives the chat template only to messages")
    if objective != "sft":
        return
    field = config.text("dataset_text_field")
    if field is not None and columns is not None and (has_chats or has_prompts):
        config.drop("dataset_text_field", "TRL passes it over where the rows have messages or a prompt")
        field = None
    if field not in (None, "text"):
        draft.set("data.columns", {"text": field}, "dataset_text_field")
    only_answers = config.flag("assistant_only_loss")
    only_completions = config.flag("completion_only_loss")
    is_text = field not in (None, "text") or (columns is not None and not has_chats and not has_prompts)
    if is_text:
        if columns is None or (field or "text") in columns:
            draft.set("data.format", "text", "TRL reads no other columns")
            config.translation.note("A document past data.max_length is split here, where TRL drops the rest.")
    elif not only_answers and (
        only_completions is False or not (has_prompts or (columns is None and only_completions))
    ):
        draft.set("data.train_on", "all", "TRL trains the prompts too")
        if columns is None and only_completions is None:
            config.translation.note(
                "The rows could not be seen, and are taken for messages or text. If they have `prompt` and "
                "`completion`, remove data.train_on."
            )


def read_grpo(config: Config, rows: int, accumulated: int, replicas: int) -> None:
    """GRPOConfig's keys. Its batch counts completions, where ours counts prompts."""
    completions = rows * accumulated * replicas
    group_size = config.count("num_generations") or 8
    config.copy("num_generations", "objective.group_size", 8)
    config.copy("max_completion_length", "objective.max_new_tokens", 512)
    config.copy("temperature", "objective.temperature")
    config.copy("chat_template_kwargs", "data.template_arguments")
    config.only("loss_type", _LOSSES["grpo"], "the loss is a mean over the batch's tokens, as with dapo")
    config.copy("mask_truncated_completions", "objective.mask_cut_off")
    _read_scaling(config)
    _read_round(config, completions, accumulated)
    if completions % group_size:
        reason = (
            f"a step's {completions} completions are no whole number of groups. Is --gpus missing? Or set the batch"
        )
        config.refuse("num_generations", reason, instead="train.batch_size")
    config.draft.set(
        "train.batch_size", completions // group_size, f"{completions} completions in groups of {group_size}"
    )
    if config.flag("use_bias_correction_kl") is not False and config.draft.get("objective.beta") not in (
        None,
        "0",
        "0.0",
    ):
        config.translation.note("The KL penalty is as with use_bias_correction_kl: false.")
    if config.has("max_prompt_length"):
        config.copy("max_prompt_length", "data.max_length")
        config.translation.note("A prompt past max_prompt_length is dropped here, and not cut.")
    _read_rewards(config)


def _read_scaling(config: Config) -> None:
    if (typed := config.text("scale_rewards")) is not None:
        scale = {True: "group", False: "none", None: typed}[values.parse_flag(typed)]
        if scale in ("group", "batch", "none"):
            config.draft.set("objective.scale_rewards", scale, config.name("scale_rewards"))
        else:
            config.complain("scale_rewards", f"must be group, batch or none, not {describe(typed)}.")


def _read_round(config: Config, completions: int, accumulated: int) -> None:
    """TRL sizes a round in completions or in micro-batches. A step has `completions` and `accumulated` of them."""
    updates = 1
    for key, a_step in (("steps_per_generation", accumulated), ("generation_batch_size", completions)):
        if (size := config.count(key)) is None:
            continue
        if size % a_step:
            config.refuse(key, f"a round is whole steps, so this must be a multiple of {a_step}", instead=_UPDATES)
        elif size > a_step:
            updates = size // a_step
            config.draft.set(_UPDATES, updates, config.name(key))
    if updates > 1:
        config.translation.note(
            "A round's groups stay whole, and the loss is a mean over each step's own tokens. TRL shuffles the "
            "completions among the steps."
        )
    for key, ours in (("epsilon", "objective.clip_ratio"), ("epsilon_high", "objective.clip_ratio_high")):
        if config.draft.get(_UPDATES) not in (None, "1"):
            config.copy(key, ours)
        elif config.has(key):
            config.drop(key, "Each round has one update, so no ratio is clipped")
    for key in ("delta", "off_policy_mask_threshold"):
        if config.has(key) and config.draft.get(_UPDATES) in (None, "1"):
            config.drop(key, "Each round has one update, so no ratio is clipped")


def _read_rewards(config: Config) -> None:
    names = [name.removeprefix("trl.rewards.") for name in config.names("reward_funcs")]
    reward_weights = config.names("reward_weights") or ["1"] * len(names)
    if config.draft.is_given("objective.rewards"):
        return
    own = [name for name in names if "." in name and not name.startswith("trl.")]
    # `math` needs the column `solution` renamed, after which the user's functions would miss it.
    built_in = {name: ours for name, ours in _REWARDS.items() if ours != "math" or not own}
    if not names or any(name not in own and name not in built_in for name in names):
        reason = (
            "a reward is built in or lies in a file. To keep one of TRL's own, import it in a file, and list it as "
            "{function: FILE:NAME, style: trl}"
        )
        config.refuse("reward_funcs", reason, instead="objective.rewards")
        return
    if len(reward_weights) != len(names) or not all(map(values.looks_like_number, reward_weights)):
        config.complain("reward_weights", f"must be {counted(len(names), 'number')}, one for each of reward_funcs.")
        return
    entries = []
    for name, weight in zip(names, map(float, reward_weights), strict=True):
        if name in own:
            module, _, function = name.rpartition(".")
            entries.append(RewardEntry(f"{Path(*module.split('.'))}.py:{function}", "trl", weight))
            continue
        entries.append(RewardEntry(built_in[name], weight=weight))
        if built_in[name] == "math":
            config.draft.set("data.columns", {"answer": "solution"}, f"{name} reads it")
            config.translation.note(
                f"Unlike {name}, math never abstains, takes a bare number, and gives a cut-off completion 0."
            )
        else:
            config.translation.note(
                f"Unlike {name}, the pattern also sees special tokens, and a prompt's last <think>."
            )
    config.draft.set("objective.rewards", [entry.written() for entry in entries], config.name("reward_funcs"))
