import gc

import pytest
import torch
from parameterized import parameterized
from torch import nn
from torch.export import Dim, export

from unclone.backends import lower
from unclone.backends.runtime.runner import Runner
from unclone.backends.stock import lower_stock
from unclone.fx_passes.core.errors import UncloneError

CL = torch.channels_last


def module_of(forward, **buffers):
    module = type("Model", (nn.Module,), {"forward": forward})()
    for name, value in buffers.items():
        module.register_buffer(name, value)
    return module


def lowered(forward, *args, kwargs=None, dynamic=None, **options):
    program = export(module_of(forward), args, kwargs, dynamic_shapes=dynamic)
    return lower(program, backend="portable", **options)


def ramp(*shape):
    return torch.arange(torch.Size(shape).numel()).float().reshape(shape)


@pytest.fixture(scope="class")
def runner(request):
    request.cls.runner = Runner(request.cls.build())


@pytest.mark.usefixtures("runner")
class TestStructuredArguments:
    @staticmethod
    def build():
        def forward(self, x, pair, eps, *, mode, shift):
            return {"sum": x + pair["a"] + shift, "rest": (pair["b"] * eps, None)}

        pair = {"a": ramp(2), "b": ramp(2)}
        return lowered(forward, ramp(2), pair, 1e-6, kwargs={"mode": "fast", "shift": ramp(2)})

    def test_dicts_and_keywords_in_any_order(self):
        pair = {"b": torch.full((2,), 1e6), "a": torch.ones(2)}
        result = self.runner(ramp(2), pair, 1e-6, shift=torch.ones(2), mode="fast")
        torch.testing.assert_close(result, {"sum": ramp(2) + 2, "rest": (torch.ones(2), None)})

    def test_positional_argument_by_name(self):
        pair = {"a": ramp(2), "b": ramp(2)}
        result = self.runner(ramp(2), pair, eps=1e-6, shift=ramp(2), mode="fast")
        assert torch.equal(result["sum"], 3 * ramp(2))

    @parameterized.expand(
        [
            ("float_within_the_runtimes_tolerance", {"eps": 1e-5}, "fixed at 1e-06"),
            ("other_string", {"mode": "slow"}, "fixed at 'fast'"),
            ("unknown_keyword", {"scale": 1}, r"do not match.*forward\(x, "),
            ("dtype", {"shift": ramp(2).double()}, "'shift' is torch.float64"),
            ("shape", {"shift": ramp(3)}, r"shape \[3\]"),
            ("not_a_tensor", {"shift": 1.0}, "must be a tensor"),
            ("no_data", {"shift": ramp(2).to("meta")}, "on the CPU"),
        ]
    )
    def test_refuses(self, _, change, message):
        keywords = {"eps": 1e-6, "mode": "fast", "shift": ramp(2), **change}
        with pytest.raises(UncloneError, match=message):
            self.runner(ramp(2), {"a": ramp(2), "b": ramp(2)}, **keywords)


@pytest.mark.usefixtures("runner")
class TestLayouts:
    @staticmethod
    def build():
        def forward(self, plain, last):
            return plain + plain, last + last + last

        return lowered(forward, ramp(1, 2, 3, 4), ramp(1, 2, 3, 4).contiguous(memory_format=CL))

    @parameterized.expand(
        [
            ("contiguous", lambda: ramp(1, 2, 3, 4)),
            ("channels_last", lambda: ramp(1, 2, 3, 4).contiguous(memory_format=CL)),
            ("strided", lambda: ramp(1, 2, 3, 8)[..., ::2]),
            ("expanded", lambda: ramp(4).expand(1, 2, 3, 4)),
            ("parameter", lambda: nn.Parameter(ramp(1, 2, 3, 4))),
        ]
    )
    def test_any_input_is_converted(self, _, make):
        x = make()
        torch.testing.assert_close(self.runner(x, x), (x * 2, x * 3))

    def test_outputs_survive_the_next_call(self):
        first, _ = self.runner(ramp(1, 2, 3, 4), ramp(1, 2, 3, 4))
        self.runner(-ramp(1, 2, 3, 4), ramp(1, 2, 3, 4))
        assert torch.equal(first, 2 * ramp(1, 2, 3, 4))


@pytest.mark.usefixtures("runner")
class TestMutation:
    @staticmethod
    def build():
        return lowered(lambda self, step, total: total.add_(step) * 2, ramp(3), ramp(3))

    def test_lands_in_the_callers_view(self):
        both = ramp(3, 2)
        result = self.runner(both[:, 0], both[:, 1])
        assert both.tolist() == [[0, 1], [2, 5], [4, 9]]
        assert result.tolist() == [2, 10, 18]

    def test_flat_call_returns_it_instead(self):
        total = ramp(3)
        outputs = self.runner.run_flat("forward", [torch.ones(3), total])
        assert [output.tolist() for output in outputs] == [[1, 2, 3], [2, 4, 6]]
        assert torch.equal(total, ramp(3))

    def test_refuses_an_overlap(self):
        x = ramp(4)
        with pytest.raises(UncloneError, match="'total' is mutated, and shares memory"):
            self.runner(x[:3], x[1:])


