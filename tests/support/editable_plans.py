"""Lower a small model with stock ExecuTorch, then edit its emitted program by hand."""

import copy
import functools
import warnings

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import (
    EdgeCompileConfig,
    ExecutorchBackendConfig,
    schema,
    to_edge_transform_and_lower,
)
from executorch.exir._serialize._program import (
    PTEFile,
    deserialize_pte_binary,
    serialize_pte_binary,
)
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from executorch.runtime import Runtime
from torch.utils import _pytree as pytree

from unclone.backends.checker import capture_intent, check
from unclone.backends.pte import read_program
from unclone.backends.pte.edits.open_loops import open_loops
from unclone.fx_passes import state
from unclone.fx_passes.core.record import Record
from unclone.fx_passes.passes import RemoveCopies


class Model(torch.nn.Module):
    def __init__(self, function, **buffers):
        super().__init__()
        self.function = function
        for name, value in buffers.items():
            self.register_buffer(name, value.clone())

    def forward(self, *args):
        return self.function(self, *args)


def ramp(*shape):
    return torch.arange(1.0, torch.Size(shape).numel() + 1).reshape(shape) / 4


def floats(*shapes):
    """Inputs for call number `step`. Their sign alternates, so that a cond takes both branches."""

    def make(step):
        generator = torch.Generator().manual_seed(step)
        return tuple((torch.rand(s, generator=generator) + 0.1) * (-1) ** step for s in shapes)

    return make


class CapturingPass(MemoryPlanningPass):
    def __init__(self, donated=(), **options):
        super().__init__(**options)
        self.donated, self.intents = donated, []

    def run(self, graph_module, graph_signature=None):
        self.intents.append(capture_intent(graph_module, graph_signature, self.donated))
        return super().run(graph_module, graph_signature)


class Case:
    """A model, its inputs and how to lower it. It is lowered once; `plan()` gives a fresh copy."""

    def __init__(self, function, inputs, buffers=None, dynamic=None, others=None, **options):
        self.functions = {"forward": function, **(others or {})}
        self.inputs, self.buffers, self.dynamic = inputs, buffers or {}, dynamic
        self.options = options

    def module(self, method="forward"):
        return Model(self.functions[method], **self.buffers)

    def plan(self):
        return Plan(self, *self._lowered)

    @functools.cached_property
    def _lowered(self):
        options = dict(self.options)
        partitioners = [XnnpackPartitioner()] if options.pop("xnnpack", False) else []
        config = options.pop("config", {})
        has_open_loops = options.pop("has_open_loops", False)
        planner = CapturingPass(**options)
        dynamic = self.dynamic and {"args": self.dynamic}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            programs = {
                name: torch.export.export(self.module(name), self.inputs(0), dynamic_shapes=dynamic)
                for name in self.functions
            }
            if has_open_loops:
                stand_ins = state.StandIns(Record(), has_open_loops=True)
                programs["forward"] = state.functionalize(programs["forward"], stand_ins=stand_ins)
            edge = to_edge_transform_and_lower(
                programs,
                [RemoveCopies()] * has_open_loops,
                partitioner=partitioners,
                compile_config=EdgeCompileConfig(_check_ir_validity=False),
            )
            passes = [InitializedMutableBufferPass(list(self.buffers))]
            manager = edge.to_executorch(
                ExecutorchBackendConfig(memory_planning_pass=planner, passes=passes, **config)
            )
        file = PTEFile(
            manager.executorch_program, manager._emitter_output.mutable_data, manager._named_data
        )
        if has_open_loops:
            file = deserialize_pte_binary(open_loops(manager.buffer))
        return file, dict(zip(programs, planner.intents, strict=True))


def case(inputs, **options):
    return lambda function: Case(function, inputs, **options)


def _about_the_plan(findings):
    """Every loop that stock emits resets its counter last."""
    return [finding for finding in findings if finding.kind != "loop-counter"]


