"""A pruned model as a standard Hugging Face folder. The same plan gives the same bytes, and a failure leaves
nothing."""

from __future__ import annotations

import json
import secrets
import shutil
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from rikugan.core.errors import ArgumentError, FileError
from rikugan.core.files import PathLike, size_text
from rikugan.core.memory import require_memory
from rikugan.core.results.result import ProbeResult
from rikugan.core.text import markdown_text
from rikugan.core.version import __version__
from rikugan.methods.pruning.building import build, verify
from rikugan.methods.pruning.plan import PrunePlan
from rikugan.model.binding.binding import Binding
from rikugan.model.loading.loader import quietly

PLAN_FILE = "rikugan.plan"
_STABLE = (
    "corpus",
    "corpus_digest",
    "n_tokens",
    "perplexity",
    "original_perplexity",
    "kl",
    "top1_agreement",
    "held_out",
)


def require_new_folder(folder: PathLike, source: str) -> Path:
    target = Path(folder).expanduser().resolve()
    if Path(source).is_dir() and target.is_relative_to(Path(source).resolve()):
        raise FileError(f"{target} is the model's own folder, or inside it. Choose another.")
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise FileError(f"{target} exists already, and was left as it is. Choose a new folder.")
    if not target.parent.is_dir():
        raise FileError(f"Can't write {target}: the folder {target.parent} doesn't exist. Create it first.")
    return target


def export(binding: Binding, plan: PrunePlan, folder: PathLike, evaluation: ProbeResult | None = None) -> Path:
    target, record = require_new_folder(folder, binding.shape.name), _provenance(binding, plan, evaluation)
    texts = {"provenance.json": json.dumps(record, indent=1) + "\n", "README.md": _card(record)}
    write_checkpoint(binding, build(binding, plan), target, partial(verify, binding, plan), texts, plan)
    return target


def source_of(binding: Binding) -> str:
    """The model's name, with no path in it."""
    name = binding.shape.name
    return Path(name).resolve().name if Path(name).is_dir() else name


def write_checkpoint(
    binding: Binding,
    model: Any,
    target: Path,
    check: Callable[[Any], object],
    texts: Mapping[str, str],
    plan: PrunePlan | None = None,
) -> None:
    """`check` is given the model as it is read back, and raises if it is wrong. `texts` has a README.md."""
    size = sum(weight.nbytes for weight in model.parameters())
    if size > (free := shutil.disk_usage(target.parent).free):
        raise FileError(
            f"The model takes {size_text(size)}, and the disk of {target.parent} has {size_text(free)} free."
        )
    require_memory(size, "Reloading the export to verify it", "Export on a machine with more memory.")
    draft = target.parent / f".rikugan-{secrets.token_hex(6)}.tmp"
    try:
        with quietly():
            model.save_pretrained(draft)
            if binding.processor is not None:
                binding.processor.save_pretrained(draft)
            check(type(model).from_pretrained(draft, dtype=model.dtype, local_files_only=True))
        if plan is not None:
            plan.save(draft / PLAN_FILE)
        for name, text in texts.items():
            (draft / name).write_text(text, "utf-8")
        for weights in draft.glob("*.safetensors"):  # they are written private, whatever the umask
            shutil.copymode(draft / "README.md", weights)
        draft.replace(target)
    except (OSError, SafetensorError) as error:
        raise FileError(
            f"Can't write {target}: {getattr(error, 'strerror', None) or error}. Nothing was left."
        ) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _provenance(binding: Binding, plan: PrunePlan, evaluation: ProbeResult | None) -> dict[str, Any]:
    """With no time and no path, so that it is the same on every run and safe to share."""
    shape, facts = binding.shape, None if evaluation is None else evaluation.metadata
    if facts is not None and facts.get("drop") != list(plan.drop):
        raise ArgumentError(f"The evaluation is of dropping {facts.get('drop')}, and the plan drops {list(plan.drop)}.")
    if facts is not None and facts.get("plan_digest") != plan.digest(shape):
        raise ArgumentError(
            "The evaluation is of another model, or of these cuts healed differently, so the model card would be "
            "wrong. Evaluate this very plan."
        )
    return {
        "source": source_of(binding),
        "revision": shape.revision,
        "fingerprint": shape.fingerprint,
        "precision": shape.dtype,
        "kept": plan.kept(shape),
        **{name: value for name, value in plan.describe().items() if name != "model"},
        "evaluation": None if facts is None else {name: facts[name] for name in _STABLE},
        "rikugan": __version__,
    }


def _card(record: dict[str, Any]) -> str:
    source, found, n_kept = record["source"], record["evaluation"], len(record["kept"])
    base = f"base_model: {json.dumps(source)}\n" * (record["revision"] is not None)
    healed = f"The MLPs of layers {record['healed']} were refitted by ridge regression to stand in for them."
    quality = "Its quality was not measured when it was exported."
    if found is not None:
        quality = (
            f"On {found['n_tokens']:,} tokens of "
            f"{markdown_text(found['corpus'])}{'' if found['held_out'] else ', which made the plan'}, "
            f"perplexity is {found['perplexity']:.1f} against the original's {found['original_perplexity']:.1f}, "
            f"and the top token agrees at {found['top1_agreement']:.0%} of positions."
        )
    return (
        f"---\nlibrary_name: transformers\n{base}tags: [pruned]\n---\n\n# {markdown_text(source)} with {n_kept} of "
        f"its {n_kept + len(record['drop'])} layers\n\nLayers {record['drop']} were removed with Rikugan, "
        f"counting from 0. {healed if record['healed'] else 'Nothing else was changed.'}\n\n{quality} "
        "Pruning can remove a skill, or a safety behaviour, that perplexity doesn't show. "
        "The original's licence applies.\n\n"
        f"`provenance.json` says how the layers were chosen, and `{PLAN_FILE}` repeats the change on the original.\n"
    )
