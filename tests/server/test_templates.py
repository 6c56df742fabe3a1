"""Template options, reasoning and layouts of messages, through the socket and the command line."""

import json

from support import templates, tiny
from support.serving import serving, socket_to

import rikugan as rk

HELLO = [{"role": "user", "content": "hello"}]
NO_THINKING = {"enable_thinking": False}


def last_words(client, **message):
    client.send(type="chat", **message)
    while (heard := client.receive())["type"] == "status" or not heard.get("final", True):
        pass
    return heard


def test_a_status_lists_the_choices_of_thinking_that_change_the_prompt():
    offered = {templates.QWEN35: ["off", "on"], templates.GPT_OSS: ["low", "medium", "high"], templates.LLAMA31: []}
    p = templates.prober(None)
    with serving(p) as http:
        for p.processor.chat_template, names in offered.items():
            assert [choice["name"] for choice in http.get("status").json()["thinking"]] == names


def test_a_chat_takes_options_parts_and_calls_and_gives_its_reasoning_apart():
    prompts = []
    p = templates.scripted(templates.QWEN35, lambda prompt: prompts.append(prompt) or "why\n</think>\n\nhi<|im_end|>")
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"x": 1}}}]}
    messages = [{"role": "user", "content": [{"type": "text", "text": "hello"}]}, call, {"role": "tool", "content": ""}]
    with serving(p) as http, socket_to(http) as client:
        sections = last_words(client, messages=HELLO)["sections"]
        assert last_words(client, messages=messages, template_options=NO_THINKING)["sections"] == []
        refused = last_words(client, messages=HELLO, template_options={"chat_template": "{{ 1 }}"})
    assert [(x["kind"], x["text"]) for x in sections if x["kind"] != "marker"] == [
        ("reasoning", "why"),
        ("content", "hi"),
    ]
    asked = list(prompts)
    assert p.run(messages, template_options=NO_THINKING).text in asked
    assert "can't be a template option" in refused["detail"]


def test_commands_pass_options_to_the_template(rikugan, tmp_path):
    folder = tmp_path / "model"
    tiny.llama(vocab_size=templates.VOCAB).save_pretrained(folder)
    templates.tokenizer(templates.QWEN3).save_pretrained(folder)
    expected = rk.load(folder).run(HELLO, template_options=NO_THINKING).token_ids
    option = ("--template-option", "enable_thinking=False")

    _, out, _ = rikugan("run", folder, "hello", "--chat", *option, "--max-tokens", 1, "--json")
    assert (json.loads(out)["token_ids"][:-1], json.loads(out)["reply"]["role"]) == (expected, "assistant")
    (chats := tmp_path / "chats.jsonl").write_text(json.dumps({"messages": HELLO}))
    rikugan("index", folder, "--corpus", chats, "--site", "blocks.0.mlp.hook_post", *option)
    special = rk.load(folder).processor.all_special_ids
    assert rk.load(folder).indexes()[0].info.n_tokens == sum(token not in special for token in expected)
    assert "Add --chat" in rikugan("run", folder, "hello", *option)[2]
    assert "NAME=VALUE" in rikugan("run", folder, "hello", "--chat", "--template-option", "enable_thinking")[2]
