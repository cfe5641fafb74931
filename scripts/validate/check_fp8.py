"""Compares the held-out loss of training in fp8 with that of training in bf16. The CPU emulates FP8.

python -m scripts.validate.check_fp8 book.txt --model HuggingFaceTB/SmolLM2-135M resources.device=cpu
python -m scripts.validate.check_fp8 book.txt --model mixture --lr 2e-3 --batch-size 16 --together
"""

import sys

from scripts.validate.seed_spread import Setting, check


def main(arguments: list[str] | None = None) -> int:
    return check(Setting("train.precision", "bf16", "fp8", steps=200), __doc__, arguments)


if __name__ == "__main__":
    sys.exit(main())
