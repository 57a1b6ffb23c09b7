import itertools
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from parameterized import parameterized

from unclone.backends.memory.packing.first_fit import FirstFit, is_sparse
from unclone.backends.memory.packing.geometry import Box, height, in_sections, roofline
from unclone.backends.memory.packing.packer import Extent, Item, most_live, pack, shape_of
from unclone.backends.memory.packing.skyline import stack

pytestmark = pytest.mark.version_independent

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def item(*extents):
    return Item("item", tuple(Extent(*extent) for extent in extents))


def rectangles(*rows):
    return [item((start, end, 0, size)) for start, end, size in rows]


def cells(one, base=0):
    return {
        (step, base + byte)
        for extent in one.extents
        for step in range(extent.start, extent.end + 1)
        for byte in range(extent.offset, extent.offset + extent.size)
    }


def assert_valid(items, bases, size, alignment=1):
    assert size % alignment == 0
    assert all(base >= 0 and base % alignment == 0 for base in bases)
    placed = sorted(
        (base + extent.offset, base + extent.offset + extent.size, extent.start, extent.end, owner)
        for owner, (one, base) in enumerate(zip(items, bases, strict=True))
        for extent in one.extents
        if extent.size
    )
    lows, _, starts, ends, owners = np.array(placed).reshape(-1, 5).T.copy()
    for position, (_, high, start, end, owner) in enumerate(placed):
        assert high <= size
        above = slice(position + 1, lows.searchsorted(high))
        assert not np.any(
            (owners[above] != owner) & (starts[above] <= end) & (start <= ends[above])
        )


def cut_up(seed, pieces):
    """Rectangles that fill 256 bytes for 256 steps exactly."""
    generator = random.Random(seed)
    parts = [(0, 255, 256)]
    while len(parts) < pieces:
        parts.sort(key=lambda part: (part[1] - part[0]) * (part[2] - 1))
        start, end, size = parts.pop()
        if generator.random() < 0.5:
            step = generator.randrange(start, end)
            parts += [(start, step, size), (step + 1, end, size)]
        else:
            lower = generator.randrange(1, size)
            parts += [(start, end, lower), (start, end, size - lower)]
    return rectangles(*parts)


def scattered(count, longest):
    generator = random.Random(0)
    return rectangles(
        *((i, i + generator.randrange(longest), generator.randint(1, 99)) for i in range(count))
    )


extents = st.builds(
    lambda start, steps, offset, size: (start, start + steps, offset, size),
    st.integers(0, 10),
    st.integers(0, 5),
    st.just(0) | st.integers(0, 20),
    st.integers(0, 20),
)
any_item = st.lists(extents, max_size=4).map(lambda rows: item(*rows))
any_items = st.lists(any_item, max_size=10)
alignments = st.sampled_from([1, 3, 4, 16])


@parameterized.expand(
    [
        ("nothing", [], 0),
        ("no_extents", [item()], 0),
        ("no_bytes", [item((0, 3, 48, 0))], 0),
        ("ends_are_inclusive", rectangles((0, 1, 16), (1, 2, 32)), 48),
        ("one_after_another", rectangles((0, 1, 16), (2, 3, 32)), 32),
        ("all_at_once", rectangles((0, 0, 16), (0, 0, 32), (0, 0, 64)), 112),
        ("in_place_chain", [item((0, 1, 0, 32), (1, 2, 0, 32), (3, 4, 0, 32))], 32),
        ("view_inside_its_base", [item((0, 4, 0, 64), (1, 2, 16, 16))], 64),
        ("above_a_staircase", [item((0, 5, 0, 32), (3, 5, 32, 32)), item((0, 2, 0, 32))], 64),
        ("under_an_overhang", [item((0, 1, 0, 32), (0, 5, 32, 32)), item((2, 5, 0, 32))], 64),
        (
            "between_two_pieces",
            [item((0, 2, 0, 16), (0, 2, 32, 16), (3, 3, 0, 48)), item((0, 2, 0, 16))],
            48,
        ),
        ("in_a_pause", [item((0, 0, 0, 32), (4, 4, 0, 32)), item((1, 3, 0, 32))], 32),
        (
            "interlocking_staircases",
            [item((0, 3, 0, 16), (2, 3, 16, 16)), item((0, 1, 0, 16), (0, 3, 16, 16))],
            48,
        ),
        ("largest_first_fails", rectangles((0, 0, 48), (0, 1, 32), (1, 2, 32), (2, 2, 48)), 80),
        ("beyond_64_bits", rectangles((0, 1, 2**90), (1, 10**12, 16), (5, 6, 16)), 2**90 + 16),
    ]
)
def test_reaches_the_bound(_, items, expected):
    bases, size = pack(items, 16)
    assert_valid(items, bases, size, 16)
    assert size == most_live(items) == expected


