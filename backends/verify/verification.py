"""Runs a lowered program on the real runtime and compares it with the original."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from unclone.backends.lowered import Lowered
from unclone.backends.lowering.quantized_io import without_float_ends
from unclone.backends.report import Verification
from unclone.backends.runtime.runner import CallFailed, Runner
from unclone.backends.runtime.samples import (
    VARIETIES,
    clone_input,
    has_dynamic_inputs,
    sample_inputs,
)
from unclone.backends.verify.closeness import distance, kind_mismatch, mismatch
from unclone.backends.verify.largest_sizes import largest_calls
from unclone.backends.verify.reference import ModuleReference, ProgramReference
from unclone.backends.verify.rounded_caches import with_rounded_caches
from unclone.fx_passes.core import quantization
from unclone.fx_passes.core.compat import pytree
from unclone.fx_passes.core.errors import UncloneError

# A result may stray this many times as far as the original does under other rounding.
_ROUNDING_MARGIN = 4
_NOISY_RUNS = 3

_Reference = Callable[[str, Sequence[Any]], list[Any]]
# A method's name and flat inputs.
_Call = tuple[str, list[Any]]
# What one call leaves behind, by a name such as "output 0".
_Results = dict[str, Any]


class Mismatch(UncloneError):
    """The lowered program's results are not the original's, or a call fails."""

    def __init__(self, message: str = "", method: str | None = None) -> None:
        super().__init__(message)
        self.method = method


def verify(
    lowered: Lowered,
    program: ExportedProgram | dict[str, ExportedProgram],
    *,
    module: nn.Module | None = None,
    calls: int = 4,
    data_path: str | None = None,
) -> Verification:
    """Raise `Mismatch` unless outputs and mutated inputs agree in `calls` calls of each method.

    A method with dynamic sizes gets one more call, at its largest. `program` is what was given to
    `lower`. With `module`, that is the original and `program` only describes the inputs. Neither
    is changed.
    """
    programs = program if isinstance(program, dict) else {"forward": program}
    if module is not None and len(programs) > 1:
        raise UncloneError("A module can stand for only one method. Leave `module` out.")
    notes: list[str] = []
    if lowered.report.quantized_io:
        programs, module = without_float_ends(programs)[0], None
    if any(cache.rounded_for for cache in lowered.caches):
        programs, module = with_rounded_caches(programs, lowered.caches), None
    with torch.random.fork_rng(devices=[]):
        seed = torch.get_rng_state()
        trial, expected = _run_original(programs, module, calls, notes)
        random = not torch.equal(seed, torch.get_rng_state())
    if random:
        notes.append("The program draws random numbers, so only shapes and dtypes were compared.")
    elif _all_nan(expected):
        notes.append("Every output was NaN in the original too. Give example inputs that it suits.")

    runner = Runner(lowered, data_path=data_path)

    def arguments(method: str, inputs: Sequence[Any]) -> Any:
        return pytree.tree_unflatten(inputs, programs[method].call_spec.in_spec)

    def run_lowered(method: str, inputs: Sequence[Any]) -> list[Any]:
        args, kwargs = arguments(method, inputs)
        return pytree.tree_leaves(runner.run_unpaged(method, *args, **kwargs))

    rounding = _Rounding(programs, trial, expected)
    largest = 0.0
    for number, call in enumerate(trial):
        where = f"In call {number + 1} of {len(trial)} ({call[0]})"
        try:
            actual = _observe(run_lowered, call)
        except CallFailed as error:
            raise Mismatch(f"{where}, it gives no result. {error}.", call[0]) from error
        if actual.keys() != expected[number].keys():
            raise Mismatch(f"{where}, the number of outputs is not the original's.", call[0])
        args, kwargs = arguments(*call)
        consumed = {id(x) for x in runner.consumed_inputs(call[0], *args, **kwargs)}
        given_up = {_input_name(i): x for i, x in enumerate(call[1]) if id(x) in consumed}
        for name, wanted in expected[number].items():
            # A donated input may end up holding anything, unless the original mutates it.
            if name in given_up and not mismatch(given_up[name], wanted, rtol=0, atol=0):
                continue
            got = actual[name]
            problem = kind_mismatch(got, wanted) if random else mismatch(got, wanted)
            if problem and not rounding.explains(number, name, got):
                raise Mismatch(f"{where}, {name} {problem}.", call[0])
            if problem and rounding.note not in notes:
                notes.append(rounding.note)
            if not random and isinstance(got, Tensor) and not torch.equal(got, wanted):
                largest = max(largest, float(distance(got, wanted).max()))
    return Verification(len(trial), not random, largest, tuple(notes))


def _input_name(position: int) -> str:
    return f"input {position} after the call"


def _observe(run: _Reference, call: _Call) -> _Results:
    method, inputs = call
    inputs = [clone_input(value) for value in inputs]
    outputs = run(method, inputs)
    return {
        **{f"output {i}": value for i, value in enumerate(outputs)},
        **{_input_name(i): x for i, x in enumerate(inputs) if isinstance(x, Tensor)},
    }


def _run_original(
    programs: dict[str, ExportedProgram], module: nn.Module | None, calls: int, notes: list[str]
) -> tuple[list[_Call], list[_Results]]:
    """The most varied calls that the original accepts, and its results."""
    for variety in VARIETIES:
        reference: _Reference | None = None
        if module is not None:
            try:
                reference = ModuleReference(module, *programs.values())
            except UncloneError:
                notes.append("The module cannot be copied, so its exported program stood in.")
                module = None
        reference = reference or ProgramReference(programs)
        trial = [
            (method, sample_inputs(program, call, variety))
            for call in range(calls)
            for method, program in programs.items()
        ]
        try:
            expected = [_observe(reference, call) for call in trial]
        except Exception as error:
            failure = error
            continue
        if not variety.sizes and any(map(has_dynamic_inputs, programs.values())):
            notes.append("The original failed at other sizes, so only one size was tried.")
        for call in largest_calls(programs, notes) if variety.sizes else ():
            try:
                expected.append(_observe(reference, call))
            except Exception:
                # The failed call may have changed the original's state, so none may follow it.
                notes.append(f"The original's {call[0]} fails at its largest sizes.")
                break
            trial.append(call)
        return trial, expected
    cause = (str(failure).strip() or type(failure).__name__).splitlines()[0]
    raise UncloneError(
        f"The original fails on every input that was tried ({cause}), so nothing can be "
        "compared. Give example inputs that it accepts several times in a row."
    ) from failure


def _all_nan(expected: list[_Results]) -> bool:
    outputs = [
        value
        for results in expected
        for name, value in results.items()
        if name.startswith("output") and isinstance(value, Tensor) and value.numel()
    ]
    return bool(outputs) and all(output.isnan().all() for output in outputs)


class _Rounding:
    """Measures how far the original itself moves when its operators round differently.

    No fixed tolerance suits a sum that cancels, or a quantized network in which one flipped step
    spreads through every later layer.
    """

    def __init__(
        self, programs: dict[str, ExportedProgram], trial: list[_Call], expected: list[_Results]
    ) -> None:
        self._programs, self._trial, self._expected = programs, trial, expected
        self._runs: dict[int | None, list[_Results]] = {}
        quantized = any(quantization.is_used_by(p.graph_module) for p in programs.values())
        cause = "its quantization steps flip" if quantized else "it rounds differently"
        self.note = f"Results differ about as much as the original's own do when {cause}."

    def _run(self, seed: int | None) -> list[_Results]:
        if seed not in self._runs:
            reference = ProgramReference(self._programs, seed)
            self._runs[seed] = [_observe(reference, call) for call in self._trial]
        return self._runs[seed]

    def explains(self, number: int, name: str, actual: Any) -> bool:
        expected = self._expected[number][name]
        if not isinstance(expected, Tensor) or kind_mismatch(actual, expected):
            return False
        error = distance(actual, expected)
        spread = torch.zeros_like(error)
        for seed in range(_NOISY_RUNS):
            try:
                # Measured from the program's own results: a module's may differ for a real reason.
                plain, noisy = self._run(None)[number][name], self._run(seed)[number][name]
            except Exception:
                return False
            if kind_mismatch(noisy, expected) or kind_mismatch(plain, expected):
                continue
            spread = spread.maximum(distance(noisy, plain).nan_to_num(posinf=0))
            largest_fits = error.max() <= _ROUNDING_MARGIN * spread.max()
            if largest_fits and error.norm() <= _ROUNDING_MARGIN * spread.norm():
                return True
        return False
