"""The description of a prompt's features, and of a dictionary's profile."""

from __future__ import annotations

from dataclasses import replace

from rikugan.core.results.description import Coordinate, Entries, FigureSpec, Notice, Quantity, ResultDescription
from rikugan.core.results.result import ProbeResult
from rikugan.methods.descriptions.common import detail


def described_features(result: ProbeResult) -> ProbeResult:
    description = _of_prompt(result) if "codes" in result.tensors else _of_corpus(result)
    warning = result.metadata["quality"]["warning"]
    notices = [Notice(code="poor_fit", text=warning, prominent=True)] if warning else []
    shared = {"title": f"Features at {result.metadata['site']}", "notices": notices}
    return replace(result, description=description.model_copy(update=shared))


def _of_prompt(result: ProbeResult) -> ResultDescription:
    signed = result.metadata["kind"] in ("abstopk", "rawtopk")
    left_out = (~result["ordinary"]).nonzero().flatten().tolist()
    tokens = Entries(tokens=result.labels["pos"], sinks=left_out)
    return ResultDescription(
        quantities=[
            Quantity(name="codes", title="features", units="activation", scale="signed" if signed else "positive"),
            Quantity(name="l0", title="active features", units="count", scale="positive"),
            Quantity(name="error", title="reconstruction error", units="share of the norm", scale="positive"),
            detail("top_values", "strongest features", "activation", "signed" if signed else "positive"),
            detail("top_features", "strongest features", "their numbers", "spread"),
            detail("ordinary", "neither a sink nor special", "0 or 1", "share"),
        ],
        coordinates={"pos": Coordinate(kind="position", title="token", entries=tokens)},
        figures=[FigureSpec(name="tokens", quantities=["codes"], form="strongest", count=24)],
        caption="Attention sinks and special tokens set neither the choice of features nor the colours.",
        prompts=result.metadata["token_ids"],
    )


def _of_corpus(result: ProbeResult) -> ResultDescription:
    facts, share = result.metadata, "share of tokens on which it is active"
    silent = f"{facts['n_silent']:,} of {len(result['density']):,} features were never active."
    return ResultDescription(
        quantities=[
            Quantity(name="density", title="density", units=share, scale="log"),
            Quantity(name="mean", title="mean size where active", units="activation", scale="positive"),
            Quantity(name="max", title="peak", units="activation", scale="positive"),
            detail("max_token", "token at the peak", "its id", "spread"),
            *(detail(f"{way}_ids", f"{way} tokens", "their ids", "spread") for way in ("promoted", "suppressed")),
            *(detail(f"{way}_logits", f"{way} tokens", "logits", "signed") for way in ("promoted", "suppressed")),
        ],
        figures=[FigureSpec(name="densities", quantities=["density"], form="histogram")],
        caption=f"{facts['n_tokens']:,} tokens of {facts['corpus']}. {silent}",
    )
