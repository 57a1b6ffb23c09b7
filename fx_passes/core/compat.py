"""Private names of torch and ExecuTorch, and what differs between their versions."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import inspect
import operator
import os
import re
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from unclone.fx_passes.core import versions

EXECUTORCH_VERSION = versions.installed("executorch")
TORCH_VERSION = versions.installed("torch")
versions.require_matching(EXECUTORCH_VERSION, TORCH_VERSION)

# isort: off
# First of all: loaded after the quantized kernels, 1.6 runs XNNPACK at half speed.
import executorch.runtime  # noqa: F401

# isort: on
import sympy
import torch
from executorch.exir import EdgeCompileConfig, memory
from executorch.exir.dialects._ops import ops as edge_ops
from executorch.exir.passes.memory_planning_pass import MemoryPlanningPass
from executorch.exir.tensor import TensorSpec
from torch._decomp import get_decompositions as get_decompositions
from torch._dispatch.python import enable_python_dispatcher as enable_python_dispatcher
from torch._dynamo.source import EphemeralSource
from torch._export.pass_base import _ExportPassBaseDeprecatedDoNotUse
from torch._export.verifier import SpecViolationError as SpecViolationError
from torch._guards import detect_fake_mode
from torch._ops import OpOverload as OpOverload
from torch._subclasses.complex_tensor import ComplexTensor as ComplexTensor
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch._subclasses.fake_tensor import unset_fake_temporarily as unset_fake_temporarily
from torch.export import ExportedProgram, dynamic_shapes
from torch.export._trace import _ignore_backend_decomps
from torch.export.graph_signature import InputSpec
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, constrain_range
from torch.utils import _pytree
from torch.utils._mode_utils import no_dispatch as no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import is_traceable_wrapper_subclass, transform_subclass
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import bound_sympy as bound_sympy

pytree = _pytree
TorchExportPass = _ExportPassBaseDeprecatedDoNotUse
# Tells export what holds for a size that depends on data, and checks it at run time.
assume = torch._check
# Turns mkldnn and NNPACK off for a moment, as `torch.export` does while it traces.
without_desktop_libraries = _ignore_backend_decomps
# The module whose import registers `quantized_decomposed`.
QUANTIZED_OPERATORS = "torch.ao.quantization.fx._decomposed"
READ_SCALAR = torch.ops.aten._local_scalar_dense.default
# Fails the call unless a tensor of one element is true. It takes a message too.
ASSERT_TENSOR = torch.ops.aten._assert_async.msg
ASSERT_NUMBER = torch.ops.aten._assert_scalar.default
assert_tensor = torch._assert_async
as_python = PythonPrinter().doprint

# Keys of a node's or a module's `meta`.
ARENA_SIZES = "non_const_buffer_sizes"
# What torch and ExecuTorch carry through their own retracing.
CUSTOM = "custom"
DATA_FILE = "constant_tag"
# Which delegate call a partitioner has put a node into.
DELEGATION_TAG = "delegation_tag"
DEBUG_HANDLE = "debug_handle"
# Inside CUSTOM.
DELEGATE_DATA_FILE = "delegate_constant_tag"
DELEGATE_TAG = "delegation_tag"
FOLDED_QUANTIZATION = "input_qparams"
FUSED_QUANTIZATION = "IS_IMPLICIT_Q_DQ_TAG"
MODULES = "nn_module_stack"
SOURCE_FUNCTIONS = "source_fn_stack"
SOURCE_NODES = "from_node"
SPEC = "spec"
STACK_TRACE = "stack_trace"
STORES_FIRST_VALUE = "et_init_buffer"
NEW_SIZES = "unbacked_bindings"
TENSOR_META = "tensor_meta"
PROVENANCE = (STACK_TRACE, MODULES, "torch_fn", SOURCE_NODES, DEBUG_HANDLE)
# What a trace hands from a node to those that it becomes.
TRACED_META = frozenset((*PROVENANCE, CUSTOM, SOURCE_FUNCTIONS, "seq_nr"))

_SINCE_1_6 = versions.series(EXECUTORCH_VERSION) >= (1, 6)

# Before 1.6, `index_put_` rejects negative indices and `accumulate`.
INDEX_PUT_IS_COMPLETE = _SINCE_1_6
# Before 1.6, several portable kernels add up float16 and bfloat16 in those dtypes.
KERNELS_ADD_UP_IN_FLOAT32 = _SINCE_1_6
# Before 1.6, the Python bindings give new storage even to an output that is an unplanned input.
BINDINGS_REDIRECT_RETURNED_INPUTS = not _SINCE_1_6
# Before 1.6, XNNPACK's backend computes every GELU with `erf`.
XNNPACK_KNOWS_TANH_GELU = _SINCE_1_6
# Before 1.6, it names the weights of a folded norm after those that it came from.
XNNPACK_FOLDS_SHARED_NORMS = _SINCE_1_6
# Before 1.6, for a dynamically quantized convolution it turns the delegate's input into NHWC.
XNNPACK_CONVERTS_QUANTIZED_INPUTS_LOCALLY = _SINCE_1_6
# Before 1.6, for a weight that is a view it stores the start of the viewed tensor.
XNNPACK_STORES_VIEWS = _SINCE_1_6
# Before 1.6, a tensor constant with three readers in two delegates is lost.
DELEGATES_SHARE_CONSTANTS = _SINCE_1_6
# Before 1.6, its weight cache, which phones use, frees even the constants that were not packed.
XNNPACK_KEEPS_UNPACKED_CONSTANTS = _SINCE_1_6
# Before 1.6, every integer argument of every instruction is a value of its own.
EMITTER_POOLS_INTEGERS = _SINCE_1_6


def schema_of(target: Any) -> torch.FunctionSchema | None:
    return getattr(target, "_schema", None)


def tags_of(target: Any) -> Sequence[torch.Tag]:
    return getattr(target, "tags", ())


REAL_FFT, INVERSE_REAL_FFT = torch.ops.aten._fft_r2c.default, torch.ops.aten._fft_c2r.default
FROZEN_BATCH_NORM = torch.ops.aten._native_batch_norm_legit_no_training.default
CONJUGATE = torch.ops.aten._conj_physical.default


def edge_operator(namespace: str, name: str, overload: str) -> Any:
    return getattr(getattr(getattr(edge_ops.edge, namespace), name), overload or "default")


def scalar_operator(name: str) -> Any:
    return getattr(edge_ops.backend.executorch_prim, name).Scalar


def is_erased(node: Node) -> bool:
    return node._erased


def fake_mode_of(values: Sequence[Any]) -> Any:
    mode = detect_fake_mode(list(values))
    assert mode is not None, "no fake value"
    return mode


@contextlib.contextmanager
def faking(mode: Any) -> Iterator[None]:
    """Compute fake values, and add no guard."""
    quiet = mode.shape_env.suppress_guards() if mode.shape_env else contextlib.nullcontext()
    with mode, quiet, torch.no_grad(), enable_python_dispatcher():
        yield


@contextlib.contextmanager
def probing(mode: Any) -> Iterator[None]:
    """`faking` in which a dispatch mode sees composite operators, and new sizes are forgotten."""
    new_sizes = (
        mode.shape_env.ignore_fresh_unbacked_symbols()
        if mode.shape_env
        else contextlib.nullcontext()
    )
    with faking(mode), new_sizes, torch._C._AutoDispatchBelowAutograd():
        yield


def symbols_in(size: int | torch.SymInt) -> set[Any]:
    """The symbols of a size, including any that tracing has since replaced by a number."""
    node: Any = getattr(size, "node", None)
    return node._expr.free_symbols | node.expr.free_symbols if node else set()


def moved_to(mode: Any, value: Any) -> Any:
    """A copy of a fake tensor or a symbolic number in `mode`, which has the same symbols."""
    if isinstance(value, torch.types.py_sym_types):
        return type(value)(value.node.with_shape_env(mode.shape_env))
    if is_traceable_wrapper_subclass(value):
        return transform_subclass(value, lambda _, inner: moved_to(mode, inner))
    if not hasattr(value, "fake_mode"):
        return value
    sizes, strides, (offset,) = (
        [moved_to(mode, number) for number in numbers]
        for numbers in (value.shape, value.stride(), [value.storage_offset()])
    )
    with faking(mode):
        fake = torch.empty_strided(sizes, strides, dtype=value.dtype, device=value.device)
        if not isinstance(offset, int) or offset:
            fake = fake.as_strided(sizes, strides, offset).detach()
    vars(fake).update(constant=value.constant, _is_param=isinstance(value, torch.nn.Parameter))
    return fake.requires_grad_(value.requires_grad)


def is_of_a_convolution(place: Any) -> bool:
    """Whether `place`, where torch's source assumed something of a size, is a convolution."""
    return str(place).rstrip(")").endswith(" in conv")


