"""Recurrent layers, counted `while_loop`s, and what happens to the bodies of control flow."""

import pytest
import torch
from arm_host import arm_runners
from executorch.runtime import Runtime
from harness import (
    BACKENDS,
    assert_matches_everywhere,
    calls,
    checked,
    export,
    instructions,
    module,
    pure,
    ramp,
)
from parameterized import parameterized
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop
from torch.export import Dim
from torch.export._patches import register_lstm_while_loop_decomposition
from torch.utils._pytree import tree_leaves

from unclone.backends import Runner, UncloneError, lower, pte
from unclone.backends.runtime.loaded_method import CallFailed
from unclone.backends.stock import lower_stock
from unclone.fx_passes import recurrent_loops
from unclone.fx_passes.core import compat

LENGTH = Dim("length", min=1, max=12)
DELEGATE = "XnnpackBackend"


def in_loop(lowered):
    """The instructions of the first loop."""
    listed = pte.read_program(lowered.buffer).methods["forward"].instructions
    end, jump = next((at, i) for at, i in enumerate(listed) if i.kind == "jump" and i.target < at)
    # Counted from the end, since those names leave out the check of sizes at the start.
    return instructions(lowered)[jump.target - len(listed) : end - len(listed) or None]


def sequences(*lengths, shape=(2, 5), dim=0):
    return [calls((*shape[:dim], length, *shape[dim:]))[0] for length in lengths]


def recurrent(layer):
    return module(lambda self, x: self.layer(x), layer=layer)


@parameterized.expand(
    [
        ("lstm", lambda: nn.LSTM(5, 4, 2, batch_first=True), "xnnpack"),
        ("lstm_projected", lambda: nn.LSTM(5, 6, proj_size=3, bias=False), "xnnpack"),
        ("gru_both_ways", lambda: nn.GRU(5, 4, bidirectional=True), "xnnpack"),
        ("rnn_relu", lambda: nn.RNN(5, 4, nonlinearity="relu"), "xnnpack"),
        ("rnn_tanh", lambda: nn.RNN(5, 4), "portable"),
    ]
)
def test_a_recurrent_layer_takes_any_length(_, make, backend):
    torch.manual_seed(0)
    model = recurrent(make())
    dim = int(model.layer.batch_first)
    given = sequences(6, 12, 1, 3, dim=dim)
    with recurrent_loops():
        program = export(model, given[0], [{dim: LENGTH}])
    lowered = lower(program, backend=backend)
    assert_matches_everywhere(lowered, model, given)
    turn = in_loop(lowered)
    assert "permute_copy" not in turn
    assert (turn.count(DELEGATE), "addmm" in turn) == (
        (1, False) if backend == "xnnpack" else (0, True)
    )


@parameterized.expand([("as_exported", False), ("as_a_while_loop", True)])
def test_an_lstm_exported_with_torchs_own_switch(_, decomposed):
    if decomposed and compat.EXECUTORCH_VERSION.startswith("1.5"):
        pytest.skip("the passes of ExecuTorch 1.5 cannot replay a carry of dynamic size")
    model, given = recurrent(nn.LSTM(5, 4)), sequences(6, 12, 2)
    with register_lstm_while_loop_decomposition():
        program = export(model, given[0], [{0: LENGTH}])
        program = program.run_decompositions() if decomposed else program
    lowered = lower(program)
    assert_matches_everywhere(lowered, model, given)
    assert DELEGATE in in_loop(lowered)


def test_a_fixed_length_costs_no_more_instructions_when_it_is_longer():
    model = recurrent(nn.GRU(5, 4))
    short, long = (instructions(checked(model, sequences(n, n))) for n in (9, 60))
    assert short == long


def test_the_batch_may_be_dynamic_too():
    model = recurrent(nn.LSTM(5, 4))
    given = [calls((length, batch, 5))[0] for length, batch in ((6, 3), (2, 4), (12, 2), (3, 3))]
    with recurrent_loops():
        program = export(model, given[0], [{0: LENGTH, 1: Dim("batch", min=2, max=4)}])
    assert_matches_everywhere(lower(program), model, given)


