"""Each fault of torch or ExecuTorch that we work around, shown on stock alone.

Each has its symptom, and a control: a program next to it, which the same pipeline gets right. When
a symptom is gone on every supported version, the workaround that the test names can go. XNNPACK's
faults are in backends/xnnpack/guards/test_faults.py.
"""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from aliasing_cases import CASES
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from harness import CL, assert_file_matches, calls, export, module, pure, ramp
from parameterized import parameterized
from symptoms import DOES_NOT_LOAD, WRONG_DTYPE, WRONG_SHAPE, WRONG_VALUES, kernel_fails, shows
from torch._higher_order_ops.scan import scan
from torchao import quantization as ao

from unclone.backends.stock import lower_stock
from unclone.fx_passes.core import compat

pytestmark = pytest.mark.filterwarnings("ignore:Mutation on a buffer")

aten = torch.ops.aten


def assert_stock_matches(model, all_calls, dynamic=None, backend="portable", **options):
    buffer = lower_stock(export(model, all_calls[0], dynamic), backend=backend, **options).buffer
    assert_file_matches(buffer, model, all_calls)


def not_core(name):
    return f"^SpecViolationError: .*aten.{name}.* is not in Core ATen"


def with_forward(make_module, forward):
    """The same members, and another computation."""
    model = make_module()
    model.__class__ = type("Control", (type(model),), {"forward": forward})
    return model


def one_cond(m, x):
    return torch.cond(x.sum() > 0, lambda t: t.sin(), lambda t: t.cos(), (x,)) - x


@parameterized.expand(
    [
        (
            "state._double_copies",
            "state_copy_casts",
            WRONG_VALUES,
            lambda m, x: m.count.add_(x.int()) + 0.5,
        ),
        (
            "state._separate_results",
            "delay_line",
            "^SpecViolationError: User output .* is not in the correct order",
            lambda m, x: m.s3.add_(m.s2 + m.s1 + x) * 2,
        ),
        (
            "normalize.separate_write_backs",
            "state_from_view_of_state",
            WRONG_VALUES,
            lambda m, x: m.prev.add_(m.now.view(2, 2)) * m.now.add_(x).sum(),
        ),
        ("alias._why_runtime_needs_it", "cond_results_overlap", WRONG_VALUES, one_cond),
    ]
)
def test_an_aliasing_case_is_wrong_even_with_its_first_values(_, name, symptom, control):
    make_module, make_inputs, dynamic = CASES[name]
    all_calls = [make_inputs(step) for step in range(4)]

    def assert_matches(model):
        edge = to_edge(export(model, all_calls[0], dynamic).run_decompositions({}))
        config = ExecutorchBackendConfig(passes=[InitializedMutableBufferPass([""])])
        assert_file_matches(edge.to_executorch(config).buffer, model, all_calls)

    assert_matches(with_forward(make_module, control))
    with shows(symptom):
        assert_matches(make_module())


def nhwc(*shape):
    return [(x.contiguous(memory_format=CL),) for (x,) in calls(shape)]


def positions(*indices):
    return [(ramp(4, 4), torch.tensor(index)) for index in indices]


def integers(*values):
    return [(torch.tensor(values),)]


def summed_rows(m, x):
    return scan(lambda carry, row: (carry + row, row.sum()), torch.ones(2, 4, 2), x)


def updated_weight(m, x):
    with torch.no_grad():
        m.weight.add_(x)
    return m.weight * 2


def after_a_product(m, a, b, c):
    return c.erf().sum() + a @ b


def flash_attention(x):
    return aten._scaled_dot_product_flash_attention_for_cpu(x, x, x)


VECTOR, SMALL, HUGE = calls((3,)), integers(7, 5), integers(2**62 + 1)

