"""`torchrun -m megatrain_cli train`: its output, its memory, and how it stops, fails and resumes."""

import json
import math
import re
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from torch.distributed.run import get_args_parser

from megatrain_cli.distributed.launch import seconds_to_stop
from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.events import Notice
from megatrain_cli.recipe.load import load_recipe
from megatrain_cli.train.run import run_training
from tests.objectives import test_grpo
from tests.support.ranks.launching import Launch, run_ranks
from tests.support.tiny import (
    assert_identical,
    assert_matches,
    edit_tensors,
    flip_bit,
    megatrain_command,
    names_in,
    random_rows,
    read_metrics,
    read_outcome,
    save_model,
    train,
    write_recipe,
)
from tests.train.test_checkpoints import state_in

pytestmark = pytest.mark.slow

ROWS = random_rows(24)
SETTINGS = {"output.checkpoint_every": 2, "output.keep": 9}
MIB = 2**20


class Job:
    """In its first launch, a rank does what `planted.py` was told to as a step begins."""

    def __init__(self, folder, settings=None, rows=ROWS, **shape):
        self.folder = folder
        self.run = folder / "run"
        self.model = save_model(folder / "model", **shape)
        self.recipe = write_recipe(folder, self.model, rows, SETTINGS | (settings or {}))

    def launch(self, machines, ranks, *arguments, plant, **options):
        command = ("train", self.recipe, *arguments)
        environment = {"PLANTED": json.dumps([str(self.folder / "sprung"), *plant])}
        return Launch(
            self.folder,
            *[(ranks, command)] * machines,
            module="tests.support.ranks.planted",
            environment=environment,
            **options,
        )

    def finish(self, machines, ranks, cold=False):
        return run_ranks(self.folder, machines, ranks, "train", self.recipe, cold=cold)

    def sprung(self):
        return (self.folder / "sprung").exists()

    def saved_steps(self):
        return [int(name.removeprefix("step-")) for name in names_in(self.run / "checkpoints")]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("unbroken"))
    return job, job.finish(1, 2, cold=True)


def test_rank_0_alone_displays_and_logs_with_totals(unbroken):
    job, launch = unbroken
    assert re.fullmatch(r"Trained 6 steps to a loss of .*\n", launch.output())
    assert [launch.errors().count(text) for text in ("Plan:", "step 3/6", "on cpu, 2 ranks on 1 machine")] == [1, 1, 1]
    assert sum(line["tokens"] for line in read_metrics(job.run)) == sum(len(row["input_ids"]) for row in ROWS)
    assert all("ranks" in line["wait_seconds"] for line in read_metrics(job.run))
    assert names_in(job.run) == ["checkpoints", "metrics.jsonl", "model", "recipe.yaml", "run.json", "summary.json"]


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """On two machines, whose agents leave each other's ranks alone."""
    job = Job(tmp_path_factory.mktemp("killed"))
    with job.launch(2, 1, plant=(1, 4, "kill")) as launch:
        launch.wait_until(job.sprung)
        return job, launch, launch.wait()


def copy_of(killed, folder):
    job = Job(folder)
    shutil.copytree(killed[0].run, job.run)
    return job


def test_killing_one_rank_ends_the_other(killed):
    job, launch, statuses = killed
    (error,) = launch.megatrain_errors(0)
    assert all(statuses) and "No word from rank 1" in error and "rank_timeout" not in error
    assert error.endswith("The same command goes on from the last checkpoint.")
    assert job.saved_steps() == [2] and state_in(job.run / "checkpoints/step-000002")


def test_it_resumes_on_two_ranks_to_the_same_bits(killed, tmp_path):
    job = copy_of(killed, tmp_path / "resumed")
    other = Job(tmp_path / "unbroken")
    assert "Resuming from step-000002" in job.finish(2, 1).errors()
    other.finish(2, 1)
    assert_identical(read_outcome(job.run), read_outcome(other.run))


