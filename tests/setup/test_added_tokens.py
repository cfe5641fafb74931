"""From a base model to a chat model: `chatml`, borrowed templates, and the tokens that they and the recipe add."""

import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

from megatrain_cli.checkpoint.grown_tables import with_grown_tables
from megatrain_cli.checkpoint.lora.adapter import array_of
from megatrain_cli.checkpoint.tensors import Tensor
from megatrain_cli.commands.convert import convert_model
from megatrain_cli.data.load import load_data
from megatrain_cli.data.tokenizer.load import load_tokenizer
from megatrain_cli.errors import InputError
from megatrain_cli.models.source.config import locate_model, with_room_for
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.recipe.dump import recipe_to_yaml
from megatrain_cli.recipe.load import load_recipe
from megatrain_cli.recipe.schema import ModelSettings
from megatrain_cli.run_files import checkpoint_path
from megatrain_cli.setup.inputs import open_inputs
from megatrain_cli.system.caches import cache_folder
from tests.support import hashing_models
from tests.support.data.chat_fixtures import EOS, chat, write_tiny_tokenizer
from tests.support.oracle import load_plainly
from tests.support.tiny import assert_identical, save_model, tensors_in, train, write_recipe

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
ROWS = [{"messages": chat("Hello there", "Yes")}, {"messages": chat("Say hello", "One, two")}] * 2
# As Phi's does, it pieces the role's token together, and ends the whole chat with the EOS.
PHI = (
    "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content + '<|end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% else %}{{ eos_token }}{% endif %}"
)
PHIS_TOKENS = ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"]


def base_model(folder, *, spare_rows=0, adds=(), **changes):
    """A model with no template, and none of ChatML's tokens. Returns the tokenizer's size."""
    size = write_tiny_tokenizer(folder, None, eos=EOS, adds=adds)
    (folder / "tokenizer.json").write_text((folder / "tokenizer.json").read_text().replace("<|im_", "<|unused_"))
    settings = {"num_hidden_layers": 1, "eos_token_id": 1, "bos_token_id": 0, "pad_token_id": None} | changes
    save_model(folder, vocab_size=size + spare_rows, **settings)
    return size


def lender(folder):
    write_tiny_tokenizer(folder, PHI, eos="<|eot_id|>", more_special=[*PHIS_TOKENS, "<|never_written|>"])
    return str(folder)


def opened(folder, model, settings, rows=ROWS):
    """The source, and the text of the first example."""
    recipe, source = open_inputs(load_recipe(str(write_recipe(folder, model, rows, settings)), []), lambda _: None)
    data = load_data(recipe, source.tokenizer_folder, source.config.vocab_size, lambda _: None)
    return source, load_tokenizer(source.tokenizer_folder).decode(data.train[0].input_ids.tolist())


def logits_of(model, ids):
    with torch.no_grad():
        return model(input_ids=torch.tensor([ids])).logits


def test_each_form_of_the_keys_is_read_and_written_back(tmp_path):
    for given, tokens in (("chatml", False), ("org/Chat-2.5-7B", "<|a|>"), (str(tmp_path), ["<a>", "[b]"])):
        path = write_recipe(tmp_path, tmp_path, ROWS, {"data.chat_template": given, "model.add_tokens": tokens})
        recipe = load_recipe(str(path), [])
        assert str(recipe.data.chat_template) == given
        assert recipe.model.add_tokens == (tokens and tuple([tokens] if isinstance(tokens, str) else tokens))
        path.write_text(recipe_to_yaml(recipe))
        assert load_recipe(str(path), []) == recipe
    for override in ("data.chat_template=templates/gone.j2", "data.chat_template=llama3", "model.add_tokens=true"):
        with pytest.raises(InputError, match=r"chatml, or a chat model's folder|such as <\|tool\|>"):
            load_recipe(str(path), [override])


@pytest.mark.slow
def test_a_template_is_fitted_to_the_tokenizer(tmp_path):
    base = tmp_path / "base"
    size = base_model(base, adds=["bos"])
    source, text = opened(tmp_path, base, {"data.chat_template": "chatml"})
    assert text == "<s><|im_start|>user\nHello there<|im_end|>\n<|im_start|>assistant\nYes<|im_end|>\n"
    assert source.added_ids == (size, size + 1) and source.config.vocab_size == size + 2
    entries = sorted(cache_folder().glob("tokens/*"))
    opened(tmp_path, base, {"data.chat_template": "chatml"})
    assert sorted(cache_folder().glob("tokens/*")) == entries != []

    source, text = opened(tmp_path, base, {"data.chat_template": lender(tmp_path / "lender")})
    assert text.startswith("<s><|user|>Hello there<|end|><|assistant|>Yes<|end|>")
    assert load_tokenizer(source.tokenizer_folder).convert_ids_to_tokens(source.added_ids) == PHIS_TOKENS

    (tmp_path / "phi.jinja").write_text(PHI)
    (tmp_path / "zephyr.jinja").write_text(PHI.replace("'<|end|>'", "eos_token"))
    for name, tokens, count in (("phi.jinja", [], 4), ("phi.jinja", False, 0), ("zephyr.jinja", [], 0)):
        source, _ = opened(tmp_path, base, {"data.chat_template": str(tmp_path / name), "model.add_tokens": tokens})
        assert source.config.vocab_size == size + count

    with pytest.raises(InputError, match="cannot lend its template: it has no default chat template"):
        opened(tmp_path, base, {"data.chat_template": str(base)})
    with pytest.raises(InputError, match=r"Set data\.chat_template to chatml, to a chat model"):
        opened(tmp_path, base, {})


