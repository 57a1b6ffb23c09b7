"""Statements that make a value: copies, views, joins and arithmetic.

Only integers and untouched inputs are ever compared or rounded, unless the result is continuous.
"""

from __future__ import annotations

from fuzzer.scope import CHANNELS_LAST, CONTIGUOUS, Scope, Unfit, Value, least

# isort: split
import torch


def clone(scope: Scope) -> None:
    x = scope.pick()
    layouts = ["", "", "", CONTIGUOUS]
    if x.rank == 4 and scope.channels_last:
        layouts += [CHANNELS_LAST] * 3
    scope.clones.append(scope.assign(f"{x}.clone({scope.one_of(*layouts)})"))


def disguised_clone(scope: Scope) -> None:
    x = scope.pick()
    sizes = ", ".join(x.sizes())
    forms = [f"{x}.to({x.dtype}, copy=True)", f"{x}.contiguous()", f"{x}.view([{sizes}])"]
    forms += [f"torch.empty_like({x}).copy_({x})", f"{x}.detach()"]
    if x.dtype != torch.bool:
        forms += [f"{x} * 1", f"{x} + 0"]
    if x.is_float:
        forms += [f"F.dropout({x}, 0.5, training=False)", f"{x} / 1.0"]
    if x.rank:
        dim = scope.dim(x)
        forms += [
            f"{x}.expand({sizes})",
            f"{x}.repeat({[1] * x.rank})",
            f"{x}[:]",
            f"{x}.narrow({dim}, 0, {x.sizes()[dim]})",
            f"torch.cat([{x}], {dim})",
            f"F.pad({x}, (0, 0))",
            f"{x}.transpose(0, -1).contiguous().transpose(0, -1)",
        ]
    scope.assign(scope.one_of(*forms), source=x)


