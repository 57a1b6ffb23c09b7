"""Programs that stock ExecuTorch refuses, fails to run, or fixes to the example's size."""

import pytest
import torch
import torch.nn.functional as F
from harness import CL, calls, checked, export, module, pure
from parameterized import parameterized
from torch._higher_order_ops.scan import scan
from with_torchao import quantize

from unclone.backends import UncloneError, lower

pytestmark = pytest.mark.slow


def nhwc(*shape):
    return [(x.contiguous(memory_format=CL),) for (x,) in calls(shape)]


def with_position(all_calls):
    return [(*given, torch.tensor(k)) for given, k in zip(all_calls, (1, -1, 0), strict=True)]


def diagonal(x):
    x.diagonal(0, 2, 1).add_(1)
    return x * 2


def put(x, k):
    x = x.clone()
    x[k] = 1.5
    return x


def mixed_layouts(y):
    return torch.ones(3, 3, 1, 4).cumsum(0).mul_(y.tanh()).add_(y) * y.contiguous()


def put_in_cond(x, k):
    return torch.cond(k > 0, lambda t: put(t, k), lambda t: t * 2, (x,))


def row_of_mutated(x, k):
    return x.neg_()[k]


def transposed_in_cond(x):
    """The transpose is contiguous already, but its stride for the dimension of size 1 is not."""

    def packed(t):
        return t.clone(memory_format=torch.contiguous_format)

    branches = (lambda t: packed(t.sin().transpose(1, 3)), lambda t: packed(t.cos()))
    return torch.cond(x.sum() > 0, *branches, (x,))


def scan_rows(x):
    return scan(lambda c, r: (c + r, r.sum()), torch.ones(2, 4, 2), x)


@parameterized.expand(
    [
        ("diagonal_of_channels_last", diagonal, nhwc(2, 4, 4, 8)),
        ("run_time_index_of_channels_last", put, with_position(nhwc(2, 2, 4, 4))),
        ("run_time_index_in_cond", put_in_cond, with_position(calls((4, 4)))),
        ("run_time_row_of_a_mutated_input", row_of_mutated, with_position(calls((4, 4)))),
        ("strides_of_size_one_in_cond", transposed_in_cond, nhwc(1, 4, 1, 4)),
        ("channels_last_of_height_one", mixed_layouts, nhwc(3, 3, 1, 4)),
        (
            "reflected_channels_last",
            lambda x: F.pad(x, [1, 0, 1, 1], "reflect") * 2,
            nhwc(2, 3, 3, 2),
        ),
        ("scan_over_channels_last", scan_rows, nhwc(4, 2, 4, 2)),
    ]
)
def test_static(_, function, all_calls):
    checked(pure(function), all_calls)


@parameterized.expand(
    [
        ("chunk", lambda x: x.chunk(2, 1)[1] * 2),
        ("square_at_the_example", lambda x: x[1:].t().contiguous().t().clone()),
    ]
)
def test_stays_dynamic(_, function):
    all_calls = [calls((rows, 4))[0] for rows in (5, 3, 9)]
    checked(pure(function), all_calls, [{0: torch.export.Dim("rows", min=3, max=9)}])


@parameterized.expand([(3,), (9,)])
def test_a_checked_index_of_a_dynamic_dimension_in_cond(bound):
    def forward(x, k):
        def bump(t):
            t, row = t * 2, k.item()
            torch._check(row >= 0)
            torch._check(row < bound)
            t[row] += 1
            return t

        return torch.cond(k > 0, bump, torch.sin, (x,))

    all_calls = [(*calls((rows, 4))[0], torch.tensor(k)) for rows, k in ((5, 2), (3, 0), (9, 1))]
    checked(pure(forward), all_calls, [{0: torch.export.Dim("rows", min=3, max=9)}])


def update_the_buffer(self, x):
    return self.x.add_(x) * 2


def update_the_input(self, x):
    return x.add_(self.x) * 2


@parameterized.expand([(f.__name__, f) for f in (update_the_buffer, update_the_input)])
def test_a_buffer_named_like_an_input(_, forward):
    checked(module(forward, x=torch.ones(4)), calls((4,)))


def test_a_run_time_row_of_state():
    model = module(lambda self, x, k: self.rows.add_(x)[k], rows=torch.eye(4))
    checked(model, with_position(calls((4, 4))))


def test_a_linear_inside_cond():
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda t: self.linear(t), lambda t: t.clone(), (x,))

    checked(module(forward, linear=torch.nn.Linear(4, 4)), calls((4, 4), count=6))


def running_instance_norm(self, x):
    return F.instance_norm(x, self.mean, self.variance) + self.mean[:, None] * self.variance.sum()


