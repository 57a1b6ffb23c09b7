"""Several methods in one file: their constants, and the state that they share."""

import functools
import json
import tempfile
import warnings

import pytest
import torch
from arm_host import ArmRunner, why_unavailable
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.banked_memory_planning import Bank, TargetMemoryMap
from external_constants import write_external_constants
from harness import BACKENDS, assert_matches_everywhere, calls, export, module, pure, ramp
from parameterized import parameterized
from torch.nn.functional import scaled_dot_product_attention as attend

from unclone.backends import ArenaPlanner, Runner, SharedStateWarning, UncloneError, lower, pte
from unclone.backends.lowering.trial import write_data
from unclone.backends.testing import assert_matches_eager
from unclone.fx_passes import prepare

pytestmark = pytest.mark.slow

needs_arm = pytest.mark.skipif(bool(why_unavailable()), reason=str(why_unavailable()))
EXTERNAL = ExecutorchBackendConfig(external_constants=True)


def stepped(step):
    return module(lambda m, x: x * m.w + torch.arange(4.0) * step, w=torch.nn.Parameter(ramp(4)))


def causal():
    return module(lambda m, x: attend(x, x, x * m.w, is_causal=True), w=ramp(4))


@pytest.mark.parametrize("backend", BACKENDS)
def test_folded_constants_do_not_meet_in_a_data_file(backend, tmp_path):
    methods = {
        "twos": (stepped(2), calls((4,))),
        "threes": (stepped(3), calls((4,))),
        "short": (causal(), calls((1, 1, 3, 4))),
        "long": (causal(), calls((1, 1, 5, 4))),
    }
    programs = {name: torch.export.export(m, given[0]) for name, (m, given) in methods.items()}
    lowered = lower(programs, backend=backend, backend_config=EXTERNAL)
    lowered.manager.write_tensor_data_to_file(str(tmp_path))
    runner = Runner(lowered, data_path=next(tmp_path.glob("*.ptd"), None))
    for name, (model, given) in methods.items():
        assert_matches_eager(runner, model, given, method=name)


@parameterized.expand(BACKENDS)
def test_constants_that_executorch_folds_do_not_meet_either(backend):
    def shifted(step):
        """Our passes leave a long run of numbers to be computed. Two of these are equal."""
        return pure(lambda x: [x + torch.arange(size) * step for size in (300, 300.0)])

    models, given = {"twos": shifted(2.0), "threes": shifted(3.0)}, calls((300,))
    config = ExecutorchBackendConfig(external_constants=True, do_quant_fusion_and_const_prop=True)
    programs = {name: export(model, given[0]) for name, model in models.items()}
    lowered = lower(programs, backend=backend, backend_config=config)
    specs = lowered.manager.exported_program("twos").graph_signature.input_specs
    assert any(str(spec.target).startswith("c_fused") for spec in specs), specs
    with tempfile.TemporaryDirectory() as folder:
        runner = Runner(lowered, data_path=write_external_constants(lowered, folder))
        for name, model in models.items():
            assert_matches_eager(runner, model, given, method=name)


@parameterized.expand(BACKENDS)
def test_a_method_without_inputs_may_have_several_numbers(backend):
    def fade(self):
        return torch.nn.functional.hardsigmoid(self.level.mul_(0.5).add_(1) - 3) / 7

    model = module(fade, level=ramp(4))
    assert_matches_everywhere(lower(export(model, ()), backend=backend), model, [()] * 3)


def test_different_weights_of_one_name_are_refused_for_a_data_file():
    models = [module(lambda m, x: x * m.w, w=torch.nn.Parameter(ramp(4) * k)) for k in (1, 2)]
    programs = {f"m{i}": torch.export.export(m, calls((4,))[0]) for i, m in enumerate(models)}
    with pytest.raises(UncloneError, match="'w' has different values in m0 and m1"):
        lower(programs, backend="portable", backend_config=EXTERNAL)


def total(self, x, write):
    return self.total.add_(x).sum() if write else self.total.flip(0) * x


def sharing(start, **options):
    model, ones = module(total, total=start), torch.ones_like(start)
    programs = {n: torch.export.export(model, (ones, n == "add")) for n in ("add", "scale")}
    with pytest.warns(SharedStateWarning, match="'total'.*share_memory_arenas"):
        return lower(programs, backend="portable", share_state=True, **options)


def after_adding(runner, size):
    runner.run("add", torch.ones(size), True)
    return runner.run("scale", torch.ones(size), False).unique().tolist()


def adding_and_scaling(adder, scaler):
    ones = torch.ones(3)
    return {
        "add": torch.export.export(adder, (ones, True)),
        "scale": torch.export.export(scaler, (ones, False)),
    }


def one_tensor():
    model = module(total, total=torch.zeros(3))
    return adding_and_scaling(model, model)


def two_tensors():
    return adding_and_scaling(*(module(total, total=torch.zeros(3)) for _ in range(2)))


