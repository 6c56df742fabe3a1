"""What passes between a job and a cluster's workers, and what a worker does with it. The model itself never does."""

from __future__ import annotations

import io
import pickle
import threading
from collections.abc import Sequence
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
from rikugan.model.specs import families
from rikugan.model.specs.spec import ModelSpec
from rikugan.model.zero_shot import loaded_classifier

_SAVE_IT = (
    "Save it with save_pretrained, tokenizer too, to a folder that every worker can read, and rk.load that folder; "
    "or leave out cluster=."
)
_NOTHING = "nothing"


@dataclass(frozen=True)
class RequiredModel:
    """A model that each worker must hold."""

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


def packed(value: Any, bindings: Sequence[Binding]) -> bytes:
    """The bindings are left for the worker to fill in, and the event that cancels stays here."""

    class Packer(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, part: Any) -> int | str | None:
            if isinstance(part, nn.Module) or (isinstance(part, Edit) and part.function is not None):
                raise ClusterError(
                    "This job holds a Python function or module of yours, as in rk.Edit.fn, which may rest on things "
                    "that workers don't have. Use the built-in edits, or leave out cluster=."
                )
            if isinstance(part, Binding) and part in bindings:
                return bindings.index(part)
            return _NOTHING if isinstance(part, threading.Event) else None

    buffer = io.BytesIO()
    Packer(buffer).dump(value)
    return buffer.getvalue()


def _unpacked(data: bytes, bindings: Sequence[Binding]) -> Any:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, name: Any) -> Binding | None:
            return None if name == _NOTHING else bindings[name]

    return Unpacker(io.BytesIO(data)).load()


@dataclass
class _Held:
    """What a worker process keeps between shards, and between jobs."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    models: list[tuple[RequiredModel, Binding]] = field(default_factory=list)
    work: tuple[str, Any] | None = None
    n_loads: int = 0


held = _Held()


def run_shard(job: str, wanted: bytes, work: bytes, shard: bytes) -> bytes:
    """One at a time in a process, however many threads it has."""
    with held.lock:
        bindings = _bindings_for(pickle.loads(wanted))
        if held.work is None or held.work[0] != job:
            held.work = (job, _unpacked(work, bindings))
        return pickle.dumps(held.work[1](TaskContext(bindings[0]), _unpacked(shard, bindings)))


def _bindings_for(wanted: Sequence[RequiredModel]) -> list[Binding]:
    """Models that this job doesn't need are let go before any is loaded."""
    if wanted[0].version != __version__:
        raise ClusterError(f"A worker has Rikugan {__version__}, and this is {wanted[0].version}. Install the same.")
    if any(model not in wanted for model, _ in held.models):
        held.models, held.work = [each for each in held.models if each[0] in wanted], None
    for model in wanted:
        if all(model != known for known, _ in held.models):
            held.models.append((model, _loaded(model)))
            held.n_loads += 1
    return [next(binding for known, binding in held.models if known == model) for model in wanted]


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
    model = unwrapped(model)
    if source.zero_shot and (whole := families.listed(model.config.model_type, checkpoint.task)):
        model = loaded_classifier(Binding(model, processor, whole, source.commit), source.zero_shot)[0]
    binding = Binding(model, processor, wanted.spec, source.commit)
    if binding.state.identity.weights["exact"] != wanted.digest:
        raise ClusterError(
            f"The weights that a worker loads from {source.name} are not the ones in this process: the files have "
            f"changed since, or the worker has another copy. {_SAVE_IT}"
        )
    binding.watch.private = True
    return binding
