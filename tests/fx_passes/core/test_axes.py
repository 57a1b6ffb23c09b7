"""A slice of a result equals the operator on the slices of the operands that feed it."""

import pytest
import torch
import torch.nn.functional as F
from harness import calls
from parameterized import parameterized
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from unclone.fx_passes.core import axes, ops

pytestmark = pytest.mark.version_independent

aten, X = torch.ops.aten, (3, 4, 5)


def batch_norm(x, mean, spread):
    return aten._native_batch_norm_legit_no_training(x, None, None, mean, spread.abs(), 0.1, 1e-5)


# kind, function, the shapes of its inputs, the axes of the result that are fed
CASES = [
    ("add", torch.add, [X, (4, 1)], [0, 1, 2]),
    ("silu", F.silu, [X], [0, 1, 2]),
    ("_to_copy", torch.Tensor.double, [X], [0, 1, 2]),
    ("_softmax", lambda x: x.softmax(-2), [X], [0, 2]),
    ("cumsum", lambda x: x.cumsum(0), [X], [1, 2]),
    ("slice", lambda x: aten.slice(x, -1, 1, 4), [X], [0, 1]),
    ("split", lambda x: x.split(2, 1), [X], [0, 2]),
    ("cat", lambda x, y: torch.cat([x, y], 1), [X, (3, 2, 5)], [0, 2]),
    ("cat", lambda x, y: aten.cat([x, y], 1), [X, (0,)], []),
    ("index_select", lambda x: x.index_select(1, torch.tensor([3, 0, 1, 2])), [X], [0, 2]),
    ("select", lambda x: x.select(-2, 1), [X], [0, 1]),
    ("permute", lambda x: x.permute(2, 0, 1), [X], [0, 1, 2]),
    ("view", lambda x: x.view(3, 2, 2, -1), [X], [0, 3]),
    ("view", lambda x: x.view(5, 4, 3), [X], []),
    ("unsqueeze", lambda x: x.unsqueeze(1), [X], [0, 2, 3]),
    ("expand", lambda x: x.expand(2, -1, 4, -1), [(3, 1, 5)], [1, 3]),
    ("sum", lambda x: x.sum((0, -1), keepdim=True), [X], [1]),
    ("var", lambda x: x.var(1), [X], [0, 1]),
    ("argmax", lambda x: x.argmax(0), [X], [0, 1]),
    ("argmin", lambda x: x.argmin(keepdim=True), [X], []),
    ("mm", torch.mm, [(3, 3), (3, 3)], [0]),
    ("bmm", torch.bmm, [X, (3, 5, 4)], [0, 1]),
    ("addmm", torch.addmm, [(3, 5), (3, 4), (4, 5)], [0]),
    ("addmm", torch.addmm, [(5,), (3, 4), (4, 5)], [0]),
    ("native_layer_norm", lambda x: F.layer_norm(x, (4, 5)), [X], [0]),
    ("_native_batch_norm_legit_no_training", batch_norm, [X, (4,), (4,)], [0, 1, 2]),
    ("_adaptive_avg_pool2d", lambda x: F.adaptive_avg_pool2d(x, 3), [(2, *X)], [0, 1]),
    ("embedding", lambda i, table: F.embedding((i > 0).long(), table), [(3, 4), (2, 5)], [0, 1]),
    ("flip", lambda x: x.flip(0), [X], []),
]


@parameterized.expand(CASES)
def test_the_feeding_axes(kind, function, shapes, fed):
    (inputs,) = calls(*shapes, count=1)
    traced = make_fx(lambda *given: function(*given))(*inputs)
    run = torch.fx.Interpreter(traced, garbage_collect_values=False)
    run.run(*inputs)
    (node,) = (node for node in traced.graph.nodes if ops.kind(node) == kind)
    whole = pytree.tree_leaves(run.env[node])[0]
    assert [axis for axis in range(whole.dim()) if axes.feeding(node, axis)] == fed
    for axis in fed:
        given = pytree.tree_map_only(torch.fx.Node, run.env.get, ops.arguments(node))
        for feed in axes.feeding(node, axis):
            part = run.env[feed.operand].narrow(feed.axis, 1, 1).contiguous()
            if feed.item is not None:
                listed = given[feed.argument]
                part = [*listed[: feed.item], part, *listed[feed.item + 1 :]]
            given[feed.argument] = part
        wanted = whole.narrow(axis, 1, 1)
        given |= {"size": wanted.shape} if "size" in given else {}
        torch.testing.assert_close(pytree.tree_leaves(node.target(**given))[0], wanted)
