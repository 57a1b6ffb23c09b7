"""Tokens per second by depth, memory and lowering time, beside ExecuTorch's own LLM operators."""

from __future__ import annotations

import argparse
import gc
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from executorch.runtime import Runtime

# isort: split
import llama_cpp_bench
import torch
from custom_attention import CustomDecoder
from models import SMOLLM
from peak_memory import peak_of, resident, restart_peak
from timing import interleaved, print_table, quiet, set_threads
from torch import Tensor
from torchao import quantization as ao
from torchao.utils import unwrap_tensor_subclass
from transformers import AutoConfig, AutoModelForCausalLM

from unclone.backends import lower
from unclone.backends.pte.stats import inspect_pte
from unclone.backends.runtime.runner import load_kernels
from unclone.backends.stock import lower_stock
from unclone.fx_passes.core import collector
from unclone.scripts.huggingface import Decoder

SLOTS, MOST_TOKENS, PROMPT = 4096, 512, 256
POSITIONS = (32, 512, 2048, 4000)
OURS, THEIRS = "unclone", "stock, custom ops"
_MB = 1e6


def _untrained(config: Any) -> Any:
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def _small() -> Any:
    """SmolLM2-135M with a fifth of its layers and of its vocabulary."""
    return _untrained(AutoConfig.from_pretrained(SMOLLM, num_hidden_layers=6, vocab_size=9830))


def _qwen3() -> Any:
    """Qwen3-0.6B with a seventh of its layers and of its vocabulary."""
    widths = {"hidden_size": 1024, "intermediate_size": 3072, "head_dim": 128}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8}
    rest = {"num_hidden_layers": 4, "vocab_size": 21705, "tie_word_embeddings": True}
    return _untrained(AutoConfig.for_model("qwen3", **widths, **heads, **rest))


