"""What only a C++ caller sees: outputs that are views of the arena, and memory nobody cleared."""

import os

import pytest
import torch
from arm_host import ArmModule, Returned, why_unavailable
from executorch.exir import ExecutorchBackendConfig
from harness import BACKENDS, assert_matches_everywhere, calls, checked, export, module, pure
from parameterized import parameterized

from unclone.backends import UncloneError, lower

if why_unavailable():
    if os.environ.get("UNCLONE_REQUIRE_ARM"):
        raise RuntimeError(why_unavailable())
    pytest.skip(f"{why_unavailable()}. No test runs on Arm.", allow_module_level=True)

SHAPE = (4, 8)


def two_states(x, h, c):
    return (x + h).tanh(), x * c


# name, function, for each input the output that comes back into it
LOOPS = [
    ("sum", lambda x, h: x + h, {1: 0}),
    ("into_the_first", lambda h, x: x.sin() - h, {0: 0}),
    ("after_the_inputs_died", lambda x, h: (x * h).flip(0).flip(1).roll(1, 0), {1: 0}),
    ("two_states", two_states, {1: 0, 2: 1}),
    ("crossed", two_states, {1: 1, 2: 0}),
    ("shifted", lambda x, h: torch.cat([h[1:], x[:1]]).sin(), {1: 0}),
]


@parameterized.expand([(f"{row[0]}_{b}", *row[1:], b) for row in LOOPS for b in BACKENDS])
@pytest.mark.version_independent
def test_an_output_can_be_handed_straight_back(_, function, loop, backend):
    first, *later = calls(*[SHAPE] * function.__code__.co_argcount)
    host = ArmModule(lower(export(pure(function), first), backend=backend).buffer)

    def eager(inputs):
        results = function(*inputs)
        return list(results) if isinstance(results, tuple) else [results]

    host.call("forward", list(first))
    expected = eager(first)
    for fresh in later:
        actual = host.call(
            "forward", [Returned(loop[i]) if i in loop else x for i, x in enumerate(fresh)]
        )
        expected = eager([expected[loop[i]] if i in loop else x for i, x in enumerate(fresh)])
        torch.testing.assert_close(actual, expected)


def test_handing_back_costs_no_arena_where_the_output_can_lie_on_the_last_input():
    lowered = checked(pure(torch.add), calls(SHAPE, SHAPE), backend="portable")
    assert lowered.report.stats.arena == 2 * 4 * 32


@pytest.mark.parametrize("setting", ["external_constants", "emit_mutable_buffer_names"])
def test_zero_state_beside_a_constant_of_the_same_bytes(setting, tmp_path):
    def forward(self, x):
        return torch.atan2(x, self.zeros) * self.first.add_(x) + self.total.add_(x)

    model = module(forward, first=torch.ones(4), zeros=torch.zeros(4), total=torch.zeros(4))
    config, all_calls = ExecutorchBackendConfig(**{setting: True}), calls((4,))
    lowered = lower(export(model, all_calls[0]), backend="portable", backend_config=config)
    lowered.manager.write_tensor_data_to_file(str(tmp_path))
    assert_matches_everywhere(lowered, model, all_calls, next(tmp_path.glob("*.ptd"), None))


def test_named_state_that_would_get_a_constants_index_is_refused():
    model = module(
        lambda m, x: x.atan2(m.ones) * m.total.add_(x), ones=torch.ones(4), total=torch.ones(4)
    )
    config = ExecutorchBackendConfig(emit_mutable_buffer_names=True)
    with pytest.raises(UncloneError, match="'total' starts with the same bytes"):
        lower(export(model, calls((4,))[0]), backend="portable", backend_config=config)
