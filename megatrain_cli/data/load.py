"""The examples that a recipe asks for, from the cache or from its data files."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from megatrain_cli.core.context_length import Reach
from megatrain_cli.data.cache.key import cache_key, file_stamps, key_of
from megatrain_cli.data.cache.token_cache import TokenCache
from megatrain_cli.data.encoders.rows import EncoderConfig
from megatrain_cli.data.encoders.truncation import NOTHING_TO_TRAIN
from megatrain_cli.data.examples import Examples
from megatrain_cli.data.formats.columns import objectives_for
from megatrain_cli.data.held_out import hold_out, without_trained
from megatrain_cli.data.pipeline.tokenize import tokenize
from megatrain_cli.data.pipeline.tokenized import Tokenized
from megatrain_cli.data.records import labelled
from megatrain_cli.data.sources.resolve import Source, open_eval_sources, open_sources, warn_of_overlap
from megatrain_cli.data.tokenizer.round_trip import check_sample
from megatrain_cli.errors import InputError
from megatrain_cli.events import Event, Notice, Report
from megatrain_cli.quantities import counted
from megatrain_cli.recipe.schema import Recipe


@dataclass(frozen=True)
class Data:
    """A run's examples, in file order. Each but a prompt has a trained token after its first."""

    train: Examples
    held_out: Examples | None

    @property
    def longest(self) -> int:
        return max(int(part.lengths.max()) for part in (self.train, self.held_out) if part is not None)


def load_data(recipe: Recipe, model_folder: Path, vocab_size: int, report: Report, reach: Reach | None = None) -> Data:
    """Reads data.path and what is held out. Without the model's `reach`, no example is too long for it."""

    def report_of_eval(event: Event) -> None:
        report(replace(event, text=f"data.eval_path: {event.text}") if isinstance(event, Notice) else event)

    settings = recipe.data
    task = recipe.objective.spec.rows
    cache = TokenCache(report)
    new_tokens = recipe.objective.max_new_tokens if recipe.objective.spec.samples else 0
    trusted = recipe.model.trust_remote_code
    config = EncoderConfig(settings, model_folder, vocab_size, trusted, task, reach or Reach(), new_tokens)
    with labelled("data.path"):
        sources = open_sources(settings, report, task)
        eval_sources = open_eval_sources(settings, report_of_eval, task)
        warn_of_overlap(sources, eval_sources, report)
        check_sample(sources, model_folder, trusted)
        data = _Loader(sources, config, cache, report, "data.path").load(settings.eval_fraction, recipe.train.seed)
    _report_sum(data, report)
    if settings.eval_path is None:
        return Data(data.parts[0], data.parts[1] if settings.eval_fraction else None)
    config = replace(config, settings=replace(settings, path=settings.eval_path))
    with labelled("data.eval_path"):
        held_out = _Loader(eval_sources, config, cache, report_of_eval, "data.eval_path").load_beside(data.parts[0])
    _report_sum(held_out, report_of_eval)
    return Data(data.parts[0], held_out.parts[0])


class _Loader:
    """Loads the sources of one recipe key, `label`, by way of the cache."""

    def __init__(
        self, sources: list[Source], config: EncoderConfig, cache: TokenCache, report: Report, label: str
    ) -> None:
        self._sources = sources
        self._config = config
        self._cache = cache
        self._report = report
        self._label = label
        self._stamps = file_stamps(sources)
        self._key = cache_key(sources, config, cache, report)
        self._of_pairs = config.task == "pairs"

    def load(self, fraction: float, seed: int) -> Tokenized:
        """All rows, or with a `fraction`, those to train on and those held out."""
        if not fraction:
            return self._all_rows()
        # An entry of its own, so that another fraction or seed does not tokenize again.
        return self._cached(
            key_of(self._key, fraction, seed),
            lambda: hold_out(self._all_rows(), fraction, seed, self._cache, of_pairs=self._of_pairs),
        )

    def load_beside(self, trained: Examples) -> Tokenized:
        """The rows to evaluate on, less those that are among `trained`."""
        return self._cached(
            key_of(self._key, trained.summary.fingerprint),
            lambda: without_trained(self._all_rows(), trained, self._cache, of_pairs=self._of_pairs),
        )

    def _all_rows(self) -> Tokenized:
        return self._cached(self._key, self._tokenize)

    def _cached(self, key: str, make: Callable[[], Tokenized]) -> Tokenized:
        data: Tokenized | None = self._cache.get(key)
        if data is None:
            return self._cache.put(key, make())
        for notice in data.said_while_reading:
            self._report(notice)
        return data

    def _tokenize(self) -> Tokenized:
        data = tokenize(self._sources, self._config, self._cache, self._report)
        what = self._sources[0].path if len(self._sources) == 1 else self._label
        if file_stamps(self._sources) != self._stamps:
            raise InputError(f"{what} changed while it was being read. Start again once nothing writes to it.")
        if not len(data.examples_a_row):
            reasons = [notice.text for notice in data.said_after_sum]
            if self._config.task == "examples" and any(f"{NOTHING_TO_TRAIN}:" in reason for reason in reasons):
                reasons.append(f"If the rows are prompts alone, set objective.name to {objectives_for('prompts')}.")
            purpose = "train" if self._label == "data.path" else "evaluate"
            raise InputError("\n".join([f"{what} has no row left to {purpose} on.", *reasons]))
        return data


def _report_sum(data: Tokenized, report: Report) -> None:
    usable = len(data.examples_a_row)
    held_out = data.rows_held_out
    parts = f"{usable - held_out:,} trained + {held_out:,} held out + {data.rows_read - usable:,} dropped"
    for notice in (Notice(f"{counted(data.rows_read, 'row')} read = {parts}."), *data.said_after_sum):
        report(notice)
