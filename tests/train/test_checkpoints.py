"""Saving and resuming."""

import errno
import os
import random
import shlex
import shutil
import threading
import time
from functools import partial

import pytest
import torch

from megatrain_cli.checkpoint import native
from megatrain_cli.checkpoint.disk_io import bytes_under
from megatrain_cli.checkpoint.native import open_checkpoint
from megatrain_cli.checkpoint.tensors import DamagedError
from megatrain_cli.engine.layer_runner import LayerRunner
from megatrain_cli.errors import DoesNotFitError, InputError, RunError
from megatrain_cli.events import Notice, StepFinished
from megatrain_cli.hardware.device import Device
from megatrain_cli.optim import apply_rule
from megatrain_cli.plan.disk_space import DiskJob, disk_settings_that_fit, plan_disk
from megatrain_cli.recipe.dump import recipe_to_yaml
from megatrain_cli.recipe.load import load_recipe
from megatrain_cli.recipe.schema import OutputSettings
from megatrain_cli.recipe.values import Seconds
from megatrain_cli.setup import planning
from megatrain_cli.train import checkpointer, results
from megatrain_cli.train.run import run_training
from megatrain_cli.train.trainer import Trainer
from tests.support.data.chat_fixtures import write_tiny_tokenizer
from tests.support.oracle import train_plainly
from tests.support.tiny import (
    OPTIMIZER,
    assert_identical,
    assert_matches,
    edit_config,
    edit_tensors,
    flip_bit,
    force_placement,
    in_steps,
    megatrain,
    names_in,
    random_rows,
    read_metrics,
    read_outcome,
    save_model,
    tensors_in,
    write_recipe,
)

ROWS = random_rows(11)
SETTINGS = {"data.shuffle": True, "train.epochs": 2, "optimizer.warmup_steps": 2, "output.checkpoint_every": 2}
clipped_and_not = pytest.mark.parametrize("clip", ["optimizer.max_grad_norm=0.5", "optimizer.max_grad_norm=null"])


class Crash(Exception):
    pass


class Job:
    """Six steps with shuffling, warm-up and dropout, saved after every second one."""

    def __init__(self, folder):
        self.model = save_model(folder / "model", num_hidden_layers=2, attention_dropout=0.1)
        self.recipe = write_recipe(folder, self.model, ROWS, SETTINGS)
        self.run = folder / "run"
        self.notices = []

    def start(self, *overrides, crash_after=None, restart=False):
        def report(event):
            self.notices += [event.text] if isinstance(event, Notice) else []
            if isinstance(event, StepFinished) and event.step == crash_after:
                raise Crash

        self.notices = []
        try:
            return run_training(load_recipe(str(self.recipe), overrides), report, restart=restart)
        except Crash:
            return None

    def unbroken(self, *overrides):
        self.start(*overrides, f"output.dir={self.run}-unbroken", "output.checkpoint_every=null")
        return read_outcome(self.run.with_name("run-unbroken"))

    def checkpoint(self, step):
        return self.run / "checkpoints" / f"step-{step:06d}"

    def saved_steps(self):
        return sorted(int(path.name[5:]) for path in self.run.glob("checkpoints/*"))

    def files(self):
        return {path: path.read_bytes() for path in self.run.rglob("*") if path.is_file()}

    def said(self, text):
        return any(text in notice for notice in self.notices)


@pytest.fixture
def job(tmp_path, monkeypatch):
    force_placement(monkeypatch, resident_layers=1)
    return Job(tmp_path)


def planes_in(state):
    moments = [values[0 : plane.length(state.unit.trained_size)] for plane, values in state.moments.items()]
    return [state.read(0, state.unit.size), *moments]


def state_in(checkpoint):
    saved = open_checkpoint(checkpoint)
    arrays = {tensor.name: (tensor.array, *saved.moments[tensor.name]) for tensor in saved.tensors}
    return {name: [array.read(0, array.byte_count).tobytes() for array in each] for name, each in arrays.items()}


@clipped_and_not
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("crash_after", [1, 3, 6])
def test_a_resumed_run_equals_an_unbroken_one(job, device, clip, precision, crash_after):
    settings = clip, f"train.precision={precision}", f"resources.device={device}", "model.attention=eager"
    job.start(*settings, crash_after=crash_after)
    job.start(*settings)
    assert job.said("starts again" if crash_after == 1 else f"Resuming from step-00000{(crash_after - 1) // 2 * 2}")
    assert [line["step"] for line in read_metrics(job.run)] == [1, 2, 3, 4, 5, 6]
    assert job.saved_steps() == [4, 6]
    assert_identical(read_outcome(job.run), job.unbroken(*settings))


