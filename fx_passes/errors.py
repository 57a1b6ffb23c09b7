"""The errors and warnings that users see."""


class UncloneError(Exception):
    """A refusal. Its message names the cause and, where there is one, the remedy."""


class DonationWarning(UserWarning):
    """A donated input's memory could not be used."""


class SharedStateWarning(UserWarning):
    """Methods share state, which only some ways of running a program honour."""
