"""A decoder's attention: it writes new keys and values into a long cache, and masks the rest."""

from __future__ import annotations

from dataclasses import dataclass

from fuzzer.program import Input
from fuzzer.scope import Scope, Size, Unfit, Value

# isort: split
import torch


@dataclass(frozen=True)
class _Cache:
    keys: str
    values: str
    batch: int
    heads: int
    slots: int
    width: int
    slots_first: bool
    # Positions go on past a ring's end, and overwrite its oldest slots.
    is_ring: bool
    # It has a window, one reader, and positions that never jump, so it need not keep all slots.
    may_roll: bool


def attend_over_cache(scope: Scope) -> None:
    if scope.depth or len(scope.caches) > 1:
        raise Unfit
    # Another method or layer often uses the same cache.
    shared = [cache for cache in scope.caches if not cache.may_roll]
    cache = scope.one_of(*shared) if shared and scope.chance(0.7) else _new_cache(scope)
    counts = (1, 5, 17, 21, 30, 40) if cache.may_roll else (1, 1, 1, 2, 5, 17, 70)
    tokens = scope.sizes if scope.is_dynamic else scope.one_of(*counts)
    group = scope.one_of(1, 1, 2, 3)
    query = _by_heads(scope, cache, cache.heads * group, tokens)
    new = [_by_heads(scope, cache, cache.heads, tokens) for _ in "kv"]
    at = _positions(scope, cache, tokens)
    places = f"{at} % {cache.slots}" if cache.is_ring else at
    for buffer, rows in zip((cache.keys, cache.values), new, strict=True):
        scope.emit(_write(scope, cache, buffer, places, rows))
    stored = [name + ".transpose(1, 2)" * cache.slots_first for name in (cache.keys, cache.values)]
    options = [_mask(scope, cache, at, query)]
    if group > 1 and scope.chance(0.6):
        options.append("enable_gqa=True")
    elif group > 1:
        stored = [f"{name}.repeat_interleave({group}, 1)" for name in stored]
    if scope.chance(0.2):
        options.append(f"scale={scope.one_of(1.0, 0.3)}")
    call = f"F.scaled_dot_product_attention({', '.join([query.text, *stored, *options])})"
    scope.assign(call + scope.one_of("", ".transpose(1, 2).flatten(2)"))
    if scope.chance(0.15):
        # Another reader, for which the cache must keep its order.
        scope.assign(f"{cache.values}[0, {scope.rng.randrange(cache.heads)}] * 0.5")
    scope.features |= {"long cache", *["ring cache"] * cache.is_ring}
    scope.features |= {"batched cache"} if cache.batch > 1 else set()
    scope.features |= set() if isinstance(tokens, int) else {"cache with dynamic tokens"}


def _new_cache(scope: Scope) -> _Cache:
    batch, heads, width = (
        scope.one_of(1, 1, 2, 3),
        scope.one_of(1, 2, 2),
        scope.one_of(1, 2, 4, 4, 8, 8),
    )
    # No page size divides 131.
    slots, slots_first = scope.one_of(128, 128, 130, 131, 160, 192, 256), scope.chance(0.3)
    shape = [batch, slots, heads, width] if slots_first else [batch, heads, slots, width]
    names = [scope.name("b") for _ in "kv"]
    for name in names:
        # Slots that start with different values show it when a wrong one is read.
        initial = f"torch.zeros({shape})" if scope.zero_state else f"values({name[1:]}, *{shape})"
        line = f'self.register_buffer("{name}", {initial}.to({scope.float_dtype}))'
        scope.add_member(name, line)
    keys, values = (f"self.{name}" for name in names)
    may_roll = scope.caches[0].may_roll if scope.caches else scope.chance(0.3)
    is_ring = not may_roll and scope.chance(0.4)
    cache = _Cache(keys, values, batch, heads, slots, width, slots_first, is_ring, may_roll)
    scope.caches.append(cache)
    return cache