@pytest.mark.usefixtures("runner")
class TestDonation:
    @staticmethod
    def build():
        return lowered(lambda self, x, y: (x + y, y.sum()), ramp(4, 4), ramp(4, 4), donate=["x"])

    def test_output_is_the_callers_memory_and_keeps_it_alive(self):
        x = ramp(5, 4)[1:]
        address = x.data_ptr()
        result, total = self.runner(x, torch.ones(4, 4))
        del x
        gc.collect()
        self.runner(torch.zeros(4, 4), torch.zeros(4, 4))
        assert result.data_ptr() == address
        assert torch.equal(result, ramp(5, 4)[1:] + 1)
        assert total == 16

    def test_mutation_lands_in_place(self):
        def forward(self, x):
            x[1, 2] += 1
            return x[0].sum()

        runner, x = Runner(lowered(forward, ramp(4, 4), donate=[0])), torch.zeros(4, 4)
        runner(x)
        runner(x)
        assert x[1, 2] == 2 and x.sum() == 2

    @parameterized.expand(
        [
            ("same_tensor", lambda x: (x[:4], x[:4]), "shares memory with input 'y'"),
            ("partial_overlap", lambda x: (x[:4], x[3:7]), "shares memory"),
            ("overlap_with_a_converted_input", lambda x: (x[:4], x[:4].t()), "shares memory"),
            ("transposed", lambda x: (x[:4].t(), x[4:]), "cannot be copied"),
            ("dtype", lambda x: (x[:4].half(), x[4:]), "torch.float16"),
            ("requires_grad", lambda x: (nn.Parameter(x[:4]), x[4:]), "requires grad"),
        ]
    )
    def test_refuses(self, _, split, message):
        x = ramp(8, 4)
        with pytest.raises(UncloneError, match=message):
            self.runner(*split(x))
        assert torch.equal(x, ramp(8, 4))


@pytest.mark.usefixtures("runner")
class TestDynamicShapes:
    @staticmethod
    def build():
        rows = Dim("rows", min=3, max=8)
        dynamic = ({0: rows}, {0: rows}, {0: 2 * rows})
        inputs = ramp(4, 2), ramp(4, 2), ramp(8)
        return lowered(lambda self, x, y, z: x + y + z.sum(), *inputs, dynamic=dynamic)

    def test_other_size(self):
        assert torch.equal(self.runner(ramp(5, 2), ramp(5, 2), torch.zeros(10)), 2 * ramp(5, 2))

    @parameterized.expand(
        [
            ("too_large", [(9, 2), (9, 2), (18,)], "at most"),
            ("too_small", [(2, 2), (2, 2), (4,)], r"needs \w.shape\[0\] >= 3"),
            (
                "fixed_dimension",
                [(4, 1), (4, 2), (8,)],
                r"needs x.shape\[1\] == 2, and gets .*\[4, 1\]",
            ),
            ("tied_dimension", [(4, 2), (1, 2), (8,)], r"needs y.shape\[0\] == x.shape\[0\]"),
            (
                "derived_dimension",
                [(4, 2), (4, 2), (7,)],
                r"needs z.shape\[0\] == 2 ?\* ?x.shape\[0\]",
            ),
        ]
    )
    def test_refuses(self, _, shapes, message):
        with pytest.raises(UncloneError, match=message):
            self.runner(*(ramp(*shape) for shape in shapes))
        self.test_other_size()


def test_one_method_does_not_spoil_anothers_state():
    counter = module_of(lambda self, x: self.total.add_(x) * 1, total=torch.zeros(64))
    programs = {
        "count": export(counter, (ramp(64),)),
        "other": export(module_of(lambda self, x: x.sin() + x.cos()), (ramp(256),)),
    }
    options = {"backend": "portable", "constant_methods": {"version": 3}}
    for program in (lower(programs, **options), lower_stock(programs, **options).buffer):
        runner = Runner(program)
        for call in (1, 2):
            assert runner.run_flat("count", [torch.ones(64)])[-1].tolist() == [call] * 64
            runner.run("other", ramp(256))
        assert runner.run("version") == 3
        with pytest.raises(UncloneError, match="No method 'forward'. The program has"):
            runner(ramp(64))


def test_methods_share_state():
    programs = {
        "add": export(
            module_of(lambda self, x: self.total.add_(x).sum(), total=ramp(4)), (ramp(4),)
        ),
        "read": export(
            module_of(lambda self, x: self.total.mul_(x) + 0, total=ramp(4)), (ramp(4),)
        ),
    }
    runner = Runner(lower(programs, backend="portable", share_state=True))
    runner.run("add", torch.ones(4))
    assert runner.run("read", torch.ones(4)).tolist() == [1, 2, 3, 4]


def test_stock_file_with_an_unplanned_mutated_input_is_right_or_refused(tmp_path):
    from executorch.exir import ExecutorchBackendConfig, to_edge
    from executorch.exir.passes import MemoryPlanningPass

    program = export(module_of(lambda self, x: x.add_(1) * 2), (ramp(2),))
    config = ExecutorchBackendConfig(
        memory_planning_pass=MemoryPlanningPass(alloc_graph_input=False)
    )
    (tmp_path / "stock.pte").write_bytes(to_edge(program).to_executorch(config).buffer)
    x = ramp(2)
    try:
        outputs = Runner(tmp_path / "stock.pte").run_flat("forward", [x])
    except UncloneError as error:
        assert "1.5.1's Python bindings" in str(error)
    else:
        assert x.tolist() == [1, 2] and outputs[1].tolist() == [2, 4]


def test_refuses_what_is_not_a_program():
    with pytest.raises(UncloneError, match="Cannot load"):
        Runner(b"not a program")


@parameterized.expand([("xnnpack",), ("portable",)])
def test_stock_leaves_the_program_unchanged(backend):
    def forward(self, x):
        return self.total.add_(x.clone() + x).t() @ x

    program = export(module_of(forward, total=ramp(2, 2)), (ramp(2, 2),))

    def snapshot():
        return str(program), [sorted(node.meta) for node in program.graph.nodes]

    before = snapshot()
    lower_stock(program, backend=backend, reinplace=True)
    assert snapshot() == before
    assert torch.equal(program.state_dict["total"], ramp(2, 2))