def _trained(name: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


# Each with how it is built, and whether it is quantized.
MODELS: dict[str, tuple[Callable[[], Any], bool]] = {
    "small": (_small, False),
    "small-8da4w": (_small, True),
    "smollm2": (partial(_trained, SMOLLM), False),
    "smollm2-8da4w": (partial(_trained, SMOLLM), True),
    "qwen3": (_qwen3, False),
}


def _decoder(name: str, clears_slots: bool = False) -> Decoder:
    build, is_quantized = MODELS[name]
    model = build().eval().requires_grad_(False)
    if is_quantized:
        # With torchao, so that both contenders start from the same module.
        table = ao.IntxWeightOnlyConfig(weight_dtype=torch.int8, granularity=ao.PerAxis(0))
        ao.quantize_(model, table, lambda layer, _: isinstance(layer, torch.nn.Embedding))
        int4 = torch.int4  # type: ignore[attr-defined]
        ao.quantize_(model, ao.Int8DynamicActivationIntxWeightConfig(int4, ao.PerGroup(32)))
        unwrap_tensor_subclass(model)
    return Decoder(model, SLOTS, logits="last", clears_slots=clears_slots)


def _call(position: int, count: int) -> tuple[Tensor, Tensor]:
    tokens = torch.randint(100, 9000, (1, count), generator=torch.Generator().manual_seed(position))
    return tokens, torch.arange(position, position + count)


def lower_one(name: str, contender: str, path: Path) -> None:
    """In a process of its own, so that its memory can be measured."""
    decoder = _decoder(name, clears_slots=contender == OURS)
    module = decoder if contender == OURS else CustomDecoder(decoder)
    if contender == THEIRS:
        for embedding in module.modules():
            if isinstance(embedding, torch.nn.Embedding):
                embedding.padding_idx = None  # Stock cannot quantize it otherwise.
    tokens = torch.export.Dim("tokens", min=1, max=MOST_TOKENS)
    with torch.no_grad():
        program = torch.export.export(
            module, _call(0, 3), dynamic_shapes=({1: tokens}, {0: tokens})
        )
    gc.collect()
    before, start = restart_peak(), time.process_time()
    # `lower` does this by itself, and stock would lose a third of its time without it.
    with collector.slowed():
        buffer = (lower if contender == OURS else lower_stock)(program).buffer
    seconds, grown = time.process_time() - start, resident("VmHWM") - before
    path.write_bytes(buffer)
    path.with_suffix(".json").write_text(json.dumps({"seconds": seconds, "bytes": grown}))


def _loaded(paths: dict[str, Path]) -> dict[str, Any]:
    return {contender: Runtime.get().load_program(path) for contender, path in paths.items()}


def _time(programs: dict[str, Any], steps: dict[str, Any], rounds: int) -> dict[str, float]:
    timed = {
        f"{contender}/{step}": partial(_execute, program, given)
        for step, given in steps.items()
        for contender, program in programs.items()
    }
    return interleaved(timed, rounds)


def _execute(program: Any, given: tuple[Tensor, Tensor], _: int = 0) -> Tensor:
    return program.load_method("forward").execute(given)[0]


def _fill(name: str, programs: dict[str, Any]) -> dict[str, float]:
    """Run a conversation to the cache's end. Returns the errors, relative to the largest logit."""
    reference, position = _decoder(name), 0
    errors: dict[str, list[float]] = {contender: [] for contender in programs}
    for count in [31, 1, 1, 3, *[MOST_TOKENS, 1] * 7, 400, 1]:
        given = _call(position, count)
        position += count
        with torch.no_grad():
            expected = reference(*given)
        for contender, program in programs.items():
            error = (_execute(program, given) - expected).abs().max() / expected.abs().max()
            errors[contender].append(error.nan_to_num(1.0).item())
    worst = {contender: max(own) for contender, own in errors.items()}
    # Rounding can flip a quantization step, which later layers magnify. One call's error is luck.
    is_worse = sum(errors[OURS]) > 1.5 * sum(errors[THEIRS])
    if is_worse if MODELS[name][1] else worst[OURS] > 1e-3:
        sys.exit(f"The result differs from eager by {worst[OURS]:.1e} of its largest value.")
    return worst


def measure(name: str, options: argparse.Namespace, folder: Path) -> None:
    paths = {OURS: folder / f"{name}-ours.pte", THEIRS: folder / f"{name}-theirs.pte"}
    for contender, path in paths.items():
        if not path.exists():
            command = [sys.executable, __file__, name, "--lower", contender, str(path)]
            subprocess.run(command, check=True)
    load_kernels(["llama", "quantized_decomposed"])
    set_threads(options.threads)
    errors = _fill(name, _loaded(paths))
    steps = {f"at {p}": _call(p, 1) for p in POSITIONS} | {f"{PROMPT} at 0": _call(0, PROMPT)}
    # Where a load happens to put the weights moves its speed by several percent.
    runs = [_time(_loaded(paths), steps, options.rounds) for _ in range(options.loads)]
    seconds = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
    speeds = {
        contender: [len(given[1]) / seconds[f"{contender}/{step}"] for step, given in steps.items()]
        for contender in paths
    }
    if MODELS[name][1] and llama_cpp_bench.is_installed():
        config = _decoder(name).model.config
        speeds["llama.cpp"] = llama_cpp_bench.speeds(config, POSITIONS, PROMPT, options.threads)
    ratios = {c: [a / b for a, b in zip(s, speeds[THEIRS], strict=True)] for c, s in speeds.items()}
    rows = {
        contender: {name: contender}
        | {s: f"{v:.0f} ({r:.2f}×)" for s, v, r in zip(steps, own, ratios[contender], strict=True)}
        | {"mean": f"{statistics.geometric_mean(ratios[contender][:-1]):.2f}×"}
        for contender, own in speeds.items()
    }
    # The most memory is needed by the longest call at the cache's end.
    calls = [_call(0, MOST_TOKENS), _call(SLOTS - MOST_TOKENS, MOST_TOKENS), _call(SLOTS - 1, 1)]
    for contender, path in paths.items():
        stats, lowering = (
            inspect_pte(path.read_bytes()),
            json.loads(path.with_suffix(".json").read_text()),
        )
        rows[contender] |= {
            "arena MB": f"{stats.arena / _MB:.1f}",
            "peak MB": f"{peak_of(path, calls) / _MB:.0f}",
            "file MB": f"{stats.file_size / _MB:.0f}",
            "lowering s": f"{lowering['seconds']:.0f}",
            "lowering MB": f"{lowering['bytes'] / _MB:.0f}",
            "error": f"{errors[contender]:.0e}",
        }
    print_table(list(rows.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--loads", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--keep", type=Path, help="a folder for the files, which are then reused")
    parser.add_argument("--lower", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    quiet()
    if options.lower:
        lower_one(options.models[0], options.lower[0], Path(options.lower[1]))
        return
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, options, options.keep or Path(folder))


if __name__ == "__main__":
    main()
