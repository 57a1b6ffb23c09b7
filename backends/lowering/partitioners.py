"""Chooses each method's partitioners, and finds the operators that are not for XNNPACK."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, to_edge
from torch.export import ExportedProgram

from unclone.backends.xnnpack.partitioning.partitioner import CopyAwarePartitioner, made_copy_aware
from unclone.fx_passes.conditions import declared_sizes
from unclone.fx_passes.core import compat, ops, origin, programs, shapes
from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.stand_ins import table


def of_backend(backend: str) -> list[Any]:
    if backend not in ("xnnpack", "portable"):
        raise UncloneError(f"Unknown backend {backend!r}. Use 'xnnpack' or 'portable'.")
    return [CopyAwarePartitioner()] if backend == "xnnpack" else []


def for_method(given: Sequence[Any] | Mapping[str, Sequence[Any]], name: str) -> list[Any]:
    """A method's partitioners. If one is ours, any stock XNNPACK one is replaced by ours too.

    Otherwise the stock one would take just the operators that ours left out because they go wrong.
    """
    listed = list(given.get(name, ()) if isinstance(given, Mapping) else given)
    has_ours = any(isinstance(one, CopyAwarePartitioner) for one in listed)
    return list(map(made_copy_aware, listed)) if has_ours else listed


def nodes_by_method(
    methods: Mapping[str, ExportedProgram], names: Iterable[str]
) -> dict[str, set[str]]:
    """Sort `keep_portable`'s names by method. A plain name counts for every method that has it."""
    wanted = {names} if isinstance(names, str) else set(names)
    found: dict[str, set[str]] = {method: set() for method in methods}
    unknown = set(wanted)
    for method, program in methods.items() if wanted else ():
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
    if not all(isinstance(one, CopyAwarePartitioner) for one in partitioners):
        raise UncloneError("`keep_portable` needs CopyAwarePartitioner as the only partitioner.")
    copies = list(map(copy.copy, partitioners))
    for partitioner in copies:
        partitioner.keep_portable |= nodes
    return copies


def taken_before_xnnpack(program: ExportedProgram, partitioners: Sequence[Any]) -> dict[str, str]:
    """The operators that another backend will take whole before XNNPACK is asked: name to kind.

    To find out, those partitioners are shown a copy of the program. Nothing is compiled.
    """
    places = [at for at, one in enumerate(partitioners) if isinstance(one, CopyAwarePartitioner)]
    earlier = partitioners[: max(places, default=0)]
    others = [one for one in earlier if not isinstance(one, XnnpackPartitioner)]
    if not others:
        return {}
    program = declared_sizes.independent_copy(program)
    origin.stamp(program.graph_module)
    kinds = {origin.of(node).node: ops.kind(node) for node in program.graph.nodes}
    try:
        taken = set().union(*(_taken_by(one, program) for one in others))
    except Exception:
        # Some programs reach Edge only after our repairs. The other backend may want any of it.
        return kinds
    return {name: kind for name, kind in kinds.items() if name in taken}


def spared_kinds(program: ExportedProgram, partitioners: Sequence[Any]) -> set[str]:
    """The kinds of operator that need no kernel here, since another backend takes them."""
    if all(isinstance(one, XnnpackPartitioner) for one in partitioners):
        return set()
    if not table.needs_of(program.graph_module, may_loop=True).table:
        return set()
    return set(taken_before_xnnpack(program, [*partitioners, CopyAwarePartitioner()]).values())


def _taken_by(partitioner: Any, program: ExportedProgram) -> set[str]:
    config = EdgeCompileConfig(preserve_ops=list(partitioner.ops_to_not_decompose(program)[0]))
    edge = to_edge(program, compile_config=compat.without_verifier(config)).exported_program()
    nodes = programs.all_nodes(partitioner.partition(edge).tagged_exported_program.graph_module)
    working = [n for n in nodes if ops.schema(n) and shapes.nbytes(n) and not ops.is_copy(n)]
    left = {origin.of(node).node for node in working if compat.DELEGATE_TAG not in node.meta}
    return {origin.of(node).node for node in working} - left
