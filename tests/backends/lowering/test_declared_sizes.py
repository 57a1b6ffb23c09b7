"""A file takes every size that the user declared, and the user's program stays as it was."""

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from harness import BACKENDS, assert_file_matches, assert_matches_everywhere, calls, checked, module
from parameterized import parameterized
from torch import nn
from torch.export import Dim, export
from with_torchao import quantize

from unclone.backends import (
    ArenaPlanner,
    CopyAwarePartitioner,
    JoinPartitions,
    UncloneError,
    lower,
    lower_verified,
    pte,
)
from unclone.backends.stock import lower_stock
from unclone.backends.verify import largest_sizes
from unclone.backends.verify.verification import verify
from unclone.fx_passes import RemoveCopies, prepare
from unclone.fx_passes.core import programs, shapes

MOST = 128


def layer(make):
    torch.manual_seed(0)
    return module(lambda self, x: self.layer(x), layer=make())


def encoder():
    return layer(lambda: nn.TransformerEncoderLayer(64, 4, 128, batch_first=True))


def convolution():
    return layer(lambda: nn.Conv2d(3, 4, 3))


def with_state():
    def forward(self, x):
        self.total.add_(self.layer(x).sum(0))
        return self.total * 2

    return module(forward, layer=nn.Conv1d(3, 4, 3), total=torch.ones(4, 6))


# None is the dynamic size.
MODELS = {
    "encoder": (encoder, (1, None, 64)),
    "convolution": (convolution, (None, 3, 8, 8)),
    "transposed": (lambda: layer(lambda: nn.ConvTranspose2d(3, 4, 2)), (None, 3, 4, 4)),
    "with_state": (with_state, (None, 3, 8)),
}


def case(name, example=5):
    make, shape = MODELS[name]
    sized = [[n if size is None else size for size in shape] for n in (example, MOST, 1, 16)]
    dynamic = ({shape.index(None): Dim("n", min=1, max=MOST)},)
    return make(), [calls(one, count=1)[0] for one in sized], dynamic


def exported(name):
    model, all_calls, dynamic = case(name)
    return model, all_calls, export(model, all_calls[0], dynamic_shapes=dynamic)


def assumptions(program):
    (given,) = programs.user_inputs(program)
    known = shapes.value(given).fake_mode.shape_env
    return dict(known.var_to_range), list(known.guards), dict(known.replacements)


@parameterized.expand([(name, backend) for name in MODELS for backend in BACKENDS])
def test_a_short_example_keeps_the_declared_maximum(name, backend):
    checked(*case(name), backend=backend)


def test_a_long_example_keeps_the_declared_minimum():
    checked(*case("convolution", example=20))


def test_a_quantized_convolution_keeps_its_batch():
    model, all_calls, dynamic = case("convolution")
    quantized = quantize(export(model, all_calls[0], dynamic_shapes=dynamic), all_calls)
    lowered = lower(export(quantized, all_calls[0], dynamic_shapes=dynamic))
    assert_matches_everywhere(lowered, quantized, all_calls)


@parameterized.expand([("lower", lower), ("stock", lower_stock), ("prepare", prepare)])
def test_the_callers_program_is_unchanged(_, use):
    *_, program = exported("convolution")
    before = assumptions(program)
    result = use(program)
    if use is prepare:
        to_edge_transform_and_lower(result).to_executorch()
    assert assumptions(program) == before


@parameterized.expand(["encoder", "convolution"])
def test_our_passes_keep_the_range_in_a_pipeline_of_the_users(name):
    model, all_calls, program = exported(name)
    passes = [RemoveCopies(), JoinPartitions()]
    edge = to_edge_transform_and_lower(program, passes, [CopyAwarePartitioner()])
    config = ExecutorchBackendConfig(memory_planning_pass=ArenaPlanner())
    assert_file_matches(edge.to_executorch(config).buffer, model, all_calls, atol=1e-4, rtol=1e-4)


