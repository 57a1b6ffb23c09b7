"""The variables of a program under construction.

Each statement is run in eager mode as it is written, once for each call. That gives shapes, strides
and aliasing without any rules of our own, and turns away a statement that is not valid.
"""

from __future__ import annotations

import copy
import itertools
import random
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fuzzer.program import HELPERS, Input, other_sizes
from fuzzer.reference import PLAIN_CONTROL_FLOW

# isort: split
import torch

# A static size, or a dynamic one as its value in each call.
Size = int | tuple[int, ...]

# In a program with the usual sizes. One with a larger maximum may have more.
_MOST_ELEMENTS, _MOST_ELEMENTS_BY_SIZE = 4096, 150
_LARGEST_VALUE = 40
CHANNELS_LAST = "memory_format=torch.channels_last"
CONTIGUOUS = "memory_format=torch.contiguous_format"


class Unfit(Exception):
    """This statement does not suit the variables at hand. Another is tried."""


def least(size: Size) -> int:
    return size if isinstance(size, int) else min(size)


@dataclass(eq=False)
class Value:
    """An expression, and its result in each call."""

    text: str
    tensors: list[torch.Tensor]
    writable: bool = True

    def __str__(self) -> str:
        return self.text

    @property
    def shape(self) -> tuple[Size, ...]:
        by_dim = zip(*(tensor.shape for tensor in self.tensors), strict=True)
        return tuple(sizes[0] if len(set(sizes)) == 1 else sizes for sizes in by_dim)

    @property
    def rank(self) -> int:
        return self.tensors[0].dim()

    @property
    def dtype(self) -> torch.dtype:
        return self.tensors[0].dtype

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    @property
    def is_static(self) -> bool:
        return all(isinstance(size, int) for size in self.shape)

    @property
    def storage(self) -> int:
        return self.tensors[0].untyped_storage().data_ptr()

    def sizes(self) -> list[str]:
        """The source of each size."""
        return [
            str(size) if isinstance(size, int) else f"{self}.shape[{dim}]"
            for dim, size in enumerate(self.shape)
        ]


