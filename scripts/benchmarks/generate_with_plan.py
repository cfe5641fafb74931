"""Runs `megatrain generate`, and writes its pace and what its plan expected to a file, as JSON.

    python -m scripts.benchmarks.generate_with_plan FILE generate MODEL ...

`generate` measures no rates. The estimate takes those of this card, or of an H200 if `profile --gpu` does not know it.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

from megatrain_cli.cli import app
from megatrain_cli.commands.generate import Completion, Generation
from megatrain_cli.generation.generator import ProgressHook


def main() -> None:
    target = Path(sys.argv.pop(1))
    completions = Generation.completions

    def timed(generation: Generation, progress: ProgressHook) -> Iterator[Completion]:
        """Over the same span as the command's own figure, which includes reading the prompts."""
        times = [time.perf_counter()]

        def after_a_pass(so_far: dict[int, list[int]], left: int) -> None:
            times.append(time.perf_counter())
            progress(so_far, left)

        tokens = 0
        for completion in completions(generation, after_a_pass):
            tokens += len(completion.token_ids)
            yield completion
        seconds = time.perf_counter() - times[0]
        passes = [end - start for start, end in pairwise(times)]
        plan = generation._plan
        prompt = statistics.fmean(map(len, generation.prompts))
        figures = {
            "tokens_a_second": tokens / seconds,
            "planned_tokens_a_second": tokens / plan.seconds(prompt, plan.decoder.assumed_rates),
            "tokens": tokens,
            "seconds": seconds,
            "median_pass_seconds": statistics.median(passes),
            "longest_pass_seconds": sorted(passes, reverse=True)[:4],
            "places": max(batch.sequences for batch in plan.decode_batches),
            "streamed_bytes_a_token": plan.traffic.bytes_a_token(plan.decode_batches[0]),
            "planned_gpu_gib": plan.device_bytes / 2**30,
        }
        target.write_text(json.dumps(figures))

    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # the answers are noise
    with patch.object(Generation, "completions", timed):
        app.main()


if __name__ == "__main__":
    main()
