"""Every inexact rule, form and stand-in, against its original, on the table of hard inputs.

Each case runs in float32 or the dtype that it is for, and in one more. `.ci/test --all` runs every
dtype on both backends.
"""

import os
import zlib

import pytest
import torch
from contract.breaches import breaches, registered
from contract.cases import CASES
from contract.inputs import breach
from harness import BACKENDS
from parameterized import parameterized

# These move no value, and other tests hold them to the faults that they avoid.
ONLY_FOR_THE_PARTITIONER = {
    "fence_quantization",
    "name_constants_for_each_reader",
    "pack_stored_views",
    "restore_nchw_before_quantizing",
}


def _runs():
    for name, case in CASES.items():
        first, *others = case.dtypes
        chosen = [(first, "xnnpack")]
        if os.environ.get("UNCLONE_TEST_ALL"):
            chosen = [(dtype, backend) for dtype in case.dtypes for backend in BACKENDS]
        elif others:
            turn = zlib.crc32(name.encode())
            chosen.append((others[turn % len(others)], BACKENDS[turn // 16 % 2]))
        for dtype, backend in chosen:
            yield f"{name}_{str(dtype).removeprefix('torch.')}_{backend}", name, dtype, backend


@parameterized.expand(list(_runs()))
@pytest.mark.version_independent
@pytest.mark.long
@pytest.mark.slow
def test_contract(_, name, dtype, backend):
    case, fired = CASES[name], set()
    assert not list(breaches(case, dtype, backend, fired))
    if (dtype, backend) == (case.dtypes[0], "xnnpack"):
        assert set(case.covers) <= fired


@pytest.mark.quick
def test_nothing_skips_the_contract():
    covered = {name for case in CASES.values() for name in case.covers}
    assert covered == registered() - ONLY_FOR_THE_PARTITIONER


@parameterized.expand(
    [
        ("rounding", [1.00001], [1.0], [1.0], False),
        ("a_thousandth", [1.001], [1.0], [1.0], True),
        ("nan_for_a_number", [torch.nan], [1.0], [1.0], True),
        ("number_for_a_nan", [1.0], [torch.nan], [torch.nan], True),
        ("eager_overflows_too", [torch.nan], [torch.inf], [1.0], False),
        ("better_than_eager", [1.0], [1.01], [1.0], False),
    ]
)
def test_the_verdict(_, actual, eager, exact, is_wrong):
    results = torch.tensor(actual), torch.tensor(eager), torch.tensor(exact, dtype=torch.float64)
    assert bool(breach(*results)) == is_wrong
