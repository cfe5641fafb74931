"""The model that a student learns from: whether it suits the student and the data, how it runs, and its weights."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedConfig

from megatrain_cli.checkpoint.export_index import ExportIndex
from megatrain_cli.checkpoint.load import fill_from_files
from megatrain_cli.checkpoint.source_weights import SourceWeights
from megatrain_cli.core.buffers import SHARD_SIZE
from megatrain_cli.core.expert_groups import group_choices
from megatrain_cli.core.layout import ModelLayout
from megatrain_cli.data.examples import Examples
from megatrain_cli.data.load import Data
from megatrain_cli.data.tokenizer.load import has_tokenizer, load_tokenizer
from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.engine.engine import Engine
from megatrain_cli.errors import InputError, UnsupportedError
from megatrain_cli.events import Event, Notice, Progress, Report
from megatrain_cli.models.config_settings import reach_of, without_dropout
from megatrain_cli.models.execution import ExecutionConfig
from megatrain_cli.models.source.config import ModelSource
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.plan.job import Job, Plan, TeacherShape
from megatrain_cli.quantities import counted
from megatrain_cli.recipe.earlier_run import hub_reference
from megatrain_cli.recipe.schema import ModelSettings, OptimizerSettings, Recipe
from megatrain_cli.run_folder.records import SourceRecord
from megatrain_cli.runtime import Runtime
from megatrain_cli.selfcheck.check import Request, choose_execution
from megatrain_cli.setup.fixed_model import FixedModel
from megatrain_cli.setup.model_weights import index_by_config
from megatrain_cli.state.unit_state import ModelState


@contextmanager
def _about_the_teacher() -> Iterator[None]:
    """Has an error of the code that any model goes through name the teacher, and its keys."""
    try:
        yield
    except UnsupportedError as error:
        raise InputError(f"objective.teacher cannot be run exactly, so it is refused: {error.reason}.") from error
    except InputError as error:
        text = re.sub(r"(?<![\w/.-])model\.(base|revision|overrides)\b", r"objective.teacher_\1", str(error))
        text = re.sub(r"(?<![\w/.-])model\.path\b", "objective.teacher", text)
        raise InputError(f"objective.teacher: {text}") from error


def _as_the_teachers(report: Report, event: Event) -> None:
    report(replace(event, task=f"Teacher: {event.task.lower()}") if isinstance(event, Progress) else event)


def find_teacher(recipe: Recipe, report: Report) -> tuple[Recipe, FixedModel | None]:
    """Reads the teacher's config, if there is one. One from the hub stays at the commit that its run began with."""
    objective = recipe.objective
    if objective.teacher is None:
        return recipe, None
    reference = hub_reference(objective.teacher, objective.teacher_revision)
    run = recipe.provenance.resumed
    settings = ModelSettings(
        path=objective.teacher,
        base=objective.teacher_base,
        revision=(run.commits.get(reference) if run else None) or objective.teacher_revision,
        init=objective.teacher_init,
        overrides=objective.teacher_overrides,
        attention=recipe.model.attention,
        trust_remote_code=recipe.model.trust_remote_code,
    )
    with _about_the_teacher():
        model = FixedModel(settings, "Teaching", lambda event: _as_the_teachers(report, event))
    named = model.source.adapter or model.source
    commits = recipe.provenance.commits | ({} if named.hub_id is None else {reference: named.folder.name})
    return replace(recipe, provenance=replace(recipe.provenance, commits=commits)), model


