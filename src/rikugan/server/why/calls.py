"""From a request for a why to the library calls that it means. The server runs them, and the script prints them."""

from __future__ import annotations

from collections.abc import Iterator

from rikugan.core.call import Call, call
from rikugan.server.explore.requests import recording
from rikugan.server.why.messages import AskWhy
from rikugan.views.why_schema import WhyStage


def stages_of(asked: AskWhy) -> Iterator[tuple[WhyStage, Call]]:
    """Each stage's call. One that goes on from an earlier stage names it as a `Reference`, with the stage as its id."""
    rec = recording(asked.recording)
    yield "scores", call("p.why", rec, target=asked.target, against=asked.against, position=asked.position, prove=False)