@clipped_and_not
def test_a_run_resumes_under_another_placement(job, device, monkeypatch, clip):
    edit_config(job.model, attention_dropout=0.0)
    settings = clip, f"resources.device={device}", "resources.micro_batch_tokens=24"
    force_placement(monkeypatch, resident_layers=2, resident_embedding=True, resident_head=True)
    job.start(*settings, crash_after=3)
    force_placement(monkeypatch, pass_tokens=24)
    job.start(*settings, crash_after=5)
    force_placement(monkeypatch, resident_head=True)
    job.start(*settings)
    assert job.said("Resuming from step-000004")
    assert_matches(read_outcome(job.run), job.unbroken(*settings))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_restored_state_is_bit_identical(job, device, monkeypatch, precision):
    trainers = []
    begin = Trainer.begin

    def snapshot(trainer):
        return [values.tobytes() for state in trainer.model_state.values() for values in planes_in(state)]

    def noting(trainer, *arguments):
        trainers.append((trainer, snapshot(trainer)))
        return begin(trainer, *arguments)

    monkeypatch.setattr(Trainer, "begin", noting)
    settings = f"resources.device={device}", f"train.precision={precision}"
    job.start(*settings)
    job.start(*settings, "train.epochs=3")
    (first, at_first), (_, restored) = trainers
    assert restored == snapshot(first) != at_first


@pytest.mark.gpu
def test_on_the_fast_kernels_the_curve_goes_on_within_the_noise(job, tmp_path):
    """Their backward adds in no fixed order, so two unbroken runs differ too."""
    save_model(job.model, hidden_size=256, intermediate_size=512, head_dim=64, initializer_range=0.04)
    write_recipe(tmp_path, job.model, random_rows(44, 600, 1500), SETTINGS | {"optimizer.lr": 1e-3})
    settings = "resources.device=cuda", "train.precision=bf16", "output.checkpoint_every=5"
    job.start(*settings, crash_after=7)
    job.start(*settings)
    curves = [torch.tensor(read_outcome(job.run).losses)]
    for number in range(3):
        job.start(*settings, f"output.dir={tmp_path / str(number)}")
        curves.append(torch.tensor(read_outcome(tmp_path / str(number)).losses))
    resumed = (curves[0] - curves[1]).norm()
    noise = torch.pdist(torch.stack(curves[1:])).max()
    print(f"distance of the resumed curve: {resumed:.2e}; between unbroken runs: {noise:.2e}")
    assert resumed <= 3 * noise


@clipped_and_not
def test_training_goes_on_during_a_save_and_does_not_disturb_it(job, device, monkeypatch, clip):
    settings = clip, f"resources.device={device}", "model.attention=eager", "output.keep=3"
    job.start(*settings)
    expected = [state_in(job.checkpoint(step)) for step in (2, 4, 6)]
    block = native._block
    head = LayerRunner.head
    overlapped = []
    is_saving = threading.Event()
    has_gone_on = threading.Event()

    def slowly(*arguments):
        """The first save stands still until the third step has come to its head."""
        is_saving.set()
        has_gone_on.wait(60)
        has_gone_on.set()
        time.sleep(0.03)
        return block(*arguments)

    def noting(*arguments):
        is_third = len(overlapped) == 2
        overlapped.append(is_third and is_saving.wait(60) and (job.run / ".partial").exists())
        if is_third:
            has_gone_on.set()
        return head(*arguments)

    monkeypatch.setattr(native, "_block", slowly)
    monkeypatch.setattr(LayerRunner, "head", noting)
    job.start(*settings, restart=True)
    assert [state_in(job.checkpoint(step)) for step in (2, 4, 6)] == expected
    assert overlapped[2]


