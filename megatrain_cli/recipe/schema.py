"""The keys of a recipe, each as `name: Annotated[type, rule, help] = default`.

The type's own words (a Literal) and None are accepted without a rule. `scripts/recipe_reference.py` copies all of
this into docs/reference/recipe.md.
"""

from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal

from megatrain_cli.recipe.objective_specs import OBJECTIVES, ObjectiveSpec
from megatrain_cli.recipe.provenance import Provenance
from megatrain_cli.recipe.rewards import REWARDS
from megatrain_cli.recipe.rules import (
    BETAS,
    DATE,
    DEVICE,
    FILE,
    FLAG,
    FRACTION,
    INTERVAL,
    LOGGERS,
    MAPPING,
    MODEL,
    NAMES,
    NOT_NEGATIVE,
    OUTPUT_FOLDER,
    PATTERNS,
    POSITIVE,
    SIZE,
    STEPS,
    TEMPLATE_ARGUMENTS,
    TEXT,
    TIMEOUT,
    whole,
    whole_between,
)
from megatrain_cli.recipe.sources import ALLOWED, COLUMNS, DATA_PATH, DataPath, Format, Suspicion
from megatrain_cli.recipe.values import Seconds

Auto = Literal["auto"]
ObjectiveName = Literal["sft", "dpo", "grpo"]
_TEN_MINUTES = Seconds(600.0)


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    # Once loaded: an absolute folder, or else a hub id.
    path: Annotated[str, MODEL, "The model to start from: a hub id, Hugging Face folder, store or checkpoint."]
    revision: Annotated[str | None, TEXT, "The branch, tag or commit of a hub id."] = None
    init: Annotated[
        Literal["pretrained", "random"], "`random` draws new weights and reads only config.json, for benchmarks."
    ] = "pretrained"
    overrides: Annotated[dict[str, Any], MAPPING, "Entries laid over the model's config.json."] = field(
        default_factory=dict
    )
    freeze: Annotated[
        tuple[str, ...], PATTERNS, "The parameters that are not trained, such as `*.embed_tokens.*`."
    ] = ()
    attention: Annotated[Literal["auto", "eager"], "`eager` runs the model's reference arithmetic."] = "auto"
    trust_remote_code: Annotated[bool, FLAG, "Run the Python code that comes with the model or its tokenizer."] = False


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    path: Annotated[
        DataPath, DATA_PATH, "The training rows. An entry may be `{path, name, revision, split, format, columns}`."
    ]
    format: Annotated[Format, "The kind of row. `auto` tells from the rows' fields."] = "auto"
    columns: Annotated[dict[str, str], COLUMNS, "Where the columns have other names."] = field(default_factory=dict)
    ignore_columns: Annotated[tuple[str, ...], NAMES, "Columns that the model is not meant to see."] = ()
    allow: Annotated[tuple[Suspicion, ...], ALLOWED, "What looks like a mistake in the data, but is meant."] = ()
    quoted_cells: Annotated[bool, FLAG, "Whether quotes enclose a table's cells. If false, they are text."] = True
    text_rows: Annotated[Literal["file", "paragraph", "line"], "What makes one document in plain text."] = "file"
    prompt_style: Annotated[
        Literal["auto", "chat", "plain"],
        "Whether a prompt that is text goes through the chat template. `auto`: if there is one.",
    ] = "auto"
    chat_template: Annotated[Path | None, FILE, "A Jinja template to use in place of the model's own."] = None
    template_arguments: Annotated[
        dict[str, Any], TEMPLATE_ARGUMENTS, "Variables for the chat template. The trained model keeps them as defaults."
    ] = field(default_factory=dict)
    template_date: Annotated[date, DATE, "What a chat template that prints the date takes for today."] = date(
        2026, 1, 1
    )
    train_on: Annotated[
        Literal["assistant", "last", "all"], "What a chat trains: every answer, the last answer, or all its tokens."
    ] = "assistant"
    max_length: Annotated[
        int | Auto,
        whole(2),
        "The most tokens in one example. `auto` keeps examples whole, and splits documents into pieces of 2,048.",
    ] = "auto"
    too_long: Annotated[
        Literal["auto", "truncate", "drop"],
        "What happens to a longer example. `auto` truncates to a `max_length` that is a number, and otherwise refuses "
        "an example past the model's positions.",
    ] = "auto"
    bad_rows: Annotated[Literal["error", "skip"], "Whether a bad row stops the run or is left out."] = "error"
    packing: Annotated[bool, FLAG, "Lay examples end to end instead of padding them. None sees another."] = True
    shuffle: Annotated[bool, FLAG, "Take the examples in random order, not the file's."] = True
    eval_path: Annotated[DataPath | None, DATA_PATH, "Rows to evaluate on, in the same forms as `path`."] = None
    eval_fraction: Annotated[float, FRACTION, "The share of the rows of `path` to hold out and evaluate on."] = 0.0


