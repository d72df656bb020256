"""Only one scheduler sends: several daemons, each with its own state directory, on one mock server."""

import random
import shutil
from contextlib import AsyncExitStack

import pytest
import trio

from protocol import requests
from schedd.config.settings import Config
from schedd.control.scheduler_api import CommandRejectedError
from schedd.daemon.loop import Daemon
from schedd.daemon.state_store import open_state_store
from schedd.executor import run_inline
from schedd.pbs import PbsClient

STANDBY_MESSAGE = "another scheduler is active"
REGISTERED_MESSAGE = "another scheduler is registered"
LEASE_KEYS = ("resources_available.tid", "resources_available.exec_vnode")
MAX_TAKEOVER_SECONDS = 150


class GatedStream(trio.abc.Stream):
    """A connection that adds the latency of `host`, and blocks while `host` is suspended."""

    def __init__(self, stream, host):
        self._stream, self._host = stream, host

    async def send_all(self, data):
        await self._host.is_running.wait()
        await trio.sleep(self._host.get_latency())
        await self._stream.send_all(data)

    async def receive_some(self, max_bytes=None):
        data = await self._stream.receive_some(max_bytes)
        await self._host.is_running.wait()
        return data

    async def wait_send_all_might_not_block(self):
        await self._stream.wait_send_all_might_not_block()

    async def aclose(self):
        await self._stream.aclose()


class SchedulerHost:
    """A daemon without wake-ups, whose clock is `clock_offset` seconds ahead of the server's."""

    def __init__(self, harness, nursery, name, clock_offset=0, can_register=False, **server_settings):
        self.state_directory = harness.state_directory.parent / name
        self.get_latency = lambda: 0
        self.is_running = trio.Event()
        self.is_running.set()
        self.started_jobs = []
        self.statuses = []
        self._server, self._nursery = harness.server, nursery
        self._clock_offset, self._can_register = clock_offset, can_register
        self._config = Config(timezone="UTC", server=server_settings)

    async def _open_connection(self):
        return GatedStream(await self._server.connect(), self)

    async def run_daemon(self, once=False, task_status=trio.TASK_STATUS_IGNORED):
        self._has_exited = trio.Event()
        self.client = PbsClient(self._open_connection, timeout=self._config.server.timeout)
        async with AsyncExitStack() as stack:
            stack.callback(self._has_exited.set)
            self._cancel_scope = stack.enter_context(trio.CancelScope())
            store = stack.enter_context(open_state_store(self.state_directory))
            await stack.enter_async_context(self.client)
            nursery = await stack.enter_async_context(trio.open_nursery())
            self.daemon = Daemon(self._config, self.client, store, clock=self._get_time, executor=run_inline)
            self.daemon.on_status = self.statuses.append
            self.daemon.observers.append(self._record_starts)
            if self._can_register:
                await nursery.start(self.client.wakeups.serve_wakeups)
            task_status.started()
            await self.daemon.run(once=once)
            nursery.cancel_scope.cancel()

    def _get_time(self):
        return self._server.get_time() + self._clock_offset

    def _record_starts(self, result, report):
        self.started_jobs += [start.job.id for start in report.accepted_starts]

    async def start_daemon(self):
        await self._nursery.start(self.run_daemon)
        await trio.sleep(0.01)
        return self

    async def stop_daemon(self):
        self.daemon.request_stop()
        await self._has_exited.wait()

    async def kill_daemon(self):
        self._cancel_scope.cancel()
        await self._has_exited.wait()

    def suspend_daemon(self):
        self.is_running = trio.Event()

    def resume_daemon(self):
        self.is_running.set()


@pytest.fixture
async def create_host(harness, nursery):
    harness.server.add_nodes(4, cores=4)
    return lambda name, **options: SchedulerHost(harness, nursery, name, **options)


@pytest.fixture
async def create_openpbs_host(openpbs_harness, nursery):
    openpbs_harness.server.add_nodes(4, cores=4)
    return lambda name, **options: SchedulerHost(openpbs_harness, nursery, name, **options)


def count_writes(harness):
    return len(harness.server.list_requests(requests.Manager))


async def assert_only_sender(harness, sender, *standbys):
    """Submit a job, and check that `sender` starts it although each of `standbys` polls first."""
    job = harness.server.submit(walltime=10)
    for host in (*standbys, sender):
        host.daemon.request_iteration()
        await harness.advance_time(1)
    assert job.id in sender.started_jobs
    assert len(harness.find_requests(job, requests.RunJob)) == 1
    assert all(STANDBY_MESSAGE in host.daemon.error_message for host in standbys)


async def test_a_second_daemon_sends_nothing_and_reports_the_cause_at_once(harness, create_host):
    first = await create_host("first", poll_interval=3600).start_daemon()
    job = harness.server.submit(walltime=600)
    second = await create_host("second").start_daemon()
    assert job.state == "Q"
    assert STANDBY_MESSAGE in second.statuses[-1]
    with pytest.raises(CommandRejectedError, match=STANDBY_MESSAGE):
        await second.daemon.cancel_job(job.id, "admin")
    await harness.advance_time(1800)
    (event,) = harness.find_log_events("poll_failed")
    assert STANDBY_MESSAGE in event["problem"]
    assert not second.started_jobs
    await assert_only_sender(harness, first, second)


