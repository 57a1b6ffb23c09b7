from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from edge_cases import EDGE_CASES
from parameterized import parameterized
from torch import nn
from torch.export import Dim, export

from unclone.backends import Runner, lower, lower_verified
from unclone.backends.memory.legalize import normalize
from unclone.backends.runtime.loaded_method import CallFailed
from unclone.backends.verify import Mismatch, verify
from unclone.backends.verify.closeness import mismatch
from unclone.backends.verify.fixed_draws import with_fixed_draws
from unclone.backends.verify.reference import ModuleReference, ProgramReference
from unclone.fx_passes.conditions import size_conditions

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


RANDOM = {
    "noise": lambda x: x + torch.rand(4) + torch.randn_like(x),
    "in_place": lambda x: x * x.clone().exponential_() + x.clone().bernoulli_(0.5),
    "dropout": lambda x: F.dropout(x.repeat(9), 0.5, True),
    "sampling": lambda x: x[torch.multinomial(x + 1, 9, True)] + torch.randint(5, (9,)),
}


@parameterized.expand(list(RANDOM))
def test_a_random_program_is_compared_with_fixed_draws(name):
    program = exported(lambda s, x: RANDOM[name](x) * 3)
    lowered = lower(program, backend="portable", allow_training=True)
    result = verify(lowered, program)
    assert result.compared and "fixed draws" in result.notes[0]

    def lowering_wrongly(fixed):
        wrong = with_fixed_draws(exported(lambda s, x: RANDOM[name](x) * 3.1))
        return verify(lower(wrong, backend="portable"), fixed)

    with pytest.raises(Mismatch, match="output 0 differs"):
        verify(lowered, program, lower_again=lowering_wrongly)


def test_draws_that_cannot_be_fixed_are_compared_by_shape_and_say_so():
    program, module = exported(lambda s, x: x * 2), module_of(lambda s, x: x * torch.rand(4))
    result = verified(program, module=module)
    assert not result.compared and "only shapes" in result.notes[0]


def test_finds_a_size_that_was_planned_too_small():
    make_module, make_inputs, dynamic = EDGE_CASES["relative_shift"]
    program = export(make_module(), make_inputs(0), dynamic_shapes=dynamic)
    with mock.patch.object(normalize, "plan_for_the_largest"):
        lowered = lower(program, backend="portable")
    with pytest.raises(Mismatch, match="it gives no result"):
        verify(lowered, program)


def _padded_if_odd(self, x):
    return F.pad(x, (0, 1)) if x.shape[0] % 2 else x * 1


def _shifted_if_long(self, x):
    return x + (1 if x.shape[0] ** 2 < 490_000 else 2)


@parameterized.expand([(_padded_if_odd, r"\[[46]\]"), (_shifted_if_long, r"\[700\]")])
def test_tries_both_sides_of_a_guard(forward, sizes):
    program = exported(forward, (torch.ones(5),), ({0: Dim.DYNAMIC(max=1000)},))
    assert verified(program, module=module_of(forward)).compared
    with mock.patch.object(size_conditions, "note"):
        unguarded = lower(program, backend="portable")
    with pytest.raises(Mismatch, match=f"{sizes}.*that the exported program rules out"):
        verify(unguarded, program)


def _special_at(size):
    # Export takes a dynamic size to be at least 2, so it leaves no guard for this.
    return lambda self, x: x.sum() + (1 if x.shape[0] == size else 2)


@parameterized.expand([(0, Dim("n", max=9)), (1, Dim.DYNAMIC(max=9)), (0, Dim.DYNAMIC(max=9))])
def test_a_wrong_size_that_the_user_did_not_ask_for_fails_the_call(size, dim):
    module = module_of(_special_at(size))
    program = export(module, (torch.ones(4),), dynamic_shapes=({0: dim},))
    with pytest.raises(Mismatch, match=rf"sizes \[{size}\]"):
        verified(program, module=module)
    lowered = lower_verified(program, module=module, backend="portable")
    assert f"fails unless x.shape[0] >= {size + 1}" in lowered.verification.notes[-1]
    runner = Runner(lowered.buffer)
    with pytest.raises(CallFailed):
        runner(torch.ones(size))
    assert runner(torch.ones(size + 1)) == size + 3


def test_a_wrong_size_that_the_user_declared_is_refused():
    module = module_of(_special_at(1))
    program = export(module, (torch.ones(4),), dynamic_shapes=({0: Dim("n", min=1, max=9)},))
    with pytest.raises(Mismatch, match=r"sizes \[1\]"):
        lower_verified(program, module=module, backend="portable")


def _detector(terms, spoil=lambda boxes: boxes):
    """All scores are equal but for rounding, which so decides the order of the boxes."""

    def forward(self, x):
        scores = (x.softmax(1) * terms).sum(1)
        boxes = (torch.arange(160.0).view(40, 4) * 37 % 641)[None]
        return spoil(boxes[:, scores.topk(40).indices])

    return exported(forward, (torch.randn(40, 64, generator=torch.Generator().manual_seed(0)),))


def test_rows_in_another_order_are_reported_as_that():
    result = verify(lower(_detector(3), backend="portable"), _detector(7))
    assert result.largest_error == 0
    assert "of 40 rows in another order" in result.notes[0]


def test_wrong_rows_do_not_hide_behind_an_unsteady_order():
    with pytest.raises(Mismatch, match="output 0 differs"):
        verify(lower(_detector(3, lambda boxes: boxes + 0.25), backend="portable"), _detector(7))


def test_another_order_is_wrong_where_the_originals_is_steady():
    with pytest.raises(Mismatch, match="rows in another order"):
        wrong = exported(lambda s, x: s.weight.flip(0) + x)
        verify(lower(wrong, backend="portable"), exported(lambda s, x: s.weight + x))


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
