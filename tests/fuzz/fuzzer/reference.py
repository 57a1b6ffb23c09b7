"""A generated model in eager mode, which is the reference, and as it is exported."""

import copy
from contextlib import nullcontext
from typing import NamedTuple
from unittest import mock

import unclone.backends  # noqa: F401  (loads the runtime before any kernel library)
from unclone.fx_passes import exportable_libraries

# isort: split
import torch
from with_torchao import quantize


class Discarded(Exception):
    """Eager or torch.export rejects the program, or rounding could decide its result."""


class Result(NamedTuple):
    """A call's outputs, and what its inputs hold afterwards."""

    method: str
    outputs: list
    inputs: list

    @property
    def tensors(self):
        return [*self.outputs, *self.inputs]


def values(salt, *shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(salt)) * 4 - 2


def as_if_trained(layer):
    """A new batch norm or PReLU treats all channels alike, which would hide a wrong fusion."""
    for salt, (name, tensor) in enumerate(layer.state_dict().items()):
        if tensor.is_floating_point():
            drawn = values(salt, *tensor.shape) * 0.75
            tensor.copy_(drawn.abs() + 0.5 if name == "running_var" else drawn)
    return layer


def torchvision_ops():
    import torchvision

    return torchvision.ops


def _cond(predicate, if_true, if_false, operands):
    return (if_true if predicate else if_false)(*operands)


def _map_rows(body, rows):
    return torch.stack([body(row) for row in rows])


def _scan(body, carry, rows):
    emitted = []
    for row in rows:
        carry, result = body(carry, row)
        emitted.append(result)
    return carry, torch.stack(emitted)


def _while_loop(goes_on, body, carries):
    while goes_on(*carries):
        carries = body(*carries)
    return carries


# torch's own versions compile even in eager mode, which is slow and no independent reference.
PLAIN_CONTROL_FLOW = {
    "cond": _cond,
    "map_rows": _map_rows,
    "scan": _scan,
    "while_loop": _while_loop,
}


def _call(model, method, inputs, mode=None):
    function = getattr(model, method)
    plain = mock.patch.dict(function.__globals__, PLAIN_CONTROL_FLOW)
    with torch.no_grad(), plain, mode or nullcontext():
        return Result(method, [output.clone() for output in function(*inputs)], inputs)


def run_eager(model, calls, mode=None):
    """The result of each call, from the model's first state."""
    model = copy.deepcopy(model)
    return [_call(model, method, inputs, mode) for method, inputs in calls]


def with_ruled_out(program, call, name):
    """The inputs of a call, with this one's value that is ruled out."""
    method, inputs = program["make_calls"]()[call]
    pairs = zip(program["INPUT_NAMES"][method], inputs, strict=True)
    return [program["RULED_OUT"][name].clone() if own == name else x for own, x in pairs]


def inputs_that_fail(model, program):
    """For each call, the inputs whose other value must fail it and leave the state as it is."""
    model, found = copy.deepcopy(model), []
    for call, (method, inputs) in enumerate(program["make_calls"]()):
        found.append(
            [
                name
                for name in program["INPUT_NAMES"][method]
                if name in program["RULED_OUT"]
                if name in program["GUARDED"]
                or _fails_before_any_update(model, method, with_ruled_out(program, call, name))
            ]
        )
        _call(model, method, inputs)
    return found


def _fails_before_any_update(model, method, inputs):
    """An assertion may be in a branch that this call does not take."""
    tried = copy.deepcopy(model)
    try:
        _call(tried, method, inputs)
    except RuntimeError:
        return all(torch.equal(tried.get_buffer(name), old) for name, old in model.named_buffers())
    return False


def export_method(model, method, program):
    function = getattr(type(model), method)
    if method != "forward":
        # torch exports only `forward`. A shallow copy keeps the same buffers under the same names.
        model = copy.copy(model)
        model.__class__ = type("Model", (type(model),), {"forward": function})
    # Dynamo compiles control flow, and would let one program's sizes affect the next.
    if PLAIN_CONTROL_FLOW.keys() & set(function.__code__.co_names):
        torch.compiler.reset()
    example = next(inputs for name, inputs in program["make_calls"]() if name == method)
    with exportable_libraries():
        return torch.export.export(model, example, dynamic_shapes=program["DYNAMIC_SHAPES"][method])


def quantized(model, program):
    """The converted module, calibrated on the calls that it will get."""
    calls = [inputs for _, inputs in program["make_calls"]()]
    return quantize(export_method(model, "forward", program), calls, **program["QUANTIZATION"])
