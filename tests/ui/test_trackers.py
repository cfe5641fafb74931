"""`output.loggers`. wandb is always offline, and a library that misbehaves is a stand-in."""

import json
import os
import subprocess
import sys
import textwrap
import time
from dataclasses import replace

import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatrain_cli.errors import InputError, RunError
from megatrain_cli.events import Notice, StepFinished, TrainingStarted
from megatrain_cli.recipe.dump import recipe_to_yaml
from megatrain_cli.recipe.load import load_recipe
from megatrain_cli.train.run import run_training
from megatrain_cli.ui import trackers
from megatrain_cli.ui.trackers import open_trackers
from tests.support.tiny import megatrain, names_in, random_rows, read_metrics, save_model, write_recipe

BOTH = "output.loggers=[tensorboard, wandb]"
STARTED = TrainingStarted("tiny", "cpu", "fp32", 1000, 3, 0, None, 2**30, None, None, "sft")
STEP = StepFinished(1, 2.5, 1.0, 1e-5, 64, 32, 0.5, 128.0, 0.1, None, None, None, None, 2**20, {"data": 0.25})
NOISY = """
    import os, signal, sys, time, types
    print("noise", flush=True), print("noise", file=sys.stderr, flush=True)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    Settings = dict
    def started(log=print, finish=lambda exit_code: None):
        return types.SimpleNamespace(offline=False, disabled=False, url="a link", log=log, finish=finish)
    """


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_ARTIFACT_DIR", "NETRC"):
        monkeypatch.setenv(name, str(tmp_path / name))


@pytest.fixture
def recipe(tmp_path):
    """Five steps, saved after every second one."""
    model = save_model(tmp_path / "model", num_hidden_layers=1)
    return write_recipe(tmp_path, model, random_rows(20), {"output.checkpoint_every": 2})


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    def install(init):
        (tmp_path / "site").mkdir()
        (tmp_path / "site" / "wandb.py").write_text(f"{textwrap.dedent(NOISY)}\ndef init(**_): return {init}")
        monkeypatch.syspath_prepend(tmp_path / "site")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)

    return install


def train(recipe, *overrides, fail_after=None, restart=False):
    settings = load_recipe(str(recipe), overrides)
    with open_trackers(settings, lambda _: None) as tracked:

        def report(event):
            tracked(event)
            if isinstance(event, StepFinished) and event.step == fail_after:
                raise RunError

        run_training(settings, report, restart=restart)


def follow(recipe, logger, steps, **changes):
    """Returns the warnings."""
    events = []
    (recipe.parent / "run").mkdir(exist_ok=True)
    with open_trackers(load_recipe(str(recipe), [f"output.loggers={logger}"]), events.append) as report:
        report(STARTED)
        for step in range(1, steps + 1):
            report(replace(STEP, step=step, **changes))
    assert sum(isinstance(event, StepFinished) for event in events) == steps
    return [event.text for event in events if isinstance(event, Notice) and event.warning]


def in_tensorboard(run):
    reader = EventAccumulator(str(run / "tensorboard")).Reload()
    return {tag: [(each.step, each.value) for each in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]}


def in_wandb(run):
    """The records of every start, by their type."""
    records = {"run": [], "history": [], "exit": []}
    for file in sorted(run.glob("wandb/offline-run-*/*.wandb")):
        command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", file]
        for record in map(json.loads, subprocess.check_output(command).splitlines()):
            records.setdefault(record["type"], []).append(record[record["type"]])
    return records


def test_the_command_logs_to_both_and_keeps_its_own_output(recipe, tmp_path):
    result = megatrain("train", recipe, BOTH)
    assert result.returncode == 0 and result.stdout.startswith("Trained 5 steps") and result.stdout.count("\n") == 1
    assert "wandb:" not in result.stderr and result.stderr.count("warning") == result.stderr.count("only 5 steps")
    run = tmp_path / "run"
    assert f"in {run / 'tensorboard'}\n" in result.stderr and f"offline, in {run / 'wandb'}\n" in result.stderr
    lines = read_metrics(run)
    board = in_tensorboard(run)
    records = in_wandb(run)
    for line in lines:
        line |= {f"wait_seconds/{cause}": seconds for cause, seconds in line.pop("wait_seconds").items()}
    assert set(board) == {name for name, value in lines[0].items() if value is not None} - {"step"}
    for name, points in board.items():
        assert points == [(line["step"], pytest.approx(line[name])) for line in lines]
        logged = [(each["item"]["_step"], each["item"][name]) for each in records["history"]]
        assert logged == [(line["step"], line[name]) for line in lines]
    assert records["run"][0]["config"]["update"]["optimizer"]["lr"] == 0.01
    assert (records["run"][0]["project"], records["exit"][0]["exit_code"]) == ("megatrain", 0)


