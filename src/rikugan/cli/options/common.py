"""What the commands share: groups of options, such as those for loading a model, and safe printing."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rikugan.core.errors import ArgumentError
from rikugan.core.text import printable
from rikugan.model.loading.options import LoadOptions
from rikugan.server.settings import TOKEN_VARIABLE

if TYPE_CHECKING:
    from rikugan.api import Prober

Model = Annotated[str, typer.Argument(help="A hub id, a short name such as gpt2, or a folder; also of an adapter.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int | None, typer.Option(help="By default the first free one from 8080; 0 takes any.")]
NoBrowser = Annotated[bool, typer.Option("--no-browser", help="Don't open the page.")]
Token = Annotated[
    str | None, typer.Option(envvar=TOKEN_VARIABLE, help="What every client must send. By default one is made for you.")
]
Encoding = Annotated[str | None, typer.Option(help="For files that are neither Unicode nor cp1252, such as cp1251.")]
Cluster = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="Run on the workers of this Dask scheduler, as in tcp://host:8786."),
]
USUAL = LoadOptions()
_LOAD_OPTIONS = {
    "device": Annotated[str | None, typer.Option(help="cpu, cuda, cuda:N or mps. By default the best there is.")],
    "dtype": Annotated[str | None, typer.Option(help="float32, bfloat16 or float16. By default float32 if it fits.")],
    "revision": Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")],
    "trust_remote_code": Annotated[
        bool, typer.Option("--trust-remote-code", help="Run Python code that comes with the model.")
    ],
    "device_map": Annotated[
        str | None, typer.Option(help="'auto' spreads a large model over every GPU, then the CPU and the disk.")
    ],
    "offload_folder": Annotated[
        Path | None, typer.Option(help="Where --device-map puts the weights that don't fit in memory.")
    ],
    "task": Annotated[
        str | None, typer.Option(help="An encoder's head: fill-mask, classify-text, classify-tokens or embed.")
    ],
    "base": Annotated[str | None, typer.Option(help="An adapter's base model, in place of the one that it names.")],
    "quantize": Annotated[str | None, typer.Option(help="Quantise while loading, by bitsandbytes: nf4, fp4 or int8.")],
    "dequantize": Annotated[
        bool, typer.Option("--dequantize", help="Unpack MXFP4 or FP8 weights, whose kernels pass no gradients.")
    ],
    "zero_shot": Annotated[
        list[str] | None,
        typer.Option(metavar="LABELS", help="Make CLIP or SigLIP a classifier of these, as in 'a cat, a dog'."),
    ],
}


Command = Callable[..., None]


def option_group(argument: str, defaults: Any, options: Mapping[str, Any]) -> Callable[[Command], Command]:
    """A decorator that gives a command some options, which reach it as one `argument`: `defaults` with their values."""

    def decorate(command: Command) -> Command:
        @wraps(command)
        def with_options(**given: Any) -> None:
            group = replace(defaults, **{name: given.pop(name) for name in options})
            command(**given, **{argument: group})

        own = [each for name, each in inspect.signature(command, eval_str=True).parameters.items() if name != argument]
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=getattr(defaults, name), annotation=kind)
            for name, kind in options.items()
        ]
        with_options.__annotations__ = {each.name: each.annotation for each in (*own, *added)}
        with_options.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        return with_options

    return decorate


loads_a_model = option_group("loading", USUAL, _LOAD_OPTIONS)


def load(model: str, loading: LoadOptions) -> Prober:
    from rikugan import api

    return api.load(model, **loading.source, **loading.placement, zero_shot=loading.labels)


def show(text: str) -> None:
    """A result. Whatever a prompt or a model wrote stays text, in any terminal encoding."""
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def say(text: str) -> None:
    """A message about the work, kept out of the result."""
    print(printable(text), file=sys.stderr, flush=True)


def number_list(text: str | None, option: str, also: str = "") -> list[int] | None:
    if text is None:
        return None
    with suppress(ValueError):
        if numbers := [int(part) for part in text.replace(",", " ").split()]:
            return numbers
    raise ArgumentError(f"{option} is {text!r}. Give numbers with commas, such as 4,7,10{also}.")


def layer_list(text: str | None) -> list[int] | None:
    return None if text == "all" else number_list(text, "--layers", ", or all")
