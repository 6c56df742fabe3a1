"""Both models on one prompt, and one model's reply to it, as the page reads them."""

from __future__ import annotations

from rikugan.core.results.result import ProbeResult
from rikugan.recording.recording import Recording
from rikugan.server.diff.messages import ComparedPrompt, Continuation
from rikugan.server.probe.outline import tensor_data
from rikugan.views.why_schema import TokenChance

_MOST_POSITIONS = 128


def compared_prompt(at: ProbeResult) -> ComparedPrompt:
    first = max(0, len(at["kl"]) - _MOST_POSITIONS)
    ends = {name: tensor_data(at[name][..., first:], at.axes[name]) for name in at.tensors}
    return ComparedPrompt(
        ids=at.description.prompts[0],
        tokens=at.labels["pos"],
        base=at.metadata["base_predictions"],
        tuned=at.metadata["tuned_predictions"],
        last_kl=float(at["kl"][-1]),
        first=first,
        sinks=at.description.coordinates["pos"].entries.sinks,
        kl=ends.pop("kl"),
        drift=ends,
    )


def continuation(rec: Recording) -> Continuation:
    start = rec.prompt_length
    return Continuation(
        ids=list(rec.token_ids[start:]),
        tokens=rec.tokens[start:],
        text=rec.continuation,
        ended=rec.stop_reason == "stop_token",
        chances=[TokenChance(id=x.id, token=x.token, prob=x.prob) for x in rec.predictions(start - 1)],
    )
