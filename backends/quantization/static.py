"""Static int8 with PT2E, for the layers that XNNPACK runs faster that way."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from unclone.backends.quantization import layers
from unclone.backends.quantization.exporting import export_like
from unclone.backends.quantization.progress import numbered
from unclone.backends.quantization.settings import Quantization, is_named
from unclone.backends.quantization.workload import Workload
from unclone.fx_passes.core import ops, origin, shapes
from unclone.fx_passes.core.compat import pytree
from unclone.fx_passes.core.record import Record
from unclone.fx_passes.core.rewriter import decision

# XNNPACK's int8 kernels for depthwise convolutions go up to 5×5.
_MOST_DEPTHWISE_TAPS = 25
# PT2E quantizes these too. That pays only between layers that work in integers anyway.
_JOINS = frozenset("add mul cat adaptive_avg_pool2d".split())
# These keep a value in integers, or are folded into the layer before them.
_PASSING = {"batch_norm", "relu", "relu6", "hardtanh", "max_pool2d", "mean", "dropout", "flatten"}
_PASSING |= {"contiguous", "slice", *ops.RESHAPES, *ops.PERMUTES}


def statically_quantized(
    methods: Mapping[str, ExportedProgram],
    settings: Quantization,
    workload: Workload,
    record: Record,
    progress: Callable[[str], None],
) -> dict[str, ExportedProgram]:
    # One copy of all, so that the methods still share their state, and the caller's is not touched.
    modules = copy.deepcopy({name: one.module(check_guards=False) for name, one in methods.items()})
    initial = {name: copy.deepcopy(dict(one.named_buffers())) for name, one in modules.items()}
    observed = {
        name: prepare_pt2e(module, _quantizer(module, settings, record))
        for name, module in modules.items()
    }

    def run(name: str, *inputs: Any) -> Any:
        args, kwargs = pytree.tree_unflatten(inputs, methods[name].call_spec.in_spec)
        return observed[name](*args, **kwargs)

    with torch.no_grad():
        for _, sample in numbered(workload.calibration, "calibrating", progress):
            workload.drive(run, sample)
        for name, module in observed.items():
            for key, state in module.named_buffers():
                if key in initial[name]:
                    state.copy_(initial[name][key])
    return {name: export_like(convert_pt2e(observed[name]), one) for name, one in methods.items()}


def _quantizer(module: GraphModule, settings: Quantization, record: Record) -> Any:
    spared, integer = set(), set()
    for node in module.graph.nodes:
        if (how := layers.weighted(node)) and how.role != layers.EMBEDDING:
            if is_named(origin.of(node).module, settings.keep_float):
                spared.add(node)
            elif reason := _why_float(node):
                record.add(decision(node, "declined", f"it is not quantized: {reason}"))
                spared.add(node)
            else:
                integer.add(node)
    between = _between(module, integer)
    spared |= {n for n in module.graph.nodes if _kind(n) in _JOINS and n not in between}
    config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True)
    quantizer = xnnpack_quantizer.XNNPACKQuantizer().set_global(config)
    return quantizer.set_filter_function(lambda node: node not in spared)


def _why_float(node: Node) -> str | None:
    weight = layers.weight_of(node)
    if weight.op != "get_attr":
        return "its weight is computed"
    if ops.kind(node) in ("addmm", "mm", "matmul"):
        return "PT2E quantizes it only as `linear`"
    shape = shapes.value(weight).shape
    is_depthwise = ops.arguments(node).get("groups", 1) > 1 and shape[1] == 1
    if is_depthwise and math.prod(shape[2:]) > _MOST_DEPTHWISE_TAPS:
        return "a depthwise convolution with a kernel this large is slower in int8"
    return None


def _kind(node: Node) -> str:
    return ops.kind(node).removesuffix("_")


def _between(module: GraphModule, integer: set[Node]) -> set[Node]:
    """The operators that get only integers from these layers, and pass them on to one."""
    fed = set(integer)
    for node in module.graph.nodes:
        operands = [n for n in node.all_input_nodes if shapes.is_tensor(n) and n.op != "get_attr"]
        if _kind(node) in _JOINS | _PASSING and operands and fed.issuperset(operands):
            fed.add(node)
    feeding = set(integer)
    for node in reversed(module.graph.nodes):
        if node in fed and not feeding.isdisjoint(node.users):
            feeding.add(node)
    return feeding
