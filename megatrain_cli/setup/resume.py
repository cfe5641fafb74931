"""What a run folder holds already, and whether this start may go on from it."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from megatrain_cli.checkpoint.load import fill_from_files
from megatrain_cli.checkpoint.native import Checkpoint, open_checkpoint
from megatrain_cli.checkpoint.tensors import DamagedError
from megatrain_cli.data.order import no_step_left
from megatrain_cli.errors import InputError
from megatrain_cli.events import Notice, Report
from megatrain_cli.quantities import counted, some
from megatrain_cli.run_files import METRICS, RECORD, read_json_object
from megatrain_cli.run_folder import kept_models
from megatrain_cli.run_folder.folder import RunFolder
from megatrain_cli.run_folder.records import Amendment, FinishedRun, Identity, RunRecord, SourceRecord, parse_metrics
from megatrain_cli.scoreboard import NEW_HELD_OUT
from megatrain_cli.setup.identity import AMENDABLE, HARMLESS, STOP_IDS, TOKENS, changes, describe_changes
from megatrain_cli.setup.run_setup import Precision, Setup

_WAY_OUT = "Choose another output.dir, or use --restart to discard that run."


@dataclass(frozen=True)
class ResumeState:
    """What earlier starts have left in a run folder."""

    checkpoints: Sequence[Checkpoint] = ()  # newest first; their arrays are not checked yet
    record: RunRecord | None = None
    finished: FinishedRun | None = None
    may_amend: bool = False

    @property
    def amendments(self) -> list[Amendment]:
        """Those of the last start, which may be more than any checkpoint has."""
        return self.record.get("amendments", []) if self.record else []

    @property
    def precision(self) -> Precision | None:
        return self.record["identity"]["train.precision"] if self.record else None

    @property
    def step(self) -> int:
        return record_in(self.checkpoints[0])["step"] if self.checkpoints else 0


def record_in(checkpoint: Checkpoint) -> RunRecord:
    return cast(RunRecord, checkpoint.training)


def amendments_in(checkpoint: Checkpoint) -> list[Amendment]:
    return record_in(checkpoint).get("amendments", [])


def read_resume_state(folder: RunFolder, report: Report) -> ResumeState:
    checkpoints = []
    for path in folder.checkpoints():
        try:
            checkpoints.append(open_checkpoint(path))
        except DamagedError as error:
            report(passed_over(path, error.fault))
    record = _latest_record(folder, checkpoints[0]) if checkpoints else folder.record()
    return ResumeState(checkpoints, record, folder.finished_run())


def _latest_record(folder: RunFolder, checkpoint: Checkpoint) -> RunRecord:
    """The checkpoint's record, as run.json has amended it since."""
    record = record_in(checkpoint)
    with suppress(LookupError, TypeError, AttributeError):  # a run can go on without a sound run.json
        latest = read_json_object(folder.path / RECORD)
        is_later = latest["amendments"][-1]["step"] >= record["step"]
        if is_later and changes(record["identity"], latest["identity"]).keys() <= AMENDABLE:
            amended = {key: latest[key] for key in ("identity", "amendments", "written_keys")}
            return cast(RunRecord, {**record, **amended})
    return record


def passed_over(checkpoint: Path, fault: str) -> Notice:
    return Notice(f"The checkpoint {checkpoint.name} is damaged, and is passed over: {fault}.", warning=True)


def none_is_sound(folder: RunFolder) -> InputError:
    return InputError(
        f"No checkpoint in {folder.path} is sound, and nothing was deleted. Restore one from a copy, or use --restart "
        "to train from the beginning."
    )


def record_of(setup: Setup, identity: Identity, source: SourceRecord | None, teacher: SourceRecord | None) -> RunRecord:
    provenance = setup.recipe.provenance
    record: RunRecord = {
        "identity": identity,
        "source": source,
        "total_steps": setup.total_steps,
        "written_keys": sorted(provenance.written),
        "defaults": provenance.defaults,
        "commits": provenance.commits,
        "folders": list(provenance.folders),
        "held_out": setup.held_out_fingerprint,
        "amendments": list(setup.amendments),
    }
    if teacher is not None:
        record["teacher"] = teacher
    return record


