"""Edits of a finished `.pte`, for what ExecuTorch's emitter cannot write."""
