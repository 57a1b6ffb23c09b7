"""Small programs would never get XNNPACK's forms, which pay only on large tensors."""

from unittest import mock

from unclone.backends.xnnpack.forms import common


def every_form():
    return mock.patch.object(common, "pays", lambda saved, spent: True)
