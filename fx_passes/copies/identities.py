"""The table of operators that are clones in disguise.

A rule looks at an operator's arguments and names the operand whose elements the result repeats,
bit for bit. The shared guard then demands the same shape, dtype and layout for every allowed
size, and asks the alias analysis. So `slice` need not check its bounds: equal shapes say enough.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from unclone.fx_passes.copies.clones import keep_as_clone, remove_copy
from unclone.fx_passes.core import ops, shapes
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule
from unclone.fx_passes.core.values import KnownValues

Arguments = dict[str, Any]
Identity = Callable[[Arguments, KnownValues], Any]


def _operand(name: str, when: Callable[[Arguments], Any] = lambda _: True) -> Identity:
    return lambda args, _: args[name] if when(args) else None


def _is_all(known: KnownValues, argument: Any, number: float) -> bool:
    tensor = known.peek(argument)
    return tensor is not None and not tensor.is_complex() and bool((tensor == number).all())


def _neutral(number: float, commutes: bool) -> Identity:
    def repeated(args: Arguments, known: KnownValues) -> Any:
        left, right = args["self"], args.get("other", args.get("exponent"))
        if args.get("rounding_mode") is not None:
            return None
        if _is_all(known, right, number):
            return left
        return right if commutes and _is_all(known, left, number) else None

    return repeated


def _zero(negative: bool) -> Identity:
    """For floats only x + (-0.0) and x - (+0.0) keep the sign of a zero."""

    def repeated(args: Arguments, known: KnownValues) -> Any:
        left, right = args["self"], args.get("other")
        if args.get("alpha", 1) != 1 or not shapes.is_tensor(left) or not _is_all(known, right, 0):
            return None
        if shapes.value(left).is_complex():
            return None
        zeros = known.peek(right)
        assert zeros is not None
        exact = not shapes.value(left).is_floating_point() or (zeros.signbit() == negative).all()
        return left if exact else None

    return repeated


def _on_booleans(identity: Identity) -> Identity:
    def guarded(args: Arguments, known: KnownValues) -> Any:
        source = identity(args, known)
        is_boolean = shapes.is_tensor(source) and shapes.value(source).dtype == torch.bool
        return source if is_boolean else None

    return guarded


def _keeps_order(args: Arguments) -> bool:
    rank = shapes.value(args["self"]).dim()
    return [dim % rank for dim in args["dims"]] == list(range(rank))


def _swaps_nothing(args: Arguments) -> bool:
    rank = max(shapes.value(args["self"]).dim(), 1)
    return bool(args["dim0"] % rank == args["dim1"] % rank)


def _only_unit_dims(args: Arguments) -> bool:
    shape = shapes.value(args["self"]).shape
    return all(not shape or shapes.equal(shape[dim], 1) for dim in args["dims"])


def _only_piece(args: Arguments, _: KnownValues) -> Any:
    pieces = [t for t in args["tensors"] if not shapes.equal(shapes.value(t).numel(), 0)]
    return pieces[0] if len(pieces) == 1 else None


def _in_order(args: Arguments, known: KnownValues) -> Any:
    index = known.peek(args["index"])
    ordered = index is not None and index.flatten().tolist() == list(range(index.numel()))
    return args["self"] if ordered else None


def _chosen(args: Arguments, known: KnownValues) -> Any:
    if "other" in args and _is_all(known, args["condition"], 1):
        return args["self"]
    return args.get("other") if _is_all(known, args["condition"], 0) else None


def _unmasked(args: Arguments, known: KnownValues) -> Any:
    return args["self"] if _is_all(known, args["mask"], 0) else None


_SAME_SHAPE = "view expand repeat slice narrow squeeze alias detach _to_copy".split()
_DROPOUTS = ["dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"]

RULES: dict[str, tuple[str, Identity]] = {
    **dict.fromkeys(_SAME_SHAPE, ("it keeps shape and dtype", _operand("self"))),
    **dict.fromkeys(
        _DROPOUTS, ("dropout is off", _operand("input", lambda a: not a["train"] or a["p"] == 0))
    ),
    "slice_scatter": ("it overwrites everything", _operand("src")),
    "copy": ("it overwrites everything", _operand("src")),
    "permute": ("it keeps the order of dimensions", _operand("self", _keeps_order)),
    "transpose": ("it keeps the order of dimensions", _operand("self", _swaps_nothing)),
    "t": ("it has nothing to swap", _operand("self", lambda a: shapes.value(a["self"]).dim() < 2)),
    "flip": ("it flips dimensions of size 1", _operand("self", _only_unit_dims)),
    "roll": ("it shifts by 0", _operand("self", lambda a: not any(a["shifts"]))),
    "cat": ("it has one piece", _only_piece),
    "constant_pad_nd": ("it pads by 0", _operand("self", lambda a: not any(a["pad"]))),
    "pad": ("it pads by 0", _operand("self", lambda a: not any(a["pad"]))),
    "index_select": ("it selects everything in order", _in_order),
    "where": ("its condition is constant", _chosen),
    "masked_fill": ("its mask is empty", _unmasked),
    "mul": ("it multiplies by 1", _neutral(1, commutes=True)),
    "div": ("it divides by 1", _neutral(1, commutes=False)),
    "pow": ("it raises to the power of 1", _neutral(1, commutes=False)),
    "add": ("it adds 0", _zero(negative=True)),
    "sub": ("it subtracts 0", _zero(negative=False)),
    "bitwise_and": ("it masks nothing", _on_booleans(_neutral(1, commutes=True))),
    "logical_and": ("it masks nothing", _on_booleans(_neutral(1, commutes=True))),
    "bitwise_or": ("it sets nothing", _on_booleans(_neutral(0, commutes=True))),
    "logical_or": ("it sets nothing", _on_booleans(_neutral(0, commutes=True))),
}


def repeated_operand(node: Node, known: KnownValues) -> Node | None:
    """The operand that `node` repeats, perhaps broadcast or cut to another shape."""
    if ops.kind(node) not in RULES or not shapes.is_tensor(node) or ops.written(node):
        return None
    source = RULES[ops.kind(node)][1](ops.arguments(node), known)
    if not shapes.is_tensor(source):
        return None
    result, operand = shapes.value(node), shapes.value(source)
    return source if (result.dtype, result.device) == (operand.dtype, operand.device) else None


@rule(Dialect.ANY, exact=True)
def remove_identities(rewriter: Rewriter) -> None:
    for node in rewriter.calls(*RULES):
        source = repeated_operand(node, rewriter.known)
        if source is None:
            continue
        if not shapes.same_sizes(shapes.value(node).shape, shapes.value(source).shape):
            continue
        if not remove_copy(rewriter, node, source, RULES[ops.kind(node)][0]):
            keep_as_clone(rewriter, node, source, "a plain clone does the same")
