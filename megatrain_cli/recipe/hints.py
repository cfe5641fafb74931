"""What to suggest for a key that a recipe cannot have. A key that only looks alike is never suggested."""

import difflib
import re
from collections.abc import Iterable

from megatrain_cli.recipe.schema import KEYS, SECTIONS

# What transformers and TRL call our keys, where the spelling would not find them.
_OTHER_NAMES = {
    "eval_steps": "train.eval_every",
    "learning_rate": "optimizer.lr",
    "lr_scheduler_type": "optimizer.schedule",
    "max_completion_length": "objective.max_new_tokens",
    "max_seq_length": "data.max_length",
    "model_name_or_path": "model.path",
    "num_generations": "objective.group_size",
    "num_train_epochs": "train.epochs",
    "output_dir": "output.dir",
    "report_to": "output.loggers",
    "reward_funcs": "objective.rewards",
    "save_steps": "output.checkpoint_every",
    "save_total_limit": "output.keep",
}
# These take their meaning from their section: data.revision is not a misplaced model.revision.
_GENERAL_NAMES = ("allow", "dir", "dtype", "format", "init", "keep", "name", "path", "revision")


def key_hint(typed: str) -> str:
    """A sentence about a key that is misspelt, misplaced or another trainer's. Empty if its meaning is not known."""
    heading, _, name = typed.lower().replace("-", "_").rpartition(".")
    # A heading may be `optimiser` or `training`.
    section = respelt(heading, SECTIONS) or next((title for title in SECTIONS if heading.startswith(title[:5])), None)
    if heading and section is None:  # the batch_size under `eval` is not the training's
        return ""
    key_names = {key: key.partition(".")[2] for key in KEYS}
    if section is None:
        nearby = {title: title for title in SECTIONS}
    else:
        nearby = {key_name: key for key, key_name in key_names.items() if key.startswith(f"{section}.")}
    elsewhere = {key_name: key for key, key_name in key_names.items() if key_name not in _GENERAL_NAMES}
    for keys_by_name in (nearby, elsewhere, _OTHER_NAMES):
        if meant := respelt(name, keys_by_name):
            return f"Did you mean {keys_by_name[meant]}?"
    return ""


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
