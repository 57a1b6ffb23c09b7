import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ("fx_passes", "backends", "scripts")

pytestmark = [pytest.mark.slow, pytest.mark.version_independent]

USERS_TEST = """
import torch, unclone.backends
from unclone.backends.testing import assert_matches_eager, assert_within_budget
from unclone.scripts.cli import main

def test_model():
    assert "installed" in unclone.backends.__file__
    model, inputs = torch.nn.Linear(4, 4), (torch.ones(2, 4),)
    program = torch.export.export(model, inputs)
    lowered = unclone.backends.lower(program)
    assert_matches_eager(lowered, model, [inputs])
    assert_within_budget(lowered, copies=0)
    torch.export.save(program, "model.pt2")
    assert main(["lower", "model.pt2", "-o", "model.pte", "--html", "model.html"]) == 0
"""


def test_the_wheel_works_inside_an_executorch_checkout(tmp_path):
    source, installed, checkout = (tmp_path / name for name in ("source", "installed", "checkout"))
    for folder in FOLDERS:
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("setup.cfg", "setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "import setuptools.build_meta as b; b.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    (wheel,) = (source / "dist").iterdir()
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info" not in name}
        archive.extractall(installed)
    files = (path for folder in FOLDERS for path in (source / folder).rglob("*") if path.is_file())
    wanted = {f"unclone/{path.relative_to(source)}" for path in files}
    assert packed == {name for name in wanted if "/benchmarks/" not in name}

    # Like ExecuTorch's checkout, it has folders with the names of ours.
    for folder in FOLDERS:
        (checkout / folder).mkdir(parents=True)
        (checkout / folder / "__init__.py").write_text("raise ImportError('not ours')")
    (checkout / "test_model.py").write_text(USERS_TEST)
    file = ROOT / "tests/backends/xnnpack/partitioning/test_partitioner.py"
    ours = f"{file}::test_a_result_and_its_clone"
    environment = {**os.environ, "PYTHONPATH": str(installed)}
    command = [sys.executable, "-m", "pytest", "-c", ROOT / "setup.cfg", "test_model.py", ours]
    result = subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True)
    assert "2 passed" in result.stdout, result.stdout + result.stderr
    assert (checkout / "model.pte").stat().st_size > 0
