"""The options with which a command passes variables to a chat template, and starts a corpus's windows."""

from __future__ import annotations

import json
from typing import Annotated, Any

import typer

from rikugan.core.errors import ArgumentError

TemplateOption = Annotated[
    list[str] | None,
    typer.Option(
        "--template-option",
        metavar="NAME=VALUE",
        help="For the chat template, as in enable_thinking=false. A value is JSON or a word. Repeat it for more.",
    ),
]
WindowBos = Annotated[
    bool | None,
    typer.Option("--bos/--no-bos", help="Whether each window starts with BOS. By default those of text and chats do."),
]


def template_options(given: list[str] | None) -> dict[str, Any] | None:
    return dict(map(_named_value, given)) if given else None


def _named_value(option: str) -> tuple[str, Any]:
    name, _, value = (part.strip() for part in option.partition("="))
    if not name.isidentifier() or not value:
        raise ArgumentError(f"--template-option is {option!r:.80}. Give NAME=VALUE, as in enable_thinking=false.")
    if value.lower() in ("true", "false"):  # as text, Python's spelling of false would count as true
        return name, value.lower() == "true"
    try:
        return name, json.loads(value)
    except (ValueError, RecursionError) as error:
        if value.startswith(("[", "{")):
            raise ArgumentError(f"The value of --template-option {name} is not JSON: {error}") from error
        return name, value
