"""Templates like those of the families that call tools or rewrite history. `@` stands for a newline."""

from tests.support.data.chat_fixtures import write_tiny_tokenizer

_SPECIAL = "user assistant system observation start end channel message return call calls_end turn tool_response"
_LAST_QUESTION = """
{% set seen = namespace(question=-1) %}
{% for m in messages %}{% if m.role == 'user' %}{% set seen.question = loop.index0 %}{% endif %}{% endfor %}"""


def _joined(source):
    return "".join(line.strip() for line in source.splitlines()).replace("@", "{{ '\\n' }}")


TEMPLATES = {
    # One call a turn, its arguments encoded whatever they are, and no text beside it.
    "llama3": """
        {{ bos_token }}{% if tools is not none %}{{ tools | tojson }}<|eot_id|>{% endif %}
        {% for m in messages %}
            <|start_header_id|>{{ 'ipython' if m.role == 'tool' else m.role }}<|end_header_id|>@@
            {% if 'tool_calls' in m %}
                {% if m.tool_calls | length > 1 %}{{ raise_exception('One call at a time') }}{% endif %}
                {{ m.tool_calls[0].function.name }}{{ m.tool_calls[0].function.arguments | tojson }}
            {% elif m.role == 'tool' %}{{ m.content | tojson }}
            {% else %}{{ m.content | trim }}{% endif %}
            <|eot_id|>
        {% endfor %}
        {% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>@@{% endif %}""",
    # Reasoning is kept since the last question, and the last answer always has a think block.
    "qwen3": _LAST_QUESTION
    + """
        {% if tools %}<|im_start|>system@{{ tools | tojson }}<|im_end|>@{% endif %}
        {% for m in messages %}
            <|im_start|>{{ 'user' if m.role == 'tool' else m.role }}@
            {% if m.role == 'assistant' and loop.index0 > seen.question and (loop.last or m.reasoning_content) %}
                <think>@{{ m.reasoning_content }}@</think>@@
            {% endif %}
            {{ m.content }}
            {% for c in m.tool_calls %}<tool_call>{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}
            <|im_end|>@
        {% endfor %}
        {% if add_generation_prompt %}<|im_start|>assistant@{% endif %}""",
    # The prompt has an empty thought that history lacks. A call ends where its result opens, within the same turn.
    "gemma": """
        {{ bos_token }}{% if tools %}<|turn|>system@{{ tools | tojson }}<|end|>@{% endif %}
        {% for m in messages %}
            {% if m.role == 'tool' %}
                {% if loop.previtem.role == 'tool' %}<|tool_response|>{% endif %}{{ m.name }}={{ m.content }};
            {% else %}
                {% if loop.first or loop.previtem.role != 'tool' %}
                    <|turn|>{{ 'model' if m.role == 'assistant' else m.role }}@
                {% endif %}
                {{ m.content | trim }}
                {% for c in m.tool_calls %}call:{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}
                {% if m.tool_calls %}<|tool_response|>{% else %}<|end|>@{% endif %}
            {% endif %}
        {% endfor %}
        {% if add_generation_prompt and messages[-1].role != 'tool' %}
            <|turn|>model@<|channel>thought@<channel|>
        {% endif %}""",
    # The tools stand before the last question, and the system prompt inside it, while it is the last message.
    "mistral": _LAST_QUESTION
    + """
        {{ bos_token }}
        {% for m in messages %}
            {% if m.role == 'user' %}
                {% if tools and loop.index0 == seen.question %}[TOOLS]{{ tools | tojson }}{% endif %}
                [INST]{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}@@{% endif %}
                {{ m.content }}[/INST]
            {% elif m.role == 'tool' %}[RESULT]{{ m.tool_call_id + m.content }}[/RESULT]
            {% elif m.role == 'assistant' %}
                {{ m.content }}
                {% for c in m.tool_calls %}
                    {% if c.id | length != 9 %}{{ raise_exception('An id has nine characters') }}{% endif %}
                    [CALL]{{ c.function.name }}{{ c.function.arguments | tojson }}
                {% endfor %}
                {{ eos_token }}
            {% endif %}
        {% endfor %}""",
    # Nothing closes a turn, and arguments must be an object.
    "glm": _LAST_QUESTION
    + """
        {% if tools %}<|system|>@{{ tools | tojson }}{% endif %}
        {% for m in messages %}
            <|{{ 'observation' if m.role == 'tool' else m.role }}|>@
            {% if m.role == 'assistant' %}
                <think>{{ m.reasoning_content if loop.index0 > seen.question }}</think>
            {% endif %}
            {{ m.content }}
            {% for c in m.tool_calls %}
                <tool_call>{{ c.function.name }}
                {% for key, value in c.function.arguments.items() %}<{{ key }}>{{ value }}{% endfor %}</tool_call>
            {% endfor %}
        {% endfor %}
        {% if add_generation_prompt %}<|assistant|>{% endif %}""",
    # Arguments must be text and content null. Tools are never written, nor is a header after a result.
    "deepseek": """
        {{ bos_token }}
        {% for m in messages %}
            {% if m.role == 'system' %}{{ m.content }}
            {% elif m.role == 'user' %}<|user|>{{ m.content }}
            {% elif m.role == 'tool' %}<|observation|>{{ m.content }}<|end|>
            {% else %}
                {% if loop.previtem.role != 'tool' %}<|assistant|>{% endif %}
                {% if m.content is none %}
                    {% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}<|call|>{% endfor %}
                    <|calls_end|>
                {% else %}{{ m.content.split('</think>')[-1] }}{% endif %}
                {{ eos_token }}
            {% endif %}
        {% endfor %}
        {% if add_generation_prompt and messages[-1].role != 'tool' %}<|assistant|>{% endif %}""",
    # Three terminators. Only the first call is written, and reasoning only until a final answer follows.
    "gpt-oss": """
        {% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}
        {% for m in messages %}
            {% if m.role != 'assistant' %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>
            {% else %}
                {% set finals = messages[loop.index:] | selectattr('role', 'eq', 'assistant')
                    | rejectattr('tool_calls') | list %}
                {% set ends_chat = loop.last and not add_generation_prompt %}
                {% if m.thinking and (not finals if m.tool_calls else ends_chat) %}
                    <|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>
                {% endif %}
                <|start|>assistant
                {% if m.tool_calls %}
                    {{ ' to=' + m.tool_calls[0].function.name }}<|message|>
                    {{ m.tool_calls[0].function.arguments | tojson }}<|call|>
                {% else %}
                    <|channel|>final<|message|>{{ m.content }}{{ '<|return|>' if ends_chat else '<|end|>' }}
                {% endif %}
            {% endif %}
        {% endfor %}
        {% if add_generation_prompt %}<|start|>assistant{% endif %}""",
}
TEMPLATES = {family: _joined(source) for family, source in TEMPLATES.items()}


def write_family_tokenizer(folder, template):
    special = [f"<|{name}|>" for name in _SPECIAL.split()]
    return write_tiny_tokenizer(folder, template, adds=["bos"], eos="</s>", more_special=special)
