"""Rewards that are functions in the user's own files."""

import ast
import importlib.util
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from decimal import Decimal
from numbers import Real
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import xxhash

from megatrain_cli.data.examples import PromptRow
from megatrain_cli.data.records import shorten
from megatrain_cli.errors import InputError, RunError, one_line
from megatrain_cli.objectives.rewards.builtin import REWARDS_KEY, Groups, describe_columns
from megatrain_cli.quantities import counted

_ALWAYS_GIVEN = ("prompts", "completions")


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


class FunctionReward:
    """Calls a user's function once for a step's completions, and checks what it returns."""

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
        self._arguments = _arguments_for(function, f"{REWARDS_KEY}: `{name}` in {module.__file__}", column_names)

    def score(self, rows: Sequence[PromptRow], groups: Groups) -> Sequence[float]:
        values = self._call(rows, groups)
        if isinstance(values, _Failure):
            raise self._blame(values, rows, groups) from values.error
        scored = [(row, completion.text) for row, group in zip(rows, groups, strict=True) for completion in group]
        return [self._number(_plain(value), row, text) for value, (row, text) in zip(values, scored, strict=True)]

    def _call(self, rows: Sequence[PromptRow], groups: Groups) -> list[object] | _Failure:
        repeated = [row for row, group in zip(rows, groups, strict=True) for _ in group]
        texts = {
            "prompts": [row.prompt for row in repeated],
            "completions": [completion.text for group in groups for completion in group],
        }
        arguments = {
            name: texts[name] if name in texts else [deepcopy(row.columns.get(name)) for row in repeated]
            for name in self._arguments
        }
        try:
            result = _plain(self._function(**arguments))
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            return _Failure(f"raised {_describe_error(error, self._module)}", "Repair the function or the row", error)
        if isinstance(result, list | tuple) and len(result) == len(repeated):
            return list(result)
        found = counted(len(result), "value") if isinstance(result, list | tuple) else _describe_value(result)
        problem = f"returned {found} for {counted(len(repeated), 'completion')}"
        return _Failure(problem, "Return a list with one number a completion")

    def _blame(self, failure: _Failure, rows: Sequence[PromptRow], groups: Groups) -> RunError:
        """Calls the function again a row at a time, to find one that fails in the same way."""
        for row, group in zip(rows, groups, strict=True):
            alone = failure if len(rows) == 1 else self._call([row], [group])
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
        raise RunError(
            f"{row.place}: the reward {self.name} returned {_describe_value(value)} for the completion "
            f"{shorten(completion)!r}.\nReturn a finite number for every completion, such as 0 where it cannot judge."
        )


def _plain(value: object) -> object:
    """Arrays, tensors and their scalars as Python's lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def _describe_value(value: object) -> str:
    if value is None or isinstance(value, float | Decimal):
        return str(value)
    return f"the text {shorten(value)!r}" if isinstance(value, str) else f"a value of type {type(value).__name__}"


def _arguments_for(function: Callable[..., object], subject: str, column_names: list[str]) -> list[str]:
    """The keyword arguments to call it with. `subject` names it in an error."""
    if inspect.iscoroutinefunction(function):
        raise InputError(f"{subject} is async. Call it from a plain function, with asyncio.run.")
    for name in _ALWAYS_GIVEN:
        if name in column_names:
            raise InputError(
                f"{subject} is given the step's {name} as `{name}`, and the data has a column of that name too. "
                "Rename or remove that column."
            )
    try:
        signature = inspect.signature(function)
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
        taken = [name for name in (*_ALWAYS_GIVEN, *column_names) if takes_all or name in signature.parameters]
        signature.bind(**dict.fromkeys(["completions", *taken]))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{subject} cannot be called: {error}. It must take `completions` by keyword, and may take `prompts` and "
            f"any column. {describe_columns(column_names)}. Rename any other parameter, or give it a default."
        ) from None
    return taken
