"""Generates small programs, and judges each against eager."""
