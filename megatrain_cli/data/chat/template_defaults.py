"""Template arguments become defaults in the trained model's template, so that inference builds the trained prompt."""

import json

import numpy as np

from megatrain_cli.data.chat.assistant_turns import squeezed
from megatrain_cli.data.chat.template import ChatTemplate
from megatrain_cli.data.chat.template_probe import TemplateProbe
from megatrain_cli.data.chat.thinking import SWITCH_NAMES, Arguments
from megatrain_cli.data.examples import UNTRAINED, Examples

_EXAMPLES_SAMPLED = 1024
_HEADER_TOKENS = 256
_FILES_WITH_TEMPLATES = ("tokenizer_config.json", "processor_config.json", "chat_template.json")


def trained_switch(template: ChatTemplate, examples: Examples) -> Arguments:
    """The switch whose prompt the answers follow, if none of them follows the template's usual prompt."""
    probe = TemplateProbe(template, with_tools=False)
    switches = [*probe.switches_off, *probe.switches_on]
    if not switches or not SWITCH_NAMES.isdisjoint(template.arguments):
        return {}
    prompts = set()
    for index in np.linspace(0, len(examples) - 1, min(len(examples), _EXAMPLES_SAMPLED), dtype=int).tolist():
        example = examples[index]
        start = int((example.labels != UNTRAINED).argmax())
        ids = example.input_ids[max(start - _HEADER_TOKENS, 0) : start].tolist()
        # Decoding may move white space, and a header's last may share a token with the answer.
        prompts.add(squeezed(str(template.tokenizer.decode(ids))))

    def is_trained(switch: Arguments) -> bool:
        header = probe.header(switch)
        return header is not None and any(prompt.endswith(squeezed(header)) for prompt in prompts)

    return next(filter(is_trained, [{}, *switches]), {})


def with_template_defaults(files: dict[str, bytes], arguments: Arguments) -> dict[str, bytes]:
    """A model's files, with each chat template opening by setting these arguments where its caller has not."""
    if not arguments:
        return files
    opening = "".join(
        f"{{% if {name} is not defined %}}{{% set {name} = {_literal(value)} %}}{{% endif %}}\n"
        for name, value in arguments.items()
    )

    def opened(template: object) -> object:
        if isinstance(template, list):
            return [entry | {"template": opened(entry["template"])} for entry in template]
        return opening + template.removeprefix(opening) if isinstance(template, str) else template

    changed = dict(files)
    for name, content in files.items():
        if name.endswith(".jinja"):
            changed[name] = opening.encode() + content.removeprefix(opening.encode())
        elif name in _FILES_WITH_TEMPLATES and (settings := json.loads(content)).get("chat_template"):
            settings["chat_template"] = opened(settings["chat_template"])
            changed[name] = (json.dumps(settings, indent=2) + "\n").encode()
    return changed


def _literal(value: object) -> str:
    """The value in Jinja's notation, which is JSON's but for null."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
