"""Products with an expert's weights for each row, however they are spelled."""

from unittest import mock

import executorch.export
import pytest
import torch
from harness import assert_file_matches, assert_matches_everywhere, calls, checked, export, module
from parameterized import parameterized
from torch import nn
from torch.export import Dim

from unclone.backends import (
    Runner,
    UncloneError,
    checker,
    export_recipe,
    lower,
    lower_quantized,
    pte,
)
from unclone.backends.lowering import expert_loops

EXPERTS, OUTPUTS, INPUTS = 5, 24, 64
TOKENS = Dim("tokens", min=1, max=100)
SIZES = ({0: TOKENS}, {0: TOKENS})


class Stack(nn.Module):
    def __init__(self, function, experts=EXPERTS, outputs=OUTPUTS):
        super().__init__()
        torch.manual_seed(0)
        self.function = function
        self.w = nn.Parameter(torch.randn(experts, outputs, INPUTS) / 8, requires_grad=False)
        self.register_buffer("state", torch.randn(experts, outputs, INPUTS) / 8)

    def forward(self, x, picks):
        return self.function(self, x, picks)


class Mixture(nn.Module):
    def __init__(self, experts=6):
        super().__init__()
        torch.manual_seed(0)
        self.router = nn.Linear(INPUTS, experts)
        self.up, self.down = (
            nn.Parameter(torch.randn(experts, *s) / 8) for s in ((32, INPUTS), (INPUTS, 32))
        )
        self.register_buffer("total", torch.zeros(INPUTS))

    def forward(self, x):
        shares, picks = self.router(x).softmax(1).topk(2)
        hidden = torch.einsum("ti,tkoi->tko", x, self.up[picks]).relu()
        y = (torch.einsum("tki,tkoi->tko", hidden, self.down[picks]) * shares[..., None]).sum(1)
        return y + self.total.add_(x[0] / 100)


def call(tokens, experts=EXPERTS, low=0):
    generator = torch.Generator().manual_seed(tokens)
    picks = torch.randint(low, experts, (tokens, 2), generator=generator)
    return torch.randn(tokens, INPUTS, generator=generator), picks


def program_of(model):
    return export(model, call(3), SIZES)


def is_routed(lowered):
    return any("its own rows" in one.reason for one in lowered.report.decisions)


def _changed_weights(m, x, picks):
    return (m.w[picks[:, 0]].mul_(2) @ x[..., None]).squeeze(2)


def _changed_picks(m, x, picks):
    own = picks[:, 0].clone()
    weights = m.w[own]
    own.zero_()
    return (weights @ x[..., None]).squeeze(2) + own[:, None]


def _state(m, x, picks):
    return (m.state.mul_(0.5)[picks[:, 0]] @ x[..., None]).squeeze(2)


FIRES = {
    "bmm": lambda m, x, p: torch.bmm(m.w[p[:, 0]], x.unsqueeze(-1)).squeeze(-1).add_(1),
    "transposed": lambda m, x, p: x[:, None] @ m.w.index_select(0, p[:, 1].int()).mT,
    "stored_transposed": lambda m, x, p: x[:, None, :OUTPUTS].bmm(m.w[p[:, 0]]),
    "broadcast": lambda m, x, p: m.w[p] @ x[:, None, :, None],
    "merged": lambda m, x, p: m.w[p].flatten(0, 1).bmm(x.repeat_interleave(2, 0)[..., None]),
    "einsum_that_sums": lambda m, x, p: torch.einsum("tkoi,ti->ot", m.w[p], x),
    "one_for_all_rows": lambda m, x, p: x[None] @ m.w[p[:1, 0]].permute(0, 2, 1),
    "a_sum_of_products": lambda m, x, p: (m.w[p[:, 0]] * x[:, None]).sum(-1),
    "a_part_of_each": lambda m, x, p: m.w[:, 4:][p[:, 0]] @ x[..., None],
}
STAYS = {
    "elementwise": lambda m, x, p: (m.w[p[:, 0]] * x[:, None]).sum(1),
    "own_row_for_each_output": lambda m, x, p: (
        m.w[p[:, 0]] * x[:, None].repeat(1, OUTPUTS, 1).cumsum(1)
    ).sum(2),
    "reshaped_matrix": lambda m, x, p: m.w[p[:, 0]].reshape(-1, 48, 32) @ x[:, :32, None],
    "small": lambda m, x, p: m.w[:, :2][p[:, 0]] @ x[..., None],
    "changed_weights": _changed_weights,
    "changed_picks": _changed_picks,
    "state": _state,
}


