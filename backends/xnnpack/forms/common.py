"""What the forms share: when one applies, whether it pays, and how it is put in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from unclone.backends.xnnpack import converts
from unclone.backends.xnnpack.copy_config import DELEGATED_KINDS
from unclone.backends.xnnpack.costs import Costs
from unclone.backends.xnnpack.forms.load_limit import LoadLimit
from unclone.backends.xnnpack.partitioning import delegate_calls
from unclone.fx_passes.core import alias, compat, ops, origin, quantization, shapes
from unclone.fx_passes.core.builder import Builder
from unclone.fx_passes.core.rewriter import Rewriter

FLOATS = (torch.float32, torch.float16)
# A product adds up in one run, so its rounding grows with the width.
WIDEST_SUM = 8192
# No form is a sum of more layers than this, so that no argument can make a graph huge.
MOST_TERMS = 64
STAYS_INSIDE = "written this way, it can run inside XNNPACK"
# These count as delegated: a later rewrite makes them so, or they cost nothing.
_WILL_JOIN = """getitem select split_with_sizes native_group_norm native_layer_norm index_select
    flip upsample_nearest2d as_strided""".split()


def pays(saved: float, spent: float) -> bool:
    return saved > spent


def costs(rewriter: Rewriter) -> Costs:
    return rewriter.options.backend.costs


def delegates_casts(rewriter: Rewriter) -> bool:
    """Whether the pipeline can put casts into a delegate, and undoes those that it does not."""
    return any(one.takes_own_operators for one in rewriter.options.backend.partitioners)


def is_worthwhile(
    rewriter: Rewriter, node: Node, result: Node, saved: float, spent: float, limit: LoadLimit
) -> bool:
    """Whether to rewrite an operator that would otherwise stay portable. If not, note why.

    Where the calls on both sides must not be joined, the form starts the second one.
    """
    source = ops.first(node)
    if not pays(saved + _calls_saved(rewriter, source, result), spent):
        reason = "at this size, writing it with XNNPACK's operators would be slower"
    elif limit.joins_at(node):
        return True
    elif delegates_casts(rewriter) and pays(saved, spent):
        start = converts.fence(rewriter.before(node), source)
        delegate_calls.start_a_call_at(start)
        node.update_arg(0, start)
        return True
    else:
        reason = "delegating it would join two large calls, which need more memory to load"
    origin.note_objection(node, reason)
    return False


def elements(node: Node) -> int:
    return shapes.nbytes(node) // shapes.value(node).element_size()


def _calls_saved(rewriter: Rewriter, source: Node, result: Node) -> int:
    """The cost of the delegate call that is spared, or added, by delegating what lies between."""
    source = alias.before(source, ops.RESHAPES)
    return costs(rewriter).call * (_is_delegated(source) + _feeds_a_delegate(result) - 1)


def _is_delegated(node: Node) -> bool:
    is_static_quantization = ops.kind(node) in quantization.PER_TENSOR
    return is_static_quantization or ops.kind(node) in (*DELEGATED_KINDS, *_WILL_JOIN)


def _feeds_a_delegate(node: Node) -> bool:
    return any(
        _feeds_a_delegate(user) if ops.kind(user) in ops.RESHAPES else _is_delegated(user)
        for user in node.users
    )


def why_unfit(rewriter: Rewriter, source: Node, result: Node) -> str | None:
    """Why the operators from `source` to `result` must not be rewritten, or None if they may."""
    tensors = [shapes.value(source), shapes.value(result)]
    fits = shapes.is_standard if compat.uses_dim_order(rewriter.program) else shapes.is_contiguous
    if any(tensor.dtype not in FLOATS for tensor in tensors):
        return "unclone rewrites it in float32 and float16 only"
    if not elements(source) * elements(result):
        return "unclone does not rewrite it where a size is zero"
    return None if all(map(fits, tensors)) else "unclone does not rewrite it in this layout"


def is_fit(rewriter: Rewriter, source: Node, result: Node) -> bool:
    return not why_unfit(rewriter, source, result)


def can_compute(rewriter: Rewriter, *tensors: Node) -> bool:
    """Whether a delegate can compute with these in float32, if need be after a cast."""
    dtypes = FLOATS if delegates_casts(rewriter) else (torch.float32,)
    return all(shapes.is_tensor(node) and shapes.value(node).dtype in dtypes for node in tensors)


def widened(rewriter: Rewriter, source: Node, model: Node) -> Node:
    """`source` in float32, for use in `model`'s place."""
    if shapes.value(source).dtype != torch.float32 and source in rewriter.known:
        return rewriter.constant(rewriter.known.compute(source).float(), model)
    return rewriter.before(model).cast(source, torch.float32)


def replace_narrowed(rewriter: Rewriter, result: Node, wide: Node) -> None:
    narrowed = rewriter.before(result).cast(wide, shapes.value(result).dtype)
    rewriter.replace(result, narrowed, "rewritten", STAYS_INSIDE)


def padded(x: torch.Tensor, pads: list[int]) -> torch.Tensor:
    return torch.constant_pad_nd(x, pads, 0.0) if any(pads) else x


def range_along(node: Node, dim: int) -> range | None:
    """What `node` takes, if it is a plain slice along this dimension, which must be fixed."""
    if ops.kind(node) != "slice" or ops.nodes_in(node.args[1:]):
        return None
    args, shape = ops.arguments(node), shapes.value(ops.first(node)).shape
    if args["dim"] % len(shape) != dim or args["step"] != 1:
        return None
    return range(shape[dim])[args["start"] : args["end"]]


def in_order(build: Builder, node: Node, order: list[int]) -> Node:
    if shapes.is_dense(shapes.value(node), order):
        return node
    return build(torch.ops.dim_order_ops._to_dim_order_copy.default, node, dim_order=order)


def replace(
    rewriter: Rewriter,
    source: Node,
    result: Node,
    form: Callable[..., torch.Tensor],
    *others: Any,
    reason: str = STAYS_INSIDE,
) -> None:
    """Replace `result` by `form(source, *others)`, where `source` is contiguous."""
    build, wanted = rewriter.before(result), shapes.value(result)
    source = in_order(build, source, list(range(shapes.value(source).dim())))
    new = build.cast(build.trace(form, source, *others), wanted.dtype)
    rewriter.replace(result, in_order(build, new, shapes.dim_order(wanted)), "rewritten", reason)
