"""Each state format's planes are saved and restored wherever they lie."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from megatrain_cli.checkpoint import native, tensors
from megatrain_cli.checkpoint.export_index import ExportIndex
from megatrain_cli.checkpoint.load import fill_from_checkpoint, fill_randomly
from megatrain_cli.checkpoint.native import open_checkpoint, write_arrays, write_manifest
from megatrain_cli.checkpoint.source_weights import match_weights
from megatrain_cli.core.state_format import FORMATS, span_in_groups
from megatrain_cli.core.weight_map import BlockMapping, WeightMap, Window, whole
from megatrain_cli.errors import InputError, RunError
from megatrain_cli.hardware.device import Device
from megatrain_cli.hardware.memory.disk import DiskMemory
from megatrain_cli.hardware.memory.host import HostMemory
from megatrain_cli.state import unit_state
from megatrain_cli.state.frozen import FrozenBytes
from megatrain_cli.state.unit_state import DeviceState, HostState, WeightsOnly
from tests.support.units import lay_out

FULL = FORMATS["full"]
COMPACT = FORMATS["compact"]
CODES, _, SCALES, _ = COMPACT.matrices.moments
UNIT = lay_out("unit", [(("matrix",), (10, 30)), (("vector",), (70,)), (("frozen",), (3, 5))], {"frozen"})
# The file has the matrix transposed, so its groups are no runs there.
STORED_SHAPES = {"matrix": (30, 10), "vector": (70,), "frozen": (3, 5)}
WEIGHT_MAP = WeightMap(
    {name: [(whole(shape, name, name),)] for name, shape in STORED_SHAPES.items()}
    | {"matrix": [(BlockMapping((10, 30), Window("matrix", 0, (1, 10)), Window("matrix", 0, (30, 1))),)]},
    frozenset(),
)


class OneUnit:
    units = (UNIT,)
    tensors = UNIT.tensors
    base_tensors = UNIT.tensors


def ignore(_):
    pass


def new_state(state_format, place="ram", folder=None, dtype=torch.bfloat16):
    if place == "device":
        memory = Device()
        state = DeviceState(UNIT, dtype, memory, state_format)
    else:
        memory = DiskMemory(folder) if place == "disk" else HostMemory(Device(), ignore)
        state = HostState(UNIT, dtype, memory, state_format=state_format)
    state.frozen = FrozenBytes(UNIT, state_format.frozen, dtype.itemsize, memory)
    return state


def filled(state):
    rng = np.random.default_rng(0)
    for tensor in UNIT.tensors:
        state.write(tensor.offset, rng.standard_normal(tensor.size, np.float32))
    for tensor in UNIT.trained_tensors:
        for plane in state.state_format.encoding_of(tensor).moments:
            values = state.moments[plane]
            start = tensor.offset // plane.group
            count = plane.length(tensor.size)
            values[start : start + count] = rng.integers(1, 100, count).astype(values.dtype)
    return state


def bytes_in(state):
    spans = state.state_format.moment_spans(UNIT)
    moments = [values[span_in_groups(spans[plane], plane.group)] for plane, values in state.moments.items()]
    return [values.tobytes() for values in (state.read(0, UNIT.size), *moments)]


def save(folder, state):
    index = ExportIndex.of_new_model(OneUnit, STORED_SHAPES, WEIGHT_MAP, "F32")
    written = write_arrays(folder, index.saved_tensors(state, lambda: None), ignore)
    write_manifest(folder, [written], {}, {"step": 1}, state.state_format)


def load(folder, state):
    checkpoint = open_checkpoint(folder)
    fill_from_checkpoint({UNIT: state}, checkpoint, match_weights(checkpoint.tensors, OneUnit, WEIGHT_MAP), ignore)
    return state


@pytest.mark.parametrize("state_format", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
@pytest.mark.parametrize(("first", "second"), [("ram", "disk"), ("disk", "device"), ("device", "ram")])
def test_the_planes_come_back_bit_for_bit(tmp_path, state_format, dtype, first, second):
    state = filled(new_state(state_format, first, tmp_path))
    save(tmp_path, state)
    assert bytes_in(load(tmp_path, new_state(state_format, second, tmp_path, dtype))) == bytes_in(state)


def test_short_weights_may_straddle_the_blocks_of_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr(native, "BLOCK_BYTES", 4096)
    monkeypatch.setattr(tensors, "PIECE_SIZE", 1001)
    bits = np.random.default_rng(0).integers(2**24, size=5000, dtype=np.uint32) << 8
    array = tensors.Array("F32", (5000,), bits.nbytes, "", lambda start, stop: bits.view(np.uint8)[start:stop])
    written = write_arrays(tmp_path, [tensors.Tensor("weight", "F32", tensors.shortened(array))], ignore)
    write_manifest(tmp_path, [written], {}, {"step": 1}, COMPACT)
    assert (tmp_path / "weights.bin").read_bytes()[:15000] == bits.view(np.uint8).reshape(-1, 4)[:, 1:].tobytes()
    (tensor,) = open_checkpoint(tmp_path).tensors
    assert b"".join(tensor.array.read_floats(*span).tobytes() for span in tensors.spans(5000)) == bits.tobytes()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
def test_only_trained_matrices_are_rounded_to_24_bits(dtype):
    state = new_state(COMPACT, dtype=dtype)
    reference = WeightsOnly(UNIT, dtype, Device(), COMPACT)
    weights = torch.randn(UNIT.vectors_end, generator=torch.Generator().manual_seed(0))
    for exact in (weights.half().float(), weights.bfloat16().float()):
        state.write(0, exact.numpy())
        np.testing.assert_array_equal(state.read(0, len(weights)), exact)
    weights[0] = torch.tensor(0x3F807FC0, dtype=torch.int32).view(torch.float32)  # in 24 bits it is a tie for bf16
    fraction, exponent = np.frexp(weights.double().numpy())
    expected = np.ldexp(np.trunc(fraction * 2**16 + np.sign(fraction) / 2), exponent - 16)
    expected[UNIT.vectors] = weights[UNIT.vectors]
    for each in (state, reference):
        each.write(0, weights.numpy())
    np.testing.assert_array_equal(state.read(0, len(weights)), expected)
    np.testing.assert_array_equal(reference.working[0 : len(weights)], state.working[0 : len(weights)])


def test_a_format_counts_the_bytes_that_its_planes_take():
    assert (UNIT.decayed_size, UNIT.trained_size) == (384, 512)
    assert COMPACT.moment_bytes(UNIT) == 384 * 2 + 3 * 8 + 128 * 8
    moments = new_state(COMPACT, "device").moments.values()
    assert COMPACT.moment_bytes(UNIT) == sum(values.tensor.nbytes for values in moments)


def compact_with(*moments):
    return replace(COMPACT, matrices=replace(COMPACT.matrices, moments=moments))


@pytest.mark.parametrize(
    ("saved", "running", "message"),
    [
        (COMPACT, FULL, "holds compact optimizer state, and this run keeps full"),
        (FULL, COMPACT, "holds full optimizer state, and this run keeps compact"),
        (COMPACT, compact_with(replace(SCALES, group=64)), "matrix:first_scale in another dtype or shape"),
        (compact_with(CODES), COMPACT, "has no moments for matrix"),
        (COMPACT, compact_with(replace(CODES, dtype="U8")), "matrix:first_moment in another dtype or shape"),
    ],
)
def test_a_checkpoint_of_another_format_is_refused(tmp_path, saved, running, message):
    save(tmp_path, filled(new_state(saved)))
    with pytest.raises(InputError, match=message):
        load(tmp_path, new_state(running))


def test_a_plane_that_is_not_finite_is_not_saved(tmp_path):
    state = filled(new_state(COMPACT))
    state.moments[SCALES][1] = np.inf
    with pytest.raises(RunError, match="matrix is not finite"):
        save(tmp_path, state)


@pytest.mark.parametrize("state_format", [FULL, COMPACT], ids=["full", "compact"])
def test_the_blocks_in_which_weights_are_drawn_and_written_change_nothing(monkeypatch, state_format):
    """A run on random weights draws its reference again when it resumes."""

    def drawn():
        state = new_state(state_format)
        fill_randomly({UNIT: state}, 0.02, 3, {}, ignore)
        return state.read(0, UNIT.size)

    whole_tensors = drawn()
    monkeypatch.setattr("megatrain_cli.checkpoint.load.WRITE_BLOCK_SIZE", 37)
    monkeypatch.setattr(unit_state, "WRITE_BLOCK_SIZE", 7)
    assert np.array_equal(drawn(), whole_tensors)
    expected = 0.02 * np.random.default_rng([3, 0, *b"matrix"]).standard_normal(300, np.float32)
    np.testing.assert_allclose(whole_tensors[:300], expected, rtol=2**-16 if state_format is COMPACT else 0)
