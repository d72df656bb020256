from collections.abc import Mapping
from typing import get_args

from schedd.model.codec import get_field_types
from schedd.model.state import (
    JOB_OVERRIDES,
    PAUSED,
    STATE_FIELDS,
    UNCONFIRMED_STARTS,
    USAGE_WINDOWS,
    VIOLATIONS,
    JobOverride,
    MappingField,
    SchedulerState,
)


def test_changes_apply_in_order_without_mutating_the_old_state():
    old = SchedulerState(job_overrides={"1": JobOverride(1), "2": JobOverride(2)})
    new = old.apply_changes(
        [
            JOB_OVERRIDES.delete_entry("1"),
            JOB_OVERRIDES.delete_entry("2"),
            JOB_OVERRIDES.set_entry("2", JobOverride(5)),
            PAUSED.set_value(True),
        ]
    )
    assert new == SchedulerState(job_overrides={"2": JobOverride(5)}, paused=True)
    assert old == SchedulerState(job_overrides={"1": JobOverride(1), "2": JobOverride(2)})
    assert new.usage is old.usage


def test_deleting_a_missing_entry_is_a_no_op():
    assert SchedulerState().apply_changes([UNCONFIRMED_STARTS.delete_entry("1")]) == SchedulerState()


def test_zero_is_a_valid_key_and_value():
    changes = [USAGE_WINDOWS.set_entry(0, {}), VIOLATIONS.set_entry("1 walltime", 0)]
    assert SchedulerState().apply_changes(changes) == SchedulerState(usage={0: {}}, violations={"1 walltime": 0})


def test_every_state_field_has_a_reference_of_its_declared_type():
    hints = get_field_types(SchedulerState)
    assert list(STATE_FIELDS) == list(hints)
    for stored_name, field in STATE_FIELDS.items():
        arguments = get_args(field.__orig_class__)
        assert hints[stored_name] == (Mapping[arguments] if isinstance(field, MappingField) else arguments[0])
