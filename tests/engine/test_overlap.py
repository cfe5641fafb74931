"""Whichever stream or worker falls behind or fails, no result changes and nothing hangs."""

import mmap
import threading
import time
from concurrent import futures
from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch

from megatrain_cli.engine.engine import Engine
from megatrain_cli.engine.layer_runner import LayerRunner
from megatrain_cli.engine.slots import WaitMeter
from megatrain_cli.errors import RunError
from megatrain_cli.events import Notice
from megatrain_cli.hardware import copy_engine, streams
from megatrain_cli.hardware.device import CudaDevice, Device, open_device
from megatrain_cli.hardware.memory import host
from megatrain_cli.optim import apply_rule, host_updates
from tests.support import families
from tests.support.tiny import assert_identical, random_rows, read_metrics, save_model, train

pytestmark = pytest.mark.gpu_tier

ROWS = random_rows(12)
STALL_SECONDS = 0.01
clipped_and_not = pytest.mark.parametrize("max_grad_norm", [0.5, None], ids=["clipped", "unclipped"])


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that a tiny unit spans several tasks and pool buffers, and the pool runs dry."""
    monkeypatch.setattr(host, "POOL_PIECE_BYTES", 2**14)
    monkeypatch.setattr(host, "POOL_PIECES", 2)
    monkeypatch.setattr(host_updates, "_TASK_SIZE", 3072)
    monkeypatch.setattr(host_updates, "_MOMENTS_TASK_SIZE", 4096)


def run(folder, device, max_grad_norm, *, tied=False, events=None, **placement):
    model = save_model(folder / "model", tie_word_embeddings=tied)
    settings = {
        "resources.device": device,
        "resources.micro_batch_tokens": 40,
        "optimizer.max_grad_norm": max_grad_norm,
        "model.attention": "eager",  # the fused kernels add in no fixed order
    }
    return train(folder, model, ROWS, settings, saved_on_host=4, events=events, **placement)


@pytest.fixture(scope="module")
def unstalled(tmp_path_factory):
    """Gives the outcome of a run that nothing holds up, which is trained once for each set of arguments."""
    return cache(lambda *arguments, **options: run(tmp_path_factory.mktemp("unstalled"), *arguments, **options))


def pause(device, length):
    """Holds up the calling thread's stream, and on a GPU not the thread."""
    if device == "cuda":
        torch.cuda._sleep(int(length * STALL_SECONDS * 2e9))
    else:
        time.sleep(length * STALL_SECONDS)


def stall(monkeypatch, part, device):
    def after(delay, function):
        def delayed(*arguments, **named):
            delay()
            return function(*arguments, **named)

        return delayed

    if part == "optimizer":
        monkeypatch.setattr(apply_rule, "on_host", after(lambda: time.sleep(4 * STALL_SECONDS), apply_rule.on_host))
    elif part == "compute":
        for name in ("layer_forward", "layer_backward", "head"):
            monkeypatch.setattr(LayerRunner, name, after(lambda: pause(device, 0.5), getattr(LayerRunner, name)))
    else:
        copy = copy_engine._Lane.copy

        def slow_copy(lane, target, source, transfer):
            slow_target = SimpleNamespace(copy_=after(lambda: pause(device, 2), target.copy_))
            copy(lane, slow_target if lane._direction == part else target, source, transfer)

        monkeypatch.setattr(copy_engine._Lane, "copy", slow_copy)


def fail_to_pin(monkeypatch):
    for kind in (Device, CudaDevice):
        monkeypatch.setattr(kind, "pin", lambda *_: "out of luck")


@clipped_and_not
@pytest.mark.parametrize("part", ["upload", "compute", "download", "optimizer"])
@pytest.mark.parametrize("variant", ["untied", "tied", "unpinned", "passes", "passes-unpinned"])
def test_a_stall_changes_nothing(tmp_path, monkeypatch, unstalled, device, max_grad_norm, part, variant):
    options = {"pass_tokens": 40, "resident_layers": 1} if "passes" in variant else {"tied": variant == "tied"}
    expected = unstalled(device, max_grad_norm, **options)
    stall(monkeypatch, part, device)
    if "unpinned" in variant:
        fail_to_pin(monkeypatch)
    assert_identical(run(tmp_path / "stalled", device, max_grad_norm, **options), expected)


