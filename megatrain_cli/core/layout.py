"""How a model's parameters lie in flat units: the embedding, each layer, the head, and any tables on the host."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

from megatrain_cli.core.layer_kind import LayerKind

# In elements. Fast GPU kernels want aligned operands; the gaps hold zeros, which an update leaves at zero.
ALIGNMENT = 128
# Whatever its dtype, an integer is held as 64 bits, in the place of two fp32 values.
WORDS_PER_INTEGER = 2
_FP8_ALIGNMENT = 256  # bytes


@dataclass(frozen=True)
class TensorLayout:
    """Where a parameter or a buffer lies in its unit."""

    names: tuple[str, ...]  # more than one where weights are tied
    shape: tuple[int, ...]
    offset: int
    trained: bool = True  # not so a frozen parameter or a buffer
    integer_dtype: str | None = None  # by its safetensors name, if the model holds integers or booleans here
    is_adapter: bool = False  # a parameter that LoRA has added, which the model's files lack
    in_fp8: bool = False  # training multiplies by its cast to FP8

    @property
    def size(self) -> int:
        """The fp32 values whose place it takes."""
        count = math.prod(self.shape)
        return WORDS_PER_INTEGER * count if self.integer_dtype else count

    @property
    def is_matrix(self) -> bool:
        """Integers count as vectors, whatever their shape, since every bit of a vector reaches the device."""
        return len(self.shape) >= 2 and not self.integer_dtype

    @property
    def is_bias(self) -> bool:
        return self.names[0].endswith("bias")

    @property
    def fp8_bytes(self) -> tuple[int, int, int]:
        """Those of its cast: the codes, their transpose, and an fp32 scale for each index of the first axis."""
        codes, scales = (-(-size // _FP8_ALIGNMENT) * _FP8_ALIGNMENT for size in (self.size, 4 * self.shape[0]))
        return codes, codes, scales


@dataclass(frozen=True, eq=False)
class Unit:
    """The tensors that travel together: trained matrices, trained vectors, frozen vectors, then frozen matrices."""

    name: str
    tensors: tuple[TensorLayout, ...]
    # Where each of those four regions ends. Weight decay applies to the first.
    decayed_size: int
    trained_size: int
    vectors_end: int
    size: int
    stays_on_host: bool = False  # it is a HostTable's

    @property
    def vectors(self) -> slice:
        return slice(self.decayed_size, self.vectors_end)

    @cached_property
    def base_tensors(self) -> tuple[TensorLayout, ...]:
        """All but the adapters."""
        return tuple(tensor for tensor in self.tensors if not tensor.is_adapter)

    @cached_property
    def trained_tensors(self) -> tuple[TensorLayout, ...]:
        return tuple(tensor for tensor in self.tensors if tensor.trained)

    @cached_property
    def frozen_matrices(self) -> tuple[TensorLayout, ...]:
        return tuple(tensor for tensor in self.tensors if tensor.is_matrix and not tensor.trained)

    @cached_property
    def fp8_bytes(self) -> int:
        return sum(sum(tensor.fp8_bytes) for tensor in self.tensors if tensor.in_fp8)


def lay_out(name: str, shapes: Iterable[tuple[tuple[str, ...], tuple[int, ...]]]) -> Unit:
    """Makes a unit of trained tensors, from (names, shape) pairs."""
    return arrange(name, [TensorLayout(names, shape, 0, True) for names, shape in shapes])


def arrange(name: str, unplaced: Sequence[TensorLayout]) -> Unit:
    """Makes a unit of these tensors, which get new offsets."""
    tensors = []

    def place_region(offset: int, *, trained: bool, matrices: bool) -> int:
        for tensor in unplaced:
            if tensor.trained == trained and tensor.is_matrix == matrices:
                tensors.append(replace(tensor, offset=offset))
                offset += -(-tensor.size // ALIGNMENT) * ALIGNMENT
        return offset

    decayed_size = place_region(0, trained=True, matrices=True)
    trained_size = place_region(decayed_size, trained=True, matrices=False)
    vectors_end = place_region(trained_size, trained=False, matrices=False)
    size = place_region(vectors_end, trained=False, matrices=True)
    return Unit(name, tuple(tensors), decayed_size, trained_size, vectors_end, size)


@dataclass(frozen=True, eq=False)
class Table:
    """A matrix with a row for each id, which is only looked up, or gives the logits, or both."""

    tensors: tuple[TensorLayout, ...]  # the matrix, and any bias of the head's
    names: tuple[str, ...]  # one for each: the head's, if it has them
    looked_up: bool
    is_head: bool

    @property
    def height(self) -> int:
        return self.tensors[0].shape[0]

    @property
    def width(self) -> int:
        return self.tensors[0].shape[1]

    @property
    def tied(self) -> bool:
        return self.looked_up and self.is_head


@dataclass(frozen=True, eq=False)
class HostTable:
    """A table beside the embedding that tokens only look up, such as one of n-grams. Only its rows in use travel."""

    unit: Unit  # of the matrix alone
    rows_per_token: int

    @property
    def height(self) -> int:
        return self.unit.tensors[0].shape[0]

    @property
    def width(self) -> int:
        return self.unit.tensors[0].shape[1]


@dataclass(frozen=True, eq=False)
class ExpertBlock:
    """A layer's stacked experts."""

    path: str  # of its module in the model
    stacks: tuple[TensorLayout, ...]  # the tensors with a row for each expert
    width: int  # of an expert's input and output
    per_token: int

    @property
    def count(self) -> int:
        return self.stacks[0].shape[0]

    @property
    def size(self) -> int:
        return sum(stack.size for stack in self.stacks)