@pytest.mark.parametrize("clock_offset", [-86400, 86400])
async def test_clock_offsets_do_not_cause_a_takeover(harness, create_host, clock_offset):
    first = await create_host("first", poll_interval=3600).start_daemon()
    second = await create_host("second", clock_offset=clock_offset).start_daemon()
    await harness.advance_time(600)
    await assert_only_sender(harness, first, second)


@pytest.mark.parametrize("seed", range(5))
async def test_exactly_one_of_several_simultaneous_daemons_sends(harness, create_host, nursery, seed):
    generator = random.Random(seed)
    jobs = harness.server.submit_jobs(8, walltime=3600)
    hosts = [create_host(f"host{index}", can_register=True) for index in range(3)]
    for host in hosts:
        host.get_latency = lambda: generator.uniform(0, 0.01 * seed)
        nursery.start_soon(host.run_daemon)
    await harness.advance_time(5)
    assert sorted(STANDBY_MESSAGE in host.daemon.error_message for host in hosts) == [False, True, True]
    await harness.advance_time(300)
    assert sorted(len(host.started_jobs) for host in hosts) == [0, 0, len(jobs)]
    assert len(harness.server.list_requests(requests.RunJob)) == len(jobs)


async def test_a_standby_takes_over_at_its_next_check_after_a_clean_stop(harness, create_host):
    first = await create_host("first", can_register=True).start_daemon()
    second = await create_host("second", can_register=True, poll_interval=3600).start_daemon()
    await harness.advance_time(200)
    await first.stop_daemon()
    job = harness.server.submit(walltime=600)
    await harness.advance_time(15)
    assert second.started_jobs == [job.id]
    assert harness.find_log_events("poll_recovered")


async def test_a_standby_takes_over_after_a_crash(harness, create_host):
    first = await create_host("first", can_register=True).start_daemon()
    second = await create_host("second", can_register=True).start_daemon()
    await harness.advance_time(200)
    await first.kill_daemon()
    await harness.advance_time(MAX_TAKEOVER_SECONDS)
    await first.start_daemon()
    await assert_only_sender(harness, second, first)


async def test_a_restart_after_a_crash_does_not_wait_but_a_copied_state_directory_does(harness, create_host):
    first, copy = await create_host("first").start_daemon(), create_host("copy")
    await first.kill_daemon()
    shutil.copytree(first.state_directory, copy.state_directory)
    await copy.start_daemon()
    await first.start_daemon()
    await assert_only_sender(harness, first, copy)


async def test_consecutive_single_iterations_do_not_wait_and_release_the_lease(harness, create_host):
    for name in ("first", "first", "second"):
        job, host = harness.server.submit(walltime=600), create_host(name)
        await host.run_daemon(once=True)
        assert host.started_jobs == [job.id]
    assert not any("active" in harness.server.cluster.settings.get(key, "") for key in LEASE_KEYS)


async def test_repeated_single_iterations_replace_a_crashed_holder_but_not_a_live_one(harness, create_host):
    first, second = await create_host("first").start_daemon(), create_host("second")
    for _ in range(3):
        await second.run_daemon(once=True)
        assert STANDBY_MESSAGE in second.daemon.error_message
        await harness.advance_time(70)
    await first.kill_daemon()
    job = harness.server.submit(walltime=600)
    await second.run_daemon(once=True)
    await harness.advance_time(70)
    await second.run_daemon(once=True)
    assert second.started_jobs == [job.id]


async def test_a_suspended_holder_becomes_a_standby_when_it_resumes(harness, create_host):
    first = await create_host("first", timeout=3600).start_daemon()
    second = await create_host("second").start_daemon()
    job = harness.server.submit(hosts="n1", walltime=3600)
    first.suspend_daemon()
    await harness.advance_time(MAX_TAKEOVER_SECONDS)
    assert not second.daemon.error_message
    first.resume_daemon()
    with pytest.raises(CommandRejectedError, match=f"lease was not confirmed|{STANDBY_MESSAGE}"):
        await first.daemon.cancel_job(job.id, "admin")
    await harness.advance_time(300)
    assert job.state == "R"
    await assert_only_sender(harness, second, first)


async def test_a_holder_that_lost_the_lease_unregisters(openpbs_harness, create_openpbs_host):
    first = await create_openpbs_host("first", can_register=True, timeout=3600).start_daemon()
    second = await create_openpbs_host("second", can_register=True).start_daemon()
    first.suspend_daemon()
    await openpbs_harness.advance_time(MAX_TAKEOVER_SECONDS)
    assert REGISTERED_MESSAGE in second.daemon.error_message
    first.resume_daemon()
    await openpbs_harness.advance_time(60)
    await assert_only_sender(openpbs_harness, second, first)


