"""Holds a rewrite to its original, in one dtype, on each size and each of the hard inputs."""

import contextlib
import importlib
import inspect
import itertools
import pkgutil
import tempfile
import zlib
from unittest import mock

import torch
from any_scheme import only_scheme
from arm_host import arm_runners
from every_form import every_form
from external_constants import write_external_constants
from torch.utils import _pytree as pytree

import unclone.backends
import unclone.fx_passes
from contract.inputs import EXTREME, NOT_FINITE, SIZES, VALUES, breach, hard_input, nudged
from unclone.backends import Runner, lower
from unclone.backends.runtime.loaded_method import CallFailed
from unclone.backends.xnnpack.winograd.choice import multiply_less
from unclone.fx_passes.core.rule import Rule
from unclone.fx_passes.stand_ins import complex_pairs, table

_FORMS = "unclone.backends.xnnpack.forms"


def rules():
    """Every rule in the package, by name."""
    packages = (unclone.fx_passes, unclone.backends)
    found = (m for p in packages for m in pkgutil.walk_packages(p.__path__, f"{p.__name__}."))
    members = (vars(importlib.import_module(module.name)).values() for module in found)
    return {r.rewrite.__name__: r for r in itertools.chain(*members) if isinstance(r, Rule)}


def registered():
    """The names of all inexact rules, forms and stand-ins."""
    inexact_or_forms = (
        name
        for name, rule in rules().items()
        if not rule.exact or rule.rewrite.__module__.startswith(_FORMS)
    )
    # One function may stand for several spellings of an operator.
    on_pairs = {function: name for name, function in reversed(complex_pairs._OURS.items())}
    stand_ins = {*table._OURS, *table._PYTORCHS, *table._LOOPING, *table._TORCHVISIONS}
    return {*inexact_or_forms, multiply_less.__name__, *stand_ins, *on_pairs.values()}


@contextlib.contextmanager
def noting_what_fires(fired):
    run_rule = Rule.__call__

    def noting_rule(rule, rewriter):
        before = rewriter.changes, len(rewriter.graph.nodes)
        run_rule(rule, rewriter)
        if before != (rewriter.changes, len(rewriter.graph.nodes)):
            fired.add(rule.rewrite.__name__)

    def noting(name, function):
        def noted(*args, **kwargs):
            fired.add(name)
            return function(*args, **kwargs)

        return noted

    def watched(entries):
        return {name: noting(name, function) for name, function in entries.items()}

    stand_ins = {op: noting(op.__name__, one) for op, one in table._stand_ins().items()}
    with (
        mock.patch.object(Rule, "__call__", noting_rule),
        mock.patch.object(table, "_stand_ins", lambda: stand_ins),
        mock.patch.dict(table._LOOPING, watched(table._LOOPING)),
        mock.patch.dict(table._TORCHVISIONS, watched(table._TORCHVISIONS)),
        mock.patch.dict(complex_pairs._OURS, watched(complex_pairs._OURS)),
    ):
        yield


class _Model(torch.nn.Module):
    """Its weights hold values of `dtype`, also where it computes in float64."""

    def __init__(self, function, example):
        super().__init__()
        self.function, self.dtype = function, example.dtype
        self.weights = torch.nn.ParameterDict()
        self(example)

    def forward(self, x):
        def weight(*shape, dtype=None, layout=torch.contiguous_format, suffix=""):
            name = "_".join(map(str, (next(numbers), *shape))) + suffix
            if name not in self.weights:
                generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
                drawn = torch.randn(shape, generator=generator) * (0.25 if dtype is None else 20)
                self.weights[name] = torch.nn.Parameter(
                    drawn.to(dtype or self.dtype, memory_format=layout), False
                )
            stored = self.weights[name]
            return stored if dtype or x.dtype == self.dtype else stored.double()

        numbers = itertools.count()
        takes_weights = len(inspect.signature(self.function).parameters) == 2
        return self.function(x, weight) if takes_weights else self.function(x)


def breaches(case, dtype, backend, fired):
    """Each way in which the file differs from eager. What rewrote it is added to `fired`."""
    sizes = [size for size in (*SIZES, case.long) if size >= case.least]
    for taken in [[size] for size in sizes] if case.is_static else [sizes]:
        example = hard_input("ordinary", _shape(case, taken[0] if case.is_static else 7), dtype)
        dim = torch.export.Dim.DYNAMIC(min=case.least, max=case.long)
        dynamic = None if case.is_static else ({case.shape.index(None): dim},)
        model = _Model(case.function, example)
        program = torch.export.export(model, (example,), dynamic_shapes=dynamic)
        scheme = contextlib.nullcontext() if case.scheme is None else only_scheme(case.scheme)
        with every_form(), scheme, noting_what_fires(fired):
            lowered = lower(program, backend=backend, allow_training=True)
        if lowered.report.faster_convolutions():
            fired.add(multiply_less.__name__)
        with _hosts(lowered) as hosts:
            for size, values in itertools.product(taken, VALUES):
                x = hard_input(values, _shape(case, size), dtype)
                if x is None or values in getattr(case, f"beyond_{backend}"):
                    continue
                if size or values == "ordinary":
                    may_fail = _may_fail(lowered, size)
                    found = _breaches_of_a_call(case, model, x, values, hosts, may_fail)
                    yield from (f"{values}, size {size}, {one}" for one in found)


@contextlib.contextmanager
def _hosts(lowered):
    with tempfile.TemporaryDirectory() as folder:
        data_path = write_external_constants(lowered, folder)
        yield [("x86", Runner(lowered)), *arm_runners(lowered, data_path=data_path)]


def _shape(case, size):
    return [size if given is None else given for given in case.shape]


def _may_fail(lowered, size):
    """XNNPACK's operators take no empty tensor."""
    return size == 0 and lowered.report.stats.delegate_calls > 0


def _breaches_of_a_call(case, model, x, values, hosts, may_fail):
    try:
        eager = pytree.tree_leaves(model(x))
    except (RuntimeError, IndexError, ValueError):
        eager = None
    else:
        exact = pytree.tree_leaves(model(x.double() if x.is_floating_point() else x))
        is_extreme = values in EXTREME and x.is_floating_point() and not case.allows
        nearby = [pytree.tree_leaves(model(nudged(x, seed))) for seed in range(3 * is_extreme)]
    may_overflow = case.adds_up and values in (*EXTREME, *NOT_FINITE)
    for host, runner in hosts:
        try:
            actual = pytree.tree_leaves(runner(x))
        except CallFailed:
            if eager is not None and not may_fail:
                yield f"on {host}: the call fails"
            continue
        if eager is None:
            yield f"on {host}: the call gives a result where eager raises"
        elif case.allows:
            if not case.allows(x, *actual):
                yield f"on {host}: PyTorch could not have drawn this"
        else:
            for at, results in enumerate(zip(actual, eager, exact, strict=True)):
                if problem := breach(*results, [one[at] for one in nearby], may_overflow):
                    yield f"on {host}: output {at} {problem}"
