"""`megatrain chat`: a model that stays loaded, and the messages so far."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.commands.generate import Completion, GenerationOptions, LoadedModel
from megatrain_cli.data.chat.messages import Message
from megatrain_cli.data.load import encode_prompt
from megatrain_cli.errors import DoesNotFitError, InputError, MegatrainError
from megatrain_cli.events import Event, Notice, Report
from megatrain_cli.generation.generator import ProgressHook
from megatrain_cli.generation.sampler import Sampler
from megatrain_cli.models.config_settings import reach_of
from megatrain_cli.models.source.auxiliary_files import has_chat_template, read_auxiliary_files
from megatrain_cli.plan.generation.placement import USE_SHORTER, GenerationPlan, plan_generation
from megatrain_cli.plan.job import Budgets, Decoder
from megatrain_cli.recipe.schema import GenerationSettings

# The cache comes first on the GPU, so room for all of a model's positions could push its weights out.
_DEFAULT_CONTEXT = 8192
_LEAST_CONTEXT = 256


@dataclass(frozen=True)
class _StopIds:
    """The ids that end an answer. Once it is cancelled, any id does, so that no copy is left half done."""

    ids: frozenset[int]
    is_cancelled: Callable[[], bool]

    def __contains__(self, token: object) -> bool:
        return token in self.ids or self.is_cancelled()


class Conversation(LoadedModel):
    """Answers one message after another, within `context` tokens. With None, that is chosen to fit the memory."""

    def __init__(
        self,
        settings: GenerationSettings,
        options: GenerationOptions,
        context: int | None,
        report: Report,
        cleanup: ExitStack,
    ) -> None:
        self._asked_context = context
        self._messages: list[Message] = []
        self._is_short_of_memory = False
        self._said: set[Event] = set()
        super().__init__(settings, options, report, cleanup)
        why = ", since memory has no room for twice that" if self._is_short_of_memory else ""
        report(Notice(f"The conversation may take {self.context:,} tokens{why}."))

    def _longest_sequence(self, vocab_size: int) -> int:
        self._config = self._prompt_config(vocab_size)
        self._has_template = has_chat_template(read_auxiliary_files(self._source))
        self._encode("Hello", self._report)  # a tokenizer or a template that will not do shows before the long load
        if not self._has_template:
            self._report(Notice("With no chat template, the model goes on from each line alone.", warning=True))
        reach = reach_of(self._source.config)
        self._positions = reach.positions
        if self._asked_context and reach.positions and self._asked_context > reach.positions:
            raise InputError(
                f"--context: the model has {reach.positions:,} positions. Give no more.{reach.or_extend()}"
            )
        # Past its switch, `longrope` can use no cache.
        limits = (_DEFAULT_CONTEXT, reach.positions, reach.rope_switch)
        self.context = self._asked_context or min(filter(None, limits))
        return self.context

    def _fit(self, job: Decoder, budgets: Budgets) -> GenerationPlan:
        while self._asked_context is None and self.context >= 2 * _LEAST_CONTEXT:
            with suppress(DoesNotFitError):
                return self._plan_for_context(job, budgets)
            self.context //= 2
            self._is_short_of_memory = True
        return self._plan_for_context(job, budgets)

    def _plan_for_context(self, job: Decoder, budgets: Budgets) -> GenerationPlan:
        """Nothing takes more memory than the longest prompt, which leaves room for one token."""
        try:
            longest = replace(job, max_new_tokens=1, answer_tokens=job.max_new_tokens)
            return plan_generation(longest, [self.context - 1], budgets)
        except DoesNotFitError as error:
            raise DoesNotFitError(str(error).replace(USE_SHORTER, "Or give a lower --context.")) from error

    def clear(self) -> None:
        self._messages = []

    def answer(
        self,
        text: str,
        progress: ProgressHook,
        is_cancelled: Callable[[], bool],
        report: Report,
    ) -> Completion:
        """Answers a message, and remembers both. A message that is refused changes nothing."""
        prompt = self._encode(text, report)
        room = self.context - len(prompt)
        if room < 1:
            raise self._outgrown(f"With this message, the conversation has {len(prompt):,} tokens")
        options = self._options
        sampler = Sampler(options.temperature, options.top_p, [options.seed], numbers=[len(self._messages) // 2])
        stop_ids = _StopIds(self.stop_tokens.stop_ids, is_cancelled)
        most = min(room, options.max_new_tokens)
        (tokens,) = self._generator.completions([prompt], self._plan.decode_batches, sampler, stop_ids, progress, most)
        completion = self._completion(tokens)
        if self._has_template:
            self._messages += [{"role": "user", "content": text}, {"role": "assistant", "content": completion.text}]
        if completion.finish == "length" and len(tokens) == room:
            report(Notice(str(self._outgrown("The answer is cut off")), warning=True))
        elif completion.finish == "length" and len(tokens) == options.max_new_tokens:
            report(Notice("The answer is cut off, since it reached --max-new-tokens."))
        return completion

    def _encode(self, text: str, report: Report) -> NDArray[np.int32]:
        def report_once(event: Event) -> None:
            if event not in self._said:
                self._said.add(event)
                report(event)

        prompt = [*self._messages, {"role": "user", "content": text}] if self._messages else text
        return encode_prompt(prompt, self._config, report_once, "This message cannot be answered")

    def _outgrown(self, fault: str) -> MegatrainError:
        fix = "Type /clear to start a new one"
        if self._is_short_of_memory:
            return DoesNotFitError(
                f"{fault}, and memory has room for a conversation of {self.context:,} tokens. {fix}, or start again "
                "with more resources.host_memory or resources.device_memory."
            )
        if self.context == self._positions:
            return InputError(f"{fault}, and the model has {self.context:,} positions. {fix}.")
        return InputError(
            f"{fault}, and a conversation may take {self.context:,} tokens. {fix}, or start again with a larger "
            "--context."
        )
