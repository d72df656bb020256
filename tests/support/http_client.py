"""A minimal HTTP client for the dashboard of a `FakeScheduler`."""

import json
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

import trio

PAGE_PATHS = ["/", "/?period=week", "/jobs", "/jobs/1", "/jobs/4", "/jobs/5", "/jobs/6", "/nodes", "/nodes/n4"]
PAGE_PATHS += ["/nodes/n1", "/timeline", "/timeline?span=7d"]


class HttpTestResponse(NamedTuple):
    status: int
    headers: dict
    text: str

    @property
    def json(self):
        return json.loads(self.text)


class HttpTestClient:
    def __init__(self, url):
        self.port = urlsplit(url).port

    async def connect(self):
        return await trio.open_tcp_stream("127.0.0.1", self.port)

    async def get(self, path, method="GET", host="localhost"):
        async with await self.connect() as stream:
            await stream.send_all(f"{method} {path} HTTP/1.1\r\nHost: {host}\r\n\r\n".encode())
            response = await read_until_eof(stream)
        head, _, body = response.decode().partition("\r\n\r\n")
        status, *lines = head.split("\r\n")
        return HttpTestResponse(int(status.split()[1]), dict(line.lower().split(": ", 1) for line in lines), body)


async def read_until_eof(stream):
    received = bytearray()
    with suppress(trio.BrokenResourceError):
        async for chunk in stream:
            received += chunk
    return bytes(received)
