"""Runs that were copied or moved, that lie among their inputs, or whose model is gone."""

import json
import shutil
from pathlib import Path

import pytest

from megatrain_cli import run_files
from megatrain_cli.errors import InputError
from megatrain_cli.recipe.load import load_recipe
from megatrain_cli.run_files import is_output_name
from tests.support.data.chat_fixtures import CHATML, write_jsonl
from tests.support.resuming import PROJECT, add_old_runs, contents_of, edit_yaml, start
from tests.support.tiny import read_metrics

pytestmark = pytest.mark.usefixtures("project")

RESUMED = "Resuming from step-000001"


def pairs_in(folder):
    Path(folder).mkdir(parents=True, exist_ok=True)
    shutil.copy(PROJECT / "pairs.jsonl", folder)


@pytest.mark.parametrize("relocate", [shutil.copytree, shutil.move])
@pytest.mark.parametrize("version_1", [True, False])
def test_a_runs_recipe_goes_on_in_the_folder_where_it_lies(relocate, version_1):
    run = Path("runs/dpo-1e-05")
    if version_1:
        add_old_runs()
    else:
        start("dpo.yaml", f"output.dir={run}", stop_after=2)
    relocate(run, "else ${where}")
    left = contents_of("runs")
    said = start("else ${where}/recipe.yaml")
    assert RESUMED in said and "copied or moved" in said
    assert len(read_metrics(Path("else ${where}"))) == 3 and contents_of("runs") == left
    Path("else ${where}").rename("third")
    assert load_recipe("third/recipe.yaml", []).output.dir == Path("third").absolute()


def test_an_output_dir_that_the_user_chose_still_holds(project):
    start("dpo.yaml", "output.dir=run", stop_after=1)
    shutil.copytree("run", "copy")
    assert load_recipe("copy/recipe.yaml", ["output.dir=typed"]).output.dir == project / "typed"
    edit_yaml("copy/recipe.yaml", "output", dir=str(project / "edited"))
    assert load_recipe("copy/recipe.yaml", []).output.dir == project / "edited"


def test_restart_does_not_guess_whether_a_version_1_run_was_moved_or_its_recipe_edited(old_runs, project):
    recipe = "runs/dpo-1e-05/recipe.yaml"
    edit_yaml(recipe, "output", dir=str(project / "edited"))
    with pytest.raises(InputError, match=r"add output\.dir=\.\.\. to the command"):
        load_recipe(recipe, [], restart=True)
    for typed in ("edited", "runs/dpo-1e-05"):
        assert load_recipe(recipe, [f"output.dir={typed}"], restart=True).output.dir == project / typed


def test_a_project_that_moved_as_a_whole_goes_on(old_runs, project, tmp_path):
    recipe = old_runs / "dpo-1e-05" / "recipe.yaml"
    recipe.write_text(recipe.read_text().replace("pairs.jsonl", "pair*.jsonl"), encoding="utf-16")
    moved = project.rename(tmp_path / "renamed")
    loaded = load_recipe(str(moved / recipe.relative_to(project)), [])
    assert (loaded.model.path, loaded.data.path) == (str(moved / "base"), moved / "pair*.jsonl")
    assert loaded.output.dir == moved / "runs" / "dpo-1e-05"


def test_inputs_inside_a_moved_run_have_moved_with_it():
    pairs_in("d")
    Path("base").rename("d/base")
    start("dpo.yaml", "model.path=d/base", "data.path=d/pairs.jsonl", "output.dir=d", stop_after=2)
    Path("d").rename("e")
    said = start("e/recipe.yaml")
    assert RESUMED in said and "cannot be found" not in said


@pytest.mark.parametrize(
    "layout",
    [
        "data.path=d output.dir=d",
        "data.eval_path=e output.dir=e",
        "data.path=d/*.jsonl output.dir=d",
        "data.path=d/**/*.json* output.dir=d/runs/a",
        "data.path=d output.dir=d/runs/a",
        "output.dir=base",
        "data.path=d output.dir=d data.eval_path=e train.eval_every=1 output.export_every=2 lora.rank=2",
        "data.path=d/**/*.json* output.dir=d data.eval_path=e train.eval_every=1 output.export_every=2",
    ],
)
def test_a_layout_that_starts_also_resumes(layout):
    pairs_in("d")
    Path("e").mkdir()
    write_jsonl(Path("e/more.jsonl"), [{"prompt": "a", "chosen": "b", "rejected": "c"}])
    start("dpo.yaml", *layout.split(), stop_after=2)
    assert RESUMED in start("dpo.yaml", *layout.split())
    assert "already finished" in start("dpo.yaml", *layout.split())


