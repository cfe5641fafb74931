"""A model's loss on some rows, and its divergence from any teacher, by the engine's forward passes alone."""

import math
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.checkpoint.export_index import ExportIndex
from megatrain_cli.commands.opened_model import OpenedModel
from megatrain_cli.core.topology import Topology
from megatrain_cli.data.chat.template import template_file
from megatrain_cli.data.examples import UNTRAINED, Examples
from megatrain_cli.data.load import Data, load_for_evaluation
from megatrain_cli.data.packing import examples_of_trained_tokens, pack, whole_row_length
from megatrain_cli.data.steps import measure_steps
from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.engine.engine import Engine
from megatrain_cli.errors import DoesNotFitError, InputError, NotFiniteError, UnsupportedError
from megatrain_cli.events import Notice, Progress, Report
from megatrain_cli.generation.stopping import StopTokens
from megatrain_cli.hardware.compiler import Compiler
from megatrain_cli.hardware.device import Device
from megatrain_cli.models.config_settings import reach_of, without_dropout
from megatrain_cli.models.execution import ExecutionConfig
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.objectives.distill import DivergenceLoss
from megatrain_cli.objectives.dpo import ExampleScores
from megatrain_cli.plan.cost.memory import RUNTIME
from megatrain_cli.plan.job import Budgets, Job, Plan
from megatrain_cli.plan.planner import make_plan
from megatrain_cli.plan.report import wording
from megatrain_cli.plan.report.forecast import memory_shortage
from megatrain_cli.quantities import format_bytes
from megatrain_cli.recipe.schema import GenerationSettings, Recipe, TrainSettings
from megatrain_cli.runtime import Runtime
from megatrain_cli.selfcheck.check import choose_execution
from megatrain_cli.setup.kernel_check import check_for_training
from megatrain_cli.setup.planning import budgets_of, job_of
from megatrain_cli.setup.run_setup import Setup, request_for
from megatrain_cli.setup.teacher import find_teacher
from megatrain_cli.setup.teacher_pairing import check_tokenizers, set_up_teacher, warn_of_another_template

# The tokens that share each upload, where the memory allows. On the CPU, more would gain nothing.
_GPU_ROUND_TOKENS = 2**17
_CPU_ROUND_TOKENS = 2**13
_QUOTED_TOKENS = 64


@dataclass(frozen=True)
class RowLoss:
    """One row's result, as --json prints it."""

    row: str  # where it stands
    loss: float
    trained_tokens: int
    text: str  # of the first of those


@dataclass(frozen=True)
class Result:
    """What --json prints."""

    loss: float
    perplexity: float | None  # None where a float cannot hold it
    trained_tokens: int
    rows: int
    worst_rows: list[RowLoss]
    divergence: float | None  # KL(teacher || model), if there is a teacher


def evaluate(recipe: Recipe, worst: int, report: Report, cleanup: ExitStack) -> Result:
    """The loss on data.eval_path, with that many rows of the highest. `cleanup` stops the threads."""
    if recipe.data.chat_template is not None and template_file(recipe.data) is None:
        raise InputError(
            "data.chat_template: eval takes only a Jinja file, since any other template may add tokens. A run's "
            "exports have their template, and its summary.json has the starting model's loss as initial_eval_loss."
        )
    settings = GenerationSettings(model=recipe.model, resources=recipe.resources, precision=recipe.train.precision)
    model = OpenedModel(settings, "Evaluating", report)
    try:
        setup = _set_up(recipe, model, report)
    except UnsupportedError as error:
        raise InputError(f"This model cannot be evaluated exactly, so it is refused: {error.reason}.") from error
    engine, plan = _load(setup, model, report, cleanup)
    return _summarize(setup, *_score(setup, engine, plan, report), worst)


def _set_up(recipe: Recipe, model: OpenedModel, report: Report) -> Setup:
    """That of a run of one epoch over the rows, in which nothing is trained."""
    device = model.device
    source = replace(model.source, config=without_dropout(model.source.config))
    rounds = TrainSettings(batch_tokens=_GPU_ROUND_TOKENS if device.is_gpu else _CPU_ROUND_TOKENS)
    recipe = replace(recipe, model=model.settings, train=rounds, data=replace(recipe.data, shuffle=False))
    recipe, teaching = find_teacher(recipe, report)
    if teaching is not None:
        check_tokenizers(source, teaching.source, report)
    layout = StreamedModel(source.config, Device().torch, ExecutionConfig(transforms=model.transforms)).layout
    reach = reach_of(source.config)
    data = Data(load_for_evaluation(recipe, source.tokenizer_folder, layout.vocab_size, report, reach))
    request = request_for(recipe, data, layout, model.precision, model.transforms)
    execution = replace(choose_execution(source.config, layout, request), balancing=False, only_generates=True)
    teacher = None
    if teaching is not None:
        warn_of_another_template(source, teaching.source, recipe.data, data.train, report)
        student = source.config, layout, execution
        teacher, execution = set_up_teacher(teaching, student, request, data, device.torch, report)
        execution = replace(execution, only_generates=True)
    order, workload = measure_steps(data, recipe, execution.packing, ranks=1)
    return Setup(
        recipe=recipe,
        source=source,
        adapter=None,
        auxiliary_files={},
        request=request,
        streamed_model=StreamedModel(source.config, device.torch, execution),
        data=data,
        device=device,
        precision=model.precision,
        order=order,
        total_steps=order.total_steps,
        workload=workload,
        ranks=Ranks(),
        topology=Topology(),
        sampling=None,
        teacher=teacher,
    )


