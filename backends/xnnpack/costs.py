"""The one model of XNNPACK's speed, which every rewrite for it asks whether it pays.

The unit is the time that a delegate takes to copy one float32 element. The figures are rounded from
`scripts/benchmarks/arm_forms.py constants`, for its model of a Cortex-A76. That model has one
thread, so `call` and `operator`, which are mostly the waking of threads, are from x86.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from unclone.backends.pte import xnnpack_operators as xnn
from unclone.backends.xnnpack.delegates.overlap import ELEMENTWISE

# These take their elements in any order.
POINTWISE = ELEMENTWISE | {xnn.CONVERT}
# XNNPACK has depthwise kernels for these numbers of taps, and rounds up to the next.
DEPTHWISE_TAPS = (3, 4, 9, 25)


@dataclass(frozen=True)
class Costs:
    # Starting a delegate call, an operator inside it, and a kernel on one run of adjacent elements.
    call: int = 20_000
    operator: int = 2_000
    run: int = 32
    # One more operator, against arithmetic that all threads share. Each of a phone's four waits
    # for the others, and fetches what they wrote. That takes over a microsecond.
    operator_on_all_threads: int = 32_000
    # An element of a transpose that moves the innermost dimension.
    transposed: int = 2
    # How many multiplications, or taps of a depthwise kernel, take as long as one copy or addition.
    products_per_copy: int = 4
    taps_per_sum: int = 8
    # What a float convolution spends on starting a tap, for each element of its result.
    tap_of_an_output: float = 0.3
    # How many times as long a float convolution's multiplication takes as a matrix product's.
    convolution_slowdown: float = 1
    # A float product's kernel fills this many rows and columns at a time. Storing a result costs
    # as much as some copies, and so does packing an element of a weight that is not stored.
    product_tile: tuple[int, int] = (6, 8)
    product_result: int = 2
    packed_element: int = 3
    # One tap of a small depthwise kernel.
    depthwise_tap: float = 0.7
    # A strided transposed convolution picks its kernel by the batch, and so for a single image
    # takes one pixel at a time.
    lone_transposed_slowdown: float = 2
    # The last cache in bytes, and what 4 bytes cost on their way to or from main memory.
    cache: int = 2 << 20
    uncached: int = 2
    # Whether float16 products are summed in float32. A direct convolution then rounds only once,
    # and any tiling would more than double its error.
    widens_half_sums: bool = False
    # An int8 kernel's step multiplies 4 input by 16 output channels. Each tap, and each set of 16
    # outputs, costs as much as some more steps.
    int8_step: int = 4
    steps_per_tap: int = 1
    steps_per_tile: int = 8
    # What a layer norm's form spends on an element beyond the portable kernel, and as much again
    # for its weight and bias.
    layer_norm_element: float = 0.5

    # What ExecuTorch's portable kernels spend beyond the delegate. A gather copies whole runs or
    # single elements. The layer norm is vectorized, and slow only in starting a row, or in float16.
    # A sample is one result of `grid_sample`.
    portable_run: int = 32
    portable_gather_by_runs: int = 2
    portable_gather_by_elements: int = 24
    portable_group_norm_element: int = 4
    portable_layer_norm_row: int = 512
    portable_half_element: int = 16
    portable_sample: int = 64

    def of_copy(self, elements: int, run: int) -> float:
        """One operator that copies `elements`, in runs of `run`."""
        return self.operator + elements * (1 + self.run / run)

    def of_convert(self, dims: Sequence[int]) -> float:
        return self.operator + math.prod(dims)

    def of_int8_pixel(self, taps: int, inputs: int, outputs: int) -> float:
        """One output pixel of a convolution."""
        steps = taps * (math.ceil(inputs / 4) + self.steps_per_tap) + self.steps_per_tile
        return steps * math.ceil(outputs / 16) * self.int8_step

    def of_operators(self, operators: Sequence[xnn.Operator], readers: xnn.Readers) -> float:
        """The part of these operators' time that depends on the layout of their data."""
        return sum(self.operator + self._of_operator(one, readers) for one in operators)

    def _of_operator(self, operator: xnn.Operator, readers: xnn.Readers) -> float:
        if operator.kind not in (xnn.TRANSPOSE, xnn.RESHAPE, "Copy"):
            return self.of_runs(operator.kind, [tensor.dims for tensor in operator.tensors])
        if not xnn.is_copy(operator, readers):
            return 0
        dims = operator.operands[0].dims
        old = [dim for dim, size in enumerate(dims) if size > 1]
        new = [dim for dim in operator.settings.get("perm", old) if dims[dim] > 1]
        kept = itertools.takewhile(
            lambda pair: pair[0] == pair[1], zip(old[::-1], new[::-1], strict=True)
        )
        run = math.prod(dims[dim] for dim, _ in kept)
        moved = operator.result.nbytes / 4
        return moved + math.prod(dims) * self.run / run if run > 1 else moved * self.transposed

    def of_runs(self, kind: str, shapes: Sequence[Sequence[int]]) -> float:
        """The cost of starting a kernel on each run of adjacent elements. The result's shape is
        last.
        """
        run, pattern = 1, None
        for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
            if max(sizes) == 1:
                continue
            own = [size == max(sizes) for size in sizes]
            if kind not in POINTWISE and not all(own):
                run *= min(sizes)
                break
            if pattern not in (None, own):
                break
            run, pattern = run * max(sizes), own
        return math.prod(shapes[-1]) * self.run / run


# With AVX2, the wheel's convolution kernel runs at half the rate of its matrix product.
X86 = Costs(convolution_slowdown=2, product_tile=(5, 16), cache=16 << 20, widens_half_sums=True)
