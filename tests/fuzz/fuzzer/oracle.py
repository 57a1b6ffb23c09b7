"""Judges one generated program against eager.

Every reproduction carries a copy of this file, and of the tests' files that it imports.
"""

import contextlib
import tempfile
import warnings
from typing import NamedTuple
from unittest import mock

from any_scheme import any_scheme
from any_tiling import any_tiling
from every_form import every_form
from external_constants import write_external_constants

from fuzzer.hosts import NATIVE, fed_back, load
from fuzzer.reference import (
    Discarded,
    export_method,
    inputs_that_fail,
    quantized,
    run_eager,
    with_ruled_out,
)
from fuzzer.tolerance import (
    CacheNoise,
    HalfNoise,
    QuantizationNoise,
    RoundingNoise,
    StaticNoise,
    difference,
    tolerances,
)
from unclone.backends import lower
from unclone.backends.quantization import choice, ranges
from unclone.backends.quantization.entry import with_experts_for
from unclone.backends.quantization.layers import (
    CONVOLUTION,
    LINEAR,
    find_layers,
    with_recurrent_linears,
)
from unclone.backends.quantization.plan import QuantizationPlan
from unclone.backends.quantization.relaxing import Relaxation
from unclone.backends.quantization.rounding import Precision, round_weight
from unclone.backends.quantization.settings import NOISE, Quantization
from unclone.backends.quantization.static import Activations
from unclone.backends.quantization.workload import GIVEN, Workload
from unclone.backends.quantization.writing import written
from unclone.backends.runtime.loaded_method import CallFailed
from unclone.fx_passes.core.errors import UncloneError

# isort: split
import torch
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig
from executorch.exir.passes import MemoryPlanningPass


class Refused(Exception):
    """`lower` declined the program with a message."""


class WrongResult(AssertionError):
    """The program ran, and did something else than eager."""


class Expected(NamedTuple):
    results: list
    tolerances: dict
    # For each call, the inputs with whose ruled-out value it is tried first.
    failing: list


def prepare(program):
    """The exported methods, and what eager gives for each call."""
    try:
        torch.manual_seed(0)
        model = program["Model"]().eval().requires_grad_(False)
        noise = HalfNoise() if program["IS_HALF"] else None
        if "qlinear" in program["OPTIONS"]:
            noise = RoundingNoise()
        if "static_int8" in program["OPTIONS"]:
            noise = StaticNoise()
        if program["QUANTIZATION"] is not None:
            model, noise = quantized(model, program), QuantizationNoise()
        if dtype := program["OPTIONS"].get("cache_dtype"):
            noise = CacheNoise(dtype, noise)
        results = run_eager(model, program["make_calls"]())
        allowed = tolerances(model, program["make_calls"], results, noise)
        expected = Expected(results, allowed, inputs_that_fail(model, program))
        exported = {name: export_method(model, name, program) for name in program["INPUT_NAMES"]}
    except Exception as error:
        raise Discarded(f"{type(error).__name__}: {error}") from error
    if "static_int8" in program["OPTIONS"]:
        exported = _in_static_int8(exported, program)
    return exported, expected


def _in_static_int8(exported, program):
    """Calibrated on the calls that judge it, without clipping, so that only rounding is lost."""

    def drive(run, call):
        results = run(call[0], *(x.clone() for x in call[1]))
        return list(filter(torch.is_tensor, results))

    calls, settings = [*program["make_calls"]()], Quantization(quantize="int8")
    workload = Workload(GIVEN, NOISE, calls, calls, None, drive, None).with_programs(exported)
    found = Activations(exported, (CONVOLUTION, LINEAR), settings, workload, lambda _: None)
    rounded = {
        layer: [round_weight(layer.weight, precision, None) for precision in own]
        for layer, own in choice.for_static(found.layers, found.static, settings, "xnnpack").items()
    }
    with mock.patch.object(ranges, "_CLIPPING", 1e9):
        relaxation = Relaxation(found, rounded, {})
        step = relaxation.steps(None)[: 1 + program["OPTIONS"]["static_int8"]][-1]
        return written(found.methods, relaxation.plan(step))


