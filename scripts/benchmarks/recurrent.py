"""An LSTM of dynamic and of fixed length, beside stock's unrolled one."""

from __future__ import annotations

import argparse
import sys
import time
from functools import partial
from typing import Any

from executorch.runtime import Runtime

# isort: split
import torch
from timing import interleaved, print_table, quiet, set_threads

from unclone.backends import lower
from unclone.backends.stock import lower_stock
from unclone.fx_passes import recurrent_loops

# Inputs, hidden units, layers and steps.
SIZES = ((80, 256, 2, 32), (80, 256, 1, 2), (16, 32, 1, 8))


def _call(program: Any, x: torch.Tensor, _: int = 0) -> torch.Tensor:
    return program.load_method("forward").execute([x])[0]


@torch.no_grad()
def measure(inputs: int, hidden: int, layers: int, steps: int, rounds: int) -> dict[str, str]:
    torch.manual_seed(0)
    model = torch.nn.LSTM(inputs, hidden, layers, batch_first=True).eval()
    x, length = torch.randn(1, steps, inputs), torch.export.Dim("length", min=1, max=256)
    with recurrent_loops():
        dynamic = torch.export.export(model, (x,), dynamic_shapes=({1: length},))
    fixed = torch.export.export(model, (x,))
    jobs = {
        "stock": partial(lower_stock, fixed),
        "fixed": partial(lower, fixed),
        "dynamic": partial(lower, dynamic),
    }
    calls, lowering = {}, {}
    for name, job in jobs.items():
        start = time.process_time()
        calls[name] = partial(_call, Runtime.get().load_program(bytes(job().buffer)), x)
        lowering[name] = time.process_time() - start
        if not torch.allclose(calls[name](), model(x)[0], atol=1e-5):
            sys.exit(f"The {name} program differs from eager.")
    seconds = interleaved(calls, rounds)
    return {"LSTM": f"{layers}×{hidden}, {steps} steps"} | {
        name: f"{taken * 1e3:.3f} ms ({seconds['stock'] / taken:.2f}×), {lowering[name]:.0f} s"
        for name, taken in seconds.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    quiet()
    set_threads(2)
    print_table([measure(*sizes, rounds) for sizes in SIZES])


if __name__ == "__main__":
    main()
