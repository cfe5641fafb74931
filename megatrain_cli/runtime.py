"""The machinery that the state, the optimizer and the engine of a run share."""

from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Self

from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.events import Report
from megatrain_cli.hardware.compiler import Compiler
from megatrain_cli.hardware.copy_engine import CopyEngine
from megatrain_cli.hardware.device import Device
from megatrain_cli.hardware.memory.disk import DiskMemory
from megatrain_cli.hardware.memory.host import HostMemory


@dataclass(frozen=True)
class Runtime:
    """One rank's device and memory, and its ways to copy between them, to compile and to reach the other ranks."""

    device: Device
    memory: HostMemory
    disk: DiskMemory | None  # where the plan puts state there
    copy_engine: CopyEngine
    compiler: Compiler
    ranks: Ranks

    @classmethod
    def open(
        cls,
        device: Device,
        disk: DiskMemory | None,
        compiler: Compiler,
        ranks: Ranks,
        report: Report,
        cleanup: ExitStack,
    ) -> Self:
        """Starts it. `cleanup` stops the threads and unpins the memory, which can still be read after that."""
        memory = cleanup.enter_context(closing(HostMemory(device, report)))
        return cls(device, memory, disk, cleanup.enter_context(closing(CopyEngine(device, memory))), compiler, ranks)
