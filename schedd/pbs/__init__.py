"""The pbs_server client, which converts status replies to model values and actions to requests."""

from schedd.pbs.address import ServerAddress, parse_address
from schedd.pbs.client import PbsClient
from schedd.pbs.wakeups import WakeupPortError, open_wakeup_port
from schedd.resource_manager import FailureSource, PollError

__all__ = [
    "FailureSource",
    "PbsClient",
    "PollError",
    "ServerAddress",
    "WakeupPortError",
    "open_wakeup_port",
    "parse_address",
]
