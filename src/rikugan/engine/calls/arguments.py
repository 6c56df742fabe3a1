"""What a user types, checked and turned into prompts, sites and sampling settings for one model."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from rikugan.core.errors import ArgumentError, PromptError, text_of
from rikugan.core.limits import bounded
from rikugan.core.metrics import Answer
from rikugan.core.positions import indices
from rikugan.engine import replaying, storage
from rikugan.model.binding.binding import Binding
from rikugan.model.binding.up_to_date import UpToDate
from rikugan.model.inputs.chat import TemplateOptions, is_chat, turn_end_ids
from rikugan.model.inputs.prompts import Encoded, Input, Prompt, encode, is_many
from rikugan.model.shape import ModelShape
from rikugan.recording.recipe import Sampling
from rikugan.recording.recording import Recording

Sites = str | Iterable[str]
Layers = Iterable[int] | None
Many = Sequence[Prompt] | Sequence[Sequence[int]] | list[str]


class RunnerBase:
    binding = UpToDate[Binding]()
    """Of the model as it is now. After its owner has changed it, it is bound again."""

    def __init__(self, binding: Binding) -> None:
        self.binding = binding

    @property
    def shape(self) -> ModelShape:
        """The model's name and sizes, such as `n_layers`, `d_model` and `vocab_size`."""
        return self.binding.shape

    def _require_own(self, rec: Recording, *, reuse: bool = True) -> Binding:
        if not isinstance(rec, Recording):
            raise ArgumentError(
                f"This needs a Recording, from run, generate or Recording.load, not {type(rec).__name__}."
            )
        return replaying.own_binding(self.binding, rec, reuse=reuse)

    def _samplings(
        self, inputs: Sequence[Any], seed: Any, stop_at_eos: bool, stop_tokens: Iterable[Answer], shared: Sampling
    ) -> list[Sampling]:
        """`shared` with each input's seed, and the tokens that it stops at."""
        seeds = list(seed) if isinstance(seed, list | tuple | range) else [seed] * len(inputs)
        if len(seeds) != len(inputs):
            raise ArgumentError(f"There are {len(inputs)} inputs and {len(seeds)} seeds. Give one seed, or one each.")
        chats = [is_chat(x) or (isinstance(x, Prompt) and (is_chat(x.text) or x.image is not None)) for x in inputs]
        ends = {chat: self._end_ids(chat=chat) if stop_at_eos else set() for chat in set(chats)}
        listed = [stop_tokens] if isinstance(stop_tokens, str | int) else stop_tokens
        stops = {self.binding.vocabulary.token_id(token, self.shape.vocab_size) for token in listed}
        pairs = zip(seeds, chats, strict=True)
        return [replace(shared, seed=own, stop_ids=tuple(sorted(stops | ends[chat]))) for own, chat in pairs]

    def _end_ids(self, *, chat: bool) -> set[int]:
        return self.binding.stop_ids() | (turn_end_ids(self.binding) if chat else set())

    def _encode(self, x: Input, bos: bool | None, template_options: TemplateOptions | None = None) -> Encoded:
        if is_many(x):
            raise PromptError("This method takes one input, but got a list of them. Call it once for each.")
        return encode(self.binding, x, bos, template_options)

    def _encode_all(
        self, inputs: Any, bos: bool | None, template_options: TemplateOptions | None = None
    ) -> list[Encoded]:
        if not is_many(inputs):
            return [encode(self.binding, inputs, bos, template_options)]
        binding, encoded = self.binding, []
        for number, x in enumerate(inputs):
            try:
                encoded.append(encode(binding, x, bos, template_options))
            except PromptError as error:
                raise PromptError(f"Input {number}: " + text_of(error)) from None
        return encoded

    def _names(self, sites: Sites | None, layers: Layers) -> tuple[str, ...] | None:
        names = None if sites is None else (sites,) if isinstance(sites, str) else tuple(bounded(sites, "sites"))
        return names if layers is None else storage.in_layers(self.shape, names, indices(layers, "layers"))
