"""A daemon runs for months, so the planner's caches must not grow with the number of iterations."""

import gc

from schedd.config.settings import Config
from schedd.model.cluster import Cluster
from schedd.model.columnar.job_columns import InternTables
from schedd.model.snapshot import Snapshot
from schedd.model.state import SchedulerState
from schedd.planner import create_plan
from schedd.planner.resources.node_table import NodeTable
from schedd.planner.resources.reservation_index import ReservationIndex
from tests.support.builders import NOW, make_config, make_job, make_nodes

TRACKED_TYPES = (Snapshot, Cluster, InternTables, Config, NodeTable, ReservationIndex)


def count_instances():
    gc.collect()
    types = [type(value) for value in gc.get_objects() if type(value) in TRACKED_TYPES]
    return {tracked_type.__name__: types.count(tracked_type) for tracked_type in TRACKED_TYPES}


def list_pending_ids(plan):
    return [job.id for job, _ in plan.iterate_pending_jobs()]


def test_old_clusters_configs_and_snapshots_are_freed():
    snapshot, initial_counts = Snapshot.create_empty(), count_instances()
    for iteration in range(60):
        jobs = [make_job(1, user=f"user{iteration}"), make_job(2, cores=1000)]
        snapshot = snapshot.apply_updates(nodes=make_nodes(2, cores=iteration + 1), jobs=jobs)
        config = make_config(reservations={"r": {"tasks": 1}})
        assert list_pending_ids(create_plan(snapshot, config, SchedulerState(), NOW)) == ["2"]
    growth = {name: count - initial_counts[name] for name, count in count_instances().items()}
    assert growth["Snapshot"] <= 0
    assert max(growth.values()) <= 10, growth
