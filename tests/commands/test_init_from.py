"""`megatrain init --from`: other trainers' configs become recipes that pass `profile`, or are refused for a reason."""

import dataclasses
import json
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import datasets
import pytest
import yaml
from transformers import TrainingArguments

from megatrain_cli.commands.init.inspection import FileInspector
from megatrain_cli.errors import InputError
from megatrain_cli.recipe.foreign.translate import translate
from megatrain_cli.recipe.load import load_recipe
from megatrain_cli.recipe.syntax import read_file
from tests.support import families
from tests.support.projects import init, measure_once, plan, write_project

CONFIGS = Path(__file__).parent.parent / "fixtures" / "configs"
# Each recipe in full, but for model.path and data.path.
TRANSLATED = {
    "axolotl-full-packed.yml": """
        data: {max_length: 256, too_long: drop, eval_fraction: 0.1}
        train: {batch_tokens: 1536, epochs: 2, eval_every: epoch, seed: 42}
        optimizer: {lr: 3e-5, weight_decay: 0.01, schedule: cosine, min_lr: 3e-6, warmup_ratio: 0.05}
        output: {dir: ./outputs/packed, checkpoint_every: epoch}
    """,
    "axolotl-defaults.yml": """
        data: {prompt_style: plain, max_length: 512, too_long: drop}
        train: {batch_size: 1, epochs: 1, seed: 42}
        optimizer: {lr: 0.00002, schedule: cosine, warmup_ratio: 0.03}
    """,
    "axolotl-lora-chatml.yml": """
        model: {add_tokens: [<tool>]}
        lora: {rank: 8, alpha: 16, dropout: 0.05, also_train: [embed_tokens, lm_head]}
        data: {chat_template: chatml, train_on: all, max_length: 1024, too_long: drop}
        train: {batch_size: 2, epochs: 1.5, seed: 42}
        optimizer: {lr: 2e-4, schedule: cosine, warmup_steps: 2}
    """,
    "axolotl-lora-regex.yml": """
        lora: {rank: 4, alpha: 4, targets: [model.layers.*.self_attn.q_proj, model.layers.*.self_attn.v_proj]}
        data: {max_length: 512, too_long: truncate, eval_fraction: 0.25}
        train: {batch_size: 2, max_steps: 40, eval_every: 10, seed: 42}
        optimizer: {lr: 1e-4, schedule: constant}
        output: {checkpoint_every: 10}
    """,
    "axolotl-sharded.yml": """
        model: {freeze: [model.embed_tokens.weight, model.layers.0.*, model.norm.weight]}
        data: {max_length: 128, too_long: drop}
        train: {batch_tokens: 512, max_steps: 200, seed: 7}
        optimizer: {lr: 1e-5, betas: [0.9, 0.95], max_grad_norm: null, schedule: cosine, warmup_steps: 6}
    """,
    "axolotl-dpo.yml": """
        lora: {rank: 4, alpha: 8, targets: [q_proj, v_proj]}
        data: {chat_template: chatml, max_length: 512, too_long: drop}
        objective: {name: dpo, beta: 0.2}
        train: {batch_size: 4, epochs: 1, seed: 42}
        optimizer: {lr: 5e-6, schedule: linear, warmup_steps: 3}
    """,
    "llama-factory-full.yaml": """
        data: {max_length: 512, eval_fraction: 0.1}
        train: {batch_size: 2, epochs: 2.0, precision: bf16, eval_every: 5, seed: 42}
        optimizer: {lr: 1.0e-5, schedule: cosine, warmup_ratio: 0.1}
        output: {dir: saves/full, checkpoint_every: 200}
    """,
    "llama-factory-defaults.yaml": """
        lora: {rank: 8, alpha: 16}
        data: {max_length: 2048}
        train: {batch_size: 8, epochs: 3, seed: 42}
        optimizer: {lr: 5e-5, schedule: linear}
    """,
    "llama-factory-lora-packed.yaml": """
        lora: {rank: 4, alpha: 8, targets: [q_proj, k_proj], also_train: [norm]}
        data:
          {chat_template: chatml, train_on: last, max_length: 300,
           eval_path: [{path: data/tickets.jsonl, format: alpaca, columns: {instruction: ticket, output: fix}}]}
        train: {batch_tokens: 2400, epochs: 3, eval_every: epoch, patience: 2, seed: 42}
        optimizer: {lr: 1.0e-4, schedule: wsd, warmup_ratio: 0.25, decay_ratio: 0.5}
        output: {checkpoint_every: epoch}
    """,
    "llama-factory-freeze.yaml": """
        model:
          freeze: [model.embed_tokens.weight, model.layers.0.*, model.layers.*.self_attn.*,
            model.layers.*.input_layernorm.*, model.layers.*.post_attention_layernorm.*, model.norm.weight,
            lm_head.weight]
        data: {max_length: 64}
        train: {batch_tokens: 128, max_steps: 12, precision: fp32, seed: 42}
        optimizer: {lr: 5e-5, schedule: linear}
    """,
    "llama-factory-dpo.json": """
        lora: {rank: 8, alpha: 16}
        data: {max_length: 2048}
        objective: {name: dpo, beta: 0.05}
        train: {batch_size: 4, epochs: 1.0, seed: 42}
        optimizer: {lr: 5e-06, schedule: linear}
    """,
    "trl-defaults.yaml": """
        data: {train_on: all, max_length: 1024}
        train: {batch_size: 8, epochs: 3, seed: 42}
        optimizer: {lr: 2e-5, schedule: linear}
    """,
    "trl-full-packed.yaml": """
        data: {chat_template: models/llama-chat, max_length: 200, eval_fraction: 0.2}
        train: {batch_tokens: 800, epochs: 4, eval_every: 3, seed: 42}
        optimizer: {lr: 4.0e-5, max_grad_norm: 0.5, schedule: cosine, min_lr: 1e-5, warmup_ratio: 0.1}
        output: {checkpoint_every: null, loggers: [tensorboard]}
    """,
    "trl-lora-completions.yaml": """
        lora: {rank: 16, alpha: 32, dropout: 0.05, targets: [q_proj, v_proj]}
        data: {prompt_style: plain}
        train: {batch_size: 4, epochs: 3, precision: fp32, seed: 42}
        optimizer: {lr: 2.0e-4, schedule: linear}
    """,
    "trl-dpo.yaml": """
        lora: {rank: 4, alpha: 32}
        data: {prompt_style: plain, max_length: 1024}
        objective: {name: dpo}
        train: {batch_size: 2, epochs: 1, seed: 42}
        optimizer: {lr: 1e-6, schedule: linear}
    """,
    "trl-grpo.yaml": """
        data: {prompt_style: plain}
        objective:
          {name: grpo, rewards: [{function: "shop/rewards.py:is_short", style: trl}], group_size: 4, max_new_tokens: 8}
        train: {batch_size: 3, epochs: 1, seed: 42}
        optimizer: {lr: 1e-6, schedule: linear}
    """,
}
# The keys to blame.
REFUSED = {
    "axolotl-qlora.yml": "load_in_4bit",
    "axolotl-unsupported.yml": (
        "datasets.0.type datasets.1.roles_to_train optimizer lr_scheduler neftune_noise_alpha weight_decai"
    ),
    "llama-factory-galore.yaml": "use_galore dataset.shop_photos.columns.images template",
    "llama-factory-ppo.yaml": "stage",
    "trl-dora.yaml": "use_dora lora_target_modules loss_type",
    "trl-ipo.yaml": "loss_type sync_ref_model",
}
TRL = {"model_name_or_path": "org/model", "dataset_name": "org/rows"}
AXOLOTL = {"base_model": "org/model", "datasets": [{"path": "org/rows", "type": "alpaca"}], "learning_rate": 1e-5}