def test_more_steps_go_on_under_the_longer_schedule(job):
    edit_config(job.model, attention_dropout=0.0)
    settings = "data.shuffle=false", "optimizer.warmup_steps=0"
    job.start(*settings, "optimizer.schedule=constant", "train.epochs=1")
    job.start(*settings, "optimizer.schedule=constant")
    oracle = train_plainly(job.model, 2 * in_steps(ROWS, 4), **OPTIMIZER, schedule="constant")
    assert_matches(read_outcome(job.run), oracle)
    job.start(*settings, "optimizer.schedule=linear", "train.max_steps=2", restart=True)
    job.start(*settings, "optimizer.schedule=linear", "train.max_steps=4")
    assert read_outcome(job.run).rates == pytest.approx([0.01, 0.005, 0.005, 0.0025])
    with pytest.raises(InputError, match="has trained 4 steps, and the recipe asks for 3"):
        job.start(*settings, "optimizer.schedule=linear", "train.max_steps=3")


def test_the_earlier_model_outlasts_a_failed_extension(job):
    job.start()
    model = tensors_in(job.run / "model")
    job.start("train.epochs=3", crash_after=7)
    torch.testing.assert_close(tensors_in(job.run / "model"), model, rtol=0, atol=0)
    assert not (job.run / "summary.json").exists()
    job.start("train.epochs=3", "output.export=false")
    assert job.said("is still the earlier export")


def test_files_that_a_user_added_to_the_model_are_kept(job):
    job.start()
    (job.run / "model" / "README.md").write_text("mine")
    job.start("train.epochs=3")
    assert (job.run / "beside-earlier-model-1" / "README.md").read_text() == "mine"
    assert names_in(job.run / "beside-earlier-model-1") == ["README.md"] and job.said("beside-earlier-model-1")


def test_a_run_that_is_cut_short_says_so(job):
    job.start("train.epochs=10", crash_after=5)
    job.start()
    assert job.said("was to have 30 steps and now has 6")


def test_checkpoints_must_be_on_the_disk_of_the_run(job):
    job.run.mkdir()
    (job.run / "checkpoints").symlink_to("/proc")
    with pytest.raises(InputError, match="must be a folder on the run's own disk"):
        job.start()


def test_a_resume_needs_no_source_weights(job):
    expected = job.unbroken()
    job.start(crash_after=3)
    (job.model / "model.safetensors").unlink()
    job.start()
    assert job.said("are not compared")
    assert_identical(read_outcome(job.run), expected)


def test_the_model_is_exported_even_if_the_last_save_fails(job, monkeypatch):
    monkeypatch.setattr(checkpointer, "write_arrays", raising(FULL))
    with pytest.raises(RunError, match=r"Saving step 6 failed: No space left.*The trained model is in"):
        job.start("output.checkpoint_every=auto")
    assert_identical(read_outcome(job.run), job.unbroken())


def test_no_flipped_bit_of_a_manifest_goes_unseen(job):
    job.start(crash_after=3)
    manifest = job.checkpoint(2) / "megatrain.json"
    for bit in range(8 * manifest.read_bytes().index(b'"identity"')):  # the checksum and the version are in here
        flip_bit(manifest, bit)
        with pytest.raises(DamagedError):
            open_checkpoint(job.checkpoint(2))
        flip_bit(manifest, bit)


def test_another_dtype_exports_again_without_training(job):
    job.start()
    exact = read_outcome(job.run).weights
    metrics = read_metrics(job.run)
    job.start("output.dtype=bf16")
    assert read_metrics(job.run) == metrics
    torch.testing.assert_close(
        read_outcome(job.run).weights, {n: w.bfloat16() for n, w in exact.items()}, rtol=0, atol=0
    )


CHANGES = {
    r"optimizer.lr \(0.01, now 0.02\)": lambda job: ["optimizer.lr=0.02"],
    r"train.batch_size \(4, now 2\); train.seed": lambda job: ["train.batch_size=2", "train.seed=1"],
    "train.precision": lambda job: ["train.precision=bf16"],
    "the data's tokens": lambda job: write_recipe(job.run.parent, job.model, ROWS[::-1], SETTINGS) and [],
    "config.json": lambda job: edit_config(job.model, rms_norm_eps=1e-3) or [],
    "the model's weights": lambda job: edit_tensors(job.model, lambda t: t["lm_head.weight"][9, 9].add_(1e-4)) or [],
}


@pytest.mark.parametrize("message", CHANGES)
@pytest.mark.parametrize("crash_after", [3, None], ids=["stopped", "finished"])
def test_a_change_is_refused_by_name(job, message, crash_after):
    job.start(crash_after=crash_after)
    before = job.files()
    with pytest.raises(InputError, match=f"differs in: .*{message}"):
        job.start(*CHANGES[message](job))
    assert job.files() == before


