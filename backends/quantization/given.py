"""Checks the samples that a user gives for a program, and makes flat inputs of them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export import ExportedProgram

from unclone.backends.runtime.arguments import why_sizes_are_wrong
from unclone.backends.runtime.samples import clone_input, evaluate_size, size_ranges, user_inputs
from unclone.fx_passes.conditions import size_conditions
from unclone.fx_passes.core import programs
from unclone.fx_passes.core.compat import pytree
from unclone.fx_passes.core.errors import UncloneError

# Of samples without a length, which may never end.
_MOST_ITERATED = 4096


def given_rounds(methods: Mapping[str, ExportedProgram], samples: Any) -> list[dict[str, Any]]:
    """In a round, each method is called once."""
    if not isinstance(samples, Mapping) and len(methods) == 1:
        samples = {next(iter(methods)): samples}
    if not isinstance(samples, Mapping) or samples.keys() != methods.keys():
        raise UncloneError(
            "The samples must be a list of input tuples, or a dict with such a list for each of "
            f"{', '.join(methods)}."
        )
    flat = {}
    for name, calls in samples.items():
        if isinstance(calls, (Tensor, np.ndarray, str, Mapping)) or not isinstance(calls, Iterable):
            raise UncloneError(
                f"The samples are a {type(calls).__name__}. Give a list of input tuples."
            )
        if not isinstance(calls, Sized):
            calls = list(islice(calls, _MOST_ITERATED + 1))
            if len(calls) > _MOST_ITERATED:
                raise UncloneError(
                    f"The samples did not end after {_MOST_ITERATED:,}. Give a list of them."
                )
        flat[name] = [_flat(methods[name], call, number) for number, call in enumerate(calls, 1)]
    if (counts := set(map(len, flat.values()))) == {0}:
        raise UncloneError("There are no samples. Give a list of input tuples.")
    if len(counts) > 1:
        raise UncloneError("The methods have different numbers of samples. Give each as many.")
    return [dict(zip(flat, calls, strict=True)) for calls in zip(*flat.values(), strict=True)]


def given_labels(labels: Iterable[Any], count: int) -> list[Tensor]:
    found = [np.asarray(one) for one in islice(labels, count + 1)]
    if len(found) != count or any(one.dtype.kind not in "iu" for one in found):
        raise UncloneError(f"Give `labels` the number of a class for each of the {count} samples.")
    return [torch.tensor(one.tolist()) for one in found]


def _flat(program: ExportedProgram, call: Any, number: int) -> list[Any]:
    """One call's inputs, once they are known to be what the program takes."""
    inputs, wanted = _in_order(program, call, number), user_inputs(program)
    if len(inputs) != len(wanted):
        raise UncloneError(
            f"Sample {number} has {len(inputs)} inputs, but the model takes {len(wanted)}."
        )
    labels = [f"input {position} of sample {number}" for position in range(len(inputs))]
    inputs = list(map(_own_copy, inputs, wanted, labels))
    largest = {symbol: most for symbol, (_, _, most) in size_ranges(program).items()}
    for label, given, fake in zip(labels, inputs, wanted, strict=True):
        if isinstance(fake, torch.SymInt) and not isinstance(given, int):
            raise UncloneError(f"The model takes an int, but {label} is {type(given).__name__}.")
        if not isinstance(fake, Tensor):
            continue
        is_tensor = isinstance(given, Tensor)
        if not is_tensor or (given.dtype, given.dim()) != (fake.dtype, fake.dim()):
            kind = f"{given.dtype}{list(given.shape)}" if is_tensor else type(given).__name__
            raise UncloneError(
                f"The model takes {fake.dtype}{list(fake.shape)}, but {label} is {kind}."
            )
        if given.isnan().any():
            raise UncloneError(f"There is a NaN in {label}.")
        for dim, (size, limit) in enumerate(zip(given.shape, fake.shape, strict=True)):
            if isinstance(limit, int) and size != limit:
                raise UncloneError(f"Dimension {dim} of {label} is {size}, but it must be {limit}.")
            if size > (most := evaluate_size(limit, largest)):
                raise UncloneError(f"Dimension {dim} of {label} is {size}, but at most {most} fit.")
    names = [node.name for node in programs.user_inputs(program)]
    if wrong := why_sizes_are_wrong(size_conditions.of(program), inputs, names):
        raise UncloneError(f"The model does not take the sizes of sample {number}: {wrong}.")
    return inputs


def _in_order(program: ExportedProgram, call: Any, number: int) -> list[Any]:
    """The leaves of a call, with each dict's values in the order that the program has its keys."""
    known, found = list(_key_orders(program)), []

    def add(value: Any) -> None:
        for leaf in _down_to_dicts(value):
            if not isinstance(leaf, Mapping):
                found.append(leaf)
            elif leaf:
                here = [keys for position, keys in known if position == len(found)]
                if not (fitting := [keys for keys in here if set(keys) == set(leaf)]):
                    raise UncloneError(
                        f"Sample {number} has a dict with the keys {list(leaf)}, where the model "
                        f"takes {' or '.join(map(str, here)) or 'no dict'}."
                    )
                add([leaf[key] for key in fitting[0]])

    add(call)
    return found


def _key_orders(program: ExportedProgram) -> Iterator[tuple[int, list[Any]]]:
    """Each dict that a call can have: its first flat position, and its keys."""
    spec = program.call_spec.in_spec
    args, kwargs = pytree.tree_unflatten(range(spec.num_leaves), spec)
    signature = program.module_call_graph[0].signature
    names = (signature and signature.forward_arg_names) or []
    # The last arguments can be given by name, even if they were exported by position.
    by_name = [*zip(names, args, strict=False)] if len(names) >= len(args) else []
    by_name += kwargs.items()
    pending = [*_down_to_dicts(args), *(dict(by_name[at:]) for at in range(len(by_name)))]
    for value in pending:
        if isinstance(value, Mapping) and (positions := pytree.tree_leaves(value)):
            yield positions[0], list(value)
            pending += [one for one in _down_to_dicts([*value.values()]) if one not in pending]


def _down_to_dicts(value: Any) -> list[Any]:
    return list(pytree.tree_leaves(value, is_leaf=lambda one: isinstance(one, Mapping)))


def _own_copy(value: Any, fake: Any, label: str) -> Any:
    if not isinstance(value, (np.ndarray, np.generic)) or not isinstance(fake, Tensor):
        return clone_input(value)
    if value.dtype.kind not in "biufc":
        raise UncloneError(f"The model takes {fake.dtype}, but {label} is NumPy's {value.dtype}.")
    return torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))
