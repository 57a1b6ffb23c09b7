"""All that lowering and planning may ask of a backend. Each backend is one value of this class."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from executorch.exir import EdgeCompileConfig, EdgeProgramManager
from torch.export import ExportedProgram
from torch.fx import Node

from unclone.backends import registry
from unclone.fx_passes.core import compat, ops, shapes
from unclone.fx_passes.core.alias import Refusal
from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.core.record import Record
from unclone.fx_passes.core.rewriter import Options
from unclone.fx_passes.core.rule import Rule
from unclone.fx_passes.passes import RemoveCopies, run_rules

# No delegate reads further than this past the end of an input.
MOST_OVER_READ = 64
# A copy inside a delegate: its node, its bytes, and the reason if the backend itself adds it.
InnerCopy = tuple[Node, int, Refusal | None]


class When(enum.Enum):
    ATEN = "after our own rules, before caches are stored in pages"
    EDGE = "after copies have been removed"
    PARTITIONED = "on what no delegate has taken"


def _copies_as_written(delegate: Any) -> Iterable[InnerCopy]:
    copies = filter(ops.is_copy, delegate.original_module.graph.nodes)
    return [(n, shapes.nbytes(n), None) for n in copies if ops.kind(n) not in ops.RESHAPES]


@dataclass(frozen=True, eq=False)
class Backend:
    """The defaults suit a backend of which nothing is known."""

    # As `--backend` and the report spell it, and as a sentence does.
    name: str
    title: str
    # The id of its delegate in a file.
    delegate: str | None = None
    # Whether the Python runtime has its delegate or its kernels.
    runs_here: bool = False
    # The settings that it refuses, as `name` or `name value`, each with the reason.
    refuses: Mapping[str, str] = field(default_factory=dict)

    # Partitioning. `stock_partitioner` is what a user of ExecuTorch alone would give.
    partitioner: Callable[[], Any] | None = None
    stock_partitioner: Callable[[], Any] | None = None
    # Ours with the settings of a stock partitioner, for a recipe.
    adopt: Callable[[Any], Any] = lambda partitioner: partitioner
    # One that gives the same delegates sooner, and what the program needs afterwards.
    hasten: Callable[[Any], Any] = lambda partitioner: partitioner
    after_haste: Callable[[ExportedProgram], None] = lambda program: None
    # The operators that a partitioner of its own keeps from being decomposed.
    kept_whole: Callable[[Any, ExportedProgram], Sequence[Any]] = lambda partitioner, program: (
        partitioner.ops_to_not_decompose(program)[0]
    )
    # For a backend that brings kernels and no delegate: its pass on Edge, and what that needs.
    edge_pass: Callable[[ExportedProgram], ExportedProgram] | None = None
    edge_config: EdgeCompileConfig | None = None

    # Rewriting. Its rules find this value in `Options.backend`.
    rules: Mapping[When, Sequence[Rule]] = field(default_factory=dict)
    # Those of our general rules that it replaces, or with None turns off.
    instead: Mapping[Rule, Rule | None] = field(default_factory=dict)
    costs: Any = None
    # What takes their place for a family of processors other than the default.
    costs_elsewhere: Mapping[str, Any] = field(default_factory=dict)
    # Whether our rules know what it takes. If not, its partitioner is asked first, on a copy, and
    # no loops of ours are written for it.
    is_known: bool = False
    # Faster operators than `matmul` and `to`, for attention over a cache.
    attention_operators: Callable[[], tuple[Any, Any]] | None = None
    # Given a linear layer's delegate, gives one for each of a mixture's experts.
    with_other_weights: Callable[..., list[Any]] | None = None

    # Finished delegates. Each is opened once, seen by every pass, and then closed.
    open_delegate: Callable[[Any, Backend, Owner], Any] | None = None
    delegate_passes: Sequence[Callable[[Sequence[Any]], None]] = ()
    copies_in: Callable[[Any], Iterable[InnerCopy]] = _copies_as_written

    # Planning. Given a blob: may the tensor at some positions of a call lie on that at others?
    may_overwrite: Callable[[bytes, Collection[int], Collection[int]], bool] = lambda *_: False
    over_read: int = 0
    # Whether it reads and writes every tensor as contiguous, whatever its dim order says.
    has_contiguous_ends: bool = False
    # Whether a delegate may keep state that starts at zero to itself.
    holds_zero_state: bool = False

    # For one method. `using` sets the first two, and `tailor` may then change any field.
    partitioners: Sequence[Any] = ()
    keep_portable: frozenset[str] = frozenset()
    # The nodes that an earlier backend takes, which its rules must leave alone as well.
    taken_by_others: frozenset[str] = frozenset()
    tailor: Callable[[Backend], Backend] | None = None
    # Why its own rewrites are off with these partitioners.
    obstacle: str | None = None

    def using(self, partitioners: Sequence[Any], keep_portable: Collection[str] = ()) -> Backend:
        if self.tailor is None:
            return replace(self, partitioners=partitioners)
        return self.tailor(
            replace(self, partitioners=partitioners, keep_portable=frozenset(keep_portable))
        )

    def tuned_for(self, processor: str) -> Backend:
        return replace(self, costs=self.costs_elsewhere.get(processor, self.costs))

    def require_suitable(self, settings: Mapping[str, object]) -> None:
        for name, value in settings.items():
            for setting in (f"{name} {value}", name):
                if value and setting in self.refuses:
                    flag = f"--{setting.replace('_', '-')}"
                    raise UncloneError(
                        f"{flag} (`{name}` in Python) does not suit {self.title}: "
                        f"{self.refuses[setting]}"
                    )

    def rewrite(
        self, when: When, program: ExportedProgram, record: Record, options: Options
    ) -> None:
        if rules := self.rules.get(when):
            left_alone = self.keep_portable | self.taken_by_others
            run_rules(program, rules, record, replace(options, left_alone=left_alone, backend=self))


def rewrite_edge(
    program: ExportedProgram, backends: Iterable[Backend], record: Record, options: Options
) -> None:
    """Ready an Edge program for partitioning: a method, a body, or a block of attention."""
    run_rules(program, RemoveCopies.rules, record, options)
    for backend in backends:
        backend.rewrite(When.EDGE, program, record, options)


@dataclass(frozen=True)
class Owner:
    """The method that a finished delegate belongs to."""

    backends: Sequence[Backend]
    record: Record = field(default_factory=Record)
    exact: bool = False
    is_stepwise: bool = False
    # The bytes that faster forms may add to the whole file. None leaves that to the backend.
    weight_growth: int | None = None


def edit_delegates(edge: EdgeProgramManager, owners: Mapping[str, Owner]) -> None:
    """A pass sees the delegates of all methods together, since they may share weights."""
    opened: dict[Any, tuple[Backend, Any]] = {}
    for method, owner in owners.items():
        for module in edge.exported_program(method).graph_module.modules():
            delegate_id = getattr(module, "backend_id", None)
            if not delegate_id or module in opened:
                continue
            own = (one for one in owner.backends if one.delegate == delegate_id)
            backend = next(own, registry.of_delegate(delegate_id))
            if backend.open_delegate:
                opened[module] = backend, backend.open_delegate(module, backend, owner)
    for delegate_id in dict.fromkeys(module.backend_id for module in opened):
        for one in registry.of_delegate(delegate_id).delegate_passes:
            one([data for backend, data in opened.values() if one in backend.delegate_passes])
    if [data for _, data in opened.values() if data.close()]:
        compat.collect_named_data_again(edge)
