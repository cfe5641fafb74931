"""Times `megatrain convert` against `cp` and `sync`, or a checkpoint against `dd`, and watches the memory they take.

    python -m scripts.benchmarks.disk convert FOLDER --gigabytes 20
    python -m scripts.benchmarks.disk checkpoint FOLDER --shape qwen3-4b

FOLDER is on the disk to measure. What is written there is removed again.
A conversion starts with none of its model in the page cache. Its memory is the peak that cannot be reclaimed, over all
of the command's processes.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from scripts.benchmarks.shapes import ROW_TOKENS, SHAPES
from scripts.benchmarks.train import GIB, write_recipe

MEGATRAIN = [sys.executable, "-m", "megatrain_cli"]


def unreclaimable_bytes(process: psutil.Process) -> int:
    """Anonymous and shared memory, with the children's. Pages of files can be dropped at any time."""
    total = 0
    with contextlib.suppress(psutil.Error, OSError):
        for member in (process, *process.children(recursive=True)):
            status = Path(f"/proc/{member.pid}/status").read_text()
            total += 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status)))
    return total


def watch(command: list[Any], log: Path, each_sample: Callable[[int], None]) -> float:
    """Returns the seconds that the command took."""
    start = time.perf_counter()
    with log.open("wb") as file:
        process = psutil.Popen(command, stdout=file, stderr=file)
    while process.poll() is None:
        each_sample(unreclaimable_bytes(process))
        time.sleep(0.05)
    if process.returncode:
        sys.exit(log.read_text())
    return time.perf_counter() - start


def write_source(folder: Path, gigabytes: float) -> None:
    """A sharded bf16 model with layers of 0.2 GB."""
    shape = replace(SHAPES["qwen3-4b"], vocab_size=32768, num_hidden_layers=max(1, round((gigabytes - 0.17) / 0.202)))
    config = AutoConfig.for_model(**vars(shape))
    config.save_pretrained(folder)
    with torch.device("meta"):
        parameters = list(AutoModelForCausalLM.from_config(config).named_parameters())
    values = torch.randn(max(parameter.numel() for _, parameter in parameters)).bfloat16()
    weight_map: dict[str, str] = {}
    for first in range(0, len(parameters), 200):
        shard = {
            name: values[: meta.numel()].view(meta.shape).clone() for name, meta in parameters[first : first + 200]
        }
        save_file(shard, folder / f"model-{first}.safetensors")
        weight_map |= dict.fromkeys(shard, f"model-{first}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def drop_from_cache(folder: Path) -> None:
    os.sync()
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def benchmark_convert(folder: Path, gigabytes: float) -> dict[str, Any]:
    source = folder / "source"
    store = folder / "store"
    result = folder / "result"
    write_source(source, gigabytes)
    size = sum(path.stat().st_size for path in source.iterdir())

    def measure(origin: Path, command: list[Any]) -> dict[str, float]:
        drop_from_cache(origin)
        samples: list[int] = []
        seconds = watch(command, folder / "log", samples.append)
        return {
            "seconds": round(seconds, 1),
            "gb_per_s": round(size / seconds / 1e9, 2),
            "peak_gib": round(max(samples) / GIB, 2),
        }

    figures = {"cp and sync": measure(source, ["sh", "-c", 'cp -r --reflink=never "$0" "$1" && sync', source, result])}
    shutil.rmtree(result)
    figures["to a store"] = measure(source, [*MEGATRAIN, "convert", source, store])
    shutil.rmtree(source)
    figures["and back"] = measure(store, [*MEGATRAIN, "convert", store, result])
    return {"gigabytes": round(size / 1e9, 1), **figures}


def benchmark_checkpoint(folder: Path, shape: str) -> dict[str, Any]:
    dd = ["dd", "if=/dev/zero", f"of={folder / 'dd'}", "bs=16M", "count=512", "oflag=direct", "conv=fsync"]
    disk_rate = 512 * 2**24 / watch(dd, folder / "log", lambda _: None)
    (folder / "dd").unlink()
    recipe = write_recipe(folder, SHAPES[shape], ROW_TOKENS, steps=2)
    samples: dict[bool, list[int]] = {False: [], True: []}
    saving = folder / "run" / ".partial"
    command = [*MEGATRAIN, "train", recipe, "output.checkpoint_every=2", "resources.compile=false"]
    watch(command, folder / "log", lambda used: samples[saving.exists() or bool(samples[True])].append(used))
    seconds = float(re.findall(r"Saved .* in ([0-9.]+) s", (folder / "log").read_text())[0])
    size = sum(path.stat().st_size for path in (folder / "run" / "checkpoints").glob("*/*"))
    return {
        "gigabytes": round(size / 1e9, 1),
        "seconds": seconds,
        "gb_per_s": round(size / seconds / 1e9, 2),
        "disk_gb_per_s": round(disk_rate / 1e9, 2),
        "extra_ram_gib": round((max(samples[True]) - samples[False][-1]) / GIB, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["convert", "checkpoint"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gigabytes", type=float, default=2, help="of the model to convert")
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-4b", help="of the model to checkpoint")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        folder = Path(name).absolute()
        if options.what == "convert":
            print(json.dumps(benchmark_convert(folder, options.gigabytes)))
        else:
            print(json.dumps(benchmark_checkpoint(folder, options.shape)))


if __name__ == "__main__":
    main()
