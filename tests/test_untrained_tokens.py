"""The warning about special tokens whose embeddings were never trained."""

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from megatrain_cli.events import Notice
from megatrain_cli.train.untrained_tokens import untrained_rows
from tests.chat_fixtures import SPECIAL_TOKENS, chat, write_tiny_tokenizer
from tests.tiny import edit_tensors, save_model, train

START, END, UNUSED = (SPECIAL_TOKENS.index(token) for token in ("<|im_start|>", "<|im_end|>", "<|eot_id|>"))
ROWS = [{"messages": chat("Hello there.", "It is Paris.")}] * 2
ADDED = list(range(19_900, 19_950))


@pytest.fixture
def table():
    """Off centre, as real tables are."""
    return np.random.default_rng(0).normal(0.01, 0.02, (20_000, 64)).astype(np.float32)


def found_in(table, used, added=ADDED):
    return untrained_rows(lambda ids: table[list(ids)], len(table), used, added)


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_zeros_twins_and_the_mean_are_found_at_any_scale(table, scale):
    zero, tiny, twin, average, trained = ADDED[:5]
    table[zero] = 0
    table[tiny] *= 1e-5
    table[twin] = table[ADDED[-2]] + 0.02 * table[5]
    table[average] = table.mean(axis=0)
    assert found_in(table * scale, [zero, tiny, twin, average, trained]) == [zero, tiny, twin, average]


def test_a_short_row_among_zeros_is_trained(table):
    table[ADDED[1:]] = 0
    table[ADDED[0]] *= 0.02
    assert found_in(table, ADDED[:2]) == ADDED[1:2]


def test_the_rows_read_are_bounded(table):
    asked = []
    untrained_rows(lambda ids: asked.extend(ids) or table[list(ids)], len(table), [7], range(10_000))
    assert len(asked) == 2 * 1024 + 1


def test_every_used_row_is_judged(table):
    table[2500] = 0
    assert found_in(table, range(3000)) == [2500]


def test_a_real_chat_model_trained_its_chat_tokens_and_not_the_others():
    path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    table = load_file(path)["model.embed_tokens.weight"].float().numpy()
    end_of_text, start, end, gh_stars = 0, 1, 2, 7
    assert found_in(table, [end_of_text, start, end, gh_stars], range(17)) == [gh_stars]


def make_model(folder, zeroed, **changes):
    save_model(folder, **{"vocab_size": write_tiny_tokenizer(folder), "pad_token_id": None} | changes)
    edit_tensors(folder, lambda tensors: [tensors["model.embed_tokens.weight"][id_].zero_() for id_ in zeroed])
    return folder


def warnings_of(tmp_path, model, settings=None):
    events = []
    train(tmp_path, model, ROWS, settings, events=events)
    return [event.text for event in events if isinstance(event, Notice) and event.warning]


@pytest.mark.parametrize(("tied", "precision"), [(False, "fp32"), (True, "bf16")])
def test_a_run_names_the_untrained_tokens_that_it_uses(tmp_path, device, tied, precision):
    model = make_model(tmp_path / "model", [END, UNUSED], tie_word_embeddings=tied)
    (warning,) = warnings_of(tmp_path, model, {"train.precision": precision, "resources.device": device})
    assert ": <|im_end|>. A short run may not" in warning and "model.freeze" not in warning


def test_a_frozen_table_is_named(tmp_path):
    model = make_model(tmp_path / "model", [START, END])
    (warning,) = warnings_of(tmp_path, model, {"model.freeze": "*.embed_tokens.*", "train.precision": "bf16"})
    assert ": <|im_start|>, <|im_end|>. model.freeze covers model.embed_tokens.weight" in warning


def test_unused_tokens_and_the_padding_row_get_no_warning(tmp_path):
    assert warnings_of(tmp_path, make_model(tmp_path / "model", [END, UNUSED], pad_token_id=END)) == []


def test_a_resumed_run_does_not_warn_again(tmp_path):
    model = make_model(tmp_path / "model", [END])
    settings = {"model.freeze": "*.embed_tokens.*", "output.checkpoint_every": 1}
    assert len(warnings_of(tmp_path, model, settings)) == 1
    (tmp_path / "run" / "summary.json").unlink()
    events = []
    train(tmp_path, model, ROWS, settings, events=events)
    notices = " ".join(event.text for event in events if isinstance(event, Notice))
    assert "Resuming from" in notices and "untrained" not in notices
