"""Finds the cheapest tiling that the planner really packs within a budget, and writes it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

from executorch.exir.banked_memory_planning import TargetMemoryMap
from torch.fx import GraphModule

from unclone.backends.memory.arenas import pack_body
from unclone.backends.memory.legalize.pooling import split_pools
from unclone.backends.memory.model import Body, Home
from unclone.backends.memory.packing.spaces import NoRoom, describe_peak
from unclone.backends.memory.plan import holds_only_bands
from unclone.backends.memory.shared_state import room_for
from unclone.backends.memory.tiling import prices, writing
from unclone.backends.memory.tiling.estimates import Option
from unclone.backends.memory.tiling.search import Tiling, TilingSearch
from unclone.backends.report import Fit, TiledStretch
from unclone.fx_passes.core import compat, origin
from unclone.fx_passes.core.errors import UncloneError

ArenaLimit = int | Literal["min"]
# The estimates are rough, so this many of the smallest tilings are really planned and compared.
_FINALISTS = 5
_WHOLE = Tiling((), 0, 0)


@dataclass(frozen=True)
class _Trial:
    tiling: Tiling
    arena: int
    instructions: int
    method_memory: int
    at_peak: str
    # Whether a band lies in any but the fastest memory.
    spills: bool

    @property
    def ram(self) -> int:
        return self.arena + self.method_memory


@dataclass(frozen=True)
class Goal:
    method: str
    budget: ArenaLimit
    exact: bool
    # The size of each state of any method. They all count, if the methods share them.
    shared_state: Sequence[int]
    # What may be added to the arena after planning.
    reserved: int = 0


class Fitter:
    """`module` is ready to plan, but for `split_pools`. `read` models it or a copy of it."""

    def __init__(
        self,
        module: GraphModule,
        goal: Goal,
        read: Callable[[GraphModule], Body],
        alignment: int,
        memory_map: TargetMemoryMap | None,
    ) -> None:
        self._module, self._goal, self._read = module, goal, read
        self._alignment, self._memory_map = alignment, memory_map
        self._tried = cache(self._try)
        self._no_room: NoRoom | None = None

    def fit(self) -> Fit:
        method, budget = self._goal.method, self._goal.budget
        chosen = self._tried(_WHOLE)
        plain = chosen or self._plan(_WHOLE, None)
        if chosen is None or budget == "min" or chosen.arena > budget:
            self._search = TilingSearch(self._read(self._module), self._alignment, self._goal.exact)
            chosen = self._choose(plain)
            writing.write(self._module, chosen.tiling.options, self._alignment)
        stretches = list(map(_describe, chosen.tiling.options))
        added = chosen.instructions - plain.instructions, chosen.method_memory - plain.method_memory
        return Fit(method, budget, plain.arena, chosen.arena, *added, stretches)

    def _choose(self, plain: _Trial) -> _Trial:
        budget, ladder = self._goal.budget, self._search.ladder()
        finalists = list(filter(None, map(self._tried, [_WHOLE, *ladder[-_FINALISTS:]])))
        smallest = min(finalists, key=lambda trial: trial.ram, default=None)
        if smallest is None or smallest.ram > plain.ram:
            assert self._no_room is not None
            raise self._no_room
        if budget == "min":
            return smallest
        if smallest.arena > budget:
            raise UncloneError(
                f"{self._goal.method} does not fit in {budget:,} bytes. The smallest arena reached "
                f"is {smallest.arena:,} bytes. At its peak it holds:\n{smallest.at_peak}"
            )
        fitting = [*finalists, *self._until_within(budget, ladder)]
        worthwhile = (t for t in fitting if t.arena <= budget and t.ram <= plain.ram)
        return min(worthwhile, key=lambda trial: (trial.spills, trial.method_memory))

    def _until_within(self, budget: int, ladder: list[Tiling]) -> list[_Trial]:
        # Also try the tiling just above the budget, in case its estimate is too high.
        above = [rung for rung in ladder if rung.peak > budget][-1:]
        below = [rung for rung in ladder if rung.peak <= budget]
        found, limit = [], 2 * budget
        for tiling in filter(None, [*above, self._search.cheapest(budget), *below]):
            if tiling.peak <= limit and (trial := self._tried(tiling)):
                found.append(trial)
                if trial.arena <= budget and not trial.spills:
                    break
                limit = min(limit, int(1.02 * tiling.peak * budget / trial.arena))
        return found

    def _try(self, tiling: Tiling) -> _Trial | None:
        try:
            return self._plan(tiling, self._memory_map)
        except NoRoom as error:
            self._no_room = error
            return None

    def _plan(self, tiling: Tiling, memory_map: TargetMemoryMap | None) -> _Trial:
        module = compat.copy_module(self._module)
        writing.write(module, tiling.options, self._alignment)
        split_pools(module, self._alignment)
        body, shared_state = self._read(module), self._goal.shared_state
        elsewhere = {v: (0, 0) for v in body.values if shared_state and v.home is Home.STATE}
        packed = pack_body(body, self._alignment, memory_map, elsewhere)
        at_peak = describe_peak([item for _, _, item in packed.plan.items()])
        arena = sum(packed.sizes) + room_for(shared_state, self._alignment) + self._goal.reserved
        spills = memory_map is not None and any(
            mem_id != memory_map.banks[0].mem_id and holds_only_bands(storage)
            for storage, (mem_id, _) in packed.addresses.items()
        )
        return _Trial(tiling, arena, *prices.of_plan(packed.plan), at_peak, spills)


def _describe(option: Option) -> TiledStretch:
    tiled = option.stretch.tiled
    first, last = (origin.of(one.step.node) for one in (tiled[0], tiled[-1]))
    largest = max(tiled, key=lambda one: one.step.results[0].nbytes)
    return TiledStretch(
        first.module or first.node,
        last.module or last.node,
        origin.of(largest.step.node).source,
        len(tiled),
        len(option.pace),
        list(largest.step.results[0].fake.shape),
        largest.axis,
    )
