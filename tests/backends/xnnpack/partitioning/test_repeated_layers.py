"""The short cuts that make a stack of equal layers quick to lower must not change its file."""

from unittest import mock

import pytest
import torch
from every_form import with_xnnpack
from harness import calls, checked, export, in_four_bits, module, xnnpack_nodes
from parameterized import parameterized
from torch import nn
from torch.export import Dim

from unclone.backends import lower
from unclone.backends.pte import read_program
from unclone.backends.pte.delegate_blobs import xnnpack_graph
from unclone.backends.xnnpack.partitioning import held_linears
from unclone.fx_passes.core import compat

pytestmark = pytest.mark.slow


def stack(m, x):
    for layer in m.layers:
        x = layer(x).cumsum(1)
    return x


def graphs(lowered):
    """Each delegate's graph, which names its weights by their digests."""
    found = [
        xnnpack_graph(d.blob) for d in read_program(lowered.buffer).methods["forward"].delegates
    ]
    for node in (node for graph in found for node in graph["xnodes"]):
        del node["debug_handle"]
    return found


def test_equal_layers_are_passed_once_and_keep_their_own_weights():
    model = module(stack, layers=nn.ModuleList(nn.Linear(32, 32) for _ in range(2)))
    in_four_bits(model)
    program = export(model, calls((1, 3, 32))[0])
    with mock.patch.object(compat, "run_xnnpack_passes", wraps=compat.run_xnnpack_passes) as passes:
        quick = lower(program)
    with (
        with_xnnpack(hasten=lambda partitioner: partitioner),
        mock.patch.object(held_linears, "_members", lambda _: []),
    ):
        plain = lower(program)
    assert passes.call_count == 1
    assert graphs(quick) == graphs(plain) and graphs(quick)[0] != graphs(quick)[1]


def rotated(m, x):
    heads = x.sin().view(-1, 2, 4)
    return torch.cat([-heads[..., 2:], heads[..., :2]], -1)


def leading_rows(m, x):
    count = (x[0] > 0).sum().item() + 1
    torch._check(count >= 1)
    torch._check(count <= 9)
    return (m.rows[:count] * x[0]).softmax(-1).sum(0)


@parameterized.expand(
    [
        (rotated, ["Sin", "StaticReshape", "StaticSlice", "StaticSlice", "Negate", "Concatenate2"]),
        (leading_rows, ["Multiply", "Softmax"]),
    ]
)
def test_dynamic_sizes_stay_in_one_delegate(forward, nodes):
    all_calls = [calls((rows, 8), count=rows)[-1] for rows in (3, 1, 7, 2)]
    model = module(forward, rows=torch.randn(9, 8))
    lowered = checked(model, all_calls, [{0: Dim("rows", min=1, max=7)}])
    assert [sorted(found) for found in xnnpack_nodes(lowered)] == [sorted(f"XNN{n}" for n in nodes)]
