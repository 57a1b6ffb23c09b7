"""Computes at export time what depends on constants alone, within a budget of file size."""

from __future__ import annotations

from collections import Counter

import torch
from torch.export.graph_signature import InputKind
from torch.fx import Node

from unclone.fx_passes.core import labels, ops, programs, shapes
from unclone.fx_passes.core.alias import Refusal
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, Rule, rule
from unclone.fx_passes.core.values import digest, is_dense_tensor

# An instruction with its arguments takes at least this much of the file.
_INSTRUCTION_BYTES = 64
_SMALL_INDEX_BYTES = 64 << 10
_GATHERS = ("index", "index_select", "gather")
_TOO_LARGE = Refusal(
    "it is constant, but folding it would grow the file or duplicate a weight",
    "store the tensor in the form in which it is used",
)


def folding(growth: float) -> Rule:
    """A rule that folds constants, and lets the stored weights grow by at most this fraction."""

    @rule(Dialect.ANY, exact=True, in_bodies=False)
    def fold(rewriter: Rewriter) -> None:
        if rewriter.program.graph_signature.backward_signature is None:
            _Folder(rewriter, growth).run()

    return fold


# `lower` folds twice, and the two rounds together may grow the weights by 2%.
fold_constants = folding(growth=0.009)


@rule(Dialect.ANY, exact=True, in_bodies=False)
def drop_unused_weights(rewriter: Rewriter) -> None:
    for node in reversed(rewriter.graph.nodes):
        rewriter.erase_unused(node)
    for node, *_ in list(programs.stored(rewriter.program)):
        if not node.users and node in rewriter.known:
            programs.drop_input(rewriter.program, node)


class _Folder:
    def __init__(self, rewriter: Rewriter, growth: float) -> None:
        self._rewriter = rewriter
        self._program = rewriter.program
        self._specs = programs.inputs(self._program)
        self._storages = {
            node: tensor.untyped_storage().data_ptr()
            for node, _, tensor in programs.stored(self._program)
            if node.users and is_dense_tensor(tensor)
        }
        self._holders = Counter(self._storages.values())
        stored = {key: shapes.nbytes(node) for node, key in self._storages.items()}
        self._budget = growth * sum(stored.values())

    def run(self) -> None:
        chosen: list[Node] = []
        for group in self._groups():
            ends = [node for node in group if any(user not in group for user in node.users)]
            if all(map(self._can_store, ends)) and self._afford(ends):
                chosen += ends
            else:
                chosen += self._choose_singly(group)
        labels.unlabel(self._rewriter.graph, chosen, self._rewriter.options.matched_by_label)
        values = [(node, self._rewriter.known.compute(node)) for node in chosen]
        for node, tensor in reversed(values):
            if node.users:
                self._fold(node, tensor)
        self._drop_unused_inputs()

    def _groups(self) -> list[dict[Node, None]]:
        """The foldable operators, connected through each other or through a shared weight."""
        rewriter = self._rewriter
        foldable = {
            node: position
            for position, node in enumerate(rewriter.calls())
            # A returned value keeps its last operator, so that it gets storage of its own.
            if node in rewriter.known and not rewriter.aliases.is_returned(node)
        }
        groups = []
        seen: set[Node] = set()
        for start in foldable:
            found, pending = [], [start]
            while pending:
                node = pending.pop()
                if node not in seen:
                    seen.add(node)
                    found.append(node)
                    pending += node.all_input_nodes
                    pending += [user for user in node.users if user in foldable]
            members = sorted(filter(foldable.__contains__, found), key=foldable.__getitem__)
            if members:
                groups.append(dict.fromkeys(members))
        return groups

    def _choose_singly(self, group: dict[Node, None]) -> list[Node]:
        """Fold each result that fits the budget. For one that does not, try its operands."""
        chosen: list[Node] = []
        staying: set[Node] = set()
        for node in reversed(group):
            if not any(user in staying or user not in group for user in node.users):
                continue
            if self._can_store(node) and self._afford([node]):
                chosen.insert(0, node)
            else:
                staying.add(node)
                self._rewriter.keep(node, _TOO_LARGE)
        return chosen

    def _can_store(self, node: Node) -> bool:
        """A file holds contiguous and channels-last tensors only."""
        if not shapes.is_tensor(node):
            return False
        order = shapes.dim_order(shapes.value(node))
        return order == sorted(order) or (self._rewriter.edge and order == shapes.CHANNELS_LAST)

    def _afford(self, ends: list[Node]) -> bool:
        """Whether the budget allows storing the values of `ends`. If so, their cost is deducted.

        That is their bytes, less the weights and instructions that nothing else needs.
        """
        gone, weights, pending = set(ends), set(), list(ends)
        while pending:
            for operand in pending.pop().all_input_nodes:
                if operand in gone:
                    continue
                if all(user in gone for user in operand.users):
                    gone.add(operand)
                    pending.append(operand)
                if operand.op == "placeholder":
                    weights.add(operand)
        freed = {n for n in gone & weights if self._holders[self._storages[n]] == 1}
        stored = sum(shapes.nbytes(node) for node in ends if not _is_small_index(node))
        growth = stored - sum(map(shapes.nbytes, freed)) - _INSTRUCTION_BYTES * len(gone - weights)
        tied = [n for n in weights - freed if self._specs[n].kind == InputKind.PARAMETER]
        duplicates = any(shapes.nbytes(weight) <= stored for weight in tied)
        if growth > 0 and (duplicates or growth > self._budget):
            return False
        self._budget -= growth
        return True

    def _fold(self, node: Node, tensor: torch.Tensor) -> None:
        rewriter, fake = self._rewriter, shapes.value(node)
        order = shapes.dim_order(fake)
        stored = torch.empty_permuted(fake.shape, order, dtype=fake.dtype).copy_(tensor)
        # A `.ptd` file holds all methods' constants by name, so the name depends on the content.
        constant = rewriter.add_constant(f"c_folded_{digest(stored)}", stored, node)
        if not rewriter.replace(node, constant, "folded", "it depends on constants alone"):
            programs.drop_input(rewriter.program, constant)

    def _drop_unused_inputs(self) -> None:
        for node in self._storages:
            if not node.users and not self._rewriter.aliases.is_mutated(node):
                programs.drop_input(self._rewriter.program, node)


def _is_small_index(node: Node) -> bool:
    """Such an index is always stored, since computing it would take as many bytes of arena."""
    is_small = shapes.value(node).dtype == torch.int64 and shapes.nbytes(node) <= _SMALL_INDEX_BYTES
    return is_small and all(ops.kind(u) in _GATHERS and u.args[0] is not node for u in node.users)
