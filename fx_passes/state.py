"""Makes a program functional without letting torch's decomposition corrupt its state updates.

`run_decompositions` has two faults here:

- It writes new values back to the buffers one after another. In `a, b = b, a`, the second write
  then reads what the first has overwritten. So we clone each result that shares memory with state.
- It replaces the last `buffer.copy_(v)` by `v`, and so loses a cast or a broadcast. So we write
  `buffer.copy_(copy(buffer, v))`, whose inner `copy` survives.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from unclone.fx_passes.conditions import (
    data_sizes,
    declared_sizes,
    preconditions,
    single_rows,
    size_conditions,
)
from unclone.fx_passes.control_flow import body_literals, counted_loops, open_loops, recurrence
from unclone.fx_passes.core import alias, compat, ops, origin, programs, shapes
from unclone.fx_passes.core.alias import AliasAnalysis
from unclone.fx_passes.core.builder import Builder, Host, aten
from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.core.reachability import reachable
from unclone.fx_passes.core.record import Record
from unclone.fx_passes.core.rewriter import decision
from unclone.fx_passes.core.values import bytes_of, is_dense_tensor, overlap
from unclone.fx_passes.stand_ins import complex_pairs, suppression, table
from unclone.fx_passes.tracing import decomposing

_STARTS_AT_ZERO = "unclone_starts_at_zero"


def is_functional(program: ExportedProgram) -> bool:
    writers = filter(ops.written, programs.all_nodes(program.graph_module))
    return all("auto_functionalized" in ops.kind(node) for node in writers)


@dataclass(frozen=True)
class StandIns:
    """Asks for operators without a kernel to be written with others."""

    record: Record
    # The kinds of operator that a delegate takes as they are.
    spared: Collection[str] = ()
    # Whether the pipeline finishes the loops of `open_loops.py`.
    has_open_loops: bool = False
    # The user's bounds for sizes that depend on data.
    limits: data_sizes.Limits = None
    # Whether the pipeline and all its backends are known to take such sizes.
    may_select: bool = False

    def note(self, node: Node, lacking: Collection[str], **details: Any) -> None:
        names = ", ".join(dict.fromkeys(lacking))
        reason = f"the runtime has no kernel for {names}, so it is written with other operators"
        self.record.add(replace(decision(node, "rewritten", reason), **details))


def functionalize(
    program: ExportedProgram,
    other_inputs: Collection[str] = (),
    prefers_loops: bool = False,
    stand_ins: StandIns | None = None,
) -> ExportedProgram:
    """A functional copy of an ATen-dialect program, with next to no operator decomposed.

    `other_inputs` are the names of the inputs of the methods that may share its state.
    """
    conditions = size_conditions.of(program)
    program = declared_sizes.independent_copy(program)
    origin.stamp(program.graph_module)
    preconditions.give_messages(program.graph_module)
    _rename_namesakes_of_inputs(program, other_inputs)
    needs = table.Needs()
    if stand_ins:
        for size, most in data_sizes.bound(program, stand_ins.limits):
            reason = f"a call fails unless the size {size}, is at most {most:,}"
            stand_ins.record.add(decision(size.node, "checked", reason, bytes=0))
        single_rows.rule_out(program)
        needs = table.needs_of(
            program.graph_module, stand_ins.spared, stand_ins.has_open_loops, stand_ins.may_select
        )
        for node, lacking in needs.written.items():
            stand_ins.note(node, lacking)
        suppression.stop_at_the_cap(needs.written)
        if needs.written and not program.range_constraints:
            program = declared_sizes.independent_copy(program, gets_sizes=True)
    else:
        data_sizes.bound_as_implied(program)
    program = _retraced(program, prefers_loops, needs.table)
    if stand_ins and (paired := complex_pairs.make_pairs(program)):
        for node, name in paired:
            stand_ins.note(node, ["complex numbers in it"], op=name)
        program = _retraced(program, prefers_loops, needs.table)
    # Loops are counted last. Before this, an update through a view could change a counter unseen.
    has_loops = counted_loops.make_scans(program)
    if stand_ins and stand_ins.has_open_loops:
        has_loops |= open_loops.make_scans(program)
    program = _retraced(program, prefers_loops, {}) if has_loops else program
    size_conditions.note(program, conditions)
    return program


def decomposed(program: ExportedProgram, decompositions: table.Table) -> ExportedProgram:
    """A functional copy in which these operators are written with others."""
    conditions, functional = size_conditions.of(program), functionalize(program)
    result = _retraced(functional, False, decompositions)
    size_conditions.note(result, conditions)
    return result


def _retraced(
    program: ExportedProgram, prefers_loops: bool, stand_ins: table.Table
) -> ExportedProgram:
    """Work around torch's faults in `program` itself, and trace it into a functional copy."""
    _give_state_its_own_storage(program)
    _make_updated_tensors_buffers(program)
    _double_copies(program)
    _separate_results(program)
    separate_lookalike_views(program)
    _separate_views_at_run_time_offsets(program)
    _separate_masks_for_bodies(program)
    _separate_carries_of_while_loops(program)
    programs.sync_outputs(program)
    body_literals.make_operands(program)
    with torch.no_grad():
        decompositions = table.for_edge(program.graph_module, prefers_loops) | stand_ins
        # These may write loops, or sizes that depend on data.
        only_torch = {*stand_ins, *recurrence.CELLS} & decompositions.keys()
        program = compat.copy_program(decomposing.decomposed(program, decompositions, only_torch))
    origin.stamp(program.graph_module)
    body_literals.make_operands(program)
    # Again, for updates that a `no_grad` block was hiding.
    _give_state_its_own_storage(program)
    _make_updated_tensors_buffers(program)
    for module in programs.graph_modules(program.graph_module):
        _drop_checks_of_metadata(module.graph)
    _shield_readers_from_custom_writes(program)
    _separate_results(program)
    programs.sync_outputs(program)
    return program


