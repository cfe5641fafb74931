"""Rewards that are functions in the user's own files."""

import ast
import asyncio
import atexit
import importlib.util
import inspect
import math
import re
import sys
import traceback
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from decimal import Decimal
from functools import cache, partial
from numbers import Real
from pathlib import Path
from types import ModuleType
from typing import ClassVar, NamedTuple

import xxhash

from megatrain_cli.data.examples import PromptRow
from megatrain_cli.data.records import shorten
from megatrain_cli.errors import InputError, RunError, StepInterrupted, one_line
from megatrain_cli.objectives.rewards.builtin import REWARDS_KEY, CompletionText, Groups, describe_columns
from megatrain_cli.objectives.rewards.context import ScoringContext, plain
from megatrain_cli.quantities import counted

_TEXTS = ("prompts", "completions")
OF_TRL = ("completion_ids", "trainer_state", "log_metric", "log_extra")
# What Python says to `completion[0]["content"]` and its like, where the completion is text.
_TEXT_AS_MESSAGES = re.compile("string indices must be|string index out of range|'str' object has no attribute 'get'")


def import_file(path: Path) -> ModuleType:
    """Runs a reward's file, which may import the modules beside it."""
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(
            f"{REWARDS_KEY}: {path} cannot be read: {error.strerror}. Check the path and its permissions."
        ) from None
    # Last, so that no file of the user's takes the place of a library that the run imports later.
    sys.path.append(str(path.parent))
    importlib.invalidate_caches()
    # Under its own name where that is free, since a process that it starts imports it by name.
    name = path.stem if _origin(path.stem) == str(path) else f"reward_{xxhash.xxh3_64_hexdigest(bytes(path))}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module  # dataclasses and pickle look for it there
    try:
        tree = ast.parse(source, path)
        _check_siblings(tree, path)
        # The usual loader trusts a cache that misses an edit within the same second.
        exec(compile(tree, path, "exec", dont_inherit=True), vars(module))
    except (InputError, KeyboardInterrupt):
        raise
    except BaseException as error:
        fix = "Install what it imports, or repair it" if isinstance(error, ImportError) else "Repair it"
        raise InputError(f"{REWARDS_KEY}: importing {path} raised {_describe_error(error, module)}\n{fix}.") from error
    return module


def _origin(module: str) -> str | None:
    """Where `import module` would take it from."""
    with suppress(ValueError):  # imported already, and not from a file
        if module.isidentifier() and (spec := importlib.util.find_spec(module)):
            return spec.origin
    return None


def _check_siblings(tree: ast.Module, path: Path) -> None:
    """Refuses a file that would silently get another module for one beside it, such as another reward's `utils`."""
    nodes = list(ast.walk(tree))
    imported = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    imported += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
    for name in (each.partition(".")[0] for each in imported):
        for sibling in (path.parent / name / "__init__.py", path.parent / f"{name}.py"):
            if sibling != path and sibling.is_file() and (origin := _origin(name)) != str(sibling):
                raise InputError(
                    f"{REWARDS_KEY}: {path} imports `{name}`, which would not be {sibling}, "
                    f"because another module has that name ({origin}). Rename yours."
                )


def _describe_error(error: BaseException, module: ModuleType) -> str:
    """The exception, with the last line that it passed in the user's file."""
    path = module.__file__
    lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == path]
    return one_line(error) + (f" ({path}, line {lines[-1]})" if lines else "")


class _Failure(NamedTuple):
    """A call that failed as a whole, so that its row is still to be found."""

    problem: str
    fix: str
    error: BaseException | None = None


Scored = list[tuple[PromptRow, CompletionText]]  # each completion, with its row
Outcome = list[object] | _Failure


def _with_rows(rows: Sequence[PromptRow], groups: Groups) -> Scored:
    return [(row, completion) for row, group in zip(rows, groups, strict=True) for completion in group]


def await_together(calls: Sequence[Awaitable[Outcome]]) -> list[Outcome]:
    async def gather() -> list[Outcome]:
        return await asyncio.gather(*calls)

    return _event_loop().run_until_complete(gather()) if calls else []


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the whole run, since a function's clients and semaphores are bound to the loop that first ran them."""
    loop = asyncio.new_event_loop()
    atexit.register(loop.close)
    return loop