def _by_heads(scope: Scope, cache: _Cache, heads: int, tokens: Size) -> Value:
    """As [batch, heads, tokens, width]."""
    if scope.chance(0.5):
        return scope.new_input([cache.batch, heads, tokens, cache.width], scope.float_dtype)
    hidden = scope.like([cache.batch, tokens, 4], scope.float_dtype)
    layer = scope.new_layer(f"nn.Linear(4, {heads * cache.width})", scope.float_dtype)
    return scope.assign(f"{layer}({hidden}).unflatten(-1, ({heads}, -1)).transpose(1, 2)")


def _positions(scope: Scope, cache: _Cache, tokens: Size) -> str:
    """Each call goes on from the last, or starts at 0, at a page's edge, at the end or anywhere."""
    counts = [tokens] * len(scope.sizes) if isinstance(tokens, int) else tokens
    starts, following = [], 0
    for count in counts:
        end = cache.slots - count
        last = end + cache.slots // 2 * cache.is_ring
        start = scope.one_of(
            following, 0, 63, 64, end, last, *scope.rng.choices(range(last + 1), k=2)
        )
        if cache.may_roll:
            start = following if following <= end and scope.chance(0.9) else 0
        starts.append(min(start, last))
        following = starts[-1] + count
    name, is_fixed = scope.name("t"), isinstance(tokens, int)
    expression = f"torch.arange({tokens if is_fixed else 'n'}) + {starts}[call]"
    scope.declare(Input(name, expression, () if is_fixed else (0,)))
    return name


def _write(scope: Scope, cache: _Cache, buffer: str, places: str, rows: Value) -> str:
    dim, new = (1, f"{rows}.transpose(1, 2)") if cache.slots_first else (2, rows)
    return scope.one_of(
        f"{buffer}[{':, ' * dim}{places}] = {new}", f"{buffer}.index_copy_({dim}, {places}, {new})"
    )


def _mask(scope: Scope, cache: _Cache, at: str, query: Value) -> str:
    numbers, row = f"torch.arange({cache.slots})", f"{at}[:, None]"
    # The position whose key a slot holds. In a ring, that is negative for a slot not yet written.
    held = f"({at}[-1] - ({at}[-1] - {numbers}) % {cache.slots})" if cache.is_ring else numbers
    # With the last of these, the first token sees nothing.
    terms = [scope.one_of(*[f"{held} <= {row}", f"{row} + 1 > {held}"] * 3, f"{held} < {row}")]
    terms += [f"{held} >= 0"] * cache.is_ring
    if cache.may_roll or scope.chance(0.3):
        window = scope.one_of(1, 7, 40, 64, 100)
        terms.append(scope.one_of(f"{row} - {held} < {window}", f"{held} > {row} - {window}"))
        scope.features.add("windowed cache")
    if not cache.is_ring and scope.chance(0.15):
        terms = [f"{_table(scope, cache.slots, len(terms) > 1)}[{at}]"]
    if scope.chance(0.1):
        terms.append(f"{numbers} % 3 != 1")
    if cache.batch > 1 and scope.chance(0.4):
        padding = [[scope.one_of(0, 1, 66) for _ in range(cache.batch)] for _ in scope.sizes]
        terms.append(f"{numbers} >= {scope.new_listed_input('k', padding)}.view(-1, 1, 1, 1)")
    allowed = " & ".join(f"({term})" for term in terms)
    slopes = f"torch.arange({query.shape[1]}).view(-1, 1, 1) / 64 * ({held} - {row}).clamp(max=0)"
    return scope.one_of(
        *[allowed] * (12 if cache.may_roll else 4),
        f"torch.where({allowed}, 0.0, -torch.inf).to({query.dtype})",
        f"torch.where({allowed}, {slopes}, -torch.inf).to({query.dtype})",
    )


def _table(scope: Scope, slots: int, has_window: bool) -> str:
    name = scope.name("b")
    table = f"torch.ones({slots}, {slots}, dtype={torch.bool}).tril()" + ".triu(-30)" * has_window
    scope.add_member(name, f'self.register_buffer("{name}", {table})')
    return f"self.{name}"