@parameterized.expand([("one_step", 1, {}), ("a_few", 3, {}), ("exact", 9, {"exact": True})])
def test_no_loop(_, length, options):
    lowered = checked(recurrent(nn.RNN(5, 4)), sequences(length, length), **options)
    assert "jump_false" not in instructions(lowered)


@parameterized.expand(BACKENDS)
def test_invariants_and_the_projection_leave_a_scan(backend):
    def forward(self, h, xs):
        def step(h, x):
            h = torch.tanh(self.given(x) + h @ (self.own * 0.5).t())
            return h, h.clone()

        return scan(step, h, xs)

    model = module(forward, given=nn.Linear(5, 4), own=nn.Parameter(torch.randn(4, 4)))
    lowered = checked(model, calls((2, 4), (7, 2, 5)), backend=backend)
    work = [
        name
        for name in in_loop(lowered)
        if name in ("mm", "addmm", "mul", "permute_copy", DELEGATE)
    ]
    assert work == ([DELEGATE] if backend == "xnnpack" else ["mm"])
    moved = [d for d in lowered.report.decisions if "at once" in d.reason or "once," in d.reason]
    assert moved and all("test_loops.py" in str(d.source) for d in moved), moved


def test_what_depends_on_the_carry_or_is_random_stays_in_the_loop():
    def forward(self, h, xs):
        return scan(
            lambda h, x: (self.layer(x + h), (self.layer.bias + torch.rand(4) * 0) + x), h, xs
        )

    model = module(forward, layer=nn.Linear(4, 4))
    assert {"addmm", "rand"} <= set(
        in_loop(checked(model, calls((4,), (3, 4)), backend="portable"))
    )


def _branches(self, x, y):
    def deep(x):
        return self.second(self.first(x).relu())

    return torch.cond(y.sum() > 0, deep, lambda x: self.first(x).sigmoid(), (x,)) + self.first(x)


def _nested(self, x, y):
    def row(v):
        return torch.cond(v.sum() > 0, lambda: self.first(v).tanh(), lambda: self.second(v) * y)

    return map_rows(row, x)


@parameterized.expand([("cond", _branches), ("cond_in_map", _nested)])
def test_bodies_are_delegated(_, forward):
    model = module(forward, first=nn.Linear(4, 4), second=nn.Linear(4, 4))
    lowered = checked(model, calls((3, 4), (4,), count=5))
    assert not {"addmm", "mm", "relu", "sigmoid", "tanh"} & set(instructions(lowered))


def test_keep_portable_covers_a_body():
    model = module(_branches, first=nn.Linear(4, 4), second=nn.Linear(4, 4))
    assert "addmm" in instructions(checked(model, calls((3, 4), (4,)), keep_portable=["cond"]))


def test_state_that_a_body_reads_is_not_packed_as_a_weight():
    def forward(self, xs):
        self.weight.add_(1)
        return scan(lambda h, x: ((h @ self.weight + x).tanh(), h.sum()), torch.ones(1, 4), xs)

    checked(module(forward, weight=torch.randn(4, 4)), calls((3, 1, 4)))


def _fills(table, xs):
    def step(carry, x):
        table, at = carry
        return (table.index_put((at,), x[None]), at + 1), x.sum()

    return scan(step, (table, torch.zeros(1, dtype=torch.long)), xs)


def _reads_the_old_value_too(table, xs):
    return scan(lambda table, x: ((new := table + x), new.flip(0) - table), table, xs)


def _swaps(table, xs):
    return scan(lambda pair, x: ((pair[1] + x, pair[0] * 0.5), x.sum()), (table, table * 2), xs)


