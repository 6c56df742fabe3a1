"""Which spec a model gets. A listed family is trusted while it is as transformers built it; all else is checked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rikugan.check import outlines
from rikugan.check.diagnosis import encoder_obstacle, hindrance, obstacle
from rikugan.check.fitting import Attempt, Fitting, failure_of
from rikugan.check.suite import BATCH_TEST, CACHE_TEST, HEAD_TEST, first_failure
from rikugan.core.errors import Advice, ArgumentError, UnsupportedModelError
from rikugan.model.binding.binding import Binding
from rikugan.model.identity.inventory import own_forward
from rikugan.model.identity.watch import Watch
from rikugan.model.specs import families
from rikugan.model.specs.encoders import with_settings
from rikugan.model.specs.image_encoders import with_parts_of
from rikugan.model.specs.layouts import LAYOUTS
from rikugan.model.specs.parts import Parts, find_parts
from rikugan.model.specs.spec import ModelSpec
from rikugan.model.specs.tasks import TASKS

_HOW = Advice(
    "To describe its layout, pass rk.Prober(model, processor, spec=rk.ModelSpec(...)), "
    "or call rk.register_spec before rk.load: see docs/models.md.",
    page="Choose a model of another family.",
)
_CAUSES: dict[str | None, str] = {
    BATCH_TEST: "In a batch, padding changes its values, and sweeps and corpora rely on batches.",
    HEAD_TEST: "Calling the modules that follow its blocks doesn't give its logits, so Rikugan can't repeat its head.",
}
"""By the test that a model fails even with each block taken whole."""
_TRUSTED = ("torch.", "transformers.", "peft.")


def bind(model: Any, processor: Any, spec: ModelSpec | None, revision: str | None) -> Binding:
    admit = partial(_admitted, model, processor, spec)
    binding = admit(Watch(model), revision)
    binding.admit = admit
    return binding


def _admitted(model: Any, processor: Any, spec: ModelSpec | None, watch: Watch, revision: str | None) -> Binding:
    def bound(chosen: ModelSpec) -> Binding:
        _require_numbered(model, find_parts(model, chosen))
        return Binding(model, processor, chosen, revision, watch)

    model_type, fitting = getattr(model.config, "model_type", ""), Fitting(model, bound)
    given = spec or getattr(model, "rikugan_spec", None) or families.registered(model_type)
    if given is not None and not isinstance(given, ModelSpec):
        raise ArgumentError(f"A spec must be an rk.ModelSpec, not {type(given).__name__}.")
    if given is not None:
        return _proved(model, watch, fitting, [given], guessed=False)
    row, inner = _row_of(model, model_type), families.listed(model.config.get_text_config().model_type)
    if row is None:
        return _proved(model, watch, fitting, _guesses(model, inner), guessed=True)
    if row.task == "vision-language":
        if inner is None:
            return _proved(model, watch, fitting, [families.with_blocks_of(row, x) for x in LAYOUTS], guessed=True)
        row = families.with_blocks_of(row, inner)
    return _checked_if_altered(bound(row))


def _guesses(model: Any, inner: ModelSpec | None) -> Sequence[ModelSpec]:
    """`inner` is the row of its language model: an encoder's that it uses to write, or one that it wraps."""
    if inner is None or inner.encoder is not None:
        return LAYOUTS
    name = f"unlisted, like {inner.name}"
    if inner.task == "fill-mask":
        return [replace(inner, name=name, task="text")]
    return [*LAYOUTS, replace(families.with_blocks_of(LAYOUTS[0], inner), name=name)]


def _row_of(model: Any, model_type: str) -> ModelSpec | None:
    name, rows = type(model).__name__, families.rows_of(model_type)
    if not rows or (rows[0].encoder is not None and not model.config.is_encoder_decoder):  # one stack, used alone
        return None
    if rows[0].task == "fill-mask" and getattr(model, "can_generate", bool)() and not outlines.fills_masks(model):
        return None
    if rows[0].encoder is not None:
        if not hasattr(model, "lm_head"):
            raise UnsupportedModelError(
                f"{name} has no head that writes text, which is the one that Rikugan reads on an encoder-decoder."
            )
        return rows[0]
    has_head = any(path.rpartition(".")[2] in ("classifier", "lm_head") for path, _ in model.named_modules())
    is_bare = getattr(model, "base_model", None) is model and not has_head
    own = (kind.__name__ for kind in type(model).__mro__ if kind.__module__.startswith("transformers.models."))
    row = families.row_of_class(model_type, own)
    embeds = row is not None and TASKS[row.task].output == "embedding"
    if is_bare and not embeds:
        raise UnsupportedModelError(f"{name} has no output head. Pass the whole model, as rk.load gives it.")
    if row is None or (embeds and row.output == "last_hidden_state" and not is_bare):
        heads = ", ".join(TASKS[each.task].noun for each in rows)
        raise UnsupportedModelError(
            f"{name} has a head that Rikugan doesn't read. A model of its family can be: {heads}."
            + Advice(" To look inside its encoder, pass model.base_model.")
        )
    if not TASKS[row.task].causal and getattr(model.config, "is_decoder", False):
        raise UnsupportedModelError(f"{name} is an encoder whose config makes it a decoder. Set is_decoder to false.")
    return with_parts_of(with_settings(row, model.config), model)


