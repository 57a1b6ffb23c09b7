"""Statements with bodies of their own: `cond`, `map`, `scan` and `while_loop`."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Sequence

from fuzzer.scope import CONTIGUOUS, Scope, Unfit, Value

# Adds this many statements to a scope.
Fill = Callable[[Scope, int], None]


def _function(
    scope: Scope, fill: Fill, arguments: Sequence[str], results: Sequence[int]
) -> tuple[str, str]:
    """A name and a definition. Each result has the type of the argument at that position."""
    inner = scope.nested()
    parameters = []
    for argument in arguments:
        name = scope.name("a")
        inner.execute(f"{name} = {argument}")
        parameters.append(inner.adopt(name, writable=False))
    fill(inner, scope.rng.randint(0, 3))
    # torch accepts no result that aliases an argument, a captured tensor or another result.
    owned = {v.storage for v in inner.variables if v.writable}
    returned = [_result(inner, parameters[position], owned) for position in results]
    body = "\n".join([*inner.statements, f"return {', '.join(returned)}"])
    name = scope.name("body")
    return name, f"def {name}({', '.join(map(str, parameters))}):\n{textwrap.indent(body, '    ')}"


def _result(inner: Scope, model: Value, owned: set[int]) -> str:
    alike = [v for v in inner.variables if (v.shape, v.dtype) == (model.shape, model.dtype)]
    result, last = alike[-1], inner.variables[-1]
    if last is not result and model.is_float and inner.chance(0.7):
        return f"({result} + {last}.float().mean()).clone({CONTIGUOUS})"
    # Both branches must give the same strides.
    plain = result.tensors[0].new_empty(result.tensors[0].shape).stride()
    is_plain = result.tensors[0].stride() == plain and not result.tensors[0].storage_offset()
    if is_plain and result.storage in owned and inner.chance(0.7):
        owned.remove(result.storage)
        return result.text
    return f"{result}.clone({CONTIGUOUS})"


def _operands(scope: Scope, count: int) -> list[Value]:
    """torch accepts no operands that alias each other."""
    return list({v.storage: v for v in (scope.pick() for _ in range(count))}.values())


def _bind(scope: Scope, definitions: list[str], count: int, call: str) -> None:
    names = [scope.name("v") for _ in range(count)]
    scope.emit("\n".join([*definitions, f"{', '.join(names)} = {call}"]))
    for name in names:
        scope.adopt(name)
    scope.features.add("control flow")


def cond(scope: Scope, fill: Fill) -> None:
    operands = [operand.text for operand in _operands(scope, scope.one_of(1, 1, 2, 3))]
    results = [scope.rng.randrange(len(operands)) for _ in range(scope.one_of(1, 1, 2))]
    if_true, first = _function(scope, fill, operands, results)
    if_false, second = _function(scope, fill, operands, results)
    predicate = scope.new_listed_input("p", scope.rng.sample([True, True, False, False], 4))
    if scope.chance(0.3):
        predicate = f"~{predicate}"
    call = f"cond({predicate}, {if_true}, {if_false}, ({', '.join(operands)},))"
    _bind(scope, [first, second], len(results), call)


def loop(scope: Scope, fill: Fill) -> None:
    rows = scope.pick(lambda v: v.rank > 1 and max(len(t) for t in v.tensors) <= 9)
    if scope.chance(0.5):
        body, definition = _function(scope, fill, [f"{rows}[0]"], [0])
        _bind(scope, [definition], 1, f"map_rows({body}, {rows})")
        return
    if not rows.is_float:
        raise Unfit
    carry = f"{scope.like(rows.shape[1:], rows.dtype)}.clone({CONTIGUOUS})"
    body, definition = _function(scope, fill, [carry, f"{rows}[0]"], [0, 1])
    _bind(scope, [definition], 2, f"scan({body}, {carry}, {rows})")


def open_loop(scope: Scope, fill: Fill) -> None:
    """An input says how many turns it takes, and in one call that is none."""
    carry = f"{scope.pick()}.clone({CONTIGUOUS})"
    body, definition = _function(scope, fill, [carry], [0])
    turns = scope.new_listed_input("t", scope.rng.sample([0, 1, 2, 3], 4))
    steps = f"lambda i, h: i < {turns}, lambda i, h: (i + 1, {body}(h))"
    _bind(scope, [definition], 2, f"while_loop({steps}, (torch.tensor(0), {carry}))")
    scope.features.add("while loop")
