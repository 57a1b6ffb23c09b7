"""Generates small programs that mix copies, views, updates, state and control flow."""

from __future__ import annotations

import contextlib
import random
import re

import fuzz_control_flow
import fuzz_updates
import fuzz_values
from fuzz_program import SIZES, Output, Program
from fuzz_scope import Scope, Size, Unfit, Value
from hypothesis import strategies as st

# isort: split
import torch

_WEIGHTS = {
    fuzz_values.clone: 10,
    fuzz_values.disguised_clone: 8,
    fuzz_values.view: 13,
    fuzz_values.split: 3,
    fuzz_values.join: 7,
    fuzz_values.rearrange: 2,
    fuzz_values.unary: 10,
    fuzz_values.binary: 10,
    fuzz_values.layer: 5,
    fuzz_values.integer_or_bool: 3,
    fuzz_updates.update_whole: 9,
    fuzz_updates.update_with_cast_or_mask: 1.5,
    fuzz_updates.assign_region: 9,
    fuzz_updates.update_at_indices: 5,
    fuzz_updates.update_functionally: 5,
    fuzz_updates.read_at_indices: 3,
    fuzz_updates.move_state: 4,
    fuzz_updates.write_ring: 1,
}
_MOST_STATEMENTS = 14
_ATTEMPTS = 200


def programs() -> st.SearchStrategy[Program]:
    # Hypothesis's own choices yield runs of near-duplicates, and each costs a whole lowering.
    return st.randoms(use_true_random=True).map(generate)


def generate(rng: random.Random) -> Program:
    scope = Scope(rng, channels_last=rng.random() < 0.15)
    shape = _main_shape(scope)
    scope.new_input(shape, torch.float32)
    for _ in range(scope.one_of(0, 1, 1, 2)):
        dtype = scope.one_of(*[torch.float32] * 8, torch.int64, torch.int32, torch.bool)
        scope.new_buffer([4 if size == SIZES else size for size in shape], dtype)

    # Leaving out some kinds in each program makes the rest meet more often.
    weights = {kind: weight for kind, weight in _WEIGHTS.items() if scope.chance(0.75)}
    weights[fuzz_values.clone] = _WEIGHTS[fuzz_values.clone]
    control = scope.one_of(*[None] * 24, *[fuzz_control_flow.cond] * 5, fuzz_control_flow.loop)

    # Each is compiled on its own, at the cost of several plain programs.
    controls_left = scope.one_of(1, 2, 2) if control else 0

    def fill(target: Scope, count: int) -> None:
        nonlocal controls_left
        wanted = len(target.statements) + count
        for _ in range(_ATTEMPTS):
            if len(target.statements) >= wanted:
                break
            with contextlib.suppress(Unfit):
                if controls_left and target.chance(0.2 if target.depth else 0.35):
                    controls_left -= 1
                    (fuzz_control_flow.cond if target.depth else control)(target, fill)
                else:
                    rng.choices(list(weights), list(weights.values()))[0](target)

    # One step adds up to three statements.
    fill(scope, rng.randint(3, 7 if control else _MOST_STATEMENTS - 2))
    donates = scope.chance(0.45)
    return Program(
        inputs=tuple(scope.inputs),
        members=scope.members,
        statements=tuple(scope.statements),
        outputs=tuple(_outputs(scope)),
        donated=tuple(
            given.name
            for given in scope.inputs
            if donates and scope.chance(0.7 if given.name.startswith("x") else 0.1)
        ),
        donates_by_position=scope.chance(0.3),
        options=_options(scope),
    )


def _main_shape(scope: Scope) -> list[Size]:
    rank = 4 if scope.channels_last else scope.one_of(1, 2, 2, 2, 2, 3, 3, 4)
    shape: list[Size] = [scope.one_of(1, 2, 2, 3, 4, 4, 6 if rank < 4 else 2) for _ in range(rank)]
    # Only parts that start at a multiple of 16 bytes can be placed inside their base.
    shape[-1] = scope.one_of(4, 4, 8) if scope.chance(0.75) else scope.one_of(1, 2, 3, 5, 6)
    if scope.chance(0.2):
        shape[scope.one_of(0, 0, scope.rng.randrange(rank))] = SIZES
    return shape


def _outputs(scope: Scope) -> list[Output]:
    """The variables that nothing else reads, most of the state, and a few others."""
    body = "\n".join(scope.statements)

    def mentions(value: Value) -> int:
        return len(re.findall(rf"\b{re.escape(value.text)}\b", body))

    def is_clone(value: Value) -> bool:
        # A clone that was written to since is a new result, and may reuse a donation.
        copied = any(value.storage == clone.storage for clone in scope.clones)
        return copied and value.tensors[0]._version == 0

    made = [v for v in scope.variables if v.text.startswith("v")]
    chosen = [v for v in made if mentions(v) == 1 and scope.chance(0.9)]
    written = [v for v in scope.variables if v.tensors[0]._version and v not in chosen]
    chosen += [v for v in written if scope.chance(0.2 if v.text.startswith("x") else 0.6)]
    chosen += [scope.pick() for _ in range(scope.one_of(0, 0, 1, 2) or not chosen)]
    if scope.chance(0.15):
        chosen.append(scope.one_of(*chosen))
    scope.rng.shuffle(chosen)

    outputs = []
    for value in chosen:
        if scope.chance(0.15):
            outputs.append(Output(f"{value}.clone()", is_clone=True))
        elif scope.chance(0.55 if value in written else 0.25):
            # A value that is read and not returned can die, and so give up its memory.
            outputs.append(Output(scope.one_of(f"{value} * 0.5", f"{value}.float().sin()")))
        else:
            outputs.append(Output(value.text, is_clone(value)))
    return outputs


def _options(scope: Scope) -> dict[str, object]:
    options: dict[str, object] = {"backend": "xnnpack" if scope.chance(0.6) else "portable"}
    if scope.chance(0.15):
        options["exact"] = True
    if scope.chance(0.15):
        options["alloc_graph_input"] = False
    # Without dim orders, ExecuTorch has no way to describe a channels-last tensor.
    if not scope.channels_last and scope.chance(0.15):
        options["skip_dim_order"] = True
    return options
