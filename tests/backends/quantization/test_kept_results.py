"""What is kept between runs saves the work, and never changes a file."""

import os
from collections import UserDict
from functools import partial
from pathlib import Path

import pytest
import torch
from harness import export
from parameterized import parameterized
from quantizable import correlated, seeded
from torch import nn

from unclone.backends import UncloneError, lower_quantized
from unclone.backends.quantization import kept, progress, sensitivity, weights, workload
from unclone.backends.quantization.kept import KeptResults
from unclone.backends.quantization.layers import find_layers
from unclone.backends.quantization.rounding import Precision
from unclone.fx_passes.core.errors import KeptResultsWarning

pytestmark = pytest.mark.version_independent

ROWS = correlated(8)
FOLDER, CALLS = Path("kept"), []


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(kept.FOLDER, str(FOLDER))
    monkeypatch.setenv(kept.GIGABYTES, "1")
    for module, name in ((weights, "round_weight"), (sensitivity, "costs")):
        monkeypatch.setattr(module, name, partial(counted, getattr(module, name)))


def counted(real, *args):
    CALLS.append(real.__name__)
    return real(*args)


def network(activation=nn.ReLU):
    return seeded(lambda: nn.Sequential(nn.Linear(64, 96), activation(), nn.Linear(96, 32)))


def rounded(model=None, samples=ROWS, bits=4, measure="snr", told=lambda _: None):
    CALLS.clear()
    methods = {"forward": export(model or network(), ROWS[0])}
    work = workload.of_programs(methods, samples, measure, calibrates=True)
    precisions = {layer: [Precision(bits, 32, True)] for layer in find_layers(methods)}
    found = weights.round_layers(precisions, work, work.calibration, told)
    return [(one.integers.tolist(), one.scales.tolist()) for (one,) in found.values()]


def afresh(**changes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(kept.GIGABYTES, "0")
        return rounded(**changes)


def test_another_target_size_rounds_and_weighs_nothing_and_gives_the_same_file(monkeypatch):
    program = export(network(), ROWS[0])
    lower_quantized(program, ROWS, target_size=40_000)
    CALLS.clear()
    again = lower_quantized(program, ROWS, target_size=18_000)
    assert CALLS == []
    monkeypatch.setenv(kept.GIGABYTES, "0")
    fresh = lower_quantized(program, ROWS, target_size=18_000)
    assert {*CALLS} == {"round_weight", "costs"}
    assert again.buffer == fresh.buffer and again.report.loss == fresh.report.loss


def with_another_bias():
    model = network()
    model[0].bias.data[0] += 3
    return model


@parameterized.expand(
    [
        ("a bias", lambda: {"model": with_another_bias()}),
        ("an activation", lambda: {"model": network(nn.GELU)}),
        ("a later sample", lambda: {"samples": [*ROWS[:4], (ROWS[4][0] * 9,), *ROWS[5:]]}),
        ("no samples", lambda: {"samples": None}),
        ("the precision", lambda: {"bits": 8}),
        ("the measure", lambda: {"measure": "kl"}),
    ]
)
def test_nothing_is_reused_after_a_change_of(_, changes):
    before = rounded()
    assert rounded(**changes()) == afresh(**changes()) != before


def test_no_value_hides_behind_a_shortened_or_an_unknown_form():
    long, other = torch.zeros(2, 5000).unbind()
    other[2500] = 1
    assert kept.fingerprint(UserDict(x=long)) == kept.fingerprint({"x": long.clone()})
    assert kept.fingerprint(UserDict(x=long)) != kept.fingerprint(UserDict(x=other))
    assert kept.fingerprint(array := long.numpy()) != kept.fingerprint(array)


def test_nor_after_a_change_of_our_own_code(monkeypatch):
    rounded()
    monkeypatch.setattr(kept, "_own_source", lambda: "another release")
    rounded()
    assert len(CALLS) == 2


def test_an_interrupted_run_goes_on_where_it_stopped():
    def interrupt(text):
        if text.startswith("rounding layer 2"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        rounded(told=interrupt)
    resumed = rounded()
    assert len(CALLS) == 1 and resumed == afresh()


@parameterized.expand(
    [
        ("a flipped bit", lambda own, _: own[:900] + bytes([own[900] ^ 1]) + own[901:]),
        ("cut short", lambda own, _: own[:-1]),
        ("empty", lambda *_: b""),
        ("another entry's content", lambda _, other: other),
    ]
)
def test_a_damaged_entry_is_computed_again_and_mended(_, damage):
    first = rounded()
    entry, other = FOLDER.iterdir()
    entry.write_bytes(damage(entry.read_bytes(), other.read_bytes()))
    assert rounded() == first and len(CALLS) == 1
    assert rounded() == first and CALLS == []


def keep(number, elements=100_000):
    """Whether it had to be made. An entry has about 0.4 MB."""
    made = []
    KeptResults().get_or_make(lambda: number, lambda: made.append(1) or torch.zeros(elements))
    return bool(made)


def test_past_the_limit_what_was_used_longest_ago_goes_and_nothing_else(monkeypatch):
    monkeypatch.setenv(kept.GIGABYTES, "0.001")
    assert keep(1) and keep(2)
    (FOLDER / "notes.txt").write_bytes(bytes(2_000_000))
    for path in FOLDER.iterdir():
        os.utime(path, (0, 0))
    assert not keep(1) and keep(3) and keep(4, elements=300_000)
    assert len([*FOLDER.glob("*.unclone")]) == 2 and (FOLDER / "notes.txt").exists()
    assert not keep(1) and not keep(3) and keep(2)


def test_only_its_owner_can_read_it():
    keep(1)
    assert [path.stat().st_mode & 0o077 for path in (FOLDER, *FOLDER.iterdir())] == [0, 0]


def test_a_folder_that_cannot_be_written_is_named_and_changes_nothing():
    FOLDER.write_text("a file")
    with pytest.warns(KeptResultsWarning, match="Cannot keep results in kept") as caught:
        assert rounded() == afresh()
    assert len(caught) == 1


def test_with_a_limit_of_zero_nothing_is_written():
    afresh()
    assert not FOLDER.exists()


def test_a_limit_that_is_no_number_is_refused(monkeypatch):
    monkeypatch.setenv(kept.GIGABYTES, "-1")
    with pytest.raises(UncloneError, match="UNCLONE_CACHE_GB is '-1'"):
        rounded()


def test_a_long_step_says_how_much_time_is_left(monkeypatch):
    times, said = iter([0, 0, 1, 100, 150]), []
    monkeypatch.setattr(progress.time, "monotonic", lambda: next(times))
    list(progress.numbered("abcd", "working", said.append))
    endings = ["1 of 4", "2 of 4", "3 of 4, about 2 min left", "4 of 4, about 50 s left"]
    assert said == [f"working on sample {ending}" for ending in endings]
