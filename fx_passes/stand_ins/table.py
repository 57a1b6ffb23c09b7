"""The one table of operators that are written with others, and the search for where it applies."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from executorch.runtime import Runtime
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from unclone.fx_passes.control_flow import recurrence
from unclone.fx_passes.core import compat, facts, ops, origin, programs, shapes
from unclone.fx_passes.core.compat import pytree
from unclone.fx_passes.stand_ins import (
    accumulating,
    elementwise,
    fourier,
    layers,
    masks,
    ordering,
    pools,
    regions,
    suppression,
    windows,
)

aten = torch.ops.aten
Table = dict[Any, Callable[..., Any]]

# A function returns NotImplemented for arguments that it does not cover.
_OURS: dict[str, Callable[..., Any]] = {
    "sort.default": ordering.sort,
    "sort.stable": ordering.sort,
    "kthvalue.default": ordering.kthvalue,
    "median.default": ordering.median,
    "median.dim": ordering.median_along,
    "nanmedian.default": ordering.nanmedian,
    "nanmedian.dim": ordering.nanmedian_along,
    "searchsorted.Tensor": ordering.searchsorted,
    "searchsorted.Scalar": ordering.searchsorted,
    "unique_consecutive.default": ordering.unique_consecutive,
    "_unique2.default": ordering.unique,
    "cumprod.default": accumulating.cumprod,
    "cummax.default": accumulating.cummax,
    "logcumsumexp.default": accumulating.logcumsumexp,
    "scatter_reduce.two": accumulating.scatter_reduce,
    "scatter.reduce": accumulating.scatter_combining,
    "scatter.value_reduce": accumulating.scatter_combining,
    "index_reduce.default": accumulating.index_reduce,
    "_embedding_bag.default": accumulating.embedding_bag,
    "_embedding_bag_forward_only.default": accumulating.embedding_bag,
    "put.default": accumulating.put,
    "histc.default": accumulating.histc,
    "nonzero_static.default": accumulating.nonzero_static,
    "bincount.default": accumulating.bincount,
    "multinomial.default": accumulating.multinomial,
    "avg_pool3d.default": pools.avg_pool3d,
    "_adaptive_avg_pool3d.default": pools.adaptive_avg_pool3d,
    "max_pool3d.default": pools.max_pool3d,
    "max_pool3d_with_indices.default": pools.max_pool3d_with_indices,
    "adaptive_max_pool2d.default": pools.adaptive_max_pool,
    "adaptive_max_pool3d.default": pools.adaptive_max_pool,
    "unfold_backward.default": pools.unfold_backward,
    "signbit.default": elementwise.signbit,
    "copysign.Tensor": elementwise.copysign,
    "copysign.Scalar": elementwise.copysign,
    "fmax.default": elementwise.fmax,
    "fmin.default": elementwise.fmin,
    "round.decimals": elementwise.round_to_decimals,
    "exp2.default": elementwise.exp2,
    "erfc.default": elementwise.erfc,
    "hypot.default": elementwise.hypot,
    "angle.default": elementwise.angle,
    "addbmm.default": elementwise.addbmm,
    "bilinear.default": elementwise.bilinear,
    "rrelu.default": elementwise.rrelu,
    "rand_like.default": elementwise.rand_like,
    "randn_like.default": elementwise.randn_like,
    "randint.low": elementwise.randint,
    "randint.default": functools.partial(elementwise.randint, 0),
    "exponential.default": elementwise.exponential,
    "bernoulli.default": elementwise.bernoulli,
    "bernoulli.p": elementwise.bernoulli,
    "uniform.default": elementwise.uniform,
    "normal_functional.default": elementwise.normal_like,
    **{
        f"normal.{mean}_{std}": elementwise.normal
        for mean, std in itertools.product(("Tensor", "float"), repeat=2)
    },
    **{
        name: functools.partial(elementwise.shift, getattr(torch, f"bitwise_{way}_shift"))
        for way in ("left", "right")
        for name in (
            *(f"__{way[0]}shift__.{operand}" for operand in ("Scalar", "Tensor")),
            f"bitwise_{way}_shift.Scalar_Tensor",
        )
    },
    **{
        f"{name}_window.{overload}": getattr(windows, name)
        for name in ("hamming", "blackman", "bartlett", "kaiser")
        for overload in getattr(aten, f"{name}_window").overloads()
        if not overload.endswith("out")
    },
    "_grouped_mm.default": layers.grouped_mm,
}
# PyTorch has decompositions for these, which export does not apply by default.
_PYTORCHS = "addmv.default dist.default ldexp.Tensor".split()
# The operator has kernels, but not for these overloads.
_ODD_OVERLOADS = (
    aten.round.decimals,
    aten.scatter.reduce,
    aten.scatter.value_reduce,
    aten.bitwise_left_shift.Scalar_Tensor,
    aten.bitwise_right_shift.Scalar_Tensor,
)
# A rule or ExecuTorch may still replace these after decomposition.
_GONE_LATER = """_assert_async _assert_scalar _assert_tensor_metadata diagonal_scatter
    empty_permuted""".split()
_TORCHVISIONS: Table = {"deform_conv2d": layers.deform_conv2d}
# Each of these has a `while_loop`.
_LOOPING: Table = {"nms": suppression.nms, "roi_align": regions.roi_align}


@functools.cache
def _stand_ins() -> Table:
    named = {name: operator.attrgetter(name)(aten) for name in (*_OURS, *_PYTORCHS)}
    theirs = compat.get_decompositions([named[name] for name in _PYTORCHS])
    return {named[name]: function for name, function in _OURS.items()} | dict(theirs)


@functools.cache
def _defaults() -> Table:
    table = dict(torch.export.default_decompositions().materialize())
    return table | {aten.istft.default: functools.partial(fourier.istft, table[aten.istft.default])}


def _kernels() -> set[str]:
    names = Runtime.get().operator_registry.operator_names
    return {facts.kind_of(*name.partition(".")[::2]) for name in names}


def _kind(op: Any) -> str:
    return facts.kind_of(*op.name().partition(".")[::2])


def _has_complex(values: Any) -> bool:
    return any(torch.is_tensor(one) and one.is_complex() for one in pytree.tree_leaves(values))


@dataclass
class Needs:
    """What a program's operators turn into, as far as they lack kernels."""

    table: Table = field(default_factory=dict)
    # For each node: the operators without a kernel that are written with others, and those left.
    written: dict[Node, list[str]] = field(default_factory=dict)
    missing: dict[Node, list[str]] = field(default_factory=dict)


