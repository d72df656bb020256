import pytest

from schedd.model.columnar.job_columns import AllocationColumn, JobColumn
from schedd.model.jobs import PendingSubjobs
from schedd.model.requests import ResourceRequest
from schedd.model.reservations import ReservationRequest
from schedd.model.snapshot import Snapshot
from tests.support.builders import (
    NOW,
    create_validated_plan,
    make_chunk,
    make_job,
    make_node,
    make_nodes,
    make_snapshot,
)
from tests.support.full_workloads import FullRandomWorkload
from tests.support.seeds import get_seeds


def get_comparable_contents(snapshot):
    """Return the contents of `snapshot` without interned ids and resource indexes, which depend on update order."""
    interners, resources = snapshot.interners, snapshot.cluster.resources

    def key_by_resource(amounts):
        return {name: amount for name, amount in zip(resources, amounts, strict=True) if amount}

    def resolve_interned_ids(row):
        for column_index, interner in (
            (JobColumn.CREDENTIALS, interners.credentials),
            (JobColumn.SHAPE, interners.shapes),
            (JobColumn.BLOCK_REASON, interners.block_reasons),
        ):
            row[column_index] = interner.values[row[column_index]]
        return row

    allocations = [
        (
            row[AllocationColumn.NODE],
            row[AllocationColumn.END_TIME],
            interners.credentials.values[row[AllocationColumn.CREDENTIALS]],
            key_by_resource(row[AllocationColumn.AMOUNTS :]),
        )
        for row in snapshot.allocations.columns.T.tolist()
    ]
    tables = (snapshot.pending, snapshot.active, snapshot.finished)
    return (
        (dict(snapshot.jobs), list(snapshot.nodes), snapshot.queues, snapshot.server, snapshot.cluster.limits),
        [
            ([*table.keys], [*table.items], list(map(resolve_interned_ids, table.columns.T.tolist())))
            for table in tables
        ],
        (
            [*snapshot.allocations.keys],
            [*snapshot.allocations.items],
            allocations,
            snapshot.node_columns.availability.tolist(),
        ),
        [
            list(map(key_by_resource, matrix.T.tolist()))
            for matrix in (snapshot.allocated, snapshot.node_columns.reported_usage, snapshot.cluster.capacity)
        ],
    )


@pytest.mark.parametrize("seed", get_seeds(8))
def test_an_updated_snapshot_equals_a_fresh_one_and_does_not_mutate_the_old_one(seed):
    workload = FullRandomWorkload(seed)
    for _ in range(10):
        old, before = workload.snapshot, get_comparable_contents(workload.snapshot)
        workload.advance_iteration(create_validated_plan(old, workload.config, workload.state, workload.now))
        assert get_comparable_contents(workload.snapshot) == get_comparable_contents(workload.build_fresh_snapshot())
        assert get_comparable_contents(old) == before


def test_interned_values_of_removed_jobs_do_not_accumulate():
    snapshot = make_snapshot(make_nodes(1), [])
    for poll_index in range(20):
        snapshot = snapshot.apply_updates(
            jobs=[make_job(index, user=f"user{poll_index}.{index}") for index in range(1000)]
        )
        assert len(snapshot.interners) < 11_000
    assert get_comparable_contents(snapshot) == get_comparable_contents(
        make_snapshot(make_nodes(1), list(snapshot.jobs.values())).apply_updates(queues=())
    )


def test_a_reservation_requests_resource_stays_indexed_when_the_nodes_change():
    request = ReservationRequest("R1", ResourceRequest((make_chunk(fpgas=1),)), ((NOW, NOW + 60),))
    snapshot = Snapshot.create_empty().apply_updates(nodes=make_nodes(1), reservation_requests=(request,))
    assert "fpgas" in snapshot.apply_updates(nodes=make_nodes(2)).cluster.resource_indexes


def test_jobs_with_equal_submit_times_are_sorted_by_job_number():
    names = ["9.head", "10[2].head", "10[10].head", "100.head"]
    snapshot = make_snapshot(make_nodes(1), [make_job(name) for name in reversed(names)])
    assert [job.id for job in snapshot.pending.items] == names
    assert len(set(snapshot.pending.columns[JobColumn.SERIAL].tolist())) == len(names)


@pytest.mark.parametrize(
    ("name", "expected_indexes"),
    [("a", [0]), ("A.example", [0]), ("a.other", []), ("b.example", [1]), ("c", []), ("h", [4, 5])],
)
def test_hosts_are_found_with_and_without_their_domain(name, expected_indexes):
    nodes = [
        *map(make_node, ["a.example", "b", "c.one", "c.two"]),
        make_node("h[0]", host="h"),
        make_node("h[1]", host="h"),
    ]
    assert make_snapshot(nodes, []).cluster.find_nodes(name) == expected_indexes


def test_removing_a_subjob_index_keeps_the_other_indexes():
    subjobs = PendingSubjobs(((0, 10, 3), (20, 21, 1))).remove_index(3).remove_index(20).remove_index(4)
    assert (list(subjobs.iterate_indexes()), subjobs.subjob_count) == ([0, 6, 9], 3)
