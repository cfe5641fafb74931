"""A state format other than the default: its planes are saved and restored wherever they lie."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from megatrain_cli.checkpoint.export_index import ExportIndex
from megatrain_cli.checkpoint.load import fill_from_checkpoint
from megatrain_cli.checkpoint.native import open_checkpoint, write_arrays, write_manifest
from megatrain_cli.checkpoint.source_weights import match_weights
from megatrain_cli.core.layout import lay_out
from megatrain_cli.core.state_format import FORMATS, Plane, StateFormat
from megatrain_cli.core.weight_map import BlockMapping, WeightMap, Window, whole
from megatrain_cli.errors import InputError, RunError
from megatrain_cli.hardware.device import Device
from megatrain_cli.hardware.memory.disk import DiskMemory
from megatrain_cli.hardware.memory.host import HostMemory
from megatrain_cli.state.unit_state import DeviceState, HostState

CODES = Plane("codes", "I8")
SCALES = Plane("scales", "F32", group=64)
HALVES = Plane("halves", "BF16")
GROUPED = StateFormat("grouped", rule="none", moments=(CODES, SCALES, HALVES))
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


def ignore(_):
    pass


def new_state(state_format, place="ram", folder=None):
    if place == "device":
        return DeviceState(UNIT, torch.bfloat16, Device(), state_format)
    memory = DiskMemory(folder) if place == "disk" else HostMemory(Device(), ignore)
    return HostState(UNIT, torch.bfloat16, memory, state_format=state_format)


def filled(state):
    rng = np.random.default_rng(0)
    for tensor in UNIT.tensors:
        state.write(tensor.offset, rng.standard_normal(tensor.size, np.float32))
    for plane, values in state.moments.items():
        for tensor in UNIT.trained_tensors:
            start = tensor.offset // plane.group
            count = plane.length(tensor.size)
            values[start : start + count] = rng.integers(1, 100, count).astype(values.dtype)
    return state


def bytes_in(state):
    moments = [values[0 : plane.length(UNIT.trained_size)] for plane, values in state.moments.items()]
    return [values.tobytes() for values in (state.read(0, UNIT.size), *moments)]


def save(folder, state):
    index = ExportIndex.of_new_model(OneUnit, STORED_SHAPES, WEIGHT_MAP, "F32")
    written = write_arrays(folder, index.saved_tensors(state, lambda: None), ignore)
    write_manifest(folder, [written], {}, {"step": 1}, state.state_format)


def load(folder, state):
    checkpoint = open_checkpoint(folder)
    fill_from_checkpoint({UNIT: state}, checkpoint, match_weights(checkpoint.tensors, OneUnit, WEIGHT_MAP), ignore)
    return state


@pytest.mark.parametrize("state_format", [GROUPED, FORMATS["full"]], ids=lambda each: each.name)
@pytest.mark.parametrize(("first", "second"), [("ram", "disk"), ("disk", "device"), ("device", "ram")])
def test_the_planes_come_back_bit_for_bit(tmp_path, state_format, first, second):
    state = filled(new_state(state_format, first, tmp_path))
    save(tmp_path, state)
    assert bytes_in(load(tmp_path, new_state(state_format, second, tmp_path))) == bytes_in(state)


def test_a_format_counts_the_bytes_that_its_planes_take():
    assert UNIT.trained_size == 512
    assert GROUPED.moment_bytes(512) == 512 + 8 * 4 + 512 * 2
    assert GROUPED.moment_bytes(512) == sum(values.nbytes for values in new_state(GROUPED).moments.values())


@pytest.mark.parametrize(
    ("saved", "running", "message"),
    [
        (GROUPED, FORMATS["full"], "holds grouped optimizer state, and this run keeps full"),
        (FORMATS["full"], GROUPED, "holds full optimizer state, and this run keeps grouped"),
        (GROUPED, replace(GROUPED, moments=(replace(SCALES, group=128),)), "matrix:scales in another dtype or shape"),
        (replace(GROUPED, moments=(CODES,)), GROUPED, "has no moments for matrix"),
        (GROUPED, replace(GROUPED, moments=(replace(CODES, dtype="U8"),)), "matrix:codes in another dtype or shape"),
    ],
)
def test_a_checkpoint_of_another_format_is_refused(tmp_path, saved, running, message):
    save(tmp_path, filled(new_state(saved)))
    with pytest.raises(InputError, match=message):
        load(tmp_path, new_state(running))


@pytest.mark.parametrize(("plane", "infinity"), [(SCALES, np.inf), (HALVES, 0x7F80)])
def test_a_plane_that_is_not_finite_is_not_saved(tmp_path, plane, infinity):
    state = filled(new_state(GROUPED))
    state.moments[plane][1] = infinity
    with pytest.raises(RunError, match="matrix is not finite"):
        save(tmp_path, state)