@pytest.mark.slow
@pytest.mark.parametrize(("tied", "spare_rows"), [(False, 0), (True, 8)])
def test_the_tables_grow_from_a_sound_start(tmp_path, tied, spare_rows):
    base = tmp_path / "base"
    size = base_model(base, spare_rows=spare_rows, tie_word_embeddings=tied, dtype=torch.bfloat16)
    settings = {"data.chat_template": "chatml", "model.add_tokens": ["<|tool|>", EOS], "optimizer.lr": 0}
    outcome = train(tmp_path, base, ROWS, settings)
    export = tmp_path / "run" / "model"
    tokenizer = AutoTokenizer.from_pretrained(export)
    assert tokenizer("<|tool|><|im_start|><|im_end|>")["input_ids"] == [size, size + 1, size + 2]
    assert tokenizer.eos_token == "<|im_end|>" and "<|tool|>" in tokenizer.all_special_tokens
    assert GenerationConfig.from_pretrained(export).eos_token_id == [1, size + 2]
    assert AutoConfig.from_pretrained(export).vocab_size == size + max(spare_rows, 3)
    for name in [EMBEDDING] if tied else [EMBEDDING, HEAD]:
        before, after = tensors_in(base)[name].float(), tensors_in(export)[name]
        assert torch.equal(after[:size], before[:size]) and torch.equal(after[size + 3 :], before[size + 3 :])
        spread = (before - before.mean(0)).norm(dim=1).median()
        assert 0.1 * spread < (after[size] - after[size + 1]).norm()
        assert (after[size : size + 2] - before.mean(0)).norm(dim=1).max() < 0.5 * spread
        assert torch.cosine_similarity(after[size + 2], before[1], dim=0) > 0.4  # the stop starts near the EOS
    model = load_plainly(export)
    losses = []
    for row in ROWS:
        prompt = tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True)["input_ids"]
        ids = tokenizer.apply_chat_template(row["messages"])["input_ids"][:-1]
        scores = logits_of(model, ids)[0, len(prompt) - 1 : -1]
        losses += torch.nn.functional.cross_entropy(scores, torch.tensor(ids[len(prompt) :]), reduction="none").tolist()
    assert outcome.losses == pytest.approx([sum(losses) / len(losses)], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("gone", ["lender", "base"])
def test_a_grown_run_resumes_and_converts(tmp_path, gone):
    base = tmp_path / "base"
    base_model(base)
    (tmp_path / "documents.jsonl").write_text('{"text": "Hello there."}\n')
    settings = {
        "data.chat_template": lender(tmp_path / "lender"),
        "data.path": [str(tmp_path / "whole" / "rows.jsonl"), str(tmp_path / "documents.jsonl")],
        "optimizer.schedule": "constant",
        "output.checkpoint_every": 1,
    }
    whole = train(tmp_path / "whole", base, ROWS, settings | {"train.max_steps": 2})
    train(tmp_path, base, ROWS, settings | {"train.max_steps": 1})
    shutil.rmtree(tmp_path / gone)
    assert_identical(train(tmp_path, base, ROWS, settings | {"train.max_steps": 2}), whole)
    convert_model(str(checkpoint_path(tmp_path / "run", 2)), tmp_path / "converted", None, None, None, lambda _: None)
    torch.testing.assert_close(dict(load_plainly(tmp_path / "converted").named_parameters()), whole.weights)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "converted")
    assert tokenizer.eos_token == "<|end|>"
    assert tokenizer.apply_chat_template(chat("Q", "A"), tokenize=False).endswith(f"A<|end|>{EOS}")


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False])
def test_an_adapter_holds_the_new_rows(tmp_path, tied):
    base = tmp_path / "base"
    size = base_model(base, tie_word_embeddings=tied)
    settings = {"data.chat_template": "chatml", "model.add_tokens": "<|unseen|>", "lora.rank": 2}
    settings |= {"output.checkpoint_every": 1}
    train(tmp_path, base, ROWS, settings | {"train.max_steps": 1})
    train(tmp_path, base, ROWS, settings | {"train.max_steps": 2})
    run = tmp_path / "run"
    ids = [5, size, size + 1, 9, size + 2]
    in_peft = AutoPeftModelForCausalLM.from_pretrained(run / "adapter")
    torch.testing.assert_close(logits_of(in_peft, ids), logits_of(load_plainly(run / "model"), ids), rtol=0, atol=2e-5)
    moved = shutil.copytree(base, tmp_path / "moved")  # so that the fingerprint is compared
    convert_model(str(run / "adapter"), tmp_path / "merged", None, "fp32", None, lambda _: None, base=str(moved))
    torch.testing.assert_close(tensors_in(tmp_path / "merged"), tensors_in(run / "model"), rtol=0, atol=0)
    assert AutoConfig.from_pretrained(tmp_path / "merged").vocab_size == size + 3
    with pytest.raises(InputError, match=r"adds <\|more\|>, for which the adapter .* has no row"):
        opened(tmp_path / "again", run / "adapter", {"model.add_tokens": "<|more|>"})


