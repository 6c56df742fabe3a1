"""Where two models disagree: KL(tuned ‖ base) of the prediction at each token of a corpus.

Only a few numbers a token are kept. A trigger's rank is its summed KL over one more than its count, so a token that
was seen once needs twice the disagreement of one that is always followed by it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor

from rikugan.core.errors import NumericalError
from rikugan.core.memory import rows_at_once
from rikugan.core.progress import Progress, Report
from rikugan.core.results.description import Quantity, ResultDescription
from rikugan.core.text import visible
from rikugan.data.corpus import Corpus
from rikugan.engine import planning
from rikugan.engine.capture import capture
from rikugan.engine.forward import FINAL
from rikugan.engine.passes.copying import to_host
from rikugan.engine.runs import Cancel
from rikugan.jobs.checkpoints import CorpusCursor
from rikugan.jobs.choosing import Cluster, executor_for
from rikugan.jobs.executor import Shard, TaskContext
from rikugan.methods.diff.pair import WINDOW, ModelPair, StandIn
from rikugan.methods.diff.results import DiffReport, summary
from rikugan.methods.lenses.base import largest
from rikugan.methods.why.sentences import percent
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import Encoded
from rikugan.views.why_schema import TokenChance

_COLUMNS = ("kl", "base_choice", "base_prob", "tuned_choice", "tuned_prob", "raised", "raised_from", "raised_to")
_CONTEXTS, _CONTEXT_TOKENS, _SHOWN_CHARACTERS = 3, 24, 48
_LEAST_KL = 1e-4
"""Below this, a difference may be the rounding of float32."""


class RaisedToken(BaseModel):
    """The token that adds most to the KL, and each model's probability of it."""

    id: int
    token: str
    base: float
    tuned: float


class Disagreement(BaseModel):
    window: int
    position: int
    text: str
    """The end of what the models had read."""
    kl: float
    base: TokenChance
    tuned: TokenChance
    """Each model's first choice."""
    raised: RaisedToken


class Trigger(BaseModel):
    """A token after which the models disagree."""

    id: int
    token: str
    count: int
    mean_kl: float
    contexts: list[Disagreement]


@dataclass(frozen=True, eq=False, repr=False)
class DiffScan(DiffReport):
    """Made by `d.scan`. It is a `ProbeResult` that prints as a table of its triggers."""

    _public_name = "DiffScan"

    @property
    def triggers(self) -> list[Trigger]:
        """The tokens after which the models disagree most, each with its worst `contexts` and both predictions."""
        return [Trigger.model_validate(each) for each in self.metadata["triggers"]]


class _Scanner:
    """The work on one shard. A worker makes its own base, where that stands on another model's weights."""

    def __init__(self, base: Binding | StandIn, cancel: Cancel) -> None:
        self._base, self._cancel = base, cancel

    def __call__(self, worker: TaskContext, shard: Shard) -> list[Tensor]:
        """`_COLUMNS` and the ids, each [token], and then the windows' lengths."""
        if isinstance(made := self._base, StandIn):
            self._base = Binding(made.model(), worker.binding.processor, made.source.spec)
            self._base.watch.private = True
        assert isinstance(self._base, Binding)
        work = partial(_of_batch, ModelPair(self._base, worker.binding), self._cancel)
        found = planning.prompts_in_batches(worker.binding, (Encoded(tuple(x)) for x in shard.windows), work)
        ids = torch.tensor(list(chain(*shard.windows)), dtype=torch.int32)
        return [*map(torch.cat, zip(*found, strict=True)), ids, torch.tensor([*map(len, shard.windows)])]


class _Columns:
    """Each grows in one block. Small tensors that stayed among a pass's large ones would pin the pages around them."""

    def __init__(self) -> None:
        self._blocks: list[tuple[torch.dtype, bytearray]] = []

    def add(self, columns: Sequence[Tensor]) -> _Columns:
        self._blocks = self._blocks or [(column.dtype, bytearray()) for column in columns]
        for (_, block), column in zip(self._blocks, columns, strict=True):
            block.extend(column.numpy().tobytes())
        return self

    def padded(self) -> Iterator[Tensor]:
        """[window, pos]"""
        *columns, lengths = (torch.frombuffer(block, dtype=dtype) for dtype, block in self._blocks)
        real = torch.arange(int(lengths.max())) < lengths[:, None]
        for column in columns:
            yield column.new_full(real.shape, torch.nan if column.is_floating_point() else -1).masked_scatter_(
                real, column
            )


