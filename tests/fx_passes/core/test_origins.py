import inspect

import pytest
import torch
from executorch.devtools import Inspector
from executorch.exir import to_edge
from executorch.runtime import Runtime
from harness import calls, decisions, export, module, pure, ramp
from torch import nn

from unclone.backends import lower
from unclone.fx_passes import RemoveClones, RemoveCopies, prepare
from unclone.fx_passes.core import origin, programs

pytestmark = pytest.mark.version_independent


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(ramp(4, 4))

    def forward(self, x):
        a, b = x.clone().chunk(2)  # split
        mixed = nn.functional.scaled_dot_product_attention(a, b, b)  # attention
        projected = mixed @ self.weight.t()  # product
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (projected,)), x.clone()  # result


def line(marker):
    lines, first = inspect.getsourcelines(Block)
    return (
        f"{__file__}:{first + next(i for i, t in enumerate(lines) if t.endswith(marker + chr(10)))}"
    )


def program():
    return export(module(lambda self, x: self.block(x), block=Block()), calls((2, 3, 4))[0])


def test_every_value_keeps_its_source_line():
    edge = to_edge(prepare(program())).transform([RemoveCopies()]).exported_program()
    sources = {}
    for inner in programs.graph_modules(edge.graph_module):
        for node in inner.graph.nodes:
            is_input = node.op == "placeholder" and inner is edge.graph_module
            if node.op not in ("output", "get_attr") and (not is_input or "folded" in node.name):
                name = "body input" if node.op == "placeholder" and not is_input else node.name
                sources[name] = origin.of(node).source
    assert None not in sources.values()
    assert sources["aten__softmax_default"] == line("attention")
    assert sources["getitem"] == line("split")
    assert sources["body input"] == line("product")
    assert [s for name, s in sources.items() if "folded" in name][-1] == line("product")


def test_decisions_name_their_origin_and_successor():
    lowered = lower(program(), backend="portable")
    removed = next(d for d in decisions(lowered, "removed") if "clone" in d.op)
    assert (removed.source, removed.module, removed.node) == (line("split"), "block", "clone")
    assert removed.replaced_by == "x"
    kept = next(d for d in decisions(lowered, "kept") if "clone" in d.op and d.bytes == 96)
    assert kept.source == line("result")
    assert "share storage with an input" in kept.reason


def test_the_verifier_catches_a_lost_and_a_misfit_origin():
    def stamped():
        result = RemoveClones()(export(pure(lambda x: x.sin().sum(0)), calls((3, 4))[0]))
        graph_module = result.exported_program.graph_module
        origin.verify(graph_module)
        return graph_module, *list(graph_module.graph.nodes)[1:3]

    graph_module, sine, _ = stamped()
    del sine.meta["custom"]
    with pytest.raises(origin.LostOrigin, match="no origin"):
        origin.verify(graph_module)
    graph_module, sine, total = stamped()
    origin.succeed(total, sine)
    with pytest.raises(origin.LostOrigin, match="stands for sin"):
        origin.verify(graph_module)


def test_the_inspector_finds_the_source(tmp_path):
    def forward(self, x):
        attended = nn.functional.scaled_dot_product_attention(x, x, x)
        return attended.clone().cumsum(0)

    lowered = lower(
        export(module(forward), calls((2, 3, 4))[0]), backend="portable", generate_etrecord=True
    )
    lowered.manager.get_etrecord().save(str(tmp_path / "record.bin"))
    loaded = Runtime.get().load_program(
        lowered.buffer, enable_etdump=True, debug_buffer_size=1 << 16
    )
    loaded.load_method("forward").execute(calls((2, 3, 4))[0])
    loaded.write_etdump_result_to_file(str(tmp_path / "dump.etdp"), str(tmp_path / "debug.bin"))
    inspector = Inspector(
        etdump_path=str(tmp_path / "dump.etdp"), etrecord=str(tmp_path / "record.bin")
    )
    traces = {
        event.name: "".join(filter(None, event.stack_traces.values()))
        for block in inspector.event_blocks
        for event in block.events
    }
    assert "scaled_dot_product_attention(x, x, x)" in traces["native_call__softmax.out"]
    assert "cumsum(0)" in traces["native_call_cumsum.out"]


def test_an_assignment_is_reported_once():
    def forward(self, x):
        self.first.copy_(x.sin())
        self.second.copy_(x.cos())
        return x.mul_(2) + 1

    model = module(forward, first=torch.zeros(4), second=torch.zeros(4))
    report = lower(export(model, calls((4,))[0]), backend="portable").report
    assignments = [d.node for d in report.decisions if d.op == "aten.copy"]
    assert len(assignments) == len(set(assignments)) >= 2
