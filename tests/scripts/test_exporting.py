"""What the command's export lets through, and what it says when it fails."""

import pytest
import torch
import torch.nn.functional as F
from harness import assert_matches_everywhere, calls, module
from parameterized import parameterized
from torch.export import Dim

from unclone.backends import UncloneError, lower
from unclone.fx_passes.core import origin
from unclone.scripts.exporting import export

LENGTH = ({0: Dim("t", max=40)},)


def _branch(self, x):
    return x if x.sum() > 0 else -x


def _test_for_none(self, x):
    return x if x[x > 0].numel() == 0 else -x


def _count_as_an_integer(self, x):
    return sum(x[at] for at in range(len(x[x > 0])))


def _in_a_library(self, x):
    return pytest.importorskip("torchvision").ops.masks_to_boxes(x[x > 0][:, None, None])


def _in_an_operator(self, x):
    return x[x > 0].roll(1)


def _short_and_long(self, x):
    return x * 2 if x.shape[0] > 4 else x


def _most_of_it(self, x):
    return x * 2 if x.shape[0] * 3 >= 8 else x


def _fixed(self, x):
    return x * int(x.shape[0])


def _wrong_shape(self, x):
    return x.view(2, 2, 2, 2)


@parameterized.expand(
    [
        (_branch, None, "branches on a value.*torch.cond"),
        (_test_for_none, None, "empty selection"),
        (_count_as_an_integer, None, r"plain Python number.*x.shape\[0\]"),
        (_in_a_library, None, r"in torchvision/ops/boxes.py:\d+ .*depends on data"),
        (_short_and_long, LENGTH, "where t is 2 than for the example.*Narrow that Dim"),
        (_most_of_it, LENGTH, "where t is 2"),
        (_fixed, LENGTH, "where t is 2"),
        (_fixed, ({0: Dim.DYNAMIC},), "only for the example's dynamic size of 6"),
        (_in_an_operator, None, "PyTorch's operator there.*torch._check"),
        (_wrong_shape, None, "invalid for input.*example inputs"),
    ]
)
def test_a_failure_has_the_line_the_cause_and_a_remedy(forward, dynamic, message):
    with pytest.raises(UncloneError, match=message) as failure:
        export(module(forward), calls((6,))[0], None, dynamic)
    assert f"test_exporting.py:{forward.__code__.co_firstlineno + 1} (`return " in str(
        failure.value
    )


def test_an_assumption_that_export_cannot_prove_is_let_through_if_it_always_holds():
    def forward(self, x):
        return x * 2 if x.shape[0] ** 2 % 4 < 2 else x

    model, all_calls = module(forward), [calls((length,))[0] for length in (6, 4, 40)]
    sizes = ({0: Dim("t", min=4, max=40)},)
    with pytest.raises(Exception, match="Constraints violated"):
        torch.export.export(model, all_calls[0], dynamic_shapes=sizes)
    assert_matches_everywhere(lower(export(model, all_calls[0], None, sizes)), model, all_calls)


def test_an_operator_from_a_substitute_has_the_users_line():
    nms = pytest.importorskip("torchvision").ops.nms

    def forward(self, x):
        return nms(F.batch_norm(x, x[0], x[1].abs()), x[:, 0], 0.5)

    nodes = export(module(forward), calls((6, 4))[0]).graph.nodes
    sources = {origin.of(node).source for node in nodes if node.op == "call_function"}
    assert sources == {f"{__file__}:{forward.__code__.co_firstlineno + 1}"}
