"""What operators without a kernel cost, alone at two sizes and in whole models."""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import peers
import torch
import whole_models
from arm_model import CORES, model_call
from timing import interleaved, print_table, quiet, set_threads
from torch import Tensor, nn
from torch.nn import functional
from torchao import quantization as ao
from torchvision import ops

from unclone.backends import Runner, lower
from unclone.backends.pte.stats import inspect_pte
from unclone.backends.runtime.runner import load_kernels
from unclone.backends.stock import lower_stock
from unclone.backends.testing import assert_matches_eager

Case = tuple[Any, tuple[Tensor, ...]]


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


def _boxes(count: int, side: float) -> Tensor:
    """In clusters of 40, as a detector gives them."""
    corners = (torch.rand(-(-count // 40), 2) * side).repeat_interleave(40, 0)[:count]
    return torch.cat([corners, corners + 50], 1) + torch.randn(count, 4) * 3


def _nms(scale: int) -> Case:
    count = 8400 * scale
    return partial(ops.nms, iou_threshold=0.45), (_boxes(count, 600), torch.randperm(count) * 1.0)


def _nms_after_a_threshold(scale: int) -> Case:
    """As many boxes pass at each scale."""

    def kept(boxes: Tensor, scores: Tensor) -> Tensor:
        (passed,) = torch.where(scores < 200)
        return passed[ops.nms(boxes[passed], scores[passed], 0.45)]

    return kept, _nms(scale)[1]


def _nms_with_a_cap(scale: int) -> Case:
    return lambda boxes, scores: ops.nms(boxes, scores, 0.45)[:100], _nms(scale)[1]


def _roi_align(scale: int) -> Case:
    regions = functional.pad(_boxes(100 * scale, 700), (1, 0))
    align = partial(ops.roi_align, output_size=7, spatial_scale=1 / 16, sampling_ratio=2)
    return align, (torch.randn(1, 256, 50, 50), regions)


def _istft(scale: int) -> Case:
    def sound(sizes: Tensor, phases: Tensor, window: Tensor) -> Tensor:
        return torch.istft(torch.polar(sizes, phases), 1024, 256, window=window)

    return sound, (*(torch.rand(513, 938 * scale) for _ in "ab"), torch.hann_window(1024))


def _scatter_max(scale: int) -> Case:
    def largest(base: Tensor, index: Tensor, source: Tensor) -> Tensor:
        return base.scatter_reduce(0, index, source, "amax")

    count = 50_000 * scale
    return largest, (torch.zeros(1000), torch.randint(1000, (count,)), torch.randn(count))


def _linear(granularity: Any, scale: int) -> Case:
    layer = nn.Sequential(nn.Linear(1024, 1024 * scale))
    if granularity:
        ao.quantize_(layer, ao.IntxWeightOnlyConfig(torch.int8, granularity))
    return layer, (torch.randn(1, 1024),)


def _grid_sample(scale: int) -> Case:
    sample = partial(functional.grid_sample, padding_mode="border", align_corners=False)
    return sample, (torch.randn(scale, 64, 64, 64), torch.rand(scale, 64, 64, 2) * 2.2 - 1.1)


# Each takes the factor by which its size is multiplied.
OPERATORS: dict[str, Callable[[int], Case]] = {
    "sort": lambda n: (partial(torch.sort, stable=True), (torch.randn(50_000 * n),)),
    "median": lambda n: (torch.median, (torch.randn(50_000 * n),)),
    "searchsorted": lambda n: (
        torch.searchsorted,
        (torch.randn(50_000 * n).sort()[0], torch.randn(1000 * n)),
    ),
    "cumprod": lambda n: (partial(torch.cumprod, dim=0), (1 + torch.randn(50_000 * n) / 1e4,)),
    "scatter_reduce": _scatter_max,
    "embedding_bag": lambda n: (
        nn.EmbeddingBag(10_000, 64),
        (torch.randint(10_000, (1000 * n,)), torch.arange(0, 1000 * n, 20)),
    ),
    "nms": _nms,
    "nms after a threshold": _nms_after_a_threshold,
    "nms with a cap": _nms_with_a_cap,
    "roi_align": _roi_align,
    "istft": _istft,
    "fft2": lambda n: (lambda x: torch.fft.fft2(x).abs(), (torch.randn(n, 256, 256),)),
    "max_pool3d": lambda n: (nn.MaxPool3d(2), (torch.randn(n, 32, 16, 56, 56),)),
    "float linear": partial(_linear, None),
    "weight-only rows": partial(_linear, ao.PerAxis(0)),
    "weight-only groups": partial(_linear, ao.PerGroup(32)),
    "conv3d": lambda n: (nn.Conv3d(16, 16, 3, padding=1), (torch.randn(1, 16, 4 * n, 28, 28),)),
    "grid_sample": _grid_sample,
}
# These have a kernel, so stock runs them too.
_WITH_FORMS = ("conv3d", "grid_sample")


def _timed(files: dict[str, Path], model: nn.Module, inputs: Any, rounds: int) -> dict[str, float]:
    set_threads(2)
    calls = {name: peers.load(path, 2) for name, path in files.items()}
    calls["eager"] = lambda given: model(*given)
    timed = {name: partial(lambda call, _: call(inputs), call) for name, call in calls.items()}
    with torch.no_grad():
        return interleaved(timed, rounds) if rounds else {}


def _assert_same_boxes(runner: Runner, model: nn.Module, all_calls: list[Any]) -> None:
    """In any order, since rounding can swap two of a thousand scores."""
    for inputs in all_calls:
        ours, theirs = ([one.sort(0).values for one in run(*inputs)] for run in (runner, model))
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-2)


def _ours(path: Path, model: nn.Module, all_calls: list[Any], processor: Any = "arm") -> Path:
    if not path.exists():
        lowered = lower(torch.export.export(model, all_calls[0]), processor=processor)
        if isinstance(model, whole_models.Detector):
            _assert_same_boxes(Runner(lowered), model, all_calls)
        else:
            assert_matches_eager(lowered, model, all_calls, rtol=1e-3)
        path.write_bytes(lowered.buffer)
    return path


def _row(name: str, seconds: dict[str, float], path: Path) -> dict[str, str]:
    times = {f"{who}, ms": f"{taken * 1e3:.3g}" for who, taken in seconds.items()}
    return {"": name, "arena MB": f"{inspect_pte(path.read_bytes()).arena / 1e6:.2f}"} | times


def operator_row(name: str, scale: int, folder: Path, rounds: int) -> dict[str, str]:
    torch.manual_seed(0)
    function, inputs = OPERATORS[name](scale)
    model = _Function(function).eval().requires_grad_(False)
    files = {"unclone": _ours(folder / f"{name} {scale}.pte", model, [inputs])}
    if name in _WITH_FORMS:
        files["stock"] = folder / f"{name} {scale} stock.pte"
        files["stock"].write_bytes(lower_stock(torch.export.export(model, inputs)).buffer)
    return _row(f"{name} ×{scale}", _timed(files, model, inputs, rounds), files["unclone"])


def model_row(name: str, folder: Path, rounds: int) -> dict[str, str]:
    model, inputs = whole_models.make(name)
    files = {"unclone": _ours(folder / f"{name}.pte", model, list(map(inputs, (2, 3))), "x86")}
    try:
        if not (path := folder / f"{name}.onnx").exists():
            torch.onnx.export(model, inputs(2), path, verbose=False, external_data=False)
        peers.load(path, 1)(inputs(2))
        files["ONNX Runtime"] = path
    except Exception as error:
        print(f"ONNX Runtime fails on {name}: {str(error.__cause__ or error)[:200]}")
    return _row(name, _timed(files, model, inputs(2), rounds), files["unclone"])


def print_split_on_arm(folder: Path) -> None:
    """The detector's network ends with its last convolution."""
    model, inputs = whole_models.make("detector")
    file = _ours(folder / "detector for Arm.pte", model, [inputs(2)]).read_bytes()
    steps = model_call(file, inputs(2), CORES["A76"]).steps
    end = max(at for at, step in enumerate(steps) if "Convolution" in step.name) + 1
    parts = {"network": steps[:end], "post-processing": steps[end:]}
    cycles = {name: sum(step.cycles for step in own) for name, own in parts.items()}
    print_table([{f"{name}, M cycles": f"{own / 1e6:.1f}" for name, own in cycles.items()}])


def main() -> None:
    known = [*OPERATORS, *whole_models.NAMES]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", default=known, help=f"default: all of {', '.join(known)}")
    add("--rounds", type=int, default=3, help="0 only lowers, which is of use with --keep")
    add("--keep", type=Path, help="a folder for the files; those that it holds are used again")
    add("--arm", action="store_true", help="also split the detector's cycles on a model of Arm")
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"unknown name: {', '.join(sorted(unknown))}")
    quiet()
    load_kernels(["quantized_decomposed"])
    with tempfile.TemporaryDirectory() as temporary:
        settings = options.keep or Path(temporary), options.rounds
        settings[0].mkdir(parents=True, exist_ok=True)
        operators = [name for name in options.names if name in OPERATORS]
        print_table([operator_row(name, n, *settings) for name in operators for n in (1, 10)])
        print_table([model_row(name, *settings) for name in options.names if name not in OPERATORS])
        if options.arm:
            print_split_on_arm(settings[0])


if __name__ == "__main__":
    main()
