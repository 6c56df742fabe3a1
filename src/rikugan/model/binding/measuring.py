"""Measuring a model as it is bound: one trial pass, and the shape that follows from it."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from rikugan.model import sites
from rikugan.model.binding import whole
from rikugan.model.binding.feed import Feed
from rikugan.model.binding.survey import Survey
from rikugan.model.binding.tap import mentions_rotation
from rikugan.model.inputs.media import Media, TokenLayout
from rikugan.model.inputs.vision import blank_image, patching_of
from rikugan.model.readout import Readout, find_readout, probe_like, with_divisor
from rikugan.model.seq2seq import surveying
from rikugan.model.shape import LayerShape, ModelShape
from rikugan.model.sites import Site
from rikugan.model.specs.parts import Block, LayoutError

if TYPE_CHECKING:
    from rikugan.model.binding.binding import Binding


def trial_pass(binding: Binding) -> tuple[Survey, Readout, int]:
    """What one short pass shows, what follows the unembedding, and how many logits there are."""
    traits, cached = binding.traits, binding.traits.generates and binding.spec.takes_cache
    image = None if traits.reads_text else Media({"pixel_values": blank_image(binding.config)}, TokenLayout((0,)))
    feed = Feed(torch.tensor([[3, 4, 5]]), media=image, cache=binding.new_cache() if cached else None)
    if binding.stacks is not None:
        feed = Feed(torch.tensor([surveying.trial_ids(binding.stacks)]))
    headless = [layer for layer, block in enumerate(binding.parts.blocks) if block.o_proj is None]
    survey, probes, thread = Survey(feed.cache, headless, of_patches=not traits.reads_text), [], threading.get_ident()
    if not binding.parts.linear_head or traits.output == "embedding":
        return survey, Readout(), binding.forward(feed, survey, survey).shape[-1]

    given = list[Tensor]()

    def probe(module: nn.Module, args: Any, raw: Tensor) -> Tensor | None:
        if threading.get_ident() != thread:
            return None
        given.append(args[0])
        probes.append(probe_like(raw))
        return probes[-1].clone()

    with binding.parts.unembed.module.register_forward_hook(probe):
        logits = binding.forward(feed, survey, survey)
    if not probes:
        raise LayoutError(f"The model never called {binding.parts.unembed.path}, its supposed unembedding.")
    readout = find_readout(binding.config, probes[-1].reshape(-1, probes[-1].shape[-1])[-1], logits)
    if binding.stacks is not None:
        readout = surveying.with_input_scale(readout, survey.seen[Site(None, sites.FINAL_NORM)], given[-1])
    elif (final := survey.seen.get(Site(None, sites.FINAL_NORM))) is not None and traits.generates:
        unbiased = getattr(binding.parts.unembed.module, "bias", None) is None
        readout = with_divisor(readout, binding.config, final, given[-1]) if unbiased else readout
    return survey, readout, logits.shape[-1]


def shape_of(binding: Binding, survey: Survey, n_logits: int, revision: str | None) -> ModelShape:
    last = survey.seen.get(Site(len(binding.parts.blocks) - 1, sites.RESID_POST))
    if last is None:
        raise LayoutError(f"The model never called {binding.parts.final_norm.path}, its supposed final norm.")
    config, parts, output = binding.model.config, binding.parts, binding.traits.output
    limit = whole.context_of(binding) if binding.traits.reads_text else None if binding.spec.any_size else last.shape[1]
    outside = {sites.EMBED: parts.embed, sites.FINAL_NORM: parts.final_norm}
    embedded = survey.seen.get(Site(None, sites.EMBED), last)
    own_attention = binding.spec.own_attention
    rotates = own_attention and mentions_rotation(parts.attention_modules)

    def layer_shape(layer: int, block: Block) -> LayerShape:
        unwatched = bool(parts.seam and block.attn and mentions_rotation([block.attn.module]))
        return survey.layer_shape(layer, block, own_attention=own_attention, rotates=rotates or unwatched)

    return ModelShape(
        name=config.name_or_path or type(binding.model).__name__,
        revision=revision,
        family=binding.spec.name,
        dtype=str(last.dtype).removeprefix("torch."),
        fingerprint=binding.state.identity.fingerprint,
        n_parameters=sum(weight.numel() for weight in binding.model.parameters()),
        d_model=last.shape[-1] // parts.n_streams,
        n_streams=parts.n_streams,
        vocab_size=n_logits,
        context_length=limit if limit and limit > 0 else None,
        paths={kind: part.path for kind, part in outside.items() if part and Site(None, kind) in survey.seen},
        layers=tuple(layer_shape(layer, block) for layer, block in enumerate(parts.blocks)),
        task=binding.spec.task,
        identity=binding.state.identity,
        pooling=binding.spec.pooling,
        patching=None if binding.traits.reads_text else patching_of(binding.config, last.shape[1]),
        separate_outputs=whole.scores_separately(binding, n_logits),
        d_embed=None if embedded.shape[-1] == last.shape[-1] else embedded.shape[-1],
        mask_id=getattr(binding.vocabulary.tokenizer, "mask_token_id", None) if output == "token" else None,
        n_input_tokens=binding.config.vocab_size
        if binding.traits.reads_text and not binding.traits.gives_words
        else None,
    )
