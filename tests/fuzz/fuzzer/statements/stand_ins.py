"""Operators that have no kernel, and that `lower` writes with others."""

from __future__ import annotations

from fuzzer.scope import Scope, Unfit, least

# isort: split
import torch


def _assign(scope: Scope, *expressions: str) -> None:
    scope.assign(scope.one_of(*expressions))
    scope.features.add("operator without a kernel")


def order(scope: Scope) -> None:
    """Only a stable sort says which of several equal values comes first."""
    x = scope.pick(lambda v: v.rank and v.dtype != torch.bool)
    dim = scope.dim(x)
    ordered = f"{x}.sort(dim={dim}, stable=True, descending={scope.chance(0.5)})"
    _assign(
        scope,
        f"{ordered}[0]",
        f"{ordered}[1] % 32",
        f"{x}.kthvalue({scope.rng.randint(1, least(x.shape[dim]))}, {dim})[0]",
        f"{x}.median({dim}, keepdim={scope.chance(0.5)})[0]",
        f"{x}.median()",
        f"torch.searchsorted({x}.sort()[0], {scope.like(x.shape, x.dtype)} + 0.0625) % 32",
    )


def accumulate(scope: Scope) -> None:
    x = scope.pick(lambda v: v.rank and v.is_float)
    dim, other = scope.dim(x), scope.like(x.shape, x.dtype)
    places = f"({scope.new_input(x.shape, torch.int64, hidden=True)} % {least(x.shape[dim])})"
    how = f"{scope.one_of('sum', 'prod', 'mean', 'amax', 'amin')!r}"
    _assign(
        scope,
        f"{x}.tanh().cumprod({dim})",
        f"{x}.cummax({dim})[0]",
        f"{x}.logcumsumexp({dim})",
        *[f"{x}.scatter_reduce({dim}, {places}, {other}, {how}, include_self={scope.chance(0.5)})"]
        * 3,
    )


def bags(scope: Scope) -> None:
    """The last offset may lie before the end of the indices."""
    x = scope.pick(lambda v: v.rank == 2 and v.is_float)
    indices, offsets = (scope.new_input([size], torch.int64, hidden=True) for size in (6, 3))
    operands = f"{indices} % {least(x.shape[0])}, {x}.contiguous()"
    settings = (
        f"mode={scope.one_of('sum', 'mean', 'max')!r}, padding_idx={scope.one_of(None, None, 0)}, "
        f"include_last_offset={scope.chance(0.5)}"
    )
    _assign(
        scope, f"F.embedding_bag({operands}, F.pad({offsets} % 7, (1, 0)).sort()[0], {settings})"
    )


def complex_numbers(scope: Scope) -> None:
    x = scope.pick(lambda v: v.rank and v.is_float)
    y, dim = scope.like(x.shape, x.dtype), scope.dim(x)
    z = scope.one_of(f"torch.complex({x}.float(), {y}.float())", f"({x}.float() * (1 + 2j))")
    z = scope.one_of(
        f"{z} * torch.polar({y}.float().abs(), {x}.float())",
        f"({z} * 0.25).exp().conj() / (2 - 1j)",
        f"torch.fft.{scope.one_of('fft', 'ifft')}({z}, dim={dim}, norm='ortho')",
    )
    real = scope.one_of(f"({z}).abs()", f"({z}).real * 0.5", f"({z}).imag * 0.5")
    _assign(scope, f"({real}).to({x.dtype})")


def volume(scope: Scope) -> None:
    """An image is repeated along a new depth, with another factor for each plane."""
    x = scope.pick(lambda v: v.is_float and v.rank == 4 and isinstance(v.shape[1], int))
    deep = f"torch.stack([{x}, {x} * -0.5, {x}.sin()], {scope.one_of(2, 2, 3)})"
    window = (
        f"{scope.one_of(2, 3, (3, 1, 2))}, {scope.one_of(1, 1, 2)}, {scope.one_of(0, 1, (1, 0, 1))}"
    )
    channels = x.shape[1]
    if scope.chance(0.5):
        made = (
            f"nn.Conv3d({channels}, {2 * channels}, {window}, groups={scope.one_of(1, channels)})"
        )
        _assign(scope, f"{scope.new_layer(made, x.dtype)}({deep})")
        return
    _assign(
        scope,
        f"F.max_pool3d({deep}, {window})",
        f"F.avg_pool3d({deep}, {window})",
        f"F.adaptive_max_pool2d({x}, {scope.one_of(1, 2, (3, 2))})",
    )


def boxes(scope: Scope) -> None:
    """From inputs of their own, so that no rounding decides what is kept."""
    if scope.depth:
        raise Unfit
    x = scope.pick(lambda v: v.is_float and v.rank)
    corners = scope.new_input([x.shape[0], 4], torch.float32, hidden=True)
    sides = f"torch.cat([{corners}[:, :2], {corners}[:, :2] + {corners}[:, 2:] + 2.5], 1)"
    if x.rank == 4 and x.dtype == torch.float32 and scope.chance(0.6):
        settings = f"2, 1.0, {scope.one_of(-1, 1, 2)}, {scope.chance(0.5)}"
        _assign(scope, f"torchvision_ops().roi_align({x}, [{sides}], {settings})")
        return
    kept = f"torchvision_ops().nms({sides}, {corners}.sum(1), {scope.one_of(0.1, 0.3)})"
    _assign(scope, f"{x}.index_fill(0, {kept}, 0.5)")
