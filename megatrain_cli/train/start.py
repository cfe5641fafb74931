"""The state that a run starts from: the source model, random weights, or its newest sound checkpoint."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from megatrain_cli.errors import DiskError, InputError, RunError
from megatrain_cli.events import Notice, Report
from megatrain_cli.models.initial import deviation_of, small_tensors
from megatrain_cli.models.names import match_names
from megatrain_cli.plan.layout import ModelLayout
from megatrain_cli.quantities import counted
from megatrain_cli.store.archive import Archive
from megatrain_cli.store.contents import Contents
from megatrain_cli.store.fill import fill_from_checkpoint, fill_from_files, fill_randomly
from megatrain_cli.store.run_files import METRICS
from megatrain_cli.store.source_weights import SourceWeights, headers_of, match_weights
from megatrain_cli.store.state import Store
from megatrain_cli.store.tensors import DamagedError
from megatrain_cli.train.history import History, none_is_sound, passed_over, step_of
from megatrain_cli.train.run_folder import RunFolder
from megatrain_cli.train.setup import Setup
from megatrain_cli.train.untrained_tokens import warn_of_untrained_tokens

# Towers, and buffers that older versions of transformers saved.
_EXPECTED_UNUSED = re.compile(r"vis|audio|projector|mtp|inv_freq$|masked_bias$|att(entio)?n\.bias$")


@dataclass(frozen=True)
class Start:
    contents: Contents
    step: int
    metrics: bytes
    checkpoints: list[Path]  # the one that was loaded, and those before it
    source: dict[str, str] | None  # what identifies the starting weights, unless they are random


@dataclass(frozen=True)
class Origin:
    """The weights that a run began with."""

    identity: dict[str, Any]  # with all else that decides what they compute
    is_loaded: bool  # in the run's store, which has not trained yet
    load: Callable[[Store, str], None]  # also takes why they are needed


def draw_weights(config: PreTrainedConfig, layout: ModelLayout, seed: int, store: Store, report: Report) -> None:
    fill_randomly(store, deviation_of(config), seed, small_tensors(config, layout, seed), report)


def _passed_through(names: list[str]) -> Notice:
    suspects = [name for name in names if re.search(r"\.\d+\.", name) and not _EXPECTED_UNUSED.search(name)]
    text = f"Not used by the text model, and exported unchanged: {counted(len(names), 'tensor')}"
    text += f", such as {(suspects or names)[0]}."
    doubt = " Unless such layers predict further tokens, check that config.json belongs to these weights."
    return Notice(text + doubt * bool(suspects), warning=bool(suspects))


class Starter:
    """Making one finds the tensors and checks their names and shapes. `fill` reads their values."""

    def __init__(self, setup: Setup, history: History) -> None:
        self._setup = setup
        self._history = history
        self._weights: SourceWeights | None = None
        if history.checkpoints:
            self._weights = self._match(history.checkpoints[0])
        elif setup.recipe.model.init == "pretrained":
            self._weights = setup.open_weights()
        self.contents = setup.contents_by_config() if self._weights is None else Contents.of(self._weights)

    def fill(self, store: Store, folder: RunFolder, report: Report) -> Start:
        setup = self._setup
        if self._history.checkpoints:
            return self._resume(store, folder, report)
        if self._weights is None:
            if any(name.endswith(("vision_config", "audio_config")) for name in setup.source.config_json):
                text = "model.init=random draws the text model alone, so the export has no towers."
                report(Notice(f"{text} Load it as a {type(setup.skeleton.model).__name__}."))
            self._draw(store, report)
            return Start(self.contents, 0, b"", [], None)
        if self.contents.unused:
            report(_passed_through([tensor.name for tensor in self.contents.unused]))
        source = {"stamp": setup.source.stamp(), "fingerprint": fill_from_files(store, self._weights, report)}
        warn_of_untrained_tokens(setup, store, report)
        return Start(self.contents.in_memory(), 0, b"", [], source)

    def _draw(self, store: Store, report: Report) -> None:
        draw_weights(
            self._setup.source.config, self._setup.skeleton.layout, self._setup.recipe.train.seed, store, report
        )

    def origin(self, source: dict[str, str] | None, report: Report) -> Origin:
        """`source` is as in `Start`."""
        setup = self._setup

        def load(store: Store, why: str) -> None:
            if source is None:
                self._draw(store, report)
            elif not setup.source.stamp():
                raise InputError(f"{why}, and {setup.source.folder} holds no weights now. Put them back.")
            elif fill_from_files(store, setup.open_weights(), report) != source["fingerprint"]:
                raise InputError(f"{why}, and those in {setup.source.folder} have changed. Put them back.")

        identity = {
            "weights": setup.recipe.train.seed if source is None else source["fingerprint"],
            "config": setup.source.config_json,
            "precision": setup.precision,
            "attention": setup.recipe.model.attention,
        }
        return Origin(identity, not self._history.checkpoints, load)

    def _resume(self, store: Store, folder: RunFolder, report: Report) -> Start:
        for index, checkpoint in enumerate(self._history.checkpoints):
            try:
                weights = self._match(checkpoint)
                contents = Contents.of(weights).in_memory()
                fill_from_checkpoint(store, checkpoint, weights, report)
            except DamagedError as error:
                report(passed_over(checkpoint.folder, error))
                continue
            except DiskError as error:
                # It may be sound, and readable tomorrow, so only the user may give it up.
                raise RunError(f"{error} To resume from the one before, move {checkpoint.folder} away.") from error
            report(Notice(f"Resuming from {checkpoint.folder.name}."))
            kept = [older.folder for older in self._history.checkpoints[index:]]
            source = (checkpoint.training or {})["source"]
            return Start(contents, step_of(checkpoint), checkpoint.files[METRICS], kept, source)
        raise none_is_sound(folder)

    def _match(self, checkpoint: Archive) -> SourceWeights:
        model, layout = self._setup.skeleton.model, self._setup.skeleton.layout
        naming = match_names(model, layout, headers_of(checkpoint.tensors), checkpoint.folder)
        return match_weights(checkpoint.tensors, layout, naming)
