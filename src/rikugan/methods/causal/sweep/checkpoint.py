"""A sweep's finished examples, kept in the store so that the same call goes on from them after a stop or a kill."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import xxhash
from torch import Tensor

from rikugan.core import tensorfile
from rikugan.core.errors import FileError, OtherModelError
from rikugan.core.files import Reserved, make_folder
from rikugan.core.version import __version__
from rikugan.jobs.checkpoints import Checkpoint, checkpointing
from rikugan.jobs.resuming import job_stamp, require_same_outputs
from rikugan.model.binding.binding import Binding
from rikugan.store.artifacts import SWEEPS, Store

SAVE_SECONDS = 30.0
_KIND, _VERSION = "sweep checkpoint", 1
_SCOPE: ContextVar[tuple[Store, str, Iterator[int]] | None] = ContextVar("sweeps", default=None)


@contextmanager
def sweeps_checkpointed(store: Store, request: str) -> Iterator[None]:
    """Give the sweeps that run in this block a checkpoint. `request` must say everything that decides their numbers."""
    token = _SCOPE.set((store, request, count()))
    try:
        yield
    finally:
        _SCOPE.reset(token)


@dataclass
class SweepState:
    """The rows of examples from `n_finished` on mean nothing."""

    score: Tensor
    ends: Tensor
    controls: dict[str, Tensor]
    facts: dict[str, Any]
    n_finished: int = 0

    def restore(self, checkpoint: Checkpoint, binding: Binding) -> None:
        """A file that is damaged, or was saved under other hooks, is passed over."""
        if checkpoint.earlier is None:
            return
        with suppress(FileError, OtherModelError):
            saved, tensors = tensorfile.read(checkpoint.earlier, _KIND, _VERSION)
            now = job_stamp(binding)
            require_same_outputs(replace(now, outputs=saved["outputs"]), now, binding, "")
            n = self.n_finished = saved["n_finished"]
            self.score[:n], self.ends[:, :n] = tensors.pop("score"), tensors.pop("ends")
            self.controls.update(tensors)
            self.facts.update(edits=saved["edits"], engine=saved["engine"], n_finished=n)

    def write(self, binding: Binding, file: Reserved) -> None:
        n, facts = self.n_finished, {name: self.facts[name] for name in ("edits", "engine")}
        tensors = {"score": self.score[:n], "ends": self.ends[:, :n], **self.controls}
        with suppress(FileError):  # a full disk costs the checkpoint, and not the sweep
            tensorfile.write(
                file, _KIND, _VERSION, {**facts, "n_finished": n, "outputs": job_stamp(binding).outputs}, tensors
            )


@contextmanager
def checkpoint_of(binding: Binding) -> Iterator[Checkpoint]:
    """Each sweep of a request has its own, which is deleted once that sweep is complete."""
    with ExitStack() as stack:
        checkpoint = Checkpoint(None, SAVE_SECONDS)
        if (scope := _SCOPE.get()) is not None:
            store, request, numbers = scope
            key = xxhash.xxh3_128_hexdigest(ascii((__version__, request, next(numbers))).encode())
            with suppress(FileError):  # no room, or another server is running the very same sweep
                make_folder(store.folder(SWEEPS))
                path = store.path(SWEEPS, key, binding.shape.fingerprint)
                checkpoint = stack.enter_context(checkpointing(path, None, SAVE_SECONDS))
        yield checkpoint
        checkpoint.discard()
