"""Deep graphs. They are built directly, since stock would take minutes to lower them."""

import cProfile
import types

import pytest
import torch
from executorch.exir import memory, schema
from executorch.exir._serialize._program import PTEFile, serialize_pte_binary
from executorch.exir.tensor import TensorSpec, make_allocation_info, make_tensor_value
from torch.export import graph_signature as signatures

from unclone.backends.checker import capture_intent, check


def deep_program(count):
    """Each instruction multiplies the latest value by one from far back, so many are live."""
    live, example = count // 10, torch.empty(4, 4)
    graph = torch.fx.Graph()
    nodes, instructions = [graph.placeholder("x")], []
    for index in range(1, count + 1):
        earlier = max(0, index - live)
        out = graph.call_function(memory.alloc, (((4, 4), torch.float32),))
        args = (nodes[-1], nodes[earlier])
        nodes.append(graph.call_function(torch.ops.aten.mul.out, args, {"out": out}))
        call = schema.KernelCall(0, [index - 1, earlier, index, index])
        instructions.append(schema.Instruction(call))
    graph.output((nodes[-1],))
    values = []
    for index, node in enumerate(nodes):
        spec = node.meta["spec"] = TensorSpec.from_tensor(example)
        place = make_allocation_info(1, 64 * (index % (live + 1)))
        values.append(schema.EValue(make_tensor_value(0, place, spec)))
    x, y = signatures.TensorArgument("x"), signatures.TensorArgument(nodes[-1].name)
    signature = signatures.ExportGraphSignature(
        [signatures.InputSpec(signatures.InputKind.USER_INPUT, x, None)],
        [signatures.OutputSpec(signatures.OutputKind.USER_OUTPUT, y, None)],
    )
    method = schema.ExecutionPlan(
        name="forward",
        container_meta_type=schema.ContainerMetadata("", ""),
        values=values,
        inputs=[0],
        outputs=[count],
        chains=[schema.Chain([], [], instructions, None)],
        operators=[schema.Operator("aten::mul", "out")],
        delegates=[],
        non_const_buffer_sizes=[0, 64 * (live + 1)],
    )
    program = schema.Program(0, [method], [], [], [], schema.SubsegmentOffsets(0, []))
    module = types.SimpleNamespace(graph=graph)  # a GraphModule would spend seconds on its code
    return module, signature, bytes(serialize_pte_binary(PTEFile(program)))


def calls_to_prove(count):
    module, signature, buffer = deep_program(count)
    with cProfile.Profile() as profile:
        assert check(buffer, {"forward": capture_intent(module, signature)}) == []
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.slow
@pytest.mark.version_independent
def test_the_work_grows_in_step_with_the_program():
    assert calls_to_prove(5_000) < 15 * calls_to_prove(500)  # quadratic would be 100
