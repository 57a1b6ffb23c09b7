"""Arena, method memory and latency under `fit`, on the portable kernels and for Cortex-M.

python fitting.py [budgets] [smallest] [cortex-m] [--plot FILE.svg]
"""

from __future__ import annotations

import argparse
import importlib
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from models import CNNS, WORKLOADS, Workload, cnn, with_statistics
from timing import interleaved, print_table, quiet, set_threads

from unclone.backends import Lowered, Runner, lower
from unclone.backends.pte.stats import inspect_pte
from unclone.backends.stock import lower_stock
from unclone.backends.testing import assert_matches_eager

# isort: split
import torch
from torch.export import ExportedProgram

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests" / "support"))
import arm_host
import cortex_m_programs

SHARES_OF_STOCK = (0.45, 0.3, 0.2, 0.15)
OTHER_CNNS = ("efficientnet_b0", "mnasnet1_0", "regnet_x_400mf", "googlenet")
OTHER_WORKLOADS = ("unet", "convnext", "espcn", "ssdlite", "minilm")
MLPERF_TINY = {
    "mobilenet_v1_025": "MobileNetV1025Model",
    "resnet8": "ResNet8Model",
    "ds_cnn": "DSCNNKWSModel",
    "deep_autoencoder": "DeepAutoEncoderModel",
    "streaming_wakeword": "StreamingWakeWordModel",
}
# A streaming model is calibrated and compared over this many calls.
FRAMES = {"streaming_wakeword": 40}
# Any other model is compared over this many calls. The comparison needs results that vary,
# and a model with two classes often gives the same int8 result twice.
CALLS = 8


def method_memory(buffer: bytes) -> int:
    """From C++ where `.ci/arm` has built the host, and else as the report computes it."""
    if arm_host.why_unavailable():
        return inspect_pte(buffer).method_memory
    return arm_host.method_memory(buffer)


def _timed(buffers: dict[str, bytes], workload: Workload, rounds: int) -> dict[str, float]:
    inputs = workload.inputs(0)

    def caller(buffer: bytes) -> Callable[[int], Any]:
        runner = Runner(buffer)
        return lambda _: runner.run_flat("forward", inputs)

    return interleaved({name: caller(buffer) for name, buffer in buffers.items()}, rounds)


def _checked(program: ExportedProgram, workload: Workload, fit: Any) -> Lowered:
    lowered = lower(program, backend="portable", fit=fit)
    assert_matches_eager(lowered, workload.module, [workload.inputs(1)], rtol=1e-3, atol=1e-3)
    return lowered


def budgets(plot: str | None) -> None:
    workload = WORKLOADS["mobilenet_v2"]()
    program = workload.export()
    buffers = {"stock": lower_stock(program, backend="portable").buffer}
    stock = inspect_pte(buffers["stock"]).arena
    fits = {
        "untiled": None,
        **{f"{s}× stock": int(s * stock) for s in SHARES_OF_STOCK},
        "min": "min",
    }
    buffers |= {name: _checked(program, workload, fit).buffer for name, fit in fits.items()}
    seconds = _timed(buffers, workload, rounds=9)
    points, rows = {}, []
    for name, buffer in buffers.items():
        stats, beside = inspect_pte(buffer), method_memory(buffer)
        points[name] = (stats.arena, beside, seconds[name] / seconds["untiled"])
        rows.append(
            {
                "budget": name,
                "arena": f"{stats.arena:,}",
                "over stock": f"{stats.arena / stock:.3f}",
                "method memory": f"{beside:,}",
                "instructions": f"{stats.instructions:,}",
                "file": f"{stats.file_size:,}",
                "ms": f"{seconds[name] * 1e3:.0f}",
                "latency over untiled": f"{points[name][2]:.2f}",
            }
        )
    print_table(rows)
    if plot:
        _plot(points, plot)


