from schedd.config.service import DeferralSettings
from schedd.daemon.start_failures import MAX_NODE_BACKOFF_SECONDS, StartFailureHandler
from schedd.model.jobs import Job, JobCredentials
from schedd.model.requests import ResourceRequest, TaskAllocation, make_amounts
from schedd.model.snapshot import Snapshot
from schedd.model.state import NODE_BACKOFFS, SchedulerState
from schedd.policy.start_failures import find_excluded_nodes


class FailureSequence:
    """Failed starts on a cluster of `node_count` nodes, each in a batch of its own."""

    def __init__(self, node_count=16, **settings):
        self.state, self.now, self.settings = SchedulerState(), 1000, DeferralSettings(**settings)
        self.node_count = node_count

    def apply_batch(self, record_failures):
        handler = StartFailureHandler(self.state, self.settings, self.now, self.node_count)
        record_failures(handler)
        self.state = self.state.apply_changes(handler.changes.state_changes)

    def refuse_job(self, job_id, *nodes, user="alice", named_node=None):
        job = Job(job_id, JobCredentials(user), ResourceRequest(()))
        allocation = tuple(TaskAllocation(node, make_amounts(cores=1)) for node in nodes)
        self.apply_batch(lambda handler: handler.record_refusal(job, allocation, named_node, "refused"))

    def abort_job(self, job_id, node):
        job = Job(job_id, JobCredentials("alice"), ResourceRequest(()))
        self.apply_batch(lambda handler: handler.record_abort(job, node, "aborted"))

    def confirm_node_fault(self, node):
        self.apply_batch(lambda handler: handler.confirm_node_fault(node))

    def defer_job(self, job_id):
        self.apply_batch(lambda handler: handler.defer_job(job_id, "refused", can_hold=True))
        return self.state.deferrals[job_id]

    def advance_to_retry(self, job_id):
        self.now = max(self.state.deferrals[job_id].retry_times)

    @property
    def excluded_nodes(self):
        return {node for node, record in self.state.node_backoffs.items() if record.end_time > self.now}

    @property
    def deferred_jobs(self):
        return {job_id for job_id, record in self.state.deferrals.items() if record.end_time > self.now}


def test_the_third_refusal_defers_the_job_and_reopens_the_nodes():
    failures = FailureSequence()
    failures.refuse_job("a", "n1")
    failures.refuse_job("a", "n2")
    assert (failures.excluded_nodes, failures.deferred_jobs) == ({"n1"}, set())
    failures.refuse_job("a", "n3")
    assert (failures.excluded_nodes, failures.deferred_jobs) == (set(), {"a"})


def test_a_refusal_is_attributed_to_the_named_node_or_else_to_each_node_in_turn():
    failures = FailureSequence()
    failures.refuse_job("a", "n1", "n2", "n3", named_node="n3")
    assert failures.excluded_nodes == {"n3"}
    failures.refuse_job("b", "n4", "n5")
    failures.refuse_job("b", "n4", "n5")
    assert failures.state.deferrals["b"].refused_by == ("n4", "n5")


def test_a_job_that_only_faulty_nodes_have_refused_excludes_the_next_node():
    failures = FailureSequence()
    failures.refuse_job("a", "n1")
    failures.confirm_node_fault("n1")
    failures.refuse_job("a", "n2")
    assert failures.excluded_nodes == {"n1", "n2"}


def test_a_confirmed_node_is_excluded_with_exponential_backoff():
    failures, durations = FailureSequence(), []
    for index in range(8):
        failures.refuse_job(str(index), "n1")
        failures.confirm_node_fault("n1")
        durations.append(failures.state.node_backoffs["n1"].end_time - failures.now)
        failures.now += durations[-1]
    assert durations == [30, 60, 120, 240, 480, 960, MAX_NODE_BACKOFF_SECONDS, MAX_NODE_BACKOFF_SECONDS]


