"""Settings for preemption and limit enforcement. With the defaults, schedd never stops a running job."""

from typing import Literal

from schedd.config.fields import Duration, Section


class PreemptionSettings(Section):
    by: Literal["requeue", "suspend"] = "requeue"
    """How a job with the `preemptor` flag stops jobs with the `preemptee` flag."""
    queue_priority: int | None = None
    """Jobs in queues with at least this priority are preemptors, and all other jobs are preemptees."""


class OveruseSettings(Section):
    action: Literal["cancel", "requeue", "suspend"] = "cancel"
    """The action to take. With `requeue`, a job that is not rerunnable keeps running."""
    after: Duration = 0
    """How long the job must exceed its request. The excess must also be seen in two consecutive polls."""


class EnforcementSettings(Section):
    overrun: Duration | None = None
    """Stop a job that exceeds its walltime by this much. Unset: never."""
    overrun_action: Literal["cancel", "preempt"] = "cancel"
    """Cancel the job, or stop it by the method in `preemption.by`."""
    cores: OveruseSettings | None = None
    """Applies to jobs whose CPU time shows that they use more cores than they were allocated."""
    memory: OveruseSettings | None = None
    """Applies to jobs that use more memory than they requested."""
    swap: OveruseSettings | None = None
    """Applies to jobs that use more virtual memory than they requested."""
