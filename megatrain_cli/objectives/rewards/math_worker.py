"""The program in which math-verify judges completions. It reads a line of JSON for each, and prints 1 or 0.

A completion such as 9^{9^{9^9}} keeps sympy inside one C call, where math-verify's alarm cannot interrupt it, until
memory runs out. So the kernel sets the limits here. They count CPU time, which a busy machine does not stretch.
"""

import json
import logging
import resource
import signal
import sys
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import psutil

_MOST_BYTES = 2**30
_MOST_KEPT_BYTES = 2**28  # sympy caches huge numbers too, and they must not take a later completion's room
_RELATIVE_TOLERANCE = 1e-3
_SMALL = 1e-3  # above this, agreeing to six places is the stricter test


def _with_relative_tolerance(are_equal: Callable[..., bool], first: Any, second: Any, *precisions: int) -> bool:
    """math-verify's own tolerances are absolute, so to it any two tiny numbers are equal, as 2^{-99} and 2^{-70}."""
    if not are_equal(first, second, *precisions):
        return False
    if not all(getattr(each, "is_number", False) for each in (first, second)):
        return True
    one, other = (each.doit().evalf() for each in (first, second))
    size = max(abs(one), abs(other))
    return bool(size > _SMALL or abs(one - other) <= _RELATIVE_TOLERANCE * size)


def main(seconds: float) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C reaches this process too, which has nothing to say of it
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    logging.disable()
    verdicts = sys.stdout
    sys.stdout = sys.stderr
    from math_verify import grader, parse, verify
    from sympy.core.random import seed

    grader.sympy_numeric_eq = partial(_with_relative_tolerance, grader.sympy_numeric_eq)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _, allowed = resource.getrlimit(resource.RLIMIT_DATA)
    if allowed == resource.RLIM_INFINITY or allowed > _MOST_BYTES:
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, allowed))
    read = lru_cache(64)(partial(parse, parsing_timeout=None))
    verify(read("$x^2$"), read(r"$\frac{1}{x}$ or 1/2"), timeout_seconds=None)  # what it loads is on no one's time
    for line in sys.stdin:
        answers, completion = json.loads(line)
        seed(0)  # sympy compares some expressions at random points
        signal.setitimer(signal.ITIMER_PROF, seconds)
        is_right = any(verify(read(answer), read(completion), timeout_seconds=None) for answer in answers)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(int(is_right), file=verdicts, flush=True)
        if psutil.Process().memory_info().rss > _MOST_KEPT_BYTES:
            return


if __name__ == "__main__":
    main(float(sys.argv[1]))
