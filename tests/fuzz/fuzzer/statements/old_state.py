"""Reads of state's old value around its update, which a backend may fuse or move past the write."""

from __future__ import annotations

from fuzzer.scope import Scope, Unfit, Value


def read_around_update(scope: Scope) -> None:
    if scope.depth:
        raise Unfit
    state = scope.pick(lambda v: v.text.startswith("self.") and v.is_float and v.rank)
    if scope.chance(0.5):
        old, new = _read(scope, state), _new_value(scope, state)
    else:
        new, old = _new_value(scope, state), _read(scope, state)
    updates_first = scope.chance(0.3)
    if updates_first:
        scope.emit(f"{state}.copy_({new})")
    if scope.chance(0.6):
        old = scope.assign(
            f"{old}.{scope.one_of('mean', 'mean', 'mean', 'sum')}({_dims(scope, old)})"
        )
    if scope.chance(0.8):
        later = state if updates_first and scope.chance(0.5) else new
        scope.assign(f"{old} {scope.one_of('+', '*', '-')} {later}")
    if not updates_first:
        scope.emit(f"{state}.copy_({new})")
    scope.features.add("read of old state")


def _read(scope: Scope, state: Value) -> Value:
    if scope.chance(0.6):
        return scope.assign(scope.one_of("{0} * {0}", "{0} * {0}", "{0} ** 2").format(state))
    if state.rank > 1 and scope.chance(0.3):
        return scope.assign(f"{state} @ {scope.like([state.shape[-1]] * 2, state.dtype)}")
    forms = [f"{state} * {scope.operand(state)}", f"{state}.abs()", f"{state}.sigmoid()"]
    return scope.assign(scope.one_of(*forms))


def _new_value(scope: Scope, state: Value) -> Value:
    if state.rank > 1 and scope.chance(0.25):
        *outer, rows, columns = state.shape
        turned = scope.like([*outer, columns, rows], state.dtype)
        return scope.assign(
            f"{turned}.transpose(-1, -2).clone(memory_format=torch.contiguous_format)"
        )
    given = scope.like(state.shape, state.dtype)
    forms = ["{0} + {1}", "{0} + {1}", "{0} * 0.5 + {1}", "{0} - {1}", "{1} * 0.5", "{1}.tanh()"]
    return scope.assign(scope.one_of(*forms).format(state, given))


def _dims(scope: Scope, value: Value) -> str:
    """Often the last two, which backends take for an average pool."""
    last_two = list(range(value.rank))[-2:]
    return f"{scope.one_of(last_two, last_two, [-1], [scope.dim(value)])}, keepdim=True"
