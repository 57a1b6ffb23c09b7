"""Each form with and without, and the constants of `Costs`, on the Arm model and here."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

from executorch.runtime import Runtime

# isort: split
from dataclasses import replace

import torch
from arm_model import CORES, ModelledCall, model_call
from models import Workload, in_precision, random_floats
from timing import interleaved, print_table, quiet, set_threads
from torch import Tensor, nn

from unclone.backends import lower
from unclone.backends.stock import lower_stock
from unclone.backends.xnnpack import backend as xnnpack
from unclone.backends.xnnpack.costs import Costs
from unclone.backends.xnnpack.delegates.merged_linears import merge_linears
from unclone.backends.xnnpack.delegates.pixel_blocks import convolve_in_blocks
from unclone.backends.xnnpack.forms import (
    casts,
    convolutions,
    gathers,
    norms,
    parts,
    rotations,
    sampling,
    volumes,
)
from unclone.backends.xnnpack.relayout import search


class _Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


def _chain(*steps: Any) -> nn.Module:
    return nn.Sequential(*(s if isinstance(s, nn.Module) else _Function(s) for s in steps))


def _on_images(*steps: Any, after: int = 32) -> nn.Module:
    return _chain(nn.Conv2d(4, 32, 1), *steps, nn.Conv2d(after, 8, 1))


def _on_rows(step: Any, width: int) -> nn.Module:
    return _chain(nn.Linear(8, width), step, nn.Linear(width, 8))


def _rotated(x: Tensor) -> Tensor:
    """Eight times, since a model's layers share their tables."""
    heads, cos, sin = x.view(-1, 9, 64), x[:, None, :64], x[:, None, 64:128]
    for _ in range(8):
        low, high = heads.chunk(2, -1)
        heads = heads * cos + torch.cat([-high, low], -1) * sin
    return heads.flatten(1)


def _warped(image: Tensor) -> Tensor:
    grid = image[:, :2].permute(0, 2, 3, 1).tanh()
    return nn.functional.grid_sample(image, grid, padding_mode="border", align_corners=False)


class _Projections(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(576, width) for width in (576, 192, 192))

    def forward(self, x: Tensor) -> list[Tensor]:
        return [layer(x) for layer in self.layers]


class Case(NamedTuple):
    # A rule of `JoinPartitions`, or a module with the name of a function in it.
    form: Any
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    precisions: tuple[str, ...] = ("fp32", "fp16", "int8")


_IMAGE, _FLOATS = (1, 4, 64, 64), ("fp32", "fp16")
_UP = nn.Upsample(scale_factor=2)

CASES = {
    "reflection padding": Case(
        gathers.spell_out_gathers, lambda: _on_images(nn.ReflectionPad2d(1)), _IMAGE
    ),
    "nearest upsampling": Case(gathers.spell_out_gathers, lambda: _on_images(_UP), _IMAGE),
    "roll": Case(
        gathers.spell_out_gathers, lambda: _on_images(lambda x: x.roll((3, 3), (2, 3))), _IMAGE
    ),
    "group norm": Case(
        norms.spell_out_group_norms, lambda: _on_images(nn.GroupNorm(8, 32)), _IMAGE
    ),
    "layer norm of 96": Case(
        norms.spell_out_layer_norms, lambda: _on_rows(nn.LayerNorm(96), 96), (3136, 8)
    ),
    "layer norm of 384": Case(
        norms.spell_out_layer_norms, lambda: _on_rows(nn.LayerNorm(384), 384), (128, 8)
    ),
    "layer norm of 768": Case(
        norms.spell_out_layer_norms, lambda: _on_rows(nn.LayerNorm(768), 768), (197, 8)
    ),
    "3-D convolution": Case(
        volumes.convolve_planes, lambda: nn.Conv3d(16, 16, 3, 1, 1), (1, 16, 4, 16, 16), _FLOATS
    ),
    "grid sample": Case(
        sampling.sample_whole_pixels, lambda: _on_images(_warped), _IMAGE, ("fp32",)
    ),
    "gelu": Case(
        casts.widen_float16_operators, lambda: _on_rows(nn.GELU(), 384), (128, 8), ("fp16",)
    ),
    "7×7 depthwise": Case(
        convolutions.split_large_depthwise,
        lambda: _on_images(nn.Conv2d(32, 32, 7, 1, 3, groups=32)),
        _IMAGE,
    ),
    "convolution after upsampling": Case(
        parts.convolve_parts, lambda: _on_images(_UP, nn.Conv2d(32, 32, 3, 1, 1)), _IMAGE, _FLOATS
    ),
    "convolution after a join": Case(
        parts.convolve_parts,
        lambda: _on_images(lambda x: torch.cat([x, x.abs()], 1), after=64),
        _IMAGE,
        _FLOATS,
    ),
    "layer read in slices": Case(
        parts.slice_weights, lambda: _on_images(nn.GLU(1), after=16), _IMAGE, _FLOATS
    ),
    "patches as a product": Case(
        convolutions.convolve_as_product, lambda: nn.Conv2d(3, 96, 4, 4), (1, 3, 224, 224), _FLOATS
    ),
    "rotary embedding": Case(
        rotations.rotate_by_halves, lambda: _on_rows(_rotated, 576), (1, 8), _FLOATS
    ),
    "merged linears": Case(merge_linears, _Projections, (1, 576), _FLOATS),
    "pixels in blocks": Case(
        convolve_in_blocks,
        lambda: nn.Conv2d(1, 64, 5, 1, 2),
        (1, 1, 64, 64),
        ("int8",),
    ),
    "moves in the narrow type": Case(
        (search, "narrow_moves"), lambda: _on_images(_UP), _IMAGE, ("int8",)
    ),
}


