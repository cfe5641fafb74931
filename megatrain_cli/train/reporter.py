"""What stands between a run and its display, which only rank 0 has."""

from queue import SimpleQueue

from megatrain_cli.distributed import heartbeat
from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.events import Event, Notice, Report, StepFinished, TrainingStarted


class Reporter:
    """A `Report` that gathers every rank's warnings for rank 0, and shows a run that plans again as one run."""

    def __init__(self, display: Report, ranks: Ranks) -> None:
        self._display = display
        self._ranks = ranks
        self._waiting: SimpleQueue[str] = SimpleQueue()
        self._shown: set[str] = set()
        self._has_started = False
        self.has_stepped = False

    def __call__(self, event: Event) -> None:
        heartbeat.beat()
        if isinstance(event, Notice) and event.warning:
            self._waiting.put(event.text)
        elif isinstance(event, StepFinished):
            self.has_stepped = True
        elif isinstance(event, TrainingStarted):
            if self._has_started:
                return
            self._has_started = True
        if self._ranks.is_rank_zero:
            self._display(event)

    def pass_on(self) -> None:
        """Shows the other ranks' new warnings. All ranks call this together."""
        warnings = [self._waiting.get() for _ in range(self._waiting.qsize())]
        for rank, texts in enumerate(self._ranks.main.gather(warnings)):
            for text in texts:
                if rank and self._ranks.is_rank_zero and text not in self._shown:
                    self._display(Notice(f"On {self._ranks.names[rank]}: {text}", warning=True))
                self._shown.add(text)
