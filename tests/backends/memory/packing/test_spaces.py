import random

import pytest
from executorch.exir.banked_memory_planning import Bank, TargetMemoryMap
from hypothesis import given, settings
from hypothesis import strategies as st
from parameterized import parameterized

from unclone.backends.memory.packing.packer import Extent, Item, most_live
from unclone.backends.memory.packing.spaces import Placement, place
from unclone.fx_passes.core.errors import UncloneError

pytestmark = pytest.mark.version_independent

quick = settings(max_examples=100, derandomize=True, deadline=None, database=None)
FAST, SLOW = 3, 1  # Preference comes from the map's order, not from the numbers.


def tensor(size, steps=(0, 0), accesses=0, mem_id=None, name="tensor"):
    return Item(name, (Extent(*steps, 0, size),), accesses, mem_id)


def two_banks(fast, slow, fast_alignment=None):
    return TargetMemoryMap([Bank("sram", fast, FAST, fast_alignment), Bank("dram", slow, SLOW)])


def mem_ids(placement):
    return [mem_id for mem_id, _ in placement.locations]


def assert_valid(items, placement, alignment, padding, banks=()):
    alignments = {bank.mem_id: bank.alignment for bank in banks}
    used = set()
    for item, (mem_id, base) in zip(items, placement.locations, strict=True):
        assert item.mem_id in (None, mem_id)
        assert item.mem_id is not None or mem_id in (alignments or [1])
        assert base % (alignments.get(mem_id) or alignment) == 0
        assert base <= placement.sizes[mem_id]
        cells = {
            (mem_id, step, base + byte)
            for extent in item.extents
            for step in range(extent.start, extent.end + 1)
            for byte in range(extent.offset, extent.offset + extent.size)
        }
        assert not cells & used
        used |= cells
    for mem_id, _, address in used:
        assert 0 <= address < placement.sizes[mem_id] - padding
    assert all(placement.sizes.get(bank.mem_id, 0) <= bank.size for bank in banks)


@parameterized.expand(
    [
        ("nothing", [], [], {}),
        ("padding", [tensor(20)], [(1, 0)], {1: 96}),
        ("empty_arena_has_no_padding", [tensor(0)], [(1, 0)], {1: 0}),
        ("pin", [tensor(16), tensor(32, mem_id=4)], [(1, 0), (4, 0)], {1: 80, 4: 96}),
    ]
)
def test_without_a_memory_map(_, items, locations, sizes):
    assert place(items, alignment=16, padding=64) == Placement(locations, sizes)


@parameterized.expand(
    [
        ("all_fit", [tensor(32), tensor(32)], 64, 999, [FAST, FAST]),
        ("hottest_stays", [tensor(64, accesses=1), tensor(64, accesses=9)], 64, 999, [SLOW, FAST]),
        ("take_turns", [tensor(64, (0, 1)), tensor(64, (2, 3))], 64, 999, [FAST, FAST]),
        ("too_large", [tensor(80, accesses=999), tensor(16)], 64, 999, [SLOW, FAST]),
        (
            "two_brief_outweigh_one_long",
            [tensor(64, (0, 9), 100), tensor(64, (0, 1), 60), tensor(64, (2, 3), 60)],
            64,
            999,
            [SLOW, FAST, FAST],
        ),
        (
            "one_large_outweighs_one_dense",
            [tensor(16, accesses=100), tensor(64, accesses=300)],
            64,
            999,
            [SLOW, FAST],
        ),
        (
            "pin_outranks_heat",
            [tensor(64, accesses=999), tensor(64, mem_id=FAST)],
            64,
            999,
            [SLOW, FAST],
        ),
        ("pin_to_slow", [tensor(16, accesses=999, mem_id=SLOW)], 64, 999, [SLOW]),
        ("undeclared_pin_is_unbounded", [tensor(4096, mem_id=7)], 64, 64, [7]),
        ("fitting_outranks_heat", [tensor(64), tensor(32, accesses=999)], 64, 32, [FAST, SLOW]),
        (
            "fitting_outranks_heat_at_every_peak",
            [tensor(64, (s, s)) for s in range(3)] + [tensor(32, (s, s), 999) for s in range(3)],
            64,
            32,
            [FAST] * 3 + [SLOW] * 3,
        ),
    ]
)
def test_choice_of_bank(_, items, fast, slow, expected):
    memory_map = two_banks(fast, slow)
    placement = place(items, alignment=16, padding=0, memory_map=memory_map)
    assert_valid(items, placement, 16, 0, memory_map.banks)
    assert mem_ids(placement) == expected


