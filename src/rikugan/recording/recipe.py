"""What it takes to make a recording again: tokens, edits, sampling, and how the tokens were fed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from numbers import Real
from typing import Any, Literal, NamedTuple

from torch import Tensor

from rikugan.core.edit import Edit
from rikugan.core.errors import LARGEST, ArgumentError, at_least, index_in, whole_number
from rikugan.model.inputs.media import Media
from rikugan.model.sites import in_tower

StopReason = Literal["max_tokens", "stop_token", "context", "rotation", "cancelled"]


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 0.0
    seed: int = 0
    top_k: int | None = None
    top_p: float | None = None
    stop_ids: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if whole_number(self.max_tokens, "max_tokens") < 1:
            raise ArgumentError(f"max_tokens is {self.max_tokens}, but it must be at least 1. To add none, use run.")
        if not isinstance(self.temperature, Real) or not 0 <= self.temperature <= LARGEST:
            raise ArgumentError(
                f"temperature is {self.temperature!r:.40}, but it must be 0 (greedy) or more, up to {LARGEST:,}."
            )
        if self.top_k is not None and whole_number(self.top_k, "top_k") < 1:
            raise ArgumentError(f"top_k is {self.top_k}, but it must be at least 1.")
        if self.top_p is not None and not (isinstance(self.top_p, Real) and 0 < self.top_p <= 1):
            raise ArgumentError(f"top_p is {self.top_p!r:.40}, but it must be above 0 and at most 1.")
        self.__dict__.update(
            temperature=float(self.temperature),
            top_p=self.top_p and float(self.top_p),
            max_tokens=at_least(self.max_tokens, 1, "max_tokens"),
            seed=whole_number(self.seed, "seed"),
            top_k=self.top_k and at_least(self.top_k, 1, "top_k"),
        )


class BatchRow(NamedTuple):
    """Which row of a batch a recording was. The other rows' tokens make no difference to it."""

    row: int
    padding: tuple[int, ...]
    """How many places came before each row's first token."""

    @classmethod
    def unpack(cls, data: Mapping[str, Any]) -> BatchRow:
        padding = tuple(at_least(n, 0, "padding") for n in data["padding"])
        return cls(index_in(data["row"], len(padding), "row"), padding)


@dataclass(frozen=True)
class Recipe:
    token_ids: tuple[int, ...]
    prompt_length: int
    passes: tuple[int, ...] = ()
    """Where each forward pass ended. In half precision, only the same passes give the same numbers."""
    edits: tuple[Edit, ...] = ()
    """With absolute positions, and values cut to their selection."""
    sampling: Sampling | None = None
    """None for a plain run."""
    stop_reason: StopReason | None = None
    spans: dict[str, tuple[int, ...]] = field(default_factory=dict)
    bos: bool = False
    sites: tuple[str, ...] | None = None
    """The sites that were asked for; None for the default set."""
    media: Media | None = None
    batch: BatchRow | None = field(default=None, compare=False)
    """Set if its passes were shared. In half precision, only a batch of the same shape gives the same numbers."""
    hooked: bool = field(default=False, compare=False)
    """Whether the user had hooks on the model, whose effects no recipe holds."""
    reused: int = field(default=0, compare=False)
    """How many positions came from another recording's cache. It is not saved."""
    lean: bool | None = field(default=None, compare=False)
    """Whether to keep only the stream and the cache; None if memory is to decide. It is not saved."""
    tower: dict[str, Tensor] = field(default_factory=dict, compare=False, repr=False)
    """Those of a vision tower's sites that `sites` names. Like the pixels, they belong to no position of the prompt."""

    @property
    def n_positions(self) -> int:
        return self.passes[-1] if self.passes else 0

    def passes_to(self, stop: int) -> tuple[int, ...]:
        """The same passes, ending at `stop`."""
        return (*(end for end in self.passes if end < stop), stop)

    def pack(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """JSON, and the edits' tensors."""
        tensors = {
            f"edit/{i}/{name}": value for i, edit in enumerate(self.edits) for name, value in edit.tensors.items()
        }
        layout, pixels = (None, {}) if self.media is None else self.media.pack()
        return {
            **{name: value for name, value in vars(self).items() if name not in ("reused", "lean", "tower")},
            "media": layout,
            "batch": self.batch and self.batch._asdict(),
            "edits": [edit.replace(tensors={}).to_dict() for edit in self.edits],
            "sampling": self.sampling and asdict(self.sampling),
        }, tensors | pixels | self.tower

    @classmethod
    def unpack(cls, data: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Recipe:
        def edit(index: int, described: Mapping[str, Any]) -> Edit:
            prefix = f"edit/{index}/"
            own = {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
            return Edit.from_dict({**described, "tensors": own})

        sampling, batch = data["sampling"], data.get("batch")
        return cls(
            token_ids=tuple(data["token_ids"]),
            prompt_length=data["prompt_length"],
            passes=tuple(data["passes"]),
            edits=tuple(edit(index, described) for index, described in enumerate(data["edits"])),
            sampling=sampling and Sampling(**{**sampling, "stop_ids": tuple(sampling["stop_ids"])}),
            stop_reason=data["stop_reason"],
            spans={name: tuple(positions) for name, positions in data["spans"].items()},
            bos=data["bos"],
            batch=batch and BatchRow.unpack(batch),
            hooked=data.get("hooked", False),
            sites=data["sites"] and tuple(data["sites"]),
            media=Media.unpack(data["media"], tensors) if data.get("media") else None,
            tower={name: value for name, value in tensors.items() if in_tower(name)},
        )