def _numbers(parts: Parts) -> list[int]:
    """The slot of the cache that each block uses."""
    if parts.seam is not None:  # each stack counts from 0
        n = parts.seam.n_encoder
        own = (
            getattr(block.attn and block.attn.module, "layer_idx", at // 2) for at, block in enumerate(parts.blocks[n:])
        )
        return [*range(n), *(n + 2 * number + at % 2 for at, number in enumerate(own))]
    own = (getattr(block.attn and block.attn.module, "layer_idx", None) for block in parts.blocks)
    return [layer if number is None else number for layer, number in enumerate(own)]


def _require_numbered(model: Any, parts: Parts) -> None:
    """Positions are counted in the cache's first slot, and a layer's kind goes by its place in the list."""
    numbers = _numbers(parts)
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or []
    moved = any(kinds[n : n + 1] != kinds[layer : layer + 1] for layer, n in enumerate(numbers))
    if 0 not in numbers or len(set(numbers)) < len(numbers) or moved:
        raise UnsupportedModelError(
            f"{type(model).__name__} is refused. Its blocks were removed, copied or moved, but keep the numbers "
            f"{numbers}, so its own generation would be wrong. "
            + Advice(
                "To remove layers, use p.prune.build(layers) on the whole model. Or set each attention's layer_idx, "
                "and the config's num_hidden_layers and layer_types.",
                page="Load the whole model, and remove layers in Prune.",
            )
        )


def _checked_if_altered(binding: Binding) -> Binding:
    blocks = [block.whole.module for block in binding.parts.blocks]
    foreign = (
        own_forward(module) or not type(module).__module__.startswith(_TRUSTED)
        for block in blocks
        for module in block.modules()
    )
    altered = _numbers(binding.parts) != list(range(len(blocks))) or any(foreign)
    if altered and (failed := first_failure(binding, essential=True)):
        reason = f"Its blocks are not as transformers built them. {failure_of(failed[1])}"
        if failed[1].name != CACHE_TEST:
            raise UnsupportedModelError(f"{type(binding.model).__name__} is refused. {reason}")
        binding.cache_fault, binding.resumable = reason, False  # whole passes are still right
    return binding


def _proved(model: Any, watch: Watch, fitting: Fitting, specs: Sequence[ModelSpec], *, guessed: bool) -> Binding:
    """A refusal names what the model does that no spec could describe, or else how the best spec failed."""
    fit, name = fitting.best if guessed else fitting.only, type(model).__name__
    found, cause = fit(specs), None
    writes = found.spec.task in ("text", "vision-language") and getattr(model, "can_generate", bool)()
    if writes and not model.config.is_encoder_decoder and not (found.binding and found.binding.resumable):
        with watch.holding():  # a layer with no K and V in the cache may keep its state in the model itself
            cause = obstacle(model)
    if cause is not None and cause.only_cached:
        found = fit([replace(spec, takes_cache=False) for spec in specs])
        if found.binding is not None:
            found.binding.cache_fault = cause.reason
    elif cause is not None and cause.sees_later and guessed and not found.binding and outlines.fills_masks(model):
        writes = False  # one class serves both ends
    elif cause is not None:
        raise UnsupportedModelError(f"{name} is refused. {cause.reason}")
    if found.binding is not None:
        return found.binding
    if not guessed:
        raise UnsupportedModelError(f"{name} is refused. {found.reason}" + ("\n" + _HOW if found.spec_may_help else ""))
    raise UnsupportedModelError(f"{name} is refused. " + _why_unlisted(model, watch, fitting, found, writes=writes))


def _why_unlisted(model: Any, watch: Watch, fitting: Fitting, nearest: Attempt, *, writes: bool) -> str:
    """It advises a spec only after one has passed the self-check on this very model."""
    no_row = f"family `{model.config.model_type}` has no row, and"
    if model.config.is_encoder_decoder:
        return f"The encoder-decoder {no_row} layouts are guessed only for models that have one stack."
    with watch.holding():
        if not writes and (reason := encoder_obstacle(model)):
            return reason
        specs = outlines.of(model, writes=writes, takes_cache=nearest.spec.takes_cache)
    attempts = [fitting.attempt(spec) for spec in specs]
    if not writes:
        reason = f"The {no_row} layouts are guessed only for models that write text."
    elif nearest.progress and not nearest.spec_may_help:
        reason = nearest.reason
    else:
        reason = f"The {no_row} none of the layouts that Rikugan guesses fits it."
        reason += "" if "`blocks`" in nearest.reason else f" With the nearest: {nearest.reason}"
    if passed := next((each.spec for each in attempts if each.binding), None):
        return f"{reason}\n" + Advice(f"{outlines.advice(passed)}\n") + _HOW
    with watch.holding():
        hindered = hindrance(model)
    if hindered or not attempts:
        return hindered or f"Its head is none that Rikugan reads. {reason}"
    if attempts[0].test in _CAUSES:
        return _CAUSES[attempts[0].test]
    if writes:
        return reason
    return f"The {no_row} even a spec that takes each block whole doesn't fit it. {attempts[0].reason}"
