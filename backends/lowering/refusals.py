"""Says plainly why a program cannot be lowered."""

from __future__ import annotations

import contextlib
import itertools
import re
import traceback
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NoReturn

import torch
from executorch.runtime import Runtime
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from unclone.backends import pte, registry
from unclone.backends.backend import Backend
from unclone.backends.lowering.target import Target
from unclone.backends.lowering.work import Work
from unclone.fx_passes.attention.cache_storage import CacheOptions
from unclone.fx_passes.conditions import declared_sizes
from unclone.fx_passes.core import compat, ops, origin, programs, shapes, values
from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.core.operator_refusal import OperatorRefusal, as_lines, without_kernel
from unclone.fx_passes.core.reachability import reachable
from unclone.fx_passes.core.record import Decision
from unclone.fx_passes.stand_ins import table

_NO_MEANS = {
    "view_dtype": "the runtime cannot reinterpret a tensor as another dtype (view_copy.dtype). "
    "Convert with `.to(dtype)`, or reinterpret it outside the model.",
}
_REWRITE = "Use other operators, or register a kernel and an out variant."
# More than any phone or board has.
MOST_ARENA = 32 << 30


def listed(descriptions: Iterable[str], most: int = 5) -> str:
    distinct = list(dict.fromkeys(descriptions))
    rest = len(distinct) - most
    return ", ".join(distinct[:most]) + (f" and {rest} more" if rest > 0 else "")


def refuse_what_cannot_run(program: ExportedProgram) -> None:
    refuse_huge_tensors(program)
    reasons = {
        node: f"Cannot lower {origin.describe(node)}: {reason}"
        for node in programs.all_nodes(program.graph_module)
        if (reason := _NO_MEANS.get(ops.kind(node)) or _why_traced_wrongly(node))
    }
    if reasons:
        raise OperatorRefusal("\n".join(dict.fromkeys(reasons.values())), reasons)


@contextlib.contextmanager
def with_all_other_operators(works: Iterable[Work]) -> Iterator[None]:
    """Each stage stops at what it cannot handle. So add what the later ones would refuse."""
    try:
        yield
    except OperatorRefusal as refusal:
        others = [
            node
            for work in works
            for node in _without_kernels(work)
            if origin.of(node) not in refusal.origins
        ]
        if others:
            lines = as_lines(map(origin.describe, others))
            refusal.args = (f"{refusal}\nThese need a kernel that the runtime lacks:{lines}",)
            refusal.origins += map(origin.of, others)
        raise


def _without_kernels(work: Work) -> list[Node]:
    """Leaves out what is computed from weights alone, since lowering does that itself."""
    program = declared_sizes.independent_copy(work.exported)
    origin.stamp(program.graph_module)
    try:
        program, missing = table.left_without_kernels(program, work.target.delegation.spared_kinds)
    except Exception:
        # The refusal at hand says more than a second failure would.
        return []
    inputs = [n for n, spec in programs.inputs(program).items() if spec.target is None]
    varying = set(reachable(inputs, lambda node: node.users))
    return [node for node in missing if node in varying or node.graph is not program.graph]


def _why_traced_wrongly(node: Node) -> str | None:
    if ops.kind(node) == "_scaled_dot_product_flash_attention_for_cpu":
        if any(result.args[1:] == (1,) and result.users for result in node.users):
            return (
                "decomposed, it gives the attention's weights as its second result. "
                "Use `logsumexp` on the scores."
            )
    elif ops.kind(node) == "masked_select":
        source, mask = (shapes.value(operand).shape for operand in ops.nodes_in(node.args))
        pairs = itertools.zip_longest(reversed(source), reversed(mask), fillvalue=1)
        if any(shapes.equal(own, 1) and not shapes.equal(other, 1) for own, other in pairs):
            return (
                "torch bounds its result by the size of its input, which the mask broadcasts. "
                "Expand the input first."
            )
    return None


def refuse_uncounted_loops(functional: ExportedProgram) -> None:
    """Only a recipe leaves a `while_loop`."""
    for node in programs.all_nodes(functional.graph_module):
        if ops.kind(node) == "while_loop":
            raise UncloneError(
                f"Cannot lower {origin.describe(node)}: ExecuTorch cannot emit a while_loop, and "
                "this one does not just count from a constant to a constant or a size, in one turn "
                "or more. Use `lower` in place of the recipe."
            )


