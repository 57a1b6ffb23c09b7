"""Finds the portable kernels that are expected to take much of a call beside its delegates.

The estimate counts multiplications and elements at the largest sizes, and a loop's body once. It is
rough, and only has to tell a kernel that takes a third of the time from one that takes a hundredth.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

from torch.fx import GraphModule, Node

from unclone.fx_passes.core import ops, origin, programs, shapes

# Nanoseconds on one core: for a multiplication of a layer, and for an element of anything else.
_DELEGATED_PRODUCT, _DELEGATED_ELEMENT = 0.03, 0.3
_PORTABLE_PRODUCTS = {"convolution": 2.0, "mm": 0.1, "bmm": 0.1, "addmm": 0.1, "linear": 0.1}
_PORTABLE_ELEMENT = 3.0
_LARGE_SHARE, _WORTH_A_WARNING = 1 / 3, 20e6


def warnings_for(root: GraphModule) -> Iterator[str]:
    """One for each kind of operator. Only those count that a delegate has turned down."""
    times: dict[str, dict[Node, float]] = defaultdict(dict)
    for node in filter(origin.why_portable, programs.all_nodes(root)):
        times[ops.name(node)][node] = _portable(node)
    slow = [own for own in times.values() if sum(own.values()) >= _WORTH_A_WARNING]
    total = sum(map(_whole, programs.graph_modules(root))) if slow else 0
    for own in slow:
        if (share := sum(own.values()) / total) >= _LARGE_SHARE:
            slowest = max(own, key=own.__getitem__)
            others = f", with {len(own) - 1} more like it," if len(own) > 1 else ""
            yield (
                f"{origin.describe(slowest)}{others} is expected to take about {share:.0%} of a "
                f"call at the largest sizes. It runs on a portable kernel: "
                f"{origin.why_portable(slowest)}. `unclone profile` measures it."
            )


def _whole(module: GraphModule) -> float:
    delegates = filter(None, (ops.delegate_of(module, node) for node in module.graph.nodes))
    inside = (node for one in delegates for node in one.original_module.graph.nodes)
    return sum(map(_portable, module.graph.nodes)) + sum(map(_delegated, inside))


def _count(node: Node) -> int:
    return sum(math.prod(map(shapes.upper_bound, one.shape)) for one in shapes.results(node))


def _products(node: Node) -> int:
    kind, args = ops.kind(node), ops.nodes_in(node.args)
    if kind == "convolution":
        pixels = args[0] if ops.arguments(node)["transposed"] else node
        return _count(pixels) * math.prod(map(shapes.upper_bound, shapes.value(args[1]).shape[1:]))
    return _count(node) * shapes.upper_bound(shapes.value(args[kind == "addmm"]).shape[-1])


def _delegated(node: Node) -> float:
    if ops.kind(node) in _PORTABLE_PRODUCTS:
        return _products(node) * _DELEGATED_PRODUCT
    # What prepares a weight is done when the file is loaded.
    is_work = ops.schema(node) and any(n.op != "placeholder" for n in node.all_input_nodes)
    return _count(node) * _DELEGATED_ELEMENT if is_work else 0


def _portable(node: Node) -> float:
    if not ops.schema(node) or ops.is_copy(node):
        return 0
    if (kind := ops.kind(node)) in _PORTABLE_PRODUCTS:
        return _products(node) * _PORTABLE_PRODUCTS[kind]
    # A lookup reads only what it gives, and the size of a selection says little of its work.
    is_lookup = "embedding" in kind or kind.startswith(("index", "gather", "scatter", "sym_"))
    operands = ops.nodes_in(node.args[1:2] if is_lookup else node.args)
    is_bound_loose = any(map(shapes.is_data_dependent, shapes.results(node)))
    return 0 if is_bound_loose else max(map(_count, operands), default=0) * _PORTABLE_ELEMENT
