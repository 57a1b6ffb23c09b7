"""Statements about weights: a layer that is used again, and constants that export can fold."""

from __future__ import annotations

import re

from fuzzer.scope import Scope, Unfit
from fuzzer.statements.convolutions import is_image

# isort: split
import torch

from unclone.fx_passes.core.programs import SWAPPABLE


def reuse_layer(scope: Scope) -> None:
    used = re.findall(r"self\.layer\d+", "\n".join([*scope.earlier_statements, *scope.statements]))
    used = [name for name in used if "torchao" not in scope.members[name.removeprefix("self.")]]
    x = scope.pick(lambda v: v.is_float and v.rank)
    scope.assign(f"{scope.one_of(*used)}({x})")
    scope.features.add("layer used twice")


def torchao_weights(scope: Scope) -> None:
    """On an input of its own, and scaled down, so that no rounding decides a result."""
    if scope.depth:
        raise Unfit
    packable = (64, 4, 32), (64, 3, 32), (32, 4, 0), (12, 4, 0), (12, 8, 0)
    width, bits, group = scope.one_of(*packable, (64, 8, 32), (32, 4, 16))
    mapping = scope.one_of("SYMMETRIC", "ASYMMETRIC", "ASYMMETRIC")
    x = scope.new_input(
        [*scope.pick(lambda v: v.rank).shape[:2], width], torch.float32, hidden=True
    )
    made = f"torchao_linear({width}, {bits}, {group}, {mapping!r}, {scope.chance(0.7)})"
    layer = scope.new_layer(made, x.dtype)
    scope.assign(f"{layer}({x}) * 0.05")
    scope.features.add("torchao weights")


def swappable_products(scope: Scope) -> None:
    """As an adapter's: rows times weights that the app brings. Earlier rows may come again."""
    x = scope.pick(lambda v: v.is_float and v.rank and isinstance(v.shape[-1], int))
    if scope.depth:
        raise Unfit
    width = x.shape[-1]
    for _ in range(scope.one_of(1, 2, 2, 3)):
        name, rank = f"{scope.name('weight')}_{SWAPPABLE}", scope.one_of(1, 4, 5)
        initial = f"values({len(scope.members)}, 1, {width}, {rank}).div({width}).to({x.dtype})"
        scope.add_member(name, f"self.{name} = nn.Parameter({initial})")
        scope.assign(f"{x}.reshape(1, -1, {width}).bmm(self.{name})")
    scope.features.add("swappable weights")


def experts(scope: Scope) -> None:
    """Each row's product with one of a stack of weights, in some spelling."""
    x = scope.pick(lambda v: v.is_float and v.rank >= 2 and v.shape[-1] in range(2, 65))
    if scope.depth:
        raise Unfit
    count, width, name = scope.one_of(1, 2, 3, 7), x.shape[-1], scope.name("weight")
    shape = scope.one_of((1024 // width + 1, width), (width, 1024 // width + 1))
    initial = f"values({width}, {count}, {shape[0]}, {shape[1]}).div({2 * width}).to({x.dtype})"
    scope.add_member(name, f"self.{name} = nn.Parameter({initial})")
    # From an input of its own, so that no rounding decides which expert is picked.
    given = scope.new_input(x.shape[: scope.rng.randint(1, x.rank - 1)], torch.int64, hidden=True)
    spare = "[..., None]" * (x.rank - 1 - given.rank)
    picks = f"({given}{spare} % {count} - {scope.one_of(0, 0, count)})"
    weights = f"self.{name}[{picks}]{'' if shape[1] == width else '.mT'}"
    batch = "abcd"[: x.rank - 1]
    product = scope.one_of(
        f"({weights} @ {x}[..., None])[..., 0]",
        f"({x}.unsqueeze(-2) @ {weights}.transpose(-1, -2)).squeeze(-2)",
        f"torch.einsum('{batch}oi,{batch}i->{batch}o', {weights}, {x})",
        f"({weights} * {x}.unsqueeze(-2)).sum(-1)",
    )
    scope.assign(f"{product}[..., : {scope.rng.randint(1, 9)}]")
    scope.features.add("experts")


def fold_constant(scope: Scope) -> None:
    x = scope.pick(lambda v: v.is_float and v.rank)
    width = x.shape[-1]
    if scope.depth or width not in range(1, 17):
        raise Unfit
    # Methods then fold different constants from one weight.
    name = f"weight{width}{'h' * (x.dtype.itemsize == 2)}"
    if name not in scope.members:
        initial = f"values({width}, {width}, {width}).div(2).to({x.dtype})"
        scope.add_member(name, f"self.{name} = nn.Parameter({initial})")
    weight, factor = f"self.{name}", scope.one_of(0.25, 0.5, -0.75, 1.5)
    matrix = scope.one_of(f"{weight}.t()", f"({weight} * {factor})", f"{weight}.flip(0)")
    row = scope.one_of(
        f"{matrix}[{scope.rng.randrange(width)}]",
        f"{matrix}.sum(0)",
        f"(torch.arange({width}) * {factor}).cos().to({x.dtype})",
        f"torch.full([{width}], {factor}, dtype={x.dtype})",
    )
    forms = [f"{x} + {row}", f"{x} * {row}", f"{x} @ {matrix}", f"F.linear({x}, {matrix}, {row})"]
    if x.rank == 2:
        forms += [f"torch.addmm({row}, {x}, {matrix}, alpha={scope.one_of(1, 1, 2)})"]
    scope.assign(scope.one_of(*forms))
    scope.features.add("folded constant")


def apply_layer_twice(scope: Scope) -> None:
    """Once quantized, the two uses have different scales. Without a bias, nothing else differs."""
    x = scope.pick(lambda v: v.is_float and v.rank and v.shape[-1] in range(1, 33))
    bias = f"bias={scope.chance(0.3)}"
    made = f"nn.Linear({x.shape[-1]}, {x.shape[-1]}, {bias})"
    if is_image(x) and scope.chance(0.7):
        kind, channels = scope.one_of("Conv", "Conv", "ConvTranspose"), x.shape[1]
        options = f"padding=1, groups={scope.one_of(1, 1, channels)}, {bias}"
        made = f"nn.{kind}{x.rank - 2}d({channels}, {channels}, 3, {options})"
    layer = scope.new_layer(made, x.dtype)
    first = scope.assign(f"{layer}({x})")
    # A `sin` puts the two uses into separate delegates.
    scope.assign(f"{layer}({scope.one_of(first, x)}.{scope.one_of('relu', 'exp', 'sin', 'neg')}())")
    scope.features.add("layer used twice")
