"""Which products with weights that the app brings become one."""

import tempfile

import pytest
import torch
from external_constants import write_external_constants
from harness import BACKENDS, assert_matches_everywhere, calls, decisions, export, module
from parameterized import parameterized

from unclone.backends import lower
from unclone.fx_passes.core.programs import SWAPPABLE

pytestmark = pytest.mark.version_independent

RANKS = 4, 1, 3
ROWS = [calls((2, count, 8))[0] for count in (3, 1, 40)]
DYNAMIC = [{1: torch.export.Dim("count", min=1, max=40)}]


def times(x, weight):
    return x.reshape(1, -1, 8).bmm(weight)


def after_an_update(x, a, b, _):
    x = x + 1
    return times(x, a), times(x.mul_(2), b)


def joined(function, all_calls, dynamic=None, suffix=SWAPPABLE, **options):
    """How many products became a part of a wider one."""
    weights = {f"Größe-{n}_{suffix}": calls((1, 8, rank))[0][0] + n for n, rank in enumerate(RANKS)}
    model = module(lambda self, x: function(x, *self.buffers()), **weights)
    lowered = lower(export(model, all_calls[0], dynamic), **options)
    with tempfile.TemporaryDirectory() as folder:
        data_path = write_external_constants(lowered, folder)
        assert_matches_everywhere(lowered, model, all_calls, data_path)
    return sum("one wider product" in one.reason for one in decisions(lowered, "rewritten"))


@parameterized.expand([(backend, dynamic) for backend in BACKENDS for dynamic in (None, DYNAMIC)])
def test_the_same_rows_are_multiplied_once(backend, dynamic):
    all_calls = ROWS if dynamic else calls((1, 1, 8))
    count = joined(lambda x, *all: [times(x, w) for w in all], all_calls, dynamic, backend=backend)
    assert count == len(RANKS)


@parameterized.expand(
    [
        ("other_rows", lambda x, a, b, _: (times(x, a), times(x.flip(1), b)), {}),
        ("updated_rows", after_an_update, {}),
        ("weight_read_twice", lambda x, a, b, _: (times(x, a), times(x, b), b.sum()), {}),
        ("own_weights", lambda x, a, b, _: (times(x, a), times(x, b)), {"suffix": "own"}),
        ("exact", lambda x, a, b, _: (times(x, a), times(x, b)), {"exact": True}),
    ]
)
def test_other_products_stay_apart(_, function, options):
    assert joined(function, ROWS, DYNAMIC, **options) == 0
