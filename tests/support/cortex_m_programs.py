"""Quantizes a model for ExecuTorch's Cortex-M backend, and lowers it with stock or with unclone."""

import torch
from executorch.backends.cortex_m.edge_compile_config import cortex_m_edge_compile_config
from executorch.backends.cortex_m.library import cmsis_nn
from executorch.backends.cortex_m.passes.cortex_m_pass_manager import CortexMPassManager
from executorch.backends.cortex_m.quantizer.quantizer import CortexMQuantizer
from executorch.backends.cortex_m.target_config import CortexM, CortexMTargetConfig
from executorch.exir import ExecutorchBackendConfig, to_edge
from executorch.exir.passes.quantize_io_pass import QuantizeInputs, QuantizeOutputs
from reference_machine import ReferenceMachine
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from unclone.backends import lower

M55 = CortexMTargetConfig(cpu=CortexM.M55, isa=cmsis_nn.Backend.MVE)


@torch.no_grad()
def quantized(model, example, layout=torch.channels_last, calls=1):
    inputs = (example.to(memory_format=layout) if example.dim() == 4 else example,)
    module = torch.export.export(model, inputs).module(check_guards=False)
    observed = prepare_pt2e(module, CortexMQuantizer())
    observed(*inputs)
    for _ in range(calls - 1):
        observed(torch.randn_like(inputs[0]))
    return torch.export.export(convert_pt2e(observed), inputs)


def lowered(program, **options):
    return lower(program, backend="cortex-m55", quantized_io=True, **options)


def assert_same_bits(buffer, expected, shape, calls=2):
    """Two files agree on each call. The results must vary, or any two files might."""
    machines, results = (ReferenceMachine(buffer), ReferenceMachine(expected)), []
    for seed in range(calls):
        x = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * 30
        (result,), (wanted,) = (machine(x.clamp(-128, 127).to(torch.int8)) for machine in machines)
        assert torch.equal(result, wanted)
        results.append(wanted)
    assert machines[0].paths <= machines[1].paths, "a real kernel would take other code"
    assert len(torch.stack(results).unique(dim=0)) > 1, "the result does not depend on the input"


def lowered_by_stock(program, **config):
    """With int8 inputs and outputs."""
    edge = to_edge(program, compile_config=cortex_m_edge_compile_config())
    output = len(edge.exported_program().graph_signature.buffers_to_mutate)
    edge = edge.transform([QuantizeInputs(edge, [0]), QuantizeOutputs(edge, [output])])
    # The one way that both versions of ExecuTorch take.
    edge._edge_programs["forward"] = CortexMPassManager(edge.exported_program()).transform()
    return edge.to_executorch(ExecutorchBackendConfig(**config)).buffer
