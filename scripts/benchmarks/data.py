"""Time `megatrain data` on generated chats: with an empty token cache, and again with a full one.

The chats have one to three exchanges. CPU time and resident memory are sums over all of the command's processes, and
the memory is sampled every 0.1 s.
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

WORDS = (
    "the a of to and in is for with that how why what can you please explain write list compare summarise because "
    "river engine recipe garden invoice planet function meeting battery contract language winter market database "
    "quickly usually first then finally small large older safer cheaper measure boil return install travel 12 2048 café"
)


def write_chats(path: Path, rows: int) -> None:
    """One to three exchanges each, and a system prompt in one of five."""
    generator = random.Random(rows)

    def say(role: str, shortest: int, longest: int, end: str) -> dict[str, str]:
        words = generator.choices(WORDS.split(), k=generator.randint(shortest, longest))
        return {"role": role, "content": " ".join(words).capitalize() + end}

    with path.open("w", encoding="utf-8") as file:
        for _ in range(rows):
            messages = [say("system", 5, 15, ".")] if generator.random() < 0.2 else []
            for _ in range(generator.choice((1, 1, 2, 3))):
                messages += [say("user", 5, 25, "?"), say("assistant", 10, 60, ".")]
            file.write(json.dumps({"messages": messages}, ensure_ascii=False) + "\n")


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(recipe: Path, cache: Path) -> str:
    """Memory is the sum of the processes' resident sets, so pages that they share count once for each."""
    command = [sys.executable, "-m", "megatrain_cli", "data", str(recipe), "--rows", "1"]
    started = time.monotonic()
    cpu_before = cpu_seconds()
    peak = 0
    most = 0
    environment = os.environ | {"MEGATRAIN_CACHE": str(cache)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
                most = max(most, len(family))
            time.sleep(0.1)
        wall = time.monotonic() - started
        shown = process.communicate()[0]
    if process.returncode:
        sys.exit(process.returncode)
    tokens = next(line.split()[1] for line in shown.splitlines() if line.startswith("Tokens "))
    return f"{tokens} | {most} | {wall:.1f} s | {cpu_seconds() - cpu_before:.1f} s | {peak / 2**20:,.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, default=[100_000, 1_000_000])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    print("| Rows | Start | Tokens | Processes | Wall time | CPU time | Peak memory | Cache |\n" + "|---" * 8 + "|")
    for rows in arguments.rows:
        with tempfile.TemporaryDirectory() as scratch:
            data, recipe, cache = (Path(scratch, name) for name in ("chats.jsonl", "recipe.yaml", "cache"))
            write_chats(data, rows)
            recipe.write_text(json.dumps({"model": {"path": arguments.model}, "data": {"path": str(data)}}))
            for start in ("First", "Second"):
                figures = measure(recipe, cache)
                size = sum(path.stat().st_size for path in cache.rglob("*"))
                print(f"| {rows:,} | {start} | {figures} | {size / 2**20:,.0f} MiB |", flush=True)


if __name__ == "__main__":
    main()
