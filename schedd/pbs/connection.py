"""One connection to the server, and the classification of error replies."""

import logging
import re
from collections.abc import Awaitable, Callable, Sequence

import structlog
import trio

from protocol import (
    NOTHING_VOLATILE,
    Blame,
    Dialect,
    Failure,
    ProtocolError,
    Reply,
    ReplyDecoder,
    Request,
    StatusObject,
    Volatile,
    encode_request,
)
from protocol.replies import EmptyReply, PreemptReply, StatusReply, TextReply
from protocol.requests import DeleteJobList
from schedd.pbs.transport import StreamTransport
from schedd.resource_manager import FailureSource, RequestFailedError, RequestFailure

type Connector = Callable[[], Awaitable[trio.abc.Stream]]

log = structlog.get_logger()

_FAILURE_SOURCES = {
    Blame.STALE_VIEW: FailureSource.STALE_VIEW,
    Blame.NODE: FailureSource.NODE,
    Blame.JOB: FailureSource.JOB,
    Blame.REQUEST: FailureSource.REQUEST,
    Blame.CREDENTIALS: FailureSource.CREDENTIALS,
    Blame.SERVER: FailureSource.SERVER,
}
_RECEIVE_BYTES = 1 << 18
"""Large, because the decoder reads an object twice if a chunk ends inside it."""
_LOGGED_BYTES = 200
_MAX_ERROR_TEXT_LENGTH = 300
_CLOSING_FAILURES = frozenset(
    {
        Failure.BAD_CREDENTIAL,
        Failure.EXPIRED_CREDENTIAL,
        Failure.HOST_NOT_ALLOWED,
        Failure.SERVER_BUSY,
        Failure.SHUTTING_DOWN,
        Failure.UNDECODABLE,
        Failure.UNKNOWN_REQUEST,
    }
)
"""After one of these, the server may close the connection."""
_REJECTING_HOST = re.compile(r"REJHOST=([\w.-]+)")


class ConnectionClosedError(RequestFailedError):
    """The server closed the connection without replying. The source is SERVER if the request cannot have arrived."""


class ServerUnreachableError(RequestFailedError):
    """The server cannot be reached, or did not reply within the timeout."""


