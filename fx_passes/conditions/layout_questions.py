"""Answers ExecuTorch's questions about the layout of a tensor whose size depends on data.

To find a dim order it sorts strides, and so asks whether such a size is less than 1. Torch has no
example to answer from, and raises. But layouts differ only for tensors that have several elements,
so the answer for a large size is right for all. Any other question is still an error.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import sympy
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols

from unclone.fx_passes.core import compat

_LARGE, _MOST_TRIED = 8191, 81


def answer_in(environment: ShapeEnv) -> None:
    """`environment` must be our own copy."""

    def is_about_a_layout(question: Any) -> bool:
        return bool(free_unbacked_symbols(question)) and compat.executorch_asks_for_a_layout()

    def evaluate_sym_node(node: Any, *args: Any, **kwargs: Any) -> Any:
        if is_about_a_layout(node.expr):
            return _at_large_sizes(node.expr, environment)
        return ShapeEnv.evaluate_sym_node(environment, node, *args, **kwargs)

    def guard_or_defer_runtime_assert(claim: Any, *args: Any, **kwargs: Any) -> bool:
        """It also claims that no stride is 0, from which torch would conclude that no size is."""
        usual = ShapeEnv.guard_or_defer_runtime_assert
        return is_about_a_layout(claim) or usual(environment, claim, *args, **kwargs)

    vars(environment).update(
        evaluate_sym_node=evaluate_sym_node,
        guard_or_defer_runtime_assert=guard_or_defer_runtime_assert,
    )


def _at_large_sizes(question: Any, environment: ShapeEnv) -> Any:
    """A size such as `12 - n` is large where `n` is small, so several values are tried."""

    def tried(symbol: sympy.Symbol) -> list[sympy.Integer]:
        known = environment.var_to_range[symbol]
        least, most = max(known.lower, 0), min(known.upper, max(known.lower, 0) + _LARGE)
        return list(map(sympy.Integer, (most, (least + most) // 2, least)))

    symbols, sizes = list(question.free_symbols), list(_sizes_in(question))
    points = itertools.islice(itertools.product(*map(tried, symbols)), _MOST_TRIED)
    best = max(
        (dict(zip(symbols, point, strict=True)) for point in points),
        key=lambda point: min(size.xreplace(point) for size in sizes),
    )
    try:
        return question.xreplace(best)
    except ZeroDivisionError:
        # Such a stride is 0 at all sizes, so it divides nothing.
        return sympy.false


def _sizes_in(part: Any) -> Iterator[sympy.Expr]:
    """The factors of the strides that a question compares."""
    if not isinstance(part, sympy.Expr) or type(part).__name__ in (
        "Mul",
        "Max",
        "Mod",
        "PythonMod",
    ):
        for inner in part.args:
            yield from _sizes_in(inner)
    elif part.free_symbols:
        yield part
