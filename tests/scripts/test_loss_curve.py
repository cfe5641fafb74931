"""scripts/validate/check_loss_curve.py passes megatrain as it is, and fails it when it trains differently."""

import math
from dataclasses import replace

import pytest
import torch
from transformers import LlamaConfig

from scripts.validate import check_loss_curve as check
from tests.support.data.chat_fixtures import write_tiny_tokenizer
from tests.support.paths import CHECKOUT

pytestmark = pytest.mark.slow

TEXT = CHECKOUT / "LICENSE"


@pytest.fixture
def arguments(tmp_path):
    model = tmp_path / "model"
    model.mkdir()
    write_tiny_tokenizer(model)
    vocabulary = check.Tokenizer.from_file(str(model / "tokenizer.json")).get_vocab_size()
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    LlamaConfig(vocab_size=vocabulary, **sizes).save_pretrained(model)
    settings = ["--steps=20", "--batch-size=8", "--length=32", "--lr=3e-3", "resources.compile=false"]
    return [str(TEXT), f"--model={model}", *settings]


def test_megatrain_follows_plain_pytorch(arguments, tmp_path, capsys):
    assert check.main([*arguments, f"--chart={tmp_path / 'curves.png'}"]) == 0
    assert capsys.readouterr().out.count("Passed") == 2
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_rate_that_is_a_fifth_too_low_fails(arguments, monkeypatch, capsys):
    start = check.start_megatrain
    monkeypatch.setattr(check, "start_megatrain", lambda run, *rest: start(replace(run, lr=0.8 * run.lr), *rest))
    assert check.main(arguments) == 1
    assert "FAILED" in capsys.readouterr().out


def test_a_loss_that_is_not_a_number_fails():
    def flat(loss):
        return check.Curves([loss] * check.POINTS, [loss] * check.POINTS)

    assert [verdict.passed for verdict in check.judge(flat(2.05), flat(2.0), flat(2.1))] == [True, True]
    assert [verdict.passed for verdict in check.judge(flat(math.nan), flat(2.0), flat(2.1))] == [False, False]


def test_no_seed_trains_on_the_held_out_rows():
    rows, held_out = check.hold_out(torch.arange(37).unsqueeze(1), batch_size=2)
    first, second = (check.draw_batches(rows, 20, 2, seed).flatten().tolist() for seed in (0, 1))
    assert first != second
    assert set(first) == set(second) == set(range(37)) - set(held_out.flatten().tolist())


def test_a_text_that_is_too_short_is_refused(arguments):
    with pytest.raises(SystemExit, match="64 are needed"):
        check.main([*arguments, "--length=4096"])
