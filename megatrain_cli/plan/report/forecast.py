"""What `train` and `profile` say of a run before it starts: its pace, what it is short of, and what to change."""

import math
from bisect import bisect_left
from collections import ChainMap
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from megatrain_cli.core.buffers import SHORTEST_CUT
from megatrain_cli.core.capabilities import BF16_BYTES, FP32_BYTES
from megatrain_cli.core.rates import Rates
from megatrain_cli.core.state_format import FORMATS
from megatrain_cli.plan.buffer_list import GRADIENTS, STATE
from megatrain_cli.plan.cards import Card
from megatrain_cli.plan.cost.memory import bytes_in_files
from megatrain_cli.plan.cost.step_time import NOTICEABLE_WAIT, StepTime, step_time
from megatrain_cli.plan.cost.unmodelled import guessed_kinds
from megatrain_cli.plan.disk_space import ANY_ROOM, SPARE_DISK_BYTES, DiskPlan, disk_settings_that_fit, saving_seconds
from megatrain_cli.plan.job import Budgets, Job, Plan
from megatrain_cli.plan.planner import make_plan
from megatrain_cli.quantities import GIB, MIB, format_bytes

FROM_PEAKS = "projected from the vendor's peaks"
_MOST_TOKENS_SUGGESTED = 2**22
_DAY_SECONDS = 86400
_WHAT_COMPACT_TRADES = (
    "which about halves the state by keeping 24 bits of each weight and 8 of each moment. Every weight still trains, "
    "but the result is no longer exactly AdamW's"
)
_WHAT_LORA_TRADES = (
    "which trains only low-rank adapters and leaves the model's own weights as they are. It can learn less than full "
    "training, and needs about ten times the learning rate"
)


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


def _with_compact_state(job: Job, budgets: Budgets, *, alone: bool) -> str | None:
    """Overrides that make the run fit with compact state. With `alone`, that key must be enough by itself."""
    if job.state_format.name == "compact" or job.layout.has_adapters:
        return None
    setting = "optimizer.state=compact"
    compact = replace(job, state_format=replace(FORMATS["compact"], frozen=job.state_format.frozen))
    closest = make_plan(compact, budgets)
    if closest.fits:
        return setting
    further = [] if alone else settings_that_fit(compact, budgets, closest)[1:]
    return f"{further[0]} {setting}" if further else None


def _with_lora(lora_jobs: Iterable[tuple[str, Job]], budgets: Budgets) -> str | None:
    """The first of these overrides that makes the run fit, or else the first that does so with further ones."""
    too_large = []
    for setting, job in lora_jobs:
        plan = make_plan(job, budgets)
        if plan.fits and plan.placement.frozen_in_files:
            in_files = format_bytes(bytes_in_files(job, plan.placement))
            return f"{setting}, {_WHAT_LORA_TRADES}. Each pass would read {in_files} from the model's files, twice"
        if plan.fits:
            return f"{setting}, {_WHAT_LORA_TRADES}"
        too_large.append((setting, job, plan))
    for setting, job, plan in too_large:
        if further := settings_that_fit(job, budgets, plan)[1:]:
            return f"{further[0]} {setting}, {_WHAT_LORA_TRADES}"
    return None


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

    if rates.disk is not None or rates.files_gb_per_s is not None:  # such plans take too long to make for every size
        first = bisect_left(steps, True, key=is_large_enough)
    else:
        first = next((index for index, tokens in enumerate(steps) if is_large_enough(tokens)), len(steps))
    for tokens in steps[first:]:
        if (found := hides(tokens, roughly=False)) is not False:
            return tokens if found else None
    return None


@dataclass(frozen=True)
class Shortage:
    """Why a run does not fit."""

    text: str
    fixes: list[str]  # each is enough by itself


def memory_shortage(
    job: Job, budgets: Budgets, plan: Plan, *, resuming: bool = False, lora_jobs: Iterable[tuple[str, Job]] = ()
) -> Shortage | None:
    """`lora_jobs` are overrides with their jobs. One is offered only if no other setting fits the same memory."""
    if plan.fits:
        return None
    state = plan.host_memory[STATE] + plan.host_memory[GRADIENTS]
    ram = "RAM on each machine" if job.topology.machines > 1 else "RAM"
    sentences = [
        f"This run needs {format_bytes(need)} of {name}{detail} and may take {format_bytes(budget)}, "
        f"which is {format_bytes(need - budget)} too little."
        for name, detail, need, budget in (
            ("GPU memory" if budgets.on_gpu else "device memory", "", plan.device_bytes, budgets.device_bytes),
            (ram, f", {format_bytes(state)} of it for the model's state,", plan.host_bytes, budgets.host_bytes),
        )
        if need > budget
    ]
    raised, *others = settings_that_fit(job, budgets, plan)
    if resuming:  # any other key would make it a different run
        others = [fix for fix in others if all(setting.startswith("resources.") for setting in fix.split())]
    elif compact := _with_compact_state(job, budgets, alone=bool(others)):
        others.append(f"{compact}, {_WHAT_COMPACT_TRADES}")
    lora = None if others or resuming else _with_lora(lora_jobs, budgets)
    if (spilling := make_plan(job, replace(budgets, disk_bytes=ANY_ROOM))).fits:
        room = format_bytes(spilling.disk_bytes + SPARE_DISK_BYTES)
        others.append(f"resources.disk_dir=FOLDER, on a fast disk with room for {room} of the state, which is slower")
        if budgets.disk_note:
            sentences.append(f"That is with {format_bytes(plan.disk_bytes)} of it on disk: {budgets.disk_note}.")
    if lora is not None:
        others.append(lora)
    if not job.chunks_sequences and job.workload.longest_example > SHORTEST_CUT:
        chunked = replace(job, why_not_chunked=None, eager_attention=False, unfused_dropout=False, model_masks=False)
        if make_plan(chunked, budgets).fits:
            sentences.append(f"Its long rows would fit in pieces, but must stay whole, since {job.why_not_chunked}.")
    return Shortage(" ".join(sentences), [f"{raised}, on a machine that has it", *others])


