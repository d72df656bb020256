import dataclasses

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import protocol
from protocol import OPENPBS, TORQUE_2_5, TORQUE_6_1, Attribute, Failure, ProtocolError, StatusObject, dis
from protocol import replies as reply_types
from protocol.blocks import Listing

hypothesis_settings = settings(
    derandomize=True,
    max_examples=150,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)

texts = st.binary(max_size=30).map(dis.decode_text)
keys = st.sampled_from(["comment", "Resource_List.mem", "a1.b2", "x.", ""]) | texts
integers = st.integers(-(10**19), 10**19)
dialects = st.sampled_from(list(protocol.DIALECTS.values()))


def build_tuple_strategy(items):
    return st.lists(items, max_size=4).map(tuple)


attributes = build_tuple_strategy(st.builds(Attribute, keys, texts, st.integers(0, 12)))
objects = st.builds(StatusObject.of, st.integers(0, 11), texts, st.dictionaries(keys, texts, max_size=4))
FIELD_STRATEGIES = {
    "attributes": attributes,
    "criteria": attributes,
    "jobs": build_tuple_strategy(texts),
    "queries": build_tuple_strategy(texts),
    "objects": st.lists(objects, max_size=4),
    "counts": build_tuple_strategy(integers).map(lambda counts: counts * 4),
    "outcomes": build_tuple_strategy(st.tuples(texts, texts)),
    "failures": build_tuple_strategy(st.tuples(texts, integers)),
}


def build_message_strategy(message_type):
    by_type = {int: integers, str: texts, str | None: st.none() | texts}
    fields = [field for field in dataclasses.fields(message_type) if field.compare]
    return st.builds(
        message_type, **{field.name: FIELD_STRATEGIES.get(field.name, by_type.get(field.type)) for field in fields}
    )


def feed_in_chunks(decoder, next_message, data, chunk_size):
    results = []
    for start in range(0, len(data), chunk_size):
        decoder.feed(data[start : start + chunk_size])
        results.append(next_message())
    assert results[:-1] == [None] * (len(results) - 1)
    assert decoder.pending == 0
    return results[-1]


@pytest.mark.parametrize(
    ("value", "encoded"),
    [(0, b"+0"), (-3, b"-3"), (15, b"2+15"), (15001, b"5+15001"), (2**32 - 1, b"210+4294967295")],
)
def test_integer_is_prefixed_with_digit_count(value, encoded):
    assert dis.encode_integer(value) == encoded
    assert dis.read_integer(encoded, 0) == (value, len(encoded))


@hypothesis_settings
@given(dialects, st.data(), st.integers(1, 60))
def test_requests_round_trip(dialect, data, chunk_size):
    request_types = [cls for cls in dialect.request_types.values() if cls is not protocol.requests.Disconnect]
    request = data.draw(st.sampled_from(request_types).flatmap(build_message_strategy))
    decoder = protocol.RequestDecoder(dialect)
    encoded = protocol.encode_request(dialect, "alice", request)
    assert feed_in_chunks(decoder, decoder.next_request, encoded, chunk_size) == ("alice", request)


@hypothesis_settings
@given(
    dialects,
    st.sampled_from([reply_type for reply_type, _ in reply_types.REPLY_LAYOUTS.values()]).flatmap(
        build_message_strategy
    ),
    st.integers(1, 60),
)
def test_replies_round_trip(dialect, reply, chunk_size):
    decoder = protocol.ReplyDecoder(dialect)
    assert feed_in_chunks(decoder, decoder.next_reply, protocol.encode_reply(dialect, reply), chunk_size) == reply


@pytest.mark.parametrize(
    ("data", "offset", "message"),
    [
        (b"HTTP/1.1 400", 0, "expected digits"),
        (b"+2+2+0+0+1", 2, "protocol version is 2"),
        (b"+2+1+0+02+99", 12, "no reply choice 99"),
        (b"+2+1+0+0+7-1", 10, "negative"),
        (b"+2+1+0+0+79+999999999", 10, "exceeds the maximum"),
        (b"+2+1+0+0+69+999999999", 10, "exceeds the maximum"),
        (b"+2+1+0+0+6+1+2+1j6+999999", 17, "exceeds the maximum"),
        (b"+2+1+0+0+6+2+2+1j+0+2+1k+x", 25, "expected digits"),
        (b"+2+1299", 4, "99 digits"),
        (b"+2+1" + b"1" * 9, 4, "too many digit counts"),
    ],
)
@pytest.mark.parametrize("chunk_size", [1, 100])
def test_invalid_bytes_raise_with_offset(data, offset, message, chunk_size):
    decoder = protocol.ReplyDecoder(TORQUE_2_5)
    with pytest.raises(ProtocolError, match=message) as error_info:
        feed_in_chunks(decoder, decoder.next_reply, data + b" " * 40, chunk_size)
    assert error_info.value.offset == offset


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"PKTV1\0\0\xff\xff\xff\xff", "exceeds the maximum"),
        (protocol.encode_frame(b"+2+2+0+0+6+0+1"), "ends inside"),
        (protocol.encode_frame(b"+2+2+0+0+6+0+0+2+1j+0"), "trailing bytes"),
    ],
)
def test_frame_must_contain_exactly_one_reply(data, message):
    decoder = protocol.ReplyDecoder(OPENPBS)
    decoder.feed(data)
    with pytest.raises(ProtocolError, match=message):
        decoder.next_reply()


