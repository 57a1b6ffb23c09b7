"""The private names of torch and ExecuTorch that only quick tracing needs."""

from __future__ import annotations

import builtins
import contextlib
import copy
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from executorch.exir import EdgeCompileConfig
from executorch.exir.pass_base import ExportPass
from executorch.exir.passes.spec_prop_pass import SpecPropPass
from executorch.exir.program import _program
from torch._export import utils as export_utils
from torch._export.passes._node_metadata_hook import _node_metadata_hook, _set_node_metadata_hook
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import (
    FakeTensor,
    in_kernel_invocation_manager,
)
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.export import ExportedProgram
from torch.export._trace import _ignore_backend_decomps
from torch.export.exported_program import _common_getitem_elimination_pass
from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.passes.runtime_assert import insert_deferred_runtime_asserts
from torch.utils._mode_utils import no_dispatch

from unclone.fx_passes.core import compat
from unclone.fx_passes.core.compat import rebound


def is_higher_order(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def is_ordinary_fake(value: Any) -> bool:
    is_fake = type(value) is FakeTensor and value.constant is None
    return is_fake and value.fake_device.type == "cpu" and value.layout == torch.strided


def meta_tensor_of(fake: Any) -> torch.Tensor:
    with in_kernel_invocation_manager(fake.fake_mode), no_dispatch():
        return torch.Tensor._make_subclass(torch.Tensor, fake, fake.requires_grad)


def module_without_code(root: GraphModule, graph: Graph) -> GraphModule:
    """It writes its `forward` only when that is called, and not at each `recompile`."""
    module = _LazyGraphModule(root, graph)
    module.meta = dict(root.meta)
    return module


def with_module(program: ExportedProgram, module: GraphModule) -> ExportedProgram:
    duplicate = copy.copy(program)
    duplicate._graph_module, duplicate._guards_code = module, []
    duplicate._graph_signature = copy.deepcopy(program.graph_signature)
    duplicate._state_dict, duplicate._constants = dict(program.state_dict), dict(program.constants)
    return duplicate


@contextlib.contextmanager
def as_export_traces() -> Iterator[None]:
    """A dispatch mode then sees composite operators whole."""
    with torch.no_grad(), _ignore_backend_decomps(), torch._C._AutoDispatchBelowADInplaceOrView():
        yield


def only_reads_metadata(op: Any) -> bool:
    return op in _METADATA


_METADATA = frozenset(FunctionalTensor.metadata_fns)


@functools.cache
def forced_decomposition(op: OpOverload) -> Callable[..., Any] | None:
    """Export never keeps a composite operator that may return or change its operand."""
    is_forced = export_utils._is_cia_op(op) and not export_utils._is_preservable_cia_op(op)
    return export_utils._get_decomp_for_cia(op) if is_forced else None


@functools.cache
def functional_variant(op: OpOverload) -> OpOverload | None:
    """`relu` for `relu_`, if the two take the same arguments."""
    name = op._schema.name.removeprefix("aten::").removesuffix("_")
    variant = getattr(getattr(torch.ops.aten, name, None), op._overloadname, None)
    if variant is None or variant._schema.is_mutable:
        return None
    own, theirs = ([(a.name, a.type) for a in one._schema.arguments] for one in (op, variant))
    return variant if own == theirs else None


def derive_sizes_from_inputs(module: GraphModule) -> None:
    """Export's last step: it reads each dynamic size once, and from the inputs if it can."""
    shape_env = compat.mode_of_inputs(module).shape_env
    if shape_env and any(isinstance(n.meta.get("val"), torch.SymInt) for n in module.graph.nodes):
        hook = functools.partial(_node_metadata_hook, metadata={compat.STACK_TRACE: ""})
        with _set_node_metadata_hook(module, hook):
            insert_deferred_runtime_asserts(module, shape_env, "exported program", export=True)


def rename_if_builtin(node: Node) -> None:
    """As fx does in any copy of the graph. Export gives an input such a name by force."""
    if hasattr(builtins, node.name):
        node._rename(f"{node.name}_1")


@functools.lru_cache(maxsize=1)
def _decompositions(composite_operators: int) -> Any:
    table = _program._default_decomposition_table()
    table.materialize()
    return table


def _default_decompositions() -> Any:
    """Listing them is slow, so that is done again only once a library has added an operator."""
    composite = torch._C._dispatch_get_registrations_for_dispatch_key("CompositeImplicitAutograd")
    return _decompositions(len(composite)).copy()


def _changed_passes(change: Callable[[Any], Any]) -> dict[str, Any]:
    return {name: change(one) for name, one in vars(_program).items() if isinstance(one, type)}


def _with_scalars_as_inputs(program: ExportedProgram) -> ExportedProgram:
    """If a method takes no input, ExecuTorch lists them in another order than it adds them."""
    program = _program.lift_constant_tensor_pass(program)
    if not (signature := program.graph_signature).user_inputs:
        specs = {spec.arg.name: spec for spec in signature.input_specs}
        signature.input_specs = [specs[n.name] for n in program.graph.find_nodes(op="placeholder")]
    return program


def to_edge_and_lower_with(change: Callable[[Any], Any]) -> Callable[..., Any]:
    """`to_edge_transform_and_lower`, in which each of its own passes goes through `change`."""

    def first_and_last(config: EdgeCompileConfig) -> Any:
        return [list(map(change, listed)) for listed in _program._get_aten_to_edge_passes(config)]

    passes = _changed_passes(change) | {
        "_get_aten_to_edge_passes": first_and_last,
        "lift_constant_tensor_pass": _with_scalars_as_inputs,
    }
    to_edge = rebound(
        _program._gen_edge_manager_for_partitioners,
        _generate_edge_program=rebound(_program._generate_edge_program, **passes),
        _default_decomposition_table=_default_decompositions,
    )
    return rebound(_program.to_edge_transform_and_lower, _gen_edge_manager_for_partitioners=to_edge)


def to_executorch_with(change: Callable[[Any], Any]) -> Callable[..., Any]:
    """The same for `EdgeProgramManager.to_executorch`."""

    class SpecPropagation(SpecPropPass):
        __call__ = rebound(SpecPropPass.__call__, ExportPass=change(ExportPass))

    passes = _changed_passes(change) | {"SpecPropPass": SpecPropagation}
    listed = rebound(_program.edge_to_executorch_passes, **passes)
    return rebound(_program.EdgeProgramManager.to_executorch, edge_to_executorch_passes=listed)


def edge_verifier(config: EdgeCompileConfig | None, preserved: Any) -> Any:
    """Edge's verifier, which here takes each node's value as noted and does not compute it."""
    from executorch.exir.verification import verifier

    class AsNoted(torch.fx.Interpreter):
        def call_function(self, *_: Any) -> Any:
            return self.node.meta.get("val")  # type: ignore[attr-defined]

    validator = type("Validator", (verifier.EdgeOpArgValidator, AsNoted), {})
    check = rebound(
        verifier._check_tensor_args_matching_op_allowed_dtype, EdgeOpArgValidator=validator
    )
    make = rebound(
        verifier.EXIREdgeDialectVerifier, _check_tensor_args_matching_op_allowed_dtype=check
    )
    return make(config, preserve_ops=preserved)


def xnnpack_preprocess_with(change: Callable[[list[type]], list[type]]) -> Callable[..., Any]:
    """`XnnpackBackend.preprocess` with a changed list of passes, and no checks between them."""
    from executorch.backends.xnnpack._passes import XNNPACKPassManager
    from executorch.backends.xnnpack.xnnpack_preprocess import XnnpackBackend

    def apply(program: ExportedProgram, one: Any) -> ExportedProgram:
        module, is_modified = one(program.graph_module)
        if is_modified:
            signature = _program._get_updated_graph_signature(program.graph_signature, module)
            _common_getitem_elimination_pass(module, signature, program.module_call_graph)
            program._graph_module, program._graph_signature = module, signature
        return program

    def manager(program: ExportedProgram, passes: Any) -> Any:
        usual = XNNPACKPassManager(program, passes)
        usual.passes = change(usual.passes)
        run = rebound(XNNPACKPassManager.transform, _transform=apply)
        return types.SimpleNamespace(transform=functools.partial(run, usual))

    return rebound(XnnpackBackend.preprocess, XNNPACKPassManager=manager)
