"""Builds small modules, lowers them, and runs the result on the real runtime against eager."""

import copy
import itertools
from collections import Counter

import torch
from arm_host import arm_runners
from executorch.exir import ExecutorchBackendConfig, to_edge
from torch import nn
from torch.utils import _pytree as pytree

from unclone.backends import Runner, lower, pte
from unclone.backends.pte.delegate_blobs import xnnpack_graph
from unclone.backends.pte.xnnpack_operators import XnnGraph
from unclone.backends.testing import assert_matches_eager
from unclone.fx_passes.core import ops, programs

CL = torch.channels_last
_ON_NUMBERS = ("executorch_prim::", "aten::sym_size")
BACKENDS = ("portable", "xnnpack")


def module(function, **members):
    """A module whose forward is `function(self, ...)`. Tensors become buffers."""
    built = type("Model", (nn.Module,), {"forward": function})()
    for name, value in members.items():
        if isinstance(value, (nn.Module, nn.Parameter)):
            setattr(built, name, copy.deepcopy(value))
        else:
            built.register_buffer(name, value.clone())
    return built.eval().requires_grad_(False)


def pure(function):
    def forward(self, *inputs):
        return function(*inputs)

    return module(forward)


def ramp(*shape):
    return (torch.arange(torch.Size(shape).numel()) * 0.25 + 1).reshape(shape)


def calls(*shapes, count=3):
    generator = torch.Generator().manual_seed(0)
    return [tuple(torch.randn(s, generator=generator) for s in shapes) for _ in range(count)]


def export(model, inputs, dynamic=None):
    collection = None
    inputs = copy.deepcopy(inputs)
    if dynamic:
        collection = torch.export.ShapesCollection()
        for tensor, dims in zip(inputs, dynamic, strict=False):
            collection[tensor] = dims
    return torch.export.export(copy.deepcopy(model), inputs, dynamic_shapes=collection)


def in_four_bits(model):
    """Quantizes its linears as a user of torchao would."""
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_
    from torchao.utils import unwrap_tensor_subclass

    quantize_(model, Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32)))
    unwrap_tensor_subclass(model)


def checked(model, all_calls, dynamic=None, **options):
    """Lower with unclone, and assert that every call matches eager."""
    lowered = lower(export(model, all_calls[0], dynamic), **options)
    assert_matches_everywhere(lowered, model, all_calls)
    return lowered


def assert_matches_everywhere(lowered, model, all_calls, data_path=None, **tolerance):
    """From Python on this machine, and from C++ on each Arm processor and kind of arena."""
    runners = [("Python", Runner(lowered, data_path=data_path))]
    for where, runner in itertools.chain(runners, arm_runners(lowered, data_path=data_path)):
        try:
            assert_matches_eager(runner, copy.deepcopy(model), all_calls, **tolerance)
        except AssertionError as error:
            raise AssertionError(f"{where}: {error}") from None


def assert_file_matches(buffer, model, all_calls, **tolerance):
    """For a `.pte` from any pipeline. Its outputs are the mutated inputs, then the user's."""
    runner, model = Runner(bytes(buffer)), copy.deepcopy(model)
    for inputs in all_calls:
        actual = runner.run_flat("forward", pytree.tree_leaves(copy.deepcopy(inputs)))
        expected = pytree.tree_leaves(model(*copy.deepcopy(inputs)))
        torch.testing.assert_close(actual[-len(expected) :], expected, equal_nan=True, **tolerance)


def through_edge(model, all_calls, *passes, dynamic=None, config=None, **tolerance):
    """Apply passes between stock's `to_edge` and `to_executorch`; return the graph's operators."""
    edge = to_edge(export(model, all_calls[0], dynamic)).transform(list(passes))
    found = kinds(edge.exported_program())
    buffer = edge.to_executorch(config or ExecutorchBackendConfig()).buffer
    assert_file_matches(buffer, model, all_calls, **tolerance)
    return found


def kinds(program):
    return Counter(
        ops.kind(node)
        for inner in programs.graph_modules(program.graph_module)
        for node in inner.graph.nodes
        if node.op == "call_function"
    )


def instructions(lowered, method="forward"):
    """Operator names without namespace or overload; a delegate call is its backend's name.

    The check of the inputs' sizes, with which a dynamic method starts, is left out.
    """
    listed = pte.read_program(getattr(lowered, "buffer", lowered)).methods[method].instructions
    names = [(i.op or i.kind).split("::")[-1].split(".")[0] for i in listed]
    on_numbers = itertools.takewhile(lambda i: i.op.startswith(_ON_NUMBERS), listed)
    end = len(list(on_numbers)) + 1
    return names[end:] if names[end - 2 : end] == ["sym_ite", "scalar_tensor"] else names


def xnnpack_nodes(lowered):
    """The node types in each delegate's serialized graph."""
    method = pte.read_program(getattr(lowered, "buffer", lowered)).methods["forward"]
    graphs = [xnnpack_graph(delegate.blob) for delegate in method.delegates]
    return [[node["xnode_union_type"] for node in graph["xnodes"]] for graph in graphs]


def xnnpack_operators(lowered):
    """Those of all delegates of `forward`."""
    delegates = pte.read_program(lowered.buffer).methods["forward"].delegates
    return [operator for delegate in delegates for operator in XnnGraph(delegate.blob).operators]


def decisions(lowered, action):
    return [decision for decision in lowered.report.decisions if decision.action == action]
