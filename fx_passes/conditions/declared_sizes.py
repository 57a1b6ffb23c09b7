"""Keeps the range that the user declared for each dynamic size.

Tracing answers every question about a dynamic size from the example, and from then on assumes that
answer. Asked whether a batch of 5 is below 16, it cuts `Dim(max=128)` down to 15, and ExecuTorch
then plans memory for 15. It notes this in a shape environment that all copies of a program share.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from typing import Any, NamedTuple

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols

from unclone.fx_passes.conditions import layout_questions
from unclone.fx_passes.core import compat, programs, shapes
from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.core.size_bounds import TRACED_LEAST


class DeclaredSize(NamedTuple):
    # Such as "dimension 1 of 'tokens'".
    name: str
    symbol: sympy.Symbol
    least: Any
    most: Any
    # The most that memory is planned for: without a maximum, the example's size.
    planned: int


def _dispatch(
    mode: compat.FakeTensorMode, func: Any, types: Any, args: Any = (), kwargs: Any = None
) -> object:
    """Trace a convolution without asking which of PyTorch's own libraries would run it.

    That choice depends on the batch, and means nothing to ExecuTorch.
    """
    if func is torch.ops.aten.slice_copy.Tensor and free_unbacked_symbols(_sizes_among(args)):
        return _slice_copy(mode, *args, **(kwargs or {}))
    is_convolution = func is torch.ops.aten.convolution.default
    with compat.without_desktop_libraries() if is_convolution else contextlib.nullcontext():
        return compat.FakeTensorMode.dispatch(mode, func, types, args, kwargs or {})


def _sizes_among(operands: Any) -> list[Any]:
    return [one for one in operands if isinstance(one, (torch.Tensor, torch.SymInt))]


def _slice_copy(mode: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Torch can trace the view `x[:5]` of a size that depends on data, but not its copy."""
    with mode:
        view = torch.ops.aten.slice.Tensor(*args, **kwargs)
        pending, offset = mode.shape_env.pending_fresh_unbacked_symbols, view.storage_offset()
        pending[:] = [one for one in pending if one not in compat.symbols_in(offset)]
        return view.new_empty(view.shape)


def declared(program: ExportedProgram) -> list[DeclaredSize]:
    found: dict[sympy.Symbol, DeclaredSize] = {}
    for node in filter(shapes.is_tensor, programs.user_inputs(program)):
        for dim, size in enumerate(shapes.value(node).shape):
            for symbol in compat.symbols_in(size) & program.range_constraints.keys():
                bounds = program.range_constraints[symbol]
                name = f"dimension {dim} of {node.name!r}"
                least = max(bounds.lower, TRACED_LEAST)
                planned = shapes.upper_bound(size)
                found.setdefault(symbol, DeclaredSize(name, symbol, least, bounds.upper, planned))
    return list(found.values())


def independent_copy(program: ExportedProgram, gets_sizes: bool = False) -> ExportedProgram:
    """A copy that can be edited and traced without a change to `program`. Weights are shared.

    With `gets_sizes`, a trace may add sizes that depend on data to a program that has none.
    """
    duplicate = compat.copy_program(program)
    sizes = declared(program)
    has_tensors = any(map(shapes.is_tensor, programs.inputs(program)))
    # Sizes that depend on data have ranges too, and tracing leaves notes about them behind.
    reads_data = any(compat.NEW_SIZES in n.meta for n in programs.all_nodes(program.graph_module))
    if not sizes and not ((program.range_constraints or reads_data or gets_sizes) and has_tensors):
        return duplicate
    old_mode = _mode_of(program.graph_module)
    mode = compat.FakeTensorMode(
        allow_non_fake_inputs=old_mode.allow_non_fake_inputs,
        shape_env=_widened(old_mode.shape_env or ShapeEnv(), sizes),
        static_shapes=old_mode.static_shapes,
        export=True,
    )
    # Not a subclass, because control flow and delegates look a mode up by its exact type. The mode
    # stays with the program's values, so it also serves the traces of a user's own pipeline.
    vars(mode).update(dispatch=functools.partial(_dispatch, mode))
    moved: dict[int, Any] = {}

    def move(value: Any) -> Any:
        if id(value) not in moved:
            moved[id(value)] = compat.moved_to(mode, value)
        return moved[id(value)]

    for node in programs.all_nodes(duplicate.graph_module):
        node.meta.pop(compat.TENSOR_META, None)
        if (value := node.meta.get("val")) is not None:
            kinds = (torch.Tensor, *torch.types.py_sym_types)
            node.meta["val"] = compat.pytree.tree_map_only(kinds, move, value)
    return duplicate


def _mode_of(module: GraphModule) -> Any:
    inputs = module.graph.find_nodes(op="placeholder")
    return compat.fake_mode_of([node.meta.get("val") for node in inputs])


def _widened(shared: ShapeEnv, sizes: list[DeclaredSize]) -> ShapeEnv:
    """A copy of `shared` without the limits that convolutions set in an earlier, stock trace."""
    own = copy.copy(shared)
    tables = {k: copy.copy(v) for k, v in vars(own).items() if isinstance(v, (dict, list, set))}
    vars(own).update(tables, fake_tensor_cache={})
    own.deferred_runtime_asserts = {k: list(v) for k, v in own.deferred_runtime_asserts.items()}
    needless = [guard for guard in own.guards if compat.is_of_a_convolution(guard.sloc)]
    own.guards = [guard for guard in own.guards if guard not in needless]
    symbols = {symbol for guard in needless for symbol in guard.expr.free_symbols}
    own.axioms = {k: v for k, v in own.axioms.items() if symbols.isdisjoint(k.free_symbols)}
    for size in (size for size in sizes if size.symbol in symbols):
        bounds, causes = own.var_to_range[size.symbol], own.var_to_range_sloc[size.symbol]
        own.var_to_range[size.symbol] = type(bounds)(
            size.least if compat.is_of_a_convolution(causes.lower) else bounds.lower,
            size.most if compat.is_of_a_convolution(causes.upper) else bounds.upper,
        )
    own.var_to_range_sloc = {k: copy.copy(v) for k, v in own.var_to_range_sloc.items()}
    layout_questions.answer_in(own)
    return own


def refuse_narrowed(module: GraphModule, sizes: list[DeclaredSize]) -> None:
    """Raise if tracing has fixed one of the declared `sizes` in `module`, or lowered its maximum.

    A raised minimum is no loss, since a file holds only maxima. Tracing raises one harmlessly
    whenever it asks whether a size such as `n - 1` is 1.
    """
    for size in sizes:
        environment = _mode_of(module).shape_env
        bounds = environment.bound_sympy(environment.replace(size.symbol))
        if bounds.lower == bounds.upper and size.least < size.most:
            raise UncloneError(
                f"Tracing fixed the dynamic {size.name} at {bounds.upper}. Export again with an "
                "example in which that size equals no other size of the model."
            )
        if bounds.upper < size.most:
            raise UncloneError(
                f"Tracing assumed that {size.name} is at most {bounds.upper}, which is less than "
                "its Dim allows. Declare that maximum, or export again with a larger example."
            )
