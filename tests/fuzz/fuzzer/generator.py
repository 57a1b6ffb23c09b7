"""Generates small programs that mix copies, views, updates, state, layers and control flow."""

from __future__ import annotations

import contextlib
import random
import re
from dataclasses import replace

from hypothesis import strategies as st

from fuzzer.program import SIZES, Method, Output, Program
from fuzzer.recipes import Recipe, draw_recipe, weighted
from fuzzer.scope import Scope, Size, Unfit, Value
from fuzzer.statements import control_flow, failures

# isort: split
import torch

_METHOD_NAMES = ("forward", "second", "third")
_ATTEMPTS = 200
_DYNAMIC_SHARE = {"cache": 0.45, "layout": 0.45, "forms": 0.4, "winograd": 0.45}


def programs() -> st.SearchStrategy[Program]:
    # Hypothesis's own choices yield runs of near-duplicates, and each costs a whole lowering.
    return st.randoms(use_true_random=True).map(generate)


def generate(rng: random.Random, theme: str | None = None) -> Program:
    """Without a `theme`, one is drawn. Programs of "forms" and "winograd" get those at any size."""
    while True:
        # Rarely, the very first input is too large, or a program lacks what its theme is about.
        with contextlib.suppress(Unfit):
            return _draw(rng, theme)


def _draw(rng: random.Random, theme: str | None) -> Program:
    recipe = draw_recipe(rng, theme)
    is_dynamic = rng.random() < _DYNAMIC_SHARE.get(recipe.theme, 0.25)
    scope = Scope(
        rng,
        channels_last=rng.random() < (0.4 if recipe.theme in ("convolution", "state") else 0.15),
        float_dtype=torch.float16 if recipe.variant == "half" else torch.float32,
        odd_strides=recipe.variant == "strides",
        zero_state=not recipe.is_basic and rng.random() < 0.35,
        sizes=_sizes(rng, recipe),
        is_dynamic=is_dynamic,
    )
    has_images = recipe.theme in ("convolution", "forms", "layout", "winograd")
    has_images |= recipe.theme in ("stand-ins", "data-sizes") and scope.chance(0.5)
    shape = _image_shape(scope) if has_images else _main_shape(scope)
    count = scope.one_of(2, 2, 2, 3) if recipe.variant == "methods" else 1
    methods = [_method(scope, recipe, name, shape) for name in _METHOD_NAMES[:count]]
    if recipe.theme == "failures" and failures.FEATURE not in scope.features:
        raise Unfit
    donates = scope.chance(0.45 if recipe.is_basic else 0.3)
    return Program(
        inputs=tuple(scope.inputs),
        members=scope.members,
        methods=tuple(methods),
        sizes=scope.sizes,
        donated=tuple(
            given.name
            for given in scope.inputs
            # A donated tensor must be dense, since it cannot be copied.
            if donates and not given.has_odd_strides
            if scope.chance(0.7 if given.name.startswith("x") else 0.1)
        ),
        donates_by_position=scope.chance(0.3),
        options=_options(scope, recipe),
        quantization=_quantization(scope) if recipe.variant == "quantized" else None,
        is_half=recipe.variant == "half",
        arena=scope.one_of("garbage", "garbage", "garbage", "in_memory", "default"),
        statement_features=frozenset(scope.features),
    )


def _sizes(rng: random.Random, recipe: Recipe) -> tuple[int, ...]:
    """Users export a short example with a large maximum, and tracing can lose that maximum."""
    if recipe.theme == "cache":
        return 5, 1, rng.choice((9, 66, 100)), rng.choice((1, 2, 8))
    if rng.random() < 0.35:
        return SIZES
    most = rng.choice((17, 33, 64, 128))
    return rng.choice((4, 5, 7)), rng.choice((2, 3)), most, rng.randrange(8, most)


def with_tiling(program: Program, rng: random.Random) -> Program:
    """Mostly on the portable kernels, since a delegate is not cut."""
    backend = "portable" if rng.random() < 0.85 else program.options["backend"]
    if program.options.get("qlinear") == "8da8w":
        backend = "xnnpack"
    options = {**program.options, "backend": backend, "tiling_seed": rng.randrange(1000)}
    options.pop("processor", None)
    return replace(program, options=options)


