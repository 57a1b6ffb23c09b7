"""Makes a program independent of strides that ExecuTorch does not keep.

A runtime tensor is contiguous or channels-last, and in Edge every view is a packed copy.
"""

from __future__ import annotations

from torch.fx import Node

from unclone.fx_passes.core import alias, ops, origin, programs, shapes
from unclone.fx_passes.core.builder import aten
from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule


@rule(Dialect.ATEN, exact=True)
def pin_strided_views(rewriter: Rewriter) -> None:
    """Give `as_strided` its operand's whole storage as one row, since its strides refer to that."""
    for node in rewriter.calls("as_strided"):
        operand = ops.first(node)
        root = alias.root(operand)
        base = shapes.value(root)
        start, order = base.storage_offset(), shapes.dim_order(base)
        if root is operand and shapes.is_contiguous(base) and shapes.equal(start, 0):
            continue
        args = ops.arguments(node)
        offset = args["storage_offset"]
        offset = shapes.value(operand).storage_offset() if offset is None else shapes.scalar(offset)
        offset -= start
        if not shapes.is_dense(base, order) or not isinstance(offset, int) or offset < 0:
            raise UncloneError(
                f"Cannot lower {origin.describe(node)}: it counts in memory that the runtime does "
                "not have, or from a run-time offset. Call .contiguous() on its operand first."
            )
        build = rewriter.before(node)
        row = build(aten.reshape.default, build.permute(root, order), [-1])
        # Tracing counts the offset from the storage's start, Edge from the tensor's. Align them.
        row = row if shapes.equal(start, 0) else build(aten.clone.default, row)
        node.args, node.kwargs = (row, args["size"], args["stride"], offset), {}
        rewriter.erase_unused(operand)


@rule(Dialect.ATEN, exact=True, in_bodies=False)
def standardize_input_layouts(rewriter: Rewriter) -> None:
    """Declare an input contiguous if its example has a layout that the runtime lacks."""
    for node in filter(shapes.is_tensor, programs.user_inputs(rewriter.program)):
        if not shapes.is_standard(shapes.value(node)):
            _take_as_contiguous(rewriter, node)


def _take_as_contiguous(rewriter: Rewriter, node: Node) -> None:
    """Make the input contiguous. Its readers get the old dim order, which their views may need."""
    example, readers = shapes.value(node), sorted(n for n in node.users if n.op != "output")
    with example.fake_mode:  # type: ignore[attr-defined]
        node.meta["val"] = example.new_empty(example.shape)
    if readers:
        as_before = rewriter.before(readers[0]).in_order(node, shapes.dim_order(example))
        for reader in readers:
            reader.replace_input_with(node, as_before)
