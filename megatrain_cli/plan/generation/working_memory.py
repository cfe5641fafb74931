"""Estimates of what comes and goes on the device while generating, which hold for both loops."""

from megatrain_cli.core.buffers import EXPERT_TILE
from megatrain_cli.core.capabilities import BF16_BYTES, FP32_BYTES
from megatrain_cli.plan.cost.layer_memory import RECURRENT_BYTES
from megatrain_cli.plan.job import Decoder

# Of logits that are turned into tokens at once. Those that need no sorting take a quarter of the room.
SORTED_ROWS = 64
UNSORTED_ROWS = 256
# In bytes: for each attention score, for each token and value of the hidden state or the queries, for each value that
# the prologue gives the layers, and for each logit that is sorted.
SCORE_BYTES = 12
_NORM_BYTES = 16
_ARGUMENT_BYTES = 6
_SORTING_BYTES = 48


def bytes_in_a_layer(job: Decoder) -> int:
    """The most that one token takes while it passes through a layer."""
    widths = job.layout.widths
    projections = job.element_bytes * (4 * widths.widest + 2 * widths.query)
    return projections + RECURRENT_BYTES * widths.recurrent + _NORM_BYTES * (widths.state + widths.query)


def bytes_between_layers(job: Decoder) -> int:
    """One token's hidden state and arguments. The former and the two rotary tables are in fp32."""
    layout = job.layout
    widths = layout.widths
    in_fp32 = FP32_BYTES * (widths.state + 2 * layout.head_size + widths.returned)
    rows = job.element_bytes * sum(table.rows_per_token * table.width for table in layout.host_tables)
    return in_fp32 + _ARGUMENT_BYTES * widths.from_prologue + rows


def choosing_bytes(job: Decoder, sequences: int) -> int:
    return _SORTING_BYTES * min(SORTED_ROWS, sequences) * job.layout.vocab_size


def expert_padding_bytes(job: Decoder) -> int:
    """The experts' kernels make room for a tile of padding for every expert, however few the tokens are."""
    if job.element_bytes != BF16_BYTES:
        return 0
    blocks = (kind.experts for kind in job.layout.layers_by_kind if kind.experts is not None and kind.experts.grouped)
    # The activations may be there once more, in fp32.
    widths = (block.count * (block.up + 3 * block.inner + block.outer) for block in blocks)
    return BF16_BYTES * EXPERT_TILE * max(widths, default=0)
