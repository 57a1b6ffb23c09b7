"""What data movement costs, in elements copied."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from unclone.backends.pte import xnnpack_operators as xnn
from unclone.backends.xnnpack.overlap import ELEMENTWISE

_PER_OPERATOR = 512
# For each run of elements that a kernel is called on.
_PER_RUN = 16
# For a transpose that moves the innermost dimension.
_PER_SHUFFLED = 1


def of_operators(operators: Sequence[xnn.Operator], readers: xnn.Readers) -> float:
    return sum(_PER_OPERATOR + _of_operator(operator, readers) for operator in operators)


def _of_operator(operator: xnn.Operator, readers: xnn.Readers) -> float:
    if operator.kind not in (xnn.TRANSPOSE, xnn.RESHAPE, "Copy"):
        return of_runs(operator.kind, [t.dims for t in (*operator.operands, operator.result)])
    if not xnn.is_copy(operator, readers):
        return 0
    dims = operator.operands[0].dims
    old = [dim for dim, size in enumerate(dims) if size > 1]
    new = [dim for dim in operator.settings.get("perm", old) if dims[dim] > 1]
    kept = itertools.takewhile(
        lambda pair: pair[0] == pair[1], zip(old[::-1], new[::-1], strict=True)
    )
    run = math.prod(dims[dim] for dim, _ in kept)
    return math.prod(dims) * (1 + (_PER_RUN / run if run > 1 else _PER_SHUFFLED))


def of_runs(kind: str, shapes: Sequence[Sequence[int]]) -> float:
    """The part of an operator's cost that depends on its layout. The result's shape is last."""
    run, pattern = 1, None
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        if max(sizes) == 1:
            continue
        own = [size == max(sizes) for size in sizes]
        if kind not in ELEMENTWISE and not all(own):
            run *= min(sizes)
            break
        if pattern not in (None, own):
            break
        run, pattern = run * max(sizes), own
    return math.prod(shapes[-1]) * _PER_RUN / run