def _rename_namesakes_of_inputs(program: ExportedProgram, other_inputs: Collection[str]) -> None:
    """Rename a buffer `self.x` if there is an input `x`. Updates find their target by name."""
    aliases = AliasAnalysis(program)
    signature = program.graph_signature
    placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    inputs = {spec.arg.name for spec in signature.input_specs if spec.kind == InputKind.USER_INPUT}
    taken = {spec.target for spec in signature.input_specs} | inputs | set(other_inputs)
    for spec in signature.input_specs:
        old = new = str(spec.target)
        involved = [placeholders[name] for name in (old, spec.arg.name) if old in inputs]
        is_buffer = spec.kind == InputKind.BUFFER and (old in inputs or old in other_inputs)
        if spec.target is None or not (is_buffer or any(map(aliases.is_mutated, involved))):
            continue
        while new in taken:
            new += "_"
        spec.target = new
        for holder in (program.state_dict, program.constants):
            if old in holder:
                holder[new] = holder.pop(old)
        for result in signature.output_specs:
            if result.target == old and result.kind != OutputKind.USER_INPUT_MUTATION:
                result.target = new


def _give_state_its_own_storage(program: ExportedProgram) -> None:
    """Separate buffers that were cut from one tensor, as in `k, v = cache.unbind()`."""
    aliases = AliasAnalysis(program)
    by_storage = defaultdict(list)
    for node, spec, tensor in programs.stored(program):
        if is_dense_tensor(tensor) and tensor.numel() and node.users:
            by_storage[tensor.untyped_storage().data_ptr()].append((node, str(spec.target), tensor))
    # `as_strided` can reach from one part into another.
    kinds = set(map(ops.kind, programs.all_nodes(program.graph_module)))
    for parts in (parts for parts in by_storage.values() if len(parts) > 1):
        for node, name, tensor in (part for part in parts if aliases.is_updated(part[0])):
            for other, other_name, other_tensor in parts:
                if other is not node and ("as_strided" in kinds or overlap(tensor, other_tensor)):
                    raise UncloneError(
                        f"{name} is updated, and shares storage with {other_name}. "
                        "Keep one buffer, and take views of it inside forward."
                    )
            # The strides stay, because they decide whether a `reshape` of it is a view.
            own = tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor.detach())
            own = torch.nn.Parameter(own, False) if type(tensor) is not type(own) else own
            programs.holder(program, name)[name] = own


