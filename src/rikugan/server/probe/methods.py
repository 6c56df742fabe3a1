"""The Probe workspace's methods: what the page shows of each, and which library call it stands for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from rikugan.server.calls import Call, call
from rikugan.server.probe.messages import OptionInfo, OptionValue

Options = dict[str, Any]


@dataclass(frozen=True)
class Method:
    title: str
    group: Literal["Causal", "Circuits", "Attention", "Lenses", "Images"]
    question: str
    path: str
    """From `p`. It is also the entry of `p.describe()` that says whether the method is available."""
    options: tuple[OptionInfo, ...] = ()
    reads: Literal["pairs", "prompts", "prompt", "nothing"] = "prompts"
    answer: Literal["required", "optional", "unused"] = "required"
    run: str = "run"
    to_run: tuple[str, ...] = ()
    """The options that go to `run`; the rest configure the method."""
    configure: Callable[[Options], Call] | None = None
    """For a method that isn't just `path` with its options."""
    linear: bool = False
    """Whether it explains logits, rather than any metric."""
    reports: bool = True


def _option(name: str, kind: Any, help: str, default: OptionValue | None = None) -> OptionInfo:
    return OptionInfo(name=name, kind=kind, default=default, choices=[], help=help)


def _choice(name: str, choices: str, help: str) -> OptionInfo:
    """The first is the default."""
    return OptionInfo(name=name, kind="choice", default=choices.split()[0], choices=choices.split(), help=help)


_SITES = "z resid_pre resid_mid resid_post attn_out mlp_out mlp_post q k v"
LAYERS = _option("layers", "integers", "By default all")
POSITIONS = _option("positions", "positions", "Only these positions, or this span. By default all")
JOINT = _option("joint", "switch", "Edit all the layers at once", False)
HEADS = _option("heads", "integers", "By default all")
OVER = _choice(
    "over",
    "auto head position span layer neuron",
    "What each column is. auto: the site's heads or neurons; or positions, or spans where those move between pairs",
)
ALIGNING = (
    _choice(
        "align", "auto end", "auto: token for token, or by the spans marked in both prompts. end: from the last token"
    ),
    _choice("uneven", "end mean refuse", "For spans of different lengths: pair them from the end, or use the mean"),
)
DIRECTION = _choice("direction", "denoise noise", "denoise: clean values into the corrupt run. noise: the reverse")
PATCHING = (_choice("site", f"{_SITES} pattern", "What to patch"), OVER, DIRECTION, LAYERS, POSITIONS, JOINT, *ALIGNING)
KEYS = _option("keys", "positions", "The tokens attended to: positions, a span, or visual")
QUERIES = _option("queries", "positions", "The tokens that attend. By default all later ones")
EDITING = (KEYS, QUERIES, _choice("over", "key layer head", "What each column is"), LAYERS, HEADS, JOINT)
TOKENS = _option("max_tokens", "integer", "The longest answer", 24)


def _steering(options: Options) -> Call:
    vector = call("p.steering_vector", options.pop("towards"), options.pop("away"), options.pop("layers"))
    return call("p.causal.steer", vector, **options)


def _lens(options: Options) -> Call:
    kind = options.pop("lens")
    made = call(f"p.lens.{kind}", tokens=options.pop("positions"), **options)
    return made.then("load", download=False) if kind in ("jacobian", "tuned") else made


def _map(title: str, question: str, name: str, *options: OptionInfo, **more: Any) -> Method:
    return Method(title, "Attention", question, f"attention.{name}", (LAYERS, *options), "prompt", "optional", **more)


