"""PT2E quantizes a constant activation at export, but leaves the choice of its scale to run time.

The kernel chooses otherwise for a narrow range, and the stored integers then mean something else.
"""

from __future__ import annotations

from unclone.fx_passes.core import compat, ops, values
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule

_REASON = "it was chosen at export, when the integers that it scales were stored"


@rule(Dialect.ATEN, exact=True, in_bodies=False)
def freeze_scales(rewriter: Rewriter) -> None:
    for node in rewriter.calls("quantized_decomposed::choose_qparams"):
        readers = [reader for item in node.users for reader in item.users]
        if ops.first(node) not in rewriter.known or any(
            "::quantize" in ops.kind(r) for r in readers
        ):
            continue
        with compat.unset_fake_temporarily():
            chosen = node.target(rewriter.known.compute(ops.first(node)), *node.args[1:])  # type: ignore[operator]
        for item in list(node.users):
            tensor = chosen[item.args[1]].reshape(item.meta["val"].shape).to(item.meta["val"].dtype)
            stored = rewriter.add_constant(f"c_chosen_{values.digest(tensor)}", tensor, item)
            rewriter.replace(item, stored, "folded", _REASON)
