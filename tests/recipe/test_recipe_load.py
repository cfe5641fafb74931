"""Reading recipes: values, overrides, references and paths."""

import textwrap
from pathlib import Path

import pytest

from megatrain_cli.errors import InputError
from megatrain_cli.recipe import schema
from megatrain_cli.recipe.load import load_recipe

MINIMAL = "model:\n  path: org/name\ndata:\n  path: rows.jsonl\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.jsonl").touch()
    return tmp_path


def load(more="", *overrides, start=MINIMAL):
    """`more` starts on line 5."""
    Path("my.yaml").write_text(start + textwrap.dedent(more), encoding="utf-8")
    return load_recipe("my.yaml", overrides)


def refusal(more="", *overrides, start=MINIMAL):
    with pytest.raises(InputError) as caught:
        load(more, *overrides, start=start)
    return str(caught.value)


def setting(recipe, key):
    section, name = key.split(".")
    return getattr(getattr(recipe, section), name)


def test_two_paths_give_the_schemas_defaults(folder):
    assert load("train:\noptimizer: {}\n") == schema.Recipe(
        model=schema.ModelSettings(path="org/name"),
        data=schema.DataSettings(path=folder / "rows.jsonl"),
        output=schema.OutputSettings(dir=folder / "runs/my"),
    )


@pytest.mark.parametrize(
    ("key", "typed", "value"),
    [
        ("optimizer.lr", "1e-5", 1e-5),
        ("optimizer.lr", "0", 0.0),
        ("optimizer.lr", '"3E-4"', 3e-4),
        ("optimizer.betas", "[0,.95]", (0.0, 0.95)),
        ("optimizer.max_grad_norm", "null", None),
        ("train.seed", "010", 10),
        ("train.batch_tokens", "65_536", 65536),
        ("train.max_steps", "1e3", 1000),
        ("resources.device", "cuda:1", "cuda:1"),
        ("resources.device_memory", "24GiB", 24 * 2**30),
        ("resources.host_memory", "500mb", 500_000_000),
        ("resources.host_memory", "1.5 TiB", 3 * 2**39),
        ("resources.compile", "False", False),
        ("resources.compile", "auto", "auto"),
        ("output.export", "no", False),
    ],
)
def test_a_value_reads_alike_in_the_file_and_in_an_override(key, typed, value):
    section, name = key.split(".")
    for recipe in (load(f"{section}:\n  {name}: {typed}\n"), load("", f"{key}={typed}")):
        assert setting(recipe, key) == value
        assert type(setting(recipe, key)) is type(value)


@pytest.mark.parametrize("typed", ["0123456", "2025_01", "no", "1.50", "1e5", "12:30", "2025-01-31", "nan"])
def test_text_keeps_what_was_typed(typed, folder):
    start = f"model:\n  path: gpt2\n  revision: {typed}\ndata:\n  path: rows.jsonl\n"
    recipe = load("output:\n  dir: ${model.revision}\n", start=start)
    assert (recipe.model.revision, recipe.output.dir) == (typed, folder / typed)
    assert load("", f"output.dir={typed}").output.dir == folder / typed


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("optimizer.eps=0", "a number above 0"),
        ("optimizer.lr=-1e-5", "a number, 0 or more"),
        *[(f"optimizer.lr={typed}", "a number") for typed in ("true", ".nan", "inf", "1e999", "0,001", "null", "[1]")],
        *[(f"optimizer.betas={typed}", "two numbers") for typed in ("[0.9,1]", "[0.9]", "0.9,0.95", "[a,b]")],
        *[(f"train.seed={typed}", "a whole number") for typed in ("1:30", "0x10", "1.5", "2.000", "yes", "1e99")],
        *[(f"resources.host_memory={typed}", "a size") for typed in ("24", "24G", "0GB", "-1GB", "1,5GB")],
        *[(f"resources.device={typed}", "auto, cpu, cuda or cuda:N") for typed in ("gpu", "cuda:", "cuda:01")],
        ("data.max_length=1", "a whole number, 2 or more"),
        ("data.packing=1", "true or false"),
        ("train.precision=fp16", "auto, bf16, fp32 or fp8, not 'fp16'"),
        *[(f"model.overrides={typed}", "a mapping") for typed in ("2", "nan")],
        ("model.overrides.rope_theta=.inf", "a finite number"),
    ],
)
def test_a_wrong_type_or_range_is_refused(override, expected):
    assert refusal("", override).startswith(f"override {override}: {override.partition('=')[0]} must be {expected}")


