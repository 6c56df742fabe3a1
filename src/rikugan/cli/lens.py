"""`rikugan lens`"""

from __future__ import annotations

import time
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rikugan.cli.options.common import USUAL, Cluster, Model, layer_list, load, loads_a_model, say, show
from rikugan.cli.options.inputs import USUAL_READING, CorpusOptions, reads_a_corpus
from rikugan.cli.options.output import Replace, output_file
from rikugan.core.files import make_folder, require_writable
from rikugan.model.loading.options import LoadOptions

if TYPE_CHECKING:
    from rikugan.methods.lenses.fitted import FittedLens

app = typer.Typer(help="Fit, merge and fetch lenses.", no_args_is_help=True)


class LensKind(StrEnum):
    jacobian = "jacobian"
    tuned = "tuned"


@app.command()
@loads_a_model
@reads_a_corpus
def fit(
    model: Model,
    corpus: Annotated[
        list[str] | None,
        typer.Argument(help="Files, folders or hf:owner/dataset. By default, text that the model samples itself."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The lens file, written after every prompt. By default where Chat finds it.")
    ] = None,
    lens: Annotated[LensKind, typer.Option(help="Which lens to fit.")] = LensKind.jacobian,
    layers: Annotated[str | None, typer.Option(help="Such as 4,7,10, or all. By default Chat's nine depths.")] = None,
    prompts: Annotated[
        int | None, typer.Option(min=1, help="Stop after this many. By default the whole corpus, or 16 sampled ones.")
    ] = None,
    window: Annotated[int | None, typer.Option(min=2, help="The most tokens in a prompt. By default 128.")] = None,
    seed: Annotated[int, typer.Option(help="For sampled text.")] = 0,
    cluster: Cluster = None,
    reading: CorpusOptions = USUAL_READING,
    loading: LoadOptions = USUAL,
) -> None:
    """Fit a lens. Stop it at any time: the file is usable after every prompt, and the same command resumes."""
    chosen = layer_list(layers)
    from rikugan.core.progress import reporting
    from rikugan.core.tensorfile import file_kind
    from rikugan.data.sampled import SampledCorpus
    from rikugan.methods.lenses import fitted, locations

    if out is not None:
        require_writable(out, file_kind("lens"))
    if corpus:
        texts = reading.corpus(corpus, window, prompts)
    else:
        texts = SampledCorpus(prompts or fitted.SAMPLED_PROMPTS, window, seed)
        say(f"No corpus was given, so this uses {texts.description}.")
    prober = load(model, loading)
    shape = prober.shape
    if out is None:
        out = locations.own_file(lens.value, shape)
        make_folder(out.parent)
    if layers is None:
        chosen = list(fitted.FittedLens.nine_layers(shape))
    made: FittedLens = getattr(prober.lens, lens.value)(chosen)
    say(f"Resuming {out}." if out.expanduser().exists() else f"Writing {out} after every prompt.")
    started = time.monotonic()
    with reporting(True, "Prompts") as report:
        for _ in made.fitting(texts, checkpoint=out, progress=report, cluster=cluster):
            show(f"Prompt {made.n_prompts} after {time.monotonic() - started:.0f} s: {made.convergence}")
    show(f"{out}: a {lens.value} lens of {made.n_prompts} prompts, at layers {', '.join(map(str, made.layers))}.")


@app.command()
@loads_a_model
def merge(
    model: Model,
    lenses: Annotated[list[Path], typer.Argument(help="Jacobian lenses, ours or in the reference format.")],
    out: Annotated[Path, typer.Option(help="The result. A name that ends in .pt gets the reference format.")],
    half: Annotated[bool, typer.Option("--half", help="Round to float16, which halves the file.")] = False,
    replace: Replace = False,
    loading: LoadOptions = USUAL,
) -> None:
    """Average Jacobian lenses by their numbers of prompts. With one lens, this converts it."""
    with output_file(out, replace) as file:
        prober = load(model, loading)
        first, *others = (prober.lens.jacobian().load(path) for path in lenses)
        merged = first.merge(*others) if others else first
        if out.suffix == ".pt":
            merged.export(file)
        else:
            merged.save(file, half=half)
    show(f"{out}: {merged.n_prompts or 'an unknown number of'} prompts.")


@app.command()
def fetch(model: Annotated[str, typer.Argument(help="The model's hub id or short name.")]) -> None:
    """Download a model's published Jacobian lens, so that Chat and `load()` find it."""
    from rikugan.methods.lenses import locations

    show(str(locations.download(model)))