def guards_of(program: ExportedProgram, inputs: str) -> list[str]:
    """What tracing assumed, as Python source over a list of this name, of the flat inputs."""
    spec, guards = program.call_spec.in_spec, list(program._guards_code)
    if not guards:
        return []
    args, kwargs = pytree.tree_unflatten(range(spec.num_leaves), spec)
    # The source names arguments as the model's `forward` does. `*args` is one tuple there.
    names = program.module_call_graph[0].signature.forward_arg_names or []
    by_name = {**dict(zip(names, args, strict=False)), **kwargs}
    spellings = {}
    for name, argument in by_name.items():
        for path, position in pytree.tree_leaves_with_path(argument):
            inner = pytree.keystr(path)
            spellings[f"L[{name!r}]{inner}"] = spellings[f"L['kwargs'][{name!r}]{inner}"] = position
            if starred := re.fullmatch(r"(.+)_(\d+)", name):
                spellings.setdefault(f"L[{starred[1]!r}][{starred[2]}]{inner}", position)
    # A trace with Dynamo has its own name for the flat inputs.
    spellings |= {f"L['flat_args'][{at}]": at for at in range(spec.num_leaves)}
    for spelling, position in spellings.items():
        guards = [guard.replace(spelling, f"{inputs}[{position}]") for guard in guards]
    return guards


