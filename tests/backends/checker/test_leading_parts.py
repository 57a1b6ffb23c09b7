"""A view that is cut down to its first rows: proven when it is right, refused when it is not."""

from unittest import mock

import pytest
import torch
from harness import checked, export, instructions, module, ramp

from unclone.backends import UncloneError, lower
from unclone.backends.memory import moves, schedules, sharing

pytestmark = pytest.mark.version_independent

CALLS = [(torch.tensor(count),) for count in (3, 8, 1)]


def old_rows_after_an_update(m, count):
    rows = count.item()
    torch._check(rows >= 1)
    torch._check(rows <= 8)
    old = m.table[:rows].clone()
    m.table.mul_(2)
    return (old + m.table[0]).sum(0)


def rows_of_a_result(m, count):
    rows = count.item()
    torch._check(rows >= 1)
    torch._check(rows <= 8)
    return m.table.add_(1)[:rows].sum(0)


def assert_refused(forward):
    with pytest.raises(UncloneError, match="could not prove"):
        lower(export(module(forward, table=ramp(8, 4)), CALLS[0]), backend="portable")


def test_the_first_rows_are_not_copied():
    lowered = checked(module(rows_of_a_result, table=ramp(8, 4)), CALLS, backend="portable")
    assert "empty" in instructions(lowered) and "slice_copy" not in instructions(lowered)


def test_rows_that_an_update_would_spoil_are_right():
    checked(module(old_rows_after_an_update, table=ramp(8, 4)), CALLS, backend="portable")


def test_a_cut_to_another_length_is_refused():
    real = moves._leading_sizes
    with mock.patch.object(moves, "_leading_sizes", lambda *given: real(*given) and [2, 4]):
        assert_refused(rows_of_a_result)


def test_a_write_under_the_view_is_refused():
    with (
        mock.patch.object(sharing.Sharing, "_clobbers", lambda *_: False),
        mock.patch.object(schedules, "candidates", lambda body: [schedules.as_given(body)]),
    ):
        assert_refused(old_rows_after_an_update)
