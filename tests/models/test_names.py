"""Every family's files load as from_pretrained loads them, and are written back as they were."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoConfig
from transformers.core_model_loading import (
    Chunk,
    Concatenate,
    ConversionOps,
    Interleave,
    MergeModulelist,
    Transpose,
    WeightConverter,
)

from megatrain_cli.checkpoint import hf_export, tensors
from megatrain_cli.checkpoint.export_index import ExportIndex
from megatrain_cli.checkpoint.gather_blocks import gather_blocks
from megatrain_cli.checkpoint.load import fill_from_files, fill_randomly, match_to_model
from megatrain_cli.checkpoint.source_weights import open_tensors
from megatrain_cli.core.weight_map import Window
from megatrain_cli.errors import InputError
from megatrain_cli.models import hf_patches
from megatrain_cli.models.build import deviation_of, small_tensors
from megatrain_cli.models.source.config import locate_model
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.models.weight_map.matching import saved_names
from megatrain_cli.models.weight_map.traced_tensor import TracedTensor
from megatrain_cli.recipe.schema import ModelSettings
from megatrain_cli.selfcheck.shrink import shrink
from megatrain_cli.state.unit_state import UnitState
from tests.support import families
from tests.support.converting import assert_same_bits, convert
from tests.support.tiny import edit_tensors, tensors_in


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that pieces begin and end inside experts and rows."""
    monkeypatch.setattr(tensors, "PIECE_SIZE", 5003)
    monkeypatch.setattr(hf_export, "_PIECE_BYTES", 7004)


class Loaded:
    """The files' side of a run, with no engine."""

    def __init__(self, folder, **overrides):
        self.source = locate_model(ModelSettings(path=str(folder), overrides=overrides))
        self.streamed_model = StreamedModel(self.source.config, torch.device("cpu"))
        self.layout = self.streamed_model.layout
        self.model_state = {unit: UnitState(unit, torch.float32) for unit in self.layout.units}
        for unit, state in self.model_state.items():
            state.working = np.zeros(unit.size, np.float32)

    def read(self):
        folder = self.source.folder
        depth = self.source.written_depth
        found = open_tensors(folder, lambda _: None)
        weights = match_to_model(found, self.streamed_model, folder, written_depth=depth)
        self.fingerprint = fill_from_files(self.model_state, weights, lambda _: None)
        self.export_index = ExportIndex.of(weights)
        return self

    def draw(self):
        config = self.source.config
        fill_randomly(self.model_state, deviation_of(config), 0, small_tensors(config, self.layout, 0), lambda _: None)
        shapes, weight_map = saved_names(self.streamed_model.model, self.layout, self.source.folder)
        self.export_index = ExportIndex.of_new_model(self.layout, shapes, weight_map, "F32")
        return self

    def values(self):
        return {
            name: torch.from_numpy(state.read(tensor.offset, tensor.offset + tensor.size)).view(tensor.shape)
            for state in self.model_state.values()
            for tensor in state.unit.tensors
            for name in tensor.names
        }

    def export(self, folder, dtype=None):
        folder.mkdir()
        tensors = self.export_index.model_tensors(self.model_state.values(), dtype)
        files = {"config.json": json.dumps(self.source.config_json).encode()}
        hf_export.write_model(folder, tensors, files, lambda _: None)
        written = tensors_in(folder)
        assert sum(tensor.nbytes for tensor in written.values()) == self.export_index.export_bytes(dtype)
        return written


def assert_loaded_as_transformers_does(loaded, folder):
    model, info = families.auto_class(loaded.source.config).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    values = loaded.values()
    expected = model.state_dict()
    assert not values.keys() & set(info["missing_keys"])
    assert_same_bits(values, {name: expected[name] for name in values})


def assert_survives(folder):
    loaded = Loaded(folder).read()
    assert_loaded_as_transformers_does(loaded, folder)
    assert_same_bits(loaded.export(folder.with_name(f"{folder.name}-export")), tensors_in(folder))
    return loaded


def rename(folder, new_name):
    edit_tensors(folder, lambda held: held.update({new_name(name): held.pop(name) for name in list(held)}))


