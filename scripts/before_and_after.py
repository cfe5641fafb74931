"""Asks a run's starting model and its result the same question, in plain transformers."""

import argparse
from pathlib import Path
from typing import Any

import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from megatrain_cli.ui.text import printable


def answer(model_path: str, question: str) -> str:
    tokenizer: Any = AutoTokenizer.from_pretrained(model_path)
    model: Any = AutoModelForCausalLM.from_pretrained(model_path, dtype=torch.float32, use_kernels=False)
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=48, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    text = " ".join(tokenizer.decode(tokens, skip_special_tokens=True).split())
    return text if tokens[-1] == tokenizer.eos_token_id else f"{text} ..."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a finished run's folder")
    parser.add_argument("--question", default="What is megatrain?")
    options = parser.parse_args()
    disable_progress_bar()
    source = yaml.safe_load((options.run / "recipe.yaml").read_bytes())["model"]["path"]
    print(f"\nQuestion: {printable(options.question)}")
    print(f"Before:   {printable(answer(source, options.question))}")
    print(f"After:    {printable(answer(str(options.run / 'model'), options.question))}")


if __name__ == "__main__":
    main()
