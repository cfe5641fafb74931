"""The keys of a recipe."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    path: str  # an absolute folder, or else a hub id
    revision: str | None = None
    init: Literal["pretrained", "random"] = "pretrained"
    overrides: dict[str, Any] = field(default_factory=dict)
    attention: Literal["auto", "eager"] = "auto"


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    path: Path
    format: Literal["auto", "messages", "text", "tokens"] = "auto"
    chat_template: Path | None = None
    train_on: Literal["assistant", "last", "all"] = "assistant"
    max_length: int = 2048
    too_long: Literal["truncate", "drop"] = "truncate"
    bad_rows: Literal["error", "skip"] = "error"
    packing: bool = True
    shuffle: bool = True


@dataclass(frozen=True, kw_only=True)
class ObjectiveSettings:
    name: Literal["sft"] = "sft"


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    batch_size: int = 64
    batch_tokens: int | None = None
    epochs: int = 1
    max_steps: int | None = None
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    seed: int = 0


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    lr: float = 1e-5
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    max_grad_norm: float | None = 1.0
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    warmup_steps: int = 0


@dataclass(frozen=True, kw_only=True)
class ResourceSettings:
    device: str = "auto"
    device_memory: int | Literal["auto"] = "auto"
    host_memory: int | Literal["auto"] = "auto"
    micro_batch_tokens: int | Literal["auto"] = "auto"
    compile: bool | Literal["auto"] = "auto"


@dataclass(frozen=True, kw_only=True)
class OutputSettings:
    dir: Path
    export: bool = True
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    checkpoint_every: None = None


@dataclass(frozen=True, kw_only=True)
class Recipe:
    model: ModelSettings
    data: DataSettings
    objective: ObjectiveSettings = field(default_factory=ObjectiveSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    resources: ResourceSettings = field(default_factory=ResourceSettings)
    output: OutputSettings
