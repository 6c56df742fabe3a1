"""`rikugan prune`"""

from __future__ import annotations

import json
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from rikugan.cli.common import USUAL, AsJson, Cluster, Model, load, loads_a_model, number_list, say, show
from rikugan.cli.inputs import USUAL_READING, CorpusOptions, reads_a_corpus
from rikugan.core.errors import ArgumentError
from rikugan.core.files import locked
from rikugan.core.text import table
from rikugan.model.loading.options import LoadOptions

_SEARCH_WINDOWS = 4


@loads_a_model
@reads_a_corpus
def prune(
    model: Model,
    corpus: Annotated[
        list[str] | None,
        typer.Option(help="Text to choose and heal on; may be repeated. By default the model samples some."),
    ] = None,
    remove: Annotated[int | None, typer.Option(min=1, help="Search for this many layers to drop.")] = None,
    drop: Annotated[str | None, typer.Option(help="Drop these layers, such as 3,4.")] = None,
    heal: Annotated[bool, typer.Option(help="Repair the cuts by linear regression.")] = True,
    held_out: Annotated[
        list[str] | None,
        typer.Option(help="Other text to evaluate on; may be repeated. By default the model samples some."),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A new folder for the pruned model.")] = None,
    window: Annotated[int | None, typer.Option(min=2, help="Tokens in a window. By default 256.")] = None,
    windows: Annotated[int, typer.Option(min=1, help="Windows to score, search and evaluate on.")] = _SEARCH_WINDOWS,
    heal_windows: Annotated[int, typer.Option(min=1, help="Windows to heal on.")] = 24,
    skip: Annotated[
        int, typer.Option(min=0, help="Set the corpus's first windows aside. Without --held-out, evaluate on them.")
    ] = 0,
    as_json: AsJson = False,
    cluster: Cluster = None,
    reading: CorpusOptions = USUAL_READING,
    loading: LoadOptions = USUAL,
) -> None:
    """Score a model's layers; or with --remove or --drop, prune it, measure what that costs, and export it."""
    chosen = number_list(drop, "--drop")
    if remove is not None and drop is not None:
        raise ArgumentError("Give --remove to search for layers, or --drop to name them, not both.")
    if out is not None and not (remove or chosen):
        raise ArgumentError("There is nothing to export. Add --remove N or --drop LAYERS.")
    from rikugan.data.corpus import Corpus
    from rikugan.data.sampled import SampledCorpus
    from rikugan.methods.exporting.folders import require_new_folder
    from rikugan.methods.pruning.plan import PrunePlan

    def text(names: list[str] | None, count: int, seed: int = 0, skip: int = 0) -> Corpus:
        return reading.corpus(names, window, count, skip) if names else SampledCorpus(count, window, seed)

    choosing, healing = (text(corpus, count, seed=skip, skip=skip) for count in (windows, heal_windows))
    testing = text(corpus, skip) if skip and not held_out else text(held_out, windows, seed=1)
    with nullcontext() if out is None else locked(require_new_folder(out, model)):
        pruning = load(model, loading).prune
        say(f"Reading {choosing.description}.")
        if not (remove or chosen):
            influence, damage = (
                pruning.block_influence(choosing, cluster=cluster),
                pruning.damage(choosing, cluster=cluster),
            )
            scores = {"block_influence": influence["score"].tolist(), "kl": damage["score"].tolist()}
            found = damage.metadata | scores | {"perplexity": damage["perplexity"].tolist()}
            show(json.dumps(found, indent=1) if as_json else _scores_as_text(found))
            return
        plan = pruning.search(remove, choosing, cluster=cluster) if remove else PrunePlan(chosen or ())
        plan = pruning.heal(plan, healing, cluster=cluster) if heal else plan
        result = pruning.evaluate(plan, testing)
        show(json.dumps(result.metadata, indent=1) if as_json else _evaluation_as_text(result.metadata))
        if out is not None:
            say(f"Wrote {pruning.export(plan, out, evaluation=result)}, and verified it by loading it.")


def _scores_as_text(found: dict[str, Any]) -> str:
    scores = enumerate(zip(found["block_influence"], found["kl"], found["perplexity"], strict=True))
    rows = [(str(layer), f"{influence:.4f}", f"{kl:.4f}", f"{loss:.1f}") for layer, (influence, kl, loss) in scores]
    perplexity = f"perplexity without it (with all: {found['original_perplexity']:.1f})"
    header = ("layer", "Block Influence", "KL without it", perplexity)
    return f"{table([header, *rows], numbers=range(4))}\n{found['caveat']}"


def _mechanism_as_text(found: dict[str, Any]) -> str:
    def named(heads: list[str]) -> str:
        return f"(head{'s' if len(heads) > 1 else ''} {', '.join(heads)})"

    removed, weakened, total = found["removed"], found["weakened"], found["of"]
    parts = [f"lost {len(removed)} of {total} {named(removed)}" if removed else f"lost none of {total}"]
    if weakened:
        parts.append(f"{len(weakened)} kept but under half as strong {named(weakened)}")
    scores = f"best score {found['best_before']:.2f} -> {found['best_after']:.2f}"
    return f"{found['kind'].replace('_', '-')} heads: {'; '.join(parts) if total else 'none found'}; {scores}"


def _evaluation_as_text(found: dict[str, Any]) -> str:
    lines = [
        "Without layers {drop}, on {n_tokens:,} tokens of {corpus}:",
        "  perplexity {original_perplexity:.1f} -> {perplexity:.1f}, KL {kl:.3f}, same top token {top1_agreement:.0%}",
        "  parameters {original_n_parameters:,} -> {n_parameters:,}, generation {speedup:.2f} times as fast",
    ]
    lines = [line.format(**found) for line in lines]
    lines += [f"  {_mechanism_as_text(kind)}" for kind in found["mechanisms"]]
    lines += [f"{name:>10}: {text!r}" for sample in found["samples"] for name, text in sample.items()]
    return "\n".join([*lines, found["caveat"]])
