"""What each method of a new file takes and gives, by name and with the limits of its sizes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from unclone.backends import pte
from unclone.scripts.wording import plural

if TYPE_CHECKING:
    from unclone.backends import Lowered
    from unclone.scripts.models.loading import Model

# Export writes "at least 2" for any size, and itself accepts 0 and 1.
_NO_MINIMUM = 2


def described(lowered: Lowered, model: Model) -> list[str]:
    lines = [f"Task: {model.hub.kind.task}"] if model.hub else []
    methods = pte.read_program(lowered.buffer).methods
    for name in model.methods:
        rows = list(_ports(lowered, model, methods[name]))
        width = max((len(label) for _, label, _ in rows), default=0)
        lines.append(f"Method {name}")
        lines += (f"  {role:6}  {label:{width}}  {kind}" for role, label, kind in rows)
    return lines


def _ports(lowered: Lowered, model: Model, method: pte.Method) -> Iterator[tuple[str, str, str]]:
    from unclone.backends.runtime.samples import user_inputs

    program, signature = model.methods[method.name], lowered.signatures[method.name]
    inputs = zip(signature.input_names, user_inputs(program), method.inputs, strict=False)
    for name, traced, index in inputs:
        yield "input", name, _type(method.values[index], traced, signature.ranges)
    if more := len(method.inputs) - len(signature.input_names):
        yield "input", "(cache)", f"{plural(more, 'tensor')} that the caller keeps"

    traced_results = {node.name: node.meta.get("val") for node in program.graph.nodes}
    results = program.graph_signature.user_outputs
    own_names = model.hub.wrapped.all_methods[method.name].outputs if model.hub else ()
    names = own_names or _keys(signature.out_spec, len(results))
    indices = method.outputs[len(method.outputs) - len(results) :]
    for name, result, index in zip(names, results, indices, strict=False):
        yield "output", name, _type(method.values[index], traced_results.get(result, result), {})


def _keys(spec: Any, count: int) -> list[str]:
    """The keys of a result that is a dict of tensors, or else positions."""
    keys = getattr(spec, "context", None)
    is_flat = isinstance(keys, list) and len(keys) == count == spec.num_children
    return list(map(str, keys if is_flat and keys else range(count)))


def _type(stored: Any, traced: Any, ranges: dict[Any, Any]) -> str:
    """The largest sizes are the file's own, whatever the program declared."""
    if not isinstance(stored, pte.Tensor):
        is_fixed = isinstance(traced, (bool, int, float, str, type(None)))
        return f"always {traced!r}" if is_fixed else type(stored).__name__
    sizes = getattr(traced, "shape", ())
    if len(sizes) != len(stored.shape):
        sizes = stored.shape
    shown = (_size(size, most, ranges) for size, most in zip(sizes, stored.shape, strict=True))
    order = ", channels last" * (list(stored.dim_order) != sorted(stored.dim_order))
    return f"{stored.dtype}[{', '.join(shown)}]{order}"


def _size(traced: Any, most: int, ranges: dict[Any, Any]) -> str:
    if isinstance(traced, int) or not traced.node.expr.free_symbols:
        return str(most)
    bounds = ranges.get(traced.node.expr)
    least = 0 if bounds is None else bounds.lower
    return f"{least} to {most}" if least > _NO_MINIMUM else f"up to {most}"
