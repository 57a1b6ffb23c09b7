"""Plans a tensor for its largest size where ExecuTorch found none, and took the example's."""

from __future__ import annotations

from torch.fx import GraphModule

from unclone.backends.memory import outgraph
from unclone.fx_passes.core import shapes


def plan_for_the_largest(module: GraphModule) -> None:
    for node in module.graph.nodes:
        for spec, fake in zip(outgraph.specs(node), shapes.results(node), strict=False):
            if spec.is_static_shape_tensor or all(map(shapes.is_bounded, fake.shape)):
                continue
            spec.shape = list(map(max, spec.shape, map(shapes.upper_bound, fake.shape)))
            outgraph.relabel(spec, spec.dim_order)
