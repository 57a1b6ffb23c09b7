"""Everything that has to happen before `to_edge` decomposes a program."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, TypeVar, cast

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec

from unclone.fx_passes import passes, state
from unclone.fx_passes.attention.cache_storage import CacheOptions, PagedCache
from unclone.fx_passes.attention.paging import page_caches
from unclone.fx_passes.conditions import size_conditions
from unclone.fx_passes.conditions.training_mode import refuse_training_mode
from unclone.fx_passes.core import filled_attention, ops, programs
from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.core.record import Record
from unclone.fx_passes.core.rewriter import Options, Rewriter
from unclone.fx_passes.core.values import is_dense_tensor

# One program, or several by the names of their methods.
Programs = TypeVar("Programs", ExportedProgram, dict[str, ExportedProgram], Mapping[str, Any])


def prepare(
    program: Programs,
    *,
    exact: bool = False,
    record: Record | None = None,
    share_state: bool = False,
    allow_training: bool = False,
) -> Programs:
    """Repair state updates, then rewrite updates, attention and constants, in a copy.

    Give all methods of one `.pte` together: a buffer that none of them updates is a constant.
    With `share_state`, the memory planner needs `share_mutable_buffers=True`.
    """
    record, given = Record() if record is None else record, programs.by_method(program)
    stand_ins, inputs = state.StandIns(record), input_names(given)
    methods = {
        name: make_functional(method, inputs, stand_ins, allow_training)
        for name, method in given.items()
    }
    rewrite_methods(methods, given, dict.fromkeys(given, (record, Options(exact))), share_state)
    for method in methods.values():
        size_conditions.keep_through_tracing(method)
    return cast(Programs, methods if isinstance(program, Mapping) else methods["forward"])


def make_functional(
    program: ExportedProgram,
    input_names: Collection[str],
    stand_ins: state.StandIns,
    allow_training: bool,
    prefers_loops: bool = False,
) -> ExportedProgram:
    """The first half of `prepare`. It gives a copy."""
    if not allow_training:
        refuse_training_mode(program)
    return state.functionalize(program, input_names, prefers_loops, stand_ins)


def rewrite_methods(
    methods: Mapping[str, ExportedProgram],
    exported: Mapping[str, ExportedProgram],
    settings: Mapping[str, tuple[Record, Options]],
    share_state: bool,
    app_provides_state: bool = False,
) -> None:
    """The second half of `prepare`, which needs all methods at once."""
    _join_state(methods, exported, share_state, app_provides_state)
    for name, method in methods.items():
        passes.run_rules(method, passes.BEFORE_DECOMPOSITION, *settings[name])
        state.separate_lookalike_views(method)


def input_names(methods: Mapping[str, ExportedProgram]) -> set[str]:
    return {str(name) for one in methods.values() for name in one.graph_signature.user_inputs}


def updated_buffers(methods: Mapping[str, ExportedProgram]) -> Counter[str]:
    """For each buffer that is state, the number of methods that write it back."""
    signatures = (method.graph_signature for method in methods.values())
    return Counter(name for one in signatures for name in one.buffers_to_mutate.values())


def _join_state(
    methods: Mapping[str, ExportedProgram],
    exported: Mapping[str, ExportedProgram],
    is_asked: bool,
    app_provides_it: bool,
) -> None:
    """Make a buffer that one of these functional methods updates state in all of them.

    Only a user who has asked for sharing can say that two tensors of one name are one state.
    """
    updated = set(updated_buffers(methods))
    namesakes = _namesakes(methods, exported, updated)
    for method in methods.values():
        state.declare_state(method, updated)
    for name, count in updated_buffers(methods).items():
        if count == 1 or is_asked:
            continue
        if name in namesakes:
            raise UncloneError(
                f"{namesakes[name]} are different tensors, but methods share state by name. Give "
                "them different attribute paths. If they are meant to be one state, pass "
                "--share-state or share_state=True."
            )
        if not app_provides_it:
            raise UncloneError(
                f"Several methods use the state {name!r}, but a default Module, Android, iOS and "
                "the LLM runner give each method a copy of its own. Use one method, or let the app "
                "own the state with --caller_cache or caller_cache=True. If the app shares its "
                "arenas, pass --share-state or share_state=True."
            )


def page_state(
    methods: Mapping[str, ExportedProgram],
    records: Mapping[str, Record],
    options: Options,
    storage: CacheOptions,
    inputs: Mapping[str, Collection[str]],
) -> list[PagedCache]:
    """Store caches in pages. Run it after `rewrite_methods`, and only where the app agrees."""
    if all(ops.kind(n) != filled_attention.KIND for m in methods.values() for n in m.graph.nodes):
        return []
    rewriters = {n: Rewriter(m, m.graph_module, records[n], options) for n, m in methods.items()}
    caches = page_caches(rewriters, storage, inputs)
    for name, method in methods.items():
        programs.sync_outputs(method)
        passes.run_rules(method, passes.AFTER_PAGING, records[name], options)
    return caches


def _namesakes(
    methods: Mapping[str, ExportedProgram],
    exported: Mapping[str, ExportedProgram],
    updated: set[str],
) -> dict[str, str]:
    """Describes, by name, the state for which methods hold different tensors that are equal.

    Modules share a buffer by holding the same tensor, but methods by using the same name. Any
    other case in which those two disagree is refused.
    """
    # Making a program functional copies some tensors, so the exported ones say which are the same.
    originals = {name: {**one.constants, **one.state_dict} for name, one in exported.items()}
    stored = [
        (method, spec, tensor, originals[method].get(str(spec.target), tensor).data_ptr())
        for method, program in methods.items()
        for _, spec, tensor in programs.stored(program)
        if is_dense_tensor(tensor)
    ]
    states = [
        (method, spec, tensor, address)
        for method, spec, tensor, address in stored
        if spec.kind == InputKind.BUFFER and spec.target in updated and tensor.numel()
    ]
    found: dict[str, str] = {}
    for one, another in itertools.product(states, stored):
        method, spec, tensor, address = one
        other_method, other_spec, other, other_address = another
        same_name, same_tensor = spec.target == other_spec.target, address == other_address
        if method == other_method or not (same_name or same_tensor):
            continue
        problem = _difference(tensor, other_spec, other) if same_name else "are one tensor"
        both = f"{spec.target!r} of {method} and {other_spec.target!r} of {other_method}"
        if problem:
            raise UncloneError(
                f"{both} {problem}, but methods share state by name. Give shared state the same "
                "attribute path in each module, and other state different ones."
            )
        if not same_tensor:
            found.setdefault(str(spec.target), both)
    return found


def _difference(state: torch.Tensor, spec: InputSpec, other: torch.Tensor) -> str | None:
    if spec.kind != InputKind.BUFFER:
        return "are not both buffers"
    if (state.shape, state.dtype) != (other.shape, other.dtype):
        return "differ in shape or dtype"
    same_start = state is other or torch.allclose(state, other, rtol=0, atol=0, equal_nan=True)
    return None if same_start else "start from different values"