def test_a_folder_that_the_run_made_does_not_hide_an_input(project, tmp_path, monkeypatch):
    """A relative path is looked for in the working folder first, where the run then makes `model` and `d`."""
    pairs_in("d")
    Path("base").rename("model")
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    for output in ("d/run", "."):
        arguments = project / "dpo.yaml", "model.path=model", "data.path=d", f"output.dir={output}", "train.max_steps=1"
        start(*arguments)
        assert "already finished" in start(*arguments)
        shutil.rmtree("d", ignore_errors=True)


@pytest.mark.parametrize(("data", "output"), [("d/sub", "d/sub"), ("d/wandb", "d")])
def test_a_layout_that_could_not_resume_does_not_start(data, output):
    pairs_in(data)
    with pytest.raises(InputError, match=r"output.dir: .*pairs.jsonl would be passed over"):
        start("dpo.yaml", "data.path=d", f"output.dir={output}")


def test_every_name_that_a_run_writes_is_known_as_its_output():
    within_others = ("REPORT_MARK", "EVENTS_NAME", "WANDB_ID_FILE", "WANDB_ID_PREFIX", "EXAMPLES", "ROUND")
    known_by_a_record = ("BEST", "EARLIER_BEST", "EXPORTS")  # since a folder of data may well have such a name
    constants = {name: value for name, value in vars(run_files).items() if name.isupper() and isinstance(value, str)}
    names = [value for name, value in constants.items() if name not in within_others + known_by_a_record]
    assert [name for name in names if not name.startswith(".") and not is_output_name(name)] == []


@pytest.mark.parametrize("path", ["base", "./base"])
def test_a_run_goes_on_when_its_model_is_gone(path):
    Path("base/mine.jinja").write_text("{{ greeting }}" + CHATML)
    settings = f"model.path={path}", "data.chat_template=base/mine.jinja", "model.overrides.rms_norm_eps=1e-3"
    settings += ("data.template_arguments.greeting=Hello",)
    start("dpo.yaml", *settings, "output.dir=unbroken")
    start("dpo.yaml", *settings, "output.dir=run", stop_after=2)
    shutil.rmtree("base")
    assert RESUMED in start("dpo.yaml", *settings, "output.dir=run", stop_after=3)
    assert "Resuming from step-000002" in start("run/recipe.yaml")
    assert contents_of("run/model") == contents_of("unbroken/model")
    shutil.rmtree("run/checkpoints")
    assert "already finished" in start("dpo.yaml", *settings, "output.dir=run")


def test_a_version_1_run_goes_on_when_its_model_is_gone(old_runs):
    shutil.rmtree("base")
    assert RESUMED in start("dpo.yaml")


def test_a_model_that_is_gone_is_still_needed_to_start_or_under_another_name(old_runs):
    shutil.rmtree("base")
    with pytest.raises(InputError, match=r"there is no folder \./other"):
        load_recipe("dpo.yaml", ["model.path=./other"])
    with pytest.raises(InputError, match=r"there is no folder \./base"):
        load_recipe("dpo.yaml", ["model.path=./base"], restart=True)


def test_grpo_needs_its_model_only_as_the_reference():
    write_jsonl(Path("prompts.jsonl"), [{"prompt": text} for text in "abcdef"])
    Path("score.py").write_text(
        "def first(completions, **_):\n    return [float(n % 2) for n in range(len(completions))]\n"
    )
    grpo = {"name": "grpo", "rewards": ["score.py:first"], "group_size": 2, "max_new_tokens": 2}
    settings = "dpo.yaml", f"objective={json.dumps(grpo)}", "data.path=prompts.jsonl"
    for beta in (0, 0.1):
        start(*settings, f"objective.beta={beta}", f"output.dir=beta-{beta}", stop_after=2)
    shutil.rmtree("base")
    assert RESUMED in start(*settings, "objective.beta=0", "output.dir=beta-0")
    with pytest.raises(InputError, match=r"needs the starting weights, and .*/base holds no weights now"):
        start(*settings, "objective.beta=0.1", "output.dir=beta-0.1")