@parameterized.expand(
    [
        ("sizes_round_up", rectangles((0, 0, 1), (0, 0, 17)), 18, 48),
        ("base_is_never_negative", [item((0, 0, 32, 16))], 16, 48),
        ("unaligned_piece", [item((0, 0, 0, 4), (0, 0, 14, 4))], 8, 32),
    ]
)
def test_arena_can_exceed_the_bytes_live(_, items, live, expected):
    assert most_live(items) == live
    assert pack(items, 16)[1] == expected


@parameterized.expand(
    [
        ("ends_before_it_starts", (2, 1, 0, 8), 16, "impossible extent"),
        ("negative_offset", (0, 1, -8, 8), 16, "impossible extent"),
        ("negative_size", (0, 1, 0, -8), 16, "impossible extent"),
        ("no_alignment", (0, 1, 0, 8), 0, "alignment"),
    ]
)
def test_refuses_bad_input(_, extent, alignment, message):
    with pytest.raises(ValueError, match=message):
        pack([item(extent)], alignment)


def test_a_chain_becomes_one_box():
    chain = item(*((step, step + 1, 0, 64) for step in range(100)))
    assert shape_of(chain, 16) == (Box(0, 101, 0, 64),)


@quick
@given(any_item)
def test_a_shape_covers_its_extents_once(one):
    boxes = [item((b.start, b.stop - 1, b.low, b.high - b.low)) for b in shape_of(one, 1)]
    assert sorted(cell for box in boxes for cell in cells(box)) == sorted(cells(one))


@quick
@given(any_items)
def test_most_live_counts_distinct_bytes(items):
    steps = [step for one in items for step, _ in cells(one)]
    assert most_live(items) == max(map(steps.count, set(steps)), default=0)


@quick
@given(any_items, alignments)
def test_plans_are_valid_and_repeatable(items, alignment):
    bases, size = pack(items, alignment)
    assert_valid(items, bases, size, alignment)
    assert most_live(items) <= size <= pack(items, alignment, effort=0)[1]
    assert pack(items, alignment) == (bases, size)


@quick
@given(st.lists(any_item.filter(cells), min_size=1, max_size=10), alignments)
def test_each_packer_is_valid_alone(items, alignment):
    shapes, sections = in_sections([shape_of(one, alignment) for one in items])
    roofs = [roofline(shape) for shape in shapes]
    plans = [*itertools.islice(FirstFit(shapes).plans(0), 3), stack(roofs, sections)]
    for bases in plans:
        size = max(base + height(shape) for base, shape in zip(bases, shapes, strict=True))
        assert_valid(items, bases, size, alignment)


def test_further_passes_improve_a_plan_that_misses_the_bound():
    items = cut_up(0, 30)
    bases, size = pack(items, 1)
    assert_valid(items, bases, size)
    assert 256 <= size < pack(items, 1, effort=0)[1]
    assert pack(items, 1, effort=10) == (bases, size)


@parameterized.expand([("deep", 2, True), ("thousands_live", 10_000, False)])
def test_ten_thousand_items(_, longest, sparse):
    items = scattered(10_000, longest)
    assert is_sparse([shape_of(one, 1) for one in items]) == sparse
    bases, size = pack(items, 1)
    assert_valid(items, bases, size)
    assert size <= 1.05 * most_live(items)


def test_state_that_is_always_live_leaves_gaps_usable():
    state = rectangles(*[(0, 5, 16)] * 2_000)
    overhang = [item((0, 1, 0, 32), (0, 5, 32, 32)), item((2, 5, 0, 32))]
    assert pack(state + overhang, 16)[1] == most_live(state + overhang)


def test_concatenation_of_thousands_of_pieces():
    count = 2_000
    output = item(*((step, count, 16 * step, 16) for step in range(count)))
    items = [output, *rectangles(*((step, step, 16) for step in range(count - 1)))]
    assert pack(items, 16)[1] == 16 * count
