"""The list of stages: what runs for which target, and what is recorded when one declines."""

import contextlib
import dataclasses
import inspect
import re
from unittest import mock

import pytest
import torch
from attention_cases import attending, causal, one_by_one
from every_form import every_form
from executorch.backends.xnnpack.partition.xnnpack_partitioner import (
    XnnpackDynamicallyQuantizedPartitioner,
    XnnpackPartitioner,
)
from executorch.exir import to_edge_transform_and_lower
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from executorch.export import ExportRecipe
from executorch.export import export as export_with_recipe
from harness import calls, checked, decisions, export, instructions, module, pure, xnnpack_nodes
from parameterized import parameterized
from torch import nn
from torch.nn import functional as F
from with_torchao import quantize

from unclone.backends import (
    CopyAwarePartitioner,
    JoinPartitions,
    UncloneError,
    export_recipe,
    lower,
)
from unclone.backends.lowering import pipeline
from unclone.fx_passes import prepare
from unclone.fx_passes.core import ops

XNNPACK = "XnnpackBackend"
IMAGE = calls((2, 8, 12, 12), count=2)
ROWS = calls((4, 32), count=2)


def _stages_run(action):
    ran = []

    def watched(stage):
        return dataclasses.replace(stage, run=lambda on: [ran.append(stage.name), stage.run(on)])

    with mock.patch.object(pipeline, "STAGES", tuple(map(watched, pipeline.STAGES))):
        action()
    return ran


def test_the_phases_are_listed_in_the_order_in_which_they_run():
    phases = [stage.phase for stage in pipeline.STAGES]
    assert phases == sorted(phases, key=list(pipeline.Phase).index)


def test_the_stages_name_no_backend():
    modules = pipeline, pipeline.early, pipeline.late
    assert not re.search(
        "xnnpack|cortex|vulkan|core.?ml|openvino", "".join(map(inspect.getsource, modules)), re.I
    )


@pytest.mark.quick
def test_lower_runs_every_stage_and_the_recipe_all_that_it_can():
    model = nn.Sequential(nn.Linear(32, 8)).eval()
    program = export(quantize(export(model, ROWS[0]), ROWS), ROWS[0])
    by_lower = _stages_run(lambda: lower(program, fit="min", quantized_io=True))
    storage = {"cache_dtype": "int8", "caller_cache": True}
    with_a_cache = _stages_run(lambda: lower(export(attending(causal), one_by_one()[0]), **storage))
    assert {*by_lower, *with_a_cache} == {stage.name for stage in pipeline.STAGES}

    recipe = export_recipe(ExportRecipe(strict=False))
    by_recipe = _stages_run(lambda: export_with_recipe(model, [ROWS[0]], export_recipe=recipe))
    # The manual lists these.
    assert set(by_lower) - set(by_recipe) == {
        "take and return integers",
        "ask Edge's verifier",
    }
    assert by_recipe == [name for name in by_lower if name in by_recipe]


def _depthwise():
    return nn.Sequential(nn.Conv2d(8, 8, 7, padding=3, groups=8), nn.BatchNorm2d(8)).eval()


def _normed():
    return nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 8)).eval()


def _joined():
    return module(
        lambda self, x: self.conv(torch.cat([x.relu(), x.tanh()], 1)), conv=nn.Conv2d(16, 4, 1)
    )


@parameterized.expand(
    [
        ("conv2d", _depthwise, IMAGE, "convolution"),
        ("batch_norm", _depthwise, IMAGE, "_native_batch_norm_legit_no_training"),
        ("layer_norm", _normed, ROWS, "slice_copy sub native_layer_norm"),
        ("cat", _joined, IMAGE, "cat"),
    ]
)
def test_a_kept_operator_keeps_its_portable_kernel(name, make, given, kernels):
    with every_form():
        kept = checked(make(), given, keep_portable=[name])
        assert instructions(lower(export(make(), given[0]))) == [XNNPACK]
    assert [one for one in instructions(kept) if one != XNNPACK] == kernels.split()
    (guarded,) = decisions(kept, "guarded")
    assert guarded.node == name and "keep_portable" in guarded.reason


def test_an_operator_is_kept_whole_in_a_pipeline_of_the_users():
    program = prepare(export(_normed(), ROWS[0]))
    passes = [JoinPartitions(keep_portable=["layer_norm"])]
    partitioners = [CopyAwarePartitioner(keep_portable=["layer_norm"])]
    with every_form():
        edge = to_edge_transform_and_lower(program, passes, partitioners)
    assert instructions(edge.to_executorch()).count("native_layer_norm") == 1


class Taking(Partitioner):
    """Another backend. It says that it takes these kinds, until it is asked for real."""

    def __init__(self, *kinds):
        self.kinds, self.seen = kinds, []

    def partition(self, exported_program):
        self.seen.append([ops.kind(node) for node in exported_program.graph.nodes])
        wanted = [n for n in exported_program.graph.nodes if ops.kind(n) in self.kinds]
        for node in wanted if len(self.seen) == 1 else ():
            node.meta["delegation_tag"] = "all"
        tags = {"all": DelegationSpec("Other", [])} if wanted and len(self.seen) == 1 else {}
        return PartitionResult(exported_program, tags)


