import json
import re
from importlib import resources
from pathlib import Path

import pytest
import torch
import yaml

from unclone.backends import lower
from unclone.backends.pte.stats import Stats, inspect_pte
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


class Mixed(torch.nn.Module):
    def forward(self, x):
        quantized = torch.ops.quantized_decomposed.quantize_per_tensor
        integers = quantized(x.cumsum(0), 0.1, 0, -64, 63, torch.int32)
        return (
            integers,
            torch.fft.irfft(torch.fft.rfft(x.sigmoid())),
            x.flip(0).view(x.shape[0], 2, 2),
        )


def test_the_kernels_to_link_are_those_that_executorch_would_select(unclone):
    import executorch.kernels.quantized  # noqa: F401
    from executorch.codegen.tools import gen_oplist

    sizes = ({0: torch.export.Dim("rows", max=8)},)
    program = torch.export.export(Mixed(), (torch.ones(3, 4),), dynamic_shapes=sizes)
    Path("a.pte").write_bytes(lower(program).buffer)
    out = unclone.succeeds("inspect", "a.pte")
    listed = dict(re.findall(r"^  (\w+) kernels: (\S+)$", out, re.M))
    assert listed.keys() == {"portable", "optimized", "quantized"} and "\n  XnnpackBackend\n" in out
    stats = json.loads(unclone.succeeds("inspect", "a.pte", "--json"))
    assert stats["kernels"] == {library: ops.split(",") for library, ops in listed.items()}
    assert stats["backends"] == ["XnnpackBackend"]

    def selected(**source):
        gen_oplist.gen_oplist(Path("selected.yaml"), **source)
        return set(yaml.safe_load(Path("selected.yaml").read_text())["operators"])

    kernels = resources.files("executorch") / "kernels"
    portable = selected(ops_schema_yaml_path=str(kernels / "portable/functions.yaml"))
    assert selected(root_ops=listed["portable"]) <= portable
    assert listed["optimized"] == "aten::_fft_c2r.out,aten::_fft_r2c.out"
    assert "aten::_fft_c2r.out" not in portable
    assert listed["quantized"] == "quantized_decomposed::quantize_per_tensor.out"
    left_out = selected(model_file_path="a.pte") - selected(root_ops=",".join(listed.values()))
    on_numbers = {"executorch_prim::eq.Scalar", "executorch_prim::sym_ite.Scalar"}
    assert left_out == {"executorch_prim::et_view.default", "aten::sym_size.int", *on_numbers}


def test_stats_stored_without_the_kernels_still_open():
    write_stock("a.pte", lambda self, x: x.sin())
    stored = vars(inspect_pte(Path("a.pte").read_bytes()))
    assert stored.pop("kernels") == {"portable": ["aten::sin.out"]} and not stored.pop("backends")
    assert Stats(**stored).kernels == {}


def test_check_fails_on_stocks_overlapping_branches(unclone):
    def forward(self, x):
        first = torch.cond(x.sum() > 0, lambda t: t.sin(), lambda t: t.cos(), (x,))
        second = torch.cond(x.sum() > 0, lambda t: t * 4, lambda t: t - 4, (x,))
        return first - second

    write_stock("cond.pte", forward)
    result = unclone("check", "cond.pte")
    assert result.status == 1 and "forward" in result.out and "may be wrong" in result.out