class Offline:
    """An inspector that reaches nothing."""

    model = columns = count_rows = staticmethod(lambda *_: None)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return write_project(tmp_path_factory.mktemp("project"))


@pytest.fixture
def project(written, monkeypatch):
    monkeypatch.chdir(written)
    measure_once(monkeypatch)


def as_typed(text, tmp_path):
    (tmp_path / "typed.yaml").write_text(text)
    return read_file(tmp_path / "typed.yaml", "").sections


def offline(tmp_path, settings, *overrides, **options):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(settings))
    return translate(tmp_path / "config.yaml", Offline(), overrides, **options)


def inspected(tmp_path, settings, *overrides):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(settings))
    return translate(tmp_path / "config.yaml", FileInspector(tmp_path), overrides)


def blamed(failure):
    return re.findall(r"^  \S+ (\S+)", str(failure.value), re.MULTILINE)


def test_every_config_is_listed():
    assert {path.name for path in CONFIGS.iterdir()} == {"README.md", *TRANSLATED, *REFUSED}


@pytest.mark.slow
@pytest.mark.usefixtures("project")
@pytest.mark.parametrize("name", TRANSLATED)
def test_a_config_becomes_a_recipe_that_passes_profile(name, tmp_path):
    result = init("--from", CONFIGS / name)
    recipe = as_typed(result.stdout, tmp_path)
    assert not plan(tmp_path / "typed.yaml").shortages
    del recipe["model"]["path"], recipe["data"]["path"]
    assert {title: keys for title, keys in recipe.items() if keys} == as_typed(TRANSLATED[name], tmp_path)
    assert "hf_not_a_real_token" not in result.output


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize("name", REFUSED)
def test_what_changes_the_result_is_refused_by_name(name):
    with pytest.raises(InputError) as failure:
        init("--from", CONFIGS / name)
    assert sorted(blamed(failure)) == sorted(REFUSED[name].split())


