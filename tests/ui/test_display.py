import io
import math
import os
import pty
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from rich.cells import cell_len
from rich.console import Console

from megatrain_cli.events import Notice, Progress, Scored, StepFinished, TrainingEnded, TrainingStarted, timed
from megatrain_cli.quantities import GIB
from megatrain_cli.recipe.objective_specs import OBJECTIVES, ObjectiveSpec
from megatrain_cli.scoreboard import Evaluation, Scoreboard
from megatrain_cli.ui.display import LiveDisplay, PlainDisplay, open_display
from megatrain_cli.ui.progress import Training
from megatrain_cli.ui.text import printable
from megatrain_cli.ui.view import block, training_lines

RUN = TrainingStarted(
    "Qwen/Qwen2.5-7B", "NVIDIA H100", "bf16", 7_615_616_512, 1000, 0, 24 * GIB, 125 * GIB, 53.0, 52.0, "sft"
)
STEP = StepFinished(1, 2.5, 0.82, 1e-5, 65536, 50000, 6.0, 10923.0, 470.0, 5.1, 2.5, 0.1, 22 * GIB, 106 * GIB, {})
STEPS = [replace(STEP, step=n, loss=2.5 - n / 100) for n in range(1, 101)]
PREFERENCES = {"accuracy": 0.75, "margin": -0.125}
REWARDS = {"reward": 1.25, "reward_std": 0.5, "equal_groups": 0.25, "cut_off": 0.5, "completion_tokens": 143.2}
REWARDS |= {"kl": 0.02, "sampling_seconds": 4.5, "scoring_seconds": 0.02, "update_seconds": 1.4}
REWARDS |= {"reward/right": 1.0, "reward/\x1b": 0.25}
DPO_STEP = replace(STEP, eval_loss=0.5, results=PREFERENCES | {"eval_accuracy": 0.625, "eval_margin": 0.25})
GRPO_STEP = replace(STEP, loss=-0.002, eval_loss=-1.5, results=REWARDS | {"eval_reward": 1.5})
GRPO_RUN = replace(RUN, objective="grpo", samples=True)


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def view(steps, run=RUN, width=80, now=0.0, encoding="utf-8"):
    training = Training(run, 0.0)
    for step in steps:
        training.record(step, 0.0)
    return block(training_lines(training, now, width, running=True), encoding).plain


def test_printable_spells_out_controls_and_keeps_the_rest():
    assert printable("\x1b[2J\r\x00\x7f\x9b\u202e\u2066\udc80") == r"\x1b[2J\r\x00\x7f\x9b\u202e\u2066\udc80"
    assert printable("é 漢\t[bold]\\\n") == "é 漢\t[bold]\\\n"


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
@pytest.mark.parametrize("width", [50, 80, 120, 160])
def test_view_fits_with_every_figure_whole(width, encoding):
    shown = view(STEPS, replace(RUN, model="/模型/" * 40 + "end"), width, encoding=encoding)
    assert max(map(cell_len, shown.splitlines())) <= width
    assert shown.isascii() == (encoding == "ascii")
    for figure in (
        *("end", "100 of 1,000 (10%)", "1h 30m 00s left", "1.5000", "grad norm 0.82", "lr 1.00e-05"),
        *("10,923 tokens/s", "470 TFLOPS", "5.1 of 53 GB/s (10%)", "2.5 of 52 GB/s (5%)"),
        *("22.0 of 24.0 GiB", "106.0 of 125.0 GiB", "GPU waits for  nothing"),
    ):
        assert figure in shown


def test_cpu_view_leaves_out_what_was_not_measured():
    run = replace(RUN, device="cpu", device_budget_bytes=None, link_h2d_gb_per_s=None, link_d2h_gb_per_s=None)
    step = replace(STEP, tflops=0.08, tokens_per_second=90.2, h2d_gb_per_s=None, d2h_gb_per_s=None)
    shown = view([replace(step, device_peak_bytes=None)], run)
    assert "90 tokens/s · 0.08 TFLOPS" in shown
    assert "GPU" not in shown and "PCIe" not in shown


