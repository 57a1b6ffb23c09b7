"""Convolutions, and what vision and audio models put before and after them."""

from __future__ import annotations

import contextlib

from fuzzer.scope import Scope, Unfit, Value
from fuzzer.statements.activations import activate


def is_image(value: Value) -> bool:
    """A batch of channels with one or two spatial dimensions."""
    return value.is_float and value.rank in (3, 4) and value.shape[1] in range(1, 17)


def _per_dim(scope: Scope, x: Value, *options: int) -> int | tuple[int, ...]:
    if x.rank == 4 and scope.chance(0.25):
        return scope.one_of(*options), scope.one_of(*options)
    return scope.one_of(*options)


def _convolve(scope: Scope, x: Value) -> Value:
    channels, transposed = x.shape[1], scope.chance(0.25)
    groups = scope.one_of(1, 1, channels, 1 if channels % 2 else 2)
    outputs = scope.one_of(channels, channels, groups * scope.one_of(1, 2, 3))
    options = {
        "stride": (_per_dim(scope, x, 1, 1, 2), 1),
        "padding": (_per_dim(scope, x, 0, 1, 1, 2), 0),
        "dilation": (_per_dim(scope, x, 1, 1, 1, 2), 1),
        "groups": (groups, 1),
        "bias": (scope.chance(0.7), True),
    }
    given = {name: chosen for name, (chosen, default) in options.items() if chosen != default}
    if transposed and "stride" in given and scope.chance(0.4):
        given["output_padding"] = 1
    elif not transposed and "stride" not in given and scope.chance(0.3):
        given["padding"] = "same"
    arguments = [channels, outputs, _per_dim(scope, x, 1, 2, 3, 3)]
    arguments += [f"{name}={chosen!r}" for name, chosen in given.items()]
    made = f"nn.Conv{'Transpose' * transposed}{x.rank - 2}d({', '.join(map(str, arguments))})"
    return scope.assign(f"{scope.new_layer(made, x.dtype)}({x}{scope.one_of('', '', '', ' * 5')})")


def normalize(scope: Scope, x: Value) -> Value:
    made = f"nn.BatchNorm{x.rank - 2}d({x.shape[1]}, affine={scope.chance(0.85)})"
    return scope.assign(f"{scope.new_layer(f'as_if_trained({made})', x.dtype)}({x})")


def _pad(scope: Scope, x: Value) -> Value:
    sides = [scope.one_of(0, 1, 1, 2) for _ in range(2 * scope.rng.randint(1, x.rank - 2))]
    if scope.chance(0.25):
        sides += [0] * (2 * (x.rank - 2) - len(sides))
        return scope.assign(f"F.pad({x}, {sides}, {scope.one_of('reflect', 'replicate')!r})")
    if scope.chance(0.1):
        sides[0] = -1
    return scope.assign(f"F.pad({x}, {sides}, value={scope.one_of(0.0, 0.0, 0.5)})")


def _pool(scope: Scope, x: Value) -> Value:
    # A two-dimensional pool takes three dimensions as one image without a batch.
    dims = scope.one_of(1, 1, 2) if x.rank == 3 else 2
    kind = scope.one_of("max", "avg")
    options = [scope.one_of("2", "2", "3"), f"stride={scope.one_of(1, 2)}"]
    options += [option for option in ("padding=1", "ceil_mode=True") if scope.chance(0.3)]
    if kind == "avg":
        options.append(f"count_include_pad={scope.chance(0.4)}")
        if dims == 2 and scope.chance(0.2):
            options.append(f"divisor_override={scope.one_of(3, 4)}")
    elif scope.chance(0.15):
        options.append("dilation=2")
    return scope.assign(f"F.{kind}_pool{dims}d({x}, {', '.join(options)})")


def _resize(scope: Scope, x: Value) -> Value:
    size = f"size={scope.one_of(1, 3, 4, 8), scope.one_of(2, 5, 6)}"
    target = scope.one_of(size, f"scale_factor={scope.one_of(0.5, 1.5, 2.0)}")
    corners = f"align_corners={scope.chance(0.3)}"
    return scope.assign(f"F.interpolate({x}, {target}, mode='bilinear', {corners})")


def _spatial_mean(scope: Scope, x: Value) -> Value:
    dims = scope.one_of([*range(2, x.rank)], [*range(-1, 1 - x.rank, -1)])
    mean = f"{x}.mean({dims}, keepdim={scope.chance(0.7)})"
    return scope.assign(scope.one_of(mean, mean, f"F.adaptive_avg_pool{x.rank - 2}d({x}, 1)"))


def _permute(scope: Scope, x: Value) -> Value:
    channels_last = [0, *range(2, x.rank), 1]
    order = channels_last if scope.chance(0.6) else scope.rng.sample(range(x.rank), x.rank)
    return scope.assign(f"{x}.permute({order})", source=x)


def _softmax(scope: Scope, x: Value) -> Value:
    return scope.assign(f"{x}.softmax({scope.one_of(1, -1)})")


def _residual(scope: Scope, x: Value) -> Value:
    alike = [v for v in scope.variables if v is not x and (v.shape, v.dtype) == (x.shape, x.dtype)]
    return scope.assign(f"{x} {scope.one_of('+', '+', '*')} {scope.one_of(*alike)}")


_NEIGHBOURS = (
    normalize,
    _pad,
    _pool,
    _pool,
    _resize,
    _spatial_mean,
    _permute,
    _softmax,
    _residual,
)


def maybe(scope: Scope, probability: float, step, x: Value) -> Value:
    with contextlib.suppress(Unfit):
        if is_image(x) and scope.chance(probability):
            return step(scope, x)
    return x


def convolution(scope: Scope) -> None:
    x = maybe(scope, 0.25, scope.one_of(_pad, _pad, normalize), scope.pick(is_image))
    x = _convolve(scope, x)
    scope.features.add("convolution")
    x = maybe(scope, 0.35, normalize, x)
    x = maybe(scope, 0.3, _residual, x)
    x = maybe(scope, 0.45, activate, x)
    maybe(scope, 0.5, scope.one_of(*_NEIGHBOURS), x)


def dense_convolution(scope: Scope) -> None:
    """Without groups, and also with long kernels, as Winograd's algorithm takes them."""
    x = maybe(scope, 0.2, _pad, scope.pick(is_image))
    transposed, stride = scope.chance(0.25), _per_dim(scope, x, 1, 1, 1, 1, 2, 3)
    arguments = [
        x.shape[1],
        scope.one_of(1, 3, 4, 9),
        _per_dim(scope, x, 2, 3, 3, 3, 4, 5, 7, 11),
        stride,
    ]
    arguments += [f"padding={_per_dim(scope, x, 0, 1, 1, 2, 3, 6)}", f"bias={scope.chance(0.7)}"]
    if scope.chance(0.3):
        arguments.append(f"dilation={_per_dim(scope, x, 1, 2, 3, 5)}")
    if transposed and stride in (2, 3) and scope.chance(0.4):
        arguments.append("output_padding=1")
    made = f"nn.Conv{'Transpose' * transposed}{x.rank - 2}d({', '.join(map(str, arguments))})"
    x = scope.assign(f"{scope.new_layer(made, x.dtype)}({x})")
    scope.features.add("convolution")
    maybe(scope, 0.45, activate, maybe(scope, 0.3, _residual, maybe(scope, 0.3, normalize, x)))


def image_operator(scope: Scope) -> None:
    scope.one_of(*_NEIGHBOURS)(scope, scope.pick(is_image))
