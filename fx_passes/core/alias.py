"""The one alias analysis: which values may share storage, and whether two more of them can."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Graph, GraphModule, Node

from unclone.fx_passes.core import ops, origin, programs

# The planner will try to put the result of each of these in its source's place.
_SAME_BYTES = ops.RESHAPES | {"clone"}
_OWNERS = {
    InputKind.PARAMETER: "a parameter",
    InputKind.BUFFER: "a buffer",
    InputKind.CONSTANT_TENSOR: "a constant",
}


@dataclass(frozen=True)
class Refusal:
    """Why a copy has to stay."""

    reason: str
    hint: str | None = None
    write: str | None = None
    read: str | None = None


@dataclass(eq=False)
class _AliasSet:
    members: list[Node]
    # What outlives the call and holds this storage, as a phrase.
    owner: str | None = None
    returned: bool = False
    # In-place operators, and the value that is written back over it at the end.
    writers: list[Node] = field(default_factory=list)
    next_state: Node | None = None


def chain(node: Node) -> Iterator[Node]:
    """`node`, and then each value that the one before is a view of."""
    yield node
    while sources := ops.aliased(node):
        node = sources[0]
        yield node


def root(node: Node) -> Node:
    """The value that made the storage which `node` is a view of."""
    *_, last = chain(node)
    return last


def before(node: Node, kinds: Collection[str]) -> Node:
    """The first value on the way back from `node` that no operator of these kinds made."""
    while ops.kind(node) in kinds:
        node = ops.first(node)
    return node


def before_copies(node: Node) -> Node:
    """The value that `node` holds all of, in order, through any reshapes and clones."""
    return before(node, _SAME_BYTES)


def readers(node: Node) -> Iterator[Node]:
    """The operators that read `node`, through any reshapes and clones."""
    pending = [node]
    while pending:
        for user in pending.pop().users:
            if ops.kind(user) in _SAME_BYTES:
                pending.append(user)
            elif user.op != "output":
                yield user


def reads_before_updates(graph: Graph) -> Iterator[tuple[Node, Node]]:
    """Each reader of a value, with an update that could overwrite that value."""
    for update in graph.nodes:
        targets = [ops.first(update)] if ops.kind(update) in ops.SCATTERS else ops.written(update)
        for target in targets:
            others = (reader for reader in readers(before_copies(target)) if reader is not update)
            yield from ((reader, update) for reader in others)


class AliasAnalysis:
    """Groups the values of a program's own graph, or of one of its bodies, by storage."""

    def __init__(self, program: ExportedProgram, module: GraphModule | None = None) -> None:
        graph = (module or program).graph
        self._storage: dict[Node, _AliasSet] = {}
        self._position: dict[Node, int] = {}
        for position, node in enumerate(graph.nodes):
            self._add(node, position)
        for node in graph.find_nodes(op="placeholder"):
            self._storage[node].owner = "an input"
        for node in graph.find_nodes(op="get_attr"):
            self._storage[node].owner = "a constant"
        for result in graph.output_node().all_input_nodes:
            self._storage[result].returned = True
        if graph is program.graph:
            for node, spec in programs.inputs(program).items():
                self._storage[node].owner = _OWNERS.get(spec.kind, "an input")
            for node, result in programs.write_backs(program).items():
                self._storage[node].next_state = result

    def _add(self, node: Node, position: int) -> None:
        self._position[node] = position
        self._storage[node] = _AliasSet([node])
        for operand in ops.aliased(node):
            self.unite(node, operand)
        for operand in ops.written(node):
            self._storage[operand].writers.append(node)

    def add(self, node: Node, before: Node) -> None:
        """Take in a node that a rewrite has inserted."""
        self._add(node, self._position[before])

    def unite(self, a: Node, b: Node) -> None:
        """Note that `a` and `b` now share storage."""
        kept, merged = self._storage[a], self._storage[b]
        if kept is merged:
            return
        if len(kept.members) < len(merged.members):
            kept, merged = merged, kept
        kept.members += merged.members
        kept.writers += merged.writers
        kept.owner = kept.owner or merged.owner
        kept.returned |= merged.returned
        kept.next_state = kept.next_state or merged.next_state
        for member in merged.members:
            self._storage[member] = kept

    def shares_storage(self, a: Node, b: Node) -> bool:
        return self._storage[a] is self._storage[b]

    def aliases(self, node: Node) -> list[Node]:
        return self._storage[node].members

    def owner(self, node: Node) -> str | None:
        return self._storage[node].owner

    def is_returned(self, node: Node) -> bool:
        return self._storage[node].returned

    def is_mutated(self, node: Node) -> bool:
        storage = self._storage[node]
        return bool(storage.writers or storage.next_state)

    def is_updated(self, node: Node) -> bool:
        """Like `is_mutated`, but without the benefit of the doubt for unknown operators."""
        storage = self._storage[node]
        return bool(storage.next_state) or any(map(ops.schema, storage.writers))

    def writer_after(self, source: Node, since: Node) -> Node | None:
        """An operator that changes `source` in place later than `since`."""
        later = (
            writer
            for writer in self._storage[source].writers
            if self._position[writer] > self._position[since]
        )
        return next(later, None)

    def why_not_share(self, copy: Node, source: Node) -> Refusal | None:
        """Why `copy`, which holds `source`'s data, needs storage of its own, if it does."""
        ours, theirs = self._storage[copy], self._storage[source]
        if ours is theirs:
            return None
        if ours.returned and theirs.owner:
            return Refusal(
                f"an output would share storage with {theirs.owner}",
                "return the tensor itself if the caller needs no separate copy",
            )
        if ours.returned and theirs.returned:
            return Refusal("two outputs would share storage", "return the value once")
        if ours.writers:
            return Refusal(
                "the copy is changed in place",
                write=origin.describe(ours.writers[0]),
                read=origin.describe(copy),
            )
        writer = self.writer_after(source, copy) or theirs.next_state
        if writer is not None:
            reader = max(copy.users, key=self._position.__getitem__, default=copy)
            return Refusal(
                "a snapshot: its source is changed later",
                "finish reading the old value before the update, or copy only the part you read",
                write=origin.describe(writer),
                read=origin.describe(reader),
            )
        return self._why_runtime_needs_it(copy, source)

    def _why_runtime_needs_it(self, copy: Node, source: Node) -> Refusal | None:
        """Copies that shield a program from ExecuTorch's own passes. Our planner can drop them."""
        made = root(source)
        if ops.kind(made) == "getitem" and ops.kind(ops.first(made)) == "cond":
            return Refusal("a `cond` result lives in storage that all branches share")
        users = {user for member in self.aliases(copy) for user in member.users}
        for user in sorted(users, key=self._position.__getitem__):
            if ops.kind(user) not in ops.SCATTERS | ops.CONTROL_FLOW:
                continue
            operands = user.all_input_nodes
            if any(self.shares_storage(operand, source) for operand in operands):
                return Refusal(
                    f"{ops.name(user)} would get the same storage twice",
                    write=origin.describe(user),
                    read=origin.describe(user),
                )
        return None
