"""Corpora in the layouts of published datasets, and in the encodings that people save them in."""

import csv
import io
import json
import tracemalloc
import warnings

import pytest
from support import tiny

import rikugan as rk

CHAT = [{"role": "system", "content": "be"}, {"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}]
SHARE_GPT = [{"from": "system", "value": "be"}, {"from": "human", "value": "hi"}, {"from": "gpt", "value": "yo"}]


def lines(*rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


def table(*rows):
    out = io.StringIO()
    csv.writer(out).writerows([rows[0], *(row.values() for row in rows)])
    return out.getvalue()


def contents(source, **options):
    found = (document.content for document in rk.Corpus(source, **options).documents())
    return [content if isinstance(content, list) else "".join(content) for content in found]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.json", json.dumps([{"id": 1, "conversations": SHARE_GPT}] * 2, indent=1), [CHAT] * 2),
        ("a.jsonl", lines({"system": "be", "conversations": SHARE_GPT[1:]}), [CHAT]),
        (
            "a.jsonl",
            lines({"conversations": [SHARE_GPT[1], {"from": "function_call", "value": '{"name": "f"}'}]}),
            [[CHAT[1], {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "f"}}]}]],
        ),
        ("a.json", json.dumps(CHAT, indent=1), [CHAT]),
        ("a.json", json.dumps(SHARE_GPT), [CHAT]),
        ("a.json", json.dumps({"model": "m", "messages": CHAT}, indent=1), [CHAT]),
        ("a.jsonl", lines(CHAT[1:], CHAT[1:]), [CHAT[1:]] * 2),
        ("a.jsonl", lines(*CHAT, *CHAT), [CHAT] * 2),
        ("a.csv", table(*CHAT), [CHAT]),
        ("a.csv", table({"conversations": SHARE_GPT}), [CHAT]),
        ("a.jsonl", lines({"prompt": "a b", "completion": " c"}, {"prompt": "d"}), ["a b c", "d"]),
        ("a.csv", table({"prompt": "a b", "completion": " c"}), ["a b c"]),
        ("a.jsonl", lines({"prompt": CHAT[:2], "completion": CHAT[2:]}), [CHAT]),
        ("a.jsonl", lines({"prompt": "hi", "chosen": CHAT[1:], "rejected": []}), [CHAT[1:]]),
        ("a.csv", table({"prompt": "hi", "response": "yo", "system": "be"}), [CHAT]),
        (
            "a.json",
            json.dumps({"version": 1, "data": [{"instruction": "h", "input": "i", "output": "yo"}]}, indent=1),
            [[{"role": "user", "content": "h\n\ni"}, CHAT[2]]],
        ),
        ("a.csv", table({"text": [1, 5, 7]}, {"text": [9]}), [[1, 5, 7], [9]]),
        ("a.csv", "input_ids\n[ 1 15  7]\n1 5\n", [[1, 15, 7], [1, 5]]),
        ("a.csv", table({"input_ids": [1, 5, 0], "attention_mask": [1, 1, 0]}), [[1, 5]]),
        ("a.json", "[1, 5, 7]", [[1, 5, 7]]),
        ("a.csv", table({"text": "[1]", "tokens": 1}, {"text": "[1, 2]", "tokens": 5}), ["[1]", "[1, 2]"]),
        ("a.csv", "id, text\n1, a\n2,b\n3, c\n", ["a", "b", "c"]),
    ],
)
def test_a_layout_is_read_as_what_it_is(tmp_path, name, text, expected):
    (tmp_path / name).write_text(text)
    assert contents(tmp_path / name) == expected


def test_parquet_and_lists_have_the_same_layouts(tmp_path):
    import datasets

    for row, expected in (({"conversations": SHARE_GPT}, CHAT), ({"prompt": "a", "completion": "b"}, "ab")):
        datasets.Dataset.from_list([row]).to_parquet(tmp_path / "a.parquet")
        assert contents(tmp_path / "a.parquet") == contents([row]) == [expected]
    assert contents(tmp_path / "a.parquet", column="prompt") == ["a"]


def test_a_chats_tools_are_part_of_it(llama, tmp_path):
    llama.processor.chat_template = "{{ tools[0].name }} " + llama.processor.chat_template
    (tmp_path / "a.jsonl").write_text(lines({"messages": CHAT, "tools": [{"name": "clock"}]}))
    assert "clock" in llama.processor.decode(next(rk.Corpus(tmp_path / "a.jsonl").windows(llama)))


def test_a_model_with_no_template_reads_a_chats_words():
    (tokenizer := tiny.tokenizer()).chat_template = None
    p = rk.Prober(tiny.llama(), tokenizer)
    assert list(rk.Corpus([SHARE_GPT]).windows(p)) == [tuple(p.run("be\n\nhi\n\nyo").token_ids)]


def test_ids_that_the_tokenizer_would_never_write_are_pointed_out(llama, tmp_path):
    own = llama.processor("a bad cab " * 20)["input_ids"]
    (tmp_path / "a.csv").write_text(table({"input_ids": own}))
    with warnings.catch_warnings(action="error"):
        list(rk.Corpus(tmp_path / "a.csv").windows(llama))
    (tmp_path / "a.csv").write_text(table({"input_ids": [token % 26 + 100 for token in own]}))
    with pytest.warns(rk.RikuganWarning, match="another tokenizer's ids"):
        list(rk.Corpus(tmp_path / "a.csv").windows(llama))


def test_ids_that_numpy_cut_short_are_refused(tmp_path):
    (tmp_path / "a.csv").write_text("input_ids\n[1 2 3 ... 7 8 9]\n")
    with pytest.raises(rk.FileError, match="line 2: its input_ids is"):
        contents(tmp_path / "a.csv")


@pytest.mark.slow
def test_one_long_json_list_is_streamed(tmp_path):
    rows = [{"text": f"{number} " + "word " * 2000} for number in range(2500)]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    tracemalloc.start()
    numbers = [int(next(iter(row.content)).split()[0]) for row in rk.Corpus(tmp_path / "a.json").documents()]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (numbers, peak < 10_000_000) == (list(range(2500)), True)
    (tmp_path / "a.json").write_text(json.dumps(rows[:200])[:-1])
    with pytest.raises(rk.FileError, match="cut short"):
        contents(tmp_path / "a.json")


@pytest.mark.parametrize(
    ("text", "encodings"),
    [
        ("café", ["cp1252", "utf-8"]),
        ("“a” — b €5", ["cp1252", "utf-8"]),
        ("plain\n" * 30_000 + "naïve", ["cp1252", "utf-8"]),
        ("Zoë cat ∑ ½", ["utf-8"]),
        ('<meta charset="windows-1252"> café', ["utf-8"]),
        ("東京" * 40_000, ["utf-8", "utf-8-sig"]),
        ("a" + "🧪" * 40_000, ["utf-8", "utf-16", "utf-32"]),
        ("🧪" * 40_000, ["utf-8-sig", "utf-16"]),
    ],
    ids=lambda value: ascii(value[:3]),
)
def test_a_text_is_the_same_in_each_encoding(tmp_path, text, encodings):
    for encoding in encodings:
        (tmp_path / "a.txt").write_bytes(text.encode(encoding))
        assert contents(tmp_path / "a.txt") == [text]


def test_another_encoding_is_refused_until_it_is_named(tmp_path):
    text = "Это русский текст, и он длинный."
    (tmp_path / "a.txt").write_bytes(text.encode("cp1251"))
    with pytest.raises(rk.FileError, match="name its encoding"):
        contents(tmp_path / "a.txt")
    assert contents(tmp_path / "a.txt", encoding="cp1251") == [text]
