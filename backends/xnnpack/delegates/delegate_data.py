"""A finished delegate's graph together with its constants, which lie in the file under names."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from unclone.backends.backend import Backend, Owner
from unclone.backends.pte import xnnpack_operators as xnn
from unclone.backends.pte.xnnpack_operators import Operator, XnnTensor
from unclone.backends.xnnpack.delegates import provenance
from unclone.backends.xnnpack.delegates.writing import serialize
from unclone.fx_passes.core import compat
from unclone.fx_passes.core.rewriter import decision

_IN_NAMED_DATA = 2**64 - 1


class DelegateData:
    """A pass edits `graph`, and then calls `note`. `close` writes all edits back."""

    def __init__(self, module: Any, backend: Backend, owner: Owner) -> None:
        self.module, self.costs, self.owner = module, backend.costs, owner
        self._is_edited = False
        self.graph = xnn.XnnGraph(module.processed_bytes)
        self.constants: list[dict[str, Any]] = self.graph.fields.get("constant_data", [])
        # Delegates may share a store, so this is a copy.
        store = module.named_data_store_output
        self.store = store and dataclasses.replace(
            store,
            buffers=list(store.buffers),
            pte_data=dict(store.pte_data),
            external_data={file: dict(table) for file, table in store.external_data.items()},
        )

    def note(
        self, operators: Iterable[Operator], reason: str, action: str = "rewritten", **details: Any
    ) -> None:
        """Record what has become of these operators, which must still be in the graph."""
        causes = provenance.of_operators(self.module, self.graph)
        for node in dict.fromkeys(map(causes.__getitem__, operators)):
            self.owner.record.add(decision(node, action, reason, **details))
        self._is_edited |= action != "declined"

    def replace(self, new: Mapping[Operator, list[Operator]], reason: str) -> None:
        if new:
            self.note(new, reason)
            self.substitute(new)

    def substitute(self, new: Mapping[Operator, list[Operator]]) -> None:
        """For operators that have been noted."""
        edited = [one for old in self.graph.operators for one in new.get(old, [old])]
        self.graph.operators = xnn.without_unused(edited)

    def name(self, constant: XnnTensor) -> str:
        return str(self.constants[constant.fields["constant_buffer_idx"]].get("named_key", ""))

    def table_of(self, name: str) -> dict[str, Any]:
        return next(table for table in self._tables if name in table)

    @property
    def _tables(self) -> list[dict[str, Any]]:
        return [self.store.pte_data, *self.store.external_data.values()] if self.store else []

    def rename(self, names: Mapping[str, str]) -> None:
        """Also the scales that have a weight's bytes, and so its name after a prefix."""

        def renamed(key: str) -> str:
            prefix, bar, old = key.rpartition("_")
            return prefix + bar + names.get(old, old)

        for constant in self.constants:
            constant["named_key"] = renamed(constant.get("named_key", ""))
        for table in self._tables:
            entries = {renamed(key): entry for key, entry in table.items()}
            table.clear()
            table.update(entries)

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

    def close(self) -> bool:
        """Whether it was edited. The constants that the graph no longer reads are dropped."""
        if not self._is_edited:
            return False
        listed = {constant.get("named_key", "") for constant in self.constants}
        unread = listed - self.names_read()
        for table in self._tables:
            for name in unread & table.keys():
                del table[name]
        if self.store:
            needed = {entry.buffer_index for table in self._tables for entry in table.values()}
            buffers = self.store.buffers
            buffers[:] = [data if at in needed else b"" for at, data in enumerate(buffers)]
        blob = serialize(self.graph, self.module.processed_bytes)
        compat.replace_delegate(self.module, blob, self.store)
        return True

    def names_read(self) -> set[str]:
        constants = [one for one in xnn.readers_of(self.graph.operators) if one.is_constant]
        return {*map(self.name, constants), *map(self._name_of_scales, constants)} - {""}
