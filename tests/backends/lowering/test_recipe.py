import copy
import gc

import pytest
import torch
from parameterized import parameterized
from torch import nn

from unclone.backends import CopyAwarePartitioner, Runner, UncloneError, export_recipe
from unclone.backends.lowering.recipe import check_export
from unclone.backends.memory import sharing
from unclone.backends.pte import clear_counters_first
from unclone.backends.pte.stats import inspect_pte
from unclone.scripts.cli import main

# isort: split
from executorch.backends.xnnpack.partition.config import AddConfig
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.recipes.xnnpack_recipe_types import XNNPackRecipeType
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig
from executorch.exir.dialects._ops import ops as edge_ops
from executorch.exir.pass_base import ExportPass
from executorch.exir.pass_manager import ExportedProgramPassManager, PassManager
from executorch.export import ExportRecipe, LoweringRecipe, StageType, export
from executorch.runtime import Runtime

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:This API:", "ignore:Mutation on a buffer"),
]


@pytest.fixture(autouse=True)
def seed_and_collect_garbage_rarely():
    torch.manual_seed(0)
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000)
    yield
    gc.set_threshold(*thresholds)


class DelayLine(nn.Module):
    """Stock loses the initial values, and confuses the two write-backs."""

    def __init__(self):
        super().__init__()
        self.register_buffer("recent", torch.arange(8.0))
        self.register_buffer("older", torch.full((8,), -3.0))

    def forward(self, x):
        result = x + self.recent * 2 + self.older
        self.older.copy_(self.recent)
        self.recent.copy_(x)
        return result


class Attention(nn.Module):
    def forward(self, query, key, value):
        return nn.functional.scaled_dot_product_attention(query, key, value)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(32, 8)

    def forward(self, x):
        return self.linear(x.clone()).relu()


class Cloning(nn.Module):
    def forward(self, x):
        return (x.clone() + x).sin().clone().tanh()


class Overwriting(nn.Module):
    def forward(self, x):
        return x.sin().cos() + x


class Total(nn.Module):
    def __init__(self, start=0.0):
        super().__init__()
        self.register_buffer("total", start + torch.arange(8.0))


class Writer(nn.Module):
    def __init__(self, store):
        super().__init__()
        self.store = store

    def forward(self, x):
        self.store.total.add_(x)
        return x * 2


class Reader(Writer):
    def forward(self, x):
        # Folded to a constant by anything that sees this method alone.
        return x + self.store.total * 3


class PlainReader(Writer):
    def forward(self, x):
        return x + self.store.total


class ReaderByAnotherName(nn.Module):
    def __init__(self, store):
        super().__init__()
        self.source = store

    def forward(self, x):
        return x + self.source.total


class SineToCosine(ExportPass):
    def call_operator(self, op, args, kwargs, meta):
        if op == edge_ops.edge.aten.sin.default:
            op = edge_ops.edge.aten.cos.default
        return super().call_operator(op, args, kwargs, meta)


def draw(*shapes):
    return tuple(torch.randn(shape) for shape in shapes)


def checked(model, examples, recipe):
    buffer = export(model, examples, recipe).get_pte_buffer()
    check_export(recipe, buffer)
    return buffer


def assert_same_calls(buffer, reference, shapes, **tolerances):
    runner = Runner(buffer)
    for _ in range(4):
        inputs = draw(*shapes)
        with torch.no_grad():
            torch.testing.assert_close(runner(*inputs), reference(*inputs), **tolerances)


def operators(buffer):
    return inspect_pte(buffer).methods[0].operators


def vectors(methods):
    return {name: [draw(8)] for name in methods}


@parameterized.expand(["xnnpack", "portable"])
def test_state_starts_at_its_value_and_advances(backend):
    buffer = checked(DelayLine(), [draw(8)], export_recipe(backend=backend))
    assert_same_calls(buffer, DelayLine(), [8])
    assert bool(inspect_pte(buffer).delegate_calls) == (backend == "xnnpack")


def test_attention_loses_the_copies_that_the_stock_recipe_makes():
    shapes = [(1, 2, 8, 16)] * 3
    base = ExportRecipe.get_recipe(XNNPackRecipeType.FP32)
    buffer = checked(Attention(), [draw(*shapes)], export_recipe(base))
    assert_same_calls(buffer, Attention(), shapes, rtol=1e-4, atol=1e-5)
    ours = inspect_pte(buffer)
    stock = inspect_pte(export(Attention(), [draw(*shapes)], base).get_pte_buffer())
    assert (ours.copies, ours.delegate_calls) == (0, 1)
    assert stock.copies > 0 and stock.arena > ours.arena


