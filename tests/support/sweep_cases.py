"""Judges small cases against eager, many to a program, since each lowering has a fixed cost."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
from fuzz_reference import quantize
from torch import nn
from torch.utils import _pytree as pytree

from unclone.backends.verify.closeness import mismatch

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

    @property
    def inputs(self):
        return [t for position, t in enumerate(self.tensors) if position not in self.weights]


class SideBySide(nn.Module):
    def __init__(self, cases):
        super().__init__()
        self.cases = cases
        for number, case in enumerate(cases):
            for position in case.weights:
                weight = nn.Parameter(copy.deepcopy(case.tensors[position]), requires_grad=False)
                self.register_parameter(f"weight_{number}_{position}", weight)

    def forward(self, *inputs):
        given, results = iter(inputs), []
        for number, case in enumerate(self.cases):
            tensors = [
                getattr(self, f"weight_{number}_{position}")
                if position in case.weights
                else next(given)
                for position in range(len(case.tensors))
            ]
            results.append(pytree.tree_leaves(case.function(*tensors)))
        return results


def _inputs(cases):
    return tuple(copy.deepcopy(tensor) for case in cases for tensor in case.inputs)


def _problem(actual, expected, is_quantized):
    for got, wanted in zip(actual, expected, strict=True):
        rtol = atol = _TOLERANCES.get(getattr(wanted, "dtype", None))
        if is_quantized:
            atol = _LARGEST_STEP + 0.04 * float(wanted.abs().max())
        if problem := mismatch(got, wanted, rtol=rtol, atol=atol):
            return problem
    return None


def judge(cases, build, enter=lambda stage: None, quantization=None):
    """A (status, symptom) for each case. `build` gives the runners of an exported program.

    An exception is the whole program's. Before each stage, `enter` learns what one would mean.
    """
    enter(NOT_EXPORTED)
    with torch.no_grad():
        model = SideBySide(cases)
        if quantization is not None:
            exported = torch.export.export(model, _inputs(cases))
            model = quantize(exported, [_inputs(cases)], **quantization)
        program = torch.export.export(model if quantization else SideBySide(cases), _inputs(cases))
        expected = [pytree.tree_map_only(torch.Tensor, torch.clone, model(*_inputs(cases)))]
        expected.append(model(*_inputs(cases)))
    enter(REFUSED)
    runners = build(program)
    enter(FAILS)
    outcomes = [(RIGHT, "")] * len(cases)
    for where, runner in runners:
        for wanted in expected:
            flat = runner.run_flat("forward", _inputs(cases))
            results = iter(flat[len(flat) - sum(map(len, wanted)) :])
            for number, own in enumerate(wanted):
                if problem := _problem([next(results) for _ in own], own, quantization is not None):
                    outcomes[number] = (WRONG, f"{where}: {problem}")
    return outcomes
