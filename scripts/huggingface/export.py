"""The steps from a loaded model of any kind to its programs, its expected results and samples."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.export import ExportedProgram

from unclone.backends.quantization.autograd import with_copies_for_autograd
from unclone.backends.quantization.kept import fingerprint
from unclone.backends.quantization.settings import Quantization
from unclone.backends.quantization.workload import GIVEN, Run, Workload
from unclone.fx_passes.core import versions
from unclone.fx_passes.core.compat import pytree
from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.core.programs import operator_namespaces
from unclone.scripts.exporting import ExportFailure, export
from unclone.scripts.huggingface import adapter_slots, adapters, kinds, refusals
from unclone.scripts.huggingface.expectation import Expectation, expect
from unclone.scripts.huggingface.kind import Exportable
from unclone.scripts.huggingface.options import HuggingFaceOptions
from unclone.scripts.huggingface.pretrained import sharing_weights
from unclone.scripts.huggingface.refusals import Unsupported, refusing
from unclone.scripts.huggingface.samples import Sampling
from unclone.scripts.huggingface.trials import HubTrial, on_clones

Progress = Callable[[str], None]
Programs = dict[str, ExportedProgram]


class HubModel:
    """Wraps `model`, which changes it."""

    def __init__(
        self, model: Any, task: str, options: HuggingFaceOptions, is_quantized: bool = False
    ) -> None:
        self.kind = kinds.kind_of(model, task, options)(model, task, options, is_quantized)
        with refusing(model, f"cannot be set up for {task}"):
            names = options.adapter or ()
            slots = adapter_slots.Slots.for_all(model, names)
            self._as_loaded = _with_adapter(model, *names[:1])
            self.kind.adapt()
            self._base = sharing_weights(model)
            # What the file is compared with: no wrapper has touched it.
            self.original = _with_adapter(model, *names[:1])
            if names:
                slots.add_to(model, names[0])
            self.wrapped = self.kind.wrap()
            self.wrapped.facts[adapter_slots.SLOTS_METHOD] = slots.to_json() if names else None
            self._trial, self._whole_trial = self.kind.trial(), self.kind.whole_trial()

    def expectation(self) -> Expectation:
        """What the model's own library gives, to compare the file with."""
        short = self._expected(self._trial)
        whole = self._expected(self._whole_trial) if self._whole_trial else None
        if not self.kind.is_quantized:
            return replace(short, whole=whole)
        # Quantization moves results so far that it could hide a fault of the wrapper.
        run = replace(self.kind, model=sharing_weights(self.original)).wrap().run
        with refusing(self.original, "fails in unclone's wrapper"):
            short.check(run)
            lines = whole.check(run) if whole else []
        earlier = (line.replace("Matches", "Before quantization, it matched") for line in lines)
        return replace(short, earlier=tuple(earlier))

    def with_adapter(self, name: str) -> Any:
        """As `original` is with the first."""
        return _with_adapter(self._base, name)

    def _expected(self, trial: HubTrial) -> Expectation:
        reason = f"fails in transformers itself on the inputs of {self.kind.task}"
        with refusing(self.original, reason):
            found = expect(self.original, trial)
        if self.kind.options.dtype == "float16":
            return found.allowing_for_rounding(self.original, to_eight_bits=False)
        return found

    def programs(self, progress: Progress) -> Programs:
        config, model = self.original.config, self.kind.model
        if isinstance(model, transformers.PreTrainedModel):
            # The one form of a mixture whose sizes do not depend on data.
            model.set_experts_implementation("batched_mm")
        try:
            programs = export_all(self.wrapped.methods)
        except ExportFailure as error:
            reason = f"fails in torch.export{error.place}: {error.reason}"
            raise Unsupported(config, reason, self._remedy(progress)) from error
        # `lower` would refuse these too, but only after minutes of work.
        if _lack_kernels(programs):
            raise Unsupported(config, "uses an operator of transformers' own, without a kernel")
        return programs

    def _remedy(self, progress: Progress) -> str:
        if any(method.dynamic_shapes for method in self.wrapped.methods.values()):
            progress("exporting with fixed sizes, to see whether that would help")
            fixed = replace(self.kind.options, disable_dynamic_shapes=True, max_prompt_len=None)
            with contextlib.suppress(Exception):
                if not _lack_kernels(export_all(replace(self.kind, options=fixed).wrap().methods)):
                    return "It exports with --disable_dynamic_shapes."
        return refusals.EXPORT_IT_YOURSELF

    def workload(
        self, programs: Programs, path: Path | None, settings: Quantization, progress: Progress
    ) -> Workload:
        """The loss is measured against the model in float32, as no flag has changed it."""
        kind, model = self.kind, self._as_loaded
        if model.dtype != torch.float32:
            model, _ = kinds.load(model.config.name_or_path, replace(kind.options, dtype="float32"))
            model = _with_adapter(model, *(kind.options.adapter or ())[:1])
        weights = cache(partial(_fingerprint, model))
        sampling = Sampling(model, weights, programs, settings, progress)
        with torch.no_grad():
            if path:
                source, parts = GIVEN, kind.read_samples(path, sampling)
            else:
                source, parts = kind.own_samples(sampling)

        def forward(sample: Any) -> list[Tensor]:
            given = pytree.tree_map_only(Tensor, _as_float32, sample)
            # On a copy, since a model may change itself.
            return kind.measured(kind.theirs(sharing_weights(model), given), sample)

        def drive(run: Run, sample: Any) -> list[Tensor]:
            return kind.measured(kind.ours(on_clones(run), sample), sample)

        float_model = partial(with_copies_for_autograd, forward, [*model.parameters()])
        flags = {
            k: v for k, v in vars(kind.options).items() if k not in kind.flags_of_the_file_alone
        }

        def description() -> str:
            return f"{weights()} {type(kind).__name__} {kind.task} {flags}"

        made = Workload(source, kind.measure(), *parts, float_model, drive, description)
        return replace(made, has_texts=kind.has_texts, labels=sampling.labels, notes=sampling.notes)

    def refusal(self, error: UncloneError) -> UncloneError:
        """What to say of an error from lowering."""
        model_type = self.original.config.model_type
        return UncloneError(f"Cannot lower this {model_type} model. {error}")


def _with_adapter(model: Any, name: str | None = None) -> Any:
    """A copy, which has peft's own layers if there is an adapter."""
    copy = sharing_weights(model)
    return adapters.with_adapter(copy, name).get_base_model() if name else copy


def export_all(methods: dict[str, Exportable]) -> Programs:
    return {
        k: export(m.module.eval(), m.inputs, None, m.dynamic_shapes) for k, m in methods.items()
    }


def _fingerprint(model: Any) -> str:
    """Of all that a model's results depend on."""
    settings = [getattr(model, name, None) for name in ("config", "generation_config")]
    described = [one and one.to_json_string(use_diff=False) for one in settings]
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    return fingerprint([versions.installed("transformers"), described, repr(model), tensors])


def _lack_kernels(programs: Programs) -> bool:
    return any("transformers" in operator_namespaces(p.graph_module) for p in programs.values())


def _as_float32(value: Tensor) -> Tensor:
    return value.float() if value.is_floating_point() else value