@pytest.mark.usefixtures("project")
def test_the_batch_counts_the_gpus_and_what_is_dropped_is_listed():
    result = init("--from", CONFIGS / "llama-factory-full.yaml", "--gpus", 8)
    recipe = yaml.safe_load(result.stdout)
    assert recipe["train"]["batch_size"] == 16
    assert recipe["data"]["path"] == [
        {"path": "data/alpaca.jsonl", "format": "alpaca", "max_rows": 30},
        {"path": "data/sharegpt.jsonl", "format": "sharegpt", "max_rows": 30},
    ]
    for key in ("deepspeed", "overwrite_cache", "plot_loss", "ddp_timeout", "per_device_eval_batch_size"):
        assert key in result.stderr
    assert "--gpus" not in result.stderr
    assert "deepspeed suggests several GPUs" in init("--from", CONFIGS / "llama-factory-full.yaml").stderr


@pytest.mark.usefixtures("project")
def test_a_refused_key_can_be_ignored_or_replaced(tmp_path):
    result = init("--from", CONFIGS / "axolotl-qlora.yml", "--ignore", "load_in_4bit", "lora.rank=2")
    assert "load_in_4bit: Ignored" in result.stderr and yaml.safe_load(result.stdout)["lora"]["rank"] == 2
    settings = TRL | {"reward_funcs": ["get_soft_overlong_punishment"]}
    with pytest.raises(InputError, match=r"Add objective\.rewards="):
        offline(tmp_path, settings)
    assert offline(tmp_path, settings, "objective.rewards=final_number").draft.get("train.batch_size") == "1"


def test_anothers_fp8_is_replaced_only_on_request(tmp_path):
    settings = AXOLOTL | {"bf16": True, "fp8": True}
    with pytest.raises(InputError, match=r"fp8 has scales of its own.*Add train.precision=") as failure:
        offline(tmp_path, settings)
    assert blamed(failure) == ["fp8"]
    assert offline(tmp_path, settings, "train.precision=fp8").draft.get("train.precision") == "fp8"
    assert offline(tmp_path, settings | {"fp8": False}).draft.get("train.precision") == "bf16"


@pytest.mark.usefixtures("project")
def test_grpos_settings_and_rewards_are_translated(tmp_path):
    settings = TRL | {"reward_funcs": ["accuracy_reward", "think_format_reward"], "reward_weights": [1, 0.25]}
    settings |= {"gradient_accumulation_steps": 2, "steps_per_generation": 8, "epsilon_high": 0.28}
    settings |= {"scale_rewards": False, "mask_truncated_completions": True}
    recipe = yaml.safe_load(offline(tmp_path, settings).draft.to_yaml(""))
    math, pattern = recipe["objective"].pop("rewards")
    assert (math, pattern["weight"], recipe["data"]["columns"]) == ("math", 0.25, {"answer": "solution"})
    wanted = {"updates": 4, "clip_ratio_high": 0.28, "scale_rewards": "none", "mask_cut_off": True}
    assert wanted.items() <= recipe["objective"].items()
    assert offline(tmp_path, settings | {"steps_per_generation": 2}).draft.get("objective.clip_ratio_high") is None
    refused = {
        "steps_per_generation": 3,
        "reward_weights": [1],
        "scale_rewards": "rank",
        "num_iterations": 2,
        "delta": 2,
    }
    for key, value in (refused | {"reward_funcs": ["accuracy_reward", "shop.rewards.is_short"]}).items():
        with pytest.raises(InputError, match=key):
            offline(tmp_path, settings | {key: value})


