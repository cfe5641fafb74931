"""Quantised files decode as transformers decodes them, and bad ones are refused by name."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import CompressedTensorsConfig, FineGrainedFP8Config, Mxfp4Config

from megatrain_cli.checkpoint.load import fill_from_files
from megatrain_cli.checkpoint.quantized.joining import decoded
from megatrain_cli.checkpoint.quantized.packing import find_packed
from megatrain_cli.checkpoint.source_weights import open_tensors
from megatrain_cli.checkpoint.tensors import Packed, Tensor
from megatrain_cli.core.quantization import Quantization
from megatrain_cli.errors import InputError
from megatrain_cli.models.quantized.decode import decode_tensor
from megatrain_cli.models.quantized.expected import bytes_saved, expected_packings
from megatrain_cli.models.quantized.schemes import parse_scheme
from megatrain_cli.models.source.auxiliary_files import read_auxiliary_files, with_quantization
from megatrain_cli.models.source.config import locate_model
from megatrain_cli.models.source.location import locate
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.models.weight_map.traced_tensor import TracedTensor
from megatrain_cli.recipe.schema import ModelSettings
from megatrain_cli.setup.model_weights import open_weights
from tests.support.converting import assert_same_bits, convert
from tests.support.oracle import load_plainly
from tests.support.quantized_models import (
    FORMATS,
    compressed,
    compressed_format,
    fp8_config,
    groups,
    save_quantized,
    spread,
)
from tests.support.tiny import edit_tensors, tensors_in


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folders of a format's model and of its decoded copy, which no test may change."""
    folders = {}

    def folders_of(key):
        if key not in folders:
            folders[key] = save_quantized(key, tmp_path_factory.mktemp(key))
        return folders[key]

    return folders_of


def read_decoded(folder):
    return decoded(open_tensors(folder, lambda _: None), locate(str(folder)).quantization)


def values_of(tensor, step):
    size = tensor.array.byte_count // 4 if tensor.packed else tensor.array.byte_count // 2
    pieces = [tensor.array.read_floats(start, min(start + step, size)) for start in range(0, size, step)]
    return torch.from_numpy(np.concatenate(pieces)).view(tensor.array.shape)


def bytes_of(packed):
    """The parts of each expert, as `decode_tensor` takes them."""
    contents = (np.concatenate([array.read(0, array.byte_count) for array in arrays]) for arrays in packed.parts)
    return [torch.from_numpy(content).view(*packed.packing.shape[:-2], -1) for content in contents]


@pytest.mark.slow
@pytest.mark.parametrize("key", FORMATS)
def test_a_format_decodes_to_the_same_bits_as_in_transformers(saved, key):
    folder, copy = saved(key)
    # In spans that begin within a row, within a block and within an expert.
    assert_same_bits({tensor.name: values_of(tensor, 1777) for tensor in read_decoded(folder)}, tensors_in(copy))

    expected = load_plainly(copy).state_dict()
    if FORMATS[key].transformers_loads_it:
        written = FORMATS[key].config["quantization_config"]
        kinds = {"mxfp4": Mxfp4Config, "compressed-tensors": CompressedTensorsConfig}
        options = kinds.get(written["quant_method"], FineGrainedFP8Config)(dequantize=True)
        assert_same_bits(load_plainly(folder, quantization_config=options).float().state_dict(), expected)

    settings = ModelSettings(path=str(folder))
    source = locate_model(settings)
    model = StreamedModel(source.config, torch.device("cpu"))
    weights = open_weights(source, model, settings)
    found = {tensor.names[0]: packed for tensor in model.layout.tensors if (packed := weights.packed(tensor))}
    held = {name: decode_tensor(packed.packing, bytes_of(packed)) for name, packed in found.items()}
    assert_same_bits(held, {name: expected[name] for name in found})
    quantized = [tensor.packed for tensor in weights.used.values() if tensor.packed]
    stored_bytes = sum(part.byte_count for packed in quantized for part in packed.parts)
    assert sum(packed.packing.byte_count for packed in found.values()) == stored_bytes > 0

    by_config = expected_packings(model.model, model.layout, source.quantization)
    assert by_config.keys() == found.keys()
    for name, packing in by_config.items():
        assert packing.shape == found[name].packing.shape
        assert packing.quantization.block == found[name].packing.quantization.block
        assert packing.byte_count == pytest.approx(found[name].packing.byte_count, rel=0.02)
    as_floats = 2 * model.layout.parameters
    in_files = sum(tensor.nbytes for tensor in tensors_in(folder).values())
    assert as_floats - bytes_saved(model.model, model.layout, source.quantization) == pytest.approx(in_files, rel=0.02)


def copy_of(saved, key, folder):
    return shutil.copytree(saved(key)[0], folder / "model")


