"""The model that a student learns from: its files, its weights and its engine."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import torch

from megatrain_cli.checkpoint.export_index import ExportIndex
from megatrain_cli.checkpoint.load import fill_from_files
from megatrain_cli.checkpoint.source_weights import SourceWeights
from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.engine.engine import Engine
from megatrain_cli.errors import InputError, UnsupportedError
from megatrain_cli.events import Event, Notice, Progress, Report
from megatrain_cli.models.config_settings import without_dropout
from megatrain_cli.models.execution import ExecutionConfig
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.plan.job import Job, Plan, TeacherShape
from megatrain_cli.recipe.earlier_run import hub_reference
from megatrain_cli.recipe.schema import ModelSettings, OptimizerSettings, Recipe
from megatrain_cli.run_files import RECORD, SUMMARY
from megatrain_cli.run_folder.records import SourceRecord
from megatrain_cli.runtime import Runtime
from megatrain_cli.setup.fixed_model import FixedModel
from megatrain_cli.setup.model_weights import index_by_config
from megatrain_cli.state.unit_state import ModelState


@contextmanager
def about_the_teacher() -> Iterator[None]:
    """Has an error of the code that any model goes through name the teacher, and its keys."""
    try:
        yield
    except UnsupportedError as error:
        raise InputError(f"objective.teacher cannot be run exactly, so it is refused: {error.reason}.") from error
    except InputError as error:
        text = re.sub(r"(?<![\w/.-])model\.(base|revision|init|overrides)\b", r"objective.teacher_\1", str(error))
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
    if run is not None and Path(objective.teacher).is_absolute() and not Path(objective.teacher).exists():
        raise InputError(
            f"The run in {run.folder} needs its teacher to go on, and {objective.teacher} is gone. Put it back, or "
            "give its new place as objective.teacher."
        )
    settings = ModelSettings(
        path=objective.teacher,
        base=objective.teacher_base,
        revision=(run.commits.get(reference) if run else None) or objective.teacher_revision,
        init=objective.teacher_init,
        overrides=objective.teacher_overrides,
        attention=recipe.model.attention,
        trust_remote_code=recipe.model.trust_remote_code,
    )
    with about_the_teacher():
        model = FixedModel(settings, "Teaching", lambda event: _as_the_teachers(report, event))
    named = model.source.adapter or model.source
    if any((folder / RECORD).exists() and not (folder / SUMMARY).exists() for folder in named.folder.parents[:2]):
        text = f"The teacher, {named.folder}, belongs to an unfinished run, which may delete it as it goes on."
        report(Notice(f"{text} This run would then be unable to resume. To be safe, teach from a copy.", warning=True))
    commits = recipe.provenance.commits | ({} if named.hub_id is None else {reference: named.folder.name})
    return replace(recipe, provenance=replace(recipe.provenance, commits=commits)), model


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
            with about_the_teacher():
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
        with about_the_teacher():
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
        with about_the_teacher():
            return fill_from_files(None, weights, report) != record["fingerprint"]
