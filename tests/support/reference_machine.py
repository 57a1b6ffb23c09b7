"""Runs a `.pte` on its own arena with PyTorch's operators, for kernels that exist only on a board.

The addresses are the file's. A kernel's scratch and result are filled with garbage as it starts, so
anything that is still needed under them is lost, as it would be. State starts as garbage too.

The references take any shape, but the real kernels choose their code by it. `paths` collects those
choices, so that a test can hold a tiled file to the choices of the whole.
"""

import math
from unittest import mock

import torch
import torch.nn.functional as F
from executorch.backends.cortex_m.library import cmsis_nn
from executorch.exir.dialects.edge.op.api import to_variant
from torchgen.model import SchemaKind

from unclone.backends import pte
from unclone.backends.checker.operators import known_scratch, tolerates_overlap

_GARBAGE = 0x7B


def _conv2d(x, weight, bias=None, *args, **kwargs):
    """The references convolve integers, which PyTorch cannot do with a dilation."""
    bias = None if bias is None else bias.double()
    return torch.conv2d(x.double(), weight.double(), bias, *args, **kwargs).to(x.dtype)


def _convolution_path(name, given, out):
    """The layer, whether it takes the 1×N code, and the scratch that CMSIS-NN asks for and gets."""
    x, weight, is_depthwise = given["input"], given["weight"], "depthwise" in name
    if not name.endswith("_nhwc"):
        x, out = x.permute(0, 2, 3, 1), out.permute(0, 2, 3, 1)
    geometry = {f"{key}_hw": given[key][:2] for key in ("stride", "padding", "dilation")}
    stride, padding, dilation = geometry.values()
    is_1x1 = [*weight.shape[1:3], *dilation] == [1] * 4 and not any(padding)
    is_1xn = x.shape[1] == weight.shape[1] == dilation[1] == 1 and stride[1] * x.shape[3] % 4 == 0
    sizer, filters = cmsis_nn.convolve_wrapper_buffer_size, list(weight.shape)
    if is_depthwise:
        sizer, filters = (
            cmsis_nn.depthwise_conv_wrapper_buffer_size,
            [*filters[3:], *filters[1:3], 1],
        )
        geometry["ch_mult"] = given["depth_multiplier"]
    shapes = {"input_nhwc": list(x.shape), "filter_nhwc": filters, "output_nhwc": list(out.shape)}
    needs = tuple(
        sizer(processor, cmsis_nn.DataType.A8W8, **shapes, **geometry)
        for processor in (cmsis_nn.Backend.MVE, cmsis_nn.Backend.DSP)
    )
    layer = hash(weight.numpy().tobytes())
    return name, layer, is_1xn and not is_1x1, needs, given["scratch"].numel()


def _pad_is_misread(tensor):
    """The kernel takes one channel or one pixel for channels-last, whatever the tensor's order."""
    is_contiguous = list(tensor.dim_order) == [0, 1, 2, 3]
    return is_contiguous and (tensor.shape[1] == 1 or tuple(tensor.shape[2:]) == (1, 1))


class ReferenceMachine:
    def __init__(self, buffer):
        self.paths = set()
        self._program = pte.read_program(buffer)
        self._method = self._program.methods["forward"]
        sizes = self._method.arenas.items()
        self._arenas = {i: torch.full((size,), _GARBAGE, dtype=torch.uint8) for i, size in sizes}

    def __call__(self, *inputs):
        for index, given in zip(self._method.inputs, inputs, strict=True):
            self._value(index).copy_(given)
        for instruction in self._method.instructions:
            self._call(instruction)
        return [self._value(index).clone() for index in self._method.outputs]

    def _bytes(self, tensor):
        if tensor.mem_id is not None:
            return self._arenas[tensor.mem_id][tensor.offset : tensor.offset + tensor.nbytes]
        data = self._program.constants[tensor.data_index][: tensor.nbytes]
        return torch.tensor(list(data), dtype=torch.uint8)

    def _value(self, index):
        value = self._method.values[index] if index >= 0 else None
        if isinstance(value, pte.ValueList):
            return [self._value(item) for item in value.items]
        if not isinstance(value, pte.Tensor):
            return value
        order, shape = value.dim_order, value.shape
        strides = [
            math.prod(shape[d] for d in order[order.index(dim) + 1 :]) for dim in range(len(shape))
        ]
        dtype = getattr(torch, value.dtype)
        if not value.nbytes:
            return torch.empty(shape, dtype=dtype)
        return self._bytes(value).view(dtype).as_strided(shape, strides)

    def _call(self, instruction):
        if instruction.op == "aten::copy_":
            self._value(instruction.args[0]).copy_(self._value(instruction.args[1]))
            return
        namespace, name = instruction.op.split("::")
        packet, overload = name.split(".")
        kernel = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
        formals = kernel._schema.arguments
        given = dict(
            zip((f.name for f in formals), map(self._value, instruction.args), strict=False)
        )
        for formal in formals:
            if "ScalarType" in str(formal.real_type) and given[formal.name] is not None:
                given[formal.name] = getattr(torch, pte.SCALAR_TYPES[given[formal.name]][0])
        outs = [given.pop(formal.name) for formal in formals if formal.is_out]
        if namespace == "cortex_m" and "conv2d" in packet and "transpose" not in packet:
            self.paths.add(_convolution_path(packet, given, outs[0]))
        if instruction.op == "cortex_m::pad.out":
            self.paths.add((packet, _pad_is_misread(self._method.tensor(instruction.args[0]))))
        for position in known_scratch(instruction.op, len(given)):
            list(given.values())[position].fill_(_GARBAGE)
        if not tolerates_overlap(instruction.op, 0):
            for out in outs:
                out.fill_(_GARBAGE)
        functional = to_variant(kernel, SchemaKind.functional)
        positional = [given.pop(formal.name) for formal in formals if not formal.kwarg_only]
        with mock.patch.object(F, "conv2d", _conv2d):
            results = functional(*positional, **given)
        for out, result in zip(outs, results if len(outs) > 1 else [results], strict=True):
            assert out.shape == result.shape, instruction.op
            out.copy_(result)
