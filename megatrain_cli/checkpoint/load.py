"""Fills the model's state, a small piece at a time on every core."""

import json
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from megatrain_cli.checkpoint.disk_io import in_order
from megatrain_cli.checkpoint.export_index import saved_as
from megatrain_cli.checkpoint.frozen.drawing import draw_plane
from megatrain_cli.checkpoint.frozen.source import StoredPart, is_finite, stored_parts
from megatrain_cli.checkpoint.gather_blocks import Floats
from megatrain_cli.checkpoint.native import BLOCK_BYTES, FULL_STATE, Checkpoint
from megatrain_cli.checkpoint.quantized.packing import PackedTensor
from megatrain_cli.checkpoint.source_weights import SourceWeights, headers_of, match_weights
from megatrain_cli.checkpoint.tensors import FLOAT_BYTES, Tensor, spans
from megatrain_cli.core.frozen import plane_bytes
from megatrain_cli.core.layout import ModelLayout, TensorLayout
from megatrain_cli.core.quantization import Packing
from megatrain_cli.core.state_format import DTYPE_BYTES, Plane
from megatrain_cli.core.weight_map import WeightMap
from megatrain_cli.distributed import heartbeat
from megatrain_cli.errors import InputError
from megatrain_cli.events import Report, counter
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.models.weight_map.matching import match_names
from megatrain_cli.state.frozen import FrozenMatrices
from megatrain_cli.state.unit_state import WRITE_BLOCK_SIZE, ModelState, UnitState
from megatrain_cli.state.values import Values
from megatrain_cli.system.host import usable_cores

_Result = TypeVar("_Result")
_Piece = tuple[Callable[[], _Result], int]  # some work, and the bytes that it counts for
_Reader = Callable[[int, int], NDArray[Any]]


def match_to_model(
    tensors: list[Tensor], streamed: StreamedModel, folder: Path, *, overridden: bool = False, written_depth: int = 0
) -> SourceWeights:
    """Checks the names and the shapes of a folder's tensors against the model's. The options are `match_names`'s."""
    weight_map = match_names(
        streamed.model, streamed.layout, headers_of(tensors), folder, overridden=overridden, written_depth=written_depth
    )
    return match_weights(tensors, streamed.layout, weight_map)


def fill_from_files(model_state: ModelState | None, source: SourceWeights, report: Report) -> str:
    """Loads the state's units, and returns a fingerprint of their values, whatever files hold them.

    With no state, it only takes the fingerprint, of the whole model. What is quantised counts by its stored bytes.
    Matrices that stay in the files are read for that alone, and need `attach_files`.
    """
    states = _by_tensor(model_state or {})
    tensors = source.layout.tensors if model_state is None else states

    def load(tensor: TensorLayout, values: Floats, state: UnitState | None, start: int, stop: int) -> bytes:
        weights = values(start, stop)
        if not tensor.integer_dtype and not np.isfinite(weights).all():
            # A buffer may well be infinite, as a bound that is not in use.
            is_buffer = tensor.names[0] in source.weight_map.buffers
            if not is_buffer or np.isnan(weights).any():
                raise _not_finite(source, tensor)
        if state is not None:
            state.write(tensor.offset + start, weights)
        return xxhash.xxh3_64_digest(weights.data)

    def of_floats(tensor: TensorLayout, state: UnitState | None) -> list[_Piece[bytes]]:
        return _pieces(partial(load, tensor, source.values(tensor), state), tensor.size, FLOAT_BYTES["F32"])

    pieces: list[_Piece[bytes]] = []
    for tensor in sorted((tensor for tensor in tensors if not tensor.is_adapter), key=lambda tensor: tensor.names[0]):
        state = states.get(tensor)
        if state is not None and state.frozen is not None and state.frozen.in_files and tensor in state.frozen.forms:
            state = None
        if (packed := source.packed(tensor)) is None:
            pieces += of_floats(tensor, state)
            continue
        planes = _packed_planes(state, tensor)
        pieces += _packed_pieces(packed, planes)
        if state is not None and planes is None:
            pieces += [(partial(_without_digest, work), byte_count) for work, byte_count in of_floats(tensor, state)]
    digests = _run(pieces, "Loading weights" if model_state else "Comparing weights", report)
    return xxhash.xxh3_128_hexdigest(b"".join(digests))


def _without_digest(work: Callable[[], bytes]) -> bytes:
    work()
    return b""


def _packed_planes(state: UnitState | None, tensor: TensorLayout) -> list[Values] | None:
    """Those of the tensor, if the state holds it packed."""
    if state is None or state.frozen is None or not isinstance(state.frozen.forms.get(tensor), Packing):
        return None
    return state.frozen.planes[tensor]


