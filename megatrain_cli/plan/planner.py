"""Chooses the micro-batch, the head's chunk and where saved layer inputs live. A pure function of its arguments."""

from collections.abc import Iterator
from dataclasses import dataclass

from megatrain_cli.errors import DoesNotFitError
from megatrain_cli.plan.layout import ModelLayout
from megatrain_cli.quantities import GIB, MIB, format_bytes

LAYER_SLOTS = 3  # one uploading, one computing, one downloading
INPUT_SLOTS = 2
POOL_PIECE_BYTES = 16 * MIB
POOL_PIECES = 32
WINDOW_BLOCK = 1024  # queries that share a mask, where no kernel applies a sliding window itself

# Larger micro-batches are no faster.
_BEST_MICRO_BATCH = {"gpu": 16384, "cpu": 2048}
_SMALLEST_HEAD_CHUNK = 128
# Short-lived tensors leave holes between them.
_FRAGMENTATION = 1.15
# What the process adds after it is planned: kernels and library workspaces, the compiler, the pinned pools.
DEVICE_RUNTIME_GROWTH = 512 * MIB
_HOST_RUNTIME_GROWTH = {"gpu": 8 * GIB, "cpu": 512 * MIB}


@dataclass(frozen=True)
class Job:
    layout: ModelLayout
    element_bytes: int  # of the arithmetic
    clipping: bool
    compiled: bool
    keeps_attention_scores: bool
    step_tokens: int  # the most in any step, padding included
    longest_example: int
    micro_batch_tokens: int | None  # None: choose


@dataclass(frozen=True)
class Budgets:
    """Limits for the whole process, and what it holds already. On the CPU, the device's bytes are RAM too."""

    on_gpu: bool
    device_bytes: int
    device_bytes_in_use: int
    host_bytes: int
    host_bytes_in_use: int


@dataclass(frozen=True)
class Plan:
    step_tokens: int
    micro_batch_tokens: int
    head_chunk_tokens: int
    layers_saved_on_host: int  # the first layers, whose inputs backward needs last
    device_bytes: int
    host_bytes: int


def make_plan(job: Job, budgets: Budgets) -> Plan:
    """The fastest plan within the budgets."""
    plans = [plan for sizes in _batch_sizes(job, budgets) for plan in _placements(job, budgets, *sizes)]
    on_device = [plan for plan in plans if plan.device_bytes <= budgets.device_bytes]
    for plan in on_device:
        if plan.host_bytes <= budgets.host_bytes:
            return plan
    if not on_device:
        raise DoesNotFitError(
            f"This run needs {format_bytes(min(plan.device_bytes for plan in plans))} of device memory and may take "
            f"{format_bytes(budgets.device_bytes)}. Raise resources.device_memory if the device has more, or lower "
            "train.batch_size, train.batch_tokens, data.max_length or resources.micro_batch_tokens."
        )
    unclipped = f", set optimizer.max_grad_norm=null (saves {format_bytes(_gradient_bytes(job))})" * job.clipping
    raise DoesNotFitError(
        f"This run needs {format_bytes(min(plan.host_bytes for plan in on_device))} of RAM, "
        f"{format_bytes(_state_bytes(job))} of it for the model's state, and may take "
        f"{format_bytes(budgets.host_bytes)}. Raise resources.host_memory if the machine has more{unclipped}, "
        "or take fewer tokens a step."
    )


def _batch_sizes(job: Job, budgets: Budgets) -> Iterator[tuple[int, int]]:
    """Pairs of micro-batch and head chunk, from the fastest to the smallest."""
    size = _BEST_MICRO_BATCH["gpu" if budgets.on_gpu else "cpu"]
    while size // 2 >= _SMALLEST_HEAD_CHUNK:
        micro_batch = min(max(job.micro_batch_tokens or size, job.longest_example), job.step_tokens)
        yield micro_batch, min(size // 2, micro_batch)
        size //= 2


def _placements(job: Job, budgets: Budgets, micro_batch: int, head_chunk: int) -> Iterator[Plan]:
    """With more and more of the saved inputs on the host."""
    layout = job.layout
    slots = (min(LAYER_SLOTS, len(layout.layers)) * layout.layer_size + layout.end_size) * job.element_bytes
    # Token ids, positions and rotary tables stay for the whole step.
    step_arguments = job.step_tokens * (40 + 8 * layout.query_width // layout.attention_heads)
    # The forward walk carries the step's hidden states in fp32 as well.
    forward = 4 * job.step_tokens * layout.hidden_size + _activation_bytes(job, micro_batch)
    working = max(forward, _backward_bytes(job, micro_batch), _head_bytes(job, head_chunk)) + step_arguments
    fixed_device = slots + int(working * _FRAGMENTATION)
    fixed_host = (
        budgets.host_bytes_in_use + _state_bytes(job) + _HOST_RUNTIME_GROWTH["gpu" if budgets.on_gpu else "cpu"]
    )
    if budgets.on_gpu:
        fixed_device += budgets.device_bytes_in_use + DEVICE_RUNTIME_GROWTH
    input_bytes = job.step_tokens * layout.hidden_size * job.element_bytes
    for saved_on_host in range(len(layout.layers) + 1):
        # One more than the layers: the last layer's output, which then carries the gradient back.
        inputs_on_device = len(layout.layers) + 1 - saved_on_host + min(saved_on_host, INPUT_SLOTS)
        device = fixed_device + inputs_on_device * input_bytes
        host = fixed_host + saved_on_host * input_bytes + (0 if budgets.on_gpu else device)
        yield Plan(job.step_tokens, micro_batch, head_chunk, saved_on_host, device, host)


def _activation_bytes(job: Job, micro_batch: int) -> int:
    layout = job.layout
    # Activations are close to one value for each input and output of each matrix; backward adds half as much.
    widths = max(sum(sum(t.shape) for t in layer.tensors if len(t.shape) == 2) for layer in layout.layers)
    a_token = widths * job.element_bytes * (1.5 if job.compiled else 2.75)
    if job.keeps_attention_scores:
        a_token += 20 * layout.attention_heads * job.longest_example
    if windows := [window for window in layout.windows if window is not None and window < job.longest_example]:
        a_token += 5 * (max(windows) + WINDOW_BLOCK)
    return int(micro_batch * a_token)


def _backward_bytes(job: Job, micro_batch: int) -> int:
    """A layer's activations, this micro-batch's gradient and the fp32 sum."""
    # A tied head's sum stays until the embedding has added its part.
    tied_sum = 4 * job.layout.head.size if job.layout.tied else 0
    return _activation_bytes(job, micro_batch) + job.layout.layer_size * (4 + job.element_bytes) + tied_sum


def _head_bytes(job: Job, chunk: int) -> int:
    # Logits and their gradient. Unfused, the softmax makes fp32 copies as well.
    a_logit = 2 * job.element_bytes + (0 if job.compiled else 8)
    return chunk * job.layout.vocab_size * a_logit + job.layout.end_size * (4 + job.element_bytes)


def _gradient_bytes(job: Job) -> int:
    return job.clipping * job.element_bytes * sum(unit.size for unit in job.layout.units)


def _state_bytes(job: Job) -> int:
    return 12 * sum(unit.size for unit in job.layout.units) + _gradient_bytes(job)
