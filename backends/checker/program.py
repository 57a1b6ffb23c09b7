"""Check a whole program: each method's layout, replay and results, then the methods together."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

from unclone.backends.checker import first_call, flow, weight_keys
from unclone.backends.checker.entry import Entry, enter, repointed_values, signature_faults
from unclone.backends.checker.evaluator import Evaluator
from unclone.backends.checker.findings import Finding
from unclone.backends.checker.first_call import Footprint
from unclone.backends.checker.intent import Intent
from unclone.backends.checker.machine import Choice, Place, places
from unclone.backends.checker.meaning import Meaning, evaluate
from unclone.backends.checker.replay import MAX_FINDINGS, Replay
from unclone.backends.pte import InvalidProgram, Method, Program, Tensor, read_program

_COUNTER_STAYS = (
    "this loop resets its counter only after its last turn, so after a call that fails in it, the "
    "next one skips turns; pass the file through clear_counters_first"
)


def check(buffer: bytes, intents: Mapping[str, Intent] | None = None) -> list[Finding]:
    """Find what is wrong with a .pte's use of memory, its loops and its weights' names.

    For a method with an intent, no findings is a proof that it computes that intent on every
    call. A method without one is judged by what the file alone shows.
    Raises `InvalidProgram` if the bytes are not a program.
    """
    program, intents = read_program(buffer), intents or {}
    findings = [
        Finding(name, None, "signature", "the file has no such method")
        for name in intents
        if name not in program.methods
    ]
    footprints = []
    for name, method in program.methods.items():
        try:
            found, footprint = _check_method(program, method, intents.get(name))
        except flow.UnknownFlow as error:
            message = "this jump is not part of a cond, map or scan, so nothing can be proven"
            findings.append(Finding(name, error.position, "control-flow", message))
            continue
        findings += found
        footprints.append(footprint)
    for owner, other in itertools.permutations(footprints, 2):
        findings += itertools.islice(_sharing_faults(owner, other), MAX_FINDINGS)
    findings += itertools.islice(weight_keys.clashing_keys(program), MAX_FINDINGS)
    findings += itertools.islice(first_call.faults_of_flags(footprints), MAX_FINDINGS)
    return findings


def _check_method(
    program: Program, method: Method, intent: Intent | None
) -> tuple[list[Finding], Footprint]:
    calls = flow.decode_calls(method, intent.delegate_inputs if intent else {})
    findings = list(itertools.islice(_placement_faults(method), MAX_FINDINGS))
    findings += [
        Finding(method.name, position, "loop-counter", _COUNTER_STAYS)
        for position in flow.loops_that_reset_last(calls)[:MAX_FINDINGS]
    ]
    unfit = list(signature_faults(method, intent)) if intent else []
    kept = (*method.inputs, *range(len(intent.placeholders) if intent else 0))
    if repointed_values(method, calls).intersection(kept):
        unfit.append("an input or buffer is pointed at other memory, where the next call finds it")
    if unfit:
        findings += [Finding(method.name, None, "signature", message) for message in unfit]
        return findings, Footprint(method.name, {}, [], [])

    evaluator = Evaluator(intent.random_ops if intent else ())
    entry = enter(program, method, calls, intent, evaluator.terms)
    findings += _inputs_on_state(method, entry)
    clearings, faults = first_call.read_clearings(program, method)
    faults += first_call.faults_of_first_values(program, method, clearings, entry, intent)
    findings += faults[:MAX_FINDINGS]
    meaning, read_only = None, set()
    if intent:
        before = [entry.values[index] for index in range(len(intent.placeholders))]
        meaning = evaluate(intent, before, evaluator)
        targets = {variable for variable, _ in intent.write_backs}
        read_only = {
            ("input", index)
            for index in method.inputs
            if not intent.placeholders[index].donated
            if meaning.placeholders[index] == before[index]
            if intent.body.inputs[index] not in targets
        }
    replay = Replay(method, entry, evaluator, intent, read_only)
    block = flow.structure(method, calls)
    try:
        replay.run(block)
    except (AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        where = f"instruction {replay.position} of method {method.name!r}"
        raise InvalidProgram(f"the arguments of {where} do not fit its operator") from error
    replay.position = None
    outputs = [
        replay.read(index, f"output {position}", may_have_changed=index in method.inputs)
        for position, index in enumerate(method.outputs)
    ]
    if intent and meaning:
        _compare_results(method, intent, meaning, entry, replay, outputs)
    state = {entry.places[index].span: name for index, name in entry.state.items()}
    in_arenas = {span: name for span, name in state.items() if span.space[0] == "arena"}
    return findings + replay.findings, Footprint(method.name, in_arenas, replay.writes, clearings)


def _placement_faults(method: Method) -> Iterator[Finding]:
    planned = [
        (f"value {index}", value.mem_id, value.offset, value.nbytes, value.itemsize)
        for index, value in enumerate(method.values)
        if isinstance(value, Tensor) and value.mem_id is not None and value.nbytes
    ]
    for instruction in method.instructions:
        planned += [("a delegate's scratch", *place, 1) for place in instruction.scratch]
    for what, mem_id, offset, nbytes, itemsize in planned:
        size = method.arenas.get(mem_id, 0)
        if offset + nbytes > size:
            message = f"{what} ends at byte {offset + nbytes} of arena {mem_id}, which has {size}"
            yield Finding(method.name, None, "bounds", message)
        if offset % min(itemsize, 8):
            message = f"{what} has {itemsize}-byte elements and starts at byte {offset}"
            yield Finding(method.name, None, "alignment", message)


def _inputs_on_state(method: Method, entry: Entry) -> Iterator[Finding]:
    state = [entry.places[index].span for index in entry.state if index not in method.inputs]
    for position, index in enumerate(method.inputs):
        if index in entry.places and any(map(entry.places[index].span.overlaps, state)):
            message = f"input {position} is set over state, at {entry.places[index].span}"
            yield Finding(method.name, None, "state", message)


def _compare_results(
    method: Method,
    intent: Intent,
    meaning: Meaning,
    entry: Entry,
    replay: Replay,
    outputs: list[object],
) -> None:
    machine = entry.machine
    key = machine.terms.key

    def differs(kind: str, what: str, value: object) -> None:
        where = ""
        if isinstance(value, Place | Choice):
            span = places(value)[0].span
            replay.position, where = replay.last_writer(span), f": {replay.describe(span)}"
        replay.diverge(kind, f"{what} does not end with the value that was meant{where}")

    for index, placeholder in enumerate(intent.placeholders):
        meant, place = meaning.placeholders[index], entry.places.get(index)
        is_input = placeholder.kind == "input"
        if is_input and meant == entry.values[index]:
            continue  # the call may use up its own copy, and the caller's is guarded at each write
        held = entry.values[index] if place is None else machine.read(place)
        if key(held) != key(meant):
            differs("state", f"{'input' if is_input else 'state'} {placeholder.name}", place)
    for position, (held, meant) in enumerate(zip(outputs, meaning.outputs, strict=True)):
        if key(held) != key(meant):
            differs("output", f"output {position}", machine.values[method.outputs[position]])


def _sharing_faults(owner: Footprint, other: Footprint) -> Iterator[Finding]:
    """A runtime may give all methods the same arenas, as the Python one does."""
    for span, name in owner.state.items():
        other_name = other.state.get(span, "")
        if span in other.state and (name is None or other_name in (None, name)):
            continue  # one buffer that both methods use
        what = f"state {name}" if name else "state"
        whose = f"{span}, where method {owner.method} keeps {what}; methods may share their arenas"
        writers = [position for position, written in other.writes if written.overlaps(span)]
        if writers:
            yield Finding(other.method, writers[0], "shared-state", f"overwrites {whose}")
        elif name and any(n and n != name and s.overlaps(span) for s, n in other.state.items()):
            yield Finding(other.method, None, "shared-state", f"keeps other state in {whose}")
