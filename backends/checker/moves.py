"""Operators that, for some shapes and layouts, only move runs of bytes.

Each mover gives the results' contents, or None when the call rearranges or converts its elements
and must count as a computation.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from unclone.backends.checker import sizes
from unclone.backends.checker.operators import names
from unclone.backends.checker.terms import (
    ITEM_SIZES,
    Content,
    Form,
    Operand,
    cut,
    join,
    layout_of,
    make_form,
)

_Mover = Callable[[Sequence[Any], Sequence[Form]], list[Content | None]]

_SAME_SHAPE = names("""
    clone _clone_dim_order _to_copy _to_dim_order_copy alias_copy detach_copy lift_fresh_copy
""")


def moved_contents(name: str, args: Sequence[Any], forms: Sequence[Form]) -> list[Content] | None:
    mover = _MOVERS.get(name)
    if mover is None:
        return None
    contents = [content for content in mover(args, forms) if content is not None]
    return contents if len(contents) == len(forms) else None


def resized_shape(name: str, args: Sequence[Any]) -> tuple[int, ...] | None:
    """The shape that a copy or view gives its result, for those that a plan adds of its own."""
    if name in _SAME_SHAPE or name == "copy":
        return args[0].form.shape
    if name == "view_copy":
        given = sizes.product(size for size in args[1] if size != -1)
        rest = sizes.exact_quotient(sizes.product(args[0].form.shape), given)
        return tuple(rest if size == -1 else size for size in args[1])
    return None


def _squeezed(form: Form) -> list[int]:
    return [size for size in form.shape if size != 1]


def _reshape(source: Operand, out: Form) -> Content | None:
    """The same elements in the same logical order."""
    content, form = source
    if (form.dtype, form.layout) != (out.dtype, out.layout):
        return None
    if form.layout and _squeezed(form) != _squeezed(out):
        return None
    if form.nbytes == out.nbytes:
        return content
    if out.dynamic and len(content) == 1:  # equal sizes can have unequal bounds
        term, start, _ = content[0]
        return ((term, start, start + out.nbytes),)
    return None


def _if_same_count(source: Operand, out: Form) -> Content | None:
    same = sizes.product(source.form.shape) == sizes.product(out.shape)
    return _reshape(source, out) if same else None


def _permute(source: Operand, dims: Sequence[int], out: Form) -> Content | None:
    form = source.form
    dims = [dim % len(form.shape) for dim in dims]
    dim_order = tuple(map(dims.index, form.dim_order))
    permuted = make_form(form.dtype, tuple(form.bounds[dim] for dim in dims), dim_order)
    shape = tuple(form.shape[dim] for dim in dims)
    return _reshape(Operand(source.content, permuted._replace(shape=shape)), out)


def _transpose(source: Operand, first: int, second: int, out: Form) -> Content | None:
    dims = list(range(len(out.shape)))
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return _permute(source, dims, out)


def _is_outermost(form: Form, dim: int) -> bool:
    return all(form.bounds[outer] == 1 for outer in form.dim_order[: form.dim_order.index(dim)])


def _window(source: Operand, dim: int, start: int | None, out: Form) -> Content | None:
    """As many consecutive steps along `dim` as fill `out`."""
    form = source.form
    if not out.nbytes:
        return ()
    if sizes.product(form.shape) == sizes.product(out.shape):
        return _reshape(source, out)
    dim, start = dim % len(form.shape), start or 0
    if not sizes.is_known(start) or out.shape != out.bounds or not _is_outermost(form, dim):
        return None
    if start < 0:
        if not sizes.is_known(form.shape[dim]):
            return None
        start = max(0, start + form.shape[dim])
    before, after = form.shape[:dim], form.shape[dim + 1 :]
    step = sizes.product(before + after) * ITEM_SIZES[form.dtype]
    if not step or not sizes.is_known(step) or start * step + out.nbytes > form.nbytes:
        return None
    part = make_form(form.dtype, (*before, out.nbytes // step, *after), form.dim_order)
    return _reshape(Operand(cut(source.content, start * step, out.nbytes), part), out)


def _slice(args: Sequence[Any], forms: Sequence[Form]) -> list[Content | None]:
    source, dim, start, _, step = args
    consecutive = step == 1 or forms[0].shape[dim] == 1
    return [_window(source, dim, start, forms[0]) if consecutive else None]


def _split(args: Sequence[Any], forms: Sequence[Form]) -> list[Content | None]:
    source, _, dim = args
    contents, start = [], 0
    for form in forms:
        contents.append(_window(source, dim, start, form))
        start += form.shape[dim]
    return contents


def _concatenate(parts: Sequence[Operand], dim: int, out: Form, stacks: bool) -> Content | None:
    parts = [part for part in parts if part.form.nbytes]
    if len(parts) == 1:
        return _reshape(parts[0], out)
    dim %= len(out.shape)
    if out.shape != out.bounds or not _is_outermost(out, dim):
        return None
    for _, form in parts:
        bounds = (*form.bounds[:dim], 1, *form.bounds[dim:]) if stacks else form.bounds
        fits = form.dtype == out.dtype and form.layout == layout_of(bounds, out.dim_order)
        if not fits or form.shape != form.bounds:
            return None
    if sum(part.form.nbytes for part in parts) != out.nbytes:
        return None
    return join(piece for part in parts for piece in part.content)


_MOVERS: dict[str, _Mover] = {
    **dict.fromkeys(
        _SAME_SHAPE | names("view_copy squeeze_copy unsqueeze_copy"),
        lambda args, forms: [_reshape(args[0], forms[0])],
    ),
    "expand_copy": lambda args, forms: [_if_same_count(args[0], forms[0])],
    "repeat": lambda args, forms: [_if_same_count(args[0], forms[0])],
    "copy": lambda args, forms: [_if_same_count(args[1], forms[0])],
    "permute_copy": lambda args, forms: [_permute(args[0], args[1], forms[0])],
    "transpose_copy": lambda args, forms: [_transpose(args[0], args[1], args[2], forms[0])],
    "t_copy": lambda args, forms: [_transpose(args[0], 0, -1, forms[0])],
    "select_copy": lambda args, forms: [_window(args[0], args[1], args[2], forms[0])],
    "narrow_copy": lambda args, forms: [_window(args[0], args[1], args[2], forms[0])],
    "slice_copy": _slice,
    "split_copy": _split,
    "split_with_sizes_copy": _split,
    "unbind_copy": lambda args, forms: [
        _window(args[0], args[1], index, form) for index, form in enumerate(forms)
    ],
    "cat": lambda args, forms: [_concatenate(args[0], args[1], forms[0], stacks=False)],
    "stack": lambda args, forms: [_concatenate(args[0], args[1], forms[0], stacks=True)],
}