def open_model(folder, **overrides):
    settings = ModelSettings(path=str(folder), overrides=overrides)
    source = locate_model(settings)
    return open_weights(source, StreamedModel(source.config, torch.device("cpu")), settings)


O_PROJ = "model.layers.0.self_attn.o_proj"
EXPERT = "model.layers.1.mlp.experts.10.down_proj"
STACK = "model.layers.1.mlp.experts.gate_up_proj"
DAMAGE = [
    ("block_fp8", f"{O_PROJ}.weight_scale_inv", lambda scales: scales[:-1]),
    ("block_fp8", f"{O_PROJ}.weight_scale_inv", lambda scales: scales.T),
    ("block_fp8", f"{O_PROJ}.weight_scale_inv", lambda scales: scales.flatten()),
    ("block_fp8", f"{O_PROJ}.weight_scale_inv", lambda scales: scales[0, 0]),
    ("block_fp8", f"{O_PROJ}.weight_scale_inv", lambda scales: scales.int()),
    ("block_fp8", f"{O_PROJ}.weight_scale_inv", None),
    ("block_fp8", f"{O_PROJ}.weight", lambda codes: codes.float().to(torch.float8_e5m2)),
    ("block_fp8", f"{O_PROJ}.weight", lambda codes: codes.bfloat16()),  # cast, and not decoded
    ("tensor_fp8", f"{O_PROJ}.weight_scale_inv", lambda scale: scale.repeat(2)),
    ("mxfp4", f"{STACK}_scales", lambda scales: scales[:-1]),
    ("mxfp4", f"{STACK}_scales", lambda scales: scales[..., :1]),
    ("mxfp4", f"{STACK}_scales", None),
    ("mxfp4", f"{STACK}_blocks", lambda blocks: blocks.flatten(-2)),
    ("modelopt_nvfp4", f"{EXPERT}.weight_scale", lambda scales: scales[:, :0]),
    ("modelopt_nvfp4", f"{EXPERT}.weight_scale_2", None),
    ("nvfp4", f"{O_PROJ}.weight_global_scale", lambda scale: scale.repeat(2)),
    ("int4", f"{EXPERT}.weight_scale", lambda scales: scales[:-1]),
    ("int4_zero_points", f"{O_PROJ}.weight_zero_point", lambda points: points[:-1]),
    ("int4_zero_points", f"{O_PROJ}.weight_zero_point", None),
]


@pytest.mark.slow
@pytest.mark.parametrize(("key", "name", "change"), DAMAGE)
def test_a_missing_or_misshapen_part_is_named(saved, tmp_path, key, name, change):
    model = copy_of(saved, key, tmp_path)

    def damage(tensors):
        sound = tensors.pop(name)
        if change is not None:
            tensors[name] = change(sound).clone(memory_format=torch.contiguous_format)

    edit_tensors(model, damage)
    with pytest.raises(InputError, match=re.escape(name) + r"\b"):
        read_decoded(model)


@pytest.mark.slow
def test_a_file_that_ends_within_the_scales_names_them(saved, tmp_path):
    path = copy_of(saved, "block_fp8", tmp_path) / "model.safetensors"
    content = path.read_bytes()
    header_bytes = int.from_bytes(content[:8], "little")
    _, stop = json.loads(content[8 : 8 + header_bytes])[f"{O_PROJ}.weight_scale_inv"]["data_offsets"]
    path.write_bytes(content[: 8 + header_bytes + stop - 1])
    with pytest.raises(InputError, match=f"it ends before {O_PROJ}.weight_scale_inv does"):
        read_decoded(path.parent)


@pytest.mark.slow
def test_codes_need_the_config_that_they_were_made_with(saved, tmp_path):
    model = copy_of(saved, "block_fp8", tmp_path)
    with pytest.raises(InputError, match=r"weight_scale_inv has shape .* in blocks of \d+ x 16"):
        open_model(model, quantization_config={"weight_block_size": [24, 16]})
    with pytest.raises(InputError, match="is F8_E4M3, and no quantization_config"):
        open_model(model, quantization_config=None)
    with pytest.raises(InputError, match="must be null, or a mapping"):
        open_model(model, quantization_config="fp8")


@pytest.mark.slow
def test_int4_rows_that_end_within_a_word_keep_their_length(tmp_path):
    weights = groups("int", 4, None, "channel", symmetric=False)
    stored, values = compressed("a.weight", torch.randn(11, 13).half(), "pack-quantized", weights)
    save_file(stored, tmp_path / "model.safetensors")
    config = compressed_format("llama", "pack-quantized", weights).config
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | config))
    [tensor] = read_decoded(tmp_path)
    assert torch.equal(values_of(tensor, 20), values.float())


