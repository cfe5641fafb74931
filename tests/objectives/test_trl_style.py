"""Reward functions in TRL's style. scripts/validate/check_trl.py compares them with TRL itself."""

import ast
import json
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from transformers import PreTrainedConfig

from megatrain_cli.data.examples import PromptRow
from megatrain_cli.data.tokenizer.load import load_tokenizer
from megatrain_cli.errors import InputError, RunError
from megatrain_cli.generation.stopping import StopTokens
from megatrain_cli.objectives.rewards.builtin import read_completion
from megatrain_cli.objectives.rewards.context import ScoringContext
from megatrain_cli.objectives.rollouts import RolloutRunner
from megatrain_cli.recipe.rewards import RewardEntry
from tests.objectives.test_dpo import Job
from tests.objectives.test_grpo_rewards import Characters
from tests.objectives.test_rewards import GROUPS, ROWS, forget_imports, rewards_of, write  # noqa: F401
from tests.support.data.chat_fixtures import write_jsonl, write_tiny_tokenizer
from tests.support.tiny import read_metrics, save_model

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Two and two?"}]
CHATS = [PromptRow(row.place, row.prompt, {}, CHAT) for row in ROWS]
NOTING = """
import json, pathlib, torch
def judge(trainer_state, log_metric, log_extra, **given):
    state = [trainer_state.global_step, trainer_state.max_steps, trainer_state.epoch]
    with open(pathlib.Path(__file__).with_name("seen.jsonl"), "a") as file:
        print(json.dumps(given | {"state": state}), file=file)
    log_metric("twice", 1)
    log_metric("twice", 2)
    log_extra("level", given["level"])
    log_extra("place", torch.arange(len(given["level"])))
    return [None if level is None else len(ids) for level, ids in zip(given["level"], given["completion_ids"])]

def wordy(completions, **columns):
    return [len(turns[-1]["content"]) for turns in completions]
"""


def in_trl_style(*functions):
    return rewards_of([RewardEntry(function, "trl") for function in functions], [], Characters())


@pytest.fixture
def chat_job(tmp_path, monkeypatch):
    """Returns a job, and the two completions that it samples in turn."""
    model = tmp_path / "model"
    size = write_tiny_tokenizer(model)
    tokenizer = load_tokenizer(model)
    save_model(model, vocab_size=size, num_hidden_layers=1, eos_token_id=tokenizer.eos_token_id)
    pair = [tokenizer.encode(text, add_special_tokens=False) for text in ("4<|im_end|>", "no idea")]
    monkeypatch.setattr(RolloutRunner, "_generate", lambda _, prompts, *__: (pair * len(prompts))[: len(prompts)])
    (tmp_path / "mine.py").write_text(NOTING)
    rows = [{"prompt": CHAT, "level": 1}, {"prompt": "One and one?", "level": None}]
    settings = {"objective.name": "grpo", "objective.group_size": 2, "train.batch_size": 2}
    monkeypatch.chdir(tmp_path)
    return Job(tmp_path, model, rows, settings), pair


def test_a_function_gets_what_trl_gives_it(chat_job):
    job, pair = chat_job
    write_jsonl(Path("held.jsonl"), [{"prompt": "a", "level": 3}, {"prompt": "b"}])
    entry = "objective.rewards=[{function: mine.py:judge, style: trl, weight: 0.5}]"
    job.start(entry, "data.shuffle=false", "data.eval_path=held.jsonl")
    calls = list(map(json.loads, Path("seen.jsonl").read_text().splitlines()))
    assert [call.pop("state") for call in calls] == [[0, 2, 0], [0, 2, 0], [1, 2, 1], [2, 2, 2]]
    answers = [[{"role": "assistant", "content": text}] for text in ("4", "no idea")]
    assert calls[1] == {
        "prompts": [CHAT, CHAT, "One and one?", "One and one?"],
        "completions": [*answers, "4", "no idea"],
        "completion_ids": pair * 2,
        "level": [1, 1, None, None],
    }
    rewards = [len(ids) / 2 for ids in pair]
    line = read_metrics(job.run)[-1]
    assert (line["reward"], line["unscored"], line["equal_groups"]) == (np.mean(rewards), 0.5, 0.5)
    assert (line["eval_reward"], line["reward_metric/twice"]) == (rewards[0], 1.5)
    shown = json.loads((job.run / "completions.jsonl").read_text().splitlines()[0])
    assert (shown["rewards"], shown["extra"]) == (rewards, {"level": [1, 1], "place": [0, 1]})


