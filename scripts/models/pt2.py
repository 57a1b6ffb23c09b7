"""Loads a .pt2 in a process that has not imported what the exporting one had."""

from __future__ import annotations

import contextlib
import importlib
import json
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from unclone.backends.runtime.runner import load_kernels
from unclone.fx_passes.core import compat
from unclone.fx_passes.core.compat import pytree
from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.stand_ins import suppression
from unclone.scripts.models.sources import program_entries
from unclone.scripts.wording import cause

_OPERATOR_LIBRARIES = {
    "quantized_decomposed": compat.QUANTIZED_OPERATORS,
    "torchao": "torchao.quantization",
    "torchvision": "torchvision",
    "transformers": "transformers.modeling_utils",
}


def load_pt2(path: Path) -> ExportedProgram:
    try:
        with zipfile.ZipFile(path) as archive:
            graphs = [archive.read(name) for name in program_entries(archive.namelist())]
        _register_operators(path, _strings_under(graphs, "target", "as_operator"))
        # The structure of inputs or outputs is JSON inside a string.
        for name in _strings_under(_strings_under(graphs, "in_spec", "out_spec"), "type"):
            _register_container(name)
        # As a file object, because torch objects to a name that does not end in .pt2.
        with path.open("rb") as file:
            return torch.export.load(file)
    except UncloneError:
        raise
    except Exception as error:
        raise UncloneError(
            f"torch {torch.__version__} cannot load {path}: {cause(error)} "
            "Export it again with this version of torch, or give FILE.py:NAME instead."
        ) from error


def _strings_under(documents: Iterable[str | bytes], *keys: str) -> set[str]:
    """At any depth of these JSON documents."""
    entries: list[dict[str, Any]] = []
    for document in documents:
        json.loads(document, object_hook=entries.append)
    values = (entry.get(key) for entry in entries for key in keys)
    return {value for value in values if value and isinstance(value, str)}


def _register_operators(path: Path, targets: set[str]) -> None:
    operators = {tuple(one.split(".")[2:4]) for one in targets if one.startswith("torch.ops.")}
    namespaces = {namespace for namespace, _ in operators}
    if ("unclone", "nms") in operators:
        # It stands for torchvision's in a program that was exported under `exportable_libraries`.
        suppression.operator()
        namespaces.add("torchvision")
    for namespace in namespaces & _OPERATOR_LIBRARIES.keys():
        with contextlib.suppress(ImportError):
            importlib.import_module(_OPERATOR_LIBRARIES[namespace])
    load_kernels(namespaces)
    for namespace, name in sorted(operators):
        if namespace != "higher_order" and not hasattr(getattr(torch.ops, namespace), name):
            raise UncloneError(
                f"{path} uses the operator {namespace}::{name}, which is not registered here. "
                "Give FILE.py:NAME instead, for a function that imports the operator's library "
                "and returns torch.export.load(path)."
            )


class _Container:
    """Stands for a class that only groups inputs or outputs. A .pte sees just their leaves."""

    def __init__(self, children: Any, context: Any) -> None:
        self.children, self.context = list(children), context


def _register_container(name: str) -> None:
    if name.startswith("transformers.") and name not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
        # The real class, since the example inputs may hold an instance of it.
        with contextlib.suppress(ImportError):
            importlib.import_module(name.rpartition(".")[0])
    if name in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
        return
    container = type(name.rpartition(".")[2], (_Container,), {})
    pytree.register_pytree_node(
        container,
        lambda held: (held.children, held.context),
        container,
        serialized_type_name=name,
        to_dumpable_context=lambda context: context,
        from_dumpable_context=lambda context: context,
        flatten_with_keys_fn=lambda held: (
            [(pytree.SequenceKey(i), child) for i, child in enumerate(held.children)],
            held.context,
        ),
    )
