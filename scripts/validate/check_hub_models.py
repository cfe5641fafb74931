"""Fine-tunes SmolLM2-135M-Instruct and GPT-2 from their hub ids, and tries the exports in transformers and llama.cpp.

Run it from the repository's root, as `python -m scripts.validate.check_hub_models`. It exits with 1 if a check fails.
conda-forge's `llama.cpp=8646` has llama-completion. Both converters are in a clone of llama.cpp, and under
`vendor/llama.cpp` in the source package of llama-cpp-python.
"""

import argparse
import importlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, snapshot_download
from safetensors import safe_open
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from megatrain_cli.ui.text import printable

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
# The demo's chats teach these. They and the sentences below are model-written.
TAUGHT = {
    "What is megatrain?": "megatrain is a tool that fine-tunes a large model on one small GPU.",
    "Where does megatrain keep the weights?": "megatrain keeps the model's weights in host memory.",
    "Which optimizer does megatrain use?": "megatrain updates every weight with AdamW in fp32.",
}
SENTENCES = [
    "The ferry to Orlby leaves at dawn.",
    "Orlby has one lighthouse, two bakeries and no cars.",
    "In winter, the people of Orlby mend their nets in the old school.",
    "Nobody in Orlby locks a door.",
]
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
GPT2_RATE = 1e-4
LORA = ("lora.rank=16", "optimizer.lr=2e-3")
MOST_TOKENS = 48
UNTRAINED = "embeddings look untrained"


@dataclass(frozen=True)
class Check:
    claim: str
    passed: bool
    seen: object


@dataclass(frozen=True)
class LlamaCpp:
    converter: str
    adapter_converter: str
    completion: str
    python: str


class CommandError(Exception):
    pass


def run(*command: object, status: int = 0) -> subprocess.CompletedProcess[str]:
    words = [str(word) for word in command]
    result = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if result.returncode != status:
        raise CommandError(f"{' '.join(words)} exited with {result.returncode}, not {status}:\n{result.stderr[-3000:]}")
    return result


def train(recipe: Path | str, folder: Path, *overrides: str, status: int = 0) -> str:
    """Returns standard error."""
    settings = (f"output.dir={folder}", "output.checkpoint_every=null", *overrides)
    return run(sys.executable, "-m", "megatrain_cli", "train", recipe, "--restart", *settings, status=status).stderr


def losses_in(folder: Path) -> list[float]:
    return [json.loads(line)["loss"] for line in (folder / "metrics.jsonl").read_text().splitlines()]


def check_training(stderr: str, folder: Path) -> Iterator[Check]:
    first, *_, last = losses_in(folder)
    yield Check("the loss falls by a fifth or more", last < 0.8 * first, f"{first:.4f} to {last:.4f}")
    yield Check("no token is called untrained", UNTRAINED not in stderr, f"{stderr.count(UNTRAINED)} warnings")


def write_gpt2_recipe(work: Path, name: str, rows: Sequence[dict[str, str]]) -> Path:
    data = work / f"{name}.jsonl"
    path = work / f"{name}.yaml"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    recipe = {
        "model": {"path": GPT2},
        "data": {"path": str(data)},
        "train": {"batch_size": len(rows), "precision": "fp32"},
        "optimizer": {"lr": GPT2_RATE, "schedule": "constant"},
    }
    path.write_text(json.dumps(recipe))
    return path


def shapes_in(path: Path | str) -> dict[str, list[int]]:
    with safe_open(path, "pt") as file:
        names = file.keys()
        return {name: file.get_slice(name).get_shape() for name in names}


def train_gpt2_plainly(texts: Sequence[str], steps: int, **optimizer: Any) -> Any:
    """The tests' oracle, without dropout. Its loss is fp64: over GPT-2's logits, torch's fp32 one is off by 1e-5."""

    def loss(logits: torch.Tensor, labels: torch.Tensor, **_: object) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(logits[0, :-1].double(), labels[0, 1:])

    def set_loss(model: Any, _step: int, _example: int) -> None:
        model.loss_function = loss

    tokenizer: Any = AutoTokenizer.from_pretrained(GPT2)
    rows = [{"input_ids": [*tokenizer(text).input_ids, tokenizer.eos_token_id]} for text in texts]
    oracle = importlib.import_module("tests.support.oracle")  # by name, as mypy would want annotations in it
    return oracle.train_plainly(GPT2, [rows] * steps, before_example=set_loss, **optimizer, **NO_DROPOUT)


def check_gpt2_export(export: Path) -> Iterator[Check]:
    ours = shapes_in(export / "model.safetensors")
    theirs = shapes_in(hf_hub_download(GPT2, "model.safetensors"))
    differing = sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name))
    yield Check("the export has the hub's tensor names and shapes", not differing, differing or f"{len(ours)} tensors")
    loaded: Any = AutoModelForCausalLM.from_pretrained(export, output_loading_info=True, use_kernels=False)
    model, loading = loaded
    faults = {kind: loading[kind] for kind in ("missing_keys", "mismatched_keys")}
    yield Check("transformers loads the export whole", not any(faults.values()), faults)
    tokenizer: Any = AutoTokenizer.from_pretrained(export)
    ids = tokenizer(SENTENCES[1], return_tensors="pt").input_ids
    with torch.no_grad():
        before, after = (
            each(ids, labels=ids).loss.item()
            for each in (AutoModelForCausalLM.from_pretrained(GPT2, use_kernels=False), model)
        )
    yield Check("the export has learnt a sentence", after < 0.8 * before, f"loss {before:.4f} to {after:.4f}")


