"""What an app must do for a program to give right results, as listed in the report."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from unclone.backends import checker, pte
from unclone.backends.report import Requirement
from unclone.fx_passes.core.cache_storage import PagedCache

_MOST_NAMED = 3


def _named(states: Sequence[str]) -> str:
    more = f" and {len(states) - _MOST_NAMED} more" if len(states) > _MOST_NAMED else ""
    return ", ".join(map(repr, states[:_MOST_NAMED])) + more


def shared_arenas(states: Sequence[str]) -> Requirement:
    return Requirement(
        "shared_arenas",
        list(states),
        f"Methods share the state {_named(states)}. That needs a C++ Module made with "
        "share_memory_arenas=true, with all methods loaded before the first call. In a default "
        "Module, on Android and iOS and in the LLM runner, each method has a copy of its own, and "
        "results are wrong. There, use one method, or pass the state in and donate it.",
    )


def cleared_arena(buffer: bytes, intents: Mapping[str, checker.Intent]) -> Iterator[Requirement]:
    """Some state that starts at zero is not stored in the file, so the app must zero the arena."""
    methods = pte.read_program(buffer).methods
    sizes = {
        placeholder.name: tensor.nbytes
        for name, intent in intents.items()
        for placeholder, tensor in zip(intent.placeholders, methods[name].values, strict=False)
        if placeholder.kind == "buffer" and isinstance(tensor, pte.Tensor)
        if tensor.mem_id is not None and tensor.nbytes and not tensor.has_data
    }
    if sizes:
        yield Requirement(
            "cleared_arena",
            list(sizes),
            f"The state {_named(list(sizes))} ({sum(sizes.values()):,} bytes) starts at zero, and "
            "relies on a cleared arena. Module and Python clear it; a bare Method and the Arm "
            "runner do not. To store the zeros, pass --store-zero-state or store_zero_state=True.",
        )


def callers_cache(states: Sequence[str]) -> Requirement:
    return Requirement(
        "callers_cache",
        list(states),
        f"The app passes the cache in, as {len(states)} more inputs that start at zero. "
        "get_cache_layout describes them. TextLLMRunner cannot run this file.",
    )


def rolling_cache(caches: Sequence[PagedCache]) -> Requirement:
    return Requirement(
        "rolling_cache",
        [cache.name for cache in caches],
        f"Caches with a sliding window keep only the last {min(c.kept_slots for c in caches):,} "
        "positions. A call that needs an earlier one, or one that was skipped, fails.",
    )
