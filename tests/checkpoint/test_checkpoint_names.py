"""Checkpoints of models with fused experts, buffers, frozen tensors and towers."""

import pytest
import torch

from megatrain_cli.checkpoint.disk_io import bytes_under, remove
from megatrain_cli.checkpoint.export_index import ExportIndex
from megatrain_cli.checkpoint.native import open_checkpoint
from megatrain_cli.recipe.load import load_recipe
from megatrain_cli.train.run import run_training
from tests.support import families
from tests.support.converting import assert_same_bits, convert
from tests.support.tiny import edit_tensors, force_placement, megatrain, random_rows, tensors_in, write_recipe

FROZEN = ("layers.1.", "embed_tokens.", "q_proj.")
SETTINGS = {"output.checkpoint_every": 1, "output.keep": 3, "output.dtype": "auto"}


def run(folder, model, settings):
    events = []
    with pytest.MonkeyPatch.context() as patch:
        force_placement(patch)
        run_training(load_recipe(str(write_recipe(folder, model, random_rows(12), settings)), []), events.append)
    return tensors_in(folder / "run" / "model"), [getattr(event, "text", None) for event in events]


@pytest.mark.parametrize(
    ("key", "precision", "clip"),
    [("glm4_moe", "bf16", 0.5), ("glm4_moe", "fp32", None), ("gemma3_multimodal", "fp32", 0.5)],
)
def test_what_is_not_trained_has_no_moments_and_a_run_resumes_exactly(tmp_path, monkeypatch, key, precision, clip):
    model = families.save(key, tmp_path / "model")
    edit_tensors(model, lambda held: held.update({n: t.half() for n, t in held.items() if t.ndim > 1}))
    estimates = []
    estimate = ExportIndex.checkpoint_bytes
    monkeypatch.setattr(
        ExportIndex, "checkpoint_bytes", lambda *given: estimates.append(estimate(*given)) or estimates[-1]
    )
    settings = SETTINGS | {"train.precision": precision, "optimizer.max_grad_norm": clip}
    settings["model.freeze"] = [f"*{part}*" for part in FROZEN]
    source = tensors_in(model)
    (result, _) = run(tmp_path, model, settings)
    if precision == "fp32":
        source = {n: t if "vision_tower" in n or "projector" in n else t.float() for n, t in source.items()}
    untrained = (*FROZEN, "e_score_correction_bias", "vision_tower", "projector")
    fixed = {name: tensor for name, tensor in source.items() if any(part in name for part in untrained)}
    assert_same_bits({name: result[name] for name in fixed}, fixed)
    assert {n: (t.shape, t.dtype) for n, t in result.items()} == {n: (t.shape, t.dtype) for n, t in source.items()}
    assert not any(torch.equal(result[name], source[name]) for name in source.keys() - fixed if "o_proj" in name)

    checkpoints = tmp_path / "run" / "checkpoints"
    assert open_checkpoint(checkpoints / "step-000003").moments.keys() == source.keys() - fixed
    assert bytes_under(checkpoints / "step-000003") == pytest.approx(estimates[-1], rel=0.05)
    assert_same_bits(tensors_in(convert(tmp_path / "run", tmp_path / "converted")), result)

    last = {path.name: path.read_bytes() for path in (checkpoints / "step-000003").glob("*.bin")}
    for name in ("checkpoints/step-000003", "checkpoints/step-000002", "model", "summary.json"):
        remove(tmp_path / "run" / name)
    again, notices = run(tmp_path, model, settings)
    assert "Resuming from step-000001." in notices
    assert_same_bits(again, result)
    assert {name: (checkpoints / "step-000003" / name).read_bytes() for name in last} == last


@pytest.mark.slow
def test_a_checkpoint_of_fused_experts_converts_without_transformers(tmp_path):
    result, _ = run(tmp_path, families.save("mixtral", tmp_path / "model"), SETTINGS)
    prelude = "import sys; sys.modules.update(torch=None, transformers=None)"
    done = megatrain("convert", tmp_path / "run", tmp_path / "converted", prelude=prelude)
    assert done.returncode == 0, done.stderr
    assert_same_bits(tensors_in(tmp_path / "converted"), result)


def test_random_weights_of_a_multimodal_model_come_with_a_notice(tmp_path):
    families.config_of("gemma3_multimodal").save_pretrained(tmp_path / "model")
    result, notices = run(tmp_path, tmp_path / "model", SETTINGS | {"model.init": "random"})
    said = "model.init=random draws the text model alone, so the export has no towers."
    assert f"{said} Load it as a Gemma3ForConditionalGeneration." in notices
    assert result and all(name.startswith("language_model.model.") for name in result)
