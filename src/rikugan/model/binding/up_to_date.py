"""An attribute that keeps up with a model, for an object that is set up once and used many times."""

from __future__ import annotations

from typing import Any, Generic, Protocol, Self, TypeVar, overload


class _OfOneState(Protocol):
    def latest(self) -> Self: ...


T = TypeVar("T", bound=_OfOneState)


class UpToDate(Generic[T]):
    """It holds a binding, or something made from one, and always gives that of the model as it is now."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, holder: Any, value: T) -> None:
        vars(holder)[self._name] = value

    @overload
    def __get__(self, holder: None, owner: type) -> Self: ...
    @overload
    def __get__(self, holder: object, owner: type) -> T: ...
    def __get__(self, holder: object, owner: type) -> Self | T:
        if holder is None:
            return self
        self.__set__(holder, self.held_by(holder).latest())
        return self.held_by(holder)

    def held_by(self, holder: object) -> T:
        """The last one, without looking at the model."""
        value: T = vars(holder)[self._name]
        return value
