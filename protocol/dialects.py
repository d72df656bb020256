"""The differences between the servers' wire formats: headers, request numbers and error codes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from construct import Struct

from protocol import failures, requests
from protocol.dis import BoundedText, ConstantInteger, Flag, Integer, ProtocolError
from protocol.failures import Failure
from protocol.requests import Request

_SHARED_REQUESTS: dict[int, type[Request]] = {
    1: requests.QueueJob,
    3: requests.JobScript,
    4: requests.ReadyToCommit,
    5: requests.Commit,
    6: requests.DeleteJob,
    7: requests.HoldJob,
    8: requests.LocateJob,
    9: requests.Manager,
    11: requests.ModifyJob,
    13: requests.ReleaseJob,
    14: requests.RerunJob,
    15: requests.RunJob,
    16: requests.SelectJobs,
    18: requests.SignalJob,
    19: requests.StatusJob,
    20: requests.StatusQueue,
    21: requests.StatusServer,
    58: requests.StatusNode,
    59: requests.Disconnect,
}
_TORQUE_2_REQUESTS: dict[int, type[Request]] = {
    **_SHARED_REQUESTS,
    23: requests.AsyncRunJob,
    24: requests.ResourceQuery,
    28: requests.AsyncModifyJob,
    49: requests.AuthenticateUser,
    51: requests.SelectFullStatus,
    61: requests.AuthenticateMunge,
}
_TORQUE_6_REQUESTS: dict[int, type[Request]] = {
    **_TORQUE_2_REQUESTS,
    29: requests.QueueJob2,
    30: requests.Commit2,
    31: requests.JobScript2,
    64: requests.SelectStatus,
}
_OPENPBS_REQUESTS: dict[int, type[Request]] = {
    **_SHARED_REQUESTS,
    0: requests.Connect,
    23: requests.UnansweredRunJob,
    51: requests.SelectStatus,
    70: requests.SubmitReservation,
    71: requests.StatusReservation,
    72: requests.DeleteReservation,
    75: requests.ConfirmReservation,
    80: requests.DeferredReply,
    81: requests.StatusScheduler,
    82: requests.StatusResource,
    93: requests.PreemptJobs,
    95: requests.Authenticate,
    96: requests.AsyncModifyJob,
    97: requests.AsyncRunJob,
    98: requests.RegisterScheduler,
    100: requests.DeleteJobList,
}


@dataclass(frozen=True, eq=False)
class Dialect:
    name: str
    header_version: int
    request_types: Mapping[int, type[Request]] = field(repr=False)
    codes: Mapping[Failure, int] = field(repr=False)
    framed: bool = False
    """Whether each message is wrapped in a frame."""

    @property
    def is_openpbs(self) -> bool:
        return self.framed

    def failure(self, code: int) -> Failure:
        """Return the meaning of the non-zero reply `code`."""
        return self._failure_by_code.get(code, Failure.OTHER)

    def code(self, failure: Failure) -> int:
        """Return the error code for `failure`, or that of `Failure.SYSTEM` if this dialect has none."""
        return self.codes.get(failure) or self.codes[Failure.SYSTEM]

    def layout(self, request_type: type[Request]) -> Struct:
        if self.is_openpbs and request_type is requests.SelectJobs:
            return requests.OPENPBS_SELECT_LAYOUT
        return request_type.layout

    @cached_property
    def request_numbers(self) -> Mapping[type[Request], int]:
        return {request_type: number for number, request_type in self.request_types.items()}

    @cached_property
    def request_header(self) -> Struct:
        return Struct(*self._preamble, "number" / Integer, "user" / BoundedText(256 if self.framed else 32))

    @cached_property
    def reply_header(self) -> Struct:
        more = ["more" / Flag] if self.framed else []
        return Struct(*self._preamble, "code" / Integer, "auxiliary" / Integer, "choice" / Integer, *more)

    @property
    def _preamble(self) -> tuple[ConstantInteger, ConstantInteger]:
        return ConstantInteger(2, "the protocol type"), ConstantInteger(self.header_version, "the protocol version")

    @cached_property
    def _failure_by_code(self) -> Mapping[int, Failure]:
        return {code: failure for failure, code in self.codes.items()}


TORQUE_2_1 = Dialect("torque-2.1", 1, _TORQUE_2_REQUESTS, failures.OLD_TORQUE_CODES)
TORQUE_2_5_0 = Dialect("torque-2.5.0", 1, _TORQUE_2_REQUESTS, failures.TORQUE_2_5_0_CODES)
TORQUE_2_5 = Dialect("torque-2.5", 1, _TORQUE_2_REQUESTS, failures.TORQUE_2_5_CODES)
TORQUE_6_1 = Dialect("torque-6.1", 2, _TORQUE_6_REQUESTS, failures.TORQUE_CODES)
OPENPBS = Dialect("openpbs", 2, _OPENPBS_REQUESTS, failures.OPENPBS_CODES, framed=True)

DIALECTS = {dialect.name: dialect for dialect in (TORQUE_2_1, TORQUE_2_5_0, TORQUE_2_5, TORQUE_6_1, OPENPBS)}

_DIALECT_BY_PREFIX = {b"+2+1": TORQUE_2_5, b"+2+2": TORQUE_6_1, b"PKTV": OPENPBS}


def dialect_of_first_reply(data: bytes) -> Dialect | None:
    """Detect the dialect from `data`, the reply to a StatusServer sent as TORQUE_6_1. None if `data` is too short."""
    for prefix, dialect in _DIALECT_BY_PREFIX.items():
        if prefix.startswith(data[:4]):
            return dialect if len(data) >= 4 else None
    raise ProtocolError(f"no PBS server starts its reply with {data[:4]!r}", 0)


def refine_dialect(dialect: Dialect, pbs_version: str) -> Dialect:
    """Return the variant of `dialect` for `pbs_version`. Only those with version 1 headers differ, in error codes."""
    release = tuple(int(number) for number in re.findall(r"\d{1,6}", pbs_version)[:3])
    if dialect.header_version != 1 or not release:
        return dialect
    if release < (2, 5):
        return TORQUE_2_1
    return TORQUE_2_5_0 if release < (2, 5, 3) else TORQUE_2_5
