"""The checker can fail: one deliberately corrupted plan for each way of going wrong."""

import random

import checker_cases as cases
import pytest
from executorch.exir import schema
from parameterized import parameterized

from unclone.backends.checker import check

pytestmark = pytest.mark.version_independent

CORRUPTED = {}


def corrupted(case, kind, at=None, in_file=False):
    """`at` is the instruction to be blamed; `in_file` says that the file alone shows the fault."""
    return lambda edit: CORRUPTED.setdefault(edit.__name__, (case, edit, kind, at, in_file))


@corrupted(cases.chain, "wrong-value", at="sub", in_file=True)
def live_value_overwritten(plan):
    plan.spread().place(plan.result("exp"), on=plan.result("sin"))


@corrupted(cases.chain, "wrong-value", at="sub", in_file=True)
def last_element_of_a_live_value_overwritten(plan):
    plan.spread().place(plan.result("cos"), on=plan.result("sin"), offset=60)


@corrupted(cases.chain, "wrong-value", at="sin", in_file=True)
def inputs_overlap(plan):
    plan.spread().place(plan.inputs[1], on=plan.inputs[0])


@corrupted(cases.chain, "undefined", at="exp", in_file=True)
def read_before_write(plan):
    plan.spread().move("exp", before="mul")


@corrupted(cases.chain, "wrong-value", at="sub")
def operands_swapped(plan):
    args = plan.call("sub").args
    args[:2] = args[1], args[0]


@corrupted(cases.chain, "overlap", at="mm", in_file=True)
def product_on_its_input(plan):
    plan.spread().place(plan.result("mm"), on=plan.result("add"))


@corrupted(cases.chain, "overlap", at="exp", in_file=True)
def elementwise_shifted_on_its_input(plan):
    plan.spread().place(plan.result("exp"), on=plan.result("mul"), offset=16)


@corrupted(cases.chain, "overlap", at="add", in_file=True)
def result_on_a_broadcast_operand(plan):
    plan.spread().place(plan.result("cos"), on=plan.result("add"))


@corrupted(cases.log_probabilities, "overlap", at="_log_softmax", in_file=True)
def kernel_with_restrict_pointers_in_place(plan):
    plan.spread().place(plan.result("_log_softmax"), on=plan.inputs[0])


@corrupted(cases.chain, "ownership", at="flip", in_file=True)
def constant_written(plan):
    plan.redirect(plan.result("flip"), plan.arg("mm", 1))


@corrupted(cases.chain, "bounds", in_file=True)
def arena_too_small(plan):
    plan.method.non_const_buffer_sizes[1] -= 16


@corrupted(cases.chain, "alignment", in_file=True)
def misaligned(plan):
    plan.spread().place(plan.result("exp"), on=plan.result("exp"), offset=2)


@corrupted(cases.chain, "signature")
def inputs_reordered(plan):
    plan.inputs.reverse()


@corrupted(cases.chain, "signature", in_file=True)
def input_pointed_elsewhere(plan):
    plan.insert_view(len(plan.instructions), plan.result("sub"), [4, 4], plan.inputs[0])


@corrupted(cases.pieces, "output")
def outputs_reordered(plan):
    plan.outputs[0], plan.outputs[3] = plan.outputs[3], plan.outputs[0]


@corrupted(cases.pieces, "wrong-value", in_file=True)
def output_overwritten(plan):
    plan.spread().place(plan.result("sigmoid"), on=plan.result("tanh"))


@corrupted(cases.pieces, "wrong-value", at="neg")
def window_at_the_wrong_offset(plan):
    plan.spread().place(plan.result("select_copy"), on=plan.result("sin"), offset=32)
    plan.drop("select_copy")


@corrupted(cases.pieces, "wrong-value", at="abs")
def strided_slice_dropped(plan):
    plan.spread().place(plan.result("slice_copy"), on=plan.result("sin"), offset=4)
    plan.drop("slice_copy")


@corrupted(cases.pieces, "wrong-value", at="sigmoid")
def transposition_dropped(plan):
    plan.spread().place(plan.result("permute_copy:1"), on=plan.result("sin"))
    plan.drop("permute_copy:1")


@corrupted(cases.pieces, "wrong-value", at="tanh")
def cat_pieces_swapped(plan):
    plan.spread().place(plan.result("cos"), on=plan.result("cat"))
    plan.place(plan.result("exp"), on=plan.result("cat"), offset=32)
    plan.drop("cat")


@corrupted(cases.pieces, "overlap", at="cat", in_file=True)
def cat_over_a_later_piece(plan):
    plan.spread().place(plan.result("cos"), on=plan.result("cat"))