METHODS = {
    "patch": Method(
        "Activation patching",
        "Causal",
        "Which parts carry the difference between the prompts?",
        "causal.patch",
        PATCHING,
        "pairs",
    ),
    "attribution_patch": Method(
        "Attribution patching",
        "Causal",
        "The same, estimated from one gradient, with the best cells confirmed",
        "causal.attribution_patch",
        (
            *(o for o in PATCHING if o is not JOINT),
            _option("confirm", "integer", "How many of the largest cells to patch exactly", 10),
        ),
        "pairs",
    ),
    "path": Method(
        "Path patching",
        "Causal",
        "Which heads reach the output, or a later head, through no other head?",
        "causal.path",
        (
            _option("to", "text", "Receivers, such as 9.9.q 9.6.q. By default the final residual"),
            POSITIONS,
            _choice("direction", "noise denoise", DIRECTION.help),
            *ALIGNING,
        ),
        "pairs",
        run="sweep",
    ),
    "ablate": Method(
        "Ablation",
        "Causal",
        "What does the answer lose without each part?",
        "causal.ablate",
        (
            _choice("site", _SITES, "What to ablate"),
            OVER,
            _choice(
                "mode",
                "zero mean resample",
                "What to put there. Means and samples are of the corrupt prompts, or else of neutral text",
            ),
            LAYERS,
            POSITIONS,
            JOINT,
            _option("seed", "integer", "For resampling", 0),
        ),
    ),
    "knockout": Method(
        "Attention knockout", "Causal", "Where does the model need to look at these tokens?", "causal.knockout", EDITING
    ),
    "steer": Method(
        "Steering",
        "Causal",
        "How does the answer move along the difference between two texts?",
        "causal.steer",
        (
            _option("towards", "text", "A text to steer towards", "I love it"),
            _option("away", "text", "A text to steer away from", "I hate it"),
            _option("layers", "integers", "By default the middle one"),
            _option("strengths", "numbers", "Multiples of the difference", [-2.0, -1.0, 0.0, 1.0, 2.0]),
            JOINT,
        ),
        configure=_steering,
    ),
    "circuit": Method(
        "Circuit (EAP-IG)",
        "Circuits",
        "Which few edges are enough for the task?",
        "causal.eap_ig",
        (
            _option("steps", "integer", "Of integration; 1 is plain EAP", 5),
            _option(
                "held_out",
                "number",
                "The share of pairs kept back to test the circuit. By default a third of six or more",
            ),
            _choice(
                "selection",
                "connected grown magnitude",
                "connected: only edges on a path to the output. grown: slower, and better on hard tasks",
            ),
            *ALIGNING,
        ),
        "pairs",
        run="discover",
        to_run=("held_out", "selection"),
    ),
    "head_scores": Method(
        "Head survey",
        "Attention",
        "Which heads are induction, previous-token or duplicate-token heads?",
        "attention.head_scores",
        (LAYERS, _option("seed", "integer", "For the random repeated tokens", 0)),
        "nothing",
        "unused",
    ),
    "profile": Method(
        "Attention profile",
        "Attention",
        "How widely, how far and where does each head look?",
        "attention.profile",
        (LAYERS, _option("queries", "positions", "The tokens that attend. By default all")),
        "prompt",
        "unused",
    ),
    "direct_logits": Method(
        "Direct logit attribution",
        "Attention",
        "What does each head and MLP write to the answer itself?",
        "attention.direct_logits",
        (_option("neurons", "switch", "Each neuron too", False),),
        answer="optional",
        linear=True,
    ),
    "rollout": Method(
        "Rollout",
        "Attention",
        "Which tokens does attention mix into the last one?",
        "attention.rollout",
        (LAYERS,),
        "prompt",
        "unused",
    ),
    "relevance": _map("Relevance", "Which tokens matter for the answer, by attention × gradient?", "relevance"),
    "dtd": _map("Deep Taylor relevance", "Which patches matter for a class?", "dtd", linear=True),
    "grad_cam": _map("Grad-CAM", "Where do the heads that help the answer look?", "grad_cam"),
    "attention_attribution": _map(
        "Attention attribution",
        "Which attention links build the answer?",
        "attribution",
        _option("steps", "integer", "Of integration", 16),
    ),
    "reweight": Method(
        "Reweight attention",
        "Attention",
        "What if these tokens got more attention, or less?",
        "attention.reweight",
        (_option("factor", "number", "On their weight", 4.0), *EDITING),
    ),
    "temperature": Method(
        "Attention temperature",
        "Attention",
        "What if attention were flatter, or sharper?",
        "attention.temperature",
        (
            _option("temperature", "number", "Above 1 flattens", 2.0),
            _option("queries", "positions", "By default all"),
            _choice("over", "head layer", "What each column is"),
            LAYERS,
            HEADS,
            JOINT,
        ),
    ),
    "lens": Method(
        "Lens grid",
        "Lenses",
        "What does each layer read as, at each token?",
        "lens.logit",
        (
            _choice(
                "lens",
                "logit jacobian tuned embed patchscope",
                "Jacobian and tuned lenses must be fitted or fetched first, in Chat",
            ),
            LAYERS,
            POSITIONS,
            _option("top_k", "integer", "Words in each cell", 5),
            _option("track", "text", "A token whose rank to follow. By default the model's own choice"),
        ),
        "prompt",
        "unused",
        to_run=("track",),
        configure=_lens,
        reports=False,
    ),
    "answers": Method(
        "Answer with and without the image",
        "Images",
        "Which words of the answer come from the image?",
        "causal.visual_steering",
        (TOKENS,),
        "prompt",
        "unused",
        run="answers",
        to_run=("max_tokens",),
        configure=lambda _: call("p.causal.regions"),
        reports=False,
    ),
    "regions": Method(
        "Regions",
        "Images",
        "Which part of the image does the answer depend on?",
        "causal.regions",
        (
            _option("across", "integer", "Regions on each side", 4),
            _choice("by", "mean knockout", "Replace a region's tokens by the image's mean, or hide them"),
            _option("said", "integers", "The ids of the answer's earlier tokens"),
        ),
        "prompt",
        "optional",
        to_run=("said",),
    ),
    "visual_steering": Method(
        "Visual steering",
        "Images",
        "Does pushing towards the image strengthen the answer?",
        "causal.visual_steering",
        (_option("strengths", "numbers", "Small ones, such as 0.03, suit most models", [0.0, 0.02, 0.05, 0.1]), LAYERS),
        "prompt",
        to_run=("strengths",),
    ),
}