def new_size(neighbour: torch.Tensor, least: int, most: int) -> torch.SymInt:
    """A size that is known only at run time, among the symbols of a fake tensor."""
    mode = fake_mode_of([neighbour])
    mode.shape_env = mode.shape_env or ShapeEnv()
    with mode.shape_env.ignore_fresh_unbacked_symbols():
        size = mode.shape_env.create_unbacked_symint()
    constrain_range(size, min=least, max=most)
    return size


def declared_dims(
    module: Any, args: Any, kwargs: Any, given: Any
) -> list[tuple[Any, dict[int, Any]]]:
    """Each input tensor with its entries of `dynamic_shapes`, in whatever form that was given."""
    if isinstance(given, torch.export.ShapesCollection):
        given = given.dynamic_shapes(module, args, kwargs)
    inputs: Any = dynamic_shapes._combine_args(module, args, kwargs)
    inputs = inputs if isinstance(given, dict) else type(given)(inputs.values())
    found = []

    def note(_: Any, tensor: Any, dims: Any) -> None:
        if isinstance(tensor, torch.Tensor) and dims:
            found.append((tensor, dims if isinstance(dims, dict) else dict(enumerate(dims))))

    dynamic_shapes._tree_map_with_path(note, inputs, given, tree_name="inputs")
    return found


def is_about_declared_sizes(error: Exception) -> bool:
    """Whether export has traced the model, and then failed to hold it to its named `Dim`s."""
    # It can also fail while it words its advice.
    steps = (frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__))
    return "Constraints violated" in str(error) or "produce_guards_and_solve_constraints" in steps


