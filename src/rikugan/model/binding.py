"""A model tied to its spec: the only object that calls the model, and the keeper of the user's settings."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from rikugan.core.errors import UnsupportedModelError
from rikugan.model import sites
from rikugan.model.hooks import Listener, listening
from rikugan.model.labels import Vocabulary
from rikugan.model.parts import Part, find_parts
from rikugan.model.shape import ModelShape
from rikugan.model.sites import Site
from rikugan.model.spec import ModelSpec
from rikugan.model.survey import Survey
from rikugan.model.tap import rotary_namespaces
from rikugan.model.weights import parameter

_SAMPLES_PER_WEIGHT = 1024


class Binding:
    def __init__(self, model: Any, processor: Any, spec: ModelSpec, revision: str | None = None) -> None:
        self.model = model
        self.processor = processor
        self.spec = spec
        self.config = model.config.get_text_config()
        self.parts = find_parts(model, spec)
        self.vocabulary = Vocabulary(getattr(processor, "tokenizer", processor))
        self._lock = threading.RLock()
        self._modules = list(model.modules())
        self._namespaces = rotary_namespaces([block.attn.module for block in self.parts.blocks])

        survey = Survey()
        logits = self.forward(torch.tensor([[1, 2, 3]]), survey, survey)
        self.overwrites = survey.overwrites
        self.dtype = survey.seen[Site(0, sites.RESID_PRE)].dtype
        self.shape = self._measure(survey, logits, revision)

    @contextmanager
    def using(self, *, grad: bool = False) -> Iterator[None]:
        """Hold the model alone, in evaluation mode. Training flags are put back afterwards."""
        with self._lock, torch.inference_mode(False), torch.set_grad_enabled(grad):
            training = [module for module in self._modules if module.training]
            try:
                for module in training:
                    module.training = False
                yield
            finally:
                for module in training:
                    module.training = True

    def forward(
        self,
        ids: Tensor,
        listener: Listener,
        wanted: Container[Site],
        *,
        cache: Any = None,
        last_only: bool = True,
        grad: bool = False,
    ) -> Tensor:
        """One observed pass over ids [batch, pos]. Returns logits [batch, pos or 1, vocab]."""
        with self.using(grad=grad), listening(self.parts, self._namespaces, listener, wanted):
            return self.plain_forward(ids, cache=cache, last_only=last_only)

    def plain_forward(self, ids: Tensor, *, cache: Any = None, last_only: bool = True) -> Tensor:
        """The model's own forward. Call it inside `using`."""
        options = {"use_cache": False} if cache is None else {"use_cache": True, "cache": cache}
        ids = ids.to(self.device)
        output = self.model(
            input_ids=ids,
            logits_to_keep=int(last_only),
            output_attentions=False,
            output_hidden_states=False,
            return_dict=True,
            **options,
        )
        logits: Tensor = output.logits
        return logits

    def new_cache(self) -> Any:
        return DynamicCache(config=self.model.config)

    @property
    def device(self) -> torch.device:
        """Where inputs go."""
        return _home(self.parts.embed.module)

    def layer_device(self, layer: int) -> torch.device:
        return _home(self.parts.blocks[layer].attn.module)

    def call(self, part: Part, x: Tensor) -> Tensor:
        """One module on values [pos, ...] from a recording. Calling it is the only safe use of offloaded weights."""
        with self.using():
            y: Tensor = part.module(x[None].to(_home(part.module)))
        return y[0].cpu()

    def unembed(self, normalized: Tensor) -> Tensor:
        """The final norm's output [pos, d_model] -> logits [pos, vocab]."""
        return self.call(self.parts.unembed, normalized)

    def stable_length(self, length: int) -> int | None:
        """How far a sequence of `length` tokens can grow before its earlier positions change; None for any length."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        if rope.get("rope_type") != "longrope":
            return None
        switch: int = rope.get("original_max_position_embeddings") or self.config.original_max_position_embeddings
        return switch if length <= switch else None

    def stop_ids(self) -> set[int]:
        """The tokens on which the checkpoint's own `generate` ends."""
        declared = getattr(getattr(self.model, "generation_config", None), "eos_token_id", None)
        if declared is None:
            declared = getattr(self.vocabulary.tokenizer, "eos_token_id", None)
        return set() if declared is None else {declared} if isinstance(declared, int) else set(declared)

    def _measure(self, survey: Survey, logits: Tensor, revision: str | None) -> ModelShape:
        last = survey.seen.get(Site(len(self.parts.blocks) - 1, sites.RESID_POST))
        if last is None:
            raise UnsupportedModelError(
                f"The model never called {self.parts.final_norm.path}, its supposed final norm."
            )
        config = self.model.config
        return ModelShape(
            name=config.name_or_path or type(self.model).__name__,
            revision=revision,
            family=self.spec.name,
            dtype=str(self.dtype).removeprefix("torch."),
            fingerprint=self.fingerprint(),
            n_parameters=sum(weight.numel() for weight in self.model.parameters()),
            d_model=last.shape[-1],
            vocab_size=logits.shape[-1],
            context_length=getattr(self.config, "max_position_embeddings", None),
            paths={sites.EMBED: self.parts.embed.path, sites.FINAL_NORM: self.parts.final_norm.path},
            layers=tuple(survey.layer_shape(layer, block) for layer, block in enumerate(self.parts.blocks)),
        )

    def fingerprint(self) -> str:
        """A digest of evenly spaced values from every weight, rounded so that float32 and bfloat16 loads agree."""
        digests = set()
        for module in self._modules:
            for name, _ in module.named_parameters(recurse=False):
                flat = parameter(module, name).reshape(-1)
                sample = flat[:: max(1, len(flat) // _SAMPLES_PER_WEIGHT) | 1].to("cpu", torch.bfloat16, copy=True)
                digests.add(hashlib.sha256(sample.contiguous().view(torch.int16).numpy().tobytes()).digest())
        return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]


def _home(module: nn.Module) -> torch.device:
    """Where a module's inputs belong. Offloaded weights say "meta"; accelerate then moves inputs itself."""
    weight = next(module.parameters(), None)
    return torch.device("cpu") if weight is None or weight.is_meta else weight.device
