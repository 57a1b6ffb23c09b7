"""Attention of one block of tokens over the filled slots, lowered once for all layers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from unclone.backends.backend import Backend, rewrite_edge
from unclone.backends.lowering.user_passes import ProgramPass
from unclone.fx_passes.attention.products import FEW_ROWS
from unclone.fx_passes.core import compat, filled_attention
from unclone.fx_passes.core.record import Record
from unclone.fx_passes.core.rewriter import Options
from unclone.fx_passes.tracing import steps

# Slot numbers are multiplied by this power of two, without rounding. A slot just past the last
# visible one then gets -2**100, and one more such factor makes that minus infinity.
STEEPNESS = 2.0**100
EXAMPLE_PAGES = 2


@dataclass(frozen=True)
class Block:
    """The sizes of a block that are fixed at export. Only the number of pages is dynamic."""

    tokens: int
    heads: int
    group: int
    key_width: int
    value_width: int
    key_dtype: torch.dtype
    value_dtype: torch.dtype
    # Whether the cache is [heads, slots, width], without pages. Each slot then counts as a page.
    heads_first: bool
    page: int
    most_pages: int
    # The slots that the model has, which a rolling cache has fewer of.
    slots: int
    has_first: bool
    # The bias's sizes for the heads and the group, if there is one.
    bias: tuple[int, int] | None

    @property
    def rows(self) -> int:
        return self.tokens * self.group

    @property
    def by_pages(self) -> bool:
        """Whether each page is multiplied where it lies. For several tokens, a copy is faster."""
        return self.tokens == 1 and self.page > 1


def block_for(operands: dict[str, Tensor], slots: int, tokens: int) -> Block:
    query, keys, bias = operands["query"], operands["keys"], operands.get("bias")
    heads_first = keys.dim() == 3
    page, pages = 1 if heads_first else keys.shape[2], keys.shape[heads_first]
    return Block(
        tokens=tokens,
        heads=query.shape[1],
        group=query.shape[2],
        key_width=keys.shape[-1],
        value_width=operands["values"].shape[-1],
        key_dtype=keys.dtype,
        value_dtype=operands["values"].dtype,
        heads_first=heads_first,
        page=page,
        # In a rolling cache, the first and the last visible slot may lie in the same page.
        most_pages=pages + (pages * page < slots),
        slots=slots,
        has_first="first" in operands,
        bias=None if bias is None else (bias.shape[1], bias.shape[2]),
    )


class _BlockModule(nn.Module):
    """The block as a module. It must hold no constant, and no reshape of two dynamic sizes."""

    def __init__(self, block: Block, backend: Backend) -> None:
        super().__init__()
        self.block = block
        own = backend.attention_operators
        operators: tuple[Any, Any] = own() if own else (torch.matmul, Tensor.to)
        self.matmul, self.convert = operators

    def forward(self, given: dict[str, Tensor]) -> Tensor:
        block = self.block
        heads, rows, page = block.heads, block.rows, block.page
        query, keys, values = given["query"], *map(self._widened, (given["keys"], given["values"]))
        if block.by_pages:
            scores = self.matmul(keys, query.transpose(2, 3)).permute(1, 3, 0, 2)
        else:
            query = query.transpose(0, 1).reshape(heads, rows, -1)
            if rows <= FEW_ROWS:
                keys = filled_attention.by_heads(keys)
                scores = torch.bmm(keys, query.transpose(1, 2)).transpose(1, 2)
            else:
                keys = keys.transpose(1, 2) if block.heads_first else keys.permute(1, 3, 0, 2)
                scores = torch.bmm(query, keys.reshape(heads, block.key_width, -1))
        scores = scores.reshape(heads, block.tokens, block.group, -1)
        # There are fewer scores and weights than keys and values, so those get the scales.
        scores = self._masked(self._scaled(scores, given.get("key_scales")), given)
        weights, scales = scores.softmax(-1), given.get("value_scales")
        if block.by_pages:
            weights = weights.view(heads, rows, -1, page).permute(2, 0, 1, 3).contiguous()
            parts = self.matmul(weights if scales is None else weights * scales, values)
            result = torch.bmm(given["row"], parts.view(1, -1, heads * rows * block.value_width))
        else:
            weights = self._scaled(weights, scales).view(heads, rows, -1)
            result = torch.bmm(weights, filled_attention.by_heads(values))
        if block.tokens == 1:
            return result
        return result.view(heads, block.tokens, block.group, -1).transpose(0, 1).contiguous()

    def _widened(self, cache: Tensor) -> Tensor:
        is_taken = cache.dtype in (torch.float16, torch.int8)
        return self.convert(cache, torch.float32) if is_taken else cache.float()

    def _scaled(self, by_slots: Tensor, scales: Tensor | None) -> Tensor:
        if scales is None:
            return by_slots
        return by_slots * scales.transpose(0, 1).reshape(self.block.heads, 1, 1, -1)

    def _masked(self, scores: Tensor, given: dict[str, Tensor]) -> Tensor:
        if "seen" in given:
            return scores + given["seen"].transpose(0, 1)
        shut = (given["last_slot"] - given["slots"]).clamp(max=0)
        if "first_slot" in given:
            shut = shut + (given["slots"] - given["first_slot"]).clamp(max=0)
        return scores - shut * shut


def input_shapes(block: Block, pages: Any, slots: Any) -> dict[str, list[Any]]:
    """The block's inputs in order, in the shapes that it uses, as a view costs an instruction."""
    outer = [block.heads, pages] if block.heads_first else [pages, block.heads, block.page]
    shapes = {
        "query": [block.tokens, block.heads, block.group, block.key_width],
        "keys": [*outer, block.key_width],
        "values": [*outer, block.value_width],
    }
    dtypes = {"key_scales": block.key_dtype, "value_scales": block.value_dtype}
    for name in (name for name, dtype in dtypes.items() if dtype == torch.int8):
        shapes[name] = [pages, block.heads, 1, block.page]
    if block.by_pages:
        shapes |= {"row": [1, 1, pages]}
    if block.bias or block.tokens == 1:
        return shapes | {"seen": [block.tokens, *(block.bias or (1, 1)), slots]}
    ends = ["last_slot", *["first_slot"] * block.has_first]
    return shapes | {"slots": [slots]} | {end: [block.tokens, 1, 1] for end in ends}


