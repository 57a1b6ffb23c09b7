"""Samples, with the way to run them through the float model and through a file's methods."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from unclone.backends.quantization.autograd import as_autograd_allows, with_copies_for_autograd
from unclone.backends.quantization.given import given_labels, given_rounds
from unclone.backends.quantization.kept import fingerprint
from unclone.backends.quantization.settings import KL, MEASURES, TOP1
from unclone.backends.runtime.samples import VARIETIES, clone_input, sample_inputs
from unclone.backends.verify.reference import ModuleReference, Observer, ProgramReference
from unclone.fx_passes.core import programs
from unclone.fx_passes.core.compat import pytree
from unclone.fx_passes.core.errors import UncloneError, first_line

GIVEN, GENERATED, RANDOM = "given", "generated", "random"
# Calls a method by its name, with flat inputs.
Run = Callable[..., Any]
Model = Callable[[Any], list[Tensor]]
Drive = Callable[[Run, Any], list[Tensor]]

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
    drive: Drive
    # Gives a hash of the float model: its code, settings and weights.
    description: Callable[[], str]
    # Whether each sample is a text's tokens, and its result their logits.
    has_texts: bool = False
    # Makes the module that the user wrote, where `float_model` makes its exported program.
    original: Callable[[], Model] | None = None
    # If they are known, the right classes of each held-out sample.
    labels: Sequence[Any] = ()
    # What the user should know of the samples.
    notes: Sequence[str] = ()

    def identity(self, samples: Sequence[Any]) -> str:
        """A hash of all that the float model's results on these samples depend on."""
        # One result also shows what `description` cannot, such as a custom operator's code.
        with torch.no_grad():
            result = [] if self.has_texts else self.float_model()(samples[0])
        return fingerprint([self.description(), self.measure, [*samples], result])

    def with_programs(
        self, methods: Mapping[str, ExportedProgram], observe: Observer | None = None
    ) -> Workload:
        """The same samples, with these programs as the model."""
        model = _running(methods, self.drive, observe)
        description = functools.cache(lambda: _description(methods))
        return replace(self, float_model=model, description=description, has_texts=False)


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
    labels: Iterable[Any] | None = None,
) -> Workload:
    """`samples` are tuples of inputs, in a list, or in a list for each method. None is random."""
    if measure not in MEASURES:
        raise UncloneError(f"`measure` is {measure!r}. Give one of {', '.join(MEASURES)}.")

    if labels is not None and (samples is None or measure not in (KL, TOP1)):
        raise UncloneError("`labels` need `samples`, and the measure top1 or kl.")

    def drive(run: Run, sample: dict[str, list[Any]]) -> list[Tensor]:
        results = [run(name, *map(clone_input, inputs)) for name, inputs in sample.items()]
        return [leaf for leaf in pytree.tree_leaves(results) if isinstance(leaf, Tensor)]

    float_model = _running(methods, drive)

    def original() -> Model:
        # If the module cannot be copied, its exported program is used.
        with contextlib.suppress(UncloneError):
            if module is not None:
                return _as_model(ModuleReference(module, *methods.values()), drive)
        return float_model()

    running = float_model, drive, functools.cache(lambda: _description(methods))
    if samples is None:
        rounds = _random_rounds(methods, float_model)
        return Workload(RANDOM, measure, rounds, rounds, *running, original=original)
    rounds = given_rounds(methods, samples)
    calibration, held_out = split(rounds) if calibrates else ((), rounds)
    for part, offset in ((calibration, 0), (held_out, len(calibration))):
        if failure := _first_failure(float_model(), part):
            number, error = failure
            raise UncloneError(f"The float model fails on sample {offset + number}: {error}")
    own = [] if labels is None else given_labels(labels, len(rounds))[len(calibration) :]
    return Workload(GIVEN, measure, calibration, held_out, *running, original=original, labels=own)


def _as_model(reference: Callable[[str, Sequence[Any]], list[Any]], drive: Drive) -> Model:
    return lambda sample: drive(lambda name, *inputs: reference(name, inputs), sample)


def _running(
    methods: Mapping[str, ExportedProgram], drive: Drive, observe: Observer | None = None
) -> Callable[[], Model]:
    differentiable = {name: as_autograd_allows(method) for name, method in methods.items()}
    shared = _buffers_alike(methods)

    def model() -> Model:
        reference = ProgramReference(differentiable, None, True, shared, observe)
        # The reference writes only to copies of these.
        stored = (one for method in methods.values() for one in method.state_dict.values())
        return with_copies_for_autograd(_as_model(reference, drive), stored)

    return model


def _description(methods: Mapping[str, ExportedProgram]) -> str:
    parts: list[Any] = []
    for name, method in methods.items():
        parts += [name, str(method.graph_signature), {**method.state_dict, **method.constants}]
        parts += [module.code for module in programs.graph_modules(method.graph_module)]
    return fingerprint(parts)


def _buffers_alike(methods: Mapping[str, ExportedProgram]) -> set[str]:
    """A file's methods share state by name, or are refused. These names can be such state."""
    found: dict[str, list[Tensor]] = {}
    for method in methods.values():
        stored = {**method.constants, **method.state_dict}
        for name in method.graph_signature.buffers:
            found.setdefault(name, []).append(stored[name])
    return {
        name
        for name, (first, *others) in found.items()
        if all(one.dtype == first.dtype and torch.equal(one, first) for one in others)
    }


def _first_failure(model: Model, samples: Iterable[dict[str, list[Any]]]) -> tuple[int, str] | None:
    for number, sample in enumerate(samples, start=1):
        try:
            with torch.no_grad():
                results = model(sample)
        except Exception as error:
            return number, first_line(error)
        inputs = (one for one in pytree.tree_leaves(sample) if isinstance(one, Tensor))
        has_nan = any(one.isnan().any() for one in results)
        # A mask may have -inf, and pass it on to the results.
        if any(one.isinf().any() for one in inputs) and (
            has_nan or any(one.isposinf().any() for one in results if one.is_floating_point())
        ):
            return number, "the sample has an infinite value, and the result is not finite."
        if has_nan:
            return number, "its result has NaN."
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