# The workaround, its symptom, a forward and its calls. Last, for the control, another forward or
# other calls.
PROGRAMS = [
    (
        "initial_state",
        WRONG_VALUES,
        lambda m, x: m.mean.add_(x) * 2,
        VECTOR,
        lambda m, x: m.mean.add(x) * 2,
    ),
    (
        "state._make_updated_tensors_buffers",
        WRONG_VALUES,
        updated_weight,
        VECTOR,
        lambda m, x: (m.weight + x) * 2,
    ),
    (
        "alpha",
        WRONG_VALUES,
        lambda m, x, y: torch.add(x, y, alpha=3),
        calls((1,), (8,)),
        calls((8,), (8,)),
    ),
    (
        "lone_numbers",
        WRONG_DTYPE,
        lambda m, x: x.half().max() + 0.5,
        VECTOR,
        lambda m, x: x.half().max()[None] + 0.5,
    ),
    (
        "table.var_mean",
        not_core("var_mean"),
        lambda m, x: torch.var_mean(x, 0),
        calls((3, 3)),
        lambda m, x: (x.var(0), x.mean(0)),
    ),
    (
        "table.norms",
        not_core("_native_batch_norm_legit_functional"),
        lambda m, x: F.instance_norm(x, m.mean, m.variance),
        calls((2, 3, 4)),
        lambda m, x: F.batch_norm(x, m.mean, m.variance),
    ),
    (
        "empty_products.mm",
        WRONG_VALUES,
        after_a_product,
        calls((3, 0), (0, 4), (12,)),
        calls((3, 1), (1, 4), (12,)),
    ),
    (
        "empty_products.bmm",
        WRONG_VALUES,
        after_a_product,
        calls((2, 3, 0), (2, 0, 4), (24,)),
        calls((2, 3, 1), (2, 1, 4), (24,)),
    ),
    (
        "make_copies_blocking",
        kernel_fails("_to_dim_order_copy"),
        lambda m, x: x.to(torch.int32, non_blocking=True),
        VECTOR,
        lambda m, x: x.to(torch.int32),
    ),
    (
        "layouts",
        kernel_fails("cumsum"),
        lambda m, x: x.cumsum(1),
        nhwc(2, 3, 4, 5),
        calls((2, 3, 4, 5)),
    ),
    (
        "strides.pin_strided_views",
        WRONG_VALUES,
        lambda m, x: x.sin()[2:].as_strided((2,), (1,), 1),
        calls((6,)),
        lambda m, x: x.sin().as_strided((2,), (1,), 1),
    ),
    (
        "traceable._select_by_tensor",
        "^GuardOnDataDependentSymNode",
        lambda m, x, k: x[k.item()],
        positions(1, -1),
        lambda m, x, k: x[k[None]][0],
    ),
    (
        "traceable._loop_over_contiguous",
        kernel_fails("select_copy"),
        summed_rows,
        nhwc(4, 2, 4, 2),
        calls((4, 2, 4, 2)),
    ),
    ("integers._remainder", WRONG_VALUES, lambda m, k: k % 4, integers(-7, 5), SMALL),
    ("integers.fmod", WRONG_VALUES, lambda m, k: k.fmod(4), HUGE, SMALL),
    (
        "integers._truncated",
        WRONG_VALUES,
        lambda m, k: k.div(1, rounding_mode="trunc"),
        HUGE,
        SMALL,
    ),
    (
        "integers._remainder_of_numbers",
        WRONG_VALUES,
        lambda m, x, k: x + k.item() % 4,
        positions(-1),
        positions(5),
    ),
    ("integers._power", WRONG_VALUES, lambda m, k: k**39, integers(3), integers(1)),
    ("leave_integers_unrounded", WRONG_VALUES, lambda m, k: k.floor(), HUGE, SMALL),
    (
        "refusals._why_traced_wrongly.attention",
        WRONG_SHAPE,
        lambda m, x: flash_attention(x)[1],
        calls((1, 1, 3, 4)),
        lambda m, x: flash_attention(x)[0],
    ),
    (
        "accumulate_numbers_as_vectors",
        kernel_fails("cumsum"),
        lambda m, x: x[0].cumsum(0),
        VECTOR,
        calls((3, 1)),
    ),
    (
        "count_in_whole_steps",
        WRONG_VALUES,
        lambda m, x: x + torch.arange(0, 4, 1.5, dtype=torch.int32),
        VECTOR,
        lambda m, x: x + torch.arange(0, 5, 2, dtype=torch.int32),
    ),
    ("sum_on_the_general_path", WRONG_VALUES, lambda m, k: k.sum(0), integers(2**24, 1), SMALL),
    (
        "cast_for_kernels.item",
        kernel_fails("_local_scalar_dense"),
        lambda m, x: x * x[0].half().item(),
        VECTOR,
        lambda m, x: x * x[0].item(),
    ),
    (
        "cast_for_kernels.add",
        kernel_fails("add.Scalar"),
        lambda m, k: aten.add.Scalar(k, 0.5),
        SMALL,
        lambda m, k: aten.add.Scalar(k, 2),
    ),
    (
        "trial",
        "^SpecViolationError: .*mismatched dtypes.*aten.abs",
        lambda m, x: torch.fft.rfft(x).abs(),
        calls((3, 8)),
        lambda m, x: x.abs(),
    ),
]


