"""Compares the held-out loss of compact state with that of full state.

python -m scripts.validate.check_compact_state book.txt --model HuggingFaceTB/SmolLM2-135M --lr 1e-6
python -m scripts.validate.check_compact_state book.txt --model mixture --lr 2e-3 --steps 500 --together
"""

import sys

from scripts.validate.seed_spread import Setting, check


def main(arguments: list[str] | None = None) -> int:
    return check(Setting("optimizer.state", "full", "compact", steps=100), __doc__, arguments)


if __name__ == "__main__":
    sys.exit(main())
