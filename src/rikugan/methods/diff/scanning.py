"""Where two models disagree: KL(tuned ‖ base) of the prediction at each token of a corpus.

Only a few numbers a token are kept. A trigger's rank is its summed KL over one more than its count, so a token that
was seen once needs twice the disagreement of one that is always followed by it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rikugan.core.errors import NumericalError
from rikugan.core.memory import rows_at_once
from rikugan.core.progress import Report
from rikugan.core.results.description import Quantity, ResultDescription
from rikugan.core.results.result import ProbeResult
from rikugan.core.text import printable, table, visible
from rikugan.data.corpus import Corpus
from rikugan.engine.capture import capture
from rikugan.engine.forward import FINAL
from rikugan.engine.passes.copying import to_host
from rikugan.engine.runs import Cancel
from rikugan.methods.diff.pair import ModelPair, kl
from rikugan.model.inputs.prompts import Encoded
from rikugan.views.why_schema import TokenChance

_COLUMNS = ("kl", "base_choice", "base_prob", "tuned_choice", "tuned_prob")
_CONTEXTS, _CONTEXT_TOKENS, _SHOWN_CHARACTERS = 3, 24, 48
_LEAST_KL = 1e-4
"""Below this, a difference may be the rounding of float32."""


class Disagreement(BaseModel):
    window: int
    position: int
    text: str
    """The end of what the models had read."""
    kl: float
    base: TokenChance
    tuned: TokenChance


class Trigger(BaseModel):
    """A token after which the models disagree."""

    id: int
    token: str
    count: int
    mean_kl: float
    contexts: list[Disagreement]


@dataclass(frozen=True, eq=False, repr=False)
class DiffScan(ProbeResult):
    """Made by `d.scan`. It is a `ProbeResult` that prints as a table of its triggers."""

    @property
    def triggers(self) -> list[Trigger]:
        """The tokens after which the models disagree most, each with its worst `contexts` and both predictions."""
        return [Trigger.model_validate(each) for each in self.metadata["triggers"]]

    def __str__(self) -> str:
        facts = self.metadata
        head = f"Over {facts['n_tokens']:,} tokens of {facts['corpus']}, the mean KL is {facts['mean_kl']:.3g} nats."
        notes = [f"Note: {notice.text}" for notice in self.description.notices]
        rows = [("After", "Seen", "Mean KL", "Worst context", "Base says", "Tuned says")]
        for each in self.triggers:
            worst = each.contexts[0]
            said = (f"{visible(x.token)} {x.prob:.0%}" for x in (worst.base, worst.tuned))
            context = " ".join(worst.text.split())[-_SHOWN_CHARACTERS:]
            rows.append((visible(each.token), str(each.count), f"{each.mean_kl:.3g}", context, *said))  # type: ignore[arg-type]
        found = table(rows, numbers=(1, 2)) if rows[1:] else "The two models agree at every token."
        return printable("\n".join([head, *notes, found]))


def scan(pair: ModelPair, corpus: Corpus, count: int, report: Report, cancel: Cancel) -> DiffScan:
    rows: dict[str, list[Tensor]] = {name: [] for name in (*_COLUMNS, "token_id")}
    for batch, columns in pair.over_corpus(corpus, partial(_of_batch, pair, cancel), report):
        rows["token_id"] += [torch.tensor(window.ids, dtype=torch.int32) for window in batch]
        for name, column in zip(_COLUMNS, columns, strict=True):
            rows[name] += column.split([len(window.ids) for window in batch])
    tensors = {
        name: pad_sequence(own, batch_first=True, padding_value=torch.nan if own[0].is_floating_point() else -1)
        for name, own in rows.items()
    }
    real = tensors["kl"][tensors["token_id"] >= 0]
    facts: dict[str, Any] = {"corpus": corpus.description, "n_tokens": len(real), "mean_kl": float(real.mean())}
    facts |= {"triggers": [each.model_dump() for each in _triggers(pair, tensors, count)], "notices": pair.notices()}
    quantity = Quantity(name="kl", title="KL(tuned ‖ base)", units="nats", scale="positive", ablatable=False)
    return DiffScan(
        tensors,
        dict.fromkeys(tensors, ("window", "pos")),
        metadata=pair.metadata("diff_scan") | facts,
        description=ResultDescription(title="Where the models disagree", quantities=[quantity]),
    )


def _of_batch(pair: ModelPair, cancel: Cancel, batch: Sequence[Encoded]) -> list[Tensor]:
    """`_COLUMNS`, each [token] over the whole batch."""
    finals = [capture(binding, batch, [FINAL], cancel=cancel).values[FINAL] for binding in pair]
    size, pieces = rows_at_once(pair.tuned.shape.vocab_size, finals[1].device), []
    for rows in zip(*(final.split(size) for final in finals), strict=True):
        log_probs = []
        for binding, own in zip(pair, rows, strict=True):
            with binding.using():
                log_probs.append(binding.head(own).log_softmax(-1).to(finals[1].device))
        best = (each.max(-1) for each in log_probs)
        choices = (x for top in best for x in (top.indices.int(), top.values.exp().float()))
        pieces.append([kl(log_probs[1], log_probs[0]).clamp(min=0).float(), *choices])
    columns = to_host([torch.cat(column) for column in zip(*pieces, strict=True)])
    if not all(column.isfinite().all() for column in columns):
        raise NumericalError("One model's logits aren't finite on this corpus. Load both in bfloat16 or float32.")
    return columns


def _triggers(pair: ModelPair, tensors: dict[str, Tensor], count: int) -> list[Trigger]:
    ids, real, vocabulary = tensors["token_id"], tensors["token_id"] >= 0, pair.tuned.vocabulary
    counts = ids[real].bincount()
    sums = ids[real].bincount(tensors["kl"][real].double())
    ranks, tokens = (sums / (counts + 1)).topk(min(count, len(sums)))

    def context(window: int, position: int) -> Disagreement:
        def said(side: str) -> TokenChance:
            token, prob = (tensors[f"{side}_{name}"][window, position].item() for name in ("choice", "prob"))
            return TokenChance(id=int(token), token=vocabulary.label(int(token)), prob=prob)

        text = vocabulary.text(ids[window, max(0, position + 1 - _CONTEXT_TOKENS) : position + 1].tolist())
        size = float(tensors["kl"][window, position])
        return Disagreement(
            window=window, position=position, text=text, kl=size, base=said("base"), tuned=said("tuned")
        )

    def trigger(token: int) -> Trigger:
        seen, places = int(counts[token]), (ids == token).nonzero()
        worst = places[tensors["kl"][ids == token].topk(min(_CONTEXTS, seen)).indices].tolist()
        contexts, mean = [context(*place) for place in worst], float(sums[token]) / seen
        return Trigger(id=token, token=vocabulary.label(token), count=seen, mean_kl=mean, contexts=contexts)

    return [trigger(token) for token in tokens[ranks > _LEAST_KL].tolist()]
