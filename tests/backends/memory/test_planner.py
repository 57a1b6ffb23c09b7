import copy
import random
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from aliasing_cases import CASES
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge
from executorch.exir.banked_memory_planning import Bank, TargetMemoryMap
from harness import (
    CL,
    assert_file_matches,
    calls,
    checked,
    decisions,
    export,
    instructions,
    module,
    pure,
    ramp,
)
from parameterized import parameterized
from torch import nn
from torch.export.experimental import _export_forward_backward

from unclone.backends import ArenaPlanner, PlannerWarning, UncloneError, checker, pte
from unclone.backends.memory.planner import Request
from unclone.backends.memory.sharing import Sharing
from unclone.backends.pte.stats import inspect_pte
from unclone.fx_passes import Record, prepare
from unclone.fx_passes.core import facts

SHAPE = (2, 4, 300)
INDEX = torch.tensor([1, 0])


def planned(model, all_calls, planner=None, dynamic=None, **tolerance):
    """The planner by itself, after a stock `to_edge`."""
    config = ExecutorchBackendConfig(memory_planning_pass=planner or ArenaPlanner())
    lenient = EdgeCompileConfig(_check_ir_validity=False)
    edge = to_edge(export(model, all_calls[0], dynamic), compile_config=lenient)
    buffer = edge.to_executorch(config).buffer
    assert_file_matches(buffer, model, all_calls, **tolerance)
    assert checker.check(pte.clear_counters_first(buffer)) == []
    return buffer


def tensors(buffer):
    values = pte.read_program(buffer).methods["forward"].values
    return [value for value in values if isinstance(value, pte.Tensor) and value.mem_id]


aten = torch.ops.aten
UNARY = [
    "abs",
    "acos",
    "asin",
    "asinh",
    "atan",
    "atanh",
    "ceil",
    "cos",
    "cosh",
    "erf",
    "exp",
    "expm1",
    "floor",
    "log",
    "log10",
    "log1p",
    "log2",
    "neg",
    "reciprocal",
    "relu",
    "round",
    "rsqrt",
    "sigmoid",
    "sign",
    "sin",
    "sinh",
    "sqrt",
    "tan",
    "tanh",
    "trunc",
]
BINARY = ["add", "sub", "mul", "div", "pow", "atan2", "maximum", "minimum", "fmod", "remainder"]
ON_INTEGERS = [
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
    "bitwise_left_shift",
    "bitwise_right_shift",
]
ON_BOOLEANS = ["eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or", "logical_xor"]
KERNELS = {
    **{name: lambda x, y, name=name: getattr(torch, name)(x) for name in UNARY},
    **{name: getattr(torch, name) for name in BINARY},
    **{
        name: lambda x, y, n=name: getattr(torch, n)((x * 9).int(), (y * 3).int())
        for name in ON_INTEGERS
    },
    **{name: lambda x, y, n=name: getattr(torch, n)(x > 0.5, y > 0.5) for name in ON_BOOLEANS},
    "acosh": lambda x, y: (x + 1).acosh(),
    "bitwise_not": lambda x, y: ~(x * 9).int(),
    "logical_not": lambda x, y: (x > 0.5).logical_not(),
    "clamp": lambda x, y: x.clamp(0.2, 0.7),
    "elu": lambda x, y: F.elu(x - 0.5),
    "gelu": lambda x, y: F.gelu(x),
    "hardtanh": lambda x, y: F.hardtanh(x, 0.2, 0.7),
    "leaky_relu": lambda x, y: F.leaky_relu(x - 0.5),
    "where": lambda x, y: torch.where(y > 0.5, x, y[0]),
    "_softmax": lambda x, y: x.softmax(1),
    "cumsum": lambda x, y: x.cumsum(1),
    "native_layer_norm": lambda x, y: F.layer_norm(x, [300], y[0, 0], y[0, 1]),
    "native_group_norm": lambda x, y: F.group_norm(x, 2, y[0, :, 0], y[1, :, 0]),
    "_native_batch_norm_legit_no_training": lambda x, y: F.batch_norm(x, y[0, :, 0], y[1, :, 0]),
    "full_like": lambda x, y: torch.full_like(x, 2),
    "copy": lambda x, y: aten.copy(x, y[0]),
    "scatter": lambda x, y: x.scatter(1, INDEX.view(1, 2, 1), y),
    "scatter_add": lambda x, y: x.scatter_add(1, INDEX.view(1, 2, 1), y),
    "slice_scatter": lambda x, y: x.slice_scatter(y[:, :2], 1, 1, 3),
    "masked_scatter": lambda x, y: x.masked_scatter(y > 0.5, y),
    "index_put": lambda x, y: x.index_put((INDEX, INDEX), y[0, 0]),
}
NOT_IN_PLACE = {
    "_log_softmax": lambda x, y: x.log_softmax(1).log_softmax(-1),
    "permute": lambda x, y: x.transpose(0, 1),
    "flip": lambda x, y: x.flip(1),
    "gather": lambda x, y: x.gather(1, (y * 4).long()),
    "bmm": lambda x, y: x @ (y.mT @ y),
    "cat": lambda x, y: torch.cat([x[:, 2:], x[:, :2]], 1),
}


