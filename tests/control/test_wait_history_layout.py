"""The stored wait history is read by reason name, whichever reason codes existed when it was written."""

import struct

import pytest

from schedd.control.history.waits import WaitHistory
from schedd.model.reasons import ReasonCode

CURRENT_NAMES = [reason_code.value for reason_code in ReasonCode]


def encode_history(names):
    """Job 7 was held for 100 s and has had a job reservation since time 1000. Job 8 was held for 40 s, and runs."""

    def encode_record(serial, reason_index, held_seconds):
        seconds = [held_seconds if name == "held" else 0 for name in names]
        return struct.pack(f"<q{len(names) + 3}I", serial, 1000, reason_index, *seconds, 0)

    return {
        "kinds": " ".join(names).encode(),
        "0": encode_record(7, names.index("held"), 0) + encode_record(8, len(names), 40),
        "1": encode_record(7, names.index("booked"), 100),
    }


@pytest.mark.parametrize(
    "names",
    [CURRENT_NAMES, CURRENT_NAMES[::-1], CURRENT_NAMES[1:], ["removed", *CURRENT_NAMES], ["booked", "held"]],
    ids=["same", "reordered", "added", "removed", "few"],
)
def test_wait_times_survive_a_change_of_reason_codes_and_the_next_save(names):
    stored = encode_history(names)
    for _ in range(2):
        waits = WaitHistory()
        waits.load_entries(stored)
        assert waits.get_wait_seconds(7, 1030) == {ReasonCode.HELD: 100, ReasonCode.JOB_RESERVATION: 30}
        assert waits.get_wait_seconds(8, 1030) == {ReasonCode.HELD: 40}
        stored = {key: value for key, value in {**stored, **waits.collect_changes(False)}.items() if value is not None}
    assert stored["kinds"].decode().split() == CURRENT_NAMES