@parameterized.expand(
    [
        ("var_mean", lambda m, x: torch.var_mean(x, 1, keepdim=True)),
        ("var_mean_of_all", lambda m, x: torch.var_mean(x, unbiased=False)),
        ("buffer_named_like_an_operator", lambda m, x: x.mean(0).t() - m.mean),
        ("non_blocking", lambda m, x: m.mean.copy_(x[0, :, 0], True).to(torch.int32, True)),
        ("running_instance_norm", running_instance_norm),
        ("running_batch_norm", lambda m, x: F.batch_norm(x, m.mean, m.variance, training=True)),
    ]
)
def test_what_executorch_refuses_as_it_is_written(_, forward):
    model = module(forward, mean=torch.zeros(3), variance=torch.ones(3))
    checked(model, calls((2, 3, 8)), allow_training=True)


@pytest.mark.version_independent
def test_what_edge_objects_to_and_the_runtime_cannot_run_is_refused():
    program = export(pure(lambda x: x.to(torch.float8_e4m3fn).t().float()), calls((3, 8))[0])
    with pytest.raises(UncloneError, match="runtime cannot run.*float8_e4m3fn"):
        lower(program)


@parameterized.expand([("mm", ()), ("bmm", (2,))])
def test_a_product_with_nothing_to_sum_is_zero(_, batch):
    depth = torch.export.Dim("depth", max=5)
    all_calls = [calls((*batch, 3, count), (*batch, count, 4))[0] for count in (3, 0, 5)]
    dynamic = [{len(batch) + 1: depth}, {len(batch): depth}]
    checked(pure(torch.matmul), all_calls, dynamic, backend="portable")


def test_static_products_with_nothing_to_sum():
    def products(bias, left, right):
        return left @ right, torch.addmm(bias, left, right, beta=2), F.linear(left, right.t(), bias)

    checked(pure(products), calls((4,), (3, 0), (0, 4)))


@parameterized.expand([(torch.float16,), (torch.uint8,), (torch.int32,)])
def test_arithmetic_of_a_lone_element_and_a_number_keeps_its_dtype(dtype):
    model = pure(lambda x: (x[0] + 200, 3 - x[1], x[2] * 2, x[0] // 2, x[1] % 3, x[2] / 4))
    checked(model, [(torch.tensor([100, 7, 200 - call]).to(dtype),) for call in range(2)])


@parameterized.expand(
    [
        ("of a constant", lambda m, x: m.layer(m.zeros) + x, True),
        ("of an input", lambda m, x: m.layer(x) + m.zeros, False),
    ]
)
def test_a_dynamic_scale_is_frozen_only_if_it_was_used_at_export(_, forward, is_frozen):
    model = module(forward, layer=torch.nn.Linear(4, 4), zeros=torch.zeros(2, 4))
    all_calls = calls((2, 4))
    lowered = checked(quantize(export(model, all_calls[0]), all_calls, is_dynamic=True), all_calls)
    assert any("chosen at export" in d.reason for d in lowered.report.decisions) == is_frozen


def test_a_delegate_gets_the_layout_that_it_was_compiled_for():
    """With a width of 1, the pooling's layout depends on strides that each trace picks anew."""

    def forward(m, x):
        return m.norm(F.avg_pool2d(torch.maximum(x, x), 2, stride=2, padding=1))

    checked(module(forward, norm=torch.nn.BatchNorm2d(2)), nhwc(1, 2, 6, 1))


def test_a_folded_weight_serves_several_delegates():
    def forward(m, x):
        weight = m.weight * 2
        return F.linear(F.linear(F.linear(x, weight).cumsum(0), weight), weight)

    checked(module(forward, weight=torch.eye(4).roll(1)), calls((4, 4)))


def test_a_view_of_an_updated_mask_as_a_cond_operand():
    def forward(self, at, flag):
        self.mask[0, at] = ~self.mask[0, at]
        return torch.cond(flag, lambda m: m.clone(), lambda m: ~m, (self.mask[0:],))

    given = [(torch.tensor([at]), torch.tensor(at < 2)) for at in (3, 1, 2)]
    checked(module(forward, mask=torch.zeros(1, 4, dtype=torch.bool)), given)


def test_arguments_that_the_kernels_refuse():
    def forward(x, index):
        cropped = torch.nn.functional.pad(x.view(2, 2), (-1, 2, 1, -1), value=0.5)
        return x.gather(0, index), x.scatter(0, index, 2.0), x.sum().unfold(0, 1, 1) * 2, cropped

    checked(pure(forward), [(torch.randn(4), torch.tensor([3, 1], dtype=torch.int32))])
