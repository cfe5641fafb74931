"""Models that select their keys train packed, through our attention, and with no square of a row's length."""

import json
from contextlib import ExitStack

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatrain_cli.events import TrainingEnded, TrainingStarted
from megatrain_cli.models.ops.attention import dispatch
from megatrain_cli.models.ops.attention.sparse import selection
from megatrain_cli.models.ops.attention.sparse.indexer import BlockwiseIndexer, PickedKeys
from megatrain_cli.models.ops.documents import describe_documents
from megatrain_cli.models.streamed import StreamedModel
from tests.engine.test_bf16 import ERRATIC, assert_as_close_as_autocast
from tests.support import families, sparse_models
from tests.support.generating import NEW, PROMPTS, generate
from tests.support.graph_counts import GraphCounts, trace_only
from tests.support.oracle import generate_plainly, load_plainly, train_plainly
from tests.support.sparse_models import OPTIMIZER, ROWS, SHORT_ROWS, TOP_K
from tests.support.tiny import assert_matches, in_steps, optimizer_keys, random_rows, train

pytestmark = pytest.mark.slow

SETTINGS = optimizer_keys(OPTIMIZER) | {"resources.micro_batch_tokens": 64}


class WhileTraining(list):
    """A list of events that has a context open during the steps, and so not during the self-check."""

    def __init__(self, context):
        self._context = context
        self._stack = ExitStack()

    def append(self, event):
        if isinstance(event, TrainingStarted):
            self._stack.enter_context(self._context)
        elif isinstance(event, TrainingEnded):
            self._stack.close()


class Calls:
    """A context that collects the results of a function."""

    def __init__(self, owner, name):
        self._patch = pytest.MonkeyPatch()
        self._place = owner, name
        self.results = []

    def __enter__(self):
        function = getattr(*self._place)

        def watched(*args, **kwargs):
            self.results.append(function(*args, **kwargs))
            return self.results[-1]

        self._patch.setattr(*self._place, watched)

    def __exit__(self, *_):
        self._patch.undo()


def assert_trains_exactly(folder, model_type, rows, settings, **options):
    model = sparse_models.save(model_type, folder / "model")
    outcome = train(folder, model, rows, SETTINGS | settings, **options)
    assert_matches(outcome, train_plainly(model, in_steps(rows, 4), **OPTIMIZER))
    method = json.loads((folder / "run/summary.json").read_text())["method"]
    assert method["attention"] == "megatrain"
    assert method["rows"] == ("packed" if settings.get("data.packing", True) else "padded")


@pytest.mark.parametrize("model_type", sparse_models.SETTINGS)
def test_documents_on_both_sides_of_the_top_k(tmp_path, monkeypatch, model_type):
    """The indexers' weights get no gradient, so they must not decay. Only the CPU breaks ties as the oracle does."""
    monkeypatch.setattr(selection, "WINDOW_BLOCK", 7)  # several blocks, which end within groups of keys
    assert_trains_exactly(tmp_path, model_type, ROWS, {}, kept_layers=1, layers_kept_on_host=1)


@pytest.mark.gpu_tier
@pytest.mark.parametrize("model_type", ["hy_v4", "deepseek_v4", "minimax_m3_vl_text"])
def test_whole_rows_on_each_device(tmp_path, device, model_type):
    """These have sinks, summaries, and picks for each head."""
    heads = {} if "minimax" in model_type else {"index_n_heads": 32}  # enough that no scores tie
    model = sparse_models.save(model_type, tmp_path / "model", **heads)
    rows = random_rows(8, 21, 21)
    outcome = train(tmp_path, model, rows, SETTINGS | {"resources.device": device})
    assert_matches(outcome, train_plainly(model, in_steps(rows, 4), **OPTIMIZER))


def test_padded_rows_with_the_reference_arithmetic(tmp_path):
    rows = random_rows(8, 19, 19)
    rows[1] = random_rows(1, 10, 10)[0]
    assert_trains_exactly(tmp_path, "hy_v4", rows, {"data.packing": False, "model.attention": "eager"})


@pytest.mark.parametrize("model_type", ["hy_v4", "minimax_m3_vl_text"])
def test_within_the_top_k_attention_is_plain(tmp_path, monkeypatch, model_type):
    """Neither the run nor its self-check may select."""
    monkeypatch.delattr(BlockwiseIndexer, "pick")
    monkeypatch.delattr(dispatch, "attend_selected")
    assert_trains_exactly(tmp_path, model_type, SHORT_ROWS, {}, kept_layers=2)


def test_the_recompute_reads_the_picks_that_later_layers_did(tmp_path):
    """In bf16 its input is rounded, so picking again would give others. Two indexers see two long documents."""
    picked = Calls(BlockwiseIndexer, "_pick_in")
    model = sparse_models.save("glm_moe_dsa", tmp_path / "model")
    train(tmp_path, model, ROWS[:4], SETTINGS, events=WhileTraining(picked))
    assert len(picked.results) == 2 * 2


