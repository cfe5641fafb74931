"""Everything that decides the tokens of some data, and what is said of it, as one name."""

import dataclasses
import functools
import sys
from importlib import metadata
from pathlib import Path

import xxhash

from megatrain_cli import __version__
from megatrain_cli.data.cache import progress_if_large
from megatrain_cli.data.digest import digest_of
from megatrain_cli.data.encoders import Encoding
from megatrain_cli.data.files import explaining_read_errors
from megatrain_cli.data.sources import Source
from megatrain_cli.data.tokenizer import tokenizer_digest
from megatrain_cli.events import Report

_LIBRARIES = ("transformers", "tokenizers", "jinja2", "pyarrow")
# A setting that is not named here is part of the key, so a new one cannot be forgotten.
_WITHOUT_EFFECT = ("packing", "shuffle", "eval_path", "eval_fraction")


def cache_key(sources: list[Source], encoding: Encoding, report: Report) -> str:
    """Paths count too, because the notices name them."""
    settings = {name: value for name, value in vars(encoding.settings).items() if name not in _WITHOUT_EFFECT}
    files = [path for source in sources for path in source.files]
    advance = progress_if_large(report, "Looking for cached tokens", sum(size for size, *_ in stamps(sources)))
    contents = []
    for path in files:
        with explaining_read_errors(f"data.path: {path}"), path.open("rb") as file:
            contents.append(digest_of(file, path.stat().st_size, advance))
    template = None
    if (template_path := encoding.settings.chat_template) is not None:
        with explaining_read_errors(f"data.chat_template: {template_path}"):
            template = template_path.read_bytes()
    model = [getattr(encoding, field.name) for field in dataclasses.fields(encoding) if field.name != "settings"]
    splits = [source.split for source in sources]
    return key_of(_code(), settings, splits, files, contents, template, model, tokenizer_digest(encoding.model_folder))


def key_of(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(parts).encode())


def stamps(sources: list[Source]) -> list[tuple[int, int, int]]:
    """These differ once a file has been written to."""
    found = []
    for path in (path for source in sources for path in source.files):
        with explaining_read_errors(f"data.path: {path}"):
            stat = path.stat()
        found.append((stat.st_size, stat.st_mtime_ns, stat.st_ino))
    return found


@functools.cache
def _code() -> str:
    """The source itself, so that no change to a reader or to the entries' format needs a number raised by hand."""
    source = [xxhash.xxh3_128_hexdigest(path.read_bytes()) for path in sorted(Path(__file__).parent.glob("*.py"))]
    return key_of(__version__, source, sys.version_info[:2], [metadata.version(name) for name in _LIBRARIES])