def test_the_latest_evaluation_stays_in_view():
    assert "Eval" not in view([STEP])
    assert "Eval loss      2.2500 at step 1\n" in view([replace(STEP, eval_loss=2.25), replace(STEP, step=2)])


def test_an_evaluation_is_shown_beside_the_best_and_the_start():
    lines = [{"step": 1, "initial_eval_loss": 3.0, "eval_loss": 2.0}, {"step": 2, "eval_loss": 2.25}]
    step = replace(STEP, step=2, eval_loss=2.25)
    training = Training(RUN, 0.0)
    training.scores = Scoreboard().after(Evaluation(0, {"loss": 3.0}))
    assert "Eval loss      3.0000 at the start" in block(training_lines(training, 0, 80, running=True), "utf-8").plain
    training.scores = Scoreboard.of(lines)
    training.record(step, 0.0)
    shown = block(training_lines(training, 0, 80, running=True), "utf-8").plain
    assert "Eval loss      2.2500 at step 2 · best 2.0000 at step 1 · start 3.0000\n" in shown
    display = PlainDisplay(log := io.StringIO(), lambda: 0)
    for event in (RUN, Scored(training.scores), step):
        display.report(event)
    assert "| eval loss 2.2500 | best 2.0000 at step 1 | start 3.0000 |" in log.getvalue()


def test_the_display_counts_a_skipped_step_and_keeps_its_figures():
    run = TrainingStarted("model", "cpu", "fp32", 1, 3, 0, None, 1, None, None, "sft")
    trained = StepFinished(1, 2.5, 1.0, 1e-5, 64, 32, 0.5, 128.0, 0.1, None, None, None, None, 1, {})
    skipped = replace(trained, step=2, loss=math.nan, eval_loss=2.0, skipped=True)
    training = Training(run, 0)
    for step in (trained, skipped):
        training.record(step, 0)
    assert (training.steps_done, training.latest, training.evaluation) == (2, trained, {"loss": 2.0})
    display = PlainDisplay(log := io.StringIO(), lambda: 0)
    display.report(run)
    display.report(skipped)
    assert log.getvalue().endswith("\nstep 2/3 | skipped | eval loss 2.0000\n")


def test_results_become_fields_of_the_line():
    plain = STEP.fields()
    assert list(plain)[-2:] == ["host_peak_bytes", "wait_seconds"]
    assert replace(STEP, results=REWARDS).fields() == plain | REWARDS


def test_dpo_view_follows_accuracy_and_margin():
    later = replace(STEP, step=2, loss=2.0, results={"accuracy": 1.0, "margin": 0.5})
    lines = view([DPO_STEP, later], replace(RUN, objective="dpo")).splitlines()
    assert lines[1].startswith("Qwen/Qwen2.5-7B · DPO · ")
    assert lines[4:10] == [
        "Loss           █▁  2.0000 (from 2.5000)",
        "Accuracy       ▁█  100% (from 75%)",
        "Margin         ▁█  0.500 (from -0.125)",
        "Eval loss      0.5000 at step 1",
        "Eval accuracy  62% at step 1",
        "Eval margin    0.250 at step 1",
    ]


def test_grpo_view_leads_with_the_reward():
    later = replace(STEP, step=2, loss=-0.0, results=REWARDS | {"reward": 2.0, "cut_off": 0.0})
    assert view([GRPO_STEP, later], GRPO_RUN).splitlines()[5:14] == [
        "Reward         ▁█  2.000 (from 1.250)",
        "Equal groups   ▄▄  25% (from 25%)",
        "Cut off        █▁  0% (from 50%)",
        "Eval reward    1.500 at step 1",
        r"Each reward    right 1.000 · \x1b 0.250",
        "Completions    mean length 143 tokens · reward std 0.500",
        "Update         grad norm 0.82 · lr 1.00e-05 · loss 0.0000 · KL 0.0200",
        "Speed          10,923 tokens/s · 470 TFLOPS · 6.0 s/step",
        "Step time      sampling 4.5 s · scoring 0.02 s · update 1.4 s",
    ]


