"""Random words for stochastic rounding, as a function of the seed, the step and a value's position.

Nothing is stored, so a resumed run draws the same words, as do the host and the device. Tensors hold words as int64,
where no product overflows.
"""

import hashlib
import struct
from typing import Any

import numba
from numba.extending import intrinsic, register_jitable
from torch import Tensor

_WORD = 0xFFFFFFFF
# The shifts and multipliers are a mixer that the hash-prospector search found.
ROUNDS = ((16, 0x21F0AAAD), (15, 0x735A2D97))
LAST_SHIFT = 15


def step_key(seed: int, step: int) -> tuple[int, ...]:
    """64 bits for one step, in four parts of 16, which float32 holds exactly."""
    return struct.unpack("<4H", hashlib.sha256(f"{seed} {step}".encode()).digest()[:8])


@register_jitable
def group_word(key_low: Any, key_high: Any, group: Any) -> Any:
    """32 bits for the group with this index in the model, from the halves of the step's key. Takes tensors too."""
    word = _mix((group & _WORD) ^ key_low)
    return _mix((word + (group >> 32) + key_high) & _WORD)


def value_words(words: Tensor, offsets: Tensor) -> Tensor:
    """32 bits for each value, from its group's word and its offset in the group."""
    mixed: Tensor = _mix((words + offsets) & _WORD)
    return mixed


@intrinsic
def value_word(_context: Any, _word: Any, _offset: Any) -> Any:
    """One of `value_words`, in LLVM's 32-bit operations. numba's have 64 bits, which vectorise badly."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        word = builder.add(*arguments)
        for shift, multiplier in ROUNDS:
            word = builder.mul(builder.xor(word, builder.lshr(word, word.type(shift))), word.type(multiplier))
        return builder.xor(word, builder.lshr(word, word.type(LAST_SHIFT)))

    return numba.uint32(numba.uint32, numba.uint32), generate


@register_jitable
def _mix(word: Any) -> Any:
    """A permutation of 32-bit words in which each bit of the input flips about half of the output's."""
    for shift, multiplier in ROUNDS:
        word = ((word ^ (word >> shift)) * multiplier) & _WORD
    return word ^ (word >> LAST_SHIFT)
