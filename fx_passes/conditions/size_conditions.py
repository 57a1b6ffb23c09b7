"""What must hold of the inputs' sizes for an exported program to be right.

Export traces one example, and notes what it assumed: `if n % 2:` leaves one branch and the guard
`n % 2 != 0`. `program.module()` checks such guards, and the declared sizes. ExecuTorch drops both,
and holds an input only to its planned bytes.

A condition is Python source over `inputs`, the flat list of the user's inputs. As text it survives
every later trace, which would otherwise simplify it to `True`.
"""

from __future__ import annotations

import ast
import builtins
import math
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Graph

from unclone.fx_passes.core import compat, origin, programs, shapes
from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.core.size_bounds import TRACED_LEAST

_NOTE = "unclone_size_conditions"
_SIZE = re.compile(r"inputs\[(\d+)\](?:\.size\(\)\[(\d+)\])?")

# By the names of the runtime's instructions on numbers.
ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{n: getattr(operator, n) for n in "add sub mul floordiv truediv neg eq lt le gt ge".split()},
    "mod": lambda a, b: int(math.fmod(a, b)),
    "ceil": math.ceil,
    "trunc": math.trunc,
    "round": round,
    "sym_float": float,
    "sym_max": max,
    "sym_min": min,
    "sym_not": operator.not_,
    "sym_ite": lambda test, one, other: one if test else other,
}
_SPELLINGS = {
    **{"Mult": "mul", "Div": "truediv", "USub": "neg", "LtE": "le", "GtE": "ge", "Not": "sym_not"},
    **{"max": "sym_max", "min": "sym_min", "float": "sym_float", "int": "trunc"},
}


def of(program: ExportedProgram) -> list[str]:
    """Each condition once, also those that were noted on the program before it was retraced."""
    return list(dict.fromkeys([*noted(program.graph), *_declared(program), *_guards(program)]))


def note(program: ExportedProgram, conditions: Sequence[str]) -> None:
    for node in list(programs.user_inputs(program)):
        if conditions and isinstance(node.meta.get("val"), torch.Tensor):
            origin.add_note(node, _NOTE, [*conditions])


def keep_through_tracing(program: ExportedProgram) -> None:
    """A trace restores the notes by name, but fx renames an input that has a builtin's name.

    `nn.Sequential`'s is called `input`. So the argument gets the name that fx would give it.
    """

    def as_in_fx(name: str) -> str:
        return Graph().placeholder(name).name if hasattr(builtins, name) else name

    signature: Any = program.module_call_graph[0].signature
    args, kwargs = compat.pytree.tree_unflatten(
        range(signature.in_spec.num_leaves), signature.in_spec
    )
    kwargs = {as_in_fx(name): value for name, value in kwargs.items()}
    signature.in_spec = compat.pytree.tree_structure((args, kwargs))
    if signature.forward_arg_names:
        signature.forward_arg_names = list(map(as_in_fx, signature.forward_arg_names))


def noted(graph: Graph) -> list[str]:
    notes = (origin.notes(n).get(_NOTE) for n in graph.find_nodes(op="placeholder"))
    return next(filter(None, notes), [])


def _guards(program: ExportedProgram) -> Iterator[str]:
    """Those about strides are left out, since a file takes each input in one layout."""
    for guard in compat.guards_of(program, "inputs"):
        if ".stride()" not in guard and ".storage_offset()" not in guard:
            yield ast.unparse(ast.parse(guard))


def beyond_declared(program: ExportedProgram) -> list[str]:
    """The conditions that some inputs within the declared sizes may break."""
    if not noted(program.graph):
        return list(_guards(program))
    declared = set(_declared(program))
    return [condition for condition in of(program) if condition not in declared]


def _declared(program: ExportedProgram) -> Iterator[str]:
    """For each input with a dynamic size: its fixed sizes, its ranges, and its ties to others."""
    sizes: list[tuple[str, Any, bool]] = []
    for position, node in enumerate(programs.user_inputs(program)):
        shape = getattr(node.meta.get("val"), "shape", ())
        if dynamic := sum(not shapes.expression(size).is_number for size in shape):
            names = (f"inputs[{position}].size()[{dim}]" for dim in range(len(shape)))
            sizes += [(name, size, dynamic == 1) for name, size in zip(names, shape, strict=True)]
    known: dict[sympy.Symbol, sympy.Symbol] = {}
    sizes.sort(key=lambda one: not shapes.expression(one[1]).is_Symbol)
    for name, size, is_alone in sizes:
        expr = shapes.expression(size)
        if not (unknown := expr.free_symbols - known.keys()):
            yield f"{name} == {compat.as_python(expr.xreplace(known))}"
            continue
        # Only a size such as `2 * n + 1` can have a root that is no size itself.
        root = min(unknown, key=str)
        offset, step = expr.xreplace({root: 0}), expr.coeff(root)
        known[root] = sympy.Symbol(name if expr.is_Symbol else f"(({name} - {offset}) // {step})")
        if step != 1:
            yield f"{name} % {step} == {offset % step}"
        # Export writes its own least size where the user gave none, or one of 0 or 1 to infer from.
        bounds = program.range_constraints.get(expr)
        if bounds and bounds.lower not in (0, TRACED_LEAST):
            yield f"{name} >= {bounds.lower}"
        # With one dynamic size, the planned bytes are limit enough.
        if not is_alone:
            yield f"{name} <= {shapes.upper_bound(size)}"


