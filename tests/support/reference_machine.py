"""Runs a `.pte` on its own arena with PyTorch's operators, for kernels that exist only on a board.

The addresses are the file's. A kernel's scratch and result are filled with garbage as it starts, so
anything that is still needed under them is lost, as it would be. State starts as garbage too.
"""

import math
from unittest import mock

import torch
import torch.nn.functional as F
from executorch.exir.dialects.edge.op.api import to_variant
from torchgen.model import SchemaKind

from unclone.backends import pte
from unclone.backends.checker.operators import known_scratch

_GARBAGE = 0x7B


def _conv2d(x, weight, bias=None, *args, **kwargs):
    """The references convolve integers, which PyTorch cannot do with a dilation."""
    bias = None if bias is None else bias.double()
    return torch.conv2d(x.double(), weight.double(), bias, *args, **kwargs).to(x.dtype)


class ReferenceMachine:
    def __init__(self, buffer):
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
        for position in known_scratch(instruction.op, len(given)):
            list(given.values())[position].fill_(_GARBAGE)
        if not any(word in packet for word in ("add", "mul", "activation", "relu", "clamp")):
            for out in outs:
                out.fill_(_GARBAGE)
        functional = to_variant(kernel, SchemaKind.functional)
        positional = [given.pop(formal.name) for formal in formals if not formal.kwarg_only]
        with mock.patch.object(F, "conv2d", _conv2d):
            results = functional(*positional, **given)
        for out, result in zip(outs, results if len(outs) > 1 else [results], strict=True):
            assert out.shape == result.shape, instruction.op
            out.copy_(result)
