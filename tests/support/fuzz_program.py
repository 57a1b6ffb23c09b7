"""A generated program, and the self-contained script that checks it."""

from __future__ import annotations

import inspect
import re
import runpy
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fuzz_oracle

# The dynamic size in each call: the example, the least, the most and one between.
SIZES = (5, 3, 9, 6)

_TEMPLATE = """\
from unclone.backends import Runner

import torch
import torch.nn.functional as F
from torch import cond, nn
from torch._higher_order_ops import map as map_rows, scan


class Model(nn.Module):
    def __init__(self):
        super().__init__()
{members}
    def forward(self, {parameters}):
{body}
        return ({outputs},)


def make_calls():
    return [
        (
{inputs}        )
        for call, n in enumerate({sizes})
    ]


INPUT_NAMES = {names}
DYNAMIC_SHAPES = {dynamic}
RETURNED_CLONES = {clones}
OPTIONS = {options}
"""


@dataclass(frozen=True)
class Input:
    name: str
    # In terms of `call` and the dynamic size `n`.
    expression: str
    dynamic_dims: tuple[int, ...] = ()


@dataclass(frozen=True)
class Output:
    expression: str
    is_clone: bool = False


@dataclass(frozen=True)
class Program:
    """Inputs and members that nothing mentions are left out of the source."""

    inputs: tuple[Input, ...]
    # Name -> the line of `__init__` that makes it.
    members: dict[str, str]
    statements: tuple[str, ...]
    outputs: tuple[Output, ...]
    donated: tuple[str, ...]
    donates_by_position: bool
    options: dict[str, Any]

    def source(self) -> str:
        body = "\n".join(self.statements)
        outputs = ", ".join(output.expression for output in self.outputs)
        mentioned = set(re.findall(r"\w+", f"{body} {outputs}"))
        inputs = [given for given in self.inputs if given.name in mentioned] or self.inputs[:1]
        names = [given.name for given in inputs]
        members = [line for name, line in self.members.items() if name in mentioned]
        donate = [
            position if self.donates_by_position else name
            for position, name in enumerate(names)
            if name in self.donated
        ]
        return _TEMPLATE.format(
            members="".join(f"        {line}\n" for line in members),
            parameters=", ".join(names),
            body=textwrap.indent(body, " " * 8),
            outputs=outputs,
            inputs="".join(f"            {given.expression},\n" for given in inputs),
            sizes=SIZES,
            names=names,
            dynamic=_dynamic_shapes(inputs),
            clones=[position for position, output in enumerate(self.outputs) if output.is_clone],
            options={**self.options, "donate": donate} if donate else self.options,
        )

    def script(self, symptom: str = "") -> str:
        """Needs only the package to run, and exits with an error as long as the fault is there."""
        heading = f"# {symptom}\n" if symptom else ""
        oracle = inspect.getsource(fuzz_oracle)
        main = 'if __name__ == "__main__":\n    check(globals())\n'
        return f"{heading}{self.source()}\n\n{oracle}\n\n{main}"

    def check(self, oracle: Any = fuzz_oracle.check) -> Any:
        # From a file, since the package traces each operator to its source line.
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "generated.py")
            path.write_text(self.source())
            defined = runpy.run_path(str(path), {"values": fuzz_oracle.values})
            return oracle(defined)


def _dynamic_shapes(inputs: list[Input]) -> str:
    if not any(given.dynamic_dims for given in inputs):
        return "None"
    size = f'torch.export.Dim("n", min={min(SIZES)}, max={max(SIZES)})'
    dims = [given.dynamic_dims for given in inputs]
    return f"[dict.fromkeys(dims, {size}) for dims in {dims}]"
