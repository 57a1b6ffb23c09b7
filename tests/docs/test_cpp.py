import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from unclone.backends import lower
from unclone.backends.pte.stats import inspect_pte
from unclone.fx_passes.core import compat, versions

EXAMPLE = Path(__file__).parents[2] / "docs" / "cpp"
COMPILERS = (os.environ.get("CXX", "c++"), "g++", "clang++")

pytestmark = [
    pytest.mark.slow,
    pytest.mark.version_independent,
    pytest.mark.skipif(
        versions.series(compat.EXECUTORCH_VERSION) < (1, 6),
        reason="the example needs the C++ libraries in the ExecuTorch 1.6 wheel",
    ),
    pytest.mark.skipif(not shutil.which("cmake"), reason="cmake is not installed"),
    pytest.mark.skipif(
        not any(map(shutil.which, COMPILERS)), reason="no C++ compiler is installed"
    ),
]


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True)


@pytest.fixture(scope="module")
def executable(tmp_path_factory):
    build = tmp_path_factory.mktemp("build")
    configure = ["-S", EXAMPLE, "-B", build, f"-DPython3_EXECUTABLE={sys.executable}"]
    for arguments in (configure, ["--build", build, "--target", "donate"]):
        step = run("cmake", *arguments)
        assert step.returncode == 0, step.stdout + step.stderr
    return build / "donate"


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(EXAMPLE / "export.py"))


def test_callers_memory_is_updated_in_place(executable, script, tmp_path):
    path = tmp_path / "average.pte"
    script["main"](str(path))
    stats = inspect_pte(path.read_bytes())
    assert (stats.copies, stats.delegate_calls) == (0, 1)

    result = run(executable, path)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == [
        f"call {call}: average[0] = {8 * 0.75**call:g}, and the output points at it"
        for call in range(1, 5)
    ]


def test_program_without_donation_is_noticed(executable, script, tmp_path):
    inputs = (torch.zeros(script["SIZE"]), torch.zeros(script["SIZE"]))
    path = tmp_path / "copying.pte"
    path.write_bytes(lower(torch.export.export(script["MovingAverage"](), inputs)).buffer)
    result = run(executable, path)
    assert result.returncode == 1
    assert "input 0 is not donated" in result.stderr