def at_least(program: ExportedProgram, symbol: sympy.Symbol, least: int) -> Iterator[str]:
    """Conditions that hold one of the program's dynamic sizes to a least value."""
    for position, node in enumerate(programs.user_inputs(program)):
        shape = getattr(node.meta.get("val"), "shape", ())
        for dim, size in enumerate(map(shapes.expression, shape)):
            if size.free_symbols == {symbol}:
                yield f"inputs[{position}].size()[{dim}] >= {size.xreplace({symbol: least})}"


def permuted(condition: str, position: int, order: Sequence[int]) -> str:
    """The condition after the dimensions of one input have come into this order."""

    def moved(size: re.Match[str]) -> str:
        is_moved = int(size[1]) == position
        return f"inputs[{position}].size()[{order.index(int(size[2]))}]" if is_moved else size[0]

    return _SIZE.sub(moved, condition)


def in_words(condition: str, input_names: Sequence[str]) -> str:
    def spelled(size: re.Match[str]) -> str:
        name = input_names[int(size[1])]
        return name if size[2] is None else f"{name}.shape[{size[2]}]"

    return _SIZE.sub(spelled, condition)


def holds(condition: str, inputs: Sequence[Any]) -> bool:
    """`inputs` has the shape of each tensor, and each other input as it is."""

    def size(position: int, dim: int | None) -> Any:
        return inputs[position] if dim is None else inputs[position][dim]

    return bool(evaluate(condition, size, lambda name, *args: ON_NUMBERS[name](*args)))


def evaluate(
    condition: str, size: Callable[[int, int | None], Any], call: Callable[..., Any]
) -> Any:
    """`call(name, *operands)` computes one of `ON_NUMBERS`, or builds its instruction."""

    def apply(name: str, *args: Any) -> Any:
        name = _SPELLINGS.get(name, name.lower())
        if name in ("mod", "floordiv", "truediv") and not _is_nonzero_number(args[1]):
            # The runtime would crash on a divisor of 0.
            args = args[0], call("sym_ite", call("eq", args[1], 0), 1, args[1])
        match name, args:
            case "noteq", _:
                return call("sym_not", call("eq", *args))
            case "and", (one, other):
                return call("sym_ite", one, other, False)
            case "or", (one, other):
                return call("sym_ite", one, True, other)
            case "mod", (_, divisor):
                # The runtime's takes the dividend's sign, and Python's the divisor's.
                return call("mod", call("add", call("mod", *args), divisor), divisor)
            case "floor", (number,):
                return call("neg", call("ceil", call("neg", number)))
            case "abs", (number,):
                return call("sym_max", number, call("neg", number))
            case "pow", (base, int(exponent)) if exponent >= 1:
                return base if exponent == 1 else call("mul", base, apply(name, base, exponent - 1))
        if name not in ON_NUMBERS:
            raise _beyond_the_runtime(condition)
        return call(name, *args)

    def in_turn(name: str, operands: Sequence[ast.expr]) -> Any:
        result, *others = map(value, operands)
        for other in others:
            result = apply(name, result, other)
        return result if others else apply(name, result)

    def value(tree: ast.expr) -> Any:
        match tree:
            case ast.Constant(number):
                return number
            case ast.Subscript() if found := _SIZE.fullmatch(ast.unparse(tree)):
                return size(int(found[1]), None if found[2] is None else int(found[2]))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return in_turn(type(op).__name__, [left, right])
            case ast.UnaryOp(op, operand):
                return in_turn(type(op).__name__, [operand])
            case ast.BoolOp(op, operands):
                return in_turn(type(op).__name__, operands)
            case ast.IfExp(test, one, other):
                return apply("sym_ite", *map(value, (test, one, other)))
            case ast.Call(ast.Name(name) | ast.Attribute(_, name), operands):
                return in_turn(name, operands)
        raise _beyond_the_runtime(condition)

    return value(ast.parse(condition, mode="eval").body)


def _is_nonzero_number(operand: object) -> bool:
    return isinstance(operand, (int, float)) and operand != 0


def _beyond_the_runtime(condition: str) -> UncloneError:
    return UncloneError(
        f"The program is right only while `{condition}`, and the runtime cannot check that. "
        "Give its sizes named Dims, so that export reports where the model depends on them."
    )