def must_stay_dynamic(dim: Any) -> bool:
    """Whether it is `Dim.DYNAMIC`, with or without a range."""
    return getattr(dim, "type", None) == dynamic_shapes._DimHintType.DYNAMIC


def size_of(dim: Any, roots: dict[str, int]) -> int:
    """The value of a named `Dim`, or of one that is derived from another."""
    return int(dim.fn(roots[dim.root.__name__])) if hasattr(dim, "root") else roots[dim.__name__]


def traced_as(size: Any) -> set[Any]:
    """The symbol with which an input's size began."""
    return set() if isinstance(size, int) or not size.node._expr.is_Symbol else {size.node._expr}


@dataclasses.dataclass(frozen=True)
class Assumption:
    """What export has assumed of the dynamic sizes, and the `path:line` that made it."""

    claim: Any
    source: str

    def is_broken_by(self, sizes: dict[Any, int]) -> bool:
        return bool(self.claim.xreplace(sizes) == False)  # noqa: E712


def assumptions(program: ExportedProgram) -> list[Assumption]:
    guards = mode_of_inputs(program.graph_module).shape_env.guards
    places = (guard.sloc.framework_loc for guard in guards)
    sources = (f"{at.filename}:{at.lineno}" if hasattr(at, "lineno") else "" for at in places)
    return [Assumption(guard.expr, source) for guard, source in zip(guards, sources, strict=True)]


def like_an_input(size: Any, example: int) -> Any:
    """An unrelated dynamic size with this example, in the environment of `size`."""
    environment = size.node.shape_env
    symbols = vars(environment).setdefault("unclone_by_example", {})
    if example not in symbols:
        symbols[example] = environment.create_symbol(example, EphemeralSource(), DimDynamic.DYNAMIC)
    return environment.create_symintnode(symbols[example], hint=example)


def equate(size: Any, known: int | torch.SymInt) -> None:
    """Replace the symbol of a size that depends on data by what it turns out to be."""
    expression = sympy.Integer(known) if isinstance(known, int) else known.node.expr
    if size.node.expr.is_Symbol and size.node.expr != expression:
        size.node.shape_env._eliminate_unbacked(size.node.expr, expression)


def forget_least(size: Any) -> None:
    """Let a size that depends on data be as small as 0, whatever its operator has claimed."""
    symbol, environment = size.node.expr, size.node.shape_env
    known = environment.var_to_range[symbol]
    environment.var_to_range[symbol] = type(known)(0, known.upper)
    environment._update_version_counter()


def executorch_asks_for_a_layout() -> bool:
    """Whether the question about a size that is being answered comes from such code."""
    frame: Any = sys._getframe(1)
    while _PASSES_QUESTIONS_ON.search(frame.f_code.co_filename):
        frame = frame.f_back
    return bool(_ASKS_FOR_LAYOUTS.search(frame.f_code.co_filename))


def _files(*endings: str) -> re.Pattern[str]:
    return re.compile("|".join(re.escape(os.path.normpath(one)) + "$" for one in endings))


_PASSES_QUESTIONS_ON = _files(
    "conditions/layout_questions.py",
    "torch/__init__.py",
    "torch/fx/experimental/sym_node.py",
    "torch/fx/experimental/symbolic_shapes.py",
)
_ASKS_FOR_LAYOUTS = _files(
    "executorch/exir/tensor.py",
    "executorch/backends/xnnpack/_passes/channels_last_tagged_reshape_pass.py",
    # It asks whether a size equals that of a block of 1, and does the same either way.
    "torchao/quantization/quant_primitives.py",
)


def execute(method: Any, inputs: Sequence[Any], clone_outputs: bool) -> list[Any]:
    """Call a runtime method. Without `clone_outputs`, results point into its memory."""
    if _SINCE_1_6:
        return list(method.execute(inputs, clone_outputs=clone_outputs))
    return list(method._method(inputs, clone_outputs=clone_outputs))


