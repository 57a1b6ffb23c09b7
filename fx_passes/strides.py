"""Makes a program independent of strides that ExecuTorch does not keep.

A runtime tensor is contiguous or channels-last, and in Edge every view is a packed copy.
"""

from __future__ import annotations

from torch.export.graph_signature import InputKind
from torch.fx import Node

from unclone.fx_passes import ops, origin, shapes
from unclone.fx_passes.builder import aten
from unclone.fx_passes.errors import UncloneError
from unclone.fx_passes.rewriter import Rewriter


def pin_strided_views(rewriter: Rewriter) -> None:
    """Give `as_strided` the whole storage that it counts in, as one row in memory order."""
    for node in rewriter.calls("as_strided") if not rewriter.edge else ():
        root = operand = ops.first(node)
        while ops.aliased(root):
            root = ops.aliased(root)[0]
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
        # Tracing would count from the start of the example's storage, and Edge from the tensor's.
        row = row if shapes.equal(start, 0) else build(aten.clone.default, row)
        node.args, node.kwargs = (row, args["size"], args["stride"], offset), {}
        rewriter.erase_unused(operand)


def standardize_input_layouts(rewriter: Rewriter) -> None:
    """Take an input whose example has other strides as contiguous."""
    if rewriter.edge or rewriter.is_body:
        return
    specs = rewriter.program.graph_signature.input_specs
    for spec, node in zip(specs, rewriter.graph.find_nodes(op="placeholder"), strict=True):
        if spec.kind == InputKind.USER_INPUT and shapes.is_tensor(node):
            if not shapes.is_standard(shapes.value(node)):
                _take_as_contiguous(rewriter, node)


def _take_as_contiguous(rewriter: Rewriter, node: Node) -> None:
    """Its readers keep the example's dim order, on which their views may rely, until Edge."""
    example, readers = shapes.value(node), sorted(n for n in node.users if n.op != "output")
    with example.fake_mode:  # type: ignore[attr-defined]
        node.meta["val"] = example.new_empty(example.shape)
    if readers:
        as_before = rewriter.before(readers[0]).in_order(node, shapes.dim_order(example))
        for reader in readers:
            reader.replace_input_with(node, as_before)
