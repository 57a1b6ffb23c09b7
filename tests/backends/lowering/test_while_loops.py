"""Loops whose end depends on data."""

import pytest
import torch
from executorch.export import export as export_with
from harness import BACKENDS, calls, checked, export, instructions, module, pure
from parameterized import parameterized
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop
from torch.export import Dim

from unclone.backends import Runner, UncloneError, export_recipe, lower, pte
from unclone.backends.runtime.loaded_method import CallFailed
from unclone.fx_passes.core import ops, origin, programs

LENGTH = Dim("length", min=1, max=12)


def with_turns(all_calls, *turns):
    return [(*inputs, torch.tensor(n)) for inputs, n in zip(all_calls, turns, strict=True)]


def repeated(step, first, turns):
    return while_loop(
        lambda i, h: i < turns, lambda i, h: (i + 1, step(h)), (torch.tensor(0), first)
    )[1]


@parameterized.expand(BACKENDS)
def test_any_number_of_turns_with_state_and_a_dynamic_length(backend):
    def forward(self, x, turns):
        h = repeated(lambda h: (self.layer(h) + self.total).tanh(), x, turns)
        self.total.add_(h.mean(0))
        return h, x * 2

    model = module(forward, layer=nn.Linear(5, 5), total=torch.zeros(5))
    given = with_turns([calls((n, 5))[0] for n in (4, 7, 1, 12)], 3, 0, 1, 20)
    lowered = checked(model, given, [{0: LENGTH}], backend=backend)
    assert ("addmm" in instructions(lowered)) == (backend == "portable")


@parameterized.expand(BACKENDS)
@pytest.mark.slow
@pytest.mark.long
def test_loops_within_loops_branches_and_maps(backend):
    def forward(x, turns):
        def halved_until_small(v):
            return while_loop(lambda v: v.abs().max() > 0.5, lambda v: (v * 0.5,), (v,))[0]

        def step(h):
            return torch.cond(h.sum() > 0, halved_until_small, lambda h: -3 * h, (h,)) + x

        return repeated(step, x.clone(), turns), map_rows(halved_until_small, x)

    checked(pure(forward), with_turns(calls((3, 4), count=4), 3, 0, 1, 6), backend=backend)


def _swapping(x, turns):
    first = torch.tensor(0), x.clone(), x.flip(0)
    return while_loop(lambda i, a, b: i < turns, lambda i, a, b: (i + 1, b.clone(), a + b), first)


def _counting_in_python(x, turns):
    def body(i, h):
        return i + 1, h + i * 2 % 3 + x[i % 2].abs()

    last, h = while_loop(lambda i, h: h.sum() + i < turns * 9, body, (1, x * 0))
    return h * last


def _counter_doubled_through_a_view(x, turns):
    def body(i, h):
        following = i + 1
        following.view(1).mul_(2)
        return following, h * 2

    return while_loop(lambda i, h: i < 9, body, (torch.tensor(0), x))


def _never_entered(x, turns):
    return while_loop(lambda i, h: i < 0, lambda i, h: (i + 1, h * 2), (torch.tensor(0), x))


def _perhaps_not_entered(x, turns):
    first = torch.tensor(0), x.sum()
    return while_loop(lambda i, h: i < x.shape[0] - 3, lambda i, h: (i + 1, h * 2), first)


@parameterized.expand(
    [
        (_swapping,),
        (_counting_in_python,),
        (_counter_doubled_through_a_view,),
        (_never_entered,),
        (_perhaps_not_entered,),
    ]
)
def test_carries_and_conditions(function):
    given = with_turns([calls((n,))[0] for n in (4, 2, 9)], 3, 0, 9)
    checked(pure(function), given, [{0: LENGTH}], backend="portable")


