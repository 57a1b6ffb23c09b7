"""A mixture with Qwen3-MoE's layers, beside a dense model with as many weights as are active.

FOLDER gets their checkpoints, with random weights, and the files.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import tokens
import torch
import transformers
from timing import interleaved, print_table, quiet, set_threads

from unclone.backends import Runner
from unclone.backends.pte.stats import inspect_pte
from unclone.backends.runtime.runner import load_kernels
from unclone.backends.stock import lower_stock

LAYERS, WIDTH, INNER, EXPERTS, ACTIVE = 4, 2048, 768, 32, 4
_COMMON = {"hidden_size": WIDTH, "num_hidden_layers": LAYERS, "vocab_size": 4096, "head_dim": 128}
_COMMON |= {"num_attention_heads": 32, "num_key_value_heads": 4}
_CONFIGS = {
    "qwen3_moe": {
        "moe_intermediate_size": INNER,
        "num_experts": EXPERTS,
        "num_experts_per_tok": ACTIVE,
    },
    "qwen3": {"intermediate_size": ACTIVE * INNER},
}


def _file(name: str, folder: Path) -> Path:
    if not (folder / name).exists():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(name, **_COMMON, **_CONFIGS[name])
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / name)
    return tokens.lowered(folder / name, folder / f"{name}.pte", *tokens.CHAT, *tokens.FOUR_BITS)


class _CustomOperator(torch.nn.Module):
    """One layer's experts. Its packer exists only on Arm, so the weights are zeros."""

    def __init__(self) -> None:
        super().__init__()
        self.router = torch.randn(EXPERTS, WIDTH)
        self.up, self.down = (
            torch.zeros(EXPERTS, n * WIDTH * INNER, dtype=torch.uint8) for n in (2, 1)
        )
        # torchao's header: its magic, layout and version; 4 bits, no zeros or bias; and its tile.
        header = torch.tensor([6712, 1, 2, 4, 0, 0, 8, 16, 2], dtype=torch.int32).view(torch.uint8)
        self.up[:, : len(header)] = self.down[:, : len(header)] = header

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weights = self.router, torch.empty(0), self.up, self.down
        return torch.ops.llama.quantized_moe_ffn(
            x, *weights, ACTIVE, EXPERTS, INNER, WIDTH, 32, 4, "softmax", 1.0
        )


def _custom(count: int) -> Callable[[int], Any]:
    load_kernels(["llama"])
    x = torch.randn(count, WIDTH)
    runner = Runner(lower_stock(torch.export.export(_CustomOperator(), (x,))).buffer)
    return lambda _: [runner(x) for _ in range(LAYERS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--rounds", type=int, default=15, help="0 only lowers")
    options = parser.parse_args()
    quiet()
    paths = {name: _file(name, options.folder) for name in _CONFIGS}
    if not options.rounds:
        return
    set_threads(2)
    files = {name: tokens.Loaded(path) for name, path in paths.items()}
    rows: dict[str, dict[str, str]] = {}
    for count in (1, 128):
        calls: dict[str, Any] = {name: partial(file.call, count) for name, file in files.items()}
        calls |= {"the custom operator alone": _custom(count)} if count == 1 else {}
        for name, seconds in interleaved(calls, options.rounds).items():
            rows.setdefault(name, {"": name})[f"ms for {count}"] = f"{seconds * 1e3:.2f}"
    for name, path in paths.items():
        stats = inspect_pte(path.read_bytes())
        sizes = {
            "file": stats.file_size,
            "arena": stats.arena,
            "resident": tokens.resident_bytes(path),
        }
        rows[name] |= {f"{what} MB": f"{size / 1e6:.0f}" for what, size in sizes.items()}
    print_table([*rows.values()])


if __name__ == "__main__":
    main()