@pytest.mark.parametrize("width", [50, 80, 120])
@pytest.mark.parametrize("step", [DPO_STEP, GRPO_STEP], ids=["dpo", "grpo"])
def test_every_objective_fits(step, width):
    shown = view([replace(step, step=n) for n in range(1, 200)], GRPO_RUN, width, encoding="ascii")
    assert shown.isascii() and max(map(cell_len, shown.splitlines())) <= width


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (
            DPO_STEP,
            "loss 2.5000 | accuracy 75% | margin -0.125 | eval loss 0.5000 | eval accuracy 62% | eval margin 0.2",
        ),
        (
            GRPO_STEP,
            r"reward 1.250 | equal groups 25% | cut off 50% | eval reward 1.500 | right 1.000 | \x1b 0.250"
            " | mean length 143 tokens | reward std 0.500 | loss -0.0020 | KL 0.0200 | grad norm 0.82 | lr 1.00e-05"
            " | 10,923 tokens/s | 470 TFLOPS | 6.0 s/step | sampling 4.5 s | scoring 0.02 s | update 1.4 s | PCIe",
        ),
    ],
    ids=["dpo", "grpo"],
)
def test_plain_lines_carry_the_results(step, expected):
    display = PlainDisplay(log := io.StringIO(), Clock())
    display.report(GRPO_RUN if step is GRPO_STEP else replace(RUN, objective="dpo"))
    display.report(step)
    assert log.getvalue().splitlines()[1].startswith(f"step 1/1000 | {expected}")


@pytest.mark.parametrize("rows", ["examples", "prompts"])
def test_a_new_objective_is_shown_by_its_spec_and_the_names_of_its_metrics(monkeypatch, rows):
    monkeypatch.setitem(OBJECTIVES, "toy", ObjectiveSpec(rows=rows))
    run = replace(RUN, objective="toy", samples=rows == "prompts")
    results = {"teacher_agreement": 0.5, "gap/top": 2.0, "teacher_seconds": 1.5}
    first = replace(STEP, eval_loss=2.0, results=results | {"eval_teacher_agreement": 0.25})
    lines = view([first, replace(STEP, step=2, results=results | {"teacher_agreement": 0.75})], run).splitlines()
    assert " · TOY · " in lines[1] and lines[4].startswith("Sampling") == (rows == "prompts")
    assert lines[-13:-8] == [
        "Loss           ▄▄  2.5000 (from 2.5000)",
        "Teache…reement ▁█  0.750 (from 0.500)",
        "Eval loss      2.0000 at step 1",
        "Eval t…reement 0.250 at step 1",
        "Each gap       top 2.000",
    ]
    assert "Step time      teacher 1.5 s" in lines
    display = PlainDisplay(log := io.StringIO(), Clock())
    display.report(run)
    display.report(first)
    assert "| teacher agreement 0.500 | eval loss 2.0000 | eval teacher agreement 0.250 | top 2.000 |" in log.getvalue()


def test_a_stream_that_a_reward_has_closed_ends_no_run(monkeypatch):
    for stream in (Terminal(), io.StringIO()):
        monkeypatch.setattr(sys, "stderr", stream)
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setattr(threading, "excepthook", (failures := []).append)
        with open_display() as report:
            stream.close()
            report(Notice("nobody is listening"))
        assert not failures


def test_sampling_within_a_step_stays_in_place_and_out_of_the_log():
    screen = Terminal()
    log = io.StringIO()
    clock = Clock()
    live = LiveDisplay(Console(file=screen, width=80, color_system=None, _environ={}), clock)
    plain = PlainDisplay(log, clock)

    def frame(event):
        """What is written for it, a minute after the last."""
        clock.now += 60
        live.report(event), plain.report(event)
        start = screen.tell()
        live.draw()
        return screen.getvalue()[start:]

    frame(GRPO_RUN), frame(GRPO_STEP)
    frames = [frame(Progress("Sampling", done, 4096, "tokens")) for done in (0, 1024, 4096)]
    frames.append(frame(replace(GRPO_STEP, step=2)))
    assert f"Sampling       {'━' * 10}{'─' * 29}  1,024 of 4,096 tokens" in frames[1]
    assert "4,096" not in frames[3] and len({each.count("\n") for each in frames}) == 1
    assert [line.split()[0] for line in log.getvalue().splitlines()] == ["Training", "step", "step"]

    frame(TrainingEnded()), frame(Progress("Sampling", 0, 9, "tokens"))
    assert "Sampling: 9 tokens in 1m 00s" in frame(Progress("Sampling", 9, 9, "tokens"))
    assert log.getvalue().endswith("Sampling: 9 tokens in 1m 00s\n")