def test_it_resumes_on_one_rank_or_three_within_rounding(killed, unbroken, tmp_path):
    one, three = (copy_of(killed, tmp_path / name) for name in ("one", "three"))
    assert "Resuming from step-000002" in three.finish(1, 3).errors()
    for outcome in (train(one.folder, one.model, ROWS, SETTINGS), read_outcome(three.run)):
        assert_matches(outcome, read_outcome(unbroken[0].run))
    assert read_metrics(one.run)[:2] == read_metrics(killed[0].run)[:2]


def test_torchrun_restarts_it_by_itself_and_discards_only_once(unbroken, tmp_path):
    job = Job(tmp_path)
    with job.launch(1, 2, "--restart", plant=(1, 4, "kill"), options=["--max-restarts=1"]) as launch:
        errors = launch.succeed().errors()
    assert "error: No word from rank 1" in errors and "Resuming from step-000002" in errors
    assert "The same command, without --restart, goes on" in errors and "--restart discards nothing" in errors
    assert_identical(read_outcome(job.run), read_outcome(unbroken[0].run))


def test_restart_still_discards_after_a_start_that_failed_before_it_did(killed, tmp_path):
    job = copy_of(killed, tmp_path)
    with job.launch(1, 2, "--restart", plant=(1, 0, "kill"), options=["--max-restarts=1"]) as launch:
        errors = launch.succeed().errors()
    assert job.sprung() and "--restart discards the run up to step-000002" in errors and "Resuming" not in errors


HAS_THE_FLAG = "--shutdown-timeout" in get_args_parser().format_help()


def test_a_run_may_last_longer_than_any_timeout(tmp_path):
    environment = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "77"}
    expected = "77\n" if HAS_THE_FLAG else "30\n"
    assert (
        run_ranks(tmp_path, 1, 2, module="tests.support.ranks.idle_ranks", environment=environment).output() == expected
    )


@pytest.mark.parametrize(("machines", "ranks", "threads"), [(1, 3, 4), (2, 1, 12)])
def test_a_machine_s_twelve_cores_are_shared_out_among_its_ranks(tmp_path, machines, ranks, threads):
    launch = run_ranks(tmp_path, machines, ranks, module="tests.support.ranks.counting_threads")
    assert json.loads(launch.output()) == [threads] * machines * ranks


@pytest.mark.parametrize(("seconds", "warns"), [(math.inf, False), (30, False), (0, True)])
def test_it_warns_if_torchrun_would_kill_it_before_it_has_saved(tmp_path, seconds, warns):
    events = []
    run_training(load_recipe(str(Job(tmp_path).recipe), []), events.append, ranks=Ranks(seconds_to_stop=seconds))
    assert any("--shutdown-timeout" in event.text for event in events if isinstance(event, Notice)) == warns


@pytest.mark.parametrize(
    ("flags", "seconds"), [((), 30), (("--shutdown-timeout", "840"), 840), (("--shutdown_timeout=9",), 9)]
)
def test_torchrun_s_flag_for_that_is_read(monkeypatch, flags, seconds):
    monkeypatch.setattr(psutil.Process, "cmdline", lambda _: ["python", "torchrun", *flags, "-m", "megatrain_cli"])
    assert seconds_to_stop() == (seconds if HAS_THE_FLAG else 30)


@pytest.mark.parametrize(
    ("fault", "message"),
    [("freeze", "No word from rank 1"), ("hang", "No rank has made progress for 3 s, and the others wait for rank 1")],
)
def test_a_rank_that_hangs_ends_the_others_in_the_stated_time(tmp_path, fault, message):
    """Once the fault has sprung, `planted.py` lets the watchdog wait a hundredth as long."""
    job = Job(tmp_path, {"resources.rank_timeout": "300s"})
    with job.launch(2, 1, plant=(1, 4, fault)) as launch:
        launch.wait_until(job.sprung)
        assert launch.agents[0].wait(200)
        assert message in launch.megatrain_errors(0)[0] and job.saved_steps() == [2]


