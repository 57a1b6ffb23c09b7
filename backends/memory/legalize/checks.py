"""Writes a method's preconditions as instructions that fail the call.

The runtime has no assertion. But its `scalar_tensor` fails on a number that the dtype cannot hold.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.export.graph_signature import ExportGraphSignature, InputKind
from torch.fx import GraphModule, Node

from unclone.backends.memory import outgraph
from unclone.backends.memory.outgraph import Inserter, aten
from unclone.fx_passes.conditions import preconditions, size_conditions
from unclone.fx_passes.conditions.preconditions import Precondition
from unclone.fx_passes.core import compat, programs, shapes

_FITS_INT8, _TOO_LARGE = 0, 1000


def write_checks(root: GraphModule, signature: ExportGraphSignature) -> None:
    # Folding constants, ExecuTorch puts the copy of a returned one among the inputs.
    start = outgraph.first_instruction(root)
    for node in root.graph.find_nodes(op="placeholder"):
        start.prepend(node)
    for module in programs.graph_modules(root):
        for node in module.graph.find_nodes(op="call_function", target=aten.copy_.default):
            if precondition := preconditions.of(node):
                _check_flag(node, precondition)
        if module is root:
            _check_sizes(module, signature)
        module.recompile()


def _check_flag(kept: Node, precondition: Precondition) -> None:
    """`kept` is what `preconditions.keep` made of an assertion."""
    add, flag = Inserter(kept), kept.all_input_nodes[0]
    is_a_number = flag.target is aten.scalar_tensor.out and len(flag.users) == 1
    test = flag.args[0] if is_a_number else _number(add, compat.READ_SCALAR, flag)
    if shapes.value(flag).dtype != torch.bool:
        test = _call(add, "sym_not", _call(add, "eq", test, 0))
    _fail_unless(add, [test], precondition)
    kept.graph.erase_node(kept)
    if is_a_number:
        outgraph.erase(flag)


def _check_sizes(module: GraphModule, signature: ExportGraphSignature) -> None:
    if not (conditions := size_conditions.noted(module.graph)):
        return
    specs = programs.specs_of(module.graph, signature)
    inputs = [node for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT]
    model = next(filter(shapes.is_tensor, inputs))
    add = Inserter(outgraph.first_instruction(module), model)

    @functools.cache
    def size(position: int, dim: int | None) -> Node:
        given = inputs[position]
        return given if dim is None else _number(add, aten.sym_size.int, given, dim)

    call = functools.lru_cache(maxsize=None, typed=True)(functools.partial(_call, add))
    tests = [size_conditions.evaluate(condition, size, call) for condition in conditions]
    names = [node.name for node in inputs]
    message = " and ".join(size_conditions.in_words(one, names) for one in conditions)
    _fail_unless(add, tests, Precondition(message, comes_first=True))


def _number(add: Inserter, op: Any, *args: Any) -> Node:
    """It gets no fake value, since what tracing knows of it is what is being checked."""
    return add.raw(op, args, {}, None)


def _call(add: Inserter, name: str, *args: Any) -> Any:
    if not any(isinstance(arg, Node) for arg in args):
        return size_conditions.ON_NUMBERS[name](*args)
    return _number(add, compat.scalar_operator(name), *args)


def _fail_unless(add: Inserter, tests: list[Any], precondition: Precondition) -> None:
    verdict = _FITS_INT8
    for test in tests:
        verdict = _call(add, "sym_ite", test, verdict, _TOO_LARGE)
    preconditions.mark(add.call(aten.scalar_tensor.out, [verdict], [], torch.int8), precondition)
