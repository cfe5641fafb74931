"""When the watchdog gives up, and what it says. `test_ranks_command.py` has it end real ranks."""

import json
import time
from dataclasses import asdict

import pytest
from torch.distributed import HashStore

from megatrain_cli.ranks import watchdog
from megatrain_cli.ranks.watchdog import Status, Watchdog

TIMEOUT = 1.0


class Watched(Watchdog):
    """Rank 0 of two. It notes its last words in place of ending the process."""

    last_words = None

    def _leave(self):
        self.last_words = str(self._cause(self._silent(TIMEOUT / 2)))
        self._closed.set()


@pytest.fixture
def watch(monkeypatch):
    """Gives the last words and the seconds until them, while rank 1 posts whatever `other` makes of the tick."""
    monkeypatch.setattr(watchdog, "_TICK_SECONDS", 0.02)
    monkeypatch.setattr(watchdog, "_PATIENCE", 3)

    def run(other, *, working=False):
        store, started = HashStore(), time.monotonic()
        store.set("1", json.dumps(asdict(Status())))
        own = Watched(store, 0, ["rank 0", "rank 1"], 1, print)
        own.timeout_seconds, own.what_next = TIMEOUT, "Nothing was saved."
        for tick in range(1, 3000):
            if own.last_words:
                break
            if working:
                watchdog.pulse.beat()
            store.set("1", json.dumps(asdict(other(tick))))
            time.sleep(0.01)
        own.close()
        return own.last_words, time.monotonic() - started

    return run


def test_a_silent_rank_has_the_whole_timeout(watch):
    words, seconds = watch(lambda _: Status(), working=True)
    assert seconds >= TIMEOUT and words.startswith("No word from rank 1")
    assert words.endswith("raise resources.rank_timeout. Nothing was saved.")


def test_a_download_has_longer_but_not_for_ever(watch):
    words, seconds = watch(lambda tick: Status(tick, patient=True))
    assert seconds >= 3 * TIMEOUT and words.startswith("No rank has made progress for 3 s. Check for a hung download")


def test_the_time_of_a_download_does_not_count_against_what_follows(watch):
    words, seconds = watch(lambda tick: Status(tick, patient=tick < 150))
    assert seconds >= 1.4 + TIMEOUT and words.startswith("No rank has made progress for 1 s. Check for a hung GPU")
