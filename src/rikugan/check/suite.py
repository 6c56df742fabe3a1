"""The tests of the self-check. Each yields (where, found, expected), and the worst relative error decides."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from rikugan.check.experts import experts_sum
from rikugan.check.report import CheckReport, CheckRow
from rikugan.check.tower import TowerTests
from rikugan.core.edit import Edit
from rikugan.core.errors import RikuganWarning
from rikugan.core.memory import raise_if_out_of_memory
from rikugan.core.metrics import Logit
from rikugan.core.positions import ENCODER
from rikugan.engine import runs, scoring
from rikugan.engine.capture import collect
from rikugan.engine.gradients import GradientRow, each_gradient
from rikugan.model import attention, sites
from rikugan.model.attention import widened
from rikugan.model.binding.binding import Binding
from rikugan.model.binding.feed import Feed
from rikugan.model.inputs.images import sample_image
from rikugan.model.inputs.prompts import Encoded, Prompt, encode
from rikugan.model.inputs.vision import blank_image
from rikugan.model.norms import freeze
from rikugan.model.precision import linear_in_float32
from rikugan.model.shape import ANSWER_SPAN
from rikugan.model.sites import Site
from rikugan.model.specs.parts import Part
from rikugan.model.streams.junctions import JOINING, junction
from rikugan.model.weights import is_plain, named
from rikugan.recording.recipe import Sampling
from rikugan.recording.recording import Recording

Comparisons = Iterator[tuple[str, Tensor, Tensor]]

_TEXT = "When Mary and John went to the old library, John gave a book to"
_LENGTH = 12
CACHE_TEST, BATCH_TEST = "cached equals uncached", "batched equals single"
HEAD_TEST = "the last lens row equals the logits"
_EXACT = dict.fromkeys(("float64", "float32", "float16", "bfloat16"), 0.0)
_ONE_STEP = {"float64": 1e-5, "float32": 1e-4, "float16": 8e-3, "bfloat16": 6e-2}
_END_TO_END = {"float64": 1e-4, "float32": 1e-3, "float16": 3e-2, "bfloat16": 2e-1}
"""Rounding differences grow through the layers."""
_STEP = 0.02
"""In logits: far above their rounding, and small enough for the model to be nearly linear."""
_SLOPE = dict.fromkeys(_EXACT, 5e-2)


class _Subject:
    """The model with one short input, and what several tests share."""

    def __init__(self, binding: Binding, prompt: Encoded) -> None:
        self.binding = binding
        self.shape = binding.shape
        self.prompt = prompt
        self.final = Site(self.shape.n_layers - 1, sites.RESID_POST)

    def run(self, edits: list[Edit], names: tuple[str, ...] | None = None) -> Recording:
        return runs.run(self.binding, self.prompt, edits, names)

    def layers_with(self, *kinds: str) -> list[int]:
        return [index for index, layer in enumerate(self.shape.layers) if all(kind in layer.paths for kind in kinds)]

    @cached_property
    def recorded(self) -> Recording:
        """With every site taken from its hook, so that no test compares a derivation with itself."""
        return self.run([], ("*",))

    @cached_property
    def plain_logits(self) -> Tensor:
        with self.binding.using():
            return self.binding.plain_forward(Feed(torch.tensor([self.prompt.ids]), media=self.prompt.media))[0].cpu()

    def read(self, layer: int, kind: str) -> Tensor:
        """Without the positions at which it is idle."""
        return self.working(self.recorded, Site(layer, kind))

    def working(self, rec: Recording, site: Site) -> Tensor:
        own, keys = (self.shape.working(each, self.prompt.ids) for each in (site, site.sibling(sites.K)))
        found = rec.read(site.name, own)
        return found[..., keys.start : keys.stop] if site.kind in sites.SQUARE else found


def _logits_unchanged(subject: _Subject) -> Comparisons:
    yield "", subject.recorded.logits([-1]), subject.plain_logits


def _mid_is_the_stream(subject: _Subject) -> Comparisons:
    """Differences always sum. What they need is that nothing else of the block's input reaches its output."""
    blocks = subject.binding.parts.blocks
    for layer in (layer for layer in subject.layers_with(sites.RESID_MID) if blocks[layer].by_difference):
        pre, mid, post = (Site(layer, kind).name for kind in (sites.RESID_PRE, sites.RESID_MID, sites.RESID_POST))
        if not subject.read(layer, sites.ATTN_OUT).any():
            raise _FailedError(f"the stream doesn't change before {mid}")
        restored = subject.run([Edit.scale(pre, -0.5), Edit.set(mid, subject.recorded[mid])], (post,))
        yield f"layer {layer}, from resid_mid", restored[post], subject.recorded[post]


