"""The description of pruning scores, and of a plan's evaluation on a text or on pairs."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar

from rikugan.core.results.description import Coordinate, FigureSpec, Notice, Quantity, ResultDescription
from rikugan.core.results.result import ProbeResult
from rikugan.methods.descriptions.common import interval_of, metric_fact

Result = TypeVar("Result", bound=ProbeResult)

_SCORES = {
    "prune.block_influence": ("Block Influence", "1 − cos(input, output)"),
    "prune.angular_distance": ("Angular distance", "angle ÷ π"),
    "prune.damage": ("Damage", "KL from the whole model without the layer, nats"),
}
MEASURES = {"kl": "KL", "cosine_distance": "1 − cosine", "logit_change": "mean logit change"}
"""What the damage to a model that predicts no words is called."""


def described_pruning(result: Result) -> Result:
    facts = result.metadata
    size = f"{facts['n_texts']:,} texts" if "n_texts" in facts else f"{facts['n_tokens']:,} tokens"
    caption = f"{size} of {facts['corpus']}. {facts['caveat']}"
    if facts["method"] in _SCORES:
        title, units = _SCORES[facts["method"]]
        if facts.get("measure", "kl") != "kl":
            units = f"{MEASURES[facts['measure']]}, against the whole model, without the layer"
        quantities = [
            Quantity(name="score", title="score", units=units, scale="log"),
            Quantity(name="perplexity", title="without the layer", units="perplexity", scale="log"),
        ]
        figure = FigureSpec(name="scores", quantities=["score"])
    else:
        title = f"{facts['n_parameters']:,} of {facts['original_n_parameters']:,} parameters kept"
        quantities = [
            Quantity(name="perplexity", title="pruned", units="perplexity", scale="positive"),
            Quantity(name="original_perplexity", title="original", units="perplexity", scale="positive"),
            Quantity(name="kl", title="KL from the original", units="nats a token", scale="positive"),
            Quantity(name="top1_agreement", title="same top prediction", units="share of tokens", scale="share"),
        ]
        figure = FigureSpec(name="evaluation", quantities=["original_perplexity", "perplexity"], form="numbers")
        if "perplexity" not in facts:
            quantities = [
                Quantity(name="kl", title="KL from the original", units="nats", scale="positive"),
                Quantity(name="top1_agreement", title="same top class", units="share", scale="share"),
                *(
                    Quantity(name=name, title="from the original", units=MEASURES[name], scale="positive")
                    for name in ("cosine_distance", "logit_change")
                ),
            ]
            quantities = [each for each in quantities if each.name in facts]
            figure = FigureSpec(name="evaluation", quantities=[quantities[0].name], form="numbers")
    flattered = "The plan was made on this very text, so these figures flatter it."
    notices = [] if facts.get("held_out", True) else [Notice(code="not_held_out", text=flattered, prominent=True)]
    said = ResultDescription(title=title, quantities=quantities, figures=[figure], caption=caption, notices=notices)
    return replace(result, description=said)


def described_pair_cost(result: ProbeResult) -> ProbeResult:
    titles = {"change": "pruned − whole", "original_score": "whole", "score": "pruned"}
    units = result.metadata["metric_name"]
    said = ResultDescription(
        title=f"Without the layers {result.metadata['drop']}",
        quantities=[
            Quantity(name=name, title=title, units=units, mean=f"{name}_mean", interval=interval_of(name))
            for name, title in titles.items()
        ],
        coordinates={"example": Coordinate(kind="example", title="pair")},
        figures=[FigureSpec(name="cost", quantities=["original_score", "score", "change"], form="numbers")],
        facts=[metric_fact(result)],
    )
    return replace(result, description=said)
