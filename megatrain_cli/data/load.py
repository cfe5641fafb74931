"""The examples that a recipe or `megatrain generate` asks for, from the cache or from the data files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from functools import partial
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from megatrain_cli.core.capabilities import Reach
from megatrain_cli.data.cache.key import cache_key, file_stamps
from megatrain_cli.data.cache.token_cache import TokenCache, key_of
from megatrain_cli.data.chat.messages import Message
from megatrain_cli.data.encoders.rows import EncoderConfig
from megatrain_cli.data.encoders.truncation import NOTHING_TO_TRAIN
from megatrain_cli.data.examples import Examples
from megatrain_cli.data.held_out import hold_out, without_trained
from megatrain_cli.data.history import History, SavedData
from megatrain_cli.data.mixture import describe_shares, mixture_of
from megatrain_cli.data.order import Mixture
from megatrain_cli.data.pipeline.row_tokenizer import RowTokenizer
from megatrain_cli.data.pipeline.tokenize import tokenize
from megatrain_cli.data.pipeline.tokenized import Tokenized
from megatrain_cli.data.records import BadRowError, labelled
from megatrain_cli.data.sources.resolve import Source, for_eval_path, open_sources
from megatrain_cli.data.tokenizer.round_trip import check_sample, check_texts
from megatrain_cli.errors import InputError
from megatrain_cli.events import Event, Notice, Report
from megatrain_cli.quantities import counted
from megatrain_cli.recipe.objective_specs import setting_for
from megatrain_cli.recipe.schema import DataSettings, Recipe
from megatrain_cli.recipe.sources import SUSPICIONS, as_sources


@dataclass(frozen=True)
class Data:
    """A run's examples, in file order. Each but a prompt has a trained token after its first."""

    train: Examples
    held_out: Examples | None = None
    mixture: Mixture = ()
    history: History = field(default_factory=History)
    is_changed: bool = False  # it is not the data that the run's checkpoint trained

    @property
    def splits(self) -> list[Examples]:
        return [self.train] if self.held_out is None else [self.train, self.held_out]

    @property
    def longest(self) -> int:
        return max(int(split.lengths.max()) for split in self.splits)


def load_data(
    recipe: Recipe,
    model_folder: Path,
    vocab_size: int,
    report: Report,
    reach: Reach | None = None,
    saved: SavedData | None = None,
) -> Data:
    """Reads data.path and what is held out. Without the model's `reach`, no example is too long for it."""

    def report_of_eval(event: Event) -> None:
        report(replace(event, text=f"data.eval_path: {event.text}") if isinstance(event, Notice) else event)

    task = recipe.objective.spec.rows
    cache = TokenCache(report)
    new_tokens = recipe.objective.max_new_tokens if recipe.objective.spec.samples else 0
    trusted = recipe.model.trust_remote_code
    config = EncoderConfig(recipe.data, model_folder, vocab_size, trusted, task, reach or Reach(), new_tokens)
    config = replace(config, keeps_messages=any(entry.style == "trl" for entry in recipe.objective.rewards))
    eval_config = replace(config, settings=for_eval_path(recipe.data))
    with labelled("data.path"):
        sources = open_sources(recipe.data, report, task)
        with labelled("data.eval_path"):
            eval_sources = open_sources(eval_config.settings, report_of_eval, task)
        check_sample(sources, model_folder, trusted)
        data = _load_training_data(recipe, partial(_load, sources, config, cache, recipe.train.seed), saved, report)
    if eval_sources:
        with labelled("data.eval_path"):
            rows = _load(eval_sources, eval_config, cache, recipe.train.seed, data.history, report_of_eval, data.train)
        _report_sum(rows, report_of_eval)
        return replace(data, held_out=rows.parts[0])
    return data


def _load_training_data(
    recipe: Recipe, load: Callable[[History, Report], Tokenized], saved: SavedData | None, report: Report
) -> Data:
    """Reads data.path. Where that is no longer the `saved` data, the run's history decides what may be held out."""
    entries = as_sources(recipe.data.path)
    spec = recipe.objective.spec
    history = saved.history() if saved else History()
    rows = load(history, report)
    found = (rows.parts[0].summary.fingerprint, mixture_of(entries, rows.parts[0], spec), recipe.data.shuffle)
    is_changed = False
    if saved and saved.may_change and found != (saved.fingerprint, saved.mixture, saved.shuffle):
        is_changed = True
        history = saved.history_until_now(recipe.train)
        if recipe.data.eval_fraction:
            rows = load(history, lambda _: None)
    train, *held_out = rows.parts
    mixture = mixture_of(entries, train, spec)
    _report_sum(rows, report, describe_shares(entries, train, mixture, spec))
    return Data(train, held_out[0] if held_out else None, mixture, history, is_changed)


