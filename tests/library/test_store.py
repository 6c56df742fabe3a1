"""The store's budget, and what two processes may do to one store."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import rikugan as rk
from rikugan.store.artifacts import CORPORA, IMAGES, INDEXES, LENSES, RECORDINGS, RESULTS, TABS, Store

KB = bytes(1000)


def kept(store, kind=RESULTS):
    return "".join(path.stem for path in store.paths(kind))


def test_the_least_recently_used_goes_and_what_the_user_made_never_does():
    store, own = Store(3000), (LENSES, INDEXES, CORPORA, IMAGES, TABS)
    for kind in own:
        store.put_bytes(kind, "x", KB * 5)
    for key in "abc":
        store.put_bytes(RESULTS, key, KB)
    assert Store().find(RESULTS, "a")
    store.put_bytes(RECORDINGS, "d", KB)
    assert (kept(store), kept(store, RECORDINGS)) == ("ac", "d")
    assert Store(0).make_room(0)
    assert kept(store) == ""
    assert [kept(store, kind) for kind in own] == ["x"] * 5


def test_what_is_pinned_stays_until_the_pin_ends_whoever_evicts():
    store = Store(3000)
    store.pin("tab", [(RESULTS, "a"), (RESULTS, "b")], 1000)
    for key in "abcd":
        store.put_bytes(RESULTS, key, KB)
    assert kept(store) == "abd"
    assert not store.make_room(1001)
    assert kept(store) == "abd"  # nothing goes for what can't fit anyway
    assert not Store(0).make_room(0, for_key="e")
    assert kept(store) == "ab"
    store.pin("tab", [(RESULTS, "a")], -1)
    assert Store(0).make_room(0)
    assert kept(store) == ""


def test_a_failed_write_leaves_the_earlier_artifact():
    store = Store()
    store.put_json(RESULTS, "a", 1)

    def fail():
        with store.writing(RESULTS, "a") as draft:
            draft.write_text("2")
            raise OSError(28, "No space left on device")

    with pytest.raises(rk.FileError, match="No space"):
        fail()
    assert store.get_json(RESULTS, "a") == 1
    assert len(list(store.folder(RESULTS).iterdir())) == 1


def test_two_stores_in_one_folder_never_give_a_torn_or_a_strangers_artifact():
    def write(number):
        store = Store(50_000)
        for turn in range(10):
            store.put_json(RESULTS, "same", [number] * 2000)
            store.put_bytes(RESULTS, f"{number}-{turn}", KB * 5)
            assert len(set(Store().get_json(RESULTS, "same") or [0])) == 1

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write, range(3)))
    first, second = Store(), Store()
    first.put_json(RESULTS, "a", 1)
    second.put_json(RESULTS, "a", 1)
    assert first.get_json(RESULTS, "a") == 1
    second.put_json(RESULTS, "a", 2)
    assert (first.get_json(RESULTS, "a"), second.get_json(RESULTS, "a")) == (None, 2)


@pytest.mark.parametrize("key", ["", "../a", "a/b", ".hidden", "a\\b", "a\0", "a" * 300])
def test_an_id_cant_leave_its_folder(key):
    assert Store().find(IMAGES, key) is None
    with pytest.raises(rk.ArgumentError, match="can't be an id"):
        Store().put_bytes(IMAGES, key, KB)
