"""Layers whose weights torchao has quantized, in each of its configurations."""

import itertools
import random

import torch
from torch import nn
from torchao import quantization as ao
from torchao.quantization import MappingType, PerAxis, PerGroup, PerRow, PerTensor

from sweeper.cases import Case
from unclone.backends.verify.closeness import mismatch

_ACTIVATIONS = (torch.float32, torch.float16, torch.bfloat16)
_MAPPINGS = (MappingType.SYMMETRIC, MappingType.ASYMMETRIC)
# With the width of a row. XNNPACK and the embedding kernels pack rows by twos, fours or 32s.
_GRANULARITIES = ((PerAxis(0), 64), (PerAxis(0), 21), (PerGroup(32), 64), (PerGroup(16), 64))
# As a share of the largest result. XNNPACK rounds the scales of groups to bfloat16.
_TOLERANCES = {torch.float32: 0.015, torch.float16: 0.02, torch.bfloat16: 0.04}
_ROWS = 12


def _compare(got, wanted):
    atol = _TOLERANCES[wanted.dtype] * float(wanted.abs().max())
    return mismatch(got, wanted, rtol=0, atol=atol)


def _layer_and_input(kind, width, dtype, has_bias):
    if kind == "embedding":
        return nn.Embedding(_ROWS, width), torch.randint(_ROWS, (2, 5))
    if kind == "convolution":
        return nn.Conv2d(width, _ROWS, 1, bias=has_bias), torch.randn(1, width, 2, 2).to(dtype)
    return nn.Linear(width, _ROWS, bias=has_bias), (torch.randn(1, 3, width) + 0.5).to(dtype)


def _case(kind, width, dtype, has_bias, config, **settings):
    torch.manual_seed(0)
    layer, x = _layer_and_input(kind, width, dtype, has_bias)
    # Off centre, so that zero points matter.
    rows = layer.weight.data.flatten(1)
    rows += rows.std() * torch.randn(_ROWS, 1)
    model = nn.Sequential(layer).to(dtype).requires_grad_(False)
    described = ", ".join(str(value) for value in settings.values() if not torch.is_tensor(value))
    name = f"{kind} of width {width} in {dtype}{' with bias' * has_bias}: {described}"
    try:
        ao.quantize_(model, config(**settings), lambda module, _: module is layer)
    except Exception as error:
        # Such as a format for GPUs. The case counts as not exported.
        def model(x, error=error):
            raise error

    return Case(config.__name__, name, model, [x], compare=_compare)


def _intx_cases(draw):
    """Every combination of the main settings. The others are drawn at random."""
    for kind, config, all_bits, granularities in (
        ("linear", ao.Int8DynamicActivationIntxWeightConfig, (1, 2, 3, 4, 6, 8), _GRANULARITIES),
        ("embedding", ao.IntxWeightOnlyConfig, (2, 3, 4, 8), _GRANULARITIES[:3]),
        ("linear", ao.IntxWeightOnlyConfig, (4, 8), _GRANULARITIES[::2]),
        ("convolution", ao.IntxWeightOnlyConfig, (8,), _GRANULARITIES[:1]),
    ):
        prefix = "" if config is ao.IntxWeightOnlyConfig else "weight_"
        every = itertools.product(all_bits, granularities, _MAPPINGS, _ACTIVATIONS)
        for bits, (granularity, width), mapping, dtype in every:
            settings = {"weight_dtype": getattr(torch, f"int{bits}")}
            variant = draw.randrange(4) if mapping == MappingType.SYMMETRIC and bits > 1 else None
            if variant == 0:
                mapping = MappingType.SYMMETRIC_NO_CLIPPING_ERR
            elif variant == 1:
                settings["intx_choose_qparams_algorithm"] = "hqq_scale_only"
            settings[f"{prefix}granularity"] = granularity
            settings[f"{prefix}mapping_type"] = mapping
            settings[f"{prefix}scale_dtype"] = draw.choice((None, None, *_ACTIVATIONS))
            has_bias = kind != "embedding" and draw.random() < 0.5
            yield _case(kind, width, dtype, has_bias, config, **settings)


def _other_settings():
    rows_or_all = (PerRow(), PerTensor())
    for granularity in (*rows_or_all, PerGroup(32)):
        for kind in ("linear", "embedding"):
            yield kind, ao.Int8WeightOnlyConfig, {"granularity": granularity}
        yield "linear", ao.Float8WeightOnlyConfig, {"granularity": granularity}
    for granularity, mapping in itertools.product(rows_or_all, _MAPPINGS):
        settings = {"granularity": granularity, "act_mapping_type": mapping}
        yield "linear", ao.Int8DynamicActivationInt8WeightConfig, settings
    static = {"granularity": PerTensor(), "act_quant_scale": torch.full((1, 1, 1), 0.03)}
    yield "linear", ao.Int8StaticActivationInt8WeightConfig, static
    yield "linear", ao.Float8DynamicActivationFloat8WeightConfig, {}
    yield "linear", ao.Int4WeightOnlyConfig, {"group_size": 32}
    yield "linear", ao.Float8DynamicActivationInt4WeightConfig, {}


def cases():
    draw = random.Random(0)
    yield from _intx_cases(draw)
    for (kind, config, settings), dtype in itertools.product(_other_settings(), _ACTIVATIONS):
        yield _case(kind, 64, dtype, kind == "linear" and draw.random() < 0.5, config, **settings)
