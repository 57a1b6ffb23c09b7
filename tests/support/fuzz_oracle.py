"""Judges one generated program against eager. Every reproduction carries a copy of this file."""

import copy
import warnings
from unittest import mock

from unclone.backends import Runner, lower

# isort: split
import torch
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig
from executorch.exir.passes import MemoryPlanningPass

# Inputs are of order 1, so a misplaced value is far outside the tolerance, and rounding far inside.
TOLERANCE = 2e-3
LARGEST = 500


class Discarded(Exception):
    """Eager or torch.export rejects the program, or rounding could decide its result."""


def values(salt, *shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(salt)) * 4 - 2


def _cond(predicate, if_true, if_false, operands):
    return (if_true if predicate else if_false)(*operands)


def _map_rows(body, rows):
    return torch.stack([body(row) for row in rows])


def _scan(body, carry, rows):
    emitted = []
    for row in rows:
        carry, result = body(carry, row)
        emitted.append(result)
    return carry, torch.stack(emitted)


# torch's own versions compile even in eager mode, which is slow and no independent reference.
PLAIN_CONTROL_FLOW = {"cond": _cond, "map_rows": _map_rows, "scan": _scan}


def _run_eager(model, calls):
    """For each call, its outputs and what its inputs hold afterwards."""
    model = copy.deepcopy(model)
    with torch.no_grad(), mock.patch.dict(model.forward.__globals__, PLAIN_CONTROL_FLOW):
        return [([output.clone() for output in model(*inputs)], inputs) for inputs in calls]


def _difference(actual, expected, tolerance):
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return f"is {actual.dtype}{[*actual.shape]}, expected {expected.dtype}{[*expected.shape]}"
    tolerance = tolerance if expected.is_floating_point() else 0
    wrong = ~torch.isclose(actual.double(), expected.double(), rtol=tolerance / 10, atol=tolerance)
    if not wrong.any():
        return None
    return (
        f"differs in {int(wrong.sum())} of {wrong.numel()} values: "
        f"{actual[wrong][0].item():.6g}, expected {expected[wrong][0].item():.6g}"
    )


def _require_stable(model, make_calls, expected):
    """State can feed on itself, and so grow or amplify rounding from call to call."""
    nudged = [
        [x * (1 + 1e-6) if x.is_floating_point() else x for x in inputs] for inputs in make_calls()
    ]
    for ours, theirs in zip(_run_eager(model, nudged), expected, strict=True):
        for near, exact in zip([*ours[0], *ours[1]], [*theirs[0], *theirs[1]], strict=True):
            if (exact.double().abs() > LARGEST).any() or _difference(near, exact, TOLERANCE / 10):
                raise ValueError("its values are too large or too sensitive")


def prepare(program):
    """The exported program, and what eager gives for each call."""
    try:
        torch.manual_seed(0)
        model = program["Model"]().eval().requires_grad_(False)
        expected = _run_eager(model, program["make_calls"]())
        _require_stable(model, program["make_calls"], expected)
        # Dynamo compiles control flow, and would let one program's sizes affect the next.
        if PLAIN_CONTROL_FLOW.keys() & set(model.forward.__code__.co_names):
            torch.compiler.reset()
        example = program["make_calls"]()[0]
        exported = torch.export.export(model, example, dynamic_shapes=program["DYNAMIC_SHAPES"])
    except Exception as error:
        raise Discarded(f"{type(error).__name__}: {error}") from error
    return exported, expected


def lower_with(
    exported, *, backend, donate=(), exact=False, alloc_graph_input=True, skip_dim_order=False
):
    planning = MemoryPlanningPass(alloc_graph_input=alloc_graph_input)
    return lower(
        exported,
        backend=backend,
        donate=donate,
        exact=exact,
        compile_config=EdgeCompileConfig(_skip_dim_order=True) if skip_dim_order else None,
        backend_config=ExecutorchBackendConfig(memory_planning_pass=planning),
    )


def _shares_memory(first, second):
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def compare(run, program, expected, donate):
    names = program["INPUT_NAMES"]
    donated = {names[given] if isinstance(given, int) else given for given in donate}
    mutated = {
        name
        for before, (_, after) in zip(program["make_calls"](), expected, strict=True)
        for name, old, new in zip(names, before, after, strict=True)
        if not torch.equal(old, new)
    }
    for call, inputs in enumerate(program["make_calls"]()):
        wanted_outputs, wanted_inputs = expected[call]
        outputs = run(*inputs)
        for position, (output, wanted) in enumerate(zip(outputs, wanted_outputs, strict=True)):
            if problem := _difference(output, wanted, TOLERANCE):
                raise AssertionError(f"call {call}: output {position} {problem}")
        for name, given, wanted in zip(names, inputs, wanted_inputs, strict=True):
            for position in program["RETURNED_CLONES"]:
                if _shares_memory(outputs[position], given):
                    raise AssertionError(
                        f"call {call}: the clone in output {position} is in {name}"
                    )
            if name in mutated:
                if problem := _difference(given, wanted, TOLERANCE):
                    raise AssertionError(f"call {call}: mutated input {name} {problem}")
            elif name not in donated and (problem := _difference(given, wanted, 0)):
                raise AssertionError(f"call {call}: input {name} was overwritten and {problem}")


def check(program):
    """Lower and run the program with these globals. Any exception but Discarded is a failure."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        exported, expected = prepare(program)
        lowered = lower_with(exported, **program["OPTIONS"])
        compare(Runner(lowered), program, expected, program["OPTIONS"].get("donate", ()))
    return lowered
