"""A generated model in eager mode, which is the reference, and as it is exported."""

import copy
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import unclone.backends  # noqa: F401  (loads the runtime before any kernel library)

# isort: split
import torch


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


def torchao_linear(width, bits, group, mapping, rounds_input=True):
    """Off centre, so that zero points matter. Without a group, each row has one scale."""
    from torchao import quantization as ao

    layer = torch.nn.Linear(width, 4, bias=bits == 4)
    layer.weight.data += values(bits, 4, 1) * layer.weight.data.std()
    granularity = ao.PerGroup(group) if group else ao.PerAxis(0)
    settings = getattr(torch, f"int{bits}"), granularity, ao.MappingType[mapping]
    config = ao.Int8DynamicActivationIntxWeightConfig if rounds_input else ao.IntxWeightOnlyConfig
    ao.quantize_(layer, config(*settings))
    return layer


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


def run_eager(model, calls, mode=None):
    """The result of each call, from the model's first state."""
    model, results = copy.deepcopy(model), []
    for method, inputs in calls:
        function = getattr(model, method)
        plain = mock.patch.dict(function.__globals__, PLAIN_CONTROL_FLOW)
        with torch.no_grad(), plain, mode or nullcontext():
            results.append(Result(method, [output.clone() for output in function(*inputs)], inputs))
    return results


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
    return torch.export.export(model, example, dynamic_shapes=program["DYNAMIC_SHAPES"][method])


def quantized(model, program):
    """The converted module, calibrated on the calls that it will get."""
    calls = [inputs for _, inputs in program["make_calls"]()]
    return quantize(export_method(model, "forward", program), calls, **program["QUANTIZATION"])


def quantize(exported, calls, **settings):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from torchao.quantization.pt2e import MinMaxObserver
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    config = xnnpack.get_symmetric_quantization_config(**settings)
    if not config.input_activation.is_dynamic:
        # The default observer searches a histogram, which takes seconds for each tensor.
        observer = MinMaxObserver.with_args(eps=2**-12)
        spec = replace(config.input_activation, observer_or_fake_quant_ctr=observer)
        config = replace(config, input_activation=spec, output_activation=spec)
    traced = exported.module(check_guards=False)
    observed = prepare_pt2e(traced, xnnpack.XNNPACKQuantizer().set_global(config))
    with torch.no_grad():
        for inputs in calls:
            observed(*inputs)
    return convert_pt2e(observed)