def check_tokenizers(student: ModelSource, teacher: ModelSource, report: Report) -> None:
    """Refuses two models to which an id means different tokens. The student's has the recipe's added tokens."""
    sources = {"student": student, "teacher": teacher}
    if lacking := [role for role, source in sources.items() if not has_tokenizer(source.tokenizer_folder)]:
        lack = f"The {lacking[0]} has no tokenizer" if len(lacking) == 1 else "Neither model has a tokenizer"
        text = f"{lack}, so it is not checked that an id means the same to the student and the teacher."
        report(Notice(text, warning=len(lacking) == 1))
        return
    with _about_the_teacher():
        theirs = load_tokenizer(teacher.tokenizer_folder, teacher.with_code).get_vocab()
    ours = load_tokenizer(student.tokenizer_folder, student.with_code).get_vocab()
    differing = {token for token, _ in ours.items() ^ theirs.items()}
    if not differing:
        return
    ids_in_either = theirs | ours
    token = min(differing, key=lambda token: (ids_in_either[token], token))
    to_student, to_teacher = (f"id {ids[token]}" if token in ids else "unknown" for ids in (ours, theirs))
    fix = "Choose a teacher and a student with the same tokenizer, as those of one family usually have."
    if ours.items() <= theirs.items():
        fix = "Give the student the tokens that it lacks with model.add_tokens, in the order of the teacher's ids."
    elif student.added_ids and theirs.items() <= ours.items():
        fix = "The teacher knows nothing of tokens that model.add_tokens or data.chat_template adds. Do without them."
    raise InputError(
        f"The student's and the teacher's tokenizers differ in {counted(len(differing), 'token')}: "
        f"{json.dumps(token, ensure_ascii=False)} is {to_student} to the student, and {to_teacher} to the teacher. "
        f"{fix}"
    )


class Teacher:
    """A teacher that has passed the self-check. Its weights are opened only when they are first needed."""

    def __init__(self, model: FixedModel, execution: ExecutionConfig, device: torch.device) -> None:
        self.model = model
        self.source = model.source
        self.streamed_model = StreamedModel(without_dropout(model.source.config), device, execution)
        self.layout = self.streamed_model.layout
        self._weights: SourceWeights | None = None
        self._index: ExportIndex | None = None

    def open_weights(self) -> SourceWeights | None:
        """This downloads them, where they are on the hub. None where they are to be drawn."""
        if self._weights is None:
            with _about_the_teacher():
                self._weights = self.model.open_weights(self.streamed_model)
            if self._weights is not None:
                self._index = ExportIndex.of(self._weights)
        return self._weights

    @property
    def index(self) -> ExportIndex:
        """What its files hold, as far as that is known without a download."""
        if self._index is None and self.source.hub_id is None:
            with suppress(InputError):  # `profile` needs no weights, and loading names what is wrong with them
                self.open_weights()
        if self._index is None:
            self._index = index_by_config(self.source, self.streamed_model, self.model.settings)
        return self._index

    def shape(self) -> TeacherShape:
        execution = self.streamed_model.execution
        return TeacherShape(
            layout=self.layout,
            frozen=self.index.frozen_forms(is_base=True),
            eager_attention=execution.reference or execution.attention == "eager",
            model_masks=execution.attention != "megatrain",
            shards_experts=execution.shards_experts,
            adds_experts=execution.adds_experts,
        )

    @property
    def adapter_fingerprint(self) -> str | None:
        return None if self.model.adapter is None else self.model.adapter.changes.fingerprint

    @property
    def folders(self) -> list[Path]:
        return [self.source.folder, *([self.source.adapter.folder] if self.source.adapter else [])]

    def engine_for(self, job: Job, plan: Plan, runtime: Runtime) -> Engine:
        """Its engine, with room for its weights. The job and the plan are the student's."""
        own = replace(plan, placement=job.teacher_placement(plan.placement))
        return Engine(self.streamed_model, job.teacher_job, own, OptimizerSettings(), runtime)

    def load(self, model_state: ModelState, ranks: Ranks, recorded: SourceRecord | None) -> SourceRecord | None:
        """All ranks call this together. Returns what identifies the weights, unless they are random."""
        stamp = self.source.stamp()
        weights = self.open_weights()
        ranks.main.barrier()  # so that no rank is still clearing the memory that they share
        with _about_the_teacher():
            found = self.model.fill(
                self.streamed_model, weights, model_state, only_the_device=not ranks.is_local_rank_zero
            )
        fingerprints = ranks.main.gather(found if ranks.is_local_rank_zero else None)
        if fingerprints[0] is None:
            return None
        if len(set(filter(None, fingerprints))) > 1:
            raise InputError("The machines have different weights in objective.teacher. Give each the same files.")
        if recorded is not None and recorded["fingerprint"] != fingerprints[0]:  # although the stamp is the same
            raise InputError(
                f"The weights in {self.source.folder} are not those that taught this run so far. Put those back, or "
                "give their new place as objective.teacher."
            )
        record = SourceRecord(stamp=ranks.main.of_first(stamp), fingerprint=fingerprints[0])
        if self.adapter_fingerprint is not None:
            record["adapter"] = self.adapter_fingerprint
        return record

    def differs_from(self, record: SourceRecord | None, report: Report) -> bool:
        """Whether its weights are other than the recorded ones. They are read only if their files may have changed."""
        if record is None:
            return False
        if record.get("adapter") != self.adapter_fingerprint:
            return True
        if record["stamp"] == self.source.stamp():
            return False
        weights = self.open_weights()
        assert weights is not None
        with _about_the_teacher():
            return fill_from_files(None, weights, report) != record["fingerprint"]


