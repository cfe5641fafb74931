"""Reward functions as people write them for TRL. check_trl.py gives them to both trainers."""

import asyncio
import json
import os
import re
from functools import partial
from pathlib import Path
from typing import Any

from trl.rewards import get_soft_overlong_punishment

Chats = list[list[dict[str, str]]]


def ends_with_the_sum(completions: Chats, solution: list[str], task: list[str], **kwargs: Any) -> list[float | None]:
    """Reads messages and columns, and abstains on other tasks."""
    numbers = (re.findall(r"\d+", completion[0]["content"]) for completion in completions)
    return [
        float(found[-1:] == [wanted]) if kind == "sum" else None
        for found, wanted, kind in zip(numbers, solution, task, strict=True)
    ]


def _length_penalty(completion_ids: list[list[int]], trainer_state: Any, rate: float, **kwargs: Any) -> list[float]:
    progress = trainer_state.global_step / trainer_state.max_steps + trainer_state.epoch
    return [-rate * (1 + progress) * len(ids) for ids in completion_ids]


brevity = partial(_length_penalty, rate=0.05)
overlong = get_soft_overlong_punishment(max_completion_len=16, soft_punish_cache=8)


async def repeats_the_question(prompts: Chats, completions: Chats, **kwargs: Any) -> list[float]:
    async def shared_words(prompt: list[dict[str, str]], completion: list[dict[str, str]]) -> float:
        await asyncio.sleep(0.01)
        asked = {word for message in prompt for word in message["content"].split()}
        return len(asked & set(completion[-1]["content"].split())) / len(asked)

    return await asyncio.gather(*map(shared_words, prompts, completions))


def note(trainer_state: Any, log_metric: Any, log_extra: Any, **given: Any) -> list[None]:
    """Writes its arguments to the file that $NOTES names, and abstains."""
    with Path(os.environ["NOTES"]).open("a") as file:
        print(json.dumps(given), file=file)
    return [None] * len(given["completions"])