@pytest.mark.parametrize("downtime", [0, 25, 55, 600])
async def test_the_holder_keeps_the_lease_across_a_server_restart(harness, create_host, downtime):
    first = await create_host("first", can_register=True, poll_interval=3600).start_daemon()
    second = await create_host("second", can_register=True, poll_interval=1).start_daemon()
    harness.server.simulate_restart(downtime)
    await harness.advance_time(downtime + 200)
    await assert_only_sender(harness, first, second)


async def test_the_standby_message_is_logged_after_another_poll_failure(harness, create_host):
    await create_host("first", poll_interval=3600).start_daemon()
    harness.server.simulate_restart(2)
    await create_host("second").start_daemon()
    await harness.advance_time(5)
    assert STANDBY_MESSAGE in harness.find_log_events("poll_failed")[-1]["problem"]


async def test_a_dry_run_plans_beside_the_holder_and_writes_nothing(harness, create_host):
    await create_host("first", can_register=True).start_daemon()
    write_count = count_writes(harness)
    dry_run = await create_host("dry", read_only=True).start_daemon()
    await harness.advance_time(300)
    assert dry_run.daemon.last_result and not dry_run.daemon.error_message
    await dry_run.stop_daemon()
    assert count_writes(harness) == write_count


async def test_qrun_is_not_mistaken_for_another_scheduler(harness, create_host):
    host = await create_host("first").start_daemon()
    harness.server.qrun(harness.server.submit(walltime=600))
    await assert_only_sender(harness, host)
    assert not harness.find_log_events("poll_failed")


async def test_the_holder_writes_only_to_answer_a_standby_and_at_most_once_a_minute(harness, create_host):
    await create_host("first", can_register=True, poll_interval=5).start_daemon()
    await harness.advance_time(600)
    assert count_writes(harness) == 1
    await create_host("second", poll_interval=1).start_daemon()
    await harness.advance_time(599)
    assert count_writes(harness) <= 1 + 2 * 10


async def test_other_text_in_the_attribute_is_kept(harness, create_host):
    harness.server.set_server(dict.fromkeys(LEASE_KEYS, "ticket-4711"))
    first, second = await create_host("first").start_daemon(), await create_host("second").start_daemon()
    await assert_only_sender(harness, first, second)
    await first.stop_daemon()
    await harness.advance_time(30)
    await second.stop_daemon()
    values = [harness.server.cluster.settings[key] for key in LEASE_KEYS]
    assert [value.partition("schedd:released")[0] for value in values] == ["ticket-4711"] * 2


async def test_a_holder_whose_entry_was_unset_stops_sending_once_another_has_the_lease(harness, create_host):
    first = await create_host("first").start_daemon()
    harness.server.set_server(dict.fromkeys(LEASE_KEYS))
    second = await create_host("second").start_daemon()
    await assert_only_sender(harness, second, first)


async def register_pbs_sched(harness, nursery):
    """Register a scheduler that holds no lease and starts no job. Return the scope that stops it."""

    async def run_scheduler(task_status):
        with trio.CancelScope() as scope:
            async with PbsClient(harness.server.connect) as client, trio.open_nursery() as tasks:
                await tasks.start(client.wakeups.serve_wakeups)
                await client.poll_status()
                task_status.started(scope)
                while True:
                    await client.wakeups.wait_for_wakeup()
                    async with client.wakeups.open_cycle():
                        await trio.sleep(0.01)

    scope = await nursery.start(run_scheduler)
    await harness.advance_time(1)
    return scope


@pytest.mark.parametrize("is_privileged", [True, False])
async def test_an_unregistered_daemon_waits_for_pbs_sched(openpbs_harness, create_openpbs_host, nursery, is_privileged):
    openpbs_harness.server.set_clients_privileged(is_privileged)
    job = openpbs_harness.server.submit(walltime=600)
    pbs_sched = await register_pbs_sched(openpbs_harness, nursery)
    host = await create_openpbs_host("first").start_daemon()
    assert REGISTERED_MESSAGE in host.daemon.error_message
    write_count = count_writes(openpbs_harness)
    await openpbs_harness.advance_time(300)
    assert (job.state, count_writes(openpbs_harness)) == ("Q", write_count)
    pbs_sched.cancel()
    await openpbs_harness.advance_time(31)
    assert host.started_jobs == [job.id]


@pytest.mark.parametrize("is_privileged", [True, False])
async def test_an_unregistered_daemon_schedules_on_a_new_server_until_pbs_sched_registers(
    openpbs_harness, create_openpbs_host, nursery, is_privileged
):
    openpbs_harness.server.set_clients_privileged(is_privileged)
    host = await create_openpbs_host("first", poll_interval=3600).start_daemon()
    await assert_only_sender(openpbs_harness, host)
    await register_pbs_sched(openpbs_harness, nursery)
    job = openpbs_harness.server.submit(walltime=600)
    await openpbs_harness.advance_time(1)
    host.daemon.request_iteration()
    await openpbs_harness.advance_time(1)
    assert job.state == "Q"
    assert REGISTERED_MESSAGE in host.daemon.error_message
