"""Inputs to try a program on, from its example inputs or else from its placeholders."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import sympy
import torch
from torch import Tensor
from torch.export import ExportedProgram

from unclone.fx_passes.conditions import size_conditions
from unclone.fx_passes.core import programs

Sizes = dict[sympy.Symbol, int]
# Enough to reach a multiple of any usual stride or block.
_MOST_STEPS = 130


@dataclass(frozen=True)
class Variety:
    """How far inputs may stray from the example. Nothing says which integers are valid."""

    sizes: bool
    integers: Literal["varied", "kept", "ones"]
    floats: bool = True


# To be tried in this order, until the original accepts every call.
VARIETIES = (
    Variety(sizes=True, integers="varied"),
    Variety(sizes=True, integers="kept"),
    Variety(sizes=False, integers="varied"),
    Variety(sizes=False, integers="kept"),
    Variety(sizes=False, integers="ones", floats=False),
)


def user_inputs(program: ExportedProgram) -> list[Any]:
    """For each flat user input, its fake tensor or its constant value."""
    given = programs.user_inputs(program)
    return [getattr(spec.arg, "value", node.meta.get("val")) for node, spec in given.items()]


def has_dynamic_inputs(program: ExportedProgram) -> bool:
    shapes = (fake.shape for fake in user_inputs(program) if isinstance(fake, Tensor))
    return any(isinstance(size, torch.SymInt) for shape in shapes for size in shape)


def clone_input(value: Any) -> Any:
    """A copy of a tensor in the same layout; anything else as it is."""
    return value.detach().clone() if isinstance(value, Tensor) else value


def sample_inputs(
    program: ExportedProgram, call: int, variety: Variety, sizes: Sizes | None = None
) -> list[Any]:
    """Flat inputs for the given call. The first call gets the example inputs themselves.

    Dynamic sizes are a little larger in the second call and the least in the third, unless given.
    """
    generator = torch.Generator().manual_seed(call)
    if sizes is None:
        step = call if variety.sizes else 0
        sizes = {
            symbol: {1: min(usual + 3, most), 2: least}.get(step, usual)
            for symbol, (least, usual, most) in size_ranges(program).items()
        }
        sizes = nearest_allowed(program, sizes)
    inputs = []
    for fake, example in zip(user_inputs(program), _examples(program), strict=True):
        if not isinstance(fake, Tensor):
            inputs.append(evaluate_size(fake, sizes) if example is None else example)
            continue
        shape = [evaluate_size(size, sizes) for size in fake.shape]
        if example is None:
            value = _invent(shape, fake.dtype, call, variety, generator)
        else:
            value = _vary(_resize(example.detach(), shape), call, variety, generator)
        strides = [evaluate_size(stride, sizes) for stride in fake.stride()]
        order = sorted(range(fake.dim()), key=lambda dim: -strides[dim])
        inputs.append(torch.empty_permuted(shape, order, dtype=fake.dtype).copy_(value))
    return inputs


def broken_conditions(program: ExportedProgram, sizes: Sizes) -> list[str]:
    """Those of export's guards that inputs of these sizes would break."""
    if not (guards := size_conditions.beyond_declared(program)):
        return []
    inputs = [
        [evaluate_size(size, sizes) for size in fake.shape]
        if isinstance(fake, Tensor)
        else evaluate_size(fake, sizes)
        for fake in user_inputs(program)
    ]
    return [guard for guard in guards if not size_conditions.holds(guard, inputs)]


def nearest_allowed(program: ExportedProgram, wanted: Sizes) -> Sizes:
    """The first sizes that break no guard, on the way from `wanted` to the example's."""
    if not broken_conditions(program, wanted):
        return wanted
    usual = {symbol: sizes[1] for symbol, sizes in size_ranges(program).items()}
    for step in range(1, _MOST_STEPS):
        sizes = {s: size + max(-step, min(step, usual[s] - size)) for s, size in wanted.items()}
        if not broken_conditions(program, sizes):
            return sizes
    return usual


