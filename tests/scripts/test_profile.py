"""`unclone profile`, and what `inspect` says of methods and of a file's size."""

import json
from pathlib import Path

import pytest
import torch
from harness import export, module
from torch import nn

from unclone.backends import lower
from unclone.backends.stock import lower_stock

pytestmark = pytest.mark.version_independent

MODEL = """\
import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Conv2d(16, 64, 3)

    def forward(self, x, order):
        y = self.layer(x)
        y = y.erf()
        return y.index_select(1, order)


def build():
    return Model().eval(), (torch.randn(1, 16, 128, 128), torch.tensor([2, 0]))
"""


def _write_lookup():
    model = module(lambda self, at: self.table[at].sin().t(), table=torch.randn(1024, 1024))
    Path("[b]a.pte").write_bytes(lower_stock(export(model, (torch.arange(8),))).buffer)


def test_a_models_profile_has_source_lines_reasons_and_memory(unclone):
    Path("net.py").write_text(MODEL)
    found = json.loads(unclone.succeeds("profile", "net.py:build", "--json", "--html", "a.html"))
    (method,), memory = found["methods"], found["memory"]
    seen = {
        (
            o["op"].split(" (")[0],
            o["kind"],
            (o["source"] or "").rpartition("/")[2],
            o["why_portable"],
        )
        for o in method["operators"]
    }
    assert {
        ("Convolution", "arithmetic", "net.py:10", None),
        ("Transpose", "data movement", "net.py:10", None),
        ("aten::erf.out", "arithmetic", "net.py:11", "XNNPACK has no such operator"),
        ("aten::index_select.out", "data movement", "net.py:12", "XNNPACK has no such operator"),
    } <= seen
    assert memory.pop("peak") == sum(memory.values())
    # The convolution's result in NHWC.
    assert memory["delegates"] >= 64 * 126 * 126 * 4
    page = Path("a.html").read_text()
    assert "<h2>Profile</h2>" in page and "net.py:11" in page and "Peak memory" in page


def test_any_file_is_profiled_with_made_up_inputs(unclone):
    _write_lookup()
    out = unclone.succeeds("profile", "[b]a.pte", "--html", "a.html")
    assert "Sine (NC)" in out and "aten::index.Tensor_out" in out and "Weights, as loaded" in out
    assert "<h1>[b]a.pte</h1>" in Path("a.html").read_text()


def test_inputs_that_the_program_rejects_are_an_error(unclone):
    _write_lookup()
    torch.save((torch.full([8], 5000),), "inputs.pt")
    message = unclone.fails("profile", "[b]a.pte", "--inputs", "inputs.pt", "--html", "a.html")
    assert "does not run" in message and "5000" in message


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--exact"], "--exact applies to a MODEL"),
        (["--method", "other"], "It has forward"),
        (["--inputs", "models.py"], "saved with torch.save"),
        (["--inputs", "two.pt"], "a tuple of 1"),
        (["--data", "none.ptd"], "does not exist"),
        (["--html", "[b]a.pte"], "the model itself"),
    ],
)
def test_bad_arguments(unclone, arguments, cause):
    _write_lookup()
    torch.save((torch.ones(1), torch.ones(1)), "two.pt")
    assert cause in unclone.fails("profile", "[b]a.pte", *arguments)


@pytest.mark.parametrize(("lowering", "duplicates"), [(lower_stock, 1), (lower, 0)])
def test_inspect_shows_signatures_constants_and_duplicates(unclone, lowering, duplicates):
    def forward(self, tokens):
        return nn.functional.linear(self.words(tokens), self.words.weight)

    dynamic = [{0: torch.export.Dim("n", max=9)}]
    program = export(module(forward, words=nn.Embedding(64, 32)), (torch.arange(3),), dynamic)
    constants = {"get_length": 9, "get_ends": [1, 2], "get_table": torch.eye(2)}
    buffer = lowering(program, constant_methods=constants).buffer
    Path("a.pte").write_bytes(buffer)
    out = unclone.succeeds("inspect", "a.pte")
    assert "input 0: int64[9], at most" in out and "output 0: float32[9,64], at most" in out
    lines = {" ".join(line.split()) for line in out.splitlines()}
    assert {"get_length 9", "get_ends 1, 2", "get_table [[1.0, 0.0], [0.0, 1.0]]"} <= lines
    assert out.count("duplicate of float32[64, 32]") == duplicates
    parts = json.loads(unclone.succeeds("inspect", "a.pte", "--json"))["contents"]["parts"]
    assert sum(parts.values()) == len(buffer) and min(parts.values()) > 0
    assert parts.get("weights of delegates", 0) == duplicates * 64 * 32 * 4


def test_copies_inside_delegates_are_counted_listed_and_budgeted(unclone):
    Path("net.py").write_text(MODEL)
    arguments = ("net.py:build", "--backend", "xnnpack", "--no-verify", "-o", "out.pte")
    unclone.succeeds("lower", *arguments, "--report", "a.json")
    report = json.loads(Path("a.json").read_text())
    moved = 4 * (16 * 128 * 128 + 64 * 126 * 126)
    assert (report["stats"]["delegate_copies"], report["stats"]["delegate_bytes_copied"]) == (
        2,
        moved,
    )
    assert sum(d["bytes"] for d in report["decisions"] if "(inside" in d["reason"]) == moved
    message = unclone.fails("lower", *arguments, "--max-delegate-copied-bytes", moved - 1)
    assert "bytes copied in delegates" in message and "net.py:10" in message


def test_explain_gives_the_reason_that_the_profile_gives(unclone):
    Path("net.py").write_text(MODEL)
    out = unclone.succeeds("explain", "net.py:build", "--backend", "xnnpack")
    _, _, erf = out.partition("Not optimized:  aten.erf")
    assert "net.py:11" in erf and "XNNPACK has no such operator" in erf