def test_listing_that_ends_in_error_decodes_as_error():
    decoder = protocol.ReplyDecoder(OPENPBS)
    error = reply_types.TextReply("System error", code=15010)
    decoder.feed(protocol.encode_frame(b"+2+2+0+0+6+1+1+2+1j+0") + protocol.encode_reply(OPENPBS, error))
    decoder.feed(protocol.encode_status(OPENPBS, []))
    assert decoder.next_reply() == error
    assert decoder.next_reply() == reply_types.StatusReply([])


def test_both_replies_to_resource_query_decode_by_header():
    decoder = protocol.ReplyDecoder(TORQUE_2_5)
    decoder.feed(b"+2+1+0+0+1+2+1+0+0+9+1+1+0+0+0")
    assert decoder.next_reply() == reply_types.EmptyReply()
    assert decoder.next_reply() == reply_types.ResourceReply((1, 0, 0, 0))


@pytest.mark.parametrize(
    ("version", "code"),
    [("2.1.8", 15041), ("2.4.16", 15041), ("2.5.2", 15042), ("2.5.13", 15043), ("3.0.6", 15043)],
)
def test_error_code_for_node_refusal_depends_on_release(version, code):
    dialect = protocol.refine_dialect(TORQUE_2_5, version)
    assert dialect.failure(code) is Failure.NODE_REFUSED
    assert dialect.code(Failure.UNKNOWN_JOB) == 15001


@pytest.mark.parametrize("dialect", protocol.DIALECTS.values())
def test_error_code_tables_round_trip(dialect):
    assert all(dialect.failure(dialect.code(failure)) is failure for failure in dialect.codes)
    assert dialect.failure(1) is Failure.OTHER


def test_dialect_is_detected_from_first_bytes():
    prefixes = [b"+2+", b"+2+15+15058", b"+2+2+0", b"PKTV1"]
    assert list(map(protocol.dialect_of_first_reply, prefixes)) == [None, TORQUE_2_5, TORQUE_6_1, OPENPBS]
    with pytest.raises(ProtocolError):
        protocol.dialect_of_first_reply(b"SSH-2.0")


polls = st.lists(
    st.dictionaries(
        st.sampled_from("abcdefghij"),
        st.dictionaries(st.sampled_from(["state", "status", "used.cput"]), st.sampled_from(["", "x", "y" * 12])),
    ),
    min_size=2,
    max_size=4,
)


@hypothesis_settings
@given(st.sampled_from([TORQUE_2_5, OPENPBS]), polls, st.sampled_from([3, 40, 10_000]))
def test_object_is_reused_if_and_only_if_only_volatile_values_differ(dialect, polls, chunk_size):
    def mask_volatile_values(values):
        return [(key, value if key == "state" else None) for key, value in values.items()]

    decoder = protocol.ReplyDecoder(dialect)
    previous, previous_poll = [], {}
    for poll in polls:
        decoder.compare_with(previous, protocol.Volatile({"status": (), "used.cput": ()}))
        encoded = protocol.encode_status(dialect, [protocol.encode_object(2, *item) for item in poll.items()], 3)
        reply = feed_in_chunks(decoder, decoder.next_reply, encoded, chunk_size)
        unchanged_names = {
            name
            for name in poll
            if name in previous_poll and mask_volatile_values(poll[name]) == mask_volatile_values(previous_poll[name])
        }
        assert [(status.name, status.attributes) for status in reply.objects] == list(poll.items())
        assert {
            status.name for status in reply.objects if any(status is previous_status for previous_status in previous)
        } == unchanged_names
        assert [status.name for status in reply.changed] == [name for name in poll if name not in unchanged_names]
        assert sorted(status.name for status in reply.removed) == sorted(previous_poll.keys() - poll.keys())
        assert reply.rearranged == (not isinstance(previous, Listing) or list(poll) != list(previous_poll))
        previous, previous_poll = reply.objects, poll
