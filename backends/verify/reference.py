"""Runs the original, a module or a program as exported, on a private copy of its state."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from unclone.backends.verify import large_weights, noise
from unclone.fx_passes.control_flow import bodies
from unclone.fx_passes.core import compat, quantization
from unclone.fx_passes.core.compat import pytree
from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.core.programs import all_nodes, stored

# Is shown each value of a method and of its bodies, and gives it back, or a copy.
Observer = Callable[[fx.Node, Any], Any]

_STATE_MUTATIONS = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)

# Operators whose rounding differs from one kernel library to the next.
_INEXACT = frozenset(
    """addmm baddbmm batch_norm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d
    convolution cos cumsum einsum exp gelu group_norm layer_norm linear log log_softmax matmul
    mean mm mv native_group_norm native_layer_norm pow rms_norm rsqrt scaled_dot_product_attention
    sigmoid silu sin softmax _softmax sqrt sum tanh var""".split()
)


def written_state(program: ExportedProgram) -> set[str]:
    """The stored tensors that a call may change. Other parameters are shared with the caller."""
    signature = program.graph_signature
    inner = (n for n in all_nodes(program.graph_module) if n.graph is not program.graph)
    bodies_write = any((own := compat.schema_of(n.target)) and own.is_mutable for n in inner)
    written: set[fx.Node] = set()
    for node in reversed(program.graph.nodes):
        schema = compat.schema_of(node.target)
        if schema is None:
            if bodies_write or (node in written and node.target is operator.getitem):
                written.update(node.all_input_nodes)
            continue
        for position, formal in enumerate(schema.arguments):
            if formal.alias_info is not None and (formal.alias_info.is_write or node in written):
                given = position < len(node.args)
                actual = node.args[position] if given else node.kwargs.get(formal.name)
                fx.node.map_arg(actual, written.add)
    names = {spec.arg.name: spec.target for spec in signature.input_specs if spec.target}
    return {names[n.name] for n in written if n.name in names} | {
        str(spec.target) for spec in signature.output_specs if spec.kind in _STATE_MUTATIONS
    }


def _only_dequantized(program: ExportedProgram) -> set[str]:
    """The stored integers and scales of quantized weights. They need no copy."""
    return {
        str(spec.target)
        for node, spec, _ in stored(program)
        if node.users and all(map(quantization.is_dequantize, node.users))
    }


class _Interpreter(fx.Interpreter):
    """Dequantizes large weights in pieces.

    With a source of noise, it disturbs each inexact operator's operand by about its rounding error.
    """

    def __init__(
        self, module: fx.GraphModule, source: noise.Noise | None, observe: Observer | None
    ) -> None:
        super().__init__(module)
        self._observe = observe
        self._noise, self.extra_traceback = source, False

    def run_node(self, node: fx.Node) -> Any:
        if large_weights.is_dequantized_by(node):
            return large_weights.dequantized(node, self.env.__getitem__)
        self._quantizes = quantization.is_quantize(node)
        value = super().run_node(node)
        return self._observe(node, value) if self._observe else value

    def _entered(self, body: fx.GraphModule) -> Any:
        """Interpreting is slow, so a body gets noise only if it quantizes."""
        source = self._noise if quantization.is_used_by(body) else None
        return _Interpreter(body, source, self._observe).run if source or self._observe else body

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = getattr(target, "__name__", "").split(".")[0]
        if name in bodies.ALL_KINDS:
            args = tuple(self._entered(x) if isinstance(x, fx.GraphModule) else x for x in args)
        if self._noise and args and isinstance(args[0], Tensor) and args[0].is_floating_point():
            if self._quantizes:
                args = (self._noise.disturbed(args[0], noise.QUANTIZATION), *args[1:])
            elif name == "_to_copy" and kwargs.get("dtype") == torch.float16:
                args = (self._noise.disturbed(args[0], noise.TO_FLOAT16), *args[1:])
            elif name in _INEXACT:
                args = (self._noise.disturbed(args[0]), *args[1:])
        return super().call_function(target, args, kwargs)


class ProgramReference:
    """Exported programs as methods of one object.

    They share the state that is one tensor, and that whose name is among `shared_state`.
    With `noise_seed`, results vary as they would under another kernel library's rounding. With
    `has_gradients`, autograd follows each call, though not from one call into the next.
    """

    def __init__(
        self,
        programs: dict[str, ExportedProgram],
        noise_seed: int | None = None,
        has_gradients: bool = False,
        shared_state: Collection[str] = (),
        observe: Observer | None = None,
    ) -> None:
        self._observe = observe
        self._programs, self._has_gradients = programs, has_gradients
        self._noise = None if noise_seed is None else noise.Noise(noise_seed)
        written = set().union(*map(written_state, programs.values()))
        copies: dict[int, Any] = {}
        shared: dict[str, Tensor] = {}
        self._state: dict[str, dict[str, Any]] = {}
        for method, program in programs.items():
            state = self._state[method] = {**program.constants, **program.state_dict}
            fixed = {*program.graph_signature.parameters, *_only_dequantized(program)} - written
            for name, value in state.items():
                if not isinstance(value, Tensor) or name in fixed:
                    continue
                if id(value) not in copies:
                    copies[id(value)] = copy.deepcopy(value.detach(), copies)
                state[name] = copies[id(value)]
                if name in shared_state:
                    state[name] = shared.setdefault(name, state[name])

    def __call__(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        """Run on flat inputs, mutating them as the program does, and return flat outputs."""
        program, state = self._programs[method], self._state[method]
        given = iter(inputs)
        values: dict[str | int, Any] = {}
        for spec in program.graph_signature.input_specs:
            if spec.kind == InputKind.USER_INPUT:
                values[spec.arg.name or len(values)] = next(given)
            elif spec.kind == InputKind.TOKEN:
                values[spec.arg.name] = torch.empty(0)
            else:
                held = state[str(spec.target)]
                values[spec.arg.name] = (
                    held.detach() if self._has_gradients and torch.is_tensor(held) else held
                )
        # Called as a module, it would print what it raises.
        run = program.graph_module.forward
        is_large = any(map(large_weights.is_dequantized_by, program.graph.nodes))
        if self._noise or self._observe or is_large:
            run = _Interpreter(program.graph_module, self._noise, self._observe).run
        with torch.set_grad_enabled(self._has_gradients and torch.is_grad_enabled()):
            # Write-backs are simultaneous, so every result is copied before the first lands.
            results = pytree.tree_map_only(Tensor, Tensor.clone, run(*values.values()))
            outputs = []
            for output, result in zip(program.graph_signature.output_specs, results, strict=True):
                if output.kind in _STATE_MUTATIONS:
                    state[str(output.target)].copy_(result.detach())
                elif output.kind == OutputKind.USER_INPUT_MUTATION:
                    values[str(output.target)].copy_(result.detach())
                elif output.kind != OutputKind.TOKEN:
                    outputs.append(result)
        return outputs


class ModuleReference:
    """A copy of `module` that shares its read-only parameters, called as `program` is."""

    def __init__(self, module: nn.Module, program: ExportedProgram) -> None:
        parameters = dict(module.named_parameters(remove_duplicate=False))
        shared = {id(parameter): parameter for parameter in parameters.values()}
        for name in written_state(program) & parameters.keys():
            shared.pop(id(parameters[name]), None)
        try:
            self._module = copy.deepcopy(module, shared)
        except Exception as error:
            raise UncloneError(f"The module cannot be copied: {error}") from error
        self._in_spec = program.call_spec.in_spec

    def __call__(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        args, kwargs = pytree.tree_unflatten(inputs, self._in_spec)
        with torch.no_grad():
            outputs = pytree.tree_leaves(self._module(*args, **kwargs))
            return pytree.tree_map_only(Tensor, Tensor.clone, outputs)
