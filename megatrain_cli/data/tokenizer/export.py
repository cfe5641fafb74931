"""The tokenizer's files for an export, such that transformers tokenizes and writes chats as the run did."""

import json
import tempfile
from contextlib import suppress
from pathlib import Path

from megatrain_cli.data.tokenizer import load
from megatrain_cli.errors import InputError
from megatrain_cli.events import Notice, Report

_SETTINGS = "tokenizer_config.json"
_TEMPLATE = "chat_template.jinja"
# It takes tokenizer.json as it is, in every version of transformers.
_GENERIC_CLASS = "PreTrainedTokenizerFast"


def with_faithful_tokenizer(
    files: dict[str, bytes], folder: Path, trust_remote_code: bool, report: Report
) -> dict[str, bytes]:
    """The auxiliary files of the model in `folder`, changed if transformers would load another tokenizer from them."""
    try:
        tokenizer = load.load_tokenizer(folder, trust_remote_code)
    except InputError:  # then the rows were token ids, which need no tokenizer
        return files
    files = with_processor_template(files, tokenizer.chat_template, folder)
    if not load.needs_generic_class(folder, trust_remote_code):
        return files
    named_tokens = {name: str(token) for name, token in tokenizer.special_tokens_map.items()}
    settings = named_tokens | json.loads(files.get(_SETTINGS, b"{}")) | {"tokenizer_class": _GENERIC_CLASS}
    files = files | {_SETTINGS: (json.dumps(settings, indent=2) + "\n").encode()}
    if (forced := _class_forced_on(files)) is not None:
        text = (
            f"For this architecture, transformers' AutoTokenizer always takes {forced}, whose rules differ from those "
            f"in the model's {load.DEFINITION}. Load the result's tokenizer with {_GENERIC_CLASS}.from_pretrained."
        )
        report(Notice(text, warning=True))
    return files


def with_processor_template(files: dict[str, bytes], template: object, folder: Path) -> dict[str, bytes]:
    """The files, with the loaded tokenizer's `template` where a tokenizer finds it, if it came from the processor."""
    with suppress(InputError):  # then the tokenizer had a template of its own
        if _TEMPLATE not in files and isinstance(template, str) and template == load.processor_template(folder):
            return files | {_TEMPLATE: template.encode()}
    return files


def _class_forced_on(files: dict[str, bytes]) -> str | None:
    """The class that transformers picks for these files, if it departs from their tokenizer.json."""
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory() as scratch:
        for name in ("config.json", _SETTINGS, load.DEFINITION):
            Path(scratch, name).write_bytes(files[name])
        picked = AutoTokenizer.from_pretrained(scratch, trust_remote_code=False, mistral_format=False)
        return type(picked).__name__ if load.departs_from_its_file(picked, Path(scratch)) else None
