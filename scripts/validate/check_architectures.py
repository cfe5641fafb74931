"""Trains a small random model of every language model type in transformers, and compares with plain transformers.

Run it from the repository's root:
    python -m scripts.validate.check_architectures [--jobs N] [--generate | --full-size] [TYPE ...]
After its tables it prints the lists of docs/reference/architectures.md.

Exact means within 1e-5 of the loss and 2e-5 of the norm (relative) and 3e-5 of each weight, over two fp32 steps on rows
of 4 to 24 tokens. A step in bf16 is tried too. A type is not shrinkable if plain transformers cannot build, save,
reload or train its small model. Exits 1 if a type is wrong or crashes.

architecture_settings.json completes some default configs. architecture_reductions.json makes some small models
shallower or tamer, which could hide a refusal, so those types must also pass the self-check at their full size.
"""

import argparse
import gc
import json
import logging
import math
import multiprocessing
import re
import sys
import tempfile
import textwrap
import time
import traceback
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForImageTextToText, PreTrainedConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)

from megatrain_cli.errors import InputError, one_line
from megatrain_cli.models import hf_patches
from megatrain_cli.models.config_settings import position_count, read_settings
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.selfcheck.check import Request, choose_execution
from megatrain_cli.selfcheck.shrink import LONGEST_PROBE, shrink
from tests.support.families import auto_class, randomise
from tests.support.generating import generate
from tests.support.oracle import Outcome, generate_plainly, load_plainly, train_plainly
from tests.support.tiny import OPTIMIZER, assert_matches, in_steps, random_rows, train

OUTCOMES = ("exact", "refused", "not shrinkable", "WRONG", "CRASH")
EXACT, REFUSED, NOT_SHRINKABLE, WRONG, CRASH = OUTCOMES
AS_DECODER = "+is_decoder"
# What a type's default config lacks to describe a model that runs.
COMPLETIONS = json.loads(Path(__file__).with_name("architecture_settings.json").read_text())
# What a type's small model has in place of its defaults. Each replaces a completion of the same key.
REDUCTIONS = json.loads(Path(__file__).with_name("architecture_reductions.json").read_text())

_SECONDS_A_TYPE = 300
_NEW_TOKENS = 10
_LONG_EXAMPLE = 2048
_MOST_PARAMETERS = 50_000_000
_SETTINGS = {"data.packing": True, "resources.micro_batch_tokens": 64}
# Text gives these a gradient of zero in Gemma 3n, so AdamW would decay them. megatrain leaves other senses as they are.
_PLAINLY = OPTIMIZER | {"freeze": ("*.embed_vision.*", "*.embed_audio.*")}
_STRENGTHS = (1, 0.5, 0.25)
_DEPTHS = (4, 6, 8)
_DEPTH = r"num_hidden_layers|num_layers|n_layers?|decoder_layers|num_blocks"


def _row(length: int) -> dict[str, list[int]]:
    """A row whose ids are clear of the special tokens of a shrunken config."""
    row = random_rows(1, length, length, seed=length, vocabulary=90)[0]
    return {name: [token + 8 if token >= 0 else token for token in tokens] for name, tokens in row.items()}


# Each step has rows on both sides of every window, and short ones that could share a micro-batch with longer.
ROWS = [_row(length) for length in (LONGEST_PROBE, 15, 9, 6, 21, 13, 7, 4)]
_PAST_THE_POSITIONS = _row(2 * LONGEST_PROBE)


@dataclass(frozen=True)
class Result:
    """One of OUTCOMES, with the way that the model ran or the reason."""

    outcome: str
    detail: str


def cases() -> dict[str, list[str]]:
    causal = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    encoders = (name for name in causal if name in MODEL_FOR_MASKED_LM_MAPPING_NAMES or name == "bert-generation")
    others = (name for name in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES if name not in causal)
    return {
        "Causal language models": causal,
        "Encoders, with is_decoder": [
            name + AS_DECODER for name in encoders if getattr(CONFIG_MAPPING[name], "is_decoder", None) is False
        ],
        "Image and text to text": [name for name in others if not _has_encoder(name)],
    }


def _has_encoder(model_type: str) -> bool:
    try:
        return bool(_default_config(model_type).is_encoder_decoder)
    except Exception:  # the survey will say why
        return bool(CONFIG_MAPPING[model_type].is_encoder_decoder)


