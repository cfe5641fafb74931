"""Rewards that are functions in the user's own files."""

import ast
import importlib.util
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from pathlib import Path
from types import ModuleType

import xxhash

from megatrain_cli.data.row_errors import shorten
from megatrain_cli.errors import InputError, RunError, one_line
from megatrain_cli.objectives.rewards.builtin import REWARDS_KEY, describe_columns
from megatrain_cli.objectives.rewards.completions import Completion, Groups, Prompt
from megatrain_cli.quantities import counted

_ALWAYS_GIVEN = ("prompts", "completions")


@dataclass(frozen=True)
class RewardFile:
    path: Path
    module: ModuleType
    hash: str


def import_file(path: Path) -> RewardFile:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(
            f"{REWARDS_KEY}: {path} cannot be read: {error.strerror}. Check the path and its permissions."
        ) from None
    # Last, so that no file of the user's takes the place of a library that the run imports later.
    if (folder := str(path.parent)) not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()
    # Under its own name where that is free, since a process that it starts imports it by name.
    name = path.stem if _origin(path.stem) == str(path) else f"reward_{xxhash.xxh3_64_hexdigest(bytes(path))}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)  # dataclasses look their module up there
    try:
        tree = ast.parse(source, path)
        _check_siblings(tree, path)
        # The usual loader trusts a cache that misses an edit within the same second.
        exec(compile(tree, path, "exec", dont_inherit=True), vars(module))
    except (InputError, KeyboardInterrupt):
        raise
    except BaseException as error:
        fix = "Install what it imports, or repair it" if isinstance(error, ImportError) else "Repair it"
        raise InputError(
            f"{REWARDS_KEY}: importing {path} raised {_describe_exception(error, path)}\n{fix}."
        ) from error
    return RewardFile(path, module, xxhash.xxh3_128_hexdigest(source))


def _origin(module: str) -> str | None:
    """Where `import module` would take it from."""
    try:
        spec = importlib.util.find_spec(module) if module.isidentifier() else None
    except ValueError:  # imported already, and not from a file
        return None
    return spec.origin if spec else None


def _check_siblings(tree: ast.Module, path: Path) -> None:
    """A module beside the file loses to an installed one of its name, or to one beside an earlier reward's file."""
    imported: list[str] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imported += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            imported.append(node.module)
    for name in (each.partition(".")[0] for each in imported):
        for sibling in (path.parent / name / "__init__.py", path.parent / f"{name}.py"):
            if sibling != path and sibling.is_file() and (origin := _origin(name)) != str(sibling):
                raise InputError(
                    f"{REWARDS_KEY}: {path} imports `{name}`, which would not be {sibling}, "
                    f"because another module has that name ({origin}). Rename yours."
                )


def _describe_exception(error: BaseException, path: Path) -> str:
    lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == str(path)]
    return one_line(error).removesuffix(": ") + (f" ({path}, line {lines[-1]})" if lines else "")


class _CallError(Exception):
    """A call failed as a whole, so its row is still to be found. Failures of one `kind` have the same cause."""

    def __init__(self, problem: str, fix: str, kind: type | None = None) -> None:
        self.problem = problem
        self.fix = fix
        self.kind = kind


