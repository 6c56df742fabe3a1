"""A scan as the page reads it: a summary, some windows at a time, and the worst contexts of a token."""

from __future__ import annotations

from typing import Any

from rikugan.core.errors import ArgumentError, index_in
from rikugan.core.results.result import ProbeResult
from rikugan.model.binding.binding import Binding
from rikugan.server.diff.messages import ScanContext, ScanSummary, ScanWindow
from rikugan.server.diff.results import StoredDiff
from rikugan.views.why_schema import TokenChance

_TOKENS_A_PAGE = 2048
_MOST_CONTEXTS = 16
_LEAST_SHARE = 0.1
"""Of a token's worst KL. Below it, a context shows nothing of the habit."""


def summary_of(scan: ProbeResult) -> ScanSummary:
    facts, (n_windows, width) = scan.metadata, scan["kl"].shape
    return ScanSummary(
        **{name: facts[name] for name in ("corpus", "n_tokens", "mean_kl", "triggers")},
        n_windows=n_windows,
        windows_a_page=max(1, _TOKENS_A_PAGE // width),
        most_kl=float(scan["kl"].nan_to_num().max()),
        notices=[notice.text for notice in scan.description.notices],
    )


def labels_of(scan: ProbeResult, binding: Binding) -> dict[int, str]:
    ids = {token for name in ("token_id", "base_choice", "tuned_choice") for token in scan[name].unique().tolist()}
    return {token: binding.vocabulary.label(token) for token in ids if token >= 0}


def page_of(stored: StoredDiff, page: int) -> list[ScanWindow]:
    summary = _summary(stored)
    first = index_in(page, -(-summary.n_windows // summary.windows_a_page), "page") * summary.windows_a_page
    return [_window(stored, n) for n in range(first, min(summary.n_windows, first + summary.windows_a_page))]


def contexts_of(stored: StoredDiff, token: int) -> list[ScanContext]:
    """The worst first. Those that read the same are listed once."""
    _summary(stored)
    ids, kl = stored.result["token_id"], stored.result["kl"]
    sizes, order = kl[ids == token].sort(descending=True, stable=True)
    found: dict[tuple[int, ...], ScanContext] = {}
    for (window, position), size in zip((ids == token).nonzero()[order].tolist(), sizes.tolist(), strict=True):
        if len(found) == _MOST_CONTEXTS or size < _LEAST_SHARE * sizes[0]:
            break
        read = ids[window, : position + 1].tolist()
        found.setdefault(tuple(read), ScanContext(window=window, ids=read, tokens=[*map(stored.label, read)], kl=size))
    return list(found.values())


def _summary(stored: StoredDiff) -> ScanSummary:
    if (summary := stored.found.scan) is None:
        raise ArgumentError("That job is no scan.")
    return summary


def _window(stored: StoredDiff, number: int) -> ScanWindow:
    real = stored.result["token_id"][number] >= 0

    def row(name: str) -> list[Any]:
        return stored.result[name][number][real].tolist()

    def choices(side: str) -> list[TokenChance]:
        said = zip(row(f"{side}_choice"), row(f"{side}_prob"), strict=True)
        return [TokenChance(id=token, token=stored.label(token), prob=prob) for token, prob in said]

    tokens = [*map(stored.label, ids := row("token_id"))]
    return ScanWindow(number=number, ids=ids, tokens=tokens, kl=row("kl"), base=choices("base"), tuned=choices("tuned"))
