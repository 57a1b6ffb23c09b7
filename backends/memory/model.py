"""What the planner knows of a graph: values, and the steps that read and write them."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any

from executorch.exir.tensor import TensorSpec
from torch import Tensor
from torch.fx import GraphModule, Node

from unclone.backends.backend import Backend


class Home(enum.Enum):
    """Storage that exists before planning. Each kind limits what else may be put into it."""

    READ_ONLY = "a constant, or memory that the caller did not donate"
    CALLER = "the caller's memory"
    UNPLANNED_STATE = "state that the caller allocates"
    STATE = "state"
    MUTATED_INPUT = "a mutated input"
    BRANCH_RESULT = "a `cond` result"
    CARRY = "a loop's carried value"

    @property
    def is_planned(self) -> bool:
        return self in (Home.STATE, Home.MUTATED_INPUT, Home.BRANCH_RESULT, Home.CARRY)


@dataclass(eq=False)
class Value:
    """The contents of a tensor between two writes."""

    spec: TensorSpec
    fake: Tensor
    # What yields it in the graph. None for a result that nothing reads.
    node: Node | None
    producer: Step | None = None
    readers: list[Step] = field(default_factory=list)
    home: Home | None = None
    # The earlier contents of the same tensor, for one that is changed in place.
    previous: Value | None = None
    is_returned: bool = False
    outlives_call: bool = False
    # The model returns it as a copy, so it may lie neither on state nor on a donated input.
    stands_apart: bool = False
    # Part of it is copied by address, so it must lie in an arena.
    needs_address: bool = False
    # For state: the steps that may fail the call, and must have passed before it changes.
    changes_after: list[Step] | None = None
    nbytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.nbytes = self.spec.nbytes()

    @property
    def has_default_order(self) -> bool:
        return list(self.spec.dim_order) == sorted(self.spec.dim_order)

    def original(self) -> Value:
        value = self
        while value.previous:
            value = value.previous
        return value


@dataclass(eq=False)
class Move:
    """Bytes that a step copies unchanged. It is *elided* if source and target share an address."""

    step: Step
    source: Value
    target: Value
    size: int
    source_offset: int = 0
    target_offset: int = 0
    # Why the copy must stay, such as to keep an output apart from an input or another output.
    required: str | None = None
    # The sizes with which a view can stand for the target at run time, if there are any.
    view_sizes: list[Any] | None = None
    # For a leading part of dynamic length: the sizes to which that view is then cut down.
    cut_sizes: list[Any] | None = None
    # The slice or join kernel is wrong in this dim order, so any copy is made as a plain `clone`.
    is_by_address: bool = False


@dataclass(eq=False)
class Step:
    node: Node
    # Its place in the graph as given.
    rank: int
    reads: list[Value] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    # The operands on which the first result may lie.
    overwritable: list[Value] = field(default_factory=list)
    moves: list[Move] = field(default_factory=list)
    after: dict[Step, None] = field(default_factory=dict)
    # Its `alloc` and `getitem` nodes.
    before_nodes: list[Node] = field(default_factory=list)
    after_nodes: list[Node] = field(default_factory=list)
    bodies: list[Body] = field(default_factory=list)
    is_write_back: bool = False
    # The lowered module that it calls, and that module's backend.
    delegate: Any = None
    backend: Backend | None = None


@dataclass(eq=False)
class Body:
    """A method's graph, or that of a branch or loop."""

    module: GraphModule
    values: list[Value] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    results: list[Value | None] = field(default_factory=list)
    donated: list[Value] = field(default_factory=list)
    # The first results of a `scan`'s body are the next values of these.
    carries: list[Value] = field(default_factory=list)
    # In C++, `h = forward(x, h)` hands a result that lies in the arena to the next call, which
    # copies its inputs in one by one. `turns` gives each planned input's place in that order, and
    # `last_taker` the last input as which each result could be passed. It must survive until then.
    turns: dict[Value, int] = field(default_factory=dict)
    last_taker: dict[Value, Value] = field(default_factory=dict)
