"""The modelled cycles of one call, by operator."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from arm_model.cores import Core
from arm_model.emulation import Span, emulate, emulate_ncnn
from arm_model.pricing import prices
from unclone.backends import pte
from unclone.backends.pte.etdump import Event, read_calls

_LINE_BYTES = 64


class Step(NamedTuple):
    """One run of an operator, or the start of a delegate call."""

    name: str
    instructions: int
    cycles: float
    # To and from main memory.
    bytes_moved: int


class ModelledCall(NamedTuple):
    steps: list[Step]
    # The bytes of the first output.
    output: bytes

    @property
    def cycles(self) -> float:
        return sum(step.cycles for step in self.steps)


def model_call(file: bytes, inputs: Sequence[torch.Tensor], core: Core) -> ModelledCall:
    """The second call of `forward`, for contiguous `inputs`."""
    spans, trace, output = emulate(file, inputs, core)
    method = pte.read_program(file).methods["forward"]
    named = [
        (name, spans[start:end]) for name, start, end in _ranges(method, read_calls(trace)[-1])
    ]
    return ModelledCall(_steps(named, core), output)


def model_ncnn_call(
    installed: Path, model: Path, inputs: Sequence[torch.Tensor], core: Core
) -> ModelledCall:
    spans, output = emulate_ncnn(installed, model, inputs, core)
    return ModelledCall(_steps([("a layer", [span]) for span in spans], core), output)


def _steps(named: list[tuple[str, list[Span]]], core: Core) -> list[Step]:
    price = prices({code for _, own in named for span in own for code, _ in span.runs}, core)

    def step(name: str, own: list[Span]) -> Step:
        runs = [run for span in own for run in span.runs]
        moved = [_LINE_BYTES * sum(span.lines_moved[level] for span in own) for level in range(3)]
        waits = [n / cache.bytes_per_cycle for n, cache in zip(moved, core.caches, strict=True)]
        cycles = max(sum(price[code] * count for code, count in runs), *waits)
        return Step(name, sum(len(code) * count for code, count in runs), cycles, moved[-1])

    return [step(name, own) for name, own in named]


def _ranges(method: pte.Method, events: list[Event]) -> Iterator[tuple[str, int, int]]:
    """Each operator's spans. Those between operators are left out: they are mostly the tracing."""
    inner: list[Event] = []
    for event in events:
        start, end = round(event.start), round(event.start + event.seconds)
        if event.inner:
            inner.append(event)
        elif not inner:
            yield method.instructions[event.instruction].op, start, end
        else:
            # The delegate dates its operators from a reading just before XNNPACK's first.
            yield "starting a delegate call", start, round(inner[0].start) + 1
            for one in inner:
                first = round(one.start) + 1
                yield str(one.inner).rpartition(" #")[0], first, first + round(one.seconds)
            inner = []
