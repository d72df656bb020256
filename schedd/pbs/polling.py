"""Polling the server's status and applying it to the snapshot.

All listings are fetched before the snapshot is updated, so a failed or cancelled poll leaves it unchanged.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from functools import partial

import structlog

from protocol import StatusObject
from protocol.replies import StatusReply
from schedd.executor import Executor
from schedd.model.jobs import PENDING_STATES, Job, ResourcesUsed
from schedd.model.snapshot import Snapshot
from schedd.pbs import values
from schedd.pbs.driver import ServerDriver
from schedd.pbs.listings import ListingCache
from schedd.pbs.pool import ConnectionPool
from schedd.resource_manager import UsageJobIds

log = structlog.get_logger()

_MAX_LOGGED_NAMES = 10
_MAX_SINGLE_USAGE_QUERIES = 20
_EXECUTOR_CHANGE_THRESHOLD = 1000
"""Fewer changes are faster to apply on the thread that decoded them, and block the event loop for milliseconds."""
_UNCHANGED_JOBS_PER_CHANGE = 50
"""Unchanged jobs add to the estimated cost too, because one resized node causes all jobs to be reindexed."""


class Poller:
    def __init__(self, driver: ServerDriver, pool: ConnectionPool, snapshot: Snapshot) -> None:
        self.driver = driver
        self.snapshot = snapshot
        self._listings = ListingCache(pool)
        self._definitions: Hashable = None
        self._ignored_ids: set[str] = set()
        """Listed jobs that are not in the snapshot."""
        self._usage: dict[str, ResourcesUsed] = {}
        self._had_duplicate_names = False

    async def poll_status(
        self, with_node_metrics: bool, usage_job_ids: UsageJobIds, executor: Executor | None
    ) -> Snapshot:
        driver, listings = self.driver, self._listings
        replies = {
            query.name: await listings.fetch_listing(query, update_volatile=with_node_metrics)
            for query in driver.cluster_queries
        }
        definitions = driver.read_definitions(replies)
        replies["jobs"] = await listings.fetch_listing(driver.job_query, full_refresh=definitions != self._definitions)
        await driver.fetch_details(listings, replies["jobs"].changed)
        usage_statuses = await self._fetch_usage(usage_job_ids, replies)
        build_snapshot = partial(self._build_snapshot, replies, definitions, usage_statuses, with_node_metrics)
        change_count = sum(len(reply.changed) + len(reply.removed) for reply in replies.values())
        change_count += len(usage_statuses) + len(self.snapshot.jobs) // _UNCHANGED_JOBS_PER_CHANGE
        if executor and change_count > _EXECUTOR_CHANGE_THRESHOLD:
            return await executor(build_snapshot)
        return build_snapshot()

    async def _fetch_usage(self, job_ids: UsageJobIds, replies: dict[str, StatusReply]) -> Sequence[StatusObject]:
        """Return the usage status of `job_ids`. If that takes a full listing, add it to `replies`."""
        query = self.driver.usage_query
        if job_ids != "all" and len(job_ids) <= _MAX_SINGLE_USAGE_QUERIES:
            return [status for job_id in job_ids for status in await self._listings.fetch_object(query, job_id)]
        listing = replies["usage"] = await self._listings.fetch_listing(query)
        if job_ids == "all":
            return listing.objects
        requested_ids = set(job_ids)
        return [status for status in listing.objects if status.name in requested_ids]

    def _build_snapshot(
        self,
        replies: dict[str, StatusReply],
        definitions: Hashable,
        usage_statuses: Iterable[StatusObject],
        with_node_metrics: bool,
    ) -> Snapshot:
        driver, listing, previous_jobs = self.driver, replies["jobs"], self.snapshot.jobs
        if definitions != self._definitions:
            driver.reset_readers(definitions)
            removed_ids, self._ignored_ids = previous_jobs.keys() - {status.name for status in listing.objects}, set()
        else:
            removed_ids = {status.name for status in listing.removed}
        # If an exception interrupts the update, the next poll must be a full refresh.
        self._definitions = None
        self._listings.store_listings({})

        self._ignored_ids -= removed_ids
        jobs: dict[str, Job] = {}
        for status in listing.changed:
            job = driver.read_job(status)
            # The decoder compares bytes, so the values would only occupy memory.
            status.values = ()
            if job is None:
                removed_ids.add(status.name)
                self._ignored_ids.add(status.name)
            else:
                self._ignored_ids.discard(job.id)
                jobs[job.id] = job
        driver.adjust_jobs(jobs, removed_ids, previous_jobs)
        self._update_usage(jobs, removed_ids, usage_statuses)
        cluster = driver.read_cluster_status(replies, with_node_metrics)
        self.snapshot = self.snapshot.apply_updates(
            jobs=jobs.values(),
            removed_ids=removed_ids,
            server=cluster.server,
            queues=cluster.queues,
            nodes=cluster.nodes,
            node_metrics=cluster.node_metrics,
            reservations=cluster.reservations,
            reservation_requests=cluster.reservation_requests,
        )
        # Objects are compared by name, so a listing with duplicate names cannot be the next poll's baseline.
        has_duplicate_names = self._has_duplicate_names(listing, replies["nodes"])
        if not has_duplicate_names:
            self._definitions = definitions
            self._listings.store_listings(replies)
        elif not self._had_duplicate_names:
            log.warning("listed_twice", jobs=_list_duplicates(listing), nodes=_list_duplicates(replies["nodes"]))
        self._had_duplicate_names = has_duplicate_names
        return self.snapshot

    def _has_duplicate_names(self, jobs: StatusReply, nodes: StatusReply) -> bool:
        return len(self.snapshot.jobs) + len(self._ignored_ids) != len(jobs.objects) or (
            nodes.rearranged and len({status.name for status in nodes.objects}) != len(nodes.objects)
        )

    def _update_usage(self, jobs: dict[str, Job], removed_ids: set[str], statuses: Iterable[StatusObject]) -> None:
        """Put each job whose usage changed into `jobs`. Usage that is not in `statuses` is cleared, never stale."""
        usage = {
            status.name: resources_used
            for status in statuses
            if (resources_used := values.parse_resources_used(status.attributes, self.driver.word_bytes))
        }
        for job_id in (usage.keys() | self._usage.keys()) - removed_ids:
            if job := jobs.get(job_id) or self.snapshot.jobs.get(job_id):
                resources_used = None if job.state in PENDING_STATES else usage.get(job_id)
                if resources_used != job.resources_used:
                    jobs[job_id] = job._replace(resources_used=resources_used)
        self._usage = usage


def _list_duplicates(listing: StatusReply) -> list[str]:
    counts = Counter(status.name for status in listing.objects).most_common(_MAX_LOGGED_NAMES)
    return [values.replace_surrogates(name) for name, count in counts if count > 1]
