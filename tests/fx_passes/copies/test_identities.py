import pytest
import torch
import torch.nn.functional as F
from executorch.exir import to_edge
from harness import assert_file_matches, calls, export, kinds, pure, through_edge
from parameterized import parameterized

from unclone.fx_passes import MergeChains, RemoveBroadcasts, RemoveCopies, RemoveIdentities
from unclone.fx_passes.core import compat

pytestmark = pytest.mark.version_independent

SPECIAL = [(torch.tensor([[0.0, -0.0, torch.inf, torch.nan], [1, -2, 3, 4], [5, 6, -7, 8]]),)]
ROWS = ({0: torch.export.Dim("rows", min=2, max=8)},)
TRUE = torch.ones(4, dtype=torch.bool)

# name, the operator, a use that changes nothing, a near miss
RULES = [
    ("view", lambda x: x.view(3, 4), lambda x: x.view(4, 3)),
    ("expand", lambda x: x.expand(3, 4), lambda x: x.expand(2, 3, 4)),
    ("repeat", lambda x: x.repeat(1, 1), lambda x: x.repeat(1, 2)),
    ("slice", lambda x: torch.slice_copy(x, 1, -4, 9), lambda x: torch.slice_copy(x, 1, 0, 4, 2)),
    ("narrow", lambda x: x.narrow_copy(0, 0, 3), lambda x: x.narrow_copy(0, 1, 2)),
    ("squeeze", lambda x: x.squeeze(0), lambda x: x[:1].squeeze(0)),
    (
        "_to_copy",
        lambda x: torch.ops.aten._to_copy(x),
        lambda x: torch.ops.aten._to_copy(x, dtype=torch.float64),
    ),
    ("dropout", lambda x: F.dropout(x, 0.5, False), lambda x: F.dropout(x, 1.0, True)),
    (
        "slice_scatter",
        lambda x: x.abs().slice_scatter(x, 0),
        lambda x: x.slice_scatter(x[:1], 0, 2),
    ),
    ("copy", lambda x: torch.ops.aten.copy(x.abs(), x), lambda x: torch.ops.aten.copy(x, x[0])),
    ("permute", lambda x: x.permute(-2, 1), lambda x: x[:, :3].permute(1, 0)),
    ("transpose", lambda x: x.transpose(1, -1), lambda x: x[:, :3].transpose(0, 1)),
    ("t", lambda x: x[0].t(), lambda x: x[:, :3].t()),
    ("flip", lambda x: x[:1].flip(0), lambda x: x.flip(0)),
    ("roll", lambda x: x.roll(0, 1), lambda x: x.roll(1, 1)),
    ("cat", lambda x: torch.cat([x]), lambda x: torch.cat([x, x])),
    ("pad", lambda x: F.pad(x, (0, 0)), lambda x: F.pad(x, (1, -1))),
    (
        "constant_pad_nd",
        lambda x: torch.constant_pad_nd(x, (0, 0)),
        lambda x: torch.constant_pad_nd(x, (-1, 1)),
    ),
    (
        "index_select",
        lambda x: x.index_select(0, torch.arange(3)),
        lambda x: x.index_select(0, 2 - torch.arange(3)),
    ),
    (
        "where",
        lambda x: torch.where(TRUE, x, x.abs()),
        lambda x: torch.where(torch.arange(4) > 0, x, x.abs()),
    ),
    ("masked_fill", lambda x: x.masked_fill(~TRUE, 2), lambda x: x.masked_fill(TRUE, 2)),
    ("mul", lambda x: torch.ones(4) * x, lambda x: torch.ones(2, 3, 4) * x),
    ("div", lambda x: x / 1, lambda x: torch.div(x, 1, rounding_mode="trunc")),
    ("pow", lambda x: x**1, lambda x: x**2),
    ("add", lambda x: x + -0.0, lambda x: x + 0.0),
    ("sub", lambda x: x - 0, lambda x: x - -0.0),
    ("bitwise_and", lambda x: ((x > 0) & TRUE).float(), lambda x: ((x > 0).int() * 2 & 1).float()),
    (
        "logical_or",
        lambda x: (x > 0).logical_or(~TRUE).float(),
        lambda x: (x > 0).logical_or(TRUE).float(),
    ),
]


@parameterized.expand(
    [(f"{kind}_fires", kind, same, 0) for kind, same, _ in RULES]
    + [(f"{kind}_does_not_fire", kind, near, 1) for kind, _, near in RULES]
)
def test_rule(_, kind, function, left):
    # A reciprocal tells the two zeros apart.
    model = pure(lambda x: function(x).reciprocal())
    program = export(model, SPECIAL[0])
    assert kinds(program)[kind] == 1
    result = RemoveIdentities()(program).exported_program
    assert kinds(result)[kind] == left
    if kind == "dropout" and left:
        return  # Random on the runtime.
    if "pad" in kind and left and compat.EXECUTORCH_VERSION.startswith("1.5"):
        return  # That kernel refuses negative padding.
    assert_file_matches(to_edge(result).to_executorch().buffer, model, SPECIAL + calls((3, 4)))


