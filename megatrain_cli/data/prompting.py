"""The prompts of `megatrain generate`, which has flags where training has a recipe."""

from dataclasses import replace
from datetime import date
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.data.cache.token_cache import TokenCache
from megatrain_cli.data.encoders.rows import EncoderConfig
from megatrain_cli.data.examples import Examples
from megatrain_cli.data.pipeline.row_tokenizer import RowTokenizer
from megatrain_cli.data.pipeline.tokenize import tokenize
from megatrain_cli.data.records import labelled
from megatrain_cli.data.row_errors import BadRowError
from megatrain_cli.data.sources.resolve import open_sources
from megatrain_cli.data.tokenizer.round_trip import check_sample, check_texts
from megatrain_cli.errors import InputError
from megatrain_cli.events import Report
from megatrain_cli.recipe.schema import DataSettings
from megatrain_cli.recipe.sources import SUSPICIONS


def prompt_config(model_folder: Path, vocab_size: int, *, raw: bool, trust_remote_code: bool) -> EncoderConfig:
    settings = DataSettings(
        path=Path(),
        format="prompt",
        allow=SUSPICIONS,  # nothing is trained, and there is no recipe that could allow them
        prompt_style="plain" if raw else "auto",
        template_date=date.today(),  # as in transformers. Nothing is resumed, so it need not stand still
    )
    return EncoderConfig(settings, model_folder, vocab_size, trust_remote_code, "generate")


def encode_prompt(text: str, config: EncoderConfig, report: Report) -> NDArray[np.int32]:
    check_texts([text], config.model_folder, config.trust_remote_code)
    (result,) = RowTokenizer(config).run([("prompt", {"prompt": text})])
    for notice in result.notices:
        if notice.warning:  # the rest would only repeat the flags
            report(notice)
    if isinstance(result.problem, BadRowError):
        raise InputError(f"--prompt: {result.problem.problem}") from result.problem
    if result.problem is not None:
        raise result.problem
    return np.frombuffer(result.input_ids, dtype=np.int32).copy()


def load_prompts(path: Path, config: EncoderConfig, report: Report) -> Examples:
    """An example for every row, in order."""
    with labelled("--prompts"):
        sources = open_sources(replace(config.settings, path=path), report, "generate")
        check_sample(sources, config.model_folder, config.trust_remote_code)
        return tokenize(sources, config, TokenCache(report), report).parts[0]
