import pytest
import torch
from harness import calls, checked, module, xnnpack_nodes
from parameterized import parameterized
from torch.export import Dim

pytestmark = pytest.mark.slow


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
