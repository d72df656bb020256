"""Node allocation and per-node settings."""

from typing import Annotated, Literal

from pydantic import Field

from schedd.config.fields import Count, Number, Section

NodeAccess = Literal["shared", "single_user", "single_job"]
AvailabilityPolicy = Literal["requested", "both"]
FormulaTerm = Literal[
    "cores", "free_cores", "memory_mb", "free_memory_mb", "swap_mb", "free_swap_mb", "disk_mb", "free_disk_mb",
    "load", "jobs", "speed", "priority", "percent_used", "affinity",
]  # fmt: skip


class PlacementSettings(Section):
    prefer: Literal["tightest", "first", "last", "least_memory", "least_loaded", "fastest", "contiguous", "formula"] = (
        "tightest"
    )
    """The node allocation policy. In order, the values prefer: the fewest free cores, the first or last nodes in the server's order, the least memory, the lowest load, the highest speed, adjacent nodes, or the highest `formula` score."""
    pack_nodes: bool = False
    """Allow several tasks of a `nodes=N` request to share a host."""
    exact_cores: bool = False
    """Allocate only nodes with exactly P cores to a `nodes=N:ppn=P` request."""
    multi_part: bool = True
    """Allow requests with several different chunks, such as `nodes=1:big+4:small`."""
    free_cores: AvailabilityPolicy = "requested"
    """With `requested`, a node's free cores are those that no job has requested. With `both`, its load also limits them."""
    free_memory: AvailabilityPolicy = "requested"
    """Like `free_cores`, for measured memory."""
    free_swap: AvailabilityPolicy = "requested"
    """Like `free_cores`, for measured swap."""
    node_sets: tuple[str, ...] = ()
    """Allocate each job to nodes that all have the same one of these features."""
    node_sets_required: bool = True
    """If false, a job that does not fit in any node set now may span several."""


class NodeSettings(Section):
    """The entry named DEFAULT supplies the values that other entries leave unset."""

    access: NodeAccess | None = None
    """Which jobs may share the node. Unset: `shared`."""
    partition: str | None = None
    """The node's partition. A job never spans partitions. Unset: the partition DEFAULT."""
    features: tuple[str, ...] | None = None
    """Features in addition to the node's properties on the server."""
    resources: dict[str, Count] | None = None
    """Generic resources, which jobs request with `gres`."""
    max_jobs: Count | None = None
    """The maximum number of running jobs."""
    max_cores: Count | None = None
    """The maximum number of allocated cores."""
    max_user_jobs: Count | None = None
    """The maximum number of running jobs per user."""
    max_user_cores: Count | None = None
    """The maximum number of allocated cores per user."""
    max_load: Annotated[float, Field(gt=0)] | None = None
    """No job starts on the node at or above this load."""
    cores_per_idle_gpu: Count | None = None
    """Cores that jobs without GPUs must leave free for each idle GPU."""
    speed: Annotated[float, Field(gt=0, le=1e9)] | None = None
    """The relative speed, used by `prefer = "fastest"` and `formula`. Unset: 1."""
    priority: Number | None = None
    """The value of the `priority` term in `formula`."""
    formula: dict[FormulaTerm, Number] | None = None
    """The weights of the sum that scores the node under `prefer = "formula"`. Unset: the score is `priority`."""
