"""Holds each unit's state still while a checkpoint reads it, so that the next step can run meanwhile."""

import threading
from dataclasses import dataclass, field

from megatrain_cli.core.layout import Unit
from megatrain_cli.optim.host_updates import Update


@dataclass
class StateLock:
    """A reader's hold on a unit. The unit's next update waits until `released` is set."""

    unit: Unit
    updates: list[Update] = field(default_factory=list)  # of the step before, one for each of its shards
    released: threading.Event = field(default_factory=threading.Event)

    def wait(self) -> None:
        """Waits until the state is that of the step after which it was locked."""
        for update in self.updates:
            update.wait()
