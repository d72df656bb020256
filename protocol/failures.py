"""The errors that a server replies with, the source of each, and its code in each dialect."""

from enum import Enum


class Blame(Enum):
    """The source of an error."""

    STALE_VIEW = "stale view"
    NODE = "node"
    JOB = "job"
    REQUEST = "our request"
    CREDENTIALS = "credentials"
    SERVER = "server"


class Failure(Enum):
    """Columns: the source, the server's message, and the code in TORQUE up to 2.4, from 2.5.3, and in OpenPBS."""

    # fmt: off
    UNKNOWN_JOB =         Blame.STALE_VIEW, "Unknown Job Id", 15001, 15001, 15001
    UNKNOWN_ATTRIBUTE =   Blame.REQUEST, "Undefined attribute", 15002, 15002, 15002
    READ_ONLY =           Blame.CREDENTIALS, "Cannot set attribute, read only", 15003, 15003, 15003
    INVALID_REQUEST =     Blame.JOB, "Invalid request", 15004, 15004, 15004
    UNKNOWN_REQUEST =     Blame.REQUEST, "Unknown request", 15005, 15005, 15005
    NOT_PERMITTED =       Blame.CREDENTIALS, "Unauthorized Request", 15007, 15007, 15007
    HOST_NOT_ALLOWED =    Blame.CREDENTIALS, "Access from host not allowed", 15008, 15010, 15008
    SYSTEM =              Blame.SERVER, "System error", 15010, 15012, 15010
    INTERNAL =            Blame.SERVER, "Internal server error", 15011, 15013, 15011
    UNKNOWN_SIGNAL =      Blame.REQUEST, "Unknown/illegal signal name", 15013, 15015, 15013
    BAD_VALUE =           Blame.REQUEST, "Illegal attribute or resource value", 15014, 15016, 15014
    JOB_RUNNING =         Blame.JOB, "Cannot modify attribute while job running", 15015, 15017, 15015
    WRONG_STATE =         Blame.STALE_VIEW, "Request invalid for state of job", 15016, 15018, 15016
    UNKNOWN_QUEUE =       Blame.REQUEST, "Unknown queue", 15018, 15020, 15018
    BAD_CREDENTIAL =      Blame.CREDENTIALS, "Invalid credential", 15019, 15021, 15019
    EXPIRED_CREDENTIAL =  Blame.CREDENTIALS, "Expired credential", 15020, 15022, 15020
    QUEUE_DISABLED =      Blame.JOB, "Queue is not enabled", 15021, 15023, 15021
    BAD_USER =            Blame.JOB, "Bad UID for job execution", 15023, 15025, 15023
    UNSUPPORTED =         Blame.CREDENTIALS, "No support for requested service", 15029, 15031, 15029
    UNKNOWN_RESOURCE =    Blame.REQUEST, "Unknown resource type", 15035, 15037, 15035
    OVER_QUEUE_LIMITS =   Blame.JOB, "Job exceeds queue resource limits", 15036, 15038, 15036
    NOT_RERUNNABLE =      Blame.JOB, "job is not rerunnable", 15038, 15040, 15038
    NODE_REFUSED =        Blame.NODE, "Execution server rejected request", 15041, 15043, 15041
    STAGE_IN =            Blame.JOB, "Stage-in of files failed", 15043, 15045, 15043
    RESOURCES_BUSY =      Blame.STALE_VIEW, "Resource temporarily unavailable", 15044, 15046, 15044
    BAD_GROUP =           Blame.JOB, "Bad GID for job execution", 15045, 15047, 15045
    UNDECODABLE =         Blame.REQUEST, "Bad DIS based Request Protocol", 15056, 15058, 15056
    TIED_TO_HOSTS =       Blame.JOB, "Job is tied to the hosts of an earlier run", 15057, 15059, 15057
    SHUTTING_DOWN =       Blame.SERVER, "Request not allowed: Server shutting down", 15060, 15062, 15060
    UNKNOWN_NODE =        Blame.REQUEST, "Unknown node", 15062, 15064, None
    UNKNOWN_VNODE =       Blame.STALE_VIEW, "Unknown node", None, None, 15062
    UNKNOWN_NODE_ATTRIBUTE = Blame.REQUEST, "Unknown node-attribute", 15063, 15065, 15063
    NO_NODES =            Blame.STALE_VIEW, "Server has no node list", 15064, 15066, 15064
    NODE_UNREACHABLE =    Blame.NODE, "Server could not connect to MOM", 15070, 15072, 15070
    TIMEOUT =             Blame.NODE, "Time out", 15082, 15085, None
    UNKNOWN_ARRAY =       Blame.STALE_VIEW, "Unknown array id", None, 15082, None
    JOB_VANISHED =        Blame.STALE_VIEW, "Job not found", None, 15086, None
    OUT_OF_MEMORY =       Blame.SERVER, "Server is out of memory", None, 15091, None
    SOCKET_CLOSED =       Blame.SERVER, "Server lost a connection", None, 15099, None
    QUEUE_UNAVAILABLE =   Blame.SERVER, "Queue is not available", None, 15103, None
    JOB_RECYCLED =        Blame.STALE_VIEW, "Job is being removed", None, 15126, None
    GPU_PROHIBITED =      Blame.NODE, "GPU is in prohibited mode", None, 15172, None
    NODE_DELETED =        Blame.STALE_VIEW, "Node has been deleted", None, 15173, None
    SISTERS_UNREACHABLE = Blame.NODE, "Cannot reach the job's other hosts", None, 15108, None
    MOM_DOWN =            Blame.NODE, "MOM is down", None, 15110, None
    NODE_DOWN =           Blame.NODE, "Node is down", None, 15132, None
    SERVER_BUSY =         Blame.SERVER, "Server is too busy", None, 15134, None
    NO_SUCH_CONNECTION =  Blame.SERVER, "Client connection not found", None, 15135, None
    UNKNOWN_RESERVATION = Blame.STALE_VIEW, "Unknown Reservation Id", None, None, 15084
    RESERVATION_PASSED =  Blame.STALE_VIEW, "Bad time specification", None, None, 15086
    CANNOT_SAVE =         Blame.SERVER, "Server cannot save the job", None, None, 15161
    BAD_EXEC_VNODE =      Blame.REQUEST, "Node specification error", None, None, 15089
    NO_SCHEDULER =        Blame.SERVER, "Could not contact Scheduler", None, None, 15099
    HOOK_REFUSED =        Blame.JOB, "Request rejected by a hook", None, None, 15136
    JOB_FINISHED =        Blame.STALE_VIEW, "Job has finished", None, None, 15139
    HISTORY_OFF =         Blame.REQUEST, "PBS is not configured to maintain job history", None, None, 15140
    JOB_ALTERED =         Blame.STALE_VIEW, "Job was altered in this cycle", None, None, 15157
    HOOK_REJECTED =       Blame.JOB, "Job rejected by a hook", None, None, 15169
    HOOK_REQUEUED =       Blame.JOB, "Job requeued by a hook", None, None, 15170
    HOOK_DELETED =        Blame.JOB, "Job deleted by a hook", None, None, 15171
    UNKNOWN_SCHEDULER =   Blame.CREDENTIALS, "Unknown Scheduler", None, None, 15213
    SCHEDULER_CONNECTED = Blame.CREDENTIALS, "Scheduler already connected", None, None, 15230
    OTHER =               Blame.JOB, "Unrecognised error", None, None, None
    # fmt: on

    def __init__(self, blame: Blame, wording: str, *codes: int | None) -> None:
        self.blame = blame
        self.wording = wording
        self.codes = codes


def _get_codes(column_index: int) -> dict[Failure, int]:
    return {failure: code for failure in Failure if (code := failure.codes[column_index]) is not None}


_LAST_STABLE_CODE = 15007

OLD_TORQUE_CODES = _get_codes(0)
TORQUE_2_5_0_CODES = {failure: code + (code > _LAST_STABLE_CODE) for failure, code in OLD_TORQUE_CODES.items()}
TORQUE_CODES = _get_codes(1)
# Release 4 reassigned the codes above that of TIMEOUT.
TORQUE_2_5_CODES = {failure: code for failure, code in TORQUE_CODES.items() if code <= TORQUE_CODES[Failure.TIMEOUT]}
OPENPBS_CODES = _get_codes(2)
