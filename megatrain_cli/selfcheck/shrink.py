"""A config small enough to run on the CPU in a moment, in which the real model's quirks still matter.

The depth and every per-layer pattern are kept, so the parameters have the real model's names.
"""

import math
import re
from copy import deepcopy
from functools import partial
from itertools import chain, repeat
from typing import Any

from transformers import PreTrainedConfig

from megatrain_cli.models.config_settings import POSITIONS_AFTER_PADDING, RANDOM, Network, read_settings
from megatrain_cli.models.ops.experts.spec import EXPERT_COUNT, EXPERTS_PER_TOKEN

VOCABULARY = 128
LONGEST_PROBE = 24

_HIDDEN = ("hidden_size", "d_model", "n_embd", "n_embed", "emb_dim", "embed_dim", "dim")
_MAIN_HEADS = ("num_attention_heads", "decoder_attention_heads", "n_heads?", "num_heads", "attention_heads")
_HEADS = r".*_heads|n_head"
_KEY_HEADS = r".*(key_value|kv_n|kv|key)_heads|n_head_kv|num_query_groups|multi_query_group_num"
_OTHER_LAYERS_HEADS = r"num_attention_heads_per_layer|num_sliding_attention_heads"
_INDEXER_HEADS = r"index(er)?_(n|num)_heads"
_HEAD_SIZE = r".*(head_?dim|head_size|d_head|dim_head)|kv_channels"
_WIDTH = (
    r".*(_size|hidden_sizes|_dims?|_width|rank|_d_state|_d_ssm|conv_channels)(_mlp|_global|_per_layer_input)?"
    r"|(d|dim)_.*|dim|dff|n_inner|n_embe?d"
)
_NOT_WIDTH = (
    rf"{_HEAD_SIZE}|.*(vocab|codebook_size|window|chunk|block_size|pool_size|patch|image_size|batch|kernel|rotary).*"
    r"|dim_model_base"
)
_EXPAND = r"(mamba_)?expand"
_GROUPS = r"n_group|num_expert_groups?"

_HEAD_COUNT = 4
_SMALLEST_HEAD = 16
# An indexer ranks tokens by a sum of ReLUs, one for each head. With few heads, many tokens would tie at zero.
_INDEXER_HEAD_COUNT = 32
_MOST_EXPERTS = 12
_EXPERT_GROUPS = 4
_MOST_PER_TOKEN = 3
_NGRAM_PARTS = 2
_KEPT_WIDTH = 16
_NORM_GROUPS = 32  # in the convolutions of an image's tokenizer
# None of them is a hidden size or a usual head size, so tensors of unlike shapes keep unlike shapes.
_WIDTHS = (24, 40, 48, 56, 72, 80)

_FIRST_PLACEHOLDER = 120  # probes use only the ids below it
_CODEBOOK = 4  # so that the ids of two fit among the placeholders
_TOKEN = r".*_token_(id|ids|index)|(bos|eos|pad|unk|mask)_index|im_\w+_id|.*suppress_tokens"
_PLACEHOLDER = r".*(image|img|video|audio|vision|visual|patch).*|(im|[be]o[iav])_.*"
_TOWER = re.compile(r"vis|audio|image|vq|speech|perceiver|qformer|protein|resampler")

_LENGTH = (
    r".*(window|chunk|context|max_position|seq_len|sequence_len|max_distance).*|.*_positions|n_ctx|model_max_length"
    r"|block_size|local_attention|index_topk|indexer_budget|rel_extent|log_scaling_n_floor|(mem|reuse|clamp)_len"
    r"|floor_scale|heavily_compressed_attention"
)
_NOT_LENGTH = r".*(layer|pattern|num_|image|video|audio|seconds|chunk_size_|inference_chunksize).*"
# These act on the token that completes them, one token sooner than a window of the same length.
_ACTS_WHEN_FULL = r"floor_scale|heavily_compressed_attention"
# Sparse attention picks among blocks of this many tokens.
_BLOCK = r"(index|sparse)_block_size|index_kpool|index_compression|indexer_compress_ratio|compressed_sparse_attention"
_SHORT_LENGTHS = (8, 10, 12)
_SHORT_BLOCK = 2
_SHORT_POOL = 16

_CAP = r".*(soft_?cap|logit_cap|clip_qkv|qkv_clip|swiglu_limit).*"
# On random weights, Muse Spark's factor of 5 on the queries would magnify rounding at every layer.
_SHARPEST_ATTENTION = 1.25


