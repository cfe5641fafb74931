"""What a key accepts. A rule turns what was typed into the key's value, and that value back into plain data."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatrain_cli.recipe import paths, values
from megatrain_cli.recipe.tree import Node

LEAST_TIMEOUT_SECONDS = 10


class BadValueError(Exception):
    """A wrong value inside a mapping. `path` leads to it from the key, as in `.rope_scaling.factor`."""

    def __init__(self, path: str, node: Node, expected: str) -> None:
        super().__init__(expected)
        self.path = path
        self.node = node
        self.expected = expected


@dataclass(frozen=True)
class Rule:
    expected: str  # completes "must be ..."
    read: Callable[[Node], Any]  # returns None for anything that is not as expected
    write: Callable[[Any], Any] = lambda value: value
    locate: Callable[[Any, Path], Any] | None = None  # for a path: what was read, and the recipe's folder


def _scalar(parse: Callable[[str], Any], allowed: Callable[[Any], object] = lambda _: True) -> Callable[[Node], Any]:
    def read(node: Node) -> Any:
        value = parse(node.value.strip()) if isinstance(node.value, str) else None
        return value if value is not None and allowed(value) else None

    return read


def whole_between(at_least: int, at_most: int) -> Rule:
    expected = f"a whole number from {at_least} to {at_most:,}"
    return Rule(expected, _scalar(values.parse_whole, lambda value: at_least <= value <= at_most))


def whole(at_least: int) -> Rule:
    return Rule(f"a whole number, {at_least} or more", _scalar(values.parse_whole, lambda value: value >= at_least))


def _read_text(node: Node) -> str | None:
    return node.value if isinstance(node.value, str) and node.value.strip() and "\0" not in node.value else None


def _read_betas(node: Node) -> tuple[float, ...] | None:
    if not isinstance(node.value, list) or len(node.value) != 2:
        return None
    betas = tuple(map(_scalar(values.parse_number, lambda beta: 0 <= beta < 1), node.value))
    return None if None in betas else betas


def read_untyped(node: Node, path: str = "") -> Any:
    """A value whose type no schema gives: its spelling decides, and quotes make it text."""
    if isinstance(node.value, dict):
        return {name: read_untyped(item, f"{path}.{name}") for name, item in node.value.items()}
    if isinstance(node.value, list):
        return [read_untyped(item, f"{path}.{index}") for index, item in enumerate(node.value)]
    if node.value is None or node.quoted:
        return node.value
    if values.looks_like_number(node.value):
        is_whole = re.fullmatch("[-+]?[0-9_]+", node.value)
        number = values.parse_whole(node.value) if is_whole else values.parse_number(node.value)
        if number is None:
            raise BadValueError(path, node, "a finite number that fits in 64 bits, or text in quotes")
        return number
    flag = values.parse_flag(node.value)
    return node.value if flag is None else flag


def _read_mapping(node: Node) -> Any:
    if node.value is None:  # what is left when its entries are commented out
        return {}
    return read_untyped(node) if isinstance(node.value, dict) else None


def _read_loggers(node: Node) -> tuple[str, ...] | None:
    if node.value is None:  # what is left when its entries are commented out
        return ()
    items = node.value if isinstance(node.value, list) else [node]
    names = tuple(map(_scalar(str, ("tensorboard", "wandb").__contains__), items))
    return None if None in names else tuple(dict.fromkeys(names))


def _read_patterns(node: Node) -> tuple[str, ...] | None:
    if node.value is None:  # what is left when its entries are commented out
        return ()
    patterns = [_read_text(item) for item in (node.value if isinstance(node.value, list) else [node])]
    return None if None in patterns else tuple(filter(None, patterns))


def _read_steps(node: Node) -> tuple[int, ...] | None:
    if node.value is None:  # what is left when its entries are commented out
        return ()
    steps = [whole(1).read(item) for item in (node.value if isinstance(node.value, list) else [node])]
    return None if None in steps else tuple(sorted(set(steps)))


def _parse_interval(text: str) -> int | values.Seconds | None:
    if (time := values.parse_time(text)) is not None:
        return time if time.count > 0 else None
    steps = values.parse_whole(text)
    return steps if steps is not None and steps > 0 else None


TEXT = Rule("text", _read_text)
FLAG = Rule("true or false", _scalar(values.parse_flag))
POSITIVE = Rule("a number above 0", _scalar(values.parse_number, lambda value: value > 0))
NOT_NEGATIVE = Rule("a number, 0 or more", _scalar(values.parse_number, lambda value: value >= 0))
FRACTION = Rule("a number from 0 to below 1, such as 0.05", _scalar(values.parse_number, lambda value: 0 <= value < 1))
BETAS = Rule("two numbers, each from 0 to below 1, such as [0.9, 0.95]", _read_betas, list)
SIZE = Rule(
    "a size above 0 with its unit, such as 24GiB or 500MB",
    _scalar(values.parse_size, lambda count: count > 0),
    values.format_size,
)
INTERVAL = Rule(
    "a number of steps, or a time such as 30min or 2h",
    _scalar(_parse_interval),
    lambda value: value if isinstance(value, int) else values.format_time(value),
)
TIMEOUT = Rule(
    f"a time of {LEAST_TIMEOUT_SECONDS}s or more, such as 30min",
    _scalar(values.parse_time, lambda time: time.count >= LEAST_TIMEOUT_SECONDS),
    values.format_time,
)
DATE = Rule("a date, such as 2025-01-31", _scalar(values.parse_date), str)
DEVICE = Rule("auto, cpu, cuda or cuda:N", _scalar(str, re.compile("auto|cpu|cuda(:(0|[1-9][0-9]{0,2}))?").fullmatch))
LOGGERS = Rule("tensorboard, wandb or a list of them", _read_loggers, list)
PATTERNS = Rule("a glob pattern, or a list of them", _read_patterns, list)
NAMES = Rule("a name, or a list of them", _read_patterns, list)
STEPS = Rule("a step's number, 1 or more, or a list of them", _read_steps, list)
MAPPING = Rule("a mapping, such as {num_hidden_layers: 2}", _read_mapping)
TEMPLATE_ARGUMENTS = Rule("a mapping, such as {enable_thinking: false}", _read_mapping)
MODEL = Rule("a folder or a hub id", _read_text, locate=paths.find_model)
FILE = Rule("the path of a file", _read_text, str, paths.find_file)
OUTPUT_FOLDER = Rule("the path of a folder", _read_text, str, paths.place_output)
