"""The state that a run starts from: the source model, random weights, or its newest sound checkpoint."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from megatrain_cli.checkpoint.export_index import ExportIndex
from megatrain_cli.checkpoint.frozen.source import attach_files
from megatrain_cli.checkpoint.load import (
    draw_adapters,
    fill_from_checkpoint,
    fill_from_files,
    match_to_model,
    match_trained,
)
from megatrain_cli.checkpoint.native import FULL_STATE, Checkpoint, FrozenFileError, block_checksums
from megatrain_cli.checkpoint.source_weights import SourceWeights
from megatrain_cli.checkpoint.tensors import DamagedError
from megatrain_cli.distributed import heartbeat
from megatrain_cli.errors import DiskError, InputError, RunError
from megatrain_cli.events import Notice, Report
from megatrain_cli.objectives.base import InitialWeights
from megatrain_cli.quantities import counted
from megatrain_cli.run_files import METRICS
from megatrain_cli.run_folder.folder import RunFolder
from megatrain_cli.run_folder.records import NewRows, SourceRecord
from megatrain_cli.setup.adapters import start_trained_rows
from megatrain_cli.setup.identity import check_same
from megatrain_cli.setup.model_weights import draw_weights, open_weights
from megatrain_cli.setup.resume import ResumeState, none_is_sound, passed_over, record_in
from megatrain_cli.setup.run_setup import Setup
from megatrain_cli.setup.starting_adapter import check_base
from megatrain_cli.setup.untrained_tokens import choose_new_rows, write_new_rows
from megatrain_cli.state.unit_state import ModelState, on_the_device, without_frozen_matrices

# Towers, and buffers that older versions of transformers saved.
_EXPECTED_UNUSED = re.compile(r"vis|audio|projector|mtp|inv_freq$|masked_bias$|att(entio)?n\.bias$")


@dataclass(frozen=True)
class Start:
    """Where a start finds the run, once its state is loaded."""

    export_index: ExportIndex
    source: SourceRecord | None
    step: int = 0
    metrics: bytes = b""
    checkpoints: Sequence[Path] = ()  # the one that was loaded, and those before it
    restored_frozen: bool = False  # its frozen weights were damaged, and came from the source
    teacher: SourceRecord | None = None


def _passed_through(names: list[str]) -> Notice:
    suspects = [name for name in names if re.search(r"\.\d+\.", name) and not _EXPECTED_UNUSED.search(name)]
    text = f"Not used by the text model, and exported unchanged: {counted(len(names), 'tensor')}"
    text += f", such as {(suspects or names)[0]}."
    if suspects:
        text += " Unless such layers predict further tokens, check that config.json belongs to these weights."
    return Notice(text, warning=bool(suspects))


class WeightLoader:
    """Loads a run's state. Making one finds the tensors and checks their names and shapes; `load` reads them."""

    def __init__(self, setup: Setup, resume: ResumeState, report: Report) -> None:
        self._report = report
        self._setup = setup
        self._resume = resume
        self._weights: SourceWeights | None = None
        self._started_in: ModelState | None = None  # the state that last got the starting weights
        self._base_stamp: str | None = None  # of the source, when a LoRA run's base was loaded from it
        if resume.checkpoints and not setup.is_lora:
            self._weights = self._match(resume.checkpoints[0])
        elif setup.recipe.model.init == "pretrained":
            with setup.ranks.fetching():
                self._weights = setup.open_weights()
            if setup.adapter is not None and not resume.checkpoints:
                base = open_weights(setup.source, setup.streamed_model, setup.recipe.model)
                setup.ranks.on_rank_zero(partial(check_base, setup.source, base, report))
        self.export_index = setup.export_index_by_config() if self._weights is None else ExportIndex.of(self._weights)

    def load(self, model_state: ModelState, folder: RunFolder) -> Start:
        setup = self._setup
        if self._resume.checkpoints:
            return self._load_checkpoint(model_state, folder)
        if self._weights is None:
            if any(name.endswith(("vision_config", "audio_config")) for name in setup.source.config_json):
                text = "model.init=random draws the text model alone, so the export has no towers."
                self._report(Notice(f"{text} Load it as a {type(setup.streamed_model.model).__name__}."))
            self._draw(model_state)
            return Start(self.export_index, source=None)
        if formats := self._weights.trained_formats():
            text = f"The weights to train are stored in {' and '.join(formats)}"
            self._report(Notice(f"{text}. They are decoded into fp32, and exported as floats."))
        if self.export_index.unused:
            self._report(_passed_through([tensor.name for tensor in self.export_index.unused]))
        started = setup.as_started(self._weights)
        new_rows = setup.ranks.on_rank_zero(partial(choose_new_rows, setup, started, self._report))
        fingerprint = self._load_source(model_state, self._weights, new_rows)
        source = SourceRecord(stamp=setup.source.stamp(), fingerprint=fingerprint)
        if new_rows:
            source["new_rows"] = new_rows
        if setup.adapter is not None:
            source["adapter"] = setup.adapter.changes.fingerprint
        return Start(self._to_write(self.export_index), setup.ranks.main.of_first(source))

    def _to_write(self, export_index: ExportIndex) -> ExportIndex:
        """LoRA needs no unused tensors in memory, since it merges from the source's files."""
        if self._setup.ranks.is_rank_zero and not self._setup.is_lora:
            return export_index.in_memory()
        return replace(export_index, unused=[])

    def _to_fill(self, model_state: ModelState) -> ModelState:
        """The part of the state that this rank fills. The first on a machine fills all that they share."""
        self._setup.ranks.main.barrier()  # so that no rank is still using it
        return model_state if self._setup.ranks.is_local_rank_zero else on_the_device(model_state)

    def _draw(self, model_state: ModelState) -> None:
        setup = self._setup
        local_state = self._to_fill(model_state)
        draw_weights(setup.source.config, setup.layout, setup.recipe.train.seed, local_state, self._report)
        self._start_adapters(local_state, None, {})
        setup.ranks.main.barrier()

    def _start_adapters(
        self, local_state: ModelState, weights: SourceWeights | None, new_rows: dict[str, NewRows]
    ) -> None:
        """Writes the values that the adapters have before the first step, if there are any."""
        draw_adapters(local_state, self._setup.recipe.train.seed, self._report)
        if weights is not None:
            start_trained_rows(local_state, self._setup, weights, new_rows)

    def _load_source(self, model_state: ModelState, weights: SourceWeights, new_rows: dict[str, NewRows]) -> str:
        """Returns the fingerprint of the weights as their files have them."""
        ranks = self._setup.ranks
        stamp = self._setup.source.stamp()
        local_state = self._to_fill(model_state)
        fingerprint = fill_from_files(local_state, weights, self._report)
        attach_files(model_state, weights)
        started = self._setup.as_started(weights)
        self._start_adapters(local_state, started, new_rows)
        if self._setup.adapter is not None and self._setup.is_lora:
            self._setup.adapter.fill(local_state, weights, self._report)
        write_new_rows(local_state, started, new_rows)
        # The fingerprint of any other rank is of a part alone.
        check_same(ranks, {"the model's weights": fingerprint} if ranks.is_local_rank_zero else {})
        self._base_stamp = stamp if self._setup.is_lora else None
        return ranks.main.of_first(fingerprint)

    def initial_weights(self, source: SourceRecord | None) -> InitialWeights:
        setup = self._setup
        new_rows = source.get("new_rows", {}) if source else {}

        identity: dict[str, object] = {
            "weights": setup.recipe.train.seed if source is None else source["fingerprint"],
            "config": setup.source.config_json,
            "precision": setup.precision,
            "attention": setup.recipe.model.attention,
        }
        if new_rows:
            identity["new_rows"] = new_rows
        if source is not None and "adapter" in source:
            identity["adapter"] = source["adapter"]
        if setup.recipe.optimizer.state != FULL_STATE:  # it may round the starting weights
            identity["state"] = setup.recipe.optimizer.state
        return InitialWeights(identity, not self._resume.checkpoints, partial(self._load_again, source))

    def _load_again(self, source: SourceRecord | None, model_state: ModelState, why: str) -> None:
        """Loads the weights that a resumed run began from. `why` opens the error, if they are not to be had."""
        setup = self._setup
        fix = "Put them back, or give their new place as model.path."
        self._started_in = model_state
        if source is None:
            self._draw(model_state)
            return
        if not setup.source.stamp():
            raise InputError(f"{why}, and {setup.recipe.model.path} holds no weights now. {fix}")
        with setup.ranks.fetching():
            weights = setup.open_weights()
        new_rows = source.get("new_rows", {})
        if all(setup.ranks.main.gather(self._base_stamp == setup.source.stamp())):
            # The trained state and the reference share their frozen matrices, and one of the two has loaded them.
            self._load_source(without_frozen_matrices(model_state), weights, new_rows)
        elif self._load_source(model_state, weights, new_rows) != source["fingerprint"]:
            raise InputError(f"{why}, and those in {setup.source.folder} have changed. {fix}")

    def _load_checkpoint(self, model_state: ModelState, folder: RunFolder) -> Start:
        setup = self._setup
        restored = False
        if setup.is_lora and self._started_in is not model_state:
            source = record_in(self._resume.checkpoints[0])["source"]
            self._load_again(source, model_state, "A LoRA checkpoint does not hold the starting weights")
        for index, checkpoint in enumerate(self._resume.checkpoints):
            outcome = self._fill(model_state, checkpoint, with_frozen=not restored)
            if isinstance(outcome, FrozenFileError):
                self._restore_frozen(model_state, checkpoint, outcome.fault)
                restored = True
                outcome = self._fill(model_state, checkpoint, with_frozen=False)
            if not isinstance(outcome, ExportIndex):
                self._report(passed_over(checkpoint.folder, outcome.fault))
                continue
            self._report(Notice(f"Resuming from {checkpoint.folder.name}."))
            kept = [older.folder for older in self._resume.checkpoints[index:]]
            record = record_in(checkpoint)
            source = record["source"]
            if setup.is_lora and source is not None:  # the base may have moved, and was just found to be the same
                source = {**source, "stamp": setup.ranks.main.of_first(setup.source.stamp())}
            return Start(outcome, source, record["step"], checkpoint.files[METRICS], kept, restored)
        raise none_is_sound(folder)

    def _fill(
        self, model_state: ModelState, checkpoint: Checkpoint, *, with_frozen: bool
    ) -> ExportIndex | DamagedError | FrozenFileError:
        """Loads a checkpoint, and returns its index, or else the damage that any rank has found."""
        local_state = self._to_fill(model_state)
        damage = None
        try:
            if self._setup.is_lora:
                weights = match_trained(checkpoint, self._setup.layout)
                export_index = self._to_write(self.export_index)
                left = {tensor.names[0] for tensor in self._setup.layout.tensors if not tensor.trained}
            else:
                weights = self._match(checkpoint)
                export_index = self._to_write(ExportIndex.of(weights))
                left = set() if with_frozen else weights.held_in(checkpoint.frozen)
            fill_from_checkpoint(local_state, checkpoint, weights, self._report, left)
        except (DamagedError, FrozenFileError) as error:
            damage = error
        except DiskError as error:
            # It may be sound, and readable tomorrow, so only the user may give it up.
            raise RunError(f"{error} To resume from the one before, move {checkpoint.folder} away.") from error
        # Each machine has read only its own moments.
        return next(filter(None, self._setup.ranks.main.gather(damage)), None) or export_index

    def _restore_frozen(self, model_state: ModelState, checkpoint: Checkpoint, fault: str) -> None:
        """Loads all the starting weights, of which the checkpoint is then to replace all but the frozen ones."""
        source = record_in(checkpoint)["source"]
        origin = "drawn again from train.seed" if source is None else f"read from {self._setup.recipe.model.path}"
        damaged = f"The frozen weights of {checkpoint.folder.name} are damaged: {fault}."
        try:
            self._load_again(source, model_state, "A resume takes them from the starting weights")
            if source is None:
                self._setup.ranks.main.together(partial(self._check_drawn, model_state, checkpoint))
        except InputError as error:
            raise InputError(
                f"{damaged} {error} Or copy that file from any sound checkpoint of this run. Nothing was deleted."
            ) from error
        text = f"{damaged} They were {origin} instead, and are the same. The next checkpoint gets a sound file."
        self._report(Notice(text, warning=True))

    def _check_drawn(self, model_state: ModelState, checkpoint: Checkpoint) -> None:
        """Random weights have no fingerprint, so they are held to the manifest's checksums."""
        for state in model_state.values():
            if not self._setup.ranks.writes(state.owner):
                continue
            for tensor in self.export_index.saved_tensors(state, lambda: None):
                if tensor.name in checkpoint.frozen and block_checksums(tensor.array) != checkpoint.frozen[tensor.name]:
                    raise InputError(
                        f"train.seed now draws other values for {tensor.name}. Resume with the versions of megatrain "
                        "and numpy that began the run."
                    )
            heartbeat.beat()

    def _match(self, checkpoint: Checkpoint) -> SourceWeights:
        return match_to_model(checkpoint.tensors, self._setup.streamed_model, checkpoint.folder)
