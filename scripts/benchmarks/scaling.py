"""How the time of our own passes, planner and checker grows with the graph."""

from __future__ import annotations

import argparse
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from unclone.backends import ArenaPlanner, checker

# isort: split
import torch
from executorch.exir import ExecutorchBackendConfig, to_edge
from timing import print_table, quiet

from unclone.backends.memory.planner import Request
from unclone.fx_passes import Record, RemoveCopies, passes
from unclone.fx_passes.core.rewriter import Options

_NODES_PER_BLOCK = 10


class Deep(torch.nn.Module):
    """Clones, views, pieces and skip connections, with a value that lives long now and then."""

    def __init__(self, nodes: int) -> None:
        super().__init__()
        self.blocks = nodes // _NODES_PER_BLOCK

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        kept = []
        for block in range(self.blocks):
            h = x.clone().view(4, 16).sin().view(8, 8)
            x = torch.cat([h[4:].cos(), h[:4]]) + x.t()
            if block % 10 == 0:
                kept.append(x)
        return torch.stack(kept).sum(0) + x


def measure(nodes: int) -> dict[str, float]:
    seconds: dict[str, float] = {}
    intents = {}

    @contextmanager
    def timed(stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        seconds[stage] = time.perf_counter() - start

    class Timed(ArenaPlanner):
        def run(self, module: Any, signature: Any = None) -> Any:
            def capture(final: Any) -> None:
                intents["forward"] = checker.capture_intent(final, signature)

            self.request = Request(Record(), before_placing=capture)
            with timed("planner, with capture"):
                return super().run(module, signature)

    # The model changes nothing in place, so it is functional as exported.
    program = torch.export.export(Deep(nodes), (torch.ones(8, 8),))
    with timed("ATen passes"):
        passes.run_rules(program, passes.BEFORE_DECOMPOSITION, Record(), Options())
    edge = to_edge(program)
    with timed("Edge passes"):
        result = RemoveCopies()(edge.exported_program())
    config = ExecutorchBackendConfig(memory_planning_pass=Timed(), remove_view_copy=False)
    buffer = type(edge)(result.exported_program).to_executorch(config).buffer
    with timed("checker"):
        findings = checker.check(buffer, intents)
    assert not findings, findings
    seconds["all"] = sum(seconds.values())
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", type=int, nargs="*", default=[1000, 10000])
    sizes = parser.parse_args().nodes
    quiet()
    measure(100)
    results = [measure(nodes) for nodes in sizes]
    print_table(
        [
            {"nodes": f"{nodes:,}", **{stage: f"{taken:.2f} s" for stage, taken in result.items()}}
            for nodes, result in zip(sizes, results, strict=True)
        ]
    )
    print(f"Largest over smallest: {results[-1]['all'] / results[0]['all']:.1f}×")


if __name__ == "__main__":
    main()
