"""Programs and layers that torchao has quantized, as a user would bring them."""

from dataclasses import replace

import torch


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


def torchao_linear(width, bits, group, mapping, rounds_input=True):
    """Off centre, so that zero points matter. Without a group, each row has one scale."""
    from torchao import quantization as ao

    layer = torch.nn.Linear(width, 4, bias=bits == 4)
    offsets = torch.rand(4, 1, generator=torch.Generator().manual_seed(bits)) * 4 - 2
    layer.weight.data += offsets * layer.weight.data.std()
    granularity = ao.PerGroup(group) if group else ao.PerAxis(0)
    settings = getattr(torch, f"int{bits}"), granularity, ao.MappingType[mapping]
    config = ao.Int8DynamicActivationIntxWeightConfig if rounds_input else ao.IntxWeightOnlyConfig
    ao.quantize_(layer, config(*settings))
    return layer
