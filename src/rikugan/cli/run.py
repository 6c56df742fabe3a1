"""`rikugan run`"""

from __future__ import annotations

import json
import math
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rikugan.cli.options.common import USUAL, AsJson, Model, load, loads_a_model, say, show
from rikugan.cli.options.inputs import Chat, ImageFile, TemplateOption, Tiles, typed_prompt
from rikugan.cli.options.output import Replace, output_file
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
    chat: Chat = False,
    template_option: TemplateOption = None,
    image: ImageFile = None,
    tiles: Tiles = None,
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
    x = typed_prompt(prompt, chat, template_option, image, tiles)
    with nullcontext() if out is None else output_file(out, replace) as file:
        from rikugan.recording import saving

        prober = load(model, loading)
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
    shape, tokens = recording.shape, list(map(visible, recording.tokens))

    def likeliest(title: str, position: int) -> list[str]:
        return [title, *(f"  {found.prob:7.2%}  {visible(found.token)}" for found in recording.predictions(position))]

    match shape.traits.output:
        case "class":
            lines = [f"{found.prob:7.2%}  {found.token}" for found in recording.predictions()]
        case "embedding":
            vector = recording.embedding
            lines = [f"An embedding of {len(vector)} numbers, of length {vector.norm():.4g}. --json prints them."]
        case "token_class":
            best = (recording.predictions(position, 1)[0] for position in range(len(tokens)))
            lines = [f"{found.prob:7.2%}  {found.token}  {token}" for found, token in zip(best, tokens, strict=True)]
        case "token":
            masks = [position for position, token in enumerate(recording.token_ids) if token == shape.mask_id]
            filled = [line for position in masks for line in likeliest(f"Token {position}:", position)]
            lines = [" | ".join(tokens), *(filled or ["There is no mask to fill."])]
        case _:
            lines = [" | ".join(tokens), *likeliest("Next token:", -1)]
    return "\n".join(lines)


def _as_json(recording: Recording) -> dict[str, Any]:
    def number(value: Any) -> Any:
        return None if isinstance(value, float) and not math.isfinite(value) else value

    embeds = recording.shape.traits.output == "embedding"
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
        **({"embedding": [*map(number, recording.embedding.tolist())]} if embeds else {}),
    }