def test_waits_are_shares_of_the_step_largest_first():
    assert view([replace(STEP, wait_seconds={"upload": 0.05, "data": 0.05})]).endswith("waits for  nothing")
    waits = {"upload": 0.3, "optimizer": 1.5, "data": 0.001}
    assert view([replace(STEP, wait_seconds=waits)]).endswith("waits for  optimizer 25% · upload 5%")


def test_time_left_ignores_the_first_step_and_counts_down():
    assert "1m 15s elapsed · step 41 is running" in view([], replace(RUN, steps_done=40), now=75)
    compiling = replace(STEP, seconds=300.0)
    assert "left" not in view([compiling])
    assert "1h 39m 44s left" in view([compiling, STEPS[1]], now=4)
    assert "1h 39m 42s left" in view([compiling, STEPS[1]], now=400)


def test_the_trend_covers_the_whole_run():
    training = Training(RUN, 0.0)
    for number in range(1000):
        training.record(replace(STEP, loss=number), 0.0)
    assert training.trend("loss", 2) == [249.5, 749.5]
    assert "█▇▆▅▄▃▂▁  2.4200 (from 2.4900)" in view(STEPS[:8])


@pytest.mark.parametrize(("value", "text"), [(0.0, "0"), (math.nan, "nan"), (math.inf, "inf")])
def test_zero_and_non_finite_values_are_shown(value, text):
    run = replace(RUN, total_steps=0, parameters=0, device_budget_bytes=0, link_h2d_gb_per_s=value)
    fields = ("loss", "grad_norm", "lr", "seconds", "tokens_per_second", "tflops", "h2d_gb_per_s", "d2h_gb_per_s")
    step = replace(STEP, **dict.fromkeys(fields, value), wait_seconds={"data": value})
    assert f"{text} tokens/s · {text} TFLOPS" in view([step] * 3, run)


def test_live_tasks_end_as_one_line_and_quick_ones_as_none():
    screen = Terminal()
    clock = Clock()
    display = LiveDisplay(Console(file=screen, width=80, color_system=None, _environ={}), clock)
    for event in (Progress("Quick", 0, 5, "rows"), Progress("Loading", 0, 8 * GIB)):
        display.report(event)
    display.draw()
    display.report(Progress("Quick", 5, 5, "rows"))
    clock.now = 2
    display.report(Progress("Loading", 2 * GIB, 8 * GIB))
    display.draw()
    clock.now = 4
    display.report(Progress("Loading", 8 * GIB, 8 * GIB))
    display.close()
    assert f"Loading  {'━' * 6}{'─' * 18}  2.0 of 8.0 GiB · 1.0 GiB/s · 6s left" in screen.getvalue()
    assert screen.getvalue().endswith("\x1b[2KLoading: 8.0 GiB in 4s (2.0 GiB/s)\n")
    assert "Quick" not in screen.getvalue()


def test_an_exception_leaves_the_last_view_and_text_stays_text(monkeypatch):
    screen = Terminal()
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    with pytest.raises(KeyboardInterrupt), open_display() as report:
        for event in (Notice("[/bold] :smile: \x1b[2J", warning=True), RUN, STEP):
            report(event)
        raise KeyboardInterrupt
    assert sys.stderr is screen
    for text in ("warning: ", r"[/bold] :smile: \x1b[2J", "470 TFLOPS", "106.0 of 125.0 GiB"):
        assert text in screen.getvalue()


