"""Files of pairs that a client sends, and uploaded corpora."""

from support import tiny

A, B = tiny.tokenizer().convert_tokens_to_ids(["▁a", "▁b"])


def put(http, content, **chosen):
    return http.put("/probe/pair-file", params={"name": "mine.csv", **chosen}, content=content).json()


def test_a_file_is_read_with_the_columns_that_a_client_names(http):
    file = f"one,corrupted,correct_idx,other_idx,note\ncafé,cafè,{A},{B},hm\n".encode("cp1252")
    found = put(http, file)
    assert found["roles"] == {"clean": "", "corrupt": "corrupted", "answer": "correct_idx", "wrong": ""}
    assert found["problem"].endswith("Its columns are one, corrupted, correct_idx, other_idx, note.")
    found = put(http, file, clean="one", wrong="other_idx")
    assert found["pairs"] == [{"clean": "café", "corrupt": "cafè", "answer": " a", "wrong": " b"}]
    assert found["notices"][0] == "mine.csv is read without note."
    assert put(http, file, clean="one", answer="")["pairs"][0]["answer"] is None


def test_a_word_of_two_lengths_is_marked_where_the_user_sees_it(http):
    (pair,) = put(http, b"clean,corrupt\nthe cats sit,the cat sit\n")["pairs"]
    assert (pair["clean"], pair["corrupt"]) == ("the [[difference:cats]] sit", "the [[difference:cat]] sit")


def test_advice_is_for_the_page(http):
    problem = put(http, b"clean,corrupt,correct_idx\nx,y,5000\n")["problem"]
    assert "Load the file with the model that it was made for" in problem
    assert "tokenizer" not in problem
    assert put(http, "clean,corrupt\n這是一個很長的中文句子,另一個句子".encode("big5"))["detail"].endswith("as UTF-8.")


def test_a_corpus_in_cp1252_is_taken(http):
    assert http.put("/corpora", params={"name": "a.csv"}, content="text\nun café\n".encode("cp1252")).is_success
