"""Which sequences run, in which places and with which pages. Nothing here touches the device."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.plan.generation.paged import PagedBatch

Prompts = Sequence[NDArray[np.int32]]

# Reading prompts holds up every running sequence for a pass, so it waits until this share of the places can be filled.
_WORTH_A_PASS = 1 / 8
# A group waits until all of it has room, unless this share of the places, and at least so many, would be idle
# meanwhile. Then it starts in parts, for each of which its prompt is read.
_MOST_IDLE = 1 / 4
_SMALLEST_PART = 16


@dataclass(eq=False)
class Group:
    """Sequences with one prompt, which is read once. They share the pages that it fills."""

    prompt: NDArray[np.int32]
    shared_pages: list[int]
    members: list["RunningSequence"] = field(default_factory=list)  # those that are running


@dataclass(eq=False)
class RunningSequence:
    """A sequence that has a place, and every page that it could need, so that it never has to wait again."""

    number: int  # of its prompt
    group: Group
    place: int
    own_pages: list[int]
    queued: int = 0  # the tokens that the device has been asked for
    tokens: list[int] = field(default_factory=list)  # those of them that have come back

    @property
    def position(self) -> int:
        """Of the latest token that was asked for."""
        return len(self.group.prompt) + self.queued - 1


class Scheduler:
    """Starts the prompts in order, as places and pages come free."""

    def __init__(self, prompts: Prompts, batch: PagedBatch, max_new_tokens: int, stop_ids: Container[int]) -> None:
        self._prompts = prompts
        self._batch = batch
        self._max_new_tokens = max_new_tokens
        self._stop_ids = stop_ids
        self._free_places = list(range(batch.sequences))
        self._free_pages = list(range(batch.pages))
        self._started = 0
        self._next_sizes: dict[int, int] = {}  # of the waiting groups that have been looked at, by their first prompt
        self._is_filling = True  # the latest pass took all the prompts that it could hold
        self._finished: dict[int, list[int]] = {}
        self._handed_over = 0
        self.running: dict[int, RunningSequence] = {}
        self.tokens_left = len(prompts) * max_new_tokens  # at the most

    @property
    def is_done(self) -> bool:
        return self._handed_over == len(self._prompts)

    def admit(self) -> list[Group]:
        """Starts the groups whose prompts the next pass is to read, if any."""
        sizes: list[int] = []
        places = len(self._free_places)
        pages = len(self._free_pages)
        first = self._started
        tokens = 0
        is_full = False
        while first < len(self._prompts):
            length = len(self._prompts[first])
            shared, own = self._pages_for(length)
            whole = self._size_of_group(first)
            size = min(whole, places, (pages - shared) // own)
            if size < min(whole, max(_SMALLEST_PART, _MOST_IDLE * self._batch.sequences)):
                break
            if is_full := bool(sizes) and tokens + length > self._batch.pass_tokens:
                break
            sizes.append(size)
            places -= size
            pages -= shared + size * own
            first += size
            tokens += length
            if size < whole:
                break
        is_worth_it = sum(sizes) >= _WORTH_A_PASS * len(self.running) or first == len(self._prompts)
        if not (is_worth_it or is_full or self._is_filling):
            return []
        self._is_filling = is_full
        return [self._start(size) for size in sizes]

    def _pages_for(self, prompt: int) -> tuple[int, int]:
        """The pages that a group shares, and those of each of its sequences."""
        shared = prompt // self._batch.page_size
        return shared, self._batch.pages_for(prompt + self._max_new_tokens) - shared

    def _size_of_group(self, first: int) -> int:
        """The equal prompts from this one on, as far as the whole cache could hold them together."""
        if first not in self._next_sizes:
            prompt = self._prompts[first]
            shared, own = self._pages_for(len(prompt))
            most = min(self._batch.sequences, (self._batch.pages - shared) // own, len(self._prompts) - first)
            assert most > 0, "the plan has room for the longest prompt"
            unequal = (size for size in range(1, most) if not np.array_equal(self._prompts[first + size], prompt))
            self._next_sizes[first] = next(unequal, most)
        return self._next_sizes[first]

    def _start(self, size: int) -> Group:
        del self._next_sizes[self._started]
        prompt = self._prompts[self._started]
        shared, own = self._pages_for(len(prompt))
        group = Group(prompt, self._take_pages(shared))
        for number in range(self._started, self._started + size):
            self.running[number] = RunningSequence(number, group, self._free_places.pop(), self._take_pages(own))
            group.members.append(self.running[number])
        self._started += size
        return group

    def _take_pages(self, count: int) -> list[int]:
        return [self._free_pages.pop() for _ in range(count)]

    def wanting_tokens(self) -> list[RunningSequence]:
        return [sequence for sequence in self.running.values() if sequence.queued < self._max_new_tokens]

    def is_running(self, sequence: RunningSequence) -> bool:
        """Tokens come back a step late, so one more may have been made for a sequence that has stopped."""
        return sequence.number in self.running

    def add_token(self, sequence: RunningSequence, token: int) -> None:
        sequence.tokens.append(token)
        self.tokens_left -= 1
        if token not in self._stop_ids and len(sequence.tokens) < self._max_new_tokens:
            return
        self.tokens_left -= self._max_new_tokens - len(sequence.tokens)
        self._finished[sequence.number] = self.running.pop(sequence.number).tokens
        self._free_places.append(sequence.place)
        self._free_pages += reversed(sequence.own_pages)  # those that were written to are taken first
        sequence.group.members.remove(sequence)
        if not sequence.group.members:
            self._free_pages += sequence.group.shared_pages

    def take_finished(self) -> Iterator[list[int]]:
        """The completions that are next in the prompts' order."""
        while self._handed_over in self._finished:
            self._handed_over += 1
            yield self._finished.pop(self._handed_over - 1)
