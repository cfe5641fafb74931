"""The lengths at which examples are split, cut, dropped or refused."""

import sys
from dataclasses import dataclass
from typing import Self

from megatrain_cli.core.context_length import Reach
from megatrain_cli.data.row_errors import RefusedRowError
from megatrain_cli.recipe.schema import DataSettings

_DOCUMENT_PIECE = 2048
_SETTING = "data.max_length"


@dataclass(frozen=True)
class Limits:
    reach: Reach
    new_tokens: int  # those that are sampled after a prompt
    example: int  # a longer one is cut or dropped
    piece: int  # a longer document is split
    drops: bool
    name: str  # what sets `example`, for messages
    is_reach: bool = False  # whether `example` is what the model can take, so that nothing need be refused

    @classmethod
    def of(cls, settings: DataSettings, reach: Reach, new_tokens: int = 0) -> Self:
        drops = settings.too_long == "drop"
        if settings.max_length != "auto":
            return cls(reach, new_tokens, settings.max_length, settings.max_length, drops, _SETTING)
        piece = min(_DOCUMENT_PIECE, reach.positions or _DOCUMENT_PIECE)
        # Where no prompt could fit, the refusal says more than dropping them all would.
        if settings.too_long == "auto" or reach.positions is None or reach.positions <= new_tokens:
            return cls(reach, new_tokens, sys.maxsize, piece, drops, _SETTING)
        name = "the model's positions less objective.max_new_tokens" if new_tokens else "the model's positions"
        return cls(reach, new_tokens, reach.positions - new_tokens, piece, drops, name, is_reach=True)

    def crosses_switch(self, prompt_length: int) -> bool:
        switch = self.reach.rope_switch
        return switch is not None and prompt_length <= switch < prompt_length + self.new_tokens

    def refuse_past_reach(self, length: int, *, is_document: bool = False) -> None:
        """`length` is that of an example as it would be trained, or of a prompt."""
        if self.new_tokens:
            self._refuse_prompt(length)
            return
        positions = self.reach.positions
        if positions is None or length <= positions:
            return
        if is_document:
            ways = f"Set data.max_length={positions} to split it into shorter pieces."
        else:
            ways = (
                f"Shorten it, or set data.max_length={positions} to cut such examples short, and data.too_long=drop "
                "to leave them out instead."
            )
        raise RefusedRowError(
            f"this makes an example of {length:,} tokens, and the model has {positions:,} positions. "
            f"{ways}{self.reach.or_extend()}"
        )

    def _refuse_prompt(self, length: int) -> None:
        positions = self.reach.positions
        switch = self.reach.rope_switch
        total = length + self.new_tokens
        if positions is not None and total > positions:
            bound = positions
            extend = self.reach.or_extend()
            why = f"the model has {positions:,} positions"
        elif switch is not None and self.crosses_switch(length):
            bound = switch
            extend = ""
            why = (
                f"the model's `longrope` changes for a whole sequence once that is over {switch:,} tokens, so a "
                "completion would be trained with other probabilities than those that sampled it"
            )
        else:
            return
        ways = ["Shorten it"]
        if length < bound:
            ways.append(f"set objective.max_new_tokens={bound - length}")
        if bound - self.new_tokens >= 2:
            ways.append(f"set data.max_length={bound - self.new_tokens} to leave out such prompts")
        elif length >= bound:
            ways[0] += " and lower objective.max_new_tokens"
        raise RefusedRowError(
            f"this prompt and objective.max_new_tokens make {length:,} + {self.new_tokens:,} tokens, and {why}. "
            f"{', or '.join(ways)}.{extend}"
        )
