import math
import re
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from schedd.control.web.charts import ChartSeries, TimeAxis, render_bar_chart, render_time_chart
from schedd.control.web.markup import format_number, render_card, render_standalone_page, render_table
from schedd.control.web.pages.layout import abbreviate_node_name, format_short_duration
from schedd.control.web.pages.timeline import JobInterval, assign_core_ranges
from schedd.model.units import UNLIMITED_WALLTIME


def find_svg_paths(chart):
    return re.findall(r' d="([^"]*)"', chart)


def test_areas_are_stacked_and_nan_leaves_a_gap():
    series = [ChartSeries("a", [1, math.nan, 2]), ChartSeries("b", [1, math.nan, 2])]
    chart = render_time_chart("", [0, 10, 20, 40], series, UTC, stacked=True)
    assert find_svg_paths(chart) == [
        "M0.0 750V750H250.0V1000H0.0M500.0 500V500H1000.0V1000H500.0",
        "M0.0 500V500H250.0V750H0.0M500.0 0V0H1000.0V500H500.0",
    ]
    assert "nan" not in chart


def test_run_of_equal_values_is_one_step():
    chart = render_time_chart("", [0, 1, 2, 3, 4], [ChartSeries("a", [4, 4, 4, 2])], UTC, stacked=True)
    assert find_svg_paths(chart) == ["M0.0 0V0H750.0V500H1000.0V1000H0.0"]


def test_lines_share_a_rounded_scale():
    chart = render_time_chart("", [0, 10], [ChartSeries("a", [130]), ChartSeries("b", [30])], UTC)
    assert re.findall(r'<text x="-8"[^>]*>([^<]*)', chart) == ["0", "50", "100", "150"]
    assert find_svg_paths(chart) == ["M0.0 133V133H1000.0", "M0.0 800V800H1000.0"]


def test_bars_are_proportional_and_nan_has_no_bar():
    chart = render_bar_chart(["x", "y"], [ChartSeries("a", [200, 50]), ChartSeries("b", [0, math.nan])])
    assert re.findall(r'<rect class="(.*?)" width="(.*?)%"', chart) == [
        ("color-0", "100.0"),
        ("color-1", "0.0"),
        ("color-0", "25.0"),
    ]


def test_empty_and_all_zero_charts_are_rendered():
    assert "Nothing to show" in render_time_chart("", [], [ChartSeries("a", [])], UTC)
    assert "Nothing to show" in render_bar_chart([], [])
    assert find_svg_paths(render_time_chart("", [5, 5], [ChartSeries("a", [0])], UTC, y_max=0)) == [
        "M0.0 1000V1000H0.0"
    ]


def test_ticks_are_at_round_local_times():
    time_zone = ZoneInfo("Asia/Kolkata")
    start = datetime(2027, 1, 15, 13, 7, tzinfo=time_zone).timestamp()
    labels = [tick.label for tick in TimeAxis(start, start + 86400, time_zone).list_ticks()]
    assert labels == ["16:00", "20:00", "Jan 16", "04:00", "08:00", "12:00"]


def test_standalone_page_escapes_all_text_and_loads_no_resources():
    name = "<script>"
    charts = (
        render_bar_chart([name], [ChartSeries(name, [1])] * 2),
        render_time_chart(name, [0, 1], [ChartSeries(name, [1])], UTC),
    )
    page = render_standalone_page(
        name, render_card(name, name, render_table([name], [[name, name]]), *charts, note=name)
    )
    assert name not in page
    assert not re.search(r"src=|href=|url\(", page)


@pytest.mark.parametrize(("value", "text"), [(0, "0"), (1.234, "1.23"), (99.99, "100"), (12345.6, "12,346")])
def test_numbers_are_rounded_to_three_digits_or_an_integer(value, text):
    assert format_number(value) == text


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(-3, "0 s"), (61, "1 min 1 s"), (3605, "1 h"), (90061, "1 d 1 h"), (UNLIMITED_WALLTIME - 5, "unlimited")],
)
def test_short_duration_has_at_most_two_units(seconds, text):
    assert format_short_duration(seconds) == text


@pytest.mark.parametrize(
    ("name", "text"), [("n1.lab", "n1.lab"), ("node17.example.org", "node17"), ("bigmem-rack12-blade7", "bigme…lade7")]
)
def test_abbreviated_node_name_keeps_its_distinguishing_part(name, text):
    assert abbreviate_node_name(name, 11) == text


@settings(
    derandomize=True, max_examples=100, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
@given(st.lists(st.tuples(st.integers(0, 10), st.integers(1, 5), st.integers(1, 8)), max_size=12))
def test_core_ranges_are_complete_and_do_not_overlap(requests):
    intervals = []
    for start, length, cores in sorted(requests):
        if cores + sum(interval.cores for interval in intervals if interval.end_time > start) <= 8:
            intervals.append(JobInterval(start, start + length, cores, None, False))
    cells = [
        (timestamp, core)
        for interval, first, count in assign_core_ranges(intervals, 8)
        for timestamp in range(interval.start_time, interval.end_time)
        for core in range(first, first + count)
    ]
    assert (
        len(cells)
        == len(set(cells))
        == sum((interval.end_time - interval.start_time) * interval.cores for interval in intervals)
    )
    assert all(core < 8 for _, core in cells)
