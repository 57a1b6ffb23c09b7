"""Works out an operator's fake result once for each combination of operands' shapes.

A model repeats its layers, and a lowering goes over each of them dozens of times. torch's own cache
is slow to look into, and leaves out most calls with dynamic sizes.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Hashable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.fx import GraphModule, Node

from unclone.fx_passes.core import compat, ops, programs
from unclone.fx_passes.tracing import internals

DELEGATE_CALL = "executorch_call_delegate"
_DATA_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_NUMBERS = torch.types.py_sym_types
# For each fake mode, the results by operator and operands.
_known: WeakKeyDictionary[Any, dict[Hashable, Any]] = WeakKeyDictionary()


def is_plain(module: GraphModule, may_have: Collection[str] = ()) -> bool:
    """Whether it has dense tensors for inputs, and no bodies but of these kinds of operator."""
    inputs = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
    are_dense = all(type(t) is compat.FakeTensor and t.layout == torch.strided for t in tensors)
    calls = [
        (node, inner)
        for inner in programs.graph_modules(module)
        for node in inner.graph.nodes
        if internals.is_higher_order(node.target) and ops.kind(node) != DELEGATE_CALL
    ]
    if not (
        tensors and are_dense and all(ops.kind(n) in may_have and not n.kwargs for n, _ in calls)
    ):
        return False
    bodies = [body for call in calls for body in bodies_of(*call)]
    return len(set(bodies)) == len(bodies)


def bodies_of(call: Node, module: GraphModule) -> list[GraphModule]:
    holders = (one for one in call.args if isinstance(one, Node) and one.op == "get_attr")
    held = (getattr(module, str(holder.target)) for holder in holders)
    return [body for body in held if isinstance(body, GraphModule)]


@contextlib.contextmanager
def computing(module: GraphModule) -> Iterator[Any]:
    """Inside this, `result` may be called. As in a trace, what is assumed of a size is noted."""
    mode = compat.mode_of_inputs(module)
    mode.allow_non_fake_inputs = True
    pending = new_sizes(mode)
    earlier, pending[:] = pending[:], []
    try:
        with mode, compat.enable_python_dispatcher():
            yield mode
    finally:
        pending[:] = earlier


def new_sizes(mode: Any) -> list[Any]:
    """The sizes that depend on data, and that no node has claimed yet."""
    return mode.shape_env.pending_fresh_unbacked_symbols if mode.shape_env else []


def reads_data(operator: Any, args: Any) -> bool:
    """Whether the shape of its result, or a number that it gives, depends on a tensor's values."""
    if _DATA_TAGS.isdisjoint(compat.tags_of(operator)):
        return False
    if compat.schema_of(operator).name != "aten::index":  # type: ignore[union-attr]
        return True
    return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])


def description(value: Any) -> Any:
    """All of an argument on which a fake result can depend."""
    if isinstance(value, torch.Tensor):
        layout = description((*value.shape, *value.stride(), value.storage_offset()))
        marks = value.requires_grad, value.is_conj(), getattr(value, "fake_device", None)
        return value.dtype, layout, marks, _known_number(value)
    if isinstance(value, (list, tuple)):
        return tuple([one if type(one) is int else description(one) for one in value])
    if isinstance(value, _NUMBERS):
        return value.node.expr
    # `True`, `1` and `1.0` are equal, but give results of different dtypes.
    return type(value), value


def _known_number(tensor: torch.Tensor) -> object:
    """A fake mode keeps the value of a real tensor that has one element, and computes with it."""
    real = getattr(tensor, "constant", tensor)
    if real is None or real.numel() > 1:
        return None
    with compat.no_dispatch():
        return repr(real.tolist())


def result(mode: Any, operator: Any, args: Any, kwargs: Any, before: Any = None) -> Any:
    """`operator(*args, **kwargs)`. That is `before` itself, if it is still right."""
    schema = compat.schema_of(operator)
    if schema is None or schema.is_mutable or reads_data(operator, args):
        return operator(*args, **kwargs)
    known = _known.setdefault(mode, {})
    settings = torch.get_default_dtype(), torch.is_grad_enabled()
    key = operator, settings, description(args), tuple(kwargs), description(list(kwargs.values()))
    if key in known:
        described, models = known[key]
        return before if described == description(before) else like(mode, models)
    value = operator(*args, **kwargs)
    parts = value if isinstance(value, (list, tuple)) else [value]
    operands = compat.pytree.tree_leaves((args, kwargs))
    are_new = all(
        internals.is_ordinary_fake(p) and not any(p is x for x in operands) for p in parts
    )
    if are_new and not new_sizes(mode):
        models = [internals.meta_tensor_of(part) for part in parts]
        known[key] = description(value), type(value)(models) if parts is value else models[0]
    return value


def like(mode: Any, model: Any) -> Any:
    """Each node gets a value of its own, since torch notes things on it."""
    if isinstance(model, (list, tuple)):
        return type(model)([like(mode, part) for part in model])
    return compat.FakeTensor(mode, model, torch.device("cpu"))
