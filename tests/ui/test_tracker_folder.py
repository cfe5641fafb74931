"""A tracker writes only in the folder of its own run."""

import pytest

from megatrain_cli.recipe.load import load_recipe
from megatrain_cli.ui.trackers.feed import open_trackers
from tests.support.tiny import names_in, random_rows, save_model, write_recipe
from tests.ui.test_trackers import STARTED, STEP, offline  # noqa: F401


@pytest.mark.parametrize("logger", ["tensorboard", pytest.param("wandb", marks=pytest.mark.slow)])
def test_a_tracker_follows_its_folder_and_not_the_path(tmp_path, logger):
    recipe = write_recipe(tmp_path, save_model(tmp_path / "model", num_hidden_layers=1), random_rows(4))
    run = tmp_path / "run"
    run.mkdir()
    with open_trackers(load_recipe(str(recipe), [f"output.loggers={logger}"]), lambda _: None) as report:
        report(STARTED)
        moved = run.rename(tmp_path / "moved")
        run.mkdir()
        report(STEP)
    assert not names_in(run)
    assert any(path.stat().st_size for path in (moved / logger).rglob("*") if path.is_file())
