"""The manual's `cache.h` saves the same bytes as Python, and refuses the same, on Arm."""

import os
import stat
from pathlib import Path

import pytest
from arm_host import compile_for_arm, run_on_arm, why_unavailable
from cache_cases import CUTS, FORMAT_1, REFUSED, after, lowered, two_data_files

from unclone.backends import Runner

pytestmark = [
    pytest.mark.slow,
    pytest.mark.long,
    pytest.mark.version_independent,
    pytest.mark.skipif(bool(why_unavailable()), reason=str(why_unavailable())),
]

OUT = Path("out")


@pytest.fixture(scope="module")
def executable(tmp_path_factory):
    made = tmp_path_factory.mktemp("resave") / "resave"
    compile_for_arm(Path(__file__).with_name("resave.cpp"), made)
    return made


@pytest.fixture
def resave(executable, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(program, tokens, *saved, data="-"):
        Path("program").write_bytes(program if type(program) is bytes else lowered(program).buffer)
        return run_on_arm(executable, "program", data, OUT, tokens, *saved)

    return run


def saved_by(runner, name, tokens=None):
    runner.cache.save(name, tokens)
    return Path(name)


@pytest.mark.parametrize(
    ("name", "seen", "tokens"),
    [
        *CUTS,
        ("counting", 8, 8),
        ("rolling", 100, 3),
        ("two_rates", 40, None),
        ("recurrent", 2, None),
    ],
)
def test_it_saves_what_python_does(resave, name, seen, tokens):
    runner = after(name, seen)
    result = resave(name, -1 if tokens is None else tokens, saved_by(runner, "all"))
    assert result.stdout == "-1\n", result.stderr
    assert OUT.read_bytes() == saved_by(runner, "cut", tokens).read_bytes()


@pytest.mark.parametrize(("name", "seen", "tokens", "cause"), REFUSED)
def test_it_refuses_the_same_counts(resave, name, seen, tokens, cause):
    result = resave(name, tokens, saved_by(after(name, seen), "all"))
    assert result.returncode == 1 and cause in result.stderr
    assert sorted(os.listdir()) == ["all", "program"]


def test_loading_replaces_all_or_nothing(resave):
    long, short = saved_by(after("float", 70), "long", 70), saved_by(after("float", 3), "short")
    data = long.read_bytes()
    (damaged := Path("damaged")).write_bytes(data[:99] + bytes([data[99] ^ 1]) + data[100:])
    refusal = "damaged is cut short or damaged"
    result = resave("float", -1, long, short, damaged)
    assert result.stdout.splitlines() == ["70", "-1", refusal]
    assert OUT.read_bytes() == short.read_bytes()
    assert resave("float", -1, damaged).stdout.splitlines() == [refusal]
    assert OUT.read_bytes() == saved_by(after("float", 0), "empty").read_bytes()


def test_it_knows_the_weights(resave, tmp_path):
    own, other = two_data_files(tmp_path)
    saved = saved_by(after("weights_apart", 3, own), "saved", 3)
    assert resave("weights_apart", 3, saved, data=own).stdout == "3\n"
    assert OUT.read_bytes() == saved.read_bytes()
    assert "another .ptd" in resave("weights_apart", -1, saved, data=other).stdout
    assert "give the cache the program's .ptd files" in resave("weights_apart", -1).stderr


def test_it_keeps_a_files_rights_and_follows_a_link(resave):
    assert resave("float", 0).returncode == 0 and stat.S_IMODE(OUT.stat().st_mode) == 0o600
    target = OUT.rename("target")
    target.write_bytes(b"earlier")
    target.chmod(0o640)
    OUT.symlink_to(target)
    assert resave("float", 0).returncode == 0 and target.read_bytes().startswith(b"unclone")
    assert OUT.is_symlink() and stat.S_IMODE(target.stat().st_mode) == 0o640


def test_what_the_first_release_saved_still_loads(resave):
    runner = Runner(program := (FORMAT_1 / "program").read_bytes())
    runner.cache, _ = runner.load_cache(FORMAT_1 / "saved")
    assert resave(program, 3, FORMAT_1 / "saved").stdout == "3\n"
    assert OUT.read_bytes() == saved_by(runner, "again", 3).read_bytes()
