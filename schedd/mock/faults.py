"""Fault injection between the mock server and its clients."""

import random
from dataclasses import dataclass

from protocol import Dialect, ObjectKind, Request, encode_object, encode_reply, encode_status, replies, requests
from schedd.mock.cluster import MockCluster
from schedd.mock.scenario import FaultSpec

_REQUEST_TYPES: dict[str, type[Request] | tuple[type[Request], ...]] = {
    "any": Request,
    "status": (requests.StatusRequest, requests.SelectStatus, requests.SelectFullStatus),
    "status_server": requests.StatusServer,
    "status_queue": requests.StatusQueue,
    "status_node": requests.StatusNode,
    "status_job": (requests.StatusJob, requests.SelectStatus, requests.SelectFullStatus),
    "run": requests.RunJob,
    "modify": requests.ModifyJob,
    "hold": requests.HoldJob,
    "release": requests.ReleaseJob,
    "delete": (requests.DeleteJob, requests.DeleteJobList),
    "rerun": requests.RerunJob,
    "signal": requests.SignalJob,
    "preempt": requests.PreemptJobs,
    "resource_query": requests.ResourceQuery,
    "authenticate": (requests.Authenticate, requests.AuthenticateUser, requests.AuthenticateMunge),
    "register": requests.RegisterScheduler,
    "confirm": requests.ConfirmReservation,
}


@dataclass(eq=False)
class MockFault:
    spec: FaultSpec
    hit_count: int = 0
    is_active: bool = True

    def deactivate_fault(self) -> None:
        self.is_active = False


class MockFaultTable:
    def __init__(self, cluster: MockCluster, seed: int) -> None:
        self._cluster = cluster
        self._random = random.Random(seed)
        self._faults: list[MockFault] = []

    def add_fault(self, spec: FaultSpec) -> MockFault:
        fault = MockFault(spec)
        self._faults = [*(existing for existing in self._faults if existing.is_active), fault]
        if spec.duration is not None:
            self._cluster.timers.call_later_scaled(spec.duration, fault.deactivate_fault)
        return fault

    def clear_faults(self) -> None:
        self._faults = []

    def select_fault(self, request: Request) -> FaultSpec | None:
        for fault in self._faults:
            if (
                fault.is_active
                and self._matches_request(fault.spec, request)
                and self._random.random() < fault.spec.probability
            ):
                fault.hit_count += 1
                fault.is_active = fault.hit_count != fault.spec.times
                return fault.spec
        return None

    def _matches_request(self, spec: FaultSpec, request: Request) -> bool:
        request_name = "run" if spec.effect == "fail_start" else spec.request
        if not isinstance(request, _REQUEST_TYPES[request_name]):
            return False
        if spec.job is not None and getattr(request, "job", None) != self._cluster.resolve_job_id(spec.job):
            return False
        hosts = (term.lstrip("(").partition(":")[0] for term in getattr(request, "hosts", "").split("+"))
        return spec.node is None or spec.node in hosts

    def corrupt_reply(self, effect: str, dialect: Dialect, request: Request, reply: bytes) -> bytes:
        """Return the bytes to send instead of `reply` under the fault `effect`."""
        if effect in ("drop", "silence") or not reply:
            return b""
        if effect == "cut":
            return reply[: self._random.randrange(1, len(reply))]
        if effect == "garble":
            # DIS has no checksum, so no client could detect corruption that is confined to a string.
            return reply[: self._random.randrange(len(reply))].ljust(len(reply), b"\xff")
        if effect == "wrong_listing" and request.reply_type is replies.StatusReply:
            kind = ObjectKind.NODE if isinstance(request, requests.StatusQueue) else ObjectKind.QUEUE
            return encode_status(dialect, [encode_object(kind, "batch", {"started": "True"})])
        if effect in ("wrong_kind", "wrong_listing"):
            expects_empty_reply = request.reply_type is replies.EmptyReply
            return encode_reply(dialect, replies.StatusReply(()) if expects_empty_reply else replies.EmptyReply())
        return reply
