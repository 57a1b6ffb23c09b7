"""Computes with complex numbers as pairs of reals. The runtime has few kernels that take them.

Each operator becomes a Python function on pairs, which the next trace turns into real operators.
A value becomes complex again only where it is returned, or goes to an operator that is not ATen's.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_arg

from unclone.fx_passes.core import compat, facts, ops, origin, programs, shapes
from unclone.fx_passes.core.compat import ComplexTensor, pytree
from unclone.fx_passes.core.operator_refusal import without_kernel
from unclone.fx_passes.stand_ins import elementwise, fourier

# A graph with only these stays as it is. `repairs/complex_numbers.py` completes their kernels.
_HAVE_KERNELS = """add mul div abs _conj _to_copy _fft_r2c _fft_c2r view_as_real cat index_select
    view permute transpose slice select clone expand squeeze unsqueeze getitem""".split()
# Done to each part alone.
_LINEAR = {*"neg sum mean cumsum tril triu trace diag_embed unfold_backward".split()}
_LINEAR |= facts.kinds(lambda known: known.copy) - {"_to_copy", "full", "full_like", "fill"}
_LINEAR -= {"masked_fill", "index_fill", "constant_pad_nd", "where", "scatter"}
# The arguments that say where values go. Any other tensor holds values, integers too.
_POSITIONS = ("index", "indices", "mask", "repeats")


def _parts(value: Any) -> fourier.Parts:
    if isinstance(value, ComplexTensor):
        return value.re, value.im
    return fourier.as_parts(value) if value.is_complex() else (value, torch.zeros_like(value))


def _paired(value: Any) -> Any:
    is_plain = isinstance(value, Tensor) and not isinstance(value, ComplexTensor)
    return ComplexTensor(*_parts(value)) if is_plain and value.is_complex() else value


def _has_complex_number(node: Node) -> bool:
    return any(type(value) is complex for value in (*node.args, *node.kwargs.values()))


def _each_part(op: Any, *args: Any, **kwargs: Any) -> Any:
    names = [formal.name for formal in compat.schema_of(op).arguments]  # type: ignore[union-attr]

    def part(at: int) -> Any:
        def pick(name: str, given: Any) -> Any:
            if name in _POSITIONS:
                return given
            given = pytree.tree_map_only(Tensor, lambda x: _parts(x)[at], given)
            return pytree.tree_map_only(torch.dtype, torch.dtype.to_real, given)

        return op(*map(pick, names, args), **{name: pick(name, x) for name, x in kwargs.items()})

    return pytree.tree_map(ComplexTensor, part(0), part(1))


def _filled(op: Any, *args: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> Any:
    """`zeros`, `full` and their like, whose last argument is the number if they take one."""
    model = args[0] if isinstance(args[0], Tensor) else None
    real = (dtype or (model.dtype if model is not None else torch.complex64)).to_real()
    name, args = op.name(), (_parts(model)[0], *args[1:]) if model is not None else args
    if dtype and not dtype.is_complex:
        return op(*args, dtype=dtype, **kwargs)
    if "full" not in name and "scalar_tensor" not in name:
        made = op(*args, dtype=real, **kwargs)
        return ComplexTensor(made, torch.zeros_like(made))
    numbers = args[-1].real, args[-1].imag
    return ComplexTensor(*(op(*args[:-1], one, dtype=real, **kwargs) for one in numbers))


def _cast(x: Tensor, dtype: torch.dtype | None = None, **_: Any) -> Any:
    dtype, (real, imaginary) = dtype or x.dtype, _parts(x)
    if dtype == torch.bool:
        return (real != 0) | (imaginary != 0)
    if not dtype.is_complex:
        return real.to(dtype, copy=True)
    return ComplexTensor(real.to(dtype.to_real()), imaginary.to(dtype.to_real()))


def _conjugate(x: Tensor) -> Any:
    real, imaginary = _parts(x)
    return ComplexTensor(real, -imaginary)


def _quotient(dividend: Any, divisor: Any, **options: Any) -> Any:
    """Both are scaled by the divisor's larger part first, so that no square overflows."""
    if not (divisor.is_complex() if isinstance(divisor, Tensor) else type(divisor) is complex):
        return torch.div(dividend, divisor, **options)
    (a, b), (c, d) = (
        _parts(one) if isinstance(one, Tensor) else (one.real, one.imag)
        for one in (dividend, divisor)
    )
    if not isinstance(divisor, Tensor):
        c, d = a.new_full((), divisor.real), a.new_full((), divisor.imag)
    scale = c.abs().maximum(d.abs())
    c, d = ((part / scale).where(~part.isinf(), part.sign()) for part in (c, d))
    c, d = c.where(scale != 0, 1), d.where(scale != 0, 0)
    c, d = (part / (c * c + d * d) for part in (c, d))
    return ComplexTensor((a * c + b * d) / scale, (b * c - a * d) / scale)


