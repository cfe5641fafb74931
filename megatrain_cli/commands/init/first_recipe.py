"""`megatrain init MODEL DATA`: a recipe that suits the data, and that `profile` finds to fit this machine."""

import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from megatrain_cli.commands.init import choices
from megatrain_cli.commands.init.inspection import chat_template_of
from megatrain_cli.commands.init.rows import find_layout, needs_chat_template
from megatrain_cli.commands.profile import profile_recipe
from megatrain_cli.data.formats.prompt import has_numeric_answer
from megatrain_cli.data.load import Data
from megatrain_cli.data.records import RefusedRowError, labelled, shorten
from megatrain_cli.data.steps import measure_steps
from megatrain_cli.errors import DoesNotFitError, InputError
from megatrain_cli.events import Event, Notice, Report
from megatrain_cli.models.build import build_on_meta
from megatrain_cli.plan.projection import read_projection
from megatrain_cli.plan.report.forecast import Hardware, Outlook
from megatrain_cli.plan.report.wording import describe_shortage
from megatrain_cli.quantities import counted, format_bytes, some
from megatrain_cli.recipe.draft import Draft
from megatrain_cli.recipe.load import load_recipe
from megatrain_cli.recipe.objective_specs import OBJECTIVES
from megatrain_cli.recipe.schema import Recipe
from megatrain_cli.recipe.sources import FORMATS_OF_ROWS
from megatrain_cli.setup.inputs import load_data_by_config, open_inputs
from megatrain_cli.setup.teacher import find_teacher
from megatrain_cli.ui.figures import format_duration

_LORA_RANK = 32
_WARMUP_RATIO = 0.1
# With any of these, the user has said how the run is to fit.
_WAYS_TO_FIT = ("lora.rank", "optimizer.state", "resources.disk_dir", "model.freeze")
_NEED_EVALUATIONS = ("train.eval_every", "train.patience")
_ITEMS = {"examples": "example", "pairs": "pair", "prompts": "prompt"}


class _Trial(NamedTuple):
    hardware: Hardware
    outlook: Outlook
    notices: list[Notice]


def write_first_recipe(model: str, data: str, overrides: Sequence[str], name: str, report: Report) -> str:
    """The recipe's text. `name` is that of its file, without the ending."""
    writer = _Writer(Draft(overrides), name, report)
    writer.draft.set("model.path", model)
    writer.draft.set("data.path", data)
    writer.choose_layout()
    writer.choose_steps()
    trial = writer.choose_what_trains()
    for notice in trial.notices:
        report(notice)
    return writer.draft.to_yaml(_describe_plan(trial.outlook))


