import copy

import pytest
import torch
from aliasing_cases import int8_roundtrip
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig, to_edge, to_edge_transform_and_lower
from functorch.experimental.control_flow import map as map_rows
from harness import CL, assert_file_matches, calls, export, kinds, module, pure, ramp, through_edge
from parameterized import parameterized
from torch._higher_order_ops.scan import scan

from unclone.fx_passes import RemoveClones, UncloneError

pytestmark = pytest.mark.version_independent

ROWS = ({0: torch.export.Dim("rows", min=1, max=9)},)


def in_cond(x):
    return torch.cond(x.sum() > 0, lambda t: t.sin().clone() + 1, lambda t: t.clone(), (x,)) * 2


def in_scan(x):
    return scan(lambda c, row: (c.clone() + row.clone(), c.clone()), torch.ones(4), x)


def twice(x):
    y = x + x
    return y.clone(), y.clone()


@parameterized.expand(
    [
        ("between_operators", lambda x: x.sin().clone().cos(), (3, 4), 0),
        ("of_an_input", lambda x: x.clone() + 1, (3, 4), 0),
        ("of_a_result", lambda x: x.sin().clone(), (3, 4), 0),
        ("after_a_permute", lambda x: x.t().contiguous(), (3, 4), 0),
        ("one_channel", lambda x: x.clone(memory_format=CL).relu(), (2, 1, 4, 6), 0),
        ("one_pixel", lambda x: x.sin().clone(memory_format=CL), (2, 3, 1, 1), 0),
        ("in_map", lambda x: map_rows(lambda row: row.clone().sin().clone(), x), (3, 4), 0),
        ("layout_change", lambda x: x.sin().clone(memory_format=CL), (2, 3, 4, 5), 1),
        ("input_to_output", lambda x: x.clone(), (3, 4), 1),
        ("chain", lambda x: x.clone().clone(), (3, 4), 1),
        ("through_views", lambda x: x.view(12).clone().view(4, 3), (3, 4), 1),
        ("output_to_output", twice, (3, 4), 1),
        ("branch_returns_operand", in_cond, (3, 4), 1),
        ("scan_emits_carry", in_scan, (3, 4), 1),
    ]
)
def test_clones_left_in_edge(_, function, shape, left):
    assert through_edge(pure(function), calls(shape), RemoveClones())["clone"] == left


def snapshot(self, x):
    old = self.state.clone()
    self.state.add_(x)
    return old * self.state


def after_update(self, x):
    self.state.add_(x)
    return self.state.clone() * 2


@parameterized.expand(
    [
        ("parameter", lambda self, x: (self.weight.clone(), x + 1), 1, "a parameter"),
        ("buffer", lambda self, x: (self.state.clone(), x + 1), 1, "a buffer"),
        ("snapshot", snapshot, 1, "snapshot"),
        ("after_update", after_update, 0, "changes nothing"),
        ("parameter_read", lambda self, x: self.weight.clone() + x, 0, "changes nothing"),
    ]
)
def test_clones_of_stored_tensors(_, forward, left, reason):
    model = module(forward, weight=torch.nn.Parameter(ramp(4)), state=torch.zeros(4))
    remove = RemoveClones()
    assert through_edge(model, calls((4,)), remove)["clone"] == left
    assert [reason in decision.reason for decision in remove.record] == [True]


def change_copy(x):
    y = x.sin()
    return y.clone().add_(1) * y


def change_source(x):
    y = x.sin()
    old = y.clone()
    y[0].zero_()
    return old + y


@parameterized.expand(
    [
        ("plain", lambda x: x.sin().clone().cos(), 0),
        ("after_a_write", lambda x: x.sin().add_(1).clone().cos(), 0),
        ("copy_is_changed", change_copy, 1),
        ("source_is_changed_through_a_view", change_source, 1),
        (
            "view_needs_its_strides",
            lambda x: x.t().clone(memory_format=torch.contiguous_format).view(-1) + 1,
            1,
        ),
        ("slice_of_input_returned", lambda x: x[1:].clone(), 1),
        ("as_strided_sees_offsets", lambda x: x[1:].clone().as_strided((2,), (1,), 0) + 1, 1),
    ]
)
def test_aten_programs(_, function, left):
    program = export(pure(function), calls((3, 4))[0])
    before = str(program.graph)
    result = RemoveClones()(program).exported_program
    assert kinds(result)["clone"] == left
    assert str(program.graph) == before
    for (x,) in calls((3, 4)):
        torch.testing.assert_close(result.module()(x.clone()), function(x.clone()))


def test_a_clone_that_picks_its_consumers_layout_stays():
    model = module(lambda s, x: s.conv(x.clone(memory_format=CL)), conv=torch.nn.Conv2d(1, 3, 1))
    edge = to_edge(export(model, calls((2, 1, 4, 6))[0])).transform([RemoveClones()])
    assert kinds(edge.exported_program())["clone"] == 1


def test_adds_no_guard_and_runs_at_every_size():
    model = pure(lambda x: x.clone().sin().clone() + 1)
    all_calls = [calls((rows, 4))[0] for rows in (5, 1, 9)]
    edge = to_edge(export(model, all_calls[0], ROWS))
    size = edge.exported_program().graph.find_nodes(op="placeholder")[-1].meta["val"].shape[0]
    guards = list(size.node.shape_env.guards)
    edge = edge.transform([RemoveClones()])
    assert size.node.shape_env.guards == guards
    assert kinds(edge.exported_program())["clone"] == 0
    assert_file_matches(edge.to_executorch().buffer, model, all_calls)


def narrow_roundtrip(t):
    quantized, args = torch.ops.quantized_decomposed, (0.0625, 0, -8, 7, torch.int8)
    return quantized.dequantize_per_tensor(quantized.quantize_per_tensor(t, *args), *args)


@parameterized.expand(
    [
        ("same_scale", lambda t: int8_roundtrip(t, 0.0625), 1),
        ("other_scale", lambda t: int8_roundtrip(t, 0.1), 2),
        ("narrower_range", narrow_roundtrip, 2),
    ]
)
def test_dequantize_quantize_pairs(_, second, quantizes):
    import executorch.kernels.quantized  # noqa: F401

    model = pure(lambda x: second(int8_roundtrip(x, 0.0625).clone()))
    found = through_edge(model, calls((3, 4)), RemoveClones())
    assert found["quantized_decomposed::quantize_per_tensor"] == quantizes


def test_is_right_together_with_stock_reinplace():
    def forward(self, x, order):
        h = x.tanh()
        return h.index_put((order,), h.clone())

    all_calls = [(x, torch.tensor([2, 0, 3, 1])) for (x,) in calls((4, 3))]
    config = ExecutorchBackendConfig(run_reinplace_pass=True)
    assert through_edge(module(forward), all_calls, RemoveClones(), config=config)["clone"] == 1


def test_as_a_transform_pass_before_the_stock_partitioner():
    model, all_calls = pure(lambda x: x.clone().sigmoid().clone().cumsum(0).clone()), calls((3, 4))
    edge = to_edge_transform_and_lower(
        export(model, all_calls[0]),
        transform_passes=[RemoveClones()],
        partitioner=[XnnpackPartitioner()],
    )
    assert kinds(edge.exported_program())["clone"] == 0
    assert_file_matches(copy.copy(edge).to_executorch().buffer, model, all_calls)


def test_a_graph_module_is_refused():
    with pytest.raises(UncloneError, match="Expected an ExportedProgram"):
        RemoveClones()(export(pure(torch.sin), calls((2,))[0]).graph_module)
