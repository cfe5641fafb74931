"""Several ranks and machines compute what one process does, which the other tests hold to plain PyTorch."""

import json
import shutil
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import pytest
import torch

from megatrain_cli.checkpoint.native import open_checkpoint
from megatrain_cli.core.layout import ALIGNMENT
from megatrain_cli.core.topology import Topology
from megatrain_cli.data.steps import share_out
from megatrain_cli.events import Notice
from tests.objectives import test_distill, test_dpo, test_grpo
from tests.support import families
from tests.support.oracle import train_plainly
from tests.support.quantized_models import save_quantized
from tests.support.ranks.launching import run_ranks
from tests.support.tiny import (
    OPTIMIZER,
    assert_matches,
    edit_tensors,
    in_steps,
    random_rows,
    read_metrics,
    read_outcome,
    save_model,
    tensors_in,
    train,
    write_recipe,
)

ROWS = random_rows(13)  # the last step has one example
SAVING = {"output.checkpoint_every": 2, "output.keep": 9, "resources.micro_batch_tokens": 24}
UNCLIPPED = {"optimizer.max_grad_norm": None}
HELD_OUT = {"data.eval_fraction": 0.25, "train.eval_every": 2}
ON_DISK = {"moments_on_disk": 9, "weights_on_disk": 4}
MODELS = {
    "untied": lambda folder: save_model(folder / "model"),
    "tied": lambda folder: save_model(folder / "model", "qwen3", tie_word_embeddings=True),
    "mixture": lambda folder: families.save("qwen2_moe", folder / "model"),
    "packed": lambda folder: save_quantized("qwen3_fp8", folder)[0],
    "chat": test_dpo.chat_model,
    "stopping": lambda folder: test_grpo.stopping(save_model(folder / "model", "qwen3")),
}


@dataclass
class Case:
    model: str
    settings: dict = field(default_factory=dict)
    placement: dict = field(default_factory=dict)
    objective: str = "sft"


CASES = {
    "plain": Case("untied"),
    "tied-unclipped-padded": Case("tied", UNCLIPPED | {"data.packing": False}),
    "evaluated-in-passes": Case("tied", HELD_OUT, {"pass_tokens": 24, "layers_saved_on_host": 4}),
    "residents": Case("untied", UNCLIPPED, {"pass_tokens": 24, "resident_layers": 2, "resident_embedding": True}),
    "in-parts-and-pieces": Case("tied", {"resources.micro_batch_tokens": 7}, {"part_size": 1280, "pass_tokens": 30}),
    "frozen": Case("untied", {"model.freeze": ["*embed*", "*layers.2.*", "lm_head*"]}),
    "on-disk": Case("untied", {}, ON_DISK | {"pass_tokens": 24}),
    "bf16": Case("untied", {"train.precision": "bf16", "data.packing": False, "resources.micro_batch_tokens": 24}),
    "bf16-on-disk": Case("untied", UNCLIPPED | {"train.precision": "bf16"}, ON_DISK),
    "mixture": Case("mixture", {"optimizer.eps": 1e-3}, {"pass_tokens": 24}),
    "groups": Case("mixture", UNCLIPPED | {"optimizer.eps": 1e-3}, {"experts_in_group": 2}),
    "groups-in-passes": Case("mixture", {"optimizer.eps": 1e-3}, {"experts_in_group": 5, "pass_tokens": 24}),
    "lora": Case("untied", {"lora.rank": 4, "lora.targets": "?_proj"}, {"resident_adapters": True, "pass_tokens": 24}),
    "lora-packed": Case(
        "packed",
        {"lora.rank": 4, "optimizer.eps": 1e-3},
        {"experts_in_group": 5, "frozen_in_files": 2, "resident_adapters": True},
    ),
    "dpo": Case("chat", HELD_OUT | {"resources.micro_batch_tokens": 45}, {"resident_layers": 1}, "dpo"),
    "grpo": Case("stopping", HELD_OUT | {"objective.beta": 0.5}, {"resident_layers": 1, "pass_tokens": 30}, "grpo"),
    "distill": Case("tied", HELD_OUT, {"pass_tokens": 24, "teacher": {"resident_layers": 1}}, "distill"),
    "distill-prompts": Case("stopping", HELD_OUT | test_distill.SAMPLING, {"part_size": 1280}, "distill"),
    "grpo-rounds": Case("stopping", {"objective.updates": 3, "objective.mask_cut_off": True}, {}, "grpo"),
}
TOPOLOGIES = [
    *(pytest.param((*topology, "cpu"), id=str(Topology(*topology))) for topology in [(2, 1), (3, 1), (1, 2), (2, 2)]),
    pytest.param((2, 1, "cuda:0"), id="2 ranks that share a GPU", marks=pytest.mark.gpu),
    pytest.param((1, 2, "cuda:0"), id="2 machines that share a GPU", marks=pytest.mark.gpu),
    pytest.param((1, 1, "cuda"), id="1 rank with NCCL", marks=pytest.mark.gpu),
]


