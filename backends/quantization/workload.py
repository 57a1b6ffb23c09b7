"""Samples, with the way to run them through the float model and through a file's methods."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from unclone.backends.quantization.settings import MEASURES
from unclone.backends.runtime.arguments import ShapeRules
from unclone.backends.runtime.samples import (
    VARIETIES,
    clone_input,
    evaluate_size,
    sample_inputs,
    size_ranges,
    user_inputs,
)
from unclone.backends.verify.reference import ModuleReference, ProgramReference
from unclone.fx_passes.core.compat import pytree
from unclone.fx_passes.core.errors import UncloneError

GIVEN, GENERATED, RANDOM = "given", "generated", "random"
# Calls a method by its name, with flat inputs.
Run = Callable[..., Any]
Model = Callable[[Any], list[Tensor]]

_RANDOM_CALLS = 4


@dataclass
class Workload:
    # Where the samples come from.
    source: str
    measure: str
    calibration: Sequence[Any]
    # Nothing is fitted to these, so that the loss is measured fairly.
    held_out: Sequence[Any]
    # Makes the float model in its initial state. Gradients must flow through it.
    float_model: Callable[[], Model]
    # Gives a sample's results from the methods of the file, or of any program like it.
    drive: Callable[[Run, Any], list[Tensor]]
    # Whether each sample is a text's tokens, and its result their logits.
    has_texts: bool = False
    # Makes the module that the user wrote, where `float_model` makes its exported program.
    original: Callable[[], Model] | None = None


def split(samples: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    """All but the last quarter, and the last quarter. Calls of a model with state stay in order."""
    first = len(samples) - max(1, len(samples) // 4)
    return samples[:first], samples[first:]


def of_programs(
    methods: Mapping[str, ExportedProgram],
    samples: Any,
    measure: str,
    calibrates: bool,
    module: nn.Module | None = None,
) -> Workload:
    """`samples` are tuples of inputs, in a list, or in a list for each method. None is random."""
    if measure not in MEASURES:
        raise UncloneError(f"`measure` is {measure!r}. Give one of {', '.join(MEASURES)}.")

    def drive(run: Run, sample: dict[str, list[Any]]) -> list[Tensor]:
        results = [run(name, *map(clone_input, inputs)) for name, inputs in sample.items()]
        return [leaf for leaf in pytree.tree_leaves(results) if isinstance(leaf, Tensor)]

    def as_model(reference: Callable[[str, Sequence[Any]], list[Any]]) -> Model:
        return lambda sample: drive(lambda name, *inputs: reference(name, inputs), sample)

    def float_model() -> Model:
        return as_model(ProgramReference(dict(methods), has_gradients=True))

    def original() -> Model:
        # A module that cannot be copied has its exported program stand in.
        with contextlib.suppress(UncloneError):
            if module is not None:
                return as_model(ModuleReference(module, *methods.values()))
        return float_model()

    if samples is None:
        rounds = _random_rounds(methods, float_model)
        return Workload(RANDOM, measure, rounds, rounds, float_model, drive, original=original)
    rounds = _given_rounds(methods, samples)
    calibration, held_out = split(rounds) if calibrates else ((), rounds)
    for part, offset in ((calibration, 0), (held_out, len(calibration))):
        if failure := _first_failure(float_model(), part):
            number, error = failure
            raise UncloneError(f"The float model fails on sample {offset + number}: {error}")
    return Workload(GIVEN, measure, calibration, held_out, float_model, drive, original=original)


def _first_failure(model: Model, samples: Iterable[Any]) -> tuple[int, str] | None:
    for number, sample in enumerate(samples, start=1):
        try:
            with torch.no_grad():
                model(sample)
        except Exception as error:
            return number, (str(error).strip() or type(error).__name__).splitlines()[0]
    return None


def _random_rounds(
    methods: Mapping[str, ExportedProgram], float_model: Callable[[], Model]
) -> list[dict[str, list[Any]]]:
    """The most varied inputs that the float model accepts."""
    for variety in VARIETIES:
        rounds = [
            {name: sample_inputs(method, call, variety) for name, method in methods.items()}
            for call in range(_RANDOM_CALLS)
        ]
        if not _first_failure(float_model(), rounds):
            return rounds
    raise UncloneError("The float model fails on every input that was tried. Give samples.")


def _given_rounds(methods: Mapping[str, ExportedProgram], samples: Any) -> list[dict[str, Any]]:
    """In a round, each method is called once."""
    if not isinstance(samples, Mapping) and len(methods) == 1:
        samples = {next(iter(methods)): samples}
    if not isinstance(samples, Mapping) or samples.keys() != methods.keys():
        raise UncloneError(
            "The samples must be a list of input tuples, or a dict with such a list for each of "
            f"{', '.join(methods)}."
        )
    flat = {}
    for name, calls in samples.items():
        if isinstance(calls, (Tensor, str)) or not isinstance(calls, Iterable):
            raise UncloneError(
                f"The samples are a {type(calls).__name__}. Give a list of input tuples."
            )
        flat[name] = [_flat(methods[name], call, number) for number, call in enumerate(calls, 1)]
    if (counts := set(map(len, flat.values()))) == {0}:
        raise UncloneError("There are no samples. Give a list of input tuples.")
    if len(counts) > 1:
        raise UncloneError("The methods have different numbers of samples. Give each as many.")
    return [dict(zip(flat, calls, strict=True)) for calls in zip(*flat.values(), strict=True)]


def _flat(program: ExportedProgram, call: Any, number: int) -> list[Any]:
    """One call's inputs, once they are known to be what the program takes."""
    if isinstance(call, Mapping) and call.keys() == set(names := _keywords(program)):
        call = [call[name] for name in names]
    inputs, wanted = list(map(clone_input, pytree.tree_leaves(call))), user_inputs(program)
    if len(inputs) != len(wanted):
        raise UncloneError(
            f"Sample {number} has {len(inputs)} inputs, but the model takes {len(wanted)}."
        )
    labels = [f"input {position} of sample {number}" for position in range(len(inputs))]
    largest = {symbol: most for symbol, (_, _, most) in size_ranges(program).items()}
    for label, given, fake in zip(labels, inputs, wanted, strict=True):
        if not isinstance(fake, Tensor):
            continue
        is_tensor = isinstance(given, Tensor)
        if not is_tensor or (given.dtype, given.dim()) != (fake.dtype, fake.dim()):
            kind = f"{given.dtype}{list(given.shape)}" if is_tensor else type(given).__name__
            raise UncloneError(
                f"The model takes {fake.dtype}{list(fake.shape)}, but {label} is {kind}."
            )
        if given.is_floating_point() and given.isnan().any():
            raise UncloneError(f"There is a NaN in {label}.")
        for dim, (size, limit) in enumerate(zip(given.shape, fake.shape, strict=True)):
            if size > (most := evaluate_size(limit, largest)):
                raise UncloneError(f"Dimension {dim} of {label} is {size}, but at most {most} fit.")
    ShapeRules(program, labels, {}).require(inputs)
    return inputs


def _keywords(program: ExportedProgram) -> list[str]:
    return list(program.call_spec.in_spec.child(1).context)
