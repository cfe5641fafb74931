"""The checks of compact state and of FP8 make the runs that they say they do, and fail a setting that strays."""

import json
import math

import pytest
import yaml

from scripts.validate import check_compact_state, check_fp8, seed_spread
from tests.support import warm
from tests.support.paths import CHECKOUT

TEXT = str(CHECKOUT / "LICENSE")


@pytest.mark.slow
def test_a_mixture_learns_the_same_with_compact_state(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(seed_spread, "subprocess", warm)
    folder = tmp_path / "runs"
    sizes = ["--steps=8", "--batch-size=2", "--length=32", "--held-out=8"]
    settings = ["resources.device=cpu", "train.precision=fp32"]
    status = check_compact_state.main([TEXT, "--model=mixture", "--lr=1e-3", f"--keep={folder}", *sizes, *settings])
    losses = json.loads(capsys.readouterr().out)["held_out_loss"]
    assert status == 0
    assert losses["start"] == pytest.approx(math.log(seed_spread.MIXTURE_SHAPE["vocab_size"]), abs=0.1)
    assert losses["full"] < losses["start"] - 0.3
    recipes = [yaml.safe_load((folder / name / "recipe.yaml").read_text()) for name in losses]
    runs = [(recipe["optimizer"]["state"], recipe["train"]["seed"]) for recipe in recipes]
    assert runs == [("full", 0), ("full", 0), ("full", 1), ("compact", 0)]


@pytest.mark.parametrize(("compact", "status"), [(2.05, 0), (1.95, 0), (2.2, 1), (1.8, 1), (math.nan, 1)])
def test_compact_state_may_be_as_far_as_the_other_seed(monkeypatch, compact, status):
    losses = {"start": 3.0, "full": 2.0, "full_other_seed": 2.1, "compact": compact}
    monkeypatch.setattr(seed_spread, "compare", lambda *_: losses)
    assert check_compact_state.main([TEXT]) == status


def test_fp8_is_compared_with_two_seeds_of_bf16(monkeypatch, capsys):
    losses = {("bf16", "train.max_steps=1"): 3, ("bf16",): 2, ("bf16", "train.seed=1"): 2.25, ("fp8",): 2.5}

    def train(_recipe, _name, overrides):
        return losses[overrides[0].removeprefix("train.precision="), *overrides[1:][-1:]]

    monkeypatch.setattr(seed_spread, "write_recipe", lambda *_: None)
    monkeypatch.setattr(seed_spread, "train", train)
    assert check_fp8.main([TEXT]) == 1
    figures = json.loads(capsys.readouterr().out)
    assert (figures["fp8_from_bf16"], figures["seed_from_seed"]) == (0.5, 0.25)
