"""Neighbours that XNNPACK's backend gets wrong together, though it gets each right alone."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Iterator

from executorch.backends.xnnpack.utils.quant_utils import is_tagged_as_implicit_q_dq
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from unclone.backends.xnnpack import converts
from unclone.fx_passes.core import compat, ops, quantization, shapes

FUSED_ACTIVATIONS = ("relu", "hardtanh")
# Inside a delegate, these get their operands as NCHW. A softmax is delegated only if it does.
_RESTORE_NCHW = ("view", "unsqueeze", "squeeze", "linear", "_softmax")
# These leave their operands' order as it is. Any other operator may turn it into NHWC.
_KEEP_ORDER = ops.ELEMENTWISE | {"cat", "slice", "permute", "constant_pad_nd", "clone"}
_KEEP_ORDER |= {converts.KIND, *quantization.PER_TENSOR}


def bad_pairs(ep: ExportedProgram, delegated: Collection[Node]) -> Iterator[tuple[Node, Node, str]]:
    """Operators that must not share a delegate call, and why."""
    for node in ep.graph.nodes:
        if node.op == "placeholder" and node.name not in ep.graph_signature.user_inputs:
            uses = [(user, _role(node, user)) for user in node.users if user in delegated]
            for (one, role), (other, other_role) in itertools.combinations(uses, 2):
                if role != other_role:
                    yield one, other, "XNNPACK's backend stores a weight in one form for all uses"
        elif node.op == "call_function" and node in delegated:
            for other, reason in _bad_company(node):
                if other in delegated and other.op == "call_function":
                    yield other, node, reason


def _bad_company(node: Node) -> Iterator[tuple[Node, str]]:
    kind = ops.kind(node)
    for operand in filter(_is_dequantized_for_real, node.all_input_nodes):
        if _is_image(operand) and len(operand.users) > 1:
            yield operand, "XNNPACK's backend would reorder a dequantize for all of its readers"
    if kind in FUSED_ACTIVATIONS and ops.kind(ops.first(node)) in FUSED_ACTIVATIONS:
        yield ops.first(node), "of two activations in a row, XNNPACK's backend keeps the second"
    elif is_float_conv1d(node) and quantization.is_dequantize(ops.first(node)):
        yield ops.first(node), "XNNPACK's backend would quantize its input again"
    elif quantization.is_quantize(node) and is_float_conv1d(source := producer(ops.first(node))):
        yield source, "XNNPACK's backend would give it a quantized result"
    elif kind == "constant_pad_nd" and _is_dequantized_for_real(ops.first(node)):
        if not any(map(quantization.takes_part, node.users)):
            yield ops.first(node), "XNNPACK's backend would quantize only its result"
    elif "batch_norm" in kind and "batch_norm" in ops.kind(producer(ops.first(node))):
        yield ops.first(node), "XNNPACK's backend fails on two batch norms in a row"
    elif kind == quantization.DEQUANTIZE_PER_TENSOR and _loses_channels_last(node):
        yield ops.first(node), "XNNPACK's backend takes a quantized channels-last input for NCHW"
    elif kind == quantization.DEQUANTIZE_PER_TENSOR and _is_quantized_scalar(ops.first(node)):
        yield ops.first(node), "XNNPACK's backend fails on quantizing an input of no dimensions"
    elif "batch_norm" in kind and not _folds_a_norm(ops.first(node)):
        yield ops.first(node), "XNNPACK's backend would fold it along the wrong dimension"
    elif kind == "convolution" and not compat.XNNPACK_CONVERTS_QUANTIZED_INPUTS_LOCALLY:
        if unquantized := quantization.dynamically_quantized_source(node):
            others = [n for n in unquantized.users if not _belongs_to(n, node)]
            for other in (unquantized, *others):
                yield other, "this XNNPACK backend would reorder the data of its neighbours too"


def _is_dequantized_for_real(node: Node) -> bool:
    """Whether `node` is a dequantize that runs, and is not fused into an integer operator."""
    return quantization.is_dequantize(node) and not is_tagged_as_implicit_q_dq(node)


def producer(node: Node) -> Node:
    return ops.first(node) if ops.kind(node) == "getitem" else node


def _loses_channels_last(dequantize: Node) -> bool:
    """Whether the backend would misread a channels-last tensor that the delegate quantizes.

    It takes the quantized input for NCHW, which comes out right only if convolutions alone read it.
    """
    quantize = ops.first(dequantize)
    if not quantization.is_quantize(quantize) or is_tagged_as_implicit_q_dq(quantize):
        return False
    only_convolved = all(ops.kind(user) == "convolution" for user in dequantize.users)
    return not only_convolved and not shapes.is_contiguous(shapes.value(ops.first(quantize)))


def _is_quantized_scalar(node: Node) -> bool:
    is_real = quantization.is_quantize(node) and not is_tagged_as_implicit_q_dq(node)
    return is_real and not shapes.value(node).dim()


def is_float_conv1d(node: Node) -> bool:
    """Whether the backend runs `node` as a float 1-D convolution, as it does a 1-D batch norm."""
    if ops.kind(node) == "convolution":
        is_float = not quantization.is_dequantize(ops.arguments(node)["weight"])
    else:
        is_float = "batch_norm" in ops.kind(node)
    return is_float and shapes.value(ops.first(node)).dim() < 4


def _folds_a_norm(source: Node) -> bool:
    """Whether a batch norm after `source` is folded into it correctly, or not at all."""
    if ops.kind(source) == "convolution":
        args = ops.arguments(source)
        return not (args["transposed"] and args["groups"] > 1)
    return ops.kind(source) != "linear" or shapes.value(source).dim() == 2


def _belongs_to(reader: Node, convolution: Node) -> bool:
    quantize = ops.first(ops.first(convolution))
    return reader is quantize or any(reader in n.all_input_nodes for n in quantize.all_input_nodes)


def _role(constant: Node, user: Node) -> Hashable:
    """The form in which the backend stores `constant` for `user`; `user` if it is its own."""
    operand = constant
    if quantization.is_dequantize(user) and ops.first(user) is constant:
        operand, user = user, next(iter(user.users))
    kind = ops.kind(user)
    if quantization.takes_part(user):
        return user if ops.first(user) is constant else "scale"
    is_normed = any("batch_norm" in ops.kind(n) for n in (user, *user.users))
    if is_normed and not compat.XNNPACK_FOLDS_SHARED_NORMS:
        return user
    if kind not in ("convolution", "linear") or ops.first(user) is operand:
        return "plain"
    args = ops.arguments(user)
    if operand is args["bias"]:
        # A quantized bias is scaled for one input.
        is_dynamic = quantization.dynamically_quantized_source(user)
        return user if quantization.is_dequantize(args["weight"]) and not is_dynamic else kind
    if kind == "linear":
        return "plain"
    # For a 1-D convolution, the backend reshapes the weight where it lies.
    return (args["transposed"], args["groups"]) if shapes.value(user).dim() == 4 else user


def _is_image(node: Node) -> bool:
    return shapes.is_tensor(node) and node.op != "get_attr" and shapes.value(node).dim() == 4


def softmaxes_over_nhwc(graph: Graph, delegated: Collection[Node]) -> set[Node]:
    """The softmaxes whose input may lie as NHWC. XNNPACK would run them over the channels."""
    nhwc = may_be_nhwc(graph, delegated)
    softmaxes = (node for node in delegated if ops.kind(node) == "_softmax")
    return {node for node in softmaxes if ops.first(node) in nhwc}


def may_be_nhwc(graph: Graph, delegated: Collection[Node]) -> set[Node]:
    """The 4-D values that may lie as NHWC. The backend keeps that layout as long as it can."""
    found: set[Node] = set()
    for node in filter(_is_image, graph.nodes):
        kind = ops.kind(node)
        follows = not found.isdisjoint(node.all_input_nodes)
        inside = node in delegated or (kind == "getitem" and ops.first(node) in delegated)
        turns = inside and node.op == "call_function" and kind not in _RESTORE_NCHW
        turns = turns and (follows or kind not in _KEEP_ORDER)
        if turns or not shapes.is_contiguous(shapes.value(node)):
            found.add(node)
    return found