def _default_config(case: str, changes: dict[str, Any] | None = None) -> PreTrainedConfig:
    model_type = case.removesuffix(AS_DECODER)
    settings = COMPLETIONS.get(model_type, {}) | (changes or {}) | ({"is_decoder": True} if case != model_type else {})
    config: PreTrainedConfig = AutoConfig.for_model(model_type, **deepcopy(settings))
    return config


def _build(config: PreTrainedConfig) -> Any:
    """The whole model as the hub has it, towers included."""
    towers = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and config.sub_configs
    auto: Any = AutoModelForImageTextToText if towers else auto_class(config)
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return auto.from_config(deepcopy(config), dtype=torch.float32, **options)


def _kinds_of_layer(config: PreTrainedConfig) -> set[Any]:
    with torch.device("meta"):
        model = _build(config)
    if (count := model.num_parameters()) > _MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    names = {re.sub(r"\.\d+\.", ".", name) for name in model.state_dict()}
    # Weights that layers share show only where there are enough layers.
    names |= {re.sub(r"\.\d+\.", ".", f"shared {name}") for name in model.all_tied_weights_keys}
    return names | set(getattr(config.get_text_config(), "layer_types", None) or ())


def _cut(config: PreTrainedConfig, depth: int) -> PreTrainedConfig:
    config = deepcopy(config)
    for _, network in read_settings(config).with_inner():
        if (real := network.first(_DEPTH) or 0) > depth:
            network.change(_DEPTH, lambda layers: min(layers, depth))
            for found in network.settings:
                if isinstance(found.real, list | tuple) and len(found.real) == real:
                    found.put(found.real[:depth])
    with tempfile.TemporaryDirectory() as scratch:  # by way of a file, so that what follows from the depth is redone
        Path(scratch, "config.json").write_text(config.to_json_string(use_diff=False))
        return type(config).from_pretrained(scratch)


def _small_configs(case: str) -> Iterator[PreTrainedConfig]:
    """The configs to try, from the shallowest that keeps every kind of layer."""
    config = _default_config(case, REDUCTIONS.get(case))
    # Data as long as the model allows reaches every window, and stays within a table of positions.
    small = shrink(config, (position_count(config) or 10**6) - 2)
    kinds = _kinds_of_layer(small)
    for depth in _DEPTHS:
        try:
            cut = _cut(small, depth)
            keeps_kinds = _kinds_of_layer(cut) == kinds
        except Exception:  # other settings count on the depth
            continue
        if keeps_kinds:
            yield cut
            break
    yield small


def prepare(case: str, folder: Path, strength: float = 1) -> Outcome:
    """Saves a small model, and trains it plainly. `strength` scales its layers' matrices and norms."""
    for config in _small_configs(case):
        try:
            torch.manual_seed(0)
            model = _build(config)
            # A buffer of several axes may hold the causal mask.
            tables = {name: table.clone() for name, table in model.named_buffers() if table.ndim >= 2}
            randomise(model)
            model.load_state_dict(tables, strict=False)
            for name, weight in model.named_parameters():
                if (weight.ndim >= 2 or "norm" in name) and re.search(r"\.\d+\.", name):
                    weight.data *= strength
            model.save_pretrained(folder)
            oracle: Outcome = train_plainly(folder, in_steps(ROWS, 4), **_PLAINLY)
            if not all(map(math.isfinite, oracle.losses + oracle.norms)):
                raise ValueError("its loss or gradient is not finite")
            return oracle
        except Exception as error:
            failure = error
    raise failure


def _difference(outcome: Outcome, oracle: Outcome) -> str | None:
    try:
        assert_matches(outcome, oracle)
    except AssertionError as error:
        figures = f"losses {outcome.losses} for {oracle.losses}, norms {outcome.norms} for {oracle.norms}"
        return f"{figures} {one_line(error)}"
    return None


def _magnifies_rounding(model: Path, oracle: Outcome) -> bool:
    """Whether plain transformers fails the comparison too, from weights that differ in their last bits."""

    def nudge(plain: Any, step: int, example: int) -> None:
        if (step, example) == (1, 0):
            for weight in plain.parameters():
                weight.data *= 1 + 2 * torch.finfo(torch.float32).eps * torch.randn_like(weight)

    return _difference(train_plainly(model, in_steps(ROWS, 4), before_example=nudge, **_PLAINLY), oracle) is not None


