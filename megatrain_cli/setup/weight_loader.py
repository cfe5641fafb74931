"""The state that a run starts from: the source model, random weights, or its newest sound checkpoint."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from megatrain_cli.checkpoint.export_index import ExportIndex
from megatrain_cli.checkpoint.load import fill_from_checkpoint, fill_from_files, fill_randomly, fill_some_from_files
from megatrain_cli.checkpoint.reader import Checkpoint
from megatrain_cli.checkpoint.source_weights import SourceWeights, headers_of, match_weights
from megatrain_cli.checkpoint.tensors import DamagedError
from megatrain_cli.core.layout import ModelLayout
from megatrain_cli.errors import DiskError, InputError, RunError
from megatrain_cli.events import Notice, Report
from megatrain_cli.models.initial import deviation_of, small_tensors
from megatrain_cli.models.weight_map.matching import match_names
from megatrain_cli.quantities import counted
from megatrain_cli.run_folder.files import METRICS
from megatrain_cli.run_folder.folder import RunFolder
from megatrain_cli.setup.agreement import check_same
from megatrain_cli.setup.new_rows import NewRows, write_new_rows
from megatrain_cli.setup.resume import ResumeState, none_is_sound, passed_over, step_of
from megatrain_cli.setup.run_setup import Setup
from megatrain_cli.setup.untrained_tokens import choose_new_rows
from megatrain_cli.state.sharded import on_the_device
from megatrain_cli.state.unit_state import ModelState

# Towers, and buffers that older versions of transformers saved.
_EXPECTED_UNUSED = re.compile(r"vis|audio|projector|mtp|inv_freq$|masked_bias$|att(entio)?n\.bias$")


@dataclass(frozen=True)
class Start:
    contents: ExportIndex
    step: int
    metrics: bytes
    checkpoints: list[Path]  # the one that was loaded, and those before it
    source: dict[str, Any] | None  # what identifies the starting weights, unless they are random


@dataclass(frozen=True)
class Origin:
    """The weights that a run began with."""

    identity: dict[str, Any]  # with all else that decides what they compute
    is_loaded: bool  # in the run's store, which has not trained yet
    load: Callable[[ModelState, str], None]  # also takes why they are needed


def draw_weights(config: PreTrainedConfig, layout: ModelLayout, seed: int, store: ModelState, report: Report) -> None:
    fill_randomly(store, deviation_of(config), seed, small_tensors(config, layout, seed), report)


def _passed_through(names: list[str]) -> Notice:
    suspects = [name for name in names if re.search(r"\.\d+\.", name) and not _EXPECTED_UNUSED.search(name)]
    text = f"Not used by the text model, and exported unchanged: {counted(len(names), 'tensor')}"
    text += f", such as {(suspects or names)[0]}."
    doubt = " Unless such layers predict further tokens, check that config.json belongs to these weights."
    return Notice(text + doubt * bool(suspects), warning=bool(suspects))


class WeightLoader:
    """Making one finds the tensors and checks their names and shapes. `fill` reads their values."""

    def __init__(self, setup: Setup, history: ResumeState) -> None:
        self._setup = setup
        self._history = history
        self._weights: SourceWeights | None = None
        if history.checkpoints:
            self._weights = self._match(history.checkpoints[0])
        elif setup.recipe.model.init == "pretrained":
            with setup.ranks.fetching():
                self._weights = setup.open_weights()
        self.contents = setup.export_index_by_config() if self._weights is None else ExportIndex.of(self._weights)

    def fill(self, store: ModelState, folder: RunFolder, report: Report) -> Start:
        setup = self._setup
        if self._history.checkpoints:
            return self._resume(store, folder, report)
        if self._weights is None:
            if any(name.endswith(("vision_config", "audio_config")) for name in setup.source.config_json):
                text = "model.init=random draws the text model alone, so the export has no towers."
                report(Notice(f"{text} Load it as a {type(setup.streamed_model.model).__name__}."))
            self._draw(store, report)
            return Start(self.contents, 0, b"", [], None)
        if self.contents.unused:
            report(_passed_through([tensor.name for tensor in self.contents.unused]))
        new_rows = setup.ranks.on_rank_zero(partial(choose_new_rows, setup, self._weights, report))
        fingerprint = self._load(store, self._weights, new_rows, report)
        source: dict[str, Any] = {"stamp": setup.source.stamp(), "fingerprint": fingerprint}
        if new_rows:
            source["new_rows"] = new_rows
        return Start(self._to_write(self.contents), 0, b"", [], setup.ranks.main.of_first(source))

    def _to_write(self, contents: ExportIndex) -> ExportIndex:
        return contents.in_memory() if self._setup.ranks.is_rank_zero else replace(contents, unused=[])

    def _to_fill(self, store: ModelState) -> ModelState:
        """A machine's first rank fills all that they share, so none may still be using that."""
        self._setup.ranks.main.barrier()
        return store if self._setup.ranks.is_local_rank_zero else on_the_device(store)

    def _draw(self, store: ModelState, report: Report) -> None:
        setup = self._setup
        draw_weights(
            setup.source.config, setup.streamed_model.layout, setup.recipe.train.seed, self._to_fill(store), report
        )
        setup.ranks.main.barrier()

    def _load(self, store: ModelState, weights: SourceWeights, new_rows: dict[str, NewRows], report: Report) -> str:
        """Returns the fingerprint of the weights as their files have them."""
        ranks = self._setup.ranks
        own = self._to_fill(store)
        fingerprint = ""
        if ranks.is_local_rank_zero:
            fingerprint = fill_from_files(own, weights, report)
        else:
            fill_some_from_files(own, weights)
        write_new_rows(own, weights, new_rows)
        check_same(ranks, {"the model's weights": fingerprint} if fingerprint else {})
        return ranks.main.of_first(fingerprint)

    def origin(self, source: dict[str, Any] | None, report: Report) -> Origin:
        """`source` is as in `Start`."""
        setup = self._setup
        new_rows = (source or {}).get("new_rows", {})

        def load(store: ModelState, why: str) -> None:
            if source is None:
                self._draw(store, report)
            elif not setup.source.stamp():
                raise InputError(f"{why}, and {setup.recipe.model.path} holds no weights now. Put them back.")
            elif self._load(store, setup.open_weights(), new_rows, report) != source["fingerprint"]:
                raise InputError(f"{why}, and those in {setup.source.folder} have changed. Put them back.")

        identity: dict[str, Any] = {
            "weights": setup.recipe.train.seed if source is None else source["fingerprint"],
            "config": setup.source.config_json,
            "precision": setup.precision,
            "attention": setup.recipe.model.attention,
        }
        if new_rows:
            identity["new_rows"] = new_rows
        return Origin(identity, not self._history.checkpoints, load)

    def _resume(self, store: ModelState, folder: RunFolder, report: Report) -> Start:
        for index, checkpoint in enumerate(self._history.checkpoints):
            own = self._to_fill(store)
            damage = None
            try:
                weights = self._match(checkpoint)
                contents = self._to_write(ExportIndex.of(weights))
                fill_from_checkpoint(own, checkpoint, weights, report)
            except DamagedError as error:
                damage = passed_over(checkpoint.folder, error)
            except DiskError as error:
                # It may be sound, and readable tomorrow, so only the user may give it up.
                raise RunError(f"{error} To resume from the one before, move {checkpoint.folder} away.") from error
            # Each machine has read only its own moments.
            if damage := next(filter(None, self._setup.ranks.main.gather(damage)), None):
                report(damage)
                continue
            report(Notice(f"Resuming from {checkpoint.folder.name}."))
            kept = [older.folder for older in self._history.checkpoints[index:]]
            source = (checkpoint.training or {})["source"]
            return Start(contents, step_of(checkpoint), checkpoint.files[METRICS], kept, source)
        raise none_is_sound(folder)

    def _match(self, checkpoint: Checkpoint) -> SourceWeights:
        model = self._setup.streamed_model.model
        layout = self._setup.streamed_model.layout
        weight_map = match_names(model, layout, headers_of(checkpoint.tensors), checkpoint.folder)
        return match_weights(checkpoint.tensors, layout, weight_map)
