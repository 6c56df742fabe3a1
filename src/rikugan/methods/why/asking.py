"""`p.why`: scores, and then their proof."""

from __future__ import annotations

from rikugan.core.progress import Reporting
from rikugan.engine.runs import Cancel
from rikugan.methods.why.result import Why, why_of
from rikugan.methods.why.scores import scores_of
from rikugan.methods.why.subject import Subject


def explain(subject: Subject, *, prove: bool, progress: Reporting, cancel: Cancel) -> Why:
    scores = scores_of(subject, cancel)
    why = why_of(scores, cancel)
    return why.prove(progress=progress, cancel=cancel) if prove else why
