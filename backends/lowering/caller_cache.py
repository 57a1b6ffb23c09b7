"""Turns a file's state into inputs that the caller owns, and describes them in constant methods.

The state stays buffers without memory until it has been planned, so that it is never an output.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, InputKind, InputSpec
from torch.fx import GraphModule

from unclone.backends.memory import outgraph
from unclone.backends.runtime import cache_layout as cache
from unclone.fx_passes.attention.cache_storage import Layout, PagedCache
from unclone.fx_passes.core import compat, programs, values
from unclone.fx_passes.core.errors import UncloneError

# These stand for the file's id, and for whether it needs a `.ptd`, until the rest of it is known.
_NO_ID, _NO_ANSWER = b"unclone?", b"unclone#"


def state_of(methods: Mapping[str, ExportedProgram]) -> dict[str, torch.Tensor]:
    """By name, in the order in which the caller passes it."""
    found = {
        str(spec.target): tensor
        for method in methods.values()
        for updated in [programs.updated_buffers(method)]
        for node, spec, tensor in programs.stored(method)
        if node in updated
    }
    return dict(sorted(found.items()))


def constant_methods(
    methods: Mapping[str, ExportedProgram], caches: Sequence[PagedCache]
) -> dict[str, Any]:
    state = state_of(methods)
    if not state:
        return {}
    for name, tensor in state.items():
        if values.bytes_of(tensor).any():
            raise UncloneError(
                f"The state {name!r} does not start at zero, as a caller's cache does. "
                "Store its difference from its first value, or leave `caller_cache` out."
            )
    # All of a rolling cache is in use, however many tokens it has seen.
    growing = (one for one in caches if not one.rolls and not one.is_input)
    pages = {part: one.layout.page for one in growing for part in one.parts}
    rows = [
        (tensor.nbytes, *((pages[name], tensor[0].nbytes) if name in pages else (0, 0)))
        for name, tensor in state.items()
    ]
    facts: dict[str, Any] = {
        cache.FORMAT_METHOD: cache.FORMAT_VERSION,
        cache.ID_METHOD: int.from_bytes(_NO_ID, "little"),
        cache.LAYOUT_METHOD: torch.tensor(rows),
        cache.DATA_METHOD: int.from_bytes(_NO_ANSWER, "little"),
        cache.ROLES_METHOD: torch.tensor(_roles(list(state), caches)),
    }
    for name, method in methods.items():
        own = state_of({name: method})
        if taken := [row for row, buffer in enumerate(state) if buffer in own]:
            facts[cache.inputs_method(name)] = torch.tensor(taken)
    return facts


def _roles(names: list[str], caches: Sequence[PagedCache]) -> list[int]:
    roles = {name: cache.BOOKKEEPING for name in names if name.endswith(cache.BOOKKEEPING_SUFFIX)}
    roles |= {part: names.index(one.table) for one in caches if one.table for part in one.parts}
    return [roles.get(name, cache.PLAIN) for name in names]


def paged_inputs(
    method: ExportedProgram, donated: Collection[int], caches: Sequence[PagedCache]
) -> dict[int, Layout]:
    """By position among the user's inputs, as `donated` is."""
    layouts = {one.name: one.layout for one in caches if one.is_input}
    updated = programs.write_backs(method)
    inputs = ((at, n) for at, n in enumerate(programs.user_inputs(method)) if at in donated)
    return {at: layouts[n.name] for at, n in inputs if n.name in layouts and n in updated}


def require_paged_everywhere(
    methods: Mapping[str, ExportedProgram], paged: Mapping[str, Mapping[int, Layout]]
) -> None:
    """The caller may pass a paged input to any method that takes its shape and dtype."""
    layouts: dict[Any, dict[Any, str]] = {}
    for name, method in methods.items():
        for position, node in enumerate(programs.user_inputs(method)):
            if isinstance(fake := node.meta.get("val"), torch.Tensor):
                alike = layouts.setdefault((str(fake.shape), fake.dtype), {})
                alike[paged[name].get(position)] = f"{node.name!r} of {name}"
    for one, *others in (alike.values() for alike in layouts.values() if len(methods) > 1):
        if others:
            raise UncloneError(
                f"The inputs {one} and {others[0]} look alike, but would be stored in different "
                "orders. Donate and update the cache in every method, or keep it in buffers."
            )


def pass_state_in(module: GraphModule, signature: ExportGraphSignature) -> None:
    """Move the state behind the user's inputs, and have the emitter take it for more of them."""
    specs = programs.specs_of(module.graph, signature)
    updated = signature.buffers_to_mutate.values()
    state = {n: s for n, s in specs.items() if s.kind == InputKind.BUFFER and s.target in updated}
    order = [n for n in specs if n not in state] + sorted(state, key=lambda n: str(state[n].target))
    body = outgraph.first_instruction(module)
    for node in order:
        body.prepend(node)
    module.recompile()
    # The planner must still see state here, and the emitter must see inputs. The emitter reads
    # another signature, which holds the same list as this one. So the planner gets a new list, and
    # the old one is changed in place.
    for_the_emitter, signature.input_specs = signature.input_specs, [specs[n] for n in order]
    for_the_emitter[:] = [
        InputSpec(InputKind.USER_INPUT, specs[n].arg, None) if n in state else specs[n]
        for n in order
    ]


def has_data_file(emitted: Collection[ExportedProgram]) -> bool:
    modules = (module for method in emitted for module in method.graph_module.modules())
    stores: Any = (getattr(module, "named_data_store_output", None) for module in modules)
    nodes = (node for method in emitted for node in programs.inputs(method))
    return any(store and store.external_data for store in stores) or any(
        node.meta.get(compat.DATA_FILE) for node in nodes
    )


def with_id(program: bytes, file: bytes, needs_data: bool) -> bytes:
    """Give `program`, the first part of `file`, an id that depends on all of the file."""
    if program.count(_NO_ID) != 1 or program.count(_NO_ANSWER) != 1:
        raise UncloneError("Cannot give the file an id: it holds the bytes that stand for one.")
    digest = int.from_bytes(hashlib.sha256(file).digest()[:8], "little")
    program = program.replace(_NO_ANSWER, needs_data.to_bytes(8, "little"))
    # Positive, so that it is the same number in any language.
    return program.replace(_NO_ID, (digest >> 1).to_bytes(8, "little"))
