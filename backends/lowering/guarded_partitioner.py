"""Keeps from a backend that we do not know what it might take and then lose."""

from __future__ import annotations

from typing import Any

from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from torch.export import ExportedProgram
from torch.fx import Node

from unclone.fx_passes.core import compat, programs, shapes
from unclone.fx_passes.core.reachability import reachable
from unclone.fx_passes.state import starts_at_zero

_ASSERTIONS = (compat.ASSERT_TENSOR, compat.ASSERT_NUMBER)


class GuardedPartitioner(Partitioner):
    """Delegates drop assertions. They also keep state to themselves, without its first value."""

    def __init__(self, theirs: Any, may_take_zero_state: bool = False) -> None:
        super().__init__()
        self._theirs, self._may_take_zero_state = theirs, may_take_zero_state
        self.delegation_spec = getattr(theirs, "delegation_spec", None)

    def ops_to_not_decompose(self, ep: ExportedProgram) -> Any:
        whole, takes = self._theirs.ops_to_not_decompose(ep)
        return [op for op in whole if op not in _ASSERTIONS], takes

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        return self._theirs.transform_for_pre_decomposition(exported_program)

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        result = self._theirs.partition(exported_program)
        program = result.tagged_exported_program
        compat.keep_outputs_last(program.graph_module)
        nodes = list(programs.all_nodes(program.graph_module))
        assertions = [node for node in nodes if node.target in _ASSERTIONS]
        # A call that fails must leave state as it was, which only our planner sees to.
        may_take = self._may_take_zero_state and not assertions
        state = programs.updated_buffers(program)
        for node in (*assertions, *(n for n in state if not (may_take and starts_at_zero(n)))):
            node.meta.pop(compat.DELEGATE_TAG, None)
        for node in reversed(nodes):
            if _is_number_for_others(node):
                del node.meta[compat.DELEGATE_TAG]
        return result


def _is_number_for_others(node: Node) -> bool:
    """The checker cannot follow a number out of a delegate, so such a one is computed outside.

    Unless it comes from the inputs' sizes, its own delegate must not need it too.
    """
    if not (tag := node.meta.get(compat.DELEGATE_TAG)) or shapes.results(node):
        return False
    are_others = [user.meta.get(compat.DELEGATE_TAG) != tag for user in node.users]
    sources = reachable([node], lambda one: [] if shapes.results(one) else one.all_input_nodes)
    is_of_inputs = all(one.op == "placeholder" for one in sources if shapes.results(one))
    return any(are_others) and (is_of_inputs or all(are_others))