def _method(scope: Scope, recipe: Recipe, name: str, shape: list[Size]) -> Method:
    scope.start_method(keeps_state=scope.chance(0.7))
    has_state = bool(scope.variables)
    # A later method may work on the state alone, as one that resets it does.
    if not has_state or scope.chance(0.8):
        scope.new_input(shape, scope.float_dtype)
    static = [size if isinstance(size, int) else 4 for size in shape]
    if recipe.theme in ("state", "failures") or recipe.variant == "methods":
        if not has_state:
            scope.new_buffer(static, scope.float_dtype)
    elif not has_state and (recipe.theme is None or scope.chance(0.4)):
        for _ in range(scope.one_of(0, 1, 1, 2)):
            dtypes = [*[scope.float_dtype] * 8, torch.int64, torch.int32, torch.bool]
            scope.new_buffer(static, scope.one_of(*dtypes))

    # Each is compiled on its own, at the cost of several plain programs.
    controls_left = scope.one_of(1, 2, 2) if recipe.control else 0

    def fill(target: Scope, count: int) -> None:
        nonlocal controls_left
        wanted = len(target.statements) + count
        for _ in range(_ATTEMPTS):
            if len(target.statements) >= wanted:
                break
            with contextlib.suppress(Unfit):
                if controls_left and target.chance(0.2 if target.depth else 0.35):
                    controls_left -= 1
                    (control_flow.cond if target.depth else recipe.control)(target, fill)
                else:
                    weighted(scope.rng, recipe.steps)(target)

    if recipe.opening:
        with contextlib.suppress(Unfit):
            recipe.opening(scope)
    fill(scope, scope.rng.randint(*_length(recipe)))
    return Method(name, tuple(scope.statements), tuple(_outputs(scope, recipe)))


def _length(recipe: Recipe) -> tuple[int, int]:
    """The bounds of a method's number of statements. Its last step may add a few more."""
    if recipe.theme == "data-sizes":
        return 2, 5
    if recipe.opening:
        return 0, 2
    if recipe.variant == "methods" or recipe.theme == "attention":
        return 2, 4
    return (3, 7) if recipe.control or recipe.theme else (3, 12)


def _image_shape(scope: Scope) -> list[Size]:
    spatial = 2 if scope.channels_last else scope.one_of(1, 2, 2)
    shape: list[Size] = [scope.one_of(1, 1, 2), scope.one_of(1, 2, 3, 4, 4, 6)]
    shape += [scope.one_of(1, 3, 4, 5, 6, 7, 8) for _ in range(spatial)]
    if scope.is_dynamic:
        shape[scope.one_of(0, 0, -1)] = scope.sizes
        if scope.chance(0.35):
            shape[2] = scope.other_sizes
    return shape


def _main_shape(scope: Scope) -> list[Size]:
    rank = 4 if scope.channels_last else scope.one_of(1, 2, 2, 2, 2, 3, 3, 4)
    shape: list[Size] = [scope.one_of(1, 2, 2, 3, 4, 4, 6 if rank < 4 else 2) for _ in range(rank)]
    # Only parts that start at a multiple of 16 bytes can be placed inside their base.
    shape[-1] = scope.one_of(4, 4, 8) if scope.chance(0.75) else scope.one_of(1, 2, 3, 5, 6)
    if scope.is_dynamic:
        shape[scope.one_of(0, 0, scope.rng.randrange(rank))] = scope.sizes
    return shape


