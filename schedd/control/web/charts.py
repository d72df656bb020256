"""Charts as inline SVG. Shapes stretch with the page and text does not, so they fit any width."""

import math
from collections.abc import Callable, Sequence
from datetime import datetime, tzinfo
from itertools import count, groupby
from typing import NamedTuple

import numpy as np
from markupsafe import Markup

from schedd.control.web.markup import format_number, render_macro

type NumberFormatter = Callable[[float], str]

_VIEWBOX_SIZE = 1000
_COLOR_COUNT = 8
_MAX_TICK_COUNT = 7
_MAX_TOOLTIP_COUNT = 100
_MINUTE, _HOUR, _DAY = 60, 3600, 86400
_TICK_STEP_SECONDS = (
    *(10, 30),
    *(minutes * _MINUTE for minutes in (1, 2, 5, 10, 15, 30)),
    *(hours * _HOUR for hours in (1, 2, 4, 6, 12)),
    *(days * _DAY for days in (1, 2, 7, 14, 30, 61, 122)),
)


class ChartSeries(NamedTuple):
    name: str
    values: Sequence[float]
    """NaN leaves a gap."""
    color: str = ""
    """A CSS class. The default depends on the index of the series."""


class Tick(NamedTuple):
    percent: float
    label: str


class TimeAxis(NamedTuple):
    start_time: float
    end_time: float
    time_zone: tzinfo

    def to_percent(self, timestamp: float) -> float:
        fraction = (timestamp - self.start_time) / max(self.end_time - self.start_time, 1)
        return round(100 * min(max(fraction, 0), 1), 2)

    def list_ticks(self) -> list[Tick]:
        """Return ticks at round local times."""
        seconds = self.end_time - self.start_time
        years = math.ceil(seconds / _MAX_TICK_COUNT / (365 * _DAY))
        step = next((step for step in _TICK_STEP_SECONDS if seconds / step <= _MAX_TICK_COUNT), years * 365 * _DAY)
        offset = datetime.fromtimestamp(self.start_time, self.time_zone).utcoffset()
        first_time = self.start_time + -(self.start_time + (offset.total_seconds() if offset else 0)) % step
        timestamps = np.arange(first_time, self.end_time + 1, step).tolist()
        return [Tick(self.to_percent(timestamp), self._format_tick(timestamp, step)) for timestamp in timestamps]

    def _format_tick(self, timestamp: float, step: int) -> str:
        if step >= _DAY:
            # Without the extra hour, the end of daylight saving time would move midnight into the previous day.
            day = datetime.fromtimestamp(timestamp + _HOUR, self.time_zone)
            return f"{day:%b %Y}" if step > 30 * _DAY else f"{day:%b} {day.day}"
        time = datetime.fromtimestamp(timestamp, self.time_zone)
        if step >= _HOUR and time.hour == 0:
            return f"{time:%b} {time.day}"
        return f"{time:%H:%M:%S}" if step < _MINUTE else f"{time:%H:%M}"


def render_time_chart(
    title: str,
    edges: Sequence[float],
    series: Sequence[ChartSeries],
    time_zone: tzinfo,
    *,
    stacked: bool = False,
    y_max: float | None = None,
    format_value: NumberFormatter = format_number,
) -> Markup:
    """Render lines or stacked areas. Value `i` of each of `series` applies from time `edges[i]` to `edges[i + 1]`.

    `title` is for screen readers. `y_max` defaults to the highest value, rounded up.
    """
    if not series or len(edges) < 2:
        return render_macro("empty_notice", text="Nothing to show yet.")
    series, axis = _assign_colors(series), TimeAxis(edges[0], edges[-1], time_zone)
    values = np.array([item.values for item in series], float)
    heights = values.cumsum(axis=0) if stacked else values
    y_max, y_ticks = _compute_scale(y_max or float(np.nan_to_num(heights).max()), y_max is not None, format_value)
    x_percents, value_count = [axis.to_percent(edge) for edge in edges], len(values[0])
    outlines = [[_VIEWBOX_SIZE] * value_count, *(_VIEWBOX_SIZE * (1 - np.clip(heights / y_max, 0, 1))).tolist()]
    paths = [
        (item.color, _build_path(x_percents, outlines[index + 1], outlines[index] if stacked else None))
        for index, item in enumerate(series)
    ]
    tooltips = []
    stride = math.ceil(value_count / _MAX_TOOLTIP_COUNT)
    for index in range(0, value_count, stride):
        block = values[:, index : index + stride]
        if (block := block[:, ~np.isnan(block).any(axis=0)]).size:
            means = zip(series, block.mean(axis=1).tolist(), strict=True)
            lines = [f"{datetime.fromtimestamp(edges[index], time_zone):%Y-%m-%d %H:%M:%S}"]
            lines += (f"{item.name}: {format_value(mean)}" for item, mean in means)
            width = x_percents[min(index + stride, len(x_percents) - 1)] - x_percents[index]
            tooltips.append((x_percents[index], round(width, 2), "\n".join(lines)))
    elements = {"paths": paths, "x_ticks": axis.list_ticks(), "y_ticks": y_ticks, "tooltips": tooltips}
    return render_macro("time_chart", title=title, series=series, stacked=stacked, **elements)


