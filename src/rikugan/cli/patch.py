"""`rikugan patch`"""

from __future__ import annotations

import dataclasses
import json
import math
from contextlib import nullcontext
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rikugan.cli.common import USUAL, AsJson, Cluster, Encoding, Model, layer_list, load, loads_a_model, say, show
from rikugan.cli.output import Replace, output_folder
from rikugan.core.errors import ArgumentError
from rikugan.server.settings import LoadOptions

if TYPE_CHECKING:
    from rikugan.api import Prober
    from rikugan.core.results.result import ProbeResult
    from rikugan.methods.causal.inputs.pairs import Pair

Method = StrEnum("Method", ["exact", "attribution", "path"])
Metric = StrEnum("Metric", ["answers", "log_prob", "kl"])
Answers = StrEnum("Answers", ["auto", "text", "ids"])
Direction = StrEnum("Direction", ["denoise", "noise"])
_FILES = ("result.safetensors", "cells.csv", "figure.png")


@loads_a_model
def patch(
    model: Model,
    pairs_file: Annotated[
        Path, typer.Argument(help="CSV, JSON or JSON Lines with the fields clean, corrupt, answer and wrong.")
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
    column: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PART=NAME", help="The file's column for clean, corrupt, answer or wrong. May be repeated."
        ),
    ] = None,
    answers: Annotated[
        Answers, typer.Option(help="Whether the file's answers are text or token ids. auto goes by the column's name.")
    ] = Answers.auto,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The model whose token ids the file holds, if it is another.")
    ] = None,
    add_spaces: Annotated[
        bool, typer.Option("--add-spaces", help="Put a space before each answer that lacks one.")
    ] = False,
    bos: Annotated[
        bool | None, typer.Option(help="Whether prompts start with a BOS token. By default as the tokenizer does.")
    ] = None,
    encoding: Encoding = None,
    top: Annotated[int, typer.Option(min=1, help="How many cells to print.")] = 10,
    out: Annotated[Path | None, typer.Option(help="A folder for the result, a table and a figure.")] = None,
    replace: Replace = False,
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
    columns = _columns(column or [])
    from rikugan.core.metrics import KL
    from rikugan.methods.causal.inputs.pairs import read_pairs

    reading: dict[str, Any] = {"answers": answers.value, "tokenizer": tokenizer, "add_spaces": add_spaces}
    pairs = _for_metric(read_pairs(pairs_file, columns=columns, encoding=encoding, **reading), metric)
    with nullcontext() if out is None else output_folder(out, _FILES, replace) as folder:
        prober = load(model, loading)
        _say_ids(pairs[0], prober)
        scored = KL() if metric == Metric.kl else None
        rule: dict[str, Any] = {"align": align, "uneven": uneven} | (
            {} if direction is None else {"direction": direction.value}
        )
        if method == Method.path:
            result = prober.causal.path(to, **rule).sweep(pairs, metric=scored, bos=bos, cluster=cluster)
        else:
            make = prober.causal.patch if method == Method.exact else prober.causal.attribution_patch
            result = make(site, over.split(",") if over else "auto", chosen, **rule).run(
                pairs, metric=scored, bos=bos, cluster=cluster
            )
        show(json.dumps(_as_json(result, top), indent=1) if as_json else _as_text(_as_json(result, top)))
        if folder is not None:
            result.save(folder)
            result.to_csv(folder / "cells.csv")
            result.plot().savefig(folder / "figure.png", dpi=150)
    if out is not None:
        say(f"Saved result.safetensors, cells.csv and figure.png in {out}.")


def _columns(options: list[str]) -> dict[str, str]:
    for option in (option for option in options if "=" not in option):
        raise ArgumentError(f"--column is {option!r}. Give a part and its column, as in --column answer={option}.")
    return {part.strip(): name for part, _, name in (option.partition("=") for option in options)}


def _for_metric(pairs: list[Pair], metric: Metric) -> list[Pair]:
    """The pairs with only the answers that the metric reads."""
    if metric == Metric.kl:
        return [dataclasses.replace(pair, answer=None, wrong=None) for pair in pairs]
    for pair in pairs:
        if pair.answer is None:
            raise ArgumentError(
                f"{pair.place} has no answer to score. Name its column with --column answer=NAME, or use --metric kl."
            )
        if metric == Metric.log_prob and isinstance(pair.answer, tuple):
            raise ArgumentError(f"{pair.place} has several answers, which only --metric answers can score.")
    return [dataclasses.replace(pair, wrong=None) for pair in pairs] if metric == Metric.log_prob else pairs


def _say_ids(pair: Pair, prober: Prober) -> None:
    from rikugan.methods.causal.inputs.answer_ids import ids_in

    if ids := [token for token in ids_in(pair.answer)[:1] + ids_in(pair.wrong)[:1] if token < prober.shape.vocab_size]:
        spelled = " and ".join(f"{token} as {prober.binding.vocabulary.label(token)!r}" for token in ids)
        say(f"The answers are token ids. In the first pair, {prober.shape.name} reads {spelled}.")


def _as_json(result: ProbeResult, top: int) -> dict[str, Any]:
    ends = [float(result[name].mean()) for name in ("baseline", "source_score")]
    clean, corrupt = ends if result.metadata["direction"] == "noise" else ends[::-1]
    facts = {name: result.metadata[name] for name in ("model", "revision", "precision", "method", "site", "direction")}
    cells = [
        {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in cell.items()}
        for cell in result.top(top)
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
        "notices": result.metadata["notices"],
    }


def _verdict(cell: dict[str, Any]) -> str:
    """Of an estimate that was confirmed, rounding is judged by the exact patch."""
    confirmed = cell.get("exact_mean_effect") is not None
    if cell.get("exact_within_rounding" if confirmed else "within_rounding"):
        return "within rounding"
    return "significant" if cell["significant"] else ""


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
    reach = ["reach"] if any("reach" in cell for cell in found["cells"]) else []
    table = [[*found["axes"], *(ends for _, ends in columns), *reach, ""]]
    table += [
        [
            *(str(cell[axis]).replace("\n", "↵") for axis in found["axes"]),
            *(estimate(cell, *column) for column in columns),
            *("" if cell[name] is None else f"{cell[name]:+.3f}" for name in reach),
            _verdict(cell),
        ]
        for cell in found["cells"]
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    heading = "{n_pairs} pairs, {direction}. Mean {metric}: clean {clean:.3f}, corrupt {corrupt:.3f}.".format(**found)
    return "\n".join([heading, *("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)])
