"""Real faults of the backend, with their guards switched off."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from backend_cases import CASES
from harness import assert_matches_everywhere, calls, decisions, export, instructions, pure

from unclone.backends import DelegateFaultWarning, UncloneError, lower, lower_verified
from unclone.backends.verify import Mismatch
from unclone.backends.xnnpack.guards import bad_neighbours, faults
from unclone.fx_passes.copies import identities

pytestmark = [pytest.mark.slow, pytest.mark.version_independent]


class Shrinker(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(2, 2, 1).requires_grad_(False)
        self.register_buffer("seen", torch.ones(()))

    def forward(self, x):
        y = self.conv(x).tanh()
        self.seen.add_(y.mean())
        small = F.interpolate(y, scale_factor=0.5, mode="bilinear")
        return self.conv(small) * self.seen


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(i for i, line in enumerate(lines) if text in line)}"


def test_an_operator_that_the_delegate_gets_wrong_is_named_and_kept_out(monkeypatch):
    monkeypatch.delitem(faults.GUARDS, "upsample_bilinear2d")
    model, all_calls = Shrinker(), calls((1, 2, 5, 5))
    with pytest.warns(DelegateFaultWarning, match=line_of(Shrinker, "interpolate")) as warned:
        lowered = lower_verified(export(model, all_calls[0]), module=model)
    assert_matches_everywhere(lowered, model, all_calls)
    assert lowered.verification.compared and "convolution" not in instructions(lowered)
    (guarded,) = decisions(lowered, "guarded")
    assert any(f"--keep-portable {guarded.node} " in str(one.message) for one in warned)
    assert lower(export(model, all_calls[0]), keep_portable=[guarded.node]).buffer == lowered.buffer


@pytest.mark.parametrize(
    ("name", "culprit"), [("two_activations", "relu"), ("quantized_layer_used_twice", "linear")]
)
@pytest.mark.long
def test_a_fault_of_two_neighbours_is_found_too(name, culprit, monkeypatch):
    monkeypatch.setattr(bad_neighbours, "bad_pairs", lambda *_: ())
    make_module, make_inputs, _ = CASES[name]
    program = torch.export.export(make_module(), make_inputs(0))
    with pytest.warns(DelegateFaultWarning, match=f"XNNPACK gets aten.{culprit}"):
        lowered = lower_verified(program)
    assert_matches_everywhere(lowered, make_module(), [make_inputs(step) for step in range(4)])


class Flipper(torch.nn.Module):
    def forward(self, x):
        y = x.sin()
        z = y.flip(0)
        return z.cos() + y


def test_a_fault_outside_the_delegate_is_named_and_raised(monkeypatch):
    monkeypatch.setitem(identities.RULES, "flip", ("wrong", lambda args, _: args["self"]))
    programs = {
        "fine": export(pure(torch.sin), calls((4,))[0]),
        "faulty": export(Flipper(), calls((4,))[0]),
    }
    with pytest.raises(Mismatch, match=rf"aten.flip at {line_of(Flipper, 'flip(0)')}"):
        lower_verified(programs, backend="portable")


def test_an_unknown_name_cannot_be_kept_portable():
    with pytest.raises(UncloneError, match="Cannot keep 'tanh' portable"):
        lower(export(pure(torch.sin), calls((4,))[0]), keep_portable=["sin", "tanh"])
