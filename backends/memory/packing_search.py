"""A backtracking search for a plan within a given capacity.

Shapes are stacked from the bottom up. A valley is a level run of sections with higher floors on
both sides. Each step takes one section of one valley and decides which shape lies on its floor,
or that none does. A valley on which nothing can lie is raised to its lower wall, and the bytes so
wasted come out of its sections' slack.

Sets of shapes are bit masks.
"""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import or_
from typing import NamedTuple

from unclone.backends.memory.packing_shapes import Shape, area, height, loads, set_bits

DEAD_ENDS_PER_RUN = 50  # A bad early choice is cheaper to escape by restarting.
BLAME_KEPT_PER_RUN = 0.5
TIGHTNESS_WEIGHT = 20  # How much a section with little slack is preferred.
# Each run draws how much it values a shape's duration and height (as exponents), and how much
# each edge of the shape that meets a wall multiplies that value.
EXPONENTS = ((1, 0), (1, 1), (0.5, 1), (0, 1))
EDGE_BONUSES = (2, 4, 16)
WORK_PER_STEP = 25  # Beyond one unit for each section and shape that the step looks at.
NO_WALL = 1 << 80


class _Span(NamedTuple):
    """Sections [start, stop)."""

    start: int
    stop: int


class _Valley(NamedTuple):
    score: float  # The lowest is decided first.
    start: int
    stop: int
    section: int  # The section to decide.
    candidates: int  # The shapes that may lie on the floor there.
    may_stay_empty: bool
    rise: int  # Not zero when nothing can lie anywhere in the valley.


@dataclass(slots=True)
class _State:
    floors: list[int]
    slack: list[int]  # The capacity, less the floor and the shapes still to be placed.
    unplaced: int
    barred: int  # Shapes decided not to lie on the present floor.
    valleys: list[_Valley]


@dataclass(slots=True)
class _Decision:
    alternatives: Iterator[tuple[_State, _Span]]  # Each with the sections that it changes.
    cause: _Span  # The sections whose state explains why the alternatives so far failed.
    changed: _Span


