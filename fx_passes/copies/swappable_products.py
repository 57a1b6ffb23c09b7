"""Multiplies rows once by all the swappable weights that they meet, as an adapter's q, k and v do.

XNNPACK packs such a weight in each call, and one wide matrix takes it less time than several
narrow ones. The joined weight's name lists the parts, so that a `.ptd` can be written.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.fx import Node

from unclone.fx_passes.core import ops, programs, shapes
from unclone.fx_passes.core.builder import aten
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule


def value_of(key: str, weights: Mapping[str, Tensor]) -> Tensor:
    """What a program reads under this key, given weights by the last part of their names."""
    parts = re.findall(f".+?{programs.SWAPPABLE}", key.rpartition(".")[2])
    return torch.cat([weights[part] for part in parts], -1)


@rule(Dialect.ATEN, exact=False, in_bodies=False, beside_as_strided=False)
def join_swappable_products(rewriter: Rewriter) -> None:
    stored = {
        node: (str(spec.target).rpartition(".")[2], tensor)
        for node, spec, tensor in programs.stored(rewriter.program)
        if programs.is_swappable(spec) and len(node.users) == 1
    }
    groups: dict[tuple[Node, str], list[Node]] = defaultdict(list)
    for product in rewriter.calls("bmm"):
        rows = ops.first(product)
        # Each layer may have a view of its own.
        source = ops.first(rows) if ops.kind(rows) == "view" else rows
        if product.args[1] in stored and not rewriter.aliases.is_mutated(source):
            groups[source, f"{shapes.value(rows).shape} {shapes.value(rows).dtype}"].append(product)
    for products in groups.values():
        if len(products) > 1:
            _join(rewriter, products, stored)


def _join(rewriter: Rewriter, products: list[Node], stored: dict[Node, tuple[str, Tensor]]) -> None:
    weights = [ops.nodes_in(product.args)[1] for product in products]
    names, tensors = zip(*(stored[weight] for weight in weights), strict=True)
    joined = rewriter.add_state("".join(names), torch.cat(tensors, -1), weights[0])
    first = products[0]
    wide, end = rewriter.before(first)(aten.bmm.default, ops.first(first), joined), 0
    for product, weight in zip(products, weights, strict=True):
        start, end = end, end + shapes.value(weight).shape[-1]
        build = rewriter.before(product)
        part = build.laid_out_like(build(aten.slice.Tensor, wide, 2, start, end), product)
        rewriter.replace(product, part, "rewritten", "it is part of one wider product")
    programs.drop_unread(rewriter.program, weights)
