"""A few samples of every operator in PyTorch's OpInfo, in each dtype in which eager has it."""

import itertools
import random
import zlib

import numpy
import torch
from sweep_cases import Case
from sweep_operators import as_function

from unclone.backends.verify.closeness import kind_mismatch

DTYPES = ("float32", "float16", "int64", "int32", "bool")
# Some operators have thousands of samples, which are slow to make.
_MOST_CANDIDATES = 120
_MOST_ELEMENTS = 5_000
_UNDEFINED_VALUES = (
    "empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided",
)  # fmt: skip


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


def cases(dtypes, most, only=None):
    """For each operator and dtype, its most promising sample and `most - 1` at random."""
    from torch.testing._internal.common_methods_invocations import op_db

    for op in op_db:
        family = f"{op.name.removeprefix('nn.functional.')}.{op.variant_test_name}".rstrip(".")
        for dtype in dtypes if not only or family in only else ():
            if op.supports_dtype(getattr(torch, dtype), "cpu"):
                yield from _cases_of(op, family, dtype, most)
