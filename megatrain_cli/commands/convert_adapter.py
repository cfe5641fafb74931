"""What `megatrain convert` makes of an adapter: the merged model, or of a LoRA checkpoint, PEFT's folder."""

import torch

from megatrain_cli.checkpoint.lora.merge import merged_tensors
from megatrain_cli.checkpoint.lora.peft_export import as_peft_files
from megatrain_cli.checkpoint.native import open_checkpoint
from megatrain_cli.checkpoint.tensors import TORCH_NAMES, Tensor
from megatrain_cli.data.tokenizer.export import with_faithful_tokenizer, without_config
from megatrain_cli.events import Report
from megatrain_cli.models.source.auxiliary_files import read_auxiliary_files, with_dtype
from megatrain_cli.models.source.config import locate_model
from megatrain_cli.models.source.location import Location
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.recipe.schema import ModelSettings
from megatrain_cli.run_files import EXAMPLES, METRICS, ROUND
from megatrain_cli.setup.model_weights import open_weights
from megatrain_cli.setup.starting_adapter import StartingAdapter, check_base


def convert_adapter(
    location: Location, to: str, dtype: str | None, trust_remote_code: bool, report: Report
) -> tuple[list[Tensor], dict[str, bytes]]:
    """The tensors and the small files to write. `location` is that of an adapter's base."""
    found = location.adapter
    assert found is not None
    settings = ModelSettings(
        path=found.hub_id or str(found.folder),
        revision=found.folder.name if found.hub_id else None,
        base=location.hub_id or str(location.folder),
        trust_remote_code=trust_remote_code,
    )
    source = locate_model(settings, "add --trust-remote-code")
    adapter = StartingAdapter.of(source)
    adapter.changes.check_finite()
    if to == "adapter":
        saved = open_checkpoint(found.folder).files
        files = {name: content for name, content in saved.items() if name not in (METRICS, EXAMPLES, ROUND)}
        files = without_config(files, source.tokenizer_folder, trust_remote_code)
        adapter.plain.warn_of_short_names(report)
        return as_peft_files(adapter.changes, adapter.plain).tensors, files
    base = open_weights(source, StreamedModel(source.config, torch.device("cpu")), settings)
    check_base(source, base, report)
    tensors, dtype = merged_tensors(base, adapter.changes, dtype, report)
    files = read_auxiliary_files(source)
    files = with_faithful_tokenizer(files, source.tokenizer_folder, trust_remote_code, report)
    return tensors, with_dtype(files, dtype and TORCH_NAMES[dtype])
