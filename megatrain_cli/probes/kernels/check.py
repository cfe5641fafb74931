"""Compares each fast kernel that a run will use with its twin, and has the twin replace one that fails.

The trials make the run's own calls, so Triton's kernels are compiled and tuned here, and not in a step.
"""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from megatrain_cli.core.capabilities import Capabilities, Kernel
from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.errors import RunError, one_line
from megatrain_cli.events import Notice, Progress, Report
from megatrain_cli.hardware.device import Device, replace_kernel
from megatrain_cli.models import hf_patches
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.probes.kernels.attention import attention_trials
from megatrain_cli.probes.kernels.calls import AttentionCall, ConvolutionCall, ExpertsCall, RecurrenceCall, find_calls
from megatrain_cli.probes.kernels.decoding import decoding_trials
from megatrain_cli.probes.kernels.fp8 import fp8_trials
from megatrain_cli.probes.kernels.fp8_experts import fp8_experts_trials
from megatrain_cli.probes.kernels.matmuls import experts_trials, mixed_matmul_trials
from megatrain_cli.probes.kernels.recurrent import convolution_trials, recurrence_trials
from megatrain_cli.probes.kernels.trial import Trial, Use, disagreement
from megatrain_cli.probes.kernels.update import CompactUpdateTrial
from megatrain_cli.probes.kernels.verdicts import Verdicts, is_noted, note, noting_an_abort

# These prepare for seconds, and the run could not reuse that. So a trial that has passed is not repeated.
_CHECKED_ONCE = (Kernel.CUDNN_ATTENTION, Kernel.FLEX_ATTENTION)
_TASK = "Checking the GPU"
_SLOW_SECONDS = 10.0
_CHANNELS = 1024
_NO_CAP = 2**62


def check_kernels(model: StreamedModel, use: Use, device: Device, room: int, ranks: Ranks, report: Report) -> None:
    """Leaves in `device.features` the kernels that pass on every rank. It takes at most `room` bytes of the device."""
    if device.memory is not None:
        device.memory.cap(max(room, 0))
    check = _Check(model, use, device, report)
    with _explaining_a_long_wait(report):
        # In their order, since what cuDNN and flex attention are given depends on whether there is flash attention.
        for kernel in Kernel:
            faults = ranks.main.together(partial(check.fault_of, kernel))
            for name, fault in zip(ranks.names, faults, strict=True):
                if fault is not None:
                    where = f"on {name}, " if len(faults) > 1 else ""
                    text = f"The fast kernel for {kernel} failed its check: {where}{fault}."
                    report(Notice(f"{text} Its plain twin takes its place, which is slower.", warning=True))
                    replace_kernel(device.torch, kernel)
                    gc.collect()  # a failure's frames hold its tensors
                    break
    report(Progress(_TASK, check.kernels_done, check.kernels_done, unit="kernels"))
    if device.memory is not None:
        torch._C._cuda_clearCublasWorkspaces()
        device.free_cache()
        device.memory.cap(_NO_CAP)
        torch.cuda.reset_peak_memory_stats()


@contextmanager
def _explaining_a_long_wait(report: Report) -> Iterator[None]:
    """Says why the check is slow, once it is. That depends on the GPU and Triton's cache, so it is not foreseen."""
    notice = Notice("The GPU's kernels are being compiled and tuned. That may take minutes, but later runs reuse them.")
    timer = threading.Timer(_SLOW_SECONDS, report, [notice])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