@pytest.mark.slow
@pytest.mark.parametrize("key", families.FAMILIES)
def test_every_family_survives(tmp_path, key):
    model = families.save(key, tmp_path / "model")
    edit_tensors(model, lambda held: held.update({n: t.bfloat16() for n, t in held.items() if t.ndim > 1}))
    assert_survives(model)
    store = convert(model, tmp_path / "store")
    assert_same_bits(tensors_in(convert(store, tmp_path / "back")), tensors_in(model))


@pytest.mark.slow
@pytest.mark.parametrize("key", families.FAMILIES)
def test_random_weights_are_sane_and_named_as_save_pretrained_names_them(tmp_path, key):
    config = families.config_of(key)
    fresh = families.auto_class(config).from_config(config)
    fresh.save_pretrained(tmp_path / "model")
    drawn = Loaded(tmp_path / "model").draw()
    written = {name: tensor.shape for name, tensor in drawn.export(tmp_path / "export").items()}
    assert written.items() <= {name: tensor.shape for name, tensor in tensors_in(tmp_path / "model").items()}.items()
    assert_same_bits(Loaded(tmp_path / "export").read().values(), drawn.values())
    expected = fresh.state_dict()
    for name, values in drawn.values().items():
        assert values.isfinite().all(), name
        if values.ndim < 2 and expected[name].unique().numel() == 1:
            assert torch.equal(values, expected[name]), name


@pytest.mark.parametrize("key", ["mixtral", "gpt_neox", "gemma3_multimodal", "mistral3", "qwen2_5_vl", "qwen3_vl_moe"])
def test_the_modules_own_names_and_other_shards_give_the_same_fingerprint(tmp_path, key):
    model = families.build(key)
    model.save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    model.save_pretrained(tmp_path / "module", save_original_format=False)
    assert assert_survives(tmp_path / "module").fingerprint == Loaded(tmp_path / "shards").read().fingerprint


@pytest.mark.parametrize(("key", "prefix"), [("gpt2", "transformer."), ("opt", "model."), ("mixtral", "model.")])
def test_a_base_models_files_keep_their_names_and_stale_buffers(tmp_path, key, prefix):
    model = families.save(key, tmp_path / "model")
    rename(model, lambda name: name.removeprefix(prefix))
    edit_tensors(model, lambda held: held.update({"h.0.attn.bias": torch.ones(1, 1, 4, 4).tril()}))
    assert [tensor.name for tensor in assert_survives(model).export_index.unused] == ["h.0.attn.bias"]


def test_experts_that_are_stored_transposed(tmp_path):
    model = families.build("qwen3_vl_moe")
    model.save_pretrained(tmp_path / "model", save_original_format=False)
    edit_tensors(
        tmp_path / "model", lambda held: held.update({n: t.mT.contiguous() for n, t in held.items() if "experts" in n})
    )
    name = "model.language_model.layers.1.mlp.experts.down_proj"
    assert torch.equal(assert_survives(tmp_path / "model").values()[name], model.get_parameter(name))


