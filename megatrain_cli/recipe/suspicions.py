"""What `data.allow` accepts: kinds of data that look like a mistake, and are refused until the recipe lists them."""

from typing import Literal, get_args

from megatrain_cli.recipe.rules import Rule
from megatrain_cli.recipe.tree import Node

Suspicion = Literal[
    "empty_answers",
    "empty_prompts",
    "json_text",
    "mixed_files",
    "multiline_cells",
    "repeated_prompts",
    "unread_columns",
]
SUSPICIONS: tuple[Suspicion, ...] = get_args(Suspicion)


def _read_suspicions(node: Node) -> tuple[Suspicion, ...] | None:
    if node.value is None:  # what is left when its entries are commented out
        return ()
    names = [item.value for item in (node.value if isinstance(node.value, list) else [node])]
    if any(name not in SUSPICIONS for name in names):
        return None
    return tuple(name for name in SUSPICIONS if name in names)


ALLOWED = Rule(f"{', '.join(SUSPICIONS)} or a list of them", _read_suspicions, list)