def reused_kinds(functions):
    """Run the functions side by side, each on a dying value of its own."""

    def forward(self, y, *xs):
        # An output stays clear of the inputs that it could be handed back as, so add a step.
        return tuple(f(x, y).flip(-1) for f, x in zip(functions.values(), xs, strict=True))

    all_calls = [
        tuple(t.sigmoid() for t in c) for c in calls(*[SHAPE] * (len(functions) + 1), count=2)
    ]
    record = Record()
    planned(module(forward), all_calls, ArenaPlanner(record=record), rtol=1e-3, atol=1e-3)
    return {d.op.split(".")[1].removesuffix("_copy") for d in record if d.action == "reused"}


def test_every_kernel_in_the_table_is_right_in_place():
    assert KERNELS.keys() <= reused_kinds(KERNELS)
    # The rest are decomposed before they reach the planner, or change the dtype.
    in_place = facts.kinds(lambda known: known.elementwise and known.in_place is facts.InPlace.ANY)
    untested = in_place - KERNELS.keys()
    assert untested == {"floor_divide", "isinf", "isnan", "logit", "masked_fill", "rsub"}


def test_in_place_kernels_can_be_turned_off():
    def forward(self, x, row):
        self.cache[row] = (x.sin() + 1).softmax(-1)
        self.total.add_(x)
        return self.cache.sum(0) * self.total

    model = module(forward, cache=ramp(8, 4), total=ramp(1, 4))
    all_calls = [(x, torch.tensor([row])) for row, (x,) in enumerate(calls((1, 4)))]
    on, off = (
        {
            d.op
            for d in decisions(checked(model, all_calls, backend="portable", **options), "reused")
        }
        for options in ({}, {"in_place_kernels": False})
    )
    assert on > off == {"aten.index_put"}


def test_other_kernels_are_not_run_in_place():
    assert not NOT_IN_PLACE.keys() & reused_kinds(NOT_IN_PLACE)


def late_reader(x):
    h = x.sin()
    return h.cos() @ h


@parameterized.expand(
    [
        ("chain", lambda x: x.sin().cos().exp(), 1),
        ("same_operand_twice", lambda x: (lambda h: h * h)(x.sin()), 1),
        ("still_needed", lambda x: x.sin() + x, 2),
        ("also_broadcast", lambda x: x + x.view(-1)[:16], 1.0625),
        ("late_reader", late_reader, 3),
    ]
)
def test_arena_in_units_of_the_input(_, function, units):
    assert inspect_pte(planned(pure(function), calls((16, 16)))).arena == units * 1024


