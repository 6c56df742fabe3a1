"""From a Probe request to the library call that it means. A client chooses only values, never names to call."""

from __future__ import annotations

from typing import Any

from rikugan.core.errors import ArgumentError, PromptError, did_you_mean
from rikugan.model.inputs.prompts import Prompt
from rikugan.server.calls import Call, call
from rikugan.server.common_messages import Attachment, ChatMessage
from rikugan.server.probe.messages import OptionInfo, OptionValue, PairSpec, Probe, Text
from rikugan.server.probe.methods import METHODS, Method

_TYPES = {"switch": bool, "integer": int, "number": int | float, "text": str, "choice": str}
_EXPECTED = {"switch": "true or false", "integer": "a whole number", "number": "a number", "text": "text"}


def call_of(probe: Probe, *, classifies: bool) -> Call:
    if probe.method not in METHODS:
        raise ArgumentError(f"No method is called {probe.method!r}.{did_you_mean(probe.method, METHODS)}")
    method = METHODS[probe.method]
    options = _options(method, probe.options)
    to_run = {name: options.pop(name) for name in method.to_run}
    made = call(f"p.{method.path}", **options) if method.configure is None else method.configure(options)
    if probe.image is None and (classifies or method.group == "Images"):
        raise PromptError("This needs an image. Attach one first.")
    pairs = probe.pairs or [PairSpec(clean="")] * classifies
    if method.reads == "nothing" and not (pairs and pairs[0].clean):
        return made.then(method.run, **to_run)
    if not pairs:
        raise PromptError("There is no prompt. Type one, or load a file of pairs.")
    pairs = pairs if method.reads in ("pairs", "prompts") else pairs[:1]
    inputs = [prompt_of(pair.clean, probe.image, classifies) for pair in pairs]
    if method.reads == "pairs":
        if classifies:
            raise ArgumentError("A classifier's pair is two images, and the page holds one. Use the library for this.")
        if lacking := [number for number, pair in enumerate(pairs) if not pair.corrupt]:
            raise PromptError(f"Pair {lacking[0]} has no corrupt prompt, which this method takes values from.")
    if method.reads == "pairs" or (probe.method == "ablate" and all(pair.corrupt for pair in pairs)):
        corrupt = (prompt_of(pair.corrupt or "", probe.image, classifies) for pair in pairs)
        inputs = [call("rk.Pair", *both) for both in zip(inputs, corrupt, strict=True)]
    metrics = (
        [] if method.answer == "unused" else [_metric(probe, method, n, x, classifies) for n, x in enumerate(pairs)]
    )
    if None in metrics and any(metrics):
        raise ArgumentError(f"Pair {metrics.index(None)} has no answer, and others have. Give one for each.")
    metric = None if not any(metrics) else metrics[0] if len(set(map(repr, metrics))) == 1 else metrics
    return made.then(method.run, inputs if len(inputs) > 1 else inputs[0], metric=metric, **to_run)


def prompt_of(text: Text, image: Attachment | None, classifies: bool = False) -> Any:
    if classifies:  # never let a client's text be taken for a path
        return call("rk.Prompt", image=image)
    plain = text if isinstance(text, str) else [x.as_dict() if isinstance(x, ChatMessage) else x for x in text]
    marked = isinstance(plain, str) and Prompt.marked(plain).spans
    if image is None and not marked:
        return plain
    return call("rk.Prompt.marked" if marked else "rk.Prompt", plain, image=image, tiles=image and image.tiles)


def _metric(probe: Probe, method: Method, number: int, pair: PairSpec, classifies: bool) -> Call | None:
    answer, wrong = (
        int(x) if classifies and isinstance(x, str) and x.isdecimal() else x or None for x in (pair.answer, pair.wrong)
    )
    if probe.metric == "kl":
        return call("rk.KL")
    if answer is None and (method.answer == "required" or wrong is not None):
        raise ArgumentError(f"Pair {number} has no answer to score. Type one, or choose the KL metric.")
    if answer is None:
        return None
    if probe.metric == "logit_diff" and wrong is None:
        raise ArgumentError(f"A logit difference needs two answers, and pair {number} has one.")
    if probe.metric != "log_prob" and wrong is not None:
        return call("rk.LogitDiff", answer, wrong)
    if isinstance(answer, list):
        raise ArgumentError(f"Pair {number} has several answers, which only a logit difference can score.")
    if probe.metric == "auto" and (classifies or method.linear):
        return call("rk.ClassScore" if classifies else "rk.CenteredLogit", answer)
    return call("rk.LogProb", answer)


def _options(method: Method, given: dict[str, OptionValue]) -> dict[str, Any]:
    known = {option.name: option for option in method.options}
    for name, value in given.items():
        if name not in known:
            raise ArgumentError(f"{method.title} has no option {name!r}.{did_you_mean(name, known)} It has {[*known]}.")
        _require_kind(known[name], value)
    return {name: given.get(name, option.default) for name, option in known.items()}


def _require_kind(option: OptionInfo, value: OptionValue) -> None:
    if option.kind == "choice":
        fits, expected = value in option.choices, f"one of {', '.join(option.choices)}"
    elif option.kind in _EXPECTED:
        fits = isinstance(value, _TYPES[option.kind]) and isinstance(value, bool) == (option.kind == "switch")
        expected = _EXPECTED[option.kind]
    else:
        named = option.kind == "positions" and isinstance(value, str)
        fits = named or (isinstance(value, list) and (option.kind == "numbers" or all(type(x) is int for x in value)))
        expected = "a list of numbers" if option.kind == "numbers" else "a list of whole numbers"
    if not fits:
        raise ArgumentError(f"The option {option.name} is {value!r:.80}, but it must be {expected}.")