def _outputs(scope: Scope, recipe: Recipe) -> list[Output]:
    """The variables that nothing else reads, most of the state, and a few others."""
    body = "\n".join(scope.statements)

    def mentions(value: Value) -> int:
        return len(re.findall(rf"\b{re.escape(value.text)}\b", body))

    def is_clone(value: Value) -> bool:
        # A clone that was written to since is a new result, and may reuse a donation.
        copied = any(value.storage == clone.storage for clone in scope.clones)
        return copied and value.tensors[0]._version == 0

    made = [v for v in scope.variables if v.text.startswith("v")]
    chosen = [v for v in made if mentions(v) == 1 and scope.chance(0.9)]
    written = [v for v in scope.variables if v.tensors[0]._version and v not in chosen]
    chosen += [v for v in written if scope.chance(0.2 if v.text.startswith("x") else 0.6)]
    # Returning a value from the middle of a chain keeps a backend from fusing the chain.
    others = scope.one_of(0, 0, 0, 0, 1) if recipe.theme else scope.one_of(0, 0, 1, 2)
    chosen += [scope.pick() for _ in range(others or not chosen)]
    if scope.chance(0.15):
        chosen.append(scope.one_of(*chosen))
    scope.rng.shuffle(chosen)

    outputs = [Output(str(one)) for one in scope.selections if mentions(one.value) == 1]
    for value in chosen:
        if scope.chance(0.15):
            outputs.append(Output(f"{value}.clone()", is_clone=True))
        elif scope.chance(0.55 if value in written else 0.25):
            # A value that is read and not returned can die, and so give up its memory.
            outputs.append(Output(scope.one_of(f"{value} * 0.5", f"{value}.float().sin()")))
        else:
            outputs.append(Output(value.text, is_clone(value)))
    return outputs


def _quantization(scope: Scope) -> dict[str, bool]:
    return {"is_dynamic": scope.chance(0.4), "is_per_channel": scope.chance(0.6)}


def _options(scope: Scope, recipe: Recipe) -> dict[str, object]:
    delegates = recipe.variant == "quantized" or scope.chance(0.8 if recipe.theme else 0.6)
    delegates |= recipe.theme in ("layout", "reuse")
    options: dict[str, object] = {"backend": "xnnpack" if delegates else "portable"}
    if recipe.theme == "forms":
        options |= {"backend": "xnnpack", "all_forms": True}
    if recipe.theme == "winograd":
        options |= {"backend": "xnnpack", "scheme_seed": scope.rng.randrange(1000)}
        options |= {"processor": scope.one_of("arm", "arm", "x86"), "all_forms": scope.chance(0.3)}
    is_external = scope.chance(0.4 if recipe.variant == "methods" else 0.05)
    # The command, which alone makes swappable weights, has no other `.ptd` file.
    is_external &= "swappable weights" not in scope.features
    # Zero points are folded at export time, so `lower` refuses them in a separate file.
    if is_external and not any("ASYMMETRIC" in line for line in scope.members.values()):
        options["external_constants"] = True
    if scope.chance(0.15):
        options["exact"] = True
    if scope.chance(0.15):
        options["alloc_graph_input"] = False
    # Without dim orders, ExecuTorch has no way to describe a tensor in another order.
    if not scope.channels_last and not scope.odd_strides and scope.chance(0.15):
        options["skip_dim_order"] = True
    has_linears = any(
        re.search(r"nn\.(Linear|Parameter|LSTM|GRU|RNN)", line) for line in scope.members.values()
    )
    is_float = recipe.variant != "quantized" and "torchao weights" not in scope.features
    if has_linears and is_float and not recipe.is_basic and scope.chance(0.3):
        is_delegated = options["backend"] == "xnnpack" and scope.chance(0.8)
        options["qlinear"] = "8da8w" if is_delegated else "8w"
    if scope.caches and scope.caches[0].may_roll:
        options["rolling_cache"] = True
    if scope.caches and recipe.variant != "quantized" and scope.chance(0.5):
        options["cache_dtype"] = scope.one_of("int8", "int8", "float16")
    has_state = any("register_buffer" in line for line in scope.members.values())
    if scope.zero_state and has_state and scope.chance(0.7 if scope.caches else 0.25):
        options["caller_cache"] = True
    has_layers = any(re.search(r"nn\.(Linear|Conv)", line) for line in scope.members.values())
    can_be_static = is_float and recipe.theme and recipe.variant != "half" and delegates
    if has_layers and can_be_static and "qlinear" not in options and scope.chance(0.25):
        # How many of the costliest activations leave int8.
        options["static_int8"] = scope.one_of(0, 0, 1, 2)
    return options
