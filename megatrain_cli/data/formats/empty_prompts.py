"""Rows whose answer follows no question."""

from megatrain_cli.data.formats.detect import main_keys, rename_turn
from megatrain_cli.data.formats.preference import pair_prompt_key
from megatrain_cli.data.formats.prompt import prompt_key
from megatrain_cli.data.row_errors import Row, is_filled
from megatrain_cli.recipe.sources import Layout


def empty_prompt_key(row: Row, layout: Layout) -> str | None:
    """The column of the row's prompt, if all that the user says in it is blank."""
    if layout in ("text", "tokens"):
        return None
    if layout == "prompt":
        key = prompt_key(row, layout)
    elif layout == "preference":
        key = pair_prompt_key(row) or "chosen"
    else:
        key = main_keys(layout)[0]
    value = row.get(key)
    if key == "instruction":
        is_empty = not is_filled(value) and not is_filled(row.get("input"))
    elif isinstance(value, list):
        turns = [turn for turn in map(rename_turn, value) if isinstance(turn, dict)]
        said = [turn.get("content") for turn in turns if str(turn.get("role")).strip().lower() in ("user", "human")]
        is_empty = bool(said) and all(map(_is_blank, said))
    else:
        is_empty = key == "prompt" and not is_filled(value)
    return key if is_empty else None


def _is_blank(content: object) -> bool:
    if isinstance(content, list):
        return all(isinstance(part, dict) and "text" in part and not is_filled(part["text"]) for part in content)
    return isinstance(content, str) and not content.strip()
