"""Puts a plan into programs, spelled with the operators that torchao and PT2E would export."""

from __future__ import annotations

import importlib
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node
from torch.fx.node import map_arg

from unclone.backends.quantization.layers import (
    EMBEDDING,
    WEIGHTED,
    ancestors,
    calls_with_bodies,
    layer_weights,
    weight_of,
)
from unclone.backends.quantization.plan import Activation, QuantizationPlan
from unclone.backends.quantization.rounding import Rounded
from unclone.fx_passes.conditions import declared_sizes
from unclone.fx_passes.core import compat, ops, origin, programs, quantization, shapes
from unclone.fx_passes.core.builder import Builder, aten
from unclone.fx_passes.core.lazy_weights import LazyWeight, in_memory
from unclone.fx_passes.core.record import Record
from unclone.fx_passes.core.rewriter import Options, Rewriter
from unclone.fx_passes.core.values import digest
from unclone.fx_passes.tracing import fake_values

importlib.import_module(compat.QUANTIZED_OPERATORS)
importlib.import_module("torchao.quantization")

_torchao, _pt2e = torch.ops.torchao, torch.ops.quantized_decomposed
_DEQUANTIZE = _pt2e.dequantize_per_tensor.default
_RANGE = quantization.range_of(8)
_INT8 = (torch.int8, *_RANGE)


def written(
    methods: Mapping[str, ExportedProgram], plan: QuantizationPlan
) -> dict[str, ExportedProgram]:
    """Copies of the programs, quantized as the plan says."""
    writers = {name: _MethodQuantizer(m) for name, m in methods.items()}
    for writer in writers.values():
        writer.round_activations(plan.activations)
    for layer, weight in plan.weights.items():
        for method, node in layer.uses:
            writers[method].quantize(node, weight)
    loaded: dict[int, Tensor] = {}
    return {name: writer.finish(loaded) for name, writer in writers.items()}


def _load_float_weights(program: ExportedProgram, loaded: dict[int, Tensor]) -> None:
    """Lowering takes no lazy weight. `loaded` has those that are in memory already, by id."""
    for node, _, tensor in list(programs.stored(program)):
        if isinstance(tensor, LazyWeight) and not node.users:
            programs.drop_input(program, node)
    read = {spec.target for spec in program.graph_signature.input_specs}
    for table in (program.state_dict, program.constants):
        for key, tensor in list(table.items()):
            if isinstance(tensor, LazyWeight) and key not in read:
                del table[key]
            elif isinstance(tensor, LazyWeight):
                if id(tensor) not in loaded:
                    whole, is_parameter = in_memory(tensor), isinstance(tensor, nn.Parameter)
                    loaded[id(tensor)] = nn.Parameter(whole, False) if is_parameter else whole
                table[key] = loaded[id(tensor)]