def test_stock_loses_the_maximum_and_we_recover_it():
    model, all_calls, program = exported("convolution")
    stock = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    method = pte.read_program(stock.to_executorch().buffer).methods["forward"]
    assert method.tensor(method.inputs[0]).shape[0] == 15
    assert_matches_everywhere(lower(program), model, all_calls)


@parameterized.expand([(lambda n: n < 50, "at most 49"), (lambda n: n == 5, "fixed .* at 5")])
def test_any_other_narrowing_is_refused(question, cause):
    def asking(graph_module):
        (*_, given) = graph_module.graph.find_nodes(op="placeholder")
        assert question(shapes.value(given).shape[0])
        return torch.fx.passes.infra.pass_base.PassResult(graph_module, False)

    *_, program = exported("convolution")
    before = assumptions(program)
    with pytest.raises(UncloneError, match=cause) as refusal:
        lower(program, transform_passes=[asking])
    assert "dimension 0 of 'x'" in str(refusal.value)
    assert assumptions(program) == before


def test_verification_finds_a_file_that_takes_less():
    model, all_calls, program = exported("convolution")
    short = export(model, all_calls[0], dynamic_shapes=({0: Dim("n", min=1, max=MOST - 1)},))
    assert verify(lowered := lower(short), short).calls == 5
    with pytest.raises(UncloneError, match=r"takes at most \[127,"):
        verify(lowered, program)


def test_verification_says_how_far_it_could_afford_to_go(monkeypatch):
    *_, program = exported("convolution")
    monkeypatch.setattr(largest_sizes, "MOST_BYTES", 40 * 4 * 6 * 6 * 4)
    (note,) = lower_verified(program).verification.notes
    assert "up to a size of 32 of 128" in note


def test_a_range_that_the_model_checks_for_itself_is_no_loss():
    def forward(self, x):
        torch._check(x.shape[0] <= 40)
        return self.layer(x)

    model, all_calls = module(forward, layer=nn.Conv2d(3, 4, 3)), calls((5, 3, 8, 8))
    program = export(model, all_calls[0], dynamic_shapes=({0: Dim.DYNAMIC(max=MOST)},))
    assert_matches_everywhere(lower(program), model, [*all_calls, *calls((40, 3, 8, 8), count=1)])


def test_a_program_with_a_size_that_depends_on_data_can_be_lowered_again():
    def forward(self, x):
        count = (x[:, 0] > 0).sum().clamp(min=2).item()
        torch._check(count >= 2), torch._check(count <= 6)
        return x[:count].sum(0)

    model, given = module(forward), calls((6, 4))
    program = export(model, given[0])
    assert lower(program).buffer == (again := lower(program)).buffer
    assert_matches_everywhere(again, model, given)


def test_a_size_without_a_maximum_is_told_its_limit():
    model = module(lambda self, x: x * 2)
    program = export(model, (torch.ones(5, 3),), dynamic_shapes=({0: Dim("n"), 1: Dim.AUTO},))
    with pytest.warns(match="dimension 0 of 'x' has no maximum.*at most the example's 5"):
        lowered = lower(program, backend="portable")
    assert_matches_everywhere(lowered, model, calls((4, 3)))
    assert "x.shape[0] <= 5 and x.shape[1] <= 3" in str(lowered.report.decisions)


@parameterized.expand(
    [
        (
            "input",
            lambda self, x: x * 2,
            10**9,
            r"'x', of shape \[1000000000, 128\], would take 477",
        ),
        ("inside", lambda self, x: (x @ x.T).softmax(1) @ x, 10**6, "The arena would take"),
    ]
)
def test_memory_that_no_device_has_is_refused(_, forward, most, message):
    program = export(
        module(forward), (torch.ones(5, 128),), dynamic_shapes=({0: Dim("n", max=most)},)
    )
    with pytest.raises(UncloneError, match=message):
        lower(program, backend="portable")