def refuse_bad_budget(fit: object) -> None:
    if fit is not None and fit != "min" and (type(fit) is not int or fit <= 0):
        raise UncloneError(f"`fit` takes a positive number of bytes, or 'min', not {fit!r}.")


def refuse_bad_growth(growth: object) -> None:
    if growth is not None and (type(growth) is not int or growth < 0):
        raise UncloneError(f"`weight_growth` takes a number of bytes, 0 or more, not {growth!r}.")


def refuse_bad_processor(processor: object, backends: Iterable[Backend]) -> None:
    if processor not in registry.PROCESSORS:
        raise UncloneError(
            f"Unknown processor {processor!r}. Use {' or '.join(registry.PROCESSORS)}."
        )
    is_default = processor == registry.PROCESSORS[0]
    if not is_default and not any(processor in one.costs_elsewhere for one in backends):
        raise UncloneError(
            "--processor (`processor` in Python) has no effect: only XNNPACK's forms depend on it. "
            "Leave it out."
        )


def refuse_huge_tensors(program: ExportedProgram) -> None:
    """Before any slow work. What lies between inputs and results may yet be removed or tiled."""
    for node in (*programs.user_inputs(program), *ops.nodes_in(programs.user_outputs(program))):
        # A size that depends on data may get its bound only from a stand-in.
        is_known = not any(map(shapes.is_data_dependent, shapes.results(node)))
        if is_known and shapes.is_tensor(node):
            shape = list(map(shapes.upper_bound, shapes.results(node)[0].shape))
            refuse_huge_arena(shapes.nbytes(node), f"{node.name!r}, of shape {shape},")


def refuse_huge_arena(nbytes: int, what: str = "The arena") -> None:
    if nbytes > MOST_ARENA:
        raise UncloneError(
            f"{what} would take {nbytes / 2**30:,.0f} GiB, and the limit is {MOST_ARENA >> 30} "
            "GiB. Memory is planned for each dynamic size's `max`, so declare what the app needs."
        )


def refuse_overrun(arena: int, fit: int | str | None) -> None:
    """Each method fits by now, but one may need most of one memory and another most of the next."""
    if isinstance(fit, int) and arena > fit:
        raise UncloneError(
            f"Each method fits in {fit:,} bytes, but the memories that they share need {arena:,} "
            "in all. Give a smaller budget, or lower the methods into separate files."
        )


def refuse_clashing_names(emitted: Mapping[str, ExportedProgram]) -> None:
    """A `.ptd` file has one entry for a name, whichever method it comes from."""
    entries: dict[tuple[str, str], tuple[str, torch.Tensor]] = {}
    for method, program in emitted.items():
        for node, spec, tensor in programs.stored(program):
            if (file := node.meta.get(compat.DATA_FILE)) is None:
                continue
            first, held = entries.setdefault((file, str(spec.target)), (method, tensor))
            if held is not tensor and not values.same_bytes(held, tensor):
                raise UncloneError(
                    f"{spec.target!r} has different values in {first} and {method}, but "
                    f"{file}.ptd can hold only one of that name. Give them different attribute "
                    "paths, or lower the methods into separate files."
                )


def refuse_misplaced_first_values(emitted: Mapping[str, ExportedProgram]) -> None:
    """With `emit_mutable_buffer_names`, state gets the index of an earlier constant of equal bytes.

    The runtime looks that index up among the first values of state.
    """
    constants: list[torch.Tensor] = []
    for program in emitted.values():
        for node, spec, tensor in programs.stored(program):
            if not shapes.is_tensor(node) or compat.DATA_FILE in node.meta:
                continue
            if node.meta[compat.SPEC].mem_id is None:
                constants.append(tensor)
            elif node.meta.get(compat.STORES_FIRST_VALUE) and any(
                values.same_bytes(tensor, c) for c in constants
            ):
                raise UncloneError(
                    f"The state {spec.target!r} starts with the same bytes as a constant, and with "
                    "emit_mutable_buffer_names ExecuTorch would then give it another first value. "
                    "Turn that setting off."
                )


def refuse_missing_kernels(buffer: bytes, emitted: Iterable[ExportedProgram] = ()) -> None:
    """A custom operator's kernel may exist on the device alone, so only ATen's are judged."""
    methods = pte.read_program(buffer).methods.values()
    used = {i.op for method in methods for i in method.instructions if i.kind == "kernel"}
    missing = used - Runtime.get().operator_registry.operator_names
    if core := sorted(name for name in missing if name.startswith(("aten::", "executorch_prim::"))):
        raise _no_kernel(core, emitted)


