"""The safetensors format, a piece at a time. Its library checks a file, but holds whole shards to write them."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from safetensors import SafetensorError, safe_open

from megatrain_cli.checkpoint.disk_io import read_file
from megatrain_cli.checkpoint.tensors import Array, DamagedError, Tensor


def read_safetensors(path: Path) -> list[Tensor]:
    try:
        with safe_open(path, "numpy"), path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(header_bytes))
    except SafetensorError as error:
        raise DamagedError(f"{path} is cut short or damaged ({error})") from error
    header.pop("__metadata__", None)
    tensors = []
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        start, stop = entry["data_offsets"]
        read = partial(read_file, path, 8 + header_bytes + start)
        array = Array(entry["dtype"], tuple(entry["shape"]), stop - start, str(path), read)
        tensors.append(Tensor(name, array.dtype, array))
    return tensors


def encode_header(tensors: Sequence[Tensor]) -> bytes:
    """What precedes the tensors' bytes, which follow in this order."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for tensor in tensors:
        span = [offset, offset + tensor.byte_count]
        entries[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.array.shape, "data_offsets": span}
        offset += tensor.byte_count
    encoded = json.dumps(entries, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    return len(encoded).to_bytes(8, "little") + encoded
