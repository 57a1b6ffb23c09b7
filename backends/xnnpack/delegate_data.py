"""A finished delegate's graph together with its constants, which lie in the file under names."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Iterator
from typing import Any

from executorch.exir import EdgeProgramManager

from unclone.backends.pte import xnnpack_operators as xnn
from unclone.backends.pte.xnnpack_operators import XnnTensor

_IN_NAMED_DATA = 2**64 - 1


def delegates_of(edge: EdgeProgramManager) -> Iterator[Any]:
    graphs = (edge.exported_program(name).graph_module for name in edge.methods)
    modules = dict.fromkeys(module for graph in graphs for module in graph.modules())
    return (module for module in modules if getattr(module, "backend_id", None) == xnn.BACKEND)


def dtype_of(tensor: XnnTensor) -> str:
    return str(tensor.fields["datatype"]).removeprefix("xnn_datatype_")


def name_for(described: list[Any]) -> str:
    """A name as long as ExecuTorch's own, so that it can replace one in a finished blob."""
    return hashlib.sha256(repr(described).encode()).hexdigest()


def renamed_store(store: Any, names: dict[str, str]) -> Any:
    """A copy whose tables can be edited. The data is shared."""

    def renamed(table: dict[str, Any]) -> dict[str, Any]:
        # Scales are named by their hash too, after a prefix.
        parts = ((key.rpartition("_"), entry) for key, entry in table.items())
        return {prefix + bar + names.get(old, old): entry for (prefix, bar, old), entry in parts}

    return dataclasses.replace(
        store,
        buffers=list(store.buffers),
        pte_data=renamed(store.pte_data),
        external_data={file: renamed(table) for file, table in store.external_data.items()},
    )


class DelegateData:
    def __init__(self, module: Any) -> None:
        self.module = module
        self.graph = xnn.XnnGraph(module.processed_bytes)
        self.constants: list[dict[str, Any]] = self.graph.fields.get("constant_data", [])
        # Delegates may share a store, so edit only a copy that `renamed_store` gave.
        self.store = module.named_data_store_output

    def name(self, constant: XnnTensor) -> str:
        return str(self.constants[constant.fields["constant_buffer_idx"]].get("named_key", ""))

    def table_of(self, name: str) -> dict[str, Any]:
        tables = (self.store.pte_data, *self.store.external_data.values())
        return next(table for table in tables if name in table)

    def data(self, name: str) -> bytes:
        return self.store.buffers[self.table_of(name)[name].buffer_index]

    def add(self, name: str, beside: str, data: bytes, padding: bytes = b"") -> int:
        """Store a constant in the same file as another, and give its `constant_buffer_idx`."""
        table = self.table_of(beside)
        table[name] = dataclasses.replace(table[beside], buffer_index=len(self.store.buffers))
        self.store.buffers.append(data + padding)
        self.constants.append({"offset": _IN_NAMED_DATA, "size": len(data), "named_key": name})
        return len(self.constants) - 1
