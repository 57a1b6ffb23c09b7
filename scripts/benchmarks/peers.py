"""Writes files for ONNX Runtime, LiteRT and ncnn, and calls the file of any contender."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from executorch.runtime import Runtime

# isort: split
import onnxruntime
import torch
from models import Workload

Call = Callable[[tuple[torch.Tensor, ...]], torch.Tensor]

# LiteRT's converter needs an older torch. benchmarks.md says how to make this environment.
_LITERT_PYTHON = Path(sys.prefix).parent / "litert" / "bin" / "python"


def write_onnx(workload: Workload, path: Path) -> None:
    torch.onnx.export(workload.module, workload.inputs(0), path, verbose=False, external_data=False)


def write_onnx_int8(
    workload: Workload, float_path: Path, path: Path, is_dynamic: bool, calls: int = 4
) -> None:
    """Unsigned activations and a scale for each channel, which is its fastest on x86."""
    from onnxruntime import quantization

    prepared = path.with_suffix(".prepared.onnx")
    quantization.quant_pre_process(float_path, prepared, skip_symbolic_shape=True)
    try:
        onnxruntime.InferenceSession(prepared)
    except Exception:
        print("ONNX Runtime cannot load what its own optimizer made, so that is left out.")
        skipped = {"skip_symbolic_shape": True, "skip_optimization": True}
        quantization.quant_pre_process(float_path, prepared, **skipped)
    if is_dynamic:
        quantization.quantize_dynamic(prepared, path, per_channel=True)
        return
    names = [given.name for given in onnxruntime.InferenceSession(prepared).get_inputs()]
    feeds = (_by_name(names, workload.inputs(call)) for call in range(calls))
    reader = type("Reader", (), {"get_next": lambda _: next(feeds, None)})()
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(prepared, path, reader, per_channel=True, activation_type=unsigned)


def write_litert(name: str, path: Path) -> None:
    command = [_LITERT_PYTHON, Path(__file__).with_name("to_litert.py"), name, path]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr.strip().splitlines()[-1])


def write_ncnn(workload: Workload, path: Path) -> None:
    """With pnnx, its makers' converter, which would otherwise store the weights in float16."""
    import pnnx

    inputs = workload.inputs(0)
    shapes = ",".join(f"{list(x.shape)}{'f32' if x.is_floating_point() else 'i64'}" for x in inputs)
    with tempfile.TemporaryDirectory() as folder:
        torch.jit.trace(workload.module, inputs, check_trace=False).save(f"{folder}/model.pt")
        converter = Path(pnnx.__file__).with_name("pnnx")
        files = f"ncnnparam={path.resolve()}", f"ncnnbin={path.resolve().with_suffix('.bin')}"
        command = [converter, "model.pt", f"inputshape={shapes.replace(' ', '')}", "fp16=0", *files]
        subprocess.run(list(map(str, command)), cwd=folder, check=True, capture_output=True)


def _by_name(names: list[str], inputs: tuple[torch.Tensor, ...]) -> dict[str, Any]:
    return {name: x.numpy() for name, x in zip(names, inputs, strict=True)}


def load(path: Path, threads: int) -> Call:
    if path.suffix == ".pte":
        program = Runtime.get().load_program(path)
        return lambda inputs: program.load_method("forward").execute(inputs)[0]
    loaders = {".onnx": _load_onnx, ".tflite": _load_litert, ".param": _load_ncnn}
    return loaders[path.suffix](path, threads)


def _load_ncnn(path: Path, threads: int) -> Call:
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_vulkan_compute = threads, False
    for use in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
        setattr(net.opt, f"use_{use}", False)
    if net.load_param(str(path)) or net.load_model(str(path.with_suffix(".bin"))):
        raise RuntimeError("it lacks one of the model's layers")

    def call(inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
        # Its tensors have no batch.
        with net.create_extractor() as extractor:
            for number, x in enumerate(inputs):
                extractor.input(f"in{number}", ncnn.Mat(x[0].numpy()).clone())
            return torch.tensor(extractor.extract("out0")[1].numpy())[None]

    return call


def _load_onnx(path: Path, threads: int) -> Call:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options)
    names = [given.name for given in session.get_inputs()]
    return lambda inputs: torch.from_numpy(session.run(None, _by_name(names, inputs))[0])


def _load_litert(path: Path, threads: int) -> Call:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path), num_threads=threads)
    interpreter.allocate_tensors()
    slots, (output, *_) = interpreter.get_input_details(), interpreter.get_output_details()

    def call(inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
        for slot, x in zip(slots, inputs, strict=True):
            interpreter.set_tensor(slot["index"], x.numpy().astype(slot["dtype"], copy=False))
        interpreter.invoke()
        return torch.from_numpy(interpreter.get_tensor(output["index"]))

    return call
