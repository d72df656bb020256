"""Run the real daemon against the mock on a fake clock, with a sequence of faults that the seed determines.

python -m tests.faults.simulation 0 10000     # these seeds; prints each that fails
python -m tests.faults.simulation 4711        # one seed, with its trace
"""

import gc
import re
import sys
import time
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import trio
import trio.testing

from schedd.daemon.errors import unwrap_exception_group
from schedd.model.state import DEFERRALS, JOB_OVERRIDES, JOB_RESERVATIONS, UNCONFIRMED_STARTS, VIOLATIONS
from tests.faults.injector import FaultInjector
from tests.faults.invariants import InvariantChecker
from tests.faults.liveness import check_liveness
from tests.faults.site import RandomSite
from tests.support.daemon_harness import open_harness

DIALECTS = ("torque-2.5", "openpbs", "torque-6.1", "openpbs", "torque-2.1")
MAX_RECOVERY_SECONDS = 6000
"""The longest node back-off, plus the longest job deferral, plus the time to run all jobs sequentially."""
MAX_ITERATION_COUNT = 500
LIVENESS_SEED_INTERVAL = 10


async def check_invariants(seed, directory, trace):
    random = Random(seed)
    async with open_harness(DIALECTS[seed % len(DIALECTS)], directory, seed=seed) as harness:
        site = RandomSite(harness.server, random)
        checker = InvariantChecker(harness, site)
        injector = FaultInjector(harness, site, checker)
        with trio.CancelScope() as scope:
            harness.observers.append(lambda result, _: result.iteration > MAX_ITERATION_COUNT and scope.cancel())
            try:
                await run_history(harness, site, checker, injector)
            finally:
                trace += [site.settings, *site.jobs, *injector.trace, *harness.log_events]
        checker.check_invariant(not scope.cancelled_caught, f"more than {MAX_ITERATION_COUNT} iterations")
        checker.raise_violations()


def raise_exhausted_slot_limits(harness):
    """Run the `qalter` that a subjob's comment names, as TORQUE 2.5 needs after a failed start."""
    for job in harness.server.list_jobs("Q"):
        if match := re.search(r"qalter -t (%\d+) '(.+)'", job.comment or ""):
            harness.server.qalter(match[2], array=match[1])


async def run_history(harness, site, checker, injector):
    random = site.random
    for _ in range(random.randint(1, 4)):
        site.submit_job()
    if random.random() < 0.5:
        await random.choice([injector.corrupt_replies, injector.fail_node, injector.fail_starts_silently])()
    await harness.start_daemon(site.config)
    for _ in range(random.choice([3, 3, 4, 4, 4, 5, 5, 5, 6, 14])):
        await trio.sleep(random.choice([0, 1, 3, 10, 30]))
        await injector.inject_fault()
        if random.random() < 0.4:
            site.submit_job()
    await trio.sleep(random.choice([5, 20, 40, 40, 200]))
    await injector.clear_faults()

    deadline = trio.current_time() + MAX_RECOVERY_SECONDS
    while (unfinished_ids := [job.id for job in site.jobs if job.end_time is None]) and trio.current_time() < deadline:
        await trio.sleep(30)
        injector.release_holds()
        raise_exhausted_slot_limits(harness)
    checker.check_invariant(not unfinished_ids, "never finished", *unfinished_ids)
    await harness.stop_daemon()
    await harness.start_daemon()
    while harness.daemon.last_result is None and trio.current_time() < deadline:
        await trio.sleep(30)
    if not unfinished_ids:
        state = harness.daemon.state
        checker.check_usage(state)
        for field in (UNCONFIRMED_STARTS, DEFERRALS, JOB_RESERVATIONS, JOB_OVERRIDES, VIOLATIONS):
            entries = field.get_value(state)
            checker.check_invariant(not entries, "left in the scheduler state", field.stored_name, entries)


def simulate_seed(seed, directory, trace=None, run_check=check_invariants):
    # Seed the order in which trio runs ready tasks, as pytest-trio does.
    scheduler = trio._core._run
    previous_value, scheduler._ALLOW_DETERMINISTIC_SCHEDULING = scheduler._ALLOW_DETERMINISTIC_SCHEDULING, True
    scheduler._r.seed(seed)
    try:
        clock = trio.testing.MockClock(autojump_threshold=0)
        trio.run(run_check, seed, directory, [] if trace is None else trace, clock=clock)
    finally:
        scheduler._ALLOW_DETERMINISTIC_SCHEDULING = previous_value


def main(first_seed, end_seed=None):
    gc.freeze()
    gc.set_threshold(50_000)
    seeds, failure_count = range(first_seed, end_seed or first_seed + 1), 0
    for seed in seeds:
        trace = []
        try:
            with TemporaryDirectory() as directory:
                simulate_seed(seed, Path(directory) / "invariants", trace)
                if seed % LIVENESS_SEED_INTERVAL == 0:
                    simulate_seed(seed, Path(directory) / "liveness", trace, check_liveness)
        except Exception as error:
            if end_seed is None:
                raise
            error = unwrap_exception_group(error)
            failure_count += 1
            print(f"seed {seed}: {error!r}", flush=True)
        finally:
            if end_seed is None:
                print(*trace, sep="\n")
        if seed % 500 == 499:
            print(f"up to {seed}: {time.process_time():.0f} s of CPU", flush=True)
    print(f"{failure_count} of {len(seeds)} seeds failed, in {time.process_time():.0f} s of CPU")
    return bool(failure_count)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