@pytest.fixture(scope="module")
def job_of(tmp_path_factory):
    """Gives a case's model, rows and settings."""

    @cache
    def model_of(name):
        model = MODELS[name](tmp_path_factory.mktemp(name))
        edit_tensors(model, lambda tensors: tensors.update({"vision.unused": torch.arange(5.0)}))
        return model

    def job(name, device):
        case = CASES[name]
        model = model_of(case.model)
        rows = ROWS
        settings = {}
        if case.objective == "dpo":
            rows = test_dpo.random_pairs(12)
            settings = test_dpo.SETTINGS
        elif case.objective == "grpo":
            rows = 2 * test_grpo.ROWS[1:]
            settings = test_grpo.settings_in(model.parent) | {"train.batch_size": 3}
        elif case.objective == "distill":
            rows = [{"input_ids": row["input_ids"][:6]} for row in ROWS] if "prompts" in name else ROWS
            settings = test_distill.taught_by(model_of("untied"))
        places = {"resources.disk_dir": str(model.parent), "resources.device": device}
        return model, rows, SAVING | settings | places | case.settings

    return job


@pytest.fixture(scope="module")
def alone(tmp_path_factory, job_of):
    @cache
    def run(name, device):
        folder = tmp_path_factory.mktemp("alone")
        train(folder, *job_of(name, device), **CASES[name].placement)
        return folder / "run"

    return run


@pytest.fixture(scope="module", params=TOPOLOGIES)
def launched(request, tmp_path_factory, job_of):
    ranks, machines, device = request.param
    folder = tmp_path_factory.mktemp("ranks")
    jobs = [(str(write_recipe(folder / name, *job_of(name, device))), CASES[name].placement) for name in CASES]
    (folder / "jobs.json").write_text(json.dumps(jobs))
    run_ranks(folder, machines, ranks, folder / "jobs.json", module="tests.support.ranks.rank_jobs")
    return folder, Topology(ranks, machines), device


