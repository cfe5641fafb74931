"""What a device and a model can do together. The planner and the runtime both ask here, so they cannot disagree."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Self

from megatrain_cli.core.layout import ModelLayout

# The two values of `element_bytes`, the size of a value in the arithmetic.
BF16_BYTES = 2
FP32_BYTES = 4


class Kernel(StrEnum):
    """A fast GPU kernel. Each has a twin in plain torch, which runs wherever the kernel may not."""

    FLASH_ATTENTION = "flash attention"
    CUDNN_ATTENTION = "cuDNN's attention"
    FLEX_ATTENTION = "flex attention"
    MIXED_MATMUL = "adding bf16 products to an fp32 sum"
    EXPERTS = "the experts' matmuls"
    DELTA_RULE = "the gated delta rule"
    CHANNEL_DELTA_RULE = "the delta rule with a decay for each channel"
    DECAYED_ATTENTION = "linear attention with a decay"
    SELECTIVE_SCAN = "Mamba's selective scan"
    CONVOLUTION = "the short convolution"
    PAGED_ATTENTION = "attention to a paged cache"
    RECURRENT_STEP = "one token's step of a recurrence"
    COMPACT_UPDATE = "the update of compact state"
    FP8_MATMUL = "matmuls in FP8"


FP32_KERNELS = frozenset([Kernel.FLEX_ATTENTION])  # the others are only for bf16
FP8_KERNELS = frozenset([Kernel.FP8_MATMUL])
FP8_CAPABILITY = (8, 9)  # the first compute capability that has them
FP8_WIDTH_MULTIPLE = 16  # which they need of both sides of a matrix


@dataclass(frozen=True)
class DeviceFeatures:
    """What a device can do with any model. A real one is asked; one that `profile` imagines is described."""

    is_gpu: bool = False
    native_bf16: bool = False
    widest_flash_head: int = 0  # in bf16. 0 where there is no flash attention
    kernels: frozenset[Kernel] = frozenset()
    replaced: frozenset[Kernel] = frozenset()  # those that it has, but that have failed their check

    def without(self, kernel: Kernel) -> Self:
        """The features once a kernel's twin has replaced it."""
        widest = 0 if kernel is Kernel.FLASH_ATTENTION else self.widest_flash_head
        kernels = self.kernels - {kernel}
        return replace(self, widest_flash_head=widest, kernels=kernels, replaced=self.replaced | {kernel})


@dataclass(frozen=True)
class Capabilities:
    """The fast paths that are open to one model, on one device, in one precision."""

    widest_flash_head: int
    has_flash: bool  # for the model's usual heads
    can_keep_attention: bool
    adds_into_fp32: bool  # a projection's weight gradient goes straight into its sum
    uncompiled_layers: frozenset[int]  # even where the rest are compiled
    kernels: frozenset[Kernel]

    @classmethod
    def resolve(
        cls, device: DeviceFeatures, layout: ModelLayout, element_bytes: int, *, plain_attention: bool = True
    ) -> Self:
        """Decides them. `plain_attention` says that attention is megatrain's own, and has no dropout."""
        widest = device.widest_flash_head if element_bytes == BF16_BYTES else 0
        keepable = keeping_kernel_takes(layout.head_size, layout.head_size, widest, on_gpu=device.is_gpu)
        # The model's own recurrences loop over the sequence, which the compiler would unroll for every length.
        looping = frozenset(index for index in layout.recurrent_layers if not layout.carried_sizes[index])
        return cls(
            widest_flash_head=widest,
            has_flash=flash_takes(layout.head_size, layout.head_size, widest),
            can_keep_attention=keepable and plain_attention and not layout.caps_scores,
            adds_into_fp32=element_bytes == FP32_BYTES or Kernel.MIXED_MATMUL in device.kernels,
            uncompiled_layers=looping | layout.junctions,  # each junction would need a graph of its own
            kernels=device.kernels if element_bytes == BF16_BYTES else device.kernels & FP32_KERNELS,
        )


# Attention applies these two rules to each call, since a layer's heads may differ from what the config says.


def flash_takes(head_size: int, value_size: int, widest_flash_head: int) -> bool:
    return head_size % 8 == 0 and value_size <= head_size <= widest_flash_head


def keeping_kernel_takes(head_size: int, value_size: int, widest_flash_head: int, *, on_gpu: bool) -> bool:
    """Whether there is a kernel whose output can be kept for the backward pass. On a GPU that is flash attention."""
    if on_gpu:
        return flash_takes(head_size, value_size, widest_flash_head)
    return head_size % 2 == 0 and value_size <= head_size


@dataclass(frozen=True)
class Reach:
    """A model's context length, and how it might be extended."""

    positions: int | None = None  # None where the config states no limit
    has_rope: bool = False  # which can be scaled, unlike a table of learned positions
    rope_switch: int | None = None  # past this length, `longrope` turns every position of a sequence differently

    def or_extend(self) -> str:
        """The sentence that offers more positions, with a space before it, where the model can be given them."""
        if not self.has_rope:
            return ""
        return " Or scale the model's RoPE and raise max_position_embeddings under model.overrides."
