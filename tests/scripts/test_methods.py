"""What `lower` says of each method's inputs and outputs."""

from pathlib import Path

import torch
from parameterized import parameterized

from unclone.backends import Runner

MODELS = """\
from models import torch, wrap


def named():
    def forward(self, x, times):
        x.mul_(times)
        return {"sum": x.sum(1), "rows": x + 1}

    rows = torch.export.Dim("rows", min=4, max=9)
    return *wrap(forward, torch.ones(5, 2), 3), ({0: rows}, None)


def without_a_maximum():
    return *wrap(lambda self, x: x * 2, torch.ones(6)), ({0: torch.export.Dim("n")},)
"""


class TestMethods:
    @parameterized.expand(
        [
            (
                "more.py:named",
                "input x float32[4 to 9, 2]",
                "input times always 3",
                "output sum float32[up to 9]",
                "output rows float32[up to 9, 2]",
            ),
            ("more.py:without_a_maximum", "input x float32[up to 6]", "output 0 float32[up to 6]"),
            (
                "models.py:cache --caller_cache",
                "input x float32[4]",
                "input (cache) 1 tensor that the caller keeps",
                "output 0 float32[]",
            ),
        ]
    )
    def test_they_come_first_with_their_limits(self, model, *expected):
        Path("more.py").write_text(MODELS)
        shown = self.unclone("lower", *model.split(), "-o", "out.pte").out.partition("\n\n")[0]
        lines = [" ".join(line.split()) for line in shown.splitlines()]
        assert lines == ["Method forward", *expected]

    def test_inputs_that_were_keywords_stay_so(self):
        self.unclone.succeeds("lower", "models.py:keywords", "-o", "out.pte")
        assert Runner("out.pte")(x=torch.ones(3), y=torch.zeros(3)).tolist() == [1, 1, 1]