def amends_now(resume: ResumeState, identity: Identity) -> bool:
    """Whether this start asks for a change that the last one did not have."""
    return resume.may_amend and resume.record is not None and bool(changes(resume.record["identity"], identity))


def has_new_held_out(record: RunRecord | None, setup: Setup) -> bool:
    """Whether this start evaluates on other rows than the record's did, so that their losses do not compare."""
    return record is not None and record.get("held_out", setup.held_out_fingerprint) != setup.held_out_fingerprint


def held_out_changes(checkpoint: Checkpoint, setup: Setup) -> list[int]:
    """The steps after which the run has had other held-out rows, if this start goes on from the checkpoint."""
    record = record_in(checkpoint)
    earlier = [line["step"] - 1 for line in parse_metrics(checkpoint.files[METRICS]) if line.get(NEW_HELD_OUT)]
    return [*earlier, record["step"]] if has_new_held_out(record, setup) else earlier


def _is_out_of_patience(resume: ResumeState, folder: RunFolder, setup: Setup) -> bool:
    if has_new_held_out(resume.record, setup):
        return False
    return folder.stored_scores(setup.amended_after).is_out_of(setup.recipe.train.patience)


def is_finished(resume: ResumeState, folder: RunFolder, setup: Setup, identity: Identity, report: Report) -> bool:
    """Whether nothing is left to do. Raises unless this start is the folder's run, and can do what is asked."""
    _check_same_run(resume, folder, setup, identity, report)
    finished = resume.finished
    export = folder.adapter if setup.is_lora else folder.model
    if finished is None and not folder.checkpoints() and export.exists():
        # Killed between the export and the summary.
        steps = (folder.path / METRICS).read_bytes().count(b"\n")
        finished = FinishedRun(steps, setup.recipe.output.dtype, folder.model.exists())
    done = finished.steps if finished else resume.step
    if setup.total_steps == done and amends_now(resume, identity):
        raise no_step_left(done, setup.recipe.train)
    if setup.total_steps < done:
        raise InputError(
            f"{folder.path} has trained {done:,} steps, and the recipe asks for {setup.total_steps:,}. {_WAY_OUT}"
        )
    if finished is not None and (setup.total_steps == done or _is_out_of_patience(resume, folder, setup)):
        needs_model = finished.has_model or setup.recipe.model.init == "random"
        is_there = export.is_dir() and (folder.model.is_dir() or not needs_model)
        is_exported = is_there and _is_exported_as_asked(finished, setup, resume)
        if is_exported or not setup.recipe.output.export:
            return True
    if resume.checkpoints:
        if setup.is_lora and setup.recipe.model.init == "pretrained" and not setup.source.stamp():
            raise InputError(
                f"A LoRA checkpoint does not hold the base, and {setup.recipe.model.path} holds no weights now. Put "
                "them back, or give their new place as model.path."
            )
        if resume.step < done:
            text = f"The newest checkpoint is of step {resume.step:,}, so the steps up to {done:,} are trained again."
            report(Notice(text, warning=True))
        if (planned := record_in(resume.checkpoints[0])["total_steps"]) != setup.total_steps:
            text = f"The run was to have {counted(planned, 'step')} and now has {setup.total_steps:,}"
            report(Notice(f"{text}; the schedule follows.", warning=setup.total_steps < planned))
        return False
    if folder.checkpoints():
        raise none_is_sound(folder)
    if finished is not None:
        can_merge = setup.is_lora and export.is_dir() and setup.recipe.model.init == "pretrained"
        merging = f"`megatrain convert` merges {folder.adapter} in any dtype. " if can_merge else ""
        raise InputError(
            f"The run in {folder.path} has finished and has no checkpoint, so it cannot train further or export "
            f"again. {merging}{_WAY_OUT}"
        )
    if resume.record is not None:
        text = f"The run in {folder.path} stopped before its first checkpoint. It starts again."
        trained = [str(path) for path in kept_models.list_all(folder.path) if kept_models.step_of(path)]
        if trained:
            models = some(trained, most=1)
            if setup.recipe.output.checkpoint_every is None:  # they may be all that is left of days of training
                raise InputError(
                    f"The run in {folder.path} has no checkpoint to go on from, and starting again would delete "
                    f"{models}. {_WAY_OUT}"
                )
            text += f" Once the model has loaded, that discards {models}."
        report(Notice(text, warning=bool(trained)))
    return False


