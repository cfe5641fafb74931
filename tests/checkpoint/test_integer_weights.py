"""Integers among a model's weights keep their dtype and every bit, wherever they go."""

import shutil
from contextlib import closing

import pytest
import torch

from megatrain_cli.core.layout import TensorLayout, arrange
from megatrain_cli.errors import InputError
from megatrain_cli.hardware.device import open_device
from megatrain_cli.hardware.memory.host import HostMemory
from megatrain_cli.models.build import build
from megatrain_cli.models.integer_weights import as_held, integer_dtype_of
from megatrain_cli.state.unit_state import DeviceState, HostState, WeightsOnly
from tests.engine.test_families import OPTIMIZER, ROWS, SETTINGS
from tests.support import hashing_models, resuming, tiny
from tests.support.converting import assert_same_bits, convert
from tests.support.oracle import train_plainly


def integers_in(folder):
    found = {name: tensor for name, tensor in tiny.tensors_in(folder).items() if not tensor.is_floating_point()}
    assert found
    return found


def cast_routes(model, dtype):
    def cast(tensors):
        tensors.update({name: tensor.to(dtype) for name, tensor in tensors.items() if name.endswith("tid2eid")})

    tiny.edit_tensors(model, cast)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", [HostState, DeviceState, WeightsOnly])
def test_every_bit_reaches_the_device(device, kind, dtype):
    # As fp32, their halves are NaNs of both kinds, infinities and denormals, and round up past the sign.
    edges = [-1, -(2**63), 2**63 - 1, 0x7F800001_7F800000, 0x7FFF8000_FFFF8000, 0x00008000_00000001]
    drawn = torch.randint(-(2**63), 2**63 - 1, (194,), generator=torch.Generator().manual_seed(0))
    weights = [
        torch.cat([torch.tensor(edges), drawn]).view(50, 4),
        torch.tensor([-(2**31), 7, 2**31 - 1], dtype=torch.int32),
        torch.tensor(True),
    ]
    unplaced = [
        TensorLayout((f"{index}.bias",), tuple(weight.shape), 0, False, integer_dtype_of(weight))
        for index, weight in enumerate(weights)
    ]
    unit = arrange("unit", [TensorLayout(("matrix",), (3, 5), 0), *unplaced])
    place, _ = open_device(device)
    with closing(HostMemory(place, lambda _: None)) as memory:
        state = kind(unit, dtype, place if kind is DeviceState else memory)
        for tensor, weight in zip(unit.tensors[1:], weights, strict=True):
            state.write(tensor.offset, as_held(weight))
        place.synchronize()
        lent = state.weights(None if state.uploaded is None else state.uploaded.to(device))[1:]
        torch.testing.assert_close([weight.cpu() for weight in lent], weights, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen4_exp_text", "deepseek_v4"])
def test_training_equals_the_oracle(tmp_path, device, model_type):
    model = hashing_models.save(model_type, tmp_path / "model")
    outcome = tiny.train(tmp_path, model, ROWS, SETTINGS | {"resources.device": device})
    tiny.assert_matches(outcome, train_plainly(model, tiny.in_steps(ROWS, 4), **OPTIMIZER))
    assert_same_bits(integers_in(tmp_path / "run/model"), integers_in(model))


@pytest.mark.slow
def test_through_a_store_a_checkpoint_and_a_resume_in_bf16(tmp_path):
    model = hashing_models.save("deepseek_v4", tmp_path / "model")
    cast_routes(model, torch.int32)
    expected = integers_in(model)
    store = convert(model, tmp_path / "store", dtype="bf16")
    settings = {"train.precision": "bf16", "output.dtype": "bf16", "output.checkpoint_every": 1, "train.batch_size": 2}
    recipe = tiny.write_recipe(tmp_path, store, ROWS[2:], settings)
    resuming.start(recipe, stop_after=3)
    shutil.rmtree(model)
    (store / "weights.bin").unlink()
    (store / "megatrain.json").unlink()
    checkpoint = max((tmp_path / "run/checkpoints").glob("step-*"))
    assert_same_bits(integers_in(convert(checkpoint, tmp_path / "converted", dtype="fp16")), expected)
    assert "Resuming" in resuming.start(recipe)
    assert_same_bits(integers_in(tmp_path / "run/model"), expected)


@pytest.mark.slow
def test_integers_that_were_cast_to_floats_are_refused(tmp_path):
    model = hashing_models.save("deepseek_v4", tmp_path / "model")
    cast_routes(model, torch.bfloat16)
    with pytest.raises(InputError, match="tid2eid is BF16, but the model needs exact integers"):
        convert(model, tmp_path / "store")


@pytest.mark.slow
def test_a_random_start_has_the_hashes_that_the_config_gives(tmp_path):
    config = hashing_models.config_of("qwen4_moe_text")
    config.save_pretrained(tmp_path / "model")
    tiny.train(tmp_path, tmp_path / "model", ROWS[4:], {"model.init": "random"})
    build(config).save_pretrained(tmp_path / "built")
    assert_same_bits(integers_in(tmp_path / "run/model"), integers_in(tmp_path / "built"))


@pytest.mark.slow
def test_a_random_start_routes_each_token_to_distinct_experts(tmp_path):
    hashing_models.config_of("deepseek_v4").save_pretrained(tmp_path / "model")
    tiny.train(tmp_path, tmp_path / "model", ROWS[4:], {"model.init": "random"})
    (routes,) = integers_in(tmp_path / "run/model").values()
    assert routes.dtype == torch.int64
    assert routes.unique().tolist() == list(range(6)) and (routes[:, 0] != routes[:, 1]).all()