def test_a_tables_shards_share_its_scale(tmp_path):
    codes = torch.randn(2, 5, 8).to(torch.float8_e4m3fn)
    stored = {f"ple.table.shard_{index}.weight": shard.clone() for index, shard in enumerate(codes)}
    save_file(stored | {"ple.table.weight_scale": torch.tensor([0.3])}, tmp_path / "model.safetensors")
    config = fp8_config(weight_block_size=[4, 4], modules_to_convert=["ple.table"])
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen4_exp"} | config))
    assert torch.equal(torch.stack([values_of(tensor, 7) for tensor in read_decoded(tmp_path)]), codes.float() * 0.3)


def test_the_scales_of_activations_go_and_parameters_with_such_names_stay(tmp_path):
    kept = ["altup.correct_output_scale", "router.scale", "router.per_expert_scale"]
    dropped = ["self_attn.k_scale", "self_attn.v_proj.v_scale", "up_proj.input_global_scale", "w1.qscale_act"]
    stored = {f"layers.0.{name}": torch.ones(1) for name in kept + dropped}
    save_file(stored | {"layers.0.router.weight": torch.ones(2, 2)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3n"} | fp8_config()))
    assert {tensor.name.removeprefix("layers.0.") for tensor in read_decoded(tmp_path)} == {*kept, "router.weight"}


def compressed_config(stored_as, weights, **more):
    return compressed_format("llama", stored_as, weights).config["quantization_config"] | more


UNREAD = {
    "GPTQ": {"quant_method": "gptq", "bits": 4},
    "AWQ": {"quant_method": "awq"},
    "bitsandbytes": {"load_in_4bit": True},
    "MLX": {"bits": 4, "group_size": 64},
    "quark": {"quant_method": "quark"},
    "FP8 as e5m2": {"quant_method": "fp8", "fmt": "e5m2"},
    "not valid.*block": {"quant_method": "fp8", "weight_block_size": [0, 128]},
    "ModelOpt's W4A8_AWQ": {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"},
    "compressed-tensors INT8": compressed_config("int-quantized", groups("int", 8, None, "channel")),
    "marlin-24": compressed_config("marlin-24", groups("int", 4, 128)),
    "actorder": compressed_config("pack-quantized", groups("int", 4, 128, actorder="group")),
}
WRONG_EVEN_AS_FLOATS = {
    "rotations": compressed_config("pack-quantized", groups("int", 4, 128), transform_config={"config_groups": {}}),
    "BitNet": {"quant_method": "bitnet", "linear_class": "autobitlinear", "quantization_mode": "online"},
}


@pytest.mark.parametrize("name", UNREAD)
def test_another_format_is_refused_by_name_with_or_without_its_weights(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": UNREAD[name]}))
    with pytest.raises(InputError, match=f"quantised in .*{name}.*quantization_config=null"):
        locate_model(ModelSettings(path=str(tmp_path)))
    save_file({"a.qweight": torch.zeros(2, 2, dtype=torch.int32)}, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=f"quantised in .*{name}.*Give the model that it was made from"):
        convert(tmp_path, tmp_path / "store")
    assert locate_model(ModelSettings(path=str(tmp_path), init="random")).config.model_type == "llama"


@pytest.mark.parametrize("name", WRONG_EVEN_AS_FLOATS)
def test_a_format_that_changes_how_floats_compute_is_never_taken_for_stale(tmp_path, name):
    config = {"model_type": "llama", "quantization_config": WRONG_EVEN_AS_FLOATS[name]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    for _ in ("without its weights", "with them"):
        with pytest.raises(InputError, match=f"quantised in .*{name}") as refusal:
            locate_model(ModelSettings(path=str(tmp_path)))
        assert "=null" not in str(refusal.value)
        save_file({"a.weight": torch.zeros(2, 2)}, tmp_path / "model.safetensors")


def test_modelopts_stacked_experts_are_refused_by_name(tmp_path):
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama4"}))
    with pytest.raises(InputError, match="ModelOpt with stacked experts"):
        locate_model(ModelSettings(path=str(tmp_path)))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt_oss"}))
    stored = {STACK: torch.zeros(2, 8, 8, dtype=torch.uint8), f"{STACK}_weight_scale": torch.ones(2, 1, 8)}
    save_file(stored, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="ModelOpt with stacked experts"):
        read_decoded(tmp_path)


def test_settings_within_the_text_config_count_and_leave_the_decoded_config(tmp_path):
    def located(model_type, **config):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type} | config))
        return locate(str(tmp_path))

    inner = FORMATS["int4"].config | {"hidden_size": 8}
    source = located("kimi_k25", text_config=inner, vision_config=inner)
    assert [each.name for each in source.quantization.quantizations] == ["INT4"]
    assert source.config_json["text_config"] == source.config_json["vision_config"] == {"hidden_size": 8}
    restored = with_quantization(read_auxiliary_files(source), source)
    assert restored["config.json"] == (tmp_path / "config.json").read_bytes()
    assert located("kimi_k25", vision_config=inner).config_json["vision_config"] == inner
    assert "Llama 4" in located("llama4", text_config=inner).quantization.unread


def test_gguf_is_refused_by_name(tmp_path):
    (tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    for path in (tmp_path, tmp_path / "model-Q4_K_M.gguf"):
        with pytest.raises(InputError, match="GGUF"):
            locate_model(ModelSettings(path=str(path)))
        with pytest.raises(InputError, match="GGUF"):
            convert(path, tmp_path / "store")


def test_mixed_configs_give_each_module_its_own_encoding():
    def names(settings, *modules):
        scheme = parse_scheme(settings, {})
        return [getattr(scheme.quantization_of(module), "name", None) for module in modules]

    attention = "model.layers.1.self_attn.q_proj"
    expert = "model.layers.1.mlp.experts.0.up_proj"
    layers = {attention: {"quant_algo": "FP8"}, "model.layers.1.mlp.experts": {"quant_algo": "W4A16_NVFP4"}}
    modelopt = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    assert names(modelopt, attention, expert, expert.replace(".1.", ".11.")) == ["FP8", "NVFP4", None]
    layers |= {"mtp": {"quant_algo": "FP8_BLOCK_SCALES", "group_size": 64}, "ple.table": {"quant_algo": "FP8"}}
    scheme = parse_scheme(modelopt, {})
    assert scheme.quantization_of("mtp.up_proj").block == (64, 64)
    tables = [scheme.quantization_of(name, is_table=True) for name in ("ple.table", "embed_tokens")]
    assert tables == [Quantization("E4M3", (None, None)), None]
    assert names({"quant_method": "fp8", "store_dtype": "mxfp4"}, attention, expert) == ["FP8", "MXFP4"]
    minimax = {"quant_method": "mxfp8", "moe_quant_algo": "NVFP4"}
    assert names(minimax, attention, expert, "lm_head") == ["MXFP8", "NVFP4", None]
    mixed = compressed_config("mixed-precision", groups("float", 8, None, "channel"))
    mixed["config_groups"]["group_1"] = {"targets": ["re:.*experts.*"], "weights": groups("int", 4, 32)}
    assert names(mixed, attention, expert, "model.layers.1.mlp.gate") == ["FP8", "INT4", None]


@pytest.mark.slow
@pytest.mark.parametrize("key", ["deepseek_v4", "mxfp4", "modelopt_nvfp4"])
def test_convert_keeps_the_codes_unless_it_is_given_a_dtype(saved, tmp_path, key):
    folder, copy = saved(key)
    store = convert(folder, tmp_path / "store")
    back = convert(store, tmp_path / "back")
    assert_same_bits(tensors_in(back), tensors_in(folder))
    assert {path.name: path.read_bytes() for path in back.glob("*.json")} == {
        path.name: path.read_bytes() for path in folder.glob("*.json")
    }
    floats = convert(store, tmp_path / "floats", dtype="fp32")
    assert_same_bits(tensors_in(floats), tensors_in(copy))
    assert json.loads((floats / "config.json").read_text()) == json.loads((copy / "config.json").read_text())
    assert locate(str(floats)).quantization is None
    fingerprints = {fill_from_files(None, open_model(each), lambda _: None) for each in (folder, store, back)}
    assert len(fingerprints) == 1


def test_interleaved_and_transposed_matrices_stay_packed_and_split_ones_do_not():
    quantization = Quantization("E4M3", (2, 4))
    codes = torch.randn(3, 6, 8).to(torch.float8_e4m3fn)
    scales = torch.rand(3, 3, 2)
    values = codes.float() * spread(scales, (2, 4), codes.shape)
    packed = Packed(quantization, 6, 8, 3, False, ())
    stored = {"stack": Tensor("stack", "BF16", None, packed=packed)}

    def held_after(conversion):
        traced = conversion(TracedTensor.of("stack", packed.shape))
        found = find_packed(traced.shape, traced.block_mappings("held"), stored)
        return found and decode_tensor(found.packing, [part.view(torch.uint8).view(3, -1) for part in (codes, scales)])

    def evens_first(tensor):
        return tensor.reshape((3, 3, 2, 8)).transpose(1, 2).reshape((3, 6, 8))

    for conversion in (evens_first, lambda tensor: tensor.transpose(1, 2)):
        assert torch.equal(held_after(conversion), conversion(values))
    assert held_after(lambda tensor: tensor.chunk(2, 1)[1]) is None
