"""Runs a lowered program on the real runtime and compares it with the original."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from unclone.backends.lowered import Lowered
from unclone.backends.lowering.entry import lower
from unclone.backends.lowering.quantized_io import without_float_ends
from unclone.backends.report import Verification
from unclone.backends.runtime import samples
from unclone.backends.runtime.loaded_method import CallFailed
from unclone.backends.runtime.runner import Runner
from unclone.backends.verify import edge_sizes
from unclone.backends.verify.closeness import distance, kind_mismatch, mismatch
from unclone.backends.verify.fixed_draws import with_fixed_draws
from unclone.backends.verify.largest_sizes import inputs_at, largest_calls
from unclone.backends.verify.reference import ModuleReference, ProgramReference, written_state
from unclone.backends.verify.rounded_caches import with_rounded_caches
from unclone.backends.verify.rounding import Rounding
from unclone.backends.verify.row_order import reordered
from unclone.backends.verify.size_limits import LimitPassed, raising_beyond
from unclone.fx_passes.conditions import data_sizes
from unclone.fx_passes.core import ops, quantization
from unclone.fx_passes.core.compat import pytree
from unclone.fx_passes.core.errors import UncloneError, first_line
from unclone.fx_passes.core.programs import all_nodes, by_method

Programs = dict[str, ExportedProgram]
_Reference = Callable[[str, Sequence[Any]], list[Any]]
# What one call leaves behind, by a name such as "output 0".
_Results = dict[str, Any]


class Mismatch(UncloneError):
    """The lowered program's results are not the original's, or a call fails."""

    def __init__(self, message: str = "", method: str | None = None) -> None:
        super().__init__(message)
        self.method = method
        # If the user did not ask for the call's sizes: conditions that would rule them out.
        self.ruling_out: Sequence[str] = ()


@dataclass
class _TrialCall:
    method: str
    inputs: list[Any]
    # None for a call that breaks a guard, and so has to fail.
    expected: _Results | None = None
    # For sizes that the user may not have meant. Such a call may fail, but not be wrong.
    ruling_out: Sequence[str] = ()

    @property
    def sizes(self) -> str:
        return ", ".join(str(list(x.shape)) for x in self.inputs if isinstance(x, Tensor))


def verify(
    lowered: Lowered,
    program: ExportedProgram | Programs,
    *,
    module: nn.Module | None = None,
    calls: int = 4,
    data_path: str | None = None,
    at_largest: bool = True,
    lower_again: Callable[[Programs], Verification] | None = None,
) -> Verification:
    """Raise `Mismatch` unless outputs and mutated inputs agree in `calls` calls of each method.

    A method with dynamic sizes gets more calls: on each side of a guard, at sizes of 1 and 0, and
    `at_largest`. `program` is what was given to `lower`. With `module`, that is the original
    and `program` only describes the inputs. Neither is changed.

    Where a backend cannot run here, the rewritten program runs on the kernels that can.

    A random program is lowered once more with fixed draws, and that is compared. `lower_again`
    lowers and verifies such programs; by default, for the same backend without other options.
    """
    given = programs = by_method(program)
    if module is not None and len(programs) > 1:
        raise UncloneError("A module can stand for only one method. Leave `module` out.")
    absent, lowered = lowered.absent_backends, lowered.runnable
    _require_memory(lowered)
    if lowered.report.quantized_io:
        programs, module = without_float_ends(programs)[0], None
    if any(cache.rounded_for for cache in lowered.caches):
        programs, module = with_rounded_caches(programs, lowered.caches), None
    kinds = ("shared_arenas", "callers_cache")
    sharing = (one for one in lowered.report.requirements if one.kind in kinds)
    trial = _Examination(programs, {name for requirement in sharing for name in requirement.states})
    with torch.random.fork_rng(devices=[]):
        seed = torch.get_rng_state()
        trial.run_original(module, calls, at_largest)
        is_random = not torch.equal(seed, torch.get_rng_state())
        trial.keep_within(lowered.max_data_size)
    result = trial.compare(Runner(lowered, data_path=data_path), by_value=not is_random)
    if is_random:
        result = _with_fixed_draws(given, result, lower_again or _plainly_like(lowered))
    return replace(result, not_run=absent)


def _require_memory(lowered: Lowered) -> None:
    arena = lowered.report.stats.arena
    can_tell = hasattr(os, "sysconf")
    if can_tell and arena > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2:
        raise UncloneError(
            f"Its arena of {arena:,} bytes is more than half of this machine's memory. "
            "Give its dynamic sizes smaller maxima."
        )


def _plainly_like(lowered: Lowered) -> Callable[[Programs], Verification]:
    def lower_and_verify(programs: Programs) -> Verification:
        options: dict[str, Any] = {"share_state": len(programs) > 1, "allow_training": True}
        options["max_data_size"] = lowered.max_data_size
        return verify(lower(programs, backend=lowered.report.backend, **options), programs)

    return lower_and_verify


def _draws(programs: Programs) -> bool:
    nodes = (node for one in programs.values() for node in all_nodes(one.graph_module))
    return any(map(ops.is_random, nodes))


def _with_fixed_draws(
    programs: Programs, by_shape: Verification, lower_again: Callable[[Programs], Verification]
) -> Verification:
    fixed = {name: with_fixed_draws(program) for name, program in programs.items()}
    # Without any that we know, the draws come from a custom operator or from outside the program.
    if _draws(fixed) or not _draws(programs):
        note = "It draws random numbers that cannot be fixed, so only shapes were compared."
        return replace(by_shape, notes=(*by_shape.notes, note))
    result = lower_again(fixed)
    note = "The program draws random numbers. Its values were compared with fixed draws for those."
    return replace(result, notes=(*result.notes, note))


@dataclass
class _Examination:
    programs: Programs
    shared_state: Collection[str]
    calls: list[_TrialCall] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # Whether the expected results are a module's, and not those of the programs themselves.
    ran_a_module: bool = False

    has_limits: bool = False

    def run_original(self, module: nn.Module | None, count: int, at_largest: bool) -> None:
        """Find the most varied calls that the original accepts, and note its results."""
        for variety in samples.VARIETIES:
            reference, module = self._reference(module)
            self.ran_a_module = module is not None
            self.calls = [
                _TrialCall(method, samples.sample_inputs(program, number, variety))
                for number in range(count)
                for method, program in self.programs.items()
            ]
            try:
                for call in self.calls:
                    call.expected = _observe(reference, call)
            except Exception as error:
                failure = error
                continue
            if variety.sizes:
                self._add_calls_at_other_sizes(reference, at_largest)
            elif any(map(samples.has_dynamic_inputs, self.programs.values())):
                self._note("The original failed at other sizes, so only one size was tried.")
            if _all_nan(self.calls):
                self._note(
                    "Every output was NaN in the original too. Give example inputs that it suits."
                )
            return
        cause = first_line(failure)
        raise UncloneError(
            f"The original fails on every input that was tried ({cause}), so nothing can be "
            "compared. Give example inputs that it accepts several times in a row."
        ) from failure

    def keep_within(self, limits: data_sizes.Limits) -> None:
        """Drop the calls in which a size that depends on data passes the user's bound."""
        strict = {name: raising_beyond(one, limits) for name, one in self.programs.items()}
        self.has_limits = any(strict.values())
        if not self.has_limits:
            return
        programs = {name: strict[name] or one for name, one in self.programs.items()}
        reference, within = ProgramReference(programs, shared_state=self.shared_state), []
        for call in self.calls:
            try:
                if call.expected:
                    _observe(reference, call)
                within.append(call)
            except LimitPassed as error:
                self._note(f"A call with the sizes {call.sizes} would fail, since {error}.")
                if self._has_state:
                    break
        self.calls = within
        if not any(call.expected for call in within):
            raise UncloneError(f"No call can be compared. {self.notes[-1]} Give a larger bound.")

    def _reference(self, module: nn.Module | None) -> tuple[_Reference, nn.Module | None]:
        if module is not None:
            try:
                return ModuleReference(module, *self.programs.values()), module
            except UncloneError:
                self._note("The module cannot be copied, so its exported program stood in.")
        return ProgramReference(self.programs, shared_state=self.shared_state), None

    def _add_calls_at_other_sizes(self, reference: _Reference, at_largest: bool) -> None:
        meant, unmeant = [], []
        for name, program in self.programs.items():
            meeting, breaking = edge_sizes.around_guards(program)
            self.calls += [_TrialCall(name, inputs_at(program, sizes)) for sizes in breaking]
            meant += [_TrialCall(name, inputs_at(program, sizes)) for sizes in meeting]
            for sizes, conditions in edge_sizes.below_the_traced(program):
                unmeant.append(_TrialCall(name, inputs_at(program, sizes), None, conditions))
        if at_largest:
            meant += [_TrialCall(*call) for call in largest_calls(self.programs, self.notes)]
        for call in (*meant, *unmeant):
            try:
                call.expected = _observe(reference, call)
            except Exception:
                if not call.ruling_out:
                    self._note(f"The original's {call.method} fails at the sizes {call.sizes}.")
                # The failed call may have changed the original's state, so none may follow it.
                if self._has_state:
                    return
                continue
            self.calls.append(call)

    @property
    def _has_state(self) -> bool:
        return any(map(written_state, self.programs.values()))

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def _arguments(self, method: str, inputs: Sequence[Any]) -> Any:
        return pytree.tree_unflatten(inputs, self.programs[method].call_spec.in_spec)

    def _rerun(self, noise_seed: int | None) -> list[_Results]:
        if noise_seed is None and not self.ran_a_module:
            return [call.expected or {} for call in self.calls]
        reference = ProgramReference(self.programs, noise_seed, shared_state=self.shared_state)
        return [_observe(reference, call) if call.expected else {} for call in self.calls]

    def compare(self, runner: Runner, by_value: bool) -> Verification:
        def run_lowered(method: str, inputs: Sequence[Any]) -> list[Any]:
            args, kwargs = self._arguments(method, inputs)
            return pytree.tree_leaves(runner.run_unpaged(method, *args, **kwargs))

        is_quantized = any(quantization.is_used_by(p.graph_module) for p in self.programs.values())
        rounding, errors = Rounding(self._rerun, is_quantized), []
        for number, call in enumerate(self.calls):
            try:
                actual = _observe(run_lowered, call)
            except UncloneError as error:
                if call.expected is None:
                    continue
                if not isinstance(error, CallFailed):
                    raise
                # With other random numbers, the file may pass a bound that the original kept to.
                if not call.ruling_out and (by_value or not self.has_limits):
                    raise self._mismatch(number, f"it gives no result. {error}") from error
                self._note(f"A call of {call.method} with the sizes {call.sizes} fails.")
                if self._has_state:
                    break
                continue
            if call.expected is None:
                raise self._mismatch(number, "it takes sizes that the exported program rules out")
            if actual.keys() != call.expected.keys():
                raise self._mismatch(number, "the number of outputs is not the original's")
            names = self._defined(runner, call)
            own = [self._error(number, name, actual[name], rounding, by_value) for name in names]
            errors.append(max(own, default=0.0))
        return Verification(len(errors), by_value, max(errors, default=0.0), tuple(self.notes))

    def _defined(self, runner: Runner, call: _TrialCall) -> Iterator[str]:
        """A donated input may end up holding anything, unless the original mutates it."""
        args, kwargs = self._arguments(call.method, call.inputs)
        consumed = {id(x) for x in runner.consumed_inputs(call.method, *args, **kwargs)}
        given_up = {_input_name(i): x for i, x in enumerate(call.inputs) if id(x) in consumed}
        for name, wanted in (call.expected or {}).items():
            if name not in given_up or mismatch(given_up[name], wanted, rtol=0, atol=0):
                yield name

    def _error(self, number: int, name: str, got: Any, rounding: Rounding, by_value: bool) -> float:
        """The largest error of one result. Raises unless rounding accounts for it."""
        wanted = (self.calls[number].expected or {})[name]
        if not by_value and data_sizes.any_in(self.programs[self.calls[number].method]):
            # Even shapes may follow from the random numbers.
            return 0.0
        if problem := mismatch(got, wanted) if by_value else kind_mismatch(got, wanted):
            are_tensors = torch.is_tensor(got) and torch.is_tensor(wanted)
            rows = reordered(got, wanted) if are_tensors else None
            if not rounding.explains(number, name, got, wanted, rows):
                is_order_alone = rows and not rows.unpaired and not mismatch(rows.tensor, wanted)
                problem = "has the original's rows in another order" if is_order_alone else problem
                raise self._mismatch(number, f"{name} {problem}")
            self._note(rounding.note(name, rows))
            got = rows.tensor if rows else got
        if not by_value or not isinstance(got, Tensor) or torch.equal(got, wanted):
            return 0.0
        return float(distance(got, wanted).max())

    def _mismatch(self, number: int, problem: str) -> Mismatch:
        call = self.calls[number]
        is_dynamic = samples.has_dynamic_inputs(self.programs[call.method])
        what = f"{call.method}, with the sizes {call.sizes}" if is_dynamic else call.method
        error = Mismatch(
            f"In call {number + 1} of {len(self.calls)} ({what}), {problem}.", call.method
        )
        error.ruling_out = call.ruling_out
        return error


def _input_name(position: int) -> str:
    return f"input {position} after the call"


def _observe(run: _Reference, call: _TrialCall) -> _Results:
    inputs = [samples.clone_input(value) for value in call.inputs]
    outputs = run(call.method, inputs)
    return {
        **{f"output {i}": value for i, value in enumerate(outputs)},
        **{_input_name(i): x for i, x in enumerate(inputs) if isinstance(x, Tensor)},
    }


def _all_nan(calls: list[_TrialCall]) -> bool:
    outputs = [
        value
        for call in calls
        for name, value in (call.expected or {}).items()
        if name.startswith("output") and isinstance(value, Tensor) and value.numel()
    ]
    return bool(outputs) and all(output.isnan().all() for output in outputs)