def _load(setup: Setup, model: OpenedModel, report: Report, cleanup: ExitStack) -> tuple[Engine, Plan]:
    device = setup.device
    streamed_model = setup.streamed_model
    compiler = Compiler(device, setup.compile, report)
    budgets = budgets_of(setup.recipe.resources, device, report, setup.ranks)
    budgets = check_for_training(setup, compiler.enabled, budgets, report)
    budgets = model.with_disk(budgets)
    if (index := model.expected_index(streamed_model)) is not None:
        _plan(setup, compiler.enabled, index, budgets)
    if (weights := model.open_weights(streamed_model)) is not None:
        index = ExportIndex.of(weights)
    assert index is not None
    if setup.teacher is not None:
        _plan(setup, compiler.enabled, index, budgets)  # before its download
        setup.teacher.open_weights()
    job, plan = _plan(setup, compiler.enabled, index, budgets)
    on_gpu = f"{format_bytes(plan.device_bytes)} of GPU memory and " if device.is_gpu else ""
    lines = wording.describe_placement(job, plan)
    places = lines["state"] + (f". The teacher's: {lines['teacher']}" if setup.teacher else "")
    report(Notice(f"Plan: up to {on_gpu}{format_bytes(plan.host_bytes)} of RAM. Weights: {places}."))
    if device.memory is not None:
        device.memory.cap(budgets.device_bytes - plan.device_memory[RUNTIME])
    runtime = Runtime(device, model.open_disk() if plan.disk_bytes else None, compiler, setup.ranks, report, cleanup)
    teacher = None
    if setup.teacher is not None:
        teacher = setup.teacher.engine_for(job, plan, runtime)
        setup.teacher.load(teacher.allocation.model_state, setup.ranks, recorded=None)
    engine = Engine(streamed_model, job, plan, setup.recipe.optimizer, runtime, teacher=teacher)
    model.fill(streamed_model, weights, engine.allocation.model_state)
    return engine, plan


def _plan(setup: Setup, compiled: bool, index: ExportIndex, budgets: Budgets) -> tuple[Job, Plan]:
    job = job_of(setup, compiled, budgets.on_gpu)
    state_format = replace(job.state_format, frozen=index.frozen_forms(is_base=True))
    job = replace(job, state_format=state_format, saves=False, only_evaluates=True)
    plan = make_plan(job, budgets)
    if shortage := memory_shortage(job, budgets, plan, resuming=True):  # whose fixes are all under `resources`
        raise DoesNotFitError(wording.describe_shortage(shortage).replace("This run", "This evaluation"))
    return job, plan


def _score(setup: Setup, engine: Engine, plan: Plan, report: Report) -> tuple[NDArray[np.float64], float]:
    """Each example's loss, summed over its trained tokens, and the mean divergence from any teacher."""
    examples = setup.data.train
    execution = setup.streamed_model.execution
    limit = plan.placement.micro_batch_tokens
    whole_row = whole_row_length(examples.lengths)
    losses = np.empty(len(examples))
    divergence = 0.0
    for indices in setup.order.steps():
        report(Progress("Evaluating", int(indices[0]), len(examples), unit="rows"))
        batches = pack([examples[index] for index in indices], limit, whole_row, execution.packing, execution.padding)
        scores = ExampleScores(examples_of_trained_tokens(batches), setup.device.torch)
        engine.evaluate(batches, scores)
        losses[indices] = -scores.sums.cpu().numpy()
        if len(failed := indices[~np.isfinite(losses[indices])]):
            raise NotFiniteError(
                f"{examples.place(int(failed[0]))}: the loss is not finite here, or in a row that was packed with this "
                "one. Check the model's weights, or set train.precision=fp32."
            )
        if setup.teacher is not None:
            divergence += engine.evaluate(batches, DivergenceLoss(examples.summary.trained_tokens, reverse=False))
        if not math.isfinite(divergence):
            raise NotFiniteError(
                "The divergence from the teacher is not finite. Check its weights, or set train.precision=fp32."
            )
    report(Progress("Evaluating", len(examples), len(examples), unit="rows"))
    return losses, divergence


def _summarize(setup: Setup, losses: NDArray[np.float64], divergence: float, worst: int) -> Result:
    examples = setup.data.train
    trained_tokens = examples.summary.trained_tokens
    loss = float(losses.sum()) / trained_tokens
    perplexity = None
    with suppress(OverflowError):
        perplexity = math.exp(loss)
    # A long document or a chat may be several examples in a row.
    places = [examples.place(index) for index in range(len(examples))]
    starts = [index for index, place in enumerate(places) if not index or place != places[index - 1]]
    worst_rows = []
    if worst:
        counts = np.add.reduceat([len(_targets(examples, index)) for index in range(len(examples))], starts)
        means = np.add.reduceat(losses, starts) / counts
        decode = StopTokens(setup.source, {}).decode
        for row in np.argsort(-means, kind="stable")[:worst]:
            text = decode(_targets(examples, starts[row])[:_QUOTED_TOKENS].tolist(), keep_special=False)
            worst_rows.append(RowLoss(places[starts[row]], float(means[row]), int(counts[row]), text))
    return Result(loss, perplexity, trained_tokens, len(starts), worst_rows, divergence if setup.teacher else None)


def _targets(examples: Examples, index: int) -> NDArray[np.int32]:
    labels = examples[index].labels[1:]
    return np.compress(labels != UNTRAINED, labels)
