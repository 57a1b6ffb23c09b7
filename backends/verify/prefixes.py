"""Cuts an exported program short, to find where its lowering first goes wrong.

Returning every intermediate value would be simpler, but would stop the backend from fusing
operators, and so could hide the fault.
"""

from __future__ import annotations

from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument
from torch.fx import Node

from unclone.fx_passes.core import compat, ops, programs, quantization, shapes
from unclone.fx_passes.core.compat import pytree


def _is_quantization(node: Node) -> bool:
    return quantization.takes_part(ops.first(node) if ops.kind(node) == "getitem" else node)


def _is_unfinished(node: Node) -> bool:
    """A value that makes sense only with its readers: a tuple, or a step of a quantization."""
    if isinstance(node.meta.get("val"), (tuple, list)):
        return True
    if _is_quantization(node):
        return not quantization.is_dequantize(node)
    return any(map(_is_quantization, node.users))


def cuts(program: ExportedProgram) -> list[tuple[Node, Node]]:
    """Each operator after which the program can end, with the node that is then its last."""
    found: dict[Node, Node] = {}
    waiting: set[Node] = set()
    latest = None
    for node in program.graph.nodes:
        if node.op != "call_function":
            continue
        waiting = {earlier for earlier in waiting if max(earlier.users) > node}
        if node.users and _is_unfinished(node) and not _is_of_weights(node, program):
            waiting.add(node)
        computes = ops.kind(node) != "getitem" and not _is_quantization(node)
        if computes and (shapes.nbytes(node) or ops.written(node)):
            latest = node
        if latest is not None and not waiting:
            found.setdefault(latest, node)
    return list(found.items())


def _is_of_weights(node: Node, program: ExportedProgram) -> bool:
    """Whether `node` quantizes or dequantizes a stored tensor, which a cut can simply drop."""
    while _is_quantization(node):
        node = ops.first(node)
    return node.op == "placeholder" and node.name not in program.graph_signature.user_inputs


def prefix(program: ExportedProgram, last: Node) -> ExportedProgram:
    """The program up to `last`, returning the tensors that the rest would have read."""
    short = compat.copy_program(program)
    nodes = list(short.graph.nodes)
    end = list(program.graph.nodes).index(last) + 1
    kept, output = set(nodes[:end]), nodes[-1]
    live = [
        node
        for node in nodes[:end]
        if node.op == "call_function" and shapes.is_tensor(node) and not _is_of_weights(node, short)
        if not kept.issuperset(node.users) or node is nodes[end - 1]
    ]
    updates = [
        (spec, result)
        for spec, result in programs.outputs(short)
        if spec.kind != OutputKind.USER_OUTPUT and result in kept
    ]
    output.args = ((*(result for _, result in updates), *live),)
    for node in reversed(nodes[end:-1]):
        short.graph.erase_node(node)
    returned = [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(n.name), None) for n in live]
    short.graph_signature.output_specs = [*(spec for spec, _ in updates), *returned]
    short.module_call_graph[0].signature.out_spec = pytree.tree_structure((0,) * len(live))
    programs.sync_outputs(short)
    return short
