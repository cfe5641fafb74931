"""A tiny tokenizer that needs no download, and chat templates in the manner of the common families."""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from megatrain_cli.data.chat.template import ChatTemplate
from megatrain_cli.data.chat.template_probe import find_stop_ids
from megatrain_cli.data.load import load_data
from megatrain_cli.data.tokenizer.load import load_tokenizer
from megatrain_cli.recipe.schema import DataSettings, ModelSettings, OutputSettings, Recipe

BOS = "<s>"
EOS = "</s>"
SPECIAL_TOKENS = [
    BOS,
    EOS,
    "<|endoftext|>",  # transformers adds it to any Qwen tokenizer that lacks it
    "<|im_start|>",
    "<|im_end|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|eot_id|>",
]
_CORPUS = [
    "system\nYou are a helpful assistant.\n\nuser\nWhat is the capital of France?\n\nassistant\nIt is Paris.\n\n",
    "Hello there. Say hello again. Yes, the answer is the question. One, two, three.\n\n\n",
]

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

# Qwen2 and SmolLM2: ChatML that supplies a system prompt where the chat has none.
QWEN2 = (
    "{% if messages[0].role != 'system' %}{{ '<|im_start|>system\\nYou are a helpful assistant.<|im_end|>\\n' }}"
    "{% endif %}" + CHATML
)

# Answers since the last question get a think block, empty if need be. Earlier ones lose theirs.
QWEN3 = """
{%- set seen = namespace(question=-1) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set seen.question = loop.index0 %}{% endif %}{% endfor %}
{%- for m in messages %}
    {{- '<|im_start|>' + m.role + '\\n' }}
    {%- if m.role == 'assistant' %}
        {%- set thought, gap, said = m.content.rpartition('</think>') %}
        {%- if loop.index0 > seen.question and loop.last %}
            {%- set thought = m.reasoning_content or thought.rpartition('<think>')[2] %}
            {{- '<think>\\n' + thought.strip('\\n') + '\\n</think>\\n\\n' + said.lstrip('\\n') }}
        {%- else %}
            {{- said.lstrip('\\n') if gap else said }}
        {%- endif %}
    {%- else %}
        {{- m.content }}
    {%- endif %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""

LLAMA3 = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '<|start_header_id|>' + m.role + '<|end_header_id|>\\n\\n' + m.content | trim + '<|eot_id|>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}{% endif %}"
)

# No header for the assistant, a BOS for each question, and a space either side of the answer.
LLAMA2 = """
{%- set opening = '<<SYS>>\\n' + messages[0].content + '\\n<</SYS>>\\n\\n' if messages[0].role == 'system' else '' %}
{%- for m in messages if m.role != 'system' %}
    {%- if m.role == 'user' %}
        {{- bos_token + '[INST] ' + ((opening if loop.first else '') + m.content) | trim + ' [/INST]' }}
    {%- else %}
        {{- ' ' + m.content | trim + ' ' + eos_token }}
    {%- endif %}
{%- endfor %}"""

MISTRAL = """
{%- set opening = messages[0].content + '\\n\\n' if messages[0].role == 'system' else '' %}
{{- bos_token }}
{%- for m in messages if m.role != 'system' %}
    {%- if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Roles must alternate') }}{% endif %}
    {%- if m.role == 'user' %}
        {{- '[INST] ' + (opening if loop.first else '') + m.content + '[/INST]' }}
    {%- else %}
        {{- ' ' + m.content | trim + eos_token }}
    {%- endif %}
{%- endfor %}"""


def write_tiny_tokenizer(folder, chat_template=CHATML, *, adds=(), eos="<|im_end|>", more_special=()):
    """Save a byte-level tokenizer, whose padding token is its EOS, and return the size of its vocabulary.

    `adds` holds "bos", "eos" or both: the tokens that the tokenizer puts around a text by itself.
    """
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_CORPUS, trainer)
    tokenizer.add_special_tokens(list(more_special))
    if adds:
        before = [BOS] if "bos" in adds else []
        after = [eos] if "eos" in adds else []
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[*before, "$A", *after],
            special_tokens=[(token, tokenizer.token_to_id(token)) for token in (BOS, eos)],
        )
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": BOS, "eos_token": eos, "pad_token": eos}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if chat_template is not None:
        (folder / "chat_template.jinja").write_text(chat_template)
    return tokenizer.get_vocab_size()


def template_stop_ids(model_folder, template_path=None):
    settings = DataSettings(path=model_folder, chat_template=template_path)
    return find_stop_ids(ChatTemplate(load_tokenizer(model_folder), model_folder, settings))


def chat(*turns, system=None):
    """Messages from texts that alternate between the user and the assistant."""
    opening = [] if system is None else [{"role": "system", "content": system}]
    return opening + [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(path)


def trained_texts(tokenizer, example):
    """Each unbroken run of trained tokens, decoded."""
    runs = []
    previous = -100
    for label in example.labels.tolist():
        if label != -100:
            if previous == -100:
                runs.append([])
            runs[-1].append(label)
        previous = label
    return [tokenizer.decode(run) for run in runs]


def load_examples(settings, model_folder, vocab_size, report):
    recipe = Recipe(model=ModelSettings(path=str(model_folder)), data=settings, output=OutputSettings(dir=model_folder))
    return load_data(recipe, model_folder, vocab_size, report).train
