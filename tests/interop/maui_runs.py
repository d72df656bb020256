"""Runs one iteration of a real Maui or of schedd's daemon on a site in the mock server."""

import re
import shutil
import signal
import time
from functools import partial
from operator import mul
from typing import NamedTuple

import trio
import trio.testing

from schedd.config.load import load_with_diagnostics
from schedd.config.maui.state import read_maui_state
from schedd.mock import MockServer
from schedd.model.jobs import shorten_job_id
from schedd.model.requests import sum_by_node
from tests.interop.maui import Maui
from tests.interop.sandbox import wait_until
from tests.support.daemon_harness import BUG_EVENTS, DaemonHarness, capture_log_events


class JobDecision(NamedTuple):
    """A job start or, with a `delay` in seconds, a job reservation."""

    nodes: dict
    backfilled: bool = False
    delay: int | None = None


class MauiOutcome(NamedTuple):
    clock_range: range
    """The possible values of Maui's clock during the iteration."""
    priorities: dict
    decisions: dict
    """The `JobDecision` of each job, in the order in which Maui made them."""
    log: str


def run_maui(sandbox, site):
    return trio.run(_run_maui, sandbox, site)


async def _run_maui(sandbox, site):
    server = MockServer("torque-2.5", epoch=site.epoch)
    site.populate_server(server)
    shutil.rmtree(sandbox.directory / "maui", ignore_errors=True)
    config = f"{site.config}RMPOLLINTERVAL 1\nLOGLEVEL 4\nLOGFILEMAXSIZE 100000000"
    with trio.socket.from_stdlib_socket(sandbox.create_tcp_socket()) as listener:
        await listener.bind(("127.0.0.1", 0))
        listener.listen()
        async with trio.open_nursery() as nursery:
            await nursery.start(server.run)
            await nursery.start(trio.serve_listeners, server.serve_connection, [trio.SocketListener(listener)])
            start = partial(Maui, sandbox, config, listener.getsockname()[1], files=site.fairshare_files)
            maui = await trio.to_thread.run_sync(start)
            try:
                # In its first iteration Maui has not yet loaded the allocations of the running jobs.
                await _wait_for_iteration(maui, "")
                first = int(time.time()) - 1
                site.submit_pending_jobs(server)
                log = await _wait_for_iteration(maui, f"job '{len(site.jobs)}' loaded")
            finally:
                maui.process.stop_process(signal.SIGKILL)
            nursery.cancel_scope.cancel()
    priorities = {job: float(value) for job, value in reversed(re.findall(r"job '(\d+)' Priority: +(\S+)", log))}
    return MauiOutcome(range(first, int(time.time()) + 1), priorities, _parse_decisions(log, server), log)


async def _wait_for_iteration(maui, substring):
    def find_complete_iteration():
        return next((text for text in maui.read_log().split("scheduling complete")[:-1] if substring in text), None)

    return await trio.to_thread.run_sync(wait_until, find_complete_iteration, "a Maui iteration")


def _parse_decisions(log, server):
    decisions, nodes, backfilling = {}, {}, False
    for line in log.splitlines():
        if step := re.search(r"(MQueueBackFill|MQueueScheduleIJobs)\(", line):
            backfilling = step[1] == "MQueueBackFill"
        elif added := re.search(r"MNode\[(\d+)\] '(\w+)'\(x(\d+)\) added to job", line):
            nodes = (nodes if int(added[1]) else {}) | {added[2]: int(added[3])}
        elif reserved := re.search(r"job '(\d+)' reserved .* to start in (\S+)", line):
            fields = map(int, reversed(reserved[2].split(":")))
            decisions[reserved[1]] = JobDecision(nodes, delay=sum(map(mul, fields, (1, 60, 3600, 86400), strict=False)))
        elif "no priority reservations created (bf/rsv policy)" in line:
            decisions = {job: decision for job, decision in decisions.items() if decision.delay is None}
        elif started := re.search(r"job '(\d+)' successfully started", line):
            decisions.pop(started[1], None)
            decisions[started[1]] = JobDecision(server.get_job(started[1]).placement, backfilling)
    return decisions


def run_schedd(site, directory, now, read_config=load_with_diagnostics):
    """Return the daemon's first plan at `now`, and its decisions by job. `read_config` loads the maui.cfg."""
    return trio.run(_run_schedd, site, directory, now, read_config, clock=trio.testing.MockClock(autojump_threshold=0))


async def _run_schedd(site, directory, now, read_config):
    shutil.rmtree(directory, ignore_errors=True)
    (directory / "stats").mkdir(parents=True)
    for name, text in {"maui.cfg": site.config, **site.fairshare_files}.items():
        (directory / name).write_text(text)
    loaded = read_config(directory / "maui.cfg")
    config = loaded.config.model_copy(update={"timezone": "UTC"})
    server = MockServer("torque-2.5", epoch=site.epoch)
    site.populate_server(server)
    site.submit_pending_jobs(server)
    server.step_clock(now - site.epoch)
    iterations = []
    async with trio.open_nursery() as nursery:
        harness = DaemonHarness(server, directory / "state", nursery)
        harness.observers.append(lambda result, report: iterations.append((result, report)))
        with capture_log_events(harness):
            await nursery.start(server.run)
            await harness.start_daemon(
                config, state_importer=read_maui_state(loaded.maui_files, config, now).build_changes
            )
            await harness.stop_daemon()
            nursery.cancel_scope.cancel()
    assert [event for event in harness.log_events if event["event"] in BUG_EVENTS] == server.violations == []
    result, report = iterations[0]
    plan = result.plan
    decisions = {
        shorten_job_id(start.job.id): JobDecision(server.get_job(start.job.id).placement, start.backfilled)
        for start in report.accepted_starts
    }
    for reservation in plan.job_reservations:
        decisions[shorten_job_id(reservation.job.id)] = JobDecision(
            sum_by_node(reservation.allocation), delay=reservation.start_time - now
        )
    return plan, decisions
