"""The trial of the kernel that updates compact state."""

from collections.abc import Collection
from dataclasses import dataclass

import torch

from megatrain_cli.core.capabilities import Capabilities, Kernel
from megatrain_cli.core.layout import ALIGNMENT, lay_out
from megatrain_cli.core.state_format import FORMATS
from megatrain_cli.hardware.compiler import Compiler
from megatrain_cli.hardware.device import Device
from megatrain_cli.optim import apply_rule
from megatrain_cli.optim.rules.compact import decode_moments
from megatrain_cli.probes.kernels.trial import Draws, Results, Trial
from megatrain_cli.recipe.schema import OptimizerSettings
from megatrain_cli.state.unit_state import DeviceState

_GROUPS = 1001  # so that the last program has a short share
# The first is far below a weight's last bit, so that the random draws alone decide which weights move.
_RATES = (1e-8, 1e-3, 1e-3)


@dataclass(frozen=True)
class CompactUpdateTrial(Trial):
    def by_kernel(self, device: Device, capabilities: Capabilities) -> Results:
        return _take_steps(device, capabilities.kernels)

    def by_twin(self, device: Device) -> Results:
        return _take_steps(device, ())


def _take_steps(device: Device, kernels: Collection[Kernel]) -> Results:
    draws = Draws(device)
    size = _GROUPS * ALIGNMENT
    state = DeviceState(
        lay_out("trial", [(("matrix",), (_GROUPS, ALIGNMENT))]), torch.bfloat16, device, FORMATS["compact"]
    )
    state.write(0, draws.normal(size, deviation=0.02).cpu().numpy())
    eager = Compiler(device, False, lambda _: None)
    settings = OptimizerSettings(weight_decay=10.0)  # so much that it shows beside the steps
    results = {}
    for step, rate in enumerate(_RATES, 1):
        before = state.read(0, size)
        hyper = apply_rule.hyperparameters(settings, step, rate, gradient_scale=0.5)
        apply_rule.on_device(state, draws.normal(size, dtype=torch.bfloat16), hyper, eager, kernels)
        device.synchronize()  # another stream reads the weights
        results[f"change in step {step}"] = torch.from_numpy(state.read(0, size) - before)
    planes = tuple(state.moments[plane].tensor for plane in state.state_format.matrices.moments)
    return results | dict(zip(("first moment", "second moment"), decode_moments(planes), strict=True))
