"""Follows the tutorial as a reader would, from its first command to the C++ app."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from unclone.backends import lower
from unclone.fx_passes.core import compat, versions
from unclone.scripts.cli import main

DOCS = Path(__file__).resolve().parents[2] / "docs"
# A block, with the name that the sentence before it says to save it under or to edit.
BLOCK = re.compile(r"(?:`(\w+\.py)`:\n\n)?^```(\w+)\n(.*?)^```", re.S | re.M)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.version_independent,
    pytest.mark.skipif(
        versions.series(compat.EXECUTORCH_VERSION) < (1, 6),
        reason="the tutorial needs the C++ libraries in the ExecuTorch 1.6 wheel",
    ),
    pytest.mark.skipif(
        not (shutil.which("cmake") and shutil.which("c++")), reason="CMake or C++ is not installed"
    ),
]


def run(command, capfd):
    """Python's commands run in this process, since each new one would import torch again."""
    program, *arguments = shlex.split(command)
    capfd.readouterr()
    if program == "cd":
        os.chdir(*arguments)
        sys.path.insert(0, os.getcwd())
    elif program == "unclone":
        assert main(arguments) == 0, capfd.readouterr().err
    elif program == "python":
        runpy.run_path(*arguments)
    elif program == "pytest":
        (test,) = [f for name, f in runpy.run_path(*arguments).items() if name.startswith("test_")]
        test()
    else:
        assert subprocess.run([program, *arguments]).returncode == 0, capfd.readouterr()
    return capfd.readouterr().out


def pattern(shown):
    """The tutorial's output, where `...` is any lines and figures may differ."""
    pieces = [re.escape("".join(piece.split())) for piece in re.split(r"(?m)^\.\.\.$", shown)]
    any_figures = re.sub(r"(?:\d|\\\.)*\d", r"[\\d.]+", ".*".join(pieces))
    return re.sub("─+", "─+", any_figures)


def edit(path, diff):
    lines, text = diff.splitlines(), path.read_text()
    for old, new in zip(lines[::2], lines[1::2], strict=True):
        assert text.count(old[1:]) == 1
        text = text.replace(old[1:], new[1:])
    path.write_text(text)


def numbers(printed):
    return torch.tensor([float(word) for word in printed.split(":")[-1].split()])


class Other(torch.nn.Module):
    """A reader's own model: integer and channels-last inputs, a quantize kernel, two outputs."""

    def __init__(self):
        super().__init__()
        self.embed, self.convolve = torch.nn.Embedding(9, 2), torch.nn.Conv2d(3, 2, 3)

    def forward(self, tokens, image):
        quantize = torch.ops.quantized_decomposed.quantize_per_tensor
        steps = quantize(self.embed(tokens), 0.1, 0, -64, 63, torch.int32)
        return steps.long(), self.convolve(image).flatten()


def test_the_tutorial(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setenv("VIRTUAL_ENV", sys.prefix)
    Path("docs").symlink_to(DOCS)
    printed = {}
    for name, kind, text in BLOCK.findall((DOCS / "tutorial.md").read_text()):
        if kind == "python":
            Path(name).write_text(text)
        elif kind == "diff":
            edit(Path(name), text)
        else:
            for step in re.split(r"(?m)^\$ ", text)[1:]:
                command, _, shown = step.partition("\n")
                out = printed[command.split()[0]] = run(command, capfd)
                assert re.fullmatch(pattern(shown), "".join(out.split())), f"{command}\n{out}"
    del sys.modules["spotter"]
    in_cpp, in_pytorch = numbers(printed["build/run"]), numbers(printed["python"])
    torch.testing.assert_close(in_cpp, in_pytorch, atol=2e-4, rtol=0)

    import executorch.kernels.quantized  # noqa: F401

    model = Other().eval()
    inputs = torch.tensor([1, 7]), torch.randn(1, 3, 4, 4).to(memory_format=torch.channels_last)
    Path("own.pte").write_bytes(lower(torch.export.export(model, inputs)).buffer)
    inputs[0].numpy().tofile("tokens.bin")
    inputs[1].permute(0, 2, 3, 1).numpy().tofile("image.bin")
    lines = run("build/run own.pte tokens.bin image.bin", capfd).splitlines()
    for line, expected in zip(lines, model(*inputs), strict=True):
        torch.testing.assert_close(numbers(line), expected.flatten().float(), atol=2e-4, rtol=0)
    with pytest.raises(AssertionError, match=r"sound\.bin must hold 16 bytes"):
        run("build/run own.pte sound.bin", capfd)
