"""Runs a command of megatrain's, and writes what its plan for generating expects to a file, as JSON.

    python -m scripts.benchmarks.generate_with_plan FILE generate MODEL ...

`generate` measures no rates. The estimate takes those of this card, or of an H200 if `profile --gpu` does not know it.
"""

import json
import sys
from pathlib import Path
from unittest.mock import patch

from megatrain_cli.cli import app
from megatrain_cli.commands import generate
from megatrain_cli.plan.generation.placement import GenerationPlan


def main() -> None:
    target = Path(sys.argv.pop(1))
    fit = generate.Generation._fit

    def fit_and_note(generation: generate.Generation, *arguments: object) -> GenerationPlan:
        plan = fit(generation, *arguments)  # type: ignore[arg-type]
        prompt = sum(map(len, generation.prompts)) / len(generation.prompts)
        expected = {
            "seconds": plan.seconds(prompt, plan.decoder.assumed_rates),
            "device_bytes": plan.device_bytes,
            "places": max(batch.sequences for batch in plan.decode_batches),
            "streamed_bytes_a_token": plan.traffic.bytes_a_token(plan.decode_batches[0]),
        }
        target.write_text(json.dumps(expected))
        return plan

    with patch.object(generate.Generation, "_fit", fit_and_note):
        app.main()


if __name__ == "__main__":
    main()