def _packed_pieces(packed: PackedTensor, planes: list[Values] | None) -> list[_Piece[bytes]]:
    """The work that checks a quantised tensor's bytes, copies them to any planes, and gives their digests."""
    quantization = packed.packing.quantization

    def load(stored: StoredPart, start: int, stop: int) -> bytes:
        content = stored.tensor.array.read(start, stop)
        if not is_finite(content, stored.part, quantization):
            raise _holds_nan(stored.tensor.array.origin, stored.tensor.name)
        if planes is not None:
            planes[stored.plane][stored.offset + start : stored.offset + stop] = content
        return xxhash.xxh3_64_digest(content.data)

    # The config has a say in what the bytes mean.
    encoding = json.dumps(asdict(quantization), sort_keys=True).encode()
    pieces: list[_Piece[bytes]] = [(partial(xxhash.xxh3_64_digest, encoding), 0)]
    for stored in stored_parts(packed):
        pieces += _pieces(partial(load, stored), stored.tensor.byte_count, 1)
    return pieces


def _holds_nan(origin: str, name: str) -> InputError:
    return InputError(f"{origin}: {name} holds NaN or infinite values. Use a sound copy.")


def _not_finite(source: SourceWeights, tensor: TensorLayout) -> InputError:
    blocks = source.weight_map.copies[tensor.names[0]][0]
    stored = next(
        stored
        for stored in (source.used[block.stored.name] for block in blocks)
        for span in spans(math.prod(stored.array.shape))
        if not np.isfinite(stored.array.read_floats(*span)).all()
    )
    name = " or ".join(part.name for part in stored.packed.parts) if stored.packed else stored.name
    return _holds_nan(stored.array.origin, name)


def fill_randomly(
    model_state: ModelState, deviation: float, seed: int, given: dict[str, NDArray[np.float32]], report: Report
) -> None:
    """Draws normal matrices, zero biases and unit scales, but for what is `given`. The core count changes nothing."""
    states = _by_tensor(model_state)

    def draw(tensor: TensorLayout, start: int, stop: int) -> None:
        name = tensor.names[0]
        state = states[tensor]
        offset = tensor.offset + start
        if name in given:
            state.write(offset, given[name][start:stop])
        elif not tensor.is_matrix:
            state.write(offset, np.full(stop - start, 0 if name.endswith("bias") else 1, np.float32))
        else:
            rng = np.random.default_rng([seed, start, *name.encode()])
            for first, last in spans(stop - start, WRITE_BLOCK_SIZE):
                weights = rng.standard_normal(last - first, np.float32)
                weights *= deviation
                state.write(offset + first, weights)

    def draw_bytes(tensor: TensorLayout, frozen: FrozenMatrices, plane: int, start: int, stop: int) -> None:
        stream = [seed, plane, start, *tensor.names[0].encode()]
        frozen.planes[tensor][plane][start:stop] = draw_plane(
            frozen.forms[tensor], plane, deviation, stream, stop - start
        )

    pieces: list[_Piece[None]] = []
    for tensor, state in states.items():
        frozen = state.frozen
        is_base = state.state_format.frozen.is_base and tensor.names[0] not in given
        if frozen is not None and tensor in frozen.forms and (is_base or _packed_planes(state, tensor)):
            for plane, byte_count in enumerate(plane_bytes(frozen.forms[tensor], tensor.size)):
                pieces += _pieces(partial(draw_bytes, tensor, frozen, plane), byte_count, 1)
        elif not tensor.is_adapter:
            pieces += _pieces(partial(draw, tensor), tensor.size, FLOAT_BYTES["F32"])
    _run(pieces, "Drawing weights", report)


def draw_adapters(model_state: ModelState, seed: int, report: Report) -> None:
    """Starts them as PEFT does: B at zero, and A uniform within 1 / sqrt(inputs), by the seed and its name alone."""
    states = _by_tensor(model_state)

    def draw(tensor: TensorLayout, start: int, stop: int) -> None:
        name = tensor.names[0]
        values = np.zeros(stop - start, np.float32)
        if name.endswith("lora_A"):
            np.random.default_rng([seed, start, *name.encode()]).random(dtype=np.float32, out=values)
            values -= 0.5
            values *= 2 * tensor.shape[-1] ** -0.5
        states[tensor].write(tensor.offset + start, values)

    if adapters := [tensor for tensor in states if tensor.is_adapter]:
        _each_piece(adapters, draw, "Drawing adapters", report)


def fill_tensors(model_state: ModelState, values: Mapping[str, Floats], task: str, report: Report) -> None:
    """Writes those of the state's tensors that have a reader under their first name."""
    states = _by_tensor(model_state)

    def load(tensor: TensorLayout, start: int, stop: int) -> None:
        states[tensor].write(tensor.offset + start, values[tensor.names[0]](start, stop))

    _each_piece([tensor for tensor in states if tensor.names[0] in values], load, task, report)


