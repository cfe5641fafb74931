"""The built wheel is the whole program, with no need of the checkout."""

import os
import subprocess
import sys
import zipfile

import pytest

from tests.support.paths import CHECKOUT
from tests.support.tiny import read_metrics

pytestmark = pytest.mark.slow


def test_the_wheel_trains_a_bundled_recipe_on_a_real_model(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=CHECKOUT, check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    command = [sys.executable, "-m", "megatrain_cli", "train", "demo", "train.max_steps=3", "train.batch_size=2"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run([*command, "optimizer.warmup_steps=0"], cwd=tmp_path, env=environment, check=True)
    run = tmp_path / "runs" / "demo"
    assert str(tmp_path / "site") in (run / "recipe.yaml").read_text()
    losses = [line["loss"] for line in read_metrics(run)]
    assert losses[-1] < 0.75 * losses[0]
    assert (run / "model" / "tokenizer.json").exists()
