"""Core ML, Vulkan and OpenVINO beside stock: what stays outside, and OpenVINO's time."""

from __future__ import annotations

import argparse
import contextlib
import copy
import io
from functools import partial
from typing import Any

from unclone.backends import Runner, lower

# isort: split
import torch
from models import WORKLOADS, Workload, distance
from timing import interleaved, print_table, quiet
from torch import Tensor, nn

from unclone.backends.pte.stats import inspect_pte
from unclone.backends.stock import lower_stock

_WIDTH, _HEADS, _SLOTS, _LAYERS = 256, 4, 1024, 4


class _Layer(nn.Module):
    keys: Tensor
    values: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.norm, self.project = nn.RMSNorm(_WIDTH, 1e-6), nn.Linear(_WIDTH, 3 * _WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(_WIDTH, 4 * _WIDTH), nn.SiLU(), nn.Linear(4 * _WIDTH, _WIDTH)
        )
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(1, _HEADS, _SLOTS, _WIDTH // _HEADS))

    def forward(self, x: Tensor, position: Tensor, seen: Tensor) -> Tensor:
        query, key, value = self.project(self.norm(x)).view(1, 3 * _HEADS, 1, -1).chunk(3, 1)
        self.keys[:, :, position], self.values[:, :, position] = key, value
        mixed = nn.functional.scaled_dot_product_attention(query, self.keys, self.values, seen)
        return x + self.mlp(mixed.reshape(x.shape))


class _Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(1000, _WIDTH)
        self.layers = nn.ModuleList(_Layer() for _ in range(_LAYERS))

    def forward(self, token: Tensor, position: Tensor) -> Tensor:
        x, seen = self.table(token), torch.arange(_SLOTS) <= position[:, None]
        for layer in self.layers:
            x = layer(x, position, seen)
        return x


def _decoder() -> Workload:
    torch.manual_seed(0)
    model = _Decoder().eval().requires_grad_(False)
    return Workload(model, lambda call: (torch.tensor([[call + 5]]), torch.tensor([call])))


_MODELS = {
    "shufflenet": WORKLOADS["shufflenet_v2_x1_0"],
    "minilm": WORKLOADS["minilm"],
    "decoder": _decoder,
}


def _timed(workload: Workload, files: dict[str, bytes]) -> dict[str, str]:
    runners, eager = (
        {side: Runner(file) for side, file in files.items()},
        copy.deepcopy(workload.module),
    )
    given = [workload.inputs(call) for call in range(3)]
    error = max(distance(runners["ours"](*inputs), eager(*inputs)) for inputs in given)
    calls = {side: partial(lambda run, _: run(*given[0]), run) for side, run in runners.items()}
    times = interleaved(calls, 30)
    speed = f"{times['stock'] * 1e3:.2f} → {times['ours'] * 1e3:.2f}"
    return {"ms": f"{speed} ({times['stock'] / times['ours']:.2f}×)", "error": f"{error:.0e}"}


def _row(backend: str, name: str) -> dict[str, Any]:
    workload = _MODELS[name]()
    program = workload.export()
    # The backends print their progress.
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        files = {
            "stock": lower_stock(program, backend=backend).buffer,
            "ours": lower(program, backend=backend).buffer,
        }
    stats = list(map(inspect_pte, files.values()))
    row = {"backend": backend, "model": name}
    for figure in ("instructions", "delegate_calls", "arena"):
        row[figure] = " → ".join(f"{getattr(one, figure):,}" for one in stats)
    return row | (_timed(workload, files) if backend == "openvino" else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="*", default=["coreml", "vulkan", "openvino"])
    quiet()
    print_table(
        [_row(backend, name) for backend in parser.parse_args().backends for name in _MODELS]
    )


if __name__ == "__main__":
    main()
