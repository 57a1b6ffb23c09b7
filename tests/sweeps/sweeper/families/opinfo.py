"""A few samples of every operator in PyTorch's OpInfo, in each dtype in which eager has it."""

import contextlib
import itertools
import random
import re
import zlib

import numpy
import torch
from torch.utils import _pytree as pytree

from sweeper.cases import Case
from sweeper.families.operators import as_function
from unclone.backends.verify.closeness import kind_mismatch

DTYPES = ("float32", "float16", "int64", "int32", "bool")
# Some operators have thousands of samples, which are slow to make.
_MOST_CANDIDATES = 120
_MOST_ELEMENTS = 5_000
_OTHER_ARITHMETIC = """
    addmm addr argsort bmm clamp cumsum cummin diff dot hardtanh isin linear masked_fill matmul max
    max_pool2d min mm mv outer pad relu6 scatter_add index_add threshold topk trace where
""".split()
_UNDEFINED_VALUES = (
    "empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided",
)  # fmt: skip
# Linear algebra, special functions, sparse tensors, losses, random numbers, and gradients.
_NOT_FOR_INFERENCE = re.compile(
    r"""linalg\. | cholesky | lu($|_) | svd | pca_ | pinverse | geqrf | ormqr | logdet | matrix_exp
    | triangular_solve | norm\.nuc
    | special\. | i0 | .*gamma | erfinv
    | .*sparse
    | .*_loss | .*cross_entropy | kl_div
    | rand | cauchy | exponential | geometric | (log_)?normal($|\.) | uniform | multinomial
    | bernoulli | .*dropout | fractional_max_pool
    | .*backward | .*\.grad$""",
    re.VERBOSE,
)


def is_for_inference(family):
    return not _NOT_FOR_INFERENCE.match(family)


def _promise(tensors):
    """Faults hide behind operands that are positive, have one element, or have one shape."""
    filled = [tensor for tensor in tensors if tensor.numel() > 1]
    negative = [t for t in filled if t.dtype.is_signed and not t.is_complex() and (t < 0).any()]
    return bool(filled), min(len(negative), 2), len({tensor.shape for tensor in filled}) > 1


def _cases_of(op, family, dtype, most):
    seed = zlib.crc32(f"{family} {dtype}".encode())
    for module_seed in (torch.manual_seed, random.seed, numpy.random.seed):
        module_seed(seed)
    samples = op.sample_inputs("cpu", getattr(torch, dtype), set_seed=False)
    candidates = []
    for number, sample in enumerate(itertools.islice(samples, _MOST_CANDIDATES)):
        function, tensors = as_function(op.op, sample)
        if all(t.layout == torch.strided and t.numel() <= _MOST_ELEMENTS for t in tensors):
            candidates.append((number, sample, function, tensors))
    # Each dtype draws others, so that together they cover more of the operator's arguments.
    random.shuffle(candidates)
    if candidates:
        best = max(range(len(candidates)), key=lambda place: _promise(candidates[place][-1]))
        candidates.insert(0, candidates.pop(best))
    compare = kind_mismatch if op.name in _UNDEFINED_VALUES else None
    for number, sample, function, tensors in candidates[:most]:
        name = f"{dtype} sample {number}: {sample.summary()[:200]}"
        yield Case(family, name, function, [t.detach() for t in tensors], compare=compare)
    if dtype == "int64" and candidates:
        yield from _with_large_integers(op, family, *candidates[0][2:])


def _with_large_integers(op, family, function, tensors):
    """OpInfo's integers have one digit, which hides a kernel that computes in floating point."""
    is_arithmetic = type(op).__name__ in ("BinaryUfuncInfo", "ReductionOpInfo", "UnaryUfuncInfo")
    if not is_arithmetic and family.split(".")[0] not in _OTHER_ARITHMETIC:
        return
    if "jiterator" in family or not tensors or tensors[0].dtype != torch.int64:
        return
    large = tensors[0] + 50 if "pow" in op.name else tensors[0] * (2**54 + 1) + 1
    with contextlib.suppress(RuntimeError):
        if not any(map(_is_inexact, pytree.tree_leaves(function(*tensors)))):
            yield Case(family, "int64 with large values", function, [large, *tensors[1:]])


def _is_inexact(result):
    return not torch.is_tensor(result) or result.is_floating_point() or result.is_complex()


def cases(dtypes, most, only=None):
    """For each operator and dtype, its most promising sample and `most - 1` at random."""
    from torch.testing._internal.common_methods_invocations import op_db

    for op in op_db:
        family = f"{op.name.removeprefix('nn.functional.')}.{op.variant_test_name}".rstrip(".")
        for dtype in dtypes if not only or family in only else ():
            if op.supports_dtype(getattr(torch, dtype), "cpu"):
                yield from _cases_of(op, family, dtype, most)
