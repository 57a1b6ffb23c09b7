"""Moves out of a loop what is the same in every turn, or can be done for all turns at once."""

from __future__ import annotations

from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from unclone.fx_passes.control_flow import bodies
from unclone.fx_passes.core import alias, labels, ops, origin, shapes, values
from unclone.fx_passes.core.builder import aten
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule


class _Outside:
    """Computes a body's values before its call, where they depend on fixed operands alone."""

    def __init__(self, rewriter: Rewriter, call: bodies.ControlFlow, body: GraphModule) -> None:
        self._build = rewriter.before(call.node)
        # Work moved out of a branch would run even if the branch is not taken. So from a branch we
        # only move what depends on constants, and is then computed at export time.
        self._copies = {
            formal: operand
            for formal, operand in call.operands_in(body).items()
            if call.sequences or operand in rewriter.known
        }
        self.fixed = dict.fromkeys(self._copies)
        for node in body.graph.nodes:
            if _is_movable(node) and all(n in self.fixed for n in node.all_input_nodes):
                # In `cond(i < 3, lambda: table[i], ...)`, the lookup can fail outside its branch.
                if call.sequences or not values.may_fail(node):
                    self.fixed[node] = None

    def __call__(self, node: Node) -> Node:
        if node not in self._copies:
            args, kwargs = map_arg((node.args, node.kwargs), self)
            self._copies[node] = self._build(node.target, *args, **kwargs)
            origin.inherit(self._copies[node], node)
        return self._copies[node]


def _is_movable(node: Node) -> bool:
    """Only ATen's operators move. A backend looks for a dequantize right before its reader."""
    if ops.schema(node) is None or not shapes.is_tensor(node) or not node.all_input_nodes:
        return False
    return values.is_repeatable(node) and not shapes.is_data_dependent(shapes.value(node))


def _calls(rewriter: Rewriter, *kinds: str) -> list[bodies.ControlFlow]:
    calls = (bodies.ControlFlow(node, rewriter.module) for node in rewriter.calls(*kinds))
    return [call for call in calls if call.is_editable]


def _finish(rewriter: Rewriter, call: bodies.ControlFlow) -> None:
    for body in call.bodies:
        for node in reversed(body.graph.nodes):
            if _is_movable(node) and not node.users:
                body.graph.erase_node(node)
    call.drop_unused()
    rewriter.changes += 1


@rule(Dialect.ANY, exact=True, beside_as_strided=False)
def hoist_invariants(rewriter: Rewriter) -> None:
    for call in _calls(rewriter, *bodies.KINDS):
        moved = False
        for body in call.bodies:
            outside = _Outside(rewriter, call, body)
            ends = _ends(body, outside.fixed)
            labels.unlabel(body.graph, ends, rewriter.options.matched_by_label)
            for node, operand in [(node, outside(node)) for node in ends]:
                position = call.add_operand(operand)
                node.replace_all_uses_with(bodies.inputs(body)[position])
                rewriter.note(node, "rewritten", "it is computed once, outside its body", operand)
                moved = True
        if moved:
            _finish(rewriter, call)


def _ends(body: GraphModule, fixed: dict[Node, None]) -> list[Node]:
    """The values to compute outside the body, and pass in as new operands.

    Each is the same in every turn, and is read by an operator that stays. Views and returned values
    stay inside, because torch lets no two of a body's operands and results share storage.
    """
    returned = set(map(alias.root, body.graph.output_node().all_input_nodes))
    staying: set[Node] = set()
    ends = []
    for node in reversed(fixed):
        if node.op == "placeholder" or all(u in fixed and u not in staying for u in node.users):
            continue
        if ops.aliased(node) or node in returned:
            staying.add(node)
        else:
            ends.append(node)
    return ends[::-1]


@rule(Dialect.ATEN, exact=False, beside_as_strided=False)
def project_all_turns_at_once(rewriter: Rewriter) -> None:
    """Apply a linear layer to the whole sequence before the loop, instead of to a row per turn."""
    for call in _calls(rewriter, "scan", "map_impl"):
        (body,) = call.bodies
        outside = _Outside(rewriter, call, body)
        for node in list(body.graph.nodes):
            if not _projects_a_slice(node, call, outside):
                continue
            sequence = call.slices_in(body)[ops.first(node)]
            product = aten.linear.default if ops.kind(node) == "linear" else aten.matmul.default
            weights = map_arg(node.args[1:], outside)
            projected = rewriter.before(call.node)(product, sequence, *weights)
            origin.inherit(projected, node)
            node.replace_all_uses_with(call.add_sequence(projected, node))
            rewriter.note(node, "rewritten", "it is computed for all turns at once", projected)
            body.graph.erase_node(node)
            rewriter.changes += 1
        _finish(rewriter, call)


def _projects_a_slice(node: Node, call: bodies.ControlFlow, outside: _Outside) -> bool:
    if ops.kind(node) not in ("linear", "matmul", "mm") or node.kwargs:
        return False
    (body,), (rows, weight, *bias) = call.bodies, ops.nodes_in(node.args)
    if rows not in call.slices_in(body) or not all(n in outside.fixed for n in (weight, *bias)):
        return False
    if node in map(alias.root, body.graph.output_node().all_input_nodes):
        return False
    # The runtime's `map` takes one sequence.
    has_room = ops.kind(call.node) == "scan" or len(rows.users) == 1
    is_plain = shapes.value(weight).dim() == 2 and all(shapes.value(n).dim() == 1 for n in bias)
    return has_room and is_plain and shapes.is_contiguous(shapes.value(node))
