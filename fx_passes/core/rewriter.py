"""One graph being rewritten, and the guard that every removal goes through."""

from __future__ import annotations

import heapq
import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import GraphModule, Node

from unclone.fx_passes.core import builder, compat, labels, ops, origin, shapes
from unclone.fx_passes.core.alias import AliasAnalysis, Refusal
from unclone.fx_passes.core.builder import Builder, Host
from unclone.fx_passes.core.compat import pytree
from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.core.record import Decision, Record
from unclone.fx_passes.core.values import WEIGHTS_AND_BUFFERS, KnownValues, digest

LAYOUT_CHANGE = Refusal("it changes the memory layout", "use one memory format throughout")
SEEN_BY_AS_STRIDED = Refusal("`as_strided` may see where its elements lie")


def decision(node: Node, action: str, reason: str, **details: Any) -> Decision:
    source, module, original = origin.of(node)
    details.setdefault("bytes", shapes.nbytes(node))
    if origin.is_in_a_library(node):
        details.pop("hint", None)
    return Decision(
        ops.name(node), action, reason, source=source, module=module, node=original, **details
    )


@dataclass(frozen=True)
class Options:
    exact: bool = False
    # The kinds of program input whose stored value is final.
    constants: frozenset[InputKind] = WEIGHTS_AND_BUFFERS
    # The modules and functions whose decomposed nodes the backend matches by their label. A pass
    # that is not told the backend has to allow for ExecuTorch's usual ones.
    matched_by_label: labels.Sources = labels.LINEARS
    # Whether the pipeline writes out the operator of `filled_attention` before it plans.
    expands_attention: bool = False
    # Nodes of the exported program that the rules must neither rewrite nor absorb into a rewrite.
    left_alone: frozenset[str] = frozenset()
    # The rules that a backend replaces with its own, or with None turns off.
    instead: Mapping[Any, Any] = field(default_factory=dict)
    # For the rules that a backend brings. No rule here looks at it.
    backend: Any = None