def _everything():
    """A form, transposes that cancel, a branch, and attention over a cache."""

    def forward(self, x, position):
        x = self.norm(self.convolutions(x).transpose(1, 2))
        token = torch.cond(position.sum() > 0, self.linear, torch.tanh, [x.sum(1)]).view(1, 1, 1, 8)
        self.keys[:, :, position] = token
        self.values[:, :, position] = token * 2
        seen = torch.arange(256) <= position[:, None]
        return F.scaled_dot_product_attention(token, self.keys, self.values, seen)

    convolutions = nn.Sequential(nn.Conv1d(4, 8, 3), nn.Tanh(), nn.Conv1d(8, 8, 3))
    caches = dict.fromkeys(("keys", "values"), torch.zeros(1, 1, 256, 8))
    layers = {"norm": nn.LayerNorm(8), "linear": nn.Linear(8, 8)}
    return module(forward, convolutions=convolutions, **layers, **caches)


def _transposes(lowered):
    return [nodes.count("XNNStaticTranspose") for nodes in xnnpack_nodes(lowered)]


@pytest.mark.quick
def test_a_second_partitioner_turns_nothing_off():
    given = [(x, torch.tensor([n])) for n, (x,) in enumerate(calls((1, 4, 12), count=2))]
    model, ours = _everything(), CopyAwarePartitioner()
    with every_form():
        both = checked(model, given, partitioners=[Taking(), ours, Taking()])
        alone = lower(export(model, given[0]))
    assert {"native_layer_norm", "addmm", "tanh"}.isdisjoint(instructions(both))
    assert any("filled" in one.reason for one in decisions(both, "rewritten"))
    assert instructions(both) == instructions(alone)
    assert _transposes(both) == _transposes(alone)


def test_what_an_earlier_partitioner_takes_reaches_it_unchanged():
    earlier, later = Taking("native_layer_norm"), Taking()
    with every_form():
        lower(export(_normed(), ROWS[0]), partitioners=[earlier, CopyAwarePartitioner()])
        lower(export(_normed(), ROWS[0]), partitioners=[later, CopyAwarePartitioner()])
    assert "native_layer_norm" in earlier.seen[-1] and "native_layer_norm" not in later.seen[-1]


@parameterized.expand([(XnnpackPartitioner,), (XnnpackDynamicallyQuantizedPartitioner,)])
def test_a_stock_partitioner_beside_ours_keeps_clear_of_faults_too(stock):
    model = module(
        lambda self, x: torch.addmm(self.b, x, self.w, alpha=2), w=ROWS[1][0].T, b=torch.ones(4)
    )
    lowered = checked(model, ROWS, partitioners=[CopyAwarePartitioner(), stock()])
    assert "addmm" in instructions(lowered)


@parameterized.expand([("cumprod", False), ("sin", True)])
def test_an_operator_without_a_kernel_is_left_to_a_backend_that_takes_it(kind, is_rewritten):
    program, other = export(module(lambda _, x: x.sin().cumprod(0)), calls((3,))[0]), Taking(kind)
    # It takes nothing in the end, so the lowering fails if it has been left the operator.
    with contextlib.nullcontext() if is_rewritten else pytest.raises(UncloneError, match="cumprod"):
        lower(program, partitioners=[other])
    assert ("cumprod" not in other.seen[-1]) == is_rewritten


def test_a_stage_that_cannot_run_says_why():
    lowered = checked(_normed(), ROWS, partitioners=[XnnpackPartitioner()])
    reasons = {one.op: one.reason for one in decisions(lowered, "declined")}
    reason = reasons["rewrite operators and delegates for XNNPACK"]
    assert reason == "it needs CopyAwarePartitioner in place of XnnpackPartitioner"


@parameterized.expand(
    [
        ("no_operator", torch.erf, "XNNPACK has no such operator"),
        ("dtype", lambda x: x.long() * x.long(), "XNNPACK does not take it in int64"),
        ("config", lambda x: x.softmax(0), "dim must be the last dim"),
        ("fault", lambda x: F.avg_pool2d(x[None], 2), "for 4-D tensors only"),
        ("form_is_slower", lambda x: F.layer_norm(x, [32]), "at this size"),
        ("form_in_float64", lambda x: F.layer_norm(x.double(), [32]), "float32 and float16 only"),
    ]
)
def test_a_portable_operator_has_the_reason_that_decided_it(_, function, reason):
    lowered = lower(export(pure(lambda x: function(x).cos()), ROWS[0]))
    assert any(reason in one.reason for one in decisions(lowered, "declined"))


@parameterized.expand([("xnnpack",), ("portable",)])
def test_nothing_is_declined_where_nothing_was_left_out(backend):
    lowered = lower(export(nn.Linear(32, 8), ROWS[0]), backend=backend)
    assert decisions(lowered, "declined") == []
