"""Dynamic sizes that XNNPACK's configs refuse, though its runtime takes them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from unclone.fx_passes.core import compat, ops, shapes


def _is_fixed_slice(node: Node) -> bool:
    """Whether it slices a dynamic tensor along a fixed dimension.

    The slice then has the other dimensions' upper bounds, which XNNPACK cuts down at run time.
    """
    if ops.kind(node) != "slice" or ops.nodes_in(node.args[1:]):
        return False
    source = shapes.value(ops.first(node))
    is_fixed = isinstance(source.shape[ops.arguments(node)["dim"]], int)
    return is_fixed and not shapes.is_static(source) and all(map(shapes.is_bounded, source.shape))


@contextlib.contextmanager
def as_configs_take_them(node: Node) -> Iterator[None]:
    """While a config checks `node`, a size that depends on data looks like an input's dynamic one.

    The guards keep out what cannot take a size of 0. A slice gets its largest sizes.
    """
    near = (node, *node.all_input_nodes)
    fakes = {one: one.meta["val"] for one in near if shapes.results(one)}
    if _is_fixed_slice(node):
        shown = functools.partial(_resized, shapes.upper_bound)
    elif any(shapes.is_data_dependent(fake) for one in fakes for fake in shapes.results(one)):
        shown = functools.partial(_resized, _like_an_inputs)
    else:
        yield
        return
    try:
        for one, fake in fakes.items():
            one.meta["val"] = compat.pytree.tree_map_only(torch.Tensor, shown, fake)
        yield
    finally:
        for one, fake in fakes.items():
            one.meta["val"] = fake


def _like_an_inputs(size: shapes.Size) -> shapes.Size:
    return (
        size
        if isinstance(size, int)
        else compat.like_an_input(size, max(shapes.upper_bound(size), 2))
    )


def _resized(change: Any, fake: torch.Tensor) -> torch.Tensor:
    if shapes.is_static(fake):
        return fake
    with compat.faking(compat.fake_mode_of([fake])):
        sizes = list(map(change, fake.shape))
        return torch.empty_permuted(sizes, shapes.dim_order(fake), dtype=fake.dtype)
