"""Which values are rounded to int8, given the layers that compute in it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import torch
from torch.fx import Node

from unclone.backends.quantization.layers import Layer
from unclone.fx_passes.core import alias, expert_product, ops, shapes
from unclone.fx_passes.core.reachability import reachable

# XNNPACK's int8 kernels for depthwise convolutions go up to 5×5.
_MOST_DEPTHWISE_TAPS = 25
# These compute in integers too. That pays only between layers that do.
_JOINS = frozenset("add mul cat".split())
# A layer or a join does these as it rounds its result.
_CLAMPS = frozenset("hardtanh relu relu6".split())
# These pass integers on as they are. An average is not among them: XNNPACK takes it in float, and
# it needs a far smaller range than its operand.
_MOVES = {*_CLAMPS, *ops.RESHAPES, *ops.PERMUTES, "alias", "clone", "max_pool2d", "slice"}


def why_not_static(layer: Layer, node: Node) -> str | None:
    """Of one use of a linear or a convolution."""
    groups, kind = ops.arguments(node).get("groups", 1), ops.kind(node)
    if kind == expert_product.KIND:
        return "experts are quantized in each call"
    if kind in ("addmm", "mm", "matmul"):
        return "XNNPACK takes it in static int8 only as `linear`"
    if groups > 1 and "transpose" in kind:
        return "XNNPACK has no int8 transposed convolution in groups"
    inputs, *taps = layer.weight.shape[1:]
    if groups > 1 and inputs == 1 and math.prod(taps) > _MOST_DEPTHWISE_TAPS:
        return "a depthwise convolution with a kernel this large is slower in int8"
    return None


@dataclass(frozen=True, eq=False)
class Group:
    """Values that must have one range."""

    values: tuple[Node, ...]
    # The layers and joins that make or read them as integers.
    operators: frozenset[Node]
    # Whether other operators make or read them as floats.
    meets_floats: bool


class RoundedValues:
    def __init__(
        self,
        nodes: Iterable[Node],
        layers: Collection[Node],
        known: Collection[Node],
        spared: Collection[Node] = (),
    ) -> None:
        """`nodes` are in order. No call changes those in `known`. Joins in `spared` stay float."""
        nodes = list(nodes)
        feeding = _between(nodes, layers, known, spared)
        # Each rounded value, with the operators that get it so.
        self.readers: dict[Node, dict[Node, None]] = defaultdict(dict)
        # Each layer and join that computes in integers, with its rounded result.
        self.results: dict[Node, Node] = {}
        # The values that are only moved, or joined by `cat`, so that they need no rounding.
        self.moved: set[Node] = set()
        rounded: set[Node] = set()
        ties: dict[Node, list[Node]] = defaultdict(list)
        for node in nodes:
            kind, result = ops.kind(node), node
            if node in layers or (kind in _JOINS and node in feeding):
                result = self.results[node] = node if kind == "cat" else _with_its_clamp(node)
            elif not _only_moves(node) or ops.first(node) not in rounded:
                continue
            for operand in operands(node):
                self.readers[operand][node] = None
                if kind == "cat" or kind in _MOVES:
                    self.moved.add(node)
                    ties[operand].append(node)
                    ties[node].append(operand)
            rounded.add(result)
            self.readers[result].update(dict.fromkeys(result.users))
        self.groups: list[Group] = []
        by_value: dict[Node, set[Node]] = defaultdict(set)
        for node, result in self.results.items():
            for value in (result, *operands(node)):
                by_value[value].add(node)
        seen: set[Node] = set()
        in_integers = {*self.results, *self.moved}
        for start in (value for value in self.readers if value not in seen):
            seen.update(values := tuple(reachable([start], ties.__getitem__)))
            users = {user for x in values for user in x.users if ops.kind(user) != "sym_size"}
            is_closed = rounded.issuperset(values) and users <= in_integers
            operators = frozenset().union(*(by_value[value] for value in values))
            self.groups.append(Group(values, operators, not is_closed))


def operands(node: Node) -> list[Node]:
    """Those that are rounded if it computes in integers."""
    given = node.all_input_nodes if ops.kind(node) in _JOINS else [ops.first(node)]
    return list(filter(shapes.is_tensor, given))


def _only_moves(node: Node) -> bool:
    """A returned clone stays in float, since lowering must see it to keep it out of a donor."""
    if ops.kind(node) == "clone":
        return node not in map(alias.root, node.graph.output_node().all_input_nodes)
    return ops.kind(node) in _MOVES


def _with_its_clamp(node: Node) -> Node:
    first, *others = node.users
    return first if not others and ops.kind(first) in _CLAMPS else node


def is_product_with_number(node: Node) -> bool:
    return ops.kind(node) == "mul" and isinstance(node.args[1], (int, float))


def _is_plain_join(node: Node) -> bool:
    kind = ops.kind(node)
    if kind not in _JOINS or not shapes.is_tensor(node) or node.kwargs.get("alpha", 1) != 1:
        return False
    given = [shapes.value(one) for one in operands(node)]
    are_floats = all(one.dim() and one.dtype == torch.float32 for one in given)
    are_tensors = kind == "cat" or all(map(shapes.is_tensor, node.args))
    return are_floats and (are_tensors or is_product_with_number(node))


def _between(
    nodes: list[Node], layers: Collection[Node], known: Collection[Node], spared: Collection[Node]
) -> set[Node]:
    """The operators that get only integers from these layers, and pass them on to one."""
    fed = set(layers)
    for node in nodes:
        if (_only_moves(node) or _is_plain_join(node)) and node not in spared:
            changing = [one for one in operands(node) if one not in known]
            if changing and fed.issuperset(changing):
                fed.add(node)
    feeding = set(layers)
    for node in reversed(nodes):
        if node in fed and not feeding.isdisjoint(node.users):
            feeding.add(node)
    return feeding