def _exact(folder: Path, strength: float) -> Result:
    execution = json.loads((folder / "fp32/run/summary.json").read_text())["method"]
    attention = execution["attention"]
    notes = [execution["rows"], "our attention" if attention == "megatrain" else f"its own {attention} attention"]
    if not _runs_in_bf16(folder):
        notes.append("fp32 only")
    if strength < 1:
        notes.append("on weaker weights")
    return Result(EXACT, ", ".join(notes))


def _runs_in_bf16(folder: Path) -> bool:
    """Whether a bf16 step runs. It first tries a row past the model's positions, which must train or be refused."""
    for rows in ([_PAST_THE_POSITIONS, *ROWS[1:4]], ROWS[:4]):
        try:
            train(folder / f"bf16 {len(rows[0]['input_ids'])}", folder / "model", rows, {"train.precision": "bf16"})
        except InputError as error:
            refusal = error
        else:
            return True
    print(refusal, file=sys.stderr)
    return False


def check_full_size(case: str) -> Result:
    """The self-check alone, as `train` runs it for the default config at its full size, in fp32."""
    try:
        config = _default_config(case)
    except Exception as error:
        return Result(NOT_SHRINKABLE, one_line(error))
    longest = min(_LONG_EXAMPLE, (position_count(config) or 10**6) - 2)
    try:
        layout = StreamedModel(config, torch.device("cpu")).layout
        execution = choose_execution(config, layout, Request(longest, True, False, torch.float32))
    except InputError as error:
        return Result(REFUSED, f"at full size, {getattr(error, 'reason', error)}")
    return Result(EXACT, f"{execution.fields()['rows']}, {execution.attention} attention")


def check(case: str) -> Result:
    """Trains one type. Weights on which plain transformers itself misses the tolerances give way to weaker ones."""
    if case in REDUCTIONS and (full_size := check_full_size(case)).outcome != EXACT:
        return full_size
    for strength in _STRENGTHS:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            model = Path(scratch, "model")
            try:
                oracle = prepare(case, model, strength)
            except Exception as error:
                return Result(NOT_SHRINKABLE, one_line(error).replace(scratch, ""))
            try:
                difference = _difference(train(folder / "fp32", model, ROWS, _SETTINGS), oracle)
                if difference is None:
                    return _exact(folder, strength)
            except InputError as error:
                return Result(REFUSED, getattr(error, "reason", str(error)).replace(scratch, ""))
            except Exception as error:
                traceback.print_exc()
                return Result(CRASH, one_line(error))
            if not _magnifies_rounding(model, oracle):
                break
    return Result(WRONG, str(difference))


def check_generation(case: str) -> Result:
    """Greedy tokens against each prompt alone in transformers: with fewer places than prompts, then a cache in RAM."""
    prompts = [row["input_ids"][:length] for row, length in zip(ROWS, (14, 6, 6, 2), strict=False)]
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "model")
        try:
            prepare(case, model, _STRENGTHS[1])
            (model / "generation_config.json").write_text('{"eos_token_id": []}')
            plain = load_plainly(model)
            expected = [
                generate_plainly(plain, prompt, _NEW_TOKENS, eos_token_id=None, use_cache=False) for prompt in prompts
            ]
        except Exception as error:
            return Result(NOT_SHRINKABLE, one_line(error).replace(scratch, ""))
        try:
            events: list[Any] = []
            tokens = generate(model, prompts, places=3, max_new_tokens=_NEW_TOKENS, events=events)
            if tokens == expected:
                tokens = generate(model, prompts, cache_on_host=True, max_new_tokens=_NEW_TOKENS)
        except InputError as error:
            return Result(REFUSED, getattr(error.__cause__, "reason", str(error)).replace(scratch, ""))
        except Exception as error:
            traceback.print_exc()
            return Result(CRASH, one_line(error))
    said = [getattr(event, "text", "") for event in events]
    way = " ".join(text for text in said if re.search("plain decoding|use a cache|Padding", text)) or "the fast loop"
    return Result(EXACT, way) if tokens == expected else Result(WRONG, f"{tokens} for {expected}")


def _work(job: Callable[[str], Result], case: str, answer: Connection) -> None:
    with hf_patches.without_timm():  # text does not pass through its towers, and it need not be installed
        answer.send(job(case))


