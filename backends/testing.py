"""Assertions for users' own tests. They raise AssertionError and do not import pytest."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from unclone.backends.budget import Budget
from unclone.backends.lowered import Lowered
from unclone.backends.report import Loss
from unclone.backends.runtime.runner import Runner
from unclone.backends.runtime.samples import clone_input
from unclone.backends.verify.closeness import mismatch
from unclone.fx_passes.core import quantization
from unclone.fx_passes.core.compat import pytree

__all__ = ["Call", "assert_matches_eager", "assert_within_budget"]


class Call:
    """The arguments of one call, for when some are keywords: `Call(x, mask=mask)`."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs


def assert_matches_eager(
    lowered: Lowered | Runner,
    module: Callable[..., Any],
    calls: Iterable[tuple[Any, ...] | Call],
    *,
    method: str = "forward",
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Make each call on the runtime and on `module`; compare outputs and mutated inputs.

    Each side gets its own copy of the inputs. `module` is used as it is, so its state advances.
    The lowered program starts from its initial state, unless a `Runner` is passed.
    """
    __tracebackhide__ = True
    runner = lowered if isinstance(lowered, Runner) else Runner(lowered)
    owner = getattr(module, "__self__", module)
    quantized = isinstance(owner, nn.Module) and quantization.is_used_by(owner)
    number = 0
    for number, call in enumerate(calls, start=1):
        if not isinstance(call, (tuple, Call)):
            raise TypeError(
                f"Each call is a tuple of arguments or a Call, not a {type(call).__name__}. "
                "For one argument, write (x,)."
            )
        given = (call.args, call.kwargs) if isinstance(call, Call) else (call, {})
        ours, theirs = pytree.tree_map(clone_input, given), pytree.tree_map(clone_input, given)
        with torch.no_grad():
            expected = _by_name(module(*theirs[0], **theirs[1]), *theirs)
        actual = _by_name(runner.run_unpaged(method, *ours[0], **ours[1]), *ours)
        if actual.keys() != expected.keys():
            raise AssertionError(
                f"In call {number}, only one side has {sorted(actual.keys() ^ expected.keys())}."
            )
        before = _by_name((), *given)
        consumed = {id(x) for x in runner.consumed_inputs(method, *ours[0], **ours[1])}
        for name, wanted in expected.items():
            # A donated input may end up holding anything, unless the module mutates it.
            donated = name in before and id(actual[name]) in consumed
            if donated and not mismatch(before[name], wanted, rtol=0, atol=0):
                continue
            if problem := mismatch(actual[name], wanted, rtol=rtol, atol=atol, quantized=quantized):
                raise AssertionError(f"In call {number}, {name} {problem}.")
    if number == 0:
        raise ValueError("`calls` is empty, so nothing was compared.")


def assert_within_budget(
    lowered: Lowered,
    *,
    copies: int | None = None,
    copied_bytes: int | None = None,
    arena: int | None = None,
    delegate_copied_bytes: int | None = None,
    error: float | None = None,
    loss: Loss | None = None,
) -> None:
    """Fail if a limit is exceeded, listing the copies or layers at fault with their source lines.

    `error` limits what `lower_quantized` measured, or else `loss`, a result of `measure_loss`.
    """
    __tracebackhide__ = True
    budget = Budget(copies, copied_bytes, arena, delegate_copied_bytes, error)
    if budget == Budget():
        raise ValueError(
            "Give at least one of copies, copied_bytes, arena, delegate_copied_bytes and error."
        )
    if overrun := budget.overrun(replace(lowered.report, loss=loss or lowered.report.loss)):
        raise AssertionError(overrun)


def _by_name(output: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    trees = {"output{}": output, "args{} afterwards": args, "kwargs{} afterwards": kwargs}
    return {
        label.format(pytree.keystr(path)): leaf
        for label, tree in trees.items()
        for path, leaf in pytree.tree_leaves_with_path(tree)
    }
