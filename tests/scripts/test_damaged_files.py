"""Whatever bytes of a file are damaged, a command gives its result or one sentence of ours."""

import functools
import io
import random
import re
import subprocess
from pathlib import Path
from unittest import mock

import checker_cases
import pytest
import torch
import torch.nn.functional as F
from harness import calls, export, module
from parameterized import parameterized
from torch import nn

from unclone.backends import UncloneError, lower, pte
from unclone.backends.profiling import measure
from unclone.backends.pte.stats import inspect_pte
from unclone.scripts.models.sources import parse_source

pytestmark = pytest.mark.version_independent


def forward(self, x):
    self.total.add_(1)
    joined = torch.cat([self.conv(F.pad(x, (1, 1, 1, 1))), x], 1)
    return joined.permute(0, 1, 3, 2).flatten(2)[:, :2].cumsum(1), self.total * 2


@functools.cache
def program():
    torch.manual_seed(0)
    model = module(forward, conv=nn.Conv2d(2, 2, 3), total=torch.ones(3))
    return export(model, calls((1, 2, 4, 4))[0])


@functools.cache
def delegated():
    return lower(program(), constant_methods={"sizes": [1, 2], "mean": torch.ones(2)}).buffer


def damaged(buffer, count, span=None):
    """Copies with one or two bytes changed, near those that are not mere padding."""
    rng = random.Random(0)
    places = [place for place in span or range(len(buffer) - 3) if buffer[place]]
    for _ in range(count):
        copy = bytearray(buffer)
        for place in rng.sample(places, rng.choice((1, 2))):
            place += rng.choice((0, 0, 0, 1, 3))
            old = copy[place]
            copy[place] = rng.choice((0, 0, 1, 127, 255, old + 1, old - 1, old ^ 4)) % 256
        yield bytes(copy)


class TestDamagedFiles:
    @parameterized.expand(["inspect", "inspect --json", "check", "profile"])
    def test_a_pte(self, command):
        statuses = set()
        # The runtime would allocate whatever a damaged file asks for, so it is not started.
        failed = subprocess.CompletedProcess([], 1, "", "")
        for buffer in (delegated(), checker_cases.scanning.plan().buffer()):
            for content in damaged(buffer, 40):
                Path("model.pte").write_bytes(content)
                with mock.patch.object(measure.subprocess, "run", return_value=failed):
                    result = self.unclone(*command.split(), "model.pte")
                assert not re.search(r"\w(Error|Iteration)\b|--verbose", result.err), result.err
                statuses.add("Cannot read model.pte" in result.err)
        assert statuses == {False, True}

    def test_a_pt2(self):
        saved, refused = io.BytesIO(), 0
        torch.export.save(program(), saved)
        directory = range(saved.getvalue().rindex(b"PK\x03\x04"), saved.tell() - 3)
        for span in (None, directory):
            for content in damaged(saved.getvalue(), 300, span):
                Path("model.pt2").write_bytes(content)
                try:
                    parse_source("model.pt2")
                except UncloneError:
                    refused += 1
        assert refused > 300


def test_the_graph_inside_a_delegate():
    blob = bytes(pte.read_program(delegated()).methods["forward"].delegates[0].blob)
    start, causes = delegated().index(blob), set()
    for content in damaged(delegated(), 600, range(start, start + len(blob))):
        try:
            inspect_pte(content)
        except pte.InvalidProgram as error:
            causes.add(type(error.__cause__))
    assert {KeyError, ValueError} <= causes
