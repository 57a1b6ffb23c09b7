"""Each fault of torch or ExecuTorch that we work around, shown on stock alone.

When one of these fails on every supported version, the workaround that it names can go. XNNPACK's
faults are in backends/xnnpack/test_faults.py.
"""

import pytest
import torch
import torch.nn.functional as F
from aliasing_cases import CASES
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge
from harness import CL, assert_file_matches, calls, export, module, pure, ramp
from parameterized import parameterized
from torch._higher_order_ops.scan import scan
from torchao import quantization as ao

from unclone.backends.stock import lower_stock
from unclone.fx_passes.core import compat
from unclone.fx_passes.core.errors import UncloneError

pytestmark = pytest.mark.filterwarnings("ignore:Mutation on a buffer")


def assert_goes_wrong(model, all_calls, dynamic=None, **options):
    program = torch.export.export(model(), all_calls[0], dynamic_shapes=dynamic)
    with pytest.raises(Exception):  # noqa: B017  (wrong, refused or failing: it varies)
        buffer = lower_stock(program, **{"backend": "portable", **options}).buffer
        assert_file_matches(buffer, model(), all_calls)


def with_first_values(edge):
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

    return edge.to_executorch(ExecutorchBackendConfig(passes=[InitializedMutableBufferPass([""])]))


@parameterized.expand(
    [
        ("state._double_copies", "state_copy_casts"),
        ("state._separate_results", "delay_line"),
        ("normalize.separate_write_backs", "state_from_view_of_state"),
        ("alias._why_runtime_needs_it", "cond_results_overlap"),
    ]
)
def test_an_aliasing_case_is_wrong_even_with_its_first_values(_, name):
    make_module, make_inputs, dynamic = CASES[name]
    all_calls = [make_inputs(step) for step in range(4)]
    program = export(make_module(), all_calls[0], dynamic)
    with pytest.raises(Exception):  # noqa: B017
        edge = to_edge(program.run_decompositions({}))
        assert_file_matches(with_first_values(edge).buffer, make_module(), all_calls)


def nhwc(*shape):
    return [(x.contiguous(memory_format=CL),) for (x,) in calls(shape)]


def positions(*indices):
    return [(ramp(4, 4), torch.tensor(index)) for index in indices]


def summed_rows(m, x):
    return scan(lambda carry, row: (carry + row, row.sum()), torch.ones(2, 4, 2), x)


def updated_weight(m, x):
    with torch.no_grad():
        m.weight.add_(x)
    return m.weight * 2


# the workaround, forward, calls
PROGRAMS = [
    ("initial_state", lambda m, x: m.mean.add_(x) * 2, calls((3,))),
    ("state._make_updated_tensors_buffers", updated_weight, calls((3,))),
    ("alpha", lambda m, x, y: torch.add(x, y, alpha=3), calls((1,), (8,))),
    ("lone_numbers", lambda m, x: x.half().max() + 0.5, calls((3,))),
    ("table.var_mean", lambda m, x: torch.var_mean(x, 0), calls((3, 3))),
    ("table.norms", lambda m, x: F.instance_norm(x, m.mean, m.variance), calls((2, 3, 4))),
    ("empty_products.mm", lambda m, a, b, c: c.erf().sum() + a @ b, calls((3, 0), (0, 4), (12,))),
    (
        "empty_products.bmm",
        lambda m, a, b, c: c.erf().sum() + a @ b,
        calls((2, 3, 0), (2, 0, 4), (24,)),
    ),
    ("make_copies_blocking", lambda m, x: x.to(torch.int32, non_blocking=True), calls((3,))),
    ("layouts", lambda m, x: x.cumsum(1), nhwc(2, 3, 4, 5)),
    ("strides.pin_strided_views", lambda m, x: x.sin()[2:].as_strided((2,), (1,), 1), calls((6,))),
    ("traceable._select_by_tensor", lambda m, x, k: x[k.item()], positions(1, -1)),
    ("traceable._loop_over_contiguous", summed_rows, nhwc(4, 2, 4, 2)),
    ("integers._remainder", lambda m, k: k % 4, [(torch.tensor([-7, 5]),)]),
    ("integers.fmod", lambda m, k: k.fmod(4), [(torch.tensor([2**62 + 1]),)]),
    (
        "integers._truncated",
        lambda m, k: k.div(1, rounding_mode="trunc"),
        [(torch.tensor([2**62 + 1]),)],
    ),
    ("integers._remainder_of_numbers", lambda m, x, k: x + k.item() % 4, positions(-1)),
    ("integers._power", lambda m, k: k**39, [(torch.tensor([3]),)]),
    ("leave_integers_unrounded", lambda m, k: k.floor(), [(torch.tensor([2**62 + 1]),)]),
    (
        "refusals._why_traced_wrongly.attention",
        lambda m, x: torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(x, x, x)[1],
        calls((1, 1, 3, 4)),
    ),
    (
        "refusals._why_traced_wrongly.masked_select",
        lambda m, x: x.masked_select(x[:, None] < x + 9),
        calls((3,)),
    ),
    ("accumulate_numbers_as_vectors", lambda m, x: x[0].cumsum(0), calls((3,))),
    (
        "count_in_whole_steps",
        lambda m, x: x + torch.arange(0, 4, 1.5, dtype=torch.int32),
        calls((3,)),
    ),
    ("sum_on_the_general_path", lambda m, k: k.sum(0), [(torch.tensor([2**24, 1]),)]),
    ("cast_for_kernels.item", lambda m, x: x * x[0].half().item(), calls((3,))),
    ("cast_for_kernels.add", lambda m, k: torch.ops.aten.add.Scalar(k, 0.5), [(torch.arange(3),)]),
    ("trial", lambda m, x: torch.fft.rfft(x).abs(), calls((3, 8))),
]


