from unittest import mock

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from harness import (
    CL,
    assert_file_matches,
    calls,
    checked,
    export,
    instructions,
    module,
    pure,
    xnnpack_nodes,
)
from parameterized import parameterized
from torch import nn

from unclone.backends import PARTITIONER_CONFIGS, CopyAwarePartitioner, lower
from unclone.backends.testing import assert_matches_eager
from unclone.backends.xnnpack.partitioning import delegate_calls

DELEGATE = "XnnpackBackend"


def result_and_clone(x):
    y = x + x
    return y, y.clone()


def converted(shape, **to):
    return [(x.mul(9).to(**to),) for (x,) in calls(shape)]


@parameterized.expand(
    [
        ("float32", calls((3, 4))),
        ("float16", converted((3, 4), dtype=torch.float16)),
        ("rank_0", calls(())),
        ("rank_6", calls((2,) * 6)),
        ("channels_last", converted((2, 3, 4, 5), memory_format=CL)),
    ]
)
def test_a_kept_clone_is_a_copy_node(_, all_calls):
    assert xnnpack_nodes(checked(pure(torch.clone), all_calls)) == [["XNNCopy"]]


def test_a_copy_node_of_dynamic_size_and_without_dim_order():
    all_calls = [calls((rows, 4))[0] for rows in (3, 1, 8)]
    dynamic = [{0: torch.export.Dim("rows", min=1, max=8)}]
    config = EdgeCompileConfig(_skip_dim_order=True)
    lowered = checked(pure(torch.clone), all_calls, dynamic, compile_config=config)
    assert xnnpack_nodes(lowered) == [["XNNCopy"]]


@parameterized.expand(
    [
        ("layout_change", lambda x: x.clone(memory_format=CL), calls((2, 3, 4, 5))),
        ("int8", torch.clone, converted((3, 4), dtype=torch.int8)),
        ("int64", torch.clone, converted((3, 4), dtype=torch.int64)),
        ("rank_7", torch.clone, calls((2,) * 7)),
    ]
)
def test_other_clones_fall_back_to_portable(_, function, all_calls):
    assert instructions(checked(pure(function), all_calls)) == ["_clone_dim_order"]


def test_a_result_and_its_clone():
    assert xnnpack_nodes(checked(pure(result_and_clone), calls((3, 4)))) == [
        ["XNNAdd"],
        ["XNNCopy"],
    ]


@parameterized.expand(
    [
        ("config_input", lambda: XnnpackPartitioner(configs=PARTITIONER_CONFIGS), torch.clone, 1),
        (
            "config_result",
            lambda: XnnpackPartitioner(configs=PARTITIONER_CONFIGS),
            result_and_clone,
            0,
        ),
        ("partitioner_result", CopyAwarePartitioner, result_and_clone, 1),
        ("partitioner_chain", CopyAwarePartitioner, lambda x: x.clone().clone(), 1),
    ]
)
def test_without_our_passes(_, partitioner, function, copies):
    model, all_calls = pure(function), calls((3, 4))
    edge = to_edge_transform_and_lower(export(model, all_calls[0]), partitioner=[partitioner()])
    buffer = edge.to_executorch().buffer
    assert_file_matches(buffer, model, all_calls)
    assert sum(nodes.count("XNNCopy") for nodes in xnnpack_nodes(buffer)) == copies


@parameterized.expand(
    [
        ("inputs", lambda x, y: (y, x, x), []),
        ("inputs_in_disguise", lambda x, y: (x[:].detach(), y.view(4, 4)), []),
        ("views_alone", lambda x, y: x.view(16).cumsum(0)[4:].view(3, 4).erf(), ["cumsum", "erf"]),
        ("scalars", lambda x, y: (2 - (x @ torch.eye(4) * 3) / 5).sigmoid() ** 3 + y, [DELEGATE]),
        ("unsqueeze", lambda x, y: (x.sigmoid().unsqueeze(1) * y).tanh(), [DELEGATE]),
        ("split", lambda x, y: torch.mul(*(x + y).chunk(2, 1)), [DELEGATE]),
        ("select", lambda x, y: (x + y)[:, 1] * y, [DELEGATE]),
        ("rms_norm", lambda x, y: x * (x.pow(2).mean(-1, True) + 1e-5).rsqrt() * y, [DELEGATE]),
        ("real_boundary", lambda x, y: (x + y).erf() * y, [DELEGATE, "erf", DELEGATE]),
    ]
)
def test_instructions(_, function, expected):
    assert instructions(checked(pure(function), calls((4, 4), (4, 4)))) == expected


