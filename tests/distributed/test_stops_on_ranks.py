"""Several ranks agree on a step that is not finite, and on rewards that are always equal."""

import pytest

from tests.objectives import test_grpo
from tests.support.ranks.launching import Launch, run_ranks
from tests.support.tiny import assert_matches, names_in, read_metrics, read_outcome, save_model, write_recipe
from tests.train.test_skip_steps import IN_ORDER, poisoned_job

pytestmark = pytest.mark.slow

UNEQUAL_ON_RANK_1 = """
import os
def parity_of_ids(completions):
    return [number if os.environ["RANK"] == "1" else 0 for number in range(len(completions))]
"""


def fail(folder, machines, ranks, *arguments):
    with Launch(folder, *[(ranks, ("train", *arguments))] * machines) as launch:
        assert all(launch.wait())
        return launch.errors()


def test_two_machines_save_the_step_before_and_skip_together(tmp_path):
    job, *_ = poisoned_job(tmp_path)
    assert "is nan at step 3" in fail(tmp_path, 2, 1, job.recipe, *IN_ORDER)
    assert names_in(job.run / "checkpoints") == ["step-000002"]
    run_ranks(tmp_path, 2, 1, "train", job.recipe, *IN_ORDER, "train.skip_steps=3")
    together = read_outcome(job.run)
    alone = job.start(*IN_ORDER, "train.skip_steps=3", restart=True)
    for outcome in (together, alone):
        assert outcome.losses.pop(2) is outcome.norms.pop(2) is None
    assert_matches(together, alone)


def test_unequal_rewards_on_any_rank_keep_the_run_going(tmp_path):
    model = test_grpo.stopping(save_model(tmp_path / "model", num_hidden_layers=1))
    recipe = write_recipe(tmp_path, model, test_grpo.ROWS, test_grpo.settings_in(tmp_path, max_new_tokens=2))
    (tmp_path / "rewards.py").write_text(UNEQUAL_ON_RANK_1)
    # With one prompt a step, rank 1 gets none.
    assert "unequal rewards in 6 steps" in fail(tmp_path, 1, 2, recipe, "train.batch_size=1")
    run_ranks(tmp_path, 1, 2, "train", recipe, "--restart")
    assert [line["equal_groups"] for line in read_metrics(tmp_path / "run")] == [0.5] * 3
