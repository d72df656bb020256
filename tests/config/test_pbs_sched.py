# ruff: noqa: E501 (one line per test case)
from datetime import date, datetime

import pytest

from schedd.config.load import ConfigError, DirectiveStatus, load_with_diagnostics
from schedd.config.priority import ShareTreeNode, SortingSettings

HOLIDAYS = "* A comment\nYEAR 2027\n weekday 0600 1730\n saturday none all\n sunday all none\n 32 Feb 1 A holiday\n"


@pytest.fixture
def load_sched_config(write_file):
    def load_files(text, **auxiliary_files):
        for name, content in auxiliary_files.items():
            write_file(name, content)
        return load_with_diagnostics(write_file("sched_config", text))

    return load_files


def test_omitted_options_and_job_reservations_are_off(load_sched_config):
    config = load_sched_config("").config
    assert config.sorting == SortingSettings(by_queue_priority=False)
    assert (config.scheduling.order, config.scheduling.reservation_depth) == ("sorted", 0)
    assert (config.fairshare.measure, config.reservations, config.off_peak) == ("off", {}, None)


@pytest.mark.parametrize(
    ("text", "field", "value"),
    [
        ("by_queue: True prime", "queues", "one_by_one"),
        ("by_queue true\nround_robin:true ALL", "queues", "round_robin"),
        ("sort_queues : 1 # by Priority", "by_queue_priority", True),
        ("strict_fifo: TRUE", "strict_within_queue", True),
        ("strict_fifo: no", "strict_within_queue", True),
        ("help_starving_jobs true\nmax_starve: 24:00:00", "starving_after", 86400),
        ("sort_by: shortest_job_first ALL", "keys", ("shortest_cpu_time",)),
        ("sort_by: multi_sort\nkey: high_priority_first\nkey: large_walltime_first", "keys", ("highest_priority", "longest_walltime")),
        ("fair_share: true\nsort_by: largest_memory_first", "keys", ("fairshare", "largest_memory")),
    ],
)  # fmt: skip
def test_options_are_applied(load_sched_config, text, field, value):
    result = load_sched_config(text)
    assert getattr(result.config.sorting, field) == value
    assert {diagnostic.status for diagnostic in result.diagnostics} == {DirectiveStatus.APPLIED}


@pytest.mark.parametrize(
    ("line", "expected_note"),
    [
        ("strict_fifi: true", "write strict_fifo"),
        ("sort_by: shortest_first", "shortest_job_first"),
        ("key: fair_share", "multi_sort"),
        ("by_queue: true none", "at no time"),
        ("by_queue: true non_prime", "always prime time"),
        ("half_life: 1:00:00", "fair_share: true"),
    ],
)
def test_an_ineffective_line_changes_nothing(load_sched_config, line, expected_note):
    result = load_sched_config(line)
    assert result.config == load_sched_config("").config
    assert [(diagnostic.status, expected_note in diagnostic.note) for diagnostic in result.diagnostics] == [
        (DirectiveStatus.INEFFECTIVE, True)
    ]


def test_holidays_define_when_the_non_prime_options_apply(load_sched_config):
    config = load_sched_config("sort_by: large_walltime_first non_prime", holidays=HOLIDAYS).config
    assert (config.sorting.keys, config.off_peak.sorting.keys) == ((), ("longest_walltime",))
    hours = config.off_peak.peak_hours
    assert (hours["wed"], hours["sun"], "sat" in hours) == ((21600, 63000), (0, 86400), False)
    assert config.off_peak.holidays == (date(2027, 2, 1),)


def test_dedicated_time_confines_the_dedicated_queues(load_sched_config):
    result = load_sched_config(
        "dedicated_prefix: ded", dedicated_time="# From, to\n3/15/2027 12:00 03/15/27 15:30\nsoon\n"
    )
    reservation = result.config.reservations["dedicated"]
    assert reservation.dates == ((datetime(2027, 3, 15, 12), datetime(2027, 3, 15, 15, 30)),)
    assert ([entry.name for entry in reservation.queues], reservation.confines) == (["ded*"], True)
    assert (result.diagnostics[-1].line, result.diagnostics[-1].status) == (3, DirectiveStatus.INEFFECTIVE)