def _parts_sum(subject: _Subject) -> Comparisons:
    yield from _mid_is_the_stream(subject)
    for layer in range(subject.shape.n_layers):
        shape, read = subject.shape.layers[layer], partial(subject.read, layer)
        stream = read(sites.RESID_PRE)
        for output in shape.outputs:
            added = sum((read(kind) for kind in JOINING[output][1:] if kind in shape.paths), read(output))
            stream = junction(subject.binding, layer, output, read).joined(stream, added)
            if output == sites.ATTN_OUT and sites.RESID_MID in shape.paths:
                yield f"layer {layer}, after attention", stream, read(sites.RESID_MID)
        later = read(sites.DEEPSTACK) if sites.DEEPSTACK in shape.paths else 0
        yield f"layer {layer}", stream + later, read(sites.RESID_POST)


def _pattern_times_v(subject: _Subject) -> Comparisons:
    for layer in subject.layers_with(sites.PATTERN, sites.Z):
        pattern = subject.read(layer, sites.PATTERN)
        values = attention.spread(subject.read(layer, sites.V).transpose(0, 1), len(pattern))
        gate = subject.read(layer, sites.GATE) if sites.GATE in subject.shape.layers[layer].paths else 1
        yield f"layer {layer}", (pattern @ values).transpose(0, 1) * gate, subject.read(layer, sites.Z)


def _heads_sum(subject: _Subject) -> Comparisons:
    """Each head alone through the real projection, which also works for offloaded and quantised weights."""
    binding = subject.binding
    for layer in subject.layers_with(sites.Z):
        z, projection = subject.read(layer, sites.Z), binding.parts.blocks[layer].o_proj
        assert projection is not None
        alone = torch.cat([torch.zeros_like(z)[None], torch.eye(z.shape[1])[:, None, :, None] * z])
        bias, *heads = binding.call(projection, alone.flatten(2).flatten(0, 1).to(binding.dtype)).float().split(len(z))
        total = _added(
            binding, layer, binding.parts.blocks[layer].attn_post, sum((head - bias for head in heads), bias)
        )
        yield f"layer {layer}", total, subject.read(layer, sites.ATTN_OUT)


def _added(binding: Binding, layer: int, post_norm: Part | None, output: Tensor) -> Tensor:
    normed = output if post_norm is None else binding.call(post_norm, output.to(binding.dtype))
    return normed * binding.parts.blocks[layer].multiplier


def _values_from_the_stream(subject: _Subject) -> Comparisons:
    """Connections and `weights` rely on the norm and the projection being the ones that attention reads through."""
    binding = subject.binding
    for layer in subject.layers_with(sites.V):
        block, stream = binding.parts.blocks[layer], subject.read(layer, sites.RESID_PRE).to(binding.dtype)
        normed = binding.call(block.attn_norm, stream) if block.attn_norm else stream
        if subject.shape.layers[layer].role == "cross":
            normed = subject.recorded.read(Site(layer, sites.RESID_PRE).name, ENCODER).to(binding.dtype)
        if getattr(binding.config, "clip_qkv", None):
            continue
        if block.v_proj is not None:
            values = subject.read(layer, sites.V)
            found = binding.call(block.v_proj, normed)
            found = binding.call(block.v_norm, found.view_as(values)).flatten(1) if block.v_norm else found
            yield f"layer {layer}", found, values.flatten(1)
        elif block.qkv_proj is not None and is_plain(block.qkv_proj):
            with binding.using():
                projection = named(binding, layer, "V")
            assert projection is not None
            weight, bias = projection
            rows = normed.to(binding.layer_device(layer))
            found = linear_in_float32(rows, weight.mT.flatten(0, 1), None if bias is None else bias.flatten())
            yield f"layer {layer}", found.cpu(), subject.read(layer, sites.V).flatten(1)


