"""What a LoRA run leaves: checkpoints without the base, an adapter that PEFT loads, and the merged model."""

import json
import shutil
import warnings

import pytest
import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM

from megatrain_cli.checkpoint.disk_io import bytes_under, remove
from megatrain_cli.checkpoint.native import open_checkpoint
from megatrain_cli.errors import DoesNotFitError, InputError, RunError
from megatrain_cli.run_files import checkpoint_path, read_json_object
from megatrain_cli.train import adapter_export
from tests.support import families, tiny
from tests.support.converting import assert_same_bits, convert
from tests.support.data.chat_fixtures import write_jsonl
from tests.support.generating import NEW, PROMPTS, generate
from tests.support.oracle import evaluate_plainly, generate_plainly, load_plainly
from tests.support.peft_oracle import LORA
from tests.support.quantized_models import save_quantized
from tests.support.ranks.launching import run_ranks
from tests.support.resuming import contents_of, start
from tests.support.tiny import edit_tensors, flip_bit, names_in, random_rows, read_metrics, save_model, tensors_in

pytestmark = pytest.mark.slow

ROWS = random_rows(12, vocabulary=90)
HELD_OUT = random_rows(3, seed=1, vocabulary=90)
SAVING = {"output.checkpoint_every": 1, "output.keep": 3}


def write_job(folder, model, settings=None):
    folder.mkdir(exist_ok=True)
    write_jsonl(folder / "held-out.jsonl", HELD_OUT)
    held_out = {"data.eval_path": str(folder / "held-out.jsonl")}
    return tiny.write_recipe(folder, model, ROWS, LORA | held_out | (settings or {}))


def in_peft(base, adapter):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*(missing adapter keys|Unexpected keyword|no module|tie_word).*")
        return PeftModel.from_pretrained(load_plainly(base), adapter).eval()


def logits_of(model):
    with torch.no_grad():
        return model.eval()(input_ids=torch.tensor([HELD_OUT[0]["input_ids"]]), use_cache=False).logits


def assert_gives_the_runs_loss(run, base):
    """The engine's own evaluation is the judge of both files."""
    adapted = in_peft(base, run / "adapter")
    expected = read_metrics(run)[-1]["eval_loss"]
    assert evaluate_plainly(adapted, HELD_OUT) == pytest.approx(expected, rel=1e-5)
    assert abs(evaluate_plainly(load_plainly(base), HELD_OUT) - expected) > 1e-3
    torch.testing.assert_close(logits_of(load_plainly(run / "model")), logits_of(adapted), rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    ("family", "also_train"),
    [
        ("gpt2", ["wte", "c_fc.bias", "ln_f"]),  # tied, and Conv1D
        ("qwen3_5_multimodal", ["A_log"]),  # a hybrid, of which only the text model is built
        ("gpt_oss", ["down_proj_bias"]),
        ("qwen3_moe", []),  # its files have each expert apart
        ("llama4", []),  # PEFT takes its experts' inputs for their outputs
        ("gemma3_multimodal", []),  # its files, its module and its tower have like names
    ],
)
def test_peft_and_transformers_give_the_runs_logits(tmp_path, family, also_train):
    base = families.save(family, tmp_path / "base")
    run = tmp_path / "run"
    said = start(write_job(tmp_path, base, {"lora.also_train": also_train, "output.checkpoint_every": 3}))
    assert f"The adapter is in {run / 'adapter'}, and the merged model in {run / 'model'}" in said
    assert ("may ignore it without an error" in said) == (family == "qwen3_5_multimodal")
    assert_gives_the_runs_loss(run, base)
    assert tensors_in(run / "model").keys() == tensors_in(base).keys()
    assert_same_bits(tensors_in(convert(run, tmp_path / "merged", dtype="fp32")), tensors_in(run / "model"))