def test_model_overrides_are_typed_by_their_spelling():
    typed = "{eps: 1e-5, layers: 010, name: '2', tied: false, window: null, rope: {factors: [1, 2.0], kind: yarn}}"
    overrides = load("", f"model.overrides={typed}", "model.overrides.rope.base=1e6").model.overrides
    rope = {"factors": [1, 2.0], "kind": "yarn", "base": 1e6}
    assert repr(overrides) == repr(
        {"eps": 1e-5, "layers": 10, "name": "2", "tied": False, "window": None, "rope": rope}
    )


def test_later_overrides_win_and_mappings_merge(folder):
    recipe = load("train: {seed: wrong, epochs: 3}\n", "train.seed=1", "train.seed=2", "output.dir=a: b #c=d")
    assert (recipe.train.seed, recipe.train.epochs, recipe.output.dir) == (2, 3, folder / "a: b #c=d")
    assert load("", "model.overrides.a=1", "model.overrides={b: 2}").model.overrides == {"a": 1, "b": 2}
    assert load("", "model.overrides.a=1", "model.overrides={}").model.overrides == {}
    assert load("", "data.path={path: a/b}", "data.path=[rows.jsonl]").data.path == folder / "rows.jsonl"


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("optimizer.lr", "write it as section.key=value"),
        ("train..seed=1", "write it as section.key=value"),
        ("optimizer.max_grad_norm=", "has no value"),
        ("optimizer.betas=[0.9,", "brackets are closed"),
        ("optimizer.betas=[0.9,${x}]", "put a reference in quotes"),
        ("model.overrides={layers:2}", "needs a colon and a space"),
        ("train=3", "train is a section"),
    ],
)
def test_a_malformed_override_is_explained(override, cause):
    message = refusal("", override)
    assert message.startswith(f"override {override}: ")
    assert cause in message


def test_every_mistake_is_listed_at_once():
    start = "data:\n  path: gone.jsonl\n  max_lenght: 9\ntrain:\n  lr: 1\n  seed: 1\n  seed: 2\noptimiser:\n  lr: 1\n"
    assert refusal("", "train.epochs=0", start=start).splitlines() == [
        "the recipe has 7 mistakes:",
        f"  my.yaml:2: data.path: there is no file gone.jsonl (looked for {Path.cwd()}/gone.jsonl). Check the path.",
        "  my.yaml:3: data.max_lenght is an unknown key. Did you mean data.max_length?",
        "  my.yaml:5: train.lr is an unknown key. Did you mean optimizer.lr?",
        "  my.yaml:7: train.seed is set twice, here and on line 6. Keep one.",
        "  my.yaml:8: optimiser is an unknown key. Did you mean optimizer?",
        "  my.yaml: model.path is required. Set it to a folder or a hub id, "
        "in the recipe or as model.path=... after it.",
        "  override train.epochs=0: train.epochs must be a number above 0, such as 1.5, not '0'.",
    ]


@pytest.mark.parametrize(
    ("more", "hint"),
    [
        ("epochs: 2", "Did you mean train.epochs?"),
        ("train: {learning_rate: 1}", "Did you mean optimizer.lr?"),
        ("objective: {zzz: 1}", "objective has: name, beta,"),
        ("trainer_settings: {epochs: 2}", "Did you mean train.epochs?"),
        ("train.epochs: 2", "indent `epochs:` under `train:`"),
    ],
)
def test_an_unknown_key_points_to_the_right_one(more, hint):
    assert hint in refusal(more)


