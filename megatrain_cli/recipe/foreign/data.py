"""What the three trainers' data settings have in common: sources, held-out rows, chat templates and special tokens."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from megatrain_cli.recipe.foreign import keys
from megatrain_cli.recipe.foreign.config import Config, Entry

ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai"),
    "tool": ("tool", "function", "observation", "ipython", "function_response", "tool_response"),
}
OTHER_NAMES_IN_MESSAGES = "a message's keys and roles must have their usual names, so rename them in the data"
_BUILDERS = ("json", "csv", "parquet", "arrow", "text")


class _Family(NamedTuple):
    marker: str  # what its chat templates write
    lender: str  # a model that has such a template


# By the start of a template's name, without its punctuation. The first that fits counts.
_FAMILIES = {
    "llama3": _Family("<|start_header_id|>", "meta-llama/Meta-Llama-3-8B-Instruct"),
    "llama4": _Family("<|header_start|>", "meta-llama/Llama-4-Scout-17B-16E-Instruct"),
    "qwen3nothink": _Family("<|im_start|>", "Qwen/Qwen3-4B-Instruct-2507"),
    "qwen3": _Family("<|im_start|>", "Qwen/Qwen3-8B"),
    "qwen": _Family("<|im_start|>", "Qwen/Qwen2.5-7B-Instruct"),
    "gemma3": _Family("<start_of_turn>", "google/gemma-3-1b-it"),
    "gemma2": _Family("<start_of_turn>", "google/gemma-2-2b-it"),
    "mistral": _Family("[INST]", "mistralai/Mistral-7B-Instruct-v0.3"),
    "smollm": _Family("<|im_start|>", "HuggingFaceTB/SmolLM2-135M-Instruct"),
}


def read_sources(config: Config) -> list[Entry]:
    """The entries for the arguments of `datasets.load_dataset`: one, or one for each of `data_files`."""
    path = config.text("path")
    typed_files = config.peek("data_files")
    if isinstance(typed_files, dict):
        files = config.section("data_files").names(config.text("split") or "train")
        split = None
    else:
        files = config.names("data_files")
        split = config.text("split")
    folder = config.text("data_dir")
    if path is None:
        config.refuse("path", "a data set needs one", instead="data.path")
        return []
    if any("://" in place for place in (path, *files)):
        config.refuse("path", "data is read from the disk or the hub, so download it", instead="data.path")
        return []
    entry: Entry = {"name": config.text("name"), "revision": config.text("revision")} | _slice(config, split)
    if not files and folder is None:
        return [{"path": path} | entry]
    is_local = path in _BUILDERS or config.has("ds_type") or Path(path).exists() or path.startswith((".", "/"))
    if not is_local:
        key = config.spelling("data_files", "data_dir")
        config.refuse(
            key, "of a set on the hub, whole splits are read. Fetch it with `hf download`", instead="data.path"
        )
        return []
    places = [Path(folder or "", file) for file in files or [""]]
    inside = [Path(path, place) if Path(path, place).exists() else place for place in places]
    return [entry | {"path": str(place), "name": None} for place in inside]


def _slice(config: Config, split: str | None) -> Entry:
    """A split, of which `train[:100]` and `train[:10%]` take a part."""
    found = re.fullmatch(r"([\w.-]+)(?:\[0?:([1-9]\d{0,17})(%?)\])?", split or "")
    if found is None:
        if split is not None:
            config.refuse("split", "a source is one split, or a number or share of its rows", instead="data.path")
        return {}
    name, size, percent = found.groups()
    if size is None:
        return {"split": name}
    if not percent:
        return {"split": name, "max_rows": int(size)}
    config.translation.note("A share of a split has become a weight: as many rows an epoch, but from all of the split.")
    return {"split": name, "weight": int(size) / 100}


def limit_rows(config: Config, key: str, entries: Sequence[Entry]) -> None:
    if (limit := config.count(key)) is not None:
        for entry in entries:
            entry["max_rows"] = min(limit, entry.get("max_rows") or limit)


def set_sources(config: Config, key: str, ours: str, entries: Sequence[Entry]) -> None:
    """data.path or data.eval_path, without what goes without saying."""
    written = []
    for entry in entries:
        columns = {name: theirs for name, theirs in (entry.get("columns") or {}).items() if theirs not in (None, name)}
        kept = {"path": entry["path"]} | {
            name: value for name, value in (entry | {"columns": columns}).items() if value
        }
        if ours == "data.path" and kept.get("split") == "train":
            del kept["split"]
        if ours == "data.eval_path" and kept.pop("weight", None):
            config.translation.note(f"{config.name(key)} is evaluated whole, and not by a share of it.")
        written.append(kept if len(kept) > 1 else kept["path"])
    if written:
        is_one_path = len(written) == 1 and isinstance(written[0], str)
        config.draft.set(ours, written[0] if is_one_path else written, config.name(key))
    elif ours == "data.path" and not config.has(key):
        config.refuse(key, "the config names no data", instead=ours)


def read_held_out(config: Config, key: str, entries: Sequence[Entry]) -> None:
    """data.eval_fraction, from a share of the rows or a number of them."""
    size = config.number(key)
    if not size:
        return
    if size < 1:
        config.draft.set("data.eval_fraction", size, key)
        return
    total = 0.0
    for entry in entries:
        if (rows := config.translation.inspector.count_rows(entry)) is None:
            config.refuse(key, "a share is held out here, and the rows could not be counted", "data.eval_fraction")
            return
        total += min(rows, entry.get("max_rows") or rows) * entry.get("weight", 1)
    if size < total:
        config.draft.set("data.eval_fraction", size / total, f"{key}: {size:.0f} of {total:.0f} rows")
    elif entries:
        config.refuse(key, f"the data has only {total:.0f} rows", instead="data.eval_fraction")


def set_named_template(config: Config, key: str, name: str) -> None:
    """data.chat_template, for a template that the other trainer has under this name."""
    translation = config.translation
    if name == "chatml":
        config.draft.set("data.chat_template", "chatml", config.name(key))
        return
    model = translation.model
    plain_name = re.sub("[^a-z0-9]", "", name.lower())
    family = next((family for start, family in _FAMILIES.items() if plain_name.startswith(start)), None)
    stem = re.match("[a-z]*", name.lower())
    described = f"{translation.model_path} {model.model_type if model else ''}".lower()
    is_its_family = stem is not None and len(stem[0]) > 1 and stem[0] in described
    if model is None:
        has_it = is_its_family
    else:
        has_it = family.marker in model.chat_template if family else is_its_family and bool(model.chat_template)
    if config.draft.is_given("data.chat_template") or not (has_it or family):
        reason = f"megatrain has no copy of the template {name}. It takes a Jinja file, chatml, or a model's to borrow"
        config.refuse(key, reason, instead="data.chat_template")
    elif has_it:
        unseen = " If it is a base model with none, data.chat_template can borrow one." if model is None else ""
        translation.note(
            f"The model's own chat template stands for {name}, and may differ in its system prompt.{unseen}"
        )
    elif family is not None:
        config.draft.set("data.chat_template", family.lender, f"it has the template {name}")
        translation.note(
            f"The chat template of {family.lender} stands for {name}, and may differ in its system prompt."
        )


def set_template_file(config: Config, key: str) -> None:
    """data.chat_template, from a path, a model's name or Jinja's own text."""
    text = config.text(key)
    if text is not None and ("{{" in text or "{%" in text):
        config.refuse(key, "a recipe takes the template as a file, so save it as one", instead="data.chat_template")
    elif text is not None:
        config.draft.set("data.chat_template", text, config.name(key))


def check_special_token(config: Config, key: str, *, has_chats: bool) -> None:
    """A key, such as eos_token, that gives one of the tokenizer's roles to a token."""
    token = config.text(key)
    if token is None:
        return
    model = None if key in ("pad_token", "unk_token") else config.translation.model
    if key in ("pad_token", "unk_token"):
        config.drop(key, "No padding or unknown token is trained")
    elif model is not None and model.special_tokens.get(key) == token:
        config.drop(key, keys.MODEL_FILES)
    elif has_chats and key == "eos_token":
        config.drop(key, "The chat template's terminator becomes a stop token")
    elif model is None:
        config.translation.note(f"{config.name(key)} is taken to be the tokenizer's own, since it cannot be opened.")
    else:
        config.refuse(key, f"the tokenizer keeps its own, {model.special_tokens.get(key) or 'which is none'}")
