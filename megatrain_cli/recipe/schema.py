"""The keys of a recipe. A section is one class here, and a key one field: `name: Annotated[type, help line] = default`.

pydantic validates a key by its type, of which `values.py` has the usual ones. After a change, run
scripts/recipe_reference.py to rewrite the reference page.
"""

from dataclasses import MISSING, dataclass, field, fields, replace
from datetime import date
from functools import cached_property
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import Field, TypeAdapter

from megatrain_cli.recipe import values
from megatrain_cli.recipe.earlier_run import EarlierRun
from megatrain_cli.recipe.objective_specs import OBJECTIVES, ObjectiveSpec
from megatrain_cli.recipe.rewards import RewardEntries
from megatrain_cli.recipe.sources import SUSPICIONS, Columns, DataPath, Format, Suspicions
from megatrain_cli.recipe.values import Accepts, Auto


def _one_of(words: list[str]) -> str:
    """The words as `a, b or c`."""
    return " or ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


ObjectiveName = Annotated[str, Field(pattern=f"^({'|'.join(OBJECTIVES)})$"), Accepts(_one_of(list(OBJECTIVES)))]
Precision = Literal["auto", "bf16", "fp32", "fp8"]
_TEN_MINUTES = values.Seconds(600.0)


@dataclass(frozen=True)
class FirstDefault:
    """Marks a key whose default has changed, or does not act as megatrain did before the key existed.

    A run whose record lacks the key resumes with this value, which must never change.
    """

    value: Any  # as plain data


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    # Once loaded: an absolute folder, or else a hub id.
    path: Annotated[values.ModelPath, "The starting model: Hugging Face's files, an adapter, a store or a checkpoint."]
    base: Annotated[values.ModelPath | None, "An adapter's base, if it is not where the adapter says."] = None
    revision: Annotated[values.Text | None, "The hub's branch, tag or commit."] = None
    init: Annotated[Literal["pretrained", "random"], "The starting weights. `random` loads none."] = "pretrained"
    overrides: Annotated[values.Mapping, "Changes to the model's config.json."] = field(default_factory=dict)
    add_tokens: Annotated[
        values.Tokens, FirstDefault(False), "Special tokens to add. `false` leaves the tokenizer as it is."
    ] = ()
    freeze: Annotated[values.Patterns, "Frozen parameters, such as `*.embed_tokens.*`."] = ()
    attention: Annotated[Literal["auto", "eager"], "The attention implementation. `eager` is the reference."] = "auto"
    trust_remote_code: Annotated[values.Flag, "Run the model's, tokenizer's or teacher's own Python code."] = False