def _plot(points: dict[str, tuple[int, int, float]], path: str) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(7, 3.2), layout="constrained")
    # Budgets that gave the same program share a point.
    ours = {point[0]: point for name, point in points.items() if name != "stock"}
    arenas, besides, latencies = zip(*ours.values(), strict=True)
    axes.plot([arena / 1e6 for arena in arenas], latencies, "o-", label="unclone, arena")
    totals = [(arena + beside) / 1e6 for arena, beside in zip(arenas, besides, strict=True)]
    axes.plot(totals, latencies, "x", label="with its method memory")
    axes.plot(points["stock"][0] / 1e6, points["stock"][2], "s", color="gray", label="stock, arena")
    axes.set(xlabel="MB", ylabel="Latency over untiled", xlim=0, ylim=(0.7, 1.3))
    axes.set_title("MobileNetV2, fp32, portable kernels")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


def smallest() -> None:
    for names in (CNNS, (*OTHER_CNNS, *OTHER_WORKLOADS)):
        rows, ratios = [], []
        for name in names:
            workload = cnn(name) if name in OTHER_CNNS else WORKLOADS[name]()
            program = workload.export()
            stock = inspect_pte(lower_stock(program, backend="portable").buffer).arena
            plain, tiled = lower(program, backend="portable"), _checked(program, workload, "min")
            seconds = _timed({"plain": plain.buffer, "tiled": tiled.buffer}, workload, rounds=7)
            added = method_memory(tiled.buffer) - method_memory(plain.buffer)
            ratios.append(tiled.report.stats.arena / stock)
            rows.append(
                {
                    "model": name,
                    "stock": f"{stock:,}",
                    "untiled": f"{plain.report.stats.arena:,}",
                    "min": f"{tiled.report.stats.arena:,}",
                    "over stock": f"{ratios[-1]:.3f}",
                    "more method memory": f"{added:,}",
                    "latency over untiled": f"{seconds['tiled'] / seconds['plain']:.2f}",
                }
            )
        print_table(rows)
        print(f"Geometric mean: {statistics.geometric_mean(ratios):.3f}× stock's arena\n")


def _tiny(name: str) -> tuple[torch.nn.Module, torch.Tensor]:
    torch.manual_seed(0)
    module = importlib.import_module(f"executorch.examples.models.mlperf_tiny.{name}")
    example = getattr(module, MLPERF_TINY[name])()
    model, given = example.get_eager_model(), example.get_example_inputs()[0]
    if name in FRAMES:
        # One frame is too little for statistics, so these weights keep the signal from fading.
        # Only convolutions get them: in the last layer they would make one class always win.
        for layer in (layer for layer in model.modules() if isinstance(layer, torch.nn.Conv2d)):
            torch.nn.init.kaiming_normal_(layer.weight)
    else:
        with_statistics(model, torch.randn(4, *given.shape[1:]))
    return model.eval(), torch.randn(given.shape)


def cortex_m() -> None:
    mobilenet = WORKLOADS["mobilenet_v2"]()
    models = {"mobilenet_v2": (mobilenet.module, mobilenet.inputs(0)[0])}
    rows = []
    for name, (model, example) in (models | {name: _tiny(name) for name in MLPERF_TINY}).items():
        program = cortex_m_programs.quantized(model, example, calls=FRAMES.get(name, 1))
        stock = cortex_m_programs.lowered_by_stock(program)
        plain, tiled = (cortex_m_programs.lowered(program, fit=fit).buffer for fit in (None, "min"))
        cortex_m_programs.assert_same_bits(tiled, stock, example.shape, FRAMES.get(name, CALLS))
        arenas = [inspect_pte(buffer).arena for buffer in (stock, plain, tiled)]
        added = method_memory(tiled) - method_memory(plain)
        rows.append(
            {
                "model": name,
                **{
                    key: f"{n:,}"
                    for key, n in zip(("stock", "untiled", "min"), arenas, strict=True)
                },
                "more method memory": f"{added:,}",
                "together, KiB": f"{(arenas[2] + added) / 1024:.1f}",
                "more flash": f"{len(tiled) - len(plain):,}",
            }
        )
    print_table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help="budgets, smallest or cortex-m; default: all")
    parser.add_argument("--plot", metavar="FILE.svg", help="memory against latency, for `budgets`")
    options = parser.parse_args()
    parts = {"budgets": lambda: budgets(options.plot), "smallest": smallest, "cortex-m": cortex_m}
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"unknown part {unknown.pop()!r}")
    quiet()
    set_threads(2)
    for part in options.parts or parts:
        parts[part]()


if __name__ == "__main__":
    main()
