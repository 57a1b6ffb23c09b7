"""One record of facts for each operator. It imports no torch, so `inspect` can use it too.

Records are keyed by *kind*: an operator's name, the same in its ATen, Edge and out-variant forms.
An operator that is not listed is no copy, never runs in place, and mixes all its axes. The checker
has a table of its own, so that a mistake here does not go unnoticed there.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any


class Copy(enum.Enum):
    """How an operator that computes nothing arranges its data."""

    SAME_SHAPE = enum.auto()  # Perhaps in another dtype or layout.
    RESHAPE = enum.auto()  # The same elements in the same order.
    PERMUTE = enum.auto()
    REARRANGE = enum.auto()
    PART = enum.auto()
    SPLIT = enum.auto()
    JOIN = enum.auto()
    REPEAT = enum.auto()
    FILL = enum.auto()
    PAD = enum.auto()
    PICK = enum.auto()  # By values that are known only at run time.
    SCATTER_AT_VIEW = enum.auto()
    SCATTER_AT_INDEX = enum.auto()
    SCATTER_OTHER = enum.auto()


class InPlace(enum.Enum):
    """The operands on which the first result of ExecuTorch's own kernels may lie."""

    NONE = enum.auto()
    FIRST = enum.auto()
    ANY = enum.auto()


class Axes(enum.Enum):
    """Which axis of an operand feeds each axis of the result. `axes.feeding` works it out."""

    SAME = enum.auto()  # The first operand has the result's axes.
    BROADCAST = enum.auto()  # All operands, lined up at their last axes.
    EXPAND = enum.auto()
    ALONG_DIM = enum.auto()  # As SAME, but for the axis `dim`.
    JOIN = enum.auto()
    INDEX = enum.auto()
    SELECT = enum.auto()
    PERMUTE = enum.auto()
    RESHAPE = enum.auto()
    REDUCTION = enum.auto()
    PRODUCT = enum.auto()
    LAYER_NORM = enum.auto()
    BATCH_NORM = enum.auto()
    PLANES = enum.auto()  # As SAME, but for the last two axes.
    EMBEDDING = enum.auto()


@dataclass(frozen=True)
class Facts:
    copy: Copy | None = None
    in_place: InPlace = InPlace.NONE
    axes: Axes | None = None
    # ATen computes each element of the result from the same position of the operands alone.
    elementwise: bool = False
    # It is elementwise, and its kernel takes any operand in a smaller shape that broadcasts.
    broadcasts: bool = False
    # In ATen its result may alias its operands, though its schema does not say so.
    hides_alias: bool = False
    # In ATen it is a view whose elements `regions.Region` can follow.
    is_strided_view: bool = False
    # Its kernel is right when its first operand and its results are all channels-last.
    follows_layout: bool = False
    # An instruction that reads no element, so that no layout matters to it.
    reads_no_data: bool = False
    has_bodies: bool = False
    # Its kernel fails the call on some integers after its first operand: an index, or a divisor.
    checks_integers: bool = False

    @property
    def is_scatter(self) -> bool:
        return self.copy in (Copy.SCATTER_AT_VIEW, Copy.SCATTER_AT_INDEX, Copy.SCATTER_OTHER)


_PLAIN = Facts()
_TABLE: dict[str, Facts] = {}


def _declare(kinds: str, **facts: Any) -> None:
    for kind in kinds.split():
        _TABLE[kind] = replace(_TABLE.get(kind, _PLAIN), **facts)


