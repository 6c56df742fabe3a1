"""Try the classes of the installed transformers as tiny random models, and write docs/architectures.md.

A class is accepted if Rikugan binds it, `check()` passes, and its outputs, streams and patterns are those of
transformers' own eager model. With model types as arguments, it only prints their verdicts.
"""

from __future__ import annotations

import ast
import re
import signal
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers.models.auto import modeling_auto

import rikugan as rk
from rikugan.model.specs import families
from rikugan.model.specs.tasks import LOADERS, TASKS, Task
from scripts.tiny_models import IMAGE_SIZE, tiny_model

TARGET = Path(__file__).resolve().parent.parent / "docs" / "architectures.md"
Outcome = Literal["accepted", "wrong", "refused", "not built"]
_MOST_SECONDS = 40
"""Of the processor's time, for one class."""
_TOLERANCE = 1e-3
_IDS = [45, 117, 63, 42, 88, 123, 211, 60, 31, 99, 140, 77]
_N_SOURCE = 7
_PATTERN = "attn.hook_pattern"
_NEED_MORE = (
    "gemma4_assistant",
    "gemma4_unified_assistant",
    "musicgen",
    "musicgen_melody",
    "shieldgemma2",
    "voxtral_realtime",
)
"""They take more than token ids or an image, so that failing on those says nothing of how they were built."""
_CLASSES: dict[Task, Any] = {
    "text": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "fill-mask": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "classify": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}


class Verdict(NamedTuple):
    model_type: str
    task: Task
    outcome: Outcome
    detail: str


class _OutOfTime(BaseException):
    """No handler of ordinary errors may swallow it."""


def candidates() -> list[tuple[str, Task]]:
    """Every class with one of the four heads, and every other type that is listed. Convolutional nets are left out."""
    tasks = {(name, kind): task for task, names in _CLASSES.items() for name, kind in names.items()}  # the last holds
    found = [(name, task) for (name, _), task in tasks.items() if task != "classify" or _has_attention(name)]
    seen = {name for name, _ in found}
    for name in modeling_auto.MODEL_MAPPING_NAMES.keys() | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        if name not in seen and (row := families.listed(name)) and row.task != "text":
            found.append((name, row.task))
    return sorted(found)


def _has_attention(model_type: str) -> bool:
    kind = transformers.CONFIG_MAPPING[model_type]
    return any(hasattr(kind, name) for name in ("num_attention_heads", "num_heads", "vision_config"))


def _inputs(config: Any, task: Task) -> dict[str, Tensor]:
    if config.model_type == "siglip2":  # it takes patches, and no picture
        grid = {"pixel_attention_mask": torch.ones(1, 16, dtype=torch.long), "spatial_shapes": torch.tensor([[4, 4]])}
        return {"pixel_values": torch.ones(1, 16, 192), **grid}
    if not TASKS[task].reads_text:
        return {"pixel_values": torch.randn(1, 3, IMAGE_SIZE, IMAGE_SIZE, generator=torch.Generator().manual_seed(0))}
    if task != "seq2seq" or not config.is_encoder_decoder:
        return {"input_ids": torch.tensor([_IDS])}
    start = getattr(config, "decoder_start_token_id", None) or 0
    return {"input_ids": torch.tensor([_IDS[:_N_SOURCE]]), "decoder_input_ids": torch.tensor([[start, *_IDS[-4:]]])}


def _built(model_type: str, task: Task) -> tuple[Any, bool]:
    """A model that runs by itself, and whether sizes had to be filled in for it."""

    def attempt(generous: bool) -> tuple[Any, bool]:
        model = tiny_model(model_type, getattr(transformers, LOADERS[task].name), generous=generous)
        with torch.no_grad():
            if model_type not in _NEED_MORE and not model(**_inputs(model.config, task))[0].isfinite().all():
                raise FloatingPointError("Its outputs aren't finite")
        return model, generous

    try:
        return attempt(generous=False)
    except Exception:
        return attempt(generous=True)


def _comparisons(p: rk.Prober, eager: Any, task: Task) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Rikugan's recording beside what the eager model gives when asked for its states and patterns."""
    given, shape = _inputs(eager.config, task), p.shape
    x: Any = given.get("pixel_values", given)
    rec = p.run(x)
    with torch.no_grad():
        theirs = eager(**given, output_hidden_states=True, output_attentions=True)
    source, target = slice(0, _N_SOURCE), slice(_N_SOURCE, None)
    if "logits" in theirs:
        yield "logits", rec.logits().reshape(-1, shape.vocab_size), theirs.logits.reshape(-1, shape.vocab_size)
    elif p.binding.spec.output != "last_hidden_state":
        yield "embedding", rec.embedding.flatten(), theirs[p.binding.spec.output].flatten()
    stacks = {
        None: ("hidden_states", "attentions", slice(None), slice(None)),
        "encoder": ("encoder_hidden_states", "encoder_attentions", source, source),
        "decoder": ("decoder_hidden_states", "decoder_attentions", target, target),
        "cross": ("", "cross_attentions", target, source),
    }
    for role, (states, patterns, queries, keys) in stacks.items():
        layers = [layer for layer, own in enumerate(shape.layers) if own.role == role]
        for layer, state in zip(layers, theirs.get(states) or (), strict=False):
            name = f"blocks.{layer}.hook_resid_pre"
            if type(eager).__name__.removesuffix("ForCausalLM") in _STATES_AFTER:
                name = f"blocks.{layer}.hook_resid_post"
            yield name, rec[name][queries], state[0].flatten(1)
        n_keys = len(range(rec.n_positions)[keys])  # a linear-attention layer gives None, or its state
        squares = [x for x in theirs.get(patterns) or () if x is not None and x.shape[-1] == n_keys]
        attending = [layer for layer in layers if _PATTERN in shape.layers[layer].paths]
        for layer, square in zip(attending, squares, strict=True) if attending else ():
            ours = rec[name := f"blocks.{layer}.{_PATTERN}"][:, queries, keys]
            if shape.layers[layer].sinks and (square.sum(-1) > 1 - 1e-5).all():  # reported before the sink's share
                ours = ours / ours.sum(-1, keepdim=True)
            yield name, ours, square[0]


