"""The pattern fast path gives the same results as `read_attributes`, also for invalid bytes."""

import random

import pytest

import protocol
from protocol import TORQUE_2_5, ProtocolError, StatusObject, patterns
from protocol.replies import StatusReply

VALUES = ("", "0", "Q", "+0", "a+0", "n1/0+n2/0", "2+10", "é\udcff", "x" * 9, "x" * 10, "x" * 100, "x" * 1200)
KEYS = ("job_state", "exec_host", "Resource_List.nodes")


def decode_reply(data):
    decoder = protocol.ReplyDecoder(TORQUE_2_5)
    decoder.feed(data)
    try:
        return decoder.next_reply()
    except ProtocolError as error:
        return str(error)


@pytest.mark.parametrize("seed", range(5))
def test_pattern_cache_changes_no_result(seed, monkeypatch):
    random_source = random.Random(seed)
    objects = [
        StatusObject.of(
            2, f"{number}.head", {key: random_source.choice(VALUES) for key in KEYS[: random_source.randint(2, 3)]}
        )
        for number in range(40)
    ]
    valid_reply = protocol.encode_reply(TORQUE_2_5, StatusReply(objects))
    indexes = [index for index, byte in enumerate(valid_reply) if byte != ord("x")]
    replies = [valid_reply] + [
        valid_reply[:index] + random_source.choice((b"", b"+", b"-", b"0", b"2", b"+0")) + valid_reply[index + 1 :]
        for index in random_source.sample(indexes, 150)
    ]
    monkeypatch.setattr(patterns.PATTERN_CACHE, "_patterns", [])
    monkeypatch.setattr(patterns, "_COMPILE_THRESHOLD", float("inf"))
    expected = list(map(decode_reply, replies))
    monkeypatch.setattr(patterns, "_COMPILE_THRESHOLD", 1)
    assert list(map(decode_reply, replies)) == expected
    assert expected[0].objects == objects
    assert len(patterns.PATTERN_CACHE._patterns) >= 2