class _MethodQuantizer:
    def __init__(self, original: ExportedProgram) -> None:
        self._program = program = declared_sizes.independent_copy(original)
        # Beside the new nodes, lowering would take those without an origin for a pass's work.
        origin.stamp(program.graph_module)
        self._rewriter = Rewriter(program, program.graph_module, Record(), Options())
        graphs = (programs.all_nodes(one.graph_module) for one in (original, program))
        self._copies = dict(zip(*graphs, strict=True))
        self._weights = layer_weights(program.graph_module)
        self._calls = {
            body.graph: call
            for call in calls_with_bodies(program.graph_module)
            for body in call.bodies
        }
        self._constants: dict[str, Node] = {}
        self._float_weights: set[Node] = set()

    def quantize(self, original: Node, rounded: Rounded) -> None:
        node = self._copies[original]
        how, build = WEIGHTED[ops.kind(node)], Builder(node)
        self._float_weights.update(ancestors(self._weights[node]))
        x = ops.nodes_in(node.args[how.input])[0]
        if rounded.precision.is_static:
            node.update_arg(how.weight, self._by_channel(node, rounded))
            return
        if how.is_stacked:
            stacks = (
                one.unflatten(0, shapes.value(weight_of(node)).shape[:2]) for one in rounded[1:]
            )
            how_rounded = rounded.precision.bits, rounded.precision.is_dynamic
            node.args = *node.args[:2], *(self._constant(one, node) for one in stacks), *how_rounded
            return
        if how.role == EMBEDDING:
            # The other arguments only affect gradients.
            node.args, node.kwargs = (self._affine(node, rounded), x), {}
            return
        biases = ops.nodes_in(
            node.args[: how.input] if how.is_transposed else [node.args[2:], node.kwargs]
        )
        # XNNPACK's backend quantizes only inputs that have rows.
        is_vector = rounded.precision.is_dynamic and shapes.value(x).dim() == 1
        if is_vector:
            x = build(aten.reshape.default, x, [1, -1])
        x = self._dynamic(node, x) if rounded.precision.is_dynamic else x
        weight = self._affine(node, rounded)
        row = [len(rounded.integers)]
        is_row = all(shapes.same_sizes(shapes.value(bias).shape, row) for bias in biases)
        call: tuple[Any, ...] = (aten.linear.default, x, weight, *biases[:is_row])
        if not is_row:
            call = aten.add.Tensor, build(*call), *biases
        if is_vector:
            call = aten.reshape.default, build(*call), row
        # The node itself becomes the last step, so that it keeps its name and its readers.
        node.target, node.args, node.kwargs = call[0], call[1:], {}

    def round_activations(self, activations: Mapping[Node, Activation]) -> None:
        own = {self._copies[node]: one for node, one in activations.items() if node in self._copies}
        known = self._rewriter.known
        constants = {
            value for value in self._program.graph.nodes if value in own and value in known
        }

        for value, (grid, readers) in own.items():
            arguments = *grid, *_RANGE, torch.int8
            if value in constants:
                self._float_weights.update(ancestors(value))
                floats = known.compute(value).contiguous()
                integers = self._constant(_pt2e.quantize_per_tensor(floats, *arguments), value)
            else:
                last = (
                    value.graph.find_nodes(op=value.op)[-1] if value.op == "placeholder" else value
                )
                build = Builder(last.next, value)
                integers = build(_pt2e.quantize_per_tensor.default, value, *arguments)
            # XNNPACK's partitioner wants a dequantize for each reader.
            for reader in map(self._copies.__getitem__, readers):
                build = Builder(reader, value if reader.op == "output" else None)
                reader.replace_input_with(value, build(_DEQUANTIZE, integers, *arguments))

    def _by_channel(self, node: Node, rounded: Rounded) -> Node:
        how, scales = WEIGHTED[ops.kind(node)], rounded.scales.flatten()
        stored = how.by_rows(rounded.integers).contiguous(), scales, torch.zeros_like(scales).long()
        arguments = int(how.is_transposed), *rounded.precision.bounds, torch.int8
        constants = (self._constant(tensor, node) for tensor in stored)
        return Builder(node)(_pt2e.dequantize_per_channel.default, *constants, *arguments)

    def _constant(self, tensor: Tensor, user: Node) -> Node:
        if call := self._calls.get(user.graph):
            position = call.add_operand(self._constant(tensor, next(iter(call.node.users))))
            return user.graph.find_nodes(op="placeholder")[position]
        if (key := digest(tensor)) not in self._constants:
            node = self._rewriter.add_constant(f"b_rounded_{key}", tensor, user)
            # ExecuTorch looks for an embedding's zero points only among parameters and buffers.
            spec = programs.inputs(self._program)[node]
            spec.kind, spec.persistent = InputKind.BUFFER, True
            self._program.state_dict[node.name] = self._program.constants.pop(node.name)
            self._constants[key] = node
        return self._constants[key]

    def _affine(self, node: Node, rounded: Rounded) -> Node:
        zeros = torch.zeros_like(rounded.scales, dtype=torch.int8)
        integers, scales, zero_points = (
            self._constant(tensor, node) for tensor in (rounded.integers, rounded.scales, zeros)
        )
        block = [1, rounded.precision.group or rounded.integers.shape[1]]
        bounds = quantization.range_of(rounded.precision.bits)
        arguments = integers, block, scales, zero_points, torch.int8, *bounds
        dtype = shapes.value(node).dtype
        return Builder(node)(_torchao.dequantize_affine.default, *arguments, dtype)

    def _dynamic(self, node: Node, x: Node) -> Node:
        def build(op: Any, *args: Any) -> Node:
            """torchao's operators are slow on fake tensors, and layers repeat."""
            with fake_values.computing(self._program.graph_module) as mode:
                fake = fake_values.result(mode, op, map_arg(args, lambda one: one.meta["val"]), {})
            return Builder(node).raw(op, args, {}, fake)

        value = shapes.value(x)
        block = [*[1] * (value.dim() - 1), shapes.value(weight_of(node)).shape[_inner(node)]]
        choose = _torchao.choose_qparams_affine.default
        chosen = build(choose, x, "ASYMMETRIC", block, *_INT8, None, None, torch.int8)
        scaling = [build(operator.getitem, chosen, position) for position in range(2)]
        integers = build(_torchao.quantize_affine.default, x, block, *scaling, *_INT8)
        dequantize = _torchao.dequantize_affine.default
        return build(dequantize, integers, block, *scaling, *_INT8, value.dtype)

    def finish(self, loaded: dict[int, Tensor]) -> ExportedProgram:
        program = self._program
        for call in self._calls.values():
            call.drop_unused()
        programs.drop_unread(program, self._float_weights)
        _load_float_weights(program, loaded)
        programs.sync_outputs(program)
        return program


def _inner(node: Node) -> int:
    """The dimension of the weight that is summed over."""
    return 0 if WEIGHTED[ops.kind(node)].is_transposed else 1
