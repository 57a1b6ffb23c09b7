"""Selections: tensors with a size that depends on data. In one call of each program it is 0.

They are kept apart from the other variables, whose statements need sizes that are known. What is
selected comes from an input of its own, so that no rounding decides it.
"""

from __future__ import annotations

from typing import NamedTuple

from fuzzer.scope import Scope, Unfit, Value

FEATURE = "size that depends on data"
_LARGEST_VALUE = 40


class Selection(NamedTuple):
    """Its first dimension depends on data."""

    value: Value
    # The other sizes, as they are in the first call, and whether they are so in all.
    rest: tuple[int, ...]
    is_fixed: bool

    def __str__(self) -> str:
        return self.value.text


def _add(scope: Scope, *expressions: str) -> None:
    expression = scope.one_of(*expressions)
    scope.execute(f"result = {expression}")
    tensors = scope.results()
    if any(
        x.dim() > 4 or x.numel() > 20_000 or not (x.abs() <= _LARGEST_VALUE).all() for x in tensors
    ):
        raise Unfit
    name = scope.name("s")
    scope.emit(f"{name} = {expression}")
    rests = [tuple(x.shape[1:]) for x in tensors]
    scope.selections.append(Selection(Value(name, tensors), rests[0], len(set(rests)) == 1))
    scope.features.add(FEATURE)


def _pick(scope: Scope, *ranks: int) -> Selection:
    found = [s for s in scope.selections if not ranks or (s.is_fixed and s.value.rank in ranks)]
    if scope.depth:
        raise Unfit
    return found[-1] if found and scope.chance(0.6) else scope.one_of(*found)


def select(scope: Scope) -> None:
    if scope.depth:
        raise Unfit
    x = scope.pick(lambda v: v.is_float and 0 < v.rank < 5)
    dim = scope.dim(x)
    rows = f"{x}.movedim({dim}, 0)" if dim else x.text
    scores = scope.new_input([x.shape[dim]], x.tensors[0].float().dtype, hidden=True)
    least = scope.new_listed_input("t", [-0.5, *scope.rng.sample([9.0, -9.0, 1.0], 3)])
    mask = f"({scores} > {least})"
    _add(
        scope,
        *[f"{rows}[{mask}]"] * 3,
        f"{x}[{':, ' * dim}{mask}].movedim({dim}, 0)",
        # A long mask is read in another way.
        f"torch.cat([{rows}, -{rows}] * 8)[torch.cat([{mask}, {mask}.flip(0)] * 8)][::5]",
        f"{rows}.index_select(0, {mask}.nonzero()[:, 0])",
        f"{rows}[: {mask}.sum().item()]",
        f"{rows}[{mask}.sum().item() :]",
        f"{rows}.split([(k := {mask}.sum().item()), {rows}.shape[0] - k])[{scope.one_of(0, 1)}]",
        f"{rows}.repeat_interleave({mask}.long() * 2, 0)",
    )


def rearrange(scope: Scope) -> None:
    s, end = _pick(scope), scope.rng.randint(1, 6)
    _add(
        scope,
        *(f"{s}[{part}]" for part in (f":{end}", f":{end}", f"{end}:", f"-{end}:", "1:-1", "::2")),
        f"{s}[..., :2]",
        f"{s}.flip({scope.one_of(0, -1)})",
        f"torch.cat([{s}, {s} * 0.5], {scope.one_of(0, -1)})",
        f"{s}[:, None]",
        f"{s}.flatten({scope.one_of(0, -2, -1)})",
        f"{s}[torch.arange({s}.shape[0]) % 3 != 1]",
        f"F.pad({s}, (1, 2))",
        f"{s}.sort(0)[0]",
    )


