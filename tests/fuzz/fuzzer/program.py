"""A generated program, and the self-contained script that checks it."""

from __future__ import annotations

import inspect
import re
import runpy
import tempfile
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import any_scheme
import any_tiling
import every_form
import external_constants
import with_torchao

from fuzzer import hosts, oracle, reference, tolerance

# The usual dynamic size in each call: the example, the least, the most and one between.
SIZES = (5, 3, 9, 6)
# What a program's source uses and does not define.
HELPERS = {
    "values": reference.values,
    "as_if_trained": reference.as_if_trained,
    "torchao_linear": with_torchao.torchao_linear,
    "torchvision_ops": reference.torchvision_ops,
}
_SUPPORT = Path(__file__).resolve().parents[2] / "support"
_ORACLE_FILES = (
    any_scheme,
    any_tiling,
    every_form,
    external_constants,
    with_torchao,
    reference,
    tolerance,
    hosts,
    oracle,
)

_TEMPLATE = """\
from unclone.backends import Runner

import torch
import torch.nn.functional as F
from torch import cond, nn
from torch._higher_order_ops import map as map_rows, scan, while_loop


class Model(nn.Module):
    def __init__(self):
        super().__init__()
{members}{methods}

def make_calls():
    calls = []
    for call, (n, m) in enumerate({sizes}):
{calls}    return calls


INPUT_NAMES = {names}
DYNAMIC_SHAPES = {{{dynamic}}}
RETURNED_CLONES = {clones}
RULED_OUT = {{{ruled_out}}}
GUARDED = {guarded}
OPTIONS = {options}
QUANTIZATION = {quantization}
IS_HALF = {is_half}
IS_STATELESS = {is_stateless}
HOST = {host!r}
ARENA = {arena!r}
"""


def other_sizes(sizes: tuple[int, ...]) -> tuple[int, ...]:
    """A second dynamic size with the same range, so that only their order tells the two apart."""
    example, least, most, between = sizes
    return example - 1, most, least, between


@dataclass(frozen=True)
class Input:
    name: str
    # In terms of `call` and the dynamic size `n`.
    expression: str
    dynamic_dims: tuple[int, ...] = ()
    has_odd_strides: bool = False
    # The dimensions that have the second dynamic size, `m`.
    other_dims: tuple[int, ...] = ()
    # A value in place of `expression`, with which a call must fail.
    ruled_out: str | None = None
    # Whether the model branches on its length, so that export rules that value out, and not eager.
    is_guarded: bool = False


@dataclass(frozen=True)
class Output:
    expression: str
    is_clone: bool = False


@dataclass(frozen=True)
class Method:
    name: str
    statements: tuple[str, ...]
    outputs: tuple[Output, ...]

    @property
    def body(self) -> str:
        outputs = ", ".join(output.expression for output in self.outputs)
        return "\n".join([*self.statements, f"return ({outputs},)"])

    @property
    def mentioned(self) -> set[str]:
        return set(re.findall(r"\w+", self.body))

    @property
    def clones(self) -> list[int]:
        return [position for position, output in enumerate(self.outputs) if output.is_clone]