def render_bar_chart(
    groups: Sequence[str], series: Sequence[ChartSeries], *, format_value: NumberFormatter = format_number
) -> Markup:
    """Render horizontal bars: for each of `groups`, one bar of each of `series`."""
    if not groups or not series:
        return render_macro("empty_notice", text="Nothing to show yet.")
    series = _assign_colors(series)
    max_value = float(np.nan_to_num([item.values for item in series]).max()) or 1
    rows = []
    for name, *values in zip(groups, *(item.values for item in series), strict=True):
        bars = [(item.color, value) for item, value in zip(series, values, strict=True) if not math.isnan(value)]
        rows.append((name, [(color, round(100 * value / max_value, 2), format_value(value)) for color, value in bars]))
    return render_macro("bar_chart", rows=rows, series=series)


def _assign_colors(series: Sequence[ChartSeries]) -> list[ChartSeries]:
    return [item._replace(color=item.color or f"color-{index % _COLOR_COUNT}") for index, item in enumerate(series)]


def _compute_scale(max_value: float, is_exact: bool, format_value: NumberFormatter) -> tuple[float, list[Tick]]:
    """Return the y axis's maximum (`max_value`, rounded up unless `is_exact`) and its ticks, measured from the top."""
    max_value = max_value or 1
    if is_exact:
        step, step_count = max_value / 4, 4
    else:
        power = 10.0 ** math.floor(math.log10(max_value / 4))
        step = next(factor * power for factor in (1, 2, 5, 10) if max_value <= 4 * factor * power)
        if max_value >= 1:
            step = max(step, 1)  # Job counts need whole ticks.
        step_count = next(multiple for multiple in count(1) if multiple * step >= max_value)
    ticks = [Tick(100 - 100 * index / step_count, format_value(index * step)) for index in range(step_count + 1)]
    return step * step_count, ticks


def _build_path(x_percents: Sequence[float], ys: Sequence[float], baseline_ys: Sequence[float] | None) -> str:
    """Return the SVG path of the step line `ys`. With `baseline_ys`, it outlines the area between the two."""
    xs = [round(percent * _VIEWBOX_SIZE / 100, 1) for percent in x_percents]
    commands = []
    for is_gap, group in groupby(range(len(ys)), lambda index: math.isnan(ys[index])):
        if is_gap:
            continue
        indexes = list(group)
        commands.append(f"M{xs[indexes[0]]} {ys[indexes[0]]:.0f}")
        commands += (f"V{y}H{xs[last_index + 1]}" for y, last_index in _find_constant_runs(ys, indexes))
        if baseline_ys:
            commands += (f"V{y}H{xs[last_index]}" for y, last_index in _find_constant_runs(baseline_ys, indexes[::-1]))
    return "".join(commands)


def _find_constant_runs(ys: Sequence[float], indexes: Sequence[int]) -> list[tuple[int, int]]:
    """Return the value and the last index of each run of `indexes` in which the rounded `ys` are equal."""
    return [(y, list(run)[-1]) for y, run in groupby(indexes, lambda index: round(ys[index]))]
