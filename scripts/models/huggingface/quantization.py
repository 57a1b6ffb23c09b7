"""What --qlinear and --qembedding do to a model."""

from __future__ import annotations

import importlib

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torchao import quantization
from torchao.utils import unwrap_tensor_subclass

from unclone.fx_passes.core import compat
from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.models.huggingface.options import HuggingFaceOptions

importlib.import_module(compat.QUANTIZED_OPERATORS)

_FOUR_BIT_GROUP = 32


class _Int8Weight(nn.Module):
    """A weight in 8 bits, widened at each call. torchao's form of this has no runtime kernel.

    As a parametrization, it leaves the layer its own `forward`, and a floating-point `weight`
    for the models that read it, or cast to its dtype.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        exact = weight.float()
        scales = exact.abs().amax(1).clamp(min=1e-12) / 127
        return (exact / scales[:, None]).round().to(torch.int8), scales

    def forward(self, steps: Tensor, scales: Tensor) -> Tensor:
        # Unlike a cast, this operator is never folded back into a floating-point constant.
        weight = torch.ops.quantized_decomposed.dequantize_per_channel(
            steps, scales, None, 0, -127, 127, torch.int8
        )
        return weight.to(self._dtype)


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
            for layer in layers.values():
                weight = _Int8Weight(layer.weight.requires_grad_(False).dtype)
                parametrize.register_parametrization(layer, "weight", weight)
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


def round_weights(original: nn.Module, quantized: nn.Module) -> None:
    """Give `original`'s ordinary layers the values that `quantized` has for their weights."""
    for name, layer in quantized.named_modules():
        if isinstance(layer, (nn.Linear, nn.Embedding)) and parametrize.is_parametrized(layer):
            own = original.get_submodule(name)
            if not parametrize.is_parametrized(own):
                rounded = layer.weight.dequantize().to(layer.weight.dtype)
                own.weight = nn.Parameter(rounded, requires_grad=False)


def _config(scheme: str, group: int) -> object:
    dtype = getattr(torch, "int4" if scheme.endswith("4w") else "int8")
    granularity = quantization.PerGroup(group) if group else quantization.PerAxis(0)
    if scheme.startswith("8da"):
        return quantization.Int8DynamicActivationIntxWeightConfig(
            weight_dtype=dtype, weight_granularity=granularity
        )
    return quantization.IntxWeightOnlyConfig(weight_dtype=dtype, granularity=granularity)