@dataclass(frozen=True, kw_only=True)
class LoraSettings:
    rank: Annotated[values.Rank | None, "Train LoRA adapters of this rank. null trains every weight."] = None
    alpha: Annotated[values.Positive, "An adapter's output is scaled by `alpha / rank`."] = 32.0
    dropout: Annotated[values.Fraction, "Dropout on the inputs of linear layers' adapters."] = 0.0
    targets: Annotated[
        values.Patterns, "What gets an adapter, such as `q_proj`. Empty: the layers' linear modules and experts."
    ] = ()
    also_train: Annotated[values.Patterns, "Parameters to train whole, such as `embed_tokens`."] = ()


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    path: Annotated[
        DataPath,
        "The training data. An entry may be `{path, name, revision, split, format, columns, weight, max_rows}`.",
    ]
    format: Annotated[Format, "The rows' format. `auto` detects it."] = "auto"
    columns: Annotated[Columns, "Column renames, such as `{prompt: question}`."] = field(default_factory=dict)
    ignore_columns: Annotated[values.Texts, "Columns to leave unread."] = ()
    allow: Annotated[Suspicions, FirstDefault(list(SUSPICIONS)), "Suspect data to train on anyway."] = ()
    quoted_cells: Annotated[values.Flag, "Whether quotes enclose CSV cells, or are text."] = True
    text_rows: Annotated[Literal["file", "paragraph", "line"], "What makes one document in plain text."] = "file"
    prompt_style: Annotated[
        Literal["auto", "chat", "plain"], "Whether text prompts get the chat template. `auto`: if there is one."
    ] = "auto"
    chat_template: Annotated[values.Template | None, "A chat template that replaces the model's."] = None
    template_arguments: Annotated[
        values.Mapping,
        "Chat template variables, such as `{enable_thinking: false}`. The export keeps them as defaults.",
    ] = field(default_factory=dict)
    template_date: Annotated[values.Date, "The date that a chat template prints."] = date(2026, 1, 1)
    train_on: Annotated[
        Literal["assistant", "last", "all"], "A chat's loss mask: every answer, the last, or all tokens."
    ] = "assistant"
    max_length: Annotated[
        Auto | Annotated[values.Whole, Field(ge=2), Accepts("a whole number, 2 or more")],
        FirstDefault(2048),
        "The maximum sequence length. `auto` keeps examples whole, and splits documents at 2,048 tokens.",
    ] = "auto"
    too_long: Annotated[
        Literal["auto", "truncate", "drop"],
        FirstDefault("truncate"),
        "What longer examples get. `auto` truncates to a numeric `max_length`, else refuses any past the model's "
        "positions.",
    ] = "auto"
    bad_rows: Annotated[Literal["error", "skip"], "Whether a bad row stops the run or is left out."] = "error"
    packing: Annotated[values.Flag, "Sequence packing, not padding. No example sees another."] = True
    shuffle: Annotated[values.Flag, "Shuffle the examples."] = True
    eval_path: Annotated[DataPath | None, "The validation data, in the forms of `data.path`."] = None
    eval_fraction: Annotated[values.Fraction, "The share of rows held out for validation."] = 0.0


