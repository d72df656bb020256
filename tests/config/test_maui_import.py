"""`schedd run --config maui.cfg` imports the state of a stopped Maui."""

import json
import os
import sys
import time

import pytest
import trio

from schedd.daemon.state_store import open_state_store
from schedd.mock import MockServer

DAY = 86400
SECRET_KEY = "s3cret-key"
CONFIG = f"""
RMCFG[base] TYPE=PBS EPORT=0 CSKEY={SECRET_KEY}
FSPOLICY DEDICATEDPS
FSINTERVAL {DAY}
FSUSERWEIGHT 100
USERCFG[DEFAULT] FSTARGET=50
#INCLUDE maui-private.cfg
"""


@pytest.fixture
async def server(nursery):
    server = MockServer("torque-2.5")
    server.add_nodes(2, cores=1)
    server.port = await nursery.start(server.serve_tcp, 0)
    return server


async def run_once(server, directory):
    command = [sys.executable, "-m", "schedd", "run", "--once", "--log-level", "debug"]
    command += ["--config", directory / "maui.cfg", "--state-dir", directory / "state"]
    return await trio.run_process(
        [*command, "--server", f"127.0.0.1:{server.port}"],
        capture_stdout=True,
        capture_stderr=True,
        check=False,
        env={**os.environ, "SCHEDD_SOCKET": str(directory / "control.sock")},
    )


async def test_history_holds_and_reservations_are_imported_once_without_secret_keys(server, write_file, tmp_path):
    now = int(time.time())
    yesterday = now - now % DAY - DAY
    held_job, high_usage_job, low_usage_job = (server.submit(user=user, walltime=600) for user in ("bob", "ann", "bob"))
    write_file("maui.cfg", CONFIG)
    write_file("maui-private.cfg", f"CLIENTCFG[AM:bank] CSKEY={SECRET_KEY}")
    history = write_file(f"stats/FS.{yesterday}", "user ann 90\nuser bob 10\nsched x 100\n")
    checkpoint = write_file(
        "maui.ck",
        f'JOB 1 {now} <job Hold="8"></job>\n'
        f'RESERVATION repair.0 {now} <res HostExp="n2" starttime="{now}" endtime="{now + DAY}"></res>\n',
    )
    original_contents = history.read_bytes(), checkpoint.read_bytes()

    first_run = await run_once(server, tmp_path)
    assert (held_job.state, high_usage_job.state, low_usage_job.placement) == ("Q", "Q", {"n1": 1})
    assert "state_imported" in [json.loads(line)["event"] for line in first_run.stdout.splitlines()]
    assert (history.read_bytes(), checkpoint.read_bytes()) == original_contents
    stored = b"".join(path.read_bytes() for path in (tmp_path / "state").rglob("*") if path.is_file())
    assert SECRET_KEY.encode() not in first_run.stdout + first_run.stderr + stored

    history.write_text("no longer read")
    assert (await run_once(server, tmp_path)).returncode == 0
    with open_state_store(tmp_path / "state") as store:
        assert store.saved_state.usage[yesterday]["user:ann"].raw == 90
        assert (list(store.saved_state.reservations), list(store.saved_state.job_overrides)) == (
            ["repair.0"],
            [held_job.id],
        )


async def test_unreadable_history_prevents_startup_and_is_imported_once_fixed(server, write_file, tmp_path):
    job, now = server.submit(walltime=600), int(time.time())
    write_file("maui.cfg", CONFIG)
    history = write_file(f"stats/FS.{now - now % DAY}", "user ann")
    failed_run = await run_once(server, tmp_path)
    assert (failed_run.returncode, job.state) == (2, "Q")
    assert f"{history}:1: " in failed_run.stderr.decode()

    history.write_text("user ann 5")
    assert b"state_imported" in (await run_once(server, tmp_path)).stdout
