import pytest
import torch
from aliasing_cases import CASES
from executorch.exir import to_edge
from harness import calls, export, instructions, kinds, module, pure
from parameterized import parameterized

from unclone.backends import JoinPartitions, lower
from unclone.fx_passes import RemoveCopies
from unclone.fx_passes.core.rule import Dialect, rule
from unclone.fx_passes.passes import CopyPass

pytestmark = pytest.mark.version_independent


def nested(x):
    """Each level cancels only once the one inside it has gone."""
    for _ in range(4):
        x = x.permute(1, 2, 0).clone(memory_format=torch.contiguous_format).view(-1).view(4, 4, 4)
    for _ in range(4):
        x = (x.reshape(16, 4) * 1).reshape(4, 4, 4).permute(2, 0, 1)
    return x.sin()


def test_the_clean_up_runs_until_nothing_is_left():
    program = to_edge(export(pure(nested), calls((4, 4, 4))[0])).exported_program()
    assert kinds(RemoveCopies()(program).exported_program) == {"sin": 1}


@parameterized.expand([name for name in list(CASES)[:42:3] if "while" not in name])
def test_a_second_run_changes_nothing(name):
    make_module, make_inputs, dynamic = CASES[name]
    program = to_edge(export(make_module(), make_inputs(0), dynamic)).exported_program()
    for kind in (RemoveCopies, JoinPartitions):
        program = kind()(program).exported_program
        again = kind()
        assert str(again(program).exported_program.graph) == str(program.graph)
        assert {decision.action for decision in again.record} <= {"kept"}


@parameterized.expand(
    [
        ("aten_on_aten", Dialect.ATEN, True, False, True),
        ("edge_on_aten", Dialect.EDGE, True, False, False),
        ("inexact", Dialect.ANY, False, False, True),
        ("inexact_when_exact_is_asked", Dialect.ANY, False, True, False),
        ("exact_when_exact_is_asked", Dialect.ANY, True, True, True),
    ]
)
def test_a_rule_runs_where_it_declares(_, dialect, exact, asked, runs):
    seen = []
    one = type("Pass", (CopyPass,), {"rules": (rule(dialect, exact=exact)(seen.append),)})
    one(exact=asked)(export(pure(torch.sin), calls((4,))[0]))
    assert bool(seen) == runs


def test_a_decomposed_linear_stays_whole_only_for_a_backend_that_may_match_it():
    model = module(
        lambda m, x: m.second(m.first(x)),
        **dict.fromkeys(("first", "second"), torch.nn.Linear(4, 4)),
    )
    program = export(model, calls((2, 3, 4))[0])
    assert kinds(RemoveCopies()(to_edge(program).exported_program()).exported_program)["view"] == 4
    portable = lower(program, backend="portable")
    assert any(decision.reason == "the views cancel" for decision in portable.report.decisions)
    assert instructions(portable) == ["addmm", "addmm"]