def test_every_argument_of_transformers_is_known(tmp_path):
    """At its default, none is refused, and none changes the recipe from what the trainer's own default gives."""
    fields = dataclasses.fields(TrainingArguments)
    plain = {key.name: key.default for key in fields if isinstance(key.default, str | int | float)}
    plain = {name: getattr(value, "value", value) for name, value in plain.items() if name != "do_train"}
    assert offline(tmp_path, TRL | plain).draft.get("optimizer.lr") == "5.0e-05"
    with pytest.raises(InputError) as failure:
        offline(tmp_path, TRL | {key.name: "1" for key in fields} | {"new_trick": False})
    assert re.findall(r"(\w+) is not known", str(failure.value)) == ["new_trick"]


@pytest.mark.parametrize("odd", ["many", -3, [1, [2]], {"a": {"b": 1}}, True, 1e30, ""])
@pytest.mark.parametrize("name", ["axolotl-full-packed.yml", "llama-factory-lora-packed.yaml", "trl-grpo.yaml"])
@pytest.mark.usefixtures("project")
def test_values_of_the_wrong_type_are_blamed(name, odd, tmp_path):
    settings = yaml.safe_load((CONFIGS / name).read_text())
    kept = ("stage", "finetuning_type")
    with pytest.raises(InputError, match="cannot be translated"):
        offline(tmp_path, {key: value if key in kept else odd for key, value in settings.items()})


def test_settings_that_do_not_go_together_are_refused(tmp_path):
    settings = AXOLOTL | {"val_set_size": 0.1, "test_datasets": AXOLOTL["datasets"]}
    with pytest.raises(InputError, match="evaluation takes one"):
        offline(tmp_path, settings)
    (tmp_path / "zero.json").write_text('{"scheduler": {"type": "WarmupDecayLR"}}')
    with pytest.raises(InputError, match="a schedule of its own"):
        offline(tmp_path, AXOLOTL | {"deepspeed": "zero.json"})


@pytest.mark.slow
@pytest.mark.usefixtures("project")
def test_trl_balances_experts_unless_told(tmp_path):
    mixture = str(families.save("qwen2_moe", tmp_path / "mixture"))
    settings = {"model_name_or_path": mixture, "dataset_name": "data/messages.jsonl"}
    assert inspected(tmp_path, settings).draft.get("model.overrides") == {"output_router_logits": "true"}
    draft = inspected(
        tmp_path, settings | {"router_aux_loss_coef": 0.5}, "model.overrides.router_aux_loss_coef=2"
    ).draft
    assert draft.get("model.overrides") == {"output_router_logits": "true", "router_aux_loss_coef": "2"}
    dense = settings | {"model_name_or_path": "models/llama-chat", "router_aux_loss_coef": 0}
    assert inspected(tmp_path, dense).draft.get("model.overrides") is None
    pairs = settings | {"dataset_name": "data/chat_pairs.jsonl"}
    assert any("DPO has no balancing loss" in note for note in inspected(tmp_path, pairs).notes)
    with pytest.raises(InputError, match="DPO has no balancing loss"):
        inspected(tmp_path, pairs | {"router_aux_loss_coef": 0.5})


