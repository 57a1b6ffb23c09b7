"""Reads an exported program's inputs and outputs together with their specs."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import nn
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.fx import Graph, GraphModule, Node

from unclone.fx_passes.core.errors import UncloneError

MOST_NODES = 200_000
_MUTATIONS = (
    OutputKind.BUFFER_MUTATION,
    OutputKind.USER_INPUT_MUTATION,
    OutputKind.PARAMETER_MUTATION,
)

# The end of the name of a weight that the app brings in a `.ptd` file. Nothing is computed from it,
# and no delegate holds it.
SWAPPABLE = "unclone_swappable"


def by_method(given: ExportedProgram | Mapping[str, ExportedProgram]) -> dict[str, ExportedProgram]:
    """A program by itself is the method `forward`."""
    methods = dict(given) if isinstance(given, Mapping) else {"forward": given}
    if not methods:
        raise UncloneError("There is nothing to lower: the dict of programs is empty.")
    for program in methods.values():
        require_program(program)
        if program.dialect == "EDGE":
            raise UncloneError(
                "This program has already been through `to_edge`. "
                "Pass the result of torch.export.export."
            )
    return methods


def require_program(program: ExportedProgram) -> None:
    if not isinstance(program, ExportedProgram):
        raise UncloneError(
            f"Expected an ExportedProgram, got {type(program).__name__}. Export a module with "
            "torch.export.export, and give passes to `transform_passes` or `transform`."
        )
    require_size(program.graph_module)


def require_size(module: GraphModule) -> None:
    nodes = sum(len(inner.graph.nodes) for inner in graph_modules(module))
    if nodes > MOST_NODES:
        raise UncloneError(
            f"The program has {nodes:,} nodes and the limit is {MOST_NODES:,}. Split it into "
            "several methods, or write its unrolled loops with `scan`."
        )


def graph_modules(root: GraphModule) -> Iterator[GraphModule]:
    """The module and its control-flow bodies, outermost first."""
    yield root
    for child in root.children():
        if isinstance(child, GraphModule):
            yield from graph_modules(child)


def all_nodes(module: nn.Module) -> Iterator[Node]:
    for child in module.modules():
        if isinstance(graph := getattr(child, "graph", None), Graph):
            yield from graph.nodes


def operator_namespaces(module: nn.Module) -> set[str]:
    """The libraries that the operators in a module's graphs come from, such as `aten`."""
    return {n.target.namespace for n in all_nodes(module) if hasattr(n.target, "namespace")}


def specs_of(graph: Graph, signature: ExportGraphSignature) -> dict[Node, InputSpec]:
    return dict(zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True))


def inputs(program: ExportedProgram) -> dict[Node, InputSpec]:
    return specs_of(program.graph, program.graph_signature)


def user_inputs(program: ExportedProgram) -> dict[Node, InputSpec]:
    return {n: spec for n, spec in inputs(program).items() if spec.kind == InputKind.USER_INPUT}


def holder(program: ExportedProgram, target: str) -> dict[str, Any]:
    """The table that has this parameter, buffer or constant."""
    return program.state_dict if target in program.state_dict else program.constants


def stored(program: ExportedProgram) -> Iterator[tuple[Node, InputSpec, Any]]:
    """The parameters, buffers and constants, with what the program holds for each."""
    for node, spec in inputs(program).items():
        if spec.target is not None:
            yield node, spec, holder(program, spec.target).get(spec.target)


def is_swappable(spec: InputSpec) -> bool:
    return str(spec.target).endswith(SWAPPABLE)


def drop_input(program: ExportedProgram, node: Node) -> None:
    """Remove a parameter, buffer or constant that nothing reads."""
    specs = program.graph_signature.input_specs
    spec = specs.pop(program.graph.find_nodes(op="placeholder").index(node))
    program.state_dict.pop(str(spec.target), None)
    program.constants.pop(str(spec.target), None)
    program.graph.erase_node(node)


def drop_unread(program: ExportedProgram, nodes: Collection[Node]) -> None:
    """Remove those of these weights, and of the steps that compute them, that nothing reads."""
    for node in reversed(program.graph.nodes):
        if node in nodes and not node.users:
            if node.op == "placeholder":
                drop_input(program, node)
            else:
                program.graph.erase_node(node)


def outputs(program: ExportedProgram) -> list[tuple[OutputSpec, Any]]:
    results = program.graph.output_node().args[0]
    assert isinstance(results, (list, tuple))
    return list(zip(program.graph_signature.output_specs, results, strict=True))


def user_outputs(program: ExportedProgram) -> list[Any]:
    return [result for spec, result in outputs(program) if spec.kind == OutputKind.USER_OUTPUT]


def write_backs(program: ExportedProgram) -> dict[Node, Node]:
    """Each mutated placeholder, with the value that it takes at the end of the call."""
    placeholders = {
        (spec.target, False) if spec.target else (spec.arg.name, True): node
        for node, spec in inputs(program).items()
    }
    return {
        placeholders[str(spec.target), spec.kind == OutputKind.USER_INPUT_MUTATION]: result
        for spec, result in outputs(program)
        if spec.kind in _MUTATIONS and isinstance(result, Node)
    }


def write_back(program: ExportedProgram, state: Node, value: Node) -> None:
    """Make `value` what a buffer, or an input that is updated already, ends the call with."""
    output, specs = program.graph.output_node(), program.graph_signature.output_specs
    results = [result for _, result in outputs(program)]
    name = inputs(program)[state].target
    kind = OutputKind.BUFFER_MUTATION if name else OutputKind.USER_INPUT_MUTATION
    targets = [(spec.kind, spec.target) for spec in specs]
    if (kind, name or state.name) in targets:
        results[targets.index((kind, name or state.name))] = value
    else:
        specs.insert(0, OutputSpec(kind, TensorArgument(value.name), name))
        results.insert(0, value)
    output.args = (tuple(results),)


def updated_buffers(program: ExportedProgram) -> dict[Node, InputSpec]:
    updated = write_backs(program)
    return {n: s for n, s in inputs(program).items() if n in updated and s.kind == InputKind.BUFFER}


def sync_outputs(program: ExportedProgram) -> None:
    """Bring the signature and the code up to date with an edited graph."""
    for spec, result in outputs(program):
        if isinstance(result, Node):
            spec.arg = type(spec.arg)(name=result.name)  # type: ignore[call-arg]
    for module in graph_modules(program.graph_module):
        module.recompile()


def is_stepwise(program: ExportedProgram) -> bool:
    """Whether it updates state. A dynamic number of tokens is then taken to be mostly one."""
    return bool(write_backs(program))
