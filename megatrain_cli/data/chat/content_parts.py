"""Content that is a list of parts: text and reasoning, each with its own loss mask."""

from typing import NamedTuple

from megatrain_cli.data.chat.loss_masks import Span, read_mark
from megatrain_cli.data.records import BadRowError, describe, require_text

TEXT_PARTS = ("text", "input_text", "output_text")
MEDIA_PARTS = ("image", "image_url", "input_image", "audio", "audio_url", "input_audio", "video", "video_url")
REASONING_PARTS = ("thinking", "reasoning", "reasoning_text", "reasoning.text", "reasoning.summary", "summary_text")
# After `text`: those of torchtune, LLaMA-Factory, Anthropic, Mistral and OpenRouter.
_TEXT_KEYS = ("text", "content", "value", "thinking", "reasoning", "summary")


class MaskedText(NamedTuple):
    """Text, and the spans of it that the row leaves untrained."""

    text: str
    untrained: tuple[Span, ...] = ()
    asks_to_train: bool = False  # whether any of it is marked as trained


def kind_of(part: object) -> object:
    """The part's `type`, or what it stands for where it has none."""
    if not isinstance(part, dict):
        return "text"
    if part.get("thought") is True:  # Gemini's
        return "thinking"
    return part.get("type") or next((key for key in MEDIA_PARTS if part.get(key)), "text")


def read_text(content: object, field: str, kinds: tuple[str, ...] = TEXT_PARTS) -> MaskedText:
    """Text, or parts of these kinds, which are joined with nothing between them."""
    if not isinstance(content, list):
        return MaskedText(require_text(content, field))
    text = ""
    untrained = []
    asks_to_train = False
    for index, part in enumerate(content):
        start = len(text)
        text += _read_part(part, f"{field}[{index}]", kinds)
        mark = read_mark(part, f"{field}[{index}]")
        if mark:
            asks_to_train = True
        elif mark is False:
            untrained.append(Span(start, len(text)))
    return MaskedText(text, tuple(untrained), asks_to_train)


def _read_part(part: object, field: str, kinds: tuple[str, ...]) -> str:
    if not isinstance(part, dict):
        return require_text(part, field)
    if kind_of(part) not in kinds:
        raise BadRowError(f"only text is trained, and this part is {describe(kind_of(part))}. Remove it.", field)
    key = next((key for key in _TEXT_KEYS if part.get(key) is not None), "text")
    inner = read_text(part.get(key), f"{field}.{key}")
    if inner.untrained:
        raise BadRowError("a mark inside a part cannot be honoured. Move it to the part.", f"{field}.{key}")
    return inner.text


def only_parts(content: list[object], kinds: tuple[str, ...], *, keep: bool) -> list[object]:
    """The parts with, or without, those of these kinds. The rest become empty text, so that each keeps its index."""
    return [part if (kind_of(part) in kinds) == keep else "" for part in content]


def holds_parts(result: object) -> bool:
    """Whether a tool's result is a list of parts. It may be any JSON, other lists included."""
    kinds = (*TEXT_PARTS, *MEDIA_PARTS)
    return isinstance(result, list) and any(isinstance(part, dict) and part.get("type") in kinds for part in result)
