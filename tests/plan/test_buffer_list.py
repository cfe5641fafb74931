"""The bytes that are allocated equal those that are planned, by tier and purpose."""

import random
from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import replace
from functools import cache

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megatrain_cli.core.frozen import FrozenForms
from megatrain_cli.core.placement import Placement
from megatrain_cli.core.state_format import FORMATS
from megatrain_cli.core.topology import Topology
from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.engine.engine import Engine
from megatrain_cli.hardware.compiler import Compiler
from megatrain_cli.hardware.device import open_device
from megatrain_cli.hardware.memory.disk import DiskMemory
from megatrain_cli.hardware.memory.host import HostMemory, SharedMemory
from megatrain_cli.models.execution import ExecutionConfig
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.models.transforms import choose_transforms
from megatrain_cli.plan import buffer_list
from megatrain_cli.plan.job import DecodeConfig, Decoder
from megatrain_cli.plan.placing import plan_of
from megatrain_cli.recipe.schema import LoraSettings, ModelSettings, OptimizerSettings
from megatrain_cli.runtime import Runtime
from megatrain_cli.state.allocate import Allocation
from megatrain_cli.state.unit_state import as_it_travels
from tests.plan.test_plan import budgets, job_of
from tests.support import families

LORA = "all but adapters"
FREEZES = (), LORA, ("*mlp*",), ("*embed*", "*layers.0.*", "*norm*")
CONVERTED = "decoded", "decoded shard", "fp8 weights"
# Written out, so that a buffer under a wrong purpose shows.
PURPOSES = {
    buffer_list.IN_TRANSIT: ["layer slots", "group slots", "end slots", "shard slots", "sum slot", *CONVERTED],
    buffer_list.SAVED_INPUTS: ["input slots", "inputs on host"],
    buffer_list.KEPT: ["kept projections", "kept slots", "kept on host"],
    buffer_list.ROW_KEYS: ["row keys", "row key gradients", "row states"],
    buffer_list.EXPERT_ROWS: ["expert inputs", "expert sums", "expert outputs", "expert output gradients"],
    buffer_list.SAMPLING: ["sampling cache"],
}
FIXED = [buffer_list.STATE, buffer_list.GRADIENTS, buffer_list.REFERENCE, *PURPOSES]


@cache
def model_of(key, tied, freeze, device):
    config = families.config_of(key)
    config.tie_word_embeddings = tied
    if freeze == LORA:
        transforms = choose_transforms(ModelSettings(path="tiny"), config, LoraSettings(rank=3))
    else:
        transforms = choose_transforms(ModelSettings(path="tiny", freeze=freeze), config)
    return StreamedModel(config, device, ExecutionConfig(transforms=transforms, fp8=key == "qwen2"))


def random_case(rng, device):
    key = rng.choice(["llama", "qwen2", "phi", "qwen3_moe", "qwen3_next"])
    model = model_of(key, rng.random() < 0.5, rng.choice(FREEZES), device.torch)
    depth = len(model.layers)
    element_bytes = rng.choice([2, 4])
    decoder = rng.choice([None, Decoder(model.layout, element_bytes, DecodeConfig("sdpa", True, True), 8, 64)])
    job = job_of(
        tokens=64,
        row=24,
        layout=model.layout,
        element_bytes=element_bytes,
        device=device.features,
        clipping=rng.random() < 0.5,
        reference_copy=rng.random() < 0.4,
        sampling=decoder,
        topology=Topology(rng.choice([1, 1, 2]), rng.choice([1, 1, 2, 3])),
    )
    part_size = rng.choice([0, 0, 1000, 10**6])
    placement = Placement(
        pass_tokens=rng.choice([24, 64]),
        micro_batch_tokens=12,
        head_chunk_tokens=8,
        layers_saved_on_host=rng.randint(0, depth),
        resident_layers=rng.randint(0, depth),
        resident_embedding=not part_size and rng.random() < 0.4,
        resident_head=not part_size and rng.random() < 0.4,
        resident_adapters=model.layout.has_adapters and rng.random() < 0.7,
        kept_layers=rng.randint(0, depth),
        keeps_attention=rng.random() < 0.5,
        layers_kept_on_host=rng.randint(0, depth),
        longest_cut_row=rng.choice([0, 24]),
        part_size=part_size,
        sampling_host_bytes=5000 if decoder else 0,
        moments_on_disk=rng.choice([0, rng.randint(1, depth + 2)]),
        weights_on_disk=rng.choice([0, rng.randint(1, depth + 2)]),
        experts_in_group=rng.choice([0, 1, 5]),
    )
    return model, replace(job, adds_experts=rng.random() < 0.5), placement


class Allocations(TorchDispatchMode):
    """Notes each tensor that is made: its tier, its bytes and itself. On the CPU, torch's own are the device's."""

    def __init__(self, patch):
        super().__init__()
        self.made = []
        for memory, tier in ((HostMemory, "host"), (SharedMemory, "shared"), (DiskMemory, "disk")):
            patch.setattr(memory, "zeros", self._noting(memory.zeros, tier))

    def _noting(self, zeros, tier):
        def noting(*arguments, **options):
            tensor = zeros(*arguments, **options)
            self.made.append((tier, len(tensor) * tensor.dtype.itemsize, tensor))
            return tensor

        return noting

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        tensor = operation(*arguments, **named or {})
        if "empty" in operation.name() or "zeros" in operation.name():
            self.made.append(("device", tensor.nbytes, tensor))
        return tensor


def identity(tensor):
    return tensor.data_ptr() if isinstance(tensor, torch.Tensor) else id(tensor)


