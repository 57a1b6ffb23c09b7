import pytest
import torch
from harness import BACKENDS, calls, checked, decisions, instructions, module, ramp
from parameterized import parameterized

from unclone.backends import Runner, UncloneError

SHAPE = (64, 48)
STATE_BYTES = 64 * 48 * 4
WHOLE = {"copy_", "copy", "clone", "_clone_dim_order", "where", "index_put", "slice_scatter"}

# Statements on the state `x`, with a row `v`, two positions `i` and one position `k`.
UPDATES = {
    "element": "x[1, 2] = v[0]",
    "element_accumulates": "x[-1, 2] += v[0]",
    "row": "x[2] = v",
    "row_scalar": "x[2] = 3",
    "column_accumulates": "x[:, 2] += v[0]",
    "block": "x[3:5, 4:12] *= v[:8]",
    "steps": "x[1:9:4, ::16] = v[:3]",
    "through_transpose": "x.t()[5, :48] = v",
    "through_view": "x.view(8, 8, 48)[2, 3].add_(v)",
    "diagonal": "x.diagonal().sub_(v)",
    "run_time_element": "x[k, k] += v[0]",
    "run_time_column": "x[:, k] = v[1]",
    "index": "x[i] = v",
    "index_pairs": "x[i, i] = v[:2]",
    "index_in_a_row": "x[3][i] = v[:2]",
    "index_accumulates": "x.index_put_((i * 0 - 2,), v.expand(2, 48), accumulate=True)",
    "index_add": "x.index_add_(0, i.abs(), v.expand(2, 48), alpha=2)",
    "index_copy": "x.index_copy_(0, i.abs(), v.expand(2, 48))",
    "index_fill": "x.index_fill_(1, i.abs(), 0.5)",
    "casts": "x[2] = (v * 9).long()",
}


def inputs(*leading):
    positions = [([1, -3], 2), ([-1, 4], -5), ([7, 2], 0)]
    return [
        (*given, torch.tensor(i), torch.tensor(k))
        for given, (i, k) in zip(calls(*leading, (48,)), positions, strict=True)
    ]


def with_state(statement, result="x.sum(0)"):
    scope = {"torch": torch}
    exec(f"def forward(self, v, i, k):\n x = self.x\n {statement}\n return {result}", scope)
    return module(scope["forward"], x=ramp(*SHAPE).sin())


def with_input(statement, result="x.sum(0)"):
    scope = {"torch": torch}
    exec(f"def forward(self, x, v, i, k):\n {statement}\n return {result}", scope)
    return module(scope["forward"])


def assert_in_place(lowered, arena):
    assert not WHOLE & set(instructions(lowered))
    assert lowered.report.stats.bytes_copied < STATE_BYTES / 6
    assert lowered.report.stats.arena < arena + STATE_BYTES / 4


@parameterized.expand([(name, s, BACKENDS[n % 2]) for n, (name, s) in enumerate(UPDATES.items())])
def test_a_buffer_is_updated_in_place(_, statement, backend):
    assert_in_place(checked(with_state(statement), inputs(), backend=backend), STATE_BYTES)


@parameterized.expand([(name, s, BACKENDS[~n % 2]) for n, (name, s) in enumerate(UPDATES.items())])
@pytest.mark.version_independent
def test_a_donated_input_is_updated_in_place(_, statement, backend):
    assert_in_place(checked(with_input(statement), inputs(SHAPE), backend=backend, donate=["x"]), 0)


def test_a_dying_intermediate_is_updated_in_place():
    model = with_input("x = x.sin(); x[2, 3:9] += v[:6]; x[:, k] = 1")
    assert_in_place(checked(model, inputs(SHAPE), backend="portable"), STATE_BYTES)


ORDERS = {
    "read_first": ("y = x[0, 0].clone(); x[0, 0] += 1", "y, x"),
    "view_first": ("y = x[0, 0]; x[0, 0] += 1", "y, x"),
    "write_first": ("x[0, 0] += 1; y = x[0, 0]", "y, x"),
    "snapshot_read_late": ("old = x.clone(); x[0, 0] += 1", "old[0, 0] * x[0, 0], x"),
}


@parameterized.expand([(name, *case, b) for name, case in ORDERS.items() for b in BACKENDS])
@pytest.mark.version_independent
def test_source_order_does_not_matter(_, statement, result, backend):
    as_buffer = checked(with_state(statement, result), inputs(), backend=backend)
    donated = checked(with_input(statement, result), inputs(SHAPE), backend=backend, donate=["x"])
    for lowered, arena in ((as_buffer, STATE_BYTES), (donated, 0)):
        assert lowered.report.stats.bytes_copied < 64
        assert lowered.report.stats.arena < arena + 512


@parameterized.expand(
    [
        ("index_put", "new = x.index_put((i[:1], i[1:]), v[:1])"),
        ("select_scatter", "new = x.select_scatter(x[0].select_scatter(x[0, 0] + 1, 0, 0), 0, 0)"),
    ]
)
def test_a_functional_update_reuses_the_donated_input(_, statement):
    model, all_calls = with_input(statement, "new, x[0, 0] * 2"), inputs(SHAPE)
    lowered = checked(model, all_calls, donate=["x"])
    assert_in_place(lowered, 0)
    assert lowered.report.donations[0].outputs == [0]


