"""LSTM, GRU and RNN layers as a `scan`, which keeps a dynamic length and holds each weight once."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

aten = torch.ops.aten
_MOST_UNROLLED_STEPS = 8
_MOST_UNROLLED_BYTES = 2 << 20
# From the projections of the input and of the hidden state, and the state: the next state.
Cell = Callable[[Tensor, Tensor, Sequence[Tensor]], list[Tensor]]


def _gates(values: Tensor, count: int) -> Callable[[int], Tensor]:
    width = values.shape[-1] // count
    return lambda number: values[..., number * width : (number + 1) * width]


def _lstm(given: Tensor, own: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    sums = given + own
    gate = _gates(sums.sigmoid(), 4)
    cell = gate(1) * state[1] + gate(0) * _gates(sums, 4)(2).tanh()
    return [gate(3) * cell.tanh(), cell]


def _gru(given: Tensor, own: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    gate = _gates((given + own).sigmoid(), 3)
    new = (_gates(given, 3)(2) + gate(0) * _gates(own, 3)(2)).tanh()
    return [(state[0] - new) * gate(1) + new]


CELLS: dict[Any, Cell] = {
    aten.lstm.input: _lstm,
    aten.gru.input: _gru,
    aten.rnn_tanh.input: lambda given, own, _: [(given + own).tanh()],
    aten.rnn_relu.input: lambda given, own, _: [(given + own).relu()],
}


def layers(
    cell: Cell,
    x: Tensor,
    first_state: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    count: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    may_loop: bool = True,
) -> tuple[Tensor, ...]:
    """Run a recurrent layer. The results, and the arguments up to `batch_first`, are ATen's."""
    states = [first_state] if isinstance(first_state, Tensor) else first_state
    directions = 1 + bidirectional
    each = len(weights) // (count * directions)
    x = x.transpose(0, 1) if batch_first else x
    last_states = []
    for layer in range(count):
        x = torch.dropout(x, dropout, True) if layer and dropout and train else x
        outputs = []
        for backwards in range(directions):
            at = layer * directions + backwards
            own, state = weights[at * each : (at + 1) * each], [kind[at] for kind in states]
            steps = _reversed(x) if backwards else x
            output, state = _run(cell, steps, state, own, has_biases, may_loop)
            outputs.append(_reversed(output) if backwards else output)
            last_states.append(state)
        x = torch.cat(outputs, 2) if bidirectional else outputs[0]
    x = x.transpose(0, 1) if batch_first else x
    return x, *(torch.stack(kind) for kind in zip(*last_states, strict=True))


def _reversed(steps: Tensor) -> Tensor:
    # The runtime's `flip` goes element by element.
    return steps.index_select(0, torch.arange(steps.shape[0] - 1, -1, -1))


def _run(
    cell: Cell,
    x: Tensor,
    state: list[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    may_loop: bool,
) -> tuple[Tensor, list[Tensor]]:
    projected = linear(x, weights[0], weights[2] if has_biases else None)
    fixed = [weights[1], *weights[3 if has_biases else 2 :]]
    kinds = len(state)

    def step(*operands: Tensor) -> list[Tensor]:
        given, weight, *others = operands[kinds:]
        own = linear(operands[0], weight, others.pop(0) if has_biases else None)
        hidden, *rest = cell(given, own, operands[:kinds])
        hidden = linear(hidden, others[0]) if others else hidden
        return [hidden, *rest, hidden.clone()]

    if not may_loop or _is_faster_unrolled(x.shape[0], fixed[0]):
        rows = []
        for given in projected:
            *state, row = step(*state, given, *fixed)
            rows.append(row)
        return torch.stack(rows), state
    carries = [tensor.clone(memory_format=torch.contiguous_format) for tensor in state]
    *state, outputs = torch.ops.higher_order.scan(step, carries, [projected], tuple(fixed))
    return outputs, state


def _is_faster_unrolled(steps: int | torch.SymInt, weight: Tensor) -> bool:
    """Whether to write the steps out one by one, instead of as a loop.

    That saves the loop's own instructions, but XNNPACK then packs a copy of the weight for each
    step. So it pays only for a few steps of a small weight.
    """
    if not isinstance(steps, int) or steps > _MOST_UNROLLED_STEPS:
        return False
    return steps == 1 or steps * weight.numel() * weight.itemsize <= _MOST_UNROLLED_BYTES


class _Loops(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu):
            # A packed sequence has its hidden state third.
            if isinstance(args[3], bool) and not isinstance(args[0].shape[int(args[8])], int):
                return layers(CELLS[getattr(aten, function.__name__).input], *args)
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def recurrent_loops() -> Iterator[None]:
    """Inside, `torch.export.export` keeps a recurrent layer's length dynamic, as a loop."""
    with _Loops():
        yield
