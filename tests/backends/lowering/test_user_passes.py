"""`transform_passes` in every form that ExecuTorch takes, and `quantized_io`."""

import pytest
import torch
from executorch.exir.dialects._ops import ops as dialects
from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult, ExportPass
from executorch.exir.pass_manager import ExportedProgramPassManager, PassManager
from harness import BACKENDS, calls, export, instructions, pure
from parameterized import parameterized
from torch import nn
from with_torchao import quantize

from unclone.backends import Runner, UncloneError, lower, lower_verified

EDGE = dialects.edge.aten


class SineToCosine(ExportPass):
    def call_operator(self, op, args, kwargs, meta):
        return super().call_operator(
            EDGE.cos.default if op == EDGE.sin.default else op, args, kwargs, meta
        )


class OnTheProgram(ExportedProgramPassBase):
    def call(self, exported_program):
        for node in exported_program.graph.nodes:
            node.target = EDGE.cos.default if node.target == EDGE.sin.default else node.target
        exported_program.graph_module.recompile()
        return ExportedProgramPassResult(exported_program, True)


@parameterized.expand(
    [
        ("a list", lambda: [SineToCosine()]),
        ("a pass on the program", lambda: [OnTheProgram()]),
        ("a manager", lambda: PassManager([SineToCosine()])),
        ("a manager for programs", lambda: ExportedProgramPassManager([OnTheProgram()])),
        ("by method", lambda: {"forward": PassManager([SineToCosine()])}),
    ]
)
def test_the_users_passes_run_and_so_do_ours(_, given):
    ((x,),) = calls((2, 4), count=1)
    program = export(pure(lambda x: x.sin().t().t() * 1), (x,))
    lowered = lower(program, backend="portable", transform_passes=given())
    assert instructions(lowered) == ["cos"]
    torch.testing.assert_close(Runner(lowered)(x), x.cos())


@parameterized.expand([([SineToCosine], "instance of that class"), (["sin"], "got 'sin'")])
def test_what_is_no_pass_is_refused(given, message):
    with pytest.raises(UncloneError, match=message):
        lower(export(pure(torch.sin), calls((2,))[0]), transform_passes=given)


@parameterized.expand(BACKENDS)
def test_quantized_io_leaves_the_conversion_to_the_caller(backend):
    ((x,),) = calls((3, 8), count=1)
    model = quantize(export(nn.Linear(8, 4), (x,)), [(x,)])
    program = torch.export.export(model, (x,))
    lowered = lower_verified(program, backend=backend, quantized_io=True)
    runner, (given, returned) = Runner(lowered), lowered.report.quantized_io
    result = runner(((x / given.scale).round() + given.zero_point).clamp(-128, 127).to(torch.int8))
    assert result.dtype == torch.int8
    floats = (result.float() - returned.zero_point) * returned.scale
    torch.testing.assert_close(floats, program.module()(x), rtol=0, atol=1.01 * returned.scale)
    assert runner.run_flat("input0_scale", []) == [given.scale]


def test_quantized_io_on_a_float_program_is_refused():
    with pytest.raises(UncloneError, match="Quantize the program statically"):
        lower(export(pure(torch.sin), calls((2,))[0]), quantized_io=True)
