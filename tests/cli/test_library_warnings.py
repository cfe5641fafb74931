"""Libraries' warnings stay off the terminal, and the user's own do not."""

import os
import subprocess

import pytest

from tests.objectives import test_grpo
from tests.support.paths import CHECKOUT
from tests.support.tiny import megatrain, megatrain_command, save_model, write_recipe

WARNING_REWARD = """
import threading, warnings
warnings.warn("at import")
def parity_of_ids(completions):
    warnings.warn("while scoring", stacklevel=2)
    thread = threading.Thread(target=lambda: warnings.warn("from a thread"))
    thread.start()
    thread.join()
    return list(range(len(completions)))
"""
INSISTENT_LIBRARY = """
import warnings
from megatrain_cli.recipe import load
load_recipe = load.load_recipe
def noisy(*arguments, **options):
    warnings.filterwarnings("always", "from a library")
    warnings.warn("from a library")
    return load_recipe(*arguments, **options)
load.load_recipe = noisy
"""
NOISE = """
import logging, warnings
import datasets, huggingface_hub.utils.logging, numba, torch._dynamo, transformers
warnings.warn("a warning")
for name in ("torch.cuda", "torch._dynamo.utils", "transformers.utils", "huggingface_hub.utils", "datasets.load"):
    logging.getLogger(name).warning("a warning")
    logging.getLogger(name).error("an error")
"""


def test_a_rewards_warnings_show_and_a_librarys_do_not(tmp_path):
    model = test_grpo.stopping(save_model(tmp_path / "model", num_hidden_layers=1))
    recipe = write_recipe(tmp_path, model, test_grpo.ROWS, test_grpo.settings_in(tmp_path, max_new_tokens=2))
    (tmp_path / "rewards.py").write_text(WARNING_REWARD)
    result = megatrain("train", recipe, "train.max_steps=1", prelude=INSISTENT_LIBRARY)
    assert result.returncode == 0, result.stderr
    for text in ("at import", "while scoring", "from a thread"):
        assert f"UserWarning: {text}" in result.stderr
    assert "from a library" not in result.stderr


def test_pythons_own_setting_brings_them_back():
    command = megatrain_command("train", "no-such-recipe", prelude=INSISTENT_LIBRARY)
    environment = os.environ | {"PYTHONWARNINGS": "default"}
    result = subprocess.run(command, capture_output=True, text=True, cwd=CHECKOUT, env=environment)
    assert "UserWarning: from a library" in result.stderr


@pytest.mark.slow
def test_the_libraries_log_only_errors_in_the_command_and_in_its_children():
    """The processes are not forked, since the libraries read their settings as they are imported."""
    prelude = f"""
import logging, subprocess, sys
from megatrain_cli.recipe import paths
def noisy():
    exec({NOISE!r})
    logging.getLogger("numba.core").warning("a warning")
    subprocess.run([sys.executable, "-c", {NOISE!r}])
    return dict()
paths.bundled_recipes = noisy
"""
    result = subprocess.run(megatrain_command("recipes", prelude=prelude), capture_output=True, text=True, cwd=CHECKOUT)
    assert (result.stderr.count("an error"), result.stderr.count("a warning")) == (10, 0), result.stderr
