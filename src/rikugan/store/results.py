"""Results in the store, by the id of the job that made them."""

from __future__ import annotations

from pathlib import Path

from rikugan.core.results.result import ProbeResult
from rikugan.store.artifacts import RESULTS, Store


def write_result(result: ProbeResult, file: Path) -> None:
    """As one file, in a folder that nobody else writes to."""
    result.save(folder := file.with_name(".result"))
    (folder / "result.safetensors").replace(file)


def put_result(store: Store, key: str, result: ProbeResult) -> None:
    with store.writing(RESULTS, key) as draft:
        write_result(result, draft)


def get_result(store: Store, key: str) -> ProbeResult | None:
    path = store.find(RESULTS, key)
    return None if path is None else ProbeResult.load(path)
