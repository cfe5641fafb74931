"""What to change, found by planning again with the change made."""

import math
from bisect import bisect_left
from collections import ChainMap
from dataclasses import replace
from typing import Any

from megatrain_cli.core.capabilities import BF16_BYTES, FP32_BYTES
from megatrain_cli.core.rates import Rates
from megatrain_cli.plan.cost.step_time import NOTICEABLE_WAIT, step_time
from megatrain_cli.plan.job import Budgets, Job, Plan
from megatrain_cli.plan.planner import make_plan
from megatrain_cli.quantities import GIB, MIB

_MOST_TOKENS_SUGGESTED = 2**22


def settings_that_fit(job: Job, budgets: Budgets, closest: Plan) -> list[str]:
    """Overrides that each make the run fit. The first raises the budgets."""
    needs = (
        ("device_memory", closest.device_bytes, budgets.device_bytes),
        ("host_memory", closest.host_bytes, budgets.host_bytes),
    )
    # What the process holds when it plans differs a little from one start to the next.
    gib = {key: math.ceil(10 * (need + 64 * MIB) / GIB) / 10 for key, need, budget in needs if need > budget}
    raised = " ".join(f"resources.{key}={size}GiB" for key, size in gib.items())
    switches = _switches(job)
    found = [setting for setting, change in switches.items() if make_plan(replace(job, **change), budgets).fits]
    if smaller := _smaller_steps(job, budgets):
        found.append(smaller)
    if switches and not found:
        together = replace(job, **ChainMap(*switches.values()))
        if make_plan(together, budgets).fits:
            found.append(" ".join(switches))
        elif smaller := _smaller_steps(together, budgets):
            found.append(" ".join([*switches, smaller]))
    return [raised, *found]


def _switches(job: Job) -> dict[str, dict[str, Any]]:
    """The settings that would save this job memory, with the fields that each changes."""
    switches: dict[str, dict[str, Any]] = {}
    if job.micro_batch_tokens is not None:
        switches["resources.micro_batch_tokens=auto"] = {"micro_batch_tokens": None}
    if job.clipping:
        switches["optimizer.max_grad_norm=null"] = {"clipping": False}
    if job.eager_attention:
        switches["model.attention=auto"] = {"eager_attention": False}
    if job.element_bytes == FP32_BYTES and job.device.native_bf16:
        switches["train.precision=bf16"] = {"element_bytes": BF16_BYTES}
    return switches


def _smaller_steps(job: Job, budgets: Budgets) -> str | None:
    """Fewer tokens a step, and if one example is too many, shorter examples."""
    load = job.workload
    if job.sampling is not None:  # its sequences' length is not data.max_length alone
        return None
    most = load.most_tokens * job.topology.size
    powers = (2**power for power in range(most.bit_length(), 6, -1))
    sizes = sorted({size for size in (*powers, load.longest_example) if size < most}, reverse=True)
    if not sizes or not make_plan(_with_steps_of(job, sizes[-1]), budgets).fits:
        return None
    tokens = next(size for size in sizes if make_plan(_with_steps_of(job, size), budgets).fits)
    setting = f"train.batch_tokens={tokens}"
    return f"{setting} data.max_length={tokens}" if tokens < load.longest_example else setting


def _with_steps_of(job: Job, tokens: int) -> Job:
    load = job.workload
    longest = min(load.longest_example, tokens)
    least_pass = min(load.least_pass, 2 * longest)
    # A rank's share exceeds the mean by less than an item.
    item = max(longest, least_pass)
    mean = math.ceil(tokens / job.topology.size)
    share = min(tokens, math.ceil(mean / item) * item if load.whole_rows else mean + item)
    changed = replace(
        load,
        most_tokens=max(min(tokens, mean + item) * load.most_padded, least_pass),
        least_pass=least_pass,
        tokens=share,
        others_tokens=tokens - share,
        longest_example=longest,
        example_length=min(load.example_length, longest),
    )
    return replace(job, workload=changed)


def tokens_that_hide_streaming(job: Job, budgets: Budgets, rates: Rates) -> int | None:
    """The least tokens a step at which the device hardly waits. None if no step that fits is so large."""
    longest = job.workload.longest_example
    sizes = (size for power in range(8, _MOST_TOKENS_SUGGESTED.bit_length()) for size in (3 << power - 2, 1 << power))
    steps = [longest, *(size for size in sizes if size > longest)]

    def hides(tokens: int, *, roughly: bool) -> bool | None:
        resized = _with_steps_of(job, tokens)
        plan = make_plan(resized, budgets, rates, roughly=roughly)
        return step_time(resized, plan.placement, rates).idle_share <= NOTICEABLE_WAIT if plan.fits else None

    def is_large_enough(tokens: int) -> bool:
        return hides(tokens, roughly=True) is not False

    if rates.disk is not None:  # such plans take too long to make for every size
        first = bisect_left(steps, True, key=is_large_enough)
    else:
        first = next((index for index, tokens in enumerate(steps) if is_large_enough(tokens)), len(steps))
    for tokens in steps[first:]:
        if (found := hides(tokens, roughly=False)) is not False:
            return tokens if found else None
    return None