@dataclass(frozen=True)
class Program:
    """Inputs and members that nothing mentions are left out of the source."""

    inputs: tuple[Input, ...]
    # Name -> the line of `__init__` that makes it.
    members: dict[str, str]
    # They are called in turn, once for each of `sizes`.
    methods: tuple[Method, ...]
    sizes: tuple[int, ...] = SIZES
    donated: tuple[str, ...] = ()
    donates_by_position: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    # The arguments of `get_symmetric_quantization_config`.
    quantization: dict[str, bool] | None = None
    is_half: bool = False
    host: str = hosts.NATIVE
    # Used on Arm, unless the report rules it out.
    arena: str = "default"
    # The features of its statements. `features.py` adds those of the whole.
    statement_features: frozenset[str] = frozenset()

    def inputs_of(self, method: Method) -> list[Input]:
        mentioned = method.mentioned
        return [given for given in self.inputs if given.name in mentioned]

    def members_of(self, *methods: Method) -> list[str]:
        mentioned = set().union(*(method.mentioned for method in methods))
        return [line for name, line in self.members.items() if name in mentioned]

    def source(self) -> str:
        inputs = {method.name: self.inputs_of(method) for method in self.methods}
        names = {method: [given.name for given in taken] for method, taken in inputs.items()}
        members = self.members_of(*self.methods)
        used = [given for taken in inputs.values() for given in taken]
        # A position would count for every method.
        by_position = self.donates_by_position and len(self.methods) == 1
        donate = [
            position if by_position else name
            for taken in names.values()
            for position, name in enumerate(taken)
            if name in self.donated
        ]
        return _TEMPLATE.format(
            members="".join(f"        {line}\n" for line in members),
            methods="".join(_definition(method, names[method.name]) for method in self.methods),
            calls="".join(_call(method, taken) for method, taken in inputs.items()),
            sizes=list(zip(self.sizes, other_sizes(self.sizes), strict=True)),
            names=names,
            dynamic=", ".join(
                f"{m!r}: {_dynamic_shapes(x, self.sizes)}" for m, x in inputs.items()
            ),
            clones={method.name: method.clones for method in self.methods},
            ruled_out=", ".join(f"{x.name!r}: {x.ruled_out}" for x in used if x.ruled_out),
            guarded=[given.name for given in used if given.is_guarded],
            options={**self.options, "donate": donate} if donate else self.options,
            quantization=self.quantization,
            is_half=self.is_half,
            is_stateless=not any("register_buffer" in line for line in members),
            host=self.host,
            arena=self.arena,
        )

    def script(self, symptom: str = "") -> str:
        """Exits with an error as long as the fault is there.

        It needs only the package, and on Arm also `tests/support/arm_host.py`.
        """
        heading = f"# {symptom}\n" if symptom else ""
        carried = "\n\n".join(map(inspect.getsource, _ORACLE_FILES))
        names = "|".join(re.escape(module.__name__) for module in _ORACLE_FILES)
        carried = re.sub(
            rf"^from ({names}) import (\([^)]*\)|.*)\n", "", carried, flags=re.MULTILINE
        )
        main = ["check(globals())"]
        if self.host != hosts.NATIVE:
            main[:0] = ["import sys", f"sys.path.append({str(_SUPPORT)!r})"]
        indented = "".join(f"    {line}\n" for line in main)
        return f'{heading}{self.source()}\n\n{carried}\n\nif __name__ == "__main__":\n{indented}'

    def check(self, judge: Any = oracle.check) -> Any:
        # From a file, since the package traces each operator to its source line.
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "generated.py")
            path.write_text(self.source())
            return judge(runpy.run_path(str(path), HELPERS))


def _definition(method: Method, parameters: list[str]) -> str:
    body = textwrap.indent(method.body, " " * 8)
    return f"\n    def {method.name}(self, {', '.join(parameters)}):\n{body}\n"


def _call(method: str, inputs: list[Input]) -> str:
    lines = "".join(f"            {given.expression},\n" for given in inputs)
    return f"        inputs = (\n{lines}        )\n        calls.append(({method!r}, inputs))\n"


def _dynamic_shapes(inputs: list[Input], sizes: tuple[int, ...]) -> str:
    def of(given: Input) -> str:
        if given.is_guarded:
            # Export refuses a guard on a size that has a name.
            return "{0: torch.export.Dim.DYNAMIC(max=16)}"
        names = dict.fromkeys(given.dynamic_dims, "n") | dict.fromkeys(given.other_dims, "m")
        bounds = f"min={min(sizes)}, max={max(sizes)}"
        dims = (f"{dim}: torch.export.Dim({name!r}, {bounds})" for dim, name in names.items())
        return f"{{{', '.join(dims)}}}"

    described = list(map(of, inputs))
    return "None" if set(described) <= {"{}"} else f"[{', '.join(described)}]"