class _Check:
    """One rank's part."""

    def __init__(self, model: StreamedModel, use: Use, device: Device, report: Report) -> None:
        self._model = model
        self._use = use
        self._device = device
        self._report = report
        self._verdicts = Verdicts(device)
        self.kernels_done = 0
        self._calls = []
        plainly = use.decoding and model.execution.attention != hf_patches.BACKEND
        self._uses_our_mixers = not plainly and any(model.layout.carried_sizes)
        try:
            self._calls = find_calls(model, device.torch, use.dtype, decoding=plainly)
        except Exception as error:  # the model's own code, on weights that no run would give it
            report(Notice(f"This model's kernels could not be checked ({one_line(error)}).", warning=True))
        device.synchronize()

    def fault_of(self, kernel: Kernel) -> str | None:
        """What is wrong with the kernel, if the run would use it."""
        capabilities = Capabilities.resolve(self._device.features, self._model.layout, self._use.dtype.itemsize)
        trials = list(dict.fromkeys(self._trials(kernel, capabilities)))
        if not trials:
            return None
        remaining = list(Kernel)[list(Kernel).index(kernel) :]
        used = [each for each in remaining if any(self._trials(each, capabilities))]
        progress = Progress(_TASK, self.kernels_done, self.kernels_done + len(used), unit="kernels")
        self.kernels_done += 1
        for trial in trials:
            if is_noted(crashed := self._verdicts.crashed(kernel, trial)):
                return f"it crashed in an earlier run (to try it again, delete {crashed})"
        for trial in trials:
            if is_noted(self._verdicts.passed(kernel, trial)):
                continue
            self._report(progress)  # for every trial, so that a log and the ranks' watchdog see signs of life
            with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
                if (fault := self._try(kernel, trial, capabilities)) is not None:
                    return fault
        return None

    def _trials(self, kernel: Kernel, capabilities: Capabilities) -> Iterator[Trial]:
        if kernel not in capabilities.kernels:
            return
        use = self._use
        if kernel is Kernel.MIXED_MATMUL and not use.decoding:
            yield from mixed_matmul_trials(self._model)
        if kernel is Kernel.FP8_MATMUL:
            yield from fp8_trials(self._model.layout)
        if kernel is Kernel.COMPACT_UPDATE and use.compact_state:
            yield CompactUpdateTrial()
        if use.decodes and self._uses_our_mixers:  # a convolution without SiLU is not among the calls
            yield from decoding_trials(kernel, ConvolutionCall(_CHANNELS, 3, 1, use.dtype, 0, _CHANNELS), use)
        for call in self._calls:
            if use.decodes:
                yield from decoding_trials(kernel, call, use)
            if isinstance(call, AttentionCall) and not self._model.execution.reference:
                yield from attention_trials(kernel, call, use, capabilities)
            elif isinstance(call, ConvolutionCall) and kernel is Kernel.CONVOLUTION:
                yield from convolution_trials(call, use)
            elif isinstance(call, RecurrenceCall) and kernel is call.kernel and not use.decoding:
                yield from recurrence_trials(call, use)
            elif isinstance(call, ExpertsCall) and kernel is Kernel.EXPERTS:
                yield from experts_trials(call, use)
                if self._model.execution.fp8:
                    yield from fp8_experts_trials(call, use)

    def _try(self, kernel: Kernel, trial: Trial, capabilities: Capabilities) -> str | None:
        """The kernel's fault in one trial. A lack of memory is none, nor is a failure of the twin."""
        try:
            expected = trial.by_twin(self._device)
            self._device.synchronize()
        except Exception as error:
            self._device.synchronize()  # raises if the GPU is lost
            self._warn_of_no_verdict(kernel, trial, error)
            return None
        self._device.free_cache()  # a kernel's code is loaded outside torch's allocator, which may hold a whole card
        try:
            with noting_an_abort(self._verdicts.crashed(kernel, trial)):
                fault = disagreement(trial.by_kernel(self._device, capabilities), expected)
        except torch.OutOfMemoryError as error:
            self._warn_of_no_verdict(kernel, trial, error)
            return None
        except Exception as error:
            cause = error.__cause__ if isinstance(error, RunError) and error.__cause__ else error
            self._stop_if_the_gpu_is_lost(kernel, trial)
            return f"it does not run ({one_line(cause)})"
        if fault is None and kernel in _CHECKED_ONCE:
            note(self._verdicts.passed(kernel, trial), repr(trial))
        return fault

    def _warn_of_no_verdict(self, kernel: Kernel, trial: Trial, error: Exception) -> None:
        lacks_memory = isinstance(error, torch.OutOfMemoryError)
        if not (lacks_memory and trial.is_optional):
            reason = "too little GPU memory" if lacks_memory else one_line(error)
            self._report(Notice(f"The fast kernel for {kernel} could not be checked in full ({reason}).", warning=True))

    def _stop_if_the_gpu_is_lost(self, kernel: Kernel, trial: Trial) -> None:
        """After a fault such as an illegal memory access, CUDA refuses every call of the process."""
        try:
            self._device.synchronize()
        except RuntimeError as error:
            crashed = self._verdicts.crashed(kernel, trial)
            note(crashed, str(error))
            fix = "Run the command again, and its plain twin will take its place."
            if not is_noted(crashed):
                fix = (
                    f"That cannot be noted in {crashed.parent}. Set MEGATRAIN_CACHE to a folder that you can write "
                    "to, and run the command twice more: the second time, its plain twin will take its place."
                )
            reason = str(error).strip().partition("\n")[0]
            raise RunError(f"The fast kernel for {kernel} crashed the GPU in its check ({reason}). {fix}") from error