def test_every_machine_is_told_another_rank_s_error(tmp_path):
    job = Job(tmp_path)
    with job.launch(2, 2, plant=(3, 4, "run out of memory")) as launch:
        assert all(launch.wait())
    for machine in (0, 1):
        (error,) = launch.megatrain_errors(machine)
        assert re.match(r"error: On rank 3 \(.*\): Step 4: the GPU ran out of memory", error)
        assert re.search(r"exitcode *: 3\b", launch.errors(machine))
    assert job.saved_steps() == [2]


def test_a_checkpoint_commits_only_with_every_part(tmp_path):
    job = Job(tmp_path)
    with job.launch(2, 1, plant=(1, 4, "fill the disk")) as launch:
        assert all(launch.wait())
    assert "Saving step 4 failed: No space left, on rank 1" in launch.megatrain_errors(0)[0]
    assert job.saved_steps() == [2] and not (job.run / ".partial").exists()


def test_sigterm_to_one_rank_stops_all_at_the_same_step(unbroken, tmp_path):
    job = Job(tmp_path)
    with job.launch(2, 1, plant=(1, 3, "sigterm")) as launch:
        launch.wait()
    for machine in (0, 1):
        assert "Stopped by SIGTERM after step 3." in launch.errors(machine) and not launch.megatrain_errors(machine)
        assert re.search(r"exitcode *: 143\b", launch.errors(machine))
    assert job.saved_steps() == [2, 3] and len(read_metrics(job.run)) == 3

    # Only machine 1 reads this file, and both must go back to the checkpoint before.
    flip_bit(job.run / "checkpoints/step-000003/moments-1.bin", 200)
    errors = job.finish(2, 1).errors()
    assert "step-000003 is damaged" in errors and "Resuming from step-000002" in errors
    assert_matches(read_outcome(job.run), read_outcome(unbroken[0].run))


def test_sigterm_to_torchrun_saves_a_checkpoint(tmp_path):
    job = Job(tmp_path)
    with job.launch(1, 2, plant=(0, 3, "wait for a signal")) as launch:
        launch.wait_until(job.sprung)
        launch.agents[0].send_signal(signal.SIGTERM)
        launch.wait()
    assert launch.errors().count("Stopped by SIGTERM after step 3.") == 1 and job.saved_steps() == [2, 3]
    assert "stopping after this step" in launch.errors() and "Ctrl-C" not in launch.errors()


def other_rows(job):
    write_recipe(job.folder / "other", job.model, ROWS[:-1])
    return f"data.path={job.folder / 'other/rows.jsonl'}"


def other_weights(job):
    edit_tensors(shutil.copytree(job.model, job.folder / "other"), lambda tensors: tensors["lm_head.weight"][0].add_(1))
    return f"model.path={job.folder / 'other'}"


def other_reward(job):
    job.recipe = write_recipe(job.folder, job.model, test_grpo.ROWS, test_grpo.settings_in(job.folder))
    (job.folder / "other.py").write_text(test_grpo.REWARDS + "SCALE = 2\n")
    return f"objective.rewards=['{job.folder / 'other.py'}:parity_of_ids']"


def other_stop_ids(job):
    job.recipe = write_recipe(job.folder, job.model, test_grpo.ROWS, test_grpo.settings_in(job.folder))
    (shutil.copytree(job.model, job.folder / "other") / "generation_config.json").write_text('{"eos_token_id": 7}')
    return f"model.path={job.folder / 'other'}"


def other_folder(job):
    (job.folder / "other").mkdir()
    return f"output.dir={job.folder / 'other'}"


