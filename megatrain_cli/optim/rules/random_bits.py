"""Random words for stochastic rounding, as a function of the seed, the step and a value's position.

Nothing is stored, so a resumed run draws the same words, as do the host and the device. The functions take integers, in
numba too, or int64 tensors. No product reaches 2^63.
"""

import hashlib
import struct
from typing import Any

from numba.extending import register_jitable

_WORD = 0xFFFFFFFF


def step_key(seed: int, step: int) -> tuple[int, ...]:
    """64 bits for one step, in four parts of 16, which float32 holds exactly."""
    return struct.unpack("<4H", hashlib.sha256(f"{seed} {step}".encode()).digest()[:8])


@register_jitable
def group_word(key_low: Any, key_high: Any, group: Any) -> Any:
    """32 bits for the group with this index in the model, from the two halves of the step's key."""
    word = _mix((group & _WORD) ^ key_low)
    return _mix((word + (group >> 32) + key_high) & _WORD)


@register_jitable
def value_word(word: Any, offset: Any) -> Any:
    """32 bits for one value of a group. The group's word is random already, so one round sets its values apart."""
    word = (word + offset * 0x00F1BBCD) & _WORD
    word = ((word ^ (word >> 16)) * 0x21F0AAAD) & _WORD
    return word ^ (word >> 15)


@register_jitable
def _mix(word: Any) -> Any:
    """A permutation of 32-bit words in which each bit of the input flips about half of the output's."""
    word = ((word ^ (word >> 16)) * 0x21F0AAAD) & _WORD
    word = ((word ^ (word >> 15)) * 0x735A2D97) & _WORD
    return word ^ (word >> 15)
