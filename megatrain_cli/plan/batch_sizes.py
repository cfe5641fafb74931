"""The sizes of pass, micro-batch and head chunk that the planner tries."""

from collections.abc import Iterator

from megatrain_cli.core.buffers import SHORTEST_CUT
from megatrain_cli.core.vocabulary_shards import end_sizes
from megatrain_cli.plan.cost.working_memory import backward_bytes, head_bytes
from megatrain_cli.plan.job import Budgets, Job

# Larger micro-batches are no faster.
_BEST_GPU_MICRO_BATCH = 16384
_BEST_CPU_MICRO_BATCH = 2048
_SMALLEST_HEAD_CHUNK = 128


def pass_sizes(job: Job) -> Iterator[int]:
    """The whole step, then powers of two times the smallest micro-batch, so that micro-batches fill them."""
    load = job.workload
    yield load.most_tokens
    smallest = max(load.longest_example, load.least_pass, job.micro_batch_tokens or 0)
    sizes = (smallest << shift for shift in reversed(range(load.most_tokens.bit_length())))
    yield from (size for size in sizes if size < load.most_tokens)


def batch_sizes(job: Job, budgets: Budgets, pass_tokens: int, part_size: int) -> list[tuple[int, int]]:
    """Pairs of micro-batch and head chunk, from the largest. Whichever takes more memory shrinks first."""
    best = _BEST_GPU_MICRO_BATCH if budgets.on_gpu else _BEST_CPU_MICRO_BATCH
    longest = job.workload.longest_example
    unbroken = (job.micro_batch_tokens or min(longest, SHORTEST_CUT)) if job.chunks_sequences else longest
    smallest = min(max(job.micro_batch_tokens or 2 * _SMALLEST_HEAD_CHUNK, unbroken), pass_tokens)
    # A row goes whole where it can, but for one whose widest tensor would be past 32-bit indices.
    whole = longest if longest * job.layout.widths.widest < 2**31 else 0
    micro_batch = smallest if job.micro_batch_tokens else min(max(best, smallest, whole), pass_tokens)
    if longest <= micro_batch and pass_tokens < job.workload.most_tokens:  # whole micro-batches must fill a pass
        micro_batch = max(smallest, _largest_half(pass_tokens, micro_batch))
    chunk = min(best // 2, pass_tokens)
    pairs = [(micro_batch, chunk)]
    ends = end_sizes(job.layout, part_size)
    while micro_batch > smallest or chunk > _SMALLEST_HEAD_CHUNK:
        head_is_larger = head_bytes(job, chunk, ends) > backward_bytes(job, micro_batch, ends)
        if micro_batch == smallest or (head_is_larger and chunk > _SMALLEST_HEAD_CHUNK):
            chunk = max(chunk // 2, _SMALLEST_HEAD_CHUNK)
        elif micro_batch > longest:
            micro_batch = max(micro_batch // 2, smallest, longest)
        else:  # chunks of a row, in a power of two
            micro_batch = max(min(best, 1 << (micro_batch - 1).bit_length() - 1), smallest)
        pairs.append((micro_batch, chunk))
    return pairs


def _largest_half(size: int, limit: int) -> int:
    while size > limit:
        size //= 2
    return size
