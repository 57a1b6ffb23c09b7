"""How each of ExecuTorch's own kernels yields a part of its result. No other is cut."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.fx import Node

from unclone.backends.memory import outgraph
from unclone.backends.memory.tiling.reach import Band, Border, Cut, Reach, Slot, Window
from unclone.fx_passes.core import facts, ops, shapes
from unclone.fx_passes.core.facts import Copy

Rule = Callable[["Operation", int], Cut | None]
# In floats: no optimized kernel works on wider vectors.
_WIDEST_VECTOR = 16


class Operation:
    """An instruction, as the rules see it."""

    def __init__(self, node: Node) -> None:
        self.node, self.kind, self.args = node, ops.kind(node), ops.arguments(node)
        self.shape = list(outgraph.fakes(node)[0].shape)
        self.first: Slot = (next(iter(self.args)), None)

    def tensors(self) -> Iterator[tuple[Slot, Node]]:
        outs = outgraph.out_names(self.node)
        for name, given in self.args.items():
            items = enumerate(given) if isinstance(given, (list, tuple)) else [(None, given)]
            for index, item in items:
                if name not in outs and isinstance(item, Node) and not outgraph.is_alloc(item):
                    yield (name, index), item

    def shape_of(self, name: str | None = None) -> list[int]:
        return list(shapes.value(self.args[name or self.first[0]]).shape)

    def along(self, axis: int, *vectors: str) -> Cut:
        """The first operand is cut along `axis`, and so are the named vectors."""
        return Cut({self.first: Reach(axis), **self.by_rows(*vectors)})

    def by_rows(self, *names: str) -> dict[Slot, Reach]:
        return {(name, None): Reach(0) for name in names if self.args[name] is not None}

    def per_axis(self, name: str, count: int) -> list[int]:
        given = list(self.args[name] or self.args["kernel_size"])
        return given * (count // len(given))


def elementwise(call: Operation, axis: int) -> Cut | None:
    reaches = {}
    for slot, operand in call.tensors():
        shape = shapes.value(operand).shape
        own = axis - len(call.shape) + len(shape)
        if own >= 0 and shape[own] > 1:
            reaches[slot] = Reach(own)
    return Cut(reaches) if reaches else None


def first_only(call: Operation, axis: int) -> Cut:
    return call.along(axis)


def across_dim(call: Operation, axis: int) -> Cut | None:
    """For an operator that works along its `dim`, and keeps the rank."""
    if axis == call.args["dim"] % len(call.shape):
        return None
    return Cut({slot: Reach(axis) for slot, _ in call.tensors()})


def _cat(call: Operation, axis: int) -> Cut | None:
    has_empty = any(not shapes.value(operand).numel() for _, operand in call.tensors())
    return None if has_empty else across_dim(call, axis)


def _select(call: Operation, axis: int) -> Cut:
    return call.along(axis + (axis >= call.args["dim"] % (len(call.shape) + 1)))


def _reshape(call: Operation, axis: int) -> Cut | None:
    source, count, leading = call.shape_of(), call.shape[axis], math.prod(call.shape[:axis])
    for dim, size in enumerate(source):
        if size > 1 and math.prod(source[:dim]) == leading:
            if size % count and count % size:
                return None
            reach = Reach(dim, max(size // count, 1), max(count // size, 1))
            return Cut({call.first: reach}, _sized if call.kind == "view" else lambda band: {})
    return None


def _sized(band: Band) -> dict[str, Any]:
    return {"size": band.shape}


def _squeeze(call: Operation, axis: int) -> Cut | None:
    """It must not take a band of one row for a dimension to drop."""
    cut, rank = _reshape(call, axis), len(call.shape_of())
    dims = call.args["dim"] if isinstance(call.args["dim"], (list, tuple)) else [call.args["dim"]]
    return cut if cut and cut.leading.axis not in [dim % rank for dim in dims] else None


def _expand(call: Operation, axis: int) -> Cut | None:
    cut = elementwise(call, axis)
    return cut and Cut(cut.reaches, _sized)


def _permute(call: Operation, axis: int) -> Cut:
    return call.along(ops.permutation(call.node)[axis])


def _reduced_dims(call: Operation) -> list[int]:
    rank, given = len(call.shape_of()), call.args.get("dim")
    dims = [given] if isinstance(given, int) else given or range(rank)
    return [dim % rank for dim in dims]


def _reduction(call: Operation, axis: int) -> Cut | None:
    reduced = _reduced_dims(call)
    kept = [dim for dim in range(len(call.shape_of())) if dim not in reduced]
    return call.along(axis if call.args["keepdim"] else kept[axis])


def _batch_norm(call: Operation, axis: int) -> Cut:
    statistics = ("weight", "bias", "running_mean", "running_var")
    return call.along(axis, *(statistics if axis == 1 else ()))


def _layer_norm(call: Operation, axis: int) -> Cut | None:
    return call.along(axis) if axis < len(call.shape) - len(call.args["normalized_shape"]) else None


def _per_channel(call: Operation, axis: int) -> Cut | None:
    if outgraph.label(call.node) != list(range(len(call.shape))):
        return None
    is_channel = axis == call.args["axis"] % len(call.shape)
    return call.along(axis, *(("scales", "zero_points") if is_channel else ()))


def _product(call: Operation, axis: int) -> Cut | None:
    if call.kind == "bmm" and axis == 0:
        return Cut({call.first: Reach(0), ("mat2", None): Reach(0)})
    if axis == len(call.shape) - 1:
        return None
    if call.kind != "addmm":
        return call.along(axis)
    has_rows = len(call.shape_of()) == 2 and call.shape_of()[0] > 1
    return Cut({("mat1", None): Reach(0), **({call.first: Reach(0)} if has_rows else {})})


def _embedding(call: Operation, axis: int) -> Cut | None:
    return Cut({("indices", None): Reach(axis)}) if axis < len(call.shape) - 1 else None


def windowed(call: Operation, axis: int, kernel: Sequence[int], position: int) -> Cut | None:
    """`position` is the axis's among those that `kernel` spans."""
    count = len(kernel)
    stride, padding = call.per_axis("stride", count), call.per_axis("padding", count)
    dilation = call.per_axis("dilation", count)[position] if "dilation" in call.args else 1
    window = Window(
        axis,
        stride[position],
        size=call.shape_of()[axis],
        extent=dilation * (kernel[position] - 1) + 1,
        padding=padding[position],
        ceil_mode=bool(call.args.get("ceil_mode")),
    )
    if window.padding >= window.extent:
        return None
    inner = [*padding[:position], 0, *padding[position + 1 :]]
    return Cut({call.first: window}, lambda band: {} if band.is_padded else {"padding": inner})


