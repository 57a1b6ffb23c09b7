"""Which kinds of program are generated, and how often."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass

from fuzzer.statements import (
    activations,
    attention,
    caches,
    checks,
    control_flow,
    convolutions,
    data_sizes,
    failures,
    forms,
    layouts,
    old_state,
    stand_ins,
    updates,
    values,
    weights,
)

_BASIC_STEPS = {
    values.clone: 10,
    values.disguised_clone: 8,
    values.view: 13,
    values.split: 3,
    values.join: 7,
    values.rearrange: 2,
    values.unary: 10,
    values.binary: 10,
    values.layer: 5,
    values.integer_or_bool: 3,
    values.integer_division: 2,
    updates.update_whole: 9,
    updates.update_with_cast_or_mask: 1.5,
    updates.assign_region: 9,
    updates.update_at_indices: 5,
    updates.update_functionally: 5,
    updates.read_at_indices: 3,
    updates.move_state: 4,
    updates.write_ring: 1,
}
# A theme's steps come on top of a thinned-out set of the basic ones.
THEME_STEPS = {
    "attention": {
        attention.attention: 40,
        attention.padded_batch: 5,
        activations.activated_linear: 3,
    },
    "convolution": {
        convolutions.convolution: 35,
        convolutions.image_operator: 14,
        activations.activated_linear: 4,
        weights.reuse_layer: 16,
    },
    "activation": {
        activations.activated_arithmetic: 22,
        activations.activated_linear: 22,
        weights.reuse_layer: 10,
        weights.fold_constant: 5,
        weights.swappable_products: 10,
    },
    "forms": {
        forms.gather: 16,
        forms.rearrange_image: 16,
        forms.norm: 14,
        forms.special_convolution: 20,
        forms.linear_in_parts: 8,
        forms.recur: 5,
        forms.cast: 8,
        forms.rotate: 5,
        forms.sibling_linears: 6,
        attention.padded_batch: 4,
        convolutions.convolution: 12,
        convolutions.image_operator: 8,
    },
    "winograd": {
        convolutions.dense_convolution: 50,
        convolutions.image_operator: 8,
        forms.special_convolution: 6,
        weights.reuse_layer: 10,
        old_state.read_around_update: 4,
    },
    "state": {
        old_state.read_around_update: 40,
        activations.activated_arithmetic: 3,
        checks.assertion: 14,
    },
    "failures": {
        failures.breakable_assertion: 22,
        failures.guard_on_a_size: 3,
        old_state.read_around_update: 14,
        activations.activated_linear: 4,
    },
    "cache": {caches.attend_over_cache: 8, activations.activated_linear: 12},
    "layout": {layouts.between_convolutions: 15, convolutions.image_operator: 15},
    "stand-ins": {
        stand_ins.order: 12,
        stand_ins.accumulate: 10,
        stand_ins.bags: 10,
        stand_ins.complex_numbers: 8,
        stand_ins.volume: 12,
        stand_ins.boxes: 4,
        checks.repaired_kernel: 8,
        checks.assertion: 4,
        activations.activated_linear: 8,
    },
    "data-sizes": {
        data_sizes.select: 6,
        data_sizes.rearrange: 16,
        data_sizes.compute: 12,
        data_sizes.layer: 24,
        data_sizes.along_the_size: 14,
        data_sizes.sum_up: 18,
        stand_ins.boxes: 0.5,
    },
    "experts": {
        weights.experts: 12,
        activations.activated_linear: 4,
        old_state.read_around_update: 6,
    },
    "reuse": {weights.apply_layer_twice: 10, weights.reuse_layer: 30},
}
# Each method of these themes starts with the theme's first step.
_OPENING_THEMES = ("cache", "layout", "reuse", "winograd", "data-sizes", "experts")
_BASIC_SHARE_IN_A_THEME = 0.25

_THEMES = {"attention": 18, "convolution": 24, "activation": 14, "state": 16, None: 12}
_THEMES |= {"cache": 18, "layout": 18, "reuse": 10, "stand-ins": 12, "failures": 10}
_THEMES |= {"data-sizes": 12, "experts": 6}
_QUANTIZED_BY_THEME = {"convolution": 28, "activation": 28, "layout": 70, "reuse": 200}
_QUANTIZED_BY_THEME |= {"cache": 10, "stand-ins": 14, "data-sizes": 25, None: 0}
# The reference of a quantized program is traced again, and has no guards.
_QUANTIZED_BY_THEME |= {"failures": 0}
# A quantized program costs several plain ones, and so does one with several methods.
_VARIANTS = {None: 54, "half": 13, "strides": 11, "methods": 12}
_VARIANTS_BY_THEME = {None: {None: 0}, "forms": {None: 110, "half": 90, "quantized": 120}}
_VARIANTS_BY_THEME |= {"winograd": {"quantized": 8}}


@dataclass(frozen=True)
class Recipe:
    theme: str | None
    variant: str | None
    # The function that adds a step -> its weight.
    steps: dict[Callable, float]
    control: Callable | None
    opening: Callable | None

    @property
    def is_basic(self) -> bool:
        return self.theme is None and self.variant is None


def draw_recipe(rng: random.Random, theme: str | None = None) -> Recipe:
    variant = None
    if theme or rng.random() < 0.5:
        theme = theme or weighted(rng, _THEMES)
        variants = {**_VARIANTS, "quantized": _QUANTIZED_BY_THEME.get(theme, 3)}
        variants |= _VARIANTS_BY_THEME.get(theme, {})
        variant = weighted(rng, variants)

    # Leaving out some kinds in each program makes the rest meet more often.
    steps = {step: weight for step, weight in _BASIC_STEPS.items() if rng.random() < 0.75}
    steps[values.clone] = _BASIC_STEPS[values.clone]
    if theme:
        steps = {step: weight * _BASIC_SHARE_IN_A_THEME for step, weight in steps.items()}
        steps |= THEME_STEPS[theme]
    if theme in ("activation", "stand-ins") and variant is None:
        steps[weights.torchao_weights] = 12
    if variant == "methods":
        steps[weights.fold_constant] = sum(steps.values()) / 2
        steps[old_state.read_around_update] = sum(steps.values()) / 3

    opening = next(iter(THEME_STEPS[theme])) if theme in _OPENING_THEMES else None
    controls = {None: 110 if theme else 24, control_flow.cond: 5, control_flow.loop: 1}
    controls[control_flow.open_loop] = 25 if theme == "stand-ins" else 2
    return Recipe(theme, variant, steps, None if variant else weighted(rng, controls), opening)


def weighted(rng: random.Random, shares: dict):
    return rng.choices(list(shares), list(shares.values()))[0]
