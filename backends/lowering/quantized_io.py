"""Takes the quantization of inputs and outputs out of a program, and leaves it to the caller."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from executorch.exir.passes.quantize_io_pass import get_config_method_name
from executorch.exir.tensor import scalar_type_enum
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from unclone.backends.report import QuantizedTensor
from unclone.fx_passes.core import compat, ops, programs, quantization, shapes
from unclone.fx_passes.core.errors import UncloneError

_PARAMETERS = ("scale", "zero_point", "quant_min", "quant_max", "dtype")

Programs = dict[str, ExportedProgram]


def without_float_ends(
    given: Mapping[str, ExportedProgram],
) -> tuple[Programs, list[QuantizedTensor]]:
    """Copies of the programs with integer inputs and outputs, and how the caller converts each."""
    edited = {name: compat.copy_program(program) for name, program in given.items()}
    found = []
    for name, program in edited.items():
        found += [*_inputs(name, program), *_outputs(name, program)]
        programs.sync_outputs(program)
    if not found:
        raise UncloneError(
            "`quantized_io` needs an input that is only quantized, or an output that is only "
            "dequantized, with one fixed scale. Quantize the program statically with PT2E first."
        )
    return edited, found


def constant_methods(tensors: list[QuantizedTensor]) -> dict[str, Any]:
    """The scales and zero points as methods, named as by `QuantizeInputs` and `QuantizeOutputs`."""
    methods = {}
    for tensor in tensors:
        dtype = scalar_type_enum(getattr(torch, tensor.dtype))
        numbers = (tensor.scale, tensor.zero_point, tensor.quant_min, tensor.quant_max, int(dtype))
        prefix = None if tensor.method == "forward" else tensor.method
        for key, number in zip(("scale", "zp", *_PARAMETERS[2:]), numbers, strict=True):
            methods[get_config_method_name(prefix, tensor.kind, tensor.position, key)] = number
    return methods


def _parameters(node: Any, kind: str) -> tuple[Any, ...] | None:
    if not isinstance(node, Node) or ops.kind(node) != kind or len(node.all_input_nodes) != 1:
        return None
    *numbers, dtype = (ops.arguments(node)[name] for name in _PARAMETERS)
    return str(dtype).removeprefix("torch."), *numbers


def _inputs(method: str, program: ExportedProgram) -> list[QuantizedTensor]:
    found = []
    for position, node in enumerate(programs.user_inputs(program)):
        readers = [user for user in node.users if ops.kind(user) != "sym_size"]
        ways = {_parameters(reader, quantization.QUANTIZE_PER_TENSOR) for reader in readers}
        if len(ways) != 1 or (parameters := ways.pop()) is None:
            continue
        node.meta["val"] = shapes.value(readers[0])
        node.meta.pop(compat.TENSOR_META, None)
        for reader in readers:
            reader.replace_all_uses_with(node)
            node.graph.erase_node(reader)
        found.append(QuantizedTensor(method, "input", position, *parameters))
    compat.forget_example_inputs(program)
    return found


def _outputs(method: str, program: ExportedProgram) -> list[QuantizedTensor]:
    output, found = program.graph.output_node(), []
    results: list[Any] = list(output.args[0])
    specs = program.graph_signature.output_specs
    own = [at for at, spec in enumerate(specs) if spec.kind == OutputKind.USER_OUTPUT]
    for position, at in enumerate(own):
        node = results[at]
        parameters = _parameters(node, quantization.DEQUANTIZE_PER_TENSOR)
        if parameters:
            results[at] = ops.first(node)
            output.args = (tuple(results),)
            if not node.users:
                node.graph.erase_node(node)
            found.append(QuantizedTensor(method, "output", position, *parameters))
    return found
