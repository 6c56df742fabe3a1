"""`rikugan run`"""

from __future__ import annotations

import json
import math
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rikugan.cli.common import USUAL, AsJson, Model, load, loads_a_model, say, show
from rikugan.cli.inputs import TemplateOption, template_options
from rikugan.cli.output import Replace, output_file
from rikugan.core.errors import ArgumentError
from rikugan.core.files import size_text
from rikugan.core.text import visible
from rikugan.model.loading.options import LoadOptions

if TYPE_CHECKING:
    from rikugan.recording.recording import Recording


@loads_a_model
def run(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="The text to run. For an image classifier, the image's file.")],
    max_tokens: Annotated[
        int | None, typer.Option("--max-tokens", "--max_tokens", min=1, help="Generate up to this many tokens.")
    ] = None,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.0,
    seed: Annotated[int, typer.Option(help="For sampling.")] = 0,
    chat: Annotated[
        bool, typer.Option("--chat", help="Send the prompt as a user's turn, through the chat template.")
    ] = False,
    template_option: TemplateOption = None,
    image: Annotated[Path | None, typer.Option(help="An image, for a vision-language model.")] = None,
    tiles: Annotated[
        bool | None, typer.Option(help="Whether to cut the image into tiles. By default as the model does.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Save the recording to this file.")] = None,
    lean: Annotated[
        bool | None,
        typer.Option(
            "--lean/--full",
            help="Whether to record and save only the stream and the cache. By default, if more wouldn't fit.",
        ),
    ] = None,
    replace: Replace = False,
    as_json: AsJson = False,
    loading: LoadOptions = USUAL,
) -> None:
    """Run a prompt and print what the model predicts, or what it writes."""
    if temperature and max_tokens is None:
        raise ArgumentError("--temperature is for generating. Add --max-tokens N.")
    if tiles is not None and image is None:
        raise ArgumentError("--tiles and --no-tiles are for a vision-language model's image. Add --image FILE.")
    if template_option and not chat and image is None:
        raise ArgumentError("--template-option is for a prompt that goes through the chat template. Add --chat.")
    options = template_options(template_option)
    with nullcontext() if out is None else output_file(out, replace) as file:
        from rikugan.model.inputs.prompts import Prompt
        from rikugan.recording import saving

        prober = load(model, loading)
        x: Any = [{"role": "user", "content": prompt}] if chat else prompt
        x = x if image is None and not chat else Prompt(x, image, tiles=tiles, template_options=options)
        sampling = (max_tokens or 1, temperature, seed)
        recording: Any = prober.run(x, lean=lean) if max_tokens is None else prober.generate(x, *sampling, lean=lean)
        reply = {"reply": prober.reply(recording)} if chat and max_tokens else {}
        show(json.dumps(_as_json(recording) | reply, indent=1) if as_json else _as_text(recording))
        if file is not None:
            plan = saving.plan([recording], lean, file)
            if recording.lean:
                say(plan.message + ("" if plan.reason is None else " --full records and saves it whole."))
            recording.save(file, lean=not plan.opens_whole)
            say(f"Saved {out} ({size_text(file.path.stat().st_size)}).")


def _as_text(recording: Recording) -> str:
    if recording.stop_reason is not None:
        return recording.text
    if recording.shape.task == "classify":
        return "\n".join(f"{found.prob:7.2%}  {found.token}" for found in recording.predictions())
    rows = (f"  {found.prob:7.2%}  {visible(found.token)}" for found in recording.predictions())
    return "\n".join([" | ".join(map(visible, recording.tokens)), "Next token:", *rows])


def _as_json(recording: Recording) -> dict[str, Any]:
    def number(value: Any) -> Any:
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return {
        "model": recording.shape.name,
        "revision": recording.shape.revision,
        "dtype": recording.shape.dtype,
        **{
            name: getattr(recording, name)
            for name in ("text", "continuation", "tokens", "token_ids", "prompt_length", "n_frames", "stop_reason")
        },
        "predictions": [
            {name: number(value) for name, value in found._asdict().items()} for found in recording.predictions()
        ],
    }
