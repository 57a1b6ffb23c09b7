"""CPU seconds to lower a model, beside stock's and beside those of `torch.export` itself."""

from __future__ import annotations

import argparse
import os
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

from unclone.backends import lower

# isort: split
import torch
import transformers
from models import USUAL, WORKLOADS, Encoder, Workload, cnn, random_floats
from timing import print_table, quiet
from torch.export import Dim, ExportedProgram

from unclone.backends.stock import lower_stock

_TOKENS, _BATCH = Dim("tokens", max=256), Dim("batch", max=8)


def _text_encoder(model_type: str, sizes: dict[int, Any]) -> ExportedProgram:
    """Four layers of the architecture, with a small vocabulary."""
    config = transformers.AutoConfig.for_model(model_type, num_hidden_layers=4, vocab_size=1000)
    model = Encoder(transformers.AutoModel.from_config(config)).eval()
    inputs = torch.randint(5, 1000, (2, 32)), torch.ones(2, 32, dtype=torch.int64)
    return torch.export.export(model, inputs, dynamic_shapes=((sizes, sizes),))


def _batched(name: str) -> ExportedProgram:
    images = (torch.randn(2, 3, 224, 224),)
    return torch.export.export(cnn(name).module, images, dynamic_shapes=({0: _BATCH},))


# The others have a dynamic length, a dynamic batch, or both.
_DYNAMIC: dict[str, Callable[[], ExportedProgram]] = {
    "electra": partial(_text_encoder, "electra", {0: _BATCH, 1: _TOKENS}),
    "roformer": partial(_text_encoder, "roformer", {1: _TOKENS}),
    "mpnet": partial(_text_encoder, "mpnet", {1: _TOKENS}),
    "regnet": partial(_batched, "regnet_x_400mf"),
    "mnasnet": partial(_batched, "mnasnet0_5"),
}


def _timed(action: Callable[[], Any]) -> tuple[Any, float]:
    def seconds() -> float:
        # ExecuTorch runs flatc in processes of its own.
        return sum(os.times()[:4])

    start = seconds()
    return action(), seconds() - start


def _row(name: str) -> dict[str, Any]:
    program, exporting = _timed(_DYNAMIC.get(name) or WORKLOADS[name]().export)
    _, ours = _timed(partial(lower, program))
    _, stock = _timed(partial(lower_stock, program))
    return {
        "model": name,
        "export": exporting,
        "stock": stock,
        "unclone": ours,
        "speed": stock / ours,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*USUAL, *_DYNAMIC])
    names = parser.parse_args().models
    quiet()
    # The first lowering in a process pays for imports and caches.
    small = Workload(torch.nn.Linear(4, 4).eval(), random_floats(1, 4)).export()
    lower(small), lower_stock(small)
    for group in (WORKLOADS, _DYNAMIC):
        if rows := [_row(name) for name in names if name in group]:
            print_table(
                [{k: v if k == "model" else f"{v:.1f}" for k, v in r.items()} for r in rows]
            )
            print(f"Geometric mean: {statistics.geometric_mean(r['speed'] for r in rows):.2f}×\n")


if __name__ == "__main__":
    main()
