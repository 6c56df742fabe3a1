"""A pruned model as a standard Hugging Face folder. The same plan gives the same bytes, and a failure leaves
nothing."""

from __future__ import annotations

import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rikugan.core.errors import ArgumentError
from rikugan.core.files import PathLike
from rikugan.core.results.result import ProbeResult
from rikugan.core.text import markdown_text
from rikugan.core.version import __version__
from rikugan.methods.exporting.folders import require_new_folder, source_of, write_checkpoint
from rikugan.methods.pruning.building import build, digest_of_model, verify
from rikugan.methods.pruning.distilling.merging import TrainedChange
from rikugan.methods.pruning.plan import PrunePlan
from rikugan.model.binding.binding import Binding

PLAN_FILE = "rikugan.plan"
_STABLE = (
    "corpus",
    "corpus_digest",
    "n_tokens",
    "n_texts",
    "perplexity",
    "original_perplexity",
    "kl",
    "cosine_distance",
    "logit_change",
    "top1_agreement",
    "held_out",
)


def export(
    binding: Binding,
    plan: PrunePlan,
    folder: PathLike,
    evaluation: ProbeResult | None = None,
    trained: TrainedChange | None = None,
) -> Path:
    """With `trained`, the last step of the plan's history is that distillation."""
    target, record = require_new_folder(folder, binding.shape.name), _provenance(binding, plan, evaluation, trained)
    texts = {"provenance.json": json.dumps(record, indent=1) + "\n", "README.md": _card(record, binding)}
    stamp = plan.model and replace(plan.model, name=source_of(binding))  # with no path
    cuts = PrunePlan(plan.drop, plan.corrections, stamp, plan.history if trained is None else plan.history[:-1])
    files = {PLAN_FILE: cuts.save}
    if trained is None:
        write_checkpoint(binding, build(binding, plan), target, partial(verify, binding, plan), texts, files)
    else:
        write_checkpoint(binding, trained.merged(to_save=True), target, trained.verify, texts, files)
    return target


def _provenance(
    binding: Binding, plan: PrunePlan, evaluation: ProbeResult | None, trained: TrainedChange | None
) -> dict[str, Any]:
    """With no time and no path, so that it is the same on every run and safe to share."""
    shape, facts = binding.shape, None if evaluation is None else evaluation.metadata
    if facts is not None and facts.get("drop") != list(plan.drop):
        raise ArgumentError(f"The evaluation is of dropping {facts.get('drop')}, and the plan drops {list(plan.drop)}.")
    if facts is not None and facts.get("plan_digest") != digest_of_model(binding, plan, trained):
        raise ArgumentError(
            "The evaluation is of another model, or of these cuts healed differently or distilled differently, so the "
            "model card would be wrong. Evaluate this very plan, or this very distillation."
        )
    if facts is not None and facts.get("method") != "prune.evaluate":
        raise ArgumentError("evaluation= takes what p.prune.evaluate gives.")
    return {
        "source": source_of(binding),
        "revision": shape.revision,
        "fingerprint": shape.fingerprint,
        "precision": shape.dtype,
        "kept": plan.kept(shape),
        **{name: value for name, value in plan.describe().items() if name != "model"},
        **({} if trained is None else {"distilled": _distilled(plan.history[-1], trained)}),
        "evaluation": None if facts is None else {name: facts[name] for name in _STABLE if name in facts},
        "rikugan": __version__,
    }


def _distilled(step: dict[str, Any], trained: TrainedChange) -> dict[str, Any]:
    factors = trained.change.factors
    sizes = {"n_matrices": len(factors), "rank": len(next(iter(factors.values())).up)}
    return sizes | {"corpus": step["corpus"], "trained_tokens": step["trained_tokens"]}


def _changes(record: dict[str, Any]) -> str:
    said, trained = [], record.get("distilled")
    if record["healed"]:
        said.append(f"The MLPs of layers {record['healed']} were refitted by ridge regression to stand in for them.")
    if trained and trained["trained_tokens"]:
        said.append(
            f"Then {trained['n_matrices']} matrices were distilled from the whole model, each by a change of rank "
            f"{trained['rank']}, on {trained['trained_tokens']:,} tokens of {markdown_text(trained['corpus'])}."
        )
    return " ".join(said) or "Nothing else was changed."


def _figures(found: dict[str, Any], pooled: bool) -> str:
    if "perplexity" in found:
        return (
            f"perplexity is {found['perplexity']:.1f} against the original's {found['original_perplexity']:.1f}, "
            f"and the top token agrees at {found['top1_agreement']:.0%} of positions."
        )
    if "cosine_distance" in found:
        return f"1 − the cosine with the original's embedding is {found['cosine_distance']:.3g} on average."
    if "logit_change" in found:
        return f"a logit differs from the original's by {found['logit_change']:.3g} on average."
    return (
        f"the KL from the original's classes is {found['kl']:.3g} nats, and the top class is the original's for "
        f"{found['top1_agreement']:.0%} of {'texts' if pooled else 'tokens'}."
    )


def _card(record: dict[str, Any], binding: Binding) -> str:
    source, found, n_kept = record["source"], record["evaluation"], len(record["kept"])
    base = f"base_model: {json.dumps(source)}\n" * (record["revision"] is not None)
    repeated = (
        "the cuts on the original, without the training" if "distilled" in record else "the change on the original"
    )
    quality = "Its quality was not measured when it was exported."
    if found is not None:
        size = f"{found['n_texts']:,} texts" if "n_texts" in found else f"{found['n_tokens']:,} tokens"
        quality = (
            f"On {size} of "
            f"{markdown_text(found['corpus'])}{'' if found['held_out'] else ', which made the plan'}, "
            + _figures(found, binding.traits.pooled)
        )
    unseen = "perplexity doesn't" if binding.traits.gives_words else "one corpus doesn't"
    changes = _changes(record)
    if binding.traits.output == "embedding" and getattr(binding.model, "pooler", False) is None:
        changes += " It has no weights for the encoder's own pooler, so don't read `pooler_output`."
    return (
        f"---\nlibrary_name: transformers\n{base}tags: [pruned]\n---\n\n# {markdown_text(source)} with {n_kept} of "
        f"its {n_kept + len(record['drop'])} layers\n\nLayers {record['drop']} were removed with Rikugan, "
        f"counting from 0. {changes}\n\n{quality} "
        f"Pruning can remove a skill, or a safety behaviour, that {unseen} show. "
        "The original's licence applies.\n\n"
        f"`provenance.json` says how the layers were chosen, and `{PLAN_FILE}` repeats {repeated}.\n"
    )
