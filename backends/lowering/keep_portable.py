"""The operators that the user wants kept out of the delegate."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from torch.export import ExportedProgram

from unclone.backends.xnnpack.partitioner import CopyAwarePartitioner
from unclone.fx_passes.core import origin
from unclone.fx_passes.core.errors import UncloneError


def nodes_by_method(
    programs: Mapping[str, ExportedProgram], names: Iterable[str]
) -> dict[str, set[str]]:
    """A name counts for every method that has it, unless it is `method.name`."""
    wanted = {names} if isinstance(names, str) else set(names)
    found: dict[str, set[str]] = {method: set() for method in programs}
    unknown = set(wanted)
    for method, program in programs.items() if wanted else ():
        for name in (origin.of(n).node for n in program.graph.nodes if n.op == "call_function"):
            if matches := wanted & {name, f"{method}.{name}"}:
                found[method].add(name)
                unknown -= matches
    if unknown:
        raise UncloneError(
            f"Cannot keep {min(map(str, unknown))!r} portable: the exported program has no such "
            "operator. Give a node's name, as the report or `print(program)` shows it."
        )
    return found


def sparing(partitioners: list[Any], nodes: set[str]) -> list[Any]:
    """Copies of the partitioners that leave `nodes` alone."""
    if not nodes:
        return partitioners
    if not can_spare(partitioners):
        raise UncloneError("`keep_portable` needs CopyAwarePartitioner as the only partitioner.")
    copies = list(map(copy.copy, partitioners))
    for partitioner in copies:
        partitioner.keep_portable |= nodes
    return copies


def can_spare(partitioners: list[Any]) -> bool:
    return all(isinstance(one, CopyAwarePartitioner) for one in partitioners)