@parameterized.expand(
    [
        ("square", (4, 4), (4, 4), {}, DELEGATE),
        ("vector", (8, 4), (4,), {}, DELEGATE),
        ("larger_right", (1, 4), (4, 8), {}, "mm"),
        ("exact", (4, 4), (4, 4), {"exact": True}, "mm"),
    ]
)
def test_a_product_of_run_time_matrices(_, left, right, options, expected):
    assert instructions(checked(pure(torch.matmul), calls(left, right), **options)) == [expected]


def state_on_the_left(self, x):
    y = self.state @ x
    self.state.add_(1)
    return y


def state_on_the_right(self, x):
    y = x @ self.state
    self.state.add_(1)
    return y


@parameterized.expand([(f.__name__, f) for f in (state_on_the_left, state_on_the_right)])
def test_a_delegated_product_sees_each_update(_, forward):
    assert "mm" not in instructions(checked(module(forward, state=torch.eye(4)), calls((4, 4))))


def images(layout=torch.contiguous_format):
    return [(x.contiguous(memory_format=layout),) for (x,) in calls((2, 4, 4, 4))]


def attend(x):
    return torch.nn.functional.scaled_dot_product_attention(x, x, x, x)


@parameterized.expand(
    [
        ("plain", lambda m, x: x.relu().softmax(-1), images(), True),
        ("after_a_view", lambda m, x: m.conv(x).view(1, 8, 4, 4).softmax(-1), images(), True),
        ("after_portable", lambda m, x: m.conv(x).erf().softmax(-1), images(), True),
        ("channels_last", lambda m, x: x.softmax(-1), images(CL), False),
        ("after_convolution", lambda m, x: (m.conv(x) + x).softmax(-1), images(), False),
        ("after_batch_norm", lambda m, x: m.norm(x).softmax(-1), images(), False),
        ("after_permute", lambda m, x: m.conv(x).permute(0, 2, 3, 1).softmax(-1), images(), False),
        ("channels_last_mask", lambda m, x: attend(x), images(CL), False),
    ]
)
def test_softmax_is_delegated_only_over_nchw(_, forward, all_calls, delegated):
    model = module(forward, conv=torch.nn.Conv2d(4, 4, 1), norm=torch.nn.BatchNorm2d(4))
    assert ("_softmax" not in instructions(checked(model, all_calls))) == delegated


@parameterized.expand([(1, True, False), (-1, True, False), (2, False, False), (2, True, True)])
def test_a_maximum_is_delegated_only_as_a_pooling(dim, keepdim, delegated):
    lowered = checked(pure(lambda x: x.max(dim, keepdim)[0] + 1), images())
    assert ("max" not in instructions(lowered)) == delegated


@parameterized.expand([(16, 1), (64, 2)])
def test_a_large_weight_starts_a_new_call(width, delegates):
    model = module(lambda self, x: self.linear(x.sigmoid()), linear=torch.nn.Linear(4, width))
    with mock.patch.object(delegate_calls, "_LARGE_WEIGHT", 1024):
        assert instructions(checked(model, calls((3, 4)))) == [DELEGATE] * delegates


def test_state_is_not_packed_as_a_weight():
    def forward(self, x):
        y = torch.nn.functional.linear(x, self.weight)
        self.weight.add_(1)
        return y

    assert "mm" in instructions(checked(module(forward, weight=torch.eye(4)), calls((3, 4))))


@parameterized.expand([("light", 4, 1), ("heavy", 9, 5)])
def test_a_call_with_most_of_a_large_model_is_cut(_, layers, count):
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(layers))).eval()
    lowered = lower(export(model, calls((1, 1024))[0]))
    assert_matches_eager(lowered, model, calls((1, 1024)))
    assert lowered.report.stats.delegate_calls == count


@parameterized.expand([("never empty", 1), ("maybe empty", 0)])
def test_a_linear_on_as_many_rows_as_the_data_say(_, least):
    def forward(self, x, count):
        rows = count.item()
        torch._check(rows >= least)
        torch._check(rows <= 6)
        return self.layer(x[:rows])

    given = [(*calls((6, 8))[0], torch.tensor(count)) for count in (3, 6, least, 1)]
    lowered = checked(module(forward, layer=torch.nn.Linear(8, 4)), given)
    assert any("XNNFullyConnected" in nodes for nodes in xnnpack_nodes(lowered))
