import csv
import gzip
import io
import json
import tracemalloc

import pytest

import rikugan as rk

TEXTS = ["café, said she", 'a "b"; c\nd', "東京\tnow"]


def windows(p, source, *arguments, **options):
    return list(rk.Corpus(source, *arguments, **options).windows(p))


def table(separator=",", header=("id", "text"), between=""):
    out = io.StringIO()
    for row in [header, *((number, text)[-len(header) :] for number, text in enumerate(TEXTS))]:
        csv.writer(out, delimiter=separator, lineterminator="\n").writerow(row)
        out.write(between)
    return out.getvalue()


LINES = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
FILES = {
    "a.csv": table(),
    "semicolons.csv": table(";"),
    "tabs.tsv": table("\t"),
    "pipes.csv": table("|"),
    "hint.CSV": "sep=;\n" + table(";"),
    "title.csv": "My corpus,\n\n" + table(header=("ID", " Text ")),
    "blank rows.csv": table(between="\n,\n"),
    "one column.csv": table(";", header=("text",)),
    "a.jsonl": LINES,
    "blank rows.jsonl": LINES.replace("}\n", "}\n \n"),
    "strings.jsonl": "\n".join(map(json.dumps, TEXTS)),
    "list.json": json.dumps([{"Text": text} for text in TEXTS], indent=1),
}


@pytest.mark.parametrize("name", FILES)
def test_every_way_of_saving_gives_the_same_windows(llama, tmp_path, name):
    expected = [tuple(llama.run(text).token_ids) for text in TEXTS]
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
        for end in ("\n", "\r\n", "\r"):
            (tmp_path / name).write_bytes(FILES[name].replace("\n", end).encode(encoding))
            assert windows(llama, tmp_path / name) == expected
    (tmp_path / name).write_bytes(FILES[name].encode("utf-8-sig"))
    assert windows(llama, tmp_path / name, encoding="utf-8") == expected


def test_folders_archives_parquet_and_datasets(llama, tmp_path):
    import datasets

    expected, dataset = windows(llama, TEXTS), datasets.Dataset.from_dict({"n": [1, 2, 3], "body": TEXTS})
    (folder := tmp_path / "set").mkdir()
    dataset.to_parquet(folder / "train.parquet")
    for source in (dataset, datasets.DatasetDict(train=dataset), folder, f"hf:{folder}"):
        assert windows(llama, source, column="body") == expected
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(LINES.replace("text", "body").encode()))
    (folder / "._a.txt").write_bytes(b"\0")
    assert windows(llama, folder, column="body") == expected * 2
    assert windows(llama, [str(folder / "train.parquet")] * 2, column="body") == expected * 2


@pytest.mark.parametrize("name", ["gpt2", "smollm2", "llama"])
def test_a_long_text_is_cut_as_if_it_were_tokenised_whole(name, request, tmp_path):
    p = request.getfixturevalue(name)
    text = "".join(f"Line {n}:  鬱蒼 naïve 🧪, isn't it?{chr(10) * (n % 3)} " for n in range(6000)).strip()
    (tmp_path / "book.txt").write_bytes(f"\n\n{text}\n\n".replace("\n", "\r\n").encode("utf-8-sig"))
    found = windows(p, tmp_path / "book.txt", 50)
    opening = "<s>" if name == "llama" else "<|endoftext|>"
    whole = p.processor(text, add_special_tokens=False, verbose=False)["input_ids"]
    assert [token for window in found for token in window[1:]] == whole
    assert {(len(window), p.processor.decode(window[0])) for window in found[:-1]} == {(50, opening)}


def test_a_large_file_is_streamed(llama, tmp_path):
    (tmp_path / "book.txt").write_text("a b c d " * 4_000_000)
    tracemalloc.start()
    assert len(windows(llama, tmp_path / "book.txt", 32, 5)) == 5
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16_000_000


def test_a_chat_has_the_templates_own_ids(llama, tmp_path):
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}]
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": chat}))
    own = tuple(llama.processor.apply_chat_template(chat)["input_ids"])
    assert windows(llama, tmp_path / "a.jsonl") == windows(llama, [chat]) == [own]
    assert windows(llama, [chat], bos=False) == [own[1:]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "é".encode() + b" " * 70_000 + b"\xe9", "not UTF-8, UTF-16, UTF-32 or Windows-1252 text"),
        ("a.txt", "cafe".encode("utf-16-le"), "UTF-16 with no mark"),
        ("a.txt", b" \n", "holds no text"),
        ("a.csv", b"id,body\n1,x\n", "no header with a column called text.*id,body"),
        ("a.csv", b"id,text\n1,x\n\n2,y,z\n", "line 4 has 3 cells"),
        ("a.csv", b'id,text\n1,"x\n2,y\n', "line 2 has a stray or unclosed"),
        ("a.jsonl", b'{"text": "x"}\n{"text": \n', "line 2 is not JSON"),
        ("a.jsonl", b'{"body": "x"}\n', "line 1 has no field called text"),
        ("a.jsonl", b'{"text": 5}\n', "line 1 is 5"),
        ("a.jsonl", b'{"text": "\\ud800"}\n', "line 1: The text is not valid Unicode"),
        ("a.txt.gz", gzip.compress(b"text", mtime=0)[:10] + b"\xff" * 20, "Can't read.*decompressing"),
        ("a.parquet", b"PAR1", "damaged"),
        ("a.xlsx", b"PK", "not a text file"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(llama, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(rk.RikuganError, match=message):
        windows(llama, tmp_path / name)


def test_a_missing_file_is_never_taken_for_text(llama):
    for source in ("boook.txt", ["boook.txt"]):
        with pytest.raises(rk.FileError, match="no file or folder"):
            rk.Corpus(source)
    with pytest.raises(rk.ArgumentError, match="reads at most 64"):
        windows(llama, TEXTS, 65)
