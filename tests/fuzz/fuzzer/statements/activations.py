"""Activations, alone and in chains, after the operators that a backend fuses them into."""

from __future__ import annotations

from fuzzer.scope import Scope, Value
from fuzzer.statements.values import binary

_SMOOTH = (
    "F.leaky_relu({}, 0.2)",
    "F.leaky_relu({})",
    "F.elu({})",
    "F.elu({}, 0.5)",
    "F.gelu({})",
    "F.gelu({}, approximate='tanh')",
    "F.silu({})",
    "F.hardswish({})",
    "{} ** 2",
    "{} ** 3",
)


def _clamp(scope: Scope) -> str:
    low, high = scope.one_of(-1.0, -0.25, 0.0, 0.25), scope.one_of(0.5, 1.0, 1.5)
    return scope.one_of(
        "{}.relu()",
        "F.relu({})",
        "F.relu6({})",
        "F.hardtanh({})",
        f"F.hardtanh({{}}, {low}, {high})",
        f"{{}}.clamp({low}, {high})",
        f"{{}}.clamp({scope.one_of(f'min={low}', f'max={high}')})",
    )


def activate(scope: Scope, x: Value) -> Value:
    """One to three activations in a row."""
    for _ in range(scope.one_of(1, 1, 2, 2, 2, 3)):
        if scope.chance(0.08):
            per_channel = x.rank > 1 and isinstance(x.shape[1], int) and scope.chance(0.7)
            slopes = x.shape[1] if per_channel else 1
            form = scope.new_layer(f"as_if_trained(nn.PReLU({slopes}))", x.dtype) + "({})"
        else:
            form = _clamp(scope) if scope.chance(0.65) else scope.one_of(*_SMOOTH)
        x = scope.assign(form.format(x))
        scope.features.add("activation")
    return x


def activated_arithmetic(scope: Scope) -> None:
    if scope.chance(0.6):
        binary(scope)
    else:
        x = scope.pick(lambda v: v.is_float)
        # A factor takes values past the bounds of relu6 and hardswish.
        forms = [f"{x} * 5", f"{x} ** 2", f"{x} ** 3", f"{x} / ({scope.operand(x)}.abs() + 0.5)"]
        square = scope.one_of(f"({x} * {x})", f"{x}.square()", f"{x}.pow(2)")
        forms.append(f"{x} * ({square}.mean(-1, keepdim=True) + 0.5).rsqrt()")
        scope.assign(scope.one_of(*forms))
    activate(scope, scope.variables[-1])


def activated_linear(scope: Scope) -> None:
    x = scope.pick(lambda v: v.is_float and v.rank and v.shape[-1] in range(1, 33))
    width = x.shape[-1]
    made = f"nn.Linear({width}, {scope.one_of(width, width, 3, 8)}, bias={scope.chance(0.75)})"
    result = scope.assign(f"{scope.new_layer(made, x.dtype)}({x}{scope.one_of('', '', ' * 5')})")
    if scope.chance(0.8):
        activate(scope, result)
