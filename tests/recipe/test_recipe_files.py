"""Recipe files as people save them, the limits, the bundled ones, and writing one back."""

import json
import random
import runpy
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from megatrain_cli.cli.recipes import recipes
from megatrain_cli.errors import InputError
from megatrain_cli.recipe import paths, schema
from megatrain_cli.recipe.dump import recipe_to_dict, recipe_to_yaml
from megatrain_cli.recipe.load import load_recipe
from tests.support.paths import CHECKOUT

CLEAN = "# café\nmodel:\n  path: org/name\n  revision: naïve\ndata:\n  path: rows.jsonl\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.jsonl").touch()
    return tmp_path


def load(content, *overrides):
    Path("my.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_recipe("my.yaml", overrides)


def run_recipes(*arguments):
    app = typer.Typer()
    app.command()(recipes)
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


SAVED = {
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")},
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "document marks": f"---\n{CLEAN}---\n",
    "empty mapping": CLEAN.replace("data:", "  overrides:\n    # layers: 2\ndata:"),
    "merge": CLEAN.replace("  path: org/name", "  <<: {path: org/name, revision: old}"),
    "two merges": CLEAN.replace("  path: org/name", "  <<: [{path: org/name}, {path: other/name}]"),
    "json": json.dumps({"model": {"path": "org/name", "revision": "naïve"}, "data": {"path": "rows.jsonl"}}),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_recipe_reads_alike_however_it_was_saved(form):
    assert load(SAVED[form]) == load(CLEAN)
    assert load(SAVED[form]).model.revision == "naïve"


def doubling(first, repeat):
    lines = [f"    k0: {first}", *(f"    k{index + 1}: {repeat(index)}" for index in range(40))]
    return CLEAN.replace("data:", "\n".join(["  overrides:", *lines, "data:"]))


UNREADABLE = {
    "tab": (CLEAN.replace("  revision", "\trevision"), "my.yaml:4: YAML allows no tab"),
    "indentation": (CLEAN.replace("  revision", "    revision"), "my.yaml:4: not valid YAML .* indentation"),
    "no colon": (CLEAN.replace("revision:", "revision"), "my.yaml:4: not valid YAML .* colon"),
    "open quote": (CLEAN.replace("naïve", "'naïve"), "my.yaml:4: not valid YAML .* quotes and brackets"),
    "backslash": (CLEAN.replace("rows.jsonl", r'"C:\data"'), "my.yaml:6: not valid YAML .* single quotes"),
    "no-break space": (CLEAN.replace("revision: ", "revision:\xa0"), "my.yaml:4: .* no-break"),
    "curly quotes": (CLEAN.replace("naïve", "\u201cmain\u201d"), "my.yaml:4: .* curly quotes"),
    "fence": (f"```yaml\n{CLEAN}```\n", "my.yaml:1: .* code fence"),
    "latin-1": (CLEAN[7:].encode("latin-1"), "my.yaml:3: this is not UTF-8"),
    "control character": (CLEAN + "\x1b", r"my.yaml:7: YAML allows no character U\+001B"),
    "two documents": (f"{CLEAN}---\n{CLEAN}", "my.yaml:9: a second YAML document"),
    "tag": (CLEAN + "train: !include other.yaml", "my.yaml:7: train has the YAML tag !include"),
    "merge of text": (CLEAN + "  <<: [a]", r"my.yaml:7: << merges mappings, not \['a'\]"),
    "list": ("- model\n", "my.yaml:1: a recipe holds sections"),
    "empty": ("", "(?s)model.path is required.*data.path is required"),
    "repeated section": (CLEAN + "model:\n  init: random\n", "^my.yaml:7: model is set twice, here and on line 2"),
    "size": ("#" * 2**20 + "\n", "over 1.0 MiB"),
    "depth": (CLEAN + "train: " + "[" * 2000, "my.yaml:7: .* more than 32 deep"),
    "alias of itself": (CLEAN + "train: &a [*a]", "my.yaml:7: .* more than 32 deep"),
    "aliases": (doubling("&a0 x", lambda n: f"&a{n + 1} [*a{n}, *a{n}]"), "more than 10,000 values"),
    "growing references": (doubling("x", lambda n: f"${{.k{n}}}" * 2), "^my.yaml:20: .* past 10,000 characters"),
    "many references": (doubling("x", lambda n: "${.k0}" * 3), "more than 100 references"),
}


@pytest.mark.parametrize("form", UNREADABLE)
def test_an_unreadable_recipe_gets_its_line_and_cause(form):
    content, message = UNREADABLE[form]
    with pytest.raises(InputError, match=message):
        load(content)


def test_plain_data_has_paths_and_exact_sizes_as_text(folder):
    plain = recipe_to_dict(load(CLEAN, "resources.device_memory=1.5TiB", "resources.host_memory=1000001B"))
    assert json.loads(json.dumps(plain)) == plain
    assert (plain["resources"]["device_memory"], plain["resources"]["host_memory"]) == ("1536GiB", "1000001B")
    assert (plain["data"]["path"], plain["optimizer"]["betas"]) == (str(folder / "rows.jsonl"), [0.9, 0.999])


PIECES = ["0123456", "1e5", "1_0", ".5", "nan", "no", "On", "null", "~", "???", "${", "${train.seed}", "\\", "}", "<<"]
PIECES += [" ", ": ", " #", "=", "'", '"', "\n", "\t", "é", "\xa0", "\u2028", "\u201c", "-", "[", ",", "auto", "a"]


def random_text(rng):
    return "".join(rng.choices(PIECES, k=rng.choice([1, 1, 2, 4])))


def random_value(rng, depth=0):
    if depth < 2 and rng.random() < 0.3:
        items = [random_value(rng, depth + 1) for _ in range(rng.randrange(3))]
        return rng.choice([items, {random_text(rng): item for item in items}])
    return rng.choice(
        [random_text(rng), random_text(rng), rng.randrange(-9, 2**40), 10.0 ** rng.randint(-20, 20), None]
    )


def test_a_written_recipe_loads_as_an_equal_one(folder):
    rng = random.Random(0)
    for _ in range(100):
        recipe = schema.Recipe(
            model=schema.ModelSettings(
                path=rng.choice(["007", "org/name", str(folder)]),
                revision=random_text(rng).strip() or None,
                overrides={random_text(rng): random_value(rng) for _ in range(3)} | {"tied": rng.random() < 0.5},
            ),
            data=schema.DataSettings(path=folder / "rows.jsonl", packing=rng.random() < 0.5),
            train=schema.TrainSettings(max_steps=rng.choice([None, 7]), seed=rng.randrange(2**63)),
            optimizer=schema.OptimizerSettings(lr=rng.random() * 1e-4, betas=(rng.random(), rng.random())),
            resources=schema.ResourceSettings(
                device_memory=rng.choice(["auto", rng.randrange(1, 2**40), 24 * 2**30]),
                compile=rng.choice(["auto", True, False]),
            ),
            output=schema.OutputSettings(dir=folder / random_text(rng)),
        )
        assert repr(load(recipe_to_yaml(recipe))) == repr(recipe)


@pytest.mark.parametrize(
    "path",
    [
        ".",
        "'*.jsonl'",
        "org/name",
        "[rows.jsonl]",
        "{path: org/name, name: 007, split: no}",
        "[rows.jsonl, '**/r*', {path: ., format: text, columns: {text: 1e5}}, {path: a/b, columns: {}}]",
    ],
)
def test_every_form_of_data_path_is_written_back(folder, monkeypatch, path):
    inner = folder / "odd [1] ${name}"
    inner.mkdir()
    monkeypatch.chdir(inner)
    Path("rows.jsonl").touch()
    recipe = load(CLEAN, f"data.path={path}", "data.columns={prompt: 2024}")
    assert recipe.data.columns == {"prompt": "2024"}
    monkeypatch.chdir(folder)
    assert load(recipe_to_yaml(recipe)) == recipe
    assert json.loads(json.dumps(recipe_to_dict(recipe))) == recipe_to_dict(recipe)


@pytest.fixture(params=["site/megatrain_cli/bundled_recipes", "site/recipes"], ids=["wheel", "checkout"])
def shipped(request, folder, monkeypatch):
    monkeypatch.setattr(paths, "__file__", str(folder / "site/megatrain_cli/recipe/paths.py"))
    shipped = folder / request.param
    (shipped / "data").mkdir(parents=True)
    (shipped / "data/chats.jsonl").touch()
    (shipped / "demo.yaml").write_text("# A first run\n# More\nmodel: {path: gpt2}\ndata: {path: data/chats.jsonl}\n")
    (shipped / "speed-7b.yaml").write_text("# How fast?\n")
    return shipped


def test_recipes_lists_each_name_with_its_summary(shipped):
    assert run_recipes() == "demo      A first run\nspeed-7b  How fast?\n"


def test_a_printed_recipe_saved_elsewhere_finds_the_bundled_data(shipped):
    assert run_recipes("demo") == (shipped / "demo.yaml").read_text()
    assert load(run_recipes("demo")).data.path == shipped / "data/chats.jsonl"


def test_a_file_hides_a_bundled_name_but_a_folder_does_not(shipped, folder):
    Path("demo").mkdir()
    Path("speed-7b").write_bytes(CLEAN.encode())
    assert load_recipe("demo", []).model.path == "gpt2"
    assert load_recipe("speed-7b", []).model.path == "org/name"


@pytest.mark.parametrize("name", paths.bundled_recipes())
def test_every_bundled_recipe_loads_and_has_a_summary(name):
    assert load_recipe(name, []).data.path.is_file()
    assert paths.bundled_recipes()[name].read_text().startswith("# ")


def test_an_unknown_name_gets_the_bundled_names(shipped):
    with pytest.raises(InputError, match=r"no bundled recipe is named dmeo.*demo"):
        run_recipes("dmeo")
    with pytest.raises(InputError, match=r"dmeo is neither a file nor a bundled recipe.*demo"):
        load_recipe("dmeo", [])


def test_the_reference_page_is_current():
    script = runpy.run_path(str(CHECKOUT / "scripts" / "recipe_reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["current_page"](), "run scripts/recipe_reference.py"
