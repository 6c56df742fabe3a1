"""A tab's steps as a Python script that gives the same numbers. Values are written by `repr`, so text stays text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rikugan.core.edit import Edit
from rikugan.methods.registry.catalog import method_named
from rikugan.model import sites
from rikugan.server import corpora
from rikugan.server.calls import arguments, call, literal
from rikugan.server.common_messages import EditSpec, PlanSpec
from rikugan.server.errors import NotFoundError
from rikugan.server.explore.requests import edits_of, max_tokens_of, prompt_of
from rikugan.server.features.service import INDEXED, folder_of, named_by
from rikugan.server.messages import (
    Branch,
    Chat,
    Control,
    Job,
    ProbeStep,
    Reading,
    Rethink,
    Run,
    Spoken,
    SteerUnit,
    Step,
)
from rikugan.server.probe import result_views
from rikugan.server.workbench import Workbench
from rikugan.store.artifacts import Store

_HEADER = '''"""Repeats an investigation from Rikugan's page with the library."""

import rikugan as rk


def report(name, rec):
    print(f"{name}: {rec.text!r}")
    for found in rec.predictions():
        print(f"  {found.prob:.6f}  {found.token!r}")
'''
_IN_MEMORY = "The page ran a model that differs from this one. Make p an rk.Prober of that model."


def write_script(
    steps: Sequence[Step], readings: Sequence[Reading], probes: Sequence[ProbeStep], bench: Workbench
) -> str:
    lines, names, loaded, store = [_HEADER], dict[str | None, str](), None, bench.store

    def load(step: Step | ProbeStep) -> None:
        nonlocal loaded
        if (model := (step.model, step.revision, step.dtype)) != loaded:
            loaded = model
            lines.extend(["", f"p = rk.load({arguments(step.model, revision=step.revision, dtype=step.dtype)})"])
            if fingerprint := bench.models.altered.get(model):
                lines.append(f"assert p.shape.fingerprint == {fingerprint!r}, {_IN_MEMORY!r}")

    for step in steps:
        load(step)
        name = f"rec{len(names) + 1}"
        lines += ["", f"{name} = {_call(step.job, names, store)}", f"report({name!r}, {name})"]
        lines += dict.fromkeys(_reading(name, reading) for reading in readings if reading.recording == step.job.id)
        names[step.job.id] = name
    for number, probed in enumerate(probes, 1):
        load(probed)
        made = probed.probe.call(
            classifies=probed.probe.image is not None and not any(x.clean for x in probed.probe.pairs)
        )
        lines += [line for line in method_named(probed.probe.method).setup if line not in lines]
        lines += ["", f"result{number} = {made!r}", *result_views.python(number, probed.view)]
    return "\n".join(lines) + "\n"


def _made(key: str | None, names: dict[str | None, str]) -> str:
    if key not in names:
        raise NotFoundError(f"The log doesn't say how the recording {key} was made. Use `export recording` to keep it.")
    return names[key]


def _spoken(job: Chat | Rethink | SteerUnit | Control, names: dict[str | None, str], store: Store) -> str:
    if isinstance(job, Chat):
        messages = [message.as_dict() for message in job.messages]
        given = arguments(messages, max_tokens=job.max_tokens, temperature=job.temperature, seed=job.seed)
        given += _templated(job)
        given += "" if job.plan is None else f", edits={_pruned(job.plan)}"
        return f"p.chat({given}{f', after={names[job.after]}' if job.after in names else ''})"
    parent = _made(job.recording, names)
    if isinstance(job, Control):
        return (
            f"p.control({_made(job.original, names)}, {parent}, {arguments(seed=job.seed, max_tokens=job.max_tokens)})"
        )
    if isinstance(job, SteerUnit):
        given = arguments(job.unit, job.strength, position=job.position, max_tokens=job.max_tokens, control=False)
        return f"rk.Index({folder_of(store, job.index)!r}).steer(p, {parent}, {given}).changed"
    own = {"strength": job.strength if job.action == "steer" else None, "to": job.to if job.action == "swap" else None}
    given = arguments(job.word, **own, position=job.position, max_tokens=job.max_tokens, control=False)
    return f"p.lens.{job.lens}(){'' if job.lens == 'logit' else '.load()'}.{job.action}({parent}, {given}).changed"


def _call(job: Job, names: dict[str | None, str], store: Store) -> str:
    if isinstance(job, Spoken):
        return _spoken(job, names, store)
    edits = f"[{', '.join(_edits(job.edits, store))}]"
    lists = [_pruned(job.plan)] if isinstance(job, Run) and job.plan is not None else []
    lists += [edits] * bool(job.edits)
    with_edits = f", edits={' + '.join(lists)}" if lists else ""
    if isinstance(job, Run):
        prompt = literal(prompt_of(job))
        if job.image is not None:
            prompt = f"rk.Prompt({prompt}, {arguments(image=job.image.name, tiles=job.image.tiles)})"
        if (max_tokens := max_tokens_of(job)) is None:
            return f"p.run({prompt}{_templated(job)}{with_edits})"
        options = {"max_tokens": max_tokens, "temperature": job.temperature, "seed": job.seed}
        given = arguments(**options, stop_at_eos=None if job.stop_at_eos else False)
        return f"p.generate({prompt}, {given}{_templated(job)}{with_edits})"
    parent = _made(job.recording, names)
    if isinstance(job, Branch):
        return f"p.branch({parent}, {arguments(at=job.at, max_tokens=job.max_tokens)}{with_edits})"
    kept = "" if job.keep == 0 else f"{parent}.edits{'' if job.keep is None else f'[:{job.keep}]'} + "
    return f"p.rerun({parent}, edits={kept}{edits})"


def _templated(job: Run | Chat) -> str:
    return f", {arguments(template_options=job.template_options)}" if job.template_options else ""


def _pruned(plan: PlanSpec) -> str:
    drop = sorted(plan.drop)
    made = call("rk.PrunePlan", drop) if plan.heal is None else call("p.prune.heal", drop, corpora.call_of(plan.heal))
    return f"{made!r}.edits"


def _edits(specs: Sequence[EditSpec], store: Store) -> Iterator[str]:
    for spec, edit in zip(specs, edits_of(specs), strict=True):
        selectors = {name: getattr(edit, name) for name in ("positions", "heads", "neurons", "keys")}
        if edit.op == INDEXED:
            key, unit, change = named_by(spec)
            given = f"{arguments(unit, **change)}, positions={literal(edit.positions)}"
            yield f"rk.Index({folder_of(store, key)!r}).edit({given})"
        elif edit.op == "skip" and (layer := edit.site.removeprefix("blocks.")).isdecimal():
            yield f"rk.Edit.skip({arguments(int(layer), **selectors)})"
        elif _has_constructor(edit):
            values = (value.tolist() for value in edit.tensors.values())
            yield f"rk.Edit.{edit.op}({arguments(edit.site, *values, **selectors)})"
        else:
            yield f"rk.Edit.from_dict({literal(edit.to_dict())})"


def _has_constructor(edit: Edit) -> bool:
    return (edit.op, list(edit.tensors)) in (("zero", []), ("set", ["value"]), ("add", ["value"]), ("scale", ["value"]))


def _reading(name: str, reading: Reading) -> str:
    unit, at = reading.unit, reading.position

    def site(kind: str) -> str:
        return f"{name}[{sites.Site(unit.layer, kind).name!r}]"

    label, value = {
        "layer": (f"layer {unit.layer}", f"({site(sites.RESID_POST)} - {site(sites.RESID_PRE)})[{at}].norm()"),
        "head": (f"head {unit.layer}.{unit.index}", f"{name}.head_norms({unit.layer})[{at}, {unit.index}]"),
        "neuron": (f"neuron {unit.layer} {unit.index}", f"{site(sites.MLP_POST)}[{at}, {unit.index}]"),
        "expert": (f"expert {unit.layer} {unit.index}", f"{site(sites.ROUTER)}[{at}, {unit.index}]"),
        "edge": (
            f"edge {unit.layer}.{unit.index} {unit.key}",
            f"{site(sites.PATTERN)}[{unit.index}, {at}, {unit.key}]",
        ),
    }[unit.kind]
    return f"print({f'  {label} at token {at}:'!r}, {value}.item())"