def set_up_teacher(
    model: FixedModel,
    student: tuple[PreTrainedConfig, ModelLayout, ExecutionConfig],
    request: Request,
    data: Data,
    device: torch.device,
    report: Report,
) -> tuple[Teacher, ExecutionConfig]:
    """The teacher, and the student's way of running. They share micro-batches and shards, so both must allow those.

    `request` is what the self-check was asked of the student, and `student` ends with its answer.
    """
    student_config, student_layout, ours = student
    config = without_dropout(model.source.config)
    with _about_the_teacher():
        layout = StreamedModel(config, torch.device("cpu"), ExecutionConfig(transforms=model.transforms)).layout
    for split in data.splits:
        _check_rows(split, request.longest_example - data.longest, config, layout.vocab_size)
    is_large = any(table.height * table.width > SHARD_SIZE for table in layout.tables)
    shared = replace(request, shards_vocabulary=request.shards_vocabulary or is_large)
    asked = replace(shared, packing=ours.packing, transforms=model.transforms)
    with _about_the_teacher():
        theirs = choose_execution(config, layout, replace(asked, shards_experts=bool(group_choices(layout))))
    for text in theirs.costs(asked_for_packing=ours.packing):
        report(Notice(text.replace("This model", "The teacher").replace("this model", "the teacher")))
    if shared != request or theirs.packing != ours.packing:
        ours = choose_execution(student_config, student_layout, replace(shared, packing=theirs.packing))
    have_tables = all(any(table.is_head for table in each.tables) for each in (student_layout, layout))
    of_teacher = theirs.why_not_chunked and theirs.why_not_chunked.replace("this model's", "the teacher's")
    ours = replace(
        ours,
        balancing=False,
        padding=ours.padding and theirs.padding,
        why_not_chunked=ours.why_not_chunked or of_teacher,
        shards_vocabulary=ours.shards_vocabulary and theirs.shards_vocabulary and have_tables,
    )
    return Teacher(model, replace(theirs, balancing=False, only_generates=True), device), ours


def _check_rows(examples: Examples, new_tokens: int, config: PreTrainedConfig, vocab_size: int) -> None:
    """Refuses an example that the teacher cannot read. Sampling may add `new_tokens` to each."""
    if examples.summary.distinct_ids[-1] >= vocab_size:
        first = int(np.argmax(examples.input_ids >= vocab_size))
        raise InputError(
            f"{examples.place(int(np.searchsorted(examples.offsets, first, 'right')) - 1)}: the id "
            f"{examples.input_ids[first]} is outside the teacher's vocabulary of {vocab_size:,}. Remove that token."
        )
    positions = reach_of(config).positions
    longest = int(examples.lengths.argmax())
    length = int(examples.lengths[longest]) + new_tokens
    if positions is not None and length > positions:
        what = "this prompt and objective.max_new_tokens make" if new_tokens else "this example has"
        fix = "Lower objective.max_new_tokens, or set" if new_tokens else "Set"
        raise InputError(
            f"{examples.place(longest)}: {what} {length:,} tokens, and the teacher has {positions:,} positions. "
            f"{fix} data.max_length to at most {positions}."
        )
