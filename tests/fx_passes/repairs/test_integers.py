import pytest
import torch
from harness import BACKENDS, CL, checked, instructions, module, pure
from parameterized import parameterized

_LARGE = 2**62 + 1
_DIVIDENDS = torch.tensor([-7, -6, -1, 0, 5, 6, _LARGE, -_LARGE]).view(-1, 1)
_DIVISORS = torch.tensor([3, -3, 1, -1, 4, _LARGE - 2, -_LARGE])


def every_division(a, b):
    small, image = a[:6].int(), a.view(1, 2, 2, 2).contiguous(memory_format=CL)
    return (
        *(a % divisor for divisor in (b, 4, 3, -4, 1, b[:5].int())),
        *(small % divisor for divisor in (b[0], 8, -5)),
        *(a.fmod(divisor) for divisor in (b, -3)),
        *(a.div(divisor, rounding_mode="trunc") for divisor in (b, -3)),
        -9 % b,
        small.to(torch.int8) % -3,
        (a > 0) % -2,
        a[0, 0].int() % 3,
        image % 3,
    )


@parameterized.expand(BACKENDS)
def test_it_matches_for_either_sign_and_beyond_what_a_double_holds(backend):
    all_calls = [(_DIVIDENDS - step, _DIVISORS.roll(step) | 1) for step in range(2)]
    checked(pure(every_division), all_calls, backend=backend)


def test_a_ring_buffers_mask_with_state_and_a_dynamic_length():
    def forward(self, x):
        positions = self.seen + torch.arange(x.shape[0])
        self.seen.add_(x.shape[0])
        return (positions[:, None] - torch.arange(6)) % 6, (positions - 9) % x.shape[0]

    all_calls = [(torch.ones(length),) for length in (3, 2, 5)]
    dynamic = ({0: torch.export.Dim("n", min=2, max=5)},)
    checked(module(forward, seen=torch.tensor(0)), all_calls, dynamic)


def test_sizes_and_numbers_that_may_be_negative():
    def forward(x, k):
        return x * ((x.shape[0] - 7) % 3), x + k.item() % 4, x.new_ones((2 - x.shape[0]) % 3 + 2)

    all_calls = [(torch.ones(length), torch.tensor(length - 6)) for length in (5, 3, 4, 9)]
    checked(pure(forward), all_calls, ({0: torch.export.Dim("n", min=3, max=9)}, None))


@pytest.mark.version_independent
def test_what_the_kernels_get_right_keeps_its_one_instruction():
    def forward(x, u, i):
        return x % 3, u % 3, i.fmod(3), i.div(3, rounding_mode="trunc"), i % 16

    x = torch.tensor([-4.5, 7.0])
    lowered = checked(pure(forward), [(x, x.abs().byte(), x.int())], backend="portable")
    kernels = [name for name in instructions(lowered) if "copy" not in name]
    assert sorted(kernels) == ["bitwise_and", "div", "fmod", "remainder", "remainder"]


def test_powers_and_sums_beyond_what_a_float_holds():
    def forward(base, exponent, x):
        sums = x.sum(0), x.sum(-1, keepdim=True), x.int().sum(1, dtype=torch.int32), x[0, 0].sum(0)
        rounded = x.ceil(), x.floor(), x.trunc()
        return (
            *rounded,
            base.int() ** -exponent.int().abs(),
            base**exponent,
            base[:2] ** 39,
            3 ** exponent[:3],
            2 ** exponent[:3],
            *sums,
        )

    base, exponent = (
        torch.tensor([3, -3, 7, -1, 5, 0, 0]),
        torch.tensor([39, 37, 22, 65, -2, 0, -1]),
    )
    large = [torch.tensor([[2**55 + 1, 2**25 + 1], [3, -step]]) for step in range(2)]
    checked(pure(forward), [(base, exponent, x) for x in large])
