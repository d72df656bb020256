"""Keys that occur more than once in one object of a status reply."""

import pytest

import protocol
from protocol import ObjectKind, Operator, encode_attribute, encode_object_head, encode_status


def decode_object(key_value_pairs):
    attributes = [encode_attribute(key, value, Operator.INCREASE) for key, value in key_value_pairs]
    encoded = encode_object_head(ObjectKind.SERVER, "head", len(attributes)) + b"".join(attributes)
    decoder = protocol.ReplyDecoder(protocol.TORQUE_2_5)
    decoder.feed(encode_status(protocol.TORQUE_2_5, [encoded]))
    return decoder.next_reply().objects[0]


@pytest.mark.parametrize(
    "key",
    [
        *("max_run", "max_run_res.mem", "max_run_soft", "max_run_res_soft.mem", "max_queued"),
        *("max_queued_res.mem", "queued_jobs_threshold", "queued_jobs_threshold_res.mem"),
    ],
)
def test_every_entry_of_an_entity_limit_is_kept(key):
    status = decode_object([(key, "[o:PBS_ALL=3]"), ("max_run_res.ncpus", "[u:ann=1]"), (key, "[u:bob=2]")])
    assert status.attributes == {key: "[o:PBS_ALL=3],[u:bob=2]", "max_run_res.ncpus": "[u:ann=1]"}


def test_another_repeated_key_has_its_last_value_and_all_are_available():
    status = decode_object([("resources_used.cput", "1"), ("queue", "batch"), ("resources_used.cput", "2")])
    assert status.attributes == {"resources_used.cput": "2", "queue": "batch"}
    assert (status.get_values("resources_used.cput"), status.get_values("absent")) == (["1", "2"], [])
