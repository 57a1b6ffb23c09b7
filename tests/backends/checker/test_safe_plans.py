"""Each thing that a planner may do: the checker accepts it, and the runtime agrees with eager."""

import checker_cases as cases
import pytest
import torch
from editable_plans import Case, floats
from executorch.exir import schema
from parameterized import parameterized
from torch.nn import functional

from unclone.backends.checker.operators import short_name, tolerates_overlap
from unclone.backends.pte import read_program

SAFE = {}


def safe(case):
    return lambda edit: SAFE.setdefault(edit.__name__, (case, edit))


@safe(cases.chain)
def independent_instructions_reordered(plan):
    plan.spread().move("cos", before="sin")


@safe(cases.chain)
def results_on_dying_inputs(plan):
    plan.spread().place(plan.result("sin"), on=plan.inputs[0])
    plan.place(plan.result("exp"), on=plan.result("mul"))
    plan.place(plan.result("add"), on=plan.result("exp"))
    plan.place(plan.result("sub"), on=plan.result("sin"))


@safe(cases.chain)
def clone_inserted_and_same_tensor_twice(plan):
    clone = plan.spread().insert_clone(plan.position("mul"), plan.result("sin"))
    plan.call("mul").args[:2] = [clone, clone]
    plan.place(plan.result("mul"), on=clone)


@safe(cases.pieces)
def windows_become_placement(plan):
    base = plan.spread().result("sin")
    plan.place(plan.result("split_with_sizes_copy", 0), on=base)
    plan.place(plan.result("split_with_sizes_copy", 1), on=base, offset=32)
    plan.drop("split_with_sizes_copy")
    for name in ("select_copy", "unsqueeze_copy", "permute_copy"):
        plan.place(plan.result(name), on=base, offset=48)
        plan.drop(name)


@safe(cases.pieces)
def cat_becomes_placement(plan):
    plan.spread().place(plan.result("exp"), on=plan.result("cat"))
    plan.place(plan.result("cos"), on=plan.result("cat"), offset=32)
    plan.drop("cat")


@safe(cases.pieces)
def slice_of_a_constant_becomes_a_constant(plan):
    constants = plan.file.program.constant_buffer
    constants.append(schema.Buffer(cases.pieces.buffers["table"][2:].numpy().tobytes()))
    part = plan.tensor(plan.result("_clone_dim_order"))
    part.allocation_info, part.data_buffer_idx = None, len(constants) - 1
    plan.drop("slice_copy:1")
    plan.drop("_clone_dim_order")


@safe(cases.dynamic)
def dynamic_unsqueeze_becomes_a_view(plan):
    base, view = plan.spread().result("sin"), plan.result("unsqueeze_copy")
    plan.drop("unsqueeze_copy")
    plan.insert_view(plan.position("cos"), base, [1, -1, 4], view)
    plan.place(plan.result("cos"), on=base)


@safe(cases.dynamic)
def view_becomes_a_copy(plan):
    base, size, view = plan.spread().call("et_view").args
    plan.tensor(view).allocation_info = plan.tensor(plan.add_tensor_like(view)).allocation_info
    plan.drop("et_view")
    plan.insert(plan.position("exp"), "aten::view_copy.out", base, size, view, view)


@safe(cases.stateful)
def index_put_in_place_without_write_back(plan):
    cache, indices, values, accumulate, _, result = plan.spread().call("index_put").args
    position = plan.position("index_put")
    plan.drop("index_put")
    plan.drop("copy_")
    plan.insert(position, "aten::index_put_", cache, indices, values, accumulate, result)


@safe(cases.stateful)
def producers_placed_on_state(plan):
    plan.spread()
    for name in ("index_put", "add"):
        plan.place(plan.result(name), on=plan.arg(name))
        plan.drop("copy_")


@safe(cases.caller_owned)
def callers_tensors_as_out_arguments(plan):
    donated, mutated, _ = plan.spread().inputs
    plan.drop("copy")
    plan.drop("copy_")
    plan.redirect(plan.result("add"), mutated)
    plan.redirect(plan.result("sin"), donated)
    plan.insert_view(plan.position("cos"), donated, [4], plan.result("cos"))


@safe(cases.two_conds)
def branch_results_at_the_conds_result(plan):
    plan.spread()
    for number in range(4):
        move = plan.call(f"move:{number}")
        plan.place(move.move_from, on=move.move_to)


@safe(cases.two_conds)
def branch_results_apart(plan):
    plan.spread()


@safe(cases.scanning)
def in_place_within_a_loop(plan):
    plan.spread().place(plan.result("mul"), on=plan.result("select_copy"))
    plan.place(plan.result("sin"), on=plan.result("mul"))


@safe(cases.delegated)
def delegate_output_on_an_input_that_only_it_depends_on(plan):
    plan.place(plan.outputs[2], on=plan.inputs[3])


@parameterized.expand(list(SAFE))
@pytest.mark.version_independent
def test_safe_plan_is_accepted(name):
    case, edit = SAFE[name]
    plan = case.plan()
    edit(plan)
    assert plan.findings() == []
    assert plan.findings_from_file() == []
    assert plan.matches_eager()


def _many_kernels(self, x, y):
    unary = "abs acos asin asinh atan atanh ceil cos cosh erf exp expm1 floor log1p neg reciprocal"
    unary += " relu round sigmoid sign sin sinh tan tanh trunc"
    binary = "add atan2 div fmod maximum minimum mul remainder sub"
    index, mask = torch.tensor([1, 0]), y > 0.5
    spread = index[:, None].expand(2, 300)
    return (
        *(getattr(torch, name)(x / 2) for name in unary.split()),
        *(getattr(torch, name)(x, y) for name in binary.split()),
        *(f(x) for f in (functional.gelu, functional.elu, functional.hardtanh)),
        *(f(x, dim) for f in (torch.softmax, torch.cumsum) for dim in (0, 1)),
        functional.layer_norm(x, (300,), y[0], y[1]),
        functional.group_norm(x, 3),
        functional.batch_norm(x, y[0], y[1].abs()),
        *(x.clamp(0.2, 0.7), x.masked_fill(mask, 2.0), torch.where(mask, x, y), x.int()),
        *(x.index_put((index,), y[:2]), x.scatter(0, spread, y), x.scatter_add(0, spread, y)),
        *(x.slice_scatter(y[:1], 0, 1, 2), x.masked_scatter(mask, y)),
    )


def test_kernels_in_the_table_are_right_in_place():
    plan = Case(_many_kernels, floats((3, 300), (3, 300))).plan()
    method = read_program(plan.spread().buffer()).methods["forward"]
    placed = set()
    for position, instruction in reversed(list(enumerate(method.instructions))):
        result = method.tensors_in(instruction.args[-1])[0]
        for argument, index in enumerate(instruction.args):
            if method.tensors_in(index) != (index,) or index == result:
                continue
            fits = method.tensor(index).nbytes == method.tensor(result).nbytes
            if fits and tolerates_overlap(instruction.op, argument):
                call = plan.instructions[position].instr_args
                call.args[argument] = clone = plan.insert_clone(position, index)
                plan.place(clone, on=result)
                placed.add(short_name(instruction.op))
                break
    assert len(placed) >= 50
    assert plan.findings() == []
    assert plan.matches_eager()
