"""Cancels transposes in a finished XNNPACK delegate, the backend's own NHWC conversions too."""
