"""A blocking client for the `schedd mock-server` subcommands. It rejects a server that is not a mock."""

import socket

import protocol
from protocol import Reply, Request, replies, requests

_TIMEOUT_SECONDS = 30
_BUSY_SECONDS_ATTRIBUTE = "mock_busy_seconds"
_PROBE_REQUEST = requests.StatusServer("", protocol.wanted(_BUSY_SECONDS_ATTRIBUTE))


class MockClientError(Exception):
    pass


class MockClient:
    def __init__(self, host: str, port: int) -> None:
        self._address = host, port
        try:
            with socket.create_connection(self._address, _TIMEOUT_SECONDS) as probe:
                probe.sendall(protocol.encode_request(protocol.TORQUE_6_1, "mock", _PROBE_REQUEST))
                with probe.makefile("rb") as reply_file:
                    dialect = protocol.dialect_of_first_reply(reply_file.read(4))
            if dialect is None:
                raise ConnectionError("the server closed the connection")
            self._socket = socket.create_connection(self._address, _TIMEOUT_SECONDS)
        except (OSError, UnicodeError, protocol.ProtocolError) as error:
            raise MockClientError(f"no mock server answers at {host}:{port}: {error}") from None
        self._dialect = dialect
        self._decoder = protocol.ReplyDecoder(dialect)
        try:
            self.get_busy_seconds()
        except MockClientError, LookupError:
            self.close()
            raise MockClientError(f"the server at {host}:{port} is not a mock server") from None

    def close(self) -> None:
        self._socket.close()

    def get_busy_seconds(self) -> float:
        """Return `MockServer.busy_seconds` of the remote mock."""
        reply = self.send_request(_PROBE_REQUEST, replies.StatusReply)
        return float(reply.objects[0].attributes[_BUSY_SECONDS_ATTRIBUTE])

    def send_request[ReplyType: Reply](
        self, request: Request, reply_type: type[ReplyType], user: str = "mock"
    ) -> ReplyType:
        try:
            self._socket.sendall(protocol.encode_request(self._dialect, user, request))
            while (reply := self._decoder.next_reply()) is None:
                if not (data := self._socket.recv(2**20)):
                    raise ConnectionError("the server closed the connection")
                self._decoder.feed(data)
        except (OSError, protocol.ProtocolError) as error:
            raise MockClientError(f"lost the connection to the mock server: {error}") from None
        if reply.code or not isinstance(reply, reply_type):
            raise MockClientError(getattr(reply, "text", f"unexpected reply with code {reply.code}"))
        return reply
