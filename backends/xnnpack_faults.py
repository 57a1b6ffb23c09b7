"""What XNNPACK's partitioner takes, but its backend then computes wrongly or fails on."""

from __future__ import annotations

from torch.fx import Graph, Node

from unclone.fx_passes import ops, shapes

# Inside a delegate, these get their operands as NCHW.
_RESTORE_NCHW = ("view", "unsqueeze", "squeeze", "linear")
# These leave their operands' order as it is. Any other operator may turn it into NHWC.
_KEEP_ORDER = ops.ELEMENTWISE | {"cat", "slice", "permute", "constant_pad_nd", "_softmax", "clone"}


def without_faults(graph: Graph, groups: list[list[Node]]) -> list[list[Node]]:
    """The groups that can be delegated."""
    groups = [g for g in groups if not _misreads_layout(g) and not any(map(_is_refused_late, g))]
    wrong = _softmaxes_over_nhwc(graph, {node for group in groups for node in group})
    return [group for group in groups if wrong.isdisjoint(group)]


def _misreads_layout(group: list[Node]) -> bool:
    """XNNPACK knows two layouts, and takes any other for contiguous."""
    tensors = [n for node in group for n in (node, *node.all_input_nodes) if shapes.is_tensor(n)]
    orders = (shapes.dim_order(shapes.value(node)) for node in tensors if node.op != "get_attr")
    return any(order not in (sorted(order), shapes.CHANNELS_LAST) for order in orders)


def _is_refused_late(node: Node) -> bool:
    """A maximum becomes a pooling, which exists only over an image's height or width."""
    if ops.kind(node) != "max":
        return False
    args = ops.arguments(node)
    return not (_is_image(ops.first(node)) and args.get("dim") in (2, 3) and args["keepdim"])


def _is_image(node: Node) -> bool:
    return shapes.is_tensor(node) and node.op != "get_attr" and shapes.value(node).dim() == 4


def _softmaxes_over_nhwc(graph: Graph, delegated: set[Node]) -> set[Node]:
    """The backend keeps images as NHWC for as long as it can. Softmax then runs over channels."""
    may_be_nhwc: set[Node] = set()
    wrong: set[Node] = set()
    for node in filter(_is_image, graph.nodes):
        kind = ops.kind(node)
        follows = not may_be_nhwc.isdisjoint(node.all_input_nodes)
        inside = node in delegated or (kind == "getitem" and ops.first(node) in delegated)
        if kind == "_softmax" and follows:
            wrong.add(node)
            inside = False
        turns = inside and node.op == "call_function" and kind not in _RESTORE_NCHW
        turns = turns and (follows or kind not in _KEEP_ORDER)
        if turns or not shapes.is_contiguous(shapes.value(node)):
            may_be_nhwc.add(node)
    return wrong
