"""A padding index only stops gradients, but keeps a quantized embedding from its kernel."""

from __future__ import annotations

from unclone.fx_passes.core import ops, quantization
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule


@rule(Dialect.ATEN, exact=True)
def drop_padding_indices(rewriter: Rewriter) -> None:
    for node in rewriter.calls("embedding"):
        args = ops.arguments(node)
        if args["padding_idx"] != -1 and quantization.is_dequantize(args["weight"]):
            plain = rewriter.before(node)(node.target, args["weight"], args["indices"])
            rewriter.replace(
                node, plain, "rewritten", "it has a kernel only without a padding index"
            )
