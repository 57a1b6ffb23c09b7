"""What --qlinear and --qembedding do to a model."""

from __future__ import annotations

import importlib

import torch
from torch import Tensor, nn
from torchao import quantization
from torchao.utils import unwrap_tensor_subclass

from unclone.fx_passes.core import compat
from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.models.huggingface.options import HuggingFaceOptions

importlib.import_module(compat.QUANTIZED_OPERATORS)

_FOUR_BIT_GROUP = 32


class _Int8Linear(nn.Module):
    """Weights in 8 bits, widened at each call. torchao's form of this has no runtime kernel."""

    weight: Tensor
    scales: Tensor

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        exact = linear.weight.float()
        scales = exact.abs().amax(1).clamp(min=1e-12) / 127
        self.register_buffer("weight", (exact / scales[:, None]).round().to(torch.int8))
        self.register_buffer("scales", scales)
        self.bias = linear.bias

    def forward(self, x: Tensor) -> Tensor:
        # Unlike a cast, this operator is never folded back into a floating-point constant.
        weight = torch.ops.quantized_decomposed.dequantize_per_channel(
            self.weight, self.scales, None, 0, -127, 127, torch.int8
        )
        return nn.functional.linear(x, weight.to(x.dtype), self.bias)


def quantize(model: nn.Module, options: HuggingFaceOptions) -> None:
    for flag, kind, scheme, group in (
        ("qembedding", nn.Embedding, options.qembedding, options.qembedding_group_size),
        ("qlinear", nn.Linear, options.qlinear, options.qlinear_group_size),
    ):
        if scheme is None:
            continue
        layers = {name: m for name, m in model.named_modules() if isinstance(m, kind)}
        if not layers:
            raise UncloneError(f"The model has no nn.{kind.__name__} layers. Leave --{flag} out.")
        if kind is nn.Linear and scheme == "8w":
            if group:
                raise UncloneError("--qlinear 8w has one scale per row. Leave the group size out.")
            for name in layers:
                model.set_submodule(name, _Int8Linear(model.get_submodule(name)))  # type: ignore[arg-type]
            continue
        if group is None:
            group = _FOUR_BIT_GROUP if scheme.endswith("4w") else 0
        for layer in layers.values():
            if group and layer.weight.shape[1] % group:
                raise UncloneError(
                    f"Groups of {group} do not divide layers of width {layer.weight.shape[1]}. "
                    f"Give --{flag}_group_size a divisor, or 0 for one group per row."
                )
        quantization.quantize_(
            model, _config(scheme, group), lambda _, name, chosen=layers: name in chosen
        )
    unwrap_tensor_subclass(model)


def _config(scheme: str, group: int) -> object:
    dtype = getattr(torch, "int4" if scheme.endswith("4w") else "int8")
    granularity = quantization.PerGroup(group) if group else quantization.PerAxis(0)
    if scheme.startswith("8da"):
        return quantization.Int8DynamicActivationIntxWeightConfig(
            weight_dtype=dtype, weight_granularity=granularity
        )
    return quantization.IntxWeightOnlyConfig(weight_dtype=dtype, granularity=granularity)
