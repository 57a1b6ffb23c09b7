"""Settles the assertions that depend on constants alone, so that they cost a call nothing."""

from __future__ import annotations

from unclone.fx_passes.core import compat, ops, origin
from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule


@rule(Dialect.ANY, exact=True, in_bodies=False)
def settle_assertions(rewriter: Rewriter) -> None:
    for node in rewriter.graph.find_nodes(op="call_function", target=compat.ASSERT_TENSOR):
        flag = ops.first(node)
        if (known := rewriter.known.peek(flag)) is None:
            continue
        with compat.unset_fake_temporarily():
            if not known.all():
                raise UncloneError(
                    f"Every call would fail {origin.describe(node)}, which asserts: {node.args[1]}."
                )
        rewriter.graph.erase_node(node)
        rewriter.erase_unused(flag)