@corrupted(cases.pieces, "wrong-value", at="mul")
def wrong_slice_of_a_constant(plan):
    constants = plan.file.program.constant_buffer
    constants.append(schema.Buffer(cases.pieces.buffers["table"][:2].numpy().tobytes()))
    part = plan.tensor(plan.result("_clone_dim_order"))
    part.allocation_info, part.data_buffer_idx = None, len(constants) - 1
    plan.drop("_clone_dim_order")


@corrupted(cases.layouts, "wrong-value", at="cos")
def change_of_layout_dropped(plan):
    plan.spread().place(plan.result("_clone_dim_order"), on=plan.result("sin"))
    plan.drop("_clone_dim_order")


@corrupted(cases.layouts, "overlap", at="_clone_dim_order", in_file=True)
def change_of_layout_in_place(plan):
    plan.spread().place(plan.result("_clone_dim_order"), on=plan.result("sin"))


@corrupted(cases.dynamic, "wrong-value", at="cos")
def dynamic_tensor_never_resized(plan):
    plan.spread().place(plan.result("unsqueeze_copy"), on=plan.result("sin"))
    plan.drop("unsqueeze_copy")


@corrupted(cases.dynamic, "wrong-value", at="cos")
def dynamic_view_with_the_wrong_sizes(plan):
    base, view = plan.spread().result("sin"), plan.result("unsqueeze_copy")
    plan.drop("unsqueeze_copy")
    plan.insert_view(plan.position("cos"), base, [1, 4, -1], view)


@corrupted(cases.stateful, "state")
def write_back_dropped(plan):
    plan.drop("copy_:1")


@corrupted(cases.stateful, "wrong-value", at="sin")
def state_updated_before_its_old_value_is_read(plan):
    plan.spread().place(plan.result("add"), on=plan.arg("add"))
    plan.drop("copy_:1")
    plan.move("add", before="sin")


@corrupted(cases.stateful, "state", at="clone")
def temporary_on_state_after_its_update(plan):
    clone = plan.spread().insert_clone(len(plan.instructions), plan.result("sin"))
    plan.place(clone, on=plan.arg("index_put"))


@corrupted(cases.stateful, "state", in_file=True)
def input_on_state(plan):
    plan.spread().place(plan.inputs[0], on=plan.arg("index_put"))


@corrupted(cases.stateful, "overlap", at="index_put", in_file=True)
def scatter_over_its_values(plan):
    plan.spread().place(plan.result("index_put"), on=plan.inputs[0])


@corrupted(cases.swapping, "state")
def simultaneous_write_backs_run_in_turn(plan):
    first, second = plan.call("copy_").args, plan.call("copy_:1").args
    second[1] = first[0]


@corrupted(cases.custom_mutation, "wrong-value", at="sin")
def read_moved_past_a_mutating_operator(plan):
    plan.spread().move("sin", before="cos")


@corrupted(cases.two_draws, "wrong-value", at="sub")
def one_random_draw_used_for_both(plan):
    plan.spread().place(plan.result("rand:1"), on=plan.result("rand"))


@corrupted(cases.caller_owned, "ownership", at="exp")
def callers_input_written(plan):
    plan.redirect(plan.result("exp"), plan.inputs[2])


@corrupted(cases.caller_owned, "ownership", at="neg")
def callers_input_written_through_a_view(plan):
    plan.insert_view(plan.position("neg"), plan.inputs[2], [4], plan.result("neg"))


@corrupted(cases.caller_owned, "state")
def mutation_of_an_input_lost(plan):
    plan.drop("copy_")


@corrupted(cases.caller_owned, "ownership", at="sin", in_file=True)
def result_without_memory(plan):
    plan.tensor(plan.result("sin")).allocation_info = None


@corrupted(cases.branching, "wrong-value", at="sub", in_file=True)
def live_value_overwritten_in_one_inner_branch(plan):
    plan.spread().place(plan.result("neg"), on=plan.result("exp"))


@corrupted(cases.branching, "undefined", at="sub", in_file=True)
def result_set_in_only_one_branch(plan):
    plan.spread().drop("move:3")


@corrupted(cases.branching, "undefined", at="sub", in_file=True)
def view_of_a_conds_own_storage(plan):
    view = plan.spread().add_tensor_like(plan.arg("sub"))
    plan.place(view, on=plan.arg("sub"))
    plan.call("sub").args[0] = view


@corrupted(cases.branching, "control-flow", in_file=True)
def jump_into_a_branch(plan):
    plan.call("jumpfalse").destination_instruction -= 1


@corrupted(cases.mapping, "wrong-value", at="add", in_file=True)
def loop_operand_overwritten_by_an_earlier_turn(plan):
    plan.spread().place(plan.result("neg"), on=plan.result("exp"))


