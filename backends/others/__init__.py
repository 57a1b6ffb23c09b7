"""The backends beside XNNPACK. Each is one file, with one `Backend` in it."""
