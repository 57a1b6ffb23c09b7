"""The symbolic result of one call or loop, for the intent and for the file alike."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

from unclone.backends.checker import moves, operators, sizes
from unclone.backends.checker.terms import Form, Operand, Terms, whole

# A result as its caller declares it: a tensor's form, or a scalar's value if there is one to give.
Declared = Form | int | None

_ARITHMETIC = {
    "executorch_prim::add.Scalar": operator.add,
    "executorch_prim::sub.Scalar": operator.sub,
    "executorch_prim::mul.Scalar": operator.mul,
}


class Evaluation(NamedTuple):
    results: list[Any]  # operands and scalars
    term: int
    only_moves: bool  # it computes nothing, so a plan is free to add it or leave it out


class Evaluator:
    """Runs the intent first, and remembers which calls it makes and what sizes they give.

    A file holds only the upper bounds of dynamic shapes. When it makes one of the intent's calls,
    its results take the sizes that they have in the intent.
    """

    def __init__(self, random_ops: Collection[str] = ()) -> None:
        self.terms = Terms()
        self.recording = False
        self.draws: Counter[int] = Counter()  # calls so far of each random operator
        self._random_ops = random_ops
        self._meant: dict[int, list[Any]] = {}
        # For a size of the intent, an earlier one that must be equal.
        self._earlier_sizes: dict[int, int] = {}

    def is_meant(self, term: int) -> bool:
        return term in self._meant

    def call(self, op: str, args: Sequence[Any], declared: Sequence[Declared]) -> Evaluation:
        op = operators.SAME_FUNCTION.get(op, op)
        name = operators.short_name(op)
        if name == "sym_size":
            return Evaluation([args[0].form.shape[args[1]]], 0, True)
        if name == "sym_numel":
            return Evaluation([sizes.product(args[0].form.shape)], 0, True)
        if op == operators.SLICE:
            # One slice has several spellings.
            args = (args[0], args[1] % len(args[0].form.shape), args[2] or 0, *args[3:])
        keys = list(map(self.terms.key, args))
        if name in operators.SHAPE_ONLY:
            keys[0] = args[0].form.shape
        term = self.terms.term(op, *keys, *map(_result_key, declared))
        if op in self._random_ops:
            self.draws[term] += 1
            term = self.terms.term("draw", term, self.draws[term])
        if op in _ARITHMETIC and all(type(arg) is int for arg in args):
            value = sizes.wrap(_ARITHMETIC[op](*args))
            return Evaluation(self._results(term, declared, value), term, True)
        unmeant = not self.recording and term not in self._meant
        results = self._results(
            term, declared, moves.resized_shape(name, args) if unmeant else None
        )
        if unmeant and op == operators.RESIZE:
            # It only sets sizes. Its elements match nothing in the intent, so none may be read.
            return Evaluation(self._results(term, declared, tuple(args[0])), term, True)
        forms = [result.form for result in results if type(result) is Operand]
        contents = moves.moved_contents(name, args, forms)
        if contents is None:
            return Evaluation(results, term, False)
        return Evaluation(list(map(Operand, contents, forms)), term, True)

    def mutated(self, outcome: Evaluation, position: int, before: Operand) -> Operand:
        """An argument after a call that writes to it besides its results."""
        return self.terms.fresh(before.form, "mutated", outcome.term, position)

    def predicate(self, value: Any) -> int:
        return self.terms.term("predicate", self.terms.key(value))

    def loop_variables(self, depth: int, forms: Sequence[Form]) -> tuple[int, list[Operand]]:
        """The counter, and the tensors that one turn hands to the next, in an arbitrary turn.

        They are named by nesting depth, which no reordering of loops changes.
        """
        variables = [self.terms.fresh(form, "turn", depth, i) for i, form in enumerate(forms)]
        return sizes.unknown("counter", depth), variables

    def loop(
        self,
        turns: int | str,
        first: Sequence[Operand],
        then: Sequence[Operand],
        forms: Sequence[Form],
    ) -> Evaluation:
        """A whole loop, from its variables' first values and their values after one more turn."""
        term = self.terms.term("loop", turns, self.terms.key((tuple(first), tuple(then))))
        return Evaluation(self._results(term, forms, None), term, False)

    def _record(self, term: int, declared: Sequence[Declared]) -> None:
        """A call that the intent makes twice may have other names for its sizes each time."""
        earlier = self._earlier_sizes
        own: list[Any] = [
            tuple(earlier.get(n, n) for n in d.shape) if type(d) is Form else d for d in declared
        ]
        for first, again in zip(self._meant.setdefault(term, own), own, strict=True):
            if isinstance(first, tuple) and isinstance(again, tuple):
                pairs = zip(again, first, strict=True)
                earlier |= {new: old for new, old in pairs if not sizes.is_known(new)}

    def _results(self, term: int, declared: Sequence[Declared], otherwise: Any) -> list[Any]:
        if self.recording:
            self._record(term, declared)
        meant = self._meant.get(term)
        results: list[Any] = []
        for index, form in enumerate(declared):
            size = otherwise if meant is None or meant[index] is None else meant[index]
            if not isinstance(form, Form):
                results.append(sizes.unknown(term, index) if size is None else size)
                continue
            if form.dynamic:
                if size is None:
                    size = tuple(sizes.unknown(term, index, dim) for dim in range(len(form.shape)))
                form = form._replace(shape=size)
            own_term = self.terms.term("result", term, index) if index else term
            results.append(Operand(whole(own_term, form.nbytes), form))
        return results


def _result_key(declared: Declared) -> Hashable:
    if isinstance(declared, Form):
        return declared.dtype, declared.bounds, declared.layout
    return None
