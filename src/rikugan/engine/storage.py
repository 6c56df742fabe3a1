"""Which sites a run stores, whether it is lean, and how much memory that takes."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch

from rikugan.core.errors import Advice, ArgumentError, OtherModelError, SiteError, UnsupportedModelError, index_in
from rikugan.core.memory import free_memory, require_memory
from rikugan.engine.forward import Pass, Row
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.media import Media
from rikugan.model.inputs.vision import blank_image, from_processed
from rikugan.model.precision import HALVES
from rikugan.model.shape import ModelShape
from rikugan.model.sites import Site
from rikugan.recording.lean.listener import RECOMPUTED
from rikugan.recording.reader import Reader, is_derived
from rikugan.recording.recipe import Recipe
from rikugan.recording.segment import LeanPasses, Segment

DEFAULT = "default"
_BYTES = {"float64": 8, "float32": 4}
_most_full_bytes: ContextVar[float] = ContextVar("most_full_bytes", default=math.inf)
_proved: WeakKeyDictionary[Binding, bool] = WeakKeyDictionary()


def plan(binding: Binding, recipe: Recipe, horizon: int, edited: Sequence[Site]) -> tuple[set[Site], bool]:
    """The sites to store at up to `horizon` positions, and whether that is lean. What can't fit is refused."""
    shape, asked = binding.shape, recipe.lean
    require_choice(asked, recipe.sites)

    def size(kept: set[Site]) -> int:
        return horizon * bytes_per_position(shape, kept | set(edited))

    kept = stored_sites(shape, recipe.sites) | columns_for(site for site in edited if site.kind in sites.SQUARE)
    wanted = asked or (
        asked is None and recipe.sites is None and size(kept) > min(_most_full_bytes.get(), free_memory())
    )
    obstacle = why_not_lean(binding) if wanted else None
    if lean := bool(wanted) and obstacle is None:
        kept = lean_sites(binding) | outputs_of_edited_attention(shape, edited)
    advice = "Use fewer tokens" + Advice(", or record less, as in sites=['hook_resid_post']") + "."
    if obstacle is not None:
        advice = f"It can't be lean, since {obstacle}. " + advice
    elif not lean and size(kept) > horizon * bytes_per_position(shape, lean_sites(binding)):
        advice += Advice(" Without sites=, layers= and lean=False, a recording that won't fit is made lean.")
    require_memory(size(kept), f"Recording {horizon:,} positions" + (", even lean," if lean else ""), advice)
    return kept, lean


def require_choice(lean: bool | None, names: Iterable[str] | None) -> None:
    if lean not in (None, True, False):
        raise ArgumentError(f"lean is {lean!r:.40}, but it must be True, False, or None to let memory decide.")
    if lean and names is not None:
        raise ArgumentError("A lean recording has every site, so lean=True can't go with sites= or layers=.")


@contextmanager
def lean_above(n_bytes: int) -> Iterator[None]:
    """Recordings that are begun meanwhile, in this thread, are lean if they would be larger than this in full."""
    token = _most_full_bytes.set(n_bytes)
    try:
        yield
    finally:
        _most_full_bytes.reset(token)


def lean_sites(binding: Binding) -> set[Site]:
    """The stream, keys and values, and what is small or comes from outside the block: routing and DeepStack.

    A linear-attention layer's state is never recorded, so its output is kept.
    """
    shape = binding.shape
    kept = {site for site in stored_sites(shape, None) if site.kind not in RECOMPUTED}
    kept |= {Site(layer, sites.ATTN_OUT) for layer, block in enumerate(binding.parts.blocks) if block.linear}
    kept |= {Site(layer, kind) for layer, block in enumerate(binding.parts.blocks) for kind in block.by_difference}
    return kept | {site.sibling(sites.LENGTHS[site.kind]) for site in shape.sites if site.kind in sites.LENGTHS}


def outputs_of_edited_attention(shape: ModelShape, edited: Iterable[Site]) -> set[Site]:
    """A block that is run again attends as if unedited, and then goes on from these."""
    squares = (site for site in edited if site.kind in sites.SQUARE)
    return {site.sibling(sites.Z if site.sibling(sites.Z) in shape.sites else sites.ATTN_OUT) for site in squares}


def as_lean(binding: Binding, segment: Segment, ids: Sequence[int], media: Media | None) -> Segment:
    """The segment of one pass, with what it takes to repeat that pass."""
    rotates_alike = binding.stable_length(segment.start + 1) == binding.stable_length(segment.stop)
    whole = not binding.traits.causal or (media is not None and segment.start == 0)
    exact = binding.rounding in HALVES or whole or not rotates_alike
    return replace(segment, lean=LeanPasses(segment.start, (segment.stop,), tuple(ids), exact, segment.columns))