@pytest.mark.slow
@pytest.mark.parametrize("whole_tables", [True, False])
def test_pefts_adapter_on_a_grown_vocabulary_is_merged(tmp_path, whole_tables):
    base = tmp_path / "base"
    size = base_model(base, tie_word_embeddings=not whole_tables)
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<|new|>"])
    model = load_plainly(base)
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=64 if whole_tables else None)
    trained = {"modules_to_save": ["embed_tokens", "lm_head"]} if whole_tables else {"trainable_token_indices": [size]}
    adapted = get_peft_model(model, LoraConfig(target_modules=["q_proj"], init_lora_weights=False, **trained))
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    tokenizer.save_pretrained(tmp_path / "adapter")
    convert_model(str(tmp_path / "adapter"), tmp_path / "merged", None, None, None, lambda _: None)
    merged = load_plainly(tmp_path / "merged")
    torch.testing.assert_close(logits_of(merged, [5, size, 7]), logits_of(adapted, [5, size, 7]), rtol=0, atol=2e-5)


@pytest.mark.slow
def test_frozen_tables_cannot_learn_added_tokens(tmp_path):
    base_model(tmp_path / "base")
    with pytest.raises(InputError, match=r"<\|im_end\|>.*model\.freeze covers"):
        train(tmp_path, tmp_path / "base", ROWS, {"data.chat_template": "chatml", "model.freeze": "*embed_tokens*"})
    (tmp_path / "phi.jinja").write_text(PHI)
    for frozen, count in (("*embed_tokens*", 0), ("lm_head*", 0), ("*.mlp.*", 4)):
        settings = {"data.chat_template": str(tmp_path / "phi.jinja"), "model.freeze": frozen}
        assert len(opened(tmp_path / "from-a-file", tmp_path / "base", settings)[0].added_ids) == count


def source_of(folder, model_type, **settings):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": model_type} | settings))
    return locate_model(ModelSettings(path=str(folder)))


@pytest.mark.slow
def test_every_table_that_tokens_index_grows_and_no_other(tmp_path):
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    source = source_of(tmp_path / "gemma", "gemma4_text", vocab_size_per_layer_input=64, **sizes)
    model = StreamedModel(with_room_for(source, 66).config, torch.device("cpu"))
    layout = StreamedModel(source.config, torch.device("cpu")).layout
    stored = {name: tensor.shape for tensor in layout.tensors for name in tensor.names}
    stored |= {"mtp.embed_tokens.weight": (64, 32), "mtp.mlp.up_proj.weight": (64, 32)}
    tensors = [Tensor(name, "F32", array_of(shape, None)) for name, shape in stored.items()]
    grown = {tensor.name for tensor in with_grown_tables(tensors, model, 64) if tensor.array.shape[:1] == (66,)}
    assert grown == {EMBEDDING, HEAD, "model.embed_tokens_per_layer.weight", "mtp.embed_tokens.weight"}
    with pytest.raises(InputError, match="vocab_size_per_layer_input is below its vocab_size"):
        with_room_for(source_of(tmp_path / "short", "gemma4_text", vocab_size_per_layer_input=60, **sizes), 62)


@pytest.mark.slow
def test_a_table_of_each_tokens_experts_grows_too(tmp_path):
    base = hashing_models.save("deepseek_v4", tmp_path / "base")
    size = AutoConfig.from_pretrained(base).vocab_size
    words = Tokenizer(models.WordLevel({"a" if id_ == 5 else f"w{id_}": id_ for id_ in range(size)}, "w4"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(base)
    ids = [5, size, 7, size + 1, 9]
    outcome = train(tmp_path, base, [{"input_ids": ids}], {"model.add_tokens": ["<a>", "<b>"], "optimizer.lr": 0})
    export = tmp_path / "run" / "model"
    (name,) = (name for name in tensors_in(base) if name.endswith("tid2eid"))
    routes = tensors_in(base)[name]
    assert torch.equal(tensors_in(export)[name], torch.cat([routes, routes[:2]]))
    loss = torch.nn.functional.cross_entropy(logits_of(load_plainly(export), ids)[0, :-1], torch.tensor(ids[1:]))
    assert outcome.losses == pytest.approx([loss.item()], rel=1e-5)
