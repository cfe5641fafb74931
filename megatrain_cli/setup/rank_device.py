"""Gives a rank its GPU and its share of the cores, and connects it to the other ranks' GPUs."""

import os

import torch

from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.events import Notice, Report
from megatrain_cli.hardware.device import Device, open_device
from megatrain_cli.probes.rates import measure_exchange
from megatrain_cli.system import host


def open_rank_device(requested: str, ranks: Ranks, report: Report) -> Device:
    device, why_no_gpu = open_device(requested, local_rank=ranks.local_rank)
    if why_no_gpu is not None:
        report(Notice(f"Training on the CPU: {why_no_gpu}."))
    ranks.open_device_groups(device.memory.uuid if device.memory else None)
    if ranks.sharing_the_gpu > 1:
        text = f"{ranks.sharing_the_gpu} ranks share one GPU, over Gloo, which is slower than one rank."
        report(Notice(f"{text} Start one for each GPU, with resources.device=auto.", warning=True))
    if ranks.topology.per_machine > 1:
        allowed = set().union(*ranks.by_machine(os.sched_getaffinity(0))[ranks.machine])
        cores = max(1, host.usable_cores(allowed) // ranks.topology.per_machine)
        device.take_cores(cores)
        if not device.is_gpu:  # torchrun leaves each rank one thread
            torch.set_num_threads(cores)
    if ranks.groups.everyone is not None:
        ranks.rates = measure_exchange(ranks, device)
        device.free_cache()
    return device