def _neurons_sum(subject: _Subject) -> Comparisons:
    binding = subject.binding
    for layer in subject.layers_with(sites.MLP_POST):
        projection = binding.parts.blocks[layer].mlp_down
        assert projection is not None
        found = binding.call(projection, subject.read(layer, sites.MLP_POST).to(binding.dtype))
        total = _added(binding, layer, binding.parts.blocks[layer].mlp_post, found)
        yield f"layer {layer}", total, subject.read(layer, sites.MLP_OUT)
    yield from experts_sum(binding, subject.prompt, subject.recorded)


def _derived_sites(subject: _Subject) -> Comparisons:
    lean = subject.run([])
    for site in subject.shape.sites:
        if site.kind not in sites.SQUARE and site not in lean.segments[0].columns:
            yield site.name, lean[site.name], subject.recorded[site.name]


def _frozen_streams(subject: _Subject) -> Comparisons:
    """Direct paths rely on a blend of the streams being linear once its gates are held."""
    if (binding := subject.binding).shape.n_streams > 1:
        stream = subject.recorded[subject.final.name]
        yield "", freeze(binding, binding.parts.final_norm, stream)(stream), subject.recorded[sites.FINAL_NORM]


def _last_lens_row(subject: _Subject) -> Comparisons:
    binding = subject.binding
    rows = None if binding.shape.pooling else [0 if binding.traits.pooled else -1]
    stream = subject.recorded.read(subject.final.name, rows).to(binding.layer_device(-1), binding.dtype)
    with binding.using():
        pooled = binding.pool(binding.call(binding.parts.final_norm, stream)[None])[0]
    yield "", binding.unembed(pooled).cpu(), subject.plain_logits
    yield from _frozen_streams(subject)


def _self_patch(subject: _Subject) -> Comparisons:
    names = [site.name for site in subject.shape.sites if site.kind not in sites.SQUARE]
    patched = subject.run([Edit.set(name, subject.recorded[name]) for name in names], (subject.final.name,))
    yield "", patched.logits([-1]), subject.plain_logits


def _edits_land(subject: _Subject) -> Comparisons:
    """For each kind of site, once: the edit reads back, and the logits move."""
    layers = subject.shape.layers
    first_of_kind = {(site.kind, layers[site.layer or 0].role): site for site in reversed(subject.shape.sites)}
    for site in first_of_kind.values():
        edited = subject.run([Edit.zero(site.name)], (site.name,))
        if torch.equal(edited.logits([-1]), subject.plain_logits.float()) and subject.recorded[site.name].any():
            raise _FailedError(f"zeroing {site.name} left the logits as they were")
        found = subject.working(edited, site).nan_to_num(neginf=0)
        yield site.name, found + 1, torch.ones_like(found)