def _no_kernel(operators: Collection[str], methods: Iterable[ExportedProgram]) -> OperatorRefusal:
    """An operator is named as `aten::sort`, or with its overload as `aten::sort.values`."""
    found = [
        node
        for method in methods
        for node in programs.all_nodes(method.graph_module)
        if (schema := ops.schema(node))
        and (schema.name in operators or f"{schema.name}.{schema.overload_name}" in operators)
    ]
    return without_kernel([*map(origin.describe, found)] or operators, _REWRITE, found)


@contextlib.contextmanager
def explained(activity: str, methods: Iterable[ExportedProgram] = ()) -> Iterator[None]:
    """Turn a failure inside torch or ExecuTorch into one message. The cause stays attached."""
    try:
        # With gradients on, retracing refuses to update state that depends on a parameter.
        with warnings.catch_warnings(), torch.no_grad():
            # Untrue here: state keeps its initial value.
            warnings.filterwarnings("ignore", "Mutation on a buffer in the model is detected")
            yield
    except (UncloneError, origin.LostOrigin):
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        if isinstance(cause, (UncloneError, origin.LostOrigin)):
            raise cause from None
        if missing := re.search(r"Missing out variants: \{(.*)\}", str(cause)):
            raise _no_kernel(sorted(re.findall("'(.*?)'", missing[1])), methods) from error
        if found := re.search(r"Operator (?:torch._ops.)?(\S+) is not in Core ATen", str(cause)):
            raise _no_kernel([found[1]], ()) from error
        if "WithEffects" in str(cause):
            raise OperatorRefusal(
                "ExecuTorch cannot emit an operator with a side effect, such as a print or the "
                f"check for errors in `torch.linalg`. {_REWRITE}"
            ) from error
        raise UncloneError(_message(activity, cause)) from error


def _message(activity: str, cause: BaseException) -> str:
    text = str(cause).strip()
    if "did not preserve symbolic metadata" in text:
        return (
            "ExecuTorch's own passes cannot trace a loop or a branch that takes a tensor whose "
            "size depends on data. They run in the recipe, and beside a `map`. Use `lower` and "
            "`scan`, or give it the whole tensor and a mask."
        )
    if "concrete upper-bounded" in text or "int_oo" in text:
        return (
            "A dynamic size has no upper bound, so no memory can be planned for it. "
            "Give its Dim a `max`, or bound it with torch._check or `max_data_size`."
        )
    summary = " ".join(text.split("\n\n")[0].split())[:400].rstrip(".")
    place = f", at {origin.describe(node)}" if (node := _node_at_fault(cause)) else ""
    if isinstance(cause, GuardOnDataDependentSymNode):
        return (
            f"ExecuTorch failed while {activity}{place}: it has to know more of a size that "
            "depends on data. Say what holds for that size with torch._check, such as that it is "
            "not 0, or work on the whole tensor with a mask."
        )
    return (
        f"ExecuTorch failed while {activity}{place}: {type(cause).__name__}: {summary}. "
        f"{'Write that step with other operators, and please' if node else 'Please'} report this "
        "as a bug; --verbose shows where it arose."
    )


def _node_at_fault(error: BaseException) -> Node | None:
    """The operator that the innermost pass or trace was working on."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    held = (frame.f_locals.get(name) for frame in reversed(frames) for name in ("node", "n", "old"))
    return next((one for one in held if isinstance(one, Node) and origin.of(one).source), None)


def cache_options(dtype: object, rolls: bool, is_callers: bool) -> CacheOptions:
    name = str(dtype).removeprefix("torch.")
    if dtype is not None and name not in ("float16", "int8"):
        raise UncloneError(f"`cache_dtype` is {dtype!r}. Give 'float16' or 'int8'.")
    return CacheOptions(None if dtype is None else getattr(torch, name), rolls, is_callers)


def refuse_cache_dtype(target: Target, decisions: Iterable[Decision]) -> NoReturn:
    declined = (d.reason for d in decisions if d.action == "declined" and d.op == "placeholder")
    reason = (
        "`exact` keeps attention as it is"
        if target.exact
        else target.why_no_cached_attention or target.why_no_pages or next(declined, None)
    ) or (
        "the model has none that is wider than that, has 128 slots or more, and is read by "
        "scaled_dot_product_attention with a mask"
    )
    raise UncloneError(f"`cache_dtype` applies to no cache here: {reason}. Leave it out.")
