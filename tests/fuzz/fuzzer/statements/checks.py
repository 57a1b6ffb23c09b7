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
    # The added terms have no share, and make the sum long enough to be widened.
    padded = f"F.pad({x}.flatten(), (0, 2048), value=-1e4)"
    scope.assign(
        scope.one_of(
            f"({x}.abs() + 0.5).log()",
            f"{repeated}.cumsum({dim}).narrow({dim}, 0, {x}.shape[{dim}])",
            f"F.layer_norm({x} + 9, {x}.shape[-1:], eps=0.1)",
            f"F.layer_norm({x}.double() + 9, {x}.shape[-1:], eps=0.1).to({x}.dtype)",
            f"F.group_norm({x}.double()[None], 1, eps=0.1)[0].to({x}.dtype)",
            f"{padded}.softmax(0)[: {x}.numel()].reshape({x}.shape)",
        )
    )
