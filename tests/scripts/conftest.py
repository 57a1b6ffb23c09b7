import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import pytest

from unclone.scripts.cli import main

MODELS = """\
import torch
from torch import nn


def wrap(forward, *inputs):
    module = type("Model", (nn.Module,), {"forward": forward})()
    module.register_buffer("total", torch.ones(4))
    return module.eval(), inputs or (torch.arange(4.0),)


def small():
    def forward(self, x):
        self.total.add_(x.clone())
        return self.total.sin(), x.clone()  # <b>kept</b> & [bold]shown

    return wrap(forward)


def dynamic():
    return *wrap(lambda self, x: x.clone() * 2), ({0: torch.export.Dim("n", max=9)},)


def keywords():
    return wrap(lambda self, x, y: x - y)[0], {"y": torch.ones(3), "x": torch.rand(3)}


def programs():
    return {name: torch.export.export(*dynamic()[:2]) for name in ("first", "second")}


def summed():
    return wrap(lambda self, x: x.sum())


def twice():
    def forward(self, x):
        y = x + x
        return y, y.clone()

    return wrap(forward)


def hidden_state():
    def forward(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        return x * self.calls

    return wrap(forward)


def shared():
    module = wrap(lambda self, x: self.total.add_(x) * 2)[0]
    return {name: torch.export.export(module, (torch.ones(4),)) for name in ("first", "second")}


def cache():
    module, inputs = wrap(lambda self, x: self.cache.add_(x).sum())
    module.register_buffer("cache", torch.zeros(2048, 4))
    return module, inputs


def resized():
    def forward(self, x):
        return nn.functional.interpolate(x.sin(), scale_factor=0.5, mode="bilinear")

    return wrap(forward, torch.rand(1, 2, 5, 5))


def wide():
    layers = nn.Sequential(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 1, 3))
    return layers.eval(), (torch.rand(1, 1, 40, 16),)


def no_kernel():
    return wrap(lambda self, x: x.view(torch.int32) + 1)


def branches_on_data():
    return wrap(lambda self, x: x if x.sum() > 0 else -x)


def raises():
    raise ValueError("no [red]weights\\x1b[2J here")


def only_module():
    return nn.ReLU()


def noisy():
    import logging, os, warnings

    print("noise")
    os.write(2, b"noise")
    logging.error("noise")
    warnings.warn("noise")
    return small()
"""


@dataclass
class Result:
    status: int
    out: str
    err: str


class Command:
    """Runs `unclone` in a folder that holds models.py."""

    def __init__(self, capfd):
        self._capfd = capfd

    def __call__(self, *arguments):
        # It lowers faster, and few of these tests are about the backend.
        if arguments[0] in ("lower", "explain") and "--backend" not in arguments:
            arguments += ("--backend", "portable")
        self._capfd.readouterr()
        try:
            # As in a real process, where these streams are descriptors 1 and 2.
            with redirect_stdout(sys.__stdout__), redirect_stderr(sys.__stderr__):
                status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        sys.__stdout__.flush()
        return Result(status, *self._capfd.readouterr())

    def succeeds(self, *arguments):
        result = self(*arguments)
        assert (result.status, result.err) == (0, ""), result.err
        return result.out

    def fails(self, *arguments):
        """The message, once it is known that no file was made or changed."""
        Path("out.pte").write_bytes(b"earlier")
        before = self._files()
        result = self(*arguments)
        assert result.status != 0 and result.out == ""
        assert "Traceback" not in result.err
        assert self._files() == before
        return result.err

    def _files(self):
        return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.fixture(autouse=True)
def unclone(request, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("models.py").write_text(MODELS)
    command = Command(capfd)
    # Tests in `parameterized` tables cannot take fixtures as arguments.
    if request.instance is not None:
        request.instance.unclone = command
    return command
