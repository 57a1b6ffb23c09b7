"""The architectures that go wrong over a cache of fixed size, and what is done about each."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from unclone.scripts.huggingface.pretrained import sharing_weights
from unclone.scripts.huggingface.refusals import Unsupported


class _NeoAttention(nn.Module):
    """GPT-Neo's own picks the rows of its mask by the number of keys, and not by position."""

    def __init__(self, own: Any) -> None:
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = own.q_proj, own.k_proj, own.v_proj
        self.out_proj, self._heads, self._layer = own.out_proj, own.num_heads, own.layer_id
        self._window = own.config.window_size if own.attention_type == "local" else None

    def forward(self, hidden_states: Tensor, layer_past: Any, **_: Any) -> tuple[Tensor, None]:
        query, keys, values = (
            project(hidden_states).unflatten(-1, (self._heads, -1)).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        positions = torch.arange(query.shape[2])[:, None] + layer_past.get_seq_length(self._layer)
        keys, values = layer_past.update(keys, values, self._layer)
        slots = torch.arange(keys.shape[2])
        is_open = slots <= positions
        if self._window:
            is_open = is_open & (slots > positions - self._window)
        # Its scores are not scaled, and would overflow float16.
        result = nn.functional.scaled_dot_product_attention(
            query.float(), keys.float(), values.float(), is_open[None, None], scale=1.0
        )
        return self.out_proj(result.to(query.dtype).transpose(1, 2).flatten(2)), None


_REPLACEMENTS = {"GPTNeoSelfAttention": _NeoAttention}
# Without them, Bamba counts from 0 in every call, and OPT counts in a way that cannot be lowered.
_NEED_POSITIONS = ("bamba", "opt")
_BEYOND_REPAIR = {
    "fsmt": "has no mask when it uses a cache, and would see the empty slots",
    "led": "has no mask for a single token, which would then see the cache's empty slots",
    "recurrent_gemma": "keeps its state in its layers, and not in the cache",
    "xlm": "needs the whole text in every call",
}


def missing_arguments(model: Any, positions: Tensor) -> dict[str, Tensor]:
    """Other models must work positions out themselves: RoBERTa's, for one, start at 2."""
    needs_positions = model.config.model_type in _NEED_POSITIONS
    return {"position_ids": positions[None]} if needs_positions else {}


def rope_switch(config: Any) -> int | None:
    """Past this many tokens, LongRoPE rotates all keys another way, also those in the cache."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    # Each type of layer may have its own.
    ropes = [one for one in (rope, *rope.values()) if isinstance(one, dict)]
    long = [one for one in ropes if one.get("rope_type") == "longrope"]
    return min((one["original_max_position_embeddings"] for one in long), default=None)


def require_one_rope(config: Any, slots: int) -> None:
    if (switch := rope_switch(config)) and slots > switch:
        reason = (
            f"uses LongRoPE, so past {switch:,} tokens transformers computes the whole text again, "
            "which a file's cache cannot do"
        )
        raise Unsupported(config, reason, f"Give --max_seq_len {switch} or less.")


def for_a_fixed_cache(model: Any) -> Any:
    """`model` itself, or a copy with some layers replaced that shares its weights."""
    if reason := _BEYOND_REPAIR.get(model.config.model_type):
        raise Unsupported(model.config, reason)
    names = [name for name, layer in model.named_modules() if type(layer).__name__ in _REPLACEMENTS]
    repaired = sharing_weights(model) if names else model
    for name in names:
        own = repaired.get_submodule(name)
        repaired.set_submodule(name, _REPLACEMENTS[type(own).__name__](own))
    return repaired
