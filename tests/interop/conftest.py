"""Fixtures that start real servers. Each test gets a new cluster, or is skipped with the reason."""

import os

import pytest

from tests.interop.maui import Maui
from tests.interop.openpbs import OpenPbsCluster
from tests.interop.sandbox import Sandbox, get_sandbox_skip_reason
from tests.interop.torque import TorqueCluster

PREFIX_VARIABLES = ("TORQUE_PREFIX", "OPENPBS_PREFIX", "MAUI_PREFIX")


def skip_if_unavailable(reason):
    if reason:
        pytest.skip(reason)


@pytest.fixture
def sandbox():
    skip_if_unavailable(get_sandbox_skip_reason())
    with Sandbox(shared_directories=[os.environ[name] for name in PREFIX_VARIABLES if os.environ.get(name)]) as sandbox:
        yield sandbox
        print(sandbox.format_output_tails())  # pytest shows this only for a test that failed.


@pytest.fixture
def torque(request):
    skip_if_unavailable(TorqueCluster.get_skip_reason())
    return TorqueCluster(request.getfixturevalue("sandbox"), os.environ["TORQUE_PREFIX"])


@pytest.fixture
def start_openpbs(request):
    """Return a function that starts an `OpenPbsCluster` with the given options."""
    skip_if_unavailable(OpenPbsCluster.get_skip_reason())
    sandbox = request.getfixturevalue("sandbox")
    return lambda **options: OpenPbsCluster(sandbox, os.environ["OPENPBS_PREFIX"], **options)


@pytest.fixture
def openpbs(start_openpbs):
    return start_openpbs()


@pytest.fixture
def start_maui(request):
    """Return a function that starts `Maui` with the text of a maui.cfg. A pbs_server must be listening in `sandbox`."""
    skip_if_unavailable(Maui.get_skip_reason())
    sandbox = request.getfixturevalue("sandbox")
    return lambda *arguments, **options: Maui(sandbox, *arguments, **options)
