import json
from pathlib import Path

import pytest
import torch

from unclone.backends.stock import lower_stock

pytestmark = pytest.mark.version_independent


def write_stock(name, forward):
    module = type("Model", (torch.nn.Module,), {"forward": forward})()
    program = torch.export.export(module, (torch.ones(16, 16),))
    Path(name).write_bytes(lower_stock(program, backend="portable").buffer)


def test_a_sound_stock_file(unclone):
    write_stock("[red]a.pte", lambda self, x: x.sin().t() + x)
    out = unclone.succeeds("inspect", "[red]a.pte")
    assert "[red]a.pte" in out and "aten::permute_copy.out" in out
    assert "float32[16,16]" in unclone.succeeds("inspect", "[red]a.pte", "--instructions")
    stats = json.loads(unclone.succeeds("inspect", "[red]a.pte", "--json"))
    assert (stats["instructions"], stats["bytes_copied"]) == (3, 1024)
    assert "no problems" in unclone.succeeds("check", "[red]a.pte")


def test_check_fails_on_stocks_overlapping_branches(unclone):
    def forward(self, x):
        first = torch.cond(x.sum() > 0, lambda t: t.sin(), lambda t: t.cos(), (x,))
        second = torch.cond(x.sum() > 0, lambda t: t * 4, lambda t: t - 4, (x,))
        return first - second

    write_stock("cond.pte", forward)
    result = unclone("check", "cond.pte")
    assert result.status == 1 and "forward" in result.out and "may be wrong" in result.out