def test_moved_files_and_other_resources_are_no_change(job, tmp_path):
    edit_config(job.model, attention_dropout=0.0)
    expected = job.unbroken()
    job.start(crash_after=3)
    shutil.copytree(job.model, tmp_path / "copy")
    (tmp_path / "copy.jsonl").write_bytes((tmp_path / "rows.jsonl").read_bytes().replace(b"\n", b"\r\n"))
    shutil.copytree(job.run / "checkpoints", tmp_path / "elsewhere" / "checkpoints")
    paths = (
        f"model.path={tmp_path / 'copy'}",
        f"data.path={tmp_path / 'copy.jsonl'}",
        f"output.dir={tmp_path}/elsewhere",
    )
    job.start(*paths, "resources.micro_batch_tokens=24", "data.packing=false", "output.checkpoint_every=1h")
    assert job.said("Resuming from step-000002")
    assert_matches(read_outcome(tmp_path / "elsewhere"), expected)


def test_an_automatic_precision_is_kept_on_resume(job, monkeypatch):
    make = Device.__init__
    for has_bf16, crash_after in ((True, 3), (False, None)):
        monkeypatch.setattr(Device, "__init__", lambda self, n=has_bf16: make(self) or setattr(self, "native_bf16", n))
        job.start("train.precision=auto", crash_after=crash_after)
    assert_identical(read_outcome(job.run), job.unbroken("train.precision=bf16"))


def test_restart_removes_only_what_a_run_wrote(job):
    job.start()
    (job.run / "checkpoints" / "best").mkdir()
    (job.run / "notes.txt").write_text("mine")
    job.start("train.max_steps=1", restart=True)
    assert names_in(job.run / "checkpoints") == ["best", "step-000001"]
    assert (job.run / "notes.txt").read_text() == "mine" and len(read_metrics(job.run)) == 1


DAMAGE = {
    "flipped": lambda path, rng: flip_bit(path, rng.randrange(8 * path.stat().st_size)),
    "last bit flipped": lambda path, rng: flip_bit(path, 8 * path.stat().st_size - 1),
    "cut": lambda path, rng: os.truncate(path, rng.randrange(path.stat().st_size)),
    "missing": lambda path, rng: path.unlink(),
}


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_any_file_is_named_and_passed_over(job, tmp_path, damage):
    write_tiny_tokenizer(job.model)
    edit_tensors(job.model, lambda tensors: tensors.update(unused=torch.arange(5)))
    expected = job.unbroken()
    rng = random.Random(damage)
    job.start(crash_after=5)
    stopped = job.run.rename(tmp_path / "stopped")
    names = names_in(stopped / "checkpoints" / "step-000004")
    assert {"megatrain.json", "weights.bin", "moments.bin", "config.json", "tokenizer.json"} < set(names)
    for name in names:
        shutil.copytree(stopped, job.run)
        DAMAGE[damage](job.checkpoint(4) / name, rng)
        job.start()
        assert job.said(f"step-000004 is damaged, and is passed over: {job.checkpoint(4) / name}")
        assert job.said("Resuming from step-000002")
        assert_identical(read_outcome(job.run), expected)
        shutil.rmtree(job.run)


@pytest.mark.parametrize("name", ["moments.bin", "megatrain.json"])
def test_with_no_sound_checkpoint_nothing_is_deleted(job, name):
    job.start(crash_after=5)
    for step in (2, 4):
        flip_bit(job.checkpoint(step) / name, 200)
    before = job.files()
    with pytest.raises(InputError, match="is sound, and nothing was deleted"):
        job.start()
    assert job.files() == before


def fail_from_step_5(job, monkeypatch, owner, name, fault):
    original = getattr(owner, name)

    def failing(*arguments, **named):
        return (partial(fault, original) if job.checkpoint(4).exists() else original)(*arguments, **named)

    monkeypatch.setattr(owner, name, failing)


def raising(error):
    def fault(*_, **__):
        raise error

    return fault


def poison(plane_of, value):
    def fault(update, state, *arguments, **named):
        update(state, *arguments, **named)
        plane_of(state)[0] = float(value)

    return fault


