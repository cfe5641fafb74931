"""The compact state format and its update, written plainly: each value is rounded between two entries of a table."""

import hashlib
from typing import NamedTuple

import numpy as np

GROUP = 128
LEAST_SCALE = np.float32(2**-50)
# What each code means, as a share of its group's scale (for the second moment, of the scale's square).
FIRST_VALUES = np.array([z / (2 - z) for z in np.arange(128) / 127])
SECOND_VALUES = (np.arange(256) / 255) ** 2


class Planes(NamedTuple):
    weights: np.ndarray  # fp32, whose low 8 bits are zero
    first_codes: np.ndarray
    second_codes: np.ndarray
    first_scales: np.ndarray
    second_scales: np.ndarray


def decode(planes):
    """The two moments, in fp32."""
    codes = planes.first_codes.astype(np.float32)
    first = codes * planes.first_scales.repeat(GROUP) / (254 - abs(codes))
    root = planes.second_codes * (planes.second_scales.repeat(GROUP) * np.float32(1 / 255))
    return first, root * root


def random_word(seed, step, position):
    def mix(word):
        word = (word ^ word >> 16) * 0x21F0AAAD % 2**32
        word = (word ^ word >> 15) * 0x735A2D97 % 2**32
        return word ^ word >> 15

    key = int.from_bytes(hashlib.sha256(f"{seed} {step}".encode()).digest()[:8], "little")
    group, offset = divmod(position, GROUP)
    word = mix((mix((group ^ key) % 2**32) + (group >> 32) + (key >> 32)) % 2**32)
    return mix((word + offset) % 2**32)


def update(planes, gradient, hyper, position):
    """The planes after one step of AdamW on a finite fp32 gradient. Python's floats act as fp32 beside the arrays."""
    beta1, beta2 = hyper.betas
    first, second = decode(planes)
    gradient = gradient * hyper.gradient_scale
    first = first + (gradient - first) * (1 - beta1)
    second = second * beta2 + (1 - beta2) * gradient * gradient
    denominator = np.sqrt(second) * (1 - beta2**hyper.step) ** -0.5 + hyper.eps
    change = hyper.lr / (1 - beta1**hyper.step) * first / denominator
    weights = planes.weights * (1 - hyper.lr * hyper.weight_decay) - change

    words = np.array([random_word(hyper.seed, hyper.step, position + i) for i in range(len(gradient))])
    bits = weights.view(np.uint32)
    towards_zero = (bits // 256 * 256).view(np.float32)
    away = (bits // 256 * 256 + 256).view(np.float32)
    weights = np.where(_goes_up(weights, towards_zero, away, _draws(words, 0, 8)), away, towards_zero)

    nonzero = (first != 0) | (second != 0)
    least = np.where(_by_group(nonzero), LEAST_SCALE, 0)
    first_scales = np.maximum(_by_group(abs(first)), least)
    second_scales = np.maximum(_by_group(np.sqrt(second)), least)
    first_shares = abs(first) / np.maximum(first_scales, LEAST_SCALE).astype(float).repeat(GROUP)
    second_shares = second / np.maximum(second_scales, LEAST_SCALE).astype(float).repeat(GROUP) ** 2
    first_codes = np.sign(first) * _code(first_shares, FIRST_VALUES, _draws(words, 22, 10))
    second_codes = np.where(nonzero, np.maximum(_code(second_shares, SECOND_VALUES, _draws(words, 8, 14)), 1), 0)
    return Planes(weights, first_codes.astype(np.int8), second_codes.astype(np.uint8), first_scales, second_scales)


def _by_group(values):
    return values.reshape(-1, GROUP).max(axis=1)


def _draws(words, lowest_bit, bit_count):
    """Numbers spread evenly between 0 and 1."""
    return ((words >> lowest_bit) % 2**bit_count + 0.5) / 2**bit_count


def _goes_up(values, below, above, draws):
    """True with the chance that makes the choice between the two neighbours right on average."""
    return (values - below) / (above - below) > 1 - draws


def _code(shares, table, draws):
    below = np.minimum(np.searchsorted(table, shares, side="right") - 1, len(table) - 2)
    return np.where(_goes_up(shares, table[below], table[below + 1], draws), below + 1, below)
