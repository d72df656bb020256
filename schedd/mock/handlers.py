"""Handlers for the requests on jobs, nodes, reservations and settings."""

import re
from collections.abc import Callable, Iterable
from functools import singledispatchmethod

from protocol import Attribute, Failure, ObjectKind, Operator, Reply, Request, Trigger, replies, requests
from protocol.requests import ManagerCommand
from schedd.mock import admission, job_lifecycle, reservations, status
from schedd.mock.attribute_format import format_counters, format_reservation_attributes, format_resource_attributes
from schedd.mock.cluster import MockCluster
from schedd.mock.job_start import MockStartAttempt
from schedd.mock.placement import find_first_fit, parse_nodes
from schedd.mock.records import MockJob, MockNode
from schedd.mock.status import build_attribute_filter
from schedd.mock.values import MAX_CORES, MockRequestError, is_true, parse_amount, parse_duration, parse_indices

SUCCESS_REPLY = replies.EmptyReply()

_SLEEP_PATTERN = re.compile(r"\bsleep\s+(\d{1,9})\b", re.ASCII)
_FATAL_SIGNALS = {"TERM": 15, "KILL": 9, "INT": 2, "15": 15, "9": 9}
_NONFATAL_SIGNALS = {"HUP", "USR1", "USR2", "CONT", "STOP", "TSTP", "NULL", "0"}
_STRING_RESOURCES = {"resources_available.tid", "resources_available.exec_vnode"}


def _build_change_dict(attributes: Iterable[Attribute]) -> dict[str, str]:
    return {key: "" if operator == Operator.UNSET else value for key, value, operator in attributes}


def change_settings(cluster: MockCluster, settings: dict[str, str], changes: dict[str, str]) -> None:
    """Apply `changes` to the `settings` of the server, a queue or a node. An empty value removes an attribute."""
    was_scheduling = cluster.is_scheduling
    parse_duration(changes.get("job_history_duration") or "0")
    for key, value in changes.items():
        if value:
            settings[key] = value.title() if value.lower() in ("true", "false") else value
        else:
            settings.pop(key, None)
    if cluster.is_scheduling and not was_scheduling:
        cluster.notify_scheduler(Trigger.SCHEDULING_ON)


def _apply_operators(settings: dict[str, str], attributes: Iterable[Attribute]) -> dict[str, str]:
    """Return the changes that `attributes` make to `settings`. `+=` and `-=` edit a string by substring."""
    changes: dict[str, str] = {}
    for key, value, operator in attributes:
        current = changes.get(key, settings.get(key, ""))
        if operator == Operator.INCREASE and key == "scheduling":
            changes[key] = str(is_true(current) or is_true(value))
        elif operator == Operator.INCREASE and key in _STRING_RESOURCES:
            changes[key] = current + value
        elif operator == Operator.DECREASE and key in _STRING_RESOURCES:
            changes[key] = current.replace(value, "")
        else:
            changes[key] = "" if operator == Operator.UNSET else value
    return changes