def _make_updated_tensors_buffers(program: ExportedProgram) -> None:
    """ExecuTorch keeps state in buffers only, and loses an update of a parameter or a constant."""
    aliases = AliasAnalysis(program)
    signature = program.graph_signature
    stored = {n: (spec, t) for n, spec, t in programs.stored(program) if is_dense_tensor(t)}
    for node, (spec, tensor) in stored.items():
        if aliases.is_updated(node) and spec.kind != InputKind.BUFFER:
            spec.kind, spec.persistent = InputKind.BUFFER, True
            program.constants.pop(str(spec.target), None)
            program.state_dict[str(spec.target)] = tensor.detach().clone()
            node.meta["val"] = shapes.value(node).detach()
    for result in signature.output_specs:
        if result.kind == OutputKind.PARAMETER_MUTATION:
            result.kind = OutputKind.BUFFER_MUTATION


def _double_copies(program: ExportedProgram) -> None:
    """Turn `buffer.copy_(v)` into `buffer.copy_(copy(buffer, v))`, which keeps its cast."""
    for node in programs.all_nodes(program.graph_module):
        if ops.kind(node) == "copy_":
            inner = Builder(node)(aten.copy.default, *node.args[:2])
            origin.mark_as_added(node)
            node.update_arg(1, inner)


def _shield_readers_from_custom_writes(program: ExportedProgram) -> None:
    """ExecuTorch makes a mutating custom operator in place again, after it has reordered the graph.

    So an operand that anything else reads is cloned. The planner drops the clone where it can.
    """
    for node in list(program.graph.nodes):
        if "auto_functionalized" in ops.kind(node):
            for operand in ops.written(node):
                if any(len(link.users) > 1 for link in _links_to(operand)):
                    node.replace_input_with(operand, Builder(node)(aten.clone.default, operand))


def _links_to(operand: Node) -> Iterator[Node]:
    """The operand and what it is a view of, back to its base or to an earlier mutating call."""
    for link in alias.chain(operand):
        yield link
        if ops.kind(link) == "getitem":
            return


def _separate_results(program: ExportedProgram) -> None:
    """Clone each result that shares memory with state, since writing state back would change it.

    A new state is also cloned if it is an input, or goes to two buffers: torch mixes those up.
    """
    if not (states := programs.write_backs(program)):
        return
    aliases, output = AliasAnalysis(program), program.graph.output_node()
    results = list(output.args[0])
    written_back: set[Node] = set()
    for position, spec in enumerate(program.graph_signature.output_specs):
        result = results[position]
        if not shapes.is_tensor(result):
            continue
        is_state = spec.kind != OutputKind.USER_OUTPUT
        stale = any(aliases.shares_storage(result, state) for state in states)
        if stale or (is_state and (result.op == "placeholder" or result in written_back)):
            results[position] = _clone_before_output(program, result)
        if is_state:
            written_back.add(results[position])
    output.args = (tuple(results),)


def separate_lookalike_views(program: ExportedProgram) -> None:
    """Clone each returned view whose shape equals its base's in the example, but not always.

    An example is `x[:4]` of a dynamic `x` with 4 rows. Tracing would compare the two shapes, and
    from then on assume that the size is 4.
    """
    output = program.graph.output_node()
    for result in output.all_input_nodes:
        base = alias.root(result)
        if base is not result and shapes.is_tensor(base) and shapes.is_tensor(result):
            if shapes.agree_by_chance(shapes.value(base).shape, shapes.value(result).shape):
                output.replace_input_with(result, _clone_before_output(program, result))
    programs.sync_outputs(program)