def _examples(program: ExportedProgram) -> list[Any]:
    """None for each input, if the program has no examples with values."""
    missing = [None] * len(user_inputs(program))
    if not program.example_inputs:
        return missing
    examples = program.call_spec.in_spec.flatten_up_to(program.example_inputs)
    for example in examples:
        # Fake tensors and those on the meta device hold no values.
        if isinstance(example, Tensor) and (example.is_meta or hasattr(example, "fake_mode")):
            return missing
    return examples


def size_ranges(program: ExportedProgram) -> dict[sympy.Symbol, tuple[int, int, int]]:
    """For each dynamic size: its least value above 0, the example's, and its largest."""
    described = user_inputs(program)
    usual: Sizes = {}
    symbols = set()
    for fake, example in zip(described, _examples(program), strict=True):
        for dim, size in enumerate(fake.shape if isinstance(fake, Tensor) else [fake]):
            if not isinstance(size, torch.SymInt):
                continue
            expression = size.node.expr
            symbols |= expression.free_symbols
            actual = example.shape[dim] if isinstance(example, Tensor) else size.node.hint
            if isinstance(actual, int) and len(expression.free_symbols) == 1:
                (symbol,) = expression.free_symbols
                for root in sympy.solve(expression - actual, symbol):
                    usual[symbol] = int(root)
    ranges = {}
    fixed = {fake.node.expr for fake in described if isinstance(fake, torch.SymInt)}
    for symbol in symbols:
        bounds = program.range_constraints.get(symbol)
        least = max(int(bounds.lower), 1) if bounds else 2
        size = usual.get(symbol, max(least, 2))
        # Without an upper bound, ExecuTorch plans for the example's size.
        most = int(bounds.upper) if bounds and bounds.upper.is_Integer else size
        size = min(size, most)
        ranges[symbol] = (size, size, size) if symbol in fixed else (min(least, size), size, most)
    return ranges


def evaluate_size(size: Any, sizes: Sizes) -> Any:
    return int(size.node.expr.subs(sizes)) if isinstance(size, torch.SymInt) else size


def _is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def _counts_up(tensor: Tensor) -> bool:
    return tensor.dim() == 1 and _is_integer(tensor.dtype) and bool((tensor.diff() == 1).all())


def _resize(example: Tensor, shape: list[int]) -> Tensor:
    if list(example.shape) == shape:
        return example
    if example.numel() == 0:
        return torch.zeros(shape, dtype=example.dtype)
    if _counts_up(example):
        return example[0] + torch.arange(shape[0])
    for dim, size in enumerate(shape):
        example = example.index_select(dim, torch.arange(size) % example.shape[dim])
    return example


def _vary(example: Tensor, call: int, variety: Variety, generator: torch.Generator) -> Tensor:
    """Other values from the example's own range, since it may be a mask or an index."""
    if call == 0 or example.numel() == 0:
        return example
    if example.is_floating_point() or example.is_complex():
        if not variety.floats:
            return example
        noise = torch.rand(example.shape, generator=generator)
        if not example.any():
            return noise
        return example.roll(call) * (1 - noise / 2)
    if variety.integers != "varied":
        return example
    if example.dtype == torch.bool and example.numel() == 1:
        return example ^ bool(call % 2)
    if example.numel() == 1 or _counts_up(example):
        # Most likely positions in a cache: move on to the next ones.
        return example + call
    return example.roll(call)


def _invent(
    shape: list[int], dtype: torch.dtype, call: int, variety: Variety, generator: torch.Generator
) -> Tensor:
    if dtype.is_floating_point or dtype.is_complex:
        # Every other call is positive, so that roots and logarithms have something to compare.
        if call % 2 or not variety.floats:
            return torch.rand(shape, generator=generator) + 0.1
        return torch.randn(shape, generator=generator)
    if variety.integers != "varied":
        return torch.full(shape, variety.integers == "ones")
    if len(shape) <= 1 and _is_integer(dtype):
        return torch.arange(torch.Size(shape).numel()).reshape(shape) + call
    return torch.randint(2, shape, generator=generator)
