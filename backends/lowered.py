"""The result of a lowering."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from executorch.exir import ExecutorchProgramManager

from unclone.backends.report import Report, Verification
from unclone.fx_passes.attention.cache_storage import Layout, PagedCache
from unclone.fx_passes.conditions.data_sizes import Limits
from unclone.fx_passes.core.compat import pytree


def write_data(manager: ExecutorchProgramManager, folder: str) -> str | None:
    """Write the program's `.ptd` file, if it has one, and give its path."""
    manager.write_tensor_data_to_file(folder)
    return next(map(str, Path(folder).glob("*.ptd")), None)


@dataclasses.dataclass(frozen=True)
class Signature:
    """How a method's flat inputs and outputs map to the module's."""

    in_spec: pytree.TreeSpec | None
    out_spec: pytree.TreeSpec | None
    input_names: list[str]
    # These inputs come back first among the outputs.
    mutated_inputs: list[int]
    # The range of each dynamic size as exported. Later traces can raise a minimum.
    ranges: dict[Any, Any] = dataclasses.field(default_factory=dict)
    # The donated inputs whose rows are in the order of pages, by position.
    paged_inputs: dict[int, Layout] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Lowered:
    buffer: bytes = dataclasses.field(repr=False)
    report: Report = dataclasses.field(repr=False)
    manager: ExecutorchProgramManager
    signatures: dict[str, Signature] = dataclasses.field(repr=False)
    # Set by `lower_verified`.
    verification: Verification | None = None
    caches: tuple[PagedCache, ...] = dataclasses.field(default=(), repr=False)
    # The backends in the file that cannot run on this machine, and what lowers it without them.
    absent_backends: tuple[str, ...] = ()
    rehearse: Callable[[], Lowered] | None = dataclasses.field(default=None, repr=False)
    max_data_size: Limits = None

    @property
    def runnable(self) -> Lowered:
        """This, or the same rewritten program on the kernels that this machine has."""
        return self.rehearse() if self.rehearse else self