@dataclass(frozen=True)
class Widths:
    """Values for one token, in the layer that has most."""

    query: int
    key: int
    widest_key: int  # where some layers' heads are wider than the rest
    widest: int  # of any tensor
    recurrent: int  # the channels of the convolutions along the sequence, as linear attention has
    state: int  # of the hidden state, which may be several streams of the hidden size
    # Over all layers, of what reaches them beside the hidden state and needs a gradient.
    from_prologue: int
    shared: int
    # What a layer returns for later ones beside the hidden state, in words of four bytes, and how many layers do.
    returned: int = 0
    returning_layers: int = 0


@dataclass(frozen=True, eq=False)
class ModelLayout:
    """A model's units and sizes. Where the embedding and the head share a weight, they are one unit."""

    embedding: Unit
    layers: tuple[Unit, ...]  # one for each call, so a unit comes again where layers loop or share their weights
    head: Unit
    hidden_size: int
    vocab_size: int
    attention_heads: int
    kinds: tuple[LayerKind, ...]  # one for each layer
    widths: Widths
    # For each layer, the shapes (outputs, inputs) of the projections whose outputs can be kept.
    keepable: tuple[tuple[tuple[int, int], ...], ...]
    o_proj_sizes: tuple[int, ...]  # the weights of the one among them that ends attention, or 0
    wide_heads: frozenset[int]  # layers whose attention is wider than `widths` says
    recurrent_layers: frozenset[int]  # those with linear attention, a state space or a convolution
    # For each layer, the fp32 values that our recurrences carry from one chunk of a row to the next. 0 where it has
    # none, or runs the model's own.
    carried_sizes: tuple[int, ...]
    direct_head_size: int  # the trained weights of its projections, whose gradients go straight into the sum
    embedding_trains: bool  # something that comes before the layers is trained
    head_matrix_trains: bool
    dense_embedding_size: int  # the weights that the embedding reads other than by rows
    dense_head_size: int  # a tied unit may also hold large tables that the head never reads
    edits_scores: bool  # attention has a soft-cap or sinks, which torch's plain call lacks
    caps_scores: bool
    tables: tuple[Table, ...]
    host_tables: tuple[HostTable, ...]
    expert_blocks: dict[Unit, ExpertBlock]  # of the layers whose experts could travel in groups
    edits_logits: bool  # a soft-cap or a scale follows the head's matrix
    calls_in_order: bool = True  # the calls are those of one list of layers, each once
    junctions: frozenset[int] = frozenset()  # the calls that the model's own forward runs before, for their inputs
    detached_layers: frozenset[int] = frozenset()  # the calls that the model makes with autograd off
    has_backward: bool = True  # not so a model that is only run, even with an adapter

    @property
    def tied(self) -> bool:
        return self.embedding is self.head

    @property
    def units(self) -> tuple[Unit, ...]:
        """Each unit once, in the order that a forward pass first needs it."""
        return tuple(dict.fromkeys((self.embedding, *self.host_units, *self.layers, self.head)))

    @cached_property
    def host_units(self) -> tuple[Unit, ...]:
        return tuple(table.unit for table in self.host_tables)

    @property
    def device_units(self) -> tuple[Unit, ...]:
        """Those that come to the device whole or in shards, or live there."""
        return tuple(unit for unit in self.units if not unit.stays_on_host)

    @property
    def tensors(self) -> list[TensorLayout]:
        return [tensor for unit in self.units for tensor in unit.tensors]

    @property
    def base_tensors(self) -> list[TensorLayout]:
        return [tensor for unit in self.units for tensor in unit.base_tensors]

    @property
    def parameters(self) -> int:
        return sum(tensor.size for tensor in self.base_tensors if not tensor.integer_dtype)

    @property
    def ends(self) -> tuple[Unit, ...]:
        return (self.embedding,) if self.tied else (self.embedding, self.head)

    @property
    def head_size(self) -> int:
        return self.widths.query // self.attention_heads

    # The planner asks for the rest thousands of times.

    @cached_property
    def backward_layers(self) -> range:
        """The layers with something trained in them or before them."""
        trained = (index for index, layer in enumerate(self.layers) if self.embedding_trains or layer.trained_size)
        first = next(trained, len(self.layers)) if self.has_backward else len(self.layers)
        return range(first, len(self.layers))

    @cached_property
    def size(self) -> int:
        return sum(unit.size for unit in self.units)

    @cached_property
    def position_of(self) -> dict[Unit, int]:
        """The index of each unit's first value among all of the model's."""
        return dict(zip(self.units, accumulate((unit.size for unit in self.units), initial=0), strict=False))

    @cached_property
    def trained_size(self) -> int:
        return sum(unit.trained_size for unit in self.units)

    @cached_property
    def device_size(self) -> int:
        return sum(unit.size for unit in self.device_units)

    @cached_property
    def device_trained_size(self) -> int:
        return sum(unit.trained_size for unit in self.device_units)

    @cached_property
    def calls_of(self) -> dict[Unit, list[int]]:
        """Each of the layers' units once, with its indices among them."""
        calls: dict[Unit, list[int]] = {}
        for index, layer in enumerate(self.layers):
            calls.setdefault(layer, []).append(index)
        return calls

    @cached_property
    def repeated(self) -> frozenset[Unit]:
        """The units whose gradient is a sum over several calls."""
        return frozenset(unit for unit, calls in self.calls_of.items() if len(calls) > 1)

    @cached_property
    def layers_first_called_from(self) -> tuple[tuple[Unit, ...], ...]:
        """Entry i has, once each, the layers' units that are not among the first i."""
        starts = range(len(self.layers) + 1)
        return tuple(tuple(unit for unit, calls in self.calls_of.items() if calls[0] >= start) for start in starts)

    @cached_property
    def size_before(self) -> tuple[int, ...]:
        """Entry i is the size of the first i layers together, with each unit counted once."""
        sizes = (layer.size if self.calls_of[layer][0] == index else 0 for index, layer in enumerate(self.layers))
        return tuple(accumulate(sizes, initial=0))

    @cached_property
    def trained_size_before(self) -> tuple[int, ...]:
        calls = enumerate(self.layers)
        sizes = (layer.trained_size if self.calls_of[layer][0] == index else 0 for index, layer in calls)
        return tuple(accumulate(sizes, initial=0))

    @cached_property
    def keepable_in_last(self) -> tuple[Counter[tuple[int, int]], ...]:
        """Entry i counts the shapes in `keepable` over the last i layers that backward comes to."""
        counts = (Counter(self.keepable[index]) for index in reversed(self.backward_layers))
        return (Counter(), *accumulate(counts))

    @cached_property
    def kept_attention_width(self) -> int:
        """For one token: attention's output, query, key and value, and a softmax's normaliser in fp32 for each head."""
        return -(-2 * (self.widths.query + self.widths.key + self.attention_heads) // 64) * 64

    @cached_property
    def layers_to_keep_attention(self) -> tuple[int, ...]:
        return tuple(
            index for index in self.backward_layers if self.windows[index] != 0 and index not in self.wide_heads
        )

    @cached_property
    def layers_to_keep_o_proj(self) -> tuple[int, ...]:
        return tuple(index for index in self.backward_layers if self.o_proj_sizes[index])

    @cached_property
    def layer_size(self) -> int:
        return max(layer.size for layer in self.layers)

    @cached_property
    def trained_layer_size(self) -> int:
        return max(layer.trained_size for layer in self.layers)

    @cached_property
    def layers_by_kind(self) -> dict[LayerKind, tuple[int, ...]]:
        return {
            kind: tuple(index for index, other in enumerate(self.kinds) if other == kind)
            for kind in dict.fromkeys(self.kinds)
        }

    @cached_property
    def in_fp8(self) -> bool:
        """Whether training runs some of the layers' matmuls in FP8."""
        return any(layer.fp8_bytes for layer in self.calls_of)

    @cached_property
    def has_adapters(self) -> bool:
        return any(tensor.is_adapter for layer in self.calls_of for tensor in layer.tensors)

    @cached_property
    def largest_adapter_stack(self) -> int:
        """The values in the largest A or B of a block of experts."""
        return max((tensor.size for tensor in self.tensors if tensor.is_adapter and len(tensor.shape) == 3), default=0)

    @cached_property
    def has_experts(self) -> bool:
        return any(kind.experts is not None for kind in self.kinds)

    @cached_property
    def active_size(self) -> int:
        """The weights of the layers' matrices that one token passes through."""
        return sum(kind.active_size for kind in self.kinds)

    @cached_property
    def windows(self) -> tuple[int | None, ...]:
        """The window of each layer's attention, or 0 where it has none."""
        return tuple(kind.window for kind in self.kinds)

    @cached_property
    def layers_by_window(self) -> dict[int | None, int]:
        return Counter(window for window in self.windows if window != 0)