def disk_shortage(disk: DiskPlan) -> Shortage | None:
    if disk.fits:
        return None
    parts = ", ".join(f"{format_bytes(size)} for the {purpose}" for purpose, size in disk.by_purpose.items() if size)
    name = f"The disk of {disk.job.settings.dir}" if disk.job.is_here else "The disk given with --disk"
    text = (
        f"This run needs {format_bytes(disk.byte_count)} of disk: {parts}. {name} has "
        f"room for {format_bytes(disk.job.room)}, which is {format_bytes(disk.byte_count - disk.job.room)} too little."
    )
    larger = "output.dir on a disk with more room" if disk.job.is_here else "a larger --disk"
    return Shortage(text, [larger, *disk_settings_that_fit(disk.job)])


@dataclass(frozen=True)
class Pace:
    """How fast a run will go, with its saving."""

    step: StepTime
    disk_wait: float  # a step's share of the waiting for checkpoints
    run_seconds: float  # from the first step to the end of the export
    find_hiding_tokens: Callable[[], int | None] | None = field(compare=False, repr=False)
    on_gpu: bool

    @cached_property
    def hiding_tokens(self) -> int | None:
        """What `tokens_that_hide_streaming` gives. That takes seconds, and most runs need it only for their summary."""
        return self.find_hiding_tokens() if self.find_hiding_tokens else None

    @property
    def waits(self) -> dict[str, float]:
        return {
            "link": self.step.link_wait,
            "host optimizer": self.step.optimizer_wait,
            "disk": self.step.disk_wait + self.disk_wait,
            "ranks": self.step.rank_wait,
        }

    @property
    def state_bytes_written_a_day(self) -> int:
        return round(self.step.disk_traffic.written * _DAY_SECONDS / (self.step.seconds + self.disk_wait))

    @property
    def bottleneck(self) -> str:
        if self.step.sampling > self.step.seconds / 2:
            return "sampling"
        # A GPU should not wait at all. On the CPU the parts take turns, and the longest is the one to name.
        share = NOTICEABLE_WAIT if self.on_gpu else 0.5
        noticeable = sum(self.waits.values()) > share * (self.step.seconds + self.disk_wait)
        return max(self.waits, key=self.waits.__getitem__) if noticeable else "compute"

    @property
    def link_headroom(self) -> float | None:
        """The arithmetic's time over the link's. Below 1, no overlap can hide the transfers."""
        return self.step.compute / self.step.link_busy if self.step.link_busy else None


def pace_of(job: Job, budgets: Budgets, plan: Plan, rates: Rates, disk: DiskPlan, disk_gb_per_s: float | None) -> Pace:
    """Predicts the whole run. With no rate for the disk, saving is left out."""
    step = step_time(job, plan.placement, rates)
    steps = max(1, len(disk.job.steps))
    waiting, finishing = saving_seconds(disk, step.seconds, disk_gb_per_s) if disk_gb_per_s else (0.0, 0.0)
    search = partial(tokens_that_hide_streaming, job, budgets, rates) if budgets.on_gpu and not job.sampling else None
    evaluating = job.workload.evaluated_tokens / job.workload.tokens * (step.sampling or step.forward)
    run_seconds = steps * step.seconds + evaluating + waiting + finishing
    return Pace(step, waiting / steps, run_seconds, search, budgets.on_gpu)


