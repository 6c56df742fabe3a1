"""What a direction in a layer's stream becomes by the last block: through a Jacobian lens, or measured by a push.

A push adds the direction at every token of one ordinary input, and takes the mean change of the last stream. It costs
a pass of the later layers over that input.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from rikugan.core.edit import Edit
from rikugan.core.errors import FileError, PromptError, RikuganWarning
from rikugan.data import neutral
from rikugan.data.corpus import Corpus
from rikugan.engine.capture import after_bos
from rikugan.engine.edits.placing import place_all
from rikugan.engine.passes.copying import to_host
from rikugan.engine.runs import Cancel
from rikugan.engine.scoring import answer_rows
from rikugan.engine.sweep.baseline import BaselineBatch
from rikugan.engine.sweep.sweeping import Sweep
from rikugan.methods.layers import stream_site
from rikugan.methods.lenses import locations
from rikugan.methods.why.naming.keeping import Remembered
from rikugan.methods.why.naming.writes import Written
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.framing import closed
from rikugan.model.inputs.prompts import Encoded, encode
from rikugan.model.inputs.vision import blank_image
from rikugan.store.artifacts import LENSES, Store

_TEXT = "It was late in the year when they first heard about it. Most people said that the new one would be better, but"
"""It has no topic, since a push can make a model repeat what it has read."""
_MOST_TOKENS = 28
_SIZE = 0.05
"""Of a push, as a share of the stream's length. At five times this, random directions begin to read as words."""
_LAYERS_AHEAD = 2
"""A lens's matrix also serves so many layers before its own, since the stream carries a direction on unchanged."""


def ordinary_input(binding: Binding) -> Encoded:
    """Without a tokenizer it is random tokens, and without an image processor random pixels."""
    generator, shape = torch.Generator().manual_seed(0), binding.shape
    length = min(_MOST_TOKENS, shape.context_length or _MOST_TOKENS)
    if not binding.traits.reads_text:
        with suppress(PromptError):
            return encode(binding, neutral.images(1)[0])
        return encode(binding, {"pixel_values": blank_image(binding.config)})
    if binding.stacks is not None:
        text = _TEXT if binding.vocabulary.tokenizer else [3 + n % (shape.vocab_size - 3) for n in range(length)]
        return encode(binding, next(Corpus([text], length).windows(binding)))
    with suppress(PromptError):
        prompt = after_bos(binding, _TEXT)
        return replace(prompt, ids=closed(binding, prompt.ids, length), spans={})
    return Encoded(tuple(torch.randint(shape.n_tokens, (length,), generator=generator).tolist()))


def lens_matrices(binding: Binding) -> Mapping[int, Tensor]:
    """Those of the model's best Jacobian lens on this machine, if any. It is read again only when the files change."""
    if not binding.traits.generates:
        return {}
    kept, files = Remembered(binding, "lens"), []
    for file in Store().paths(LENSES, "jacobian"):
        with suppress(OSError):
            files.append((file, file.stat().st_mtime_ns))
    edition = (*files, locations.can_fetch(binding.shape))
    if (matrices := kept.get(edition)) is None:
        try:
            lens = locations.best("jacobian", binding.shape)
        except FileError as error:
            lens = None
            warnings.warn(f"The Jacobian lens was passed over. {error}", RikuganWarning, stacklevel=2)
        matrices = kept.put({} if lens is None else lens.matrices, edition)
    found: Mapping[int, Tensor] = matrices
    return found


def through_lens(matrices: Mapping[int, Tensor], written: Written) -> Tensor | None:
    """None if the lens has no layer near enough."""
    layer = written.stream.layer or 0
    near = [each for each in range(layer, layer + _LAYERS_AHEAD + 1) if each in matrices]
    return matrices[near[0]] @ written.direction if near else None


def pushed(binding: Binding, pushes: Sequence[Written], cancel: Cancel) -> Iterator[Tensor]:
    """[d_model] for each, on the last layer's device. Give them by layer, so that a pass can start late."""
    prompt, last = ordinary_input(binding), stream_site(binding.shape.n_layers - 1)
    streams = list({each.stream for each in pushes})
    (base,) = BaselineBatch(binding, [prompt], {last, *streams}, forks=True, cancel=cancel).runs()
    working = {site: binding.shape.working(site, prompt.ids)[1:] for site in streams}
    lengths = to_host(
        [base.read(site)[own.start : own.stop].float().norm(dim=-1).median() for site, own in working.items()]
    )
    sizes = {site: _SIZE * length for site, length in zip(streams, lengths, strict=True)}
    # Position 0 is a text's attention sink, and where a classifier's answer is read.
    where, read = (None, slice(len(answer_rows(binding, prompt)))) if binding.traits.pooled else (slice(1, None),) * 2
    if binding.stacks is not None:
        read = slice(binding.shape.source_length(prompt.ids) + 1, None)
    edits = (Edit.add(each.stream.name, each.direction * sizes[each.stream], where) for each in pushes)
    variants = ((base, place_all(edit, binding.shape, prompt, base.length)) for edit in edits)
    for seen in Sweep(base.batch).values(variants, [last]):
        assert seen is not None
        after = seen[last][read].float()
        yield (after - base.read(last)[read].to(after)).mean(0)
