"""Which of the tokenizer's added tokens the data uses."""

from pathlib import Path

import numpy as np

from megatrain_cli.data.examples import Examples
from megatrain_cli.data.tokenizer.load import load_tokenizer
from megatrain_cli.errors import InputError


def special_tokens_used(examples: Examples, model_folder: Path, trust_remote_code: bool) -> dict[int, str]:
    """Id to text, by id. Those not marked as special count too, as `<think>` and `<tool_call>` often are not."""
    try:
        added = load_tokenizer(model_folder, trust_remote_code).added_tokens_decoder
    except InputError:  # then the rows were token ids, which need no tokenizer
        return {}
    return {
        id_: added[id_].content
        for id_ in np.intersect1d(list(added), examples.summary.distinct_ids).astype(int).tolist()
    }
