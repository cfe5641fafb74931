"""A model that a command runs and does not train: its device, its precision and its room on disk."""

from dataclasses import replace

from megatrain_cli.checkpoint.disk_io import free_bytes
from megatrain_cli.checkpoint.native import is_checkpoint, open_checkpoint
from megatrain_cli.checkpoint.source_weights import SourceWeights
from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.events import Notice, Report
from megatrain_cli.hardware.device import open_device
from megatrain_cli.hardware.memory.disk import DiskMemory
from megatrain_cli.models.source.config import ModelSource
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.plan.disk_space import SPARE_DISK_BYTES
from megatrain_cli.plan.job import Budgets
from megatrain_cli.recipe.earlier_run import read_earlier_run
from megatrain_cli.recipe.schema import GenerationSettings
from megatrain_cli.run_files import EXPORTS, MODEL
from megatrain_cli.setup.fixed_model import FixedModel
from megatrain_cli.setup.planning import open_state_disk, warn_of_a_disk_in_ram
from megatrain_cli.setup.run_setup import DTYPES, Precision, native_precision


class OpenedModel(FixedModel):
    """It opens the device too, and chooses the precision."""

    def __init__(self, settings: GenerationSettings, doing: str, report: Report) -> None:
        self._settings = settings
        self.device, why_no_gpu = open_device(settings.resources.device)
        if why_no_gpu is not None:
            report(Notice(f"{doing} on the CPU: {why_no_gpu}."))
        super().__init__(settings.model, doing, report)
        self.precision = self._choose_precision()
        self.dtype = DTYPES[self.precision]

    def _choose_precision(self) -> Precision:
        if self._settings.precision == "fp8":
            self._report(Notice("train.precision=fp8 applies only to training, so the arithmetic is bf16."))
            return "bf16"
        if self._settings.precision != "auto":
            return self._settings.precision
        if self.device.native_bf16 and self.settings.init == "pretrained" and _needs_fp32(self.source):
            text = "The weights are fp32, so the arithmetic is too. train.precision=bf16 halves them, by rounding."
            self._report(Notice(text))
            return "fp32"
        return native_precision(self.device, self._report)

    def open_weights(self, streamed_model: StreamedModel) -> SourceWeights | None:
        weights = super().open_weights(streamed_model)
        if weights is None or self.adapter or self._settings.precision != "auto" or self.precision != "fp32":
            return weights
        # A checkpoint answers as its export would. The loss of a bf16 run never saw its weights' further bits.
        floats = (tensor for tensor in weights.used.values() if tensor.packed is None)
        rounded = {tensor.name: replace(tensor, array=tensor.rounded()) for tensor in floats}
        return replace(weights, used=weights.used | rounded)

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


def _needs_fp32(source: ModelSource) -> bool:
    """Whether bf16 arithmetic could round away what the model has learnt."""
    folder = source.folder
    if is_checkpoint(folder) and (precision := open_checkpoint(folder).precision) is not None:
        return precision == "fp32"
    export = folder.parent if folder.parent.name == EXPORTS else folder
    run = read_earlier_run(export.parent) if export.name in (MODEL, EXPORTS) else None
    if run is not None and run.precision in ("bf16", "fp8"):
        return False
    return (source.config.dtype or source.config.get_text_config(decoder=True).dtype) == DTYPES["fp32"]
