"""One prompt's real run, kept in such a way that many edited variants can start from the middle of it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from rikugan.core.edit import Edit
from rikugan.core.memory import require_memory
from rikugan.core.metrics import Term
from rikugan.engine import scoring, storage
from rikugan.engine.edits.applying import appliers, require_fired
from rikugan.engine.forward import FINAL, Pass, Row
from rikugan.engine.runs import Cancel
from rikugan.model import sites
from rikugan.model.attention import widened
from rikugan.model.binding.binding import Binding
from rikugan.model.binding.blockcalls import BlockCalls, hooked_by_others
from rikugan.model.inputs.prompts import Encoded
from rikugan.model.sites import Site
from rikugan.model.weights import parameter
from rikugan.recording.reader import Reader

_LOGITS_AT_ONCE = 8_000_000


class Baseline:
    def __init__(
        self,
        binding: Binding,
        prompt: Encoded,
        keep: Collection[Site] = (),
        edits: Sequence[Edit] = (),
        *,
        forks: bool = False,
        cancel: Cancel = None,
    ) -> None:
        """`edits` are placed, and stay in every variant. Only with `forks` can variants start late."""
        shape = binding.shape
        self.binding, self.prompt, self.edits, self.cancel = binding, prompt, tuple(edits), cancel
        self.length = len(prompt.ids)
        with binding.using():  # or another thread's hooks would look like the user's
            forks = (
                forks and all(sites.PATTERN in x.paths for x in shape.layers) and not hooked_by_others(binding.parts)
            )
        shared = (sites.ROT_K, sites.V, sites.KEY_RANGE) if forks else ()
        kept = {FINAL, *storage.columns_for(keep), *(Site(n, kind) for n in range(shape.n_layers) for kind in shared)}
        held = storage.bytes_per_position(shape, storage.stored_sites(shape, None) | kept if forks else kept)
        require_memory(2 * self.length * held, f"A run of {self.length:,} tokens", "Use a shorter prompt.")

        self.calls = BlockCalls(binding.parts) if forks else None
        row = Row(prompt.ids, appliers(edits, shape), prompt.media)
        forward = Pass(binding, [row], kept, cancel=cancel)
        with binding.using(), nullcontext() if self.calls is None else self.calls.noting():
            forward.run()
        require_fired(row.appliers, self.length)
        self._reader = Reader(shape, [forward.segment()], prompt.ids, lambda _: binding)
        self._moved: dict[tuple[Site, torch.device], Tensor] = {}

    def read(self, site: Site) -> Tensor:
        """A new tensor, in the model's precision."""
        return self._reader.read(site, 0, self.length)

    def on(self, site: Site, device: torch.device) -> Tensor:
        """Kept there, so never write to it."""
        if (site, device) not in self._moved:
            self._moved[site, device] = self.read(site).to(device)
        return self._moved[site, device]

    def logits(self, term: Term) -> Tensor:
        """[row, vocab], of the rows that the term reads."""
        with self.binding.using():
            return self.binding.head(self.read(FINAL)[scoring.rows_of(self.binding, self.prompt, term)]).cpu()

    def score(self, term: Term, reference: Tensor | None = None) -> Tensor:
        normalized = self.read(FINAL)[scoring.rows_of(self.binding, self.prompt, term)]
        return scores(self.binding, term, normalized[None], reference)[0]

    def first_to_differ(self, position: int) -> int:
        """Where a change at `position` can first show: there in a causal model, earlier where tokens look both ways."""
        if self.prompt.media is None:
            return position
        ranges = [self.on(Site(n, sites.KEY_RANGE), torch.device("cpu")) for n in range(self.binding.shape.n_layers)]
        reach = torch.stack(ranges)[..., 1].amax(0)
        while (earlier := int((reach > position).int().argmax())) < position:
            position = earlier
        return position


def scores(binding: Binding, term: Term, normalized: Tensor, reference: Tensor | None) -> Tensor:
    """The final norm's output [run, row, d_model] -> [run]. Only what the term reads is unembedded."""
    head = binding.parts.unembed
    with binding.using():
        if term.weights is not None and binding.has_bare_head and not head.module.weight.is_meta:
            ids, weight = list(term.weights), parameter(head.module, "weight")
            bias = None if head.module.bias is None else widened(parameter(head.module, "bias")[ids])
            rows = widened(weight[ids])
            logits = binding.readout(torch.nn.functional.linear(normalized[:, -1].to(rows), rows, bias))
            return (logits @ logits.new_tensor([*term.weights.values()])).cpu()
        step = max(1, _LOGITS_AT_ONCE // (normalized.shape[1] * binding.shape.vocab_size))
        pieces = (binding.head(some.flatten(0, 1)).unflatten(0, some.shape[:2]) for some in normalized.split(step))
        return torch.cat([term.score(logits, reference).cpu() for logits in pieces])