@dataclass(frozen=True, kw_only=True)
class ObjectiveSettings:
    """The `objective` section. An objective's `ObjectiveSpec.keys` says which of these it reads."""

    name: Annotated[ObjectiveName, "What to learn from: answers or text, preference pairs, rewards or a teacher."] = (
        "sft"
    )
    beta: Annotated[values.NotNegative | None, "The KL penalty: how closely to keep to the starting weights."] = None
    rewards: Annotated[RewardEntries, "The reward functions. An entry may be `{function, style, weight}`."] = ()
    group_size: Annotated[
        values.Whole,
        Field(ge=2, le=1024),
        Accepts("a whole number from 2 to 1,024"),
        "Completions sampled for each prompt.",
    ] = 8
    max_new_tokens: Annotated[
        values.Count, Field(le=2**24), Accepts("a whole number from 1 to 16,777,216"), "The maximum completion length."
    ] = 256
    temperature: Annotated[values.Positive, "The sampling temperature."] = 1.0
    scale_rewards: Annotated[
        Literal["group", "batch", "none"], "Whose standard deviation divides the advantages. `batch` is a round's."
    ] = "group"
    mask_cut_off: Annotated[values.Flag, "Leave completions that are cut off out of the loss."] = False
    updates: Annotated[
        values.Count,
        Field(le=256),
        Accepts("a whole number from 1 to 256"),
        "Steps whose completions are sampled together, in one round.",
    ] = 1
    clip_ratio: Annotated[values.Share, "With several `updates`, how far from 1 the importance ratio counts."] = 0.2
    clip_ratio_high: Annotated[values.Positive | None, "That limit above 1, if it differs."] = None
    teacher: Annotated[values.ModelPath | None, "The model to learn from: any that `generate` takes."] = None
    teacher_base: Annotated[values.ModelPath | None, "As `model.base`, for the teacher."] = None
    teacher_revision: Annotated[values.Text | None, "As `model.revision`."] = None
    teacher_init: Annotated[Literal["pretrained", "random"], "As `model.init`."] = "pretrained"
    teacher_overrides: Annotated[values.Mapping, "As `model.overrides`."] = field(default_factory=dict)
    rows: Annotated[
        Literal["auto", "examples", "prompts"],
        "Whether the rows have answers, or the student samples them. `auto` goes by the first rows.",
    ] = "auto"

    @property
    def spec(self) -> ObjectiveSpec:
        spec = OBJECTIVES[self.name]
        return replace(spec, rows="prompts") if self.rows == "prompts" else spec

    @property
    def completions_per_prompt(self) -> int:
        """In training, where the objective samples."""
        return self.group_size if "group_size" in self.spec.keys else 1

    @property
    def effective_beta(self) -> float:
        return self.spec.default_beta if self.beta is None else self.beta


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    batch_size: Annotated[
        values.Count,
        "The global batch size, in examples, pairs or prompts; an epoch's last may be smaller. Gradient accumulation "
        "is automatic.",
    ] = 64
    batch_tokens: Annotated[values.Count | None, "The batch size in tokens, in place of `batch_size`."] = None
    epochs: Annotated[values.Times, "The number of epochs. A fraction is rounded up to a whole step."] = 1
    max_steps: Annotated[values.Count | None, "The exact number of steps, in place of `epochs`."] = None
    skip_steps: Annotated[values.Steps, "Steps to skip, such as one with a NaN loss."] = ()
    precision: Annotated[
        Precision, "The compute precision. `auto` is bf16 where that is native. `fp8` is faster, and not exact."
    ] = "auto"
    eval_every: Annotated[values.Interval | None, "Steps between evaluations. The last step always has one."] = None
    patience: Annotated[values.Count | None, "End the run after this many evaluations in a row with no gain."] = None
    seed: Annotated[values.Whole, "The seed of shuffling, held-out rows, dropout and random weights."] = 0


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    lr: Annotated[values.NotNegative, "The peak learning rate. `lora.rank` makes the default tenfold."] = 1e-5
    betas: Annotated[values.Betas, "AdamW's betas."] = (0.9, 0.999)
    eps: Annotated[values.Positive, "AdamW's epsilon."] = 1e-8
    weight_decay: Annotated[values.NotNegative, "Decoupled weight decay. One-dimensional parameters get none."] = 0.0
    max_grad_norm: Annotated[values.Positive | None, "Gradient clipping, by the whole model's norm."] = 1.0
    schedule: Annotated[
        Literal["cosine", "linear", "constant", "wsd"],
        "The learning rate schedule after warm-up. `wsd` is constant until a last, cosine decay.",
    ] = "cosine"
    min_lr: Annotated[values.NotNegative, "The rate that the schedule decays to."] = 0.0
    warmup_steps: Annotated[values.Whole, "Steps of learning rate warm-up."] = 0
    warmup_ratio: Annotated[values.Fraction, "Warm-up as a share of the steps, in place of `warmup_steps`."] = 0.0
    decay_ratio: Annotated[values.Share, "The share of the steps over which `wsd` decays."] = 0.1
    decay_steps: Annotated[values.Count | None, "Steps of that decay, in place of `decay_ratio`."] = None
    state: Annotated[
        Literal["full", "compact"],
        "`compact` halves the memory, with 24-bit weights and 8-bit moments. It is not exact.",
    ] = "full"


@dataclass(frozen=True, kw_only=True)
class ResourceSettings:
    device: Annotated[values.DeviceName, "The compute device. `auto` prefers a GPU."] = "auto"
    device_memory: Annotated[Auto | values.Size, "The GPU memory (VRAM) limit, counting CUDA's context."] = "auto"
    device_reserve: Annotated[values.Size | None, "GPU memory to leave unplanned, after running out."] = None
    host_memory: Annotated[Auto | values.Size, "The RAM limit, for a machine's ranks together."] = "auto"
    disk_dir: Annotated[values.OutputFolder | None, "A fast disk (NVMe) to offload what does not fit."] = None
    micro_batch_tokens: Annotated[Auto | values.Count, "The micro-batch size. Longer rows are chunked if possible."] = (
        "auto"
    )
    compile: Annotated[Auto | values.Flag, "Use `torch.compile`. `auto`: on a GPU where it works."] = "auto"
    rank_timeout: Annotated[values.Timeout, "How long ranks wait while none makes progress."] = _TEN_MINUTES


