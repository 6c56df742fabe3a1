"""A library call as plain data. Its `repr` is its Python, so running a thing and exporting its script can't differ.

An argument is None, a boolean, a number, text, a slice, a list, tuple or dict of arguments, another `Call`, or a
`Reference` to something that can't be written out. `rikugan.api.evaluation` runs a call.
"""

from __future__ import annotations

import keyword
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from rikugan.core.errors import ArgumentError

ITEM, UNPACK = "[]", "*"
"""The two paths that are not names: `on[key]`, and `*on` inside a list."""
VARIABLES = ("recording", "value", "model")
"""The kinds of reference that Python knows by a variable. It knows the others by the name of a file."""
_PUBLIC_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]*")


@dataclass(frozen=True, repr=False)
class Reference:
    """Something that a call names and doesn't hold. Whoever evaluates the call supplies it, by `kind` and `id`."""

    kind: str
    """Such as "image", "corpus", "index", "recording", "model", or "value" for one too large to print."""
    id: str
    name: str
    """A variable for the kinds in `VARIABLES`, and otherwise a file."""
    made_by: Call | None = None
    """How to make it, for something that the evaluator may hold already. Python shows this in place of the name."""
    value: Any = field(default=None, compare=False)
    """The thing itself, while the process that made the call lasts. JSON leaves it out."""

    def __post_init__(self) -> None:
        if not all(isinstance(part, str) for part in (self.kind, self.id, self.name)):
            raise ArgumentError("A reference's kind, id and name must be text.")
        if not isinstance(self.made_by, Call | None):
            raise ArgumentError("A reference is made by a call, or by nothing.")
        if self.kind in VARIABLES:
            _require_public(self.name)

    def then(self, path: str, /, *args: Any, **kwargs: Any) -> Call:
        """A method of what this names."""
        return Call(path, args, _given(kwargs), self)

    def __repr__(self) -> str:
        return python_of(self)


@dataclass(frozen=True, repr=False)
class Call:
    """`on.path(*args, **kwargs)`. Build one with `call`, and go on from it with `then`."""

    path: str
    """Public names joined by dots. With no `on`, the first is `p` (the Prober) or `rk` (the package)."""
    args: tuple[Any, ...] | None = ()
    """None if the path is only read, and not called."""
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    on: Call | Reference | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.path, str) or not isinstance(self.on, Call | Reference | None):
            raise ArgumentError("A call's path must be text, and it can follow only a call or a reference.")
        if self.path in (ITEM, UNPACK):
            if self.on is None or self.kwargs or len(self.args or ()) != (self.path == ITEM):
                raise ArgumentError(f"{self.path} has the wrong operands.")
            return
        for name in (*self.path.split("."), *self.kwargs):
            _require_public(name)
        if self.on is None and self.path.split(".")[0] not in ("p", "rk"):
            raise ArgumentError(f"A call starts from p or rk, and {self.path!r:.80} doesn't.")
        if self.args is None and self.kwargs:
            raise ArgumentError(f"{self.path} is read and not called, so it takes no arguments.")

    def then(self, path: str, /, *args: Any, **kwargs: Any) -> Call:
        """A method of what this returns. A keyword argument of None is left to its default."""
        return Call(path, args, _given(kwargs), self)

    def references(self) -> list[Reference]:
        """Everything that this call names, each after what it is made from."""
        return list(_references(self))

    def to_json(self) -> dict[str, Any]:
        """Strict JSON, from which `from_json` gives an equal call."""
        return dict(_encoded(self))

    @classmethod
    def from_json(cls, data: Any) -> Call:
        """The inverse of `to_json`. Nothing is run.

        Raises:
            ArgumentError: It is not a call, or it names something private.
        """
        try:
            found = _decoded(data)
        except (TypeError, KeyError, AttributeError, RecursionError) as error:
            raise ArgumentError(f"This is not a call ({type(error).__name__}: {error}).") from None
        if not isinstance(found, cls):
            raise ArgumentError("This is not a call: it has no path.")
        return found

    def __repr__(self) -> str:
        return python_of(self)


def call(path: str, /, *args: Any, **kwargs: Any) -> Call:
    """`call("p.run", "Hi")` is `p.run('Hi')`. A keyword argument of None is left to its default."""
    return Call(path, args, _given(kwargs))


def attribute(on: Call | Reference, path: str) -> Call:
    return Call(path, None, on=on)


def item(on: Call | Reference, key: Any) -> Call:
    return Call(ITEM, (key,), on=on)


def unpacked(on: Call | Reference) -> Call:
    """For a list: every item of `on`."""
    return Call(UNPACK, None, on=on)


