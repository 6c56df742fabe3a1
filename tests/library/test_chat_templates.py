"""Chats through templates that think, call tools, and take only some layouts of a message."""

import json
import warnings

import pytest
from support import templates, tiny
from support.templates import GPT_OSS, LLAMA31, QWEN3, QWEN35, TEMPLATES

import rikugan as rk
from rikugan.model.inputs.replies import split_reply

HELLO = [{"role": "user", "content": "hello"}]
NO_THINKING = {"enable_thinking": False}
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "oslo"}}}
CHANNELS = "<|channel|>analysis<|message|>a greeting<|end|><|start|>assistant<|channel|>final<|message|>hi there"
each_template = pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)


def own_ids(p, messages, **options):
    return p.processor.apply_chat_template(messages, **options)["input_ids"]


def prompt_ids(rec):
    return rec.token_ids[: rec.prompt_length]


def windows(p, source, *arguments, **options):
    return [list(window) for window in rk.Corpus(source, *arguments, **options).windows(p)]


@pytest.mark.parametrize(
    ("template", "options"),
    [(QWEN3, NO_THINKING), (QWEN35, NO_THINKING), (LLAMA31, {"tools": [CALL]}), (GPT_OSS, {"reasoning_effort": "low"})],
    ids=TEMPLATES,
)
def test_template_options_reach_the_template_from_every_call(template, options):
    p = templates.prober(template)
    expected = own_ids(p, HELLO, add_generation_prompt=True, **options)
    assert expected != p.run(HELLO).token_ids
    made = [
        p.run(HELLO, template_options=options),
        *p.run([HELLO, HELLO], template_options=options),
        p.run(rk.Prompt(HELLO, template_options=options)),
        p.generate(HELLO, 2, template_options=options),
        p.chat(HELLO, 2, template_options=options),
        p.lens.logit().ablate(HELLO, "a", max_tokens=2, control=False, template_options=options).changed,
    ]
    for rec in made:
        assert prompt_ids(rec) == expected
        assert "".join(rec.tokens[at] for at in rec.positions("last_message")) == "hello"
    assert windows(p, [HELLO], template_options=options) == [expected]


def test_options_that_would_do_nothing_are_named():
    p = templates.prober(QWEN3)
    with pytest.warns(rk.RikuganWarning, match="doesn't read 'enable_thinkng'.*Did you mean 'enable_thinking'"):
        p.run(HELLO, template_options={"enable_thinkng": False})
    with pytest.raises(rk.PromptError, match="doesn't go through a chat template"):
        p.run("hello", template_options=NO_THINKING)
    with pytest.raises(rk.PromptError, match="'chat_template' can't be a template option"):
        p.chat(HELLO, template_options={"chat_template": "{{ 1 }}"})
    with pytest.raises(rk.PromptError, match="takes no template options"):
        templates.prober(None).chat(HELLO, template_options=NO_THINKING)


@pytest.mark.parametrize(
    ("template", "written"),
    [
        (QWEN3, "<think>\na greeting\n</think>\n\nhi there<|im_end|>"),
        (QWEN35, "a greeting\n</think>\n\nhi there<|im_end|>"),
        (GPT_OSS, f"{CHANNELS}<|return|>"),
    ],
    ids=["qwen3", "qwen3.5", "gpt-oss"],
)
def test_reasoning_is_kept_apart_and_goes_back_as_the_template_wants(template, written):
    p = templates.scripted(template, lambda prompt: written)
    first = p.chat(HELLO)
    assert (first.continuation, first.stop_reason) == (written, "stop_token")  # the turn's end is no declared EOS
    assert p.reply(first) == {"role": "assistant", "content": "hi there", "reasoning_content": "a greeting"}

    second = p.chat([*HELLO, p.reply(first), *HELLO], 1)
    answered = [*HELLO, {"role": "assistant", "content": "hi there"}, *HELLO]
    assert prompt_ids(second) == own_ids(p, answered, add_generation_prompt=True)
    cut_off = p.reply(p.chat(HELLO, 14))
    assert (cut_off["content"], cut_off["reasoning_content"][0]) == ("", "a")


def test_the_end_of_a_channel_never_ends_the_reply():
    p = templates.scripted(GPT_OSS.replace("<|return|>", "<|end|>"), lambda prompt: f"{CHANNELS}</s>")
    assert p.reply(p.chat(HELLO))["content"] == "hi there"


def test_with_thinking_off_the_whole_reply_is_the_answer():
    p = templates.scripted(QWEN35, lambda prompt: "hi there<|im_end|>")
    assert p.reply(p.chat(HELLO, template_options=NO_THINKING)) == {"role": "assistant", "content": "hi there"}


def test_a_reply_that_is_sent_back_with_its_channels_is_taken_apart():
    p = templates.prober(GPT_OSS)
    raw, plain = ([*HELLO, {"role": "assistant", "content": x}, *HELLO] for x in (f"{CHANNELS}<|return|>", "hi there"))
    assert p.run(raw).token_ids == own_ids(p, plain, add_generation_prompt=True)