@parameterized.expand(
    [
        "PT2E_INT8_STATIC_PER_CHANNEL",
        "TORCHAO_INT8_DYNAMIC_ACT_INT4_WEIGHT_PER_TENSOR",
    ]
)
def test_quantization_is_kept(kind):
    model = Layer().eval()
    recipe = export_recipe(ExportRecipe.get_recipe(XNNPackRecipeType[kind]))
    session = export(model, [draw((4, 32)) for _ in range(16)], recipe)
    buffer = session.get_pte_buffer()
    check_export(recipe, buffer)
    quantized = session.get_stage_artifacts()[StageType.QUANTIZE].data["forward"]
    assert_same_calls(buffer, quantized, [(4, 32)], rtol=0, atol=0.02)
    assert_same_calls(buffer, model, [(4, 32)], rtol=0, atol=0.2)
    assert list(operators(buffer)) == ["XnnpackBackend"]
    assert "quantize" in session.get_exported_program().graph_module.code


@parameterized.expand([("xnnpack", ["read", "write"]), ("portable", ["write", "read"])])
def test_methods_share_state(backend, order):
    store = Total()
    methods = {name: {"read": Reader, "write": Writer}[name](store) for name in order}
    with pytest.raises(UncloneError, match="Several methods use the state 'store.total'"):
        export(methods, vectors(methods), export_recipe(backend=backend))
    eager, recipe = copy.deepcopy(methods), export_recipe(backend=backend, share_state=True)
    runner = Runner(checked(methods, vectors(methods), recipe))
    for name in ["read", "write", "read", "write", "write", "read"]:
        (x,) = draw(8)
        torch.testing.assert_close(runner.run(name, x), eager[name](x))


@parameterized.expand(
    [
        ("are one tensor", lambda store: ReaderByAnotherName(store)),
        ("start from different values", lambda store: Reader(Total(start=1.0))),
    ]
)
def test_state_that_names_would_misjudge_is_refused(relation, make_reader):
    store = Total()
    methods = {"write": Writer(store), "read": make_reader(store)}
    with pytest.raises(UncloneError, match=f"{relation}, but methods share state by name"):
        export(methods, vectors(methods), export_recipe(backend="portable"))


def test_state_that_quantization_folds_is_refused():
    store = Total()
    methods = {"read": PlainReader(store), "write": Writer(store)}
    recipe = export_recipe(ExportRecipe.get_recipe(XNNPackRecipeType.PT2E_INT8_STATIC_PER_TENSOR))
    with pytest.raises(UncloneError, match="turned the state 'store.total' into a constant"):
        export(methods, vectors(methods), recipe)


@parameterized.expand(
    [
        ("list", lambda: [SineToCosine()]),
        ("graph_manager", lambda: PassManager([SineToCosine()])),
        ("program_manager", lambda: ExportedProgramPassManager([SineToCosine()])),
    ]
)
def test_own_edge_passes_run_beside_ours(_, make_passes):
    lowering = LoweringRecipe(edge_transform_passes=[lambda name, program: make_passes()])
    recipe = export_recipe(ExportRecipe(lowering_recipe=lowering), backend="portable")
    buffer = checked(Cloning(), [draw(8)], recipe)
    assert_same_calls(buffer, lambda x: (2 * x).cos().tanh(), [8])
    assert inspect_pte(buffer).copies == 0


def test_own_hooks_partitioner_and_configs_are_kept():
    seen = []
    base = ExportRecipe(
        aten_transform_passes=[lambda name, program: seen.append(name) or program],
        lowering_recipe=LoweringRecipe(
            partitioners={"forward": [XnnpackPartitioner(configs=[AddConfig])]},
            edge_manager_transform_passes=[lambda manager: seen.append("manager")],
            edge_compile_config=EdgeCompileConfig(_check_ir_validity=False),
        ),
        executorch_backend_config=ExecutorchBackendConfig(segment_alignment=4096),
    )
    recipe = export_recipe(base)
    buffer = checked(Cloning(), [draw(8)], recipe)
    assert_same_calls(buffer, Cloning(), [8])
    assert seen == ["forward", "manager"]
    assert set(operators(buffer)) == {"XnnpackBackend", "aten::sin.out", "aten::tanh.out"}
    assert type(recipe.lowering_recipe.partitioners["forward"][0]) is CopyAwarePartitioner
    assert recipe.executorch_backend_config.segment_alignment == 4096
    assert len(base.aten_transform_passes) == 1 and base.executorch_backend_config.remove_view_copy


