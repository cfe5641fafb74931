"""The survey of every architecture can fail, and the kinds of fault that it found stay mended."""

import os
import time

import pytest
from transformers import AutoConfig

from megatrain_cli.selfcheck.shrink import shrink
from scripts.validate import check_architectures as survey
from scripts.validate.check_architectures import CRASH, EXACT, REFUSED, WRONG, Result
from tests.support import tiny


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("gpt_bigcode", Result(EXACT, "packed, our attention")),  # reshapes its last hidden state like its ids
        ("ctrl", Result(EXACT, "packed, our attention")),  # scales its embedding in place
        ("minimax", Result(EXACT, "padded, our attention")),  # saves its causal mask among its weights
        ("zamba2", Result(EXACT, "packed, our attention")),  # has numbered adapters that nothing uses
        ("roformer+is_decoder", Result(EXACT, "padded, its own eager attention")),  # is built with a frozen table
        ("phi4_multimodal", Result(EXACT, "packed, our attention")),  # shrunk, its audio tower is the larger stack
        ("bart", Result(REFUSED, "its own loss is not the cross-entropy of each next token")),
    ],
)
def test_a_type(case, expected):
    assert survey.check(case) == expected


@pytest.mark.parametrize(
    ("case", "way"),
    [
        ("bloom", "plain decoding loop"),
        ("openai-gpt", "cannot use a cache"),
        pytest.param(
            "granitemoehybrid", "the fast loop", marks=pytest.mark.slow
        ),  # here transformers' own cache will not do
    ],
)
def test_a_type_generates(case, way):
    result = survey.check_generation(case)
    assert result.outcome == EXACT and way in result.detail


def test_the_refusal_of_an_encoder_names_the_setting():
    result = survey.check("bert")
    assert result.outcome == REFUSED
    assert result.detail.endswith("(is_decoder is false in its config)")


@pytest.mark.slow
def test_a_reduction_does_not_hide_a_refusal(monkeypatch):
    monkeypatch.setitem(survey.COMPLETIONS, "opt", {"layerdrop": 0.1})
    monkeypatch.setitem(survey.REDUCTIONS, "opt", {"layerdrop": 0.0})
    result = survey.check("opt")
    assert result.outcome == REFUSED
    assert result.detail.startswith("at full size, it skips layers at random")


@pytest.mark.slow
def test_a_deep_model_with_sharp_attention_passes_at_full_size():
    assert survey.check_full_size("muse_spark").outcome == EXACT


def test_an_indexer_keeps_enough_heads_that_tokens_do_not_tie():
    config = shrink(AutoConfig.for_model("deepseek_v32"), 5000)
    assert (config.num_attention_heads, config.index_n_heads) == (4, 32)


def test_a_run_that_strays_by_a_percent_is_wrong(monkeypatch):
    def stray(folder, model, rows, settings):
        return tiny.train(folder, model, rows, settings | {"optimizer.lr": 1.01 * tiny.OPTIMIZER["lr"]})

    monkeypatch.setattr(survey, "train", stray)
    assert survey.check("llama").outcome == WRONG


def test_the_lists_of_the_page_sort_the_types_by_outcome():
    results = {
        "b": Result(EXACT, "packed, our attention, fp32 only"),
        "a": Result(EXACT, "packed, our attention"),
        "c": Result(EXACT, "padded, our attention"),
        "d": Result(REFUSED, "its tokens see later ones"),
    }
    counts, *lists = survey.lists(results).split("\n\n")
    assert "3 of 4 cases were exact, 1 were refused, and none went wrong" in counts.replace("\n", " ")
    assert lists == ["**Exact, with packing:** a, b (in fp32 only).", "**Exact, with padding:** c.", "**Refused:** d."]


def test_a_worker_that_dies_or_hangs_is_a_crash():
    def job(case):
        if case == "dies":
            os._exit(1)
        time.sleep(600 if case == "hangs" else 0)
        return Result(EXACT, case)

    results = dict(survey.in_workers(job, ["dies", "ends"], jobs=2, seconds=300))
    results |= survey.in_workers(job, ["hangs"], jobs=1, seconds=1)
    assert results == {
        "dies": Result(CRASH, "its process died"),
        "hangs": Result(CRASH, "no result in 1 s"),
        "ends": Result(EXACT, "ends"),
    }
