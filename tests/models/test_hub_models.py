"""GPT-2's real files: old names without a prefix, stale mask buffers, tied weights and learnt positions."""

import pytest
from huggingface_hub import hf_hub_download

from megatrain_cli.errors import InputError
from megatrain_cli.events import Notice
from scripts.validate.check_hub_models import GPT2, NO_DROPOUT, SENTENCES, shapes_in, train_gpt2_plainly
from tests.support.tiny import OPTIMIZER, optimizer_keys, train

pytestmark = pytest.mark.slow


def test_gpt2_trains_from_its_hub_id_as_in_plain_transformers(tmp_path):
    optimizer = OPTIMIZER | {"lr": 1e-4}
    texts = SENTENCES[:2]
    events = []
    settings = {"model.overrides": NO_DROPOUT, "train.max_steps": 2, **optimizer_keys(optimizer)}
    outcome = train(tmp_path, GPT2, [{"text": text} for text in texts], settings, events=events)
    oracle = train_gpt2_plainly(texts, 2, **optimizer)
    assert outcome.losses == pytest.approx(oracle.losses, rel=1e-5)
    # The oracle's fp32 norm of a table this large is itself off by 3e-5.
    assert outcome.norms == pytest.approx(oracle.norms, rel=1e-4)
    assert outcome.weights.keys() == oracle.weights.keys()
    # A step moves a weight by up to 1e-4. The largest are near 17, where fp32's spacing is 2e-6.
    assert max((outcome.weights[name] - weight).abs().max() for name, weight in oracle.weights.items()) < 5e-6
    export = tmp_path / "run" / "model" / "model.safetensors"
    assert shapes_in(export) == shapes_in(hf_hub_download(GPT2, "model.safetensors"))
    assert not [event for event in events if isinstance(event, Notice) and event.warning]


def test_gpt2_refuses_an_example_longer_than_its_positions(tmp_path):
    with pytest.raises(InputError, match=r"1,025 tokens.* 1,024 positions.*data\.max_length=1024"):
        train(tmp_path, GPT2, [{"input_ids": [5] * 1025}])
