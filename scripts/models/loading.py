"""Turns a MODEL into exported programs."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.export import ExportedProgram

from unclone.backends.runtime.keywords import NAMES_METHOD, InputNames
from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.core.programs import graph_modules
from unclone.scripts import exporting
from unclone.scripts.huggingface.options import HuggingFaceOptions
from unclone.scripts.models.pt2 import load_pt2
from unclone.scripts.models.sources import Source
from unclone.scripts.wording import cause

if TYPE_CHECKING:
    from unclone.scripts.huggingface.expectation import Expectation
    from unclone.scripts.huggingface.export import HubModel

_CONTRACT = "(module, example_inputs) or (module, example_inputs, dynamic_shapes)"


@dataclass
class Model:
    programs: dict[str, ExportedProgram]
    # What was exported, when it is at hand to verify against.
    module: nn.Module | None = None
    constant_methods: dict[str, Any] | None = None
    backend_config: Any = None
    max_data_size: int | None = None
    # For `hf:`: what the model's own library gives.
    expectation: Expectation | None = None
    hub: HubModel | None = None
    # More methods for the file, which prepare the input and are never quantized.
    preprocessing: dict[str, ExportedProgram] = field(default_factory=dict)
    # Whether the module is in training mode, and would compute something else after `eval()`.
    is_training: bool = False

    @property
    def methods(self) -> dict[str, ExportedProgram]:
        return self.programs | self.preprocessing


def load_model(
    source: Source,
    options: HuggingFaceOptions,
    step: Callable[[str], None],
    verified: bool,
    is_quantized: bool = False,
    rounds_linears: bool = False,
) -> Model:
    step(f"loading {source.location}")
    if source.kind == "pt2":
        return Model({"forward": load_pt2(Path(source.location))})
    if source.kind != "hf":
        return _from_a_function(source, step)
    from unclone.scripts.huggingface import export, kinds

    model, task = kinds.load(source.location, options, rounds_linears)
    hub, expectation = export.HubModel(model, task, options, is_quantized), None
    if verified:
        step("running the model's own library")
        expectation = hub.expectation()
    step("exporting")
    programs = hub.programs(step)
    return Model(
        programs,
        constant_methods=hub.wrapped.constant_methods(),
        backend_config=hub.wrapped.backend_config,
        max_data_size=hub.wrapped.max_data_size,
        expectation=expectation,
        hub=hub,
        preprocessing=export.export_all(hub.wrapped.preprocessing),
    )


def _from_a_function(source: Source, step: Callable[[str], None]) -> Model:
    built = _call_function(source)
    if isinstance(built, ExportedProgram):
        built = {"forward": built}
    if (
        isinstance(built, dict)
        and built
        and all(isinstance(p, ExportedProgram) for p in built.values())
    ):
        return Model(built)
    if not (
        isinstance(built, (tuple, list))
        and len(built) in (2, 3)
        and isinstance(built[0], nn.Module)
    ):
        parts = built if isinstance(built, (tuple, list)) else [built]
        returned = ", ".join(type(part).__name__ for part in parts[:4])
        raise UncloneError(
            f"{source.function}() returned ({returned}). It must return {_CONTRACT}."
        )
    step("exporting")
    return _export(*built)


def _call_function(source: Source) -> Any:
    try:
        namespace = _run_file(Path(source.location)) if source.kind == "file" else _import(source)
        function = getattr(namespace, source.function, None)
        if not callable(function) or isinstance(function, nn.Module):
            functions = [
                name
                for name, value in vars(namespace).items()
                if isinstance(value, types.FunctionType) and value.__module__ == namespace.__name__
                if not name.startswith("_")
            ]
            remedy = (
                f"It has: {', '.join(functions)}."
                if functions
                else f"Add one that returns {_CONTRACT}."
            )
            raise UncloneError(f"{source.location} has no function {source.function}. {remedy}")
        return function()
    except UncloneError:
        raise
    except SystemExit as error:
        raise UncloneError(
            f"{source.location} exited while it was loaded. "
            'Put what it runs as a script under `if __name__ == "__main__":`.'
        ) from error
    except Exception as error:
        raise UncloneError(
            f"{source.location}:{source.function} failed{exporting.place_of(error)}: {cause(error)}"
        ) from error


def _run_file(path: Path) -> types.ModuleType:
    code = path.read_bytes()
    if code.startswith((b"\xff\xfe", b"\xfe\xff")) or b"\0" in code:
        raise UncloneError(f"{path} is not text that Python can read. Save it as UTF-8.")
    # As under `python FILE.py`, the file's neighbours can be imported.
    sys.path.insert(0, str(path.resolve().parent))
    # Under its own name, a file such as onnx.py would displace an installed package.
    module = sys.modules["unclone_model"] = types.ModuleType("unclone_model")
    module.__file__ = str(path.resolve())
    exec(compile(code, module.__file__, "exec", dont_inherit=True), vars(module))
    return module


def _import(source: Source) -> types.ModuleType:
    sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(source.location)
    except ModuleNotFoundError as error:
        if not f"{source.location}.".startswith(f"{error.name}."):
            raise
        raise UncloneError(
            f"There is no module {error.name}. Install it, run from the folder that holds it, "
            f"or give a file as FILE.py:{source.function}."
        ) from error


def _export(module: nn.Module, inputs: Any, dynamic_shapes: Any = None) -> Model:
    args: tuple[Any, ...] = ()
    kwargs = {}
    if isinstance(inputs, Mapping):
        kwargs = dict(inputs)
    elif isinstance(inputs, (tuple, list, Tensor)):
        args = (inputs,) if isinstance(inputs, Tensor) else tuple(inputs)
    else:
        raise UncloneError(
            f"The example inputs are a {type(inputs).__name__}. "
            "Give a tuple of arguments, or a dict of keyword arguments."
        )
    traced = functools.partial(exporting.export, module, args, kwargs, dynamic_shapes)
    model = Model({"forward": (program := traced())}, module)
    if in_training := [layer for layer in module.modules() if layer.training]:
        with contextlib.ExitStack() as stack:
            for layer in in_training:
                stack.callback(setattr, layer, "training", True)
                layer.training = False
            model.is_training = _code(traced()) != _code(program)
    if kwargs and all(isinstance(value, Tensor) for value in kwargs.values()):
        model.constant_methods = {NAMES_METHOD: InputNames({"forward": list(kwargs)}).to_json()}
    return model


def _code(program: ExportedProgram) -> list[str]:
    """With the bodies of loops and branches."""
    return [one.code for one in graph_modules(program.graph_module)]