def _is_exported_as_asked(finished: FinishedRun, setup: Setup, resume: ResumeState) -> bool:
    if finished.dtype == setup.export_dtype:
        return True
    if finished.dtype != setup.recipe.output.dtype:
        return False
    # Earlier releases rounded to the source's dtype after fp32 arithmetic. The last checkpoint has what was lost.
    can_mend = resume.step == finished.steps
    return not can_mend or all(tensor.dtype == tensor.array.dtype for tensor in resume.checkpoints[0].tensors)


def _check_same_run(resume: ResumeState, folder: RunFolder, setup: Setup, identity: Identity, report: Report) -> None:
    if (record := resume.record) is None:
        return
    found = changes(record["identity"], identity)
    can_amend = bool(resume.checkpoints and found) and found.keys() <= AMENDABLE
    if resume.may_amend:
        found = {name: values for name, values in found.items() if name not in AMENDABLE}
    changed = describe_changes(found)
    is_from_an_earlier_version = "defaults" not in record
    checks_stop_ids = is_from_an_earlier_version and STOP_IDS not in changed and not setup.data.is_changed
    if checks_stop_ids and _saved_stop_ids_differ(resume, setup):
        changed.append(STOP_IDS)
        can_amend = False
    if not changed and _weights_differ(record["source"], setup, report):
        changed.append(f"the model's weights (now those of {setup.recipe.model.path})")
    if not changed and setup.teacher is not None and setup.teacher.differs_from(record.get("teacher"), report):
        changed.append(f"the teacher's weights (now those of {setup.recipe.objective.teacher})")
    if not changed:
        return
    lines = [f"{folder.path} holds a run that differs in: {'; '.join(changed)}."]
    left_out = set(record.get("written_keys", [])) - set(setup.recipe.provenance.written) - HARMLESS
    if left_out:
        lines.append(f"Its last start set {', '.join(sorted(left_out))}, which this one leaves out.")
    if is_from_an_earlier_version and {TOKENS, STOP_IDS} & set(changed):
        lines.append(
            "An earlier version of megatrain began it. If you changed nothing, then a fix since has changed its "
            "tokens or stop ids (see CHANGELOG.md), and it cannot go on as it was."
        )
    if resume.may_amend:
        lines.append("--amend changes only the learning rate, its schedule, the clipping and the data.")
    elif can_amend:
        lines.append(f"To go on from step {resume.step:,} with that change, keeping AdamW's state, add --amend.")
    if resume.checkpoints:
        lines.append(
            f"Its training is kept in {resume.checkpoints[0].folder}, which `megatrain convert` exports, and which can "
            "be the model.path of a new run."
        )
    raise InputError("\n".join([*lines, _WAY_OUT]))


def _saved_stop_ids_differ(resume: ResumeState, setup: Setup) -> bool:
    """Only GRPO's identity has stop ids, but every checkpoint has the generation config that it was saved with."""

    def stop_ids(files: dict[str, bytes]) -> set[int]:
        try:
            ids = json.loads(files["generation_config.json"])["eos_token_id"]
            return set(ids if isinstance(ids, list) else [ids])
        except (ValueError, LookupError, TypeError):
            return set()

    return bool(resume.checkpoints) and stop_ids(resume.checkpoints[0].files) != stop_ids(setup.auxiliary_files)


def _weights_differ(source: SourceRecord | None, setup: Setup, report: Report) -> bool:
    if source is None:
        return False
    if not setup.source.stamp():
        if not setup.is_lora:  # which cannot go on without them
            report(Notice(f"{setup.recipe.model.path} holds no weights now, so they are not compared.", warning=True))
        return False
    is_same_adapter = source.get("adapter") == (setup.adapter.changes.fingerprint if setup.adapter else None)
    if is_same_adapter and source["stamp"] == setup.source.stamp():
        return False
    if setup.is_lora and not is_same_adapter:  # in any other run, the fingerprint is of the merged weights
        return True
    return fill_from_files(None, setup.open_weights(), report) != source["fingerprint"]
