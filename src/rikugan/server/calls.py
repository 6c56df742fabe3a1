"""A library call as data. The server runs it, and `export python` prints it, so the two can't differ."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import rikugan as rk
from rikugan.server.common_messages import Attachment


@dataclass(frozen=True)
class Call:
    path: str
    """Attributes of `on`, or else starting with "p" or "rk"."""
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    on: Call | None = None

    def then(self, path: str, *args: Any, **kwargs: Any) -> Call:
        return Call(path, args, _given(kwargs), self)

    def evaluate(self, prober: Any, images: Any, **more: Any) -> Any:
        """`images` has the bytes of attachments. `more` goes to the outermost call alone."""

        def value(item: Any) -> Any:
            if isinstance(item, Call):
                return item.evaluate(prober, images)
            if isinstance(item, Attachment):
                return images.get(item)
            return list(map(value, item)) if isinstance(item, list) else item

        names = self.path.split(".")
        root = {"p": prober, "rk": rk}[names.pop(0)] if self.on is None else value(self.on)
        function = reduce(getattr, names, root)
        return function(*map(value, self.args), **{name: value(item) for name, item in self.kwargs.items()}, **more)

    def __repr__(self) -> str:
        return f"{'' if self.on is None else f'{self.on!r}.'}{self.path}({arguments(*self.args, **self.kwargs)})"


def call(path: str, *args: Any, **kwargs: Any) -> Call:
    """An argument of None is left to its default."""
    return Call(path, args, _given(kwargs))


def _given(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if value is not None}


def arguments(*positional: Any, **named: Any) -> str:
    return ", ".join([*map(literal, positional), *(f"{key}={literal(value)}" for key, value in _given(named).items())])


def literal(value: Any) -> str:
    """Python source. Text is written by `repr`, so it stays text; an image by the name of its file."""
    if isinstance(value, Attachment):
        return repr(value.name)
    if isinstance(value, list | tuple):
        items = list(map(literal, value))
        one_a_line = len(items) > 1 and isinstance(value[0], Call)
        return "[\n" + "".join(f"    {item},\n" for item in items) + "]" if one_a_line else f"[{', '.join(items)}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key!r}: {literal(item)}' for key, item in value.items())}}}"
    return f"float({str(value)!r})" if isinstance(value, float) and not math.isfinite(value) else repr(value)
