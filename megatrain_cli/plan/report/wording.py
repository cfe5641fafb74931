"""A plan in words, for `train` and `profile` alike."""

from megatrain_cli.plan.cost.step_time import NOTICEABLE_WAIT
from megatrain_cli.plan.generation.sampling import decode_batches_of
from megatrain_cli.plan.job import Job, Plan
from megatrain_cli.plan.report.forecast import Pace, Shortage
from megatrain_cli.quantities import counted, format_bytes


def describe_placement(job: Job, plan: Plan) -> dict[str, str]:
    layout = job.layout
    placement = plan.placement
    depth = len(layout.layers)
    resident = placement.resident_layers
    saved = len(placement.inputs_on_host(layout))
    on_device = [f"the {unit.name}" for unit in placement.resident_ends(layout)]
    on_device += [f"{resident} of {counted(depth, 'layer')}"] * bool(resident)
    if placement.resident_size(layout) == layout.size:
        state = "all on the GPU"
    else:
        state = f"{', '.join(on_device)} on the GPU; the rest in RAM" if on_device else "all in RAM"
    if plan.disk_bytes:
        kinds = "moments" + " and weights" * bool(placement.weights_on_disk)
        on_gpu = f"{', '.join(on_device)} on the GPU; " * bool(on_device)
        state = f"{on_gpu}{format_bytes(plan.disk_bytes)} of {kinds} on disk; the rest in RAM"
    kept = len(placement.layers_kept(layout))
    on_host = len(placement.kept_on_host(layout))
    activations = [f"kept in {kept} of {counted(depth, 'layer')}"] * bool(kept)
    output = "attention's output" if placement.keeps_attention else "one projection's output"
    activations += [f"{output} on the host for {on_host} of {counted(depth, 'layer')}"] * bool(on_host)
    batches = f"{placement.micro_batch_tokens:,} tokens, and {placement.head_chunk_tokens:,} in the head"
    tiled = layout.caps_scores or bool(layout.wide_heads) or not job.has_flash
    in_parts = ["long rows" + ", with slow attention in fp32" * tiled] * bool(placement.longest_cut_row) + [
        "the embedding and head"
    ] * bool(placement.part_size)
    others = {"activations": "; ".join(activations), "in parts": "; ".join(in_parts)}
    if job.topology.size > 1:
        others["ranks"] = f"{job.topology}; GPU memory is for each rank, and RAM for each machine"
    if job.sampling is not None:
        decode_batches = decode_batches_of(job, placement)
        most = max(sum(map(len, decode_batch.groups)) for decode_batch in decode_batches)
        others["sampling"] = f"up to {counted(most, 'sequence')} at a time, in {counted(len(decode_batches), 'wave')}"
    return {
        "state": state,
        "micro-batches": batches + f", in passes of {placement.pass_tokens:,}" * plan.splits_steps,
        "saved inputs": f"{saved} of {counted(depth, 'layer')} on the host" if saved else "all on the device",
    } | {name: text for name, text in others.items() if text}


def describe_shortage(shortage: Shortage) -> str:
    lead = "It would fit with" + (" any one of these:" if len(shortage.fixes) > 1 else ":")
    return "\n  ".join([f"{shortage.text} {lead}", *shortage.fixes])


def warn_of_decode_batches(job: Job, plan: Plan) -> str | None:
    decode_batches = decode_batches_of(job, plan.placement) if job.sampling else []
    if len(decode_batches) <= 2 or len(job.workload.prompts) / len(decode_batches) > 256:
        return None
    return (
        f"There is so little memory for sampling that a step takes {len(decode_batches):,} waves, each of which "
        "streams the weights for every token. More GPU memory or RAM would make it many times faster."
    )


def warn_of_small_steps(job: Job, pace: Pace) -> str | None:
    step = pace.step
    if step.idle_share <= NOTICEABLE_WAIT or not step.link_busy + step.rank_wait or job.sampling:
        return None
    waits = {"the host's optimizer": step.optimizer_wait, "the link": step.link_wait, "the disk": step.disk_wait}
    waits["the other ranks"] = step.rank_wait
    cause = max(waits, key=waits.__getitem__)
    tokens = f"{job.workload.all_tokens:,.0f} tokens a step"
    text = f"With {tokens}, the GPU will wait for {cause} {step.idle_share:.0%} of the time."
    if pace.hiding_tokens is None:
        return f"{text} No step that fits these budgets is large enough to hide that."
    if pace.hiding_tokens > job.workload.epoch_tokens:
        return f"{text} Hiding that takes {pace.hiding_tokens:,} tokens a step, which is more than the data has."
    return f"{text} Steps of train.batch_tokens={pace.hiding_tokens} would hide that."
