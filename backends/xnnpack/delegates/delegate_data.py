"""A finished delegate's graph together with its constants, which lie in the file under names."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from executorch.exir import EdgeProgramManager

from unclone.backends.pte import xnnpack_operators as xnn
from unclone.backends.pte.xnnpack_operators import XnnTensor
from unclone.backends.xnnpack.delegates.writing import serialize
from unclone.fx_passes.core import compat

_IN_NAMED_DATA = 2**64 - 1


def delegates_of(edge: EdgeProgramManager, *methods: str) -> Iterator[Any]:
    """Those of the given methods, or of all."""
    graphs = (edge.exported_program(name).graph_module for name in methods or edge.methods)
    modules = dict.fromkeys(module for graph in graphs for module in graph.modules())
    return (module for module in modules if getattr(module, "backend_id", None) == xnn.BACKEND)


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
        # Delegates may share a store, so this is a copy.
        store = module.named_data_store_output
        self.store = store and renamed_store(store, {})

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

    def is_in_the_pte(self, tensor: XnnTensor) -> bool:
        """False also for a weight in a separate file, which the app may replace."""
        return tensor.is_constant and self.name(tensor) in self.store.pte_data

    def array(self, constant: XnnTensor, dtype: type) -> np.ndarray:
        data: np.ndarray = np.frombuffer(self.data(self.name(constant)), dtype)
        return data.reshape(constant.dims)

    def scales(self, constant: XnnTensor) -> bytes:
        """Empty unless it is quantized by channels or in groups."""
        name = self._name_of_scales(constant)
        return self.data(name) if name else b""

    def _name_of_scales(self, tensor: XnnTensor) -> str:
        index = tensor.quantization.get("quant_params", {}).get("scale_buffer_idx", 0)
        return str(self.constants[index]["named_key"]) if index else ""

    def constant(
        self, model: XnnTensor, dims: Sequence[int], data: bytes, scales: bytes = b""
    ) -> XnnTensor:
        """A new constant of `model`'s type, in the same file. Its scales go by dimension 0."""

        def add(data: bytes, prefix: str = "") -> int:
            return self.add(prefix + hashlib.sha256(data).hexdigest(), self.name(model), data)

        tensor = model.like(dims)
        tensor.fields["constant_buffer_idx"] = add(data)
        if scales:
            old = model.quantization["quant_params"]
            count = old["num_scales"] * len(scales) // len(self.scales(model))
            new = {"scale_buffer_idx": add(scales, "scale_"), "num_scales": count, "channel_dim": 0}
            tensor.quantization = model.quantization | {"quant_params": old | new}
        return tensor

    def store_edits(self) -> None:
        """Write the graph back, and drop the constants that it no longer reads."""
        old, new = self.graph.tensors, xnn.readers_of(self.graph.operators)
        self.graph.tensors = [tensor for tensor in old if tensor.is_external]
        for name in self._names(old) - self._names(new):
            del self.table_of(name)[name]
        tables = (self.store.pte_data, *self.store.external_data.values())
        needed = {entry.buffer_index for table in tables for entry in table.values()}
        self.store.buffers[:] = [
            b if at in needed else b"" for at, b in enumerate(self.store.buffers)
        ]
        compat.replace_blob(self.module, serialize(self.graph, self.module.processed_bytes))
        compat.replace_named_data(self.module, self.store)

    def _names(self, tensors: Iterable[XnnTensor]) -> set[str]:
        constants = [tensor for tensor in tensors if tensor.is_constant]
        return {*map(self.name, constants), *map(self._name_of_scales, constants)} - {""}
