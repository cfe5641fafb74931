"""A model that is run and never trained, as by `generate` or as a teacher: its files, any adapter, and its loading."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

from megatrain_cli.checkpoint.export_index import ExportIndex
from megatrain_cli.checkpoint.frozen.source import attach_files
from megatrain_cli.checkpoint.load import fill_from_files, fill_tensors
from megatrain_cli.checkpoint.lora.adapter import Adapter
from megatrain_cli.checkpoint.lora.merge import merged
from megatrain_cli.checkpoint.source_weights import SourceWeights
from megatrain_cli.events import Report
from megatrain_cli.models.source.config import locate_model
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.models.transforms import Transform
from megatrain_cli.recipe.schema import ModelSettings
from megatrain_cli.run_files import is_run, result_of
from megatrain_cli.setup.model_weights import draw_weights, index_by_config, open_weights
from megatrain_cli.setup.starting_adapter import StartingAdapter, check_base
from megatrain_cli.state.unit_state import ModelState, on_the_device


class FixedModel:
    """Making one reads the config alone. `doing` opens its notices, as `Generating` does."""

    def __init__(self, settings: ModelSettings, doing: str, report: Report) -> None:
        self._report = report
        if Path(settings.path).is_absolute() and is_run(Path(settings.path)):
            settings = replace(settings, path=str(result_of(Path(settings.path), f"{doing} from", report)))
        self.settings = settings
        self.source = locate_model(settings)

    @cached_property
    def adapter(self) -> StartingAdapter | None:
        return StartingAdapter.of(self.source) if self.source.adapter and self.settings.init == "pretrained" else None

    @cached_property
    def _adapter_parts(self) -> tuple[tuple[Transform, ...], Adapter, Adapter]:
        return self.adapter.for_generation() if self.adapter else ((), Adapter({}, {}, {}), Adapter({}, {}, {}))

    @property
    def transforms(self) -> tuple[Transform, ...]:
        return self._adapter_parts[0]

    def expected_index(self, streamed_model: StreamedModel) -> ExportIndex | None:
        """What to plan by before any download, so that there is none for a model that cannot fit."""
        if self.settings.init == "random" or self.source.hub_id is not None:
            return index_by_config(self.source, streamed_model, self.settings)
        return None

    def open_weights(self, streamed_model: StreamedModel) -> SourceWeights | None:
        """None where they are to be drawn."""
        if self.settings.init == "random":
            return None
        weights = open_weights(self.source, streamed_model, self.settings, is_base=True)
        if self.source.adapter is None:
            return weights
        check_base(self.source, weights, self._report)
        return merged(weights, self._adapter_parts[2])

    def fill(
        self,
        streamed_model: StreamedModel,
        weights: SourceWeights | None,
        model_state: ModelState,
        *,
        only_the_device: bool = False,
    ) -> str | None:
        """Returns the fingerprint of what it has read. With `only_the_device`, another rank fills the rest."""
        own_state = on_the_device(model_state) if only_the_device else model_state
        if weights is None:
            draw_weights(self.source.config, streamed_model.layout, 0, own_state, self._report)
            return None
        if values := {name: array.read_floats for name, array in self._adapter_parts[1].arrays()}:
            fill_tensors(own_state, values, "Loading the adapter", self._report)
        fingerprint = fill_from_files(own_state, weights, self._report)
        attach_files(model_state, weights)
        return fingerprint