def _report_sum(data: Tokenized, report: Report, shares: Sequence[Notice] = ()) -> None:
    usable = len(data.examples_a_row)
    held_out = data.rows_held_out
    parts = f"{usable - held_out:,} trained + {held_out:,} held out + {data.rows_read - usable:,} dropped"
    for notice in (Notice(f"{counted(data.rows_read, 'row')} read = {parts}."), *shares, *data.said_after_sum):
        report(notice)


def load_for_evaluation(recipe: Recipe, model_folder: Path, vocab_size: int, report: Report, reach: Reach) -> Examples:
    """The examples of `megatrain eval`, whose rows are read as those of data.eval_path are."""
    trusted = recipe.model.trust_remote_code
    config = EncoderConfig(for_eval_path(recipe.data), model_folder, vocab_size, trusted, "examples", reach)
    with labelled("--data"):
        sources = open_sources(config.settings, report, config.task)
        check_sample(sources, model_folder, trusted)
        data = tokenize(sources, config, TokenCache(report), report)
    if not len(data.examples_a_row):
        reasons = (notice.text for notice in data.said_after_sum)
        raise InputError("\n".join(["--data has no row left to evaluate on.", *reasons]))
    for notice in data.said_after_sum:
        report(notice)
    return data.parts[0]


def _load(
    sources: list[Source],
    config: EncoderConfig,
    cache: TokenCache,
    seed: int,
    history: History,
    report: Report,
    trained: Examples | None = None,
) -> Tokenized:
    """The examples of data.path, in two parts if a fraction is held out. With `trained`, those of data.eval_path."""
    stamps = file_stamps(sources)
    key = cache_key(sources, config, cache, report)
    label = "data.path" if trained is None else "data.eval_path"
    what = sources[0].path if len(sources) == 1 else label

    def cached(name: str, make: Callable[[], Tokenized]) -> Tokenized:
        data: Tokenized | None = cache.get(name)
        if data is None:
            return cache.put(name, make())
        for notice in data.said_while_reading:
            report(notice)
        return data

    def tokenize_all() -> Tokenized:
        data = tokenize(sources, config, cache, report)
        if file_stamps(sources) != stamps:
            raise InputError(f"{what} changed while it was being read. Start again once nothing writes to it.")
        if not len(data.examples_a_row):
            reasons = [notice.text for notice in data.said_after_sum]
            if config.task == "examples" and any(f"{NOTHING_TO_TRAIN}:" in reason for reason in reasons):
                reasons.append(f"If the rows are prompts alone, set {setting_for('prompts')}.")
            purpose = "train" if trained is None else "evaluate"
            raise InputError("\n".join([f"{what} has no row left to {purpose} on.", *reasons]))
        return data

    all_rows = partial(cached, key, tokenize_all)
    # What is held out has an entry of its own, so that another choice of it does not tokenize again.
    earlier = [
        xxhash.xxh3_128_hexdigest(hashes.tobytes()) for hashes in (history.trained, history.training, history.held_out)
    ]
    if trained is not None:
        name = key_of(key, trained.summary.fingerprint, earlier)
        return cached(name, lambda: without_trained(all_rows(), trained, cache, history))
    if fraction := config.settings.eval_fraction:
        name = key_of(key, fraction, seed, earlier, history.eval_fraction)
        return cached(name, lambda: hold_out(all_rows(), fraction, seed, cache, history))
    return all_rows()


def prompt_config(model_folder: Path, vocab_size: int, *, raw: bool, trust_remote_code: bool) -> EncoderConfig:
    settings = DataSettings(
        path=Path(),
        format="prompt",
        allow=SUSPICIONS,  # nothing is trained, and there is no recipe that could allow them
        prompt_style="plain" if raw else "auto",
        template_date=date.today(),  # as in transformers. Nothing is resumed, so it need not stand still
    )
    return EncoderConfig(settings, model_folder, vocab_size, trust_remote_code, "generate")


def encode_prompt(
    prompt: str | list[Message], config: EncoderConfig, report: Report, label: str = "--prompt"
) -> NDArray[np.int32]:
    """The ids of a text, or of a chat that ends with a question. `label` opens the message of a refusal."""
    check_texts(
        [prompt if isinstance(prompt, str) else prompt[-1]["content"]], config.model_folder, config.trust_remote_code
    )
    (result,) = RowTokenizer(config).run([("prompt", {"prompt": prompt})])
    for notice in result.notices:
        if notice.warning:  # the rest would only repeat the flags
            report(notice)
    if isinstance(result.problem, BadRowError):
        raise InputError(f"{label}: {result.problem.problem}") from result.problem
    if result.problem is not None:
        raise result.problem
    return np.frombuffer(result.input_ids, dtype=np.int32).copy()


def load_prompts(path: Path, config: EncoderConfig, report: Report) -> Examples:
    """An example for every row, in order."""
    with labelled("--prompts"):
        sources = open_sources(replace(config.settings, path=path), report, "generate")
        check_sample(sources, config.model_folder, config.trust_remote_code)
        return tokenize(sources, config, TokenCache(report), report).parts[0]
