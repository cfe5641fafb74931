"""Loss masks in the data: the keys by which other trainers leave a message, or a part of one, untrained."""

import re
from typing import NamedTuple

from megatrain_cli.data.chat.thinking import END_THINK, THINK, reasoning_of
from megatrain_cli.data.records import BadRowError, Row, describe, is_filled

SWIFT_KEYS = ("loss", "loss_scale")
# OpenAI's `weight`, axolotl's `train` and `training`, LLaMA-Factory's `loss_weight`, ms-swift's, and verl's
# `loss_mask`: 0 leaves a text out.
_TRAINING_KEYS = ("weight", "train", "training", "loss_weight", *SWIFT_KEYS, "loss_mask")
# torchtune's `masked`: 1 leaves a text out.
_MASKING_KEYS = ("masked", "mask")
# axolotl's ranges of characters.
CONTENT_RANGE_KEYS = ("train_detail", "training_detail")
REASONING_RANGE_KEYS = ("reasoning_train_detail", "reasoning_training_detail")
LOSS_MASK_KEYS = (*_TRAINING_KEYS, *_MASKING_KEYS, *CONTENT_RANGE_KEYS, *REASONING_RANGE_KEYS)

_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class Span(NamedTuple):
    """Characters of a text."""

    start: int
    end: int


class LossMask(NamedTuple):
    """What a row says about training one message."""

    is_trained: bool | None = None  # None where it does not say
    content: tuple[Span, ...] = ()  # untrained
    reasoning: tuple[Span, ...] = ()  # untrained

    @property
    def is_partial(self) -> bool:
        return bool(self.content or self.reasoning)


def read_mark(holder: object, field: str) -> bool | None:
    """Whether a whole message, part or call is to be trained, if it says. Of two marks, one against training holds."""
    if not isinstance(holder, dict):
        return None
    mark = None
    for key in (*_TRAINING_KEYS, *_MASKING_KEYS):
        if is_filled(holder.get(key)):
            flag = _read_flag(holder[key], f"{field}.{key}")
            if key in _TRAINING_KEYS and mark is not False:
                mark = flag
            elif key in _MASKING_KEYS and flag:  # `masked: false` is a default, and asks for nothing
                mark = False
    return mark


def _read_flag(value: object, field: str) -> bool:
    if isinstance(value, list) and len(value) == 1:  # as verl's tables may hold it
        value = value[0]
    flag = _FLAGS.get(str(value).strip().lower())
    if flag is None:
        raise BadRowError(f"expected 0, 1, true or false, found {describe(value)}. Text cannot be weighted.", field)
    return flag


def read_ranges(ranges: object, text: str, field: str) -> list[Span]:
    """The untrained characters: as in axolotl, all that no range trains. A range includes its `end_offset`."""
    if not isinstance(ranges, list):
        raise BadRowError(f"expected a list of ranges, found {describe(ranges)}.", field)
    is_trained = bytearray(len(text))
    left_out = []
    for index, entry in enumerate(ranges):
        entry_field = f"{field}[{index}]"
        given = entry if isinstance(entry, dict) else {}
        start = given.get("begin_offset")
        last = given.get("end_offset")
        trains = read_mark(given, entry_field)
        if type(start) is not int or type(last) is not int or trains is None:
            raise BadRowError("expected an object with begin_offset, end_offset and train.", entry_field)
        if not 0 <= start <= last or start >= len(text):
            raise BadRowError(f"{start} to {last} is no range in {len(text)} characters. Correct it.", entry_field)
        end = min(last + 1, len(text))
        if trains:
            is_trained[start:end] = b"\1" * (end - start)
        else:
            left_out.append(Span(start, end))
    return [*left_out, *(Span(*found.span()) for found in re.finditer(b"\0+", is_trained))]


def covers(spans: tuple[Span, ...], text: str) -> bool:
    """Whether the spans leave only white space of the text."""
    position = 0
    for span in sorted(spans):
        if text[position : span.start].strip():
            return False
        position = max(position, span.end)
    return not text[position:].strip()


def locate_untrained(field: str, mask: LossMask, message: Row, answer: str) -> list[Span]:
    """The untrained parts of a message in `answer`, which is the template's text for it up to the terminator.

    Templates trim the text and may rewrite think tags, so each stretch between those is looked for alone.
    """
    stretches = [(stretch, mask.reasoning) for stretch in _stretches(reasoning_of(message))]
    stretches += [(stretch, mask.content) for stretch in _stretches(message["content"])]
    found: list[Span] = []
    limit = len(answer)
    is_last = "tool_calls" not in message  # the content's end is known to be the answer's
    for (offset, text), untrained in reversed(stretches):
        start = answer.rfind(text, 0, limit)
        is_certain = start >= 0 and (is_last or answer.find(text) == start)
        is_last = False
        inside = [span for span in untrained if span.start < offset + len(text) and span.end > offset]
        if is_certain:
            limit = start
            # A part that runs past the stretch takes in the white space there too.
            first = len(answer[:start].rstrip())
            last = len(answer) - len(answer[start + len(text) :].lstrip())
            shift = start - offset
            found += [Span(max(span.start + shift, first), min(span.end + shift, last)) for span in inside]
        elif inside and text not in (THINK, END_THINK):
            problem = "an untrained part cannot be found for certain in what the chat template writes."
            raise BadRowError(f"{problem} Mark the whole message, or remove the part.", field)
    return found


def _stretches(text: str) -> list[tuple[int, str]]:
    """The think tags and the trimmed texts between them, each with its offset."""
    stretches = []
    offset = 0
    for piece in re.split(f"({THINK}|{END_THINK})", text):
        if piece.strip():
            stretches.append((offset + len(piece) - len(piece.lstrip()), piece.strip()))
        offset += len(piece)
    return stretches