class Plan:
    """Instructions are named by operator, as in "add", or "add:1" for the second one."""

    def __init__(self, case, file, intents):
        self.case, self.intents = case, intents
        self.file = PTEFile(copy.deepcopy(file.program), file.mutable_data, file.named_data)
        self.method = next(m for m in self.file.program.execution_plan if m.name == "forward")
        self.instructions = self.method.chains[0].instructions
        self.inputs, self.outputs = self.method.inputs, self.method.outputs

    def buffer(self):
        return bytes(serialize_pte_binary(self.file))

    def findings(self):
        return _about_the_plan(check(self.buffer(), self.intents))

    def findings_from_file(self):
        return _about_the_plan(check(self.buffer()))

    def position(self, name):
        name, _, number = name.partition(":")
        positions = []
        for position, instruction in enumerate(self.instructions):
            call = instruction.instr_args
            if isinstance(call, schema.KernelCall):
                found = self.method.operators[call.op_index].name.partition("::")[2]
            else:
                found = type(call).__name__.removesuffix("Call").lower()
            positions += [position] * (found == name)
        return positions[int(number or 0)]

    def call(self, name):
        return self.instructions[self.position(name)].instr_args

    def arg(self, name, position=0):
        return self.call(name).args[position]

    def result(self, name, number=0):
        returned = self.method.values[self.arg(name, -1)].val
        return returned.items[number] if hasattr(returned, "items") else self.arg(name, -1)

    def tensor(self, index):
        return self.method.values[index].val

    def planned(self):
        return [
            index
            for index, value in enumerate(self.method.values)
            if getattr(value.val, "allocation_info", None)
        ]

    def add_value(self, value):
        self.method.values.append(schema.EValue(value))
        return len(self.method.values) - 1

    def add_tensor_like(self, index, planned=True):
        tensor = copy.deepcopy(self.tensor(index))
        tensor.data_buffer_idx, tensor.allocation_info = 0, None
        if planned:
            tensor.allocation_info = self._fresh_place(1024)
        return self.add_value(tensor)

    def _fresh_place(self, size):
        sizes = self.method.non_const_buffer_sizes
        sizes[1] += size + 64
        return schema.AllocationDetails(1, sizes[1] - size - 64, 0)

    def spread(self):
        """Give each tensor that an instruction or the caller writes bytes of its own."""
        method = read_program(self.buffer()).methods["forward"]
        written = set(method.inputs)
        for instruction in method.instructions:
            if instruction.kind == "kernel" and not instruction.op.endswith(("_", "default")):
                written.update(method.tensors_in(instruction.args[-1]))
        # A static view is a tensor that nothing writes, emitted after its base and at its place.
        assigned = {i.args[-1] for i in method.instructions}
        assigned |= {i.args[0] for i in method.instructions if "et_copy_index" in i.op}
        bases = {}
        for index in self.planned():
            tensor = method.tensor(index)
            if index in written:
                bases[tensor.offset, tensor.nbytes] = index
                self.tensor(index).allocation_info = self._fresh_place(-(-tensor.nbytes // 16) * 16)
            elif index not in assigned and (tensor.offset, tensor.nbytes) in bases:
                self.place(index, on=bases[tensor.offset, tensor.nbytes])
        return self

    def place(self, index, on, offset=0):
        base = self.tensor(on).allocation_info
        self.tensor(index).allocation_info = schema.AllocationDetails(
            base.memory_id, base.memory_offset_low + offset, 0
        )

    def redirect(self, old, new):
        """Use one value wherever another was used."""
        for indices in [
            self.outputs,
            *(getattr(i.instr_args, "args", []) for i in self.instructions),
        ]:
            indices[:] = [new if index == old else index for index in indices]

    def drop(self, name):
        position = self.position(name)
        self._shift_jumps(position, -1)
        return self.instructions.pop(position)

    def insert(self, position, op, *args):
        name, _, overload = op.partition(".")
        self.method.operators.append(schema.Operator(name, overload))
        self._shift_jumps(position, 1)
        call = schema.KernelCall(len(self.method.operators) - 1, list(args))
        self.instructions.insert(position, schema.Instruction(call))

    def insert_view(self, position, base, sizes, view):
        size = self.add_value(schema.IntList([self.add_value(schema.Int(s)) for s in sizes]))
        self.tensor(view).allocation_info = None
        self.insert(position, "executorch_prim::et_view.default", base, size, view)

    def insert_clone(self, position, source):
        clone = self.add_tensor_like(source)
        self.insert(
            position, "aten::clone.out", source, self.add_value(schema.Null()), clone, clone
        )
        return clone

    def move(self, name, before):
        instruction = self.drop(name)
        self.instructions.insert(self.position(before), instruction)

    def _shift_jumps(self, position, by):
        for jump in (instruction.instr_args for instruction in self.instructions):
            if getattr(jump, "destination_instruction", -1) > position:
                jump.destination_instruction += by

    def matches_eager(self, calls=3):
        """Whether the real runtime gives eager's outputs, call after call."""
        buffer, module = self.buffer(), self.case.module()
        program = Runtime.get().load_program(buffer)
        method = program.load_method("forward")
        for step in range(calls):
            expected = pytree.tree_leaves(module(*self.case.inputs(step)))
            inputs = self.case.inputs(step)
            actual = method.execute(inputs)[-len(expected) :]  # mutated inputs come first
            for one, other in zip(actual, expected, strict=True):
                if one.shape != other.shape or not torch.allclose(one, other, 1e-4, 1e-5, True):
                    return False
        return True
