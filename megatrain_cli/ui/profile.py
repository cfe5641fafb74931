"""What `profile` prints."""

from collections.abc import Iterable

from rich.console import Console
from rich.table import Table
from rich.text import Text

from megatrain_cli.plan.cards import Card
from megatrain_cli.plan.disk_space import ANY_ROOM
from megatrain_cli.plan.report.forecast import FROM_PEAKS, Hardware, Outlook
from megatrain_cli.plan.report.wording import describe_placement
from megatrain_cli.quantities import counted, format_bytes
from megatrain_cli.ui.figures import format_duration, format_number
from megatrain_cli.ui.text import single_line

_Rows = Iterable[tuple[str, str]]
_LABEL_WIDTH = 18


def print_profile(hardware: Hardware, outlook: Outlook | None) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200  # whatever reads a pipe wants whole lines
    if outlook is not None and outlook.assumed.card is not None:
        basis = FROM_PEAKS if outlook.assumed.from_peaks else "with an H200's rates"
        title = Text(f"Another machine, {basis}. Nothing was measured here", "bold")
        _section(console, title, _other_machine(outlook.assumed.card, outlook))
    else:
        _section(console, Text("This machine", "bold"), _machine(hardware))
    if outlook is None:
        return
    verdict = Text("does not fit", "bold red") if outlook.shortages else Text("fits", "bold green")
    job = outlook.job
    where = "a GPU" if outlook.budgets.on_gpu else "the CPU"
    arithmetic = f"{outlook.precision} on {where}, {'compiled' if job.compiled else 'not compiled'}"
    model = [("parameters", f"{job.layout.parameters:,}"), ("arithmetic", arithmetic)]
    title = Text.assemble("\n", (f"{single_line(outlook.model)}: ", "bold"), verdict)
    _section(console, title, [*model, *describe_placement(job, outlook.plan).items()])
    console.print()
    _print(console, _memory(outlook))
    timed = f"Speed, projected for {outlook.stand_in}" if outlook.stand_in else "Speed"
    if job.topology.size > 1:
        timed = f"Speed, projected for {job.topology} from {outlook.stand_in or 'this machine'}"
    if outlook.assumed.from_peaks:
        ranks = f"{job.topology}, each " if job.topology.size > 1 else ""
        timed = f"Speed of {ranks}{outlook.stand_in}, {FROM_PEAKS}"
    if outlook.shortages:
        timed += ", if it did fit"
    _section(console, Text(f"\n{timed}", "bold"), _speed(outlook))