def scan(
    pair: ModelPair, made: StandIn | None, corpus: Corpus, count: int, cluster: Cluster, report: Report, cancel: Cancel
) -> DiffScan:
    """`made` says how the base was made, if it wasn't loaded."""
    base, columns = pair.base if made is None or cluster is None else made, _Columns()
    beside = pair.base if made is None else made.source
    with executor_for(pair.tuned, cluster, cancel, beside=beside) as executor:
        total, windows = corpus.count(pair.tuned, WINDOW), corpus.windows(pair.tuned, WINDOW)
        work, size = _Scanner(base, cancel), planning.usual_tokens(pair.tuned)
        for _, cursor in executor.map_reduce(windows, work, _Columns.add, columns, CorpusCursor(), tokens=size):
            report(Progress(cursor.shards, total))
    tensors = dict(zip((*_COLUMNS, "token_id"), columns.padded(), strict=True))
    real, triggers = tensors["kl"][tensors["token_id"] >= 0], _triggers(pair, tensors, count)
    facts: dict[str, Any] = {"corpus": corpus.description, "n_tokens": len(real), "mean_kl": float(real.mean())}
    facts |= {"triggers": [each.model_dump() for each in triggers]} | _summary(facts, triggers)
    quantity = Quantity(name="kl", title="KL(tuned ‖ base)", units="nats", scale="positive", ablatable=False)
    return DiffScan(
        tensors,
        dict.fromkeys(tensors, ("window", "pos")),
        metadata=pair.metadata("diff_scan") | facts,
        description=ResultDescription(title="Where the models disagree", quantities=[quantity]),
    )


def _summary(facts: dict[str, Any], triggers: Sequence[Trigger]) -> dict[str, Any]:
    head = "Over {n_tokens:,} tokens of {corpus}, the mean KL is {mean_kl:.3g} nats.".format_map(facts)
    rows = [["After", "Seen", "Mean KL", "Worst context", "Base says", "Tuned says"]]
    for each in triggers:
        worst = each.contexts[0]
        context = " ".join(worst.text.split())[-_SHOWN_CHARACTERS:]
        rows.append([visible(each.token), str(each.count), f"{each.mean_kl:.3g}", context, *_said(worst)])
    return summary([head] if triggers else [head, "The two models agree at every token."], rows, (1, 2))


def _said(found: Disagreement) -> list[str]:
    """Each model's first choice. If that is one token, it shows no difference, and the token that was raised does."""
    if found.base.id != found.tuned.id:
        return [f"{visible(x.token)} {x.prob:.0%}" for x in (found.base, found.tuned)]
    before, after = (f"{visible(found.raised.token)} {percent(x)}" for x in (found.raised.base, found.raised.tuned))
    return [
        before,
        after if found.raised.id == found.base.id else f"{after} (both put {visible(found.base.token)} first)",
    ]


def _of_batch(pair: ModelPair, cancel: Cancel, batch: Sequence[Encoded]) -> list[Tensor]:
    return compared(pair, *(capture(binding, batch, [FINAL], cancel=cancel).values[FINAL] for binding in pair))


def compared(pair: ModelPair, *finals: Tensor) -> list[Tensor]:
    """Each model's final norm's output [token, d_model] -> `_COLUMNS`, each [token] and on the host."""
    # One row more takes a piece past the 32 MiB up to which glibc keeps freed blocks, which would pile up.
    size, pieces = 1 + rows_at_once(pair.tuned.shape.vocab_size, finals[1].device), []
    for rows in zip(*(final.split(size) for final in finals), strict=True):
        logits = []
        for binding, own in zip(pair, rows, strict=True):
            with binding.using():
                logits.append(binding.head(own))
        pieces.append(_of_logits(logits[0].to(logits[1]), logits[1]))
    columns = to_host([torch.cat(column) for column in zip(*pieces, strict=True)])
    if not all(column.isfinite().all() for column in columns):
        raise NumericalError("One model's logits aren't finite on this text. Load both in bfloat16 or float32.")
    return columns


def _of_logits(base: Tensor, tuned: Tensor) -> list[Tensor]:
    """It works in place, since on a small model each copy of the logits costs as much as a block."""
    choices = []
    for logits in (base, tuned):
        top, choice = largest(torch.log_softmax(logits, -1, out=logits), 1)
        choices += [choice[:, 0].int(), top[:, 0].exp().float()]
    terms = torch.sub(tuned, base, out=base).mul_(tuned.exp_()).nan_to_num_(0, torch.inf, -torch.inf)
    term, raised = largest(terms, 1)
    after = tuned.gather(-1, raised)
    before = after * (-term / after).nan_to_num(0).exp()  # a term is after × log(after / before)
    return [terms.sum(-1).clamp(min=0).float(), *choices, raised[:, 0].int(), before[:, 0].float(), after[:, 0].float()]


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
        size, token, before, after = (
            tensors[name][window, position].item() for name in ("kl", "raised", "raised_from", "raised_to")
        )
        raised = RaisedToken(id=int(token), token=vocabulary.label(int(token)), base=before, tuned=after)
        return Disagreement(
            window=window, position=position, text=text, kl=size, base=said("base"), tuned=said("tuned"), raised=raised
        )

    def trigger(token: int) -> Trigger:
        seen, places = int(counts[token]), (ids == token).nonzero()
        worst = places[tensors["kl"][ids == token].topk(min(_CONTEXTS, seen)).indices].tolist()
        contexts, mean = [context(*place) for place in worst], float(sums[token]) / seen
        return Trigger(id=token, token=vocabulary.label(token), count=seen, mean_kl=mean, contexts=contexts)

    return [trigger(token) for token in tokens[ranks > _LEAST_KL].tolist()]