class FunctionReward:
    def __init__(self, file: RewardFile, name: str, column_names: list[str]) -> None:
        self.name = name
        self._path = file.path
        self._function = _find_function(file, name)
        self._arguments = _arguments_for(self._function, f"{REWARDS_KEY}: `{name}` in {file.path}", column_names)

    def score(self, rows: Sequence[Prompt], groups: Groups) -> Sequence[float]:
        try:
            values = self._call(rows, groups)
        except _CallError as failure:
            raise self._blame(failure, rows, groups) from failure
        owners = [(row, completion.text) for row, group in zip(rows, groups, strict=True) for completion in group]
        return [self._number(value, *owner) for value, owner in zip(values, owners, strict=True)]

    def _call(self, rows: Sequence[Prompt], groups: Groups) -> Sequence[object]:
        owners = [row for row, group in zip(rows, groups, strict=True) for _ in group]
        texts = {
            "prompts": [row.prompt for row in owners],
            "completions": [completion.text for group in groups for completion in group],
        }
        arguments = {
            name: texts[name] if name in texts else [deepcopy(row.columns.get(name)) for row in owners]
            for name in self._arguments
        }
        try:
            result = _plain(self._function(**arguments))
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            problem = f"raised {_describe_exception(error, self._path)}"
            raise _CallError(problem, "Repair the function or the row", type(error)) from error
        if isinstance(result, list | tuple) and len(result) == len(owners):
            return result
        found = counted(len(result), "value") if isinstance(result, list | tuple) else _describe_value(result)
        raise _CallError(
            f"returned {found} for {counted(len(owners), 'completion')}", "Return a list with one number a completion"
        )

    def _blame(self, failure: _CallError, rows: Sequence[Prompt], groups: Groups) -> RunError:
        for row, group in zip(rows, groups, strict=True):
            alone = failure if len(rows) == 1 else self._failure_of(row, group)
            if alone and alone.kind is failure.kind:
                return RunError(f"{row.place}: the reward {self.name} {alone.problem}.\n{alone.fix}.")
        return RunError(
            f"The reward {self.name} {failure.problem}.\nNo row fails that way alone; the step's first is "
            f"{rows[0].place}. {failure.fix}."
        )

    def _failure_of(self, row: Prompt, group: Sequence[Completion]) -> _CallError | None:
        try:
            self._call([row], [group])
        except _CallError as failure:
            return failure
        return None

    def _number(self, value: object, row: Prompt, completion: str) -> float:
        value = _plain(value)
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
    if isinstance(value, str):
        return f"the text {shorten(value)!r}"
    return (
        str(value) if value is None or isinstance(value, float | Decimal) else f"a value of type {type(value).__name__}"
    )


def _find_function(file: RewardFile, name: str) -> Callable[..., object]:
    function: object = getattr(file.module, name, None)
    if not callable(function):
        own = [
            key
            for key, value in vars(file.module).items()
            if inspect.isfunction(value) and value.__module__ == file.module.__name__
        ]
        fix = f"Name one that it has: {', '.join(own)}" if own else f"Add `def {name}(completions, **columns)` to it"
        raise InputError(f"{REWARDS_KEY}: {file.path} has no function `{name}`. {fix}.")
    if inspect.iscoroutinefunction(function):
        raise InputError(
            f"{REWARDS_KEY}: `{name}` in {file.path} is async. Call it from a plain function, with asyncio.run."
        )
    return function


def _arguments_for(function: Callable[..., object], subject: str, column_names: list[str]) -> list[str]:
    """The keyword arguments to call it with."""
    for name in _ALWAYS_GIVEN:
        if name in column_names:
            raise InputError(
                f"{subject} is given the step's {name} as `{name}`, and the data has a column of that name too. "
                "Rename or remove that column."
            )
    offered = [*_ALWAYS_GIVEN, *column_names]
    fix = "Define it as `def reward(prompts, completions, **columns)`"
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        raise InputError(f"{subject} does not say which arguments it takes. {fix}.") from None
    for each in parameters:
        if each.default is not each.empty or each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            continue
        if each.kind is each.POSITIONAL_ONLY:
            raise InputError(f"{subject} takes `{each.name}` by position only, and is called with keywords. {fix}.")
        if each.name not in offered:
            raise InputError(
                f"{subject} needs `{each.name}`, which is not `prompts`, `completions` or a column. "
                f"{describe_columns(column_names)}. Rename the parameter, or give it a default."
            )
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return offered
    named = {each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}
    if "completions" not in named:
        raise InputError(f"{subject} does not take `completions`, which it is to score. {fix}.")
    return [name for name in offered if name in named]
