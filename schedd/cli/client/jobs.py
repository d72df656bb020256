"""checkjob and showstart."""

import shutil
import sys
import textwrap

import click

from schedd.cli.client.maui_format import (
    NONE,
    format_bracketed,
    format_duration,
    format_field,
    format_interval,
    format_priority,
    format_resources,
)
from schedd.cli.client.session import CommandSession, Json, Lines, define_command, get_http_user
from schedd.text import format_count


@define_command
@click.argument("job")
@click.option("-v", "verbose", is_flag=True, help="Also show whether each node can run the job.")
@click.option("-A", "one_line", is_flag=True, help="One line of NAME=value; pairs, for scripts.")
@click.option("-n", "node", metavar="NODE", help="Show whether this node can run the job.")
@click.option("-l", hidden=True, expose_value=False)
def checkjob(session: CommandSession, job: str, verbose: bool, one_line: bool, node: str | None) -> Lines:
    """Show a job, why it is pending, and what would start it.

    Maui's fields are followed by a summary, every reason that blocks the job, its position in the queue, its
    estimated start time, and the changes with which the planner would start it now.
    """
    report = session.send_query("checkjob", job=job, nodes=verbose, node=node, explain=session.as_json or not one_line)
    if one_line:
        yield _format_job_pairs(report["job"])
    else:
        yield from _format_job_report(session, report, verbose)


def format_offline_job_report(report: Json) -> Lines:
    """Format a checkjob `report` that was computed locally, not by the daemon."""
    session = CommandSession(as_json=False)
    return _format_job_report(session, session.load_response(report), verbose=False)


def _format_job_report(session: CommandSession, report: Json, verbose: bool) -> Lines:
    yield from _format_job_fields(session, report["job"], verbose)
    if report.get("nodes"):
        yield "\nDetailed Node Availability Information:\n"
        for name, rejection in report["nodes"].items():
            yield f"{name:<24} {f'rejected : {rejection}' if rejection else 'accepted'}"
    explanation = report["explanation"]
    yield ""
    yield from _wrap_text(explanation["headline"], "")
    for section in explanation["sections"]:
        yield f"\n{section['title']}"
        for line in section["lines"]:
            yield from _wrap_text(line, "  ")
    if report["age"] is not None:
        yield f"\nAs of {report['age']:.0f} s ago."


