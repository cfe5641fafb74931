"""The self-check chooses how a model runs, and refuses one that the engine would get wrong."""

import json
import os
import resource
from dataclasses import replace

import pytest
import torch
from transformers import PreTrainedModel

from megatrain_cli.engine.aux_loss import AuxLoss
from megatrain_cli.engine.device_batch import LayerCalls
from megatrain_cli.errors import DiskError, InputError
from megatrain_cli.events import Notice
from megatrain_cli.models import hf_patches
from megatrain_cli.models.ops.attention import dispatch, flex
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.selfcheck import names
from megatrain_cli.selfcheck.check import Request, choose_execution
from megatrain_cli.selfcheck.decoding import choose_decoding
from tests.support import families
from tests.support.oracle import train_plainly
from tests.support.paths import CHECKOUT
from tests.support.tiny import (
    OPTIMIZER,
    assert_matches,
    edit_config,
    in_steps,
    megatrain,
    random_rows,
    train,
    write_recipe,
)


def chosen(key, longest=2048, **changes):
    config = families.config_of(key)
    config.update(changes)
    layout = StreamedModel(config, torch.device("cpu")).layout
    return choose_execution(config, layout, Request(longest, True, False, torch.float32))


def execution_of(*arguments, **changes):
    return chosen(*arguments, **changes).fields()


def scaled(owner, name, factor):
    original = getattr(owner, name)
    return owner, name, lambda *arguments: original(*arguments) * factor


