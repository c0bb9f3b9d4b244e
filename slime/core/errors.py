"""The two ways in which a command fails on purpose."""


class UsageError(Exception):
    """A mistake in flags or files. The message names the cause and the fix; the exit code is 2."""


class RunError(Exception):
    """A run that cannot go on. The message names the process at fault; the exit code is 1."""
