"""The rewrites that remove copies. Start with `clones.py` and `identities.py`."""
