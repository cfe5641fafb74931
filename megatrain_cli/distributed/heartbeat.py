"""A count that moves whenever this process gets any work done. From it, a slow run can be told from a hung one."""

from itertools import count

_counter = count(1)
_latest = 0


def beat() -> None:
    global _latest
    _latest = next(_counter)


def beats() -> int:
    return _latest
