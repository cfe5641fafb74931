"""From a model's name and some prompts to completions."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from megatrain_cli.checkpoint.export_index import ExportIndex
from megatrain_cli.commands.opened_model import OpenedModel
from megatrain_cli.core.expert_groups import group_choices
from megatrain_cli.core.layout import ModelLayout
from megatrain_cli.data.chat.template import ChatTemplate
from megatrain_cli.data.chat.template_probe import find_stop_ids
from megatrain_cli.data.encoders.rows import EncoderConfig
from megatrain_cli.data.load import encode_prompt, load_prompts, prompt_config
from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.errors import InputError, UnsupportedError
from megatrain_cli.events import Notice, Report, timed
from megatrain_cli.generation.generator import DecodingModel, ProgressHook, open_generator
from megatrain_cli.generation.sampler import Sampler
from megatrain_cli.generation.scheduler import Prompts
from megatrain_cli.generation.stopping import StopTokens
from megatrain_cli.hardware.compiler import Compiler
from megatrain_cli.hardware.device import Device
from megatrain_cli.models.config_settings import reach_of
from megatrain_cli.models.source.auxiliary_files import has_chat_template, read_auxiliary_files
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.plan.cards import card_like
from megatrain_cli.plan.generation.batches import group_tokens_of
from megatrain_cli.plan.generation.paged import PagedBatch
from megatrain_cli.plan.generation.placement import GenerationPlan, describe_generation, plan_generation
from megatrain_cli.plan.job import Budgets, Decoder
from megatrain_cli.probes.kernels.trial import Use
from megatrain_cli.recipe.schema import DataSettings, GenerationSettings
from megatrain_cli.selfcheck.check import Request
from megatrain_cli.selfcheck.decoding import choose_decoding
from megatrain_cli.selfcheck.kept_results import checked_once
from megatrain_cli.setup.kernel_check import check_within
from megatrain_cli.setup.planning import budgets_of

_WEIGHTS_SHARE = 0.85  # of a GPU, at the most. CUDA and a short cache take the rest


@dataclass(frozen=True)
class GenerationOptions:
    """The options of `megatrain generate`, which `chat` shares but for the prompt."""

    prompt: str | Path  # the text of one, or a file of them
    raw: bool
    max_new_tokens: int
    temperature: float
    top_p: float
    seed: int
    system: str | None = None


@dataclass(frozen=True)
class Completion:
    """An answer, as --json prints it."""

    text: str
    token_ids: list[int]
    finish: str  # stop, or length


def _is_too_large(layout: ModelLayout, element_bytes: int, settings: GenerationSettings, device: Device) -> bool:
    """Whether some of the model's weights may have to stream to a GPU, which costs more than a wait for each token."""
    budgets = budgets_of(settings.resources, device, lambda _: None, Ranks())
    return not budgets.device_is_ram and element_bytes * layout.device_size > _WEIGHTS_SHARE * budgets.device_bytes


