import pytest
import torch
from harness import CL, calls, export, kinds, pure
from parameterized import parameterized
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from unclone.fx_passes.core import shapes
from unclone.fx_passes.core.builder import aten
from unclone.fx_passes.core.rule import Dialect, rule
from unclone.fx_passes.passes import CopyPass


@parameterized.expand(
    [
        ("equal", lambda build, x: build(aten.abs.default, x), None),
        ("shape", lambda build, x: build(aten.slice.Tensor, x, 0, 0, 1), "shape"),
        ("dtype", lambda build, x: build.cast(x, torch.float64), "dtype"),
        ("layout", lambda build, x: build(aten.clone.default, x, memory_format=CL), "layout"),
    ]
)
def test_a_replacement_is_held_to_what_it_replaces(_, make, refusal):
    def rewrite(rewriter):
        for node in rewriter.calls("relu"):
            rewriter.replace(node, make(rewriter.before(node), node.args[0]), "rewritten", "a test")

    one = type("Pass", (CopyPass,), {"rules": (rule(Dialect.ANY, exact=True)(rewrite),)})()
    result = one(export(pure(lambda x: x.relu() + x), calls((2, 3, 4, 5))[0])).exported_program
    (decision,) = one.record
    if refusal:
        assert decision.action == "kept" and refusal in decision.reason
    assert set(kinds(result)) == {"relu" if refusal else "abs", "add"}


@pytest.fixture
def sizes():
    environment = ShapeEnv()
    with FakeTensorMode(shape_env=environment):
        made = [environment.create_unbacked_symint() for _ in range(2)]
        for size in made:
            torch._check(size >= 0)
        yield made


def test_different_size_symbols_are_not_taken_for_equal(sizes):
    n, m = sizes
    assert not shapes.is_contiguous(torch.empty_strided((3, m), (n, 1)))
    assert shapes.is_contiguous(torch.empty(3, m, n))
    assert shapes.dim_order(torch.empty(3, m, n).permute(2, 0, 1)) == [1, 2, 0]
