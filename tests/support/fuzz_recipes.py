"""Which kinds of program are generated, and how often."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass

import fuzz_activations
import fuzz_attention
import fuzz_caches
import fuzz_checks
import fuzz_control_flow
import fuzz_convolutions
import fuzz_forms
import fuzz_layouts
import fuzz_old_state
import fuzz_stand_ins
import fuzz_updates
import fuzz_values
import fuzz_weights

_BASIC_STEPS = {
    fuzz_values.clone: 10,
    fuzz_values.disguised_clone: 8,
    fuzz_values.view: 13,
    fuzz_values.split: 3,
    fuzz_values.join: 7,
    fuzz_values.rearrange: 2,
    fuzz_values.unary: 10,
    fuzz_values.binary: 10,
    fuzz_values.layer: 5,
    fuzz_values.integer_or_bool: 3,
    fuzz_values.integer_division: 2,
    fuzz_updates.update_whole: 9,
    fuzz_updates.update_with_cast_or_mask: 1.5,
    fuzz_updates.assign_region: 9,
    fuzz_updates.update_at_indices: 5,
    fuzz_updates.update_functionally: 5,
    fuzz_updates.read_at_indices: 3,
    fuzz_updates.move_state: 4,
    fuzz_updates.write_ring: 1,
}
# A theme's steps come on top of a thinned-out set of the basic ones.
THEME_STEPS = {
    "attention": {
        fuzz_attention.attention: 40,
        fuzz_attention.padded_batch: 5,
        fuzz_activations.activated_linear: 3,
    },
    "convolution": {
        fuzz_convolutions.convolution: 35,
        fuzz_convolutions.image_operator: 14,
        fuzz_activations.activated_linear: 4,
        fuzz_weights.reuse_layer: 16,
    },
    "activation": {
        fuzz_activations.activated_arithmetic: 22,
        fuzz_activations.activated_linear: 22,
        fuzz_weights.reuse_layer: 10,
        fuzz_weights.fold_constant: 5,
    },
    "forms": {
        fuzz_forms.gather: 16,
        fuzz_forms.rearrange_image: 16,
        fuzz_forms.norm: 14,
        fuzz_forms.special_convolution: 20,
        fuzz_forms.linear_in_parts: 8,
        fuzz_forms.recur: 5,
        fuzz_forms.cast: 8,
        fuzz_forms.rotate: 5,
        fuzz_forms.sibling_linears: 6,
        fuzz_attention.padded_batch: 4,
        fuzz_convolutions.convolution: 12,
        fuzz_convolutions.image_operator: 8,
    },
    "state": {
        fuzz_old_state.read_around_update: 40,
        fuzz_activations.activated_arithmetic: 3,
        fuzz_checks.assertion: 14,
    },
    "cache": {fuzz_caches.attend_over_cache: 8, fuzz_activations.activated_linear: 12},
    "layout": {fuzz_layouts.between_convolutions: 15, fuzz_convolutions.image_operator: 15},
    "stand-ins": {
        fuzz_stand_ins.order: 12,
        fuzz_stand_ins.accumulate: 10,
        fuzz_stand_ins.bags: 10,
        fuzz_stand_ins.complex_numbers: 8,
        fuzz_stand_ins.volume: 12,
        fuzz_stand_ins.boxes: 4,
        fuzz_checks.repaired_kernel: 8,
        fuzz_checks.assertion: 4,
        fuzz_activations.activated_linear: 8,
    },
    "reuse": {fuzz_weights.apply_layer_twice: 10, fuzz_weights.reuse_layer: 30},
}
# Each method of these themes starts with the theme's first step.
_OPENING_THEMES = ("cache", "layout", "reuse")
_BASIC_SHARE_IN_A_THEME = 0.25

_THEMES = {"attention": 18, "convolution": 24, "activation": 14, "state": 16, None: 12}
_THEMES |= {"cache": 18, "layout": 18, "reuse": 10, "stand-ins": 12}
_QUANTIZED_BY_THEME = {"convolution": 28, "activation": 28, "layout": 70, "reuse": 200}
_QUANTIZED_BY_THEME |= {"cache": 10, "stand-ins": 14, None: 0}
# A quantized program costs several plain ones, and so does one with several methods.
_VARIANTS = {None: 54, "half": 13, "strides": 11, "methods": 12}
_VARIANTS_BY_THEME = {None: {None: 0}, "forms": {None: 110, "half": 90, "quantized": 120}}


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
    steps[fuzz_values.clone] = _BASIC_STEPS[fuzz_values.clone]
    if theme:
        steps = {step: weight * _BASIC_SHARE_IN_A_THEME for step, weight in steps.items()}
        steps |= THEME_STEPS[theme]
    if theme in ("activation", "stand-ins") and variant is None:
        steps[fuzz_weights.torchao_weights] = 12
    if variant == "methods":
        steps[fuzz_weights.fold_constant] = sum(steps.values()) / 2
        steps[fuzz_old_state.read_around_update] = sum(steps.values()) / 3

    opening = next(iter(THEME_STEPS[theme])) if theme in _OPENING_THEMES else None
    controls = {None: 110 if theme else 24, fuzz_control_flow.cond: 5, fuzz_control_flow.loop: 1}
    controls[fuzz_control_flow.open_loop] = 25 if theme == "stand-ins" else 2
    return Recipe(theme, variant, steps, None if variant else weighted(rng, controls), opening)


def weighted(rng: random.Random, weights: dict):
    return rng.choices(list(weights), list(weights.values()))[0]