def copy_program(program: ExportedProgram) -> ExportedProgram:
    """A program whose graph, signature and tables can be edited. Weights are shared."""
    duplicate = copy.copy(program)
    duplicate._graph_module = copy_module(program.graph_module)
    duplicate._graph_signature = copy.deepcopy(program.graph_signature)
    duplicate._state_dict = dict(program.state_dict)
    duplicate._constants = dict(program.constants)
    duplicate._module_call_graph = copy.deepcopy(program.module_call_graph)
    return duplicate


def copy_module(module: GraphModule) -> GraphModule:
    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in module.graph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        # fx renames what shadows a builtin, such as `input`; the signature does not.
        copies[node].name = node.name
    attributes = {
        node.target: operator.attrgetter(node.target)(module)
        for node in module.graph.find_nodes(op="get_attr")
    }
    for name, attribute in attributes.items():
        if isinstance(attribute, GraphModule):
            attributes[name] = copy_module(attribute)
    duplicate = GraphModule(attributes, graph)
    duplicate.meta.update(module.meta)
    return duplicate


def forget_example_inputs(program: ExportedProgram) -> None:
    program._example_inputs = None


def change_input(
    program: ExportedProgram, position: int, convert: Callable[[torch.Tensor], torch.Tensor]
) -> None:
    """Converts a flat input's example, and drops the guards, which speak of its old sizes."""
    program._guards_code = []
    if program.example_inputs:
        examples = program.call_spec.in_spec.flatten_up_to(program.example_inputs)
        examples[position] = convert(examples[position])
        program._example_inputs = pytree.tree_unflatten(examples, program.call_spec.in_spec)


def transform(program: ExportedProgram, manager: Any) -> ExportedProgram:
    """Run a pass manager for graph modules, as `EdgeProgramManager.transform` does."""
    from executorch.exir.program._program import _transform_with_pass_manager

    return _transform_with_pass_manager(program, manager)


def without_verifier(config: EdgeCompileConfig | None) -> EdgeCompileConfig:
    return dataclasses.replace(config or EdgeCompileConfig(), _check_ir_validity=False)


def uses_dim_order(program: ExportedProgram) -> bool:
    """False for an Edge program made with `_skip_dim_order`."""
    return bool(getattr(program.verifier(), "use_dim_order", True))


def is_lifted_scalar(spec: InputSpec) -> bool:
    """Whether this input is one of the buffers that `to_edge` makes of a program's numbers."""
    return str(spec.target).startswith("_lifted_tensor_constant")


def is_folded_by_executorch(spec: InputSpec) -> bool:
    return str(spec.target).startswith("_prop_tensor_constant")


def delegate_scratch(node: Node) -> list[TensorSpec]:
    return list(memory.delegate_scratch_specs(node)) if _SINCE_1_6 else []


def bind_allocations(planner: MemoryPlanningPass, module: GraphModule) -> None:
    """Give each `alloc` node the spec of the result that it holds."""
    planner._set_alloc_node_spec(module)


def last_objection_to(node: Node) -> str | None:
    """Why a partitioner config turned `node` down. Each module keeps only its latest reason."""
    from executorch.backends.xnnpack.partition import config

    modules = config.xnnpack_config, config.gemm_configs, config.generic_node_configs
    return next((m.why.reason for m in (*modules, config.node_configs) if m.why.node is node), None)


def rename_backend(delegate: Any, name: str) -> None:
    delegate._backend_id = name


def replace_delegate(delegate: Any, blob: bytes, named_data: Any) -> None:
    delegate._processed_bytes, delegate._named_data_store_output = blob, named_data


def hold_only(manager: Any, file: bytes) -> None:
    """Have the manager give this file from now on, and let go of the delegates' own weights."""
    manager._pte_data, manager._buffer, manager._named_data = (
        type(manager._pte_data)(file),
        file,
        None,
    )
    for program in manager._execution_programs.values():
        for module in program.graph_module.modules():
            if hasattr(module, "_named_data_store_output"):
                module._named_data_store_output = None


