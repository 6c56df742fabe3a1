"""Both models on one input: how far their predictions, their streams and what each part adds lie apart.

Every drift is a length over that of the base's stream after the same block, so parts compare with each other. A part
drifts when its weights changed, and also when only its input did: this shows where a change is seen, not its cause.
"""

from __future__ import annotations

import torch
from torch import Tensor

from rikugan.core.errors import NumericalError
from rikugan.core.results.description import Coordinate, Entries, Quantity, ResultDescription
from rikugan.core.text import visible
from rikugan.engine import planning
from rikugan.engine.capture import capture, kept_bytes
from rikugan.engine.forward import FINAL
from rikugan.engine.passes.copying import to_host
from rikugan.engine.runs import Cancel
from rikugan.methods.diff.pair import ModelPair
from rikugan.methods.diff.results import DiffReport, summary
from rikugan.methods.diff.scanning import compared
from rikugan.model import sites, weights
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import Encoded
from rikugan.model.sites import Site
from rikugan.views.why_schema import TokenChance

_LISTED = 5
_KINDS = {"drift": sites.RESID_POST, "attn_drift": sites.ATTN_OUT, "mlp_drift": sites.MLP_OUT}
_TITLES = {
    "drift": "drift of the stream",
    "attn_drift": "drift of attention's output",
    "mlp_drift": "drift of the MLP's output",
    "head_drift": "drift of each head's output",
}
Values = dict[Site, Tensor]


def at_prompt(pair: ModelPair, prompt: Encoded, cancel: Cancel) -> DiffReport:
    shape, length = pair.tuned.shape, len(prompt.ids)
    wanted = [site for site in shape.sites if site.kind in (*_KINDS.values(), sites.Z, sites.FINAL_NORM)]
    extra = 2 * kept_bytes(pair.tuned, wanted)
    planning.require_pass(pair.tuned, length, "Both models' activations", "Use a shorter prompt.", extra=extra)
    streams = [site for site in wanted if site.kind == sites.RESID_POST]
    base, tuned = (capture(binding, [prompt], wanted, watch=streams, cancel=cancel) for binding in pair)
    tensors = {"kl": compared(pair, base.values[FINAL], tuned.values[FINAL])[0]}
    tensors |= _drifts(pair, base.values, tuned.values, length)
    sides = zip(("base", "tuned"), pair, (base, tuned), strict=True)
    said = {side: _predictions(pair, binding, own.values[FINAL][-1:]) for side, binding, own in sides}
    tokens, sinks = pair.tuned.labels(prompt.ids, prompt.media), (base.sinks() | tuned.sinks())[0]
    rows = [["Base says", "", "Tuned says", ""]]
    rows += [
        [y for x in both for y in (visible(x.token), f"{x.prob:.0%}")] for both in zip(*said.values(), strict=True)
    ]
    worst, last = int(tensors["kl"].argmax()), f"After the last token, the KL is {tensors['kl'][-1]:.3g} nats."
    most = f" It is largest after token {worst}, {visible(tokens[worst])}: {tensors['kl'][worst]:.3g}."
    facts = {f"{side}_predictions": [x.model_dump() for x in own] for side, own in said.items()}
    drifts = (name for name in _TITLES if name in tensors)
    quantities = [
        *(Quantity(name=x, title=_TITLES[x], units="share of the stream's length", scale="positive") for x in drifts),
        Quantity(name="kl", title="KL(tuned ‖ base)", units="nats", scale="positive", ablatable=False),
    ]
    entries = Entries(tokens=tokens, sinks=sinks.nonzero()[:, 0].tolist())
    return DiffReport(
        tensors,
        {name: {1: ("pos",), 2: ("layer", "pos"), 3: ("layer", "head", "pos")}[x.ndim] for name, x in tensors.items()},
        {"pos": tokens},
        pair.metadata("diff_at", [prompt])
        | facts
        | summary([last + (most if worst and worst < length - 1 else "")], rows, (1, 3)),
        ResultDescription(
            title="Both models on one input",
            quantities=quantities,
            coordinates={"pos": Coordinate(kind="position", title="token", entries=entries)},
            prompts=[list(prompt.ids)],
            caption="A part also drifts when only its input changed. To find the cause, use locate.",
        ),
    )


def _predictions(pair: ModelPair, binding: Binding, final: Tensor) -> list[TokenChance]:
    with binding.using():
        probs, ids = binding.head(final)[0].softmax(-1).topk(min(_LISTED, binding.shape.vocab_size))
    label = pair.tuned.vocabulary.label
    return [TokenChance(id=n, token=label(n), prob=prob) for n, prob in zip(ids.tolist(), probs.tolist(), strict=True)]


def _drifts(pair: ModelPair, base: Values, tuned: Values, length: int) -> dict[str, Tensor]:
    """NaN where a layer lacks the part."""
    shape, cells = pair.tuned.shape, dict[tuple[str, int], Tensor]()
    for layer in range(shape.n_layers):
        stream = base[Site(layer, sites.RESID_POST)].float().norm(dim=-1).clamp(min=1e-30)
        for name, kind in _KINDS.items():
            if (site := Site(layer, kind)) in tuned:
                after = tuned[site].float()
                cells[name, layer] = (after - base[site].to(after)).norm(dim=-1) / stream.to(after)
        if (heads := _of_heads(pair, layer, base, tuned)) is not None:
            cells["head_drift", layer] = heads / stream.to(heads)
    found = {name: torch.full((shape.n_layers, length), torch.nan) for name in _KINDS}
    if n_heads := max((len(x) for (name, _), x in cells.items() if name == "head_drift"), default=0):
        found["head_drift"] = torch.full((shape.n_layers, n_heads, length), torch.nan)
    for (name, layer), values in zip(cells, to_host(list(cells.values())), strict=True):
        if not values.isfinite().all():
            raise NumericalError("One model's stream isn't finite on this input. Load both in bfloat16 or float32.")
        found[name][layer, : len(values)] = values
    return found


def _of_heads(pair: ModelPair, layer: int, base: Values, tuned: Values) -> Tensor | None:
    """[head, pos]: the length of the change in what each writes, scaled as any norm after W_O scales their sum."""
    site, projection = Site(layer, sites.Z), pair.tuned.parts.blocks[layer].o_proj
    if site not in tuned or projection is None or not weights.is_projection(projection):
        return None
    sides, device = [], tuned[site].device
    for binding, values in zip(pair, (base, tuned), strict=True):
        with binding.using():
            matrix, bias = weights.named(binding, layer, "O") or (torch.empty(0), None)
        z, matrix = values[site].to(device).float(), matrix.to(device).float()
        if pair.tuned.shape.layers[layer].rescaled:
            whole = z.flatten(1) @ matrix.flatten(0, 1) + (0 if bias is None else bias.to(z))
            added = values[site.sibling(sites.ATTN_OUT)].to(z)
            z = z * (added.norm(dim=-1) / whole.norm(dim=-1).clamp(min=1e-30))[:, None, None]
        sides.append((z, matrix))
    (z, matrix), (new_z, new_matrix) = sides
    return torch.stack([(new_z[:, n] @ new_matrix[n] - z[:, n] @ matrix[n]).norm(dim=-1) for n in range(len(matrix))])
