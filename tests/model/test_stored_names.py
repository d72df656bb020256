from dataclasses import dataclass
from typing import NamedTuple

import pytest
from pydantic import TypeAdapter

from schedd.model.stored_names import store_as, to_stored_dict


@store_as("at why")
class ExampleEvent(NamedTuple):
    event_time: int
    message: str = ""


@store_as("first rest")
@dataclass(frozen=True, slots=True)
class ExampleLog:
    first_event: ExampleEvent
    later_events: tuple[ExampleEvent, ...] = ()


def test_records_are_written_by_stored_name():
    assert to_stored_dict(ExampleEvent(1, "down")) == {"at": 1, "why": "down"}


def test_records_are_read_by_stored_name_or_position():
    actual = TypeAdapter(ExampleLog).validate_python(
        {"first": {"at": 1, "why": "down"}, "rest": [{"at": 2}, [3, "up"]]}
    )
    assert actual == ExampleLog(ExampleEvent(1, "down"), (ExampleEvent(2), ExampleEvent(3, "up")))


def test_attribute_names_are_rejected():
    with pytest.raises(ValueError, match=r"first\.at"):
        TypeAdapter(ExampleLog).validate_python({"first": {"event_time": 1}})


def test_every_field_needs_a_stored_name():
    with pytest.raises(ValueError, match="longer"):
        store_as("at")(ExampleEvent)
