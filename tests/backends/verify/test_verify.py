import pytest
import torch
from parameterized import parameterized
from torch import nn
from torch.export import Dim, export

from unclone.backends import lower
from unclone.backends.verify import Mismatch, verify
from unclone.backends.verify.closeness import mismatch
from unclone.backends.verify.reference import ModuleReference, ProgramReference

pytestmark = pytest.mark.version_independent

NAN, INF = float("nan"), float("inf")
t = torch.tensor


def module_of(forward):
    module = type("Model", (nn.Module,), {"forward": forward})()
    module.register_buffer("state", torch.ones(4))
    module.weight = nn.Parameter(torch.arange(40.0).reshape(10, 4), requires_grad=False)
    return module


def exported(forward, inputs=None, dynamic=None):
    return export(module_of(forward), inputs or (torch.arange(4.0),), dynamic_shapes=dynamic)


def verified(program, **options):
    return verify(lower(program, backend="portable"), program, **options)


@parameterized.expand(
    [
        ("output", lambda s, x: x * 2, lambda s, x: x * 2.01, "call 1.*output 0 differs"),
        ("dtype", lambda s, x: x * 2, lambda s, x: (x * 2).double(), "dtype"),
        ("shape", lambda s, x: x * 2, lambda s, x: (x * 2)[None], "shape"),
        ("later_state", lambda s, x: s.state.add_(x) * 2, lambda s, x: (s.state + x) * 2, "call 2"),
        ("lost_mutation", lambda s, x: x.add_(1) * 2, lambda s, x: (x + 1) * 2, "input 0 after"),
        ("baked_input", lambda s, x: x * 2, lambda s, x: s.weight[0] * 2, "call 2"),
        (
            "beside_a_reduction",
            lambda s, x: x.exp().sum(),
            lambda s, x: x.exp().sum() + 0.1,
            "by up to 0.1",
        ),
    ]
)
def test_catches(_, original, wrong, message):
    with pytest.raises(Mismatch, match=message):
        verify(lower(exported(wrong), backend="portable"), exported(original))


def test_catches_a_fault_at_another_size():
    inputs, dynamic = (torch.ones(4),), ({0: Dim("n", max=9)},)
    wrong = exported(lambda s, x: x.sum() / 4, inputs, dynamic)
    with pytest.raises(Mismatch, match="call 2"):
        verify(lower(wrong, backend="portable"), exported(lambda s, x: x.mean(), inputs, dynamic))


@parameterized.expand([("program", False), ("module", True)])
def test_changes_nothing_of_the_callers(_, use_module):
    def forward(self, x):
        return self.state.add_(x.mul_(2)) + self.weight.sum()

    module, x = module_of(forward), torch.arange(4.0)
    program = export(module, (x,))
    seed = torch.get_rng_state()
    assert verified(program, module=module if use_module else None).compared
    torch.testing.assert_close(module.state_dict(), module_of(forward).state_dict())
    assert x.tolist() == [0, 1, 2, 3]
    assert torch.equal(seed, torch.get_rng_state())


@parameterized.expand(
    [
        ("embedding", lambda s, i: s.weight[i], torch.zeros(2, 3, dtype=torch.int64)),
        ("indices_into_a_short_tensor", lambda s, i: s.state[i], torch.zeros(8, dtype=torch.int64)),
        ("divisor", lambda s, i: torch.div(i + 7, i, rounding_mode="trunc"), t([3, 4])),
        ("mask", lambda s, m: s.state.masked_fill(m, 0), torch.ones(4, dtype=torch.bool)),
    ]
)
def test_invents_inputs(_, forward, example):
    program = exported(forward, (example,))
    program.example_inputs = None
    assert verified(program).compared


def test_reference_copies_a_parameter_that_is_mutated():
    module = module_of(lambda s, x: s.weight[0].add_(x) * 2)
    program = export(module, (torch.ones(4),))
    for reference in (ProgramReference({"forward": program}), ModuleReference(module, program)):
        assert [reference("forward", [torch.ones(4)])[0][0] for _ in range(2)] == [2, 4]
    assert module.weight[0, 0] == 0


def test_a_donated_input_is_compared_only_if_the_original_mutates_it():
    functional = exported(lambda s, x: (x + 1) * 2)
    lowered = lower(functional, backend="portable", donate=["x"])
    assert verify(lowered, functional).compared
    with pytest.raises(Mismatch, match="input 0 after"):
        verify(lowered, exported(lambda s, x: x.add_(1) * 2))


def test_says_that_random_results_are_not_compared():
    result = verified(exported(lambda s, x: x + torch.rand(4)))
    assert not result.compared and "random" in result.notes[0]


def test_allows_for_a_sum_that_cancels():
    x = torch.randn(4096, generator=torch.Generator().manual_seed(0)) * 100
    assert verified(exported(lambda s, x: (x - x.mean()).sum(), (x,))).compared


@parameterized.expand(
    [
        ("nan_and_infinity", t([NAN, INF, 1.0]), t([NAN, INF, 1.00001]), True),
        ("nan_for_a_number", t([NAN]), t([1.0]), False),
        ("number_for_infinity", t([3e38]), t([INF]), False),
        ("large_tensor", t([1e6, 0.5]), t([1e6, 0.0]), True),
        ("small_tensor", t([1.1e-5]), t([1e-5]), False),
        ("beside_a_mask_fill", t([-3e38, 2.0]), t([-3e38, 1.0]), False),
        ("half", t([1.002]).half(), t([1.0]).half(), True),
        ("large_integers", t([2**60 + 1]), t([2**60]), False),
        ("scalar", t(1.0), t(2.0), False),
        ("complex", t([1 + 1j]), t([1 + 2j]), False),
        ("bool", t([True]), t([False]), False),
        ("not_tensors", 3, 4, False),
    ]
)
def test_closeness(_, actual, expected, close):
    assert (mismatch(actual, expected) is None) == close
