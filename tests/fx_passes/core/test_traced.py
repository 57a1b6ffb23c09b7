"""A builder adds the nodes of a plain function."""

import pytest
import torch
from harness import assert_file_matches, calls, export, kinds, pure, through_edge
from parameterized import parameterized
from torch.export import Dim

from unclone.backends.stock import lower_stock
from unclone.fx_passes.core import ops, origin
from unclone.fx_passes.core.rule import Dialect, rule
from unclone.fx_passes.passes import CopyPass

pytestmark = pytest.mark.version_independent

ALL_CALLS = [calls((2, rows, 4))[0] for rows in (3, 7, 2)]
DYNAMIC = [{1: Dim("rows", min=2, max=8)}]


def in_place_of_sin(function):
    @rule(Dialect.ANY, exact=False)
    def rewrite(rewriter):
        for node in rewriter.calls("sin"):
            new = rewriter.before(node).trace(function, ops.first(node))
            assert rewriter.replace(node, new, "rewritten", "a test")

    return type("Pass", (CopyPass,), {"rules": (rewrite,)})()


def traced(function):
    program = export(pure(torch.sin), ALL_CALLS[0], DYNAMIC)
    return in_place_of_sin(function)(program).exported_program


def of_every_kind(x):
    swapped = torch.cat([-x[..., 2:], x.narrow(-1, 0, 2)], -1)
    mixed = x * torch.arange(4.0) + (1 - swapped) / 2 + x.new_full([], 0.5)
    weights = (mixed @ x.mT).softmax(-1)
    steps = (x.clamp(max=1) * 3).to(torch.int64) // 2
    highest = x.max(2, keepdim=True)[0] + x.amax(-1, keepdim=True)
    rows = (
        (weights @ x).reshape(2, -1, 2, 2)[:, :, ::2].expand(*x.size()[:2], 2, 2).reshape(x.shape)
    )
    return rows.where(x > highest / 4, steps.to(x.dtype)) + x.sum(2)[..., None]


def test_in_aten_it_computes_what_the_function_does():
    program = traced(of_every_kind)
    assert_file_matches(
        lower_stock(program, backend="portable").buffer, pure(of_every_kind), ALL_CALLS
    )
    added = [node for node in program.graph.nodes if node.op == "call_function"]
    assert {origin.of(node).node for node in added} == {"sin"}


def test_in_edge_it_gives_the_operators_that_the_function_names():
    def sine(x):
        turned = (x.mT.to(torch.float64) - torch.tensor(torch.pi / 2)).cos()
        return turned.to(x.dtype).mT[..., :4]

    found = through_edge(pure(torch.sin), ALL_CALLS, in_place_of_sin(sine), dynamic=DYNAMIC)
    assert found == {"permute": 2, "_to_copy": 2, "sub": 1, "cos": 1, "slice": 1}


def test_what_changes_nothing_adds_no_node():
    def idle(x):
        return x.reshape(x.shape).permute(0, 1, 2).to(x.dtype).contiguous()[:, ..., 0:].cos()

    assert kinds(traced(idle)) == {"cos": 1}


@parameterized.expand(
    [
        ("values", lambda x: x if x.any() else -x, TypeError, "a tensor's values"),
        ("size", lambda x: -x if x.shape[1] < 5 else x, AssertionError, "a dynamic size"),
        ("no operator", lambda x: x.tolist(), AttributeError, "tolist"),
    ]
)
def test_what_no_graph_can_say_is_an_error(_, function, error, message):
    with pytest.raises(error, match=message):
        traced(function)