class ServerConnection:
    """A connection with one exchange in progress at a time. Every `timeout` is in seconds."""

    def __init__(self, stream: trio.abc.Stream, dialect: Dialect, user: str) -> None:
        self.stream = stream
        self.dialect = dialect
        self.user = user
        self.decoder = ReplyDecoder(dialect)
        self.is_usable = True
        """False if the next reply could belong to an earlier request."""
        self.last_use_time = trio.current_time()
        self._transport = StreamTransport(stream)
        self._first_reply_bytes = b""

    @property
    def is_closed_by_server(self) -> bool:
        # A server never sends unsolicited data, so an idle socket is readable only at end of file.
        return self._transport.is_readable()

    async def send_request(
        self,
        request: Request,
        timeout: float,
        previous: Sequence[StatusObject] = (),
        volatile: Volatile = NOTHING_VOLATILE,
    ) -> Reply:
        """Return an error reply or one of `request.reply_type`. `previous` and `volatile` go to `compare_with`."""
        request_name = type(request).__name__
        data = encode_request(self.dialect, self.user, request)
        self.decoder.compare_with(previous, volatile)
        self.is_usable = False
        start_time = trio.current_time()
        reply = await self.exchange_bytes(request_name, data, self.decoder.next_reply, timeout)
        self.last_use_time = trio.current_time()
        if log.is_enabled_for(logging.DEBUG):
            log.debug(
                "pbs_exchange",
                request=request_name,
                sent=data[:_LOGGED_BYTES].decode("ascii", "backslashreplace"),
                received=self._first_reply_bytes.decode("ascii", "backslashreplace"),
                code=reply.code,
                seconds=round(self.last_use_time - start_time, 4),
            )
        if not reply.code and not _is_expected_reply(request, reply):
            message = f"the server answered {request_name} with the wrong kind of reply, {type(reply).__name__}"
            raise RequestFailedError(RequestFailure(FailureSource.NO_ANSWER, message))
        is_closing = reply.code and self.dialect.failure(reply.code) in _CLOSING_FAILURES
        self.is_usable = not (self.decoder.pending or is_closing)
        return reply

    async def send_pipelined(self, requests: Sequence[Request], timeout: float) -> list[Reply]:
        """Send `requests` in one write and return their replies, all within `timeout`."""
        replies: list[Reply] = []

        def decode_replies() -> list[Reply] | None:
            while len(replies) < len(requests) and (reply := self.decoder.next_reply()) is not None:
                replies.append(reply)
            return replies if len(replies) == len(requests) else None

        data = b"".join(encode_request(self.dialect, self.user, request) for request in requests)
        self.decoder.compare_with(())
        self.is_usable = False
        await self.exchange_bytes(type(requests[0]).__name__, data, decode_replies, timeout)
        self.last_use_time = trio.current_time()
        self.is_usable = not self.decoder.pending and not any(reply.code for reply in replies)
        return replies

    async def exchange_bytes[Message](
        self, request_name: str, data: bytes, decode_message: Callable[[], Message | None], timeout: float
    ) -> Message:
        """Send `data`, and feed `decoder` until `decode_message` returns a message. `request_name` is for errors."""
        self._first_reply_bytes, is_sent = b"", False
        deadline = trio.current_time() + timeout
        try:
            await self._transport.send(data, deadline)
            is_sent = True
            while chunk := await self._transport.receive(_RECEIVE_BYTES, deadline):
                self._first_reply_bytes = self._first_reply_bytes or chunk[:_LOGGED_BYTES]
                self.decoder.feed(chunk)
                if (reply := decode_message()) is not None:
                    return reply
            raise trio.BrokenResourceError
        except trio.TooSlowError:
            message = f"the server did not answer {request_name} within {timeout:g} s"
            raise ServerUnreachableError(RequestFailure(FailureSource.NO_ANSWER, message)) from None
        except trio.BrokenResourceError, trio.ClosedResourceError:
            source = FailureSource.NO_ANSWER if is_sent else FailureSource.SERVER
            failure = RequestFailure(source, f"the server closed the connection during {request_name}")
            raise (RequestFailedError if self._first_reply_bytes else ConnectionClosedError)(failure) from None
        except ProtocolError as error:
            message = f"the server's reply to {request_name} cannot be decoded: {error}"
            raise RequestFailedError(RequestFailure(FailureSource.NO_ANSWER, message)) from None

    async def aclose(self) -> None:
        self.is_usable = False
        await trio.aclose_forcefully(self.stream)


def _is_expected_reply(request: Request, reply: Reply) -> bool:
    if type(reply) is StatusReply and reply.objects:
        return next(iter(reply.objects)).kind in request.listed_kinds
    # A deletion without failures gets a plain acknowledgement.
    is_acknowledged_deletion = isinstance(request, DeleteJobList) and isinstance(reply, EmptyReply)
    return isinstance(reply, request.reply_type) or is_acknowledged_deletion


def classify_error_reply(dialect: Dialect, reply: Reply, user: str) -> RequestFailure:
    """Return the failure for `reply`, which has an error code. `user` is named in the advice on missing rights."""
    if isinstance(reply, PreemptReply):
        return RequestFailure(FailureSource.JOB, "the server could not preempt the job", reply.code)
    failure = dialect.failure(reply.code)
    source = _FAILURE_SOURCES[failure.blame]
    server_text = reply.text if isinstance(reply, TextReply) else ""
    text = " ".join(server_text.encode(errors="replace").decode().split())[:_MAX_ERROR_TEXT_LENGTH]
    message = f"{text or failure.wording} ({reply.code})"
    if source is FailureSource.CREDENTIALS:
        message = format_rights_error(message, user)
    host_match = _REJECTING_HOST.search(text)
    return RequestFailure(source, message, reply.code, host_match[1] if host_match else None)


def format_rights_error(cause: str, user: str) -> str:
    return (
        f"schedd lacks the rights of a scheduler: {cause}. Run it as root or with CAP_NET_BIND_SERVICE on the server's"
        f" host, or grant them with: qmgr -c 'set server managers += {user}@HOST', where HOST is the host that schedd"
        " runs on"
    )