def test_a_call_on_its_own_channel_goes_back_as_a_call():
    written = (
        "<|channel|>analysis<|message|>look it up<|end|><|start|>assistant"
        '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"oslo"}<|call|>'
    )
    p = templates.scripted(GPT_OSS, lambda prompt: written)
    result = {"role": "tool", "content": "rain"}
    reply = p.reply(p.chat(HELLO, stop_tokens=["<|call|>"]))
    wanted = {"role": "assistant", "thinking": "look it up", "tool_calls": [CALL]}
    assert p.run([*HELLO, reply, result]).token_ids == own_ids(p, [*HELLO, wanted, result], add_generation_prompt=True)


@pytest.mark.parametrize("reply", [CHANNELS, f"odd {CHANNELS}<|end|> tail", "\n<think> a </think> b </think>", " a "])
def test_the_parts_of_a_reply_lose_nothing_at_any_length(reply):
    for prompt in ("", "<think>\n"):
        for stop in range(len(reply) + 1):
            assert "".join(part.text for part in split_reply(reply[:stop], prompt)) == reply[:stop]


@pytest.mark.parametrize("template", [*TEMPLATES.values(), None], ids=[*TEMPLATES, "none"])
def test_a_list_of_text_parts_is_its_text(template):
    p = templates.prober(template)
    parts = [{"role": "user", "content": [{"type": "text", "text": "hel"}, {"type": "text", "text": "lo"}]}]
    found, expected = p.chat(parts, 1), p.chat(HELLO, 1)
    assert (found.token_ids, found.positions("last_turn")) == (expected.token_ids, expected.positions("last_turn"))
    if template:
        assert windows(p, [parts]) == [prompt_ids(expected)]
    with pytest.raises(rk.PromptError, match=r"message 0 has the part.*'image'.*reads text only"):
        p.chat([{"role": "user", "content": [{"type": "image"}, *parts[0]["content"]]}])
    with pytest.raises(rk.PromptError, match="message 0 must hold text"):
        p.chat([{"role": "user", "content": ["hello"]}])


@each_template
@pytest.mark.parametrize("content", [{}, {"content": None}, {"content": ""}], ids=["absent", "none", "empty"])
def test_a_transcript_that_ends_with_a_call_is_whole(template, content, tmp_path):
    p, chat = templates.prober(template), [*HELLO, {"role": "assistant", "tool_calls": [CALL], **content}]
    expected = own_ids(p, [*HELLO, {"role": "assistant", "content": "", "tool_calls": [CALL]}])
    assert "oslo" in p.processor.decode(expected)
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": chat}))
    assert windows(p, [chat]) == windows(p, tmp_path / "chats.jsonl") == [expected] == [p.run(chat).token_ids]


@each_template
def test_a_transcript_keeps_its_last_end_of_turn_and_its_reasoning(template):
    p, answer = templates.prober(template), {"role": "assistant", "content": "hi"}
    as_a_table_has_it = [{**HELLO[0], "tool_calls": None}, {**answer, "tool_calls": [], "reasoning": "why"}]
    expected = own_ids(p, [*HELLO, {**answer, "reasoning_content": "why", "thinking": "why"}])
    assert windows(p, [as_a_table_has_it]) == [expected]
    assert p.run([*HELLO, answer]).text.endswith("hi")  # a prompt still continues the message


@each_template
def test_arguments_given_as_json_text_are_neither_dropped_nor_escaped(template):
    p, call = templates.prober(template), {"function": {"name": "weather", "arguments": '{"city": "oslo"}'}}
    found, expected = (windows(p, [[*HELLO, {"role": "assistant", "tool_calls": [x]}]]) for x in (call, CALL))
    assert found == expected


def test_a_template_with_no_place_for_calls_says_so(llama):
    with pytest.warns(rk.RikuganWarning, match="no place for tool calls"):
        windows(llama, [[*HELLO, {"role": "assistant", "tool_calls": [CALL]}]])
    with warnings.catch_warnings(action="error"):
        windows(llama, [HELLO])


@pytest.mark.parametrize("typed", [0, 1, 2, 3])
@pytest.mark.parametrize("bos", [None, True])
def test_there_is_never_one_more_bos_than_was_typed_or_asked_for(llama, typed, bos):
    text = "<s>" * typed + "hello"
    rec = llama.run(rk.Prompt(text, spans={"word": "llo"}), bos=bos)
    assert rec.token_ids.count(1) == max(1, typed)
    assert "".join(rec.tokens[at] for at in rec.positions("word")) == "llo"
    assert windows(llama, [text], bos=bos) == [rec.token_ids]


def test_a_corpus_of_ids_has_one_bos_a_window_when_asked_or_when_it_starts_with_one(llama):
    for ids, bos in (([5, 6, 7, 8], True), ([1, 5, 6, 7, 8], True), ([1, 5, 6, 7, 8], None), ([5, 6, 1, 7, 8], True)):
        assert windows(llama, [ids], 3, bos=bos) == [[1, 5, 6], [1, 7, 8]]
    assert windows(llama, [[5, 6, 7, 8]], 3) == windows(llama, [[1, 5, 6, 7, 8]], 3, bos=False) == [[5, 6, 7], [8]]
    assert windows(rk.Prober(tiny.gpt2()), [[5, 6]], bos=True) == [[1, 5, 6]]