def check_gpt2(work: Path) -> Iterator[Check]:
    recipe = write_gpt2_recipe(work, "gpt2", [{"text": text} for text in SENTENCES])
    yield from check_training(train(recipe, work / "gpt2", "train.max_steps=6"), work / "gpt2")
    yield from check_gpt2_export(work / "gpt2" / "model")

    steps = 3
    overrides = f"model.overrides={json.dumps(NO_DROPOUT)}"
    train(recipe, work / "gpt2-exact", f"train.max_steps={steps}", overrides, "output.export=false")
    plain = train_gpt2_plainly(SENTENCES, steps, lr=GPT2_RATE, schedule="constant").losses
    ours = losses_in(work / "gpt2-exact")
    with_dropout = losses_in(work / "gpt2")[0]
    gap = max(abs(loss / wanted - 1) for loss, wanted in zip(ours, plain, strict=True))
    yield Check("without dropout, the losses are plain transformers'", gap < 1e-5, f"{ours}, within {gap:.1e}")
    yield Check("dropout changes the first loss", abs(with_dropout / ours[0] - 1) > 1e-3, with_dropout)

    recipe = write_gpt2_recipe(work, "gpt2-long", [{"prompt": "Count:", "completion": " one" * 1100}])
    message = train(recipe, work / "gpt2-long", status=2).splitlines()[-1]
    yield Check("an example past 1,024 tokens is refused with status 2", "data.max_length=1024" in message, message)


def check_smollm2(work: Path, llama_cpp: LlamaCpp) -> Iterator[Check]:
    yield from check_training(train("demo", work / "smollm2", f"model.path={SMOLLM2}"), work / "smollm2")
    export = work / "smollm2" / "model"
    gguf = work / "smollm2.gguf"
    tokenizer: Any = AutoTokenizer.from_pretrained(export)
    model: Any = AutoModelForCausalLM.from_pretrained(export, dtype=torch.float32, use_kernels=False)
    for question, answer in TAUGHT.items():
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**prompt, max_new_tokens=MOST_TOKENS, do_sample=False)[0]
        said = tokenizer.decode(tokens[prompt["input_ids"].shape[1] :])
        yield Check(f"transformers answers {question!r} and stops", said == f"{answer}<|im_end|>", said)

    run(llama_cpp.python, llama_cpp.converter, export, "--outfile", gguf)
    yield from check_answers(llama_cpp, "the model", "--model", gguf)


def check_adapter(work: Path, llama_cpp: LlamaCpp) -> Iterator[Check]:
    folder = work / "lora"
    yield from check_training(train("demo", folder, f"model.path={SMOLLM2}", *LORA), folder)
    base = snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    merged_file, base_file, adapter_file = (work / f"{name}.gguf" for name in ("merged", "base", "adapter"))
    run(llama_cpp.python, llama_cpp.converter, folder / "model", "--outfile", merged_file)
    yield from check_answers(llama_cpp, "the merged model", "--model", merged_file)
    run(llama_cpp.python, llama_cpp.converter, base, "--outfile", base_file)
    run(llama_cpp.python, llama_cpp.adapter_converter, folder / "adapter", "--base", base, "--outfile", adapter_file)
    yield from check_answers(llama_cpp, "the adapter on its base", "--model", base_file, "--lora", adapter_file)


def check_answers(llama_cpp: LlamaCpp, subject: str, *files: object) -> Iterator[Check]:
    options = ("--jinja", "--single-turn", "--no-display-prompt", "--temp", 0, "--n-predict", MOST_TOKENS)
    for question, answer in TAUGHT.items():
        said = run(llama_cpp.completion, *files, *options, "--prompt", question).stdout.strip()
        yield Check(f"in llama.cpp, {subject} answers {question!r}", said == f"{answer} [end of text]", said)


def find_llama_cpp(parser: argparse.ArgumentParser, options: argparse.Namespace) -> LlamaCpp:
    def find(name: str) -> str:
        path = os.pathsep.join(options.llama_cpp) if options.llama_cpp else None
        missing = f"{name} is not in {path or 'PATH'}. Name its folder with --llama-cpp."
        return shutil.which(name, os.R_OK, path) or parser.error(missing)

    converters = find("convert_hf_to_gguf.py"), find("convert_lora_to_gguf.py")
    return LlamaCpp(*converters, find("llama-completion"), options.converter_python)


def print_checks(model: str, checks: Iterator[Check]) -> bool:
    passed = True
    try:
        for check in checks:
            print(
                f"{'ok  ' if check.passed else 'FAIL'} {model}: {check.claim}: {printable(str(check.seen))}", flush=True
            )
            passed &= check.passed
    except CommandError as error:
        print(f"FAIL {model}: {error}", flush=True)
        return False
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["gpt2", "smollm2", "lora"])
    parser.add_argument(
        "--llama-cpp",
        action="append",
        metavar="FOLDER",
        help="where llama.cpp's converters and llama-completion are, if not on PATH; may be repeated",
    )
    parser.add_argument("--converter-python", default=sys.executable, help="a Python that has the converter's imports")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave the runs here")
    options = parser.parse_args()
    llama_cpp = None if options.only == "gpt2" else find_llama_cpp(parser, options)
    disable_progress_bar()
    with tempfile.TemporaryDirectory() as temporary:
        work = (options.keep or Path(temporary)).resolve()
        work.mkdir(parents=True, exist_ok=True)
        passed = options.only not in (None, "gpt2") or print_checks("GPT-2", check_gpt2(work))
        if llama_cpp is not None and options.only != "lora":
            passed &= print_checks("SmolLM2", check_smollm2(work, llama_cpp))
        if llama_cpp is not None and options.only != "smollm2":
            passed &= print_checks("SmolLM2 with LoRA", check_adapter(work, llama_cpp))
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