def state_in(checkpoint):
    reader = open_checkpoint(checkpoint)
    arrays = {tensor.name: (tensor.array, *reader.moments.get(tensor.name, ())) for tensor in reader.tensors}
    return {name: [array.read_floats(0, array.byte_count // 4) for array in each] for name, each in arrays.items()}


def distance(state, other, which):
    """Of the weights, the first moments or the second, as a share of their size."""
    one, two = (
        np.concatenate([tensors[name][which] for name in other if tensors[name][which:]]) for tensors in (state, other)
    )
    return np.linalg.norm(one - two) / np.linalg.norm(two)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_ranks_equal_one_process(launched, alone, name):
    folder, topology, device = launched
    rounds = name.startswith("bf16")
    run = folder / name / "run"
    expected = alone(name, device)
    for line, wanted in zip(read_metrics(run), read_metrics(expected), strict=True):
        assert line.keys() == wanted.keys()
        for key in line.keys() & {"step", "lr", "tokens", "trained_tokens", "reward", "completion_tokens"}:
            assert line[key] == wanted[key], key
        for key in line.keys() & {"loss", "grad_norm", "margin", "kl", "eval_loss", "eval_margin", "eval_reward"}:
            assert line[key] == pytest.approx(wanted[key], rel=0.01 if rounds else 5e-5, abs=3e-5), key
    weights, wanted = (read_outcome(folder).weights for folder in (run, expected))
    torch.testing.assert_close(weights, wanted, rtol=0, atol=0.03 if rounds else 3e-5)
    # The first was written while later steps ran.
    for checkpoint in sorted(expected.glob("checkpoints/*")):
        state = state_in(run / "checkpoints" / checkpoint.name)
        wanted = state_in(checkpoint)
        assert state.keys() == wanted.keys() and ("vision.unused" in state) == ("lora" not in name)
        assert distance(state, wanted, 0) < (0.004 if rounds else 1e-5)
        assert max(distance(state, wanted, which) for which in (1, 2)) < (0.05 if rounds else 1e-4)
    if "train.eval_every" in CASES[name].settings:
        torch.testing.assert_close(tensors_in(run / "best"), tensors_in(expected / "best"), rtol=0, atol=3e-5)
    summary = json.loads((run / "summary.json").read_text())
    assert (summary["ranks"], summary["machines"]) == (topology.size, topology.machines)
    assert not list(run.glob(".*"))


@pytest.mark.slow
def test_ranks_equal_plain_pytorch(launched, job_of):
    oracle = train_plainly(job_of("plain", "cpu")[0], in_steps(ROWS, 4), **OPTIMIZER)
    assert_matches(read_outcome(launched[0] / "plain" / "run"), oracle)


@pytest.mark.slow
def test_rank_0_notes_the_same_completions(launched, alone):
    folder, _, device = launched
    noted, wanted = ((run / "completions.jsonl").read_text() for run in (folder / "grpo/run", alone("grpo", device)))
    assert noted == wanted and noted.count("\n") == 3


@pytest.mark.slow
def test_each_machine_saves_its_share_of_the_moments(launched):
    folder, topology, _ = launched
    sizes = [path.stat().st_size for path in folder.glob("plain/run/checkpoints/step-000004/moments*.bin")]
    assert len(sizes) == topology.machines and max(sizes) < 1.25 * sum(sizes) / topology.machines


@pytest.mark.slow
def test_frozen_weights_are_written_once_and_another_topology_resumes(launched, job_of, tmp_path):
    folder, _, device = launched
    run = folder / "frozen" / "run"
    first, last = sorted(run.glob("checkpoints/*"))
    shared = list(first.glob("frozen*.bin"))
    assert shared and all(path.samefile(last / path.name) for path in shared)
    shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns(last.name, "model", "summary.json"))
    events = []
    resumed = train(tmp_path, *job_of("frozen", device), events=events)
    assert Notice(f"Resuming from {first.name}.") in events
    torch.testing.assert_close(resumed.weights, read_outcome(run).weights, rtol=0, atol=3e-5)
    assert state_in(tmp_path / "run" / "checkpoints" / last.name).keys() == state_in(last).keys()


@pytest.mark.parametrize("seed", range(20))
def test_shares_are_even_and_leave_nothing_out(seed):
    rng = np.random.default_rng(seed)
    tokens = rng.integers(1, 2 ** rng.integers(1, 12), rng.integers(1, 40))
    ranks = int(rng.integers(1, 9))
    shares = share_out(tokens, ranks)
    assert sorted(np.concatenate(shares)) == list(range(len(tokens))) and len(shares) == ranks
    loads = [tokens[share].sum() for share in shares]
    assert max(loads) - min(loads) <= tokens.max() and len(shares[0])


@pytest.mark.parametrize("ranks", [1, 2, 3, 8])
@pytest.mark.parametrize("blocks", [0, 1, 7, 8, 1001])
def test_slices_cover_a_unit_once(ranks, blocks):
    values = range(blocks * ALIGNMENT)
    slices = [values[Topology(ranks).slice_of(len(values), rank)] for rank in range(ranks)]
    assert [value for rank_slice in slices for value in rank_slice] == list(values)
    assert all(rank_slice.start % ALIGNMENT == 0 for rank_slice in slices)
    assert len({len(rank_slice) for rank_slice in slices[:-1]}) <= 1
