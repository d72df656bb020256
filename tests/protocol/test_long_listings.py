"""Listings of many blocks that change randomly between polls."""

import re
from random import Random

import pytest

import protocol
from protocol import OPENPBS, TORQUE_2_5, Volatile, patterns
from protocol.blocks import MIN_OBJECTS_PER_BLOCK

VOLATILE = Volatile({"status": [re.compile(rb"size=\d+;")], "remaining": ()})


def make_random_attributes(random):
    values = {"state": random.choice("QRH"), "name": "x" * random.randint(0, 120)}
    return values | random.choice([{}, {}, {"status": "size=1;", "end": "y"}, {"remaining": "5"}])


def get_stable_parts(values):
    return {key: value.partition(";")[0] for key, value in values.items() if key != "remaining"}, list(values)


def mutate_listing(listing, random, job_ids):
    items = [(name, dict(values)) for name, values in listing.items()]
    for _, values in items:
        for key in VOLATILE.marks.keys() & values:
            size = 2 if random.random() < 0.02 else 1
            values[key] = f"size={size};" + "+0" * random.randint(0, 60)
    for _ in range(random.choice([0, 1, 8])):
        index, target_index = random.randrange(len(items) + 1), random.randrange(len(items) + 1)
        selected = items[index : index + random.choice([1, 1, 50])]
        match random.choice(["remove", "insert", "change", "move"]):
            case "remove":
                del items[index : index + len(selected)]
            case "insert":
                items[index:index] = [
                    (next(job_ids), make_random_attributes(random)) for _ in range(random.choice([1, 50]))
                ]
            case "change":
                items[index : index + len(selected)] = [(name, make_random_attributes(random)) for name, _ in selected]
            case "move":
                del items[index : index + len(selected)]
                items[target_index:target_index] = selected
    return dict(items)


def decode_listing(dialect, previous, listing, chunk_size=1 << 20):
    decoder = protocol.ReplyDecoder(dialect)
    decoder.compare_with(previous, VOLATILE)
    data = protocol.encode_status(dialect, [protocol.encode_object(2, *item) for item in listing.items()], 70)
    for start in range(0, len(data), chunk_size):
        decoder.feed(data[start : start + chunk_size])
        reply = decoder.next_reply()
    return reply


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("dialect", [TORQUE_2_5, OPENPBS], ids=lambda dialect: dialect.name)
def test_only_changed_objects_are_decoded(dialect, seed, monkeypatch):
    monkeypatch.setattr(patterns.PATTERN_CACHE, "_patterns", [])
    random, job_ids = Random(seed), map("{}.head".format, range(10**6))
    previous_listing, previous = {}, ()
    listing = {next(job_ids): make_random_attributes(random) for _ in range(300)}
    for _ in range(15):
        reply = decode_listing(dialect, previous, listing, random.choice([97, 5000, 1 << 20]))
        expected_changed = [
            name
            for name in listing
            if name not in previous_listing
            or get_stable_parts(listing[name]) != get_stable_parts(previous_listing[name])
        ]
        assert [(status.name, status.attributes) for status in reply.objects] == list(listing.items())
        assert [status.name for status in reply.changed] == expected_changed
        assert sorted(status.name for status in reply.removed) == sorted(previous_listing.keys() - listing.keys())
        assert reply.rearranged == (list(listing) != list(previous_listing))
        assert len(reply.objects.blocks) <= len(listing) // MIN_OBJECTS_PER_BLOCK + 1
        previous_listing, previous, listing = listing, reply.objects, mutate_listing(listing, random, job_ids)


def test_shuffled_listing_keeps_all_objects():
    random = Random(1)
    listing = {f"{number}.head": {"state": "Q"} for number in range(2000)}
    shuffled = dict(random.sample(list(listing.items()), 1990))
    reply = decode_listing(TORQUE_2_5, decode_listing(TORQUE_2_5, (), listing).objects, shuffled)
    assert [status.name for status in reply.objects] == list(shuffled)
    assert {status.name for status in reply.removed} == listing.keys() - shuffled.keys()
