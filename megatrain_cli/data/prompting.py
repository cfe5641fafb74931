"""The prompts of `megatrain generate`, which has flags where training has a recipe."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import date
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.data.cache.token_cache import TokenCache
from megatrain_cli.data.encoders.rows import EncoderConfig
from megatrain_cli.data.examples import Examples
from megatrain_cli.data.pipeline.row_tokenizer import RowTokenizer
from megatrain_cli.data.pipeline.tokenize import tokenise
from megatrain_cli.data.row_errors import BadRowError
from megatrain_cli.data.sources.resolve import open_sources
from megatrain_cli.data.tokenizer.round_trip import check_sample, check_texts
from megatrain_cli.errors import InputError
from megatrain_cli.events import Event, Notice, Report
from megatrain_cli.recipe.schema import DataSettings
from megatrain_cli.recipe.sources import SUSPICIONS

_KEY = (
    r"(?<=[ (])data\.(?:columns|format|chat_template|prompt_style|template_date|text_rows|bad_rows"
    r"|ignore_columns|quoted_cells)\b"
)
# The readers advise on a recipe's keys, none of which can be set here.
_REWORDED = {
    r"^data\.path": "--prompts",
    r"^model\.path": "MODEL",
    rf" \({_KEY}\)": "",
    rf", or \w+ [a-z ]*{_KEY}.*?(?=\.(?:\s|$))": "",
    rf"(?<=\.)\s[A-Z][^.]*{_KEY}.*?\.(?=\s|$)": "",
}


def encode_prompt(
    text: str, model_folder: Path, vocab_size: int, *, raw: bool, trust_remote_code: bool, report: Report
) -> NDArray[np.int32]:
    encoding = _encoding(Path(), model_folder, vocab_size, raw=raw, trust_remote_code=trust_remote_code)
    with _without_recipe_keys():
        check_texts([text], model_folder, trust_remote_code)
        (outcome,) = RowTokenizer(encoding).run([("prompt", {"prompt": text})])
        for notice in outcome.notices:
            if notice.warning:  # the rest would only repeat the flags
                report(replace(notice, text=_reworded(notice.text)))
        if isinstance(outcome.problem, BadRowError):
            raise InputError(f"--prompt: {outcome.problem.problem}") from outcome.problem
        if outcome.problem is not None:
            raise outcome.problem
    return np.frombuffer(outcome.input_ids, dtype=np.int32).copy()


def load_prompts(
    path: Path, model_folder: Path, vocab_size: int, *, raw: bool, trust_remote_code: bool, report: Report
) -> Examples:
    """An example for every row, in order."""

    def say(event: Event) -> None:
        report(replace(event, text=_reworded(event.text)) if isinstance(event, Notice) else event)

    encoding = _encoding(path, model_folder, vocab_size, raw=raw, trust_remote_code=trust_remote_code)
    with _without_recipe_keys():
        sources = open_sources(encoding.settings, say, "generate")
        check_sample(sources, model_folder, trust_remote_code)
        return tokenise(sources, encoding, TokenCache(report), say).parts[0]


def _encoding(path: Path, model_folder: Path, vocab_size: int, *, raw: bool, trust_remote_code: bool) -> EncoderConfig:
    settings = DataSettings(
        path=path,
        format="prompt",
        allow=SUSPICIONS,  # nothing is trained, and there is no recipe that could allow them
        prompt_style="plain" if raw else "auto",
        template_date=date.today(),  # as in transformers. Nothing is resumed, so it need not stand still
    )
    return EncoderConfig(settings, model_folder, vocab_size, trust_remote_code, "generate")


@contextmanager
def _without_recipe_keys() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(_reworded(str(error))) from error


def _reworded(text: str) -> str:
    for pattern, replacement in _REWORDED.items():
        text = re.sub(pattern, replacement, text)
    return text