@parameterized.expand(
    [
        (function.__name__, function, backend, in_place)
        for function, in_place in (
            (_fills, True),
            (_reads_the_old_value_too, False),
            (_swaps, None),
        )
        for backend in BACKENDS
    ]
)
def test_a_carry_is_updated_in_place_where_that_is_safe(_, function, backend, in_place):
    model = module(lambda self, table, xs: function(table, xs))
    lowered = checked(model, calls((64, 16), (5, 16)), backend=backend)
    method = pte.read_program(lowered.buffer).methods["forward"]
    copies = [
        [method.tensor(at) for at in i.args[:2]]
        for i in method.instructions
        if i.op == "aten::copy_"
    ]
    target, source = [pair for pair in copies if pair[0].shape == (64, 16)][-1]
    assert in_place in (None, target.offset == source.offset)


def _counting(start, goes_on, step):
    def forward(self, x):
        def body(i, h):
            return i + step, self.layer(h).tanh() + i

        return while_loop(lambda i, h: goes_on(i, x), body, (start(), x))[1]

    return module(forward, layer=nn.Linear(5, 5))


@parameterized.expand(
    [
        ("up", lambda: torch.tensor(0), lambda i, x: i < 3, 1),
        ("down_to_and_with", lambda: torch.full([], 7), lambda i, x: i >= 1, -3),
        ("to_a_size", lambda: torch.tensor(0), lambda i, x: x.shape[0] > i, 2),
        ("python_int", lambda: 1, lambda i, x: i <= 3, 1),
    ]
)
def test_a_while_loop_that_counts_is_lowered(_, start, goes_on, step):
    lowered = checked(_counting(start, goes_on, step), sequences(4, 7, 2), [{0: LENGTH}])
    assert DELEGATE in in_loop(lowered)


@parameterized.expand([("literal", lambda: torch.tensor(0)), ("filled", lambda: torch.full([], 0))])
def test_a_counter_that_indexes_is_not_taken_for_its_first_value(_, start):
    def forward(self, xs):
        def body(i, total):
            at = i.item()
            torch._check(at >= 0)
            torch._check(at < 4)
            return i + 1, total * 0.5 + xs[at]

        return while_loop(lambda i, total: i < 4, body, (start(), torch.zeros(3)))[1]

    checked(module(forward), calls((4, 3)))


def test_a_carried_number_that_cannot_stay_a_tensor_is_refused():
    def forward(self, x):
        def body(i, total):
            return i + 1, total * (i.item() % 2)

        return while_loop(lambda i, total: i < 4, body, (torch.tensor(1), x))[1]

    with pytest.raises(UncloneError, match="as a Python number"):
        lower(export(module(forward), calls((3,))[0]))


def _start_changed_in_place(x):
    start = torch.zeros([], dtype=torch.long)
    start.view(1).add_(2)
    return while_loop(lambda i, h: i < 5, lambda i, h: (i + 1, h + x), (start, x.clone()))


def _bound_changed_in_place(x):
    stop = torch.full([], 2)
    stop.unsqueeze(0).mul_(2)
    first = (torch.tensor(0), x.clone())
    return while_loop(lambda i, h: i < stop, lambda i, h: (i.clone().add_(1), h + x), first)


@parameterized.expand([(_start_changed_in_place,), (_bound_changed_in_place,)])
def test_turns_are_counted_after_updates_in_place(function):
    checked(pure(function), calls((3,)), backend="portable")


def test_state_keeps_its_cast_beside_a_counted_loop():
    def forward(self, x):
        old = self.total.clone()
        _, h = while_loop(lambda i, h: i < 2, lambda i, h: (i + 1, h * 2), (torch.tensor(0), x))
        self.total.copy_(h)
        return old, self.total * 1.5

    checked(module(forward, total=torch.ones(2, 3).long()), calls((3,)), backend="portable")