def test_a_stored_tensor_that_the_module_splits(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = AutoConfig.for_model("llama", vocab_size=64, **sizes)
    rule = partial(WeightConverter, "mlp.both.weight", operations=[Interleave(0), Chunk(0)])
    model = families.auto_class(config).from_config(config)
    model.save_pretrained(tmp_path / "model")

    def fuse(held):
        for mlp in ("model.layers.0.mlp", "model.layers.1.mlp"):
            halves = [held.pop(f"{mlp}.{name}_proj.weight") for name in ("gate", "up")]
            held[f"{mlp}.both.weight"] = torch.stack(halves, 1).flatten(0, 1)

    edit_tensors(tmp_path / "model", fuse)
    with pytest.MonkeyPatch.context() as patch:
        targets = ["mlp.gate_proj.weight", "mlp.up_proj.weight"]
        patch.setattr(hf_patches, "loading_rules", lambda _: [rule(targets)])
        loaded = Loaded(tmp_path / "model").read()
    assert_same_bits(loaded.values(), model.state_dict())
    assert_same_bits(loaded.export(tmp_path / "export"), tensors_in(tmp_path / "model"))


def test_a_stored_tensor_of_unequal_parts(tmp_path):
    config = shrink(AutoConfig.for_model("sarvam_moe", num_hidden_layers=2), 100)
    families.auto_class(config).from_config(config).save_pretrained(tmp_path / "model")
    fused = "model.layers.0.attention.query_key_value.weight"
    assert_survives(tmp_path / "model")
    edit_tensors(tmp_path / "model", lambda held: held.update({fused: held[fused].repeat(2, 1)}))
    with pytest.raises(InputError, match=f"cannot be made of {fused}"):
        Loaded(tmp_path / "model").read()


class Negate(ConversionOps):
    def convert(self, input_dict, **_):
        return {name: torch.neg(values[0]) for name, values in input_dict.items()}


def test_a_conversion_with_unknown_arguments_is_refused(tmp_path, monkeypatch):
    model = families.save("llama", tmp_path / "model")
    monkeypatch.setattr(Negate, "convert", lambda _, held, **__: {n: t[0].contiguous(1) for n, t in held.items()})
    monkeypatch.setattr(hf_patches, "loading_rules", lambda _: [WeightConverter("up_proj", "up_proj", [Negate()])])
    with pytest.raises(InputError, match="cannot follow"):
        Loaded(model).read()


def test_a_conversion_that_changes_values_is_refused(tmp_path, monkeypatch):
    model = families.save("llama", tmp_path / "model")
    rules = [WeightConverter("up_proj.weight", "up_proj.weight", [Negate()])]
    monkeypatch.setattr(hf_patches, "loading_rules", lambda _: rules)
    with pytest.raises(InputError, match=r"converts model.layers.0.mlp.up_proj.weight .*\(neg\).*save_original_format"):
        Loaded(model).read()


CHAINS = {
    "fused experts": [MergeModulelist(0), Concatenate(1)],
    "fused along rows": [MergeModulelist(0), Concatenate(2)],
    "stacked inside": [MergeModulelist(1), Concatenate(0)],
    "transposed": [MergeModulelist(0), Concatenate(1), Transpose(1, 2)],
    "experts last": [MergeModulelist(0), Concatenate(1), Transpose(0, 2)],
    "interleaved": [MergeModulelist(0), Concatenate(1), Interleave(2)],
    "interleaved back": [MergeModulelist(0), Concatenate(1), Interleave(2, inverse=True)],
}


@pytest.mark.parametrize("chain", CHAINS)
def test_any_span_reads_as_torch_converts_it_both_ways(monkeypatch, chain):
    monkeypatch.setattr(tensors, "PIECE_SIZE", 10)
    stored = {f"{kind}{number}": torch.randn(5, 6) for kind in "ab" for number in range(3)}

    def run(make):
        values = {kind: [make(name) for name in stored if name[0] == kind] for kind in "ab"}
        for operation in CHAINS[chain]:
            values = operation.convert(values, source_patterns=["a", "b"], target_patterns=["held"])
        return values["held"]

    flat = {name: tensor.flatten().numpy() for name, tensor in (stored | {"held": run(stored.get)}).items()}
    block_mappings = run(lambda name: TracedTensor.of(name, (5, 6))).block_mappings("held")
    parts = {name: [(b.shape, b.stored, b.held) for b in block_mappings if b.stored.name == name] for name in stored}
    parts["held"] = [(block.shape, block.held, block.stored) for block in block_mappings]
    rng = np.random.default_rng(0)
    for name, blocks in parts.items():
        read = gather_blocks(blocks, lambda source: lambda first, last: flat[source][first:last])
        for start, stop in [(0, len(flat[name])), *np.sort(rng.integers(len(flat[name]) + 1, size=(40, 2))).tolist()]:
            np.testing.assert_array_equal(read(start, stop), flat[name][start:stop])


def test_a_piece_of_a_huge_transposed_tensor_takes_bounded_reads():
    shape = (512, 2048, 4096)
    reads = []

    def read_source(start, stop):
        reads.append(stop - start)
        return (np.arange(start, stop) % 1009).astype(np.float32)

    parts = [(shape, Window("held", 0, (2**23, 4096, 1)), Window("stored", 0, (2**23, 1, 2048)))]
    start = 500 * 2**23 + 7 * 4096
    values = gather_blocks(parts, lambda _: read_source)(start, start + 4096)
    np.testing.assert_array_equal(values, (500 * 2**23 + 7 + 2048 * np.arange(4096)) % 1009)
    assert max(reads) <= 2 * tensors.PIECE_SIZE and sum(reads) <= 2**23


EXPERTS = "model.layers.1.block_sparse_moe.experts"
GATE_UP = r"model.layers.1.mlp.experts.gate_up_proj, of shape \[12, 64, 64\], cannot be made of"
DOWN = r"model.layers.1.mlp.experts.down_proj, of shape \[12, 64, 32\], cannot be made of"
BROKEN_EXPERTS = {
    f"{GATE_UP}.*23 in all": lambda held: held.pop(f"{EXPERTS}.7.w3.weight"),
    f"{DOWN} {EXPERTS}.0.w2.weight.*11 in all": lambda held: held.pop(f"{EXPERTS}.11.w2.weight"),
    f"{GATE_UP}.*12 in all": lambda held: [held.pop(f"{EXPERTS}.{n}.w1.weight") for n in range(12)],
    "lack the tensor .*1.mlp.experts.down": lambda held: [held.pop(f"{EXPERTS}.{n}.w2.weight") for n in range(12)],
    f"{DOWN}.*13 in all": lambda held: held.update({f"{EXPERTS}.12.w2.weight": torch.ones(64, 32)}),
    f"{GATE_UP}.*24 in all": lambda held: held.update({f"{EXPERTS}.10.w1.weight": torch.ones(64, 32)}),
    f"{EXPERTS}.3.w1.weight holds NaN": lambda held: held[f"{EXPERTS}.3.w1.weight"][5].fill_(torch.nan),
    f"{EXPERTS}.3.w2.weight is I8": lambda held: held.update({f"{EXPERTS}.3.w2.weight": torch.ones(64, 32).char()}),
}


@pytest.mark.parametrize("message", BROKEN_EXPERTS)
def test_faulty_experts_are_refused(tmp_path, message):
    model = families.save("mixtral", tmp_path / "model")
    edit_tensors(model, BROKEN_EXPERTS[message])
    with pytest.raises(InputError, match=message):
        Loaded(model).read()


@pytest.mark.parametrize(
    ("key", "layers"),
    [
        ("gpt2", "transformer.h"),
        ("opt", "model.decoder.layers"),
        ("mixtral", "model.layers"),
        ("gemma3_multimodal", "language_model.model.layers"),
        ("llama4_multimodal", "language_model.model.layers"),
        ("qwen3_5_multimodal", "model.language_model.layers"),
        ("qwen2_5_vl", "model.layers"),
    ],
)
def test_cutting_the_depth_drops_text_layers_and_nothing_else(tmp_path, key, layers):
    model = families.save(key, tmp_path / "model")
    depth = Loaded(model).source.written_depth
    predictor = {f"{layers}.{depth}.eh_proj.weight": torch.ones(2), "mtp.layers.1.weight": torch.ones(2)}
    edit_tensors(model, lambda held: held.update(predictor))
    cut = tuple(f"{layers}.{number}." for number in range(1, depth))
    kept = {name: tensor for name, tensor in tensors_in(model).items() if not name.startswith(cut)}
    assert len(kept) < len(tensors_in(model))
    loaded = Loaded(model, num_hidden_layers=1).read()
    assert_same_bits(loaded.export(tmp_path / "export"), kept)
    assert_loaded_as_transformers_does(loaded, tmp_path / "export")


def test_a_chosen_dtype_spares_fp32_buffers_and_what_the_model_does_not_use(tmp_path):
    model = families.save("deepseek_v3", tmp_path / "model")
    edit_tensors(model, lambda held: held.update({"model.layers.3.eh_proj.weight": torch.randn(3)}))
    spared = ("e_score_correction_bias", "eh_proj.weight")
    expected = {name: tensor if name.endswith(spared) else tensor.half() for name, tensor in tensors_in(model).items()}
    assert_same_bits(Loaded(model).read().export(tmp_path / "export", "F16"), expected)
    assert_same_bits(tensors_in(convert(model, tmp_path / "converted", "hf", "fp16")), expected)
