"""Tells which calls make a size that depends on data pass the bound that the user has given it."""

from __future__ import annotations

from typing import Any

from torch.export import ExportedProgram

from unclone.fx_passes.conditions import data_sizes, declared_sizes
from unclone.fx_passes.core import compat, programs


class LimitPassed(Exception):
    """The original gives a result, but the file is meant to fail."""


def raising_beyond(program: ExportedProgram, limits: data_sizes.Limits) -> ExportedProgram | None:
    """A copy that raises `LimitPassed`. None if the program implies all its bounds."""
    if not data_sizes.any_in(program):
        return None
    program = declared_sizes.independent_copy(program)
    given = data_sizes.bound(program, limits)
    for size, most in given:

        def check(value: Any, size: data_sizes.DataSize = size, most: int = most) -> None:
            if (found := compat.pytree.key_get(value, size.path)) > most:
                raise LimitPassed(f"the size {size}, is {found:,}, and its bound is {most:,}")

        with size.node.graph.inserting_after(size.node):
            size.node.graph.call_function(check, (size.node,))
    programs.sync_outputs(program)
    return program if given else None