_STATES_AFTER = ("Mamba", "FalconMamba", "Rwkv")
"""Their `hidden_states` start after the first block, not before it."""


def disagreement(p: rk.Prober, eager: Any, task: Task) -> str | None:
    for name, ours, theirs in _comparisons(p, eager, task):
        if ours.shape != theirs.shape:
            return f"{name} has the shape {list(ours.shape)}, not {list(theirs.shape)}."
        if not (error := float(torch.dist(ours, theirs) / theirs.norm())) <= _TOLERANCE:
            return f"{name} is off by {error:.1e}."
    return None


def advised_spec(refusal: Exception) -> rk.ModelSpec | None:
    """The one that a user would copy from the message."""
    if "ModelSpec" not in str(refusal):
        return None
    (line,) = re.findall(r"^ +(rk\.ModelSpec\(.*\))$", str(refusal), re.MULTILINE)
    call: Any = ast.parse(line, mode="eval").body
    return rk.ModelSpec(**{each.arg: ast.literal_eval(each.value) for each in call.keywords})


def _judged(model_type: str, task: Task) -> tuple[Outcome, str]:
    try:
        model, generous = _built(model_type, task)
    except Exception as error:
        return "not built", " ".join(f"{type(error).__name__}: {error}".split()).partition(". ")[0][:160]
    refusal = None
    try:
        p = rk.Prober(model)
    except rk.UnsupportedModelError as error:
        refusal = re.sub(r"^\w+ is refused\. |(?<=not found): [\w.]+ has .*", "", str(error).splitlines()[0])
        if (spec := advised_spec(error)) is None:
            return "refused", refusal
        p = rk.Prober(model, spec=spec)  # advice is held to the same test as an acceptance
    if failed := p.check().failed:
        return "wrong", f"It is bound, but fails the test “{failed[0].name}” ({failed[0].detail[:120]})."
    eager = tiny_model(model_type, getattr(transformers, LOADERS[task].name), generous=generous, attention="eager")
    if found := disagreement(p, eager, task):
        return "wrong", found
    if refusal is not None:
        return "refused", f"{refusal.rstrip('.')}. **The refusal gives a spec.**"
    layers = p.shape.layers
    lacking = ["attention patterns"] * (not any(_PATTERN in layer.paths for layer in layers))
    lacking += ["neurons"] * (not any(layer.d_mlp or layer.d_expert for layer in layers))
    return "accepted", p.shape.family + (f"; no {' or '.join(lacking)}" if lacking else "")


@contextmanager
def _time_limit() -> Iterator[None]:
    def stop(*_: Any) -> None:
        raise _OutOfTime

    before = signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, _MOST_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


def verdict(model_type: str, task: Task) -> Verdict:
    """A fault of Rikugan's own, such as an error that names no cause, counts as wrong."""
    try:
        with _time_limit(), warnings.catch_warnings(action="ignore"):
            return Verdict(model_type, task, *_judged(model_type, task))
    except _OutOfTime:
        return Verdict(model_type, task, "not built", f"It takes over {_MOST_SECONDS} seconds.")
    except Exception as error:
        return Verdict(model_type, task, "wrong", " ".join(repr(error).split())[:200])


def table(verdicts: list[Verdict]) -> str:
    def having(outcome: Outcome) -> list[Verdict]:
        return [each for each in verdicts if each.outcome == outcome]

    def section(title: str, outcome: Outcome, column: str) -> str:
        rows = [f"| `{x.model_type}` | {x.task} | {x.detail.replace('|', '/')} |\n" for x in having(outcome)]
        return f"\n## {title}\n\n| Model type | Task | {column} |\n|---|---|---|\n{''.join(rows)}" if rows else ""

    n_types = len({each.model_type for each in having("accepted")})
    return f"""# Every architecture

Written by `python -m scripts.survey_architectures` on transformers {transformers.__version__}. It builds every causal
and masked language model, encoder-decoder and image transformer as a tiny random model, and hands it to `rk.Prober`.
To count as accepted, it must pass `check()`. Its logits, streams and attention patterns must also be those of
transformers' own eager model, within {_TOLERANCE:.1%}. Vision-language models are given text only, and Gemma 3n has
another tower in place of its own, which needs timm.

**{n_types} model types are accepted.** A type can have a class for several tasks. Of the {len(verdicts)} classes,
{len(having("accepted"))} are accepted, {len(having("wrong"))} are bound but wrong,
{len(having("refused"))} are refused, and {len(having("not built"))} couldn't be built tiny.
Your own checkpoint is checked again when it is loaded, unless its family is listed and unaltered. Where a refusal
[gives a spec](models.md#adding-a-model), the model has passed the same tests with that spec.
""" + "".join(
        (
            section("Accepted", "accepted", "Layout"),
            section("Bound but wrong", "wrong", "How"),
            section("Refused", "refused", "Why"),
            section("Not built", "not built", "Why"),
        )
    )


def main(chosen: list[str]) -> None:
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    verdicts = []
    for model_type, task in candidates():
        if not chosen or model_type in chosen:
            began = time.process_time()
            verdicts.append(verdict(model_type, task))
            print(*verdicts[-1], f"{time.process_time() - began:.1f} s", sep=" | ", flush=True)
    if not chosen:
        TARGET.write_text(table(verdicts))


if __name__ == "__main__":
    main(sys.argv[1:])
