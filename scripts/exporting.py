"""`torch.export` with the settings that let most models through, and its failures explained."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import re
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from unclone.fx_passes import exportable_libraries, recurrent_loops
from unclone.fx_passes.core import compat, programs, shapes, size_bounds
from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.wording import cause, innermost_line, package_of, short_source, source_text

# How many combinations of sizes are tried against what export has assumed.
_MOST_TRIED = 4096
_NOT_THE_USERS = ("<", os.path.dirname(os.__file__), __file__)
_OURS = re.compile(r"[/\\](fx_passes[/\\]substitutes|scripts[/\\](models|huggingface))[/\\]")


class ExportFailure(UncloneError):
    """`place` is empty, or starts with " at"."""

    def __init__(self, place: str, reason: str, remedy: str) -> None:
        super().__init__(f"torch.export failed{place}: {reason}. {remedy}")
        self.place, self.reason = place, reason


def export(
    module: nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
) -> ExportedProgram:
    """Export as the command does. Raises `UncloneError` with the line, the cause and a remedy."""
    is_recurrent = any(isinstance(layer, nn.RNNBase) for layer in module.modules())
    given = module, args, dict(kwargs or {})
    loops = recurrent_loops() if is_recurrent else contextlib.nullcontext()
    try:
        with torch.no_grad(), exportable_libraries(), loops:
            try:
                return torch.export.export(*given, dynamic_shapes=dynamic_shapes)
            except Exception as error:
                if not compat.is_about_declared_sizes(error):
                    raise
                return _with_guards(*given, dynamic_shapes)
    except UncloneError:
        raise
    except Exception as error:
        raise _explained(error) from error


def _with_guards(module: nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> ExportedProgram:
    """For a named `Dim`, export must prove all that it assumes, and often cannot though it is true.

    So it exports without the names, and we try the assumptions instead. The file checks them too.
    """
    declared = compat.declared_dims(module, args, kwargs, dynamic_shapes)
    unnamed = torch.export.ShapesCollection()
    for tensor, dims in declared:
        unnamed[tensor] = {at: _unnamed(dim) for at, dim in dims.items()}
    program = torch.export.export(module, args, kwargs, dynamic_shapes=unnamed)
    leaves = compat.pytree.tree_leaves((args, kwargs))
    fakes = {
        id(x): n.meta["val"] for x, n in zip(leaves, programs.user_inputs(program), strict=True)
    }
    every = [
        (dim, tensor.shape[at], fakes[id(tensor)].shape[at])
        for tensor, dims in declared
        for at, dim in dims.items()
    ]
    guards = compat.assumptions(program)
    for dim, example, traced in every:
        if compat.must_stay_dynamic(dim) and shapes.equal(traced, example):
            other = dict.fromkeys(compat.traced_as(traced), example + 1)
            broken = next((one for one in guards if one.is_broken_by(other)), None)
            raise _held(broken, f"the code works only for the example's dynamic size of {example}")
    named = [one for one in every if isinstance(one[0], Dim)]
    for sizes in _declared_sizes(named):
        own = [(compat.size_of(dim, sizes), traced) for dim, _, traced in named]
        values = {symbol: size for size, traced in own for symbol in compat.traced_as(traced)}
        broken = next((one for one in guards if one.is_broken_by(values)), None)
        if broken or any(isinstance(traced, int) and size != traced for size, traced in own):
            where = " and ".join(f"{name} is {size}" for name, size in sizes.items())
            raise _held(broken, f"the code does something else where {where} than for the example")
    return program


def _held(guard: compat.Assumption | None, reason: str) -> ExportFailure:
    return ExportFailure(
        _at(guard.source) if guard else "",
        reason,
        "Narrow that Dim, or make the code the same for all sizes: `int(size)`, `len(tensor)` and "
        "an `if` on a size each hold it to the example's. So does an example of 0 or 1.",
    )


def _unnamed(dim: Any) -> Any:
    if not isinstance(dim, Dim) and not compat.must_stay_dynamic(dim):
        return dim
    return Dim.AUTO(min=dim.min, max=dim.max if isinstance(dim.max, int) else None)


def _declared_sizes(named: list[tuple[Any, int, Any]]) -> Iterator[dict[str, int]]:
    """All combinations if they are few, and else some of each size's least and largest values."""
    ranges = {}
    for dim, example, _ in named:
        root = getattr(dim, "root", dim)
        most = root.max if isinstance(root.max, int) else example + 1
        ranges[root.__name__] = range(max(root.min, size_bounds.TRACED_LEAST), most + 1)
    each = max(int(_MOST_TRIED ** (1 / max(len(ranges), 1))) // 2, 1)
    are_few = math.prod(map(len, ranges.values())) <= _MOST_TRIED
    tried = [one if are_few else sorted({*one[:each], *one[-each:]}) for one in ranges.values()]
    return (dict(zip(ranges, sizes, strict=True)) for sizes in itertools.product(*tried))


def _explained(error: Exception) -> ExportFailure:
    place, text = place_of(error), str(error)
    if not isinstance(error, GuardOnDataDependentSymNode) and "data-dependent" not in text:
        remedy = "Change the model or its example inputs; --verbose shows torch's advice."
        return ExportFailure(place, cause(error).rstrip("."), remedy)
    if "extract specialized" in text:
        return ExportFailure(
            place,
            "it needs a plain Python number, but this one depends on data",
            "Write `x.shape[0]` for `len(x)`, leave out `int()` and `float()`, and use tensor "
            "operations or `torch.while_loop` in place of a Python loop.",
        )
    if _is_asked_by_an_operator(error):
        return ExportFailure(
            place,
            "PyTorch's operator there has to know more of a size that depends on data",
            "Mostly it asks whether the size is 0. Rule that out before that line, as with "
            "`torch._check(x.shape[0] > 0)`, or work on the whole tensor with a mask.",
        )
    return ExportFailure(
        place,
        "it branches on a value or a size that depends on data",
        "Compute both ways and choose with `torch.where`, or use `torch.cond`. A test for an empty "
        "selection can mostly be left out. If the answer is always the same, say so before that "
        "line with `torch._check`.",
    )


def _is_asked_by_an_operator(error: Exception) -> bool:
    """And not by an `if`, for which Python calls `__bool__`."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    ours = itertools.takewhile(lambda f: package_of(f.f_code.co_filename) == "torch", frames[::-1])
    calls = [f.f_locals.get("func") for f in ours if f.f_code.co_name == "__torch_function__"]
    return bool(calls) and getattr(calls[-1], "__name__", "") not in ("__bool__", "is_nonzero")


def place_of(error: Exception) -> str:
    """The user's innermost line that the error passed through, and a library's line behind that."""
    if isinstance(error, SyntaxError) and error.filename:
        return f" at {short_source(error.filename)}:{error.lineno}"

    def is_the_users(path: str) -> bool:
        return not (package_of(path) or path.startswith(_NOT_THE_USERS) or _OURS.search(path))

    own = innermost_line(error, is_the_users)
    inner = innermost_line(error, lambda p: is_the_users(p) or package_of(p) not in ("", "torch"))
    if own and inner != own:
        return f"{_at(own)}, in {_at(inner).removeprefix(' at ')}"
    return _at(inner)


def _at(source: str) -> str:
    code = source_text(source)
    return (f" at {short_source(source)}" if source else "") + (f" (`{code}`)" if code else "")
