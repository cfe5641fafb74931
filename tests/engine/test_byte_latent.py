"""The Byte Latent Transformer, whose middle layers run on patches of bytes, against plain PyTorch."""

import math
from functools import cache

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from megatrain_cli.models.streamed import StreamedModel
from tests.support.families import randomise
from tests.support.generating import PROMPTS, generate
from tests.support.oracle import generate_plainly, load_plainly, train_plainly
from tests.support.tiny import OPTIMIZER, assert_matches, in_steps, random_rows, tensors_in, train

pytestmark = pytest.mark.slow

ROWS = random_rows(8)
VOCABULARY = 128
# The latent layers' width, and the longest patch. At 48, a projection comes before them.
VARIANTS = {"plain": (64, None), "projected and split": (48, 3)}


def config_of(variant):
    width, longest_patch = VARIANTS[variant]
    part = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 48}
    of_bytes = part | {"vocab_size": VOCABULARY}
    return AutoConfig.for_model(
        "blt",
        vocab_size=VOCABULARY,
        encoder_hash_byte_group_vocab=50,
        local_attention_window_len=8,
        patching_threshold=math.log(VOCABULARY) - 0.5,
        max_patch_length=longest_patch,
        patcher_config=dict(of_bytes),
        encoder_config=of_bytes | {"hidden_size_global": width},
        decoder_config=of_bytes | {"hidden_size_global": width, "num_hidden_layers": 2},
        global_config=part | {"hidden_size": width, "num_hidden_layers": 3},
    )


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(variant):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config_of(variant), dtype=torch.float32)
        randomise(model)
        folder = tmp_path_factory.mktemp("blt") / "model"
        model.save_pretrained(folder)
        ids = torch.tensor([max((row["input_ids"] for row in ROWS), key=len)])
        _, lengths, _ = model.model.patcher(ids, patch_size=4, threshold=model.config.patching_threshold)
        assert len(lengths.unique()) > 2
        return folder

    return save


@pytest.mark.parametrize(
    ("variant", "placement"),
    [
        pytest.param("plain", {"kept_layers": 6}, marks=pytest.mark.gpu_tier),
        ("projected and split", {"pass_tokens": 48, "saved_on_host": 4}),
    ],
)
def test_training_matches(tmp_path, saved, device, variant, placement):
    model = saved(variant)
    settings = {"resources.device": device, "resources.micro_batch_tokens": 48}
    outcome = train(tmp_path, model, ROWS, settings, **placement)
    assert_matches(outcome, train_plainly(model, in_steps(ROWS, 4), **OPTIMIZER))
    assert tensors_in(tmp_path / "run/model").keys() == tensors_in(model).keys()


@pytest.mark.gpu_tier
def test_rows_with_empty_patches_train_in_bf16(tmp_path, saved, device):
    """Rounding moves a few patches' ends, so the losses are only near."""
    outcome = train(tmp_path, saved("plain"), ROWS, {"resources.device": device, "train.precision": "bf16"})
    oracle = train_plainly(saved("plain"), in_steps(ROWS, 4), **OPTIMIZER)
    assert outcome.losses == pytest.approx(oracle.losses, rel=0.03)
    assert outcome.norms == pytest.approx(oracle.norms, rel=0.2)


@pytest.mark.parametrize("variant", VARIANTS)
def test_generation_matches(saved, device, variant):
    plain = load_plainly(saved(variant))
    expected = [generate_plainly(plain, prompt, 6, use_cache=False) for prompt in PROMPTS[2:5]]
    assert generate(saved(variant), PROMPTS[2:5], f"resources.device={device}", max_new_tokens=6) == expected


def test_at_full_size_the_latent_layers_stream_and_the_hashed_table_stays_on_the_host():
    layout = StreamedModel(AutoConfig.for_model("blt"), torch.device("cpu")).layout
    assert len(layout.layers) == 2 + 25 + 1
    assert [table.unit.size for table in layout.host_tables] == [6 * 500_002 * 1024]
    assert max(unit.size for unit in layout.device_units) < 200_000_000
