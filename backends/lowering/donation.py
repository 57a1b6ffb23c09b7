"""Which inputs the caller gives away, and what the plan made of them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, TensorArgument
from torch.fx import Node

from unclone.backends.memory.model import Value
from unclone.backends.memory.plan import Plan
from unclone.backends.report import Donation
from unclone.fx_passes.core import alias, ops
from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.core.programs import user_inputs, user_outputs


def input_names(program: ExportedProgram) -> list[str]:
    return [spec.arg.name for spec in user_inputs(program).values()]


def resolve(
    programs: Mapping[str, ExportedProgram], donate: Iterable[str | int] | str | int
) -> dict[str, list[int]]:
    """Each method's donated positions. A name or position counts for every method that has it."""
    positions: dict[str, set[int]] = {method: set() for method in programs}
    for wanted in [donate] if isinstance(donate, (str, int)) else donate:
        found = False
        for method, program in programs.items():
            for position, spec in enumerate(user_inputs(program).values()):
                name = spec.arg.name
                spellings = (position, str(position), name, f"{method}.{name}")
                if isinstance(wanted, bool) or wanted not in spellings:
                    continue
                if not isinstance(spec.arg, TensorArgument):
                    raise UncloneError(f"Cannot donate {name!r}: only tensors can be donated.")
                positions[method].add(position)
                found = True
        if not found:
            names = dict.fromkeys(n for program in programs.values() for n in input_names(program))
            raise UncloneError(
                f"Cannot donate {wanted!r}: there is no such input. "
                f"Give a position, or one of: {', '.join(names) or '(none)'}."
            )
    return {method: sorted(chosen) for method, chosen in positions.items()}


def copied_outputs(program: ExportedProgram) -> list[int]:
    """The positions of the user's outputs that are clones, in a functional ATen program."""
    return [
        position
        for position, node in enumerate(user_outputs(program))
        if isinstance(node, Node) and ops.kind(alias.root(node)) == "clone"
    ]


def outcomes(
    method: str, program: ExportedProgram, plan: Plan, positions: list[int]
) -> Iterator[Donation]:
    sharing, body, names = plan.sharing, plan.sharing.body, input_names(program)
    results = zip(program.graph_signature.output_specs, body.results, strict=True)
    outputs = [value for spec, value in results if spec.kind != OutputKind.BUFFER_MUTATION]
    for position, donor in zip(positions, body.donated, strict=True):
        storage = sharing.storage[donor]
        inside = [
            i for i, value in enumerate(outputs) if value and sharing.storage[value] is storage
        ]
        steps = [value.producer for value in storage.values if value.producer]
        written = any(not s.moves or not all(map(sharing.is_elided, s.moves)) for s in steps)
        yield Donation(
            method,
            names[position],
            position,
            list(donor.spec.shape),
            str(donor.spec.dtype).removeprefix("torch."),
            inside,
            None if inside or written else _why_unusable(donor, body.values),
        )


def _why_unusable(donor: Value, values: list[Value]) -> str:
    wanted = donor.nbytes, donor.spec.dtype
    alike = [v for v in values if v.producer and (v.nbytes, v.spec.dtype) == wanted]
    if not alike:
        return "no output or temporary has its size and dtype"
    if all(value.stands_apart for value in alike):
        return "the only values of its size are returned copies, which keep storage of their own"
    return "it is still needed whenever a value of its size and layout is written"