def test_settings_that_conflict_are_listed_beside_other_mistakes():
    lines = refusal("objective:\n  name: grpo\n  temperature: 0\ntrain:\n  eval_every: 2\n").splitlines()[1:]
    assert [line.split()[:2] for line in lines] == [
        ["my.yaml:6:", "grpo"],
        ["my.yaml:7:", "objective.temperature"],
        ["my.yaml:9:", "train.eval_every"],
    ]


def test_a_mistake_inside_a_value_gets_its_own_line():
    start = "model:\n  path: org/name\ndata:\n  path:\n  - rows.jsonl\n  - path: rows.jsonl\n    splt: a\n"
    assert refusal(start=start).startswith("my.yaml:7: data.path.1.splt is an unknown key.")
    override = "data.path={path: rows.jsonl, nam: a}"
    assert refusal("", override, start=start).startswith(f"override {override}: data.path.nam is an unknown key.")


def test_question_marks_leave_a_key_to_an_override():
    start = "model:\n  path: ???\ndata:\n  path: rows.jsonl\n"
    assert refusal(start=start).startswith("my.yaml:2: model.path is required.")
    assert load("", "model.path=gpt2", start=start).model.path == "gpt2"


def test_keys_are_accepted_where_they_ask_for_nothing():
    off = """\
        objective: {beta: null, rewards: [], group_size: 8, max_new_tokens: 256, temperature: 1}
        train: {eval_every: null}
        resources: {disk_dir: null}
        output: {checkpoint_every: auto, keep: auto, loggers: []}
        """
    more = ["model.freeze=[]", "model.trust_remote_code=false", "data.columns={}", "data.eval_fraction=0.0"]
    assert load(off, *more, "data.eval_path=null") == load()


@pytest.mark.parametrize(
    ("typed", "patterns"),
    [("lm_head*", ("lm_head*",)), ("*.mlp.*", ("*.mlp.*",)), ("[a.*, 007]", ("a.*", "007")), ("null", ())],
)
def test_freeze_takes_one_pattern_or_several(typed, patterns):
    assert load("", f"model.freeze={typed}").model.freeze == patterns


def test_eval_path_takes_the_forms_of_data_path(folder):
    assert load("", "data.eval_path=rows.jsonl", "train.eval_every=5").data.eval_path == folder / "rows.jsonl"
    (source,) = load("", "data.eval_path={path: org/rows, split: test}").data.eval_path
    assert (source.path, source.split) == ("org/rows", "test")


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["data.eval_fraction=1"], "data.eval_fraction must be a number from 0 to below 1"),
        (["data.eval_fraction=-0.1", "train.eval_every=2"], "data.eval_fraction must be"),
        (["data.eval_fraction=0.1", "data.eval_path=rows.jsonl"], "are both set"),
        (["train.eval_every=2"], "nothing to evaluate on"),
        (["train.eval_every=0", "data.eval_fraction=0.1"], "train.eval_every must be"),
        (["data.eval_path=gone.jsonl", "train.eval_every=2"], "data.eval_path: there is no file"),
        (["data.template_date=14/03/2025"], "data.template_date must be a date"),
        (["model.freeze=[a, [b]]"], "model.freeze must be a glob pattern"),
    ],
)
def test_a_mistake_is_named_once(overrides, said):
    message = refusal("", *overrides)
    assert said in message
    assert "mistakes" not in message


def test_references_see_overrides_defaults_and_the_environment(folder, monkeypatch):
    monkeypatch.setenv("RUN_TAG", "007")
    more = """\
        output:
          dir: ${oc.env:RUN_TAG}/${optimizer.lr}-${train.max_steps}-\\${kept}
        optimizer:
          lr: 1e-4
          betas: ["${model.overrides.beta}", "${.0}"]
        train:
          max_steps: ${.batch_size}
          batch_tokens: ${oc.env:NOT_SET_ANYWHERE,null}
        """
    recipe = load(more, "optimizer.lr=2.0e-5", 'model.overrides={beta: 0.5, length: "${train.batch_size}"}')
    assert recipe.output.dir == folder / "007/2.0e-5-64-${kept}"
    assert (recipe.train.max_steps, recipe.train.batch_tokens, recipe.optimizer.betas) == (64, None, (0.5, 0.5))
    assert recipe.model.overrides == {"beta": 0.5, "length": 64}


