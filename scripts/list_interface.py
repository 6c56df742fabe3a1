"""List what programs may rely on, a fact to a line. Lines are only ever added, and a test fails when one is untrue."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from typer.main import get_command

import rikugan as rk
from rikugan.cli import app as command_line
from rikugan.server.app import create_app
from rikugan.server.messages import ClientMessage
from rikugan.server.settings import Settings

ROOT = Path(__file__).resolve().parent.parent
TARGET = ROOT / "tests" / "data" / "interface.txt"


def facts() -> set[str]:
    socket = TypeAdapter(ClientMessage).json_schema()["$defs"]
    rest = create_app(Settings(), lambda _: None).openapi()
    return {
        *_library(),
        *_command("rikugan", get_command(command_line)),
        *_routes(rest["paths"]),
        *_fields(socket | rest["components"]["schemas"]),
    }


def released() -> set[str]:
    return set(TARGET.read_text("utf-8").splitlines())


def _library() -> Iterator[str]:
    """The names in `rk` and the classes that they return, with the members that the manual names."""
    waiting, seen = [getattr(rk, name) for name in rk.__all__ if name != "__version__"], set()
    yield from (f"rk.{name}" for name in rk.__all__)
    while waiting:
        if (owner := waiting.pop()) in seen:
            continue
        seen.add(owner)
        for name, function in _members(owner):
            yield name
            if function is not None:
                yield from _arguments(name, function)
                waiting += _returned(function)


@cache
def _in_the_manual() -> set[str]:
    pages = (page.read_text("utf-8") for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    code = (found[0] for page in pages for found in re.finditer(r"```python.*?```|(?<!`)`[^`\n]+`", page, re.DOTALL))
    return {word for piece in code for word in re.findall(r"[.`]([A-Za-z]\w*)", piece)}


def _members(owner: Any) -> Iterator[tuple[str, Any]]:
    if not inspect.isclass(owner):
        yield f"rk.{owner.__name__}", owner
        return
    if owner.__name__ in rk.__all__ and not issubclass(owner, BaseException):
        yield f"rk.{owner.__name__}", owner.__init__
    ours = [base for base in reversed(owner.__mro__) if base.__module__.startswith("rikugan.")]
    members = {name: x for base in ours for name, x in (inspect.get_annotations(base) | vars(base)).items()}
    for name, member in members.items():
        if name in _in_the_manual():
            getter = member.func if isinstance(member, cached_property) else getattr(member, "fget", member)
            function = getattr(getter, "__func__", getter)
            yield f"{owner.__name__}.{name}", function if inspect.isfunction(function) else None


def _arguments(name: str, function: Any) -> Iterator[str]:
    given = [each for each in inspect.signature(function).parameters.values() if each.name not in ("self", "cls")]
    named = [each for each in given if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    for place, each in enumerate(named):
        default = f"={each.default!r}" if isinstance(each.default, int | float | str) else ""
        yield f"{name}({'*' if each.kind == each.KEYWORD_ONLY else place}: {each.name}{default})"
    if named:
        yield f"{name} needs {sum(each.default is each.empty for each in named)}"


def _returned(function: Any) -> list[type]:
    names = re.findall(r"\w+", str(inspect.get_annotations(function).get("return")))
    found = (vars(sys.modules[function.__module__]).get(name) for name in names)
    return [kind for kind in found if inspect.isclass(kind) and kind.__module__.startswith("rikugan.")]


def _command(name: str, command: Any) -> Iterator[str]:
    yield name
    yield from (f"{name} {flag}" for each in command.params for flag in (*each.opts, *each.secondary_opts))
    for word, below in getattr(command, "commands", {}).items():
        yield from _command(f"{name} {word}", below)


def _routes(paths: dict[str, Any]) -> Iterator[str]:
    for path, methods in paths.items():
        for method, operation in methods.items():
            yield (route := f"{method.upper()} {path}")
            yield from (f"{route} ?{each['name']}" for each in operation.get("parameters", ()) if each["in"] == "query")


def _fields(schemas: dict[str, Any]) -> Iterator[str]:
    return (f"JSON {name}.{field}" for name, schema in schemas.items() for field in schema.get("properties", ()))


if __name__ == "__main__":
    TARGET.write_text("".join(f"{line}\n" for line in sorted(released() | facts())), "utf-8")
