"""llama.cpp's speed on a model of the same shape, with random weights.

Build it for this processor, with `GGML_NATIVE`. A general build is several times slower on Q4_0.
"""

from __future__ import annotations

import importlib.util
import json
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy

_TOKENS = 16


def is_installed() -> bool:
    programs = map(shutil.which, ("llama-bench", "llama-quantize"))
    return all(programs) and bool(importlib.util.find_spec("gguf"))


def _write(config: Any, path: Path) -> None:
    import gguf

    width, inner, size = config.hidden_size, config.intermediate_size, config.head_dim
    heads, shared = config.num_attention_heads, config.num_key_value_heads
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(width)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(heads)
    writer.add_head_count_kv(shared)
    writer.add_key_length(size)
    writer.add_value_length(size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    layer = {
        "attn_norm": [width],
        "attn_q": [heads * size, width],
        "attn_k": [shared * size, width],
        "attn_v": [shared * size, width],
        "attn_output": [width, heads * size],
        "ffn_norm": [width],
        "ffn_gate": [inner, width],
        "ffn_up": [inner, width],
        "ffn_down": [width, inner],
    }
    if config.model_type == "qwen3":
        layer |= {"attn_q_norm": [size], "attn_k_norm": [size]}
    shapes = {"token_embd": [config.vocab_size, width], "output_norm": [width]}
    for index in range(config.num_hidden_layers):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    random = numpy.random.default_rng(0)
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", random.standard_normal(shape, numpy.float32) * 0.02)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def speeds(config: Any, positions: Sequence[int], prompt: int, threads: int) -> list[float]:
    """Tokens per second at each position, and then for a prompt.

    It has Q4_0 linears, an 8-bit table, and its default cache, which is float16.
    """
    with tempfile.TemporaryDirectory() as folder:
        _write(config, wide := Path(folder, "float.gguf"))
        path = Path(folder, "model.gguf")
        quantize = [
            "llama-quantize",
            "--pure",
            "--token-embedding-type",
            "q8_0",
            wide,
            path,
            "q4_0",
        ]
        subprocess.run(list(map(str, quantize)), capture_output=True, check=True)

        def run(*settings: object) -> list[float]:
            command = ["llama-bench", "-m", path, "-t", threads, "-r", 3, "-o", "json", *settings]
            output = subprocess.run(list(map(str, command)), capture_output=True, check=True)
            return [result["avg_ts"] for result in json.loads(output.stdout)]

        depths = ",".join(map(str, positions))
        return run("-p", 0, "-n", _TOKENS, "-d", depths) + run("-p", prompt, "-n", 0)