def _convolution(call: Operation, axis: int) -> Cut | None:
    kernel, groups = call.shape_of("weight")[2:], call.args["groups"]
    if axis == 0:
        return call.along(0)
    if call.args["transposed"]:
        return _spreading(call, axis, kernel) if axis > 1 else None
    if axis > 1:
        return windowed(call, axis, kernel, axis - 2)
    filters = call.by_rows("weight", "bias")
    if outgraph.label(call.args["weight"])[0] != 0:
        return None
    if groups == 1:
        return Cut(filters)
    made = call.shape[1] // groups
    inputs = Reach(1, call.shape_of()[1] // groups, made)
    return Cut({call.first: inputs, **filters}, lambda band: {"groups": band.shape[1] // made})


def _spreading(call: Operation, axis: int, kernel: list[int]) -> Cut | None:
    """A transposed convolution whose windows do not overlap."""
    stride, padding, dilation, extra = (
        call.per_axis(name, len(kernel))[axis - 2] if call.args[name] else 0
        for name in ("stride", "padding", "dilation", "output_padding")
    )
    is_apart = (stride, padding, dilation, extra) == (kernel[axis - 2], 0, 1, 0)
    return Cut({call.first: Reach(axis, 1, stride)}) if is_apart else None


def _pool(call: Operation, axis: int) -> Cut | None:
    position = axis - len(call.shape) + 2
    if position < 0:
        return call.along(axis)
    return windowed(call, axis, call.per_axis("kernel_size", 2), position)


def _by_plane(call: Operation, axis: int) -> Cut | None:
    return call.along(axis) if axis < len(call.shape) - 2 else None


def _nearest(call: Operation, axis: int) -> Cut | None:
    if axis < 2:
        return call.along(axis)
    scales = [new / old for new, old in zip(call.shape[2:], call.shape_of()[2:], strict=True)]
    # With any other scale, rounding could pick another row in a band than in the whole.
    is_exact = all(scale >= 1 and math.log2(scale).is_integer() for scale in scales)
    if not is_exact or list(call.args.get("scale_factors", ()) or scales) != scales:
        return None
    if "scale_factors" not in call.args:
        return None
    return Cut(
        {call.first: Reach(axis, 1, int(scales[axis - 2]))},
        lambda band: {"output_size": band.shape[2:], "scale_factors": None},
    )


def _pad(call: Operation, axis: int) -> Cut | None:
    name = "pad" if "pad" in call.args else "padding"
    amounts, at = list(call.args[name]), 2 * (len(call.shape) - 1 - axis)
    before, after = amounts[at : at + 2] or (0, 0)
    inner = {name: [*amounts[:at], 0, 0, *amounts[at + 2 :]]}
    return bordered(call, axis, before, after, inner)


def bordered(
    call: Operation, axis: int, before: int, after: int, inner: dict[str, Any]
) -> Cut | None:
    """`inner` are the arguments for a band that touches neither border."""
    if min(before, after) < 0:
        return None
    if not before and not after:
        return call.along(axis)
    border = Border(axis, size=call.shape_of()[axis], before=before, after=after)
    return Cut({call.first: border}, lambda band: {} if band.is_padded else inner)


def _each(kinds: str, rule: Rule, namespace: str = "") -> dict[str, Rule]:
    return {namespace + kind: rule for kind in kinds.split()}


_REDUCTIONS = "mean sum amax amin var"
RULES: dict[str, Rule] = {
    **dict.fromkeys(ops.ELEMENTWISE, elementwise),
    **_each("clone _to_copy full_like", first_only),
    **_each("quantize_per_tensor dequantize_per_tensor", first_only, "quantized_decomposed::"),
    **_each("quantize_per_channel dequantize_per_channel", _per_channel, "quantized_decomposed::"),
    **_each("_softmax _log_softmax cumsum slice split split_with_sizes", across_dim),
    **_each("view unsqueeze", _reshape),
    **_each("permute transpose t", _permute),
    **_each("mm addmm bmm linear", _product),
    **_each(f"{_REDUCTIONS} any argmax argmin", _reduction),
    **_each("max_pool2d_with_indices avg_pool2d", _pool),
    **_each("_adaptive_avg_pool2d upsample_bilinear2d", _by_plane),
    **dict.fromkeys(facts.copying(Copy.PAD), _pad),
    "cat": _cat,
    "select": _select,
    "squeeze": _squeeze,
    "expand": _expand,
    "embedding": _embedding,
    "convolution": _convolution,
    "upsample_nearest2d": _nearest,
    "native_layer_norm": _layer_norm,
    "_native_batch_norm_legit_no_training": _batch_norm,
}


def may_round_differently(call: Operation, axis: int) -> bool:
    """Whether an optimized kernel picks its arithmetic by sizes that this cut changes."""
    if call.kind in ("mm", "bmm", "linear"):
        return call.kind != "bmm" or axis != 0
    if call.kind in ("gelu", "elu", "cortex_m::quantize_per_tensor"):
        # Elements beyond the last whole vector go through scalar code.
        return bool(math.prod(call.shape) // call.shape[axis] % _WIDEST_VECTOR)
    if call.kind == "div":
        # A divisor of one element becomes a factor.
        divisor = call.args["other"]
        return isinstance(divisor, Node) and shapes.value(divisor).numel() == call.shape[axis]
    if call.kind in (*_REDUCTIONS.split(), "_softmax", "_log_softmax"):
        cut = RULES[call.kind](call, axis)
        return cut is None or min(_reduced_dims(call)) < cut.leading.axis
    return False
