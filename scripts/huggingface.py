"""The wrapper that makes a causal language model's static cache the exported program's state."""

from unclone.scripts.models.huggingface.decoders import Decoder

__all__ = ["Decoder"]