def some_slice(scope: Scope, value: Value, dim: int) -> str:
    size = value.shape[dim]
    if not isinstance(size, int):
        return scope.one_of("1:", ":2", ":-1", "-2:", ":")
    start = scope.rng.randrange(size)
    stop = scope.rng.randint(start + 1, size)
    half = max(size // 2, 1)
    return scope.one_of(
        f"{start}:{stop}",
        f"{start}:",
        f":{half}",
        f"{-half}:",
        f"{start % 2}::{scope.one_of(2, 3)}",
    )


def some_position(scope: Scope, value: Value, dim: int) -> int:
    return scope.rng.randrange(-least(value.shape[dim]), least(value.shape[dim]))


def subscript(dim: int, index: object) -> str:
    return f"[{':, ' * dim}{index}]"


def some_view(scope: Scope, x: Value) -> str:
    forms = [f"{x}.unsqueeze({scope.rng.randint(0, x.rank)})", f"{x}.view(-1)", f"{x}.reshape(-1)"]
    if x.rank:
        dim = scope.dim(x)
        size, position = least(x.shape[dim]), some_position(scope, x, dim)
        forms += [f"{x}{subscript(dim, some_slice(scope, x, dim))}"] * 3
        forms += [f"{x}.select({dim}, {position})"] * 2
        forms += [f"{x}.narrow({dim}, {size // 2}, {size - size // 2})"]
        if isinstance(x.shape[dim], int) and size % 2 == 0:
            forms += [f"{x}.unflatten({dim}, (2, {size // 2}))"]
        forms += [f"{x}.expand({[2] + [-1] * x.rank})"]
    if x.rank > 1:
        first, second = scope.rng.sample(range(x.rank), 2)
        order = scope.rng.sample(range(x.rank), x.rank)
        forms += [f"{x}.permute({order})", f"{x}.transpose({first}, {second})"]
        forms += [f"{x}.flatten({min(first, second)}, {max(first, second)})"]
        if x.is_static:
            forms += [f"{x}.diagonal({scope.one_of(0, 0, 1, -1)}, {first}, {second})"]
    if 1 in x.shape:
        grown = [4 if size == 1 else -1 for size in x.shape]
        forms += [f"{x}.squeeze({x.shape.index(1)})", f"{x}.expand({grown})"]
    return scope.one_of(*forms)


def view(scope: Scope) -> None:
    x = scope.pick()
    scope.assign(some_view(scope, x), source=x)


def split(scope: Scope) -> None:
    x = scope.pick(lambda v: v.rank)
    dim = scope.dim(x, static=True)
    size = x.shape[dim]
    if size < 2:
        raise Unfit
    cut = scope.rng.randrange(1, size)
    forms = [(2, f"split([{cut}, {size - cut}], {dim})"), (2, f"chunk(2, {dim})")]
    if size <= 4:
        forms += [(size, f"unbind({dim})"), (size, f"split(1, {dim})")]
    count, call = scope.one_of(*forms)
    names = [scope.name("v") for _ in range(count)]
    scope.emit(f"{', '.join(names)} = {x}.{call}")
    for name in names:
        scope.adopt(name, writable=x.writable)


def join(scope: Scope) -> None:
    x = scope.pick()
    stacks = x.rank == 0 or scope.chance(0.3)
    dim = scope.one_of(0, scope.rng.randint(0, x.rank)) if stacks else scope.dim(x)
    pieces = [x]
    for _ in range(scope.one_of(1, 1, 2)):
        shape = list(x.shape)
        if not stacks and scope.chance(0.3):
            shape[dim] = scope.one_of(1, 2, 4)
        pieces.append(scope.like(shape, x.dtype))
    scope.rng.shuffle(pieces)
    scope.assign(f"torch.{'stack' if stacks else 'cat'}([{', '.join(map(str, pieces))}], {dim})")


def rearrange(scope: Scope) -> None:
    """Real copies, several of which go wrong when written over their own input."""
    x = scope.pick(lambda v: v.rank)
    dim = scope.dim(x)
    repeats = [2 if d == dim else 1 for d in range(x.rank)]
    forms = [f"{x}.flip({dim})", f"{x}.repeat({repeats})", f"F.pad({x}, (1, 3))"]
    if isinstance(x.shape[dim], int):
        forms += [f"{x}.roll(1, {dim})"]
    scope.assign(scope.one_of(*forms))


def unary(scope: Scope) -> None:
    x = scope.pick(lambda v: v.is_float)
    forms = [f"{x}.{name}()" for name in ("sigmoid", "relu", "tanh", "erf", "sin", "neg", "abs")]
    forms += [f"{x} * 0.5", f"{x} + 1.5", f"{x}.clamp(-1, 1)"]
    if x.rank:
        dim = scope.dim(x)
        forms += [f"{x}.softmax(-1)", f"{x}.softmax({dim})", f"{x}.cumsum({dim})"]
        forms += [f"{x}.sum({dim}, keepdim={scope.chance(0.5)})", f"{x}.mean({dim})"]
        forms += [f"{x}.scatter_add({dim}, torch.zeros_like({x}, dtype=torch.int64), {x})"]
    scope.assign(scope.one_of(*forms))


def binary(scope: Scope) -> None:
    x = scope.pick(lambda v: v.is_float)
    a, b = scope.rng.sample([x, scope.operand(x)], 2)
    form = scope.one_of("{} + {}", "{} + {}", "{} * {}", "{} - {}", "torch.maximum({}, {})", None)
    if form:
        scope.assign(form.format(a, b))
    elif scope.chance(0.3):
        scope.assign(f"torch.where({a} > {b}, {a}, {b})")
    else:
        scope.assign(f"torch.where({scope.like(x.shape, torch.bool)}, {a}, {b})")


def layer(scope: Scope) -> None:
    x = scope.pick(lambda v: v.is_float and v.rank and isinstance(v.shape[-1], int))
    width = x.shape[-1]
    if width > 32:
        raise Unfit
    if x.rank == 4 and isinstance(x.shape[1], int) and scope.chance(0.8):
        channels, kernel = x.shape[1], scope.one_of(1, 3)
        made = scope.one_of(
            f"nn.Conv2d({channels}, {channels}, {kernel}, padding={kernel // 2})",
            f"nn.Conv2d({channels}, 4, {kernel}, padding={kernel // 2})",
            scope.one_of("nn.MaxPool2d(2)", "nn.AvgPool2d(2)"),
        )
    elif x.rank == 2 and scope.chance(0.3):
        scope.assign(f"{x} @ {scope.like(scope.one_of([width], [width, width]), x.dtype)}")
        return
    else:
        made = f"nn.Linear({width}, {scope.one_of(width, width, 4)})"
    scope.assign(f"{scope.new_layer(made, x.dtype)}({x})")


def integer_or_bool(scope: Scope) -> None:
    if all(variable.is_float for variable in scope.variables):
        x = scope.new_input(scope.pick().shape, scope.one_of(torch.int64, torch.int32, torch.bool))
    else:
        x = scope.pick(lambda v: not v.is_float)
    if scope.chance(0.4):
        operator = scope.one_of(*("&|^" if x.dtype == torch.bool else "+-"))
        scope.assign(f"{x} {operator} {scope.operand(x)}")
    elif x.dtype == torch.bool:
        scope.assign(scope.one_of(f"~{x}", f"{x}.float()", f"{x}.long()"))
    else:
        forms = [f"{x} + 1", f"{x} * 2", f"{x} > 0", f"{x}.float()", f"{x}.int()", f"{x} * 0.5"]
        scope.assign(scope.one_of(*forms), source=x)


def integer_division(scope: Scope) -> None:
    """With operands of either sign, where C and Python disagree."""
    integers = (torch.int64, torch.int32)
    if any(variable.dtype in integers for variable in scope.variables):
        x = scope.pick(lambda v: v.dtype in integers)
    else:
        x = scope.new_input(scope.pick().shape, scope.one_of(*integers))
    dividend = scope.one_of(f"{x}", f"({x} - 5)", f"(3 - {x} * 2)")
    divisor = scope.one_of(4, 3, -2, -5, None, None) or f"({scope.operand(x)} * 2 - 5)"
    forms = ["{} % {}"] * 3 + ["{} // {}", "{}.fmod({})", "{}.div({}, rounding_mode='trunc')"]
    scope.assign(scope.one_of(*forms).format(dividend, divisor))