class Rewriter:
    def __init__(
        self, program: ExportedProgram, module: GraphModule, record: Record, options: Options
    ) -> None:
        self.program = program
        self.module = module
        self.graph = module.graph
        # How many edits there have been.
        self.changes = 0
        self.record = record
        self.options = options
        self.edge = program.dialect == "EDGE"
        self.is_body = module is not program.graph_module
        self.aliases = AliasAnalysis(program, module)
        self.known = KnownValues(None if self.is_body else program, self.aliases, options.constants)
        self._uses_dim_order = self.edge and compat.uses_dim_order(program)

    def calls(self, *kinds: str) -> Iterator[Node]:
        """The operators in use, in order. Those that a rewrite adds meanwhile are left out."""
        for node in list(self.graph.nodes):
            is_used = node.op == "call_function" and node.users
            if is_used and (not kinds or ops.kind(node) in kinds) and not self.leaves_alone(node):
                yield node

    def leaves_alone(self, node: Node) -> bool:
        return bool(self.options.left_alone) and origin.of(node).node in self.options.left_alone

    def _would_absorb_what_is_left_alone(self, node: Node) -> bool:
        """Whether such a node goes with `node`, because nothing else reads it."""
        going = [node] if self.options.left_alone else []
        for one in going:
            operands = (n for n in one.all_input_nodes if n.op == "call_function")
            going += [n for n in operands if n not in going and set(n.users) <= set(going)]
        return any(map(self.leaves_alone, going))

    def before(self, position: Node, model: Node | None = None) -> Builder:
        store = None if self.is_body else self.constant
        host = Host(self.edge, self._uses_dim_order, self.aliases.add, store)
        return Builder(position, model, host)

    def after(self, node: Node) -> Builder:
        """Inserts as early as `node` allows."""
        anchor = node.next
        while anchor.op == "placeholder":
            anchor = anchor.next
        return self.before(anchor, anchor if anchor.op != "output" else node)

    def constant(self, tensor: torch.Tensor, model: Node) -> Node:
        # Named by content, since all methods' constants meet by name in a `.ptd` file.
        packed = tensor.clone(memory_format=torch.contiguous_format)
        return self.add_constant(f"c_form_{digest(packed)}", packed, model)

    def add_constant(self, stem: str, tensor: torch.Tensor, model: Node) -> Node:
        """A new input of the program that holds `tensor`, on behalf of `model`."""
        constant = self._add_stored(stem, tensor, model, None)
        self.known.add(constant, tensor)
        return constant

    def add_state(self, buffer: str, tensor: torch.Tensor, model: Node) -> Node:
        """A new buffer that starts as `tensor`. To update it, use `programs.write_back`."""
        return self._add_stored(f"b_{buffer}", tensor, model, buffer)

    def _add_stored(self, stem: str, tensor: torch.Tensor, model: Node, buffer: str | None) -> Node:
        # fx respells a name with other characters, and the signature would then not match it.
        stem = re.sub("[^a-z0-9]", "_", stem.lower())
        names = (f"{stem}_{number}" for number in itertools.count())
        name = next(name for name in names if name not in self._names)
        self._names.add(name)
        specs = self.program.graph_signature.input_specs
        position = next(
            (i for i, spec in enumerate(specs) if spec.kind == InputKind.USER_INPUT), len(specs)
        )
        with self.graph.inserting_before(next(itertools.islice(self.graph.nodes, position, None))):
            stored = self.graph.placeholder(name)
        stored.meta["val"] = builder.fake_of(tensor, model)
        spec = InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(name), name)
        specs.insert(
            position, InputSpec(InputKind.BUFFER, spec.arg, buffer, False) if buffer else spec
        )
        self.program.constants[buffer or name] = tensor
        origin.inherit(stored, model)
        self.aliases.add(stored, model)
        return stored

    @cached_property
    def _names(self) -> set[str]:
        return {node.name for node in self.graph.nodes} | self.program.constants.keys()

    @cached_property
    def observes_strides(self) -> bool:
        """Whether results depend on where elements lie, not just on their values."""
        return any(ops.kind(node).startswith("as_strided") for node in self.graph.nodes)

    def stays_valid(self, source: Node, since: Node) -> bool:
        """Whether `source` may be read later than `since` read it."""
        return self.aliases.writer_after(source, since) is None

    def must_stay_whole(self, node: Node) -> bool:
        return labels.label(node, self.options.matched_by_label) is not None

    def rewire(self, user: Node, old: Node, new: Node) -> None:
        user.replace_input_with(old, new)
        self.changes += 1

    def keep(self, node: Node, refusal: Refusal) -> None:
        kept = decision(
            node, "kept", refusal.reason, hint=refusal.hint, write=refusal.write, read=refusal.read
        )
        self.record.refuse(node.name, kept)

    def note(self, node: Node, action: str, reason: str, successor: Node | None = None) -> None:
        if origin.is_added(node) and action == "removed":
            self.record.forget(node.name)
            return
        stands_for = origin.of(successor).node if successor else None
        self.record.settle(node.name, decision(node, action, reason, replaced_by=stands_for))

    def replace(self, node: Node, new: Node, action: str, reason: str) -> bool:
        """Put a newly built value in `node`'s place, if it has its shape, dtype and layout."""
        if self._would_absorb_what_is_left_alone(node):
            self.erase_unused(new)
            return False
        if refusal := self._why_unfit(node, new):
            self.erase_unused(new)
            self.keep(node, refusal)
            return False
        origin.succeed(new, node)
        self.note(node, action, reason, new)
        self._redirect(node, new)
        return True

    def repair(self, node: Node, new: Node, reason: str) -> None:
        """`replace` for an Edge node whose kernel is wrong or fails, which cannot be kept."""
        if not shapes.is_standard(shapes.value(node)):
            # No copy can give this layout, and no Edge operator relies on it.
            node.meta["val"] = shapes.value(new)
        elif not shapes.same_layout(shapes.value(new), shapes.value(node)):
            new = self.clone(new, node)
        if not self.replace(node, new, "rewritten", reason):
            raise UncloneError(f"Cannot lower {origin.describe(node)}: {reason}.")

    def swap(self, node: Node, new: Node) -> None:
        """Put in another spelling of the very same computation. Nothing is recorded."""
        assert not self._why_unfit(node, new)
        origin.succeed(new, node)
        self._redirect(node, new)

    def _why_unfit(self, node: Node, new: Node) -> Refusal | None:
        old, fake = shapes.value(node), shapes.value(new)
        if old.dtype != fake.dtype or not shapes.same_sizes(old.shape, fake.shape):
            return Refusal("its rewrite might have another shape or dtype")
        if self._is_seen_by_as_strided(node) and not self.aliases.shares_storage(node, new):
            return SEEN_BY_AS_STRIDED
        # A view with gaps may become a packed tensor in the same order: later views still fit.
        order = shapes.dim_order(old)
        packs = not shapes.is_dense(old, order) and shapes.is_dense(fake, order)
        return None if packs or self.keeps_layouts(node, new) else LAYOUT_CHANGE

    def _is_seen_by_as_strided(self, node: Node) -> bool:
        """Whether `node` is a view through which `as_strided` reaches the rest of its base."""
        return not self.edge and bool(ops.aliased(node)) and self._reaches_as_strided(node)

    def _reaches_as_strided(self, node: Node) -> bool:
        return self.observes_strides and any(
            ops.kind(user).startswith("as_strided")
            for alias in self.aliases.aliases(node)
            for user in alias.users
        )

    def forward(self, node: Node, source: Node, reason: str) -> bool:
        """Let `node`'s users read `source`, which holds the same elements, if that is safe."""
        refusal = self.why_not_alias(node, source)
        if refusal or not self.keeps_layouts(node, source):
            self.keep(node, refusal or LAYOUT_CHANGE)
            return False
        self.note(node, "removed", reason, source)
        self._redirect(node, source)
        return True

    def why_not_alias(self, node: Node, source: Node) -> Refusal | None:
        if self._reaches_as_strided(node) and not self.aliases.shares_storage(node, source):
            return SEEN_BY_AS_STRIDED
        return self.aliases.why_not_share(node, source)

    def clone(self, source: Node, model: Node) -> Node:
        """A copy of `source` in `model`'s place and dim order."""
        build = self.before(model)
        if not self.edge:
            return build.laid_out_like(build(torch.ops.aten.clone.default, source), model)
        return build.clone(source, shapes.dim_order(shapes.value(model)))

    def keeps_layouts(self, node: Node, source: Node) -> bool:
        """Whether every later value keeps its layout with `source` for `node`. Updates them."""
        relaid = self._relaid(node, source)
        for user, fake in (relaid or {}).items():
            user.meta["val"] = fake
        return relaid is not None

    def _relaid(self, node: Node, source: Node) -> dict[Node, Any] | None:
        """The later fake values that change with `source` for `node`; None if a layout does.

        Strides of size-1 dimensions place no element, but operators infer their result's
        layout from them, so they are followed until they no longer show.
        """
        old, new = shapes.value(node), shapes.value(source)
        if not shapes.same_layout(old, new):
            return None
        if self._lie_alike(old, new):
            return {}
        changed: dict[Node, Any] = {node: new}
        pending = list(node.users)
        heapq.heapify(pending)
        while pending:
            user = heapq.heappop(pending)
            if user.op == "output" and self.is_body:
                return None  # torch compares the strides of a `cond`'s branches, size 1 or not.
            if user in changed or user.op == "output" or user.meta.get("val") is None:
                continue
            if ops.schema(user) is None and ops.kind(user) != "getitem":
                continue
            before = [v for v in pytree.tree_leaves(user.meta["val"]) if torch.is_tensor(v)]
            if not before or any(map(shapes.is_data_dependent, before)):
                continue
            fake = builder.evaluate(user, lambda n: changed.get(n, n.meta.get("val")))
            after = [v for v in pytree.tree_leaves(fake) if torch.is_tensor(v)]
            pairs = list(zip(before, after, strict=True))
            if not all(shapes.same_layout(a, b) for a, b in pairs):
                return None
            if not all(self._lie_alike(a, b) for a, b in pairs):
                changed[user] = fake
                for later in user.users:
                    heapq.heappush(pending, later)
        del changed[node]
        return changed

    def _lie_alike(self, one: torch.Tensor, other: torch.Tensor) -> bool:
        """Of a body's results, torch also compares where each starts in its storage."""
        starts_matter = self.is_body and not self.edge
        if starts_matter and not shapes.equal(one.storage_offset(), other.storage_offset()):
            return False
        return shapes.same_sizes(one.stride(), other.stride())

    def _redirect(self, node: Node, new: Node) -> None:
        self.changes += 1
        self.aliases.unite(node, new)
        node.replace_all_uses_with(new)
        operands = node.all_input_nodes
        self.graph.erase_node(node)
        for operand in operands:
            self.erase_unused(operand)

    def erase_unused(self, node: Node) -> None:
        """Erase `node` if nothing uses it, then what only it used."""
        pending = [node]
        while pending:
            node = pending.pop()
            unused = node.op == "call_function" and not node.users and not compat.is_erased(node)
            if not unused or node.is_impure(impure_random=False):
                continue
            if not ops.is_random(node) and not ops.written(node):
                pending += node.all_input_nodes
                self.record.forget(node.name)
                self.graph.erase_node(node)