class _Probe(compat.TorchDispatchMode):
    """Decomposes one call as ExecuTorch would, and notes where that ends without a kernel."""

    def __init__(self, stand_ins: Table, kernels: Collection[str], table: Table) -> None:
        super().__init__()
        self._stand_ins, self._kernels, self._table = stand_ins, kernels, table
        self.written: list[str] = []
        self.missing: list[str] = []
        # How many calls had a stand-in or a complex number.
        self.finds = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, kind, finds = kwargs or {}, _kind(op), self.finds
        takes_complex = _has_complex([args, kwargs])
        if op in self._stand_ins and not takes_complex:
            self._table[op] = _for_reals(self._stand_ins[op])
            self.written.append(kind)
            self.finds += 1
            return op(*args, **kwargs)
        decompose = _defaults().get(op)
        if decompose and (kind not in self._kernels or takes_complex):
            with self:
                result = decompose(*args, **kwargs)
            if result is not NotImplemented:
                # Export keeps such an operator whole, which would hide what lies inside.
                if takes_complex and op not in self._table:
                    self._table[op] = functools.partial(_only_for_complex, decompose)
                elif self.finds > finds and not takes_complex:
                    self._table[op] = decompose
                return result
        result = op(*args, **kwargs)
        if takes_complex or _has_complex(result):
            self.finds += 1
        elif op.namespace == "aten" and not op.is_view and kind.rstrip("_") not in self._kernels:
            self.missing.append(kind)
        return result