class MockRequestHandler:
    """Handles the requests of one connection."""

    def __init__(
        self, cluster: MockCluster, status_encoder: status.StatusEncoder, get_busy_seconds: Callable[[], float]
    ) -> None:
        self.user = ""
        self.fail_silently = False
        self._cluster = cluster
        self._status_encoder = status_encoder
        self._get_busy_seconds = get_busy_seconds
        self._submitted_job: MockJob | None = None

    def _encode_objects(
        self, request: requests.StatusRequest, kind: ObjectKind, objects: dict[str, dict[str, str]]
    ) -> bytes:
        return self._status_encoder.encode_objects(kind, objects, build_attribute_filter(request.attributes))

    @singledispatchmethod
    def handle_request(self, request: Request) -> Reply | bytes:
        """Return the reply to `request`, encoded if it is a status. Types without a handler always succeed."""
        return SUCCESS_REPLY

    @handle_request.register
    def _handle_status_server(self, request: requests.StatusServer) -> bytes:
        cluster, attribute_filter = self._cluster, build_attribute_filter(request.attributes)
        attributes = {"server_state": "Active" if cluster.is_scheduling else "Idle", **format_counters(cluster, "")}
        if cluster.is_scheduling and cluster.scheduler_settings.get("state") == "scheduling":
            attributes["server_state"] = "Scheduling"
        if attribute_filter and "mock_busy_seconds" in attribute_filter:
            attributes["mock_busy_seconds"] = f"{self._get_busy_seconds():.6f}"
        return self._encode_objects(request, ObjectKind.SERVER, {cluster.name: attributes | cluster.settings})

    @handle_request.register
    def _handle_status_queue(self, request: requests.StatusQueue) -> bytes:
        cluster = self._cluster
        names = [request.name] if request.name else cluster.queues
        queues = {name: cluster.get_queue(name) | format_counters(cluster, name) for name in names}
        return self._encode_objects(request, ObjectKind.QUEUE, queues)

    @handle_request.register
    def _handle_status_node(self, request: requests.StatusNode) -> bytes:
        if not self._cluster.nodes:
            raise MockRequestError(Failure.NO_NODES, "node list is empty")
        return self._status_encoder.encode_nodes(
            self._find_nodes(request.name), build_attribute_filter(request.attributes)
        )

    def _find_nodes(self, name: str) -> Iterable[MockNode]:
        nodes = self._cluster.nodes.values()
        if name in ("", ":ALL"):
            return nodes
        if name.startswith(":"):
            return [node for node in nodes if name[1:] in node.properties]
        return [self._cluster.get_node(name)]

    @handle_request.register
    def _handle_status_job(self, request: requests.StatusJob) -> bytes:
        cluster, name, extension = self._cluster, request.name, request.extension or ""
        if not name[:1].isdigit():
            jobs = status.list_visible_jobs(cluster, extension)
            if queue := name.partition("@")[0]:
                cluster.get_queue(queue)
                jobs = [job for job in jobs if job.queue == queue]
        elif cluster.is_openpbs and "x" in extension and name in cluster.jobs:
            jobs = [cluster.jobs[name]]
        else:
            jobs = [cluster.get_listed_job(name)]
            if jobs[0].is_array and not cluster.is_openpbs and "summarize_arrays" not in extension:
                jobs = [subjob for subjob in jobs[0].subjobs if subjob.id in cluster.jobs]
        mark_arrays = cluster.is_openpbs and "t" in extension
        implicit_attributes = (Attribute("array_indices_remaining"),) if mark_arrays and request.attributes else ()
        return self._status_encoder.encode_jobs(
            jobs, build_attribute_filter(request.attributes + implicit_attributes), mark_arrays=mark_arrays
        )

    def _filter_jobs(self, criteria: Iterable[Attribute], extension: str | None) -> list[MockJob]:
        jobs = status.list_visible_jobs(self._cluster, extension or "", is_select=True)
        for criterion in criteria:
            jobs = [job for job in jobs if status.matches_criterion(self._cluster, job, criterion)]
        return jobs

    @handle_request.register
    def _handle_select_status(self, request: requests.SelectStatus) -> bytes:
        jobs = self._filter_jobs(request.criteria, request.extension)
        return self._status_encoder.encode_jobs(jobs, build_attribute_filter(request.attributes))

    @handle_request.register
    def _handle_select_full_status(self, request: requests.SelectFullStatus) -> bytes:
        return self._status_encoder.encode_jobs(self._filter_jobs(request.criteria, request.extension), None)

    @handle_request.register
    def _handle_select_jobs(self, request: requests.SelectJobs) -> Reply:
        return replies.SelectReply(tuple(job.id for job in self._filter_jobs(request.criteria, request.extension)))

    @handle_request.register
    def _handle_status_reservation(self, request: requests.StatusReservation) -> bytes:
        cluster = self._cluster
        matches = (
            [reservations.get_reservation(cluster, request.name)] if request.name else cluster.reservations.values()
        )
        attributes = {reservation.id: format_reservation_attributes(cluster, reservation) for reservation in matches}
        return self._encode_objects(request, ObjectKind.RESERVATION, attributes)

    @handle_request.register
    def _handle_status_scheduler(self, request: requests.StatusScheduler) -> bytes:
        cluster = self._cluster
        server_settings = {key: cluster.settings.get(key, "") for key in ("scheduling", "scheduler_iteration")}
        # A new server reports `idle` although no scheduler has registered.
        attributes = {"sched_host": cluster.name, "state": "idle", **server_settings, **cluster.scheduler_settings}
        return self._encode_objects(request, ObjectKind.SCHEDULER, {"default": attributes})

    @handle_request.register
    def _handle_status_resource(self, request: requests.StatusResource) -> bytes:
        is_numeric = "p" in (request.extension or "")
        attributes = {
            name: format_resource_attributes(resource_type, flags)
            if is_numeric
            else {"type": resource_type, "flag": flags}
            for name, (resource_type, flags) in self._cluster.resources.items()
            if request.name in ("", name)
        }
        return self._encode_objects(request, ObjectKind.RESOURCE, attributes)

    @handle_request.register
    def _run_job(self, request: requests.RunJob) -> Reply:
        attempt = MockStartAttempt(self._cluster, self._cluster.get_listed_job(request.job), records_violations=True)
        attempt.start_job(request.hosts, wait=type(request) is requests.RunJob, fail_silently=self.fail_silently)
        return SUCCESS_REPLY

    @handle_request.register
    def _modify_job(self, request: requests.ModifyJob) -> Reply:
        cluster, changes = self._cluster, _build_change_dict(request.attributes)
        job = cluster.get_listed_job(request.job)
        if cluster.is_openpbs and job.index is not None:
            raise MockRequestError(Failure.INVALID_REQUEST)
        status.check_job_attributes(cluster, (key.partition(".")[0] for key in changes))
        job_lifecycle.alter_job(cluster, job, changes)
        if request.extension and "%" in request.extension:
            admission.set_slot_limit(cluster, job, request.extension)
        return SUCCESS_REPLY

    @handle_request.register
    def _hold_job(self, request: requests.HoldJob) -> Reply:
        job = self._cluster.get_listed_job(request.job)
        admission.hold_job(self._cluster, job, _parse_hold_types(request), self.user)
        return SUCCESS_REPLY

    @handle_request.register
    def _release_job(self, request: requests.ReleaseJob) -> Reply:
        job = self._cluster.get_listed_job(request.job)
        admission.change_holds(self._cluster, job, remove=_parse_hold_types(request))
        return SUCCESS_REPLY

    @handle_request.register
    def _delete_job(self, request: requests.DeleteJob) -> Reply:
        job = self._cluster.get_listed_job(request.job)
        if (request.extension or "").startswith("delpurge="):
            job_lifecycle.purge_job(self._cluster, job)
            return SUCCESS_REPLY
        _, has_range, indices = (request.extension or "").partition("array_range=")
        selected_indices = set(parse_indices(indices)) if has_range else set()
        subjobs = [target for target in job.subjobs if target.index in selected_indices and target.end_time is None]
        for target in subjobs if has_range else [job]:
            job_lifecycle.delete_job(self._cluster, target)
        return SUCCESS_REPLY

    @handle_request.register
    def _delete_job_list(self, request: requests.DeleteJobList) -> Reply:
        failures = []
        for job_id in request.jobs:
            try:
                job_lifecycle.delete_job(self._cluster, self._cluster.get_listed_job(job_id))
            except MockRequestError as error:
                failures.append((job_id, self._cluster.dialect.code(error.failure)))
        return replies.DeleteReply(tuple(failures), code=failures[-1][1] if failures else 0)

    @handle_request.register
    def _rerun_job(self, request: requests.RerunJob) -> Reply:
        job = self._cluster.get_listed_job(request.job)
        job_lifecycle.rerun_job(self._cluster, job, force=request.extension == "force")
        return SUCCESS_REPLY

    @handle_request.register
    def _signal_job(self, request: requests.SignalJob) -> Reply:
        cluster, job = self._cluster, self._cluster.get_listed_job(request.job)
        signal = request.signal.removeprefix("SIG").removeprefix("admin-")
        if signal == "suspend":
            job_lifecycle.suspend_job(cluster, job)
        elif signal == "resume":
            job_lifecycle.resume_job(cluster, job, records_violations=True)
        elif job.state not in "RS":
            raise MockRequestError(Failure.WRONG_STATE)
        elif signal in _FATAL_SIGNALS:
            job_lifecycle.finish_job(cluster, job, 256 + _FATAL_SIGNALS[signal])
        elif signal not in _NONFATAL_SIGNALS:
            raise MockRequestError(Failure.UNKNOWN_SIGNAL)
        return SUCCESS_REPLY

    @handle_request.register
    def _preempt_jobs(self, request: requests.PreemptJobs) -> Reply:
        outcomes = tuple((job_id, job_lifecycle.preempt_job(self._cluster, job_id)) for job_id in request.jobs)
        return replies.PreemptReply(outcomes, code=int(any(method == "000" for _, method in outcomes)))

    @handle_request.register
    def _locate_job(self, request: requests.LocateJob) -> Reply:
        self._cluster.get_listed_job(request.job)
        return replies.LocateReply(self._cluster.name)

    @handle_request.register
    def _query_resources(self, request: requests.ResourceQuery) -> Reply:
        available = tuple(map(self._count_available_nodes, request.queries))
        return replies.ResourceReply(available + (0,) * 3 * len(available))

    def _count_available_nodes(self, query: str) -> int:
        if "=" not in query:
            return sum(not node.flags and node.get_free_amount() > 0 for node in self._cluster.nodes.values())
        selected_nodes: set[MockNode] = set()
        try:
            for node_request in parse_nodes(query.partition("=")[2]):
                selected_nodes.update(find_first_fit(self._cluster, node_request, selected_nodes))
        except MockRequestError as error:
            return 0 if error.failure is Failure.RESOURCES_BUSY else replies.NEVER_AVAILABLE
        return len(selected_nodes)

    @handle_request.register
    def _handle_manager(self, request: requests.Manager) -> Reply:
        cluster, changes = self._cluster, _build_change_dict(request.attributes)
        if request.command == ManagerCommand.UNSET:
            changes = dict.fromkeys(changes, "")
        if (request.command, request.kind) == (ManagerCommand.CREATE, ObjectKind.QUEUE):
            cluster.queues.setdefault(request.name, {"queue_type": "Execution"})
        elif request.command not in (ManagerCommand.SET, ManagerCommand.UNSET):
            raise MockRequestError(Failure.UNSUPPORTED, "the mock supports only set, unset and create queue")
        if request.kind == ObjectKind.SERVER:
            if request.command == ManagerCommand.SET:
                changes = _apply_operators(cluster.settings, request.attributes)
            change_settings(cluster, cluster.settings, changes)
            if cluster.is_openpbs and is_true(changes.get("scheduling", "")):
                cluster.notify_scheduler(Trigger.SCHEDULING_ON)
        elif request.kind == ObjectKind.QUEUE:
            change_settings(cluster, cluster.get_queue(request.name), changes)
        elif request.kind == ObjectKind.SCHEDULER:
            change_settings(cluster, cluster.scheduler_settings, changes)
            cluster.notify_scheduler(Trigger.RECONFIGURE)
        elif request.kind == ObjectKind.NODE:
            for node in self._find_nodes(request.name):
                for attribute in request.attributes:
                    self._change_node(node, attribute._replace(value=changes[attribute.key] and attribute.value))
        else:
            raise MockRequestError(Failure.INVALID_REQUEST)
        return SUCCESS_REPLY

    def _change_node(self, node: MockNode, change: Attribute) -> None:
        node.cached_status = None
        if change.key == "state":
            flags = set(change.value.split(",")) - {"free", ""}
            base_flags = node.flags if change.operator in (Operator.INCREASE, Operator.APPEND) else set()
            node.flags = node.flags - flags if change.operator == Operator.DECREASE else base_flags | flags
        elif change.key in ("np", "resources_available.ncpus"):
            node.capacity["ncpus"] = min(parse_amount(change.value), MAX_CORES)
        elif change.key == "properties":
            node.properties = list(filter(None, change.value.split(",")))
        else:
            change_settings(self._cluster, node.attributes, {change.key: change.value})

    @handle_request.register
    def _queue_job(self, request: requests.QueueJob) -> Reply:
        cluster, values = self._cluster, _build_change_dict(request.attributes)
        job = self._submitted_job = admission.prepare_job(cluster, self.user, request.queue, values)
        admission.check_queue_accepts(cluster, job, job.queue)
        if "executable" not in values:
            return replies.QueuedReply(job.id)
        arguments = re.sub(r"<[^>]*>", " ", values.get("argument_list", ""))
        self._parse_script_runtime(f"{values['executable']} {arguments}")
        return self._commit_job()

    def _get_submitted_job(self) -> MockJob:
        if self._submitted_job is None:
            raise MockRequestError(Failure.UNKNOWN_JOB)
        return self._submitted_job

    def _parse_script_runtime(self, script: str) -> None:
        """Set the submitted job's run time from a `sleep` command in `script`, which is never executed."""
        if match := _SLEEP_PATTERN.search(script):
            self._get_submitted_job().runtime = int(match[1])

    @handle_request.register
    def _handle_job_script(self, request: requests.JobScript) -> Reply:
        self._parse_script_runtime(request.script)
        if isinstance(request, requests.JobScript2) or ":C:" in (request.extension or ""):
            reply = self._commit_job()
            return reply if self._cluster.is_openpbs else SUCCESS_REPLY
        return SUCCESS_REPLY

    @handle_request.register
    def _handle_ready_to_commit(self, request: requests.ReadyToCommit) -> Reply:
        return replies.ReadyReply(self._get_submitted_job().id)

    @handle_request.register
    def _handle_commit(self, request: requests.Commit) -> Reply:
        return self._commit_job()

    def _commit_job(self) -> Reply:
        job = self._get_submitted_job()
        if job.state == "T":
            self._cluster.get_queue(job.queue)
            admission.commit_job(self._cluster, job)
        return replies.CommittedReply(job.id)

    @handle_request.register
    def _submit_reservation(self, request: requests.SubmitReservation) -> Reply:
        reservation = reservations.submit_reservation(self._cluster, self.user, _build_change_dict(request.attributes))
        return replies.TextReply(f"{reservation.id} UNCONFIRMED")

    @handle_request.register
    def _confirm_reservation(self, request: requests.ConfirmReservation) -> Reply:
        reservation = reservations.get_reservation(self._cluster, request.reservation)
        if (request.extension or "").startswith("PBS_RESV_CONFIRM_SUCCESS"):
            reservations.confirm_reservation(self._cluster, reservation, request.hosts, request.start)
        elif reservation.state == reservations.UNCONFIRMED:
            reservations.delete_reservation(self._cluster, reservation)
        return SUCCESS_REPLY

    @handle_request.register
    def _delete_reservation(self, request: requests.DeleteReservation) -> Reply:
        reservations.delete_reservation(self._cluster, reservations.get_reservation(self._cluster, request.reservation))
        return SUCCESS_REPLY


def _parse_hold_types(request: requests.JobChange) -> set[str]:
    return set(_build_change_dict(request.attributes).get("Hold_Types", "u")) & set("uos")