@parameterized.expand(PROGRAMS)
def test_a_program_is_wrong_or_refused(_, symptom, forward, all_calls, control):
    members = {"mean": ramp(3), "variance": ramp(3), "weight": torch.nn.Parameter(ramp(3))}
    if callable(control):
        assert_stock_matches(module(control, **members), all_calls)
    else:
        assert_stock_matches(module(forward, **members), control)
    with shows(symptom):
        assert_stock_matches(module(forward, **members), all_calls)


@parameterized.expand(
    [
        ("quantized_weights.zero_points", WRONG_VALUES, torch.float32, ao.MappingType.ASYMMETRIC),
        ("quantized_weights.narrow_scales", DOES_NOT_LOAD, torch.float16, ao.MappingType.SYMMETRIC),
    ]
)
def test_the_delegate_misreads_a_quantized_weight(_, symptom, dtype, mapping):
    def assert_matches(dtype, mapping):
        torch.manual_seed(0)
        layer = torch.nn.Linear(32, 4).to(dtype).requires_grad_(False)
        layer.weight += 0.1
        config = ao.Int8DynamicActivationIntxWeightConfig(torch.int8, ao.PerAxis(0), mapping)
        ao.quantize_(layer, config)
        inputs = (ramp(2, 32).to(dtype) / 16,)
        buffer = lower_stock(export(layer, inputs)).buffer
        assert_file_matches(buffer, layer, [inputs], rtol=0.02, atol=0.05)

    assert_matches(torch.float32, ao.MappingType.SYMMETRIC)
    with shows(symptom):
        assert_matches(dtype, mapping)


def test_the_embedding_kernel_misreads_narrow_scales():
    """For `embeddings.fit_tables_to_kernels`."""

    def assert_matches(scale_dtype):
        table = torch.nn.Embedding(64, 32).requires_grad_(False)
        config = ao.IntxWeightOnlyConfig(torch.int4, scale_dtype=scale_dtype)
        ao.quantize_(table, config, lambda *_: True)
        inputs = (torch.tensor([1, 3]),)
        buffer = lower_stock(export(table, inputs), backend="portable").buffer
        assert_file_matches(buffer, table, [inputs], rtol=0.02, atol=0.05)

    assert_matches(torch.float32)
    with shows(WRONG_VALUES):
        assert_matches(torch.float16)


@parameterized.expand(
    [
        ("_mirror_spectrum", kernel_fails("_fft_r2c"), torch.fft.fft, torch.fft.rfft),
        (
            "_conjugate_at_once",
            "^UncloneError: .*no kernel for aten::_conj_copy",
            torch.fft.ihfft,
            torch.fft.rfft,
        ),
        (
            "_cast_through_floats",
            kernel_fails("_to_dim_order_copy"),
            lambda x: x.long().cfloat(),
            lambda x: x.cfloat(),
        ),
        (
            "_cast_through_floats.precision",
            WRONG_VALUES,
            lambda x: x.cfloat().cdouble(),
            lambda x: x.cfloat(),
        ),
        (
            "_expand_operands.div",
            WRONG_VALUES,
            lambda x: x.cfloat() / x[0].cfloat(),
            lambda x: x.cfloat() / x.cos().cfloat(),
        ),
        (
            "_expand_operands.mul",
            kernel_fails("_to_dim_order_copy"),
            lambda x: x.cfloat() * 2,
            lambda x: x.cfloat() * x.cfloat(),
        ),
    ]
)
def test_a_kernel_mishandles_complex_numbers(_, symptom, function, control):
    """For `complex_numbers`. Without the verifier, which would refuse most of them at once."""
    all_calls, config = calls((3, 8)), EdgeCompileConfig(_check_ir_validity=False)

    def assert_matches(model):
        buffer = to_edge(export(model, all_calls[0]), compile_config=config).to_executorch().buffer
        assert_file_matches(buffer, model, all_calls)

    assert_matches(pure(control))
    with shows(symptom):
        assert_matches(pure(function))


