"""Small programs would never get XNNPACK's forms, which pay only on large tensors."""

from dataclasses import replace
from unittest import mock

from unclone.backends.xnnpack import backend
from unclone.backends.xnnpack.forms import common


def every_form():
    return mock.patch.object(common, "pays", lambda saved, spent: True)


def with_xnnpack(**fields):
    """XNNPACK's backend with other values in these fields."""
    return mock.patch.object(backend, "BACKEND", replace(backend.BACKEND, **fields))
