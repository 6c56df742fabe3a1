"""Small chat templates that behave as those of well-known models do, and a model that says what it is told to."""

from itertools import islice

import rikugan as rk
from support import tiny

_TOOLS = "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
_LAST_QUESTION = (
    "{% set seen = namespace(question=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set seen.question = loop.index %}{% endif %}{% endfor %}"
)


def _qwen(text, arguments, opening):
    """Reasoning is kept only after the last question."""
    return (
        _TOOLS + _LAST_QUESTION + "{% for m in messages %}<|im_start|>{{ m.role ~ '\n' }}"
        "{% if m.role == 'assistant' and loop.index > seen.question %}"
        "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}" + text + "{% for call in m.tool_calls %}"
        "<tool_call>{{ call.function.name }} " + arguments + "</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n" + opening + "{% endif %}"
    )


QWEN3 = _qwen(
    "{{ m.content if m.content is string else '' }}",
    "{{ call.function.arguments if call.function.arguments is string else call.function.arguments | tojson }}",
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
)
"""The model opens its own reasoning. Content that is no string comes out empty."""

QWEN35 = _qwen(
    "{{ m.content if m.content is string else m.content | map(attribute='text') | join }}",
    "{% if call.function.arguments is mapping %}{{ call.function.arguments | tojson }}{% endif %}",
    "<think>\n{% if enable_thinking is false %}{{ '\n' }}</think>\n\n{% endif %}",
)
"""The prompt opens the reasoning. Arguments that come as JSON text are dropped."""

LLAMA31 = (
    "{{ bos_token }}{% if tools %}<|header|>system\n{{ tools | tojson }}<|eot_id|>{% endif %}"
    "{% for m in messages %}<|header|>{{ m.role ~ '\n' }}{% if 'tool_calls' in m %}"
    "{% if m.tool_calls | length != 1 %}{{ raise_exception('One call at a time.') }}{% endif %}"
    "{{ m.tool_calls[0].function.name }} {{ m.tool_calls[0].function.arguments | tojson }}"
    "{% else %}{{ m.content | trim }}{% endif %}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|header|>assistant\n{% endif %}"
)
"""A list is printed as Python prints it. A message with a call shows nothing else."""

GPT_OSS = (
    "<|start|>system<|message|>effort {{ reasoning_effort | default('medium') }}<|end|>"
    "{% for m in messages %}{% if m.role != 'assistant' %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>"
    "{% else %}{% if '<|channel|>' in m.content ~ m.thinking %}{{ raise_exception('Channels go in fields.') }}"
    "{% endif %}{% set closing = loop.last and not add_generation_prompt %}"
    "{% if m.thinking and (closing or 'tool_calls' in m) %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if 'tool_calls' in m %}<|start|>assistant to=functions.{{ m.tool_calls[0].function.name }}"
    "<|channel|>commentary json<|message|>{{ m.tool_calls[0].function.arguments | tojson }}<|call|>"
    "{% else %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}{{ '<|return|>' if closing else '<|end|>' }}"
    "{% endif %}{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
"""Reasoning has a channel of its own, and can't be turned off. A reply that comes back as it was written is refused."""

TEMPLATES = {"qwen3": QWEN3, "qwen3.5": QWEN35, "llama3.1": LLAMA31, "gpt-oss": GPT_OSS}
_SPECIAL = "im_start im_end header eot_id start message end channel return call"
VOCAB = 320


def tokenizer(template):
    made = tiny.tokenizer()
    made.add_special_tokens({"additional_special_tokens": [f"<|{name}|>" for name in _SPECIAL.split()]})
    made.add_tokens(["<think>", "</think>"])
    made.chat_template = template
    return made


def prober(template):
    return rk.Prober(tiny.llama(vocab_size=VOCAB, max_position_embeddings=512), tokenizer(template))


def scripted(template, reply):
    """A Prober whose model answers a prompt's text with `reply(prompt)`, and then with what it likes."""
    return script(prober(template), reply)


def script(p, reply):
    vocabulary, scripts, next_token = p.binding.vocabulary, {}, []

    def read(module, args, kwargs):
        """Other runs may come between a generation's passes, so each cache has a script of its own."""
        ids, cache = kwargs["input_ids"][0].tolist(), id(kwargs.get("cache"))
        if len(ids) > 1:
            scripts[cache] = iter(vocabulary.answer_ids(reply("".join(vocabulary.additions(ids))), VOCAB))
        next_token[:] = islice(scripts.get(cache, ()), 1)

    def choose(module, args, logits):
        logits = logits.clone()
        logits[..., next_token] = logits.max() + 20
        return logits

    p.model.model.register_forward_pre_hook(read, with_kwargs=True)
    p.model.get_output_embeddings().register_forward_hook(choose)
    return p
