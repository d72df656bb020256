"""Compares schedd with a real Maui on the same mock cluster and maui.cfg: `python -m tests.bench.maui`."""

import argparse
import sys
from dataclasses import replace

import trio

from tests.bench.session import get_median, open_session, start_maui, start_schedd
from tests.bench.table import MarkdownTable, format_megabytes, format_milliseconds, format_ratio
from tests.bench.workload import BenchmarkWorkload
from tests.interop.maui import Maui
from tests.interop.sandbox import get_sandbox_skip_reason

SIZES = {"small": (100, 1000), "medium": (500, 4000), "large": (2000, 20_000), "huge": (10_000, 200_000)}


class SchedulerResults:
    """The measurements of one scheduler on one workload."""

    def __init__(self):
        self.fills, self.steady, self.commented, self.on_torque_6, self.memory = [], [], [], [], 0

    async def add_round(self, start, workload, iterations, commented=False):
        async with open_session(start, workload) as run:
            self.fills.append(run.fill)
            self.steady += await run.measure_steady_iterations(iterations)
            if commented:
                await run.wait_until_commented()
                self.commented += await run.measure_steady_iterations(iterations)
            self.memory = max(self.memory, run.meter.usage.get_peak_memory())


MEASURES = {
    "fill, wall": (lambda results: get_median(results.fills, "wall"), format_milliseconds),
    "steady, CPU": (lambda results: get_median(results.steady, "cpu"), format_milliseconds),
    "steady, all commented": (lambda results: get_median(results.commented, "cpu"), format_milliseconds),
    "steady on TORQUE 6.1": (lambda results: get_median(results.on_torque_6, "cpu"), format_milliseconds),
    "wake-up to last start": (lambda results: get_median(results.steady, "to_last_start"), format_milliseconds),
    "peak memory": (lambda results: results.memory, format_megabytes),
}


async def compare_schedulers(size, hard, options, table):
    workload, schedd_results, maui_results = (
        BenchmarkWorkload(*SIZES[size], hard, seed=options.seed),
        SchedulerResults(),
        SchedulerResults(),
    )
    if size == "huge":
        await schedd_results.add_round(start_schedd, workload, iterations=7)
    # The schedulers alternate, so that background load affects both equally.
    for _ in range(0 if size == "huge" else options.rounds):
        await schedd_results.add_round(start_schedd, workload, options.iterations, commented=size == "small")
        if not Maui.get_skip_reason():
            await maui_results.add_round(start_maui, workload, options.iterations)
    if size == "large":
        async with open_session(start_schedd, replace(workload, dialect="torque-6.1")) as run:
            schedd_results.on_torque_6 = await run.measure_steady_iterations(7)
    # Maui writes no comments, and this one is linked against TORQUE 2.
    maui_results.commented = maui_results.on_torque_6 = maui_results.steady
    table.print_row(
        workload,
        "starts in the fill",
        get_median(schedd_results.fills, "start_count"),
        get_median(maui_results.fills, "start_count"),
        None,
    )
    for name, (measure, format_value) in MEASURES.items():
        if schedd_value := measure(schedd_results):
            maui_value = measure(maui_results) or None
            table.print_row(
                None,
                name,
                format_value(schedd_value),
                maui_value and format_value(maui_value),
                maui_value and format_ratio(maui_value, schedd_value),
            )


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", action="append", choices=SIZES, help="default: all")
    parser.add_argument("--workload", action="append", choices=("plain", "hard"), help="default: both")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--iterations", type=int, default=2, help="steady iterations per round")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if reason := get_sandbox_skip_reason():
        sys.exit(reason)
    if reason := Maui.get_skip_reason():
        print(f"Measuring schedd alone: {reason}", file=sys.stderr)
    table = MarkdownTable("Nodes / jobs", "Measure", "schedd", "Maui", "Ratio")
    for size in options.size or SIZES:
        for workload in options.workload or ("plain", "hard"):
            await compare_schedulers(size, workload == "hard", options, table)


if __name__ == "__main__":
    trio.run(main)