_ELEMENTWISE = {"elementwise": True, "axes": Axes.BROADCAST}
_declare("clone _to_copy copy_", copy=Copy.SAME_SHAPE)
_declare("copy", copy=Copy.SAME_SHAPE, in_place=InPlace.FIRST)
_declare("view", copy=Copy.RESHAPE, axes=Axes.RESHAPE, is_strided_view=True, hides_alias=True)
_declare(
    "squeeze unsqueeze alias detach", copy=Copy.RESHAPE, axes=Axes.RESHAPE, is_strided_view=True
)
_declare("permute transpose t", copy=Copy.PERMUTE, axes=Axes.PERMUTE, is_strided_view=True)
_declare("roll flip unfold as_strided", copy=Copy.REARRANGE)
_declare("select slice diagonal", copy=Copy.PART, is_strided_view=True)
_declare("narrow", copy=Copy.PART)
_declare("split split_with_sizes unbind", copy=Copy.SPLIT)
_declare("cat stack", copy=Copy.JOIN)
_declare("expand", copy=Copy.REPEAT, axes=Axes.EXPAND, is_strided_view=True)
_declare("repeat repeat_interleave", copy=Copy.REPEAT)
_declare("full", copy=Copy.FILL)
_declare("full_like fill", copy=Copy.FILL, in_place=InPlace.FIRST)
_declare(
    """constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
    replication_pad2d replication_pad3d""",
    copy=Copy.PAD,
)
_declare("index index_select gather index_put_ et_copy_index", copy=Copy.PICK)
_declare("where", copy=Copy.PICK, in_place=InPlace.ANY, broadcasts=True, **_ELEMENTWISE)
_declare("masked_fill", copy=Copy.PICK, in_place=InPlace.ANY, **_ELEMENTWISE)
_declare(
    "select_scatter slice_scatter diagonal_scatter",
    copy=Copy.SCATTER_AT_VIEW,
    in_place=InPlace.FIRST,
)
_declare(
    "index_put index_copy index_add index_fill", copy=Copy.SCATTER_AT_INDEX, in_place=InPlace.FIRST
)
_declare("scatter scatter_add masked_scatter", copy=Copy.SCATTER_OTHER, in_place=InPlace.FIRST)
_declare(
    """add sub mul div pow atan2 maximum minimum fmod remainder floor_divide eq ne lt le gt ge
    logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor""",
    in_place=InPlace.ANY,
    broadcasts=True,
    **_ELEMENTWISE,
)
_declare(
    """abs acos acosh asin asinh atan atanh bitwise_not bitwise_left_shift bitwise_right_shift ceil
    clamp cos cosh elu erf exp expm1 floor gelu hardtanh isinf isnan leaky_relu log log10 log1p log2
    logical_not logit neg reciprocal relu round rsqrt rsub sigmoid sign sin sinh sqrt tan tanh
    trunc""",
    in_place=InPlace.ANY,
    **_ELEMENTWISE,
)
# These have no portable kernel. They are decomposed, unless a delegate takes them whole.
_declare("silu mish hardswish relu6", **_ELEMENTWISE)
_declare("clone _to_copy to", axes=Axes.SAME)
_declare("softmax _softmax log_softmax _log_softmax cumsum", axes=Axes.ALONG_DIM)
_declare("slice split split_with_sizes", axes=Axes.ALONG_DIM)
_declare("cat", axes=Axes.JOIN)
_declare("index_select", axes=Axes.INDEX)
_declare("select", axes=Axes.SELECT)
_declare("mean sum amax amin var any argmax argmin", axes=Axes.REDUCTION)
_declare("linear matmul mm bmm addmm", axes=Axes.PRODUCT)
_declare("layer_norm native_layer_norm rms_norm", axes=Axes.LAYER_NORM)
_declare("_native_batch_norm_legit_no_training", axes=Axes.BATCH_NORM)
_declare("_adaptive_avg_pool2d upsample_bilinear2d", axes=Axes.PLANES)
_declare("embedding", axes=Axes.EMBEDDING)
_declare("cortex_m::softmax", axes=Axes.ALONG_DIM)
_declare(
    "cortex_m::quantized_add cortex_m::quantized_mul cortex_m::quantized_div", axes=Axes.BROADCAST
)
# CMSIS-NN loads each element of these before it stores that of the result.
_declare(
    "cortex_m::quantized_add cortex_m::quantized_mul cortex_m::quantized_activation",
    in_place=InPlace.ANY,
)
# Not `_log_softmax`: the optimized kernel declares its pointers `restrict`.
_declare(
    "_softmax cumsum native_layer_norm native_group_norm _native_batch_norm_legit_no_training",
    in_place=InPlace.FIRST,
)
_declare(
    """dropout feature_dropout alpha_dropout feature_alpha_dropout type_as einsum meshgrid
    broadcast_tensors atleast_1d atleast_2d atleast_3d sum_to_size cartesian_prod unsafe_split
    unsafe_chunk unsafe_split_with_sizes""",
    hides_alias=True,
)
_declare(
    "convolution upsample_bilinear2d upsample_nearest2d max_pool2d_with_indices",
    follows_layout=True,
)
_declare("getitem alloc sym_size sym_numel _empty_dim_order", reads_no_data=True)
_declare("cond map_impl scan while_loop", has_bodies=True)
_declare(
    """index index_select index_put index_put_ gather scatter scatter_add embedding select narrow
    select_scatter masked_scatter div floor_divide remainder fmod
    quantized_decomposed::embedding_byte quantized_decomposed::embedding_4bit
    quantized_decomposed::embedding_2bit""",
    checks_integers=True,
)

_OWN_NAMESPACES = ("aten", "dim_order_ops")
# Their operators are pure functions, though the table does not list them.
PURE_NAMESPACES = (
    "quantized_decomposed::",
    "executorch_prim::",
    "torchao::",
    "unclone::",
    "cortex_m::",
)
_SYNONYMS = {
    "_clone_dim_order": "clone",
    "lift_fresh_copy": "clone",
    "_to_dim_order_copy": "_to_copy",
    "_unsafe_view": "view",
    "reshape": "view",
    "__and__": "bitwise_and",
    "__or__": "bitwise_or",
    **{
        f"{view}_copy": view
        for view in """alias as_strided detach diagonal expand narrow permute select slice split
        split_with_sizes squeeze t transpose unbind unfold unsqueeze view""".split()
    },
}


def kind_of(name: str, overload: str = "") -> str:
    """For a name such as `aten::view_copy`. A foreign operator keeps its namespace."""
    namespace, _, short = name.partition("::")
    if name == "executorch_prim::et_copy_index":
        return short
    if namespace not in _OWN_NAMESPACES:
        return name
    if short.startswith("view") and overload.startswith("dtype"):
        return "view_dtype"
    return _SYNONYMS.get(short, short)


def of(kind: str) -> Facts:
    return _TABLE.get(kind, _PLAIN)


def kinds(test: Callable[[Facts], object]) -> frozenset[str]:
    return frozenset(kind for kind, facts in _TABLE.items() if test(facts))


def copying(*ways: Copy) -> frozenset[str]:
    return kinds(lambda facts: facts.copy in ways)


def is_copy(kind: str) -> bool:
    """Whether it counts as a copy in the report, in the budgets and in `explain`."""
    return of(kind).copy is not None or kind.endswith("_copy")