def _tanh(z: Tensor) -> Any:
    """With `exp(-2 |x|)`, which cannot overflow."""
    x, y = _parts(z)
    less = (x.abs() * -2).expm1()
    decay = (x.abs() * -2).exp()
    divisor = less * less + 4 * decay * y.cos() * y.cos()
    return ComplexTensor(
        -less * (1 + decay) * x.sign() / divisor, 2 * decay * (2 * y).sin() / divisor
    )


def _tan(z: Tensor) -> Any:
    turned = _tanh(ComplexTensor(*_parts(z)[::-1]))
    return ComplexTensor(turned.im, turned.re)


def _sigmoid(z: Tensor) -> Any:
    """`1 / (1 + exp(-z))` on the right, and `exp(z) / (1 + exp(z))` on the left."""
    x, y = _parts(z)
    size, angle = (-x.abs()).exp(), y.where(x < 0, -y)
    real, imaginary = size * angle.cos(), size * angle.sin()
    dividend = ComplexTensor(real.where(x < 0, 1), imaginary.where(x < 0, 0))
    return _quotient(dividend, ComplexTensor(1 + real, imaginary))


_OURS: dict[str, Callable[..., Any]] = {
    "div": _quotient,
    "reciprocal": lambda z: _quotient(1, z),
    "tanh": _tanh,
    "tan": _tan,
    "sigmoid": _sigmoid,
    "complex": lambda real, imaginary: ComplexTensor(*torch.broadcast_tensors(real, imaginary)),
    "polar": lambda size, angle: ComplexTensor(size * angle.cos(), size * angle.sin()),
    "angle": lambda x: torch.atan2(*_parts(x)[::-1]),
    "abs": lambda x: elementwise.hypot(*_parts(x)),
    "_to_copy": _cast,
    **dict.fromkeys(("_conj", "_conj_copy", "_conj_physical", "conj_physical"), _conjugate),
    **dict.fromkeys(("view_as_real", "view_as_real_copy"), lambda x: torch.stack(_parts(x), -1)),
    **dict.fromkeys(
        ("view_as_complex", "view_as_complex_copy"), lambda x: ComplexTensor(*x.unbind(-1))
    ),
    "_fft_r2c": lambda *args: ComplexTensor(*fourier.of_real(*args)),
    "_fft_c2c": lambda x, *args: ComplexTensor(*fourier.of_complex(_parts(x), *args)),
    "_fft_c2r": lambda x, *args: fourier.to_real(_parts(x), *args),
}
_FILLS = "zeros ones full empty zeros_like ones_like full_like empty_like scalar_tensor".split()