@dataclass(frozen=True, kw_only=True)
class OutputSettings:
    dir: Annotated[values.OutputFolder, "The run folder."]
    export: Annotated[values.Flag, "Write the trained model to `model/`, and any adapter to `adapter/`."] = True
    dtype: Annotated[
        Literal["auto", "bf16", "fp16", "fp32"],
        "The export's dtype. `auto` is the source's, or fp32 after fp32 training. For LoRA, it is fp32 where rounding "
        "would blur the update.",
    ] = "auto"
    checkpoint_every: Annotated[
        Literal["auto", "epoch"] | values.StepsOrTime | None,
        "The checkpoint interval; the last step is saved too. `auto`: under 5% of the time, and 15 minutes or more. "
        "null: never.",
    ] = "auto"
    keep: Annotated[Auto | values.Count, "Checkpoints to keep. `auto` is 2 if there is room, else 1."] = "auto"
    keep_best: Annotated[
        Auto | values.Flag,
        FirstDefault(False),
        "With `train.eval_every`, keep the best evaluation's weights in `best/`. `auto`: if there is room.",
    ] = "auto"
    export_every: Annotated[values.Interval | None, "Steps between models that are kept in `exports/`."] = None
    loggers: Annotated[values.Loggers, "The experiment trackers that get each step's metrics."] = ()


@dataclass(frozen=True)
class Provenance:
    """Where a loaded recipe's values came from."""

    written: tuple[str, ...] = ()  # the keys that the file or an override sets
    defaults: dict[str, Any] = field(default_factory=dict)  # today's, or those that the resumed run began with
    folders: tuple[str, ...] = ()  # as `EarlierRun.folders`, with this start's
    resumed: EarlierRun | None = None  # the run in output.dir that this recipe would go on with
    notices: tuple[str, ...] = ()  # what the user should be told of all this
    commits: dict[str, str] = field(default_factory=dict)  # the hub's, by `hub_reference`. `open_inputs` settles them


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Every setting of a run. `load_recipe` validates them; building one in code does not."""

    model: ModelSettings
    lora: LoraSettings = field(default_factory=LoraSettings)
    data: DataSettings
    objective: ObjectiveSettings = field(default_factory=ObjectiveSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    resources: ResourceSettings = field(default_factory=ResourceSettings)
    output: OutputSettings
    provenance: Provenance = field(default_factory=Provenance, compare=False, repr=False)

    @property
    def wants_best(self) -> bool:
        """Whether best/ is asked for. Under `auto`, the plan for the disk has the last word."""
        return self.output.keep_best is not False and self.train.eval_every is not None


@dataclass(frozen=True, kw_only=True)
class GenerationSettings:
    """What `megatrain generate` takes in place of a recipe."""

    model: ModelSettings
    resources: ResourceSettings = field(default_factory=ResourceSettings)
    precision: Precision = "auto"


@dataclass(frozen=True)
class Key:
    """A field of a section. Each is validated by itself, so that one mistake hides no other."""

    annotation: Any
    default: Any  # MISSING where there is none

    @cached_property
    def adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.annotation)

    @property
    def expected(self) -> str:
        """What it accepts, to complete "must be ..."."""
        choices = _choices(self.annotation)
        phrases = [choice for choice in choices if isinstance(choice, Accepts)]
        words = [choice for choice in choices if choice not in phrases]
        return ", or ".join(phrases + words) if phrases else _one_of(words)

    def write(self, value: Any) -> Any:
        """The value as plain data, which JSON can hold. Paths and sizes are text, as in a recipe."""
        return self.adapter.dump_python(value, mode="json")


def _choices(annotation: Any) -> list[str]:
    """The `Accepts` of each kind of value that a type takes, and each single word that it takes."""
    parts = get_args(annotation)
    if annotation is NoneType:
        return ["null"]
    if get_origin(annotation) is Literal:
        return list(parts)
    if get_origin(annotation) is Annotated:
        phrases = [part for part in parts if isinstance(part, Accepts)]
        return [phrases[-1]] if phrases else _choices(parts[0])
    return [choice for member in parts for choice in _choices(member)]  # a union


SECTIONS: dict[str, Any] = {section.name: section.type for section in fields(Recipe) if section.name != "provenance"}
KEYS = {
    f"{section}.{key.name}": Key(key.type, key.default if key.default_factory is MISSING else key.default_factory())
    for section, settings in SECTIONS.items()
    for key in fields(settings)
}
