"""Lowers and verifies. On a mismatch it finds the first wrong operator, and works around it."""

from __future__ import annotations

import bisect
import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn
from torch.export import ExportedProgram
from torch.fx import Node

from unclone.backends.lowered import Lowered
from unclone.backends.lowering import donation
from unclone.backends.lowering.entry import lower
from unclone.backends.lowering.partitioners import nodes_by_method
from unclone.backends.report import Verification
from unclone.backends.verify import prefixes
from unclone.backends.verify.verification import Mismatch, Programs, verify
from unclone.fx_passes.conditions import size_conditions
from unclone.fx_passes.core import compat, origin
from unclone.fx_passes.core.errors import DelegateFaultWarning, UncloneError
from unclone.fx_passes.core.programs import by_method

_MOST_FAULTS = 8
_TOO_SENSITIVE = (
    "With faster convolutions the results were too far off, so all are direct. "
    "To skip that attempt, pass --weight-growth 0 or weight_growth=0."
)


class CannotVerify(UncloneError):
    """The program lowers, but cannot be compared with the original here."""


def lower_verified(
    program: ExportedProgram | Mapping[str, ExportedProgram],
    *,
    module: nn.Module | None = None,
    at_largest: bool = True,
    **options: Any,
) -> Lowered:
    """`lower` with these options, then `verify`.

    An operator that XNNPACK gets wrong is kept portable, with a `DelegateFaultWarning`. A size of 0
    or 1 that comes out wrong, and that the user did not ask for, is made to fail the call. Any
    other difference raises `Mismatch`, which names the first operator that goes wrong.
    """
    programs = by_method(program)
    lowered = lower(programs, **options)
    announce = options.get("progress") or (lambda _: None)
    faults: list[str] = []
    ruled_out: list[str] = []
    while True:
        announce("Verifying on the runtime")
        outcome = _outcome(lowered, programs, options, module, at_largest)
        if isinstance(outcome, Verification):
            break
        if outcome.method and outcome.ruling_out:
            programs[outcome.method] = _requiring(programs[outcome.method], outcome.ruling_out)
            ruled_out.append(_refusal_of_sizes(programs[outcome.method], outcome))
            lowered = _lower_quietly(programs, options)
            continue
        if module is not None and isinstance(_outcome(lowered, programs, options), Verification):
            raise Mismatch(
                f"{outcome} It does match the exported program, so torch.export did not capture "
                "all that the module does. Keep state in registered buffers, not in Python "
                "attributes."
            ) from outcome
        if (direct := _with_direct_convolutions(lowered, programs, options)) is not None:
            options, lowered = {**options, "weight_growth": 0}, direct
            ruled_out.append(_TOO_SENSITIVE)
            continue
        search = _Bisection(programs, outcome.method, options, announce)
        name, culprit = search.first_wrong()
        if len(faults) == _MOST_FAULTS or not search.is_cured_by_sparing(name):
            raise Mismatch(
                f"{outcome} The first operator that goes wrong is {origin.describe(culprit)}. "
                f"{_remedy(options)}"
            ) from outcome
        faults.append(
            f"XNNPACK gets {origin.describe(culprit)} wrong, so it runs on a portable kernel. "
            f"To skip this search, pass --keep-portable {name} or keep_portable=[{name!r}]."
        )
        options = _sparing(options, name)
        lowered = _lower_quietly(programs, options)
    for fault in faults:
        warnings.warn(fault, DelegateFaultWarning, stacklevel=2)
    return replace(lowered, verification=replace(outcome, notes=(*outcome.notes, *ruled_out)))


def _with_direct_convolutions(
    lowered: Lowered, programs: Programs, options: dict[str, Any]
) -> Lowered | None:
    """The file without faster convolutions, if it has those and then matches."""
    if not lowered.report.faster_convolutions():
        return None
    options = {**options, "weight_growth": 0}
    direct = _lower_quietly(programs, options)
    return direct if isinstance(_outcome(direct, programs, options), Verification) else None


def _requiring(program: ExportedProgram, conditions: Sequence[str]) -> ExportedProgram:
    stricter = compat.copy_program(program)
    size_conditions.note(stricter, [*size_conditions.noted(program.graph), *conditions])
    return stricter


