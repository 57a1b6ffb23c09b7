"""Operators that have a form for XNNPACK: fixed gathers, norms, some convolutions, and loops."""

from __future__ import annotations

from fuzzer.scope import Scope, Unfit, Value, least
from fuzzer.statements.activations import activate
from fuzzer.statements.convolutions import is_image, maybe, normalize

# isort: split
import torch


def _indices(scope: Scope, size: int) -> list[int]:
    start, count, step = scope.rng.randrange(size), scope.one_of(2, 3, 4, 6), scope.one_of(1, 2, -1)
    return scope.one_of(
        [scope.rng.randrange(size) for _ in range(count)],
        [(start + step * at) % size for at in range(size)],
        [at // 2 for at in range(2 * size)],
        [at + offset for at in range(max(size - 2, 1)) for offset in range(min(size, 3))],
    )


def gather(scope: Scope) -> None:
    x = scope.pick(lambda v: v.is_float and v.rank)
    dim, other = scope.dim(x, static=True), scope.dim(x)
    size, before = least(x.shape[dim]), ":, " * dim
    indices = f"torch.tensor({_indices(scope, size)})"
    repeats = [scope.one_of(1, 1, 2, 3) for _ in range(x.rank)]
    expression = scope.one_of(
        f"{x}.flip({sorted({dim, other})})",
        f"{x}.roll({scope.one_of(1, -2, 3)}, {dim})",
        f"{x}.index_select({dim}, {indices})",
        f"{x}[{before}{indices}]",
        f"{x}[{before}{scope.one_of(0, 1)}::{scope.one_of(2, 3)}] * 0.5",
        f"{x}.unfold({dim}, {scope.one_of(1, 2, 3)}, {scope.one_of(1, 2, 3)}) * 0.5",
        f"{x}.repeat({repeats})",
        f"{x}.repeat_interleave(2, {dim})",
        f"{x}.clone().as_strided([2, {size}], [{scope.one_of(0, 1, 2)}, 1]) * 0.5",
    )
    scope.assign(expression)
    scope.features.add("gather")


def _nearest(scope: Scope, x: Value) -> str:
    return f"F.interpolate({x}, scale_factor={scope.one_of(2.0, 2.0, 3.0, 4.0, 1.5, 0.5)})"


def _sampled(scope: Scope, x: Value) -> str:
    grid = scope.new_input([x.shape[0], 3, 4, 2], x.dtype, hidden=True)
    return f"F.grid_sample({x}, {grid}, 'bilinear', 'border', {scope.chance(0.5)})"


def rearrange_image(scope: Scope) -> None:
    x = scope.pick(is_image)
    sides = [scope.one_of(0, 1, 2, 3) for _ in range(2 * (x.rank - 2))]
    window = f"{scope.one_of(1, 2, 3)}, stride={scope.one_of(1, 2)}, padding={scope.one_of(0, 1)}"
    expression = scope.one_of(
        _nearest(scope, x),
        f"F.pad({x}, {sides}, {scope.one_of('reflect', 'replicate', 'circular')!r})",
        f"F.pixel_shuffle({x}, 2)",
        _sampled(scope, x),
        f"F.pixel_unshuffle({x}, 2)",
        f"F.unfold({x}, {window})",
        f"F.fold(F.unfold({x}, {window}), {x}.shape[-2:], {window})",
    )
    scope.assign(expression)
    scope.features.add("gather")


def norm(scope: Scope) -> None:
    x = scope.pick(is_image)
    channels, affine = x.shape[1], scope.chance(0.7)
    row = list(x.shape[-scope.one_of(1, 1, 2) :])
    made = scope.one_of(
        f"nn.GroupNorm({scope.one_of(1, 2, channels)}, {channels}, 0.1, {affine})",
        f"nn.InstanceNorm{x.rank - 2}d({channels}, 0.1, affine={affine})",
        f"nn.LayerNorm({row}, 0.1, {affine}, {scope.chance(0.7)})",
    )
    if "Layer" in made and not all(isinstance(size, int) for size in row):
        raise Unfit
    x = scope.assign(f"{scope.new_layer(f'as_if_trained({made})', x.dtype)}({x})")
    scope.features.add("norm")
    if "Layer" in made and scope.chance(0.6):
        x = scope.assign(f"{x}.roll(1, 1)") if scope.chance(0.3) else x
        scope.assign(f"{scope.new_layer(f'nn.Linear({row[-1]}, 4)', x.dtype)}({x})")


def special_convolution(scope: Scope) -> None:
    x = scope.pick(is_image)
    rank, way = x.rank - 2, scope.one_of("depthwise", "patches", "upsampled", "joined", "joined")
    if way == "upsampled" or (way == "joined" and scope.chance(0.5)):
        x = scope.assign(_nearest(scope, x))
    if way == "joined":
        parts = [x.text, scope.like(x.shape, x.dtype).text]
        scope.rng.shuffle(parts)
        x = scope.assign(f"torch.cat([{', '.join(parts)}], 1)")
    channels, taps = x.shape[1], scope.one_of(1, 2, 3, 3)
    arguments = f"{channels}, 4, {taps}, padding={scope.one_of(0, 1, 1, 2)}"
    if way == "patches":
        arguments += f", stride={taps}"
    elif way == "depthwise":
        kernel = scope.one_of((7, 7), (6, 5), (3, 9), (9, 9)) if rank == 2 else (31,)
        padding = tuple(taps // 2 - scope.one_of(0, 0, 0, 1) for taps in kernel)
        stride = scope.one_of(1, 1, 2)
        arguments = f"{channels}, {channels}, {kernel}, {stride}, {padding}, groups={channels}"
    made = f"nn.Conv{rank}d({arguments}, bias={scope.chance(0.7)})"
    x = scope.assign(f"{scope.new_layer(made, x.dtype)}({x})")
    scope.features.add("convolution")
    x = maybe(scope, 0.4, activate, maybe(scope, 0.4, normalize, x))
    if scope.chance(0.3):
        _halves(scope, x, 1)


def _halves(scope: Scope, x: Value, dim: int) -> None:
    first, second = (f"{x}.narrow({dim}, {start}, 2)" for start in (0, scope.one_of(2, 2, 1)))
    scope.assign(scope.one_of(f"{first} * {second}", f"{first}.tanh()", f"F.glu({x}, {dim})"))


def linear_in_parts(scope: Scope) -> None:
    x = scope.pick(lambda v: v.is_float and v.rank and v.shape[-1] in range(1, 17))
    joined = f"torch.cat([{x}, {scope.like(x.shape, x.dtype)}], -1)"
    rows, width = (joined, 2 * x.shape[-1]) if scope.chance(0.5) else (x, x.shape[-1])
    layer = scope.new_layer(f"nn.Linear({width}, 4, {scope.chance(0.7)})", x.dtype)
    x = maybe(scope, 0.4, activate, scope.assign(f"{layer}({rows})"))
    if scope.chance(0.6):
        _halves(scope, x, -1)


def cast(scope: Scope) -> None:
    """Between float16 and float32, as mixed-precision models do around a part."""
    x = scope.pick(lambda v: v.is_float and v.rank)
    there = f"{x}.{'float' if x.dtype == torch.float16 else 'half'}()"
    between = scope.one_of(
        there,
        f"F.gelu({there})",
        f"{there}.flip(-1)",
        f"({there} * 0.3)",
        f"torch.cat([{there}] * 2, -1)",
        f"{there}.pow(2).mean(-1, keepdim=True)",
    )
    # A float32 program is judged too finely for a result that was computed in float16.
    if x.dtype == torch.float32:
        between = (
            f"({x}.round() * 1.001).half(){scope.one_of('', '.flip(-1)', '.transpose(0, -1)')}"
        )
    scope.assign(f"{between}.to({x.dtype})")
    scope.features.add("cast")


def rotate(scope: Scope) -> None:
    x = scope.pick(lambda v: v.is_float and v.rank > 1 and v.shape[-1] in (2, 4, 6, 8))
    half, shape = x.shape[-1] // 2, list(x.shape)
    shape[scope.rng.randrange(x.rank - 1)] = 1
    cos, sin = (scope.like(shape[scope.one_of(0, 0, 1) :], x.dtype) for _ in range(2))
    high, low = f"{x}[..., {half}:]", f"{x}[..., :{half}]"
    swapped = scope.one_of(*[f"-{high}, {low}"] * 4, f"{high}, -{low}", f"-{low}, {high}")
    terms = [f"{x} * {cos}", f"{sin} * torch.cat([{swapped}], -1)"]
    scope.rng.shuffle(terms)
    scope.assign(f"({' + '.join(terms)}){scope.one_of('', ' * 0.3')}")
    scope.features.add("rotary embedding")


def sibling_linears(scope: Scope) -> None:
    x = scope.pick(lambda v: v.is_float and v.rank and v.shape[-1] in range(1, 17))
    if x.rank > 1 and scope.chance(0.8):
        x = scope.assign(f"{x}.flatten(0, -2)[:{scope.one_of(1, 2)}]", source=x)
    has_bias = scope.chance(0.5)
    for _ in range(scope.one_of(2, 2, 3)):
        made = (
            f"nn.Linear({x.shape[-1]}, {scope.one_of(16, 17, 24)}, {has_bias ^ scope.chance(0.1)})"
        )
        scope.assign(f"{scope.new_layer(made, x.dtype)}({x}){scope.one_of('', '', '.relu()')}")
    scope.features.add("sibling linears")


def recur(scope: Scope) -> None:
    x = scope.pick(lambda v: v.is_float and v.rank == 3 and v.is_static and v.shape[-1] <= 16)
    if scope.depth:
        raise Unfit
    options = f"batch_first={scope.chance(0.5)}, bidirectional={scope.chance(0.2)}"
    kind = scope.one_of("LSTM", "GRU", "RNN")
    made = f"nn.{kind}({x.shape[-1]}, 4, bias={scope.chance(0.8)}, {options})"
    scope.assign(f"{scope.new_layer(made, x.dtype)}({x})[0]")
    scope.features.add("recurrent layer")