def _read(draft: Draft, name: str, overrides: Sequence[str] = ()) -> Recipe:
    """The draft's text, read as `train` will read it."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, f"{name}.yaml")
        file.write_text(draft.to_yaml(""), encoding="utf-8")
        try:
            return load_recipe(str(file), overrides, restart=True)
        except InputError as error:  # which would name a file that the user never sees
            text = re.sub(rf"{re.escape(str(file))}(:\d+)?: | and {re.escape(folder)}/[^)]*", "", str(error))
            raise InputError(text) from error


class _Writer:
    """Makes each choice from the recipe so far."""

    def __init__(self, draft: Draft, name: str, report: Report) -> None:
        self.draft = draft
        self._name = name
        self._report = report
        self._notices: list[Notice] = []

    def _quietly(self, event: Event) -> None:
        """Shows progress. Only the last trial's notices are true of the recipe, so they are held back."""
        if isinstance(event, Notice):
            self._notices.append(event)
        else:
            self._report(event)

    def _recipe(self) -> Recipe:
        return _read(self.draft, self._name)

    def _unevaluated_recipe(self) -> Recipe:
        """The recipe without the user's keys that need held-out rows and an interval, which are chosen later."""
        return _read(self.draft, self._name, [f"{key}=null" for key in _NEED_EVALUATIONS])

    def choose_layout(self) -> None:
        """The objective, the columns and the chat template."""
        draft = self.draft
        # Until the objective and the held-out rows are settled, the keys that depend on them are left unchecked.
        row_format = draft.get("data.format")
        kind = next((kind for kind, formats in FORMATS_OF_ROWS.items() if row_format in formats), None)
        early = _read(draft.only("model", "data"), self._name, ["data.format=auto"] if kind else [])
        recipe, source = open_inputs(early, self._quietly)
        settings = replace(recipe.data, format=row_format) if kind else recipe.data
        spec = OBJECTIVES.get(str(draft.get("objective.name")))
        takes_either = spec is not None and "rows" in spec.keys
        if takes_either:
            kind = next((each for each in FORMATS_OF_ROWS if each == draft.get("objective.rows")), kind)
        elif spec is not None:
            kind = spec.rows
        with labelled("data.path"):
            layout = find_layout(settings, kind)
        objective = next(name for name, spec in OBJECTIVES.items() if spec.rows == layout.kind)
        draft.explain("data.path", f"with the columns {some([shorten(name) for name in layout.found])}")
        if layout.columns:
            draft.set("data.columns", layout.columns, "going by their names")
        if takes_either:
            if layout.kind == "prompts":
                draft.set("objective.rows", "prompts", "the rows have no answers, so the student samples its own")
        elif objective == "dpo":
            draft.set("objective.name", objective, "the rows have a chosen and a rejected answer")
        elif objective == "grpo":
            draft.set("objective.name", objective, "the rows are prompts, with no answer to imitate")
            if all(map(has_numeric_answer, layout.rows)):
                draft.set("objective.rewards", ["final_number"], "the answers are numbers")
            elif any(re.search(r"\\(d?frac|sqrt|boxed|pi)(?![a-z])", str(row.get("answer"))) for row in layout.rows):
                draft.set("objective.rewards", ["math"], "the answers are LaTeX")
            elif "answer" in layout.rows[0]:
                draft.set("objective.rewards", ["exact_match"], "the rows have an `answer`")
            elif not draft.is_given("objective.rewards"):
                raise InputError(
                    "The rows are prompts with no answer, so only a reward can teach from them. Add one to the "
                    "command, as in objective.rewards=my_rewards.py:score, or name the answers in "
                    "data.columns.completion."
                )
        is_plain = settings.prompt_style == "plain" or settings.format in ("text", "tokens")
        if is_plain or chat_template_of(source):
            return
        teacher = find_teacher(self._unevaluated_recipe(), self._quietly)[1] if takes_either else None
        if teacher is not None and chat_template_of(teacher.source):
            if needs_chat_template(layout, objective) or (layout.kind == "prompts" and "prompt" in layout.rows[0]):
                reason = "the model has no chat template, so it learns its teacher's"
                draft.set("data.chat_template", teacher.source.template_lender, reason)
        elif needs_chat_template(layout, objective):
            draft.set("data.chat_template", "chatml", "the model has no chat template, so it learns this one")

    def _load(self) -> tuple[Recipe, Data]:
        recipe, source = open_inputs(self._unevaluated_recipe(), self._quietly)
        return recipe, load_data_by_config(recipe, source, self._quietly)

    def _load_what_fits(self) -> tuple[Recipe, Data]:
        """All the rows, before any are held out."""
        try:
            return self._load()
        except InputError as error:
            cause: BaseException | None = error
            while cause is not None and not isinstance(cause, RefusedRowError):
                cause = cause.__cause__
            if cause is None or self.draft.is_given("data.too_long"):
                raise
        self.draft.set("data.too_long", "drop", "some examples are longer than the model's context")
        return self._load()

    def choose_steps(self) -> None:
        """The held-out rows, the batch, the epochs, the evaluations and the warm-up."""
        draft = self.draft
        recipe, data = self._load_what_fits()
        spec = recipe.objective.spec
        share = choices.held_out_share(len(data.train) // spec.examples_per_row)
        if share and not draft.is_given("data.eval_fraction"):
            draft.set("data.eval_fraction", share, "held out, to show whether the model learns or only memorises")
            try:
                data = self._load()[1]
            except InputError:  # the examples come from one row, or from copies of it
                draft.remove("data.eval_fraction")
        if data.held_out is None:
            self._report(
                Notice("There are too few distinct rows to hold any out, so nothing is evaluated.", warning=True)
            )

        items = len(data.train) // spec.examples_per_row
        train = recipe.train
        batch_size = train.batch_size if draft.is_given("train.batch_size") else None
        if train.batch_tokens is not None:
            batch_size = max(1, items * train.batch_tokens // int(data.train.lengths.sum()))
        epochs = train.epochs if "train.epochs" in draft.given else None
        duration = choices.choose_duration(items, recipe.objective.name, batch_size, epochs)
        draft.set("train.batch_size", duration.batch_size)
        draft.set("train.epochs", duration.epochs, f"over {counted(items, _ITEMS[spec.rows])}")
        steps = measure_steps(data, self._unevaluated_recipe(), True, 1)[0].total_steps
        draft.explain("train.batch_size", f"which makes {counted(steps, 'step')} in all")
        if data.held_out is not None:
            draft.set("train.eval_every", choices.evaluation_interval(steps), "best/ keeps the weights of the best one")
        draft.set("optimizer.warmup_ratio", _WARMUP_RATIO, "the rate rises over this share of the steps")

    def choose_what_trains(self) -> _Trial:
        """Every weight if that fits, and else LoRA. Compact state and offloading to disk are the user's to choose."""
        draft = self.draft
        trial = self._try()
        if not trial.outlook.shortages:
            return trial
        shortage = "\n".join(map(describe_shortage, trial.outlook.shortages))
        if any(map(draft.is_given, _WAYS_TO_FIT)):
            raise DoesNotFitError(f"{shortage}\nNo recipe was written. Add such a setting to the command.")
        draft.set("lora.rank", _LORA_RANK, "training every weight does not fit this machine, so adapters are trained")
        try:
            trial = self._try(earlier=trial)
        except InputError as error:
            raise DoesNotFitError(f"{shortage}\nNo recipe was written, since LoRA is no way out: {error}") from error
        if trial.outlook.shortages:
            of_lora = "\n".join(map(describe_shortage, trial.outlook.shortages))
            raise DoesNotFitError(
                f"Training every weight does not fit. {shortage}\nNor does LoRA (lora.rank={_LORA_RANK}). {of_lora}\n"
                "No recipe was written. Add such a setting to the command."
            )
        text = f"The recipe trains LoRA adapters, since training every weight does not fit. {shortage}"
        trial.notices.append(
            Notice(f"{text}\nTo train every weight, add such a setting to this command.", warning=True)
        )
        return trial

    def _try(self, earlier: _Trial | None = None) -> _Trial:
        """Sets the rate, which depends on what trains, and plans the run."""
        recipe, source = open_inputs(self._recipe(), self._quietly)
        is_lora = recipe.lora.rank is not None
        if recipe.objective.name == "sft":
            parameters = sum(weight.numel() for weight in build_on_meta(source.config).parameters())
            size = f"{parameters / 1e9:.3g}B" if parameters >= 1e9 else f"{parameters / 1e6:.3g}M"
            reason = f"a rule of thumb for {'LoRA on ' if is_lora else ''}{size} parameters"
            self.draft.set("optimizer.lr", choices.learning_rate(parameters, is_lora=is_lora), reason)
        else:
            self.draft.remove("optimizer.lr")
            reason = f"the default for {recipe.objective.name.upper()}{' with LoRA' if is_lora else ''}"
            self.draft.set("optimizer.lr", self._recipe().optimizer.lr, reason)
        self._notices = []
        measured = (earlier.hardware, earlier.outlook.rates) if earlier else None
        here = read_projection(1, 1, None, None)
        hardware, outlook = profile_recipe(self._recipe(), None, self._quietly, here, measured)
        return _Trial(hardware, outlook, self._notices)


def _describe_plan(outlook: Outlook) -> str:
    memory = f"{format_bytes(outlook.plan.host_bytes)} of RAM"
    if outlook.budgets.on_gpu:
        memory = f"{format_bytes(outlook.plan.device_bytes)} of GPU memory, {memory}"
    where = f"On {outlook.stand_in}" if outlook.stand_in else f"On this {'GPU' if outlook.budgets.on_gpu else 'CPU'}"
    return (
        f"Written by megatrain init. {where}, the run should take {memory}, "
        f"{format_bytes(outlook.disk.byte_count)} of disk and about {format_duration(outlook.pace.run_seconds)}."
    )
