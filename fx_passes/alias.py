"""The one alias analysis: which values may share storage, and whether two more of them can."""

from __future__ import annotations

from dataclasses import dataclass, field

from torch.export.graph_signature import ExportGraphSignature, InputKind, OutputKind
from torch.fx import Graph, Node

from unclone.fx_passes import ops, origin

_MUTATIONS = (
    OutputKind.BUFFER_MUTATION,
    OutputKind.USER_INPUT_MUTATION,
    OutputKind.PARAMETER_MUTATION,
)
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
class _Storage:
    members: list[Node]
    # What outlives the call and holds this storage, as a phrase.
    owner: str | None = None
    returned: bool = False
    # In-place operators, and the value that is written back over it at the end.
    writers: list[Node] = field(default_factory=list)
    next_state: Node | None = None


def write_backs(graph: Graph, signature: ExportGraphSignature) -> dict[Node, Node]:
    """Each mutated placeholder, with the value that it takes at the end of the call."""
    placeholders = {
        (spec.target, False) if spec.target else (spec.arg.name, True): node
        for spec, node in zip(
            signature.input_specs, graph.find_nodes(op="placeholder"), strict=True
        )
    }
    results = graph.output_node().args[0]
    assert isinstance(results, (list, tuple))
    return {
        placeholders[str(spec.target), spec.kind == OutputKind.USER_INPUT_MUTATION]: result
        for spec, result in zip(signature.output_specs, results, strict=True)
        if spec.kind in _MUTATIONS and isinstance(result, Node)
    }


class AliasAnalysis:
    """Groups one graph's values by storage. A control-flow body has no signature."""

    def __init__(self, graph: Graph, signature: ExportGraphSignature | None = None) -> None:
        self._storage: dict[Node, _Storage] = {}
        self._position: dict[Node, int] = {}
        for position, node in enumerate(graph.nodes):
            self._add(node, position)
        placeholders = graph.find_nodes(op="placeholder")
        for node in placeholders:
            self._storage[node].owner = "an input"
        for node in graph.find_nodes(op="get_attr"):
            self._storage[node].owner = "a constant"
        for result in graph.output_node().all_input_nodes:
            self._storage[result].returned = True
        if signature is not None:
            for spec, node in zip(signature.input_specs, placeholders, strict=True):
                self._storage[node].owner = _OWNERS.get(spec.kind, "an input")
            for node, result in write_backs(graph, signature).items():
                self._storage[node].next_state = result

    def _add(self, node: Node, position: int) -> None:
        self._position[node] = position
        self._storage[node] = _Storage([node])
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
        root = source
        while ops.aliased(root):
            root = ops.aliased(root)[0]
        if ops.kind(root) == "getitem" and ops.kind(ops.first(root)) == "cond":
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