def test_spills_through_every_bank_in_order():
    memory_map = TargetMemoryMap([Bank("a", 16, 2), Bank("b", 16, 5), Bank("c", 16, 1)])
    items = [tensor(16, accesses=accesses) for accesses in (1, 3, 2)]
    assert mem_ids(place(items, alignment=16, padding=0, memory_map=memory_map)) == [1, 2, 5]


@parameterized.expand(
    [
        ("exactly", 0, None, FAST),
        ("padding", 1, None, SLOW),
        ("alignment", 0, 32, SLOW),
    ]
)
def test_what_counts_against_capacity(_, padding, bank_alignment, expected):
    placement = place(
        [tensor(48)],
        alignment=16,
        padding=padding,
        memory_map=two_banks(48, 999, bank_alignment),
    )
    assert mem_ids(placement) == [expected]


@parameterized.expand(
    [
        (
            "no_room",
            [tensor(1024, name="scores"), tensor(512, name="keys"), tensor(512, (1, 1), name="z")],
            two_banks(64, 1000),
            [
                "Bank 'dram' (mem_id 1) is 552 bytes short: it has 1,000 and needs 1,552.",
                "holds:\n  scores: 1,024 bytes\n  keys: 512 bytes\n  padding: 16 bytes\nGive",
            ],
        ),
        (
            "pin",
            [tensor(64, mem_id=FAST, name="cache")],
            two_banks(64, 999),
            ["'sram' (mem_id 3) is 16 bytes short", "cache: 64 bytes, pinned", "cannot spill"],
        ),
        ("many", [tensor(16)] * 30, two_banks(16, 64), ["20 more: 320 bytes"]),
        ("alignment", [tensor(16)], two_banks(64, 64, 24), ["alignment 24", "multiple"]),
    ]
)
def test_refusals(_, items, memory_map, phrases):
    with pytest.raises(UncloneError) as refusal:
        place(items, alignment=16, padding=16, memory_map=memory_map)
    for phrase in phrases:
        assert phrase in str(refusal.value)


@parameterized.expand([("few_live", 5), ("thousands_live", 3_000)])
def test_large_plans_keep_the_hot_half_fast(_, longest):
    generator = random.Random(0)
    items = [
        tensor(16 * generator.randint(1, 9), (i, i + generator.randrange(longest)), i % 2 * 10**6)
        for i in range(3_000)
    ]
    fast = most_live(items[1::2]) * 5 // 4
    placement = place(items, alignment=16, padding=0, memory_map=two_banks(fast, 10**9))
    assert placement.sizes[FAST] <= fast
    assert mem_ids(placement)[1::2].count(FAST) >= 0.99 * 1_500


extents = st.builds(
    lambda start, steps, offset, size: Extent(start, start + steps, offset, size),
    st.integers(0, 6),
    st.integers(0, 3),
    st.just(0) | st.integers(0, 12),
    st.integers(0, 24),
)
any_items = st.lists(
    st.builds(
        Item,
        st.just("tensor"),
        st.lists(extents, max_size=3).map(tuple),
        st.integers(0, 99),
        st.sampled_from([None, None, None, None, SLOW, FAST, 7]),
    ),
    max_size=10,
)
paddings = st.sampled_from([0, 5])


@quick
@given(any_items, paddings)
def test_unbounded_placements_are_valid(items, padding):
    placement = place(items, alignment=4, padding=padding)
    assert_valid(items, placement, 4, padding)


@quick
@given(any_items, paddings, st.integers(1, 99), st.integers(1, 199), st.booleans())
def test_banked_placements_are_valid_or_refused(items, padding, fast, slow, strict):
    memory_map = two_banks(fast, slow, 8 if strict else None)
    options = {"alignment": 4, "padding": padding, "memory_map": memory_map}
    try:
        placement = place(items, **options)
    except UncloneError as refusal:
        assert "bytes short" in str(refusal)
        return
    assert_valid(items, placement, 4, padding, memory_map.banks)
    assert place(items, **options) == placement
