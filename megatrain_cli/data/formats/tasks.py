"""What rows are read for, and the columns that mean something then."""

from typing import Literal

from megatrain_cli.recipe.schema import ObjectiveName

Task = Literal[ObjectiveName, "generate"]

PROMPT_TASKS = ("grpo", "generate")
CHAT_KEYS = ("system", "tools", "functions")  # `functions` is the older name for `tools`
ANSWER_KEYS = ("chosen", "rejected")
# Of each, the first that a row fills holds its prompt.
PAIR_PROMPT_KEYS = ("prompt", "messages", "conversations", "instruction")
PROMPT_KEYS = ("prompt", "messages", "conversations", "input_ids")

# Any other column keeps its name as it is spelt, which a reward function goes by.
KNOWN_COLUMNS: dict[Task, tuple[str, ...]] = {
    "sft": (
        *("messages", "conversations", "system", "tools", "instruction", "input", "output", "history"),
        *("prompt", "completion", "text", "input_ids", "labels", "attention_mask", "functions"),
    ),
    "dpo": (*PAIR_PROMPT_KEYS, *ANSWER_KEYS, *CHAT_KEYS, "input", "history"),
    "grpo": (*PROMPT_KEYS, *CHAT_KEYS, "answer"),
    "generate": (*PROMPT_KEYS, *CHAT_KEYS),
}

_A_PROMPT = "a row needs `prompt`, `messages` that end with the user's turn, or `input_ids`."
WHAT_IS_READ: dict[Task, str] = {
    "sft": (
        "A row needs `messages`, `conversations`, `instruction` and `output`, `prompt` and `completion`, `text`, or "
        "`input_ids`. For other names, set data.columns, such as {prompt: question, completion: answer}. For pairs of "
        "answers or prompts alone, set objective.name."
    ),
    "dpo": (
        "With objective.name=dpo, a row needs `chosen` and `rejected`. For other names, set data.columns, such as "
        "{prompt: question, chosen: good, rejected: bad}."
    ),
    "grpo": f"With objective.name=grpo, {_A_PROMPT} For other names, set data.columns, such as {{prompt: question}}.",
    "generate": f"To be answered, {_A_PROMPT}",
}