@pytest.mark.parametrize(("stream", "term"), [(io.StringIO, "xterm"), (Terminal, "dumb")])
def test_plain_lines_appear_at_once(monkeypatch, stream, term):
    monkeypatch.setattr(sys, "stderr", log := stream())
    monkeypatch.setenv("TERM", term)
    monkeypatch.setenv("FORCE_COLOR", "1")
    with open_display() as report:
        for event in (Notice("\x1b[2J", warning=True), RUN, *STEPS[:2], TrainingEnded()):
            report(event)
        lines = log.getvalue().splitlines()
    assert lines[:2] == [
        r"warning: \x1b[2J",
        "Training Qwen/Qwen2.5-7B: 7.62B parameters, bf16 on NVIDIA H100, 1,000 steps",
    ]
    assert lines[3].startswith(
        "step 2/1000 | loss 2.4800 | grad norm 0.82 | lr 1.00e-05 | 10,923 tokens/s | 470 TFLOPS | 6.0 s/step"
        " | PCIe up 5.1 of 53 GB/s (10%) | PCIe down 2.5 of 52 GB/s (5%) | GPU 22.0 of 24.0 GiB"
        " | host 106.0 of 125.0 GiB | GPU waits for nothing | 1h 39m 4"
    )
    assert lines[4].startswith("Trained 2 steps in ")


def test_plain_progress_is_occasional():
    log = io.StringIO()
    clock = Clock()
    display = PlainDisplay(log, clock)
    display.report(Progress("Quick", 5, 5))
    for second in range(26):
        clock.now = second
        display.report(Progress("Reading", second * 100, 2500, "rows"))
    assert log.getvalue().splitlines() == [
        "Reading: 1,000 of 2,500 rows, 15s left",
        "Reading: 2,000 of 2,500 rows, 5s left",
        "Reading: 2,500 rows in 25s",
    ]


def test_a_task_with_nothing_to_count_shows_its_time():
    log = io.StringIO()
    screen = Terminal()
    clock = Clock()
    plain = PlainDisplay(log, clock)
    live = LiveDisplay(Console(file=screen, width=80, color_system=None, _environ={}), clock)
    plain.report(Progress("Reading", 0, 9, "rows"))  # it has events of its own, and gets no reminder
    with timed(plain.report, "Quick"):
        plain.remind()
    with timed(plain.report, "Compiling"), timed(live.report, "Compiling"):
        for second in range(18):
            clock.now = second
            plain.remind()
        live.draw()
        assert "Compiling  17s so far" in screen.getvalue()
    clock.now = 60
    plain.remind(), live.draw()
    assert log.getvalue().splitlines() == ["Compiling: 5s so far", "Compiling: 15s so far", "Compiling: 17s"]
    assert "Compiling: 17s" in screen.getvalue()


def test_a_log_is_reminded_while_no_event_comes(monkeypatch):
    reminded = threading.Event()
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    monkeypatch.setattr("megatrain_cli.ui.display._REMINDER_SECONDS", 0.001)
    monkeypatch.setattr(PlainDisplay, "remind", lambda _: reminded.set())
    with open_display():
        assert reminded.wait(60)


def test_lines_from_several_threads_stay_whole_in_any_encoding(monkeypatch):
    monkeypatch.setattr(
        sys, "stderr", log := io.TextIOWrapper(io.BytesIO(), encoding="ascii", errors="backslashreplace")
    )
    with open_display() as report, ThreadPoolExecutor(4) as pool:
        list(pool.map(report, [Notice(f"é {n:03}") for n in range(200)]))
    assert sorted(log.buffer.getvalue().splitlines()) == [rb"\xe9 %03d" % n for n in range(200)]


@pytest.mark.parametrize("open_pair", [os.pipe, pty.openpty])
def test_a_run_outlives_its_reader(open_pair):
    program = (
        "from megatrain_cli.events import Notice\n"
        "from megatrain_cli.ui.display import open_display\n"
        "from megatrain_cli.cli.streams import guard_standard_streams\n"
        "guard_standard_streams()\n"
        "with open_display() as report:\n"
        "    print('open', flush=True)\n"
        "    input()\n"
        "    report(Notice('nobody is listening'))\n"
        "print('finished')\n"
    )
    reader, writer = open_pair()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": writer}
    with subprocess.Popen([sys.executable, "-c", program], env={**os.environ, "TERM": "xterm"}, **pipes) as child:
        os.close(writer)
        assert child.stdout.readline() == b"open\n"
        os.close(reader)
        assert child.communicate(b"\n")[0] == b"finished\n"
    assert child.returncode == 0
