"""Evaluate an intent symbolically. It has variables and no memory, so nothing can be clobbered."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from unclone.backends.checker import operators
from unclone.backends.checker.evaluator import Evaluator
from unclone.backends.checker.intent import (
    COND,
    LITERAL,
    LOOP,
    Intent,
    Routine,
    Statement,
    Variable,
    require_form,
)
from unclone.backends.checker.terms import Form, Operand


class Meaning(NamedTuple):
    outputs: list[Any]
    placeholders: list[Any]  # the value of each when the call returns


def evaluate(intent: Intent, placeholders: Sequence[Any], evaluator: Evaluator) -> Meaning:
    evaluator.recording = True
    run = _Run(evaluator)
    outputs = run.body(intent.body, placeholders)
    # All are computed before any is assigned, since write-backs are simultaneous.
    run.variables.update(
        {old.index: run.copy(run.get(old).form, run.get(new)) for old, new in intent.write_backs}
    )
    for position, variable in intent.returned_inputs.items():
        outputs[position] = run.get(variable)
    evaluator.recording = False
    evaluator.draws.clear()
    return Meaning(outputs, list(run.get(intent.body.inputs)))


class _Run:
    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator = evaluator
        self.variables: dict[int, Any] = {}
        self.depth = 0

    def get(self, argument: Any) -> Any:
        kind = type(argument)
        if kind is Variable:
            return self.variables[argument.index]
        return tuple(map(self.get, argument)) if kind is tuple else argument

    def assign(self, variables: Sequence[Variable], values: Sequence[Any]) -> None:
        for variable, value in zip(variables, values, strict=True):
            self.variables[variable.index] = value

    def copy(self, form: Form, source: Operand) -> Operand:
        args = (Operand((), form), source, False)
        return self.evaluator.call(operators.COPY, args, (form,)).results[0]

    def body(self, body: Routine, inputs: Sequence[Any]) -> list[Any]:
        self.assign(body.inputs, inputs)
        for step in body.steps:
            self.assign(step.results, self._step(step, self.get(step.args)))
        return list(self.get(body.outputs))

    def _step(self, step: Statement, args: tuple[Any, ...]) -> list[Any]:
        evaluator = self.evaluator
        if step.op == COND:
            predicate = evaluator.predicate(args[0])
            sides = [self.body(body, args[1]) for body in step.bodies]
            return [evaluator.terms.either(predicate, *pair) for pair in zip(*sides, strict=True)]
        if step.op == LOOP:
            return self._loop(step, *args)
        if step.op == LITERAL:
            return [Operand(evaluator.terms.literal(args[0]), require_form(step.declared[0]))]
        # An in-place operator declares nothing: its result has the form of its first argument.
        outcome = evaluator.call(step.op, args, step.declared or (args[0].form,))
        for position in step.mutates:
            if type(variable := step.args[position]) is Variable:
                self.variables[variable.index] = evaluator.mutated(
                    outcome, position, args[position]
                )
        return outcome.results

    def _loop(
        self,
        step: Statement,
        first: Sequence[Operand],
        sequences: Sequence[Operand],
        rest: Sequence[Any],
    ) -> list[Any]:
        """One arbitrary turn, made of the same calls as the loop that the emitter writes."""
        evaluator, body, count = self.evaluator, step.bodies[0], len(first)
        forms = list(map(require_form, step.declared))
        first = list(map(self.copy, forms, first))
        stacks = [form._replace(shape=form.bounds, dynamic=False) for form in forms[count:]]
        counter, variables = evaluator.loop_variables(self.depth, forms[:count] + stacks)
        items = [
            evaluator.call(operators.SELECT, (sequence, 0, counter), (declared,)).results[0]
            for sequence, declared in zip(sequences, body.declared[count:], strict=False)
        ]
        self.depth += 1
        outputs = self.body(body, [*variables[:count], *items, *rest])
        self.depth -= 1
        then = list(map(self.copy, forms, outputs[:count]))
        for stack, row in zip(variables[count:], outputs[count:], strict=True):
            then += evaluator.call(
                operators.STACK_INTO, (stack, row, counter), (stack.form,)
            ).results
        clock = sequences[0].form
        turns = (
            operators.UNTIL_DONE if clock.bounds == operators.OPEN_LOOP_CLOCK else clock.shape[0]
        )
        return evaluator.loop(turns, first, then, forms).results