@pytest.mark.parametrize(
    ("reference", "cause"),
    [
        ("${train.sed}", "key 'train.sed' not found"),
        ("${HOME}", "key 'HOME' not found. Write ${section.key}, ${oc.env:NAME}"),
        ("${oc.env:NOT_SET_ANYWHERE}", "variable 'NOT_SET_ANYWHERE' not found"),
        ("${train.seed", r"\${ for the text itself"),
        ("${nothing:1}", "nothing"),
        ("${oc.env:A," * 90 + "[" * 900, "Write ${section.key}"),
    ],
)
def test_a_broken_reference_is_blamed_on_its_own_line_only(reference, cause):
    (message,) = refusal(f"train:\n  max_steps: ${{train.epochs}}\n  epochs: {reference}\n").splitlines()
    assert message.startswith("my.yaml:7: train.epochs cannot be filled in")
    assert cause in message.partition("': ")[2]


def test_a_circle_of_references_is_listed_beside_a_broken_one():
    lines = refusal("train:\n  seed: ${.epochs}\n  epochs: ${.seed}\n  max_steps: ${gone}\n").splitlines()
    assert ["circle" in line for line in lines[1:]] == [True, True, False]


def test_inputs_are_found_from_the_working_folder_then_beside_the_recipe(folder, monkeypatch):
    beside = folder / "recipes"
    (beside / "org/name").mkdir(parents=True)
    for name in ("rows.jsonl", "chat.jinja"):
        (beside / name).touch()
    (beside / "big.run.yaml").write_text(MINIMAL + "  chat_template: chat.jinja\n")
    recipe = load_recipe("recipes/big.run.yaml", [])
    assert (recipe.data.path, recipe.data.chat_template) == (folder / "rows.jsonl", beside / "chat.jinja")
    assert (recipe.model.path, recipe.output.dir) == (str(beside / "org/name"), folder / "runs/big.run")

    monkeypatch.setenv("HOME", str(beside))
    recipe = load("", "data.path=~/rows.jsonl", "output.dir=~/../out")
    assert (recipe.data.path, recipe.output.dir) == (beside / "rows.jsonl", folder / "out")


def test_a_linked_file_keeps_its_name(folder):
    Path("link.jsonl").symlink_to("rows.jsonl")
    assert load("", "data.path=link.jsonl").data.path == folder / "link.jsonl"


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("model.path=./gpt2", "there is no folder ./gpt2"),
        ("model.path=a/b/c", "there is no folder a/b/c"),
        ("model.path=rows.jsonl", "rows.jsonl is a file"),
        ("data.chat_template=gone.jinja", "there is no file gone.jinja"),
        ("data.path=data\\rows.jsonl", "Separate folders with /"),
        ("data.path=~no-such-user/rows.jsonl", "no known home folder"),
        (f"data.path={'x' * 300}.jsonl", "data.path: "),
        ("data.path=*.csv", "there is no file that matches *.csv"),
        ("data.path=[rows.jsonl, gone.csv]", "there is no file gone.csv"),
        ("data.path=[]", "data.path must be a file, folder, glob or hub id, or a list of them, not []"),
        ("data.path=[rows.jsonl, {split: a}]", "data.path.1.path is required. Set it to a file"),
        ("data.path={path: rows.jsonl, format: txt}", "data.path.format must be 'auto', 'messages'"),
        ("data.columns={prompt: [a]}", "data.columns.prompt must be text, not ['a']"),
        (
            "data.path={path: rows.jsonl, splt: a}",
            "data.path.splt is an unknown key. An entry has: path, name, revision, split, format, columns, weight",
        ),
        ("data.columns.question=prompt", "data.columns must be a mapping whose keys are among messages"),
        ("output.dir=rows.jsonl/run", "rows.jsonl is a file"),
    ],
)
def test_a_bad_path_is_explained(override, cause):
    assert cause in refusal("", override)
