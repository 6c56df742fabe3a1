"""A recording's tie to the model that made it, which may since have changed.

A run checks only the model's outline, so it can't know of a write through `.data`. When a recording first needs
the model again, every weight is read and one position is computed again, which settles what really made it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from rikugan.core.errors import Advice, OtherModelError
from rikugan.model.binding.binding import Binding
from rikugan.model.identity.watch import ModelState
from rikugan.model.sites import Site
from rikugan.model.specs.parts import Part, Parts

if TYPE_CHECKING:
    from rikugan.recording.recording import Recording

Needs = Callable[[Parts], Iterable[Part | None]]
"""Which parts of a model a computation uses."""


class Source:
    def __init__(self, binding: Binding, *, confirmed: bool) -> None:
        self.binding = binding
        self.confirmed = confirmed
        """Whether the recording is known to be of the binding's model."""
        self._refuted = False
        self._compared_with: ModelState | None = None

    def weights_for(self, rec: Recording, needed_for: str, needs: Needs | None, *, lean: bool = False) -> Binding:
        """The binding, if the parts that `needs` names, or else all of them, are as they were for the recording."""
        self.settle(rec)
        watch = self.binding.watch
        with watch.lock:
            if self._refuted:
                unchanged = False
            elif needs is None:
                unchanged = watch.look(read=True).identity.fingerprint == self.binding.shape.fingerprint
            else:
                parts = (own for part in needs(self.binding.parts) if part for own in part.in_the_model)
                unchanged = watch.private or all(map(self.binding.state.still_describes, parts))
        if not unchanged:
            raise _changed(rec, needed_for, lean=lean)
        return self.binding if needs else self.binding.latest()

    def block_for(self, rec: Recording, site: Site) -> Binding:
        """The present binding, to run a site's block again. That block and the config must be as they were."""
        was = self.weights_for(rec, site.name, lambda parts: [parts.blocks[site.layer or 0].whole], lean=True)
        now = was.latest()
        same_blocks = [block.whole for block in now.parts.blocks] == [block.whole for block in was.parts.blocks]
        if not same_blocks or now.state.identity.config != was.state.identity.config:
            raise _changed(rec, site.name, lean=True)
        return now

    def settle(self, rec: Recording) -> None:
        """Find out which state of the model made the recording, if that is not known yet."""
        from rikugan.engine.replaying import continues

        if self.confirmed:
            return
        with self.binding.watch.lock:  # or another thread would go on before the answer is in
            if self.binding.watch.look() is not self._compared_with and self.catch_up(rec) and not self.confirmed:
                present = self.binding.latest()
                self.confirmed = rec.recipe.hooked or present.hooked or continues(present, rec)  # hooks explain a gap
                self._refuted = not self.confirmed

    def catch_up(self, rec: Recording) -> bool:
        """Read the weights. Returns whether they are those that the recording names, which may only now be the case."""
        from rikugan.engine.replaying import made_just_so

        state = self._compared_with = self.binding.watch.look(read=True)
        named = self.binding.shape.fingerprint
        may_be_later = named in state.unseen_since and not (self.confirmed or rec.recipe.reused or rec.lean)
        if state.identity.fingerprint != named and may_be_later and made_just_so(self.binding.latest(), rec):
            self.binding, self.confirmed, self._refuted = self.binding.latest(), True, False
        rec.shape = self.binding.shape
        return state.identity.fingerprint == rec.shape.fingerprint


def _changed(rec: Recording, needed_for: str, *, lean: bool) -> OtherModelError:
    cause = f"{rec.shape.name} has changed since this recording was made, so it can no longer give {needed_for}. "
    if not lean:
        return OtherModelError(cause + "What the recording holds can still be read. Undo the change, or record again.")
    return OtherModelError(
        cause
        + "It is a lean recording, which holds only the stream, keys and values. Undo the change, or record again."
        + Advice(" To keep every site through a change, record with lean=False, or call rec.detach() before it.")
    )
