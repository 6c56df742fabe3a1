"""Two saves of one investigation never both succeed with one of them lost."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import rikugan as rk


def save(http, who, **query):
    return http.put("/investigations/work", params=query, json={"recordings": [], "page": {"who": who}})


def kept(http):
    return http.post("/investigations/work/open").json()["page"]["who"]


@pytest.mark.parametrize("replace", [False, True])
def test_of_two_saves_at_once_one_is_refused(http, monkeypatch, replace):
    write, writing, go_on = rk.Investigation.save, threading.Event(), threading.Event()

    def slowly(*arguments, **options):
        if not writing.is_set():
            writing.set()
            go_on.wait(60)
        write(*arguments, **options)

    monkeypatch.setattr(rk.Investigation, "save", slowly)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(save, http, "first", replace=replace)
        writing.wait(60)
        second = save(http, "second", replace=replace)
        go_on.set()
    assert (first.result().status_code, second.status_code, kept(http)) == (200, 400, "first")


def test_a_save_goes_over_only_the_version_that_it_names(http):
    seen = save(http, "original").json()["modified"]
    assert save(http, "first", over=seen).status_code == 200
    assert "saved from elsewhere" in save(http, "second", over=seen).json()["detail"]
    assert kept(http) == "first"
    assert (save(http, "second", replace=True).status_code, kept(http)) == (200, "second")
