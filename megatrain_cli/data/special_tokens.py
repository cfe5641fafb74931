"""Which of the tokenizer's added tokens the data uses."""

from pathlib import Path

import numpy as np

from megatrain_cli.data.examples import Examples
from megatrain_cli.data.tokenizer import has_tokenizer, load_tokenizer


def special_tokens_used(examples: Examples, model_folder: Path, trust_remote_code: bool) -> dict[int, str]:
    """Id to text, by id. Those not marked as special count too, as `<think>` and `<tool_call>` often are not."""
    if not has_tokenizer(model_folder):
        return {}
    added = load_tokenizer(model_folder, trust_remote_code).added_tokens_decoder
    return {
        id_: added[id_].content
        for id_ in np.intersect1d(list(added), examples.summary.distinct_ids).astype(int).tolist()
    }