@parameterized.expand(
    [
        ("times_one", lambda x: x * 1.0),
        ("repeat", lambda x: x.repeat(1, 1)),
        ("cancelling_permutes", lambda x: x.t().contiguous().t().contiguous()),
    ]
)
def test_an_identity_from_input_to_output_stays_as_one_clone(_, function):
    assert through_edge(pure(function), calls((3, 4)), RemoveCopies()) == {"clone": 1}


@parameterized.expand(
    [
        ("full_at_every_size", lambda x: x[: x.shape[0]].sin(), 0),
        ("full_only_at_the_example", lambda x: (x + torch.ones(8, 4)[: x.shape[0]]).sin(), 1),
    ]
)
def test_slices_of_dynamic_size(_, function, left):
    all_calls = [calls((rows, 4))[0] for rows in (8, 2, 5)]
    found = through_edge(pure(function), all_calls, RemoveIdentities(), dynamic=ROWS)
    assert found["slice"] == left


@parameterized.expand(
    [
        ("views", lambda x: x.view(6, 4).unsqueeze(0).view(24), {"view": 1}),
        ("views_cancel", lambda x: x.view(24).view(2, 3, 4), {}),
        ("permutes", lambda x: x.permute(1, 0, 2).transpose(1, 2), {"permute": 1}),
        ("permutes_cancel", lambda x: x.permute(1, 2, 0).permute(2, 0, 1), {}),
        ("permute_moves_no_data", lambda x: x.view(6, 1, 4).transpose(0, 1), {"view": 1}),
        (
            "permute_moves_data",
            lambda x: x.view(6, 1, 4).transpose(0, 2),
            {"view": 1, "permute": 1},
        ),
        (
            "same_shape_other_order",
            lambda x: x.view(2, 2, 6).transpose(0, 1),
            {"view": 1, "permute": 1},
        ),
    ]
)
def test_chains(_, function, left):
    found = through_edge(pure(lambda x: function(x).sin()), calls((2, 3, 4)), MergeChains())
    assert found == {**left, "sin": 1}


@parameterized.expand(
    [
        ("expand", lambda x, row: x + row.expand(3, 4), "expand", 0),
        ("repeat", lambda x, row: x * row.repeat(3, 1), "repeat", 0),
        (
            "full_like",
            lambda x, row: torch.where(x > row, x, torch.full_like(x, 2)),
            "full_like",
            0,
        ),
        ("both_operands", lambda x, row: row.expand(3, 4) * row.sin().expand(3, 4), "expand", 1),
        ("tiles", lambda x, row: x + row[:, :2].repeat(3, 2), "repeat", 1),
        ("consumer_does_not_broadcast", lambda x, row: row.expand(3, 4).cumsum(0) + x, "expand", 1),
        ("promotion", lambda x, row: x + row.double()[0, 0].expand(3, 4), "expand", 0),
    ]
)
def test_broadcasts(_, function, kind, left):
    found = through_edge(pure(function), calls((3, 4), (1, 4)), RemoveBroadcasts())
    assert found[kind] == left


def test_a_broadcast_copy_stays_if_its_source_changes():
    def forward(x, row):
        small = row.sin()
        large = small.repeat(3, 1)
        small.zero_()
        return x + large

    inputs = calls((3, 4), (1, 4))[0]
    result = RemoveBroadcasts()(export(pure(forward), inputs)).exported_program
    assert kinds(result)["repeat"] == 1
    torch.testing.assert_close(result.module()(*inputs), forward(*inputs))


def test_every_broadcasting_kernel_is_right_with_a_small_operand():
    """The rewrite sends kernels down broadcasting paths that the program did not take before."""
    names = ["add", "sub", "mul", "div", "maximum", "atan2", "le", "eq"]
    functions = [getattr(torch, name) for name in names]
    functions += [lambda a, b: torch.add(a, b, alpha=2), lambda a, b: torch.sub(a, b, alpha=2)]
    small = [(1, 1, 1), (4,), (3, 1), (2, 1, 4), (2, 3, 1), (1, 3, 4)]

    def forward(x, *others):
        wide = [other.expand(2, 3, 4) for other in others]
        return [r for f in functions for w in wide for r in (f(x, w), f(w, x))]

    found = through_edge(pure(forward), calls((2, 3, 4), *small, count=1), RemoveBroadcasts())
    assert found["expand"] == len(small)  # One each, for the operators with `alpha`.


def test_alpha_scales_the_second_operand_of_a_broadcasting_add():
    model = pure(lambda one, x: torch.add(one, x, alpha=3))
    assert through_edge(model, calls((1,), (5,)), RemoveBroadcasts()) == {"mul": 1, "add": 1}