def factorize(self, x, y, k, i):
    v = x[k, i].clone()
    x[k, i] = 0
    x[:, i] -= x @ x[k]
    x[:, i] /= torch.sqrt(v + x[k, i] + 99)
    y -= x[:, i] ** 2


def factorize_functionally(self, x, y, k, i):
    v = x[k, i]
    x = x.index_put((k, i), torch.zeros(()))
    x = x.select_scatter(x[:, i] - x @ x[k], 1, i.item())
    x = x.select_scatter(x[:, i] / torch.sqrt(v + x[k, i] + 99), 1, i.item())
    return x, y - x[:, i] ** 2


@parameterized.expand(
    [(f.__name__, f, b) for f in (factorize, factorize_functionally) for b in BACKENDS]
)
@pytest.mark.version_independent
def test_factorization_needs_no_large_temporary(_, forward, backend):
    all_calls = [
        (*given, torch.tensor(k), torch.tensor(i))
        for given, (k, i) in zip(calls((64, 64), (64,)), [(1, 2), (-1, 5), (7, -7)], strict=True)
    ]
    lowered = checked(module(forward), all_calls, backend=backend, donate=["x", "y"])
    assert_in_place(lowered, 0)
    assert [donation.outputs for donation in lowered.report.donations] == [[0], [1]]


@parameterized.expand([("too_large", 48), ("too_small", -49)])
def test_an_index_out_of_range_is_an_error_not_another_element(_, position):
    runner = Runner(checked(with_state("x[k * 0 + 5, k] = v[0]"), inputs()))
    with pytest.raises(UncloneError, match="runtime failed"):
        runner(torch.ones(48), torch.tensor([0, 1]), torch.tensor(position))


@parameterized.expand(
    [
        (f"{name}_{backend}", statement, backend, left)
        for name, statement, lefts in [
            ("elementwise", "x.mul_(0.5).add_(v)", (0, 0)),
            ("from_other_values", "x.copy_(v.sigmoid() * torch.ones(64, 1).cumsum(0))", (0, 0)),
            ("read_before_the_writer", "x.copy_(self.linear(x).tanh())", (0, 0)),
            ("writer_may_be_fused", "x.copy_(self.linear(x).relu())", (0, 1)),
            ("writer_reads_all_of_it", "x.copy_(self.linear(x))", (1, 1)),
            ("moves_its_own_elements", "x.copy_(x.t().reshape(64, 48))", (1, 1)),
        ]
        for backend, left in zip(BACKENDS, lefts, strict=True)
    ]
)
@pytest.mark.version_independent
def test_a_whole_new_state_is_written_straight_into_its_buffer(_, statement, backend, left):
    model = with_state(statement)
    model.linear = torch.nn.Linear(48, 48).requires_grad_(False)
    found = instructions(checked(model, inputs(), backend=backend))
    assert sum(map(found.count, WHOLE | {"view_copy"})) == left


def squared_then_averaged(self, v):
    self.s.copy_(self.s * self.s)
    return self.s.mean([2, 3], keepdim=True) + v


def read_beside_the_update(self, v):
    old = self.s.sigmoid()
    self.s.add_(v)
    return old


def only_updated(self, v):
    self.s.copy_(self.s * 0.5 + self.s.sin() * v)
    return v.tanh()


@parameterized.expand(
    [
        (f"{forward.__name__}_{size}", forward, size, copies, delegates)
        for forward, size, copies, delegates in [
            (only_updated, 4, 0, 1),
            (squared_then_averaged, 4, 1, 1),
            (read_beside_the_update, 4, 1, 1),
            (squared_then_averaged, 64, 0, 2),
            (read_beside_the_update, 64, 0, 2),
        ]
    ]
)
def test_a_delegate_overwrites_state_only_if_no_order_or_fusion_could_matter(
    _, forward, size, copies, delegates
):
    model = module(forward, s=ramp(1, 1, size, size).cos())
    found = instructions(checked(model, calls((1,))))
    assert (found.count("copy_"), found.count("XnnpackBackend")) == (copies, delegates)


def test_a_needed_snapshot_names_the_write_and_the_read():
    def forward(self, v, i, k):
        old = self.x.clone()
        self.x[i] = v
        return (old - self.x).sum()

    lowered = checked(module(forward, x=ramp(*SHAPE)), inputs(), backend="portable")
    (kept,) = [d for d in decisions(lowered, "kept") if d.bytes == STATE_BYTES]
    first = forward.__code__.co_firstlineno
    assert kept.source == f"{__file__}:{first + 1}"
    assert kept.write == f"aten.index_put at {__file__}:{first + 2}"
    assert kept.read == f"aten.sub at {__file__}:{first + 3}"


@parameterized.expand(BACKENDS)
def test_a_dynamic_number_of_rows_goes_into_a_cache(backend):
    def forward(self, rows, position):
        start = position.item()
        torch._check(start >= 0)
        torch._check(start + rows.shape[0] <= 64)
        self.x.narrow(0, start, rows.shape[0]).copy_(rows)
        return self.x.sum(0)

    all_calls = [(calls((n, 48))[0][0], torch.tensor(at)) for n, at in ((3, 0), (1, 63), (4, 9))]
    dynamic = [{0: torch.export.Dim("rows", min=1, max=4)}]
    model = module(forward, x=ramp(*SHAPE))
    assert_in_place(checked(model, all_calls, dynamic, backend=backend), STATE_BYTES)
