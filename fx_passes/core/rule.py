"""A rule is a graph rewrite together with the conditions under which it may run."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from unclone.fx_passes.core import origin
from unclone.fx_passes.core.alias import Refusal
from unclone.fx_passes.core.rewriter import Rewriter

Rewrite = Callable[[Rewriter], None]

# No program has needed more than a few. Stopping early would only leave a copy in.
_MOST_ROUNDS = 32
_INEXACT = Refusal("only bit-exact rewrites were asked for")


class Dialect(enum.Flag):
    ATEN = enum.auto()
    EDGE = enum.auto()
    ANY = ATEN | EDGE


@dataclass(frozen=True)
class Rule:
    rewrite: Rewrite
    dialect: Dialect
    # Whether results stay the same bit for bit.
    exact: bool
    # Whether it also runs inside `cond`, `map` and `scan`.
    in_bodies: bool = True
    # Whether it also runs in a graph whose `as_strided` can see where elements lie.
    beside_as_strided: bool = True
    # The operators for which the record says that `exact` kept the rule from running.
    forgoes: tuple[str, ...] = ()

    def __call__(self, rewriter: Rewriter) -> None:
        if self in rewriter.options.instead:
            if other := rewriter.options.instead[self]:
                other(rewriter)
            return
        if (Dialect.EDGE if rewriter.edge else Dialect.ATEN) not in self.dialect:
            return
        if rewriter.is_body and not self.in_bodies:
            return
        if not self.beside_as_strided and rewriter.observes_strides:
            return
        if self.exact or not rewriter.options.exact:
            self.rewrite(rewriter)
            origin.verify_if_asked(rewriter.module)
        elif self.forgoes:
            for node in rewriter.calls(*self.forgoes):
                rewriter.keep(node, _INEXACT)


def rule(dialect: Dialect, *, exact: bool, **limits: Any) -> Callable[[Rewrite], Rule]:
    return lambda rewrite: Rule(rewrite, dialect, exact, **limits)


def until_stable(rules: Sequence[Rule]) -> Rule:
    """One rule that runs these in turn, until each has had a turn that changed nothing."""

    def repeat(rewriter: Rewriter) -> None:
        idle = 0
        for one in list(rules) * _MOST_ROUNDS:
            before = rewriter.changes
            one(rewriter)
            idle = idle + 1 if rewriter.changes == before else 0
            if idle == len(rules):
                return

    return Rule(repeat, Dialect.ANY, exact=True)
