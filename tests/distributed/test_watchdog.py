"""When the watchdog gives up, and what it says. `test_ranks_command.py` has it end real ranks."""

import json
from dataclasses import asdict
from unittest import mock

import pytest
from torch.distributed import HashStore

from megatrain_cli.core.topology import Topology
from megatrain_cli.distributed import watchdog
from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.distributed.watchdog import Status, Watchdog

TIMEOUT = 1.0
TICK = 1 / 128  # sums of it are exact


class Watched(Watchdog):
    """Rank 0 of two. It notes its last words in place of ending the process."""

    last_words = None

    def _leave(self):
        self.last_words = str(self._cause(self._silent(TIMEOUT / 2)))


@pytest.fixture
def watch(monkeypatch):
    """Gives the last words and the seconds until them, while rank 1 posts whatever `other` makes of the tick.

    The watchdog's two threads take turns in this one, and no real time passes.
    """
    monkeypatch.setattr(watchdog, "_TICK_SECONDS", TICK)
    monkeypatch.setattr(watchdog, "_PATIENCE", 3)

    def run(other, *, working=False):
        store = HashStore()
        with mock.patch("threading.Thread"):
            watched = Watched(store, Ranks(Topology(1, 2), 0, ["rank 0", "rank 1"]), print)
        watched.timeout_seconds = TIMEOUT
        watched.what_next = "Nothing was saved."
        for tick in range(1, 1000):
            if working:
                watchdog.heartbeat.beat()
            store.set("1", json.dumps(asdict(other(tick))))
            # Posting ends at its first wait, and judging at its second.
            watched._closed = mock.Mock(**{"wait.side_effect": [True, False, True]})
            watched._post()
            watched._judge()
            if watched.last_words:
                break
        return watched.last_words, tick * TICK

    return run


def test_a_silent_rank_has_the_whole_timeout(watch):
    words, seconds = watch(lambda _: Status(), working=True)
    assert seconds == pytest.approx(TIMEOUT, abs=2 * TICK) and words.startswith("No word from rank 1")
    assert words.endswith("raise resources.rank_timeout. Nothing was saved.")


def test_a_download_has_longer_but_not_for_ever(watch):
    words, seconds = watch(lambda tick: Status(tick, patient=True))
    assert seconds == pytest.approx(3 * TIMEOUT, abs=2 * TICK)
    assert words.startswith("No rank has made progress for 3 s. Check for a hung download")


def test_the_time_of_a_download_does_not_count_against_what_follows(watch):
    words, seconds = watch(lambda tick: Status(tick, patient=tick < 150))
    assert seconds == pytest.approx(150 * TICK + TIMEOUT, abs=2 * TICK)
    assert words.startswith("No rank has made progress for 1 s. Check for a hung GPU")
