"""Scores as a result's tensors, metadata and description."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rikugan.core.results.description import (
    Coordinate,
    Entries,
    FigureSpec,
    ImageLayout,
    Quantity,
    ResultDescription,
)
from rikugan.core.results.notices import CodedText
from rikugan.engine.provenance import provenance
from rikugan.methods.attention.layout import image_facts
from rikugan.methods.descriptions.common import total
from rikugan.methods.why.scores import STRONGEST_NEURONS, UNIT_KINDS, Scores
from rikugan.methods.why.subject import Subject
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.views.contributions import STRONGEST
from rikugan.views.why_schema import TokenChance, WhyQuestion

_TENSORS = {**UNIT_KINDS, sites.ATTN_OUT: "attention", sites.MLP_OUT: "mlp", sites.RESID_POST: "stream"}
_LIKELIEST = 5


def result_fields(scores: Scores) -> dict[str, Any]:
    """The arguments of a `ProbeResult`."""
    subject = scores.subject
    binding, first = subject.binding, subject.first_blamed
    tensors = {"token": scores.tokens.clone(), **_by_layer(scores)}
    tensors["token"][:first] = 0
    axes = {name: ("layer", "pos", name)[: x.ndim] for name, x in tensors.items()} | {"token": ("pos",)}
    notices = list(subject.notices)
    if scores.strongest:
        kept = _strongest_neurons(scores)
        tensors |= kept
        axes |= dict.fromkeys(STRONGEST, ("layer", "rank")) | {"neuron_total": ("layer", "pos")}
        text = f"There are too many neuron scores to keep, so only each layer's {STRONGEST_NEURONS:,} strongest are."
        notices.append(CodedText("strongest_only", text))
    totals = {"sink": float(scores.tokens[:first].sum()), "bias": scores.bias, "linear": scores.linear}
    tensors |= {name: torch.tensor(value) for name, value in totals.items()}
    question, tokens = _question(scores), binding.labels(subject.fed.ids, subject.fed.media)
    metadata = provenance(binding, "why", [subject.fed], subject.edits) | {
        "target_id": subject.target[0] if subject.target else None,
        "prob": question.prob,
        "question": question.model_dump(),
        "notices": notices,
    }
    return {
        "tensors": tensors,
        "axes": axes | dict.fromkeys(totals, ()),
        "labels": {"pos": tokens},
        "metadata": metadata,
        "description": _description(subject, question, tokens, tensors),
    }


def likeliest(binding: Binding, logits: Tensor) -> list[TokenChance]:
    """Of one position's logits [vocab]. An embedding has none."""
    if binding.traits.output == "embedding":
        return []
    probs, ids = binding.shape.probabilities(logits).topk(min(_LIKELIEST, len(logits)))
    found = zip(ids.tolist(), probs.tolist(), strict=True)
    return [TokenChance(id=token, token=binding.vocabulary.label(token), prob=prob) for token, prob in found]


def _by_layer(scores: Scores) -> dict[str, Tensor]:
    """A layer that lacks a kind of unit, or has fewer, has zeros there."""
    found, first = {}, scores.subject.first_blamed
    for kind, name in _TENSORS.items():
        own = {site.layer: x for site, x in scores.parts.items() if site.kind == kind}
        if own:
            found[name] = torch.zeros(scores.subject.binding.shape.n_layers, *max(x.shape for x in own.values()))
            for layer, x in own.items():
                found[name][(layer, slice(first, None), *map(slice, x.shape[1:]))] = x[first:]
    return found


def _strongest_neurons(scores: Scores) -> dict[str, Tensor]:
    """A layer with fewer cells, or none, has scores of zero there."""
    found, subject = {}, scores.subject
    for index, name in enumerate((*STRONGEST, "neuron_total")):
        own = {site.layer: cells[index] for site, cells in scores.strongest.items()}
        longest = max(own.values(), key=len)
        found[name] = longest.new_zeros(subject.binding.shape.n_layers, len(longest))
        for layer, x in own.items():
            found[name][layer, : len(x)] = x
    found["neuron_total"][:, : subject.first_blamed] = 0
    return found


def _question(scores: Scores) -> WhyQuestion:
    subject, logits = scores.subject, scores.logits
    vocabulary = subject.binding.vocabulary

    def described(name: str, ids: tuple[int, ...]) -> dict[str, Any]:
        if subject.compared is not None:
            text = subject.compared.name
        else:
            text = vocabulary.label(ids[0]) if len(ids) == 1 else vocabulary.text(ids, continues=True)
        prob = float(replace(subject, target=ids).log_prob(logits).exp())
        return {f"{name}_ids": list(ids), name: text, "prob" if name == "target" else f"{name}_prob": prob}

    return WhyQuestion(
        position=subject.position,
        **described("target", subject.target),
        **({} if subject.rival is None else described("against", (*subject.target[:-1], subject.rival))),
        likeliest=likeliest(subject.binding, logits[0]),
        units=subject.units,
        output=subject.binding.traits.output,
        part=subject.part,
        value=float(subject.score(logits)) if subject.part is None else scores.linear,
    )


def _image(subject: Subject) -> ImageLayout | None:
    facts = image_facts(subject.fed.media)
    return ImageLayout(**facts) if facts and facts["preview"] is not None else None


def _description(subject: Subject, question: WhyQuestion, tokens: list[str], held: Container[str]) -> ResultDescription:
    def part(name: str, title: str, **more: Any) -> Quantity:
        return Quantity(name=name, title=title, units=subject.units, scale="signed", **more)

    image, words = _image(subject), subject.binding.traits.reads_text
    quantities = [
        *([part("image", "regions of the image", tensor="token", over="image", ablatable=False)] if image else []),
        *([part("token", "input tokens", over="text", ablatable=False)] if words or not image else []),
        part("mlp", "MLPs", block="mlp"),
        part("attention", "attention layers", block="attn"),
        part("stream", "the stream after each layer", role="detail", ablatable=False),
        *(part(name, f"{name}s") for name in UNIT_KINDS.values()),
        part("neuron_total", "all of a layer's neurons", role="detail", block="mlp"),
        part(STRONGEST[0], "the strongest neurons", role="detail", ablatable=False),
        total("sink", "Position 0", subject.units),
        total("bias", "Biases", subject.units),
        total("linear", "Tokens, position 0 and biases together", subject.units),
    ]
    units = [name for name in UNIT_KINDS.values() if name in held]
    target = repr(question.target) + ("" if question.against is None else f" and not {question.against!r}")
    return ResultDescription(
        title="Scores",
        quantities=quantities,
        coordinates={"pos": Coordinate(kind="position", title="token", entries=Entries(tokens=tokens, image=image))},
        figures=[
            FigureSpec(name="tokens", quantities=[quantities[0].name]),
            FigureSpec(name="layers", quantities=["attention", "mlp"], form="panels"),
            *(FigureSpec(name=f"{name}s", quantities=[name], form="ranking", count=20) for name in units),
        ],
        targets=[target if subject.part is None else subject.part.name],
        prompts=[list(subject.fed.ids)],
    )
