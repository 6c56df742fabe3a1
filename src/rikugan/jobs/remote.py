"""What passes between a job and a cluster's workers, and what a worker does with it. The model itself never does."""

from __future__ import annotations

import io
import pickle
import threading
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import cloudpickle
from torch import nn

from rikugan.core.edit import Edit
from rikugan.core.errors import ClusterError, ModelLoadError
from rikugan.core.version import __version__
from rikugan.jobs.executor import TaskContext
from rikugan.model.adapted.wrappers import unwrapped
from rikugan.model.binding.binding import Binding
from rikugan.model.loading import loader, origin
from rikugan.model.specs.spec import ModelSpec

_SAVE_IT = (
    "Save it with save_pretrained, tokenizer too, to a folder that every worker can read, and rk.load that folder; "
    "or leave out cluster=."
)
_BINDING, _NOTHING = "binding", "nothing"


@dataclass(frozen=True)
class RequiredModel:
    """The model that each worker must hold."""

    origin: origin.Origin
    spec: ModelSpec
    digest: str
    version: str

    @classmethod
    def of(cls, binding: Binding) -> RequiredModel:
        name = binding.shape.name
        if (found := origin.origin_of(binding.model)) is None:
            raise ClusterError(
                f"{name} is held only in memory: rk.load didn't load it, so workers can't either. {_SAVE_IT}"
            )
        if binding.hooked:
            raise ClusterError(f"{name} has hooks, which workers wouldn't. Remove them, or leave out cluster=.")
        now = binding.latest(read=True).state.identity
        loaded = origin.first_identity(binding.model, now)
        if difference := loaded.difference(now, (found.dtype, found.dtype)):
            raise ClusterError(
                f"{name} has changed since it was loaded: it has {difference}, and workers would load it as it was. "
                + _SAVE_IT
            )
        return cls(found, binding.spec, now.weights["exact"], __version__)


def packed(value: Any, binding: Binding) -> bytes:
    """The binding is left for the worker to fill in, and the event that cancels stays here."""

    class Packer(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, part: Any) -> str | None:
            if isinstance(part, nn.Module) or (isinstance(part, Edit) and part.function is not None):
                raise ClusterError(
                    "This job holds a Python function or module of yours, as in rk.Edit.fn, which may rest on things "
                    "that workers don't have. Use the built-in edits, or leave out cluster=."
                )
            return _BINDING if part is binding else _NOTHING if isinstance(part, threading.Event) else None

    buffer = io.BytesIO()
    Packer(buffer).dump(value)
    return buffer.getvalue()


def _unpacked(data: bytes, binding: Binding) -> Any:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, name: Any) -> Binding | None:
            return binding if name == _BINDING else None

    return Unpacker(io.BytesIO(data)).load()


@dataclass
class _Held:
    """What a worker process keeps between shards, and between jobs."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    model: tuple[RequiredModel, Binding] | None = None
    work: tuple[str, Any] | None = None
    n_loads: int = 0


held = _Held()


def run_shard(job: str, wanted: bytes, work: bytes, shard: bytes) -> bytes:
    """One at a time in a process, however many threads it has."""
    with held.lock:
        binding = _binding_for(pickle.loads(wanted))
        if held.work is None or held.work[0] != job:
            held.work = (job, _unpacked(work, binding))
        return pickle.dumps(held.work[1](TaskContext(binding), _unpacked(shard, binding)))


def _binding_for(wanted: RequiredModel) -> Binding:
    if wanted.version != __version__:
        raise ClusterError(f"A worker has Rikugan {__version__}, and this is {wanted.version}. Install the same.")
    if held.model is None or held.model[0] != wanted:
        held.model = held.work = None
        held.model, held.n_loads = (wanted, _loaded(wanted)), held.n_loads + 1
    return held.model[1]


def _loaded(wanted: RequiredModel) -> Binding:
    import_module("rikugan.api")  # the methods register their edits' operations
    source = wanted.origin
    device_map = "auto" if source.spread else None
    rounding: dict[str, Any] = {
        "dequantize": source.dequantize,
        "quantization_config": source.arguments.get("quantization_config"),
    }
    try:
        checkpoint = loader.locate(
            source.name,
            revision=source.commit,
            trust_remote_code=source.trust_remote_code,
            task=source.task,
            base=source.base,
        )
        loader.require_room(checkpoint, None, source.dtype, device_map, **rounding)
        loader.download(checkpoint)
        model, processor = loader.read(checkpoint, dtype=source.dtype, device_map=device_map, **rounding)
    except ModelLoadError as error:
        raise ClusterError(
            f"A worker can't load {source.name}. Each needs a folder at the same path, or a model of the hub in its "
            f"cache or within reach. It says: {error}"
        ) from error
    binding = Binding(unwrapped(model), processor, wanted.spec, source.commit)
    if binding.state.identity.weights["exact"] != wanted.digest:
        raise ClusterError(
            f"The weights that a worker loads from {source.name} are not the ones in this process: the files have "
            f"changed since, or the worker has another copy. {_SAVE_IT}"
        )
    binding.watch.private = True
    return binding
