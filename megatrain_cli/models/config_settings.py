"""A config's settings, found by patterns of their names, however the family nests them."""

import re
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from statistics import mode
from typing import Any

from transformers import PreTrainedConfig

from megatrain_cli.core.capabilities import Reach
from megatrain_cli.errors import UnsupportedError
from megatrain_cli.models import hf_patches

# Dictionaries whose keys look like settings of the architecture and are not.
_FOREIGN = re.compile(r"id2label|label2id|auto_map|task_specific_params|vocabulary_map|quantization_config|.*_plan")
# Sub-configs that describe a part of their parent's layers. Any other has a hidden size of its own.
_PART = re.compile(r"attn|attention|ffn|mlp|moe|ssm|mamba|sparse")
RANDOM = r".*(dropout|pdrop|layerdrop|jitter|drop_path|drop_rate).*"
_OTHER_HEADS = r"(classifier|summary)_.*"  # not part of a causal language model
# These count their positions from the padding id on, so that their tables have rows that no token uses.
POSITIONS_AFTER_PADDING = re.compile(r".*roberta.*|camembert|data2vec-text|xmod")


@dataclass(frozen=True)
class Setting:
    """One key of a config. `real` keeps the value that was found, so no rule sees what another has written."""

    owner: dict[str, Any]
    key: str
    aliases: tuple[str, ...]
    real: Any

    def named(self, pattern: str) -> bool:
        return any(re.fullmatch(pattern, name) for name in (self.key, *self.aliases))

    @property
    def numbers(self) -> list[Any]:
        """The value, or each layer's. Zero, a negative number and None all mean that the setting is off."""
        return [value for value in (self.real if isinstance(self.real, list | tuple) else [self.real]) if _on(value)]

    @property
    def value(self) -> Any:
        return self.owner[self.key]

    def put(self, value: Any) -> None:
        self.owner[self.key] = value

    def change(self, rule: Callable[[Any], Any]) -> None:
        if isinstance(self.real, list | tuple):
            self.put(type(self.real)(rule(value) if _on(value) else value for value in self.real))
        elif _on(self.real):
            self.put(rule(self.real))


@dataclass
class Network:
    """The settings of one stack of layers: the language model, a tower, or the wrapper that holds them."""

    settings: list[Setting] = field(default_factory=list)
    inner: dict[str, "Network"] = field(default_factory=dict)

    def find(self, pattern: str, *, unless: str = "") -> list[Setting]:
        return [setting for setting in self.settings if setting.named(pattern) and not setting.named(unless)]

    def first(self, *patterns: str) -> Any:
        """The real value of the first of these that is on, or None."""
        found = (number for pattern in patterns for setting in self.find(pattern) for number in setting.numbers)
        return next(found, None)

    def change(self, pattern: str, rule: Callable[[Any], Any], *, unless: str = "") -> None:
        for setting in self.find(pattern, unless=unless):
            setting.change(rule)

    def with_inner(self, path: str = "") -> Iterator[tuple[str, "Network"]]:
        """This network and all those inside it, each with its path."""
        yield path, self
        for name, network in self.inner.items():
            yield from network.with_inner(f"{path}.{name}")


def read_settings(config: PreTrainedConfig | dict[str, Any]) -> Network:
    """Its settings. They write straight to its dictionary, since its validators would refuse a half-changed config."""
    network = Network()
    _collect(config, network)
    return network


def setting(config: Any, *names: str) -> Any:
    """The first of these settings that is set. Where it differs by layer, its commonest value."""
    for name in names:
        try:
            value = getattr(config, name, None)
        except RuntimeError:  # transformers' word for a setting that differs by layer
            value = [getattr(layer, name) for layer in config.per_layer_config]
        if value and isinstance(value, list | tuple):
            value = mode(value)
        if value:
            return value
    return None


def random_settings(config: PreTrainedConfig) -> dict[str, float]:
    """The dropout, layerdrop and router jitter that training the language model would apply."""
    settings = read_settings(config.get_text_config()).find(RANDOM, unless=_OTHER_HEADS)
    return {setting.key: float(max(setting.numbers)) for setting in settings if setting.numbers}


def refuse_layerdrop(config: PreTrainedConfig) -> None:
    for name in random_settings(config):
        if "layerdrop" in name:
            raise UnsupportedError(f"it skips layers at random. Set {name} to 0 under model.overrides")


def without_dropout(config: PreTrainedConfig) -> PreTrainedConfig:
    steady = deepcopy(config)
    for _, network in read_settings(steady).with_inner():
        network.change(RANDOM, lambda real: type(real)(0))
    return steady


def position_count(config: PreTrainedConfig) -> int | None:
    """The limit that the config states, if any."""
    positions = setting(config.get_text_config(), "max_position_embeddings", "max_seq_len", "max_target_positions")
    return positions if isinstance(positions, int) and positions > 0 else None  # XLNet writes -1 for no limit


def reach_of(config: PreTrainedConfig) -> Reach:
    positions = position_count(config)
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    kind = rope.get("rope_type")
    unscaled = rope.get("original_max_position_embeddings")
    if positions and kind == "yarn":  # its configs may keep the unscaled length
        unscaled = unscaled or positions
    if positions and unscaled and kind in ("yarn", "linear"):
        positions = max(positions, int((rope.get("factor") or 1) * unscaled))
    if positions and POSITIONS_AFTER_PADDING.fullmatch(config.model_type):
        positions -= config.pad_token_id + 1
    return Reach(positions, has_rope=bool(rope), rope_switch=unscaled if kind == "longrope" else None)


def _collect(config: PreTrainedConfig | dict[str, Any], network: Network) -> None:
    values, aliases = (config, {}) if isinstance(config, dict) else (vars(config), config.attribute_map)
    nested = []
    for key, value in values.items():
        if not isinstance(key, str) or _FOREIGN.fullmatch(key):
            continue
        if not isinstance(value, PreTrainedConfig | dict):
            names = tuple(alias for alias, target in aliases.items() if target == key)
            network.settings.append(Setting(values, key, names, value))
        elif (isinstance(value, PreTrainedConfig) or key.endswith("config")) and not _PART.search(key):
            network.inner[key] = read_settings(value)
        else:
            nested.append(value)
    if isinstance(config, PreTrainedConfig):
        nested += hf_patches.per_layer_overrides(config)
    for part in nested:  # last, so that `first` finds the global value before a layer's
        _collect(part, network)


def _on(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and value > 0
