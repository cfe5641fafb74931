"""Content that is a list of parts: text, reasoning, calls and results."""

from typing import NamedTuple

from megatrain_cli.data.chat.loss_masks import LOSS_MASK_KEYS, Span, read_loss_mask
from megatrain_cli.data.chat.tools import as_list
from megatrain_cli.data.row_errors import BadRowError, Row, describe, is_filled, require_text

TEXT_PARTS = ("text", "input_text", "output_text")
MEDIA_PARTS = ("image", "image_url", "input_image", "audio", "audio_url", "input_audio", "video", "video_url")
REASONING_PARTS = ("thinking", "reasoning", "reasoning_text", "reasoning.text", "reasoning.summary", "summary_text")
_CALL_PARTS = ("tool_use", "tool_call")
_RESULT_PARTS = ("tool_result", "tool_response")
# After `text`: those of torchtune, LLaMA-Factory, Anthropic, Mistral and OpenRouter.
_TEXT_KEYS = ("text", "content", "value", "thinking", "reasoning", "summary")


class MaskedText(NamedTuple):
    text: str
    untrained: tuple[Span, ...] = ()
    untrained_field: str = ""  # the first mark against training
    trained_field: str = ""  # the first mark for it


def kind_of(part: object) -> object:
    if not isinstance(part, dict):
        return "text"
    if part.get("thought") is True:  # Gemini's
        return "thinking"
    return part.get("type") or next((key for key in MEDIA_PARTS if part.get(key)), "text")


def read_text(content: object, field: str, kinds: tuple[str, ...] = TEXT_PARTS) -> MaskedText:
    """Text, or parts of these kinds, which are joined with nothing between them."""
    if not isinstance(content, list):
        return MaskedText(require_text(content, field))
    pieces = []
    untrained = []
    masks: dict[bool | None, str] = {}
    length = 0
    for index, part in enumerate(content):
        place = f"{field}[{index}]"
        piece = _read_part(part, place, kinds)
        mask = read_loss_mask(part if isinstance(part, dict) else {}, place)
        masks.setdefault(mask.is_trained, mask.field)
        if mask.is_trained is False:
            untrained.append(Span(length, length + len(piece)))
        pieces.append(piece)
        length += len(piece)
    return MaskedText("".join(pieces), tuple(untrained), masks.get(False, ""), masks.get(True, ""))


def _read_part(part: object, field: str, kinds: tuple[str, ...]) -> str:
    if not isinstance(part, dict):
        return require_text(part, field)
    if kind_of(part) not in kinds:
        raise BadRowError(f"only text is trained, and this part is {describe(kind_of(part))}. Remove it.", field)
    key = next((key for key in _TEXT_KEYS if part.get(key) is not None), "text")
    inner = read_text(part.get(key), f"{field}.{key}")
    if inner.untrained:
        raise BadRowError("a mark inside a part cannot be honoured. Move it to the part.", inner.untrained_field)
    return inner.text


def only_parts(content: list[object], kinds: tuple[str, ...], *, keep: bool) -> list[object]:
    """The parts with, or without, those of these kinds. The rest become empty text, so that each keeps its index."""
    return [part if (kind_of(part) in kinds) == keep else "" for part in content]


def split_turn(turn: object, field: str, first_only: tuple[str, ...]) -> list[tuple[str, object]]:
    """A turn that holds calls, their results and an answer together, as a message for each, with its field.

    The keys of `first_only`, such as those of calls and reasoning, stay with the first.
    """
    if not isinstance(turn, dict):
        return [(field, turn)]
    content = turn.get("content")
    responses = as_list(turn.get("tool_responses"), f"{field}.tool_responses")
    parts = content if isinstance(content, list) else [content or ""]
    if not responses and not any(kind_of(part) in (*_CALL_PARTS, *_RESULT_PARTS) for part in parts):
        return [(field, turn)]
    shared = {key: value for key, value in turn.items() if key not in (*first_only, "tool_responses")}
    opening = {key: turn[key] for key in first_only if is_filled(turn.get(key))}
    calls = as_list(opening.pop("tool_calls", None), f"{field}.tool_calls")
    messages: list[tuple[str, object]] = []
    said: dict[int, object] = {}

    def end_message() -> None:
        if calls or opening or any(map(is_filled, said.values())):
            kept = [said.get(index, "") for index in range(max(said, default=-1) + 1)]
            messages.append((field, shared | opening | {"content": kept, "tool_calls": [*calls]}))
        for taken in (opening, calls, said):
            taken.clear()

    # As in Gemma's template, the content follows `tool_responses`.
    for index, response in enumerate(responses):
        end_message()
        messages.append(_result(response, f"{field}.tool_responses[{index}]"))
    for index, part in enumerate(parts):
        if kind_of(part) in _RESULT_PARTS:
            end_message()
            messages.append(_result(part, f"{field}.content[{index}]"))
        elif isinstance(part, dict) and kind_of(part) in _CALL_PARTS:
            calls.append(_call(part, f"{field}.content[{index}]"))
        else:
            said[index] = part
    end_message()
    return messages


def _call(part: Row, field: str) -> object:
    if read_loss_mask(part, field).is_trained is False:
        raise BadRowError("a call cannot be left untrained alone. Mark its whole message.", field)
    if is_filled(part.get("value")):
        return part["value"]
    if part.get("input") is None:
        return part
    return {"id": part.get("id"), "name": part.get("name"), "arguments": part["input"]}


def _result(given: object, field: str) -> tuple[str, Row]:
    keys = ("response", "content", "value")
    key = next((key for key in keys if given.get(key) is not None), None) if isinstance(given, dict) else None
    if not isinstance(given, dict) or key is None:
        raise BadRowError("expected an object with the tool's result under `response` or `content`.", field)
    call_id = given.get("tool_call_id") or given.get("tool_use_id")
    masks = {name: given[name] for name in LOSS_MASK_KEYS if name in given}
    return field, {"role": "tool", "content": given[key], "name": given.get("name"), "tool_call_id": call_id} | masks