def _on_pairs(node: Node) -> Callable[..., Any]:
    kind, op = ops.kind(node), node.target
    function: Any = op
    if kind in _OURS:
        function = _OURS[kind]
    elif kind in _FILLS or kind in _LINEAR:
        function = functools.partial(_filled if kind in _FILLS else _each_part, op)
    old, has_complex_number = node.meta["val"], _has_complex_number(node)

    def as_pair(tensor: Tensor) -> Tensor:
        is_arithmetic = kind in ops.ELEMENTWISE and kind not in ("where", "masked_fill")
        if is_arithmetic and old.is_complex() and not tensor.is_complex():
            tensor = tensor.to(old.dtype.to_real())
        return ComplexTensor(*_parts(tensor)) if tensor.is_floating_point() else tensor

    def on_pairs(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = pytree.tree_map(_paired, (args, kwargs))
        if has_complex_number and kind not in _FILLS:
            # Otherwise `real * 1j` would involve no pair.
            args, kwargs = pytree.tree_map_only(Tensor, as_pair, (args, kwargs))
        result = function(*args, **kwargs)
        # A later view counts on the layout that the operator gave.
        is_real = isinstance(result, Tensor) and not result.is_complex()
        return _laid_out_like(result, old) if is_real else result

    return on_pairs


def _laid_out_like(tensor: Tensor, model: Any) -> Tensor:
    order = shapes.dim_order(model)
    back = [order.index(dim) for dim in range(len(order))]
    return tensor.to(model.dtype).permute(order).contiguous().permute(back)


def _joined(value: Any) -> Any:
    return fourier.as_complex(value.re, value.im) if isinstance(value, ComplexTensor) else value


def _is_complex(node: Node) -> bool:
    values = pytree.tree_leaves(node.meta.get("val"))
    return any(isinstance(value, Tensor) and value.is_complex() for value in values)


def _has_kernel(node: Node) -> bool:
    if ops.kind(node) == "_fft_r2c":
        signal, dims, _, onesided = ops.arguments(node).values()
        return onesided or (len(dims) == 1 and shapes.is_static(shapes.value(signal)))
    return ops.kind(node) in _HAVE_KERNELS and not _has_complex_number(node)


def _works_on_pairs(node: Node) -> bool:
    """Whether PyTorch can compute it on pairs, where we do not."""
    if ops.kind(node) in (*_OURS, *_FILLS, *_LINEAR):
        return True
    args, kwargs = map_arg((node.args, node.kwargs), lambda one: one.meta.get("val"))
    try:
        with compat.probing(compat.fake_mode_of(shapes.results(node))):
            _on_pairs(node)(*args, **kwargs)
    except (TypeError, NotImplementedError):
        return False
    return True


def make_pairs(program: ExportedProgram) -> list[tuple[Node, str]]:
    """Edit a functional program, which must then be traced. Returns the nodes without a kernel."""
    lacking, beyond = [], dict[Node, str]()
    for module in programs.graph_modules(program.graph_module):
        touching = [
            node
            for node in module.graph.nodes
            if getattr(node.target, "namespace", None) == "aten"
            if any(map(_is_complex, (node, *node.all_input_nodes)))
        ]
        own = [n for n in touching if n.users and not _has_kernel(n) and shapes.results(n)]
        beyond |= {node: origin.describe(node) for node in own if not _works_on_pairs(node)}
        lacking += [(node, ops.name(node)) for node in own]
        if not own:
            continue
        paired = set(touching)
        paired |= {u for node in paired for u in node.users if u.target is operator.getitem}
        for node in sorted(paired):
            if node.target is not operator.getitem:
                node.target = _on_pairs(node)
            if _is_complex(node) and (others := [u for u in node.users if u not in paired]):
                with module.graph.inserting_after(node):
                    joined = module.graph.call_function(_joined, (node,))
                joined.meta.update(node.meta)
                for user in others:
                    user.replace_input_with(node, joined)
    if beyond:
        named = (f"{description}, on complex numbers" for description in beyond.values())
        raise without_kernel(named, "Write it for the real and the imaginary part.", beyond)
    if lacking:
        programs.sync_outputs(program)
    return lacking
