"""What cannot be quantized: refusals, and the record of what stays in float."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch.export import ExportedProgram

from unclone.backends.quantization import choice
from unclone.backends.quantization import workload as workloads
from unclone.backends.quantization.layers import CONVOLUTION, EMBEDDING, LINEAR, Layer, weighted
from unclone.backends.quantization.settings import Quantization
from unclone.backends.quantization.watching import Apply, Watching
from unclone.fx_passes.core import ops, programs
from unclone.fx_passes.core.compat import pytree
from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.core.record import Record
from unclone.fx_passes.core.rewriter import decision

Methods = Mapping[str, ExportedProgram]


def require_layers(methods: Methods, layers: Sequence[Layer], settings: Quantization) -> None:
    if settings.qlinear and not any(layer.role == LINEAR for layer in layers):
        raise UncloneError("The model has no linear layers. Leave --qlinear out.")
    # A table that is read only at fixed positions is no layer, but the flag is not mistaken then.
    kinds = {
        ops.kind(node) for one in methods.values() for node in programs.all_nodes(one.graph_module)
    }
    if settings.qembedding and "embedding" not in kinds:
        raise UncloneError("The model has no embedding layers. Leave --qembedding out.")


def require_finite_inputs(
    layers: Sequence[Layer], workload: workloads.Workload, settings: Quantization
) -> None:
    """A sample may have infinity, as a mask does, unless that reaches a layer."""
    samples = [*workload.calibration, *workload.held_out]
    if not any(one.isinf().any() for one in pytree.tree_leaves(samples) if torch.is_tensor(one)):
        return
    model, reached = workload.float_model(), []

    def visit(layer: Layer, apply: Apply, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        if x.isinf().any() and not choice.is_kept(layer, settings.keep_float):
            reached.append(layer)
        return apply(x, weight)

    for number, sample in enumerate(samples, start=1):
        with torch.no_grad(), Watching(layers, visit):
            model(sample)
        if reached:
            raise UncloneError(
                f"An infinite value of sample {number} reaches {reached[0].name}, and no integer "
                "stands for it. Leave that sample out, or keep the layer with --keep-float."
            )


def why_no_static(layers: Sequence[Layer], workload: workloads.Workload) -> str | None:
    if workload.source == workloads.RANDOM or not workload.calibration:
        return (
            "Static int8 takes the range of each activation from real inputs. "
            "Give --samples with at least two, and better a hundred."
        )
    is_narrow = any(layer.weight.dtype != torch.float32 for layer in layers)
    return "Static int8 needs a float32 model." if is_narrow else None


def note_what_stays_float(
    methods: Methods, layers: Sequence[Layer], reasons: Mapping[Layer, str], record: Record
) -> None:
    """`reasons` are for layers that were found, and are left alone."""
    found = {node: layer for layer in layers for _, node in layer.uses}
    for name, method in methods.items():
        for node in programs.all_nodes(method.graph_module):
            how = weighted(node)
            if not how or how.role == EMBEDDING or (how.is_transposed and how.role != CONVOLUTION):
                continue
            if node in found:
                reason = reasons.get(found[node])
            elif node.graph is not method.graph:
                reason = "in branches and loops, only the outermost one's layers are reached"
            else:
                reason = "its weight changes or has one column, or its result is constant"
            if reason:
                record.add(
                    decision(node, "declined", f"it is not quantized: {reason}", method=name)
                )