NAN_WEIGHT = poison(lambda state: state.working, "nan")
INFINITE_MOMENT = poison(lambda state: list(state.moments.values())[-1], "inf")
FULL = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
FAULTS = {
    "full disk": (os, "pwrite", raising(FULL), RunError, "Saving step 6 failed: No space left"),
    "out of memory": (
        LayerRunner,
        "layer_backward",
        raising(torch.OutOfMemoryError()),
        DoesNotFitError,
        "Step .: the GPU ran out",
    ),
    "cuBLAS": (
        LayerRunner,
        "head",
        raising(RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")),
        DoesNotFitError,
        "ran out of memory",
    ),
    "CUDA": (
        LayerRunner,
        "layer_backward",
        raising(torch.AcceleratorError("CUDA error: ECC")),
        RunError,
        r"fault \(CUDA error: ECC",
    ),
    "worker": (apply_rule, "on_host", raising(ValueError("planted")), RunError, "the update of .* failed.*planted"),
    "NaN weight": (apply_rule, "on_host", NAN_WEIGHT, RunError, "is nan at step|is not finite"),
    "infinite moment": (apply_rule, "on_host", INFINITE_MOMENT, RunError, "is not finite, so it is not saved"),
}


@clipped_and_not
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_ends_the_run_and_leaves_the_last_checkpoint(job, monkeypatch, clip, fault):
    *where, kind, message = FAULTS[fault]
    job.start(clip, "output.keep=1", crash_after=5)
    with monkeypatch.context() as patch:
        fail_from_step_5(job, patch, *where)
        with pytest.raises(kind, match=message):
            job.start(clip, "output.keep=1")
    assert job.saved_steps() == [4] and not (job.run / ".partial").exists()
    assert not [t for t in threading.enumerate() if t.name.startswith(("adamw", "checkpoint", "disk", "pieces"))]
    job.start(clip)
    assert_identical(read_outcome(job.run), job.unbroken(clip))


@clipped_and_not
def test_a_save_under_way_is_finished_when_the_next_step_fails(job, monkeypatch, clip):
    block = native._block
    backward = LayerRunner.layer_backward
    calls = []
    unbroken = job.unbroken(clip)

    def failing(*arguments):
        calls.append(None)
        if len(calls) == 6:  # in step 3, after a layer's gradient has left
            raise torch.OutOfMemoryError
        return backward(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(native, "_block", lambda *arguments: time.sleep(0.03) or block(*arguments))
        patch.setattr(LayerRunner, "layer_backward", failing)
        with pytest.raises(DoesNotFitError, match="Step 3"):
            job.start(clip)
    assert job.saved_steps() == [2]
    job.start(clip)
    assert_identical(read_outcome(job.run), unbroken)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        ("torch.empty(2**40, device='cuda')", 3, "Step 5: the GPU ran out of memory"),
        ("torch.ones(4, device='cuda')[torch.tensor([9], device='cuda')]", 1, "device-side assert"),
    ],
)
def test_real_gpu_faults(job, fault, status, message):
    prelude = (
        "import torch; from megatrain_cli.engine.layer_runner import LayerRunner as A; head = A.head\n"
        f"A.head = lambda *a: (a[2].is_cuda and [{fault}], head(*a))[1]"  # the self-check is on the CPU
    )
    job.start("resources.device=cuda", crash_after=5)
    result = megatrain("train", job.recipe, "resources.device=cuda", prelude=prelude)
    assert result.returncode == status and "Traceback" not in result.stderr, result.stderr
    assert message in result.stderr.splitlines()[-1]
    assert job.saved_steps() == [2, 4] and state_in(job.checkpoint(4))


def test_a_failed_export_names_the_command_that_finishes_it(tmp_path, monkeypatch):
    job = Job(tmp_path / "it's here")
    with monkeypatch.context() as patch:
        patch.setattr(results, "write_shard", raising(FULL))
        with pytest.raises(RunError, match="The export failed: No space left") as failure:
            job.start()
    assert not (job.run / "model").exists()
    program, *arguments = shlex.split(str(failure.value).splitlines()[-1])
    assert program == "megatrain" and megatrain(*arguments).returncode == 0
    assert_identical(read_outcome(job.run), job.unbroken())