@parameterized.expand(
    [
        ("slice", lambda x: x.sin()[2:5].cos(), ["sin", "cos"]),
        ("select", lambda x: x.sin()[3].cos(), ["sin", "cos"]),
        ("split", lambda x: torch.mul(*x.sin().chunk(2)), ["sin", "mul"]),
        ("squeeze", lambda x: x.sin()[None].transpose(0, 1).squeeze(1).cos(), ["sin", "cos"]),
        ("cat", lambda x: torch.cat([x.sin(), x.cos()]), ["sin", "cos"]),
        ("cat_of_one_value_twice", lambda x: torch.cat([x.sin()] * 2), ["sin", "clone"]),
        ("inner_slice", lambda x: x.sin()[:, :2].cos(), ["sin", "slice_copy", "cos"]),
        ("inner_cat", lambda x: torch.cat([x.sin(), x.cos()], 1), ["sin", "cos", "cat"]),
        ("unaligned", lambda x: x.sin().view(-1)[1:].cos(), ["sin", "slice_copy", "cos"]),
        ("input_to_output", lambda x: x[2:], ["slice_copy"]),
        ("output_to_output", lambda x: (lambda h: (h, h[2:]))(x.sin()), ["sin", "slice_copy"]),
    ]
)
def test_placement(_, function, expected):
    assert instructions(planned(pure(function), calls((8, 4)))) == expected


def test_a_dynamic_slice_is_copied():
    all_calls = [calls((rows, 4))[0] for rows in (5, 8, 3)]
    dynamic = [{0: torch.export.Dim("rows", min=3, max=8)}]
    buffer = planned(pure(lambda x: x.sin()[1:].unsqueeze(0).cos()), all_calls, dynamic=dynamic)
    assert instructions(buffer) == ["sin", "slice_copy", "et_view", "cos"]


def test_the_order_of_operators_lowers_the_peak():
    def wasteful(x):
        large = [x.repeat(64 + n, 1) for n in range(6)]
        return sum(t.sum(0) for t in large)

    buffer = planned(pure(wasteful), calls((1, 16)), rtol=1e-4, atol=1e-3)
    assert inspect_pte(buffer).arena < 1.2 * 70 * 16 * 4


def test_unread_pooling_indices_take_little_room():
    model = nn.Sequential(nn.Conv2d(1, 16, 1), nn.ReLU(), nn.MaxPool2d(2)).requires_grad_(False)
    stats = inspect_pte(planned(model, calls((1, 1, 48, 48))))
    assert stats.arena < 1.15 * 16 * 48 * 48 * 4
    assert stats.bytes_copied == 0
    with_indices = pure(lambda x: F.max_pool2d(x, 2, return_indices=True))
    assert instructions(planned(with_indices, calls((1, 16, 48, 48)))) == [
        "max_pool2d_with_indices"
    ]


ALONE = [
    "cond_results_overlap",
    "cond_returns_operand_clone",
    "scan_emits_old_carry",
    "nonzero_initial_state",
    "streaming_conv",
    "dynamic_clone_chain",
    "ring_buffer",
    "cl_clone_changes",
    "input_cache_put",
]


@parameterized.expand(ALONE)
@pytest.mark.version_independent
def test_alone_it_is_right_and_no_larger_than_stock(name):
    make_module, make_inputs, dynamic = CASES[name]
    all_calls = [make_inputs(step) for step in range(4)]
    ours = planned(make_module(), all_calls, dynamic=dynamic)
    stock = to_edge(export(make_module(), all_calls[0], dynamic)).to_executorch().buffer
    assert inspect_pte(ours).arena <= inspect_pte(stock).arena


@parameterized.expand(
    [
        ("pool", lambda x: F.max_pool2d(x, 2)),
        ("average", lambda x: F.avg_pool2d(x, 2).mean((2, 3))),
        (
            "upsample",
            lambda x: (
                F.interpolate(x, scale_factor=2.0)
                + F.interpolate(x, scale_factor=2.0, mode="bilinear")
            ),
        ),
        ("batch_norm", lambda x: F.batch_norm(x, ramp(3), ramp(3))),
        ("broadcast", lambda x: x * ramp(3, 1, 1) + ramp(2, 3, 4, 6)),
        ("reshape", lambda x: x.permute(0, 2, 3, 1).reshape(-1, 3).softmax(0)),
        ("split_and_cat", lambda x: torch.cat(x.split([1, 2], 1)[::-1], 1).cumsum(1)),
    ]
)
@pytest.mark.version_independent
def test_channels_last_operands(_, function):
    all_calls = [(x.contiguous(memory_format=CL),) for (x,) in calls((2, 3, 4, 6))]
    for backend in ("portable", "xnnpack"):
        checked(pure(function), all_calls, backend=backend)