def python_of(value: Any, variable: Callable[[Reference], str | None] = lambda _: None) -> str:
    """Python source. Text is written by `repr`, so it stays text. `variable` may rename a reference."""

    def written(x: Any) -> str:
        if isinstance(x, Reference):
            own = x.name if x.kind in VARIABLES else repr(x.name)
            return variable(x) or (own if x.made_by is None else written(x.made_by))
        if isinstance(x, Call):
            return of_call(x)
        if isinstance(x, list):
            if len(x) > 1 and isinstance(x[0], Call):
                return "[\n" + "".join(f"    {written(each)},\n" for each in x) + "]"
            return f"[{', '.join(map(written, x))}]"
        if isinstance(x, tuple):
            return f"({written(x[0])},)" if len(x) == 1 else f"({', '.join(map(written, x))})"
        if isinstance(x, dict):
            return f"{{{', '.join(f'{written(key)}: {written(each)}' for key, each in x.items())}}}"
        if isinstance(x, slice):
            return f"slice{written((x.start, x.stop) if x.step is None else (x.start, x.stop, x.step))}"
        return f"float({str(x)!r})" if _is_nonfinite(x) else repr(_scalar(x))

    def of_call(x: Call) -> str:
        if x.path == UNPACK:
            return f"*{written(x.on)}"
        if x.path == ITEM and x.args:
            (key,) = x.args
            if isinstance(key, slice) and key.step is None:
                return (
                    f"{written(x.on)}[{':'.join('' if end is None else written(end) for end in (key.start, key.stop))}]"
                )
            return f"{written(x.on)}[{written(key)}]"
        name = x.path if x.on is None else f"{written(x.on)}.{x.path}"
        if x.args is None:
            return name
        return f"{name}({', '.join([*map(written, x.args), *(f'{k}={written(v)}' for k, v in x.kwargs.items())])})"

    return written(value)


def _given(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if value is not None}


def _require_public(name: Any) -> None:
    if not isinstance(name, str) or not _PUBLIC_NAME.fullmatch(name) or keyword.iskeyword(name):
        raise ArgumentError(f"A call may use only the library's public names, and {name!r:.80} is not one.")


def _is_nonfinite(x: Any) -> bool:
    return isinstance(x, float) and not math.isfinite(x)


def _scalar(x: Any) -> Any:
    """As its built-in type, since a subclass such as NumPy's float or an enum has a `repr` of its own."""
    if x is None or isinstance(x, bool):
        return x
    if isinstance(x, str):
        return str.__str__(x)
    if isinstance(x, int | float):
        return int(x) if isinstance(x, int) else float(x)
    raise ArgumentError(f"A call holds only plain data, and a {type(x).__name__} is not. Name it with a Reference.")


def _references(x: Any) -> Iterator[Reference]:
    if isinstance(x, Reference):
        yield from _references(x.made_by)
        yield x
    elif isinstance(x, Call):
        yield from _references([x.on, x.args, *x.kwargs.values()])
    elif isinstance(x, list | tuple | dict):
        for each in x.values() if isinstance(x, dict) else x:
            yield from _references(each)


def _encoded(x: Any) -> Any:
    """Every JSON object is tagged by a key, so a user's dict can never be taken for a call."""
    if isinstance(x, Call):
        args = None if x.args is None else _encoded(list(x.args))
        kwargs = {name: _encoded(each) for name, each in x.kwargs.items()}
        return {"path": x.path, "args": args, "kwargs": kwargs, "on": _encoded(x.on)}
    if isinstance(x, Reference):
        return {"reference": x.kind, "id": x.id, "name": x.name, "made_by": _encoded(x.made_by)}
    if isinstance(x, list):
        return [_encoded(each) for each in x]
    if isinstance(x, tuple):
        return {"tuple": _encoded(list(x))}
    if isinstance(x, dict):
        return {"dict": [[_encoded(key), _encoded(each)] for key, each in x.items()]}
    if isinstance(x, slice):
        return {"slice": _encoded([x.start, x.stop, x.step])}
    return {"float": str(x)} if _is_nonfinite(x) else _scalar(x)


def _decoded(x: Any) -> Any:
    match x:
        case {"path": path, "args": list() | None as args, "kwargs": kwargs, "on": on}:
            named = {name: _decoded(each) for name, each in kwargs.items()}
            return Call(path, None if args is None else tuple(_decoded(args)), named, _decoded(on))
        case {"reference": kind, "id": key, "name": name, "made_by": made_by}:
            return Reference(kind, key, name, _decoded(made_by))
        case {"tuple": list() as items}:
            return tuple(_decoded(items))
        case {"dict": list() as pairs} if all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            return dict(_decoded(pairs))
        case {"slice": [start, stop, step]}:
            return slice(*_decoded([start, stop, step]))
        case {"float": "inf" | "-inf" | "nan" as text}:
            return float(text)
        case list():
            return [_decoded(each) for each in x]
        case dict():
            raise ArgumentError(f"This is not a call: it holds an object with the keys {list(x)!r:.120}.")
    return _scalar(x)


PROBER = Call("p", None)
"""The Prober itself, as an argument."""
