"""What every client is told of the held models."""

from __future__ import annotations

from rikugan.model.inputs.chat import thinking_choices
from rikugan.model.loading.origin import origin_of
from rikugan.server.models.held import HeldModel
from rikugan.server.models.history import PastLoad
from rikugan.server.models.holder import ModelHolder
from rikugan.server.models.messages import CheckedRow, HeldEntry, Status
from rikugan.server.models.opening import mask_of
from rikugan.views.chat_schema import ThinkingChoice
from rikugan.views.info import model_info


def current_status(models: ModelHolder, request: int | None) -> Status:
    held, load = models.current, models.last_load
    prober, report, lenses = (None, None, None) if held is None else (held.prober, held.check, held.lenses)
    thinking = {} if prober is None else thinking_choices(prober.binding)
    return Status(
        request=request,
        model=None if prober is None else model_info(prober.shape),
        held=[_entry(each, models.history.of(each.handle)) for each in models.held],
        device=None if prober is None else str(prober.binding.device),
        chat=bool(prober and prober.binding.chat_template_owner is not None),
        thinking=[ThinkingChoice(name=name, template_options=options) for name, options in thinking.items()],
        tiling=bool(prober and prober.binding.spec.tiling),
        captions=bool(prober and prober.binding.spec.compares),
        mask=None if prober is None else mask_of(prober),
        check=None if report is None else [CheckedRow(**vars(row)) for row in report],
        loading=None if (loading := models.loading) is None else loading.status(),
        load_error=None if load is None else load.status().error,
        opening=models.presented if held is None else held.opening,
        opening_why=None if held is None else held.opening_why,
        latest=models.presented if held is None else held.latest,
        lenses=[] if lenses is None else lenses.infos,
        published_lens=lenses is not None and lenses.can_fetch,
        lens_problem=None if lenses is None else lenses.problem,
        fit=None if lenses is None else lenses.fit_status,
    )


def _entry(held: HeldModel, past: PastLoad | None) -> HeldEntry:
    shown, device = model_info(held.shape), str(held.prober.binding.device)
    return HeldEntry(
        handle=held.handle,
        model=shown,
        device=device,
        size_bytes=held.n_bytes,
        lenses=held.lenses.infos,
        revision_name=None if past is None else past.label,
        base=None if past is None else past.arguments.get("base"),
        labels=None if past is None else past.arguments.get("zero_shot"),
        command_words=_command_words(held, past),
        adapter=held.prober.peft_model is not None,
        chat=held.prober.binding.chat_template_owner is not None,
        derived=held.derived,
    )


def _command_words(held: HeldModel, past: PastLoad | None) -> list[str] | None:
    if past is None or (words := past.words) is None:
        return None
    source = origin_of(held.prober.model)
    return words + ["--trust-remote-code"] * bool(source and source.trust_remote_code)