def _cached(subject: _Subject) -> Comparisons:
    """With K and V edited, since those edits have to reach the cache."""
    if not (subject.binding.traits.generates and subject.binding.spec.takes_cache):
        return
    layers = sorted(subject.binding.cached_layers)[:1]
    edits = [Edit.scale(Site(layer, kind).name, -0.5, [1]) for layer in layers for kind in (sites.ROT_K, sites.V)]
    prompt, stacks = subject.prompt, subject.shape.stacks
    for layer in () if stacks is None else (stacks.n_encoder, stacks.n_encoder + 1):
        edits += [Edit.scale(Site(layer, kind).name, -0.5) for kind in (sites.ROT_K, sites.V)]
    start = prompt if prompt.media else Encoded(prompt.ids[: len(prompt.ids) // 2])
    generated = runs.last(
        runs.generate(subject.binding, start, Sampling(max(3, len(prompt.ids) - len(start.ids))), edits, None)
    )
    uncached = runs.run(subject.binding, replace(start, ids=tuple(generated.token_ids[:-1])), edits, None)
    yield "generation", generated[subject.final.name], uncached[subject.final.name]
    again = runs.last(runs.branch(subject.binding, generated, len(generated.token_ids) - 2, Sampling(2), None))
    yield "branch", again[subject.final.name], generated[subject.final.name]


def _batched(subject: _Subject) -> Comparisons:
    if not subject.binding.traits.reads_text:
        return
    ids = subject.prompt.ids
    short = Encoded(ids[-2:] if subject.shape.stacks is None else (*ids[:-2], ids[-1], ids[-2]))
    n = len(short.ids)
    together = collect(subject.binding, [short, subject.prompt], [subject.final], None, None, None)[
        subject.shape.name_of(subject.final)
    ]
    yield "short row", together[:n], runs.run(subject.binding, short, None, (subject.final.name,))[subject.final.name]
    yield "long row", together[n:], subject.recorded[subject.final.name]


def _gradients(subject: _Subject) -> Comparisons:
    """The backward pass refuses a part that cuts the graph. Its slope is then set against a real step."""
    binding, first = subject.binding, Site(0, sites.RESID_PRE)
    token = int(subject.plain_logits[0].abs().argmin())  # the furthest from any soft cap
    prompt = replace(subject.prompt, spans={ANSWER_SPAN: (len(subject.prompt.ids) - 1,)})
    (term,) = scoring.terms_of(binding, Logit(token), prompt)
    ((_, found),) = each_gradient(binding, [GradientRow(prompt, term)], [first], lambda _, found: found)
    gradient, stream = (widened(each[first].cpu()) for each in (found.gradients, found.values))
    if binding.rounding not in ("float32", "float64") or any(layer.n_experts for layer in subject.shape.layers):
        # A step would be lost in rounding, or cross to another expert.
        yield "", (gradient.isfinite().all() & gradient.any()).view(1, 1), torch.ones(1, 1)
        return
    longest = min(_STEP / float(gradient.norm()), float(stream.norm()) * _STEP / 10)

    def predicted_and_found(length: float) -> tuple[Tensor, Tensor]:
        step = gradient / gradient.norm() * length
        up, down = (subject.run([Edit.add(first.name, sign * step)], (first.name,)).logits([-1]) for sign in (1, -1))
        return (gradient * step).sum().view(1, 1), (up - down)[:, [token]] / 2

    yield "", *min(map(predicted_and_found, (longest, longest / 8)), key=lambda pair: _relative_error(*pair))


_TESTS: tuple[tuple[str, Callable[[_Subject], Comparisons], dict[str, float]], ...] = (
    ("logits unchanged", _logits_unchanged, _EXACT),
    ("parts sum to the residual", _parts_sum, _ONE_STEP),
    ("pattern × V gives the kernel's output", _pattern_times_v, _ONE_STEP),
    ("heads sum to the attention output", _heads_sum, _ONE_STEP),
    ("V comes from the normed stream", _values_from_the_stream, _ONE_STEP),
    ("neurons sum to the MLP output", _neurons_sum, _ONE_STEP),
    ("derived sites equal hooked ones", _derived_sites, _ONE_STEP),
    (HEAD_TEST, _last_lens_row, _ONE_STEP),
    ("a self-patch changes nothing", _self_patch, _ONE_STEP),
    ("a real edit changes the logits", _edits_land, _EXACT),
    (BATCH_TEST, _batched, _END_TO_END),
    (CACHE_TEST, _cached, _END_TO_END),
    ("gradients predict a small step", _gradients, _SLOPE),
)
_ESSENTIAL = (_parts_sum, _pattern_times_v, _derived_sites, _last_lens_row, _cached, _batched)
"""What a listed family must still pass after its owner has altered it."""


class _FailedError(Exception):
    pass


def check(binding: Binding, *, images: bool = True) -> CheckReport:
    """A vision-language model with a processor is also tested with an image, unless `images` is false."""
    rows = _rows(binding, [test for _, test, _ in _TESTS], images=images)
    return CheckReport(binding.shape.name, binding.shape.dtype, (*rows, *(_tower_rows(binding) if images else ())))


def _tower_rows(binding: Binding) -> Iterator[CheckRow]:
    if binding.shape.vision is None or not hasattr(binding.processor, "image_processor"):
        return
    tests = TowerTests(binding, encode(binding, Prompt("a", sample_image(), tiles=False)))
    for name, test in (
        ("the tower's parts sum to its residual", tests.parts_sum),
        ("the tower's pattern × V gives its kernel's output", tests.pattern_times_v),
        ("an edit of the tower reaches the text", tests.edits_reach_the_text),
        ("the tower's boxes hold their pixels", tests.boxes_hold_the_pixels),
    ):
        with binding.watch.alone():
            row = _row(name, test(), _ONE_STEP[binding.rounding])
        yield row


def first_failure(binding: Binding, *, essential: bool = False) -> tuple[int, CheckRow] | None:
    """How many tests passed before one failed, and that one. A model without gradients is still of use."""
    tests = _ESSENTIAL if essential else [test for _, test, _ in _TESTS if test is not _gradients]
    rows = _rows(binding, tests, images=not essential)
    return next(((passed, row) for passed, row in enumerate(rows) if not row.ok), None)


def _rows(binding: Binding, tests: Container[object], *, images: bool) -> Iterator[CheckRow]:
    subjects = {"": _Subject(binding, _short_input(binding))}
    if images and binding.spec.task == "vision-language" and hasattr(binding.processor, "image_processor"):
        subjects[", with an image"] = _Subject(binding, encode(binding, Prompt("a", sample_image(), tiles=False)))
    for suffix, subject in subjects.items():
        for name, test, limits in _TESTS:
            if test in tests and (not suffix or test in (_logits_unchanged, _parts_sum, _pattern_times_v, _cached)):
                with binding.watch.alone(), warnings.catch_warnings(action="ignore", category=RikuganWarning):
                    row = _row(name + suffix, test(subject), limits[binding.rounding])
                yield row


def _short_input(binding: Binding) -> Encoded:
    if not binding.traits.reads_text:
        return encode(binding, blank_image(binding.config))
    shape, tokenizer = binding.shape, binding.vocabulary.tokenizer
    length = min(_LENGTH, (shape.context_length or _LENGTH + 1) - 1)
    ids = [] if tokenizer is None else tokenizer.encode(_TEXT)[:length]
    # A tokenizer for proteins, say, makes one unknown token of every word, and then attention changes nothing.
    if len(ids) < length or max(ids) >= shape.n_tokens or 2 * len(set(ids)) < length:
        ids = [(3 + 7 * position) % shape.n_tokens for position in range(length)]
    if (stacks := shape.stacks) is not None:
        words = [token for token in ids if token != stacks.start_id]
        return encode(binding, {"input_ids": words[:4], "decoder_input_ids": words[4:]})
    return Encoded(tuple(ids))


def _row(name: str, comparisons: Comparisons, tolerance: float) -> CheckRow:
    try:
        errors = [(_relative_error(found, expected), where) for where, found, expected in comparisons]
    except Exception as error:  # a wrong spec can break anywhere, and that is a finding
        raise_if_out_of_memory(error)
        return CheckRow(name, False, None, tolerance, str(error) or type(error).__name__)
    if not errors:
        return CheckRow(name, True, None, tolerance, "doesn't apply to this model")
    worst, where = max(errors)
    if not math.isfinite(worst):
        return CheckRow(name, False, None, tolerance, f"NaN or infinity {where}".strip())
    return CheckRow(name, worst <= tolerance, worst, tolerance, "" if worst <= tolerance else where)


def _relative_error(found: Tensor, expected: Tensor) -> float:
    """Position by position, so that one huge activation can't hide a fault in the others."""
    if found.shape != expected.shape:
        raise _FailedError(f"the shapes {list(found.shape)} and {list(expected.shape)} differ")
    found, expected = found.double().flatten(1), expected.double().flatten(1)
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-12)
    return float(errors.nan_to_num(nan=math.inf, posinf=math.inf).max())