def collect_named_data_again(edge: Any) -> None:
    """Gather the delegates' weights anew. An `EdgeProgramManager` does so only when it is made."""
    from executorch.exir.program._program import collect_named_data_store_from_exported_program

    edge._named_data_store = type(edge._named_data_store)()
    for program in edge._edge_programs.values():
        collect_named_data_store_from_exported_program(program, edge._named_data_store)


def add_named_data(edge: Any, key: str, data: bytes) -> None:
    """`to_executorch` takes these once it has planned all methods."""
    edge._named_data_store.add_named_data(key, data, 16)


def edit_emitted_program(manager: Any, edit: Callable[[bytes], bytes]) -> None:
    """Edit the part of a file that comes before its segments. The weights are not copied."""
    pieces = manager._pte_data._buffers
    pieces[0], manager._buffer = edit(pieces[0]), None


def keep_nested_modules(module: GraphModule) -> None:
    """torch's pattern matcher deletes all that a body holds, as if unused. Stop that here."""
    vars(module)["delete_all_unused_submodules"] = tuple


def share_between_calls(delegate: Any) -> None:
    """Load a delegate once, however many instructions call it. Before 1.6, that is the rule."""
    delegate._share_handle_across_calls = True


def keep_outputs_last(tagged: GraphModule) -> None:
    """Before 1.6, partitioning sorts a graph anew, and may put an assertion behind its output.

    Each module recompiles when it gets the sorted graph, so that is where this is put right.
    """

    def recompile(module: GraphModule) -> Any:
        (output,) = module.graph.find_nodes(op="output")
        next(iter(reversed(module.graph.nodes))).append(output)
        return type(module).recompile(module)

    for module in () if _SINCE_1_6 else tagged.modules():
        if isinstance(module, GraphModule):
            vars(module)["recompile"] = functools.partial(recompile, module)


def rebound(function: Callable[..., Any], **names: Any) -> Callable[..., Any]:
    """A copy of a function that finds other things under these global names.

    The function itself, and its module, stay as they are.
    """
    # ExecuTorch wraps its entry points in a logger that does nothing.
    original = inspect.getclosurevars(function).nonlocals.get("func", function)
    scope = original.__globals__ | names
    duplicate = types.FunctionType(original.__code__, scope, None, None, original.__closure__)
    duplicate.__defaults__, duplicate.__kwdefaults__ = (
        original.__defaults__,
        original.__kwdefaults__,
    )
    return duplicate


def mode_of_inputs(module: GraphModule) -> Any:
    values = (node.meta.get("val") for node in module.graph.find_nodes(op="placeholder"))
    return next((value.fake_mode for value in values if isinstance(value, FakeTensor)), None)


def tensor_without_data(cls: type, shape: Any, strides: Any, dtype: torch.dtype) -> Any:
    """An instance of a subclass that handles every operator itself."""
    return torch.Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype)


def data_file(tensors: dict[str, torch.Tensor]) -> bytes:
    """A `.ptd` file of these contiguous tensors."""
    from executorch.exir._serialize.data_serializer import DataEntry, DataPayload
    from executorch.exir.tensor import scalar_type_enum
    from executorch.exir.tensor_layout import TensorLayout
    from executorch.extension.flat_tensor.serialize.serialize import FlatTensorSerializer

    # XNNPACK may read a little past a tensor.
    buffers, entries = [one.numpy().tobytes() + bytes(16) for one in tensors.values()], {}
    for number, (key, one) in enumerate(tensors.items()):
        layout = TensorLayout(scalar_type_enum(one.dtype), [*one.shape], [*range(one.dim())])
        entries[key] = DataEntry(number, 16, layout)
    return bytes(FlatTensorSerializer().serialize(DataPayload(buffers, entries)))
