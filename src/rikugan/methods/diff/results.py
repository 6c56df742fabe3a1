"""A diff's result that prints as the facts, notices and table which it carries."""

from __future__ import annotations

from dataclasses import dataclass

from rikugan.core.results.result import ProbeResult
from rikugan.core.text import printable, table


@dataclass(frozen=True, eq=False, repr=False)
class DiffReport(ProbeResult):
    """Made by a diff. It is a `ProbeResult` that prints as a few sentences and a table."""

    _public_name = "DiffReport"

    def __str__(self) -> str:
        summary = self.metadata["summary"]
        notices = (each.text for each in self.description.notices if each.text not in summary["sentences"])
        rows = [table(summary["table"], numbers=summary["numbers"])] if summary["table"][1:] else []
        return printable("\n".join([*summary["sentences"], *(f"Note: {text}" for text in notices), *rows]))


def summary(sentences: list[str], rows: list[list[str]], numbers: tuple[int, ...]) -> dict[str, object]:
    """For a report's metadata. The first row is the header, and `numbers` are the columns that align to the right."""
    return {"summary": {"sentences": sentences, "table": rows, "numbers": list(numbers)}}
