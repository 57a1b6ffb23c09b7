"""Exports an edited module again, so that it takes the sizes that its program took."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from unclone.backends.runtime.samples import Variety, sample_inputs, size_ranges, user_inputs
from unclone.fx_passes.conditions import size_conditions
from unclone.fx_passes.core import compat
from unclone.fx_passes.core.compat import pytree
from unclone.fx_passes.core.errors import UncloneError, first_line

_NHWC = (0, 2, 3, 1)


def export_like(
    module: nn.Module,
    program: ExportedProgram,
    images: Mapping[int, Callable[[Tensor], Tensor]] | None = None,
) -> ExportedProgram:
    """`images` has the inputs that are NHWC now, by position, with what converts an example."""
    inputs = sample_inputs(program, 0, Variety(sizes=False, integers="kept"))
    sizes = [list(getattr(fake, "shape", ())) for fake in user_inputs(program)]
    for position, convert in (images or {}).items():
        inputs[position] = convert(inputs[position])
        sizes[position] = [sizes[position][dim] for dim in _NHWC]
    args, kwargs = pytree.tree_unflatten(inputs, program.call_spec.in_spec)
    ranges = size_ranges(program)
    named = {
        s: Dim(str(s), min=least, max=most)
        for s, (least, _, most) in ranges.items()
        if least < most
    }

    def by_name(size: sympy.Expr) -> Any:
        return (
            sympy.lambdify(list(named), size)(*named.values())
            if size.free_symbols <= named.keys()
            else None
        )

    def by_range(size: sympy.Expr) -> Any:
        least, most = (int(size.subs({s: r[end] for s, r in ranges.items()})) for end in (0, 2))
        return Dim.DYNAMIC(min=least, max=most) if least < most else None

    def export(declare: Callable[[sympy.Expr], Any]) -> ExportedProgram:
        declared = torch.export.ShapesCollection()
        for tensor, own in zip(inputs, sizes, strict=True):
            if dims := {d: declare(s.node.expr) for d, s in enumerate(own) if compat.symbols_in(s)}:
                declared[tensor] = dims
        with torch.no_grad():
            new = torch.export.export(module, args, kwargs, dynamic_shapes=declared or None)
        # The module has only the branches that the first export took, so its guards still hold.
        orders = dict.fromkeys(images or (), _NHWC)
        guards = size_conditions.beyond_declared(program)
        size_conditions.note(new, [size_conditions.permuted(guard, orders) for guard in guards])
        return new

    # Names keep sizes tied together, but export refuses them where the model assumes more of a
    # size than its range, as a program made with `Dim.DYNAMIC` may.
    with contextlib.suppress(Exception):
        return export(by_name)
    try:
        return export(by_range)
    except Exception as error:
        first = first_line(error)
        raise UncloneError(f"torch.export fails on the quantized model: {first}") from error