def _only_for_complex(decompose: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return decompose(*args, **kwargs) if _has_complex([args, kwargs]) else NotImplemented


def _for_reals(function: Callable[..., Any]) -> Callable[..., Any]:
    def decompose(*args: Any, **kwargs: Any) -> Any:
        return NotImplemented if _has_complex([args, kwargs]) else function(*args, **kwargs)

    return decompose


def is_left_to_us(name: str) -> bool:
    """With an out variant of torchvision's operator, the user means to bring a kernel."""
    packet = getattr(torch.ops.torchvision, name, None)
    return packet is not None and not hasattr(packet, "out")


def needs_of(
    root: GraphModule,
    spared: Collection[str] = (),
    may_loop: bool = False,
    may_select: bool = False,
) -> Needs:
    """`spared` are the kinds of operator that a delegate takes as they are.

    With `may_select`, a stand-in may bring in a size that depends on data just to be faster.
    """
    stand_ins, kernels, needs = dict(_stand_ins()), _kernels() | set(spared), Needs()
    for name, function in (_TORCHVISIONS | (_LOOPING if may_loop else {})).items():
        if is_left_to_us(name):
            stand_ins[getattr(torch.ops.torchvision, name).default] = function
    if may_loop and is_left_to_us("nms"):
        stand_ins[suppression.operator()] = _LOOPING["nms"]
    if may_select:
        for op in (aten.sort.default, aten.sort.stable):
            stand_ins[op] = functools.partial(stand_ins[op], may_select=True)
    # A library that the user has loaded may bring a kernel.
    stand_ins = {
        op: one for op, one in stand_ins.items() if _kind(op) not in kernels or op in _ODD_OVERLOADS
    }
    probes: dict[str, _Probe] = {}
    for node in programs.all_nodes(root):
        if not isinstance(node.target, compat.OpOverload) or ops.kind(node) in spared:
            continue
        args, kwargs = map_arg((node.args, node.kwargs), lambda one: one.meta.get("val"))
        has_kernel = ops.kind(node).rstrip("_") in kernels and node.target not in stand_ins
        if has_kernel and not _has_complex([args, kwargs, node.meta.get("val")]):
            continue
        if (key := _signature(node.target, args, kwargs)) not in probes:
            probes[key] = _probed(_Probe(stand_ins, kernels, needs.table), node, args, kwargs)
        if probes[key].written:
            needs.written[node] = probes[key].written
        if probes[key].missing:
            needs.missing[node] = probes[key].missing
    has_finds = any(probe.finds for probe in probes.values())
    if has_finds or needs.table or needs.missing or _has_odd_update(root):
        # Stand-ins and pairs of reals may use a stand-in. An update becomes one only in tracing.
        needs.table = {op: _for_reals(one) for op, one in stand_ins.items()} | needs.table
    if may_select and any(map(masks.reads_by_a_long_mask, programs.all_nodes(root))):
        needs.table.setdefault(aten.index.Tensor, _for_reals(masks.index))
    return needs


def left_without_kernels(
    program: ExportedProgram, spared: Collection[str]
) -> tuple[ExportedProgram, list[Node]]:
    """A decomposed copy of the program, and those of its nodes that nothing can run.

    Before decomposition there is no telling: `dropout` has no kernel, and needs none.
    """
    needs = needs_of(program.graph_module, spared, may_loop=True)
    kept_whole = _kernels() | set(spared)
    defaults = {op: one for op, one in _defaults().items() if _kind(op) not in kept_whole}
    with torch.no_grad():
        decompositions = defaults | for_edge(program.graph_module, False) | needs.table
        program = program.run_decompositions(decompositions)
    origin.stamp(program.graph_module)
    missing = needs_of(program.graph_module, spared, may_loop=True).missing
    return program, [node for node in missing if ops.kind(node) not in _GONE_LATER]


def _has_odd_update(root: GraphModule) -> bool:
    updates = {f"{_kind(op)}_.{op.name().partition('.')[2]}" for op in _ODD_OVERLOADS}
    return any(getattr(node.target, "__name__", "") in updates for node in programs.all_nodes(root))


def _signature(op: Any, args: Any, kwargs: Any) -> str:
    """Calls that share it decompose alike, so a deep model costs no more than one layer."""
    described = pytree.tree_map_only(Tensor, lambda one: (one.dtype, one.dim()), (args, kwargs))
    return f"{op} {described}"


def _probed(probe: _Probe, node: Node, args: Any, kwargs: Any) -> _Probe:
    fakes = list(filter(torch.is_tensor, pytree.tree_leaves([args, kwargs, node.meta.get("val")])))
    # What cannot be decomposed here is left to ExecuTorch, which then says why.
    with contextlib.suppress(Exception), compat.probing(compat.fake_mode_of(fakes)), probe:
        node.target(*args, **kwargs)  # type: ignore[operator]
    return probe


def _var_mean(
    x: Tensor,
    dim: Sequence[int] | None = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
) -> tuple[Tensor, Tensor]:
    dims = list(dim or range(x.dim()))
    variance = aten.var.correction(x, dims, correction=correction, keepdim=keepdim)
    return variance, aten.mean.dim(x, dims, keepdim)


def for_edge(root: GraphModule, prefers_loops: bool) -> Table:
    """Operators that have kernels, but that ExecuTorch neither decomposes nor accepts."""
    nodes = list(programs.all_nodes(root))
    # An instance norm's schema hides that it updates its running statistics.
    to_decompose = {
        node.target
        for node in nodes
        if ops.kind(node) == "var_mean" or (ops.kind(node) == "instance_norm" and ops.written(node))
    }
    looping = {
        node.target: functools.partial(recurrence.layers, recurrence.CELLS[node.target])
        for node in nodes
        if node.target in recurrence.CELLS and (prefers_loops or _has_dynamic_length(node))
    }
    return {
        **{op: _defaults()[op] for op in to_decompose if op in _defaults()},
        **compat.get_decompositions([aten._native_batch_norm_legit_functional]),
        aten.var_mean.correction: _var_mean,
        **looping,
    }


def _has_dynamic_length(layer: Node) -> bool:
    steps = shapes.value(ops.first(layer)).shape[int(ops.arguments(layer)["batch_first"])]
    return not isinstance(steps, int)
