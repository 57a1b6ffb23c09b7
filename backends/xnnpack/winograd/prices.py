"""What a run of float operators costs, in the unit of `Costs`.

An operator takes as long as its arithmetic or its traffic with main memory, whichever is slower.
On large images that traffic decides which scheme is best.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from unclone.backends.pte import xnnpack_operators as xnn
from unclone.backends.pte.xnnpack_operators import Operator, XnnTensor
from unclone.backends.xnnpack.costs import DEPTHWISE_TAPS, Costs


def price(operators: Sequence[Operator], weights: set[XnnTensor], costs: Costs) -> float:
    """Without the cost of starting them."""
    readers, total = xnn.readers_of(operators), 0.0
    # The live tensors and their bytes, from the one that has been unused for longest.
    live = {tensor: tensor.nbytes for tensor in operators[0].operands if tensor not in weights}
    for one in operators:
        if one.kind != xnn.RESHAPE or xnn.is_copy(one, readers):
            traffic = _traffic(one, weights, live, costs) * costs.uncached / 4
            total += max(_arithmetic(one, weights, costs) * _width(one) / 4, traffic)
        for tensor in one.tensors:
            live.pop(tensor, None)
            if tensor not in weights and readers[tensor][-1:] != [one]:
                live[tensor] = tensor.nbytes
    return total


def _width(operator: Operator) -> float:
    return operator.result.nbytes / math.prod(operator.result.dims)


def _packs(operator: Operator, weights: set[XnnTensor]) -> XnnTensor | None:
    """The operand that a product has to pack in each call."""
    right = operator.inputs.get("input2_id" if operator.kind == xnn.PRODUCT else "filter_id")
    return None if right in weights else right


def _taps(operator: Operator) -> int:
    return operator.settings.get("kernel_height", 1) * operator.settings.get("kernel_width", 1)


def _arithmetic(operator: Operator, weights: set[XnnTensor], costs: Costs) -> float:
    kind, dims = operator.kind, operator.result.dims
    if kind in (xnn.CONVOLUTION, xnn.DECONVOLUTION, xnn.LINEAR, xnn.PRODUCT):
        packed = _packs(operator, weights)
        packing = costs.packed_element * math.prod(packed.dims) if packed else 0
        return _multiplications(operator, costs) + packing
    if kind == xnn.DEPTHWISE:
        taps = min(most for most in DEPTHWISE_TAPS if most >= _taps(operator))
        return math.prod(dims) * (taps * costs.depthwise_tap + costs.run / dims[-1])
    if kind in (xnn.TRANSPOSE, xnn.RESHAPE):
        return costs.of_operators([operator], xnn.readers_of([])) - costs.operator
    return math.prod(dims) + costs.of_runs(kind, [tensor.dims for tensor in operator.tensors])


def _multiplications(operator: Operator, costs: Costs) -> float:
    kind, dims, taps = operator.kind, operator.result.dims, float(_taps(operator))
    batch = dims[0] if kind == xnn.PRODUCT else 1
    sizes = zip((math.prod(dims[:-1]) // batch, dims[-1]), costs.product_tile, strict=True)
    results = batch * math.prod(math.ceil(size / tile) * tile for size, tile in sizes)
    inputs = operator.inputs["input1_id"].dims[-1]
    if taps == 1:
        return results * (inputs / costs.products_per_copy + costs.product_result)
    # A tap's channels are read four at a time.
    tap = math.ceil(inputs / 4) * 4 / costs.products_per_copy * costs.convolution_slowdown
    if kind == xnn.DECONVOLUTION:
        phases = operator.settings["subsampling_height"] * operator.settings["subsampling_width"]
        taps *= (costs.lone_transposed_slowdown if dims[0] == 1 and phases > 1 else 1) / phases
    return results * (taps * (tap + costs.tap_of_an_output) + costs.product_result)


def _traffic(
    operator: Operator, weights: set[XnnTensor], live: dict[XnnTensor, int], costs: Costs
) -> float:
    """In bytes. The more has been used since a tensor was, the less of it is still in the cache."""

    def missing(used_since: int) -> float:
        return min(max(used_since / costs.cache - 0.5, 0), 1)

    written, packed = operator.result.nbytes, _packs(operator, weights)
    since, behind = {}, written
    for tensor in reversed(live):
        behind = since[tensor] = behind + live[tensor]
    # A slice, or a depthwise kernel with few taps, skips some of its input.
    most = written * _taps(operator) if operator.kind in (xnn.SLICE, xnn.DEPTHWISE) else math.inf
    reads = [
        min(tensor.nbytes, most) * (missing(since[tensor]) if tensor in since else 1)
        for tensor in operator.operands
    ]
    total = sum(reads) + written * missing(max(since.get(t, written) for t in operator.operands))
    return total + (2 * packed.nbytes * missing(2 * packed.nbytes) if packed else 0)