class LoadedModel(ABC):
    """A model that is loaded to generate. `cleanup` stops the threads and unpins the memory."""

    def __init__(
        self, settings: GenerationSettings, options: GenerationOptions, report: Report, cleanup: ExitStack
    ) -> None:
        self._options = options
        self._report = report
        opened = OpenedModel(settings, "Generating", report)
        self._model = opened.settings
        self._source = opened.source
        device = opened.device
        dtype = opened.dtype
        try:
            transforms = opened.transforms
            layout = StreamedModel(self._source.config, Device().torch).layout
            longest = self._longest_sequence(layout.vocab_size)
            request = Request(
                longest, False, self._model.attention == "eager", dtype, shards_experts=bool(group_choices(layout))
            )
            embeds_on_host = _is_too_large(layout, dtype.itemsize, settings, device) and not layout.tied
            request = replace(request, transforms=transforms, embeds_on_host=embeds_on_host)
            # On the CPU, the plan counts on the libraries that the check has loaded.
            choose = partial(checked_once, choose_decoding) if device.is_gpu else choose_decoding
            with timed(report, "Checking the model"):
                decode_config = choose(self._source.config, request)
            streamed_model = DecodingModel(self._source.config, decode_config, device, transforms)
        except UnsupportedError as error:
            raise InputError(f"This model cannot generate exactly, so it is refused: {error.reason}.") from error
        for text in decode_config.costs():
            report(Notice(text))
        self.stop_tokens = self._find_stop_tokens()
        group_tokens = group_tokens_of(settings.resources.micro_batch_tokens, device.is_gpu)
        job = Decoder(streamed_model.layout, dtype.itemsize, decode_config, options.max_new_tokens, group_tokens)
        job = replace(job, rates=card_like(device.name).rates(dtype.itemsize))
        budgets = budgets_of(settings.resources, device, report, Ranks())
        quantized = self._source.quantization is not None
        use = Use(dtype=dtype, decoding=True, expert_groups=decode_config.shards_experts, quantized=quantized)
        budgets = check_within(budgets, streamed_model, use, device, Ranks(), report)
        if (expected := opened.expected_index(streamed_model)) is not None:
            self._plan = self._make_plan(job, expected, opened.with_disk(budgets))
        if (weights := opened.open_weights(streamed_model)) is not None:
            self._plan = self._make_plan(job, ExportIndex.of(weights), opened.with_disk(budgets))
        report(Notice(describe_generation(self._plan, device.is_gpu)))
        if device.memory is not None:
            device.memory.cap(budgets.device_bytes - self._plan.runtime_bytes)
        disk = opened.open_disk() if self._plan.on_disk and settings.resources.disk_dir is not None else None
        wanted = settings.resources.compile
        has_use = self._plan.decoder.frozen.packings or isinstance(self._plan.decode_batches[0], PagedBatch)
        compiler = Compiler(device, wanted, report) if has_use and (device.is_gpu or wanted is True) else None
        fill = partial(opened.fill, streamed_model, weights)
        self._generator = open_generator(
            streamed_model, self._plan, dtype, device, fill, report, cleanup, disk, compiler
        )
        self._generator.compile(self._plan.decode_batches[0])

    @abstractmethod
    def _longest_sequence(self, vocab_size: int) -> int:
        """The most tokens that a prompt and its answer will have. This is asked before anything slow is done."""

    @abstractmethod
    def _fit(self, job: Decoder, budgets: Budgets) -> GenerationPlan:
        """Plans for the sequences that are to come."""

    def _prompt_config(self, vocab_size: int) -> EncoderConfig:
        options = self._options
        trusted = self._model.trust_remote_code
        config = prompt_config(self._source.tokenizer_folder, vocab_size, raw=options.raw, trust_remote_code=trusted)
        if not (options.system or "").strip():
            return config
        if not has_chat_template(read_auxiliary_files(self._source)):
            raise InputError("--system needs a chat template, and this model has none. Put its text in the prompt.")
        return replace(config, system=options.system)

    def _find_stop_tokens(self) -> StopTokens:
        """The model's stop ids, with the chat template's terminator. A base model that lacks it would run on."""
        files = read_auxiliary_files(self._source)
        stop_tokens = StopTokens(self._source, files)
        if self._options.raw or stop_tokens.tokenizer is None or not has_chat_template(files):
            return stop_tokens
        with suppress(InputError):  # prompts that need the template have reported its faults
            folder = self._source.tokenizer_folder
            terminators = find_stop_ids(ChatTemplate(stop_tokens.tokenizer, folder, DataSettings(path=folder)))
            if terminators and terminators[0] not in stop_tokens.stop_ids:
                self._report(Notice(f"Answers also stop at the chat template's terminator, token {terminators[0]}."))
                stop_tokens.stop_ids |= set(terminators)
        return stop_tokens

    def _make_plan(self, job: Decoder, index: ExportIndex, budgets: Budgets) -> GenerationPlan:
        job = replace(job, frozen=index.frozen_forms(is_base=True))
        return self._fit(job, budgets)

    def _completion(self, tokens: list[int]) -> Completion:
        finish = "stop" if tokens[-1] in self.stop_tokens.stop_ids else "length"
        return Completion(self.stop_tokens.text_of(tokens), tokens, finish)


class Generation(LoadedModel):
    """A model that is loaded to answer the prompts of its options."""

    def _longest_sequence(self, vocab_size: int) -> int:
        self.prompts = self._read_prompts(vocab_size)
        return max(map(len, self.prompts)) + self._options.max_new_tokens

    def _fit(self, job: Decoder, budgets: Budgets) -> GenerationPlan:
        return plan_generation(job, list(map(len, self.prompts)), budgets)

    def _read_prompts(self, vocab_size: int) -> Prompts:
        prompt = self._options.prompt
        config = self._prompt_config(vocab_size)
        if isinstance(prompt, str):
            ids = encode_prompt(prompt, config, self._report)
            self._refuse_past_positions("--prompt", len(ids))
            return [ids]
        examples = load_prompts(prompt, config, self._report)
        longest = int(examples.lengths.argmax())
        self._refuse_past_positions(examples.place(longest), int(examples.lengths[longest]))
        return [examples[index].input_ids for index in range(len(examples))]

    def _refuse_past_positions(self, place: str, length: int) -> None:
        reach = reach_of(self._source.config)
        new_tokens = self._options.max_new_tokens
        if reach.positions is not None and length + new_tokens > reach.positions:
            raise InputError(
                f"{place}: this prompt and --max-new-tokens make {length:,} + {new_tokens:,} tokens, and the model has "
                f"{reach.positions:,} positions. Keep a prompt's tokens and --max-new-tokens within {reach.positions} "
                f"together.{reach.or_extend()}"
            )

    def completions(self, progress: ProgressHook) -> Iterator[Completion]:
        """In the prompts' order, as they finish."""
        sampler = Sampler(self._options.temperature, self._options.top_p, [self._options.seed])
        batches = self._plan.decode_batches
        finished = self._generator.completions(self.prompts, batches, sampler, self.stop_tokens.stop_ids, progress)
        for sequence, tokens in enumerate(finished):
            sampler.forget(sequence)
            yield self._completion(tokens)
