"""A type for a list of strings that a type checker does not let one string pass for."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol, TypeVar

T = TypeVar("T", covariant=True)


class Several(Protocol[T]):
    """A list or a tuple. A `str` is none, since its `__contains__` takes only strings."""

    def __contains__(self, value: object, /) -> bool: ...
    def __iter__(self) -> Iterator[T]: ...
    def __len__(self) -> int: ...
