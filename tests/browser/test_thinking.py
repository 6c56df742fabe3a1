"""Chat with models that reason before they answer."""

import runpy

import pytest
from support import templates
from support.serving import serving

import rikugan as rk

ANSWER = "hello there<|im_end|>"
CHANNELS = "<|channel|>analysis<|message|>a greeting<|end|><|start|>assistant<|channel|>final<|message|>hello<|return|>"


@pytest.fixture
def chat(open_tab):
    return lambda http: open_tab(f"{http.base_url}#workspace=chat", refusals=True, reduced_motion="reduce")


def shown(tab, address):
    """A reply's reasoning and its answer."""
    card = tab.page.get_by_label(f"Reply {address}")
    return [card.locator(part).all_inner_texts() for part in (".reasoning .reply-text", "div > .reply-text")]


@pytest.mark.slow
def test_thinking_is_switched_shown_apart_saved_and_exported(chat, tmp_path, monkeypatch):
    def reply(prompt):
        return f"a greeting\n</think>\n\n{ANSWER}" if prompt.endswith("<think>\n") else ANSWER

    p = templates.scripted(templates.QWEN35, reply)
    with serving(p, folders=(tmp_path,)) as http:
        tab = chat(http)
        switch = tab.page.get_by_role("button", name="Thinking")
        assert switch.get_attribute("aria-pressed") == "false"
        assert tab.do('chat "hi"') == "hello there"
        switch.click()
        tab.until("s.chat.thinking === 'on'")
        assert tab.do('chat "again"') == "Reasoning: a greeting\nAnswer: hello there"
        assert "still reasoning" in tab.do('chat "more" --max_tokens 5')

        tab.do("save thinking", "thinking off", "chat new", "open thinking", "workspace chat")
        assert switch.get_attribute("aria-pressed") == "true"
        assert (shown(tab, "1.1"), shown(tab, "2.1")) == ([[], ["hello there"]], [["a greeting"], ["hello there"]])
        assert tab.state("s.steps.at(-1).job.messages[3]") == {
            "role": "assistant",
            "content": "hello there",
            "reasoning_content": "a greeting",
        }
        replay = tab.download("export chat", tmp_path)
        tab.do("thinking off", 'run "hi" --chat')
        script = tab.download("export python", tmp_path)
    monkeypatch.setattr(rk, "load", lambda *_, **__: p)
    made = [value for value in runpy.run_path(str(script)).values() if isinstance(value, rk.Recording)]
    thinks = [rec.tokens[rec.prompt_length - 2] == "<think>" for rec in made[-4:]]
    assert thinks == [False, True, True, False]

    tab.page.goto(replay.as_uri())
    tab.until("s.chat.turns.length === 3")
    assert shown(tab, "2.1") == [["a greeting"], ["hello there"]]


def test_a_reply_in_channels_gets_a_second_turn(chat):
    prompts = []
    with serving(templates.scripted(templates.GPT_OSS, lambda prompt: prompts.append(prompt) or CHANNELS)) as http:
        tab = chat(http)
        tab.page.get_by_label("Thinking").select_option("high")
        tab.until("s.chat.thinking === 'high'")
        tab.do('chat "hi"', 'chat "again" --max_tokens 1')
        assert shown(tab, "1.1") == [["a greeting"], ["hello"]]
        assert any("effort high" in prompt for prompt in prompts)
        assert any("final<|message|>hello<|end|><|start|>user<|message|>again" in prompt for prompt in prompts)
        assert "Choose from: low, medium, high" in tab.attempt("thinking off")["text"]