@dataclass(frozen=True)
class Planned:
    """A plan, and what it was made from."""

    job: Job
    budgets: Budgets
    plan: Plan
    disk: DiskPlan
    # On the CPU, a plan has no choice that depends on a rate, so `train` measures none.
    rates: Rates | None
    pace: Pace | None

    def fields(self) -> dict[str, Any]:
        """What `profile --json` and summary.json both say."""
        plan = self.plan
        pace = self.pace
        placement = asdict(plan.placement)
        placement["walk_tokens"] = placement.pop("pass_tokens")  # the name that programs read
        return {
            "device_bytes": plan.device_bytes,
            "host_bytes": plan.host_bytes,
            "disk_bytes": self.disk.byte_count + plan.disk_bytes,
            "state_disk_bytes": plan.disk_bytes,
            "state_disk_seconds": pace and pace.step.disk_wait,
            "state_bytes_written_a_day": pace and pace.state_bytes_written_a_day,
            "step_seconds": pace and pace.step.seconds,
            "sampling_seconds": pace and pace.step.sampling,
            "exchange_seconds": pace and pace.step.rank_wait,
            "bottleneck": pace and pace.bottleneck,
            "link_headroom": pace and pace.link_headroom,
            "tokens_that_hide_streaming": pace and pace.hiding_tokens,
            "step_tokens": self.job.workload.most_tokens,
            "guessed_layers": sum(len(self.job.layout.layers_by_kind[kind]) for kind in guessed_kinds(self.job)),
            "replaced_kernels": sorted(kernel.name.lower() for kernel in self.job.device.replaced),
            **placement,
            "checkpoints_kept": self.disk.keep,
            "device_bytes_by_purpose": plan.device_memory,
            "host_bytes_by_purpose": plan.host_memory,
            "disk_bytes_by_purpose": self.disk.by_purpose | plan.disk_memory,
        }


@dataclass(frozen=True)
class Hardware:
    """This machine. What was not measured is None."""

    device: str
    precision: str  # of the matmul and the optimizer's gradients
    processor: str
    cores: int
    ram_bytes: int
    available_ram_bytes: int
    disk_folder: str
    disk_free_bytes: int
    warnings: list[str]
    device_memory_bytes: int | None = None
    matmul_tflops: float | None = None
    device_copy_gb_per_s: float | None = None
    pcie_generation: int | None = None
    pcie_width: int | None = None
    h2d_gb_per_s: float | None = None
    d2h_gb_per_s: float | None = None
    duplex_gb_per_s: float | None = None
    pageable_h2d_gb_per_s: float | None = None
    pageable_d2h_gb_per_s: float | None = None
    pageable_duplex_gb_per_s: float | None = None
    host_copy_gb_per_s: float | None = None
    optimizer_gparams_per_second: float | None = None
    optimizer_gparams_per_second_link_busy: float | None = None
    disk_write_gb_per_s: float | None = None
    disk_read_gb_per_s: float | None = None


@dataclass(frozen=True)
class Assumed:
    """What a plan takes in place of this machine's measurements."""

    card: Card | None
    from_peaks: bool  # the card was named. Otherwise an H200 stands in for whatever GPU the recipe means
    disk_gb_per_s: float | None


@dataclass(frozen=True)
class Outlook(Planned):
    """A recipe on a machine, as `profile` shows it. It is always timed, and need not fit."""

    rates: Rates
    pace: Pace
    model: str
    precision: str
    tflops: float
    shortages: list[Shortage]
    assumed: Assumed

    @property
    def stand_in(self) -> str | None:
        """The machine whose rates were used, if not this one."""
        return None if self.assumed.card is None else self.assumed.card.machine

    def fields(self) -> dict[str, Any]:
        timed_on = self.stand_in or "this machine"
        return {
            "fits": not self.shortages,
            "parameters": self.job.layout.parameters,
            **super().fields(),
            "ranks": self.job.topology.size,
            "machines": self.job.topology.machines,
            "on_gpu": self.budgets.on_gpu,
            "precision": self.precision,
            "compiled": self.job.compiled,
            "steps": len(self.disk.job.steps),
            "run_seconds": self.pace.run_seconds,
            "tflops": self.tflops,
            "state_disk_write_gb_per_s": self.rates.disk and self.rates.disk.write_gb_per_s,
            "state_disk_read_gb_per_s": self.rates.disk and self.rates.disk.read_gb_per_s,
            "timed_on": f"{timed_on}, {FROM_PEAKS}" if self.assumed.from_peaks else timed_on,
            "assumed": self._assumed_fields(),
            "shortages": [asdict(shortage) for shortage in self.shortages],
        }

    def _assumed_fields(self) -> dict[str, Any]:
        """They have the names that `Hardware` gives to the measured ones."""
        fields: dict[str, Any] = {}
        if (card := self.assumed.card) is not None:
            rates = card.rates(self.job.element_bytes)
            assert rates.link is not None
            fields = {
                "device": card.name,
                "device_memory_bytes": self.budgets.device_bytes,
                "device_copy_gb_per_s": rates.device_copy_gb_per_s,
                "matmul_tflops": rates.matmul_tflops,
                **asdict(rates.link),
                "cores": card.host.cores,
                "available_ram_bytes": self.budgets.host_bytes,
                "optimizer_gparams_per_second": rates.optimizer_gparams_per_second,
            }
        if (rate := self.assumed.disk_gb_per_s) is not None:
            fields |= {"disk_write_gb_per_s": rate, "disk_read_gb_per_s": rate}
        return fields