def _separate_views_at_run_time_offsets(program: ExportedProgram) -> None:
    """Clone each returned `x[k]` of a mutated `x`, which torch cannot functionalize."""
    aliases = AliasAnalysis(program)
    output = program.graph.output_node()
    for result in filter(shapes.is_tensor, output.all_input_nodes):
        if free_unbacked_symbols(shapes.value(result).storage_offset()):
            if aliases.is_mutated(result):
                output.replace_input_with(result, _clone_before_output(program, result))


def _separate_masks_for_bodies(program: ExportedProgram) -> None:
    """Torch loses track of a boolean operand of a `cond` or a loop after a write to its storage."""
    for module in programs.graph_modules(program.graph_module):
        aliases = AliasAnalysis(program, module)
        for node in [n for n in module.graph.nodes if ops.kind(n) in ops.CONTROL_FLOW]:
            for operand in filter(shapes.is_tensor, node.all_input_nodes):
                if shapes.value(operand).dtype == torch.bool and aliases.is_mutated(operand):
                    clone = Builder(node, host=Host(added=aliases.add))(aten.clone.default, operand)
                    origin.mark_as_added(clone)
                    node.replace_input_with(operand, clone)


def _separate_carries_of_while_loops(program: ExportedProgram) -> None:
    """Torch cannot retrace a loop that gets one tensor both as a carry and as an operand."""
    loops = [n for n in programs.all_nodes(program.graph_module) if ops.kind(n) == "while_loop"]
    for node in loops:
        roots = [alias.root(given) for given in ops.nodes_in(node.args[2:])]
        carries: list[Any] = list(node.args[2])  # type: ignore[arg-type]
        for at, carry in enumerate(carries):
            if shapes.is_tensor(carry) and roots.count(alias.root(carry)) > 1:
                carries[at] = Builder(node)(aten.clone.default, carry)
                origin.mark_as_added(carries[at])
        node.update_arg(2, tuple(carries))


def _clone_before_output(program: ExportedProgram, node: Node) -> Node:
    clone = Builder(program.graph.output_node(), node)(aten.clone.default, node)
    origin.succeed(clone, node)
    return clone


def _drop_checks_of_metadata(graph: torch.fx.Graph) -> None:
    """Remove assertions about dtypes and offsets, which keep otherwise unused copies in the graph.

    ExecuTorch would remove them too, but only after our passes.
    """
    offsets = [node for node in graph.nodes if ops.kind(node) == "sym_storage_offset"]
    about_offsets = set(reachable(offsets, lambda node: node.users))
    for node in list(graph.nodes):
        checks_an_offset = ops.kind(node) == "_assert_scalar" and node in about_offsets
        if checks_an_offset or ops.kind(node) == "_assert_tensor_metadata":
            graph.erase_node(node)
    graph.eliminate_dead_code()


def declare_state(program: ExportedProgram, names: set[str]) -> None:
    """Have a method write back, unchanged, the buffers that only other methods update.

    Otherwise later stages would take them for constants. Those that it never reads are removed.
    """
    own = set(program.graph_signature.buffers_to_mutate.values())
    for node, given in programs.inputs(program).items():
        if given.kind != InputKind.BUFFER or given.target not in names - own:
            continue
        if not node.users:
            programs.drop_input(program, node)
        else:
            programs.write_back(program, node, _clone_before_output(program, node))
    programs.sync_outputs(program)


def mark_zero_state(program: ExportedProgram) -> None:
    """Tell the planner, which sees no tensor data, which state needs no stored initial value."""
    states = programs.updated_buffers(program)
    for node, _, tensor in programs.stored(program):
        if node in states:
            origin.add_note(node, _STARTS_AT_ZERO, not bytes_of(tensor).any())


def starts_at_zero(node: Node) -> bool:
    return bool(origin.notes(node).get(_STARTS_AT_ZERO))