@pytest.mark.parametrize(
    ("ranks", "change", "message"),
    [
        (1, lambda _: "optimizer.lr=0.5", r"rank 1 .* differs from rank 0 in: optimizer.lr \(0.5, against 0.01\)"),
        (1, other_rows, "differs from rank 0 in: the data's tokens"),
        (1, other_weights, "differs from rank 0 in: the model's weights"),
        (1, other_reward, "differs from rank 0 in: .*the rewards' files"),
        (1, other_stop_ids, "differs from rank 0 in: the model's stop ids"),
        (1, other_folder, "a file that rank 1 .* wrote does not appear in .* storage that they share"),
        (1, lambda _: "optimizer.lt=1", "On rank 1 .*optimizer.lt"),
        (2, lambda _: "train.seed=0", "different numbers of ranks: 1 on .*, 2 on "),
    ],
    ids=["recipe", "data", "weights", "reward", "stop ids", "storage", "mistake", "ranks"],
)
def test_machines_that_differ_refuse_to_start(tmp_path, ranks, change, message):
    job = Job(tmp_path)
    command = ("train", job.recipe)
    with Launch(tmp_path, (1, command), (ranks, (*command, change(job)))) as launch:
        assert all(launch.wait())
    for machine in (0, 1):
        assert re.search(message, launch.megatrain_errors(machine)[0]) and re.search(
            r"exitcode *: 2\b", launch.errors(machine)
        )
    # A rank that the watchdog ends leaves the lock's files, as a kill does.
    assert not [path for path in tmp_path.glob("run/*") if not path.name.startswith(".megatrain-")]


def share_of_ram(process):
    """Its proportional set size, without the libraries' pages, whose share depends on what other tests are running."""
    sizes = re.findall(r"Pss_(?:Anon|Shmem): +(\d+) kB", Path(f"/proc/{process.pid}/smaps_rollup").read_text())
    return 1024 * sum(map(int, sizes))


def peak_share_of_ram(processes, is_running):
    """The most that each group of processes held."""
    peaks = {}
    while is_running():
        with suppress(psutil.Error, OSError):
            for name, group in processes().items():
                peaks[name] = max(peaks.get(name, 0), sum(map(share_of_ram, group)))
        time.sleep(0.2)
    return peaks


def test_a_machine_has_one_copy_of_the_state_and_its_share_of_the_moments(tmp_path):
    """A rank's runtime is measured on a tiny model. Its buffers are a few layers' worth."""
    settings = {"output.checkpoint_every": None, "output.export": False}
    shape = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 32}
    tiny = Job(tmp_path / "tiny", settings, ROWS[:8])
    large = Job(tmp_path / "large", settings, ROWS[:8], **shape)

    def alone(job):
        process = subprocess.Popen(megatrain_command("train", job.recipe), stderr=subprocess.DEVNULL)
        peaks = peak_share_of_ram(lambda: {0: [psutil.Process(process.pid)]}, lambda: process.poll() is None)
        assert process.returncode == 0
        return peaks[0]

    def launched(machines, ranks):
        def by_machine():
            workers = launch.workers().items()
            return {
                machine: [each for rank, each in workers if rank // ranks == machine] for machine in range(machines)
            }

        with Launch(tmp_path, *[(ranks, ("train", large.recipe, "--restart"))] * machines, cold=True) as launch:
            peaks = peak_share_of_ram(by_machine, lambda: launch.agents[0].poll() is None)
            launch.succeed()
        summary = json.loads((large.run / "summary.json").read_text())
        assert max(peaks.values()) < summary["host_peak_bytes"] < summary["plan"]["host_bytes"]
        return max(peaks.values()), summary["parameters"]

    runtime = alone(tiny)
    one = alone(large)
    two, parameters = launched(1, 2)
    apart, _ = launched(2, 1)
    print(f"MiB: a tiny run {runtime // MIB}, one process {one // MIB}, two ranks {two // MIB}, apart {apart // MIB}")
    layer = 4 * parameters // 32
    # A second rank has taken ten layers' worth beyond its runtime. A copy of the weights would be 32 more.
    buffers = 20 * layer
    assert one > 16 * parameters > 2 * (runtime + buffers)
    assert two < one + runtime + buffers
    # In fp32, a machine spares 12 of the 16 bytes for half of the parameters.
    assert apart < one - 5 * parameters + 8 * layer
