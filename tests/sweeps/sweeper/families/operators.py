"""PyTorch's OpInfo samples for each operator that XNNPACK's partitioner takes or we rewrite."""

import random

import torch
from torch.utils import _pytree as pytree

from sweeper.cases import Case

# OpInfo's names, without `nn.functional.`, and with a variant where not all of them are meant.
DELEGATED = """
    abs adaptive_avg_pool2d add addmm amax avg_pool1d avg_pool2d baddbmm batch_norm bmm cat ceil
    celu clamp clamp_max clamp_min clone constant_pad_nd contiguous conv1d conv2d conv_transpose1d
    conv_transpose2d cos div elu exp floor gelu hardsigmoid hardswish hardtanh interpolate.bilinear
    leaky_relu linear log matmul max max_pool1d max_pool2d maximum mean minimum mm mul neg
    pad.constant permute pow prelu relu relu6 reshape rsqrt selu sigmoid silu sin slice softmax sqrt
    square sub tanh to unsqueeze upsample_bilinear view
""".split()
REWRITTEN = """
    __getitem__ alias_copy as_strided atan2 bitwise_and bitwise_or bitwise_xor chunk diagonal
    diagonal_scatter dropout eq expand flip floor_divide fmod full_like ge gt index_add index_copy
    index_fill index_put index_select instance_norm le logical_and logical_or logical_xor lt
    masked_fill mv narrow ne ones_like reciprocal remainder repeat repeat_interleave rms_norm roll
    rsub scaled_dot_product_attention select select_scatter slice_scatter split split_with_sizes
    squeeze t transpose var_mean where zeros_like gather group_norm interpolate.nearest
    interpolate.nearest-exact layer_norm pad.circular pad.reflect pad.replicate pixel_shuffle
    pixel_unshuffle unfold upsample_nearest
""".split()
_OTHER_VARIANTS = ("triton_optimized", "without_cudnn", "complex")
# With every operand stored, nothing is left to the input, and a few samples say it all.
_MOST_CONSTANT = 2
_MOST_ELEMENTS = 20_000


def _is_random(name, sample):
    if name == "dropout":
        return sample.kwargs.get("training", True) and sample.kwargs.get("p", 0.5) > 0
    return sample.kwargs.get("dropout_p", 0) > 0


def as_function(op, sample):
    leaves, spec = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [place for place, leaf in enumerate(leaves) if torch.is_tensor(leaf)]

    def function(*tensors):
        given = dict(zip(places, tensors, strict=True))
        first, args, kwargs = spec.unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)])
        return op(first, *args, **kwargs)

    return function, [leaves[place] for place in places]


def _cases_of(op, name, family, dtype, most):
    if not op.supports_dtype(dtype, "cpu"):
        dtype = torch.int64
    samples = [
        (number, sample)
        for number, sample in enumerate(op.sample_inputs("cpu", dtype))
        if not _is_random(name, sample)
    ]
    chosen = random.Random(0).sample(samples, min(most, len(samples)))
    for rank, (number, sample) in enumerate(chosen):
        function, tensors = as_function(op.op, sample)
        if any(tensor.numel() > _MOST_ELEMENTS for tensor in tensors):
            continue
        every = frozenset(range(len(tensors)))
        ways = {"inputs": frozenset(), "weights": every - {0}}
        if len(tensors) == 2 and rank % 2:
            ways["first stored"] = frozenset({0})
        if rank < _MOST_CONSTANT:
            ways["all stored"] = every
        for weights, way in {weights: way for way, weights in reversed(ways.items())}.items():
            label = f"sample {number}, {way}: {sample.summary()[:260]}"
            yield Case(family, label, function, tensors, weights)


def cases(dtype, most):
    """At most `most` samples of each operator, with its operands as inputs and as weights."""
    from torch.testing._internal.common_methods_invocations import op_db

    missing = {*DELEGATED, *REWRITTEN}
    wanted = frozenset(missing)
    for op in op_db:
        name = op.name.removeprefix("nn.functional.")
        family = f"{name}.{op.variant_test_name}".rstrip(".")
        if {name, family} & wanted and op.variant_test_name not in _OTHER_VARIANTS:
            missing -= {name, family}
            yield from _cases_of(op, name, family, dtype, most)
    assert not missing, f"OpInfo has no {sorted(missing)}"
