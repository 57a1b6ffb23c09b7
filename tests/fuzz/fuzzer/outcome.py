"""What became of a program, and the smallest part of a failing one that fails in the same way."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from fuzzer.oracle import Refused, WrongResult
from fuzzer.program import Method, Output, Program
from fuzzer.reach import reached_by
from fuzzer.reference import Discarded
from unclone.backends import Lowered
from unclone.backends.pte.stats import list_instructions

# The statuses of a program that shows a fault, the worst first.
FAILURES = {"wrong": "Wrong results", "crashed": "Crashes and failing calls", "refused": "Refusals"}


@dataclass(frozen=True)
class Outcome:
    status: str  # "passed", "discarded" or one of FAILURES
    symptom: str = ""
    # What the lowering did to a program that passed.
    reached: frozenset[str] = frozenset()

    @property
    def kind(self) -> str:
        """The symptom without the names and numbers that differ from program to program."""
        symptom = re.sub(
            r"\S*generated\.py\S*|UncloneError: The runtime failed in .*?executorch:",
            "",
            self.symptom,
        )
        return re.sub(r"-?\d[\d.e+-]*", "N", symptom.split(" differs in")[0])[:110]


def judge(program: Program) -> Outcome:
    try:
        lowered = program.check()
    except Discarded as error:
        return Outcome("discarded", _one_line(str(error)))
    except WrongResult as error:
        return Outcome("wrong", _one_line(str(error)))
    except Refused as error:
        return Outcome("refused", _one_line(str(error)))
    except Exception as error:
        return Outcome("crashed", _one_line(f"{type(error).__name__}: {error}"))
    done = {
        "a copy removed": _removed_copy(lowered),
        "a buffer reused": _reused_buffer(lowered),
        "something tiled": any(fit.stretches for fit in lowered.report.fits),
        "a cache narrowed": any(cache.rounded_for for cache in lowered.caches),
        "a cache made to roll": any(cache.rolls for cache in lowered.caches),
        "state passed in": any(one.kind == "callers_cache" for one in lowered.report.requirements),
    }
    reached = reached_by(program, lowered)
    return Outcome("passed", "", reached | {name for name in done if done[name]})


def _one_line(text: str) -> str:
    return " ".join(text.split())[:400]


def _removed_copy(lowered: Lowered) -> bool:
    """Stock drops plain views too, and we insert some copies only to remove them again."""
    return any(
        decision.action in ("removed", "placed")
        and decision.bytes > 0
        and decision.source is not None
        and not re.search("view|alias|detach|lift_fresh", decision.op)
        for decision in lowered.report.decisions
    )


def _reused_buffer(lowered: Lowered) -> bool:
    """In the .pte, an instruction writes over its own operand or into a donated input."""
    donated = any(donation.unusable is None for donation in lowered.report.donations)
    for instruction in list_instructions(lowered.buffer):
        for written in instruction.outputs:
            if written.dtype == "int64":
                continue  # This may be index arithmetic that the lowering itself added.
            if written.mem_id is None:
                if donated and "copy" not in instruction.op:
                    return True
            elif instruction.op != "aten::copy_" and any(
                (read.mem_id, read.offset) == (written.mem_id, written.offset)
                for read in instruction.inputs
            ):
                return True
    return False


def reduce(program: Program, still_fails: Callable[[Program], bool]) -> Program:
    """Drop methods, outputs, statements and options, one at a time, while the failure stays."""
    tried = {program.source()}
    while True:
        for smaller in _smaller(program):
            if smaller.source() not in tried:
                tried.add(smaller.source())
                if still_fails(smaller):
                    program = smaller
                    break
        else:
            return program


def _smaller_methods(method: Method, fallback: Output) -> Iterator[Method]:
    """Those that use a name they no longer define cost little, since eager rejects them."""
    statements, outputs = method.statements, method.outputs
    for position in reversed(range(len(statements))):
        rest = statements[:position] + statements[position + 1 :]
        defined = re.findall(r"v\d+", statements[position].splitlines()[-1].partition(" = ")[0])
        lost = set(defined) - set(re.findall(r"v\d+", "\n".join(statements[:position])))
        kept = tuple(o for o in outputs if not lost & set(re.findall(r"v\d+", o.expression)))
        yield replace(method, statements=rest, outputs=kept or (fallback,))
        if len(kept) < len(outputs):
            # The end of a chain gives way to its operand.
            for operand in sorted(set(re.findall(r"v\d+", statements[position])) - lost):
                yield replace(method, statements=rest, outputs=(*kept, Output(operand)))
    for position in range(len(outputs) if len(outputs) > 1 else 0):
        yield replace(method, outputs=outputs[:position] + outputs[position + 1 :])


def _smaller(program: Program) -> Iterator[Program]:
    for position, method in enumerate(program.methods):
        before, after = program.methods[:position], program.methods[position + 1 :]
        if before or after:
            yield replace(program, methods=before + after)
        first, *_ = program.inputs_of(method) or program.inputs
        for smaller in _smaller_methods(method, Output(first.name)):
            yield replace(program, methods=(*before, smaller, *after))
    yield replace(program, quantization=None)
    yield replace(program, arena="default")
    yield replace(program, donated=())
    for name in sorted(program.options.keys() - {"backend"}):
        yield replace(program, options={k: v for k, v in program.options.items() if k != name})
    is_int8 = program.options.get("qlinear") == "8da8w" or "static_int8" in program.options
    if program.quantization is None and not is_int8:
        yield replace(program, options={**program.options, "backend": "portable"})