def test_alignment_is_honoured():
    model = pure(lambda x: torch.cat([x.sin()[1:], x.cos()]).flip(0))
    assert {
        t.offset % 64 for t in tensors(planned(model, calls((5, 4)), ArenaPlanner(alignment=64)))
    } == {0}


def test_a_pinned_mem_id_is_honoured():
    class Pinning(ArenaPlanner):
        def run(self, graph_module, graph_signature=None):
            for node in graph_module.graph.nodes:
                if node.target is aten.flip.out:
                    node.meta["spec"].mem_id = 3
            return super().run(graph_module, graph_signature)

    buffer = planned(pure(lambda x: x.flip(0).sum(0)), calls((8, 4)), Pinning())
    assert [t.shape for t in tensors(buffer) if t.mem_id == 3] == [(8, 4)]


def banks(fast, slow):
    return TargetMemoryMap([Bank("fast", fast, mem_id=1), Bank("slow", slow, mem_id=2)])


def hot_and_cold(x, y):
    hot = x.sin().cos().sin().cos().sin()
    return hot, y.sum(0)


def test_the_most_accessed_buffer_gets_the_fast_memory():
    planner = ArenaPlanner(memory_map=banks(1024, 4096))
    buffer = planned(pure(hot_and_cold), calls((16, 16), (8, 32)), planner)
    assert {t.mem_id for t in tensors(buffer) if t.shape == (16, 16)} == {1}
    assert {t.mem_id for t in tensors(buffer) if t.shape == (8, 32)} == {2}


def test_a_shortfall_names_its_tensors():
    with pytest.raises(UncloneError, match=r"(?s)128 bytes short.*inputs_1: 1,024"):
        planned(
            pure(hot_and_cold), calls((16, 16), (8, 32)), ArenaPlanner(memory_map=banks(1024, 1024))
        )


@pytest.mark.slow
@pytest.mark.version_independent
@pytest.mark.long
def test_a_graph_deeper_than_the_recursion_limit():
    depth = sys.getrecursionlimit() + 100

    def deep(x):
        for _ in range(depth):
            x = x.sin()
        return x

    assert checked(pure(deep), calls((4,)), backend="portable").report.stats.arena == 16


@parameterized.expand([(name,) for name in ALONE[::2]])
def test_any_order_of_the_sharing_decisions_is_safe(name):
    """The checker is the oracle. One Edge program serves every order."""
    make_module, make_inputs, dynamic = CASES[name]
    all_calls = [make_inputs(step) for step in range(4)]
    edge = to_edge(prepare(export(make_module(), all_calls[0], dynamic)))
    in_order, generator, intents = Sharing.attempts, random.Random(0), {}

    def shuffled(self, pieces):
        attempts = in_order(self, pieces)
        return generator.sample(attempts, len(attempts))

    class Observed(ArenaPlanner):
        def run(self, graph_module, graph_signature=None):
            def capture(final):
                intents["forward"] = checker.capture_intent(final, graph_signature)

            self.request = Request(Record(), before_placing=capture)
            return super().run(graph_module, graph_signature)

    for _ in range(4):
        config = ExecutorchBackendConfig(memory_planning_pass=Observed(), remove_view_copy=False)
        with mock.patch.object(Sharing, "attempts", shuffled):
            buffer = copy.deepcopy(edge).to_executorch(config).buffer
        assert checker.check(pte.clear_counters_first(buffer), intents) == []
        assert_file_matches(buffer, make_module(), all_calls)


def test_a_graph_left_to_stocks_planner_is_announced():
    model = module(lambda m, x: (m.w * x).sum(), w=nn.Parameter(ramp(4))).requires_grad_(True)
    training = _export_forward_backward(export(model, calls((4,))[0]))
    planner = ArenaPlanner()
    with pytest.warns(PlannerWarning, match="for training"):
        to_edge(training).to_executorch(ExecutorchBackendConfig(memory_planning_pass=planner))
    assert [decision.action for decision in planner.record] == ["left to stock"]
