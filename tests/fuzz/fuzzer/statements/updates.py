"""Statements that update a tensor, in place or functionally, and reads at run-time indices."""

from __future__ import annotations

from fuzzer.scope import Scope, Unfit, Value, least
from fuzzer.statements.values import some_position, some_slice, some_view, subscript

# isort: split
import torch


def _target(scope: Scope, *, indexed: bool = False) -> Value:
    """Something to write to: often state or an input, and sometimes through a fresh view."""
    candidates = [v for v in scope.variables if v.writable and v.rank >= indexed]
    lasting = [v for v in candidates if v.text.startswith(("self.", "x"))]
    x = scope.one_of(*lasting) if lasting and scope.chance(0.45) else scope.one_of(*candidates)
    if scope.chance(0.25):
        x = scope.evaluate(some_view(scope, x), source=x)
    if not x.writable or x.rank < indexed:
        raise Unfit
    return x


def _apart(source: Value, target: Value) -> str:
    """Eager's result is not defined where the source overlaps what is being written."""
    return f"{source}.clone()" if source.storage == target.storage else source.text


def _scalar(scope: Scope, target: Value) -> object:
    if target.dtype == torch.bool:
        return scope.chance(0.5)
    return scope.one_of(0.0, 1.5, -0.75) if target.is_float else scope.one_of(0, 1, -3)


def _indices(scope: Scope, size: int, count: int, *, negative: bool, repeated: bool) -> str:
    negative = negative and scope.chance(0.4)

    def draw() -> list[int]:
        chosen = (scope.rng.choices if repeated else scope.rng.sample)(range(size), k=count)
        return [i - size if negative and scope.chance(0.5) else i for i in chosen]

    if scope.depth == 0 and scope.chance(0.25):
        return f"torch.tensor({draw()})"
    return scope.new_listed_input("i", [draw() for _ in scope.sizes])


def _indices_along(
    scope: Scope, x: Value, dim: int, *, negative: bool = False, repeated: bool = False
) -> tuple[str, list]:
    """An index tensor, and the shape that it selects."""
    size = least(x.shape[dim])
    count = scope.rng.randint(1, 3 if repeated else min(size, 3))
    # With a dynamic size, a negative index could meet a positive one.
    negative = negative and (repeated or isinstance(x.shape[dim], int))
    indices = _indices(scope, size, count, negative=negative, repeated=repeated)
    return indices, [*x.shape[:dim], count, *x.shape[dim + 1 :]]


def _position(scope: Scope, size: int) -> str:
    """A run-time position: a tensor of rank 0, or the integer in it with its bounds stated."""
    lowest = scope.one_of(0, 0, 0, -size)
    tensor = scope.new_listed_input("k", [scope.rng.randrange(lowest, size) for _ in scope.sizes])
    if scope.chance(0.4):
        return tensor
    name = scope.name("j")
    bounds = f"torch._check({name} >= {lowest})\ntorch._check({name} < {size})"
    scope.emit(f"{name} = {tensor}.item()\n{bounds}")
    return name


def _region(scope: Scope, x: Value, *, tensors: bool) -> str:
    """A subscript that names no element twice."""
    last, parts = scope.dim(x), []
    for dim in range(last + 1):
        size = least(x.shape[dim])
        if dim < last and scope.chance(0.6):
            parts.append(":")
        elif tensors and scope.chance(0.3):
            parts.append(_position(scope, size))
        elif tensors and scope.chance(0.7):
            parts.append(_indices_along(scope, x, dim, negative=True)[0])
        elif scope.chance(0.5):
            parts.append(str(some_position(scope, x, dim)))
        else:
            parts.append(some_slice(scope, x, dim))
    # torch.export takes no run-time integer beside an index tensor.
    if any(part[0] == "j" for part in parts) and any(part[0] in "it" for part in parts):
        raise Unfit
    return f"[{', '.join(parts)}]"


def update_whole(scope: Scope) -> None:
    x = _target(scope)
    forms = ["copy_({})", "copy_({})", f"fill_({_scalar(scope, x)})"]
    if x.dtype == torch.bool:
        forms += ["logical_not_()", "logical_xor_({})"]
    else:
        forms += ["add_({})", "add_({})", "sub_({})", "add_(1)", "neg_()", "zero_()"]
    if x.is_float:
        forms += ["mul_(0.5)", "mul_(0.5).add_({})", "mul_({}.tanh())", "sigmoid_()", "relu_()"]
    form = scope.one_of(*forms)
    if "{}" in form:
        form = form.format(_apart(scope.operand(x), x))
    scope.emit(f"{x}.{form}")


def update_with_cast_or_mask(scope: Scope) -> None:
    x = _target(scope)
    if scope.chance(0.5):
        mask = _apart(scope.like(x.shape, torch.bool), x)
        scope.emit(f"{x}.masked_fill_({mask}, {_scalar(scope, x)})")
    else:
        dtype = scope.one_of(torch.int64, torch.bool) if x.is_float else torch.float32
        scope.emit(f"{x}.copy_({scope.new_input(x.shape, dtype, hidden=True)})")


