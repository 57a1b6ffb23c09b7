"""Protects the values that an XNNPACK operator claims for itself, which nothing else may read.

XNNPACK frees a weight once it is packed, and never computes a dequantize that it has fused.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from executorch.backends.xnnpack.utils.quant_utils import is_tagged_as_implicit_q_dq
from torch.fx import Node

from unclone.backends.xnnpack.guards import bad_neighbours
from unclone.fx_passes.core import ops, quantization
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule


def intrusions(groups: list[list[Node]]) -> Iterator[tuple[Node, str]]:
    """The operators to keep outside, so that each claimed value is read by its claimants alone."""
    claimants: dict[Node, list[list[Node]]] = defaultdict(list)
    for group in groups:
        for node in group:
            claimants[node].append(group)
    for value, owners in claimants.items():
        others = [user for user in value.users if not any(user in group for group in owners)]
        if value.op == "placeholder":
            # A portable reader gets a copy that stays in the program.
            for other in filter(claimants.__contains__, others):
                yield other, "XNNPACK frees a weight that it has packed for another operator"
        elif others and any(_is_fused_operand(value, group) for group in owners):
            for user in filter(lambda user: user not in others, value.users):
                yield user, "XNNPACK would fuse its operand, which something else reads too"


def _is_fused_operand(value: Node, group: list[Node]) -> bool:
    if quantization.is_dequantize(value) and is_tagged_as_implicit_q_dq(value):
        return True
    return ops.kind(value) == "permute" and len(group) > 1 and ops.first(value) in group


def is_quantized_operator(node: Node) -> bool:
    while len(node.users) == 1 and not quantization.takes_part(node):
        (node,) = node.users
        if ops.kind(node) not in bad_neighbours.FUSED_ACTIVATIONS:
            return quantization.is_quantize(node)
    return False


@rule(Dialect.EDGE, exact=True, in_bodies=False)
def dequantize_for_each_reader(rewriter: Rewriter) -> None:
    """Give each quantized operator its own dequantize. Removing a copy can make two share one."""
    for node in rewriter.calls(quantization.DEQUANTIZE_PER_TENSOR):
        if ops.nodes_in(node.args[1:]):
            continue
        for user in filter(is_quantized_operator, list(node.users)):
            if len(node.users) > 1:
                own = rewriter.before(node)(node.target, *node.args, **node.kwargs)
                rewriter.rewire(user, node, own)
