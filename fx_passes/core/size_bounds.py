"""The least and the largest value of a dynamic size, where torch's own answer will not do."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import sympy
import torch

from unclone.fx_passes.core import compat

# Export traces as if no dynamic size were 0 or 1, and then accepts both.
TRACED_LEAST = 2
# The runtime holds a size in 32 bits. Torch gives larger bounds where it knows none.
MOST_OF_A_SIZE = 2**31 - 1
_MOST_TRIED = 1 << 20


def is_at_least(number: Any, least: int, *, least_size: int = 0) -> bool:
    """Whether it is, also for inputs whose sizes are as small as `least_size`."""
    if isinstance(number, int):
        return number >= least
    expression, environment = number.node.expr, number.node.shape_env
    ranges = {symbol: environment.var_to_range[symbol] for symbol in expression.free_symbols}
    for symbol, known in ranges.items():
        if known.lower == TRACED_LEAST and not environment.is_unbacked_symint(symbol):
            ranges[symbol] = type(known)(least_size, known.upper)
    try:
        return bool(compat.bound_sympy(expression, ranges).lower >= least)
    except ZeroDivisionError:
        return False


def largest(size: Any) -> int | None:
    """None if the size has no bound that can be found.

    Torch bounds each operation apart. That fails for `(2 * n * n) // n`, as a view with -1 gives
    it, if it cannot rule out a divisor of 0. Then each allowed value of the symbols is tried.
    """
    expression, environment = size.node.expr, size.node.shape_env
    if (upper := environment.bound_sympy(expression).upper).is_Integer:
        return int(upper)
    symbols = tuple(sorted(expression.free_symbols, key=str))
    ranges = [environment.var_to_range[symbol] for symbol in symbols]
    if not all(one.lower.is_Integer and one.upper.is_Integer for one in ranges):
        return None
    allowed = tuple(range(min(int(one.lower), 1), int(one.upper) + 1) for one in ranges)
    return (
        _tried(expression, symbols, allowed)
        if math.prod(map(len, allowed)) <= _MOST_TRIED
        else None
    )


@functools.lru_cache(maxsize=1024)
def _tried(expression: sympy.Expr, symbols: tuple[Any, ...], allowed: tuple[range, ...]) -> int:
    source = f"lambda {', '.join(map(str, symbols))}: {compat.as_python(expression)}"
    function, most = eval(source, {"math": math, "torch": torch}), 0
    for values in itertools.product(*allowed):
        try:
            most = max(most, function(*values))
        except ZeroDivisionError:
            # PyTorch raises for these sizes too.
            continue
    return int(most)
