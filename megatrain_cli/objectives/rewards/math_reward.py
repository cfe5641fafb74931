"""The `math` reward, which has math-verify compare expressions in processes of their own."""

import json
import os
import re
import signal
import subprocess
import sys
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import LifoQueue

from megatrain_cli.data.examples import PromptRow
from megatrain_cli.distributed import heartbeat
from megatrain_cli.errors import RunError, StepInterrupted
from megatrain_cli.objectives.rewards import math_worker
from megatrain_cli.objectives.rewards.builtin import AnswerReward, Comparison, Groups
from megatrain_cli.objectives.rewards.context import ScoringContext
from megatrain_cli.objectives.rewards.final_number import expected_number
from megatrain_cli.system import host

CPU_SECONDS = 5.0  # for one completion
_MOST_WORKERS = 4
# How a completion can end a worker: by its time, or by the stack or memory that it takes.
_OVER_A_LIMIT = (-signal.SIGPROF, -signal.SIGSEGV, -signal.SIGABRT)
_MARKED_UP = re.compile(r"\\boxed|\\fbox|(?<!\\)\$[^$]+\$|(?<!\\)\\[(\[]")
_TEXT_COMMAND = re.compile(r"\\(?:text\w*|mbox|mathrm|operatorname|begin|end)\s*\{[^{}]*\}|\\[a-zA-Z]+")
_PROSE = re.compile(r"[a-zA-Z]{2} +[a-zA-Z]{2}")

_Question = tuple[tuple[str, ...], str]  # a row's answers, and a completion


def marked_up(answer: str) -> str | None:
    """The answer as math-verify needs it, which would find only the 2 in a bare 2\\sqrt{3}."""
    if r"\boxed" not in answer:
        answer = answer.rpartition("####")[2]
    answer = answer.strip()
    if re.fullmatch(r"-?[\d.]+e[-+]?\d+", answer):  # a float, whose e is not Euler's
        answer = answer.replace("e", r"\times 10^{") + "}"
    is_sentence = _PROSE.search(_TEXT_COMMAND.sub("_", answer)) and expected_number(answer) is not None
    if not answer or is_sentence or _MARKED_UP.search(answer):
        return answer or None
    return rf"\boxed{{{answer}}}"


def _as_judged(completion: str) -> str:
    """A completion that is nothing but bare LaTeX is marked up as an answer is."""
    text = completion.strip()
    is_bare = re.search(r"[\\^]", text) and not re.search(r"[a-zA-Z]{2}|\n", _TEXT_COMMAND.sub("_", text))
    return (marked_up(text.removesuffix(".")) or text) if is_bare else text


class _Worker:
    """A process that starts when it is first asked, and again after it has ended."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None

    def judge(self, question: _Question) -> bool:
        for _ in range(2):  # any other end, such as one to free its caches, says nothing of the completion
            process = self._process = self._process or _start()
            assert process.stdin is not None and process.stdout is not None
            with suppress(BrokenPipeError):
                print(json.dumps(question), file=process.stdin, flush=True)
            if verdict := process.stdout.readline():
                return verdict == "1\n"
            status = process.wait()
            self.close()
            if status in _OVER_A_LIMIT:
                return False
        raise RunError(
            f"The process of the reward math ended twice, with status {status}. Check that math-verify is installed "
            "and that RAM is not short."
        )

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.communicate()
            self._process = None


def _start() -> subprocess.Popen[str]:
    # -P, so that no module beside the program hides a library. The order of sympy's sets follows the hash seed.
    command = [sys.executable, "-P", "-W", "ignore", math_worker.__file__, str(CPU_SECONDS)]
    environment = os.environ | {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)


class MathReward(AnswerReward):
    """Pays for a finished completion whose final expression equals one of the row's answers."""

    def __init__(self, column_names: list[str]) -> None:
        super().__init__("math", column_names, Comparison(marked_up, str.strip, "has nothing after its reasoning."))
        self._idle: LifoQueue[_Worker] = LifoQueue()
        for _ in range(min(_MOST_WORKERS, host.usable_cores())):
            worker = _Worker()
            weakref.finalize(self, worker.close)
            self._idle.put(worker)

    def score(self, rows: Sequence[PromptRow], groups: Groups, context: ScoringContext) -> Sequence[float]:
        answers = (tuple(sorted(map(str, self.accepted(row)))) for row in rows)
        questions = [
            None if completion.is_cut_off else (accepted, _as_judged(completion.answer))
            for accepted, group in zip(answers, groups, strict=True)
            for completion in group
        ]
        distinct = list(dict.fromkeys(filter(None, questions)))

        def judge(question: _Question) -> bool:
            if context.stop_is_asked():
                raise StepInterrupted
            worker = self._idle.get()
            try:
                return worker.judge(question)
            finally:
                self._idle.put(worker)
                heartbeat.beat()

        with ThreadPoolExecutor(self._idle.qsize(), thread_name_prefix="math") as threads:
            verdicts = dict(zip(distinct, threads.map(judge, distinct), strict=True))
        return [question is not None and verdicts[question] for question in questions]