def why_not_lean(binding: Binding) -> str | None:
    if binding.hooked:
        return "the model has hooks of yours, whose effects can't be computed again"
    if binding.shape.lenders:
        return "its last layers attend with earlier ones' K and V, and so can't be run again by themselves"
    if any(layer.picks_keys for layer in binding.shape.layers) or any(x.compressed_keys for x in binding.parts.blocks):
        return "its attention keeps compressed keys, which aren't recorded, so its blocks can't be run again"
    if binding.stacks is not None:
        return "an encoder-decoder's layers can't be run again by themselves"
    if binding not in _proved:
        with binding.using():
            _proved[binding] = _recomputes_rightly(binding)
    return None if _proved[binding] else "this model's blocks can't be run again by themselves"


def _recomputes_rightly(binding: Binding) -> bool:
    """A short prompt and one more token, recorded both ways. Layers with the same sites are tried once."""
    shape, blocks = binding.shape, binding.parts.blocks
    restorable = all(
        block.linear or not block.attn or layer in binding.cached_layers for layer, block in enumerate(blocks)
    )
    traits = binding.traits
    if traits.generates and (binding.cache_fault is not None or not restorable):
        return False
    patches, media = (
        ([], None) if traits.reads_text else from_processed(binding, {"pixel_values": blank_image(binding.config)})
    )
    passes = [patches] if media else [[3, 4, 5], [6]][: 2 if traits.generates else 1]
    kept, cache = lean_sites(binding), binding.new_cache() if traits.generates else None
    full, lean = list[Segment](), list[Segment]()
    for ids in passes:
        start = full[-1].stop if full else 0
        forward = Pass(binding, [Row(ids, (), media)], kept | stored_sites(shape, None), start=start, cache=cache)
        forward.run()
        full.append(forward.segment())
        columns = {site: column for site, column in full[-1].columns.items() if site in kept}
        lean.append(as_lean(binding, replace(full[-1], columns=columns), ids, media))
    readers = [Reader(shape, segments, (), lambda _: binding, media) for segments in (lean, full)]
    tried = {(*layer.paths, layer.rotary): index for index, layer in enumerate(shape.layers)}.values()
    tolerance = 1e-2 if binding.rounding in HALVES else 1e-4
    try:
        for site in (site for site in shape.sites if site.layer in tried and site.kind in RECOMPUTED):
            found, expected = (reader.read(site, 0, full[-1].stop).float() for reader in readers)
            if not torch.dist(found, expected) <= tolerance * expected.norm():
                return False
    except (RuntimeError, TypeError, LookupError, ValueError, AttributeError, OtherModelError, UnsupportedModelError):
        return False
    return True


def stored_sites(shape: ModelShape, names: Iterable[str] | None) -> set[Site]:
    """For `sites=`. The last stream is always there, since the logits are rebuilt from it."""
    wanted = [site for name in ([DEFAULT] if names is None else names) for site in _named(shape, name)]
    if not wanted and not shape.tower_sites(names or ()):
        raise SiteError("sites= and layers= select nothing. Name at least one, such as 'blocks.0.hook_resid_post'.")
    return columns_for([*wanted, Site(shape.n_layers - 1, sites.RESID_POST)])


def in_layers(shape: ModelShape, names: tuple[str, ...] | None, layers: Iterable[int]) -> tuple[str, ...]:
    """`sites=` narrowed to some layers."""
    chosen = {index_in(layer, shape.n_layers, "layer", negative=True) for layer in layers}
    asked = {site for name in names or [DEFAULT] for site in _named(shape, name)}
    own = (site.name for site in shape.in_order(asked) if site.layer in (*chosen, None))
    return (*filter(sites.in_tower, names or ()), *own)


def _named(shape: ModelShape, name: str) -> list[Site]:
    if sites.in_tower(name):  # they are no columns, and `Recipe.tower` holds them
        return []
    if name != DEFAULT:
        return shape.matching([name])
    return [site for site in shape.sites if not is_derived(shape, site) or site.kind in sites.SQUARE]


def columns_for(wanted: Iterable[Site]) -> set[Site]:
    """Patterns grow with the square of the length, so they are always rebuilt from Q and K."""
    rebuilt_from = (sites.ROT_Q, sites.ROT_K, sites.KEY_RANGE)
    return {
        site.sibling(kind) for site in wanted for kind in (rebuilt_from if site.kind in sites.SQUARE else (site.kind,))
    }


def bytes_per_position(shape: ModelShape, stored: Collection[Site]) -> int:
    """Sites that hold the same tensor count once."""

    def is_alias(site: Site) -> bool:
        if site.layer is None:
            return False
        if site.kind == sites.RESID_POST:
            return Site(site.layer + 1, sites.RESID_PRE) in stored
        twin = {sites.ROT_Q: sites.Q, sites.ROT_K: sites.K}.get(site.kind)
        return twin is not None and not shape.layers[site.layer].rotary and site.sibling(twin) in stored

    counted = (site for site in stored if site in shape.sites and site.kind not in sites.SQUARE and not is_alias(site))
    return sum(math.prod(n or 1 for n in shape.dims(site)) for site in counted) * _BYTES.get(shape.dtype, 2)