class FunctionReward:
    """Calls a user's function once for a round's completions, as text, and checks what it returns."""

    given: ClassVar[tuple[str, ...]] = _TEXTS  # the arguments that are no columns

    def __init__(self, module: ModuleType, name: str, column_names: list[str]) -> None:
        self.name = name
        self._module = module
        function: object = getattr(module, name, None)
        if not callable(function):
            functions = inspect.getmembers(module, inspect.isfunction)
            defined = ", ".join(key for key, value in functions if value.__module__ == module.__name__)
            fix = f"Name one that it has: {defined}" if defined else f"Add `def {name}(completions, **columns)` to it"
            raise InputError(f"{REWARDS_KEY}: {module.__file__} has no function `{name}`. {fix}.")
        self._function = function
        self._is_trl_style = self.given != _TEXTS
        self._as_trl = f"If it was written for TRL, list it as {{function: {module.__file__}:{name}, style: trl}}"
        self.is_async = _is_async(function)
        self._arguments = self._choose_arguments(column_names)

    def _choose_arguments(self, column_names: list[str]) -> list[str]:
        """The keyword arguments to call it with."""
        subject = f"{REWARDS_KEY}: `{self.name}` in {self._module.__file__}"
        if self.is_async and not self._is_trl_style:
            raise InputError(f"{subject} is async. {self._as_trl}. Or call it from a plain function, with asyncio.run.")
        for name in _TEXTS:
            if name in column_names:
                raise InputError(
                    f"{subject} is given the step's {name} as `{name}`, and the data has a column of that name too. "
                    "Rename or remove that column."
                )
        try:
            signature = inspect.signature(self._function)
            takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
            taken = [name for name in (*self.given, *column_names) if takes_all or name in signature.parameters]
            signature.bind(**dict.fromkeys(taken if self._is_trl_style else ["completions", *taken]))
        except (TypeError, ValueError) as error:
            takes = "It must take `completions` by keyword, and may take `prompts` and any column"
            if self._is_trl_style:
                takes = f"It may take {', '.join(self.given)} and any column, by keyword"
            elif any(name in str(error) for name in OF_TRL):
                takes = f"{self._as_trl}. {takes}"
            raise InputError(
                f"{subject} cannot be called: {error}. {takes}. {describe_columns(column_names)}. Rename any other "
                "parameter, or give it a default."
            ) from None
        return taken

    def score(self, rows: Sequence[PromptRow], groups: Groups, context: ScoringContext) -> Sequence[float]:
        return self.scores_of(self._call(rows, groups, context), rows, groups, context)

    def scores_of(
        self, outcome: Outcome, rows: Sequence[PromptRow], groups: Groups, context: ScoringContext
    ) -> Sequence[float]:
        if isinstance(outcome, _Failure):
            raise self._blame(outcome, rows, groups, context) from outcome.error
        scored = zip(outcome, _with_rows(rows, groups), strict=True)
        return [self._number(plain(value), row, completion.text) for value, (row, completion) in scored]

    def _call(self, rows: Sequence[PromptRow], groups: Groups, context: ScoringContext) -> Outcome:
        if self.is_async:
            return await_together([self.call_async(rows, groups, context)])[0]
        scored = _with_rows(rows, groups)
        arguments = self._arguments_for(scored, context)
        try:
            return self._checked(self._function(**arguments), len(scored))
        except BaseException as error:
            return self._failure(error, scored)

    async def call_async(self, rows: Sequence[PromptRow], groups: Groups, context: ScoringContext) -> Outcome:
        scored = _with_rows(rows, groups)
        arguments = self._arguments_for(scored, context)
        try:
            return self._checked(await self._function(**arguments), len(scored))
        except BaseException as error:
            return self._failure(error, scored)

    def _arguments_for(self, scored: Scored, context: ScoringContext) -> dict[str, object]:
        makers = self._makers(scored, context)
        return {
            name: makers[name]() if name in makers else [deepcopy(row.columns.get(name)) for row, _ in scored]
            for name in self._arguments
        }

    def _makers(self, scored: Scored, context: ScoringContext) -> dict[str, Callable[[], object]]:
        """What makes each of `given`."""
        return {
            "prompts": lambda: [row.prompt for row, _ in scored],
            "completions": lambda: [completion.text for _, completion in scored],
        }

    def _as_list(self, result: object) -> object:
        return result

    def _checked(self, result: object, count: int) -> Outcome:
        result = self._as_list(plain(result))
        if isinstance(result, list | tuple) and len(result) == count:
            return list(result)
        found = counted(len(result), "value") if isinstance(result, list | tuple) else _describe_value(result)
        problem = f"returned {found} for {counted(count, 'completion')}"
        return _Failure(problem, "Return a list with one number a completion")

    def _failure(self, error: BaseException, scored: Scored) -> _Failure:
        if isinstance(error, KeyboardInterrupt):
            raise error
        fix = "Repair the function or the row"
        takes_text_for_messages = _TEXT_AS_MESSAGES.search(one_line(error))
        if not self._is_trl_style:
            if takes_text_for_messages:
                fix = f"It gets prompts and completions as text, and not as messages. {self._as_trl}. Or repair it"
            elif isinstance(error, KeyError) and any(name in error.args for name in OF_TRL):
                fix = f"{self._as_trl}. Or repair it"
        elif takes_text_for_messages and any(row.messages is None for row, _ in scored):
            fix = "As in TRL, a prompt that is text gives text. For messages, set data.prompt_style=chat. Or repair it"
        return _Failure(f"raised {_describe_error(error, self._module)}", fix, error)

    def _blame(self, failure: _Failure, rows: Sequence[PromptRow], groups: Groups, context: ScoringContext) -> RunError:
        """Calls the function again a row at a time, to find one that fails in the same way."""
        for row, group in zip(rows, groups, strict=True):
            if context.stop_is_asked():
                raise StepInterrupted
            alone = failure if len(rows) == 1 else self._call([row], [group], context)
            if isinstance(alone, _Failure) and type(alone.error) is type(failure.error):
                return RunError(f"{row.place}: the reward {self.name} {alone.problem}.\n{alone.fix}.")
        return RunError(
            f"The reward {self.name} {failure.problem}.\nNo row fails that way alone; the step's first is "
            f"{rows[0].place}. {failure.fix}."
        )

    def _number(self, value: object, row: PromptRow, completion: str) -> float:
        try:
            if isinstance(value, Real | Decimal) and math.isfinite(value):
                return float(value)
        except (OverflowError, ValueError):
            value = math.inf
        hint = f" {self._as_trl}, which lets None abstain." if value is None else ""
        raise RunError(
            f"{row.place}: the reward {self.name} returned {_describe_value(value)} for the completion "
            f"{shorten(completion)!r}.\nReturn a finite number for every completion, such as 0 where it cannot judge."
            f"{hint}"
        )


def _describe_value(value: object) -> str:
    if value is None or isinstance(value, float | Decimal):
        return str(value)
    return f"the text {shorten(value)!r}" if isinstance(value, str) else f"a value of type {type(value).__name__}"


def _is_async(function: Callable[..., object]) -> bool:
    while isinstance(function, partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