@pytest.mark.slow
def test_a_resume_goes_on_with_the_curve_and_a_restart_begins_another(recipe, tmp_path):
    run = tmp_path / "run"
    with pytest.raises(RunError):
        train(recipe, BOTH, fail_after=3)  # a step past the checkpoint
    train(recipe, BOTH)
    records = in_wandb(run)
    assert [step for step, _ in in_tensorboard(run)["loss"]] == [1, 2, 3, 4, 5]
    assert [each["item"]["_step"] for each in records["history"]] == [1, 2, 3, 4, 5]
    assert [each["exit_code"] for each in records["exit"]] == [1, 0]
    (first_id,) = {each["run_id"] for each in records["run"]}

    train(recipe, "train.max_steps=6")
    assert len(read_metrics(run)) == 6 and len(in_tensorboard(run)["loss"]) == 5

    (run / "tensorboard" / "events.out.tfevents.1.theirs").touch()
    (run / "wandb" / "run-20250101_000000-theirs").mkdir()
    train(recipe, "train.max_steps=1", restart=True)
    assert names_in(run / "tensorboard") == ["events.out.tfevents.1.theirs"]
    assert names_in(run / "wandb") == ["run-20250101_000000-theirs"]
    train(recipe, "train.max_steps=2", "output.loggers=wandb")
    records = in_wandb(run)
    assert records["run"][0]["run_id"] != first_id and len(records["history"]) == 1


def test_both_get_the_results_of_the_objective(recipe, tmp_path):
    results = {"reward": 1.5, "reward/final_number": 0.5, "equal_groups": 0.0, "eval_reward": -0.25}
    assert follow(recipe, "[tensorboard, wandb]", 2, results=results) == []
    board = in_tensorboard(tmp_path / "run")
    history = in_wandb(tmp_path / "run")["history"]
    for name, value in results.items():
        assert board[name] == [(1, value), (2, value)]
        assert [each["item"][name] for each in history] == [value, value]


@pytest.mark.parametrize("logger", ["tensorboard", pytest.param("wandb", marks=pytest.mark.slow)])
def test_a_tracker_follows_its_folder_and_not_the_path(recipe, tmp_path, logger):
    run = tmp_path / "run"
    run.mkdir()
    with open_trackers(load_recipe(str(recipe), [f"output.loggers={logger}"]), lambda _: None) as report:
        report(STARTED)
        moved = run.rename(tmp_path / "moved")
        run.mkdir()
        report(STEP)
    assert not names_in(run)
    assert any(path.stat().st_size for path in (moved / logger).rglob("*") if path.is_file())


@pytest.mark.parametrize("logger", ["tensorboard", pytest.param("wandb", marks=pytest.mark.slow)])
def test_no_module_is_imported_from_the_working_folder(recipe, tmp_path, monkeypatch, logger):
    for name in sys.stdlib_module_names:
        (tmp_path / f"{name}.py").write_text("raise SystemExit(7)")
    monkeypatch.setattr(sys, "path", [os.path.abspath(entry) for entry in sys.path])  # noqa: PTH100
    monkeypatch.chdir(tmp_path)
    assert follow(recipe, logger, 1) == []


def test_a_refused_run_starts_no_tracker(recipe, tmp_path):
    with pytest.raises(InputError, match="cuda:99"):
        train(recipe, BOTH, "resources.device=cuda:99")
    assert not (tmp_path / "run").exists()


def test_a_missing_library_stops_only_train(recipe, tmp_path):
    (tmp_path / "logs" / "wandb").mkdir(parents=True)
    # All that can be found is a folder of logs with the library's name. Importing torch would fail.
    prelude = f"""if True:
        import importlib.machinery, importlib.util, sys
        spec = importlib.machinery.PathFinder.find_spec("wandb", [{str(tmp_path / "logs")!r}])
        sys.modules.update(wandb=importlib.util.module_from_spec(spec), tensorboard=None)"""
    result = megatrain("train", recipe, BOTH, prelude=f"{prelude}\nsys.modules['torch'] = None")
    assert (result.returncode, result.stdout) == (2, "")
    assert "pip install 'megatrain[tensorboard,wandb]'" in result.stderr and not (tmp_path / "run").exists()
    assert megatrain("data", recipe, BOTH, prelude=prelude).returncode == 0


