"""Rank 0 alone has a display. It also shows the warnings that only other ranks have."""

from queue import SimpleQueue

from megatrain_cli.distributed import heartbeat
from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.events import Event, Notice, Report


class RankNotices:
    """A `Report` that gathers every rank's warnings for rank 0."""

    def __init__(self, display: Report, ranks: Ranks) -> None:
        self._display = display
        self._ranks = ranks
        self._waiting: SimpleQueue[str] = SimpleQueue()
        self._shown: set[str] = set()

    def __call__(self, event: Event) -> None:
        heartbeat.beat()
        if isinstance(event, Notice) and event.warning:
            self._waiting.put(event.text)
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
