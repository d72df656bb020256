import pytest

from tests.support.fake_scheduler import serve_fake_scheduler
from tests.support.http_client import HttpTestClient


@pytest.fixture
def start_server(nursery):
    """A function that serves a fake scheduler over HTTP and returns a client for it."""

    async def create_client(scheduler):
        return HttpTestClient(await nursery.start(serve_fake_scheduler, scheduler))

    return create_client