def test_the_recipe_key(recipe):
    def loggers(text):
        return load_recipe(str(recipe), [f"output.loggers={text}"]).output.loggers

    assert [loggers(text) for text in ("[]", "null", "wandb", "[wandb, wandb]")] == [(), (), ("wandb",), ("wandb",)]
    for text in ("[mlflow]", "[[wandb]]", "{wandb: true}"):
        with pytest.raises(InputError, match=r"output.loggers must be tensorboard, wandb or a list of them"):
            loggers(text)
    settings = load_recipe(str(recipe), [BOTH])
    recipe.write_text(recipe_to_yaml(settings))
    assert load_recipe(str(recipe), []) == settings


@pytest.mark.parametrize(
    ("init", "cause"),
    [
        ("input('API key: ')", "EOFError"),
        ("open('/dev/tty')", "OSError"),
        ("os._exit(9)", "ended with status 9"),
        ("started(log=lambda *_, **__: 1 / 0)", "ZeroDivisionError"),
        ("started(log=lambda *_, **__: 0, finish=lambda exit_code: sys.exit('refused'))", "SystemExit: refused"),
    ],
)
def test_a_tracker_that_fails_warns_once(recipe, stand_in, capfd, init, cause):
    stand_in(init)
    capfd.readouterr()
    (warning,) = follow(recipe, "wandb", 1000)
    assert warning.startswith("Logging to wandb stopped") and cause in warning
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("most_behind", "cause"), [(10**6, "did not finish within 1s"), (100, "100 steps behind")])
def test_a_tracker_that_hangs_holds_up_neither_the_steps_nor_the_exit(
    recipe, stand_in, monkeypatch, most_behind, cause
):
    stand_in("signal.pause()")  # for ever, so a step that waited for it would never end
    monkeypatch.setattr(trackers, "_FINISH_SECONDS", 1.0)
    monkeypatch.setattr(trackers, "_MOST_STEPS_BEHIND", most_behind)
    (warning,) = follow(recipe, "wandb", 2000)  # more than a pipe holds
    assert cause in warning
    workers = [child for child in psutil.Process().children() if is_tracker(child)]
    assert not psutil.wait_procs(workers, timeout=10)[1]


def is_tracker(process):
    try:
        return "megatrain_cli.ui.trackers" in process.cmdline()
    except psutil.NoSuchProcess:
        return False


def test_one_tracker_fails_and_the_other_goes_on(recipe, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "wandb").touch()
    (warning,) = follow(recipe, "[wandb, tensorboard]", 3)
    assert "wandb stopped: FileExistsError" in warning
    assert in_tensorboard(tmp_path / "run")["loss"] == [(1, 2.5), (2, 2.5), (3, 2.5)]


@pytest.mark.parametrize("wandb_hangs", [True, False])
def test_a_killed_run_loses_no_step_and_leaves_no_tracker_behind(recipe, stand_in, tmp_path, wandb_hangs):
    if wandb_hangs:
        stand_in("signal.pause()")
    (tmp_path / "run").mkdir()
    program = f"""if True:
        import queue, signal
        from megatrain_cli.events import Notice, StepFinished, TrainingStarted
        from megatrain_cli.recipe.load import load_recipe
        from megatrain_cli.ui import trackers
        trackers._FINISH_SECONDS = {2 if wandb_hangs else 30}
        shown, sent = queue.SimpleQueue(), queue.SimpleQueue()
        class Unsendable(StepFinished):
            def __reduce__(self):
                sent.put("the step before"), signal.pause()
        with trackers.open_trackers(load_recipe({str(recipe)!r}, [{BOTH!r}]), shown.put) as report:
            report({STARTED!r})
            while not isinstance(shown.get(), Notice):  # a tracker says where it logs once it has started
                pass
            report({STEP!r}), report(Unsendable(**vars({STEP!r})))
            sent.get(), sent.get(), print(flush=True), signal.pause()"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as run:
        run.stdout.readline()
        workers = [child for child in psutil.Process(run.pid).children() if is_tracker(child)]
        run.kill()
    deadline = time.monotonic() + 60
    while any(map(is_tracker, workers)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert len(workers) == 2 and not any(map(is_tracker, workers))
    assert [step for step, _ in in_tensorboard(tmp_path / "run")["loss"]] == [1]
    if not wandb_hangs:
        records = in_wandb(tmp_path / "run")
        assert [each["item"]["_step"] for each in records["history"]] == [1] and records["exit"][0]["exit_code"] == 1
