"""What `objective.rewards` accepts. No reward's code is run here."""

import re
from pathlib import Path

from megatrain_cli.recipe.paths import find_file
from megatrain_cli.recipe.rules import TEXT, BadValueError, Rule
from megatrain_cli.recipe.tree import Node

NAMED_REWARDS = ("exact_match", "final_number")
PATTERN_PREFIX = "pattern:"

_ONE_REWARD = f"{', '.join(NAMED_REWARDS)}, {PATTERN_PREFIX}REGEX or path/to/file.py:function"


def _read_rewards(node: Node) -> tuple[str, ...]:
    if node.value is None:  # what is left when its entries are commented out
        return ()
    if isinstance(node.value, list):
        return tuple(_read_reward(item, f".{index}") for index, item in enumerate(node.value))
    return (_read_reward(node, ""),)


def _read_reward(node: Node, where: str) -> str:
    if isinstance(node.value, dict):
        raise BadValueError(where, node, f"{_ONE_REWARD} (in quotes, with no space after the colon)")
    text: str = TEXT.read(node) or ""
    if text.startswith(PATTERN_PREFIX) and text != PATTERN_PREFIX:
        try:
            re.compile(text.removeprefix(PATTERN_PREFIX))
        except (re.error, OverflowError, RecursionError) as error:
            raise BadValueError(where, node, f"a regular expression that compiles ({error})") from error
        return text
    file, _, function = text.strip().rpartition(":")
    if text.strip() in NAMED_REWARDS or (file.endswith(".py") and function.isidentifier()):
        return text.strip()
    raise BadValueError(where, node, _ONE_REWARD)


def _locate(rewards: tuple[str, ...], recipe_folder: Path) -> tuple[str, ...]:
    def locate(reward: str) -> str:
        if reward in NAMED_REWARDS or reward.startswith(PATTERN_PREFIX):
            return reward
        file, _, function = reward.rpartition(":")
        return f"{find_file(file, recipe_folder)}:{function}"

    return tuple(map(locate, rewards))


REWARDS = Rule(f"{_ONE_REWARD}, or a list of them", _read_rewards, list, _locate)
