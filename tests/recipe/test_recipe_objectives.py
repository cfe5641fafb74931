"""The `objective` section, and the settings of `megatrain generate`."""

from pathlib import Path

import pytest

from megatrain_cli.errors import InputError
from megatrain_cli.recipe.dump import recipe_to_dict, recipe_to_yaml
from megatrain_cli.recipe.load import load_generation, load_recipe
from megatrain_cli.recipe.schema import GenerationSettings, ModelSettings, ResourceSettings

GRPO = ["objective.name=grpo", "objective.rewards=exact_match"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.jsonl").touch()
    Path("recipes").mkdir()
    Path("recipes/my.yaml").write_text("model:\n  path: org/name\ndata:\n  path: rows.jsonl\n")
    return tmp_path


def load(*overrides):
    return load_recipe("recipes/my.yaml", overrides)


@pytest.mark.parametrize(
    ("overrides", "given", "effective"),
    [
        (["objective.name=dpo"], None, 0.1),
        (["objective.name=dpo", "objective.beta=0.5"], 0.5, 0.5),
        (GRPO, None, 0),
        ([*GRPO, "objective.beta=0"], 0, 0),
        ([*GRPO, "objective.beta=0.04"], 0.04, 0.04),
    ],
)
def test_beta_is_kept_as_given_and_defaults_by_objective(overrides, given, effective):
    objective = load(*overrides).objective
    assert (objective.beta, objective.effective_beta) == (given, effective)


def test_a_reward_file_is_found_from_the_working_folder_then_beside_the_recipe(folder):
    for name in ("both.py", "recipes/both.py", "recipes/beside.py"):
        Path(name).write_text("raise SystemExit")
    recipe = load(*GRPO, r"objective.rewards=[both.py:f, beside.py:g, final_number, 'pattern:^a\${x}.py:b ']")
    functions = [entry.function for entry in recipe.objective.rewards]
    assert functions == [f"{folder}/both.py:f", f"{folder}/recipes/beside.py:g", "final_number", "pattern:^a${x}.py:b "]


def test_an_entry_keeps_its_options_when_it_is_written_out(folder):
    Path("mine.py").touch()
    entries = "[{function: mine.py:f, style: trl}, {function: math, weight: -5e-7}, {function: math, weight: 1}]"
    recipe = load(*GRPO, f"objective.rewards={entries}")
    assert recipe_to_dict(recipe)["objective"]["rewards"] == [
        {"function": f"{folder}/mine.py:f", "style": "trl"},
        {"function": "math", "weight": -5e-7},
        "math",
    ]
    Path("again.yaml").write_text(recipe_to_yaml(recipe))
    assert load_recipe("again.yaml", []) == recipe
    Path("again.yaml").write_text(recipe_to_yaml(recipe))
    assert load_recipe("again.yaml", []) == recipe


def test_null_is_accepted_for_a_key_that_the_objective_does_not_read():
    keys = ("beta", "rewards", "group_size", "max_new_tokens", "temperature")
    assert load(*(f"objective.{key}=null" for key in keys)) == load()


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["objective.name=ppo", "objective.beta=1"], "must be sft, dpo, grpo or distill"),
        (["objective.beta=0"], "objective.beta does nothing while objective.name is sft.*dpo or grpo"),
        (["objective.rewards=exact_match"], "objective.rewards does nothing"),
        (["objective.name=dpo", "objective.group_size=4"], "group_size does nothing while objective.name is dpo"),
        (["objective.name=dpo", "objective.beta=0"], "above 0 for dpo"),
        ([*GRPO, "objective.beta=-1"], "0 or more"),
        (["objective.name=grpo"], "grpo needs a reward"),
        ([*GRPO, "objective.group_size=1"], "from 2 to 1,024"),
        ([*GRPO, "objective.group_size=1e9"], "from 2 to 1,024"),
        ([*GRPO, "objective.max_new_tokens=1e18"], "from 1 to 16,777,216"),
        ([*GRPO, "objective.max_new_tokens=null"], "from 1 to 16,777,216"),
        ([*GRPO, "objective.temperature=0"], "above 0"),
        ([*GRPO, "objective.rewards=[exact_match, exact]"], "objective.rewards.1 must be exact_match, final_number"),
        ([*GRPO, "objective.rewards=pattern:(a"], r"compiles \(missing \)"),
        ([*GRPO, "objective.rewards=pattern:"], "pattern:REGEX"),
        ([*GRPO, "objective.rewards=[pattern: a]"], "no space after the colon"),
        ([*GRPO, "objective.rewards={weight: 2}"], "function must be exact_match"),
        ([*GRPO, "objective.rewards=[{function: math, wieght: 2}]"], "keys are among function, style, weight"),
        ([*GRPO, "objective.rewards=[{function: math, weight: nan}]"], r"rewards\.0\.weight must be a number"),
        ([*GRPO, "objective.rewards=[{function: math, weight: 0}]"], "Every weight"),
        ([*GRPO, "objective.rewards=[{function: math, style: verl}]"], "style must be text or trl"),
        ([*GRPO, "objective.rewards=[{function: math, style: trl}]"], "left out for a built-in"),
        ([*GRPO, "objective.clip_ratio_high=0.28"], "does nothing while objective.updates is 1"),
        ([*GRPO, "objective.rewards=mine.py"], "file.py:function"),
        ([*GRPO, "objective.rewards=mine.py:score"], "there is no file mine.py"),
        ([*GRPO, "data.train_on=all"], "data.train_on=all"),
        (["objective.name=dpo", "data.train_on=all"], "data.train_on=all"),
        (["data.format=preference"], "Set objective.name to dpo"),
        (["data.path={path: rows.jsonl, format: prompt}"], "data.path has the format prompt.*objective.name to grpo"),
        (["objective.name=dpo", "data.eval_path={path: rows.jsonl, format: text}"], "data.eval_path has the format"),
        ([*GRPO, "data.format=alpaca"], "objective.name=grpo does not read"),
    ],
)
def test_a_setting_that_does_not_suit_the_objective_is_one_mistake(overrides, said):
    with pytest.raises(InputError, match=said) as caught:
        load(*overrides)
    assert "\n" not in str(caught.value)


