"""Assertions that hold but cannot be folded away, and operators whose kernels are repaired."""

from __future__ import annotations

from fuzzer.scope import Scope


def assertion(scope: Scope) -> None:
    """The planner must keep its operand alive, and any later update of state behind it."""
    x = scope.pick(lambda v: v.is_float)
    holds = f"(({x} == {x}) | {x}.isnan()).all()"
    if scope.depth or scope.chance(0.7):
        scope.emit(f"torch._assert_async({holds}, 'it holds')")
    else:
        scope.emit(f"torch._check({holds}.long().item() != 0)")
    scope.features.add("assertion")


def repaired_kernel(scope: Scope) -> None:
    x = scope.pick(lambda v: v.is_float and v.rank)
    dim = scope.dim(x)
    repeated = f"torch.cat([{x}] * 9, {dim})"
    scope.assign(
        scope.one_of(
            f"({x}.abs() + 0.5).log()",
            f"{repeated}.cumsum({dim}).narrow({dim}, 0, {x}.shape[{dim}])",
            f"F.layer_norm({x} + 9, {x}.shape[-1:], eps=0.1)",
        )
    )
