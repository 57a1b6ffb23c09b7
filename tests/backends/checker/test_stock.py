"""Programs as stock ExecuTorch plans them: the checker's verdict is the runtime's."""

import checker_cases as cases
import torch
from editable_plans import Case, floats, ramp
from parameterized import parameterized


def _with_options(case, **options):
    return Case(case.functions["forward"], case.inputs, case.buffers, case.dynamic, **options)


def _slice_by_value(self, x, length):
    count = length.item()
    torch._check(count >= 1)
    torch._check(count <= 6)
    return x[:count].clone().view(-1).sin()


def _many_kinds_of_argument(self, x):
    normal = torch.nn.functional.layer_norm(x, (4,))
    values, indices = normal.topk(2)
    filled = x.masked_fill(x > 0.5, float("-inf")).to(torch.float64)
    return values, indices, filled, torch.nn.functional.gelu(x, approximate="tanh"), *x.unbind(0)


CORRECT = {
    name: getattr(cases, name)
    for name in (
        *("chain", "pieces", "layouts", "dynamic", "stateful", "swapping", "caller_owned"),
        *("branching", "mapping", "scanning", "delegated", "shared_state"),
    )
} | {
    "reinplaced": _with_options(cases.stateful, config={"run_reinplace_pass": True}),
    "unplanned_outputs": _with_options(cases.chain, alloc_graph_output=False),
    "slice_by_value": Case(_slice_by_value, lambda step: (ramp(6, 4), torch.tensor([step + 2]))),
    "many_kinds_of_argument": Case(_many_kinds_of_argument, floats((3, 4))),
}


@parameterized.expand(list(CORRECT))
def test_correct_program_is_clean(name):
    plan = CORRECT[name].plan()
    assert plan.matches_eager()
    assert plan.findings() == []
    assert plan.findings_from_file() == []


def test_overlapping_cond_results_show_in_the_file_alone():
    plan = cases.two_conds.plan()
    assert not plan.matches_eager()
    for findings in (plan.findings(), plan.findings_from_file()):
        assert [(f.kind, f.instruction) for f in findings] == [
            ("wrong-value", plan.position("sub"))
        ]
    assert str(findings[0]).startswith(f"forward, instruction {plan.position('sub')}: wrong-value")


def test_unshared_state_under_another_methods_temporaries():
    plan = cases.unshared_state.plan()
    for findings in (plan.findings(), plan.findings_from_file()):
        assert [(f.kind, f.method) for f in findings] == [("shared-state", "other")]


def test_mutating_custom_operator_and_random_draws_are_clean():
    for case in (cases.custom_mutation, cases.two_draws):
        assert case.plan().findings() == case.plan().findings_from_file() == []