def test_a_selection_is_traced_without_its_masks_broadcast():
    """For `refusals._why_traced_wrongly`. The verifier would refuse any `masked_select`."""
    config = EdgeCompileConfig(_check_ir_validity=False)
    assert_stock_matches(pure(lambda x: x.masked_select(x < x + 9)), VECTOR, compile_config=config)
    broadcast = pure(lambda x: x.masked_select(x[:, None] < x + 9))
    with shows(kernel_fails("masked_select")):
        assert_stock_matches(broadcast, VECTOR, compile_config=config)


def test_the_delegate_refuses_a_repeated_output():
    """For `CopyConfig`."""
    make_module, make_inputs, _ = CASES["dup_outputs"]
    once = with_forward(make_module, lambda m, x: m.fc(x))
    assert_stock_matches(once, [make_inputs(0)], backend="xnnpack")
    with shows("^RuntimeError: Output node .* is already in the inputs"):
        assert_stock_matches(make_module(), [make_inputs(0)], backend="xnnpack")


def test_a_split_fixes_a_dynamic_size():
    """For `traceable.split_into_slices`."""
    dynamic = [{0: torch.export.Dim("rows", min=3, max=9)}]
    all_calls = [calls((rows, 4))[0] for rows in (5, 3, 9)]
    assert_stock_matches(pure(lambda x: x[:, 2:] * 2), all_calls, dynamic)
    with shows(kernel_fails("split_with_sizes_copy")):
        assert_stock_matches(pure(lambda x: x.chunk(2, 1)[1] * 2), all_calls, dynamic)


def test_retracing_confuses_a_buffer_with_the_node_of_its_name():
    """For `origin._Stored`."""

    def retrace(name):
        model = module(lambda m, x: x.mean() - getattr(m, name), **{name: ramp(3)})
        program = export(model, VECTOR[0])
        for _ in range(3):
            for node in program.graph.nodes:
                node.meta["custom"] = {"own": node.name}
            program = program.run_decompositions({})

    retrace("centre")
    with shows("^AssertionError: Mismatch in custom metadata"):
        retrace("mean")


def test_retracing_drops_the_notes_on_an_input_with_a_builtins_name():
    """For `early_stages.note_sizes`."""

    def note_after_retracing(model):
        program = export(model, VECTOR[0])
        program.graph.find_nodes(op="placeholder")[0].meta["custom"] = {"note": 1}
        (given,) = program.run_decompositions({}).graph.find_nodes(op="placeholder")
        return given.meta.get("custom")

    assert note_after_retracing(module(lambda m, x: x.relu())) == {"note": 1}
    assert note_after_retracing(module(lambda m, input: input.relu())) is None


def test_named_state_gets_a_constants_index():
    """For `refusals.refuse_misplaced_first_values`."""

    def forward(m, x):
        return x.atan2(m.ones) * m.first.add_(x) + m.total.add_(x)

    model = module(forward, first=ramp(4), ones=torch.ones(4), total=torch.ones(4))
    passes = [InitializedMutableBufferPass(["first", "total"])]
    edges = (to_edge(export(model, calls((4,))[0])) for _ in range(2))
    plain, named = (
        edge.to_executorch(ExecutorchBackendConfig(passes=passes, emit_mutable_buffer_names=names))
        for edge, names in zip(edges, (False, True), strict=True)
    )
    assert_file_matches(plain.buffer, model, calls((4,)))
    with shows(WRONG_VALUES):
        assert_file_matches(named.buffer, model, calls((4,)))


def test_the_in_place_kernel_takes_negative_indices_only_where_compat_says():
    model = pure(lambda x, k: x.sin().index_put((k,), x[:1]))
    assert_stock_matches(model, positions([1], [3]), reinplace=True)
    with (
        contextlib.nullcontext()
        if compat.INDEX_PUT_IS_COMPLETE
        else shows(kernel_fails("index_put_"))
    ):
        assert_stock_matches(model, positions([1], [-1]), reinplace=True)
