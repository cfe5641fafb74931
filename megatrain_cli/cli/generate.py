"""`megatrain generate`."""

import json
import math
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from megatrain_cli.cli.common import MODEL_HELP, importing_quickly
from megatrain_cli.errors import InputError
from megatrain_cli.events import Progress
from megatrain_cli.quantities import counted
from megatrain_cli.ui.text import printable

ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)]
SettingsArgument = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as resources.device_memory=24GiB.")
]
SystemOption = Annotated[str | None, typer.Option(metavar="TEXT", help="The system prompt.")]
MaxNewTokensOption = Annotated[int, typer.Option(min=1, metavar="N", help="The most tokens in an answer.")]
TemperatureOption = Annotated[float, typer.Option(metavar="T", help="0 is greedy.")]
TopPOption = Annotated[float, typer.Option(metavar="P", help="Draw from the likeliest tokens that make up P.")]
SeedOption = Annotated[int, typer.Option(min=0, metavar="N", help="Fixes the draws.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print text, token_ids and finish.")]


def generate(
    model: ModelArgument,
    overrides: SettingsArgument = None,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="One prompt.")] = None,
    prompts: Annotated[Path | None, typer.Option(metavar="FILE", help="Many, each answered in a line of JSON.")] = None,
    system: SystemOption = None,
    max_new_tokens: MaxNewTokensOption = 256,
    temperature: TemperatureOption = 0.0,
    top_p: TopPOption = 1.0,
    seed: SeedOption = 0,
    raw: Annotated[bool, typer.Option("--raw", help="Skip the chat template.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Answer from a model of any size."""
    from megatrain_cli.recipe.load import load_generation
    from megatrain_cli.ui.display import open_display

    source = prompts if prompt is None else prompt
    if source is None or None not in (prompt, prompts):
        raise InputError("Give either --prompt TEXT or --prompts FILE.")
    if raw and system is not None:
        raise InputError("--system needs the chat template, which --raw skips. Leave one of them out.")
    check_sampling(temperature, top_p)
    settings = load_generation(model, overrides or [])
    with importing_quickly():
        from megatrain_cli.commands.generate import Generation, GenerationOptions
        from megatrain_cli.train.faults import explaining_faults

    options = GenerationOptions(source, raw, max_new_tokens, temperature, top_p, seed, system)
    with explaining_faults("Generating stopped"), ExitStack() as cleanup, ExitStack() as displaying:
        report = displaying.enter_context(open_display())
        generation = Generation(settings, options, report, cleanup)
        if prompts is None or sys.stdout.isatty():  # the answers need the terminal
            displaying.close()
            report = lambda _: None  # noqa: E731

        def show_progress(_so_far: dict[int, list[int]], left: int) -> None:
            total = len(generation.prompts) * max_new_tokens
            report(Progress("Generating", total - left, total, unit="tokens"))

        as_json = as_json or prompts is not None
        show = show_progress if as_json else printer(generation.stop_tokens.text_of)
        started = time.perf_counter()
        tokens = 0
        cut_off = 0
        for completion in generation.completions(show):
            if as_json:
                print(json.dumps(asdict(completion)), flush=True)
            tokens += len(completion.token_ids)
            if completion.finish == "length":
                cut_off += 1
        seconds = time.perf_counter() - started
    pace = f"{counted(tokens, 'token')} in {seconds:.1f} s: {tokens / seconds:,.1f} a second."
    print(f"{pace} {counted(cut_off, 'answer')} reached --max-new-tokens." if cut_off else pace, file=sys.stderr)


def check_sampling(temperature: float, top_p: float) -> None:
    if not 0 <= temperature < math.inf or not 0 < top_p <= 1:
        raise InputError("--temperature must be 0 or more, and --top-p above 0 and at most 1.")
    if top_p < 1 and not temperature:
        raise InputError("--top-p has no effect on greedy decoding. Give a --temperature above 0 as well.")


def printer(text_of: Callable[[list[int]], str]) -> Callable[[dict[int, list[int]], int], None]:
    """A progress function that prints the one answer as it is generated."""
    shown = 0

    def show(so_far: dict[int, list[int]], left: int) -> None:
        nonlocal shown
        # Decoded from the start: a token alone may lack its opening space, or be half of a character.
        text = text_of(so_far[0])
        text = text.rstrip("\N{REPLACEMENT CHARACTER}") if left else text + "\n"
        print(printable(text[shown:]), end="", flush=True)
        shown = max(shown, len(text))

    return show