@pytest.mark.parametrize("part", ["upload", "download", "optimizer"])
def test_a_wait_is_put_down_to_its_cause(tmp_path, monkeypatch, unstalled, part):
    """The part is held until compute waits for it. The streams' clock then jumps an hour."""
    unstalled("cpu", 0.5)  # so that the self-check, which waits too, is done
    clock = SimpleNamespace(ahead=0)
    held, released = threading.Event(), threading.Event()
    wait_for, copy, update = WaitMeter.wait_for, copy_engine._Lane.copy, apply_rule.on_host

    def hold():
        held.set()
        released.wait()

    def result_of(future):
        while not futures.wait([future], timeout=1).done:
            if held.is_set() and not released.is_set():
                clock.ahead = 3600
                released.set()
        return future.result()

    def holding_copy(lane, target, source, transfer):
        held_target = SimpleNamespace(copy_=lambda *given, **named: (hold(), target.copy_(*given, **named)))
        copy(lane, held_target if lane._direction == part else target, source, transfer)

    def watching(meter, pending):
        wait_for(meter, [SimpleNamespace(result=partial(result_of, future)) for future in pending])

    monkeypatch.setattr(streams, "time", SimpleNamespace(perf_counter=lambda: time.perf_counter() + clock.ahead))
    monkeypatch.setattr(WaitMeter, "wait_for", watching)
    monkeypatch.setattr(copy_engine._Lane, "copy", holding_copy)
    if part == "optimizer":
        monkeypatch.setattr(apply_rule, "on_host", lambda *given, **named: (hold(), update(*given, **named)))
    run(tmp_path, "cpu", 0.5)
    waits = [line["wait_seconds"] for line in read_metrics(tmp_path / "run")]
    assert [cause for of_step in waits for cause, seconds in of_step.items() if seconds > 1800] == [part]


@pytest.mark.gpu
@pytest.mark.parametrize("part", ["upload", "download", "optimizer"])
def test_a_gpu_s_wait_is_put_down_to_its_cause(tmp_path, monkeypatch, part):
    """CUDA's events keep their own time, so this stall is real."""
    stall(monkeypatch, part, "cuda")
    run(tmp_path, "cuda", 0.5)
    assert read_metrics(tmp_path / "run")[-1]["wait_seconds"][part] > 2 * STALL_SECONDS


def assert_no_stall_changes(train_in, folder, device, parts):
    """`train_in` trains in a folder. It does so once with no stall, and once with each part's."""

    def results_in(folder):
        return train_in(folder), [line.get("eval_loss") for line in read_metrics(folder / "run")]

    expected, expected_losses = results_in(folder / "plain")
    assert all(expected_losses)
    for part in parts:
        print(f"Stalling {part}")
        with pytest.MonkeyPatch.context() as patch:
            stall(patch, part, device)
            outcome, losses = results_in(folder / part)
        assert_identical(outcome, expected)
        assert losses == expected_losses


@pytest.mark.parametrize("frozen", [[], ["*embed*", "*layers.0.*", "*layers.2.*"]], ids=["whole", "frozen"])
def test_nor_does_one_around_forward_passes(tmp_path, device, frozen):
    """Evaluations and the balancing loss's first pass come between steps and passes, with checkpoints under way."""
    model = families.save("mixtral", tmp_path / "model")
    settings = {"resources.device": device, "resources.micro_batch_tokens": 40, "model.attention": "eager"}
    settings |= {"model.freeze": frozen, "data.eval_fraction": 0.3, "train.eval_every": 1, "output.checkpoint_every": 1}
    train_in = partial(train, model=model, rows=ROWS, settings=settings, saved_on_host=3, pass_tokens=40)
    assert_no_stall_changes(train_in, tmp_path, device, ["upload", "compute", "download", "optimizer"])


@pytest.mark.parametrize(("pass_tokens", "attention"), [(40, True), (100, True), (100, False)])
def test_nor_does_one_while_outputs_are_kept_on_the_host(tmp_path, device, pass_tokens, attention):
    """These rows fit one block of a fused kernel, so that it adds in a fixed order."""
    model = save_model(tmp_path / "model")
    settings = {"resources.device": device, "resources.micro_batch_tokens": 40, "train.precision": "bf16"}
    settings |= {"data.eval_fraction": 0.2, "train.eval_every": 1}
    placement = {"layers_kept_on_host": 5, "pass_tokens": pass_tokens, "keeps_attention": attention}
    train_in = partial(train, model=model, rows=ROWS, settings=settings, **placement)
    assert_no_stall_changes(train_in, tmp_path, device, ["upload", "compute", "download"])


@pytest.mark.parametrize("options", [{}, {"tied": True}, {"pass_tokens": 40}], ids=["untied", "tied", "passes"])
@pytest.mark.parametrize("late", ["weights", "moments"])
def test_nor_does_one_in_either_pass_of_the_update(tmp_path, monkeypatch, unstalled, device, options, late):
    """The moments must wait for the weights, and the next gradient for the moments."""
    expected, update = unstalled(device, 0.5, **options), apply_rule.on_host

    def delayed(state, start, *rest, **parts):
        time.sleep(0.5 * (parts.get(late, True) and start == 0 and state.unit.name == "layer 4"))
        update(state, start, *rest, **parts)

    monkeypatch.setattr(apply_rule, "on_host", delayed)
    assert_identical(run(tmp_path / "stalled", device, 0.5, **options), expected)


