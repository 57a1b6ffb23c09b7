"""The models that the benchmarks lower, each with inputs for any call."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from architectures import ARCHITECTURES, example
from dense_networks import NETWORKS
from torch import Tensor, nn

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass
class Workload:
    module: nn.Module
    inputs: Callable[[int], tuple[Tensor, ...]]

    def export(self) -> torch.export.ExportedProgram:
        with torch.no_grad():
            return torch.export.export(self.module, self.inputs(0))


class Encoder(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(*inputs).last_hidden_state


def distance(result: Tensor, expected: Tensor) -> float:
    """The norm of the error over that of the expected result."""
    return ((result.float() - expected).norm() / expected.norm()).nan_to_num(1.0).item()


def _seeded(call: int) -> torch.Generator:
    return torch.Generator().manual_seed(call)


def random_floats(*shape: int) -> Callable[[int], tuple[Tensor, ...]]:
    return lambda call: (torch.randn(shape, generator=_seeded(call)),)


def _padded_text(call: int) -> tuple[Tensor, ...]:
    tokens = torch.randint(1000, 20000, (1, 128), generator=_seeded(call))
    return tokens, (torch.arange(128) < 120 - 7 * (call % 16)).long()[None]


def _encoder(name: str, inputs: Callable[[int], tuple[Tensor, ...]]) -> Workload:
    from transformers import AutoModel

    model = AutoModel.from_pretrained(name, dtype=torch.float32)
    if model.config.is_encoder_decoder:
        model = model.get_encoder()
    return Workload(Encoder(model).eval().requires_grad_(False), inputs)


def with_statistics(model: nn.Module, batch: Tensor) -> nn.Module:
    """Untrained batch norms shrink the activations to nothing, which would hide a wrong result."""
    for layer in model.modules():
        if isinstance(layer, (nn.BatchNorm1d, nn.BatchNorm2d)):
            layer.momentum = 1.0
    model.requires_grad_(False).train()(batch)
    return model.eval()


def cnn(name: str) -> Workload:
    import torchvision

    torch.manual_seed(0)
    model = with_statistics(torchvision.models.get_model(name), torch.randn(4, 3, 224, 224))
    return Workload(model, random_floats(1, 3, 224, 224))


def with_pt2e(workload: Workload, is_dynamic: bool = False, calls: int = 4) -> Workload:
    """int8 with a scale for each channel, on every operator that XNNPACK's quantizer knows."""
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=is_dynamic)
    observed = prepare_pt2e(
        workload.export().module(), xnnpack.XNNPACKQuantizer().set_global(config)
    )
    with torch.no_grad():
        for call in range(calls):
            observed(*workload.inputs(call))
    return Workload(convert_pt2e(observed), workload.inputs)


def in_precision(workload: Workload, precision: str) -> Workload:
    """fp32, fp16 or static int8."""
    if precision != "fp16":
        return with_pt2e(workload) if precision == "int8" else workload

    def halves(call: int) -> tuple[Tensor, ...]:
        return tuple(x.half() if x.is_floating_point() else x for x in workload.inputs(call))

    return Workload(copy.deepcopy(workload.module).half(), halves)


def _architecture(name: str) -> Workload:
    torch.manual_seed(0)
    module, (given,) = ARCHITECTURES[name]()
    return Workload(module, random_floats(*given.shape))


def _dense(name: str, shape: tuple[int, ...]) -> Workload:
    torch.manual_seed(0)
    # The small input is enough to give the batch norms their statistics.
    module, _ = example(NETWORKS[name].build(), *NETWORKS[name].small)
    return Workload(module, random_floats(*shape))


CNNS = ("mobilenet_v2", "mobilenet_v3_small", "shufflenet_v2_x1_0", "squeezenet1_1", "resnet18")

WORKLOADS: dict[str, Callable[[], Workload]] = {
    "minilm": partial(_encoder, "sentence-transformers/all-MiniLM-L6-v2", _padded_text),
    "dinov2": partial(_encoder, "facebook/dinov2-small", random_floats(1, 3, 224, 224)),
    "whisper": partial(_encoder, "openai/whisper-tiny", random_floats(1, 80, 3000)),
    "distilbert": partial(_encoder, "distilbert/distilbert-base-uncased", _padded_text),
    "vit": partial(_encoder, "google/vit-base-patch16-224", random_floats(1, 3, 224, 224)),
    "t5": partial(_encoder, "google-t5/t5-small", _padded_text),
    **{name: partial(cnn, name) for name in CNNS},
    **{name: partial(_architecture, name) for name in ARCHITECTURES},
}
# Those that a benchmark takes unless it is given names.
USUAL = tuple(WORKLOADS)
WORKLOADS |= {
    "wav2vec2-short": lambda: Workload(_architecture("wav2vec2").module, random_floats(1, 8000)),
    **{name: partial(_dense, name, one.shape) for name, one in NETWORKS.items()},
    **{f"{name}-small": partial(_dense, name, one.small) for name, one in NETWORKS.items()},
}