@pytest.mark.parametrize("key", ["glm_moe_dsa", "deepseek_v4", "llama4"])
def test_changing_one_packed_example_changes_no_others_logits(tmp_path, key):
    model = (families if key == "llama4" else sparse_models).save(key, tmp_path / "model")
    rows = [{"input_ids": row["input_ids"]} for row in (ROWS[1], ROWS[6], ROWS[5], ROWS[3])]
    found = []
    for name, first in (("same", rows[0]), ("changed", {"input_ids": rows[0]["input_ids"][::-1]})):
        logits = Calls(StreamedModel, "epilogue")
        train(tmp_path / name, model, [first, *rows[1:]], SETTINGS, events=WhileTraining(logits))
        found.append(torch.cat(logits.results).detach())
    trained = len(rows[0]["input_ids"]) - 1
    assert (found[0][:trained] - found[1][:trained]).abs().max() > 0.1
    torch.testing.assert_close(found[0][trained:], found[1][trained:], rtol=0, atol=1e-5)


@pytest.mark.parametrize("model_type", ["glm_moe_dsa", "deepseek_v4"])
def test_bf16(tmp_path, device, model_type):
    model = sparse_models.save(model_type, tmp_path / "model", index_n_heads=32)
    assert_as_close_as_autocast(tmp_path, model, random_rows(24, 6, 24), device, {}, ERRATIC)


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["glm_moe_dsa", "deepseek_v4"])
def test_bf16_compiled(tmp_path, model_type):
    model = sparse_models.save(model_type, tmp_path / "model", index_n_heads=32)
    torch.compiler.reset()
    assert_as_close_as_autocast(tmp_path, model, random_rows(48, 6, 40), "cuda", {"resources.compile": True}, ERRATIC)


@pytest.mark.parametrize("model_type", ["qwen4_moe_text", "deepseek_v4"])
def test_generation(tmp_path, model_type):
    heads = {"indexer_n_heads" if "qwen" in model_type else "index_n_heads": 32}
    model = sparse_models.save(model_type, tmp_path / "model", eos_token_id=None, **heads)
    plain = load_plainly(model)
    assert generate(model, cache_on_host=True) == [generate_plainly(plain, prompt, NEW) for prompt in PROMPTS]


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in filter(torch.is_tensor, tree_leaves(result)):  # an expanded view takes no memory
            self.size = max(self.size, min(tensor.numel(), tensor.untyped_storage().nbytes() // tensor.itemsize))
        return result


@pytest.mark.parametrize("model_type", ["deepseek_v32", "deepseek_v4", "doge"])
def test_a_long_row_makes_no_square(tmp_path, monkeypatch, model_type):
    length = 2048
    monkeypatch.setattr(selection, "SELECTION_PAIRS", 160 * length)
    changes = {"max_position_embeddings": length} | ({} if model_type == "doge" else {"index_topk": 64})
    model = sparse_models.save(model_type, tmp_path / "model", **changes)
    largest = LargestTensor()
    rows = random_rows(1, length, length)
    train(tmp_path, model, rows, {"resources.micro_batch_tokens": length}, events=WhileTraining(largest))
    assert 64 * length <= largest.size < length**2 / 6


def test_backward_keeps_no_blocks_mask(monkeypatch):
    length = 512
    monkeypatch.setattr(selection, "WINDOW_BLOCK", 32)
    inputs = tuple(torch.randn(1, 1, length, 8, requires_grad=True) for _ in range(3))
    own_key_only = PickedKeys(TOP_K, indices={0: torch.arange(length).view(1, length, 1)})
    documents = describe_documents([length], False, torch.device("cpu"), widest_flash_head=0, reference=False)
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = selection.attend_selected(None, inputs, own_key_only, documents, 1.0, 0.0, None)
    torch.testing.assert_close(output[0, TOP_K:, 0], inputs[2][0, 0, TOP_K:])
    assert 0 < sum(saved.values()) < 2 * sum(part.nbytes for part in inputs)


def test_nothing_is_compiled_after_the_second_step(tmp_path, monkeypatch):
    """The first steps have no document past the top-k, and the later ones have more and more."""
    trace_only(monkeypatch)
    layers = {"num_hidden_layers": 2, "indexer_types": ["full", "shared"], "mlp_layer_types": ["dense", "dense"]}
    model = sparse_models.save("glm_moe_dsa", tmp_path / "model", **layers)
    steps = [(3, 4, 5, 6), (7, 7, 6, 5), (30, 4, 9, 3), (12, 13, 14, 23), (26, 25, 21, 17)]
    rows = [random_rows(1, length, length, seed=length)[0] for lengths in steps for length in lengths]
    train(tmp_path, model, rows, SETTINGS | {"resources.compile": True}, events=(counts := GraphCounts()))
    assert len(counts) == len(steps) and 0 < counts[1] == counts[-1], counts