def allocated_by(rank, model, job, plan, device, folder):
    """Builds one rank's engine, and adds up its tensors by tier and by what they are then used for."""
    made_by_state = {}

    def noting(make):
        def made(*arguments, **options):
            start = len(allocations.made)
            state = make(*arguments, **options)
            made_by_state[state] = [tensor for _, _, tensor in allocations.made[start:]]
            return state

        return made

    with ExitStack() as cleanup, pytest.MonkeyPatch.context() as patch:
        patch.setattr(Allocation, "_state", noting(Allocation._state))
        patch.setattr(Allocation, "_frozen", noting(Allocation._frozen))
        patch.setattr(Ranks, "share_file", lambda _, create: create())
        ranks = Ranks(job.topology, rank)
        runtime = Runtime(device, DiskMemory(folder), Compiler(device, False, print), ranks, print, cleanup)
        runtime.memory.upload_pool.reserve()  # the plan counts the pools with the program
        runtime.memory.download_pool.reserve()
        settings = OptimizerSettings(max_grad_norm=1.0 if job.clipping else None)
        with Allocations(patch) as allocations:
            allocation = Engine(model, job, plan, settings, runtime).allocation
    purposes = {}
    for purpose, states in ((buffer_list.STATE, allocation.model_state), (buffer_list.REFERENCE, allocation.reference)):
        for state in as_it_travels(states).values():
            purposes |= {identity(tensor): purpose for tensor in made_by_state[state]}
            purposes |= {identity(tensor): buffer_list.STATE for tensor in made_by_state.get(state.frozen, ())}
    for purpose, names in PURPOSES.items():
        purposes |= {identity(tensor): purpose for name in names for tensor in allocation.tensors[name]}
    totals = defaultdict(Counter)
    for tier, byte_count, tensor in allocations.made:
        # Any tensor that the list lacks ends up among the gradients too, and spoils their sum.
        totals[tier][purposes.get(identity(tensor), buffer_list.GRADIENTS)] += byte_count
    return totals


def assert_allocated_as_planned(model, job, placement, device, folder):
    plan = plan_of(job, budgets(80, 100), placement)
    ranks = [allocated_by(rank, model, job, plan, device, folder) for rank in range(job.topology.size)]
    each = job.topology.per_machine
    machines = [ranks[first : first + each] for first in range(0, len(ranks), each)]
    # A machine's ranks all map the same shared memory, and the same file.
    in_ram = [sum((rank["host"] for rank in machine), machine[0]["shared"]) for machine in machines]
    allocated = [[rank["device"] for rank in ranks], in_ram, [rank["disk"] for rank in ranks]]
    for found, planned in zip(allocated, (plan.device_memory, plan.host_memory, plan.disk_memory), strict=True):
        assert max(found, key=Counter.total) == Counter({purpose: planned.get(purpose, 0) for purpose in FIXED})


@pytest.mark.parametrize("seed", range(40))
def test_the_fullest_machine_allocates_what_is_planned(tmp_path, device, seed):
    device = open_device(device)[0]
    assert_allocated_as_planned(*random_case(random.Random(seed), device), device, tmp_path)


@pytest.mark.parametrize("seed", range(12))
def test_compact_state_is_allocated_as_planned(tmp_path, device, seed):
    device = open_device(device)[0]
    model, job, placement = random_case(random.Random(seed), device)
    whole_groups = replace(placement, part_size=placement.part_size and 32 * job.layout.hidden_size)
    assert_allocated_as_planned(model, replace(job, state_format=FORMATS["compact"]), whole_groups, device, tmp_path)


@pytest.mark.parametrize("seed", range(8))
def test_frozen_matrices_of_mixed_dtypes_are_allocated_as_planned(tmp_path, device, seed):
    device = open_device(device)[0]
    rng = random.Random(seed)
    model, job, placement = random_case(rng, device)
    while job.layout.size == job.layout.trained_size:
        model, job, placement = random_case(rng, device)
    dtypes = {tensor: rng.choice(["BF16", "F16", "F32"]) for tensor in job.layout.tensors}
    forms = FrozenForms({name: dtype for tensor, dtype in dtypes.items() for name in tensor.names}, rng.random() < 0.5)
    job = replace(job, sampling=None, state_format=replace(job.state_format, frozen=forms))
    placement = replace(placement, sampling_host_bytes=0, frozen_in_files=rng.randint(0, 4))
    assert_allocated_as_planned(model, job, placement, device, tmp_path)


def test_a_buffer_that_the_list_lacks_is_noticed(tmp_path, monkeypatch):
    device = open_device("cpu")[0]
    case = random_case(random.Random(0), device)
    build = Engine.__init__

    def with_a_spare_slot(engine, *arguments):
        build(engine, *arguments)
        engine.slots(1)

    monkeypatch.setattr(Engine, "__init__", with_a_spare_slot)
    with pytest.raises(AssertionError):
        assert_allocated_as_planned(*case, device, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(10))
def test_the_gpu_s_allocator_agrees(tmp_path, seed):
    device = open_device("cuda")[0]
    model, job, placement = random_case(random.Random(seed), device)
    job = replace(job, topology=Topology())
    plan = plan_of(job, budgets(80, 100), placement)
    with ExitStack() as cleanup:
        compiler = Compiler(device, False, print)
        runtime = Runtime(device, DiskMemory(tmp_path), compiler, Ranks(), print, cleanup)
        before = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
        Engine(model, job, plan, OptimizerSettings(), runtime)
        requested = torch.cuda.memory_stats()["requested_bytes.all.allocated"] - before
    assert requested == sum(plan.device_memory[purpose] for purpose in FIXED)
