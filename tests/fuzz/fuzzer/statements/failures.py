"""Statements that some calls break. Each has its own input, with a value that is ruled out."""

from __future__ import annotations

from fuzzer.program import Input
from fuzzer.scope import Scope, Unfit

FEATURE = "calls that must fail"
# A test of a size, a size in each call that passes it, and one that does not.
_GUARDS = (("% 2", (5, 3, 9, 7), 4), ("!= 6", (5, 2, 9, 7), 6), ("% 3 != 1", (5, 3, 9, 2), 7))


def breakable_assertion(scope: Scope) -> None:
    """It comes before any update of state, or a failed call could leave either value."""
    if scope.evaluate("torch.tensor(any(one._version for one in self.buffers()))").tensors[0]:
        raise Unfit
    x, name = scope.pick(), scope.name("k")
    scope.declare(Input(name, "torch.tensor([1])", ruled_out="torch.tensor([-1])"))
    holds = f"(({x}.float().abs().sum() + 1) * {name}[0] > 0)"
    if scope.depth or scope.chance(0.7):
        scope.emit(f"torch._assert_async({holds}, 'some calls break it')")
    else:
        scope.emit(f"torch._check({holds}.long().item() != 0)")
    scope.features.add(FEATURE)


def guard_on_a_size(scope: Scope) -> None:
    """Export keeps only the example's branch. Sizes are checked first, so it can be anywhere."""
    if scope.depth:
        raise Unfit
    x, name = scope.pick(lambda v: v.dtype == scope.float_dtype), scope.name("g")
    test, sizes, ruled_out = scope.one_of(*_GUARDS)
    filled = f"torch.ones({{}}, dtype={scope.float_dtype})".format
    scope.declare(
        Input(name, filled(f"{sizes}[call]"), ruled_out=filled(ruled_out), is_guarded=True)
    )
    scope.assign(f"{x} + {name}.sum() / 9 if {name}.shape[0] {test} else {x} * 2")
    scope.features.add(FEATURE)
