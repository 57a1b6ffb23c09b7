"""Runs a finished file and the float model on samples, and says what was lost."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from unclone.backends.lowered import Lowered
from unclone.backends.quantization import workload as workloads
from unclone.backends.quantization.layers import find_layers
from unclone.backends.quantization.measures import Tally, has_blown_up
from unclone.backends.quantization.progress import Progress, numbered
from unclone.backends.quantization.ranking import rank_layers
from unclone.backends.quantization.settings import NOISE
from unclone.backends.quantization.workload import Workload
from unclone.backends.report import Loss
from unclone.backends.runtime.runner import Runner
from unclone.backends.runtime.samples import user_inputs
from unclone.fx_passes.core.compat import pytree
from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.core.programs import by_method

Programs = ExportedProgram | Mapping[str, ExportedProgram]


def measure_loss(
    lowered: Lowered,
    float_program: Programs,
    samples: Any = None,
    *,
    measure: str = NOISE,
    quantized: Programs | None = None,
    labels: Iterable[Any] | None = None,
) -> Loss:
    """What `lowered` loses against `float_program`, on a list of input tuples.

    With `quantized`, the program that was lowered, it also ranks the layers by what each costs.
    """
    methods = by_method(float_program)
    workload = workloads.of_programs(methods, samples, measure, calibrates=False, labels=labels)
    return loss_of(
        lowered, methods, by_method(quantized) if quantized else {}, workload, lambda _: None
    )


def loss_of(
    lowered: Lowered,
    methods: Mapping[str, ExportedProgram],
    quantized: Mapping[str, ExportedProgram],
    workload: workloads.Workload,
    progress: Progress,
) -> Loss:
    """The layers of `quantized` are ranked. It may be empty."""
    if missing := methods.keys() - lowered.signatures.keys():
        raise UncloneError(f"The float model has a method {min(missing)}, which the file lacks.")
    if lowered.report.quantized_io:
        raise UncloneError("Measure the loss without `quantized_io`, which changes no value.")
    # A language model's texts can take a call for each token, which would be minutes for them all.
    if workload.source == workloads.GIVEN and not workload.has_texts:
        for _ in _results(lowered, workload, workload.calibration, 1, "running the file", progress):
            pass
    tally, samples = Tally(workload.measure), workload.held_out
    is_random = workload.source == workloads.RANDOM
    first = 1 if is_random else len(workload.calibration) + 1
    results = _results(lowered, workload, samples, first, "measuring the loss", progress)
    for sample, (actual, expected), label in zip_longest(samples, results, workload.labels):
        tally.add(actual, expected, sample if workload.has_texts and not is_random else None, label)
    error, figures = tally.result()
    ranked = rank_layers(find_layers(methods), quantized, workload, progress) if quantized else []
    notes = [*workload.notes, *([] if is_random else tally.doubts(len(samples)))]
    return Loss(workload.measure, error, figures, workload.source, len(samples), ranked, notes)


def error_between(tried: Workload, exact: Workload, samples: Sequence[Any]) -> float:
    """What one's model loses against the other's, without a file."""
    tally, models = Tally(exact.measure), (tried.float_model(), exact.float_model())
    with torch.no_grad():
        for sample in samples:
            tally.add(models[0](sample), models[1](sample), None)
    return tally.result()[0]


def _results(
    lowered: Lowered,
    workload: workloads.Workload,
    samples: Sequence[Any],
    first_number: int,
    doing: str,
    progress: Progress,
) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
    """The file's and the float model's for each sample, from their initial state on."""
    if not samples:
        return
    runner, model = Runner(lowered.runnable), (workload.original or workload.float_model)()

    def run(method: str, *given: Any) -> Any:
        # A float16 file takes the float model's inputs in its own dtype.
        taken = user_inputs(lowered.manager.exported_program(method))
        taken = taken[: len(lowered.signatures[method].input_names)]
        if len(given) != len(taken):
            raise UncloneError(f"The float model's {method} has other inputs than the file's.")
        inputs = [
            x.to(fake.dtype) if torch.is_tensor(x) and x.is_floating_point() else x
            for x, fake in zip(given, taken, strict=True)
        ]
        structure: Any = lowered.signatures[method].in_spec
        args, kwargs = pytree.tree_unflatten(inputs, structure)
        return runner.run_unpaged(method, *args, **kwargs)

    for number, sample in numbered(samples, doing, progress):
        with torch.no_grad():
            actual, expected = workload.drive(run, sample), model(sample)
        where = f"{workload.source} sample {first_number + number - 1}"
        if any(one.isnan().any() for one in expected):
            raise UncloneError(f"The float model gives NaN on {where}, so no loss can be measured.")
        floats = (
            pair for pair in zip(actual, expected, strict=False) if pair[0].is_floating_point()
        )
        if any(got.shape == wanted.shape and has_blown_up(got, wanted) for got, wanted in floats):
            raise UncloneError(
                f"The file gives NaN or infinity on {where}, and the float model does not. In "
                "float16, no value may pass 65,504: use float32. If layers are quantized, keep the "
                "one at fault with --keep-float."
            )
        yield actual, expected