def _without(form: Any) -> contextlib.AbstractContextManager[Any]:
    """A rule, a pass over delegates, or a module with the name of a step inside such a pass."""
    if isinstance(form, tuple):
        return mock.patch.object(*form, return_value=False)
    usual = xnnpack.BACKEND
    rules = {when: [r for r in listed if r is not form] for when, listed in usual.rules.items()}
    passes = [one for one in usual.delegate_passes if one is not form]
    return mock.patch.object(
        xnnpack, "BACKEND", replace(usual, rules=rules, delegate_passes=passes)
    )


def _gains(case: Case, precision: str) -> str:
    """On each modelled core, and here. A dash if the form does not apply."""
    torch.manual_seed(0)
    module = case.build().eval().requires_grad_(False)
    workload = in_precision(Workload(module, random_floats(*case.shape)), precision)
    program, inputs = workload.export(), workload.inputs(0)
    with _without(case.form):
        files = {"without": lower(program).buffer}
    files["with"] = lower(program).buffer
    if files["with"] == files["without"]:
        return "-"
    costs = [
        {name: model_call(file, inputs, core).cycles for name, file in files.items()}
        for core in CORES.values()
    ]
    loaded = {name: Runtime.get().load_program(file) for name, file in files.items()}
    methods = {name: program.load_method("forward") for name, program in loaded.items()}
    costs.append(
        interleaved({name: lambda _, m=m: m.execute(inputs) for name, m in methods.items()}, 5)
    )
    return " / ".join(f"{cost['without'] / cost['with']:.2f}" for cost in costs)


def _constants(core: str) -> dict[str, float]:
    """What the fields of `Costs` would be on this core, from single operators."""
    shape = (1, 32, 32, 32)
    count = 32**3

    def call(module: Any, *own: int, precision: str = "fp32") -> ModelledCall:
        plain = Workload(_chain(module).eval().requires_grad_(False), random_floats(*own or shape))
        workload = in_precision(plain, precision)
        return model_call(lower_stock(workload.export()).buffer, workload.inputs(0), CORES[core])

    def cycles(name: str, module: Any, *own: int, precision: str = "fp32") -> float:
        steps = call(module, *own, precision=precision).steps
        return sum(step.cycles for step in steps if name in step.name)

    def negated(times: int) -> nn.Module:
        return _chain(*[torch.sin] * times)

    copy = cycles("Slice", lambda x: x[:, :, :31]) / (count * 31 / 32)
    one, nine = (call(negated(times), 4).cycles for times in (1, 9))
    rows = cycles("layer_norm", nn.LayerNorm(16), 1024, 16) / 1024
    halves = [cycles("layer_norm", nn.LayerNorm(512), 64, 512, precision=p) for p in _FLOATS]
    taps = cycles("DWConv", nn.Conv2d(32, 32, 5, 1, 2, groups=32)) / count / 25
    # Only layers too large for the caches have enough work for a split kernel to matter.
    sum_ = cycles("Add", lambda x: x + x.sin(), 16 * count) / (16 * count)
    indices = torch.arange(32).flip(0)
    in_cycles = {
        "call": one,
        "operator": (nine - one) / 8,
        "run": cycles("Slice", lambda x: x[..., :2]) / 32**2,
        "transposed": cycles("Transpose", lambda x: x.permute(0, 2, 3, 1).contiguous()) / count,
        "int8_step": cycles("GEMM", nn.Linear(512, 64), 64, 512, precision="int8") / (64 * 128 * 4),
        "portable_run": cycles("index_select", lambda x: x.index_select(3, indices)) / count,
        "portable_gather_by_runs": cycles("index_select", lambda x: x.index_select(2, indices))
        / count,
        "portable_gather_by_elements": cycles("upsample", _UP) / (4 * count),
        "portable_group_norm_element": cycles("group_norm", nn.GroupNorm(8, 32)) / count,
        "portable_layer_norm_row": rows,
        "portable_sample": cycles("grid_sampler", _warped) / count,
        "portable_half_element": (halves[1] - halves[0]) / count,
    }
    product = cycles("GEMM", nn.Linear(512, 64), 64, 512) / (64 * 512 * 64)
    rates = {
        "products_per_copy": copy / product,
        "taps_per_sum": sum_ / taps,
    }
    return (
        {"cycles for a copied element": copy} | {k: v / copy for k, v in in_cycles.items()} | rates
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("forms", "constants"))
    parser.add_argument("--only", default="", help="the forms that have this in their name")
    options = parser.parse_args()
    quiet()
    if options.part == "constants":
        found = {core: _constants(core) for core in CORES}
        print_table(
            [
                {"constant": name, "Costs": getattr(Costs(), name, "")}
                | {core: f"{own[name]:.4g}" for core, own in found.items()}
                for name in found["A76"]
            ]
        )
        return
    set_threads(2)
    print(f"Speed with the form over speed without, on {', '.join(CORES)} and here at 2 threads.")
    print_table(
        [
            {"form": name} | {precision: _gains(case, precision) for precision in case.precisions}
            for name, case in CASES.items()
            if options.only in name
        ]
    )


if __name__ == "__main__":
    main()