FAULTS = {
    "logits": ("llama", "logits", lambda: scaled(StreamedModel, "epilogue", 1.001)),
    "balancing-loss": ("mixtral", "loss", lambda: scaled(AuxLoss, "loss", 1.01)),
    "balancing-gradient": ("mixtral", "gradient", lambda: (AuxLoss, "grad_outputs", lambda *_: [])),
    "shared-keys": ("gemma4", "gradient", lambda: (LayerCalls, "grad_outputs_of_written", lambda *_: [])),
    "layer-embeddings": ("gemma3n", "gradient", lambda: (LayerCalls, "grad_outputs_of_prologue", lambda *_: [])),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_refused(monkeypatch, fault):
    key, named, plant = FAULTS[fault]
    monkeypatch.setattr(*plant())
    with pytest.raises(InputError, match=f"refused: in the self-check, its {named}.* differ by"):
        execution_of(key)


def test_the_command_exits_2_on_a_fault_before_it_reads_weights(tmp_path):
    model = families.save("granite", tmp_path / "model")
    (model / "model.safetensors").unlink()
    bare_head = (
        "from megatrain_cli.models.streamed import StreamedModel as S; S.epilogue = lambda s, h: s.model.lm_head(h)"
    )
    result = megatrain("train", write_recipe(tmp_path, model, random_rows(4)), prelude=bare_head)
    assert result.returncode == 2 and "Traceback" not in result.stderr
    assert "in the self-check, its logits and plain transformers' differ" in " ".join(result.stderr.split())


def test_a_fault_in_our_attention_shows_at_real_sizes(monkeypatch):
    """A cap of 50 and a window of 4,096 do nothing to a short probe, unless they are shrunk with the model."""
    real = {"attn_logit_softcapping": 50.0, "query_pre_attn_scalar": 256, "sliding_window": 4096}
    real |= {"num_hidden_layers": 26, "layer_types": 13 * [families.SLIDING, families.FULL]}
    with monkeypatch.context() as patch:
        patch.setattr(dispatch, "in_full", lambda *given: flex.in_full(*given[:-2], None, None))
        assert execution_of("gemma2", **real)["attention"] == "eager"
    visible = dispatch._visible
    monkeypatch.setattr(dispatch, "_visible", lambda queries, keys, _, device: visible(queries, keys, None, device))
    assert execution_of("gemma2", 4096, **real)["attention"] == "megatrain"
    assert execution_of("gemma2", 4097, **real)["attention"] == "eager"


@pytest.mark.parametrize(
    ("key", "longest", "rows"),
    [("phi3_longrope", 16, "packed"), ("phi3_longrope", 17, "equal"), ("llama4", 7, "packed"), ("lfm2", 2, "packed")],
)
def test_a_length_counts_only_where_the_data_or_a_packed_row_reaches_it(key, longest, rows):
    assert execution_of(key, longest)["rows"] == rows


@pytest.mark.parametrize(("key", "packing", "said"), [("falcon", True, 1), ("falcon", False, 0), ("llama", True, 0)])
def test_the_run_says_when_it_cannot_pack(tmp_path, key, packing, said):
    events = []
    train(tmp_path, families.save(key, tmp_path / "model"), random_rows(4), {"data.packing": packing}, events=events)
    assert sum(isinstance(event, Notice) and "a row of its own" in event.text for event in events) == said


@pytest.mark.parametrize(
    ("key", "changes", "message"),
    [
        ("opt", {"layerdrop": 0.1}, "skips layers at random. Set layerdrop to 0"),
        ("llama", {"is_causal": False}, "not a causal language model"),
    ],
    ids=["layerdrop", "not-causal"],
)
def test_refusals_name_the_cause(key, changes, message):
    with pytest.raises(InputError, match=message):
        execution_of(key, **changes)


@pytest.mark.parametrize(
    ("key", "overrides"),
    [("gpt2", {}), ("llama", {"rope_parameters": families.rope("dynamic", factor=2.0)})],
    ids=["learned", "dynamic-rope"],
)
def test_an_example_past_the_positions_never_reaches_the_check(tmp_path, key, overrides):
    """No probe would show that dynamic RoPE then depends on the examples that came before."""
    model = families.save(key, tmp_path / "model")
    settings = {"model.overrides": overrides, "data.max_length": 600}
    with pytest.raises(InputError, match=r"has 512 positions.*data\.max_length=512"):
        train(tmp_path, model, [{"input_ids": [9] * 513}], settings)


def test_shared_keys_are_kept_only_where_a_layer_reads_them():
    assert chosen("gemma4").sharing and not chosen("gemma4_moe").sharing


def test_a_quantised_models_config_serves_for_random_weights(tmp_path):
    model = families.save("gpt_oss", tmp_path / "model")
    edit_config(model, quantization_config={"quant_method": "mxfp4"})
    assert len(train(tmp_path, model, random_rows(4), {"model.init": "random"}).losses) == 1


def test_dynamic_rope_trains_within_its_positions():
    assert execution_of("llama", 512, rope_parameters=families.rope("dynamic", factor=2.0))["rows"] == "packed"


def test_the_balancing_loss_follows_the_config(tmp_path):
    model = families.save("mixtral", tmp_path / "model")
    rows = random_rows(8)
    outcome = train(tmp_path, model, rows, {"model.overrides": {"output_router_logits": False}})
    assert not json.loads((tmp_path / "run/summary.json").read_text())["method"]["balancing_loss"]
    assert_matches(outcome, train_plainly(model, in_steps(rows, 4), **OPTIMIZER, output_router_logits=False))


def test_dropout_before_the_layers_is_replayed(tmp_path):
    """A dropped value has no gradient. Were the mask drawn anew for backward, others would lack theirs."""
    model = families.save("gpt2", tmp_path / "model")
    rows = [{"input_ids": list(range(10, 30))}]
    masks = []

    def note(module, _inputs, output):
        if isinstance(module, torch.nn.Dropout) and module.p == 0.5 and output.shape[1] == 20:
            masks.append(output[0, :-1] != 0)

    settings = {"model.overrides": {"embd_pdrop": 0.5}, "optimizer.weight_decay": 0}
    with torch.nn.modules.module.register_module_forward_hook(note):
        after = train(tmp_path, model, rows, settings).weights["transformer.wpe.weight"]
    moved = after != families.build("gpt2").transformer.wpe.weight
    assert 0.4 < masks[0].float().mean() < 0.6 and torch.equal(moved[:19], masks[0])


@pytest.mark.slow
def test_an_installed_gpu_kernel_does_not_fail_the_check(tmp_path):
    (tmp_path / "causal_conv1d.py").write_text("def causal_conv1d_fn(*_, **__): raise RuntimeError('GPU only')")
    code = """
import sys
from tests.selfcheck import test_self_check
print(test_self_check.execution_of("qwen3_5")["rows"])
assert "causal_conv1d" in sys.modules
raise SystemExit
"""
    path = os.pathsep.join([str(tmp_path), str(CHECKOUT), os.environ.get("PYTHONPATH", "")])
    result = megatrain(prelude=code, env=os.environ | {"PYTHONPATH": path})
    assert (result.returncode, result.stdout) == (0, "packed\n"), result.stderr


def swap_two_experts(monkeypatch):
    """As if a release had changed the order in which stored experts are stacked."""
    convert = hf_patches.Renamer.convert
    monkeypatch.setattr(
        hf_patches.Renamer, "convert", lambda self, target, parts: convert(self, target, dict(reversed(parts.items())))
    )


def forget_the_rules(monkeypatch):
    monkeypatch.setattr(hf_patches, "loading_rules", lambda _: [])


def export_with(change):
    def plant(monkeypatch):
        write = names.write_model
        monkeypatch.setattr(names, "write_model", lambda folder, held, *rest: write(folder, change(held), *rest))

    return plant


def with_two_norms_swapped(held):
    one = "model.norm.weight"
    other = "model.layers.0.input_layernorm.weight"
    return [replace(tensor, name={one: other, other: one}.get(tensor.name, tensor.name)) for tensor in held]


NAME_FAULTS = {
    "we would load its files with wrong values in model.layers.0.mlp.experts": swap_two_experts,
    "lack the tensor model.layers.0.mlp": forget_the_rules,
    "transformers would find no model.embed_tokens.weight in our export": export_with(lambda held: held[1:]),
    "transformers would load our export with wrong values in .*norm": export_with(with_two_norms_swapped),
}


@pytest.mark.parametrize("message", NAME_FAULTS)
def test_a_fault_in_the_names_on_disk_is_refused(monkeypatch, message):
    NAME_FAULTS[message](monkeypatch)
    with pytest.raises(InputError, match=f"do not survive loading and export .*{message}"):
        chosen("mixtral")


def test_generation_checks_the_names_too(monkeypatch):
    swap_two_experts(monkeypatch)
    with pytest.raises(InputError, match="we would load its files with wrong values"):
        choose_decoding(families.config_of("mixtral"), Request(40, False, False, torch.float32))


def test_a_model_that_transformers_cannot_save_is_not_refused_for_that(monkeypatch):
    monkeypatch.setattr(PreTrainedModel, "save_pretrained", lambda *_: 1 / 0)
    assert chosen("llama").packing


def test_a_rank_on_which_transformers_saves_nothing_passes(monkeypatch):
    monkeypatch.setattr(PreTrainedModel, "should_save_on_this_rank", lambda *_: False)
    assert chosen("llama").packing


@pytest.mark.parametrize("room", [10, 10_000], ids=["for the config", "for the weights"])
def test_a_save_with_no_room_is_an_error_and_not_a_pass(monkeypatch, room):
    save = PreTrainedModel.save_pretrained
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def save_with_little_room(model, folder, **options):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            save(model, folder, **options)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setattr(PreTrainedModel, "save_pretrained", save_with_little_room)
    with pytest.raises(DiskError, match=r"self-check cannot use .*TMPDIR.*File too large"):
        chosen("llama")


def test_the_check_prints_nothing(capfd):
    chosen("llama")
    assert capfd.readouterr() == ("", "")
