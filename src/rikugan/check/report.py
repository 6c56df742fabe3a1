"""The outcome of the self-check."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class CheckRow:
    name: str
    ok: bool
    error: float | None
    """The worst relative error over positions and layers; None if the test couldn't measure one."""
    tolerance: float
    detail: str = ""


@dataclass(frozen=True, repr=False)
class CheckReport:
    """Made by `p.check`. It iterates over its rows, and is true if every test passed."""

    model: str
    dtype: str
    rows: tuple[CheckRow, ...]

    @property
    def ok(self) -> bool:
        """Whether every test passed."""
        return all(row.ok for row in self.rows)

    @property
    def failed(self) -> list[CheckRow]:
        return [row for row in self.rows if not row.ok]

    def __bool__(self) -> bool:
        return self.ok

    def __iter__(self) -> Iterator[CheckRow]:
        return iter(self.rows)

    def to_dict(self) -> dict[str, Any]:
        """Turn the report into plain JSON.

        Returns:
            "ok", "model", "dtype", and "rows": each test's name, error, tolerance and outcome.

        Example:
            >>> p.check().to_dict()["rows"]
        """
        return {"ok": self.ok, **asdict(self)}

    def __repr__(self) -> str:
        width = max(len(row.name) for row in self.rows)
        lines = [f"{self.model} in {self.dtype}: {'passed' if self.ok else 'FAILED'}"]
        for row in self.rows:
            measured = "" if row.error is None else f"error {row.error:.1e} (limit {row.tolerance:.0e})  "
            lines.append(f"  {'ok  ' if row.ok else 'FAIL'}  {row.name:<{width}}  {measured}{row.detail}".rstrip())
        return "\n".join(lines)
