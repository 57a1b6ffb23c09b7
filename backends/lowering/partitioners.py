"""Which backends a method goes to, and what each of them will take."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from executorch.exir import EdgeCompileConfig, to_edge
from torch.export import ExportedProgram

from unclone.backends import registry
from unclone.backends.backend import Backend
from unclone.fx_passes.conditions import declared_sizes
from unclone.fx_passes.core import compat, ops, origin, programs, shapes
from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.stand_ins import table

Partitioners = Sequence[Any] | Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class Delegation:
    # Each with its own partitioners, and all partitioners in the order in which they are asked.
    backends: Sequence[Backend]
    partitioners: Sequence[Any]
    # The nodes of the exported program that a backend takes whole before one that we rewrite
    # for is asked, with their kinds.
    taken_by_others: Mapping[str, str]
    # The kinds of operator that need no kernel, since a backend takes them.
    spared_kinds: Collection[str]

    @property
    def for_loops(self) -> Backend | None:
        """The backend that runs the loops that we write. That may be the portable kernels."""
        delegating = [one for one in self.backends if one.partitioners]
        fit = (one for one in delegating if one.is_known and not one.obstacle)
        return next(fit, None) if delegating else registry.named("portable")

    def why_no_loops(self, kinds: Collection[str]) -> str | None:
        """Why operators of these kinds must not be written as loops of ours."""
        if self.for_loops is None:
            obstacles = (one.obstacle for one in self.backends if one.obstacle)
            return next(obstacles, "other backends cannot run its loops")
        if any(kind in kinds for kind in self.taken_by_others.values()):
            return "another partitioner takes these operators"
        return None


def of_backends(backends: Iterable[Backend]) -> list[Any]:
    return [one.partitioner() for one in backends if one.partitioner]


def delegation(
    method: str,
    program: ExportedProgram,
    named: Iterable[Backend],
    partitioners: Partitioners,
    keep_portable: Collection[str] = (),
    processor: str = registry.PROCESSORS[0],
) -> Delegation:
    """Of the `named` backends, those with a delegate count only if they have a partitioner here."""
    given = partitioners.get(method, ()) if isinstance(partitioners, Mapping) else partitioners
    owners = list(map(registry.of_partitioner, given))
    by_owner: dict[Backend, list[Any]] = {}
    for owner, partitioner in zip(owners, given, strict=True):
        by_owner.setdefault(owner, []).append(partitioner)
    tailored = {
        owner: owner.using(own, keep_portable).tuned_for(processor)
        for owner, own in by_owner.items()
    }
    if any(not one.keep_portable.issuperset(keep_portable) for one in tailored.values()):
        raise UncloneError("`keep_portable` needs CopyAwarePartitioner as the only partitioner.")
    turns = {owner: iter(backend.partitioners) for owner, backend in tailored.items()}
    in_order = [next(turns[owner]) for owner in owners]

    unknown = {at: one for at, one in enumerate(in_order) if not owners[at].is_known}
    last_ours = max((at for at, owner in enumerate(owners) if tailored[owner].rules), default=0)
    taken = _taken_whole(program, [one for at, one in unknown.items() if at < last_ours])
    spared = taken
    if unknown and table.needs_of(program.graph_module, may_loop=True).written:
        spared = _taken_whole(program, list(unknown.values()))
    backends = [one for one in named if not one.delegate]
    backends += [replace(one, taken_by_others=frozenset(taken)) for one in tailored.values()]
    return Delegation(backends, in_order, taken, set(spared.values()))


def nodes_by_method(
    methods: Mapping[str, ExportedProgram], names: Iterable[str]
) -> dict[str, set[str]]:
    """Sort `keep_portable`'s names by method. A plain name counts for every method that has it."""
    wanted = {names} if isinstance(names, str) else set(names)
    found: dict[str, set[str]] = {method: set() for method in methods}
    if not wanted:
        return found
    unknown = set(wanted)
    for method, program in methods.items():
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


def _taken_whole(program: ExportedProgram, partitioners: Sequence[Any]) -> dict[str, str]:
    """To find out, the partitioners are shown a copy of the program. Nothing is compiled."""
    if not partitioners:
        return {}
    program = declared_sizes.independent_copy(program)
    origin.stamp(program.graph_module)
    kinds = {origin.of(node).node: ops.kind(node) for node in program.graph.nodes}
    try:
        taken = set().union(*(_taken_by(one, program) for one in partitioners))
    except Exception:
        # Some programs reach Edge only after our repairs. The other backend may want any of it.
        return kinds
    return {name: kind for name, kind in kinds.items() if name in taken}


def _taken_by(partitioner: Any, program: ExportedProgram) -> set[str]:
    config = EdgeCompileConfig(preserve_ops=list(partitioner.ops_to_not_decompose(program)[0]))
    edge = to_edge(program, compile_config=compat.without_verifier(config)).exported_program()
    nodes = programs.all_nodes(partitioner.partition(edge).tagged_exported_program.graph_module)
    working = [n for n in nodes if ops.schema(n) and shapes.nbytes(n) and not ops.is_copy(n)]
    left = {origin.of(node).node for node in working if compat.DELEGATE_TAG not in node.meta}
    return {origin.of(node).node for node in working} - left