def test_a_stack_may_be_called_weight(tmp_path):
    shape = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 48, "kv_channels": 8, "vocab_size": 97}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("jetmoe", num_key_value_heads=2, **shape))
    families.randomise(model)
    model.save_pretrained(tmp_path / "base")
    start(write_job(tmp_path, tmp_path / "base"))
    assert_gives_the_runs_loss(tmp_path / "run", tmp_path / "base")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A run on a bf16 base, with a checkpoint of every step."""
    folder = tmp_path_factory.mktemp("finished")
    base = save_model(folder / "base", dtype=torch.bfloat16, num_hidden_layers=2, intermediate_size=512)
    start(write_job(folder, base, SAVING | {"lora.also_train": ["lm_head"], "output.dtype": "auto"}))
    return folder


@pytest.fixture
def job(finished, tmp_path):
    """A copy of that run and of its base. Its adapter still names the first."""
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(recipe.read_text().replace(str(finished), str(tmp_path)))
    return recipe


def cut_back(run, *steps):
    for name in ("adapter", "model", "summary.json"):
        remove(run / name)
    for step in steps:
        remove(checkpoint_path(run, step))


def test_a_checkpoint_holds_no_base_and_resumes_only_on_its_own(finished, job, tmp_path):
    run = tmp_path / "run"
    summary = read_json_object(run / "summary.json")
    trained = summary["lora"]["trained_parameters"]
    assert sum(tensor.numel() for tensor in tensors_in(run / "adapter").values()) == trained
    checkpoint = open_checkpoint(checkpoint_path(run, 3))
    assert sum(tensor.byte_count for tensor in checkpoint.tensors) == 4 * trained
    assert read_json_object(checkpoint.folder / "megatrain.json")["format_version"] == 3
    planned = summary["plan"]["disk_bytes_by_purpose"]
    assert bytes_under(run / "checkpoints") <= planned["checkpoints"] < 1.3 * bytes_under(run / "checkpoints")
    assert bytes_under(run / "adapter") <= planned["export"] and bytes_under(run / "model") <= planned["merged model"]
    assert [name for name, content in contents_of(run / "adapter").items() if b"/tmp" in content] == [
        "adapter_config.json"
    ]

    cut_back(run, 3)
    flip_bit(checkpoint_path(run, 2) / "moments.bin", 9)
    moved = (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(InputError, match=r"does not hold the base.*new place as model\.path"):
        start(job)
    other = shutil.copytree(moved, tmp_path / "other")
    edit_tensors(other, lambda tensors: tensors["model.norm.weight"].add_(1))
    with pytest.raises(InputError, match="differs in: the model's weights"):
        start(job, f"model.path={other}")
    assert "Resuming from step-000001" in start(job, f"model.path={moved}")
    for export in ("adapter", "model"):
        assert_same_bits(tensors_in(run / export), tensors_in(finished / "run" / export))
    assert read_json_object(run / "adapter" / "adapter_config.json")["base_model_name_or_path"] == str(moved)

    moved.rename(tmp_path / "base")
    with pytest.raises(InputError, match=r"moved, which is not there.*--base"):
        convert(run, tmp_path / "merged")
    with pytest.raises(InputError, match="trained on other weights"):
        convert(run / "adapter", tmp_path / "merged", base=str(other))
    with pytest.raises(InputError, match="does not fit this base"):
        convert(run, tmp_path / "merged", base=str(save_model(tmp_path / "narrow", num_hidden_layers=2)))
    merged = convert(run / "adapter", tmp_path / "merged", base=str(tmp_path / "base"))
    assert contents_of(merged) == contents_of(run / "model")
    adapter = convert(run, tmp_path / "adapter", "adapter", base=str(tmp_path / "base"))
    assert contents_of(adapter) == contents_of(run / "adapter")


@pytest.mark.parametrize(("share", "expected"), [(0.08, torch.bfloat16), (0.125, torch.float32)])
def test_auto_keeps_the_bases_dtype_only_where_rounding_is_under_a_tenth_of_the_update(job, tmp_path, share, expected):
    adapter = tmp_path / "run" / "adapter"
    base = tensors_in(tmp_path / "base")

    def scale_update(factor):
        tensors = {name: tensor for name, tensor in tensors_in(adapter).items() if "lora_" in name}
        tensors |= {name: factor * tensor for name, tensor in tensors.items() if "lora_B" in name}
        tiny.save_file(tensors, adapter / "adapter_model.safetensors")
        exact = tensors_in(convert(adapter, tmp_path / f"exact-{factor}", dtype="fp32"))
        error = torch.cat([(tensor.bfloat16() - tensor).ravel() for tensor in exact.values()]).norm()
        return float(error / torch.cat([(tensor - base[name]).ravel() for name, tensor in exact.items()]).norm())

    assert scale_update(scale_update(1) / share) == pytest.approx(share, rel=0.1)
    merged = convert(adapter, tmp_path / "merged")
    assert {tensor.dtype for tensor in tensors_in(merged).values()} == {expected}
    assert load_plainly(merged, dtype="auto").dtype == expected


def test_a_new_start_of_a_token_does_not_hide_that_rounding_loses_the_low_rank_update(job, tmp_path):
    adapter = tmp_path / "run" / "adapter"
    tensors = tensors_in(adapter)
    tensors |= {name: 1e-3 * tensor for name, tensor in tensors.items() if "lora_B" in name}
    head = tensors_in(tmp_path / "base")["lm_head.weight"].float()
    head[5] = 1
    tiny.save_file(tensors | {"base_model.model.lm_head.weight": head}, adapter / "adapter_model.safetensors")
    assert load_plainly(convert(adapter, tmp_path / "merged"), dtype="auto").dtype == torch.float32


def test_with_no_room_to_merge_the_run_says_so_first_and_convert_merges_later(finished, job, tmp_path, monkeypatch):
    run = tmp_path / "run"
    room = read_json_object(run / "summary.json", "plan", "disk_bytes_by_purpose")["merged model"]
    shutil.rmtree(run)
    monkeypatch.setattr("megatrain_cli.setup.planning.free_bytes", lambda _: room)
    said = start(job, "output.checkpoint_every=null")
    command = f"megatrain convert {run / 'adapter'} {run / 'model'}"
    assert "no room for the merged model" in said and said.endswith(command)
    assert not (run / "model").exists() and read_json_object(run / "summary.json", "lora")["merged_dtype"] is None
    assert "already finished" in start(job, "output.checkpoint_every=null")
    assert contents_of(convert(run, run / "model")) == contents_of(finished / "run" / "model")


def test_a_random_base_is_never_left_without_its_merged_model(job, tmp_path, monkeypatch):
    run = tmp_path / "run"
    room = read_json_object(run / "summary.json", "plan", "disk_bytes_by_purpose")["merged model"]
    shutil.rmtree(run)
    drawn = "model.init=random", "output.checkpoint_every=null"
    with monkeypatch.context() as patch, pytest.raises(DoesNotFitError, match="for the merged model"):
        patch.setattr("megatrain_cli.setup.planning.free_bytes", lambda _: room)
        start(job, *drawn)
    assert not run.exists()
    start(job, *drawn)
    shutil.rmtree(run / "model")
    (run / "summary.json").unlink()  # as if killed while merging
    with pytest.raises(InputError, match=r"cannot train further or export again\. Choose another"):
        start(job, *drawn)


def test_a_failed_merge_costs_no_training(finished, job, tmp_path, monkeypatch):
    def fail(folder, *_, **__):
        (folder / "model.safetensors").write_bytes(b"half")
        raise OSError(28, "No space left on device")

    run = tmp_path / "run"
    (run / "adapter" / "README.md").write_text("mine")
    with monkeypatch.context() as patch:
        patch.setattr(adapter_export, "write_model", fail)
        with pytest.raises(RunError, match=r"(?s)The merge failed: No space.*intact.*megatrain convert"):
            start(job, "output.checkpoint_every=null", restart=True)
    assert names_in(run / "beside-earlier-adapter-1") == ["README.md"] and not (run / "model").exists()
    shutil.copytree(finished / "run" / "model", run / ".partial")  # as a kill would have left it
    said = start(job, "output.checkpoint_every=null")
    assert "already finished" in said and "megatrain convert" in said and not (run / ".partial").exists()
    assert_same_bits(tensors_in(run / "adapter"), tensors_in(finished / "run" / "adapter"))


def test_a_quantised_base_merges_into_floats(tmp_path):
    base, decoded = save_quantized("mxfp4", tmp_path)
    start(write_job(tmp_path, base))
    assert_gives_the_runs_loss(tmp_path / "run", decoded)
    assert "quantization_config" not in json.loads((tmp_path / "run" / "model" / "config.json").read_text())
    expected = [generate_plainly(load_plainly(tmp_path / "run" / "model"), prompt, NEW) for prompt in PROMPTS[:2]]
    assert generate(tmp_path / "run" / "adapter", PROMPTS[:2], experts_in_group=4, fast=True) == expected


def test_a_random_base_is_drawn_again_and_only_its_merged_model_is_a_model(job, tmp_path):
    run = tmp_path / "run"
    start(job, "model.init=random", restart=True)
    unbroken = tensors_in(run / "model")
    expected = read_metrics(run)[-1]["eval_loss"]
    cut_back(run, 3)
    start(job, "model.init=random", "output.dtype=fp32")
    assert evaluate_plainly(load_plainly(run / "model"), HELD_OUT) == pytest.approx(expected, rel=1e-5)
    rounded = {name: tensor.to(unbroken[name].dtype) for name, tensor in tensors_in(run / "model").items()}
    assert_same_bits(rounded, unbroken)
    with pytest.raises(InputError, match="trained on random weights"):
        convert(run / "adapter", tmp_path / "merged")
    assert_same_bits(tensors_in(convert(run, tmp_path / "merged")), tensors_in(run / "model"))


def test_two_machines_write_one_adapter_and_resume(job, tmp_path):
    run = tmp_path / "run"
    cut_back(run, 2, 3)
    run_ranks(tmp_path, 2, 1, "train", job, "output.dtype=fp32")
    assert "weights-1.bin" in names_in(checkpoint_path(run, 3))
    assert [path.name for path in (run / "adapter").glob("*.safetensors")] == ["adapter_model.safetensors"]
    assert_gives_the_runs_loss(run, tmp_path / "base")
    assert_same_bits(tensors_in(convert(run, tmp_path / "adapter", "adapter")), tensors_in(run / "adapter"))