def lower_block(block: Block, backend: Backend) -> ExportedProgram:
    page = block.page
    pages = Dim("pages", min=1, max=block.most_pages)
    declared = input_shapes(block, pages, page * pages if page > 1 else pages)
    dynamic = {
        name: {dim: size for dim, size in enumerate(shape) if not isinstance(size, int)}
        for name, shape in declared.items()
    }
    dtypes = {"keys": block.key_dtype, "values": block.value_dtype}
    with compat.unset_fake_temporarily():
        example = {
            name: torch.empty(shape, dtype=dtypes.get(name))
            for name, shape in input_shapes(block, EXAMPLE_PAGES, page * EXAMPLE_PAGES).items()
        }
        module = _BlockModule(block, backend)
        program = torch.export.export(module, (example,), dynamic_shapes=(dynamic,))
        return delegated(program, backend)


def delegated(program: ExportedProgram, backend: Backend) -> ExportedProgram:
    """A small program of ours, partitioned."""
    # Nothing here undoes a cast that no delegate takes, so the rules get no partitioner.
    plain = [replace(backend, partitioners=())]
    rewrite = ProgramPass(lambda edge: rewrite_edge(edge, plain, Record(), Options()))
    partitioners = list(map(backend.hasten, backend.partitioners))
    config = compat.without_verifier(None)
    edge = steps.to_edge_transform_and_lower(
        {"forward": program}, [rewrite], partitioners, None, config
    )
    backend.after_haste(edge.exported_program())
    return edge.exported_program()
