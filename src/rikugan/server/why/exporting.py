"""Which of a tab's whys go into an export, and as what."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from rikugan.core.errors import ArgumentError, for_page
from rikugan.recording.recording import Recording
from rikugan.server.why.messages import AskWhy
from rikugan.views.contributions import ReportedWhy
from rikugan.views.schema import ReplayWhy


def about(rec: Recording, whys: Sequence[ReportedWhy]) -> tuple[list[ReportedWhy], list[str]]:
    """Those that are true of this recording, and why the others were left out."""
    found, notes = [], []
    for why in whys:
        try:
            why.require_about(rec)
            found.append(why)
        except ArgumentError as error:
            notes.append(f"A why was left out. {for_page(error)}")
    return found, list(dict.fromkeys(notes))


def of_replies(
    replies: Mapping[str, Recording], drawn: str, whys: Sequence[ReportedWhy]
) -> tuple[list[ReportedWhy], list[ReplayWhy]]:
    """Those of the reply that a chat's replay draws, and the reports of those of its other replies."""
    keys = {why.id: _request(why).recording for why in whys}
    others = [why for why in whys if keys[why.id] in replies.keys() - {drawn}]
    reports = [ReplayWhy(id=why.id, recording=keys[why.id], drawn=False, report=why.report) for why in others]
    return [why for why in whys if keys[why.id] == drawn], reports


def repeated(why: ReportedWhy) -> AskWhy:
    """The request that gives what this why holds. A script may only read a sampled token, so that is named."""
    asked, report = _request(why), why.report
    said = asked.target is None and report.question.target_ids != [first.id for first in report.question.likeliest[:1]]
    return asked.model_copy(update={"until": report.stage} | ({"target": report.question.target_ids} if said else {}))


def _request(why: ReportedWhy) -> AskWhy:
    return AskWhy.model_validate(why.result.metadata["request"])