def test_recipe_serves_again_after_a_failure_and_a_success():
    recipe = export_recipe(backend="portable")
    with pytest.raises(ValueError, match="Example inputs for method second"):
        export({"first": DelayLine(), "second": Cloning()}, vectors(["first"]), recipe)
    earlier = checked(Cloning(), [draw(8)], recipe)
    assert_same_calls(checked(DelayLine(), [draw(8)], recipe), DelayLine(), [8])
    with pytest.raises(UncloneError, match="could not prove"):
        check_export(recipe, earlier)


def test_combining_keeps_our_planner_only_in_first_place():
    ours = export_recipe(backend="portable")
    other = ExportRecipe(executorch_backend_config=ExecutorchBackendConfig())
    buffer = checked(DelayLine(), [draw(8)], ExportRecipe.combine([ours, other]))
    assert_same_calls(buffer, DelayLine(), [8])
    with pytest.raises(UncloneError, match="lost unclone's planner"):
        check_export(ExportRecipe.combine([other, ours]), buffer)
    with pytest.raises(UncloneError, match="lost unclone's planner"):
        export(DelayLine(), [draw(8)], ExportRecipe.combine([other, ours]))


class Lookups(nn.Module):
    def forward(self, table, indices):
        return torch._higher_order_ops.map(lambda at: table.index_select(0, at), indices)


def test_a_call_that_fails_in_a_loop_does_not_spoil_the_next(tmp_path, capfd):
    table, good, bad = torch.arange(4.0), *torch.tensor([[[1], [2], [3]], [[0], [9], [0]]])

    def after_a_failure(buffer):
        method = Runtime.get().load_program(buffer).load_method("forward")
        with pytest.raises(RuntimeError):
            method.execute([table, bad])
        (tmp_path / "a.pte").write_bytes(buffer)
        status = main(["check", str(tmp_path / "a.pte")])
        assert ("loop-counter" in capfd.readouterr().out) == bool(status)
        return status, torch.equal(method.execute([table, good])[0], table[good])

    stock = export(Lookups(), [(table, good)], ExportRecipe(strict=False)).get_pte_buffer()
    assert after_a_failure(stock) == (1, False)
    assert after_a_failure(clear_counters_first(stock)) == (0, True)
    ours = export_recipe(ExportRecipe(strict=False), backend="portable")
    # A pass that comes after ours gives the session another manager to emit.
    lowering = LoweringRecipe(edge_manager_transform_passes=[lambda _: [SineToCosine()]])
    later = ExportRecipe(lowering_recipe=lowering, strict=False)
    for recipe in (ours, ExportRecipe.combine([ours, later])):
        buffer = export(Lookups(), [(table, good)], recipe).get_pte_buffer()
        assert after_a_failure(buffer) == (0, True)


def test_the_checker_runs_without_being_asked(monkeypatch):
    monkeypatch.setattr(sharing.Sharing, "_clobbers", lambda *_: False)
    with pytest.raises(UncloneError, match="could not prove"):
        export(Overwriting(), [draw(8)], export_recipe(backend="portable"))


def test_exported_program_is_refused_and_its_module_is_not():
    program = torch.export.export(DelayLine(), draw(8))
    recipe = export_recipe(backend="portable")
    with pytest.raises(UncloneError, match=r"program\.module\(\)"):
        export(program, export_recipe=recipe)
    assert_same_calls(checked(program.module(), [draw(8)], recipe), DelayLine(), [8])


@parameterized.expand(
    [
        ("Unknown backend", lambda: export_recipe(backend="gpu")),
        ("Expected an ExportRecipe", lambda: export_recipe("portable")),
        ("already has", lambda: export_recipe(export_recipe())),
        ("no finished export", lambda: check_export(export_recipe(), b"")),
        (
            "must include TO_EDGE_TRANSFORM_AND_LOWER",
            lambda: export_recipe(
                ExportRecipe(pipeline_stages=[StageType.TORCH_EXPORT, StageType.TO_EDGE])
            ),
        ),
    ]
)
def test_misuse_is_explained(message, misuse):
    with pytest.raises(UncloneError, match=message):
        misuse()
