"""What a run folder's JSON files hold. The manual's page on formats specifies them."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple, NotRequired, TypedDict

# What makes two starts the same run: the values of the recipe's keys, and `config`, `tokens`, `mixture`, `stop_ids`
# and `teacher_config`.
Identity = dict[str, Any]
# Of each key of an identity that differs, its former value and its new one.
Changes = dict[str, list[Any]]
# A line of metrics.jsonl, as `StepFinished.fields` gives it. Each objective adds fields.
MetricsLine = Mapping[str, Any]


class NewRows(TypedDict):
    """The rows of one tensor that got a new start, since the source never trained their tokens."""

    ids: list[int]
    stop_ids: list[int]  # among those
    endings: list[int]  # the trained rows of the end of a document and of a line break, as far as there are any


class SourceRecord(TypedDict):
    """What identifies the starting weights, or a teacher's."""

    stamp: str  # quick to compare. Where it differs, the fingerprint decides
    fingerprint: str
    new_rows: NotRequired[dict[str, NewRows]]  # by tensor name
    adapter: NotRequired[str]  # the fingerprint of the adapter that model.path held


class Amendment(TypedDict):
    """One use of `train --amend`."""

    step: int  # the last that was trained before it
    changes: Changes


class RunRecord(TypedDict):
    """What run.json and each checkpoint say of the run. The first release wrote only the required keys."""

    identity: Identity
    source: SourceRecord | None  # None where the starting weights are random
    total_steps: int
    step: NotRequired[int]  # in a checkpoint
    written_keys: NotRequired[list[str]]
    defaults: NotRequired[dict[str, object]]
    commits: NotRequired[dict[str, str]]
    folders: NotRequired[list[str]]
    amendments: NotRequired[list[Amendment]]
    held_out: NotRequired[str | None]  # the fingerprint of those rows' tokens
    teacher: NotRequired[SourceRecord]  # unless there is none, or its weights are random


class FinishedRun(NamedTuple):
    """What a later start needs of summary.json."""

    steps: int
    dtype: str | None  # of the export, if there was one
    has_model: bool = True  # not so where a LoRA run has left its adapter unmerged


def parse_metrics(content: bytes) -> list[MetricsLine]:
    return [json.loads(line) for line in content.splitlines()]
