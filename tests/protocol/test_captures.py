"""The codec against traffic recorded from real servers, which catches errors that encoder and decoder share."""

import json
from pathlib import Path

import pytest

import protocol
from protocol import replies, requests

CAPTURES = Path(__file__).parent / "captures"
CAPTURE_NAMES = sorted(str(path.relative_to(CAPTURES)) for path in CAPTURES.glob("*/*.jsonl"))
MALFORMED_NOTES = (
    "wrong protocol",
    "request type",
    "minus zero",
    "leading zero",
    "33-character",
    "Connect, unprivileged",
    "AsySignalJob",
)


def read_capture(name):
    """Yield the dialect, sender, note and bytes of each message in `name`, with the parts of a listing joined."""
    dialect = protocol.DIALECTS[Path(name).parent.name]
    earlier_parts = b""
    for line in map(json.loads, (CAPTURES / name).read_text(encoding="utf-8").splitlines()):
        data = line["data"].encode("latin-1")
        if dialect.framed and data[11:].startswith(b"+2+2+0+0+6+1"):
            earlier_parts += data
        elif "not DIS" not in line["note"] and "missing extension" not in line["note"]:
            yield dialect, line["from"], line["note"], earlier_parts + data
            earlier_parts = b""


def decode_chunks(dialect, sender, note, chunks):
    if "scheduler command" in note or "end of cycle" in note:
        decoder = protocol.CommandDecoder()
        next_message = decoder.next_command
    elif sender == "client":
        decoder = protocol.RequestDecoder(dialect)
        next_message = decoder.next_frame if "munge token" in note else decoder.next_request
    else:
        decoder = protocol.ReplyDecoder(dialect)
        next_message = decoder.next_frame if "authentication accepted" in note else decoder.next_reply
    messages = []
    for chunk in chunks:
        decoder.feed(chunk)
        while (message := next_message()) is not None:
            messages.append(message)
    assert decoder.pending == 0, note
    return messages


def decode_capture(name):
    return [
        message
        for dialect, sender, note, data in read_capture(name)
        for message in decode_chunks(dialect, sender, note, [data])
    ]


def is_malformed(dialect, sender, note, data):
    if sender != "client":
        return False
    if dialect.framed:
        return "request (49)" in note or "no frame" in note
    is_other_dialect = data.startswith((b"+2+12+64", b"+2+%d" % (3 - dialect.header_version)))
    return is_other_dialect or any(marker in note for marker in MALFORMED_NOTES)


@pytest.mark.parametrize("name", CAPTURE_NAMES)
def test_every_message_decodes_whole_and_byte_by_byte(name):
    for dialect, sender, note, data in set(read_capture(name)):
        if is_malformed(dialect, sender, note, data):
            with pytest.raises(protocol.ProtocolError):
                decode_chunks(dialect, sender, note, [data])
            continue
        messages = decode_chunks(dialect, sender, note, [data])
        assert messages, note
        assert decode_chunks(dialect, sender, note, (data[index : index + 1] for index in range(len(data)))) == messages
        assert decode_chunks(dialect, sender, note, [data + data]) == messages * 2


@pytest.mark.parametrize("name", [name for name in CAPTURE_NAMES if "errors-framing" not in name])
def test_requests_encode_to_the_bytes_that_real_clients_sent(name):
    for dialect, sender, note, data in read_capture(name):
        if sender != "client" or is_malformed(dialect, sender, note, data):
            continue
        # These two 6.1 clients encode a number with a redundant prefix or miscount a size.
        if dialect is protocol.TORQUE_6_1 and ("trqauthd" in note or "qstat" in note):
            continue
        (message,) = decode_chunks(dialect, sender, note, [data])
        if isinstance(message, protocol.ReceivedRequest):
            header_size = 7 if dialect.framed else 0
            assert protocol.encode_request(dialect, *message)[header_size:] == data[header_size:], note


def test_multi_part_listing_is_one_reply():
    (listing,) = [message for message in decode_capture("openpbs/partial-status.jsonl") if hasattr(message, "objects")]
    assert [job.name for job in listing.objects] == [f"7[{index}].head" for index in range(1, 503)]


def test_resource_reply_distinguishes_never_available_from_zero():
    messages = decode_capture("torque-2.5/no-nodes.jsonl")
    assert messages[2].request == requests.ResourceQuery(("nodes", "nodes=1"))
    assert messages[3].available == (0, replies.NEVER_AVAILABLE)


def test_qrun_command_has_job_id():
    assert protocol.SchedulerCommand(11, "18.head") in decode_capture("openpbs/registered-scheduler.jsonl")
