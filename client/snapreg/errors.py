"""What snapreg raises."""


class Error(Exception):
    """The base of every snapreg error. `reason` is a stable word for programs to test."""

    reason = "ERROR"


class Unhashable(Error):
    """Something that decides a pipeline's data cannot be seen, so no safe key can be made."""

    reason = "UNHASHABLE"


class InputsChanged(Error):
    """Input files changed between hashing and finalizing, so the data may not match its key."""

    reason = "INPUTS_CHANGED"


class Unstorable(Error):
    """A dataset is infinite, or its elements cannot be written to files."""

    reason = "UNSTORABLE"


class Damaged(Error):
    """A snapshot's files are missing or are not what was written."""

    reason = "DAMAGED"
