"""Sizes and other scalars that are known only at run time, as plain integers.

Each unknown stands as a pseudo-random residue modulo a 127-bit prime, and arithmetic is done
modulo that prime. Equal polynomials then give equal integers however they are written, and
different ones collide with a chance of about 2**-120. Every int64 stands for itself.
"""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Iterable
from typing import Any

_PRIME = 2**127 - 1


def wrap(value: int) -> int:
    return (value + _PRIME // 2) % _PRIME - _PRIME // 2


def unknown(*label: object) -> int:
    return wrap(int.from_bytes(hashlib.sha256(repr(label).encode()).digest(), "little"))


def is_known(value: int) -> bool:
    return abs(value) <= 2**63


def product(sizes: Iterable[int]) -> int:
    return wrap(math.prod(sizes))


def exact_quotient(dividend: int, divisor: int) -> int:
    return wrap(dividend * pow(divisor, -1, _PRIME)) if divisor else 0


@functools.lru_cache(maxsize=4096)
def from_sympy(expression: Any) -> int:
    if expression.is_Rational:
        return exact_quotient(int(expression.p), int(expression.q))
    if expression.is_Add:
        return wrap(sum(map(from_sympy, expression.args)))
    if expression.is_Mul:
        return product(map(from_sympy, expression.args))
    if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
        return wrap(from_sympy(expression.base) ** int(expression.exp))
    return unknown(str(expression))