def test_generation_takes_a_model_and_the_keys_that_apply_to_it(folder):
    assert load_generation("org/name", []) == GenerationSettings(model=ModelSettings(path="org/name"))
    overrides = ["model.overrides.vocab_size=9", "resources.device_memory=2GiB", "train.precision=fp32"]
    assert load_generation("recipes", [*overrides, "resources.host_memory=${resources.device_memory}"]) == (
        GenerationSettings(
            model=ModelSettings(path=str(folder / "recipes"), overrides={"vocab_size": 9}),
            resources=ResourceSettings(device_memory=2**31, host_memory=2**31),
            precision="fp32",
        )
    )


@pytest.mark.parametrize(
    ("model", "overrides", "said"),
    [
        ("./missing", [], "MODEL: .* there is no folder"),
        ("rows.jsonl", [], "MODEL: .* is a file"),
        ("", [], "MODEL: .* must be a folder or a hub id"),
        ("./${a}", [], r"there is no folder \./\$\{a\}"),
        ("a", ["optimizer.lr=1"], "optimizer.lr is not a setting of generate. It takes model.base"),
        ("a", ["model.path=b"], "model.path is not a setting"),
        ("a", ["temperature=1"], "temperature is not a setting"),
        ("a", ["Hello there"], "section.key=value"),
        ("a", ["train.precision=fp16", "resources.rank_timeout=1m"], "the command has 2 mistakes"),
    ],
)
def test_generation_refuses_anything_else(model, overrides, said):
    with pytest.raises(InputError, match=said):
        load_generation(model, overrides)