def shrink(config: PreTrainedConfig, longest_example: int) -> PreTrainedConfig:
    """A small copy. A short probe reaches each length in it that the user's data reaches in the real one."""
    small = deepcopy(config)
    whole = read_settings(small)
    networks = dict(whole.with_inner())
    text = next((networks[path] for path in networks if path.endswith("text_config")), whole)
    hidden = _shrink_widths(text, {})
    for path, network in networks.items():
        if network is not text:
            _shrink_widths(network, hidden)
        network.change(RANDOM, lambda real: type(real)(0))
        _shrink_vocabularies(network)
        if not _TOWER.search(path):
            _shrink_lengths(network, longest_example)
            network.change(_CAP, lambda real: min(real, type(real)(1)))
            network.change("qk_scale_factor", lambda real: min(real, _SHARPEST_ATTENTION))
    _move_tokens(list(networks.values()))
    if config.model_type == "blt":
        _fit_patches(small)
    if POSITIONS_AFTER_PADDING.fullmatch(config.model_type):
        unused = config.pad_token_id + 1
        enough = config.max_position_embeddings - unused >= longest_example
        small.max_position_embeddings = small.pad_token_id + 1 + (LONGEST_PROBE if enough else _SHORT_LENGTHS[0])
    return small


def _shrink_widths(network: Network, known: dict[int, int]) -> dict[int, int]:
    """Returns a map from the real hidden size to the new. `known` is the language model's, for a projector into it."""
    hidden = network.first(*_HIDDEN)
    heads = network.first(*_MAIN_HEADS)
    share = hidden / heads if hidden and heads else None
    # Where the heads do not simply divide the hidden size, they must not do so afterwards.
    divided = network.first("head_dim", "kv_channels") in (None, share)
    new_hidden = {hidden: _HEAD_COUNT * _SMALLEST_HEAD // (1 if divided else 2)} if hidden else {}

    _shrink_matrices(network, known | new_hidden, hidden)
    _shrink_heads(network, heads)
    sizes = _shrink_head_sizes(network, share if divided else None)
    if hidden:
        _fit_state_space_heads(network, new_hidden[hidden])
    if head := network.first("head_dim", "kv_channels") or share:
        _fit_rotary(network, head, sizes)
        network.change("query_pre_attn_scalar", lambda value: max(1, round(value * sizes[head] / head)))
    _shrink_experts(network)
    _shrink_ngrams(network)
    return new_hidden


def _shrink_matrices(network: Network, known: dict[int, int], hidden: int | None) -> None:
    """Equal widths stay equal and unequal ones unequal: a family may add a projection only where two differ."""
    widths = dict(known)
    if hidden:
        expand = network.first(_EXPAND) or 0
        widths[expand * hidden] = int(expand * widths[hidden])
    settings = network.find(_WIDTH, unless=_NOT_WIDTH)
    others = {number for setting in settings for number in setting.numbers if number > _KEPT_WIDTH} - widths.keys()
    widths |= {real: _WIDTHS[min(rank, len(_WIDTHS) - 1)] for rank, real in enumerate(sorted(others))}
    for setting in settings:
        setting.change(lambda real: widths.get(real, real))
    network.change(r".*multiple_of", lambda real: min(real, 8))
    network.change("base_channels", lambda real: min(real, _NORM_GROUPS))
    # xLSTM's config rounds these shares of the hidden size up to a multiple of 64, and its layers do not.
    if share := network.first("qk_dim_factor"):
        network.change("(qk|v)_dim_factor", lambda real: float(math.ceil(real / share)))


def _shrink_heads(network: Network, heads: int | None) -> None:
    network.change(_HEADS, lambda _: _HEAD_COUNT)
    network.change(_INDEXER_HEADS, lambda real: min(real, _INDEXER_HEAD_COUNT))
    if network.first("index_compression"):  # Kolibri's indexer borrows the query heads of one key head
        network.change(_INDEXER_HEADS, lambda real: min(real, _HEAD_COUNT // 2))
    if network.first("index_block_size"):  # MiniMax-M3's picks for each key head
        network.change(_INDEXER_HEADS, partial(_key_heads, heads))
    network.change(_OTHER_LAYERS_HEADS, lambda real: _HEAD_COUNT if real == heads else 2 * _HEAD_COUNT)
    for setting in network.find(_KEY_HEADS):
        # Sliding layers, linear attention and indexers have heads of their own, under a prefix.
        prefix = setting.key.partition("_")[0]
        queries = network.first(f"(?!kv_){prefix}_(num_attention|num_value|n)_heads")
        # A layer's own settings may have both kinds.
        beside = (other.real for other in network.find("num_attention_heads") if other.owner is setting.owner)
        setting.change(partial(_key_heads, queries or next(beside, heads)))
    network.change(r"(mamba_)?n_?groups|o_groups", lambda real: min(real, 2))


def _key_heads(queries: int | None, keys: int) -> int:
    """One for each query head, one for each group of them, or one for all: whichever it was."""
    return _HEAD_COUNT if keys == queries else min(keys, 2)


def _shrink_head_sizes(network: Network, share: float | None) -> dict[float, int]:
    """Returns each real size's new one. `share` is the hidden size over the heads, where that is a head's size."""
    settings = network.find(_HEAD_SIZE)
    rotary = network.first("qk_rope_head_dim")
    # Latent attention makes one head of two parts. Some layers may have a plain part of their own.
    plains = {number for setting in network.find("qk_nope_head_dim") for number in setting.numbers}
    joined = {rotary + plain for plain in plains} if rotary else set()
    others = {number for setting in settings for number in setting.numbers} - joined - {share}
    ordered = [share, *sorted(others)] if share else sorted(others)
    sizes = {real: _SMALLEST_HEAD * min(rank + 1, 3) for rank, real in enumerate(ordered)}
    for real in sorted(joined - {share}):
        sizes[real] = sizes[rotary] + sizes[real - rotary]
    for setting in settings:
        setting.change(sizes.__getitem__)
    return sizes


def _fit_state_space_heads(network: Network, hidden: int) -> None:
    """Mamba's heads must fill its inner width exactly."""
    if expand := network.first(_EXPAND):
        inner = next((found.value for found in network.find("mamba_d_ssm") if found.numbers), int(expand * hidden))
        for setting in network.find(r"mamba_(d_head|head_?dim)") or network.find("head_dim"):
            setting.change(lambda _: inner // _HEAD_COUNT)


def _fit_rotary(network: Network, head: float, sizes: dict[float, int]) -> None:
    """A part of a head stays a part of it, and a list that counts frequencies counts the new ones."""
    new_head = sizes[head]

    def rotated(real: float) -> int:
        if real == network.first("qk_rope_head_dim"):
            return sizes[real]
        return new_head if real >= head else min(max(2 * round(real / head * new_head / 2), 4), new_head - 2)

    network.change("partial_rotary_factor|rotary_pct|rope_pct", lambda real: rotated(round(real * head)) / new_head)
    network.change("rotary_dim", rotated)
    for setting in network.find("(short|long)_factor"):
        if factors := setting.numbers:
            count = rotated(2 * len(factors)) // 2
            setting.put([factors[index * len(factors) // count] for index in range(count)])
    for setting in network.find(".*rope_section"):
        if sections := setting.numbers:
            each, spare = divmod(rotated(2 * sum(sections)) // 2, len(sections))
            setting.put([each + 1 if index < spare else each for index in range(len(sections))])


def _shrink_experts(network: Network) -> None:
    experts = network.first(EXPERT_COUNT)
    if not experts or experts <= _MOST_EXPERTS:
        return
    network.change(EXPERT_COUNT, lambda real: min(real, _MOST_EXPERTS))
    network.change(EXPERTS_PER_TOKEN, lambda real: min(real, _MOST_PER_TOKEN))
    network.change("zero_expert_num", lambda real: min(real, _MOST_EXPERTS // 2))
    if groups := network.first(_GROUPS):
        new_groups = min(groups, _EXPERT_GROUPS)  # any number up to four divides twelve
        network.change(_GROUPS, lambda _: new_groups)
        network.change("topk_group", lambda real: new_groups if real >= groups else min(real, new_groups // 2))


def _shrink_ngrams(network: Network) -> None:
    """A hashed table's heads must fill its width exactly, and its rows must be enough for the parts it is saved in."""
    network.change("heads_per_ngram|split_ngram_parts", lambda real: min(real, _NGRAM_PARTS))
    if heads := ((network.first("ngram_size") or 1) - 1) * (network.first("heads_per_ngram") or 0):
        network.change("ple_embed_dim", lambda width: -(-width // heads) * heads)


def _fit_patches(config: Any) -> None:
    """The Byte Latent Transformer's networks must agree on a patch's width, and patches must differ in length."""
    latent = config.global_config
    pooled = config.encoder_config.hidden_size * config.cross_attn_k
    latent.hidden_size = pooled
    if latent.encoder_cross_output_size is not None:  # it has a projection only where the two widths differ
        latent.encoder_cross_output_size = pooled
        latent.hidden_size = pooled // 2
    latent.head_dim = latent.hidden_size // _HEAD_COUNT
    config.encoder_config.hidden_size_global = latent.hidden_size
    config.decoder_config.hidden_size_global = latent.hidden_size
    config.patching_threshold = math.log(VOCABULARY) - 0.5  # the mean entropy of logits that are standard normal
    if config.max_patch_length:
        config.max_patch_length = min(config.max_patch_length, _SHORT_BLOCK)


def _shrink_vocabularies(network: Network) -> None:
    vocabulary = network.first("vocab_size") or 0

    def rule(real: int) -> int:
        return VOCABULARY if real == vocabulary else min(real, _FIRST_PLACEHOLDER if real < vocabulary else VOCABULARY)

    network.change(r".*vocab(_size.*)?", rule, unless=r".*divisible.*")
    network.change("codebook_size", lambda real: min(real, _CODEBOOK), unless=".*vocab.*")
    # Where codebooks are a part of the text's vocabulary, each starts at one of these.
    for rank, offset in enumerate(sorted(network.find(r".*_token_offset"), key=lambda setting: setting.real or 0)):
        offset.put(_FIRST_PLACEHOLDER + rank * _CODEBOOK)


def _move_tokens(networks: list[Network]) -> None:
    settings = [setting for network in networks for setting in network.find(_TOKEN)]
    ids = {number for setting in settings for number in setting.numbers}
    placeholders = {number for setting in settings if setting.named(_PLACEHOLDER) for number in setting.numbers}
    text = sorted(ids - placeholders)
    free = (token for token in range(_FIRST_PLACEHOLDER - 1, 0, -1) if token not in ids)
    reserved = chain(range(_FIRST_PLACEHOLDER, VOCABULARY), repeat(VOCABULARY - 1))
    moved = {token: token if token < _FIRST_PLACEHOLDER else next(free, 0) for token in text}
    moved |= dict(zip(sorted(placeholders), reserved, strict=False))
    for setting in settings:
        setting.change(moved.__getitem__)


def _shrink_lengths(network: Network, longest: int) -> None:
    settings = network.find(_LENGTH, unless=_NOT_LENGTH)
    reached = sorted({number for setting in settings for number in setting.numbers if number < longest})

    def length(real: Any) -> int:
        if real >= longest:
            return LONGEST_PROBE
        # Unequal windows stay unequal, so that taking one for the other shows.
        rank = sum(other < real for other in reached)
        return int(min(real, _SHORT_LENGTHS[min(rank, len(_SHORT_LENGTHS) - 1)]))

    def block(real: int) -> int:
        return min(real, _SHORT_BLOCK) if real < longest else LONGEST_PROBE

    for setting in settings:
        setting.change(length)
    network.change(
        _ACTS_WHEN_FULL, lambda real: LONGEST_PROBE + 1 if real > longest else length(min(real, longest - 1))
    )
    network.change(_BLOCK, block)
    # An indexer may take the first and the latest tokens unasked, and choose the rest from a pool of blocks.
    if network.first("index_topk") and network.first("index_topk") < longest:
        network.change("index_num_local_tokens", lambda real: min(real, _SHORT_BLOCK))
        network.change("index_num_sink_tokens", lambda _: 1)
    network.change("index_pool_size", lambda real: _SHORT_POOL if real < longest else LONGEST_PROBE)
    for top_k, unit in ((".*_topk_blocks", "index_block_size"), ("index_topk", "compressed_sparse_attention")):
        if (size := network.first(unit)) and (count := network.first(top_k)):
            for setting in network.find(top_k):
                setting.put(max(1, length(count * size) // block(size)))

    # The ratio of these two scales attention in YaRN and longrope, whether or not the data reaches either.
    original = network.first("original_max_position_embeddings")
    extended = network.first("max_position_embeddings")
    if original and extended and original < extended and length(original) == length(extended):
        network.change("max_position_embeddings", lambda real: length(real) * 3 // 2)