def lower_with(
    exported,
    *,
    alloc_graph_input=True,
    skip_dim_order=False,
    external_constants=False,
    all_forms=False,
    tiling_seed=None,
    scheme_seed=None,
    qlinear=None,
    static_int8=None,
    **options,
):
    if qlinear:
        precision = Precision(8, is_dynamic=qlinear == "8da8w")
        if not external_constants:
            exported = with_experts_for(options["backend"], exported)
        exported = {name: with_recurrent_linears(method) for name, method in exported.items()}
        linears = [layer for layer in find_layers(exported) if layer.role == LINEAR]
        rounded = {layer: round_weight(layer.weight, precision, None) for layer in linears}
        exported = written(exported, QuantizationPlan(rounded, {}))
    config = ExecutorchBackendConfig(
        memory_planning_pass=MemoryPlanningPass(alloc_graph_input=alloc_graph_input),
        external_constants=external_constants,
    )
    compile_config = EdgeCompileConfig(_skip_dim_order=True) if skip_dim_order else None
    try:
        with contextlib.ExitStack() as stack:
            if all_forms:
                stack.enter_context(every_form())
            if scheme_seed is not None:
                stack.enter_context(any_scheme(scheme_seed))
            if tiling_seed is not None:
                stack.enter_context(any_tiling(tiling_seed))
                options["fit"] = "min"
            configs = {"compile_config": compile_config, "backend_config": config}
            configs["share_state"] = True
            return _lower_with_what_applies(exported, configs | options)
    except UncloneError as error:
        raise Refused(str(error)) from error


def _lower_with_what_applies(exported, options):
    """These options are refused where they would have no effect, which the generator cannot see."""
    try:
        return lower(exported, **options)
    except UncloneError as error:
        for name in ("cache_dtype", "caller_cache"):
            if name in options and f"`{name}`" in str(error):
                return _lower_with_what_applies(
                    exported, {k: v for k, v in options.items() if k != name}
                )
        raise


def _shares_memory(first, second):
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def compare(run, program, expected, donate):
    """`run` takes a method's name, then its inputs."""
    mutated = {
        (method, position)
        for (method, before), after in zip(program["make_calls"](), expected.results, strict=True)
        for position, (old, new) in enumerate(zip(before, after.inputs, strict=True))
        if not torch.equal(old, new)
    }
    for call, (method, inputs) in enumerate(program["make_calls"]()):
        # Eager's results are those without these calls, so they show any change of state.
        for name in expected.failing[call]:
            with contextlib.suppress(CallFailed):
                run(method, *with_ruled_out(program, call, name))
                raise WrongResult(f"call {call}: it takes a value of {name} that is ruled out")
        wanted, outputs = expected.results[call], run(method, *inputs)
        for position, pair in enumerate(zip(outputs, wanted.outputs, strict=True)):
            if problem := difference(*pair, expected.tolerances[method, position]):
                raise WrongResult(f"call {call}: output {position} {problem}")
        for position, name in enumerate(program["INPUT_NAMES"][method]):
            given, after = inputs[position], wanted.inputs[position]
            for clone in program["RETURNED_CLONES"][method]:
                if _shares_memory(outputs[clone], given):
                    raise WrongResult(f"call {call}: the clone in output {clone} is in {name}")
            if (method, position) in mutated:
                tolerance = expected.tolerances[method, len(outputs) + position]
                if problem := difference(given, after, tolerance):
                    raise WrongResult(f"call {call}: mutated input {name} {problem}")
            elif not {name, position} & set(donate) and (problem := difference(given, after, 0)):
                raise WrongResult(f"call {call}: input {name} was overwritten and {problem}")


def _compare_fed_back(lowered, program, data_path):
    for what, direct, copied in fed_back(
        lowered, program["HOST"], data_path, *program["make_calls"]()[0]
    ):
        for position, (output, wanted) in enumerate(zip(direct, copied, strict=True)):
            # Values that go round twice may overflow.
            if problem := difference(output.nan_to_num(), wanted.nan_to_num(), 0):
                raise WrongResult(f"{what}: output {position} {problem}")


def check(program):
    """Lower and run the program with these globals. Any exception but Discarded is a failure."""
    with warnings.catch_warnings(), tempfile.TemporaryDirectory() as directory:
        warnings.simplefilter("ignore")
        exported, expected = prepare(program)
        lowered = lower_with(exported, **program["OPTIONS"])
        data_path = write_external_constants(lowered, directory)
        runner = load(lowered, program["HOST"], program["ARENA"], data_path)
        donate = program["OPTIONS"].get("donate", ())
        compare(runner.run, program, expected, donate)
        if program["HOST"] != NATIVE and program["IS_STATELESS"] and not donate:
            _compare_fed_back(lowered, program, data_path)
    return lowered
