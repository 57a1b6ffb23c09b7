"""Leaves room in a model for any one LoRA adapter, which the app loads from a `.ptd` file.

The model is in the `.pte` once, with a *slot* of two matrices beside each adapted layer. An adapter
with a lower rank, or with fewer layers, fills the rest with zeros.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from unclone.backends import pte
from unclone.fx_passes.copies.swappable_products import value_of
from unclone.fx_passes.core import compat, programs
from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.huggingface import adapters

SLOTS_METHOD, FORMAT = "get_adapter_slots", 1
# These say which layers an adapter has, how it is scaled, or what mattered only in training.
_HARMLESS = """task_type peft_type auto_mapping peft_version base_model_name_or_path revision
    inference_mode r target_modules exclude_modules lora_alpha lora_dropout fan_in_fan_out
    use_rslora modules_to_save layers_to_transform layers_pattern rank_pattern alpha_pattern
    eva_config runtime_config init_lora_weights""".split()
# After any other start, the base's weights are no longer the same.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


class Lora(NamedTuple):
    """A layer's result grows by `x @ down @ up`."""

    down: Tensor
    up: Tensor


def read(name: str) -> dict[str, Lora]:
    """By the names of the layers."""
    config, weights = adapters.read(name)
    from peft import LoraConfig
    from peft.utils.other import get_pattern_key

    def unfit(what: str) -> UncloneError:
        return UncloneError(
            f"The adapter {name} {what}, and only plain LoRA can be switched. "
            f"Merge it, with hf:{name}"
        )

    if type(config) is not LoraConfig:
        raise unfit(f"is {config.peft_type.value}")
    own = (one.name for one in fields(config) if one.name not in _HARMLESS)
    if changed := [key for key in own if getattr(config, key) != getattr(LoraConfig(), key)]:
        raise unfit(f"sets {changed[0]}")
    if config.init_lora_weights not in _PLAIN_STARTS:
        raise unfit(f"changes its base, as {config.init_lora_weights} does")
    alphas = config.alpha_pattern or {}
    left, found = {key.removeprefix(adapters.PREFIX): one for key, one in weights.items()}, {}
    for layer in [key.removesuffix(".lora_A.weight") for key in left]:
        down, up = (left.get(f"{layer}.lora_{side}.weight") for side in "AB")
        if down is not None and up is not None and down.dim() == 2 and len(down) == up.shape[1]:
            alpha = alphas.get(get_pattern_key([*alphas], layer), config.lora_alpha)
            scale = alpha / (math.sqrt(len(down)) if config.use_rslora else len(down))
            found[layer] = Lora(down.float().T, up.float().T * scale)
            del left[f"{layer}.lora_A.weight"], left[f"{layer}.lora_B.weight"]
    if left or not found:
        raise unfit(f"has the weight {min(left)}" if left else "has no weights")
    return found


def _name(layer: str, part: str) -> str:
    """That of a buffer, and so the end of its key in the `.ptd` file."""
    return f"lora{FORMAT}__{layer.replace('.', '__')}__{part}__{programs.SWAPPABLE}"


def _add_lora(layer: nn.Module, inputs: tuple[Tensor, ...], result: Tensor) -> Tensor:
    down, up = (one for name, one in layer.named_buffers() if name.endswith(programs.SWAPPABLE))
    # Only a batched product takes a weight that XNNPACK has not packed while loading.
    rows = inputs[0].reshape(1, -1, down.shape[1])
    return result + rows.bmm(down).bmm(up).view(result.shape)


class Slots(NamedTuple):
    # For each layer, the numbers of its inputs, of its rank and of its outputs.
    sizes: dict[str, tuple[int, int, int]]
    dtype: torch.dtype

    @staticmethod
    def for_all(model: Any, names: Iterable[str]) -> Slots:
        """Just large enough for each of these adapters."""
        layers = dict(model.named_modules())
        sizes: dict[str, Any] = {}
        for name in names:
            for layer, lora in read(name).items():
                kind = type(layers.get(layer)).__name__
                if kind not in ("Linear", "Conv1D"):
                    raise UncloneError(
                        f"The adapter {name} is for {layer}, which is no linear layer of this "
                        "model. Check the base, and --task."
                    )
                outputs, inputs = layers[layer].weight.shape[:: 1 if kind == "Linear" else -1]
                sizes[layer] = max(sizes.get(layer, ()), (inputs, len(lora.up), outputs))
        return Slots(sizes, model.dtype)

    @staticmethod
    def of(program: pte.Program) -> Slots:
        if (method := program.methods.get(SLOTS_METHOD)) is None:
            raise UncloneError("The file has no room for an adapter. Lower it with --adapter.")
        found = json.loads(str(method.values[method.outputs[0]]))
        if found["format"] != FORMAT:
            raise UncloneError(
                f"The file's adapters have format {found['format']}. Upgrade unclone."
            )
        return Slots(found["layers"], getattr(torch, found["dtype"]))

    def to_json(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return json.dumps({"format": FORMAT, "dtype": dtype, "layers": self.sizes})

    def filled(self, name: str | None) -> dict[str, Lora]:
        """With this adapter, or with none."""
        given, slots = read(name) if name else {}, {}
        for layer, (inputs, rank, outputs) in self.sizes.items():
            shapes = (1, inputs, rank), (1, rank, outputs)
            slots[layer] = Lora(*(torch.zeros(shape, dtype=self.dtype) for shape in shapes))
        for layer, (down, up) in given.items():
            inputs, rank, outputs = self.sizes.get(layer, (len(down), 0, up.shape[1]))
            if (len(down), up.shape[1]) != (inputs, outputs):
                raise UncloneError(
                    f"The adapter {name} is for another base: {layer} has other sizes."
                )
            if len(up) > rank:
                raise UncloneError(
                    f"The adapter {name} has rank {len(up)} at {layer}, and the file has room for "
                    f"{rank}. Lower the base again, with this as an --adapter too."
                )
            slots[layer].down[0, :, : len(up)], slots[layer].up[0, : len(up)] = down, up
            if not all(part.isfinite().all() for part in slots[layer]):
                raise UncloneError(
                    f"The adapter {name} has NaN or infinity at {layer}, in {self.dtype}."
                )
        return slots

    def add_to(self, model: nn.Module, name: str) -> None:
        for path, lora in self.filled(name).items():
            layer = model.get_submodule(path)
            for part, matrix in lora._asdict().items():
                layer.register_buffer(_name(path, part), matrix)
            layer.register_forward_hook(_add_lora)


def data_file(program: pte.Program, name: str | None) -> bytes:
    """The `.ptd` file that gives this program an adapter."""
    slots: Mapping[str, Lora] = Slots.of(program).filled(name)
    matrices = {
        _name(layer, part): one
        for layer, lora in slots.items()
        for part, one in lora._asdict().items()
    }
    values = (value for method in program.methods.values() for value in method.values)
    keys = {str(one.name) for one in values if isinstance(one, pte.Tensor) and one.external}
    return compat.data_file({key: value_of(key, matrices) for key in sorted(keys)})
