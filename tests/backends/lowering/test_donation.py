import pytest
import torch
from arm_host import arm_runners
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.passes import MemoryPlanningPass
from executorch.runtime import Runtime
from harness import BACKENDS, calls, checked, export, module, pure
from parameterized import parameterized

from unclone.backends import DonationWarning, Runner, UncloneError, lower


def lowered_pure(forward, *shapes, **options):
    return lower(export(module(forward), calls(*shapes)[0]), **options)


@parameterized.expand([(f"{b}_{d}", b, d) for b in BACKENDS for d in ("x", 0)])
def test_an_output_lives_in_the_donated_input(_, backend, name):
    lowered = lowered_pure(
        lambda s, x, y: (x * y).sin(), (8, 8), (8, 8), backend=backend, donate=[name]
    )
    for runner in (Runner(lowered), *dict(arm_runners(lowered)).values()):
        for x, y in calls((8, 8), (8, 8)):
            expected = (x * y).sin()
            result = runner(x, y)
            assert result.data_ptr() == x.data_ptr()
            torch.testing.assert_close(result, expected)
    (donation,) = lowered.report.donations
    assert (donation.name, donation.input, donation.outputs) == ("x", 0, [0])


@parameterized.expand(BACKENDS)
def test_the_plain_binding_sees_the_mutation_in_the_callers_tensor(backend):
    lowered = lowered_pure(lambda s, x: x.mul_(2).sum(), (8, 8), backend=backend, donate=["x"])
    program = Runtime.get().load_program(lowered.buffer)
    x = torch.ones(8, 8)
    for value in (2.0, 4.0):
        mutated, total = program.load_method("forward").execute([x])
        assert (x == value).all() and (mutated == value).all() and total == 64 * value


def test_a_temporary_reuses_a_donated_input():
    def forward(self, x, weight):
        return ((x @ weight).flip(0) @ weight).sum()

    plain, donated = (
        lowered_pure(forward, (64, 64), (64, 64), backend="portable", donate=d) for d in ((), ["x"])
    )
    assert donated.report.donations[0].unusable is None
    assert donated.report.stats.arena < plain.report.stats.arena - 64 * 64 * 3
    x, weight = calls((64, 64), (64, 64))[0]
    expected = forward(None, x, weight)
    torch.testing.assert_close(Runner(donated)(x, weight), expected, rtol=1e-3, atol=0.1)


def mutate_then_clone(self, x, y):
    x.add_(y)
    return x.clone()


@parameterized.expand(
    [
        (f"{name}_{backend}", forward, backend)
        for backend in BACKENDS
        for name, forward in [
            ("of_the_input", lambda s, x, y: x.clone()),
            ("of_the_mutated_input", mutate_then_clone),
            ("of_a_result", lambda s, x, y: (x + y).clone()),
        ]
    ]
)
@pytest.mark.filterwarnings("ignore::unclone.backends.DonationWarning")
def test_a_returned_clone_shares_no_donated_input(_, forward, backend):
    all_calls = calls((8, 8), (8, 8))
    runner = Runner(checked(module(forward), all_calls, backend=backend, donate=["x", "y"]))
    x, y = all_calls[0]
    assert runner(x, y).data_ptr() not in (x.data_ptr(), y.data_ptr())


@parameterized.expand(BACKENDS)
def test_caller_owned_inputs_are_not_written(backend):
    config = ExecutorchBackendConfig(
        memory_planning_pass=MemoryPlanningPass(alloc_graph_input=False)
    )
    model = pure(lambda x: x.view(-1).clone().relu_().index_fill(0, torch.tensor([1]), 2).sin())
    lowered = checked(model, calls((8, 8)), backend=backend, backend_config=config)
    (x,) = calls((8, 8))[0]
    program = Runtime.get().load_program(lowered.buffer)
    program.load_method("forward").execute([x])
    assert torch.equal(x, calls((8, 8))[0][0])


def test_an_unusable_donation_warns_or_fails():
    message = r"'x' of forward \(float32\[3, 4\]\) cannot be reused: no output or temporary"
    with pytest.warns(DonationWarning, match=message):
        checked(module(lambda s, x: x.sum()), calls((3, 4)), donate=["x"])
    with pytest.raises(UncloneError, match=message):
        lowered_pure(lambda s, x: x.sum(), (3, 4), donate=["x"], strict_donation=True)


@parameterized.expand([("z", "no such input.*x, n"), (2, "no such input"), ("n", "only tensors")])
def test_a_bad_donation_is_refused(name, message):
    program = torch.export.export(module(lambda s, x, n: x * n), (torch.ones(3), 2))
    with pytest.raises(UncloneError, match=message):
        lower(program, donate=[name])
