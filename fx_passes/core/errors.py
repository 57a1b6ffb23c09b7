"""The errors and warnings that users see."""

import re


class UncloneError(Exception):
    """A refusal. Its message names the cause and, where there is one, the remedy."""


class UncloneWarning(UserWarning):
    """What the command passes on, of all that libraries warn about."""


class DonationWarning(UncloneWarning):
    """A donated input's memory could not be used."""


class SharedStateWarning(UncloneWarning):
    """Methods share state, which only some ways of running a program honour."""


class DelegateFaultWarning(UncloneWarning):
    """Verification found an operator that the delegate gets wrong, and it was kept out."""


class QuantizationWarning(UncloneWarning):
    """A precision was asked for that is slower or larger than one would expect."""


class KeptResultsWarning(UncloneWarning):
    """Costly results could not be written to the cache folder."""


class SlowKernelWarning(UncloneWarning):
    """An operator that no delegate took is expected to take much of a call."""


class PlannerWarning(UncloneWarning):
    """A graph was left to ExecuTorch's own planner."""


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def runtime_messages(log: str) -> list[str]:
    """What ExecuTorch's runtime wrote in this output, each line without its `[file.cpp:12]`."""
    return re.findall(r"^\[(?!cpuinfo)\w+\.(?:cpp|h):\d+\] (.*)$", log, re.MULTILINE)