def compute(scope: Scope) -> None:
    s = _pick(scope)
    _add(
        scope,
        f"{s}.{scope.one_of('sigmoid', 'relu', 'tanh', 'abs', 'sin')}() * {s}",
        f"{s} - {s}.sum(0) * 0.125",
        f"{s}.{scope.one_of('softmax', 'log_softmax', 'cumsum')}({scope.one_of(0, -1)})",
        f"{s}.movedim(0, -1).softmax(-1).movedim(-1, 0)",
        f"{s} / ({s}.shape[0] + 1) ** 0.5",
        f"{s}.{scope.one_of('amax', 'mean', 'sum')}(-1, keepdim=True)",
    )


def layer(scope: Scope) -> None:
    s = _pick(scope, 2, 3, 4)
    channels, width, dims = s.rest[0], s.rest[-1], s.value.rank - 2
    made = [f"nn.Linear({width}, {scope.one_of(3, 4, 8)})"] * 2 + [
        f"nn.LayerNorm({width}, eps=0.1)"
    ]
    if dims:
        made += [
            f"nn.Conv{dims}d({channels}, 4, 3, {scope.one_of(1, 2)}, 1)",
            f"nn.Conv{dims}d({channels}, {channels}, 3, padding=1, groups={channels})",
            f"nn.ConvTranspose{dims}d({channels}, 2, 2, 2)",
            f"nn.GroupNorm(1, {channels}, eps=0.1)",
        ]
    if dims == 2:
        made += ["nn.MaxPool2d(2)", "nn.AvgPool2d(2)", "nn.AdaptiveAvgPool2d(1)"]
    name = scope.new_layer(scope.one_of(*made), s.value.dtype)
    _add(scope, f"{name}({s})", f"{name}({s}).relu()")


def along_the_size(scope: Scope) -> None:
    """A convolution over time gets one frame more, since PyTorch's takes no empty input either."""
    s = _pick(scope, 2)
    if scope.chance(0.5):
        heads = f"{s}[None, None]"
        causal = f"is_causal={scope.chance(0.3)}"
        _add(
            scope,
            f"F.scaled_dot_product_attention({heads}, {heads}, {heads}.cos(), {causal})[0, 0]",
            f"(({s}[None] @ {s}.T[None]).softmax(-1) @ {s}[None])[0]",
        )
        return
    kind, window = scope.one_of(("Conv1d", "3, 1, 1"), ("ConvTranspose1d", "4, 2, 1"))
    name = scope.new_layer(f"nn.{kind}({s.rest[0]}, 4, {window})", s.value.dtype)
    _add(scope, f"{name}(F.pad({s}.T, (0, 1))[None])[0].T")


def sum_up(scope: Scope) -> None:
    """An ordinary variable again, which may go into state or a loop."""
    s = _pick(scope, 1, 2, 3, 4)
    total = f"({s}.sum(0, keepdim=True) * 0.125)"
    if scope.chance(0.3):
        buffer = scope.new_buffer([1, *s.rest], s.value.dtype)
        scope.emit(f"{buffer}.mul_(0.5).add_({total}.tanh())")
        _add(scope, f"{s} + {buffer}")
    elif scope.chance(0.5):
        turns = scope.new_listed_input("t", scope.rng.sample([0, 1, 2, 3], 4))
        # The second selects again in each turn.
        rows = scope.one_of(s, f"{s}[torch.arange({s}.shape[0]) > i]")
        step = f"(({rows} * h).sum(0, keepdim=True) * 0.125).tanh().contiguous()"
        body = f"lambda i, h: (i + 1, {step})"
        first = f"(torch.tensor(0), {total}.contiguous())"
        scope.assign(f"while_loop(lambda i, h: i < {turns}, {body}, {first})[1]")
        scope.features.add("while loop")
    elif scope.chance(0.3):
        flag = scope.new_listed_input("t", scope.rng.sample([0, 1, 2, 3], 4))
        one, other = (f"lambda r: r.{f}().sum(0, True).contiguous()" for f in ("sin", "tanh"))
        scope.assign(f"cond({flag} > 1, {one}, {other}, ({s},)) * 0.125")
        scope.features.add("control flow")
    else:
        scope.assign(scope.one_of(total, f"F.pad({s}.movedim(0, -1), (0, 1)).amax(-1, True)"))
