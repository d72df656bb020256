"""Errors that stop the daemon."""


class FatalError(Exception):
    """The daemon cannot start or continue. The message names the cause and the fix."""


def unwrap_exception_group(error: BaseException) -> BaseException:
    """Return the first leaf of `error`, which each trio nursery has wrapped in another exception group."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