@parameterized.expand(PROGRAMS)
def test_a_program_is_wrong_or_refused(_, forward, all_calls):
    members = {"mean": ramp(3), "variance": ramp(3), "weight": torch.nn.Parameter(ramp(3))}
    assert_goes_wrong(lambda: module(forward, **members), all_calls)


@parameterized.expand(
    [
        ("quantized_weights.zero_points", torch.float32, ao.MappingType.ASYMMETRIC),
        ("quantized_weights.narrow_scales", torch.float16, ao.MappingType.SYMMETRIC),
    ]
)
def test_the_delegate_misreads_a_quantized_weight(_, dtype, mapping):
    layer = torch.nn.Linear(32, 4).to(dtype).requires_grad_(False)
    layer.weight += 0.1
    ao.quantize_(
        layer, ao.Int8DynamicActivationIntxWeightConfig(torch.int8, ao.PerAxis(0), mapping)
    )
    inputs = (ramp(2, 32).to(dtype) / 16,)
    buffer = lower_stock(export(layer, inputs)).buffer
    with pytest.raises((AssertionError, UncloneError), match=r"not close|cannot load"):
        assert_file_matches(buffer, layer, [inputs], rtol=0.02, atol=0.05)


def test_the_embedding_kernel_misreads_narrow_scales():
    """For `embeddings.fit_tables_to_kernels`."""
    table = torch.nn.Embedding(64, 32).requires_grad_(False)
    config = ao.IntxWeightOnlyConfig(torch.int4, scale_dtype=torch.float16)
    ao.quantize_(table, config, lambda *_: True)
    inputs = (torch.tensor([1, 3]),)
    buffer = lower_stock(export(table, inputs), backend="portable").buffer
    with pytest.raises(AssertionError, match="not close"):
        assert_file_matches(buffer, table, [inputs], rtol=0.02, atol=0.05)


@parameterized.expand(
    [
        ("_mirror_spectrum", torch.fft.fft),
        ("_conjugate_at_once", torch.fft.ihfft),
        ("_cast_through_floats", lambda x: x.long().cfloat()),
        ("_cast_through_floats.precision", lambda x: x.cfloat().cdouble()),
        ("_expand_operands.div", lambda x: x.cfloat() / x[0].cfloat()),
        ("_expand_operands.mul", lambda x: x.cfloat() * 2),
    ]
)
def test_a_kernel_mishandles_complex_numbers(_, function):
    """For `complex_numbers`. Without the verifier, which would refuse most of them at once."""
    model, all_calls = pure(function), calls((3, 8))
    config = EdgeCompileConfig(_check_ir_validity=False)
    buffer = to_edge(export(model, all_calls[0]), compile_config=config).to_executorch().buffer
    with pytest.raises((AssertionError, UncloneError)):
        assert_file_matches(buffer, model, all_calls)


def test_the_delegate_refuses_a_repeated_output():
    """For `CopyConfig`."""
    make_module, make_inputs, _ = CASES["dup_outputs"]
    assert_goes_wrong(make_module, [make_inputs(0)], backend="xnnpack")


def test_a_split_fixes_a_dynamic_size():
    """For `traceable.split_into_slices`."""
    dynamic = ({0: torch.export.Dim("rows", min=3, max=9)},)
    all_calls = [calls((rows, 4))[0] for rows in (5, 3, 9)]
    assert_goes_wrong(lambda: module(lambda m, x: x.chunk(2, 1)[1] * 2), all_calls, dynamic)


def test_retracing_confuses_a_buffer_with_the_node_of_its_name():
    """For `origin._Stored`."""
    program = export(module(lambda m, x: x.mean() - m.mean, mean=ramp(3)), calls((3,))[0])
    with pytest.raises(AssertionError, match="Mismatch in custom metadata"):
        for _ in range(3):
            for node in program.graph.nodes:
                node.meta["custom"] = {"own": node.name}
            program = program.run_decompositions({})


def test_named_state_gets_a_constants_index():
    """For `refusals.refuse_misplaced_first_values`."""
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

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
    with pytest.raises(Exception):  # noqa: B017
        assert_file_matches(named.buffer, model, calls((4,)))


def test_the_in_place_kernel_takes_negative_indices_only_where_compat_says():
    model, all_calls = pure(lambda x, k: x.sin().index_put((k,), x[:1])), positions([1], [-1])
    if compat.INDEX_PUT_IS_COMPLETE:
        lowered = lower_stock(export(model, all_calls[0]), backend="portable", reinplace=True)
        assert_file_matches(lowered.buffer, model, all_calls)
    else:
        assert_goes_wrong(lambda: model, all_calls, reinplace=True)