def _refusal_of_sizes(program: ExportedProgram, wrong: Mismatch) -> str:
    names = donation.input_names(program)
    conditions = " and ".join(size_conditions.in_words(one, names) for one in wrong.ruling_out)
    return f"A call of {wrong.method} fails unless {conditions}: a smaller size would be wrong."


def _remedy(options: dict[str, Any]) -> str:
    if options.get("exact"):
        return "Write it with other operators, and please report this as a bug."
    return "Try --exact or exact=True, or write it with other operators."


def _sparing(options: dict[str, Any], name: str) -> dict[str, Any]:
    given = options.get("keep_portable", ())
    return {**options, "keep_portable": [*([given] if isinstance(given, str) else given), name]}


def _lower_quietly(programs: Programs, options: dict[str, Any]) -> Lowered:
    """Lower without warnings, since the first lowering has already given them."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return lower(programs, **options)


def _outcome(
    lowered: Lowered,
    programs: Programs,
    options: dict[str, Any],
    module: nn.Module | None = None,
    at_largest: bool = True,
) -> Verification | Mismatch:
    def lower_again(fixed: Programs) -> Verification:
        outcome = _outcome(_lower_quietly(fixed, options), fixed, options)
        if isinstance(outcome, Mismatch):
            raise outcome
        return outcome

    try:
        return verify(
            lowered, programs, module=module, at_largest=at_largest, lower_again=lower_again
        )
    except Mismatch as mismatch:
        return mismatch
    except UncloneError as error:
        raise CannotVerify(str(error)) from error


class _Bisection:
    """Bisects over the prefixes of the method that went wrong."""

    def __init__(
        self,
        programs: Programs,
        method: str | None,
        options: dict[str, Any],
        announce: Callable[[str], None],
    ) -> None:
        self._programs, self._announce = programs, announce
        self._options = {**options, "strict_donation": False, "progress": None}
        self._method = method or next(iter(programs))
        self._is_only_method = len(programs) == 1
        self._shortest = programs

    def first_wrong(self) -> tuple[str, Node]:
        """The first operator that goes wrong: its name for `keep_portable`, and its node."""
        if len(self._programs) > 1:
            self._choose_method()
        program = self._programs[self._method]
        cuts = prefixes.cuts(program)
        if not cuts:
            raise Mismatch(f"{self._method} does not match the original, and has no operator.")

        def is_wrong(cut: tuple[Node, Node]) -> bool:
            self._announce(f"Looking for the fault: up to {origin.describe(cut[0])}")
            shortened = {**self._programs, self._method: prefixes.prefix(program, cut[1])}
            if wrong := self._verdict(shortened, self._options) is False:
                self._shortest = shortened
            return wrong

        # The whole program is known to be wrong.
        culprit = cuts[bisect.bisect_left(cuts[:-1], True, key=is_wrong)][0]
        name = origin.of(culprit).node
        return name if self._is_only_method else f"{self._method}.{name}", culprit

    def _choose_method(self) -> None:
        """Narrow the search to a method that is wrong alone. Shared state may have spread the
        fault.
        """
        for method in sorted(self._programs, key=lambda name: name != self._method):
            alone = {method: self._programs[method]}
            if self._verdict(alone, self._options) is False:
                self._method, self._programs, self._shortest = method, alone, alone
                return

    def is_cured_by_sparing(self, name: str) -> bool:
        return self._verdict(self._shortest, _sparing(self._options, name)) is True

    def _verdict(self, programs: Programs, options: dict[str, Any]) -> bool | None:
        """Whether these programs come out right, or None if that cannot be told."""
        options = {
            **options,
            "donate": _known(programs, options.get("donate", ()), donation.resolve),
            "keep_portable": _known(programs, options.get("keep_portable", ()), nodes_by_method),
        }
        try:
            outcome = _outcome(_lower_quietly(programs, options), programs, options)
        except UncloneError:
            return None
        return isinstance(outcome, Verification)


def _known(programs: Programs, names: Any, resolve: Callable[[Programs, Any], Any]) -> list[Any]:
    """The names that still stand for something in these shortened programs."""
    known = []
    for name in [names] if isinstance(names, (str, int)) else names:
        with contextlib.suppress(UncloneError):
            resolve(programs, [name])
            known.append(name)
    return known
