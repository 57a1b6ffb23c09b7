"""Holds Winograd's algorithm to the contract test on trained weights, which it downloads.

python tests/sweeps/pretrained.py
"""

import statistics
import sys
import warnings
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "support"))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "contract"))

import executorch.runtime  # noqa: F401  (must load before any kernel library)

# isort: split
import torch
from any_scheme import only_scheme
from arm_host import arm_runners
from contract.breaches import breaches
from contract.cases import CASES
from contract.inputs import EXTREME, NOT_FINITE, VALUES, hard_input
from harness import export, module
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch.nn import functional

from unclone.backends import lower

_MODELS = ("timm/resnet18.a1_in1k", "openai/whisper-tiny")
# Outputs do not affect each other, and emulating Arm is slow.
_OUTPUTS = 48
_HALF_VALUES = [name for name in VALUES if name not in (*EXTREME, *NOT_FINITE, "zeros")]
_CASE = CASES["tiled_convolution"]


def _convolve(x, weight):
    convolve = functional.conv2d if weight.ndim == 4 else functional.conv1d
    return convolve(x, weight.to(x.dtype), padding=1)


def _worst_scheme(weight):
    """Of those that the layer may get, the one that rounds worst."""
    if weight.ndim == 3:
        return "h63"
    return "h43 w43" if weight.shape[1] <= 256 else "h33 w33"


def _in_float32(weight):
    case = replace(
        _CASE,
        function=lambda x: _convolve(x, weight),
        shape=(None, weight.shape[1], *[7] * (weight.ndim - 2)),
        long=7,
        scheme=_worst_scheme(weight),
    )
    fired = set()
    found = list(breaches(case, torch.float32, "xnnpack", fired))
    assert "multiply_less" in fired
    return found


def _in_float16(weight):
    """Its error over the direct convolution's on the worse Arm core: the mean, and the largest.

    A Cortex-A76 sums in float16, so with this many channels the direct one breaks the contract too.
    """
    weight, shape = weight.half(), (1, weight.shape[1], *[8] * (weight.ndim - 2))
    inputs = [hard_input(values, shape, torch.float16) for values in _HALF_VALUES]
    program = export(module(lambda _, x: _convolve(x, weight)), (inputs[0],))
    with only_scheme("h23"):
        files = lower(program), lower(program, weight_growth=0)
    assert files[0].report.faster_convolutions()
    ratios = defaultdict(list)
    for (host, tiled), (_, direct) in zip(*map(arm_runners, files), strict=True):
        for x in inputs:
            exact = _convolve(x.double(), weight)
            ratios[host].append(float((tiled(x) - exact).norm() / (direct(x) - exact).norm()))
    return max(map(statistics.mean, ratios.values())), max(map(max, ratios.values()))


def main():
    warnings.simplefilter("ignore")
    failures = 0
    for model in _MODELS:
        weights = load_file(hf_hub_download(model, "model.safetensors"))
        # One layer of each shape.
        layers = {w.shape: (name, w) for name, w in weights.items() if w.shape[2:3] == (3,)}
        for name, weight in layers.values():
            some = weight[:_OUTPUTS].clone()
            found, (mean, most) = _in_float32(some), _in_float16(some)
            print(f"{name}: float32 {found or 'holds'}; float16 {mean:.2f}×, at most {most:.2f}×")
            failures += bool(found) or not mean <= 2
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