@dataclass(frozen=True, kw_only=True)
class ObjectiveSettings:
    name: Annotated[
        ObjectiveName, "`sft` learns from answers or text, `dpo` from pairs of answers, and `grpo` from rewards."
    ] = "sft"
    beta: Annotated[
        float | None, NOT_NEGATIVE, "How closely to keep to the starting weights. null: 0.1 for `dpo`, 0 for `grpo`."
    ] = None
    # Once loaded, a user's function reads /absolute/file.py:function.
    rewards: Annotated[tuple[str, ...], REWARDS, "`grpo`: what scores a completion."] = ()
    group_size: Annotated[int, whole_between(2, 1024), "`grpo`: completions sampled for each prompt."] = 8
    max_new_tokens: Annotated[int, whole_between(1, 2**24), "`grpo`: the most tokens in one completion."] = 256
    temperature: Annotated[float, POSITIVE, "`grpo`: the temperature that completions are sampled at."] = 1.0

    @property
    def spec(self) -> ObjectiveSpec:
        return OBJECTIVES[self.name]

    @property
    def effective_beta(self) -> float:
        return self.spec.default_beta if self.beta is None else self.beta


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    batch_size: Annotated[
        int, whole(1), "Examples, pairs or prompts in one optimizer step. The last of an epoch may have fewer."
    ] = 64
    batch_tokens: Annotated[int | None, whole(1), "Fill each step up to this many tokens, not to `batch_size`."] = None
    epochs: Annotated[int, whole(1), "Passes over the data."] = 1
    max_steps: Annotated[int | None, whole(1), "Run exactly this many steps, whatever `epochs` says."] = None
    skip_steps: Annotated[
        tuple[int, ...], STEPS, "Steps to pass over, such as one whose loss is not finite. It may change on a resume."
    ] = ()
    precision: Annotated[
        Literal["auto", "bf16", "fp32"], "Of the arithmetic. `auto` is bf16 where the device runs it natively."
    ] = "auto"
    eval_every: Annotated[int | None, whole(1), "Steps between evaluations. The last step always has one."] = None
    seed: Annotated[int, whole(0), "Fixes the order of the data, the held-out rows, dropout and random weights."] = 0


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    lr: Annotated[float, NOT_NEGATIVE, "AdamW's learning rate, at its peak."] = 1e-5
    betas: Annotated[tuple[float, float], BETAS, "Decay rates of the first and second moments."] = (0.9, 0.999)
    eps: Annotated[float, POSITIVE, "Added to the root of the second moment."] = 1e-8
    weight_decay: Annotated[float, NOT_NEGATIVE, "Decoupled decay. One-dimensional parameters get none."] = 0.0
    max_grad_norm: Annotated[float | None, POSITIVE, "Clip the whole model's gradient to this norm, if set."] = 1.0
    schedule: Annotated[Literal["cosine", "linear", "constant"], "The rate's course after the warm-up."] = "cosine"
    warmup_steps: Annotated[int, whole(0), "Steps over which the rate climbs to `lr`."] = 0


@dataclass(frozen=True, kw_only=True)
class ResourceSettings:
    device: Annotated[str, DEVICE, "Where the layers run. `auto` takes a GPU if there is one."] = "auto"
    device_memory: Annotated[int | Auto, SIZE, "Cap on the process's GPU memory, counting CUDA's context."] = "auto"
    device_reserve: Annotated[
        int | None, SIZE, "GPU memory within that cap which the plan leaves unused. For when a run has run out."
    ] = None
    host_memory: Annotated[int | Auto, SIZE, "Cap on the process's RAM, or on that of a machine's ranks together."] = (
        "auto"
    )
    disk_dir: Annotated[
        Path | None, OUTPUT_FOLDER, "A folder on a fast disk, for the state that fits in neither of those."
    ] = None
    micro_batch_tokens: Annotated[
        int | Auto,
        whole(1),
        "The most tokens in a layer at once. A longer row goes in pieces, if it can.",
    ] = "auto"
    compile: Annotated[
        bool | Auto, FLAG, "`auto` compiles on a GPU where `torch.compile` works, or says so and runs eagerly."
    ] = "auto"
    rank_timeout: Annotated[Seconds, TIMEOUT, "Several ranks give up when none has made progress for this long."] = (
        _TEN_MINUTES
    )


@dataclass(frozen=True, kw_only=True)
class OutputSettings:
    dir: Annotated[Path, OUTPUT_FOLDER, "The run folder."]
    export: Annotated[bool, FLAG, "Write the trained model to `model/` in the run folder."] = True
    dtype: Annotated[
        Literal["auto", "bf16", "fp16", "fp32"],
        "Of the export. `auto` is fp32 after fp32 arithmetic, or else the source's.",
    ] = "auto"
    checkpoint_every: Annotated[
        int | Seconds | Auto | None,
        INTERVAL,
        "`auto` saves for under 5% of the time, 15 minutes apart or more. The last step is saved too. null: never.",
    ] = "auto"
    keep: Annotated[int | Auto, whole(1), "Checkpoints to keep. `auto` is 2 if the disk has room, or else 1."] = "auto"
    loggers: Annotated[tuple[str, ...], LOGGERS, "The trackers that are sent each step's metrics."] = ()


@dataclass(frozen=True, kw_only=True)
class Recipe:
    model: ModelSettings
    data: DataSettings
    objective: ObjectiveSettings = field(default_factory=ObjectiveSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    resources: ResourceSettings = field(default_factory=ResourceSettings)
    output: OutputSettings
    provenance: Provenance = field(default_factory=Provenance, compare=False, repr=False)


@dataclass(frozen=True, kw_only=True)
class GenerationSettings:
    """What `megatrain generate` takes in place of a recipe."""

    model: ModelSettings
    resources: ResourceSettings = field(default_factory=ResourceSettings)
    precision: Literal["auto", "bf16", "fp32"] = "auto"
