"""What a LoRA run leaves: adapter/, and the model/ that is merged from that folder and the base's files."""

from collections.abc import Iterable
from dataclasses import replace

from megatrain_cli.checkpoint.export_index import ExportIndex
from megatrain_cli.checkpoint.folder_lock import FolderLostError
from megatrain_cli.checkpoint.hf_export import write_model, write_shard
from megatrain_cli.checkpoint.load import match_to_model
from megatrain_cli.checkpoint.lora.adapter import Adapter
from megatrain_cli.checkpoint.lora.merge import merged_tensors
from megatrain_cli.checkpoint.lora.peft_export import PeftFiles, PlainModel, as_peft_files, write_adapter
from megatrain_cli.checkpoint.lora.reading import read_adapter
from megatrain_cli.checkpoint.safetensors_file import read_safetensors
from megatrain_cli.checkpoint.source_weights import SourceWeights
from megatrain_cli.checkpoint.tensors import DTYPE_OF_SETTING, TORCH_NAMES, Tensor
from megatrain_cli.data.tokenizer.export import without_config
from megatrain_cli.errors import MegatrainError, RunError
from megatrain_cli.events import Report, counter
from megatrain_cli.models.source.adapter_folder import BASE_RECORD, CONFIG, BaseRecord, open_adapter_folder
from megatrain_cli.models.source.auxiliary_files import with_dtype
from megatrain_cli.models.source.cards import carried_card
from megatrain_cli.models.source.tied_head import TIED
from megatrain_cli.models.source.vocabulary import vocab_size_of
from megatrain_cli.models.transforms import lora_among
from megatrain_cli.run_files import MODEL, checkpoint_path
from megatrain_cli.run_folder.folder import RunFolder
from megatrain_cli.run_folder.shared import write_together
from megatrain_cli.setup.run_setup import Setup
from megatrain_cli.setup.starting_adapter import check_base
from megatrain_cli.setup.weight_loader import Start
from megatrain_cli.state.unit_state import ModelState
from megatrain_cli.train.model_card import model_card
from megatrain_cli.train.results import Target, WriteError, convert_command, with_cause


class AdapterExport:
    """Writes a LoRA run's results from its live state. All ranks call its methods together."""

    def __init__(self, folder: RunFolder, setup: Setup, model_state: ModelState, start: Start, report: Report) -> None:
        self._folder = folder
        self._setup = setup
        self._model_state = model_state
        self._start = start
        self._report = report
        self._plain = PlainModel(setup.source, setup.layout)
        self._index = ExportIndex.of_trained(setup.layout)

    def small_files(self) -> dict[str, bytes]:
        """The adapter's config and the record of its base, which a checkpoint holds too."""
        setup = self._setup
        source = setup.source
        record = self._start.source
        base = BaseRecord(
            fingerprint=record["fingerprint"] if record else None,
            stamp=record["stamp"] if record else "",
            overrides=source.overrides_under(setup.recipe.model.overrides),
            untied=source.config_json.get(TIED) is False,
            vocab_size=None if source.stored_vocab_size is None else vocab_size_of(source.config),
        )
        # A folder's path is all that can lead PEFT to it. One in the hub's cache goes by its id and commit.
        where = (source.hub_id, source.folder.name) if source.hub_id else (str(source.folder), None)
        peft_files = self._peft_files(self._index.model_tensors(self._model_state.values()))
        return {CONFIG: peft_files.encode_config(*where), BASE_RECORD: base.encode()}

    def _peft_files(self, trained: Iterable[Tensor]) -> PeftFiles:
        lora = lora_among(self._setup.streamed_model.execution.transforms)
        assert lora is not None
        arrays = {tensor.name: tensor.array for tensor in trained}
        layout = self._setup.layout
        adapter = Adapter.of_trained(arrays, self._plain.model, layout, lora.rank, lora.alpha, dict(lora.rows))
        assert dict(adapter.arrays()).keys() == arrays.keys(), "all that is trained must reach the adapter's files"
        return as_peft_files(adapter, self._plain, lora.dropout)

    def write_adapter(self, target: Target) -> None:
        """Rank 0 writes the one file that PEFT reads. The other machines pass it their units in files of their own."""
        setup = self._setup
        ranks = setup.ranks
        folder = self._folder
        tensors = self._index.model_tensors(state for state in self._model_state.values() if ranks.writes(state.owner))

        def write_part() -> str | None:
            if ranks.is_rank_zero or not tensors:
                return None
            return write_shard(folder.staging, tensors, ranks.machine, ranks.topology.machines, lambda _: None).name

        def complete(names: list[str | None]) -> None:
            parts = [folder.staging / name for name in names if name]
            peft_files = self._peft_files([*tensors, *(tensor for path in parts for tensor in read_safetensors(path))])
            tokenizer_folder = setup.source.tokenizer_folder
            files = without_config(setup.auxiliary_files, tokenizer_folder, setup.source.with_code) | self.small_files()
            files |= model_card(setup, target.step, target.scores, is_adapter=True)
            checksums = write_adapter(folder.staging, peft_files.tensors, files, self._report)
            for path in parts:
                path.unlink()
            target.record(folder, checksums)
            if target.is_result:
                self._plain.warn_of_short_names(self._report)

        def explain(error: WriteError) -> str:
            cause = with_cause("The adapter was not written", error)
            if not checkpoint_path(folder.path, target.step).is_dir():
                return cause
            return f"{cause}\nThe checkpoint is intact, and the same command writes the adapter from it."

        with target.explaining_failure(folder, explain):
            write_together(ranks, ranks.main, folder, lambda: target.staged(folder), write_part, complete)

    def write_merged(self) -> str:
        """Returns the name of the merged weights' dtype, or `auto` where each has the base's."""
        try:
            return self._setup.ranks.on_rank_zero(self._merge)
        except FolderLostError:
            raise
        except (OSError, MegatrainError) as error:
            command = convert_command(self._folder.adapter, self._folder, self._setup, error)
            advice = f" This finishes the job:\n  {command}" if self._start.source else ""
            cause = with_cause("The merge failed", error)
            raise RunError(f"{cause}\nThe adapter in {self._folder.adapter} is intact.{advice}") from error

    def _merge(self) -> str:
        folder = self._folder
        found = open_adapter_folder(folder.adapter, None)
        base = self._base()
        if self._start.source is not None:  # its files have lain there for the whole run
            check_base(replace(self._setup.source, adapter=found), base, self._report)
        wanted = DTYPE_OF_SETTING.get(self._setup.export_dtype)
        tensors, dtype = merged_tensors(base, read_adapter(found, self._plain), wanted, self._report)
        count = counter(self._report, "Merging the model", sum(tensor.byte_count for tensor in tensors))
        files = with_dtype(self._setup.auxiliary_files, dtype and TORCH_NAMES[dtype])
        files = files | carried_card(folder.adapter, is_adapter=False)
        with folder.new_export(MODEL):
            checksums = write_model(folder.staging, tensors, files, count, before_each_shard=folder.check_held)
            folder.record_export(MODEL, checksums)
        return next((setting for setting, name in DTYPE_OF_SETTING.items() if name == dtype), "auto")

    def _base(self) -> SourceWeights:
        setup = self._setup
        if self._start.source is not None:
            return setup.open_weights()
        # Random weights are in no file. The adapter's own tensors replace those of them that were trained.
        drawn = self._start.export_index.model_tensors(self._model_state.values())
        return match_to_model(drawn, setup.streamed_model, setup.source.folder)
