"""A lowered program against its original, and the search for what went wrong."""

from unclone.backends.report import Verification
from unclone.backends.verify.verification import Mismatch, verify

__all__ = ["Mismatch", "Verification", "verify"]
