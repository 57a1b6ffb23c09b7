"""What an app must do for a program to give right results, as listed in the report."""

from __future__ import annotations

from collections.abc import Sequence

from unclone.backends.lowering.refusals import listed
from unclone.backends.report import Requirement
from unclone.fx_passes.attention.cache_storage import PagedCache


def shared_arenas(states: Sequence[str]) -> Requirement:
    named = listed(map(repr, states), most=3)
    return Requirement(
        "shared_arenas",
        list(states),
        f"Methods share the state {named}. That needs a C++ Module made with "
        "share_memory_arenas=true, with all methods loaded before the first call. In a default "
        "Module, on Android and iOS and in the LLM runner, each method has a copy of its own, and "
        "results are wrong. There, use one method, or pass the state in and donate it.",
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