def _section(console: Console, title: Text, rows: _Rows) -> None:
    table = Table.grid(padding=(0, 1))
    table.add_column(style="dim", width=_LABEL_WIDTH, no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in rows:
        table.add_row(f"  {label}", single_line(value))
    console.print(title)
    _print(console, table)


def _print(console: Console, table: Table) -> None:
    """Prints a table without the spaces that pad it to its width."""
    for segments in console.render_lines(table, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line)


def _machine(found: Hardware) -> _Rows:
    def link(up: float | None, down: float | None, both: float | None) -> str:
        up_text, down_text, both_text = (format_number(rate or 0) for rate in (up, down, both))
        return f"{up_text} GB/s up, {down_text} down, {both_text} each way at once"

    if found.device_memory_bytes is None:
        yield "GPU", "none"
    else:
        yield "GPU", f"{found.device}, {format_bytes(found.device_memory_bytes)} free"
        pcie = f"PCIe {found.pcie_generation}.0 x{found.pcie_width}"
        yield "link", pcie if found.pcie_generation else "the driver does not say what kind"
        yield "  pinned", link(found.h2d_gb_per_s, found.d2h_gb_per_s, found.duplex_gb_per_s)
        pageable = link(found.pageable_h2d_gb_per_s, found.pageable_d2h_gb_per_s, found.pageable_duplex_gb_per_s)
        yield "  pageable", pageable
    yield "matmul", f"{format_number(found.matmul_tflops or 0)} TFLOPS sustained, in {found.precision}"
    yield "processor", f"{found.processor}, {counted(found.cores, 'core')}"
    ram = f"{format_bytes(found.available_ram_bytes)} free of {format_bytes(found.ram_bytes)}"
    yield "RAM", f"{ram}, copies {format_number(found.host_copy_gb_per_s or 0)} GB/s"
    busy = found.optimizer_gparams_per_second_link_busy
    optimizer = f"{format_number(found.optimizer_gparams_per_second or 0)} G parameters/s"
    yield "host optimizer", optimizer + (f", {format_number(busy)} while the link is full" if busy else "")
    disk = f"{format_bytes(found.disk_free_bytes)} free"
    if found.disk_write_gb_per_s and found.disk_read_gb_per_s:
        disk += f", writes {format_number(found.disk_write_gb_per_s)} GB/s"
        disk += f", reads {format_number(found.disk_read_gb_per_s)}"
    yield "disk", f"{disk}, at {found.disk_folder}"


def _other_machine(card: Card, outlook: Outlook) -> _Rows:
    rates = card.rates(outlook.job.element_bytes)
    assert rates.link is not None
    memory = f"{format_bytes(card.memory_bytes)} at {card.peak_memory_gb_per_s:,} GB/s"
    yield "GPU", f"{card.name}, {memory}, compute capability {card.capability}"
    one_way = format_number(rates.link.h2d_gb_per_s)
    yield "link", f"{card.link.name}: {one_way} GB/s one way, {format_number(rates.link.duplex_gb_per_s)} both at once"
    peak = card.peak_fp32_tflops if outlook.precision == "fp32" else card.peak_bf16_tflops
    dtype = "fp32" if outlook.precision == "fp32" else "bf16"
    yield "matmul", f"{format_number(rates.matmul_tflops)} TFLOPS sustained, of a peak of {peak} in {dtype}"
    yield "host optimizer", f"{format_number(rates.optimizer_gparams_per_second)} G parameters/s, on {card.host.name}"


def _memory(outlook: Outlook) -> Table:
    plan = outlook.plan
    budgets = outlook.budgets
    places = {"GPU": (plan.device_memory, budgets.device_bytes)} if budgets.on_gpu else {}
    places["RAM"] = plan.host_memory, budgets.host_bytes
    places["disk"] = outlook.disk.by_purpose, outlook.disk.job.room
    if plan.disk_bytes:
        places["disk_dir"] = plan.disk_memory, budgets.disk_bytes
    table = Table(box=None, pad_edge=False, padding=(0, 2))
    table.add_column("Memory")
    for name in places:
        table.add_column(name, justify="right")
    for purpose in dict.fromkeys(purpose for sizes, _ in places.values() for purpose, size in sizes.items() if size):
        cells = (format_bytes(sizes[purpose]) if sizes.get(purpose) else "" for sizes, _ in places.values())
        table.add_row(Text(f"  {purpose}", "dim"), *cells)
    totals = [(sum(sizes.values()), limit) for sizes, limit in places.values()]
    peaks = [Text(format_bytes(total), "red" if total > limit else "") for total, limit in totals]
    table.add_row("  at the peak", *peaks, style="bold")
    table.add_row(Text("  allowed", "dim"), *(_format_limit(limit) for _, limit in totals))
    return table


def _format_limit(limit: int) -> str:
    return "any" if limit > ANY_ROOM // 2 else format_bytes(limit)


def _speed(outlook: Outlook) -> _Rows:
    pace = outlook.pace
    tokens = outlook.job.workload.all_tokens
    seconds = pace.step.seconds
    steps = len(outlook.disk.job.steps)
    rates = f"{format_number(tokens / seconds)} tokens/s, {format_number(outlook.tflops)} TFLOPS"
    yield "a step", f"{format_number(seconds)} s for {tokens:,.0f} tokens: {rates}"
    if pace.step.sampling:
        sampling = f"{format_number(pace.step.sampling)} s of that"
        if (round_steps := outlook.job.workload.round_steps) > 1:
            sampling += f", or {format_number(round_steps * pace.step.sampling)} s once in {round_steps} steps"
        yield "  sampling", f"{sampling}, if every completion runs to its end"
    yield "the run", f"{format_duration(pace.run_seconds)} for {counted(steps, 'step')}, with saving, after loading"
    if (given := outlook.assumed.disk_gb_per_s) is not None:
        yield "  disk", f"taken to read and write {format_number(given)} GB/s, which --disk-rate sets"
    shares = [(cause, wait / (seconds + pace.disk_wait)) for cause, wait in pace.waits.items()]
    waits = ", ".join(f"{cause} {share:.0%}" for cause, share in shares if share >= 0.005)
    yield "bottleneck", pace.bottleneck + (f" (waits: {waits})" if waits else "")
    if (disk := outlook.rates.disk) is not None:
        traffic = pace.step.disk_traffic
        read = f"reads {format_bytes(int(traffic.read))} at {format_number(disk.read_gb_per_s)} GB/s"
        written = f"writes {format_bytes(int(traffic.written))} at {format_number(disk.write_gb_per_s)}"
        yield "state on disk", f"adds {format_number(pace.step.disk_wait)} s to a step, which {read} and {written}"
        yield "  wear", f"{format_number(pace.state_bytes_written_a_day / 1e12)} TB written a day, checkpoints aside"
    if pace.link_headroom is not None:
        yield "link headroom", f"{format_number(pace.link_headroom)} times what the arithmetic needs"
    if outlook.budgets.on_gpu and outlook.plan.fits and not outlook.job.sampling:
        hidden = f"from {pace.hiding_tokens:,} tokens a step" if pace.hiding_tokens else "at no step size that fits"
        yield "streaming hidden", hidden