def _wrap_text(text: str, indent: str) -> Lines:
    """Wrap `text` to the terminal's width. In a pipe it stays on one line, for grep."""
    if not sys.stdout.isatty():
        return [indent + text]
    return textwrap.wrap(
        text,
        max(min(shutil.get_terminal_size().columns, 120), 40),
        initial_indent=indent,
        subsequent_indent=indent * 2,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _format_job_pairs(job: Json) -> str:
    pairs = {
        "NAME": job["id"],
        "STATE": job["state"],
        "UNAME": job["user"],
        "GNAME": job["group"] or NONE,
        "ACCOUNT": job["account"] or NONE,
        "RCLASS": job["queue"],
        "WCLIMIT": 8639999 if job["walltime"] is None else job["walltime"],
        "QUEUETIME": job["submitted"],
        "STARTTIME": job["started"] or 0,
        "TASKS": job["cores"],
        "NODES": job["nodes"],
        "RFEATURES": format_bracketed(sorted({name for chunk in job["chunks"] for name in chunk["features"]})),
        "FLAGS": ",".join(job["flags"]) or NONE,
    }
    return "".join(f"{name}={str(value).replace(';', '_')};" for name, value in pairs.items())


def _format_job_fields(session: CommandSession, job: Json, verbose: bool) -> Lines:
    now, start_time = job["ended"] or session.now, job["started"]
    yield f"checking job {job['id']}" + (f" (RM job '{job['full_id']}')" if verbose else "")
    yield f"\nState: {job['state']}"
    credentials = {"user": "user", "group": "group", "account": "account", "class": "queue", "qos": "qos"}
    yield "Creds:  " + "  ".join(f"{label}:{format_field(job[key])}" for label, key in credentials.items() if job[key])
    yield f"WallTime: {format_interval(start_time or now, now)} of {format_duration(job['walltime'])}"
    yield f"SubmitTime: {session.format_date(job['submitted'])}"
    yield (
        f"  (Time Queued  Total: {format_interval(job['submitted'], start_time or now)}"
        f"  Eligible: {format_interval(min(job['since'], start_time or now), start_time or now)})\n"
    )
    if start_time:
        yield f"StartTime: {session.format_date(start_time)}"
    yield f"Total Tasks: {job['cores']}\n"
    for chunk_index, chunk in enumerate(job["chunks"]):
        task_count = chunk["count"] * max(chunk["amounts"].get("cores", 0), 1)
        yield f"Req[{chunk_index}]  TaskCount: {task_count}  Partition: {job['partition']}"
        yield f"Opsys: {NONE}  Arch: {NONE}  Features: {format_bracketed(chunk['features'])}"
        if verbose:
            yield (f"Dedicated Resources Per Chunk: {format_resources(chunk['amounts'])}  ChunkCount: {chunk['count']}")
    if job["allocation"]:
        yield "Allocated Nodes:"
        allocations = [f"[{allocation['node']}:{allocation['cores']}]" for allocation in job["allocation"]]
        yield from ("".join(allocations[offset : offset + 4]) for offset in range(0, len(allocations), 4))
    yield f"\nJobName: {job['name'] or NONE}  StartCount: {job['start_count']}"
    if job["flags"]:
        yield f"Flags:       {' '.join(job['flags'])}"
    if job["holds"]:
        yield f"Holds:    {'  '.join(job['holds'])}  (hold reason:  {job['why']})"
    if reservation := job["reservation"]:
        start, end = reservation["start"], reservation["end"]
        yield (
            f"Reservation '{job['id']}' ({format_interval(now, start)} -> {format_interval(now, end)}"
            f"  Duration: {format_duration(job['walltime'])})"
        )
    yield f"PE:  {job['core_equivalents']:.2f}  StartPriority:  {format_priority(job['priority'] or 0)}"


@define_command
@click.argument("job", required=False)
@click.option(
    "-l",
    "resources",
    metavar="RESOURCES",
    multiple=True,
    help="Estimate for a hypothetical job, in qsub's syntax: nodes=4:ppn=8,walltime=2:00:00.",
)
@click.option("-q", "queue", metavar="QUEUE", help="With -l, the job's queue.")
@click.option("-A", "account", metavar="ACCOUNT", help="With -l, the job's account.")
@click.option("-u", "user", metavar="USER", help="With -l, the job's owner. Default: you.")
def showstart(session: CommandSession, job: str | None, resources: tuple[str, ...], **credentials: str | None) -> Lines:
    """Estimate when a job will start, considering the jobs ahead of it.

    The last line states whether the result is a job reservation or an estimate. Both assume that running jobs use
    their full walltime.
    """
    if (job is None) == (not resources):
        raise click.UsageError("name a job, or describe one with -l")
    if job is not None and any(credentials.values()):
        raise click.UsageError("-q, -A and -u require -l")
    if resources:
        credentials["user"] = credentials["user"] or get_http_user()
    response = session.send_query("showstart", job=job, resources=",".join(resources) or None, **credentials)
    name = f"job {response['job']}" if response["job"] else "job"
    yield f"{name} requires {format_count(response['cores'], 'proc')} for {format_duration(response['walltime'])}"
    for label, timestamp in (("start in     ", response["start"]), ("completion in", response["end"])):
        yield f"Earliest {label} {format_interval(session.now, timestamp):>11} on {session.format_date(timestamp)}"
    yield f"Best Partition: {response['partition']}"
    yield f"Jobs ahead: {response['ahead']}"
    yield response["basis"]
