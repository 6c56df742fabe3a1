"""The limits of numbers, lists and nesting. An input past one is refused before it can take time or memory."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, TypeVar

from rikugan.core.errors import ArgumentError, RikuganError

T = TypeVar("T")

MOST_ITEMS = 2**20
"""In a list of positions, units or token ids."""
MOST_STEPS = 1000
"""Into which an integral, a curve of strengths or a distribution is divided."""
MOST_DEPTH = 64
"""Lists and objects inside one another."""


def bounded(
    items: Iterable[T], what: str, error: type[RikuganError] = ArgumentError, most: int = MOST_ITEMS
) -> list[T]:
    """`items` as a list. A vast range or an endless generator is read no further than the limit."""
    found = list(islice(items, most + 1))
    if len(found) > most:
        raise error(f"There are too many {what}: the limit is {most:,}.")
    return found


def require_shallow(value: Any, what: str, error: type[RikuganError] = ArgumentError) -> None:
    """Refuse what would overflow the stack of whatever walks it, and what holds itself."""
    level = [value]
    for _ in range(MOST_DEPTH + 1):
        holders = {id(item): item for item in level if isinstance(item, dict | list | tuple)}.values()
        if not holders:
            return
        level = [inner for item in holders for inner in (item.values() if isinstance(item, Mapping) else item)]
    raise error(too_deep(what))


def parse_json(text: str | bytes, what: str = "The JSON", **options: Any) -> Any:
    """`json.loads`, which also raises a ValueError for nesting past the limit."""
    try:
        value = json.loads(text, **options)
    except RecursionError:
        raise ArgumentError(too_deep(what)) from None
    require_shallow(value, what)
    return value


def too_deep(what: str) -> str:
    return f"{what} is nested too deeply: the limit is {MOST_DEPTH} levels."