def test_the_disk_is_checked_before_any_weight_is_read(job, monkeypatch):
    job.start()
    checkpoint = bytes_under(job.checkpoint(6))
    shutil.rmtree(job.run)
    monkeypatch.setattr(planning, "free_bytes", lambda _: int(1.99 * checkpoint))
    with pytest.raises(DoesNotFitError, match=r"(?s)iB for the checkpoints.* too little.*output.checkpoint_every=null"):
        job.start()
    assert not job.run.exists()
    monkeypatch.setattr(planning, "free_bytes", lambda _: int(2.5 * checkpoint))
    job.start()
    assert job.saved_steps() == [6]


@pytest.mark.parametrize(
    ("every", "keep", "steps", "existing", "needed", "kept"),
    [
        ("auto", "auto", range(1, 101), 0, 200, 1),
        ("auto", 2, range(1, 101), 0, 300, 2),
        (100, "auto", range(1, 101), 0, 110, 2),  # only the last step is saved
        (50, 5, range(1, 101), 0, 210, 5),
        (50, 5, range(51, 102), 1, 310, 5),
        (None, "auto", range(1, 101), 0, 10, 2),
        ("auto", 1, range(51, 101), 2, 200, 1),  # killed before the older one was removed
        ("auto", 1, range(101, 101), 1, 110, 1),  # only the export is left
    ],
)
def test_the_disk_that_a_run_needs(tmp_path, every, keep, steps, existing, needed, kept):
    settings = OutputSettings(dir=tmp_path, checkpoint_every=every, keep=keep)
    sizes = {"steps": steps, "existing": existing, "checkpoint_bytes": 100, "export_bytes": 10, "held_bytes": 0}
    enough, short = (
        plan_disk(DiskJob(settings, **sizes, download_bytes=0, room=room)) for room in (needed, needed - 1)
    )
    assert (enough.fits, enough.keep, short.fits, short.byte_count) == (True, kept, False, needed)


@pytest.mark.parametrize(
    ("room", "settings"),
    [
        (250, ["output.keep=1", "output.checkpoint_every=null"]),
        (100, ["output.checkpoint_every=null"]),
        (29, []),
        (19, []),
    ],
)
def test_the_settings_that_would_fit_the_disk(tmp_path, room, settings):
    disk = DiskJob(OutputSettings(dir=tmp_path, keep=2), range(1, 101), 100, 10, 20, 0, 0, room)
    assert disk_settings_that_fit(disk) == settings


@pytest.mark.parametrize(("every", "saved"), [("auto", [6]), ("1h", [6]), (4, [4, 6]), ("null", [])])
def test_which_steps_are_saved(job, every, saved):
    job.start(f"output.checkpoint_every={every}", "output.keep=9")
    assert job.saved_steps() == saved


@pytest.mark.parametrize(("every", "saved"), [("20min", [2, 4, 6]), ("auto", [2, 4, 6]), ("25min", [3, 6])])
def test_saving_by_the_clock(job, monkeypatch, every, saved):
    """Each step takes ten minutes, and a save none."""
    after_step = checkpointer.Checkpointer.after_step
    now = [0]

    def ticking(self, *arguments, **named):
        now[0] += 600
        after_step(self, *arguments, **named)
        self.wait()

    monkeypatch.setattr(checkpointer, "monotonic", lambda: now[0])
    monkeypatch.setattr(checkpointer.Checkpointer, "after_step", ticking)
    job.start(f"output.checkpoint_every={every}", "output.keep=9")
    assert job.saved_steps() == saved


def test_auto_keeps_saving_under_a_twentieth_of_the_time():
    assert [checkpointer.auto_interval(seconds) for seconds in (1, 45, 1000)] == [900, 900, 20_000]


@pytest.mark.parametrize(("typed", "seconds"), [("30min", 1800), ("1.5 h", 5400), ("0.25s", 0.25), ("2 Days", 172800)])
def test_times_in_a_recipe(job, tmp_path, typed, seconds):
    recipe = load_recipe(str(job.recipe), [f"output.checkpoint_every={typed}"])
    assert recipe.output.checkpoint_every == Seconds(seconds)
    (tmp_path / "again.yaml").write_text(recipe_to_yaml(recipe))
    assert load_recipe(str(tmp_path / "again.yaml"), []) == recipe


@pytest.mark.parametrize("typed", ["0", "0min", "-5", "1.5", "5 weeks", "true"])
def test_bad_intervals(job, typed):
    with pytest.raises(InputError, match="a number of steps, or a time such as 30min"):
        load_recipe(str(job.recipe), [f"output.checkpoint_every={typed}"])
