"""The machine as a call finds it: inputs set, state and constants in place, the rest undefined.

Nothing else is assumed of an arena. So if one call leaves its state right, every call does.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from unclone.backends.checker import sizes
from unclone.backends.checker.intent import Intent
from unclone.backends.checker.machine import NOWHERE, Machine, Place, Span
from unclone.backends.checker.terms import Form, Operand, Terms, make_form
from unclone.backends.pte import InvalidProgram, Method, Program, Tensor
from unclone.backends.pte.calls import Decoded


@dataclass
class Entry:
    machine: Machine
    state: dict[int, str | None]  # value -> its name, if known
    places: dict[int, Place] = field(default_factory=dict)  # of state and tensor inputs
    values: dict[int, Any] = field(default_factory=dict)  # of state, inputs and constants


def signature_faults(method: Method, intent: Intent) -> Iterator[str]:
    """The emitter writes one value for each placeholder, first and in order."""
    inputs = tuple(i for i, p in enumerate(intent.placeholders) if p.kind == "input")
    # The caller may pass the buffers too, behind the inputs.
    buffers = tuple(i for i, p in enumerate(intent.placeholders) if p.kind == "buffer")
    lent = method.inputs[len(inputs) :]
    is_borrowed = len(set(lent)) == len(lent) and all(
        i in buffers and _has_no_memory(method, i) for i in lent
    )
    if (
        inputs != method.inputs[: len(inputs)]
        or not is_borrowed
        or len(method.values) < len(intent.placeholders)
    ):
        yield "its inputs are not those of the intent"
        return
    if len(method.outputs) != len(intent.body.outputs):
        yield f"it has {len(method.outputs)} outputs, not {len(intent.body.outputs)}"
    for placeholder, form, value in zip(
        intent.placeholders, intent.body.declared, method.values, strict=False
    ):
        if not isinstance(form, Form) or not isinstance(value, Tensor):
            if isinstance(form, Form) or isinstance(value, Tensor):
                yield f"{placeholder.name} is a tensor in only one of the file and the intent"
        elif (value.dtype, value.shape) != (form.dtype, form.bounds):
            yield f"{placeholder.name} is not {form.dtype}{list(form.bounds)}"
        elif placeholder.kind == "input":
            if (_form(value, True).layout, value.dynamic) != (form.layout, form.dynamic):
                yield f"{placeholder.name} has another layout or dynamism than in the intent"
        elif placeholder.kind == "constant" and value.nbytes and not value.has_data:
            yield f"the constant {placeholder.name} has no data"


def _has_no_memory(method: Method, index: int) -> bool:
    """An input with memory is copied there, and the caller would never see its update."""
    tensor = method.values[index] if index < len(method.values) else None
    return isinstance(tensor, Tensor) and tensor.mem_id is None and not tensor.has_data


def enter(
    program: Program, method: Method, calls: list[Decoded], intent: Intent | None, terms: Terms
) -> Entry:
    state = _named_state(method, intent) if intent else _apparent_state(method, calls)
    entry = Entry(Machine(terms, list(method.values)), state)
    machine, inputs = entry.machine, frozenset(method.inputs)
    outputs, repointed = frozenset(method.outputs), repointed_values(method, calls)
    for index, tensor in enumerate(method.values):
        if not isinstance(tensor, Tensor):
            continue
        form, start, space = _form(tensor, intent is not None), 0, NOWHERE
        if index in repointed:
            pass  # it still points wherever the previous call left it
        elif tensor.mem_id is not None:
            space, start = ("arena", tensor.mem_id), tensor.offset
        elif tensor.has_data and index not in state:
            space = ("constant", str(tensor.name) if tensor.external else tensor.data_index)
        elif index in inputs:
            space = ("input", index)
        elif index in state or index in outputs:
            space = ("buffer" if index in state else "output", index)
        place = machine.values[index] = Place(Span(space, start, start + form.nbytes), form)
        if space[0] == "constant":
            entry.values[index] = _constant(program, tensor, form, terms)
            machine.store(place.span, entry.values[index].content)
    # In this order, as a caller sets the inputs after the state is there.
    for index in (*state, *method.inputs):
        declared = intent.body.declared[index] if intent else None
        place = machine.values[index]
        if not isinstance(place, Place):
            if declared is not None and not sizes.is_known(declared):  # type: ignore[arg-type]
                machine.values[index] = declared
            entry.values[index] = machine.values[index]
            continue
        form = place.form
        if isinstance(declared, Form) and index in inputs:
            form = form._replace(shape=declared.shape)
        entry.values[index] = value = terms.fresh(form, "entry", index)
        machine.store(place.span, value.content)
        entry.places[index] = machine.values[index] = Place(place.span, form, value.content)
    return entry


def repointed_values(method: Method, calls: list[Decoded]) -> set[int]:
    """Values that some instruction makes stand for other memory than the file gives them."""
    repointed: set[int] = set()
    for call in calls:
        if call.repoints is None or call.repoints == call.inputs[0]:
            continue
        source, target = method.values[call.inputs[0]], method.values[call.repoints]
        stays = (
            isinstance(source, Tensor)
            and isinstance(target, Tensor)
            and source.mem_id is not None
            and (source.mem_id, source.offset) == (target.mem_id, target.offset)
            and call.inputs[0] not in repointed
        )
        if not stays:
            repointed.add(call.repoints)
    return repointed


def _form(tensor: Tensor, sizes_known: bool) -> Form:
    # Without an intent nothing relates one dynamic size to another, so all count at their bounds.
    return make_form(tensor.dtype, tensor.shape, tensor.dim_order, tensor.dynamic and sizes_known)


def _constant(program: Program, tensor: Tensor, form: Form, terms: Terms) -> Operand:
    if tensor.external:
        return terms.fresh(form, "external", tensor.name)
    if not form.nbytes:
        return Operand((), form)
    index = tensor.data_index
    if index >= len(program.constants) or len(program.constants[index]) < form.nbytes:
        raise InvalidProgram("a constant's data is missing from the file")
    return Operand(terms.constant(index, program.constants[index][: form.nbytes]), form)


def _is_constant(tensor: Tensor) -> bool:
    return tensor.mem_id is None and (tensor.has_data or not tensor.nbytes)


def _named_state(method: Method, intent: Intent) -> dict[int, str | None]:
    return {
        index: placeholder.name
        for index, placeholder in enumerate(intent.placeholders)
        if placeholder.kind != "input" and isinstance(tensor := method.values[index], Tensor)
        if not (tensor.mem_id is None and tensor.has_data)
    }


def _apparent_state(method: Method, calls: list[Decoded]) -> dict[int, str | None]:
    """Tensors with a name or a first value, and the placeholders that come before the inputs."""
    placeholders = min(method.inputs, default=None)
    if placeholders is None:
        made = {index for call in calls if not call.in_place for index in call.results}
        made |= {call.repoints for call in calls if call.repoints is not None and not call.in_place}
        others = (i for i, v in enumerate(method.values) if i in made or not isinstance(v, Tensor))
        placeholders = next(others, len(method.values))
    return {
        index: tensor.name
        for index, tensor in enumerate(method.values)
        if isinstance(tensor, Tensor) and not _is_constant(tensor)
        if index < placeholders or (tensor.mem_id is not None and tensor.has_data)
    }
