"""One run as a user makes it. Starting a process is slow, so it is asked several things."""

import dataclasses
import os
import subprocess
import sys

import pytest
import torch

from unclone.backends.runtime.runner import Runner

pty = pytest.importorskip("pty")
outputs = pytest.importorskip("transformers.modeling_outputs")
pytestmark = [pytest.mark.slow, pytest.mark.version_independent]


@dataclasses.dataclass
class Private:
    doubled: torch.Tensor


class Model(torch.nn.Module):
    def forward(self, x):
        return outputs.BaseModelOutput(last_hidden_state=x + 1), Private(x * 2)


@pytest.mark.long
def test_pt2_with_output_classes_on_a_terminal():
    torch.export.register_dataclass(Private, serialized_type_name="not_installed.Private")
    torch.export.save(torch.export.export(Model(), (torch.ones(2),)), "model.pt2")
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as reader, open(terminal, "wb") as stderr:
        done = subprocess.run(
            [sys.executable, "-m", "unclone.scripts", "lower", "model.pt2", "-o", "out.pte"],
            stdout=subprocess.PIPE,
            stderr=stderr,
            env={**os.environ, "TERM": "xterm"},
        )
        os.set_blocking(screen, False)
        shown = (reader.read(1 << 16) or b"").decode()

    assert done.returncode == 0, shown
    assert [y.tolist() for y in Runner("out.pte")(torch.zeros(2))] == [[1, 1], [0, 0]]
    # Each step overwrites the one before, the last is erased, and no library adds a line.
    assert "Verifying" in shown and "\n" not in shown and shown.endswith("\r\x1b[K")
    assert b"\x1b" not in done.stdout
