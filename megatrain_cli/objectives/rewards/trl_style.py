"""Calls a reward function as TRL's GRPOTrainer does."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from types import ModuleType
from typing import Any

from megatrain_cli.data.examples import PromptRow
from megatrain_cli.generation.stopping import StopTokens
from megatrain_cli.objectives.rewards.builtin import CompletionText
from megatrain_cli.objectives.rewards.context import ScoringContext
from megatrain_cli.objectives.rewards.user_functions import OF_TRL, FunctionReward, Scored


class TrlReward(FunctionReward):
    """A chat's prompt and completion are lists of messages, the function may be async, and it may abstain."""

    given = ("prompts", "completions", *OF_TRL)

    def __init__(self, module: ModuleType, name: str, column_names: list[str], vocabulary: StopTokens) -> None:
        super().__init__(module, name, column_names)
        self._vocabulary = vocabulary

    def _makers(self, scored: Scored, context: ScoringContext) -> dict[str, Callable[[], object]]:
        from transformers import TrainerState  # slow to import

        return {
            "prompts": lambda: [deepcopy(row.messages) or row.prompt for row, _ in scored],
            "completions": lambda: [self._completion(*each) for each in scored],
            "completion_ids": lambda: [list(completion.ids) for _, completion in scored],
            "trainer_state": lambda: TrainerState(**context.trainer_state),
            "log_metric": lambda: context.log_metric,
            "log_extra": lambda: context.log_extra,
        }

    def _completion(self, row: PromptRow, completion: CompletionText) -> str | list[dict[str, Any]]:
        # Unlike `completion.text`, this has a stop id that the tokenizer does not mark as special.
        text = self._vocabulary.decode(completion.ids, keep_special=False)
        if row.messages is None:
            return text
        return [self._parsed(completion) or {"role": "assistant", "content": text}]

    def _parsed(self, completion: CompletionText) -> dict[str, Any] | None:
        """The message with its reasoning and tool calls apart, where the tokenizer says how to find them."""
        tokenizer: Any = self._vocabulary.tokenizer
        if getattr(tokenizer, "response_template", None) is None:
            return None
        known = [token for token in completion.ids if token < len(tokenizer)]
        with suppress(ValueError, TypeError):  # such as a tool call that is not JSON
            if message := tokenizer.parse_response(known, prefix=list(completion.prompt_ids)):
                content = message.get("content") or ""
                if isinstance(content, str):
                    content = content.removesuffix(tokenizer.eos_token)
                return {**message, "content": content}
        return None

    def _as_list(self, result: object) -> object:
        return list(result) if isinstance(result, Iterator | Sequence) and not isinstance(result, str) else result

    def _number(self, value: object, row: PromptRow, completion: str) -> float:
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return math.nan
        return super()._number(value, row, completion)
