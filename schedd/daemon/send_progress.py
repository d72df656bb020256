"""Track how many starts of a batch have been sent, for recovery after a crash.

The whole batch is saved before its first start is sent. One transaction per start would take longer than the request,
so the 1-based position of the latest start is written to a file without fsync, which survives a process crash.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from schedd.model.state import UNCONFIRMED_STARTS, SchedulerState, StateChange

FILE_NAME = "sent-starts"


@contextmanager
def open_progress_writer(state_directory: Path) -> Iterator[Callable[[int], None]]:
    """Yield a function that stores the position of the start that is about to be sent."""

    def write_position(position: int) -> None:
        # A full disk must not stop scheduling.
        with suppress(OSError):
            os.pwrite(descriptor, position.to_bytes(8), 0)

    descriptor = -1
    with suppress(OSError):
        descriptor = os.open(state_directory / FILE_NAME, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        yield write_position
    finally:
        with suppress(OSError):
            os.close(descriptor)


def discard_unsent_starts(state: SchedulerState, state_directory: Path) -> list[StateChange]:
    """Return changes that delete the starts in `state` that the previous process never sent."""
    try:
        content = (state_directory / FILE_NAME).read_bytes()
    except OSError:
        content = b""
    sent_position = int.from_bytes(content)
    return [
        UNCONFIRMED_STARTS.set_entry(job_id, start._replace(batch_position=0))
        if not content or start.batch_position <= sent_position
        else UNCONFIRMED_STARTS.delete_entry(job_id)
        for job_id, start in state.unconfirmed_starts.items()
        if start.batch_position
    ]
