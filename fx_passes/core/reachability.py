"""The search for all that can be reached in a graph, whatever its nodes are."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def reachable(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """The starts and all that `neighbours` leads to from them, depth first and each once."""
    seen, pending = set(), list(starts)
    while pending:
        if (item := pending.pop()) not in seen:
            seen.add(item)
            yield item
            pending += neighbours(item)
