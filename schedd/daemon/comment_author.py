"""Distinguish generated job comments, which may be replaced, from manual ones, which a person wrote.

The servers record no author, so only the text is available. Each comment that schedd writes either matches a fixed
pattern or ends in a checksum. Any edit makes it a manual comment.
"""

import re
import zlib
from functools import lru_cache

from schedd.resource_manager import sanitize_comment

_MAX_SIGNED_TEXT_LENGTH = 236
"""With the signature, this is the length at which `sanitize_comment` truncates."""
_SIGNATURE = re.compile(r" \[schedd [0-9a-f]{4}\]")
_TIME = r"\w{3} \d{4}-\d\d-\d\d \d\d:\d\d:\d\d"
_HOLDER = "(its owner|an operator|the system)"
_SERVER_TIME = r"\w{3} \w{3} +\d+ (at \d\d:\d\d|\d\d:\d\d:\d\d \d{4})"

# Where a pattern has two wordings, the second is that of schedd 0.1.
_FIXED_SENTENCES = (
    f"held by {_HOLDER}( and {_HOLDER})*",
    "held by the server until its array has a free slot",
    r"held by the dependency \S+(, which can no longer be met)?",
    f"waiting for its start time, {_TIME}",
    "being staged or moved by the server",
    r"awaiting routing from queue \S+",
    r"queue \S+ is stopped",
    r"under a batch hold placed by \S+",
    r"can never start: it has no access to QoS \S+",
    "blocked while its priority is negative",
    "it needs nodes that are down, offline or avoided",
    r"not enough free \S+ on the nodes that it may use",
    rf"the free nodes are closed to it from {_TIME} by reservation( \S+)?",
    rf"it would not end by {_TIME}, as reservation \S* requires; a walltime of \S+ or less would",
    r"the free nodes belong to reservation( \S+)?",
    r"waiting for (resources|room) in reservation \S+",
    "waiting for a reservation that admits it",
    "nodes are (reserved|booked) for it, but held by jobs that have no walltime",
    f"nodes are (reserved|booked) for it from {_TIME}",
    r"it may not pass job \S+",
    "the free nodes are (reserved|booked) for jobs ahead of it",
    "other jobs are being preempted to (free resources|make room) for it",
)
_UNSIGNED_SENTENCES = (
    # schedd 0.1, which did not sign sentences that end in free text.
    f"deferred until {_TIME}: .*",
    r"Held after \d+ failed starts, until an admin releases it: .*",
    "held after too many failed starts: .*",
    "can never start on this cluster: .*",
    # Only its messages that have since been reworded are listed here; `is_manual` recognises the others.
    "can never start: (its state .*|.* in place) is not understood",
    "can never start: (min_walltime is not supported; ask for a walltime|it has no select that schedd may read)",
    "can never start: the chunk .* asks for nothing",
    r"can never start: it asks for more than \d+ (tasks|chunks with no cores|cores or GPUs of \S+)",
    r"can never start: it asks for more \S+ than can be counted",
    r"(blocked by|can never start: on its own it exceeds) the limit of \d.* for .*",
    # pbs_sched of both families, and the OpenPBS server after a failed start. Maui writes no comments.
    "(Not Running(:| - PBS Error:)|Can Never Run:) .*",
    rf"Job (run on node \S+ - )?started on {_SERVER_TIME}",
    # The OpenPBS server.
    rf"Job (run|was sent for execution|Array Began) at {_SERVER_TIME}( on \S+)?",
    r"Job manually qrun(\.| on \S+)",
    rf"Job held by (\S+|'.*' hook) on {_SERVER_TIME}",
    "job held, (too many failed attempts to run|provisioning failed to start)",
    "job held due to possible security breach of job tmpdir, failed to start",
    r"Job Array Held, too many failed attempts to run subjob \S+",
    "(.*:)?job has bad password",
    r'Job has been moved to "\S+"',
    # TORQUE's server and MOM.
    r"Job \S+ file says it is in a running state but has no exec host list, adding system hold",
    rf"Job \S+ was checkpointed and (terminated|continued) to \S+ at {_SERVER_TIME}",
    "Could not create all of the cgroups for this job[.]",
)
_FIXED = re.compile("|".join(_FIXED_SENTENCES))
_UNSIGNED = re.compile("|".join((*_FIXED_SENTENCES, *_UNSIGNED_SENTENCES)))


def _append_signature(text: str) -> str:
    return f"{text} [schedd {zlib.crc32(text.encode(errors='replace')) & 0xFFFF:04x}]"


def format_comment(sentence: str) -> str:
    """Return `sentence` as a comment for which `is_generated` holds."""
    text = sanitize_comment(sentence)
    return text if _FIXED.fullmatch(text) else _append_signature(text[:_MAX_SIGNED_TEXT_LENGTH].rstrip())


@lru_cache(maxsize=1024)
def is_generated(comment: str) -> bool:
    """Return whether `comment` is empty, or is the unedited text of schedd, a server or pbs_sched."""
    if _SIGNATURE.search(comment):
        return comment == _append_signature(comment.rpartition(" [schedd ")[0])
    return not comment or _UNSIGNED.fullmatch(comment.strip()) is not None


def is_manual(comment: str, expected: str) -> bool:
    """Return whether a person wrote `comment`, given that schedd's current comment for the job is `expected`."""
    return not is_generated(comment) and format_comment(comment) != expected
