"""Operators between convolutions, where XNNPACK transposes and the relayout can cancel that."""

from __future__ import annotations

from fuzzer.scope import Scope, Value
from fuzzer.statements.activations import activate
from fuzzer.statements.convolutions import is_image, maybe


def _convolve(scope: Scope, x: Value) -> Value:
    channels, taps = x.shape[1], scope.one_of(1, 3)
    outputs = scope.one_of(channels, channels, 4, 6)
    made = f"nn.Conv{x.rank - 2}d({channels}, {outputs}, {taps}, padding={taps // 2})"
    scope.features.add("convolution")
    return scope.assign(f"{scope.new_layer(made, x.dtype)}({x})")


def _linear_over_channels(scope: Scope, x: Value) -> Value:
    layer = scope.new_layer(f"nn.Linear({x.shape[1]}, {scope.one_of(x.shape[1], 4)})", x.dtype)
    if x.rank == 4 and scope.chance(0.4):
        tokens = f"{layer}({x}.flatten(2).transpose(1, 2))"
        return scope.assign(f"{tokens}.transpose(1, 2).unflatten(2, {x}.shape[2:])")
    there, back = [0, *range(2, x.rank), 1], [0, x.rank - 1, *range(1, x.rank - 1)]
    return scope.assign(f"{layer}({x}.permute({there})).permute({back})")


def _elementwise(scope: Scope, x: Value) -> Value:
    per_channel = f"torch.linspace(-1, 1, {x.shape[1]}).view({[-1] + [1] * (x.rank - 2)})"
    other = scope.one_of(scope.operand(x), f"{per_channel}.to({x.dtype})", f"{x}.sigmoid()")
    return scope.assign(f"{x} {scope.one_of('+', '*')} {other}")


def _cut_or_join(scope: Scope, x: Value) -> Value:
    half = max(x.shape[1] // 2, 1)
    return scope.assign(
        scope.one_of(
            f"{x}[:, :{half}] * {x}[:, -{half}:]",
            f"{x}[:, :, 1:] + {x}[:, :, :-1]",
            f"torch.cat([{x}, {x}.relu()], {scope.one_of(1, 1, 2)})",
            f"F.pad({x}, [{scope.one_of(0, 2)}, 1])",
            f"{x}.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)",
            f"{x}.transpose(-1, -2) * 0.5",
        )
    )


def between_convolutions(scope: Scope) -> None:
    x = _convolve(scope, scope.pick(is_image))
    for _ in range(scope.one_of(1, 2, 2, 3)):
        step = scope.one_of(_linear_over_channels, _elementwise, _cut_or_join, activate)
        x = maybe(scope, 1, step, x)
    maybe(scope, 0.8, _convolve, x)
