"""The benchmarks' workloads: the shapes of models, with their FLOPs, and the lengths of rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

ROW_TOKENS = 2048


@dataclass(frozen=True)
class Shape:
    model_type: str
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int
    tie_word_embeddings: bool

    def flops(self, lengths: Sequence[int]) -> int:
        """For rows of these lengths. Counted here as well as in the product, so that the two can be compared."""
        query = self.num_attention_heads * self.head_dim
        matrices = self.vocab_size * self.hidden_size + sum(map(self.layer_size, range(self.num_hidden_layers)))
        windows = [self.window(layer) for layer in range(self.num_hidden_layers)]
        squares = sum(length**2 - max(0, length - window) ** 2 for window in windows for length in lengths)
        return 6 * (matrices * sum(lengths) + query * int(squares))

    def flops_a_token(self, row_tokens: int = ROW_TOKENS) -> int:
        return self.flops([row_tokens]) // row_tokens

    def layer_size(self, layer: int) -> int:
        """The weights of the matrices that a token passes through."""
        return self.hidden_size * (self.mixer_widths(layer) + self.feed_forward_widths())

    def mixer_widths(self, layer: int) -> int:
        return 2 * (self.num_attention_heads + self.num_key_value_heads) * self.head_dim

    def feed_forward_widths(self) -> int:
        return 3 * self.intermediate_size

    def window(self, layer: int) -> float:
        return math.inf


@dataclass(frozen=True)
class Mixture(Shape):
    num_experts: int
    num_experts_per_tok: int
    moe_intermediate_size: int
    norm_topk_prob: bool = True

    def feed_forward_widths(self) -> int:
        """The router, and the experts that it chooses."""
        return self.num_experts + 3 * self.num_experts_per_tok * self.moe_intermediate_size


@dataclass(frozen=True)
class Hybrid(Shape):
    """Qwen3.5: of every four layers, three have linear attention, and the last has attention with a gate."""

    linear_num_key_heads: int = field(default=16, kw_only=True)
    linear_num_value_heads: int = field(default=32, kw_only=True)
    linear_key_head_dim: int = field(default=128, kw_only=True)
    linear_value_head_dim: int = field(default=128, kw_only=True)

    def mixer_widths(self, layer: int) -> int:
        if self.window(layer):
            return super().mixer_widths(layer) + self.num_attention_heads * self.head_dim
        keys = self.linear_num_key_heads * self.linear_key_head_dim
        return 2 * keys + self.linear_num_value_heads * (3 * self.linear_value_head_dim + 2)

    def window(self, layer: int) -> float:
        return math.inf if layer % 4 == 3 else 0


@dataclass(frozen=True)
class HybridMixture(Hybrid, Mixture):
    shared_expert_intermediate_size: int = 512

    def feed_forward_widths(self) -> int:
        """With a shared expert, and its gate."""
        return super().feed_forward_widths() + 3 * self.shared_expert_intermediate_size + 1


@dataclass(frozen=True)
class GptOss(Shape):
    """Every other layer has a sliding window."""

    num_local_experts: int
    num_experts_per_tok: int = 4
    sliding_window: int = 128
    max_position_embeddings: int = 131072

    def feed_forward_widths(self) -> int:
        return self.num_local_experts + 3 * self.num_experts_per_tok * self.intermediate_size

    def window(self, layer: int) -> float:
        return math.inf if layer % 2 else self.sliding_window


@dataclass(frozen=True)
class NemotronH(Shape):
    """Each layer has one part: Mamba-2 (M), attention (*) or a feed-forward block with no gate (-)."""

    hybrid_override_pattern: str = "M-M-M-M*-" + 3 * "M-M-M-M-M*-" + "M-M-M-M-M-"
    mamba_num_heads: int = 128
    mamba_head_dim: int = 64
    n_groups: int = 8
    ssm_state_size: int = 128

    def __post_init__(self) -> None:
        object.__setattr__(self, "hybrid_override_pattern", self.hybrid_override_pattern[: self.num_hidden_layers])

    def layer_size(self, layer: int) -> int:
        mamba = self.mamba_num_heads * (3 * self.mamba_head_dim + 1) + 2 * self.n_groups * self.ssm_state_size
        widths = {"M": mamba, "*": self.mixer_widths(layer), "-": 2 * self.intermediate_size}
        return self.hidden_size * widths[self.hybrid_override_pattern[layer]]

    def window(self, layer: int) -> float:
        return math.inf if self.hybrid_override_pattern[layer] == "*" else 0


SHAPES = {
    "qwen2.5-7b": Shape("qwen2", 3584, 18944, 28, 28, 4, 128, 152064, tie_word_embeddings=False),
    "qwen3-1.7b": Shape("qwen3", 2048, 6144, 28, 16, 8, 128, 151936, tie_word_embeddings=True),
    "qwen3-4b": Shape("qwen3", 2560, 9728, 36, 32, 8, 128, 151936, tie_word_embeddings=True),
    "qwen3-8b": Shape("qwen3", 4096, 12288, 36, 32, 8, 128, 151936, tie_word_embeddings=False),
    "qwen3-32b": Shape("qwen3", 5120, 25600, 64, 64, 8, 128, 151936, tie_word_embeddings=False),
    "qwen2.5-3b": Shape("qwen2", 2048, 11008, 36, 16, 2, 128, 151936, tie_word_embeddings=True),
    "qwen2.5-14b": Shape("qwen2", 5120, 13824, 48, 40, 8, 128, 152064, tie_word_embeddings=False),
    "qwen2.5-72b": Shape("qwen2", 8192, 29568, 80, 64, 8, 128, 152064, tie_word_embeddings=False),
    "llama-3.2-1b": Shape("llama", 2048, 8192, 16, 32, 8, 64, 128256, tie_word_embeddings=True),
    "llama-3.1-8b": Shape("llama", 4096, 14336, 32, 32, 8, 128, 128256, tie_word_embeddings=False),
    "mistral-large": Shape("mistral", 12288, 28672, 88, 96, 8, 128, 32768, tie_word_embeddings=False),
    "qwen3-30b-a3b": Mixture("qwen3_moe", 2048, 6144, 48, 32, 4, 128, 151936, False, 128, 8, 768),
    "qwen3-235b-a22b": Mixture("qwen3_moe", 4096, 12288, 94, 64, 4, 128, 151936, False, 128, 8, 1536),
    "qwen3.5-4b": Hybrid("qwen3_5_text", 2560, 9216, 32, 16, 4, 256, 248320, tie_word_embeddings=True),
    "qwen3.5-35b-a3b": HybridMixture("qwen3_5_moe_text", 2048, 512, 40, 16, 2, 256, 248320, False, 256, 8, 512),
    "gpt-oss-20b": GptOss("gpt_oss", 2880, 2880, 24, 64, 8, 64, 201088, False, 32),
    "gpt-oss-120b": GptOss("gpt_oss", 2880, 2880, 36, 64, 8, 64, 201088, False, 128),
    "nemotron-h": NemotronH("nemotron_h", 4096, 21504, 52, 32, 8, 128, 131072, tie_word_embeddings=False),
    "deep": Shape("llama", 1536, 6144, 180, 12, 12, 128, 32768, tie_word_embeddings=False),
    "tiny": Shape("llama", 64, 128, 2, 2, 1, 32, 256, tie_word_embeddings=False),
}

# The quantization_config that gpt-oss is published with, and that of DeepSeek-V3.
QUANTIZATIONS = {
    "mxfp4": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
    },
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
}


def shape_of(name: str, layers: int | None) -> Shape:
    return replace(SHAPES[name], num_hidden_layers=layers or SHAPES[name].num_hidden_layers)


@dataclass(frozen=True)
class Chats:
    """Rows whose lengths are spread as those of chats are: lognormally, from 16 tokens to a whole row."""

    median: int = 400


# Rows of any length from the shortest to the longest, or chats.
Lengths = tuple[int, int] | Chats


def draw_lengths(rng: np.random.Generator, lengths: Lengths, tokens: int) -> NDArray[np.int64]:
    """The lengths of as many rows as have at most these tokens together."""
    if isinstance(lengths, Chats):
        sizes = (lengths.median * rng.lognormal(0, 0.7, tokens // 16)).astype(np.int64).clip(16, ROW_TOKENS)
    else:
        sizes = rng.integers(*lengths, endpoint=True, size=tokens // lengths[0])
    return sizes[sizes.cumsum() <= tokens]
