"""`rikugan patch`"""

from __future__ import annotations

import json
import math
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rikugan.cli.common import USUAL, AsJson, Cluster, Model, layer_list, load, loads_a_model, say, show
from rikugan.core.errors import ArgumentError
from rikugan.core.files import make_folder
from rikugan.server.settings import LoadOptions

if TYPE_CHECKING:
    from rikugan.core.result import ProbeResult

Method = StrEnum("Method", ["exact", "attribution", "path"])
Metric = StrEnum("Metric", ["answers", "log_prob", "kl"])
Direction = StrEnum("Direction", ["denoise", "noise"])


@loads_a_model
def patch(
    model: Model,
    pairs_file: Annotated[
        Path, typer.Argument(help="CSV or JSON Lines with the fields clean, corrupt, answer and wrong.")
    ],
    site: Annotated[str, typer.Option(help="z, resid_pre, attn_out, mlp_out, mlp_post, q, k, v, pattern, …")] = "z",
    over: Annotated[
        str | None,
        typer.Option(help="head, neuron, position, span or layer. By default the site's units, or positions."),
    ] = None,
    method: Annotated[Method, typer.Option(help="attribution estimates, and confirms the top cells.")] = Method.exact,
    to: Annotated[
        str | None, typer.Option(help="For path: receivers such as 9.9.q,9.6.q. By default the output.")
    ] = None,
    direction: Annotated[Direction | None, typer.Option(help="By default denoise, and for path, noise.")] = None,
    metric: Annotated[
        Metric, typer.Option(help="answers: their logit difference, or the log-probability of a lone one.")
    ] = Metric.answers,
    layers: Annotated[str | None, typer.Option(help="Such as 9,10. By default all.")] = None,
    align: Annotated[
        str, typer.Option(help="auto: token for token, or by [[name:text]] spans. end: from the end.")
    ] = "auto",
    uneven: Annotated[str, typer.Option(help="For spans of different lengths: end, mean or refuse.")] = "end",
    encoding: Annotated[str | None, typer.Option(help="For a file that is not UTF-8, such as cp1252.")] = None,
    top: Annotated[int, typer.Option(min=1, help="How many cells to print.")] = 10,
    out: Annotated[Path | None, typer.Option(help="A folder for the result, a table and a figure.")] = None,
    as_json: AsJson = False,
    cluster: Cluster = None,
    loading: LoadOptions = USUAL,
) -> None:
    """Patch between pairs of prompts, and print the cells that matter most, with 95% intervals."""
    chosen = layer_list(layers)
    if method == Method.path and (site, over, layers) != ("z", None, None):
        raise ArgumentError("Path patching always sweeps every head, so leave out --site, --over and --layers.")
    if method != Method.path and to is not None:
        raise ArgumentError("--to names the receivers of path patching. Add --method path.")
    from rikugan.core.metrics import KL, LogProb
    from rikugan.methods.causal.pairs import read_pairs

    pairs = read_pairs(pairs_file, encoding=encoding)
    folder = None if out is None else make_folder(out)
    prober = load(model, loading)
    alone: Any = [None if pair.answer is None else LogProb(pair.answer) for pair in pairs]
    scored = KL() if metric == Metric.kl else alone if metric == Metric.log_prob else None
    rule: dict[str, Any] = {"align": align, "uneven": uneven} | (
        {} if direction is None else {"direction": direction.value}
    )
    if method == Method.path:
        result = prober.causal.path(to, **rule).sweep(pairs, metric=scored, cluster=cluster)
    else:
        make = prober.causal.patch if method == Method.exact else prober.causal.attribution_patch
        result = make(site, over.split(",") if over else "auto", chosen, **rule).run(
            pairs, metric=scored, cluster=cluster
        )
    show(json.dumps(_as_json(result, top), indent=1) if as_json else _as_text(_as_json(result, top)))
    if folder is not None:
        result.save(folder)
        result.to_csv(folder / "cells.csv")
        result.plot().savefig(folder / "figure.png", dpi=150)
        say(f"Saved result.safetensors, cells.csv and figure.png in {folder}.")


def _as_json(result: ProbeResult, top: int) -> dict[str, Any]:
    ends = [float(result[name].mean()) for name in ("baseline", "source_score")]
    clean, corrupt = ends if result.metadata["direction"] == "noise" else ends[::-1]
    facts = {name: result.metadata[name] for name in ("model", "revision", "precision", "method", "site", "direction")}
    cells = [
        {k: None if isinstance(v, float) and math.isnan(v) else v for k, v in cell.items()} for cell in result.top(top)
    ]
    axes, metrics = list(result.axes["mean_effect"]), result.metadata["metric"]
    kinds = {name.partition("(")[0] for name in ([metrics] if isinstance(metrics, str) else metrics)}
    facts["metric"] = " and ".join(sorted(kinds))
    return facts | {
        "n_pairs": len(result["baseline"]),
        "clean": clean,
        "corrupt": corrupt,
        "axes": axes,
        "cells": cells,
    }


def _as_text(found: dict[str, Any]) -> str:
    def estimate(cell: dict[str, Any], value: str, ends: str) -> str:
        low, high = cell[f"{ends}_low"], cell[f"{ends}_high"]
        return (
            ""
            if cell[value] is None
            else f"{cell[value]:+.3f}" + ("" if low is None else f" [{low:+.3f}, {high:+.3f}]")
        )

    prefixes = ["", "exact_"] if found["method"] == "attribution_patch" else [""]
    columns = [
        (f"{x}{value}", f"{x}{ends}")
        for x in prefixes
        for value, ends in (("normalized", "normalized"), ("mean_effect", "effect"))
    ]
    table = [[*found["axes"], *(ends for _, ends in columns)]]
    table += [
        [
            *(str(cell[axis]).replace("\n", "↵") for axis in found["axes"]),
            *(estimate(cell, *column) for column in columns),
        ]
        for cell in found["cells"]
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    heading = "{n_pairs} pairs, {direction}. Mean {metric}: clean {clean:.3f}, corrupt {corrupt:.3f}.".format(**found)
    return "\n".join([heading, *("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)])