def test_a_tokenizer_that_can_parse_a_response_splits_off_the_reasoning(tmp_path, write):  # noqa: F811
    write_tiny_tokenizer(tmp_path)
    fields = {
        "reasoning_content": {"open": "<think>", "close": "</think>", "content": "text"},
        "tool_calls": {"open": "<call>", "close": "</call>", "repeats": True, "content": "json"},
        "content": {"close": "<|im_end|>", "content": "text"},
    }
    template = {"defaults": {"role": "assistant"}, "start_anchor": "<|im_start|>assistant\n", "fields": fields}
    settings = tmp_path / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"response_template": template}))
    vocabulary = StopTokens(SimpleNamespace(tokenizer_folder=tmp_path, with_code=False, config=PreTrainedConfig()), {})
    encode = partial(vocabulary.tokenizer.encode, add_special_tokens=False)
    prompt = np.array(encode("<|im_start|>assistant\n<think>"))
    texts = ["3</think>4<|im_end|>", "3</think><call>{</call><|im_end|>"]
    function = write("def judge(completions, log_extra): return log_extra('seen', completions) or [0, 0]")
    context = ScoringContext()
    rewards = rewards_of([RewardEntry(function, "trl")], [], vocabulary)
    rewards.score(CHATS[:1], [[read_completion(prompt, encode(text), vocabulary) for text in texts]], context)
    assert list(map(ast.literal_eval, context.columns["seen"])) == [
        [{"role": "assistant", "reasoning_content": "3", "content": "4"}],
        [{"role": "assistant", "content": "3</think><call>{</call>"}],
    ]


def test_the_hints_lead_a_function_that_wants_messages_to_them(chat_job):
    job, _ = chat_job
    with pytest.raises(RunError, match=r"not as messages.*\{function: \S+mine.py:wordy, style: trl\}"):
        job.start("objective.rewards=mine.py:wordy")
    entry = "objective.rewards=[{function: mine.py:wordy, style: trl}]"
    with pytest.raises(RunError, match=r"(?s)line 2.*data\.prompt_style=chat"):
        job.start(entry)
    job.start(entry, "data.prompt_style=chat")
    assert read_metrics(job.run)[0]["reward"] == 4


@pytest.mark.parametrize(
    "source",
    [
        "def judge(completions, completion_ids): ...",
        "def judge(completions, **kwargs): return kwargs['trainer_state']",
        "def judge(completions): return [turns[0].get('content') for turns in completions]",
        "def judge(completions): return [None] * len(completions)",
        "async def judge(completions): ...",
    ],
)
def test_other_signs_of_trl_get_the_hint_too(write, source):  # noqa: F811
    with pytest.raises((InputError, RunError), match="style: trl"):
        rewards_of([write(source)], []).score(ROWS, GROUPS)


FORMS = """
import asyncio, functools
barrier = asyncio.Barrier(3)  # all three must be waiting at once, and in one loop at every call

async def judge(completions, value=1, **kwargs):
    await asyncio.wait_for(barrier.wait(), 60)
    return [value] * len(completions)

class Judge:
    async def __call__(self, **kwargs):
        return await judge(**kwargs, value=2)

instance = Judge()
bound = functools.partial(judge, value=float("nan"))

def lazy(prompts, completions, **kwargs):
    prompts[0].clear()
    return (asyncio.run(asyncio.sleep(0, 4)) for _ in completions)
"""


def test_async_functions_run_together_in_any_form(write):  # noqa: F811
    file = write(FORMS).removesuffix("judge")
    rewards = in_trl_style(*(file + name for name in ("judge", "lazy", "instance", "bound")))
    for _ in range(2):
        scores = rewards.score(CHATS, GROUPS)
        np.testing.assert_equal(scores[:, 0, 0], [1, 4, 2, np.nan])
    assert rewards.total(scores).tolist() == [[7, 7]] * 3 and len(CHAT) == 2


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("raise SystemExit('planted')", r"line 1: the reward judge raised SystemExit: planted \(.*mine.py, line 1\)"),
        ("return [float('inf')] * len(completions)", "returned inf"),
        ("return '123456'", "returned the text"),
    ],
)
def test_an_async_function_that_fails_is_named_with_its_row(write, body, message):  # noqa: F811
    with pytest.raises(RunError, match=message):
        in_trl_style(write(f"async def judge(completions): {body}")).score(ROWS, GROUPS)
