"""Says of each timed event what it is, where it comes from, and why it is not delegated."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from torch.fx import Node

from unclone.backends import instruction_nodes, pte
from unclone.backends.lowered import Lowered
from unclone.backends.profiling.results import ARITHMETIC, MOVEMENT, OVERHEAD, OperatorTime
from unclone.backends.pte import calls as instructions
from unclone.backends.pte import xnnpack_operators as xnn
from unclone.backends.pte.etdump import Event
from unclone.backends.xnnpack.delegates import provenance
from unclone.fx_passes.core import facts, origin
from unclone.fx_passes.core.origin import why_portable

PORTABLE = "portable"
_BOOKKEEPING = ("sym_size", "sym_numel", "empty", "_empty_dim_order", "_local_scalar_dense")


def operator_times(
    method: pte.Method, calls: list[list[Event]], lowered: Lowered | None
) -> list[OperatorTime]:
    """Each operator's median time over the calls, slowest first."""
    labels = _Labels(method, lowered)
    totals: dict[OperatorTime, list[float]] = defaultdict(lambda: [0.0] * len(calls))
    counts: Counter[OperatorTime] = Counter()
    for number, events in enumerate(calls):
        for label, seconds in labels.of(events):
            totals[label][number] += seconds
            counts[label] += 1
    timed = [
        replace(label, calls=round(counts[label] / len(calls)), seconds=statistics.median(seconds))
        for label, seconds in totals.items()
    ]
    return sorted(timed, key=lambda operator: -operator.seconds)


class _Labels:
    def __init__(self, method: pte.Method, lowered: Lowered | None) -> None:
        self._method = method
        self._calls = {call.position: call for call in instructions.decode(method)}
        self._nodes = instruction_nodes.of_instructions(lowered.manager, method) if lowered else {}
        self._delegates = (
            instruction_nodes.delegates_by_blob(lowered.manager, method.name) if lowered else {}
        )
        self._known: dict[tuple[int, tuple[str, ...]], list[OperatorTime]] = {}

    def of(self, events: list[Event]) -> Iterator[tuple[OperatorTime, float]]:
        inner: list[Event] = []
        for event in events:
            if event.inner:
                inner.append(event)
                continue
            key = event.instruction, tuple(str(one.inner).rpartition(" #")[0] for one in inner)
            if key not in self._known:
                self._known[key] = self._label(*key)
            seconds = [one.seconds for one in inner]
            yield from zip(
                self._known[key], [*seconds, max(event.seconds - sum(seconds), 0)], strict=True
            )
            inner = []

    def _label(self, position: int, inner: tuple[str, ...]) -> list[OperatorTime]:
        """A label for each operator inside the instruction, and one for the rest of its time."""
        call, node = self._calls[position], self._nodes.get(position)
        name = call.instruction.op
        if call.instruction.kind != "delegate":
            kind = facts.kind_of(*name.partition(".")[::2])
            if kind in _BOOKKEEPING or kind.startswith("executorch_prim"):
                return [OperatorTime("sizes, views and counters", PORTABLE, OVERHEAD, 0, 0)]
            reason = why_portable(node) if node else None
            work = MOVEMENT if facts.is_copy(kind) else ARITHMETIC
            return [OperatorTime(name, PORTABLE, work, 0, 0, _source(node), reason)]
        if not inner:
            return [OperatorTime("delegate call", name, ARITHMETIC, 0, 0)]
        nodes = self._nodes_inside(call.instruction, inner)
        labels = []
        for op, node in zip(inner, nodes, strict=True):
            work = MOVEMENT if provenance.only_moves(op) else ARITHMETIC
            labels.append(OperatorTime(op, name, work, 0, 0, _source(node)))
        return [*labels, OperatorTime("starting a delegate call", name, OVERHEAD, 0, 0)]

    def _nodes_inside(self, call: pte.Instruction, names: tuple[str, ...]) -> list[Node | None]:
        delegate = self._delegates.get(bytes(self._method.delegates[call.target].blob))
        if delegate is None or call.op != xnn.BACKEND:
            return [None] * len(names)
        return provenance.of_profiled(delegate, names)


def _source(node: Node | None) -> str | None:
    return origin.of(node).source if node else None
