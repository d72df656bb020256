"""Settings of users, groups, accounts, queues and QoS. The entry named DEFAULT supplies unset values."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from schedd.config.fields import Count, Duration, Number, Section

DEFAULT = "DEFAULT"
UNLIMITED = -1


class Limit(Section):
    """Written as one number, or as `{soft = 2, hard = 4}`. -1 removes a limit that DEFAULT sets."""

    hard: Annotated[int, Field(ge=UNLIMITED, le=1 << 60)]
    """The limit that is never exceeded."""
    soft: Count | None = None
    """The limit that only backfill may exceed, after all jobs within their soft limits have been considered."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: object) -> object:
        return {"hard": value} if isinstance(value, int) else value

    @model_validator(mode="after")
    def _validate_soft_limit(self) -> Self:
        if self.soft is not None and UNLIMITED < self.hard < self.soft:
            raise ValueError(f"the soft limit {self.soft} is above the hard limit {self.hard}")
        return self


class UsageLimitSettings(Section):
    jobs: Limit | None = None
    """The number of jobs."""
    cores: Limit | None = None
    """The number of cores."""
    nodes: Limit | None = None
    """The sum of the jobs' node counts."""
    gpus: Limit | None = None
    """The number of GPUs."""
    memory_mb: Limit | None = None
    """Memory in MB."""
    core_equivalents: Limit | None = None
    """The sum of the jobs' core equivalents (see `priority.core_equivalents`)."""
    core_seconds: Limit | None = None
    """The sum of cores times remaining walltime."""
    walltime: Limit | None = None
    """The sum of remaining walltime, in seconds."""


class JobLimitSettings(Section):
    cores: Count | None = None
    """The maximum core count of a job."""
    nodes: Count | None = None
    """The maximum node count of a job."""
    walltime: Duration | None = None
    """The maximum walltime of a job."""
    core_seconds: Count | None = None
    """The maximum of cores times walltime for a job."""


class FairshareTarget(Section):
    """Written as a percentage, or as `{value = 25, kind = "floor"}`."""

    value: Annotated[float, Field(gt=0)]
    """A percentage of total usage, or core-seconds for `usage_cap`."""
    kind: Literal["target", "floor", "ceiling", "percent_cap", "usage_cap"] = "target"
    """A floor only raises priority and a ceiling only lowers it. A cap blocks jobs that would make usage exceed it."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: object) -> object:
        return {"value": value} if isinstance(value, int | float) else value


JobFlag = Literal["preemptor", "preemptee", "no_backfill", "no_booking", "always_book", "whole_nodes", "reserved_only"]
CombineMode = Literal["add", "intersect", "only"]
Exemption = Literal[
    "user_jobs", "user_cores", "user_nodes", "user_core_seconds", "user_idle_jobs",
    "job_cores", "job_walltime", "job_core_seconds",
]  # fmt: skip


class QosAccessSettings(Section):
    default_qos: str | None = None
    """The QoS of jobs that do not request one."""
    qos: tuple[str, ...] | None = None
    """The QoS names that jobs may request."""
    qos_combine: CombineMode = "add"
    """How `qos` is combined with the lists of the job's other credentials."""


class PartitionAndFlagSettings(Section):
    default_partition: str | None = None
    """The partition that is tried first."""
    partitions: tuple[str, ...] | None = None
    """The partitions that jobs may use. If `[system]` leaves this unset, all jobs may use all partitions."""
    partitions_combine: CombineMode = "add"
    """How `partitions` is combined with the lists of the job's other credentials."""
    flags: tuple[JobFlag, ...] | None = None
    """Job flags. A job has the union of the flags of its credentials."""


class BaseCredentialSettings(PartitionAndFlagSettings):
    priority: Number | None = None
    """The credential's priority, in points."""
    fairshare_target: FairshareTarget | None = None
    """The credential's target share of total usage."""
    limits: UsageLimitSettings = UsageLimitSettings()
    """Limits on the total of the credential's running jobs."""
    idle_limits: UsageLimitSettings = UsageLimitSettings()
    """Limits on the total of the credential's eligible pending jobs. The lowest-ranked jobs above a limit are blocked."""
    job_limits: JobLimitSettings = JobLimitSettings()
    """Limits on each job of the credential."""


class AccountSettings(BaseCredentialSettings, QosAccessSettings):
    pass


class CredentialSettings(AccountSettings):
    default_account: str | None = None
    """The account of jobs that do not specify one."""


class QueueSettings(CredentialSettings):
    user_limits: UsageLimitSettings = UsageLimitSettings()
    """Limits on each user's running jobs in this queue."""
    node_access: Literal["shared", "single_user", "single_job"] | None = None
    """Which jobs may share a node with the queue's jobs."""
    default_walltime: Duration | None = None
    """The walltime assumed for a job that does not request one."""
    overrun: Duration | None = None
    """Overrides `enforcement.overrun`."""
    charge_factor: Annotated[float, Field(ge=0, le=1e6)] | None = None
    """Multiplies the usage that fairshare charges. Unset: 1."""
    features: tuple[str, ...] | None = None
    """Features that the nodes of the queue's jobs must have."""
    hosts: tuple[str, ...] | None = None
    """If not empty, the only hosts that the queue's jobs may use."""
    ignored: bool | None = None
    """Never start the queue's jobs."""


class QosSettings(BaseCredentialSettings):
    override_limits: UsageLimitSettings = UsageLimitSettings()
    """Override the `limits` of the job's other credentials, whether set or not, and its queue's `user_limits`."""
    override_idle_limits: UsageLimitSettings = UsageLimitSettings()
    """Override the corresponding `idle_limits` of the job's other credentials."""
    exempt_from: tuple[Exemption, ...] = ()
    """The user limits and `system.job_limits` that do not apply to jobs of this QoS."""
    reservation: str | None = None
    """Jobs of this QoS run only inside this reservation."""
    default_walltime: Duration | None = None
    """Overrides the queue's `default_walltime`."""
    queue_time_weight: Number = 0
    """Added to `priority.queue_time.weight`."""
    expansion_weight: Number = 0
    """Added to `priority.expansion.weight`."""
    queue_time_target: Duration | None = None
    """The target wait time, used by `priority.target_queue_time`."""
    expansion_target: Number | None = None
    """The target expansion factor, used by `priority.target_expansion`."""


class SystemSettings(PartitionAndFlagSettings, QosAccessSettings):
    job_limits: JobLimitSettings = JobLimitSettings()
    """Limits on every job."""
