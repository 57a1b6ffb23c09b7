"""Runs XNNPACK's graph passes once for partitions that differ in their weights alone.

Each of those passes traces the partition again, which is most of the time that it takes to lower a
stack of equal layers. So we run them on the first layer only. For each other layer, we put its
weights into a copy of that result.
"""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Hashable
from typing import Any

from executorch.backends.xnnpack.xnnpack_preprocess import XnnpackBackend
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.backend.partitioner import DelegationSpec
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_arg

from unclone.backends.xnnpack.partitioning import linears
from unclone.backends.xnnpack.partitioning.partitioner import CopyAwarePartitioner
from unclone.fx_passes.core import compat, ops, programs, shapes
from unclone.fx_passes.core.reachability import reachable

# This setting makes the backend skip all passes but one, which changes nothing the second time.
_NO_MORE_PASSES = [CompileSpec("dqlinear_partitioner", b"")]
# The backend's passes compute new weights for these operators, so each partition needs its own run.
_REWEIGHED = ("convolution", "prelu", "addmm", "mm")


class AlikeXnnpackPartitions(BackendDetails):
    """Makes the same delegates as `XnnpackBackend`. Call `name_as_xnnpack` on the result."""

    @classmethod
    def copy_exported_program_for_preprocess(
        cls, edge_program: ExportedProgram, compile_specs: list[CompileSpec]
    ) -> ExportedProgram:
        # `preprocess` copies one partition at a time. Copying all here would double the memory.
        return edge_program

    @staticmethod
    def preprocess(
        edge_program: ExportedProgram, compile_specs: list[CompileSpec]
    ) -> PreprocessResult:
        return XnnpackBackend.preprocess(compat.copy_program(edge_program), compile_specs)

    @classmethod
    def preprocess_multimethod(
        cls,
        edge_programs: dict[str, list[ExportedProgram]],
        compile_specs: dict[str, list[list[CompileSpec]]],
    ) -> dict[str, list[PreprocessResult]]:
        kinds = {id(one): _kind_of(one) for listed in edge_programs.values() for one in listed}
        counts = Counter(kinds.values())
        models: dict[Hashable, tuple[ExportedProgram, ExportedProgram | None]] = {}

        def result(program: ExportedProgram) -> PreprocessResult:
            kind = kinds[id(program)]
            if kind is None or counts[kind] == 1:
                return cls.preprocess(program, [])
            if kind not in models:
                models[kind] = program, _after_passes(program)
            model, passed = models[kind]
            if passed is None:
                return cls.preprocess(program, [])
            return XnnpackBackend.preprocess(_standing_for(program, model, passed), _NO_MORE_PASSES)

        return {method: list(map(result, listed)) for method, listed in edge_programs.items()}


def sharing_passes(partitioner: Any) -> Any:
    """A copy of our partitioner that sends its partitions here. Any other stays as it is."""
    usual = DelegationSpec(XnnpackBackend.__name__, [])
    if type(partitioner) is not CopyAwarePartitioner or partitioner.delegation_spec != usual:
        return partitioner
    duplicate = copy.copy(partitioner)
    duplicate.delegation_spec = DelegationSpec(AlikeXnnpackPartitions.__name__, [])
    return duplicate


def name_as_xnnpack(program: ExportedProgram) -> None:
    for module in program.graph_module.modules():
        if getattr(module, "backend_id", None) == AlikeXnnpackPartitions.__name__:
            compat.rename_backend(module, XnnpackBackend.__name__)


def _in_order(program: ExportedProgram) -> list[Node]:
    """The inputs, then the rest as it is reached from the output. The graph's own order varies."""
    used = reachable([program.graph.output_node()], lambda node: node.all_input_nodes)
    return list(dict.fromkeys([*program.graph.find_nodes(op="placeholder"), *used]))


def _kind_of(program: ExportedProgram) -> Hashable:
    """A key that is equal for partitions that differ only in names and in their weights' values.

    None if the backend's passes may compute with a weight, so that their result cannot be shared.
    """
    numbers = {node: number for number, node in enumerate(_in_order(program))}
    described: list[object] = [spec.kind for spec in program.graph_signature.input_specs]
    for node in numbers:
        kind, custom = ops.kind(node), node.meta.get(compat.CUSTOM, {})
        if kind in (*_REWEIGHED, "get_attr") or "batch_norm" in kind:
            return None
        if compat.DELEGATE_DATA_FILE in custom:
            return None
        arguments = map_arg((node.args, node.kwargs), lambda operand: f"%{numbers[operand]}")
        marks = node.meta.get(compat.FUSED_QUANTIZATION), linears.is_part_of_linear(node)
        target = str(node.target) if node.op == "call_function" else kind
        described += [target, arguments, marks, _form(node)]
    return repr(described)


def _form(node: Node) -> object:
    if not shapes.is_tensor(node):
        return None
    tensor = shapes.value(node)
    return tensor.dtype, tensor.shape, tensor.stride()


def _after_passes(model: ExportedProgram) -> ExportedProgram | None:
    """A copy after the backend's passes, or None if they changed or added a weight."""
    passed = compat.run_xnnpack_passes(compat.copy_program(model))
    before, after = ([tensor for *_, tensor in programs.stored(one)] for one in (model, passed))
    is_same = list(map(id, before)) == list(map(id, after))
    return passed if is_same and not passed.graph.find_nodes(op="get_attr") else None


def _standing_for(
    program: ExportedProgram, model: ExportedProgram, passed: ExportedProgram
) -> ExportedProgram:
    """`passed`, which was made from `model`, with `program`'s weights and debug handles."""
    result = compat.copy_program(passed)
    pairs = zip(programs.stored(result), programs.stored(program), strict=True)
    for (_, spec, _), (*_, tensor) in list(pairs):
        table = result.state_dict if spec.target in result.state_dict else result.constants
        table[str(spec.target)] = tensor
    handles = {
        old.meta.get(compat.DEBUG_HANDLE): new.meta.get(compat.DEBUG_HANDLE)
        for old, new in zip(_in_order(model), _in_order(program), strict=True)
    }
    for node in result.graph.nodes:
        if (handle := handles.get(node.meta.get(compat.DEBUG_HANDLE))) is not None:
            node.meta[compat.DEBUG_HANDLE] = handle
    return result
