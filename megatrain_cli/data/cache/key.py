"""Everything that decides the tokens of some data, and what is said of it, as one name."""

import dataclasses
import functools
import os
import sys
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import xxhash

from megatrain_cli import __version__
from megatrain_cli.data.cache.digest import digest_of
from megatrain_cli.data.cache.entry import Entry
from megatrain_cli.data.cache.token_cache import TokenCache, progress_if_large
from megatrain_cli.data.encoders.rows import EncoderConfig
from megatrain_cli.data.readers.text_decoding import explaining_read_errors
from megatrain_cli.data.sources.resolve import Source
from megatrain_cli.data.tokenizer.load import tokenizer_digest
from megatrain_cli.events import Report

_LIBRARIES = ("transformers", "tokenizers", "jinja2", "pyarrow")
# A setting that is not named here is part of the key, so a new one cannot be forgotten.
_WITHOUT_EFFECT = ("packing", "shuffle", "eval_path", "eval_fraction")
_BYTES_WORTH_REMEMBERING = 2**27
_CLOCK_TICK = 2  # seconds: on the coarsest file system, a second write within it leaves the times unchanged


def cache_key(sources: list[Source], encoding: EncoderConfig, cache: TokenCache, report: Report) -> str:
    """Paths count too, because the notices name them."""
    settings = {name: value for name, value in vars(encoding.settings).items() if name not in _WITHOUT_EFFECT}
    files = [path for source in sources for path in source.files]
    contents = _contents(files, cache, report)
    template = None
    if (template_path := encoding.settings.chat_template) is not None:
        with explaining_read_errors(f"data.chat_template: {template_path}"):
            template = template_path.read_bytes()
    model = [getattr(encoding, field.name) for field in dataclasses.fields(encoding) if field.name != "settings"]
    splits = [source.split for source in sources]
    generation = b""  # its stop ids decide where an answer ends
    with suppress(OSError):
        generation = (encoding.model_folder / "generation_config.json").read_bytes()
    tokenizer = tokenizer_digest(encoding.model_folder)
    return key_of(_code(), settings, splits, files, contents, template, model, tokenizer, generation)


def _contents(files: list[Path], cache: TokenCache, report: Report) -> list[str]:
    """A hash of each. Large data is not read again while its files' sizes and times stay as they were."""
    stats = list(map(_stat, files))
    size = sum(stat.st_size for stat in stats)
    key = key_of(_code(), files, [(own.st_size, own.st_mtime_ns, own.st_ctime_ns, own.st_ino) for own in stats])
    remembered = size > _BYTES_WORTH_REMEMBERING and all(time.time() - own.st_ctime > _CLOCK_TICK for own in stats)
    if remembered and (entry := cache.get(key)):
        return list(entry.facts["digests"])
    digests = []
    advance = progress_if_large(report, "Looking for cached tokens", size)
    for path, stat in zip(files, stats, strict=True):
        with explaining_read_errors(f"data.path: {path}"), path.open("rb") as file:
            digests.append(digest_of(file, stat.st_size, advance).hex())
    if remembered:
        cache.put(key, Entry({}, {"digests": digests}))
    return digests


def key_of(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(parts).encode())


def stamps(sources: list[Source]) -> list[tuple[int, int, int]]:
    """These differ once a file has been written to."""
    stats = (_stat(path) for source in sources for path in source.files)
    return [(stat.st_size, stat.st_mtime_ns, stat.st_ino) for stat in stats]


def _stat(path: Path) -> os.stat_result:
    with explaining_read_errors(f"data.path: {path}"):
        return path.stat()


@functools.cache
def _code() -> str:
    """The source itself, so that no change to a reader or to the entries' format needs a number raised by hand."""
    source = [xxhash.xxh3_128_hexdigest(path.read_bytes()) for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    return key_of(__version__, source, sys.version_info[:2], [metadata.version(name) for name in _LIBRARIES])