def in_workers(
    job: Callable[[str], Result], names: Sequence[str], jobs: int, seconds: float = _SECONDS_A_TYPE
) -> Iterator[tuple[str, Result]]:
    """Runs each case in a process, so that one that hangs or dies is only a crash."""
    context = multiprocessing.get_context("fork")
    waiting = list(names)
    running: dict[Connection, tuple[str, Any, float]] = {}
    while waiting or running:
        while waiting and len(running) < jobs:
            reader, writer = context.Pipe(duplex=False)
            worker = context.Process(target=_work, args=(job, waiting[0], writer))
            worker.start()
            writer.close()
            running[reader] = (waiting.pop(0), worker, time.monotonic() + seconds)
        ready = wait(list(running), timeout=min(1, seconds))
        for reader, (case, worker, deadline) in list(running.items()):
            if reader not in ready and time.monotonic() < deadline:
                continue
            try:
                result = reader.recv() if reader in ready else Result(CRASH, f"no result in {seconds} s")
            except EOFError:
                result = Result(CRASH, "its process died")
            worker.kill()
            worker.join()
            reader.close()
            del running[reader]
            yield case, result


def tables(groups: dict[str, list[str]], results: dict[str, Result]) -> str:
    lines = [f"| Types | Tried | {' | '.join(OUTCOMES)} |", "|---" * (len(OUTCOMES) + 2) + "|"]
    for title, names in groups.items():
        if counts := Counter(results[name].outcome for name in names if name in results):
            lines.append(f"| {title} | {counts.total()} | {' | '.join(str(counts[outcome]) for outcome in OUTCOMES)} |")
    alike = defaultdict(list)
    for case, result in sorted(results.items()):
        detail = "" if result.outcome == NOT_SHRINKABLE else re.sub(r" by [\d.e+]+%", "", result.detail)
        alike[OUTCOMES.index(result.outcome), detail.replace("|", r"\|")].append(case)
    lines += ["", "| Outcome | Method or reason | Types |", "|---|---|---|"]
    for (rank, detail), names in sorted(alike.items(), key=lambda item: (item[0][0], -len(item[1]))):
        lines.append(f"| {OUTCOMES[rank]} | {detail} | {', '.join(names)} |")
    return "\n".join(lines)


def lists(results: dict[str, Result]) -> str:
    """The counts and the lists of types that docs/reference/architectures.md has."""
    counts = Counter(result.outcome for result in results.values())
    paragraphs = [
        f"With transformers {transformers.__version__} and torch {torch.__version__.partition('+')[0]} on a CPU, "
        f"{counts[EXACT]} of {len(results)} cases were exact, {counts[REFUSED]} were refused, and "
        f"{counts[WRONG] + counts[CRASH] or 'none'} went wrong. Plain transformers could not train a small model of "
        f"the other {counts[NOT_SHRINKABLE]} on text, so those are untested."
    ]
    alike = defaultdict(list)
    for case, result in sorted(results.items()):
        title = "Untested" if result.outcome == NOT_SHRINKABLE else result.outcome.capitalize()
        if result.outcome == EXACT:
            title += ", with packing" if result.detail.startswith("packed") else ", with padding"
        if result.outcome == EXACT or not case.endswith(AS_DECODER):
            alike[title].append(f"{case} (in fp32 only)" if "fp32 only" in result.detail else case)
    paragraphs += [f"**{title}:** {', '.join(names)}." for title, names in sorted(alike.items())]
    return "\n\n".join(textwrap.fill(paragraph, 120, break_on_hyphens=False) for paragraph in paragraphs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help=f"such as llama or bert{AS_DECODER}; all of them by default")
    parser.add_argument("--jobs", type=int, default=1)
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--generate", dest="job", action="store_const", const=check_generation, help="compare greedy tokens")
    instead("--full-size", dest="job", action="store_const", const=check_full_size, help="only run the self-check")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    groups = cases()
    known = [name for names in groups.values() for name in names]
    if unknown := set(arguments.types) - set(known):
        parser.error(f"unknown types: {', '.join(sorted(unknown))}")
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    job = arguments.job or check
    job("llama")  # so that the workers inherit what it imports and compiles
    gc.freeze()  # or each worker's collector would copy every page
    results = {}
    start = time.monotonic()
    for case, result in in_workers(job, arguments.types or known, arguments.jobs):
        results[case] = result
        print(f"{time.monotonic() - start:4.0f} s  {case}: {result.outcome}: {result.detail}", file=sys.stderr)
    print(tables(groups, results))
    if job is check:
        print(f"\n{lists(results)}")
    return int(any(result.outcome in (WRONG, CRASH) for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
