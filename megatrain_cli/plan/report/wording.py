"""A plan in words, for `train` and `profile` alike."""

from megatrain_cli.core.placement import Placement
from megatrain_cli.plan.buffer_list import TEACHER
from megatrain_cli.plan.cost.memory import bytes_in_files
from megatrain_cli.plan.cost.step_time import NOTICEABLE_WAIT
from megatrain_cli.plan.generation.sampling import RoundPlan, plan_round
from megatrain_cli.plan.job import Job, Plan
from megatrain_cli.plan.report.forecast import Pace, Shortage
from megatrain_cli.quantities import counted, format_bytes


def describe_placement(job: Job, plan: Plan) -> dict[str, str]:
    """The lines that say where everything lives, by their labels."""
    layout = job.layout
    placement = plan.placement
    layers = counted(len(layout.layers), "layer")
    batches = f"{placement.micro_batch_tokens:,} tokens, and {placement.head_chunk_tokens:,} in the head"
    if job.splits_steps(placement):
        batches += f", in passes of {placement.pass_tokens:,}"
    saved = len(placement.inputs_on_host(layout))
    activations = []
    if kept := len(placement.layers_kept(layout)):
        activations.append(f"kept in {kept} of {layers}")
    if on_host := len(placement.kept_on_host(layout)):
        output = "attention's output" if placement.keeps_attention else "one projection's output"
        activations.append(f"{output} on the host for {on_host} of {layers}")
    in_parts = []
    if placement.longest_cut_row:
        tiled = layout.caps_scores or layout.wide_heads or not job.capabilities.has_flash
        in_parts.append("long rows, with slow attention in fp32" if tiled else "long rows")
    if placement.part_size:
        in_parts.append("the embedding and head")
    if layout.host_tables:
        in_parts.append("lookup tables, of which only the rows in use travel")
    if placement.experts_in_group:
        in_parts.append(f"the experts, in groups of {placement.experts_in_group}")
    lines = {
        "state": _describe_state(job, placement, plan.disk_bytes - plan.disk_memory.get(TEACHER, 0)),
        "teacher": _describe_teacher(job, plan) if job.teacher else "",
        "micro-batches": batches,
        "saved inputs": f"{saved} of {layers} on the host" if saved else "all on the device",
        "activations": "; ".join(activations),
        "in parts": "; ".join(in_parts),
    }
    if job.topology.size > 1:
        lines["ranks"] = f"{job.topology}; GPU memory is for each rank, and RAM for each machine"
    if job.sampling is not None:
        lines["sampling"] = _describe_round(plan_round(job.sampling, job.workload.prompts, placement))
    return {label: text for label, text in lines.items() if text}


def _describe_round(plan: RoundPlan) -> str:
    most = max(batch.sequences for batch in plan.batches)
    waves = sum(batch.waves for batch in plan.batches)
    text = f"up to {counted(most, 'sequence')} at a time, in {counted(waves, 'wave')}"
    if streamed := plan.traffic.bytes_a_token(plan.batches[0]):
        text += f"; {format_bytes(streamed)} of weights stream for each token"
    return text


def _describe_teacher(job: Job, plan: Plan) -> str:
    placement = job.teacher_placement(plan.placement)
    groups = f"; its experts travel in groups of {placement.experts_in_group}" if placement.experts_in_group else ""
    return _describe_state(job.teacher_job, placement, plan.disk_memory[TEACHER]) + groups


def _describe_state(job: Job, placement: Placement, disk_bytes: int) -> str:
    if placement.resident_size(job.layout) == job.layout.size:
        return "all on the GPU"
    resident = [f"the {unit.name}" for unit in placement.resident_ends(job.layout)]
    if placement.resident_layers:
        resident.append(f"{placement.resident_layers} of {counted(len(job.layout.layers), 'layer')}")
    if placement.resident_adapters:
        resident.append("the adapters")
    places = [f"{', '.join(resident)} on the GPU"] if resident else []
    if disk_bytes:
        kinds = "moments and weights" if placement.weights_on_disk else "moments"
        places.append(f"{format_bytes(disk_bytes)} of {'weights' if job.only_evaluates else kinds} on disk")
    if placement.frozen_in_files:
        places.append(f"{format_bytes(bytes_in_files(job, placement))} of frozen weights read from the model's files")
    return "; ".join([*places, "the rest in RAM"]) if places else "all in RAM"


def describe_shortage(shortage: Shortage) -> str:
    lead = "It would fit with" + (" any one of these:" if len(shortage.fixes) > 1 else ":")
    return "\n  ".join([f"{shortage.text} {lead}", *shortage.fixes])


def warn_of_decode_batches(job: Job, plan: Plan) -> str | None:
    if job.sampling is None:
        return None
    round_plan = plan_round(job.sampling, job.workload.prompts, plan.placement)
    waves = sum(batch.waves for batch in round_plan.batches)
    streams = round_plan.traffic.bytes_a_token(round_plan.batches[0]) > 0  # or the waves are so many to hold them all
    if waves <= 2 or len(job.workload.prompts) / waves > 256 or not streams:
        return None
    return (
        f"There is so little memory for sampling that a step takes {waves:,} waves, each of which "
        "streams the weights for every token. More GPU memory or RAM would make it many times faster."
    )


def warn_of_small_steps(job: Job, pace: Pace) -> str | None:
    step = pace.step
    if step.idle_share <= NOTICEABLE_WAIT or not step.link_busy + step.rank_wait or job.sampling:
        return None
    waits = {
        "the host's optimizer": step.optimizer_wait,
        "the link": step.link_wait,
        "the disk": step.disk_wait,
        "the other ranks": step.rank_wait,
    }
    cause = max(waits, key=waits.__getitem__)
    tokens = f"{job.workload.all_tokens:,.0f} tokens a step"
    text = f"With {tokens}, the GPU will wait for {cause} {step.idle_share:.0%} of the time."
    if pace.hiding_tokens is None:
        return f"{text} No step that fits these budgets is large enough to hide that."
    if pace.hiding_tokens > job.workload.epoch_tokens:
        return f"{text} Hiding that takes {pace.hiding_tokens:,} tokens a step, which is more than the data has."
    return f"{text} Steps of train.batch_tokens={pace.hiding_tokens} would hide that."
