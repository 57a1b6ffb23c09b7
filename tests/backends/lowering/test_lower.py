import gc
import json
import re
from collections import Counter

import pytest
import torch
from executorch.exir import to_edge
from harness import BACKENDS, calls, checked, export, module, pure, ramp
from parameterized import parameterized
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan

from unclone.backends import UncloneError, lower, pte
from unclone.backends.memory import sharing
from unclone.backends.stock import lower_stock
from unclone.fx_passes.core import programs, versions


def busy(self, x, y):
    y.mul_(2)
    self.state[0] = x.clone()[1] @ self.weight.t()
    return self.state.sum(0), x, y + 1


def busy_program():
    model = module(busy, state=ramp(4, 4), weight=torch.nn.Parameter(ramp(4, 4)))
    return export(model, calls((3, 4), (2,))[0])


@parameterized.expand(BACKENDS)
def test_the_program_is_left_unchanged(backend):
    program = busy_program()

    def describe():
        metadata = [sorted(node.meta) for node in program.graph.nodes]
        state = {name: tensor.tolist() for name, tensor in program.state_dict.items()}
        return str(program), metadata, state, list(program.constants)

    before = describe()
    first = lower(program, backend=backend)
    assert describe() == before
    assert lower(program, backend=backend).buffer == first.buffer


@parameterized.expand(BACKENDS)
def test_the_interface_is_stocks(backend):
    def interface(buffer):
        return {
            name: [
                [(m.values[i].shape, m.values[i].dtype) for i in side]
                for side in (m.inputs, m.outputs)
            ]
            for name, m in pte.read_program(buffer).methods.items()
        }

    ours = lower(busy_program(), backend=backend, constant_methods={"table": ramp(2)})
    stock = lower_stock(busy_program(), backend=backend, constant_methods={"table": ramp(2)})
    assert interface(ours.buffer) == interface(stock.buffer)


def test_the_report_is_json_with_a_version():
    report = json.loads(lower(busy_program()).report.to_json())
    assert report["format_version"] == 1
    assert {"removed", "kept", "reused"} <= {entry["action"] for entry in report["decisions"]}
    assert all({"op", "reason", "bytes", "source"} <= entry.keys() for entry in report["decisions"])


def test_zero_state_is_not_stored_and_other_state_is():
    sizes = [
        len(
            checked(module(lambda s, x: s.state.add_(x).sum(), state=state), calls((64, 64))).buffer
        )
        for state in (torch.zeros(64, 64), -torch.zeros(64, 64))
    ]
    assert sizes[0] < 64 * 64 * 4 < sizes[1]


def test_a_wrong_plan_is_an_error_and_never_a_file(monkeypatch):
    monkeypatch.setattr(sharing.Sharing, "_clobbers", lambda *_: False)
    program = export(pure(lambda x: x.sin().cos() + x), calls((4, 4))[0])
    with pytest.raises(UncloneError, match="checker could not prove"):
        lower(program, backend="portable")


def update_in_a_list(self, x):
    return self.held[0].add_(x) * 2


def update_of_a_parameter(self, x):
    with torch.no_grad():
        self.weight[0].add_(x)
    return self.weight.sum(0)


def update_with_gradients(self, x):
    self.state.copy_(x @ self.weight + self.state)
    return self.state * 2


def cast_inside_no_grad(self, x):
    with torch.no_grad():
        self.state.copy_((x * 9).long()[0])
    return self.state / 2


@parameterized.expand(
    [
        (f.__name__, f)
        for f in (
            update_in_a_list,
            update_of_a_parameter,
            update_with_gradients,
            cast_inside_no_grad,
        )
    ]
)
def test_whatever_is_updated_is_state(_, forward):
    model = module(forward, weight=torch.nn.Parameter(ramp(3, 3)), state=ramp(3))
    model.held = [ramp(3)]
    checked(model.requires_grad_(True), calls((3,)))


def aliased_state():
    model = module(lambda self, x: self.whole.add_(x) * self.part, whole=torch.ones(3))
    model.register_buffer("part", model.whole[:1])
    return torch.export.export(model, (torch.ones(3),))


@parameterized.expand(
    [
        ("module", lambda: pure(torch.sin), {}, "Expected an ExportedProgram"),
        ("no_methods", dict, {}, "nothing to lower"),
        ("backend", busy_program, {"backend": "gpu"}, "Unknown backend 'gpu'"),
        ("edge", lambda: to_edge(busy_program()).exported_program(), {}, "already been through"),
        (
            "no_kernel",
            lambda: export(pure(torch.lgamma), (torch.ones(3),)),
            {},
            "no kernel for .*lgamma",
        ),
        ("aliased_state", aliased_state, {}, "shares storage"),
    ]
)
def test_bad_input(_, make, options, message):
    with pytest.raises(UncloneError, match=message):
        lower(make(), **options)


def test_a_graph_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(programs, "MOST_NODES", 3)
    with pytest.raises(UncloneError, match="the limit is 3"):
        lower(busy_program())


@parameterized.expand(
    [
        ("1.6.0", "2.14.1", "needs torch 2.15"),
        ("1.5.1", "2.15.0+cpu", "needs torch 2.14"),
        ("1.4.1", "2.13.0", "needs 1.6.x or 1.5.1"),
    ]
)
def test_a_mismatched_pair_names_the_right_one(executorch, torch_version, message):
    with pytest.raises(UncloneError, match=message):
        versions.require_matching(executorch, torch_version)


@parameterized.expand([(True,), (False,)])
def test_the_cycle_collector_is_left_as_it_was(enabled):
    program = export(pure(torch.sin), calls((4,))[0])
    (gc.enable if enabled else gc.disable)()
    try:
        lower(program, backend="portable")
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


@parameterized.expand(
    [
        ("reflection", lambda x: torch.nn.functional.pad(x, (1, 1), "reflect")),
        ("replication", lambda x: torch.nn.functional.pad(x[None], (1, 1, 1, 1), "replicate")),
        ("loop", lambda x: map_rows(torch.sin, x)),
        ("carry", lambda x: scan(lambda sum, row: (sum + row, sum * row), x[0].sin(), x)[1]),
        ("selection", lambda x: torch.where(x > 0, x, x.flip(0))),
    ]
)
def test_what_a_budget_counts_is_listed(_, function):
    report = checked(pure(function), calls((3, 4)), backend="portable").report
    assert report.stats.copies and report.remaining_copies()
    operators = report.stats.methods[0].operators.items()
    counted = {re.split("::|[.]", name)[1]: one.count for name, one in operators if one.is_copy}
    assert Counter(copy.op.rpartition(".")[2] for copy in report.remaining_copies()) == counted
    assert sum(copy.bytes for copy in report.remaining_copies()) == report.stats.bytes_copied
