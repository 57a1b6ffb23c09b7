"""How long a model's input is, how long it may be, and how much of that a trial can afford."""

from __future__ import annotations

from typing import Any

from torch import nn

from unclone.backends.lowering.refusals import MOST_ARENA
from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.huggingface.options import HuggingFaceOptions
from unclone.scripts.wording import size

_POSITION_LIMITS = ("max_position_embeddings", "max_target_positions")
# For a text encoder that neither its tokenizer nor its positions limit.
_USUAL_TOKENS = 512
# Attention over more takes gigabytes, which a file should not set aside unasked.
_MOST_TOKENS_UNASKED = 2048
# The multiplications of a trial's longest text: a few seconds on a laptop.
_TRIAL_WORK = 15 * 10**10
# A call reads every weight, which takes as long as computing this many tokens.
_TOKENS_PER_CALL = 16


def positions_of(model: Any) -> int | None:
    config = model.config.get_text_config()
    limits = (getattr(config, name, None) for name in _POSITION_LIMITS)
    # XLNet says -1 for no limit.
    most = next((limit for limit in limits if limit and limit > 0), None)
    for name, table in model.named_modules():
        # RoBERTa and its like count from the row after their padding's.
        is_table = name.endswith("position_embeddings") and isinstance(table, nn.Embedding)
        if is_table and table.num_embeddings == most and table.padding_idx is not None:
            return most - table.padding_idx - 1
    return most


def length_for(model: Any, options: HuggingFaceOptions, default: int) -> int:
    most = positions_of(model)
    if most and (options.max_seq_len or 0) > most:
        raise UncloneError(f"The model has {most} positions. Give --max_seq_len {most} or less.")
    return options.max_seq_len or min(default, most or default)


def library_length(model: Any, options: HuggingFaceOptions, cut_at: int | None) -> int:
    """The most tokens of an encoder, whose library cuts texts off at `cut_at`, or nowhere."""
    length = length_for(model, options, cut_at or positions_of(model) or _USUAL_TOKENS)
    if length > _MOST_TOKENS_UNASKED and not options.max_seq_len:
        raise UncloneError(
            f"This {model.config.model_type} model takes {length:,} tokens, and a file sets memory "
            f"aside for its longest input. Say how many you need, such as --max_seq_len 512."
        )
    return length


def require_room(what: str, nbytes: int, flags: str) -> None:
    """Call it before anything of that size is made."""
    if nbytes > MOST_ARENA:
        raise UncloneError(
            f"{what} would take {size(nbytes)}, and the limit is {size(MOST_ARENA)}. "
            f"Give a smaller {flags}."
        )


def require_room_to_attend(config: Any, rows: int, positions: int, flags: str) -> None:
    """For `rows` inputs, in each of which all `positions` attend to each other."""
    heads = getattr(config, "num_attention_heads", None)
    scores = rows * positions**2 * (heads if isinstance(heads, int) else 1)
    require_room("The scores of one attention", 4 * scores, flags)


def affordable_tokens(model: nn.Module, most_at_once: int) -> int:
    """How many tokens a trial may feed to a decoder that takes so many in a call."""
    weights = sum(parameter.numel() for parameter in model.parameters())
    return int(_TRIAL_WORK / max(weights, 1) / max(1, _TOKENS_PER_CALL / most_at_once))
