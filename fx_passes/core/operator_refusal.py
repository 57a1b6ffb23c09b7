"""The refusal of particular operators, each of which is named with the user's line."""

from __future__ import annotations

from collections.abc import Iterable

from torch.fx import Node

from unclone.fx_passes.core import origin
from unclone.fx_passes.core.errors import UncloneError


class OperatorRefusal(UncloneError):
    """`origins` says where the operators at fault are in the user's program."""

    def __init__(self, message: str, nodes: Iterable[Node] = ()) -> None:
        super().__init__(message)
        self.origins = [origin.of(node) for node in nodes]


def as_lines(descriptions: Iterable[str]) -> str:
    return "".join(f"\n  {line}" for line in dict.fromkeys(descriptions))


def without_kernel(
    descriptions: Iterable[str], remedy: str, nodes: Iterable[Node]
) -> OperatorRefusal:
    first, *others = distinct = list(dict.fromkeys(descriptions))
    what = f"these operators. {remedy}{as_lines(distinct)}" if others else f"{first}. {remedy}"
    return OperatorRefusal(f"The ExecuTorch runtime has no kernel for {what}", nodes)
