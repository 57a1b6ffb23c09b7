"""Calls of `scaled_dot_product_attention`, with the ways in which models feed it."""

from __future__ import annotations

from fuzzer.scope import Scope, Size, Unfit, Value

# isort: split
import torch


def attention(scope: Scope) -> None:
    query = _query(scope)
    *outer, rows, width = query.shape
    # Where the query has size 1, it may broadcast.
    outer = [scope.one_of(2, 3, 4) if size == 1 and scope.chance(0.7) else size for size in outer]
    slots = rows if scope.chance(0.4) else scope.one_of(1, 2, 4, 5, 7, scope.sizes)

    stored, spread, options = list(outer), "{}", []
    if outer and isinstance(outer[-1], int) and outer[-1] > 1 and scope.chance(0.75):
        heads = outer[-1]
        stored[-1] = scope.one_of(1, *(count for count in range(1, heads) if heads % count == 0))
        spread = _spread_over_heads(scope, len(outer) + 2, stored[-1], heads)
        if spread == "{}" and (stored[-1] > 1 or scope.chance(0.5)):
            options.append("enable_gqa=True")
    if len(outer) == 2 and scope.chance(0.1):
        stored[0] = 1
    key = value = scope.like([*stored, slots, width], query.dtype)
    if scope.chance(0.75):
        value = scope.like([*stored, slots, scope.one_of(width, width, 3)], query.dtype)

    if scope.chance(0.2):
        options.append("is_causal=True")
    elif scope.chance(0.55):
        options.append(f"attn_mask={_mask(scope, [*outer, rows, slots], query.dtype)}")
    if scope.chance(0.3):
        options.append(f"scale={scope.one_of(1.0, 0.3, -0.5)}")
    arguments = [query.text, spread.format(key), spread.format(value), *options]
    scope.assign(f"F.scaled_dot_product_attention({', '.join(arguments)})")
    scope.features.add("attention")


def padded_batch(scope: Scope) -> None:
    """A dynamic batch of dynamic length, with its heads split as a text encoder does."""
    heads, width, group = scope.one_of(1, 2, 6), scope.one_of(2, 4), scope.one_of(1, 1, 2)
    outer, dtype = [scope.sizes, scope.other_sizes], scope.float_dtype
    operands = [
        scope.like([*outer, count * width], dtype) for count in (heads * group, heads, heads)
    ]
    arguments = [f"{x}.unflatten(-1, (-1, {width})).transpose(1, 2)" for x in operands]
    kept = f"{scope.like(outer, torch.bool)}[:, None, None]"
    rows = f"(torch.arange({operands[0]}.shape[1]) >= {scope.one_of(0, 0, 1)})[:, None]"
    arguments += scope.one_of([], [kept], [f"{rows} & {kept}"], ["is_causal=True"])
    attended = f"F.scaled_dot_product_attention({', '.join(arguments)}, enable_gqa={group > 1})"
    scope.assign(attended + scope.one_of("", *[".transpose(1, 2).flatten(2)"] * 3))
    scope.features.add("attention")


def _query(scope: Scope) -> Value:
    if scope.chance(0.4):
        query = scope.pick(lambda v: v.is_float and 2 <= v.rank <= 4)
        if not isinstance(query.shape[-1], int):
            raise Unfit
        return query
    batch, heads = scope.one_of(1, 1, 2), scope.one_of(1, 1, 2, 4, 6)
    outer = scope.one_of([], [heads], [heads], *[[batch, heads]] * 4)
    # Many rows take another path through the rewrite than few.
    rows, width = scope.one_of(1, 2, 3, 5, 18, scope.sizes), scope.one_of(2, 4, 4, 8)
    if outer and scope.chance(0.3):
        tokens = scope.like([*outer[:-1], rows, heads * width], scope.float_dtype)
        return scope.assign(
            f"{tokens}.unflatten(-1, ({heads}, {width})).transpose(-2, -3)", source=tokens
        )
    return scope.like([*outer, rows, width], scope.float_dtype)


def _spread_over_heads(scope: Scope, rank: int, stored: int, heads: int) -> str:
    """A template that turns `stored` heads into `heads`, or leaves that to the operator."""

    def at_heads(size: int, others: int, rank: int = rank) -> list[int]:
        return [*[others] * (rank - 3), size, others, others]

    group = heads // stored
    forms = [
        "{}",
        "{}",
        f"{{}}.repeat_interleave({group}, {scope.one_of(-3, rank - 3)})",
        f"{{}}.unsqueeze(-3).expand({at_heads(group, -1, rank + 1)}).flatten(-4, -3)",
        f"{{}}.repeat({at_heads(group, 1)})",
    ]
    if stored == 1:
        forms += [f"{{}}.expand({at_heads(heads, -1)})"] * 3
    return scope.one_of(*forms)


def _mask(scope: Scope, scores: list[Size], dtype: torch.dtype) -> str:
    shape = [1 if scope.chance(0.3) else size for size in scores[:-1]] + scores[-1:]
    shape = shape[scope.rng.randint(0, len(shape) - 2) :]
    if scope.chance(0.2):
        return scope.like(shape, dtype).text
    if all(isinstance(size, int) for size in shape) and scope.chance(0.25):
        # Known at export. Below the diagonal, the first row is fully masked.
        allowed = f"torch.ones({shape}, dtype=torch.bool).tril({scope.one_of(-1, 0, 1)})"
    else:
        allowed = scope.like(shape, torch.bool).text
        if scope.chance(0.5):
            # This masks about half of the rows fully.
            allowed = f"({allowed} & {scope.like([*shape[:-1], 1], torch.bool)})"
    if scope.chance(0.55):
        return allowed
    # With a large finite number, rounding would decide a fully masked row.
    bias = scope.like(shape, dtype) if scope.chance(0.5) else f"({allowed}.to({dtype}) * 0)"
    return f"{bias}.masked_fill(~{allowed}, float('-inf'))"
