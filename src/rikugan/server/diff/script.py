"""Diff's part of a tab's script: the calls that its jobs ran, and the models that were made from others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from rikugan.api.script import ModelName
from rikugan.core.call import Call, Reference
from rikugan.core.errors import ArgumentError, RikuganError
from rikugan.server.diff.calls import call_of, derived
from rikugan.server.diff.messages import REPAIRS, Derivation, NamedModel
from rikugan.server.diff.results import StoredDiff
from rikugan.server.session import Session

if TYPE_CHECKING:
    from rikugan.server.saving.script import TabScript

_PRINTED = {"reply": "repr({}.continuation)"}


class DiffLines:
    def __init__(self, script: TabScript, session: Session, keys: Sequence[str]) -> None:
        self._script, self._session, self._stored = script, session, dict[str, StoredDiff]()
        self._repairs: dict[str, Reference] = {}
        for key in dict.fromkeys(keys):
            with suppress(RikuganError):
                self._stored[key] = StoredDiff.named(session.jobs.records, key)
        self.finished = list(self._stored)
        if missing := len(set(keys)) - len(self.finished):
            script.notes.append(
                f"{missing} of Diff's jobs hadn't finished, or are no longer stored, and were left out."
            )

    def add(self, key: str) -> None:
        script, task = self._script, self._stored[key].asked.task
        if task in REPAIRS:
            script.write(f"print({self._repair(key).name}.report)")
        elif task != "hold":
            made = self._call(self._stored[key])
            script.write("")
            name = script.assign("folder" if task == "export" else task, made)
            script.write(f"print({_PRINTED.get(task, '{}').format(name)})")

    def making(self, name: str) -> Callable[[], Call] | None:
        """For `Script.use`, if the model of this name was made from another."""
        how = self._session.models.history.derivation(name) or self._of_a_repair(name)
        return None if how is None else partial(self._derived, how)

    def _of_a_repair(self, name: str) -> Derivation | None:
        """An investigation from another machine brings its repairs, and not that server's history."""
        for key, stored in self._stored.items():
            if (how := Derivation(parent=stored.found.tuned, repair=key)).name == name:
                return how
        bases = (Derivation(parent=each.found.tuned, repair=None) for each in self._stored.values())
        return next((how for how in bases if how.name == name), None)

    def _derived(self, how: Derivation) -> Call:
        repair = None if how.repair is None else self._repair(how.repair)
        self._turn_to(how.parent)
        return derived(repair)

    def _repair(self, key: str) -> Reference:
        """It is trained once, where it is first needed."""
        if key not in self._repairs:
            made = self._call(StoredDiff.repair_named(self._session.jobs.records, key))
            self._script.write("")
            self._repairs[key] = self._script.variable(self._script.assign("fix", made))
        return self._repairs[key]

    def _call(self, stored: StoredDiff) -> Call:
        """Afterwards `p` is the tuned model."""
        asked, found, script = stored.asked, stored.found, self._script
        repair = None if asked.repair is None else self._repair(asked.repair)
        base = None if found.base is None else self._turn_to(found.base)
        made = call_of(asked, base, repair)
        if script.still_lacks(made):
            raise ArgumentError("Its edits were those of a recording that the server no longer has.")
        tuned = self._turn_to(found.tuned)
        if found.base is not None and found.base.handle != found.tuned.handle and base == tuned:
            raise ArgumentError(f"It compared two versions of {found.tuned.name}, and only one can be loaded.")
        return made

    def _turn_to(self, model: NamedModel) -> Reference:
        self._script.turn_to(ModelName(model.name, model.revision, model.dtype), model.handle)
        return self._script.present_model()