@parameterized.expand(
    [
        ("gather", lambda m: m.table.gather(0, m.at.expand(1, 4)), "portable"),
        ("division", lambda m: m.at // (m.at - 5), "portable"),
        ("literal", lambda m: torch.arange(3.0)[torch.full([1], 5)], "portable"),
        ("delegated", lambda m: m.table.index_select(0, m.at).sigmoid(), "xnnpack"),
    ]
)
def test_what_would_fail_in_an_untaken_branch_is_not_run(_, failing, backend):
    def forward(self, x):
        return torch.cond(x.sum() > 99, lambda x: x * failing(self), lambda x: x * 2, (x,))

    model = module(forward, table=torch.ones(3, 4), at=torch.tensor([5]))
    checked(model, calls((1, 4)), backend=backend)


def _scans_over_indices(self, at):
    return scan(lambda h, i: (h + self.table.index_select(0, i), h * 2), torch.zeros(1, 3), at)


def _maps_within_a_map(self, at):
    def row(indices):
        return map_rows(lambda i: self.table.index_select(0, i), indices)

    return map_rows(row, at.view(2, 2, 1))


@parameterized.expand([(_scans_over_indices,), (_maps_within_a_map,)])
def test_a_call_after_one_that_failed_inside_a_loop(forward):
    model = module(forward, table=ramp(5, 3))
    first, bad, good = (torch.tensor(at)[:, None] for at in ([0] * 4, [1, 1, 1, 9], [4, 3, 2, 1]))
    program = export(model, (first,))
    lowered = lower(program, backend="portable")
    assert lowered.manager.buffer == lowered.buffer
    # The runtime as an app calls it, which shows that the file itself does this.
    method = Runtime.get().load_program(lowered.buffer).load_method("forward")
    runners = [Runner(lower_stock(program, backend="portable").buffer)]
    runners += [runner for _, runner in arm_runners(lowered)]
    for call in (lambda at: method.execute([at]), *runners):
        with pytest.raises((RuntimeError, CallFailed)):
            call(bad)
        torch.testing.assert_close(tree_leaves(call(good)), tree_leaves(model(good)))


def _in_a_branch(part):
    return torch.cond(
        part.sum() > 0,
        lambda r: r.sin().sum(0).contiguous(),
        lambda r: r.tanh().sum(0).contiguous(),
        (part,),
    )


def _beside_a_scan(part):
    def turn(carry, row):
        return (carry + (part * row).tanh().sum(0)).contiguous(), row.clone()

    return scan(turn, torch.zeros(part.shape[1:]), torch.arange(1.0, 3))[0]


def _as_a_carry(part):
    return scan(lambda carry, row: ((carry * row).tanh(), row.clone()), part, torch.ones(2))[0]


def _as_a_sequence(part):
    def turn(carry, rows):
        return (carry + rows.tanh().sum(0)).contiguous(), rows.sum()

    return scan(turn, torch.zeros(part.shape[1:]), part[None].expand(2, *part.shape))[0]


def _as_rows(part):
    def turn(carry, row):
        return (carry * 0.5 + row.tanh()).contiguous(), row.sum()

    return scan(turn, torch.zeros(part.shape[1:]), part)[0]


_PARTS = {
    "strided": lambda x: (x * 2)[::2],
    "narrow": lambda x: (x * 2)[:, 1:],
    "selected": lambda x: x[torch.arange(6) != (x.sum() > 0)][::2],
    "permuted": lambda x: x.contiguous().sin().permute(0, 3, 1, 2),
}


@parameterized.expand(
    [
        (f"{body.__name__}_{name}", body, part, backend)
        for body in (_in_a_branch, _beside_a_scan, _as_a_carry, _as_a_sequence, _as_rows)
        for name, part in _PARTS.items()
        for backend in BACKENDS
        if name != "selected" or body in (_in_a_branch, _beside_a_scan)
        # PyTorch wants a carry to keep its strides.
        if name == "permuted" or body is not _as_a_carry
    ]
)
def test_a_body_reads_a_view_of_channels_last_images(_, body, part, backend):
    torch.compiler.reset()
    images = [(x.contiguous(memory_format=torch.channels_last),) for (x,) in calls((6, 3, 4, 5))]
    checked(pure(lambda x: body(part(x))), images, backend=backend)
