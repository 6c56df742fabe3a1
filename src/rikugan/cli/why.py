"""`rikugan why`"""

from __future__ import annotations

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rikugan.cli.options.common import USUAL, AsJson, Model, load, loads_a_model, say, show
from rikugan.cli.options.inputs import Chat, ImageFile, TemplateOption, Tiles, typed_prompt
from rikugan.cli.options.output import Replace, output_folder
from rikugan.cli.probe import Bos
from rikugan.model.loading.options import LoadOptions

if TYPE_CHECKING:
    from rikugan.methods.why.result import Why

_FILES = ("result.safetensors", "graph.png")


@loads_a_model
def why(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="The text to run. For an image classifier, the image's file.")],
    target: Annotated[
        str | None,
        typer.Option(help="What to explain, with its leading space; a class; or a text to compare an embedding with."),
    ] = None,
    against: Annotated[str | None, typer.Option(help="A rival answer.")] = None,
    position: Annotated[
        int | None,
        typer.Option(help="The token after which the target is predicted. By default the last, or the mask."),
    ] = None,
    prove: Annotated[bool, typer.Option(help="Whether to test the parts by removing them.")] = True,
    names: Annotated[bool, typer.Option(help="Whether to say what each of those parts seems to mean.")] = True,
    chat: Chat = False,
    template_option: TemplateOption = None,
    image: ImageFile = None,
    tiles: Tiles = None,
    bos: Bos = None,
    out: Annotated[Path | None, typer.Option(help="A folder for the result and a figure of its graph.")] = None,
    replace: Replace = False,
    as_json: AsJson = False,
    loading: LoadOptions = USUAL,
) -> None:
    """Print the words, heads and neurons that made the model say its next token, and what it says without them."""
    x = typed_prompt(prompt, chat, template_option, image, tiles)
    with nullcontext() if out is None else output_folder(out, _FILES, replace) as folder:
        found = load(model, loading).why(x, target, against, position, prove, bos=bos)
        if as_json:
            show(found.report().model_dump_json(indent=1))
        else:
            show(_named(found) if names else str(found))
        if folder is not None:
            found.save(folder)
            graph = found.graph()
            (graph.named() if names else graph).plot().savefig(folder / "graph.png", dpi=150)
    if out is not None:
        say(f"Saved result.safetensors and graph.png in {out}.")


def _named(found: Why) -> str:
    from rikugan.methods.why.printing import as_text
    from rikugan.views.why_schema import ScoredPart

    culprits = [ScoredPart(part=part, score=found.score_of(part)) for part in found.culprits]
    return as_text(found.report(), culprits, found.readings(), found.metadata.get("layer_names", ()))
