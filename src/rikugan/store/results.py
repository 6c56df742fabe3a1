"""Results in the store, by the id of the job that made them."""

from __future__ import annotations

from rikugan.core.results.result import ProbeResult
from rikugan.store.artifacts import RESULTS, Store


def put_result(store: Store, key: str, result: ProbeResult) -> None:
    with store.writing(RESULTS, key) as draft:
        result.save(folder := draft.with_name(".result"))
        (folder / "result.safetensors").replace(draft)


def get_result(store: Store, key: str) -> ProbeResult | None:
    path = store.find(RESULTS, key)
    return None if path is None else ProbeResult.load(path)
