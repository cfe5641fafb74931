"""What the tables that stay on the host cost. Every lookup is taken to be of another row, as far as there are rows."""

import math
from dataclasses import dataclass

from megatrain_cli.core.capabilities import FP32_BYTES
from megatrain_cli.core.layout import HostTable
from megatrain_cli.core.rates import Rates
from megatrain_cli.plan.job import Job

# For each row in use: its id on the device, and on the host its id, its place and the temporaries of a merge.
_DEVICE_ID_BYTES = 8
_HOST_ID_BYTES = 96
# The values that a thread updates at once, and the bytes for each while their gradient is spread out.
_UPDATED_AT_ONCE = 2**22
_PIECE_BYTES = 8
# A guess at the rate at which the host gathers rows and stages them for the link. No probe measures it.
_GATHER_GB_PER_S = 4


def _rows_in_use(table: HostTable, tokens: float) -> int:
    return min(table.height, math.ceil(tokens * table.rows_per_token))


def _values_in_use(job: Job, tokens: float, *, trained: bool = False) -> int:
    tables = (table for table in job.layout.host_tables if table.unit.trained_size or not trained)
    return sum(_rows_in_use(table, tokens) * table.width for table in tables)


def row_sums_size(job: Job, table: HostTable, pass_tokens: int) -> int:
    """The values in a rank's sums of a step: its slice's rows so far, and those of the pass that is landing."""
    ranks = job.topology.size
    in_slice = table.height // job.topology.per_machine + 2  # with a part of a row at either end
    landing = min(in_slice, _rows_in_use(table, ranks * pass_tokens))
    if pass_tokens >= job.workload.most_tokens:
        return landing * table.width
    return min(in_slice + landing, ranks * job.workload.most_tokens * table.rows_per_token) * table.width


def rows_bytes(job: Job, tokens: int) -> int:
    """What stays on the device through a pass."""
    ids = sum(_rows_in_use(table, tokens) for table in job.layout.host_tables)
    return job.element_bytes * _values_in_use(job, tokens) + _DEVICE_ID_BYTES * ids


def row_gradient_bytes(job: Job, tokens: int) -> int:
    """What the embedding's backward adds on the device: this rank's sums, and then those of all ranks."""
    ranks = job.topology.size
    over_ranks = _values_in_use(job, ranks * tokens, trained=True) if ranks > 1 else 0
    return FP32_BYTES * (_values_in_use(job, tokens, trained=True) + over_ranks)


def gathering_bytes(job: Job, pass_tokens: int, cores: int) -> int:
    """What comes and goes in each rank's RAM: the gathered rows, their ids, and the pieces of dense gradient."""
    tables = job.layout.host_tables
    if not tables:
        return 0
    ids = sum(_rows_in_use(table, job.topology.size * job.workload.most_tokens) for table in tables)
    threads = max(1, cores // job.topology.per_machine)
    pieces = min(threads * _UPDATED_AT_ONCE, sum(table.unit.trained_size for table in tables))
    return job.element_bytes * _values_in_use(job, pass_tokens) + _HOST_ID_BYTES * ids + _PIECE_BYTES * pieces


@dataclass(frozen=True)
class RowSeconds:
    """A step's time for the rows, none of which the device's arithmetic hides."""

    link: float
    ranks: float


def row_seconds(job: Job, rates: Rates, passes: int) -> RowSeconds:
    tokens = job.workload.tokens / passes
    # The balancing loss and GRPO's log-probabilities each take forward passes of their own.
    forwards = passes * (1 + job.scoring_passes)
    if job.balancing:
        forwards += passes - 1
    up = forwards * job.element_bytes * _values_in_use(job, tokens) / 1e9
    summed = passes * FP32_BYTES * _values_in_use(job, job.topology.size * tokens, trained=True) / 1e9
    link = up / _GATHER_GB_PER_S
    if rates.link is not None:
        link += up / rates.link.h2d_gb_per_s + summed / job.topology.per_machine / rates.link.d2h_gb_per_s
    exchange = rates.exchange
    paths = (exchange.gpu_link_gb_per_s, exchange.network_gb_per_s) if exchange else ()
    return RowSeconds(link, ranks=sum(2 * summed / rate for rate in paths if rate))
