"""Commands that change jobs or the daemon."""

import click

from schedd.cli.client.connection import CommandError
from schedd.cli.client.session import CommandSession, Json, Lines, define_command
from schedd.cli.client.statistics import format_settings
from schedd.cli.options import define_optional_value_option, get_exclusive_option
from schedd.text import format_count

_SCHEDCTL_MESSAGES = {
    "pause": "scheduling will stop immediately",
    "resume": "scheduling will resume immediately",
    "stop": "schedd will be shut down immediately",
}


def _format_hold_result(response: Json, verb: str) -> Lines:
    jobs = response["jobs"]
    if jobs or not response.get("problems"):
        yield "job holds adjusted"
    if len(jobs) > 1 or not (jobs or response.get("problems")):
        job_list = " ".join(jobs[:20]) + " ..." * (len(jobs) > 20)
        yield f"{format_count(len(jobs), 'job')} {verb}" + (f": {job_list}" if jobs else "")


@define_command
@click.argument("jobs", metavar="JOB...", nargs=-1, required=True)
@click.option("-b", is_flag=True, expose_value=False, help="A batch hold, which is the only type.")
def sethold(session: CommandSession, jobs: tuple[str, ...]) -> Lines:
    """Place a batch hold on pending jobs, until releasehold. For operators.

    JOB is an id, an array, ALL, or a regular expression that must match the whole id: '10.' matches 100 to 109, and
    '10' only job 10.
    """
    return _format_hold_result(session.send_action("sethold", jobs=jobs), "held")


@define_command
@click.argument("jobs", metavar="JOB...", nargs=-1, required=True)
@click.option("-a", "-b", is_flag=True, expose_value=False, help="Release all scheduler holds (the default).")
def releasehold(session: CommandSession, jobs: tuple[str, ...]) -> Lines:
    """Release batch holds and deferrals. For operators.

    JOB is as for sethold; `releasehold ALL` releases everything. A hold placed with qhold needs qrls.
    """
    return _format_hold_result(session.send_action("releasehold", jobs=jobs), "released")


@define_command
@click.argument("jobs", metavar="JOB...", nargs=-1, required=True)
def canceljob(session: CommandSession, jobs: tuple[str, ...]) -> Lines:
    """Cancel your jobs. Operators can cancel any job.

    JOB is an id or an array, never a pattern. If one cannot be cancelled, the others still are.
    """
    return [f"job '{job}' cancelled" for job in session.send_action("canceljob", jobs=jobs)["jobs"]]


@define_command
@click.argument("job")
@click.option("-f", "ignore_limits", is_flag=True, help="Ignore limits.")
@click.option("-x", "ignore_reservations", is_flag=True, help="Ignore limits and reservations.")
@click.option("-n", "nodes", metavar="NODES", help="Use only these nodes: names or patterns, separated by commas.")
@click.option("-p", "partition", metavar="PARTITION", help="Use only this partition.")
@click.option("-c", "clear", is_flag=True, help="Only clear the job's failed starts and batch hold.")
def runjob(session: CommandSession, job: str, clear: bool, **options: object) -> Lines:
    """Start a job now, ahead of all others, or report why it cannot start. For operators.

    The job never gets cores or memory that are in use, with any option.
    """
    response = session.send_action("runjob", job=job, clear=clear, **options)
    (job_id,) = response["jobs"]
    yield f"job '{job_id}' " + ("cleared" if clear else f"started on {format_count(response['cores'], 'proc')}")


@define_command
@click.argument("priority", type=int)
@click.argument("job")
@click.option("-r", "relative", is_flag=True, help="Add PRIORITY, which may be negative, to the job's priority.")
def setspri(session: CommandSession, priority: int, job: str, relative: bool) -> Lines:
    """Give a job a system priority. For operators.

    PRIORITY from 1 to 1000 ranks the job above all jobs with a lower or no system priority; 0 clears it.
    """
    session.send_action("setspri", job=job, priority=priority, relative=relative)
    yield "job system priority adjusted"


# Otherwise click parses a negative priority as an option.
setspri.context_settings["ignore_unknown_options"] = True


@define_command
@click.argument("qos")
@click.argument("job")
def setqos(session: CommandSession, qos: str, job: str) -> Lines:
    """Change the QoS of your pending job. Operators can change any job's.

    The job's owner must have access to the QoS, even if an operator makes the change.
    """
    session.send_action("setqos", job=job, qos=qos)
    yield f"QOS on job {job} adjusted to {qos}"


@define_command
@click.option("-s", "-S", "pause", is_flag=True, help="Pause job starts, even across restarts. Commands still work.")
@click.option("-r", "resume", is_flag=True, help="Resume.")
@click.option("-k", "stop", is_flag=True, help="Shut down. Running jobs are not affected.")
@define_optional_value_option("-l", "settings", "List settings, as showconfig does.")
@click.option("-m", "modify", is_flag=True, hidden=True)
@click.argument("arguments", metavar="", nargs=-1)
def schedctl(session: CommandSession, arguments: tuple[str, ...], **flags: object) -> Lines:
    """Pause, resume or stop the scheduler. For admins."""
    operation = get_exclusive_option(**flags)
    if operation is None:
        raise click.UsageError("give one of -s, -r, -k and -l")
    if operation == "modify":
        raise CommandError(
            "-m is not supported: edit the configuration file, then run `systemctl reload schedd` or send SIGHUP"
        )
    if arguments not in ((), ("0",)):
        raise click.UsageError(f"unexpected argument '{arguments[0]}': pausing and resuming take effect at once")
    if operation == "settings":
        return format_settings(session.send_query("showconfig", name=flags["settings"] or None))
    session.send_action("schedctl", order=operation)
    return [_SCHEDCTL_MESSAGES[operation]]