def test_a_failure_to_pin_is_reported_once(tmp_path, monkeypatch):
    fail_to_pin(monkeypatch)
    events = []
    run(tmp_path, "cpu", 0.5, events=events)
    warnings = [event.text for event in events if isinstance(event, Notice) and event.warning]
    warnings = [text for text in warnings if "too few updates" not in text]
    assert len(warnings) == 1
    assert "out of luck" in warnings[0] and "pinned pool" in warnings[0]


@pytest.mark.gpu
def test_cuda_works_on_after_it_refuses_to_pin():
    gpu, _ = open_device("cuda")
    tensor = torch.frombuffer(mmap.mmap(-1, 2**20, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
    assert gpu.pin(tensor) is None and tensor.is_pinned()
    assert "already mapped" in gpu.pin(tensor)
    assert torch.ones(4, device="cuda").sum().item() == 4
    gpu.unpin(tensor)
    assert not tensor.is_pinned()


@clipped_and_not
@pytest.mark.parametrize("failing_step", [1, 3])
@pytest.mark.parametrize("part", ["weights", "moments"])
def test_an_error_in_an_optimizer_thread_stops_the_run(
    tmp_path, monkeypatch, device, max_grad_norm, failing_step, part
):
    update, coefficients, doomed = apply_rule.on_host, apply_rule.hyperparameters, []

    def note_step(settings, step, *rest, **named):
        result = coefficients(settings, step, *rest, **named)
        doomed.extend([result] * (step == failing_step))
        return result

    def failing(state, start, gradient, step_coefficients, **parts):
        if state.unit.name == "layer 2" and step_coefficients in doomed and parts.get(part, True):
            raise ValueError("planted")
        update(state, start, gradient, step_coefficients, **parts)

    monkeypatch.setattr(apply_rule, "hyperparameters", note_step)
    monkeypatch.setattr(apply_rule, "on_host", failing)
    with pytest.raises(RunError, match=rf"Step {failing_step}: the update of layer 2 failed.*planted"):
        run(tmp_path, device, max_grad_norm)
    assert not (tmp_path / "run" / "model").exists()
    assert_no_worker_is_left()


@clipped_and_not
@pytest.mark.parametrize("direction", ["upload", "download"])
@pytest.mark.parametrize("after_copies", [0, 7, 24])
def test_an_error_in_a_transfer_stops_the_run(tmp_path, monkeypatch, max_grad_norm, direction, after_copies):
    copy, copies = copy_engine._Lane.copy, []

    def failing(lane, *arguments):
        copies.extend([lane] * (lane._direction == direction))
        if lane._direction == direction and len(copies) > after_copies:
            raise ValueError("planted")
        copy(lane, *arguments)

    monkeypatch.setattr(copy_engine._Lane, "copy", failing)
    with pytest.raises(RunError, match=f"{direction} failed.*planted"):
        run(tmp_path, "cpu", max_grad_norm)
    assert_no_worker_is_left()


def assert_no_worker_is_left():
    assert not [thread for thread in threading.enumerate() if thread.name.startswith(("adamw", "upload", "download"))]


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp32"])
@clipped_and_not
def test_the_pass_never_waits_for_the_gpu(tmp_path, monkeypatch, precision, max_grad_norm):
    run_pass = Engine._run_pass

    def strict(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return run_pass(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Engine, "_run_pass", strict)
    settings = {"resources.device": "cuda", "train.precision": precision, "optimizer.max_grad_norm": max_grad_norm}
    settings |= {"resources.micro_batch_tokens": 24}
    placement = {"saved_on_host": 4, "resident_layers": 1, "pass_tokens": 48}
    assert len(train(tmp_path, save_model(tmp_path / "model"), ROWS, settings, **placement).losses) == 3


@pytest.mark.gpu
def test_link_figures_count_the_bytes_that_moved(tmp_path):
    run(tmp_path, "cuda", 0.5)
    line = read_metrics(tmp_path / "run")[0]
    layer, table, norm = 2 * 1024 + 2 * 512 + 3 * 1792 + 9 * 128, 3200, 128  # padded to multiples of 128
    saved_input = line["tokens"] * 32
    # The last three layers and two saved inputs are still in their slots when the backward pass starts.
    assert line["h2d_gb_per_s"] * line["seconds"] * 1e9 == pytest.approx(
        4 * ((5 + 2) * layer + 3 * table + norm + 2 * saved_input)
    )
    total_down = 4 * (5 * layer + 2 * table + norm + 4 * saved_input)
    assert line["d2h_gb_per_s"] * line["seconds"] * 1e9 == pytest.approx(total_down)
    assert 0 < line["link_utilization"] < 1