class Search:
    """Reusable for several capacities. `work` counts all that it has done."""

    def __init__(self, roofs: Sequence[Shape], sections: int) -> None:
        self.work = 0
        self._roofs = roofs
        self._sections = sections
        self._spans = [_Span(roof[0].start, roof[-1].stop) for roof in roofs]
        self._heights = [height(roof) for roof in roofs]
        self._loads = loads(roofs, sections)
        self._random = random.Random(0)
        self._blame = [1.0] * sections
        self._capacity = 0
        self._merits: list[float] = []
        self._edge_bonus = 1
        self._bases = [0] * len(roofs)
        self.least_capacity = max(self._loads)

        starting, stopping = [0] * (sections + 1), [0] * (sections + 1)
        for index, span in enumerate(self._spans):
            starting[span.start] |= 1 << index
            stopping[span.stop] |= 1 << index
        # Indexed by boundary: boundary b lies between sections b - 1 and b.
        self._started = [0, *accumulate(starting, or_)]
        self._stopped = list(accumulate(stopping, or_))
        self._crossing = [self._overlapping(b, b) for b in range(sections + 1)]
        self._covering = [self._overlapping(s, s + 1) for s in range(sections)]

    def fit(self, capacity: int, budget: int) -> list[int] | None:
        """Each shape's base, or None if no plan exists or the budget ends first."""
        if capacity < self.least_capacity:
            return None
        self._capacity = capacity
        limit = self.work + budget
        while self.work < limit:
            self._draw_preferences()
            self._blame = [1 + (blame - 1) * BLAME_KEPT_PER_RUN for blame in self._blame]
            found = self._run(limit)
            if found is not None:
                return list(self._bases) if found else None
        return None

    def _overlapping(self, start: int, stop: int) -> int:
        return self._started[stop] & ~self._stopped[start]

    def _draw_preferences(self) -> None:
        def draw(count: int) -> int:
            # Of Random's methods, only random() is promised not to change between Pythons.
            return int(self._random.random() * count)

        for_duration, for_height = EXPONENTS[draw(len(EXPONENTS))]
        self._edge_bonus = EDGE_BONUSES[draw(len(EDGE_BONUSES))]
        self._merits = [
            (stop - start) ** for_duration
            * (area(roof) / (stop - start)) ** for_height
            * (2 + self._random.random())
            for (start, stop), roof in zip(self._spans, self._roofs, strict=True)
        ]
        self.work += 2 * len(self._roofs)

    def _run(self, limit: int) -> bool | None:
        """Whether a plan exists, or None if this run gave up."""
        slack = [self._capacity - load for load in self._loads]
        state = _State([0] * self._sections, slack, (1 << len(self._roofs)) - 1, 0, [])
        changed = _Span(0, self._sections)
        decisions: list[_Decision] = []
        dead_ends = 0
        while state.unplaced:
            if dead_ends > DEAD_ENDS_PER_RUN or self.work >= limit:
                return None
            cause = self._update_valleys(state, changed)
            if cause is None:
                valley = min(state.valleys)
                walls = self._with_walls(state, valley.start, valley.stop)
                decisions.append(_Decision(self._alternatives(state, valley), walls, changed))
            else:
                dead_ends += 1
            following = self._next_alternative(decisions, cause)
            if following is None:
                return False
            state, changed = following
        return True

    @staticmethod
    def _next_alternative(
        decisions: list[_Decision], cause: _Span | None
    ) -> tuple[_State, _Span] | None:
        """Go on from the latest decision, or from the latest that had a part in a failure."""
        while decisions:
            decision = decisions[-1]
            if cause is not None:
                if cause.stop <= decision.changed.start or decision.changed.stop <= cause.start:
                    decisions.pop()
                    continue
                decision.cause = _Span(
                    min(cause.start, decision.cause.start), max(cause.stop, decision.cause.stop)
                )
            following = next(decision.alternatives, None)
            if following is not None:
                decision.changed = following[1]
                return following
            cause = decisions.pop().cause
        return None

    def _with_walls(self, state: _State, start: int, stop: int) -> _Span:
        """A neighbouring section is a wall only while an unplaced shape reaches into it."""
        return _Span(
            start - bool(self._crossing[start] & state.unplaced),
            stop + bool(self._crossing[stop] & state.unplaced),
        )

    def _update_valleys(self, state: _State, changed: _Span) -> _Span | None:
        """Survey the valleys in and beside the changed sections. Returns the cause of a failure."""
        floors, unplaced, crossing = state.floors, state.unplaced, self._crossing
        self.work += WORK_PER_STEP + len(state.valleys) // 4
        state.valleys = [
            valley
            for valley in state.valleys
            if valley.stop < changed.start or valley.start > changed.stop
        ]
        start = max(changed.start - 1, 0)
        while crossing[start] & unplaced and floors[start - 1] == floors[start]:
            start -= 1
        while start <= changed.stop and start < self._sections:
            level, stop = floors[start], start + 1
            while crossing[stop] & unplaced and floors[stop] == level:
                stop += 1
            self.work += 1 + (stop - start) // 4
            if (
                self._covering[start] & unplaced
                and not (crossing[start] & unplaced and floors[start - 1] < level)
                and not (crossing[stop] & unplaced and floors[stop] < level)
            ):
                valley = self._survey(state, start, stop)
                if valley is None:
                    return self._with_walls(state, start, stop)
                state.valleys.append(valley)
            start = stop
        return None

    def _survey(self, state: _State, start: int, stop: int) -> _Valley | None:
        """Find the valley's most constrained section, or None if the valley cannot be filled."""
        level = state.floors[start]
        over_left = self._crossing[start] & state.unplaced
        over_right = self._crossing[stop] & state.unplaced
        left_wall = state.floors[start - 1] - level if over_left else NO_WALL
        right_wall = state.floors[stop] - level if over_right else NO_WALL
        inside = self._overlapping(start, stop) & state.unplaced & ~(over_left | over_right)
        allowed = inside & ~state.barred
        self.work += stop - start + inside.bit_count()
        if not allowed:
            return self._survey_empty(state, start, stop, inside, min(left_wall, right_wall))

        changes = [0] * (stop - start + 1)
        thinnest = NO_WALL
        for index in set_bits(inside):
            for box_start, box_stop, _, high in self._roofs[index]:
                changes[box_start - start] += high
                changes[box_stop - start] -= high
                if high < thinnest:
                    thinnest = high

        best = None
        per_slack = TIGHTNESS_WEIGHT / self._capacity
        for section, load in enumerate(accumulate(changes[:-1]), start):
            covering, slack = self._covering[section], state.slack[section]
            # Shapes that reach over a wall cannot lie below it; those inside must fill that depth.
            depth = left_wall if covering & over_left else NO_WALL
            if covering & over_right and right_wall < depth:
                depth = right_wall
            candidates = covering & allowed
            may_stay_empty = slack >= depth or (slack >= thinnest and bool(covering & inside))
            if load + slack < depth < NO_WALL or not (candidates or may_stay_empty):
                self._blame[section] += 1
                return None
            if candidates:
                choices = candidates.bit_count() + may_stay_empty
                score = choices * (1 + slack * per_slack) / self._blame[section]
                if choices == 1:
                    score = 0
                if best is None or score < best.score:
                    best = _Valley(score, start, stop, section, candidates, may_stay_empty, 0)
        return best

    def _survey_empty(
        self, state: _State, start: int, stop: int, inside: int, rise: int
    ) -> _Valley | None:
        short = [section for section in range(start, stop) if state.slack[section] < rise]
        for section in short:
            self._blame[section] += 1
        # A barred shape that fits in the wasted bytes could lie there, which was tried already.
        if short or any(self._heights[index] <= rise for index in set_bits(inside)):
            return None
        return _Valley(0, start, stop, start, 0, False, rise)

    def _alternatives(self, state: _State, valley: _Valley) -> Iterator[tuple[_State, _Span]]:
        level = state.floors[valley.start]
        if valley.rise:
            start, stop = valley.start, valley.stop
            floors, slack = state.floors.copy(), state.slack.copy()
            floors[start:stop] = [level + valley.rise] * (stop - start)
            slack[start:stop] = [spare - valley.rise for spare in slack[start:stop]]
            barred = state.barred & ~self._overlapping(start, stop)
            yield _State(floors, slack, state.unplaced, barred, state.valleys), _Span(start, stop)
        for index in self._ranked_candidates(state, valley):
            floors = state.floors.copy()
            for start, stop, _, high in self._roofs[index]:
                floors[start:stop] = [level + high] * (stop - start)
            self._bases[index] = level
            span = self._spans[index]
            unplaced = state.unplaced ^ (1 << index)
            barred = state.barred & ~self._overlapping(*span)
            yield _State(floors, state.slack, unplaced, barred, state.valleys), span
        if valley.may_stay_empty:
            barred = state.barred | valley.candidates
            span = _Span(valley.section, valley.section + 1)
            yield _State(state.floors, state.slack, state.unplaced, barred, state.valleys), span

    def _ranked_candidates(self, state: _State, valley: _Valley) -> list[int]:
        """Best first: large shapes, and those that leave the floor with few steps in it."""
        floors, level = state.floors, state.floors[valley.start]
        walls = self._with_walls(state, valley.start, valley.stop)

        def merit(index: int) -> float:
            first, last = self._roofs[index][0], self._roofs[index][-1]
            edges = 0
            if first.start == valley.start:
                edges += 1 + (floors[walls.start] == level + first.high)
            if last.stop == valley.stop:
                edges += 1 + (floors[walls.stop - 1] == level + last.high)
            return self._merits[index] * self._edge_bonus**edges

        self.work += 2 * valley.candidates.bit_count()
        # Equal shapes are interchangeable, so one stands for all.
        distinct = {self._roofs[index]: index for index in set_bits(valley.candidates)}
        return sorted(distinct.values(), key=merit, reverse=True)
