"""Writes the store out as an ordinary Hugging Face folder, under the source's tensor names."""

import json
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from megatrain_cli.errors import RunError
from megatrain_cli.events import Progress, Report
from megatrain_cli.plan.layout import ModelLayout, TensorLayout, Unit
from megatrain_cli.store.safetensors_file import TensorHeader, float_header, pieces, write_file
from megatrain_cli.store.source_weights import INDEX_FILE, SINGLE_FILE, SourceWeights
from megatrain_cli.store.state import Store

MAX_SHARD_BYTES = 5 * 10**9
DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


@dataclass(frozen=True)
class ExportedTensor:
    header: TensorHeader
    origin: tuple[Unit, TensorLayout] | bytes  # a parameter, or a tensor that passes through unchanged


def list_tensors(layout: ModelLayout, source: SourceWeights | None, dtype: torch.dtype | None) -> list[ExportedTensor]:
    """With no `dtype`, each tensor keeps the source's. Reads all that is needed of the source, which may then go."""
    chosen = next((name for name, candidate in DTYPES.items() if candidate == dtype), None)
    tensors = []
    for unit in layout.units:
        for tensor in unit.tensors:
            stored = (
                {copy.name: copy.dtype for copy in source.parameters[tensor]} if source else {tensor.names[0]: "F32"}
            )
            headers = [float_header(name, chosen or own, tensor.shape) for name, own in stored.items()]
            tensors += [ExportedTensor(header, (unit, tensor)) for header in headers]
    unused = source.unused if source else []
    return tensors + [ExportedTensor(tensor, tensor.read_bytes(0, tensor.byte_count)) for tensor in unused]


def export(
    store: Store, tensors: Sequence[ExportedTensor], files: dict[str, bytes], destination: Path, report: Report
) -> None:
    """The folder gets its name only once it is complete."""
    partial = destination.with_name(destination.name + ".partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir()
        for name, content in files.items():
            (partial / name).parent.mkdir(exist_ok=True)
            (partial / name).write_bytes(content)
        _write_shards(store, tensors, partial, report)
        partial.rename(destination)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _write_shards(store: Store, tensors: Sequence[ExportedTensor], folder: Path, report: Report) -> None:
    done, total = 0, sum(tensor.header.byte_count for tensor in tensors)

    def content(shard: list[ExportedTensor]) -> Iterator[memoryview]:
        nonlocal done
        for tensor in shard:
            for piece in _content(store, tensor):
                yield piece
                done += piece.nbytes
                report(Progress("Writing the model", done, total))

    report(Progress("Writing the model", done, total))
    shards = _cut_into_shards(tensors)
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        name = SINGLE_FILE if len(shards) == 1 else f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        # Widest values first, so that every tensor is aligned for readers that map the file.
        shard.sort(key=lambda tensor: -tensor.header.item_bytes)
        write_file(folder / name, [tensor.header for tensor in shard], content(shard))
        weight_map |= {tensor.header.name: name for tensor in shard}
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2) + "\n")


def _cut_into_shards(tensors: Sequence[ExportedTensor]) -> list[list[ExportedTensor]]:
    shards: list[list[ExportedTensor]] = []
    room = 0
    for tensor in tensors:
        if not shards or tensor.header.byte_count > room:
            shards.append([])
            room = MAX_SHARD_BYTES
        shards[-1].append(tensor)
        room -= tensor.header.byte_count
    return shards


def _content(store: Store, tensor: ExportedTensor) -> Iterator[memoryview]:
    if isinstance(tensor.origin, bytes):
        yield memoryview(tensor.origin)
        return
    unit, layout = tensor.origin
    for start, stop in pieces(layout.size):
        weights = torch.from_numpy(store[unit].read(layout.offset + start, layout.offset + stop))
        rounded = weights.to(DTYPES[tensor.header.dtype])
        if not rounded.isfinite().all():
            if not weights.isfinite().all():
                raise RunError(f"{tensor.header.name} is not finite after training. Lower optimizer.lr.")
            raise RunError(
                f"{tensor.header.name} holds {weights.abs().max():.6g}, which is too large for {rounded.dtype}. "
                "Set output.dtype to bf16 or fp32."
            )
        yield rounded.view(torch.uint8).numpy().data