@corrupted(cases.mapping, "wrong-value", at="et_copy_index", in_file=True)
def stacked_rows_overwritten(plan):
    plan.spread().place(plan.result("sin"), on=plan.arg("et_copy_index"))


@corrupted(cases.scanning, "wrong-value", at="cos", in_file=True)
def carry_overwritten_before_its_last_read(plan):
    plan.spread().place(plan.result("sin"), on=plan.arg("copy_"))


@corrupted(cases.scanning, "wrong-value")
def wrong_value_carried(plan):
    plan.spread().call("copy_:1").args[1] = plan.result("mul")


@corrupted(cases.converging, "wrong-value", at="mul", in_file=True)
def while_loops_operand_overwritten_by_an_earlier_turn(plan):
    plan.spread().place(plan.result("sin"), on=plan.result("sigmoid"))


@corrupted(cases.converging, "control-flow", in_file=True)
def while_loop_ends_on_another_value(plan):
    plan.call("jumpfalse:1").cond_value_index = plan.result("gt:1")


@corrupted(cases.converging, "wrong-value")
def while_loop_left_at_one_turn(plan):
    _, turns, done = plan.call("eq").args
    plan.call("add").args[1] = plan.add_value(schema.Int(1))
    plan.call("sub").args[1] = turns
    plan.call("jumpfalse:1").cond_value_index = done


@corrupted(cases.delegated, "overlap", at="delegate", in_file=True)
def delegate_output_on_an_input_read_later(plan):
    plan.place(plan.outputs[0], on=plan.inputs[0])


@corrupted(cases.delegated, "overlap", at="delegate", in_file=True)
def delegate_output_on_an_input_read_earlier(plan):
    plan.place(plan.outputs[0], on=plan.inputs[1])


@corrupted(cases.delegated, "overlap", at="delegate", in_file=True)
def delegate_output_on_the_input_of_its_elementwise_writer(plan):
    plan.place(plan.outputs[2], on=plan.inputs[0])  # which the product depends on too


@corrupted(cases.delegated, "overlap", at="delegate", in_file=True)
def delegate_product_on_its_input_behind_a_clamp(plan):
    plan.place(plan.outputs[1], on=plan.inputs[2])


@corrupted(cases.delegated, "overlap", at="delegate", in_file=True)
def delegate_outputs_on_each_other(plan):
    plan.place(plan.outputs[1], on=plan.outputs[0])


@corrupted(cases.delegated, "overlap", at="delegate", in_file=True)
def other_backends_output_on_an_input(plan):
    plan.place(plan.outputs[2], on=plan.inputs[3])
    plan.method.delegates[0].id = "OtherBackend"


@corrupted(cases.delegated, "padding", at="delegate", in_file=True)
def delegate_input_at_the_arenas_end(plan):
    plan.spread().method.non_const_buffer_sizes[1] -= 56


@corrupted(cases.shared_state, "shared-state", in_file=True)
def shared_state_at_two_offsets(plan):
    for method in plan.file.program.execution_plan:
        method.non_const_buffer_sizes[2] += 16
    plan.place(plan.arg("add"), on=plan.arg("add"), offset=8)


@parameterized.expand(list(CORRUPTED))
def test_corrupted_plan_is_rejected(name):
    case, edit, kind, at, in_file = CORRUPTED[name]
    plan = case.plan()
    edit(plan)
    for findings in [plan.findings(), plan.findings_from_file()][: 1 + in_file]:
        blamed = [finding.instruction for finding in findings if finding.kind == kind]
        assert blamed, findings
        assert at is None or blamed[0] == plan.position(at), findings


def test_the_while_loop_is_accepted_before_it_is_corrupted():
    plan = cases.converging.plan()
    assert not plan.findings() and plan.matches_eager()


def test_intent_of_another_program():
    plan = cases.layouts.plan()
    assert {f.kind for f in check(plan.buffer(), cases.two_conds.plan().intents)} == {"signature"}
    findings = check(plan.buffer(), {"missing": plan.intents["forward"]})
    assert [str(f) for f in findings] == ["missing: signature: the file has no such method"]


@parameterized.expand(
    ["chain", "pieces", "dynamic", "stateful", "branching", "mapping", "scanning"]
)
def test_whatever_is_accepted_runs_right(name):
    """Random placements, with the real runtime as the judge."""
    rng, verdicts = random.Random(name), set()
    for _ in range(25):
        plan = getattr(cases, name).plan().spread()
        plan.method.non_const_buffer_sizes[1] += 256
        for _ in range(rng.randint(1, 2)):
            plan.place(*rng.sample(plan.planned(), 2), offset=rng.choice([0, 0, 0, 16]))
        accepted = not plan.findings()
        verdicts.add(accepted)
        if accepted:
            assert plan.findings_from_file() == []
            assert plan.matches_eager()
    assert verdicts == {True, False}
