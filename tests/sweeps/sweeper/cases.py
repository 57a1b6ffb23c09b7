"""Judges small cases against eager, many to a program, since each lowering has a fixed cost."""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn
from torch.utils import _pytree as pytree
from with_torchao import quantize

from unclone.backends.lowering import trial
from unclone.backends.runtime.loaded_method import CallFailed
from unclone.backends.verify.closeness import kind_mismatch, mismatch
from unclone.fx_passes.core import ops, origin, programs

RIGHT, WRONG, FAILS, REFUSED, NOT_EXPORTED = "right", "wrong", "fails", "refused", "not exported"
_TOLERANCES = {torch.float16: 2e-2, torch.float32: 1e-3}
# A mean keeps its operand's scale, so a small result can still flip by this much.
_LARGEST_STEP = 0.1


@dataclass(frozen=True)
class Case:
    family: str
    name: str
    function: Callable
    tensors: list
    # The positions of the tensors that the module stores. The others are inputs.
    weights: frozenset = frozenset()
    # How a result differs from eager's, where the usual comparison does not suit.
    compare: Callable | None = None

    @property
    def inputs(self):
        return [t for position, t in enumerate(self.tensors) if position not in self.weights]


class Outcome(NamedTuple):
    status: str
    symptom: str = ""
    # The operators that the case left to the portable kernels.
    kernels: tuple = ()


class _Part(nn.Module):
    """A module for each case, so that every node's origin says which case it belongs to."""

    def __init__(self, case):
        super().__init__()
        self.case, self.function = case, case.function
        for position in case.weights:
            weight = nn.Parameter(copy.deepcopy(case.tensors[position]), requires_grad=False)
            self.register_parameter(f"weight_{position}", weight)

    def forward(self, *inputs):
        given, stored = iter(inputs), self.case.weights
        tensors = [
            getattr(self, f"weight_{position}") if position in stored else next(given)
            for position in range(len(self.case.tensors))
        ]
        return pytree.tree_leaves(self.function(*tensors))


class SideBySide(nn.Module):
    def __init__(self, cases):
        super().__init__()
        self.parts = nn.ModuleList(map(_Part, cases))

    def forward(self, *inputs):
        given, results = iter(inputs), []
        for number, part in enumerate(self.parts):
            try:
                results.append(part(*(next(given) for _ in part.case.inputs)))
            except Exception as error:
                error.origins = [origin.Origin(None, f"parts.{number}", "")]
                raise
        return results


def _number_of(source):
    found = re.match(r"parts\.(\d+)", source.module or "")
    return found and int(found[1])


def blamed(error):
    """The numbers of the cases that an exception names."""
    return set(map(_number_of, getattr(error, "origins", ()))) - {None}


def _nodes_by_case(program):
    calls = filter(ops.schema, programs.all_nodes(program.graph_module))
    return [(_number_of(origin.of(node)), node) for node in calls]


def _inputs(cases):
    return tuple(copy.deepcopy(tensor) for case in cases for tensor in case.inputs)


def usual_mismatch(got, wanted):
    tolerance = _TOLERANCES.get(getattr(wanted, "dtype", None))
    problem = mismatch(got, wanted, rtol=tolerance, atol=tolerance)
    # Kernels add in half precision, so a sum that cancels is off by a share of the usual result.
    is_half = tolerance == _TOLERANCES[torch.float16]
    return problem and (mismatch(got, wanted) if is_half else problem)


def _is_right_in_float32(case, position, got, wanted):
    """Eager rounds each step in half precision, and may overflow where the lowered steps do not."""
    if case.compare or kind_mismatch(got, wanted) or getattr(got, "dtype", None) != torch.float16:
        return False
    wide = [t.float() if t.dtype == torch.float16 else t.clone() for t in case.tensors]
    return not usual_mismatch(got, pytree.tree_leaves(case.function(*wide))[position].half())


def _quantized_mismatch(got, wanted):
    atol = _LARGEST_STEP + 0.04 * float(wanted.abs().max())
    return mismatch(got, wanted, rtol=_TOLERANCES.get(wanted.dtype), atol=atol)


def judge(cases, build, enter=lambda stage: None, quantization=None):
    """An `Outcome` for each case. `build` gives an exported program's manager and runners.

    An exception is the whole program's. Before each stage, `enter` learns what one would mean.
    """
    enter(NOT_EXPORTED)
    with torch.no_grad():
        model = SideBySide(cases)
        if quantization is not None:
            exported = torch.export.export(model, _inputs(cases))
            model = quantize(exported, [_inputs(cases)], **quantization)
        expected = [pytree.tree_map_only(torch.Tensor, torch.clone, model(*_inputs(cases)))]
        expected.append(model(*_inputs(cases)))
        program = torch.export.export(model if quantization else SideBySide(cases), _inputs(cases))
    random = {number for number, node in _nodes_by_case(program) if ops.is_random(node)}
    enter(REFUSED)
    manager, runners = build(program)
    enter(FAILS)
    usual = usual_mismatch if quantization is None else _quantized_mismatch
    problems = {}
    for where, runner in runners:
        for wanted in expected:
            try:
                flat = runner.run_flat("forward", _inputs(cases))
            except CallFailed as error:
                error.origins = map(origin.of, trial.failed_nodes(manager, "forward", str(error)))
                raise
            results = iter(flat[len(flat) - sum(map(len, wanted)) :])
            for number, own in enumerate(wanted):
                compare = kind_mismatch if number in random else cases[number].compare or usual
                for position, value in enumerate(own):
                    problem = compare(result := next(results), value)
                    if problem and not _is_right_in_float32(cases[number], position, result, value):
                        problems[number] = f"{where}: {problem}"
    nodes = _nodes_by_case(manager.exported_program())
    return [
        Outcome(
            WRONG if number in problems else RIGHT,
            problems.get(number, ""),
            tuple(sorted({ops.kind(node) for owner, node in nodes if owner == number})),
        )
        for number in range(len(cases))
    ]
