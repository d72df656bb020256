"""Send readiness, status and watchdog notifications to systemd, as sd_notify(3) describes."""

import os
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress

import trio


class SystemdNotifier:
    """Does nothing unless `environment` sets NOTIFY_SOCKET."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        address = environment.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        microseconds = environment.get("WATCHDOG_USEC", "")
        is_own_watchdog = environment.get("WATCHDOG_PID") in (None, str(os.getpid()))
        self._watchdog_seconds = int(microseconds) / 1e6 if is_own_watchdog and microseconds.isdecimal() else 0
        self._status = ""

    def send_message(self, message: str) -> None:
        if self._address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto(message.encode(errors="replace"), socket.MSG_DONTWAIT, self._address)

    def set_status(self, text: str) -> None:
        """Set the line that `systemctl status` shows."""
        if text != self._status:
            self._status = text
            self.send_message(f"STATUS={' '.join(text.split())}")

    async def send_watchdog_pings(self, get_blocked_seconds: Callable[[], float]) -> None:
        """Ping the watchdog periodically, except while `get_blocked_seconds` exceeds its timeout."""
        while self._watchdog_seconds:
            if get_blocked_seconds() < self._watchdog_seconds:
                self.send_message("WATCHDOG=1")
            await trio.sleep(self._watchdog_seconds / 3)