@pytest.mark.slow
@pytest.mark.usefixtures("project")
def test_trls_loss_mask_goes_by_the_columns_that_the_hub_lists(tmp_path, monkeypatch):
    def draft_for(columns, **more):
        info = datasets.DatasetInfo(features=datasets.Features(dict.fromkeys(columns, datasets.Value("string"))))
        monkeypatch.setattr(datasets, "load_dataset_builder", lambda *_: SimpleNamespace(info=info))
        return inspected(tmp_path, TRL | {"model_name_or_path": "models/llama-chat"} | more).draft

    assert draft_for(["prompt", "completion"]).get("data.train_on") is None
    assert draft_for(["chosen", "rejected"]).get("objective.name") == "dpo"
    assert draft_for(["body"], dataset_text_field="body").get("data.columns") == {"text": "body"}
    chats = draft_for(["messages", "body"], dataset_text_field="body")
    assert [chats.get(f"data.{key}") for key in ("train_on", "format", "columns")] == ["all", None, None]


@pytest.mark.slow
@pytest.mark.usefixtures("project")
def test_llama_factorys_sets_keep_their_sizes_and_columns(tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"instruction": "A", "output": "B", "system": "C"}) + "\n")
    named = {"prompt": "instruction", "response": "output", "system": "system"}
    index = {"repeated": {"num_samples": 3}, "with_system": {"columns": named}}
    index = {name: {"file_name": "rows.jsonl"} | more for name, more in index.items()}
    (tmp_path / "dataset_info.json").write_text(json.dumps(index))
    settings = {"model_name_or_path": "models/llama-chat", "dataset_dir": str(tmp_path), "dataset": "repeated"}
    draft = inspected(tmp_path, settings).draft
    assert (draft.get("data.path")[0]["weight"], draft.get("data.ignore_columns")) == ("3", ["system"])
    assert inspected(tmp_path, settings | {"max_samples": 2}).draft.get("data.path")[0]["weight"] == "2"
    with pytest.raises(InputError, match="names the column system for only some"):
        inspected(tmp_path, settings | {"dataset": "repeated,with_system"})


@pytest.mark.parametrize(
    "settings",
    [
        TRL | {"use_peft": True, "lora_r": 16, "lora_alpha": 8, "use_rslora": True},
        AXOLOTL | {"adapter": "lora", "lora_r": 16, "lora_alpha": 8, "peft_use_rslora": True},
        {"model_name_or_path": "a/b", "dataset": "c/d", "dataset_dir": "ONLINE", "lora_rank": 4, "use_rslora": True}
        | {"lora_alpha": 16},
    ],
)
def test_rslora_keeps_its_scale(settings, tmp_path):
    assert offline(tmp_path, settings).draft.get("lora.alpha") == "32"


def test_patience_is_not_stretched_to_epochs(tmp_path):
    settings = AXOLOTL | {"val_set_size": 0.1, "eval_steps": 0.05, "early_stopping_patience": 3}
    with pytest.raises(InputError, match=r"early_stopping_patience .* Add train\.eval_every="):
        offline(tmp_path, settings)
    assert offline(tmp_path, settings, "train.eval_every=7").draft.get("train.patience") == "3"


def test_text_stays_text(tmp_path):
    folder = "out: #1 ${oc.env:HOME} \\${x} \x1b[31m\u202e\u2028\n\xa0é"
    settings = AXOLOTL | {"output_dir": str(tmp_path / folder), "tokens": ["007", "null", "~"]}
    text = offline(tmp_path, settings).draft.to_yaml(f"From {folder}")
    assert text.replace("\n", "").isprintable()
    (tmp_path / "recipe.yaml").write_text(text)
    recipe = load_recipe(str(tmp_path / "recipe.yaml"), [])
    assert (recipe.output.dir.name, recipe.model.add_tokens) == (folder, ("007", "null", "~"))


@pytest.mark.parametrize("name", ["axolotl-defaults.yml", "llama-factory-full.yaml", "trl-defaults.yaml"])
def test_train_points_to_the_translation(name, tmp_path):
    config = tmp_path / "my config.yaml"
    config.write_bytes((CONFIGS / name).read_bytes())
    with pytest.raises(InputError, match=f"(?i)config of {name.split('-')[0]}") as failure:
        load_recipe(str(config), [])
    assert shlex.split(str(failure.value).splitlines()[-1])[:4] == ["megatrain", "init", "--from", str(config)]


def test_a_recipe_is_not_translated(tmp_path):
    with pytest.raises(InputError, match="A recipe needs no translation"):
        offline(tmp_path, {"model": {"path": "org/model"}, "num_train_epochs": 2})