@parameterized.expand(
    [
        (one_tensor, lower, "Several methods use the state 'total'"),
        (one_tensor, prepare, "Several methods use the state 'total'"),
        (two_tensors, lower, "'total' of add and 'total' of scale are different tensors"),
        (two_tensors, prepare, "are different tensors"),
        (two_tensors, functools.partial(lower, caller_cache=True), "are different tensors"),
    ]
)
def test_sharing_that_nobody_asked_for_is_refused(make, take, cause):
    with pytest.raises(UncloneError, match=f"{cause}.*share_state=True"):
        take(make())


@parameterized.expand(
    [
        (one_tensor, {"caller_cache": True}),
        (two_tensors, {"share_state": True}),
        (two_tensors, {"caller_cache": True, "share_state": True}),
    ]
)
@pytest.mark.filterwarnings("ignore:Methods share")
def test_sharing_that_is_asked_for(make, options):
    assert after_adding(Runner(lower(make(), backend="portable", **options)), 3) == [1]


def test_an_updated_attribute_is_known_under_another_name():
    adder, scaler = module(total), module(lambda m, x, _: m.other * x)
    adder.total = scaler.other = torch.zeros(3)
    with pytest.raises(UncloneError, match="'total' of add and 'other' of scale are one tensor"):
        lower(adding_and_scaling(adder, scaler), share_state=True)


def test_shared_state_is_in_the_report():
    (needed,) = json.loads(sharing(torch.ones(3)).report.to_json())["requirements"]
    assert (needed["kind"], needed["states"]) == ("shared_arenas", ["total"])
    assert "share_memory_arenas" in needed["message"]


def test_state_of_one_method_needs_nothing():
    writer, other = module(total, total=torch.zeros(3)), stepped(1)
    programs = {
        "add": torch.export.export(writer, (torch.ones(3), True)),
        "other": torch.export.export(other, (torch.ones(4),)),
    }
    with warnings.catch_warnings():
        warnings.simplefilter("error", SharedStateWarning)
        assert lower(programs, backend="portable").report.requirements == []


@needs_arm
def test_only_a_module_that_shares_its_arenas_shares_state():
    lowered = sharing(torch.ones(3))
    assert after_adding(ArmRunner(lowered, arena="shared"), 3) == [2]
    assert after_adding(ArmRunner(lowered, arena="default"), 3) == [1]


def mapped(*banks):
    memories = TargetMemoryMap([Bank(f"bank{i}", size, mem_id=i) for i, size in banks])
    planner = ArenaPlanner(memory_map=memories, share_mutable_buffers=True)
    return {"backend_config": ExecutorchBackendConfig(memory_planning_pass=planner)}


@parameterized.expand(
    [
        ("fast_and_slow", [(1, 256), (2, 4096)]),
        ("second_is_fast", [(2, 700), (1, 4096)]),
        ("no_second", [(1, 256), (3, 4096)]),
    ]
)
def test_with_a_memory_map_state_stays_where_module_shares_it(_, banks):
    lowered = sharing(torch.ones(64), **mapped(*banks))
    for method in pte.read_program(lowered.buffer).methods.values():
        assert method.tensor(0).mem_id == 2
        assert all(method.arenas.get(mem_id, 0) <= size for mem_id, size in banks)
    assert after_adding(Runner(lowered), 64) == [2]
    if not why_unavailable():
        assert after_adding(ArmRunner(lowered, arena="shared"), 64) == [2]


def test_a_bank_too_small_for_shared_state_is_named():
    with pytest.raises(UncloneError, match="'bank2'.*short.*share"):
        sharing(torch.ones(64), **mapped((1, 4096), (2, 128)))


def test_a_weight_in_a_separate_file_can_be_returned(tmp_path):
    def forward(self, x):
        self.total.add_(x)
        return self.table * x, self.table, self.weight, self.total

    members = {"table": ramp(4), "weight": torch.nn.Parameter(-ramp(4)), "total": ramp(4) * 3}
    model, all_calls = module(forward, **members), calls((4,))
    lowered = lower(export(model, all_calls[0]), backend_config=EXTERNAL)
    data_path = write_external_constants(lowered, tmp_path)
    assert_matches_everywhere(lowered, model, all_calls, data_path)


def test_a_method_that_ignores_shared_state_loads_beside_external_constants(tmp_path):
    adding = module(lambda m, x: m.total.add_(x) * 2, total=torch.zeros(4))
    ignoring = module(lambda m, x: x * 3)
    ignoring.register_buffer("total", adding.total)
    ones = (torch.ones(4),)
    programs = {
        "add": torch.export.export(adding, ones),
        "other": torch.export.export(ignoring, ones),
    }
    config = ExecutorchBackendConfig(external_constants=True)
    lowered = lower(programs, backend="portable", backend_config=config)
    runner = Runner(lowered, data_path=write_data(lowered.manager, str(tmp_path)))
    assert [runner.run(name, *ones)[0] for name in ("add", "other", "add")] == [2, 3, 4]