def test_a_carry_is_updated_in_place_and_the_body_keeps_its_origin():
    def forward(table, turns):
        def body(i, table):
            return i + 1, table.index_put((i[None],), table[:1].erf().clone())

        return while_loop(lambda i, _: i < turns, body, (torch.tensor(0), table))[1]

    lowered = checked(pure(forward), with_turns(calls((64, 64)), 3, 0, 64))
    method = pte.read_program(lowered.buffer).methods["forward"]
    copies = [
        list(map(method.tensor, i.args[:2])) for i in method.instructions if "::copy_" in i.op
    ]
    target, source = [pair for pair in copies if pair[0].shape == (64, 64)][-1]
    assert target.offset == source.offset
    nodes = programs.all_nodes(lowered.manager.exported_program().graph_module)
    (source,) = (origin.of(node).source for node in nodes if ops.kind(node) == "erf")
    # Export gives a body the line of its loop.
    assert source.endswith(f"test_while_loops.py:{forward.__code__.co_firstlineno + 4}")


def test_a_call_after_one_that_failed_inside():
    def forward(self, turns):
        def body(i, total):
            return i + 1, total + self.table.index_select(0, i[None])

        return while_loop(lambda i, _: i < turns, body, (torch.tensor(0), torch.zeros(1)))[1]

    model = module(forward, table=torch.arange(4.0))
    runner = Runner(lower(export(model, (torch.tensor(2),)), backend="portable"))
    with pytest.raises(CallFailed):
        runner(torch.tensor(9))
    assert runner(torch.tensor(4)).item() == 6


def test_the_recipe_refuses_it_since_it_cannot_edit_the_file():
    model = pure(lambda x, turns: repeated(torch.sin, x, turns))
    with pytest.raises(Exception, match=r"test_while_loops.py.*does not just count"):
        export_with(model, [(torch.ones(3), torch.tensor(2))], export_recipe())


@parameterized.expand(BACKENDS)
def test_a_map_of_dynamic_length(backend):
    def forward(self, x, y):
        return map_rows(lambda rows: (self.layer(rows[0]) * self.layer.bias, rows[1].sum()), (x, y))

    given = [calls((n, 3), (n, 2))[0] for n in (5, 1, 12)]
    checked(module(forward, layer=nn.Linear(3, 3)), given, [{0: LENGTH}] * 2, backend=backend)


def test_a_size_that_depends_on_data_can_enter_a_loop():
    model = pure(lambda x, turns: repeated(torch.sin, x[x > 0], turns))
    given = [(torch.tensor([1.0, sign, 3]) * sign, torch.tensor(2)) for sign in (1, -1, 0)]
    checked(model, given)


def test_no_other_loop_can_pass_for_one_that_stops_on_data():
    model = pure(lambda x: map_rows(torch.sin, x))
    with pytest.raises(UncloneError, match="cannot take a tensor of the shape"):
        lower(export(model, (torch.ones((1,) * 8 + (3,)),)))


def _with_literals(x):
    return (x * torch.tensor(0.5) + torch.tensor([1.0, 2, 3])).sin()


def _repeated(body, x, turns):
    first = torch.tensor(0), x.clone()
    return while_loop(
        lambda i, h: i < turns * torch.tensor(2), lambda i, h: (i + 1, body(h)), first
    )[1]


def _branching(x):
    return torch.cond(x.sum() > 0, _with_literals, lambda x: x - torch.tensor([3.0, 1, 2]), (x,))


@parameterized.expand(
    [
        ("cond", lambda x, turns: _branching(x), "xnnpack"),
        (
            "scan",
            lambda x, turns: scan(lambda h, r: (_with_literals(h + r), h * 2), x[0] * 1, x),
            "portable",
        ),
        ("nested", lambda x, turns: _repeated(_branching, x, turns), "portable"),
    ]
)
def test_a_body_may_hold_tensor_literals(_, forward, backend):
    all_calls = [
        (torch.rand(2, 3) * sign, torch.tensor(n)) for sign, n in ((1, 1), (-1, 2), (1, 0))
    ]
    checked(pure(forward), all_calls, backend=backend)