def assign_region(scope: Scope) -> None:
    x = _target(scope, indexed=True)
    region = scope.evaluate(f"{x}{_region(scope, x, tensors=scope.chance(0.55))}")
    operator = "=" if x.dtype == torch.bool else scope.one_of("=", "=", "=", "+=", "+=", "-=")
    new = _scalar(scope, x) if scope.chance(0.2) else _apart(scope.operand(region), x)
    if scope.chance(0.25):
        # The old value, which the write must not reach.
        scope.clones.append(scope.assign(f"{region}.clone()"))
    scope.emit(f"{region} {operator} {new}")


def _indexed_call(scope: Scope, x: Value, suffix: str) -> str:
    accumulates = x.dtype != torch.bool and scope.chance(0.45)
    puts = scope.chance(0.5)
    dim = 0 if puts else scope.dim(x)
    indices, shape = _indices_along(scope, x, dim, negative=puts, repeated=accumulates)
    if puts and x.rank > 1 and scope.chance(0.3):
        columns = _indices(scope, least(x.shape[1]), shape[0], negative=True, repeated=True)
        indices, shape = f"{indices}, {columns}", [shape[0], *shape[2:]]
    new = scope.like(shape, x.dtype)
    source = _apart(new, x) if suffix else new
    if puts:
        return f"{x}.index_put{suffix}(({indices},), {source}, accumulate={accumulates})"
    return f"{x}.index_{'add' if accumulates else 'copy'}{suffix}({dim}, {indices}, {source})"


def update_at_indices(scope: Scope) -> None:
    scope.emit(_indexed_call(scope, _target(scope, indexed=True), "_"))


def update_functionally(scope: Scope) -> None:
    x = scope.pick(lambda v: v.rank)
    dim = scope.dim(x, static=True)
    start = scope.rng.randrange(x.shape[dim])
    if scope.chance(0.5):
        call = _indexed_call(scope, x, "")
    elif scope.chance(0.5):
        new = scope.like(x.shape[:dim] + x.shape[dim + 1 :], x.dtype)
        call = f"{x}.select_scatter({new}, {dim}, {some_position(scope, x, dim)})"
    else:
        stop, step = scope.rng.randint(start + 1, x.shape[dim]), scope.one_of(1, 1, 2)
        part = scope.evaluate(f"{x}{subscript(dim, f'{start}:{stop}:{step}')}")
        call = (
            f"{x}.slice_scatter({scope.like(part.shape, x.dtype)}, {dim}, {start}, {stop}, {step})"
        )
    # A scatter's result keeps the strides of its input, even those of an expanded one.
    result = scope.assign(call)
    result.writable = x.writable or result.tensors[0].is_contiguous()
    if x.writable and scope.chance(0.3):
        scope.emit(f"{x}.copy_({result})")


def read_at_indices(scope: Scope) -> None:
    x = scope.pick(lambda v: v.rank)
    if scope.chance(0.6):
        scope.assign(f"{x}{_region(scope, x, tensors=True)}", source=x)
    else:
        dim = scope.dim(x)
        scope.assign(f"{x}.index_select({dim}, {_indices_along(scope, x, dim, repeated=True)[0]})")


def move_state(scope: Scope) -> None:
    """Swaps, delay lines and shifts, where the order of the write-backs matters."""
    first = scope.pick(lambda v: v.text.startswith("self."))
    twins = [
        v
        for v in scope.variables
        if v.writable and v.storage != first.storage and v.shape == first.shape
        if v.dtype == first.dtype
    ]
    if first.rank and scope.chance(0.25):
        newest = _apart(scope.like((1, *first.shape[1:]), first.dtype), first)
        if scope.chance(0.5):
            scope.emit(f"{first}.copy_(torch.cat([{first}[1:], {newest}]))")
        else:
            scope.emit(f"{first}[1:] = {first}[:-1].clone()")
            scope.emit(f"{first}[:1] = {newest}")
        return
    if twins and scope.chance(0.6):
        second = scope.one_of(*twins)
    else:
        second = scope.new_buffer(first.shape, first.dtype)
    if scope.chance(0.5):
        incoming = scope.assign(f"{first}.clone()")
        scope.clones.append(incoming)
    else:
        incoming = scope.operand(second)
    scope.emit(f"{first}.copy_({second})")
    scope.emit(f"{second}.copy_({_apart(incoming, second)})")


def write_ring(scope: Scope) -> None:
    """The index is itself state, and changes after it is used."""
    if scope.depth:
        raise Unfit
    x = _target(scope, indexed=True)
    dim = scope.dim(x, static=True)
    new = _apart(scope.like([*x.shape[:dim], 1, *x.shape[dim + 1 :]], x.dtype), x)
    name = scope.name("head")
    scope.add_member(name, f'self.register_buffer("{name}", torch.tensor([{x.shape[dim] - 1}]))')
    scope.emit(f"{x}.index_copy_({dim}, self.{name}, {new})")
    scope.emit(f"self.{name}.copy_((self.{name} + 1) % {x.shape[dim]})")
