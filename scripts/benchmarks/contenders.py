"""Writes the file of each contender for a model in a precision, unless a folder has it already."""

from __future__ import annotations

import functools
import gc
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peers
import torch
from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from models import WORKLOADS, Workload, in_precision, with_pt2e

from unclone.backends import lower, lower_quantized
from unclone.backends.stock import lower_stock

OURS, STOCK, OUR_FLOAT, ONNX, LITERT = "unclone", "stock", "unclone fp32", "ONNX Runtime", "LiteRT"
OURS_FOR_X86, DIRECT, NCNN = "unclone for x86", "direct", "ncnn"
OUR_QUANTIZER = "unclone quantizing"
_OPTIONS: dict[str, dict[str, Any]] = {
    OURS: {},
    OURS_FOR_X86: {"processor": "x86"},
    DIRECT: {"weight_growth": 0},
}
_SUFFIXES = {ONNX: "onnx", LITERT: "tflite", NCNN: "param"}


class Files:
    def __init__(self, folder: Path, name: str, precision: str) -> None:
        self._folder, self.name, self.precision = folder / name, name, precision
        self._folder.mkdir(parents=True, exist_ok=True)

    @functools.cached_property
    def plain(self) -> Workload:
        """In float32."""
        return WORKLOADS[self.name]()

    @property
    def _is_dynamic(self) -> bool:
        """A recurrent model's activations have no fixed range, so its int8 is dynamic."""
        layers = [m for m in self.plain.module.modules() if list(m.parameters(recurse=False))]
        return self.precision == "int8" and all(isinstance(m, torch.nn.RNNBase) for m in layers)

    @functools.cached_property
    def _program(self) -> torch.export.ExportedProgram:
        if not self._is_dynamic:
            return in_precision(self.plain, self.precision).export()
        # PT2E finds the linear layers of a recurrent one only once that is unrolled.
        table = {
            op: torch.export.default_decompositions()[op] for op in [torch.ops.aten.lstm.input]
        }
        unrolled = Workload(
            self.plain.export().run_decompositions(table).module(), self.plain.inputs
        )
        return with_pt2e(unrolled, is_dynamic=True).export()

    def inputs(self, call: int) -> tuple[torch.Tensor, ...]:
        given = self.plain.inputs(call)
        is_half = self.precision == "fp16"
        return tuple(x.half() if is_half and x.is_floating_point() else x for x in given)

    def path(self, contender: str) -> Path:
        if contender == OUR_FLOAT:
            return self._in_float32().path(OURS)
        path = self._folder / f"{contender}.{self.precision}.{_SUFFIXES.get(contender, 'pte')}"
        if not (seconds := path.with_suffix(".seconds")).exists():
            write = self._writer(contender, path)
            gc.collect()
            start = time.process_time()
            write()
            seconds.write_text(f"{time.process_time() - start:.1f}")
        return path

    def _in_float32(self) -> Files:
        files = Files(self._folder.parent, self.name, "fp32")
        files.plain = self.plain
        return files

    def _writer(self, contender: str, path: Path) -> Callable[[], object]:
        if contender == LITERT:
            return lambda: peers.write_litert(self.name, path)
        if contender == NCNN:
            return lambda: peers.write_ncnn(self.plain, path)
        if contender == ONNX and self.precision == "fp32":
            return lambda: peers.write_onnx(self.plain, path)
        if contender == ONNX:
            source = self._in_float32().path(ONNX)
            return lambda: peers.write_onnx_int8(self.plain, source, path, self._is_dynamic)
        if contender == OUR_QUANTIZER or (contender == OURS and self._is_dynamic):
            # The fifth input judges the files.
            samples = [self.plain.inputs(call) for call in range(9) if call != 4]
            program = self.plain.export()
            return lambda: path.write_bytes(
                lower_quantized(program, samples, quantize="int8").buffer
            )
        program = self._program
        if contender == STOCK:
            return lambda: path.write_bytes(stock_that_loads(program).buffer)
        return lambda: path.write_bytes(lower(program, **_OPTIONS[contender]).buffer)


def stock_that_loads(program: torch.export.ExportedProgram) -> Any:
    """XNNPACK refuses some of stock's int8 padding. A user would keep that outside it."""
    manager = lower_stock(program)
    try:
        Runtime.get().load_program(manager.buffer).load_method("forward")
    except RuntimeError:
        configs = [one for one in ALL_PARTITIONER_CONFIGS if "Pad" not in one.__name__]
        partitioners = [XnnpackPartitioner(configs=configs)]
        return to_edge_transform_and_lower(program, partitioner=partitioners).to_executorch()
    return manager