def test_starts_that_were_sent_together_are_one_failure_of_the_node():
    failures = FailureSequence()
    for job_id in "abcd":
        failures.refuse_job(job_id, "n1")
    assert failures.state.node_backoffs["n1"].end_time == failures.now + 15
    failures.confirm_node_fault("n1")
    assert failures.state.node_backoffs["n1"].end_time == failures.now + 30


def test_jobs_of_two_users_that_fail_on_the_same_nodes_are_both_deferred():
    failures = FailureSequence()
    for node in ("n1", "n2", "n3"):
        failures.refuse_job("a", node)
        failures.refuse_job("b", node, user="bob")
    assert (failures.excluded_nodes, failures.deferred_jobs) == (set(), {"a", "b"})


def test_unconfirmed_failures_exclude_at_most_a_quarter_of_the_nodes():
    failures = FailureSequence(node_count=8)
    for index in range(8):
        failures.refuse_job(str(index), f"n{index}")
    assert failures.excluded_nodes == {"n0", "n1"}
    failures.confirm_node_fault("n5")
    assert failures.excluded_nodes == {"n0", "n1", "n5"}


def test_a_deferred_job_excludes_no_node_and_tries_other_nodes_first():
    failures = FailureSequence()
    for node in ("n1", "n2", "n3"):
        failures.refuse_job("a", node)
    failures.now = failures.state.deferrals["a"].end_time
    snapshot = Snapshot.create_empty().apply_updates(jobs=[Job("a", JobCredentials("alice"), ResourceRequest(()))])
    assert dict(find_excluded_nodes(snapshot, failures.state, failures.now)) == {0: {"n1", "n2", "n3"}}
    failures.refuse_job("a", "n4")
    assert failures.excluded_nodes == set()


def test_refusals_by_a_confirmed_node_never_defer_the_job():
    failures = FailureSequence(node_count=1, count=0)
    failures.refuse_job("a", "n1")
    failures.confirm_node_fault("n1")
    for _ in range(20):
        failures.advance_to_retry("a")
        failures.refuse_job("a", "n1")
    assert failures.state.deferrals["a"].deferral_count == 0


def test_a_job_that_can_use_one_node_is_deferred_once_that_node_runs_another_job():
    failures = FailureSequence()
    failures.refuse_job("a", "n1")
    failures.advance_to_retry("a")
    failures.refuse_job("a", "n1")
    assert failures.deferred_jobs == set()
    failures.state = failures.state.apply_changes([NODE_BACKOFFS.delete_entry("n1")])
    failures.advance_to_retry("a")
    failures.refuse_job("a", "n1")
    assert failures.deferred_jobs == {"a"}


def test_a_job_that_keeps_failing_on_the_only_node_is_held():
    failures = FailureSequence(node_count=1, count=0)
    for _ in range(3):
        failures.now += 1000
        failures.refuse_job("a", "n1")
    assert failures.excluded_nodes == set()
    assert failures.state.deferrals["a"].held


def test_aborts_cause_a_longer_backoff_on_at_most_a_quarter_of_the_nodes():
    failures = FailureSequence(node_count=4)
    failures.abort_job("a", "n1")
    failures.abort_job("b", "n2")
    assert failures.excluded_nodes == {"n1"}
    failures.now += 600
    assert failures.excluded_nodes == set()
    failures.abort_job("c", "n1")
    assert failures.state.node_backoffs["n1"].end_time == failures.now + 1200


def test_a_deferral_grows_from_30_seconds_to_the_maximum_and_becomes_a_hold_after_the_count():
    failures = FailureSequence(longest=100, count=4)
    deferrals = [failures.defer_job("a") for _ in range(5)]
    assert [deferral.end_time - failures.now for deferral in deferrals] == [30, 60, 100, 100, 100]
    assert [deferral.held for deferral in deferrals] == [False] * 4 + [True]


def test_with_a_maximum_of_0_a_job_is_deferred_for_30_seconds_and_never_held():
    failures = FailureSequence(longest=0, count=0)
    deferrals = [failures.defer_job("a") for _ in range(3)]
    assert {(deferral.end_time - failures.now, deferral.held) for deferral in deferrals} == {(30, False)}
