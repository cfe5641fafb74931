"""A CPU that claims to have fast kernels, and faults to plant in them. `patch` is a pytest.MonkeyPatch."""

import faulthandler
import resource
import signal
from dataclasses import replace

import torch

from megatrain_cli.commands import generate
from megatrain_cli.core.capabilities import Kernel
from megatrain_cli.hardware import device
from megatrain_cli.models.ops.recurrent import fla_kernels, rules
from megatrain_cli.setup import kernel_check

CPU = torch.device("cpu")


def claim(patch, *kernels):
    """From the check on. The self-check comes before it, and takes the CPU for what it is."""
    widest = 256 if Kernel.FLASH_ATTENTION in kernels else 0
    features = replace(device.features_of(CPU), widest_flash_head=widest, kernels=frozenset(kernels))
    check_within = kernel_check.check_within

    def claiming(*arguments):
        patch.setitem(device._FEATURES, CPU, features)
        return check_within(*arguments)

    for module in (kernel_check, generate):
        patch.setattr(module, "check_within", claiming)


def twin_of_delta_rule(*arguments):
    *inputs, documents, state = arguments
    return rules.delta_rule(*inputs, replace(documents, kernels=frozenset()), state)


def wrong_gradient(rule, query, key, *others):
    return rule(query, 1.1 * key - 0.1 * key.detach(), *others)


def plant(patch, fault, rule=twin_of_delta_rule):
    """The delta rule's kernel becomes `fault`, which gets a sound rule and then the arguments."""
    patch.setattr(fla_kernels, "delta_rule", lambda *arguments: fault(rule, *arguments))


def crash(patch):
    """As on a GPU, every later wait for the device fails too."""

    def fail(*_):
        patch.setattr(device.Device, "synchronize", fail)
        raise RuntimeError("CUDA error: an illegal memory access was encountered\nFor debugging consider...")

    plant(patch, fail)


def die(patch, name):
    """The kernel ends the process by a signal."""
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    plant(patch, lambda *_: signal.raise_signal(signal.Signals[name]))