@parameterized.expand([(name,) for name in FIRES | STAYS])
def test_each_spelling(name):
    model = Stack((FIRES | STAYS)[name]).eval()
    # One token, experts without rows, and experts with several blocks.
    lowered = checked(model, [call(3), call(1), call(100), call(40, experts=1), call(2)], SIZES)
    assert is_routed(lowered) == (name in FIRES)
    if name in FIRES:
        assert len(lowered.buffer) < 2 * model.w.nbytes
        assert lowered.report.stats.arena < 100 * OUTPUTS * INPUTS * 4 / 3
        assert checker.check(lowered.buffer) == []


def test_an_index_counts_from_the_end_and_fails_beyond_it():
    model = Stack(FIRES["bmm"]).eval()
    runner = Runner(lower(program_of(model)))
    for wrong in (EXPERTS, -EXPERTS - 1):
        with pytest.raises(UncloneError, match="runtime failed"):
            runner(call(2)[0], torch.full((2, 2), wrong))
        torch.testing.assert_close(runner(*call(9, low=-EXPERTS)), model(*call(9, low=-EXPERTS)))


def test_a_nan_stays_in_its_row_and_an_unused_expert_is_not_read():
    model, (x, picks) = Stack(FIRES["bmm"]).eval(), call(20, experts=4)
    model.w[4], x[0] = torch.nan, torch.nan
    result = Runner(lower(program_of(model)))(x, picks)
    assert result[0].isnan().all()
    torch.testing.assert_close(result[1:], model(x, picks)[1:])


def test_one_expert_is_lowered_for_each_shape_however_many_there_are():
    model = nn.Sequential(Mixture(40), Mixture(7)).eval().requires_grad_(False)
    with mock.patch.object(expert_loops, "delegated", wraps=expert_loops.delegated) as lowering:
        lowered = checked(model, [call(1)[:1]] * 2)
    assert lowering.call_count == 2
    assert len(pte.read_program(lowered.buffer).methods["forward"].delegates) > 2 * 47


def test_the_portable_kernels_gather_and_the_report_says_why():
    model = Stack(FIRES["bmm"]).eval()
    lowered = checked(model, [call(4)], backend="portable")
    assert any("its weights are gathered" in one.reason for one in lowered.report.decisions)


@parameterized.expand(
    [
        ({"qlinear": "8da4w"}, 0.2, 0.25),
        ({"qlinear": "8da4w", "qlinear_group_size": 0}, 0.25, 0.25),
        ({"qlinear": "8da8w"}, 0.03, 0.4),
        ({"qlinear": "8w"}, 0.02, 0.4),
        ({"quantize": "int8"}, 0.03, 0.4),
        ({"target_size": 200_000}, 0.2, 0.55),
    ]
)
def test_quantized_with_dynamic_sizes_and_state(settings, error, share):
    model, samples = Mixture(24).eval().requires_grad_(False), [call(n)[:1] for n in range(30, 46)]
    program = export(model, samples[0], ({0: TOKENS},))
    lowered = lower_quantized(program, samples, keep_float=["router"], **settings)
    assert 0 < lowered.report.loss.error < error and len(lowered.report.loss.layers) == 2
    stored = sum(map(len, pte.read_program(lowered.buffer).delegate_weights.values()))
    assert stored < share * (model.up.nbytes + model.down.nbytes)


@parameterized.expand([("rows", (6, 16), True), ("batches", (3, 2, 16), False)])
def test_a_grouped_product_beside_a_quantized_layer(_, shape, has_ends):
    def forward(self, x, y):
        ends = torch.tensor([2, 2, 6]).int() if has_ends else None
        return torch._grouped_mm(x, self.w, ends), self.linear(y)

    torch.manual_seed(0)
    model = module(forward, w=torch.randn(3, 16, 16).bfloat16(), linear=nn.Linear(32, 32))
    samples = [(x.bfloat16(), y) for x, y in calls(shape, (4, 32), count=8)]
    runner = Runner(lower_quantized(export(model, samples[0]), samples, qlinear="8da8w"))
    for sample in samples[:3]:
        torch.testing.assert_close(runner(*sample), model(*sample), atol=0.05, rtol=0.02)


def test_in_the_recipe():
    model, inputs = Mixture().eval().requires_grad_(False), call(7)[:1]
    buffer = executorch.export.export(model, [inputs], export_recipe()).get_pte_buffer()
    assert len(pte.read_program(buffer).methods["forward"].delegates) > 12
    assert_file_matches(buffer, model, [inputs] * 2)


def test_in_float16():
    model = Stack(FIRES["bmm"]).eval().half()
    calls = [(x.half(), picks) for x, picks in map(call, (3, 1, 70))]
    lowered = lower(export(model, calls[0], SIZES))
    assert is_routed(lowered)
    assert_matches_everywhere(lowered, model, calls, atol=0.05, rtol=0)
