import pytest

from tests.support.scripted_server import open_scripted_server


def _create_server_fixture(*dialects):
    @pytest.fixture(params=dialects)
    async def scripted_server(request, autojump_fixture_clock):
        async with open_scripted_server(request.param) as server:
            yield server

    return scripted_server


server = _create_server_fixture("torque-2.5", "torque-6.1", "openpbs")
torque = _create_server_fixture("torque-6.1")
openpbs = _create_server_fixture("openpbs")
