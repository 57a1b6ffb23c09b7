"""Long sums in float16 and bfloat16 are as exact as PyTorch's."""

import pytest
import torch
import torch.nn.functional as F
from harness import BACKENDS, assert_file_matches, checked, decisions, export, module, pure
from parameterized import parameterized

from unclone.backends import lower_quantized
from unclone.backends.stock import lower_stock
from unclone.fx_passes.core import compat

LENGTH = 3000


def _scattered(x):
    return x.new_zeros(2, 1).scatter_add(1, torch.zeros_like(x, dtype=torch.int64), x)


NARROW_BEFORE_1_6 = {
    "cumsum": lambda x: x.cumsum(1),
    "cumsum_with_a_dtype": lambda x: (x > 0).cumsum(1, dtype=x.dtype),
    "var": lambda x: (x - 0.5).var(1) * 100,
    "layer_norm": lambda x: F.layer_norm(x, (LENGTH,), x[0], x[1]),
    "avg_pool": lambda x: F.avg_pool2d(x[None, None], (2, LENGTH)),
    "convolution": lambda x: F.conv1d(x[None], x[None]),
    "addmm": lambda x: F.linear(x, x, x[:, 0]),
}
# The rules of `portable_sums.py` come first, and widen these in every version.
WIDENED_ANYWAY = {
    **dict.fromkeys(("cumsum", "cumsum_with_a_dtype", "var"), "so long a sum"),
    "layer_norm": "beside a large mean",
}
ALWAYS_NARROW = {
    "scatter_add": _scattered,
    "index_add": lambda x: x.new_zeros(1, 2).index_add(0, torch.zeros(LENGTH).long(), x.T),
}
OTHERS = {
    "sum": lambda x: x.sum(0).sum(),
    "mean": lambda x: x.mean(1),
    "softmax": lambda x: x.softmax(1) * LENGTH,
    "log_softmax": lambda x: x.log_softmax(1),
    "mm": lambda x: x @ x.T,
    "bmm": lambda x: x[None] @ x.T[None],
    "group_norm": lambda x: F.group_norm(x[None], 1),
    "instance_norm": lambda x: F.instance_norm(x[None]),
    "adaptive_pool": lambda x: F.adaptive_avg_pool2d(x[None, None], (1, 7)),
    "std": lambda x: x.std(1),
    "var_mean": lambda x: torch.var_mean(x, 1),
    "norm": lambda x: x.norm(dim=1),
    "index_add_to_a_vector": lambda x: x[0, :1].index_add(0, torch.zeros(LENGTH).long(), x[1]),
}


def _calls(dtype, lengths=(LENGTH, LENGTH)):
    random = torch.Generator().manual_seed(0)
    return [(torch.rand(2, length, generator=random).to(dtype),) for length in lengths]


def _widened(lowered):
    return [d for d in decisions(lowered, "rewritten") if "half precision" in d.reason]


@parameterized.expand((NARROW_BEFORE_1_6 | ALWAYS_NARROW | OTHERS).items())
def test_a_long_sum_is_right(name, function):
    lowered = checked(pure(function), _calls(torch.bfloat16), backend="portable")
    if name in WIDENED_ANYWAY:
        assert any(WIDENED_ANYWAY[name] in d.reason for d in decisions(lowered, "rewritten"))
        assert not _widened(lowered)
    elif name in NARROW_BEFORE_1_6:
        assert bool(_widened(lowered)) != compat.KERNELS_ADD_UP_IN_FLOAT32


@parameterized.expand((NARROW_BEFORE_1_6 | ALWAYS_NARROW).items())
def test_stock_is_wrong_where_compat_says(name, function):
    model, all_calls = pure(function), _calls(torch.bfloat16)
    buffer = lower_stock(export(model, all_calls[0]), backend="portable").buffer
    if name in NARROW_BEFORE_1_6 and compat.KERNELS_ADD_UP_IN_FLOAT32:
        assert_file_matches(buffer, model, all_calls, rtol=0.02, atol=0.02)
    else:
        with pytest.raises(AssertionError, match="not close"):
            assert_file_matches(buffer, model, all_calls, rtol=0.02, atol=0.02)


@parameterized.expand(BACKENDS)
def test_with_state_a_branch_and_a_dynamic_size(backend):
    def forward(m, x):
        m.total.add_(_scattered(x))
        return torch.cond(x[0, 0] > 0.5, _scattered, lambda x: _scattered(-x), (x,)) + m.total * 2

    model = module(forward, total=torch.zeros(2, 1, dtype=torch.float16))
    length = ({1: torch.export.Dim("length", min=2, max=2 * LENGTH)},)
    all_calls = _calls(torch.float16, (5, 2 * LENGTH, 9, LENGTH))
    assert _widened(checked(model, all_calls, length, backend=backend))


def test_float32_and_what_a_delegate_takes_are_left_alone():
    assert not _widened(checked(pure(_scattered), _calls(torch.float32)))
    layer = torch.nn.Conv1d(2, 4, 3).half().eval()
    assert not _widened(checked(layer, [(x[None],) for (x,) in _calls(torch.float16, (9, 9))]))


@parameterized.expand(BACKENDS)
def test_into_state_in_place(backend):
    def forward(m, x):
        m.total.scatter_add_(1, torch.zeros_like(x, dtype=torch.int64), x)
        m.total.index_add_(1, torch.ones(LENGTH).long(), x)
        return m.total * 2

    model = module(forward, total=torch.zeros(2, 2, dtype=torch.float16))
    assert len(_widened(checked(model, _calls(torch.float16), backend=backend))) == 2


@parameterized.expand(BACKENDS)
def test_with_quantized_weights_and_a_dynamic_batch(backend):
    layer = torch.nn.Linear(LENGTH, 4).half().requires_grad_(False)
    # With weights of one sign, the sum keeps growing.
    layer.weight.abs_()
    all_calls = [(x.repeat(times, 1),) for (x,) in _calls(torch.float16) for times in (1, 4)]
    program = export(layer, all_calls[0], ({0: torch.export.Dim("batch", min=2, max=8)},))
    lowered = lower_quantized(program, all_calls, qlinear="8w", backend=backend)
    assert_file_matches(lowered.buffer, layer, all_calls, rtol=0.005, atol=0)
