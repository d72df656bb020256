"""Every setting, and every choice of one, has a case in which changing only that setting changes a result."""

from typing import Literal, get_args, get_origin

import pytest

from schedd.config.settings import Config
from schedd.config.validation import find_section_class
from schedd.model.codec import get_type_arguments
from tests.policy import cases_credentials, cases_nodes, cases_order, cases_reservations, cases_service
from tests.support.policy_cases import merge_settings

PLAN_CASES = [*cases_order.CASES, *cases_credentials.CASES, *cases_nodes.CASES, *cases_reservations.CASES]
SETTING_CHANGES = [
    *((f"{case.scenario.base_settings};{case.base_settings}", case.change) for case in PLAN_CASES),
    *((case.base_settings, case.change) for case in cases_service.CASES),
]


@pytest.mark.parametrize("case", PLAN_CASES, ids=lambda case: case.change)
def test_the_setting_changes_the_decision(case):
    assert case.before != case.after
    assert case.observe(case.scenario.create_plan(case.base_settings)) == case.before
    assert case.observe(case.scenario.create_plan(case.base_settings, case.change)) == case.after


@pytest.mark.parametrize("case", cases_service.CASES, ids=lambda case: case.change)
def test_the_setting_changes_the_service(case, tmp_path_factory):
    assert case.before != case.after
    for change, expected in (("", case.before), (case.change, case.after)):
        assert case.observe(merge_settings(case.base_settings, change), tmp_path_factory.mktemp("case")) == expected


def list_choices(annotation):
    if get_origin(annotation) is Literal:
        return set(get_args(annotation))
    return set().union(*map(list_choices, get_type_arguments(annotation)))


def iterate_declared_settings(section=Config, prefix=""):
    """Yield each setting without entry names (`users.limits.jobs.hard`), and each choice (`policy=easy`)."""
    for name, field in section.model_fields.items():
        if subsection := find_section_class(field.annotation):
            yield from iterate_declared_settings(subsection, f"{prefix}{name}.")
        else:
            yield prefix + name
            # The default choice is covered by the `before` side of a case.
            yield from (
                f"{prefix}{name}={choice}" for choice in list_choices(field.annotation) if choice != field.default
            )


def iterate_set_values(values, section=Config, prefix=""):
    """Yield (setting, value as text) for the TOML `values`. A list or a table also yields a pair per entry."""
    if not isinstance(values, dict):
        values = {next(iter(section.model_fields)): values}
    for name, value in values.items():
        annotation = section.model_fields[name].annotation
        if subsection := find_section_class(annotation):
            entries = value.values() if get_origin(annotation) is dict else value
            for entry in entries if get_origin(annotation) in (dict, tuple) else [value]:
                yield from iterate_set_values(entry, subsection, f"{prefix}{name}.")
        else:
            if isinstance(value, list | dict):
                yield from ((prefix + name, str(entry)) for entry in value)
            yield prefix + name, str(value)


def get_changed_settings(base_settings, change):
    """Return the setting and the choices that `change` sets to other values than `base_settings` does."""
    before = set(iterate_set_values(merge_settings(base_settings)))
    changes = set(iterate_set_values(merge_settings(base_settings, change))) - before
    settings = {setting for setting, _ in changes}
    # A case that changes two settings tests neither, unless one requires the other.
    assert len(settings) == 1 or settings == {"reservations.period", "reservations.dates"}, change
    return settings | {f"{setting}={value}" for setting, value in changes}


def list_untested_settings(setting_changes):
    covered = set().union(*(get_changed_settings(*setting_change) for setting_change in setting_changes))
    return [setting for setting in iterate_declared_settings() if setting not in covered]


def test_every_setting_has_a_case():
    assert list_untested_settings(SETTING_CHANGES) == []


def test_a_setting_that_occurs_only_in_base_settings_is_untested():
    remaining_changes = [(base, change) for base, change in SETTING_CHANGES if not change.startswith("http.port")]
    assert any("http.port" in base for base, _ in remaining_changes)
    assert list_untested_settings(remaining_changes) == ["http.port"]