class Scope:
    def __init__(
        self,
        rng: random.Random,
        *,
        channels_last: bool,
        float_dtype: torch.dtype,
        odd_strides: bool,
        zero_state: bool,
        sizes: tuple[int, ...],
        is_dynamic: bool,
    ) -> None:
        self.rng = rng
        self.sizes, self.other_sizes = sizes, other_sizes(sizes)
        # Whether the first input has a dynamic size. Others can have one anyway.
        self.is_dynamic = is_dynamic
        self.caches: list = []
        # The tensors of this method that have a size which depends on data.
        self.selections: list = []
        self.channels_last = channels_last
        self.float_dtype = float_dtype
        self.odd_strides = odd_strides
        self.zero_state = zero_state
        self.features: set[str] = set()
        self.depth = 0
        self.variables: list[Value] = []
        self.statements: list[str] = []
        # Those of the methods before this one.
        self.earlier_statements: list[str] = []
        self.inputs: list[Input] = []
        self.members: dict[str, str] = {}
        self.clones: list[Value] = []
        self._numbers = itertools.count()
        names = {"torch": torch, "nn": torch.nn, "F": torch.nn.functional, **HELPERS}
        self._calls = [
            {**names, **PLAIN_CONTROL_FLOW, "self": torch.nn.Module(), "call": call, "n": n, "m": m}
            for call, (n, m) in enumerate(zip(sizes, self.other_sizes, strict=True))
        ]

    def nested(self) -> Scope:
        """The scope of a branch or a loop's body."""
        inner = copy.copy(self)
        inner.depth, inner.variables, inner.statements = self.depth + 1, [], []
        return inner

    def start_method(self, *, keeps_state: bool) -> None:
        self.earlier_statements += self.statements
        self.statements, self.selections = [], []
        self.variables = [v for v in self.variables if keeps_state and v.text.startswith("self.")]

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def one_of(self, *options):
        if not options:
            raise Unfit
        return self.rng.choice(options)

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def pick(self, suits: Callable[[Value], object] = lambda _: True) -> Value:
        """Often the latest variable, so that statements form chains as well as fans."""
        found = [variable for variable in self.variables if suits(variable)]
        return found[-1] if found and self.chance(0.35) else self.one_of(*found)

    def dim(self, value: Value, *, static: bool = False) -> int:
        dims = [d for d, size in enumerate(value.shape) if isinstance(size, int) or not static]
        # Parts along the outermost dimension are the ones that can share memory.
        return dims[0] if dims and self.chance(0.35) else self.one_of(*dims)

    def execute(self, source: str) -> None:
        try:
            code = compile(source, "<statement>", "exec")
            with torch.no_grad(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                for namespace in self._calls:
                    exec(code, namespace)
        except (RuntimeError, IndexError, ValueError) as error:
            raise Unfit from error

    def results(self) -> list[torch.Tensor]:
        """What each call has last assigned to `result`."""
        return [namespace["result"] for namespace in self._calls]

    def evaluate(self, expression: str, *, source: Value | None = None) -> Value:
        self.execute(f"result = {expression}")
        value = Value(expression, self.results())
        for tensor in value.tensors:
            if tensor.dim() != value.rank or tensor.dim() > 5:
                raise Unfit
            if (
                not 0
                < tensor.numel()
                <= max(_MOST_ELEMENTS, _MOST_ELEMENTS_BY_SIZE * max(self.sizes))
            ):
                raise Unfit
            if tensor.double().abs().max() > _LARGEST_VALUE:
                raise Unfit
        if source and source.storage == value.storage:
            # Writing to an expanded tensor, or to a view of one, is not defined.
            grew = value.tensors[0].numel() > source.tensors[0].numel()
            value.writable = source.writable and not grew
        return value

    def emit(self, statement: str) -> None:
        self.execute(statement)
        self.statements.append(statement)

    def adopt(self, name: str, *, writable: bool = True) -> Value:
        variable = self.evaluate(name)
        variable.writable = writable
        self.variables.append(variable)
        return variable

    def assign(self, expression: str, *, source: Value | None = None) -> Value:
        """`source` is the value that the result may be a view of."""
        writable = self.evaluate(expression, source=source).writable
        name = self.name("v")
        self.emit(f"{name} = {expression}")
        return self.adopt(name, writable=writable)

    def new_input(self, shape: Sequence[Size], dtype: torch.dtype, *, hidden=False) -> Value:
        """A hidden input is used once, and so is never mutated."""
        if not {size for size in shape if not isinstance(size, int)} <= {
            self.sizes,
            self.other_sizes,
        }:
            raise Unfit
        name = self.name("x")
        salt = f"{10 * int(name[1:])} + call"
        has_odd_strides = self.odd_strides and bool(shape) and self.chance(0.7)
        expression = (self._oddly_strided if has_odd_strides else self._filled)(salt, shape, dtype)
        dynamic, other = (
            tuple(dim for dim, size in enumerate(shape) if size == sizes)
            for sizes in (self.sizes, self.other_sizes)
        )
        self.declare(Input(name, expression, dynamic, has_odd_strides, other))
        if hidden or self.depth:
            return self.evaluate(name)
        return self.adopt(name, writable=".expand(" not in expression)

    def new_listed_input(self, prefix: str, by_call: list) -> str:
        name = self.name(prefix)
        self.declare(Input(name, f"torch.tensor({by_call}[call])"))
        return name

    def new_buffer(self, shape: Sequence[Size], dtype: torch.dtype) -> Value:
        if not all(isinstance(size, int) for size in shape):
            raise Unfit
        name = self.name("b")
        persistent = ", persistent=False" if self.chance(0.15) else ""
        initial = self._filled(f"{10 * int(name[1:])}", shape, dtype)
        if self.zero_state and self.chance(0.7):
            initial = f"torch.zeros_like({initial})"
        self.add_member(name, f'self.register_buffer("{name}", {initial}{persistent})')
        return self.evaluate(f"self.{name}") if self.depth else self.adopt(f"self.{name}")

    def new_layer(self, constructor: str, dtype: torch.dtype) -> str:
        cast = "" if dtype == torch.float32 else f".to({dtype})"
        name = self.name("layer")
        # Weights affect which values stay small, and so which statements are accepted.
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.add_member(name, f"self.{name} = {constructor}{cast}.eval()")
        return f"self.{name}"

    def like(self, shape: Sequence[Size], dtype: torch.dtype) -> Value:
        """A value of this type: a variable, a view of one, or else a new input or buffer."""
        shape = tuple(shape)
        typed = [variable for variable in self.variables if variable.dtype == dtype]
        same = [variable for variable in typed if variable.shape == shape]
        if same and self.chance(0.8):
            return self.one_of(*same)
        views = [text for variable in typed for text in self._views_with_shape(variable, shape)]
        if views and self.chance(0.7):
            return self.evaluate(self.one_of(*views))
        if all(isinstance(size, int) for size in shape) and self.chance(0.2):
            return self.new_buffer(shape, dtype)
        return self.new_input(shape, dtype)

    def operand(self, target: Value) -> Value:
        """A value of the target's dtype that broadcasts to it."""
        shape = list(target.shape)
        if shape and self.chance(0.2):
            dim = self.dim(target)
            shape = self.one_of(shape[1:], [*shape[:dim], 1, *shape[dim + 1 :]])
        return self.like(shape, target.dtype)

    def _views_with_shape(self, variable: Value, shape: tuple[Size, ...]) -> list[str]:
        have, views = variable.shape, []
        for dim, size in enumerate(have):
            before, after = have[:dim], have[dim + 1 :]
            if before + after == shape:
                views.append(f"{variable}.select({dim}, {self.rng.randrange(least(size))})")
            elif len(shape) == len(have) and (shape[:dim], shape[dim + 1 :]) == (before, after):
                spare = least(size) - shape[dim] if isinstance(shape[dim], int) else 0
                if spare > 0:
                    start = self.rng.randint(0, spare)
                    views.append(f"{variable}.narrow({dim}, {start}, {shape[dim]})")
        static = variable.is_static and all(isinstance(size, int) for size in shape)
        if static and have != shape and torch.Size(shape).numel() == torch.Size(have).numel():
            views.append(f"{variable}.reshape({list(shape)})")
        return views

    def _input_size(self, size: Size) -> str:
        return {self.sizes: "n", self.other_sizes: "m"}.get(size, str(size))

    def _filled(self, salt: str, shape: Sequence[Size], dtype: torch.dtype) -> str:
        text = f"values({', '.join([salt, *map(self._input_size, shape)])})"
        if dtype == torch.bool:
            text += ".gt(0)"
        elif dtype == torch.float16:
            text += ".half()"
        elif dtype != torch.float32:
            text += f".mul(3).to({dtype})"
        if len(shape) == 4 and self.channels_last and self.chance(0.7):
            text += f".contiguous({CHANNELS_LAST})"
        return text

    def _oddly_strided(self, salt: str, shape: Sequence[Size], dtype: torch.dtype) -> str:
        """A view of another tensor: transposed, permuted, sliced or expanded."""
        rank, dim = len(shape), self.rng.randrange(len(shape))
        size, before, after = shape[dim], shape[:dim], shape[dim + 1 :]
        if rank > 1 and self.chance(0.5):
            order = self.rng.sample(range(rank), rank)
            if order == sorted(order):
                order[-2:] = order[-1], order[-2]
            stored = self._filled(salt, [shape[d] for d in order], dtype)
            return f"{stored}.permute({[order.index(d) for d in range(rank)]})"
        if isinstance(size, int) and self.chance(0.65):
            part = self.one_of("::2", f"{size}:", f"1:{size + 1}")
            return f"{self._filled(salt, [*before, 2 * size, *after], dtype)}[{':, ' * dim}{part}]"
        sizes = ", ".join(map(self._input_size, shape))
        return f"{self._filled(salt, [*before, 1, *after], dtype)}.expand({sizes})"

    def declare(self, given: Input) -> None:
        self.execute(f"{given.name} = {given.expression}")
        self.inputs.append(given)

    def add_member(self, name: str, line: str) -> None:
        self.execute(line)
        self.members[name] = line
