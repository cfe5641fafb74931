"""A model that a command runs and does not train: its files, its precision, any adapter, and how it is loaded."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

from megatrain_cli.checkpoint.disk_io import free_bytes
from megatrain_cli.checkpoint.export_index import ExportIndex
from megatrain_cli.checkpoint.frozen.source import attach_files
from megatrain_cli.checkpoint.load import fill_from_files, fill_tensors
from megatrain_cli.checkpoint.lora.adapter import Adapter
from megatrain_cli.checkpoint.lora.merge import merged
from megatrain_cli.checkpoint.native import is_checkpoint, open_checkpoint
from megatrain_cli.checkpoint.source_weights import SourceWeights
from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.events import Notice, Report
from megatrain_cli.hardware.device import open_device
from megatrain_cli.hardware.memory.disk import DiskMemory
from megatrain_cli.models.source.config import ModelSource, locate_model
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.models.transforms import Transform
from megatrain_cli.plan.disk_space import SPARE_DISK_BYTES
from megatrain_cli.plan.job import Budgets
from megatrain_cli.recipe.earlier_run import read_earlier_run
from megatrain_cli.recipe.schema import GenerationSettings, ModelSettings
from megatrain_cli.run_files import EXPORTS, MODEL, is_run, result_of
from megatrain_cli.setup.planning import open_state_disk, warn_of_a_disk_in_ram
from megatrain_cli.setup.run_setup import DTYPES, Precision, index_by_config, native_precision, open_weights
from megatrain_cli.setup.starting_adapter import StartingAdapter, check_base
from megatrain_cli.setup.weight_loader import draw_weights
from megatrain_cli.state.unit_state import ModelState


class OpenedModel:
    """Making one reads the config alone. `doing` opens its notices, as `Generating` does."""

    def __init__(self, settings: GenerationSettings, doing: str, report: Report) -> None:
        self._settings = settings
        self._report = report
        self.settings = _of_a_run(settings.model, doing, report)
        self.device, why_no_gpu = open_device(settings.resources.device)
        if why_no_gpu is not None:
            report(Notice(f"{doing} on the CPU: {why_no_gpu}."))
        self.source = locate_model(self.settings)
        self.precision = self._choose_precision()
        self.dtype = DTYPES[self.precision]

    def _choose_precision(self) -> Precision:
        if self._settings.precision != "auto":
            return self._settings.precision
        if self.device.native_bf16 and self.settings.init == "pretrained" and _needs_fp32(self.source):
            text = "The weights are fp32, so the arithmetic is too. train.precision=bf16 halves them, by rounding."
            self._report(Notice(text))
            return "fp32"
        return native_precision(self.device, self._report)

    @cached_property
    def _adapter(self) -> tuple[tuple[Transform, ...], Adapter, Adapter]:
        if self.source.adapter is None or self.settings.init == "random":
            return (), Adapter({}, {}, {}), Adapter({}, {}, {})
        return StartingAdapter.of(self.source).for_generation()

    @property
    def transforms(self) -> tuple[Transform, ...]:
        return self._adapter[0]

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
        if self.source.adapter is not None:
            check_base(self.source, weights, self._report)
            return merged(weights, self._adapter[2])
        if self._settings.precision != "auto" or self.precision != "fp32":
            return weights
        # A checkpoint answers as its export would. The loss of a bf16 run never saw its weights' further bits.
        floats = (tensor for tensor in weights.used.values() if tensor.packed is None)
        rounded = {tensor.name: replace(tensor, array=tensor.rounded()) for tensor in floats}
        return replace(weights, used=weights.used | rounded)

    def fill(self, streamed_model: StreamedModel, weights: SourceWeights | None, model_state: ModelState) -> None:
        if weights is None:
            draw_weights(self.source.config, streamed_model.layout, 0, model_state, self._report)
            return
        if values := {name: array.read_floats for name, array in self._adapter[1].arrays()}:
            fill_tensors(model_state, values, "Loading the adapter", self._report)
        fill_from_files(model_state, weights, self._report)
        attach_files(model_state, weights)

    def with_disk(self, budgets: Budgets) -> Budgets:
        """The budgets, with the room in resources.disk_dir."""
        disk_dir = self._settings.resources.disk_dir
        if disk_dir is None:
            return budgets
        return replace(budgets, disk_bytes=max(0, free_bytes(disk_dir) - SPARE_DISK_BYTES))

    def open_disk(self) -> DiskMemory:
        disk_dir = self._settings.resources.disk_dir
        assert disk_dir is not None
        warn_of_a_disk_in_ram(disk_dir, self._report)
        return open_state_disk(disk_dir, Ranks())


def _of_a_run(model: ModelSettings, doing: str, report: Report) -> ModelSettings:
    if not Path(model.path).is_absolute() or not is_run(Path(model.path)):
        return model
    return replace(model, path=str(result_of(Path(model.path), f"{doing} from", report)))


def _needs_fp32(source: ModelSource) -> bool:
    """Whether bf16 arithmetic could round away what the model has learnt."""
    folder = source.folder
    if is_checkpoint(folder) and (precision := open_checkpoint(folder).precision) is not None:
        return precision == "fp32"
    export = folder.parent if folder.parent.name == EXPORTS else folder
    run = read_earlier_run(export.parent) if export.name in (MODEL, EXPORTS) else None
    if run is not None and run.precision == "bf16":
        return False
    return (source.config.dtype or source.config.get_text_config(decoder=True).dtype) == DTYPES["fp32"]
