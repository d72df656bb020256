"""showq."""

from functools import cache
lazy from getpass import getuser

import click

from schedd.cli.client.maui_format import (
    compute_percent,
    format_duration,
    format_field,
    format_interval,
    format_priority,
)
from schedd.cli.client.session import CommandSession, Json, Lines, define_command
from schedd.cli.options import define_optional_value_option, get_exclusive_option
from schedd.text import format_count

_PENDING_HEADER = "JOBNAME            USERNAME      STATE  PROC     WCLIMIT            QUEUETIME"


@define_command
@click.option("-r", "active", is_flag=True, help="Only running jobs, in detail. + marks those that were backfilled.")
@click.option("-i", "idle", is_flag=True, help="Only eligible jobs, by rank. * marks those with a job reservation.")
@click.option("-b", "blocked", is_flag=True, help="Only blocked jobs, each with its reason.")
@define_optional_value_option("-u", "user", "Only this user's jobs, or your own.", "USER")
@click.option("-v", "verbose", is_flag=True, help="Show dates with the year.")
def showq(session: CommandSession, active: bool, idle: bool, blocked: bool, user: str | None, verbose: bool) -> Lines:
    """List running, eligible and blocked jobs.

    Running jobs are sorted by remaining time, and the others by rank. `checkjob JOB` shows why a job is pending.
    """
    section = get_exclusive_option(active=active, idle=idle, blocked=blocked)
    if user == "":
        user = getuser()
    response = session.send_query("showq", user=user, section=section, brief=not (section or session.as_json))
    formatters = {"active": _format_active_jobs, "idle": _format_idle_jobs, "blocked": _format_blocked_jobs}
    return (formatters[section] if section else _format_all_jobs)(session, response, verbose)


def _format_all_jobs(session: CommandSession, response: Json, include_year: bool) -> Lines:
    active, idle, blocked, cores, nodes = (response[key] for key in ("active", "idle", "blocked", "cores", "nodes"))
    # Thousands of jobs share a few walltimes and timestamps.
    format_date = cache(lambda timestamp: session.format_date(timestamp, include_year=include_year))
    format_walltime = cache(format_duration)

    def format_row(job: Json, duration_text: str, timestamp: int) -> str:
        return (
            f"{job['id']:<18} {format_field(job['user']):>8} {job['state']:>10} {job['cores']:>5} {duration_text:>11}  "
            f"{format_date(timestamp)}"
        )

    yield "ACTIVE JOBS--------------------"
    yield "JOBNAME            USERNAME      STATE  PROC   REMAINING            STARTTIME\n"
    yield from (format_row(job, format_interval(session.now, job["end"]), job["started"]) for job in active)
    yield f"\n{len(active):>6} Active Job{' ' if len(active) == 1 else 's'}   {_format_processor_usage(cores, 4)}"
    yield (
        f"{nodes['used']:>26} of {nodes['total']:>4} Nodes Active      "
        f"({compute_percent(nodes['used'], nodes['total']):.2f}%)"
    )
    yield f"\nIDLE JOBS----------------------\n{_PENDING_HEADER}\n"
    yield from (format_row(job, format_walltime(job["walltime"]), job["submitted"]) for job in idle)
    yield f"\n{len(idle)} Idle Job{' ' if len(idle) == 1 else 's'}"
    yield f"\nBLOCKED JOBS----------------\n{_PENDING_HEADER}\n"
    yield from (format_row(job, format_walltime(job["walltime"]), job["submitted"]) for job in blocked)
    yield (
        f"\nTotal Jobs: {len(active) + len(idle) + len(blocked)}   Active Jobs: {len(active)}   "
        f"Idle Jobs: {len(idle)}   Blocked Jobs: {len(blocked)}"
    )


def _format_processor_usage(cores: Json, width: int) -> str:
    used, total = cores["used"], cores["total"]
    return f"{used:>5} of {total:>{width}} Processors Active ({compute_percent(used, total):.2f}%)"


def _compute_expansion_factor(job: Json, wait_seconds: int) -> float:
    return 1 + max(wait_seconds, 0) / max(job["walltime"], 1) if job["walltime"] is not None else 1.0


def _format_active_jobs(session: CommandSession, response: Json, include_year: bool) -> Lines:
    yield (
        "           JobName  S Par  Effic  XFactor  Q      User    Group    MHost Procs   Remaining"
        "            StartTime\n"
    )
    for job in response["active"]:
        efficiency = "------" if job["efficiency"] is None else f"{100 * job['efficiency']:.2f}"
        yield (
            f"{job['id']:>18}{'+' if job['backfilled'] else ' '} {job['state'][0]} {job['partition'][:3]:>3} "
            f"{efficiency:>6} {_compute_expansion_factor(job, job['started'] - job['submitted']):>8.1f} "
            f"{format_field(job['qos'])[:2]:>2} "
            f"{format_field(job['user']):>9} {format_field(job['group']):>8} "
            f"{format_field(job['host']):>8} {job['cores']:>5} "
            f"{format_interval(session.now, job['end']):>11}  "
            f"{session.format_date(job['started'], include_year=include_year)}"
        )
    yield f"\n{len(response['active']):>3} Jobs   {_format_processor_usage(response['cores'], 5)}"


def _format_idle_jobs(session: CommandSession, response: Json, include_year: bool) -> Lines:
    yield (
        "           JobName    Priority  XFactor  Q      User    Group  Procs     WCLimit     Class"
        "      SystemQueueTime\n"
    )
    for job in response["idle"]:
        qos = "-" if job["qos"] == "DEFAULT" else format_field(job["qos"])[:2]
        yield (
            f"{job['id']:>18}{'*' if job['booked'] else ' '} {format_priority(job['priority']):>10} "
            f"{_compute_expansion_factor(job, session.now - job['since']):>8.1f} {qos:>2} "
            f"{format_field(job['user']):>9} "
            f"{format_field(job['group']):>8} {job['cores']:>6} {format_duration(job['walltime']):>11} "
            f"{format_field(job['queue']):>9}  {session.format_date(job['since'], include_year=include_year)}"
        )
    backlog_core_hours = sum(job["cores"] * (job["walltime"] or 0) for job in response["idle"]) / 3600
    backlog_hours = backlog_core_hours / max(response["cores"]["total"], 1)
    job_count = len(response["idle"])
    yield f"\nJobs: {job_count}  Total Backlog:  {backlog_core_hours:.2f} ProcHours  ({backlog_hours:.2f} Hours)"


def _format_blocked_jobs(session: CommandSession, response: Json, include_year: bool) -> Lines:
    yield "           JobName      User               Reason\n"
    for job in response["blocked"]:
        yield f"{job['id']:>18} {format_field(job['user']):>9} {job.get('reason') or job['why'].replace('_', ' ')}"
    yield f"\n{format_count(len(response['blocked']), 'Blocked Job')}"
