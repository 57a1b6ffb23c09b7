"""What the checker knows about kernels. One that is not named here may overlap nothing."""

from __future__ import annotations

import functools

from unclone.backends.pte.calls import POINT_AT as POINT_AT
from unclone.backends.pte.calls import STACK_INTO as STACK_INTO

VIEW = "aten::view_copy.out"
COPY = "aten::copy.out"
SELECT = "aten::select_copy.int_out"
SLICE = "aten::slice_copy.Tensor_out"
RESIZE = "aten::empty.out"
COPY_INTO = "aten::copy_"

# Kernels that compute the same function, apart from where the result goes.
SAME_FUNCTION = {COPY_INTO: COPY, POINT_AT: VIEW, "aten::index_put_": "aten::index_put.out"}


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These use only the shape of their first argument.
SHAPE_ONLY = names("sym_size sym_numel copy copy_ fill full_like")

# Element i of the result depends only on element i of each full-size argument, and both the
# portable and the optimized kernel load that element before they store it.
_ELEMENTWISE = names("""
    abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not
    bitwise_or bitwise_right_shift bitwise_xor ceil clamp cos cosh div elu eq erf exp expm1 floor
    floor_divide fmod ge gelu gt hardtanh isinf isnan le leaky_relu log log10 log1p log2
    logical_and logical_not logical_or logical_xor logit lt masked_fill maximum minimum mul ne neg
    pow reciprocal relu remainder round rsqrt rsub sigmoid sign sin sinh sqrt sub tan tanh trunc
    where _to_copy _to_dim_order_copy copy copy_
""")

# These finish reducing a row or group of their first argument before they store into it.
# _log_softmax does too, but its optimized kernel declares both pointers `restrict`.
_ROWWISE = names("""
    _softmax cumsum native_layer_norm native_group_norm _native_batch_norm_legit
    _native_batch_norm_legit_no_training
""")

# These copy their first argument to the result and then read only the others.
_SCATTERS = names("index_put scatter scatter_add select_scatter slice_scatter masked_scatter")


# The Cortex-M backend's kernels of which the same holds as of `_ELEMENTWISE`.
_CORTEX_M_ELEMENTWISE = names("quantized_add quantized_mul quantized_activation")

# How many of a Cortex-M kernel's last arguments are scratch. A file does not say.
_CORTEX_M_SCRATCH = {
    **dict.fromkeys(names("quantized_conv2d quantized_depthwise_conv2d quantized_avg_pool2d"), 1),
    "quantized_batch_matmul": 1,
    "quantized_transpose_conv2d": 2,
}


def _cortex_m_name(op: str) -> str:
    namespace, _, name = op.partition("::")
    return name.removesuffix(".out").removesuffix("_nhwc") if namespace == "cortex_m" else ""


def known_scratch(op: str, arguments: int) -> range:
    return range(arguments - _CORTEX_M_SCRATCH.get(_cortex_m_name(op), 0), arguments)


@functools.lru_cache(maxsize=1024)
def short_name(op: str) -> str:
    """The name that the tables use. A custom operator keeps its whole name, and so matches none."""
    namespace, _, name = op.partition("::")
    if namespace not in ("aten", "dim_order_ops") or name == "view_copy.dtype_out":
        return op
    return name.partition(".")[0]


def tolerates_overlap(op: str, position: int) -> bool:
    """Whether the kernel's first result may lie exactly on this argument."""
    name = short_name(op)
    if _cortex_m_name(op) in _CORTEX_M_ELEMENTWISE:
        return True
    return name in _ELEMENTWISE or (position == 0 and (name in _ROWWISE or name in _SCATTERS))


# A scan over a sequence of this shape stands for a loop that goes on until its last carry is true.
OPEN_LOOP_CLOCK = (1,) * 8 + (3,)
UNTIL_DONE = "until done"