def test_a_date_with_day_and_month_swapped_is_an_error(load_sched_config):
    with pytest.raises(ConfigError, match=r"dedicated_time:1: .*MM/DD/YYYY"):
        load_sched_config("", dedicated_time="15/03/2027 12:00 15/03/2027 15:30")


def test_resource_group_is_the_share_tree(load_sched_config):
    text = "fair_share: true\nhalf_life: 12:00:00\nunknown_shares: 10\nignore_queue: spare"
    config = load_sched_config(text, resource_group="chem 50 root 30\nann\t51\tchem\t5\n").config
    fairshare = config.fairshare
    assert fairshare.tree == {"chem": ShareTreeNode(shares=30), "ann": ShareTreeNode(parent="chem", shares=5)}
    assert (fairshare.measure, fairshare.window, fairshare.decay, fairshare.unlisted_shares) == (
        "cpu_time",
        43200,
        0.5,
        10,
    )
    assert config.queues["spare"].ignored


OPENPBS = """by_queue: True prime
strict_ordering: true ALL
job_sort_key: "walltime HIGH" ALL
job_sort_key: "mem LOW"
node_sort_key: "ncpus LOW unused" ALL
preemptive_sched: true ALL
fair_share: true ALL
fairshare_usage_res: ncpus*walltime
fairshare_entity: euser
fairshare_decay_time: 12:00:00
fairshare_decay_factor: 0.75
"""


def test_the_options_of_openpbs_are_applied(load_sched_config):
    result = load_sched_config(OPENPBS)
    config = result.config
    assert {diagnostic.status for diagnostic in result.diagnostics} == {DirectiveStatus.APPLIED}
    assert config.sorting == SortingSettings(
        keys=("fairshare", "longest_walltime", "smallest_memory"), queues="one_by_one"
    )
    assert (config.scheduling.reservation_depth, config.preemption.queue_priority) == (1, 150)
    assert (config.placement.prefer, config.nodes["DEFAULT"].formula) == ("formula", {"free_cores": -1})
    assert (config.fairshare.measure, config.fairshare.window, config.fairshare.decay) == (
        "cores",
        43200,
        0.75,
    )


@pytest.mark.parametrize(
    "line",
    ['job_sort_key: "ngpus HIGH"', "backfill_prime: true", "strict_ordering: true prime", "fairshare_entity: egroup", 'server_dyn_res: "a !/bin/a"', "primetime_prefix: p_"],
)  # fmt: skip
def test_an_unsupported_openpbs_option_is_an_error(load_sched_config, line):
    with pytest.raises(ConfigError, match="sched_config:1: error: "):
        load_sched_config(line, holidays=HOLIDAYS)


def test_update_comments_turns_comments_off(write_file):
    assert not load_with_diagnostics(write_file("sched_config", "update_comments: false")).config.server.write_comments


@pytest.mark.parametrize(
    ("text", "status", "message"),
    [
        ("sort_by: shortest_job_first\nresources: ncpus", DirectiveStatus.INEFFECTIVE, "ignores sort_by"),
        ("sort_queues: false\nresources: ncpus", DirectiveStatus.INEFFECTIVE, "ignores sort_queues"),
        ('job_sort_key: "cput low" non_prime', DirectiveStatus.INEFFECTIVE, "always prime time"),
        ("ignore_queue: slow prime", DirectiveStatus.APPLIED, "'prime' is ignored"),
    ],
)
def test_a_line_that_is_overridden_or_widened_is_reported(load_sched_config, text, status, message):
    diagnostic = load_sched_config(text).diagnostics[0]
    assert diagnostic.status is status
    assert message in str(diagnostic)
