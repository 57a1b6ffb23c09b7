"""Every combination of our stages in a user's own pipeline."""

import itertools

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.backend.test.op_partitioner_demo import AddMulPartitionerDemo
from executorch.exir.pass_base import ExportPass
from executorch.exir.passes import MemoryPlanningPass
from harness import (
    BACKENDS,
    assert_file_matches,
    calls,
    checked,
    export,
    instructions,
    module,
    ramp,
)
from parameterized import parameterized
from torch import nn

from unclone.backends import (
    ArenaPlanner,
    CopyAwarePartitioner,
    JoinPartitions,
    UncloneError,
    lower,
    pte,
)
from unclone.fx_passes import RemoveCopies, prepare

pytestmark = pytest.mark.slow


def decode(self, x, position):
    query = self.project(x.clone()).unsqueeze(0)
    old = self.cache.clone()
    self.cache[:, position] = query * 0.5
    attended = nn.functional.scaled_dot_product_attention(query, self.cache, self.cache)
    return attended.view(-1).clone() + old.sum(1)[0], x.clone()


def decoder():
    torch.manual_seed(0)
    return module(decode, project=nn.Linear(4, 4), cache=torch.zeros(1, 6, 4))


CALLS = [(x, torch.tensor([n])) for n, (x,) in enumerate(calls((1, 4)))]


@parameterized.expand(itertools.product([False, True], repeat=4))
@pytest.mark.long
def test_every_combination(prepared, passes, partitioner, planner):
    program = export(decoder(), CALLS[0])
    edge = to_edge_transform_and_lower(
        prepare(program) if prepared else program,
        transform_passes=[RemoveCopies(), JoinPartitions()] if passes else None,
        partitioner=[CopyAwarePartitioner() if partitioner else XnnpackPartitioner()],
    )
    planning = ArenaPlanner() if planner else MemoryPlanningPass()
    manager = edge.to_executorch(ExecutorchBackendConfig(memory_planning_pass=planning))
    assert_file_matches(manager.buffer, decoder(), CALLS)
    assert ("index_put_" in instructions(manager)) == (planner and prepared)
    assert ("full_like" in instructions(manager)) == (not prepared and not passes)


@parameterized.expand(BACKENDS)
def test_the_settings_of_optimum_executorch(backend):
    lowered = checked(
        decoder(),
        CALLS,
        backend=backend,
        compile_config=EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=True),
        backend_config=ExecutorchBackendConfig(
            do_quant_fusion_and_const_prop=True,
            memory_planning_pass=MemoryPlanningPass(alloc_graph_input=False),
        ),
    )
    method = pte.read_program(lowered.buffer).methods["forward"]
    assert [method.values[index].mem_id for index in method.inputs] == [None, None]
    assert "index_put_" in instructions(lowered)


@parameterized.expand(BACKENDS)
def test_outputs_that_the_caller_allocates(backend):
    planning = MemoryPlanningPass(alloc_graph_output=False)
    config = ExecutorchBackendConfig(memory_planning_pass=planning)
    lowered = checked(decoder(), CALLS, backend=backend, backend_config=config)
    method = pte.read_program(lowered.buffer).methods["forward"]
    assert [method.values[index].mem_id for index in method.outputs] == [None, None]


def test_a_users_own_pass_and_planner_are_kept():
    seen = []

    class Watching(ExportPass):
        def call(self, graph_module):
            seen.append("pass")
            return super().call(graph_module)

    class Planning(MemoryPlanningPass):
        def run(self, graph_module, graph_signature=None):
            seen.append("planner")
            return super().run(graph_module, graph_signature)

    config = ExecutorchBackendConfig(memory_planning_pass=Planning())
    checked(decoder(), CALLS, transform_passes=[Watching()], backend_config=config)
    assert seen == ["pass", "planner"]
    with pytest.raises(UncloneError, match="Donation needs unclone's planner"):
        lower(export(decoder(), CALLS[0]), backend_config=config, donate=["x"])


def test_another_backends_delegate_is_never_written_in_place():
    model = module(lambda self, x: self.state.add_(x.clone()).sum(), state=ramp(2, 2))
    lowered = lower(export(model, calls((2, 2))[0]), partitioners=[AddMulPartitionerDemo()])
    method = pte.read_program(lowered.buffer).methods["forward"]
    (call,) = [i for i in method.instructions if i.kind == "delegate"]
    assert call.op == "BackendWithCompilerDemo"
    assert len({method.values[index].offset for index in call.args}) == 3
    assert "copy_" in instructions(lowered)
