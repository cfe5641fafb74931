"""What rows are read for, and the columns that mean something then."""

from typing import Literal

from megatrain_cli.recipe.objective_specs import OBJECTIVES, RowKind

# The kind of row that the objective trains on, or prompts that are only to be answered.
Task = Literal[RowKind, "generate"]

PROMPT_TASKS = ("prompts", "generate")
CHAT_KEYS = ("system", "tools", "functions")  # `functions` is the older name for `tools`
ANSWER_KEYS = ("chosen", "rejected")
# Of each, the first that a row fills holds its prompt.
PAIR_PROMPT_KEYS = ("prompt", "messages", "conversations", "instruction")
PROMPT_KEYS = ("prompt", "messages", "conversations", "input_ids")

# Any other column keeps its name as it is spelt, which a reward function goes by.
KNOWN_COLUMNS: dict[Task, tuple[str, ...]] = {
    "examples": (
        *("messages", "conversations", "system", "tools", "instruction", "input", "output", "history"),
        *("prompt", "completion", "text", "input_ids", "labels", "attention_mask", "functions"),
    ),
    "pairs": (*PAIR_PROMPT_KEYS, *ANSWER_KEYS, *CHAT_KEYS, "input", "history"),
    "prompts": (*PROMPT_KEYS, *CHAT_KEYS, "answer"),
    "generate": (*PROMPT_KEYS, *CHAT_KEYS),
}


def objectives_for(rows: RowKind) -> str:
    """The names of the objectives that train on this kind of row, for a message."""
    return " or ".join(name for name, spec in OBJECTIVES.items() if spec.rows == rows)


def required_columns(task: Task) -> str:
    """The sentences that tell the user which columns a row needs."""
    if task == "examples":
        return (
            "A row needs `messages`, `conversations`, `instruction` and `output`, `prompt` and `completion`, `text`, "
            "or `input_ids`. For other names, set data.columns, such as {prompt: question, completion: answer}. For "
            "pairs of answers or prompts alone, set objective.name."
        )
    if task == "pairs":
        return (
            f"With objective.name={objectives_for(task)}, a row needs `chosen` and `rejected`. For other names, set "
            "data.columns, such as {prompt: question, chosen: good, rejected: bad}."
        )
    needs = "a row needs `prompt`, `messages` that end with the user's turn, or `input_ids`."
    if task == "generate":
        return f"To be answered, {needs}"
    return (
        f"With objective.name={objectives_for(task)}, {needs} For other names, set data.columns, such as "
        "{prompt: question}."
    )
