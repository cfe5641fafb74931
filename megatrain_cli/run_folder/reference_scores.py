"""DPO's scores under the starting weights, kept in the run folder: see docs/reference/formats.md."""

import json
from collections.abc import Mapping

import numpy as np
import xxhash
from numpy.typing import NDArray

from megatrain_cli.checkpoint.reader import checksum
from megatrain_cli.events import Notice, Report
from megatrain_cli.run_folder.files import REFERENCE_SCORES
from megatrain_cli.run_folder.folder import RunFolder

Scores = NDArray[np.float64]

_FORMAT = {"format": "megatrain reference scores", "format_version": 1}


def fingerprint_of(model: Mapping[str, object], tokens_fingerprint: str) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps([model, tokens_fingerprint], sort_keys=True).encode())


def write_scores(folder: RunFolder, scores: dict[str, Scores]) -> None:
    values = np.concatenate(list(scores.values())).astype("<f8").tobytes()
    counts = {fingerprint: len(of_split) for fingerprint, of_split in scores.items()}
    header = _FORMAT | {"counts": counts, "checksum": checksum(json.dumps(counts).encode() + values)}
    folder.write(REFERENCE_SCORES, json.dumps(header).encode() + b"\n" + values)


def read_scores(folder: RunFolder, report: Report) -> dict[str, Scores]:
    """The stored scores, by fingerprint. What cannot be trusted is left out, to be scored again."""
    path = folder.path / REFERENCE_SCORES
    if not path.exists():
        return {}
    line, _, values = path.read_bytes().partition(b"\n")
    try:
        header = json.loads(line)
        counts = header["counts"]
        known = {key: header[key] for key in _FORMAT} == _FORMAT
        if known and header["checksum"] == checksum(json.dumps(counts).encode() + values):
            parts = np.split(np.frombuffer(values, "<f8"), np.cumsum(list(counts.values()))[:-1])
            return dict(zip(counts, parts, strict=True))
    except (ValueError, LookupError, TypeError):
        pass
    report(Notice(f"{path} is damaged, or of a newer format, so the pairs are scored again.", warning=True))
    return {}
