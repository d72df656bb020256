"""Request errors. The message is shown to the caller, and `status` is an HTTP status code."""


class RequestError(Exception):
    status = 400


class ForbiddenError(RequestError):
    status = 403


class NotFoundError(RequestError):
    status = 404


class ConflictError(RequestError):
    status = 409


class BusyError(RequestError):
    status = 429


class InternalError(RequestError):
    status = 500

    def __init__(self) -> None:
        super().__init__("internal error in schedd; see its log for details")


class NotReadyError(RequestError):
    status = 503