def match_trained(checkpoint: Checkpoint, layout: ModelLayout) -> SourceWeights:
    """Matches a LoRA checkpoint, which holds the trained tensors alone, under the module's names."""
    trained = {tensor.names[0]: tensor.shape for unit in layout.units for tensor in unit.trained_tensors}
    saved = {tensor.name: tensor.array.shape for tensor in checkpoint.tensors}
    if differing := trained.items() ^ saved.items():
        raise InputError(
            f"{checkpoint.folder} and this start differ in how they train {min(differing)[0]}. Resume with the "
            "megatrain that began the run, or give the checkpoint as the model.path of a new run."
        )
    used = {tensor.name: tensor for tensor in checkpoint.tensors}
    return SourceWeights(layout, WeightMap.unchanged(trained), used, [])


def fill_from_checkpoint(
    model_state: ModelState, checkpoint: Checkpoint, source: SourceWeights, report: Report, left: Container[str] = ()
) -> None:
    """Restores the weights and the moments. `source` is the checkpoint's own tensors, matched to the model.

    The tensors whose first names are in `left` stay as they are.
    """
    if others := {state.state_format.name for state in model_state.values()} - {checkpoint.state_format}:
        raise InputError(
            f"{checkpoint.folder} holds {checkpoint.state_format} optimizer state, and this run keeps {others.pop()} "
            "state. Resume it as it was started, or use --restart."
        )

    def load_weights(state: UnitState, tensor: TensorLayout, read: Floats, start: int, stop: int) -> None:
        state.write(tensor.offset + start, read(start, stop))

    def load_moments(values: Values, offset: int, read: _Reader, start: int, stop: int) -> None:
        values[offset + start : offset + stop] = read(start, stop)

    pieces: list[_Piece[object]] = []
    for tensor, state in _by_tensor(model_state).items():
        if tensor.names[0] in left:
            continue
        if (planes := _packed_planes(state, tensor)) is not None:
            packed = source.packed(tensor)
            assert packed is not None, "a run's checkpoints all have the same frozen tensors"
            pieces += _packed_pieces(packed, planes)
            continue
        load = partial(load_weights, state, tensor, source.values(tensor))
        pieces += _pieces(load, tensor.size, FLOAT_BYTES["F32"])
        for plane, read in _saved_moments(checkpoint, source, tensor, state).items():
            load = partial(load_moments, state.moments[plane], tensor.offset // plane.group, read)
            pieces += _pieces(load, plane.length(tensor.size), DTYPE_BYTES[plane.dtype])
    _run(pieces, f"Loading {checkpoint.folder.name}", report)


def _saved_moments(
    checkpoint: Checkpoint, source: SourceWeights, tensor: TensorLayout, state: UnitState
) -> dict[Plane, _Reader]:
    """A reader of each of the tensor's planes of moments that this machine keeps."""

    def reader(index: int, plane: Plane) -> _Reader:
        if checkpoint.state_format == FULL_STATE:
            return source.values(tensor, lambda name: checkpoint.moments[name][index].read_floats)
        name, shape = saved_as(tensor, plane)
        array = checkpoint.planes[name]
        if (array.dtype, array.shape) != (plane.dtype, shape):
            raise InputError(f"{checkpoint.folder} has {name} in another dtype or shape. Use --restart.")
        dtype = state.moments[plane].dtype
        return lambda start, stop: array.read(start * dtype.itemsize, stop * dtype.itemsize).view(dtype)

    planes = state.state_format.encoding_of(tensor).moments if tensor.trained and state.moments else ()
    try:
        return {plane: reader(index, plane) for index, plane in enumerate(planes)}
    except KeyError as error:
        raise InputError(
            f"{checkpoint.folder} has no moments for {tensor.names[0]}, which was frozen then. Restore model.freeze, "
            "or use --restart."
        ) from error


def _by_tensor(model_state: ModelState) -> dict[TensorLayout, UnitState]:
    return {tensor: state for state in model_state.values() for tensor in state.to_fill}


def _each_piece(
    tensors: Iterable[TensorLayout], work: Callable[[TensorLayout, int, int], _Result], task: str, report: Report
) -> list[_Result]:
    """Runs `work` on each span of each tensor. The progress counts the bytes of fp32 weights."""
    pieces = [piece for tensor in tensors for piece in _pieces(partial(work, tensor), tensor.size, FLOAT_BYTES["F32"])]
    return _run(pieces, task, report)


def _pieces(work: Callable[[int, int], _Result], size: int, width: int) -> list[_Piece[_Result]]:
    """The work on each span of `size` values, with its bytes. A file is checked by whole blocks, so none is less."""
    step = BLOCK_BYTES if width == 1 else None
    return [(partial(work, start, stop), width * (stop - start)) for start, stop in spans(size, step)]


def _run(pieces: Sequence[_Piece[_Result]], task: str, report: Report) -> list[_Result]:
    advance = counter(report, task, sum(byte_count for _, byte_count in pieces))
    results = []
    with in_order((work for work, _ in pieces), min(usable_cores(), 32)) as outcomes:
        for (_, byte_count), result in zip(pieces, outcomes, strict=True):
            results.append(result)
            advance(byte_count)
            heartbeat.beat()
    return results
