"""The few kernels that take complex tensors do only part of their operator's job."""

from __future__ import annotations

import torch
from torch.fx import Node

from unclone.fx_passes.core import compat, ops, origin, shapes
from unclone.fx_passes.core.builder import Extent, aten
from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule


@rule(Dialect.EDGE, exact=True)
def complete_complex_kernels(rewriter: Rewriter) -> None:
    steps = {
        "_fft_r2c": _mirror_spectrum,
        "_conj_copy": _conjugate_at_once,
        "_to_copy": _cast_through_floats,
        **dict.fromkeys(("add", "mul", "div"), _expand_operands),
    }
    for node in rewriter.calls(*steps):
        if shapes.is_tensor(node):
            steps[ops.kind(node)](rewriter, node)


def _mirror_spectrum(rewriter: Rewriter, node: Node) -> None:
    """The kernel gives half of a real signal's spectrum. The rest is `X[k] = conj(X[-k])`."""
    signal, dims, normalization, is_one_sided = ops.arguments(node).values()
    length = shapes.value(signal).shape[dims[-1]]
    if is_one_sided or len(dims) > 1 or not isinstance(length, int):
        return
    build = rewriter.before(node)
    spectrum = build(node.target, signal, dims, normalization, True)
    if missing := (length - 1) // 2:
        mirrored = build(aten.arange.start_step, missing, 0, -1, dtype=torch.int64)
        rest = build(aten.index_select.default, spectrum, dims[-1], mirrored)
        conjugate = build(compat.CONJUGATE, rest)
        spectrum = build(aten.cat.default, [spectrum, conjugate], dims[-1])
    rewriter.repair(node, spectrum, "the kernel gives only half of the spectrum")


def _conjugate_at_once(rewriter: Rewriter, node: Node) -> None:
    conjugate = rewriter.before(node)(compat.CONJUGATE, ops.first(node))
    rewriter.repair(node, conjugate, "a lazy conjugate has no kernel")


def _cast_through_floats(rewriter: Rewriter, node: Node) -> None:
    """The kernel converts complex numbers only from and to floats."""
    source = ops.first(node)
    old, new = shapes.value(source).dtype, shapes.value(node).dtype
    if old.is_complex and new.is_complex and old != new:
        raise UncloneError(
            f"Cannot lower {origin.describe(node)}: the runtime would copy {old} to {new} without "
            "converting it. Keep one precision, or convert before the values become complex."
        )
    if old.is_complex == new.is_complex:
        return
    complex_side, real_side = (old, new) if old.is_complex else (new, old)
    # A cast to bool looks at the imaginary part too.
    if real_side in (torch.float16, torch.float32, torch.float64) or new == torch.bool:
        return
    node.update_arg(0, rewriter.before(node).cast(source, complex_side.to_real()))


def _expand_operands(rewriter: Rewriter, node: Node) -> None:
    """With complex operands of two shapes, `div` reads past the smaller, and the others fail."""
    result = shapes.value(node)
    if not result.is_complex() or not all(map(shapes.is_tensor, node.args)):
        return
    build, given = rewriter.before(node), ops.nodes_in(node.args)
    if all(shapes.same_sizes(shapes.value(one).shape, result.shape) for one in given):
        return

    def size_of(dim: int) -> Extent:
        """Counted from the end, where the operands' dimensions line up."""
        holders = (one for one in given if shapes.value(one).dim() >= -dim)
        holder = next(
            n for n in holders if shapes.equal(shapes.value(n).shape[dim], result.shape[dim])
        )
        return build.size(holder, dim)

    sizes = [size_of(dim) for dim in range(-result.dim(), 0)]
    new = build(node.target, *(build.expand(one, sizes) for one in given), **node.kwargs)
    rewriter.repair(node, new, "the kernel does not broadcast complex numbers")
