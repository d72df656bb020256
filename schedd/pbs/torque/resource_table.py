"""How each job resource is handled: those of TORQUE 2.5 and 6.1, and the `-W x=` keys of Maui and Moab."""

from collections.abc import Mapping
from enum import Enum, auto


class ResourceHandling(Enum):
    RESOURCE = auto()
    """Honoured under `-l`."""
    EXTENSION = auto()
    """Honoured under `-l` and under `-W x=`."""
    IGNORED = auto()
    """Does not restrict where or when the job may run."""
    UNSUPPORTED = auto()
    """Restricts where or when the job may run and is not implemented, so the job is blocked."""


_HANDLING_TABLE = (
    (ResourceHandling.RESOURCE, "nodes procs ncpus gpus mem pmem vmem pvmem file walltime host arch opsys software"),
    (ResourceHandling.EXTENSION, "advres ddisk dmem excludenodes feature flags gres hostlist jobflags"),
    (ResourceHandling.EXTENSION, "naccesspolicy nmatchpolicy nodeset partition qos queuejob tpn"),
    # Set by the server. `neednodes` repeats `nodes` or the queue's default, which is read from the queue.
    (ResourceHandling.IGNORED, "neednodes nodect procct cpupercent energy_used"),
    (ResourceHandling.IGNORED, "cpaadmincookie cpaalloccookie cpapartitionid"),
    # Limits and settings that apply once the job runs.
    (ResourceHandling.IGNORED, "cput pcput maxmem maxproc nice cpuclock prologue epilogue signal termsig"),
    (ResourceHandling.IGNORED, "pf ppf sds psds mppt pmppt mpptime mppmem minpreempttime mstageout"),
    (ResourceHandling.IGNORED, "jobrejectpolicy resfailpolicy retrycc retrycount wcrequeue"),
    # Preferences, and permissions to relax the request.
    (ResourceHandling.IGNORED, "pref nallocpolicy distpolicy taskdistpolicy spriority"),
    (ResourceHandling.IGNORED, "minwclimit nodesetdelay nodesetisoptional"),
    # Metadata.
    (ResourceHandling.IGNORED, "envrequested gattr jgroup loglevel other sid sjid srmjid var"),
    # Constraints on the start time.
    (ResourceHandling.UNSUPPORTED, "deadline depend termtime stagein mstagein trig"),
    # Constraints on the nodes.
    (ResourceHandling.UNSUPPORTED, "bandwidth gmetric image latency mfeature minprocspeed mmem nodemask"),
    (ResourceHandling.UNSUPPORTED, "nodesetcount os reqattr rmtype sge subnode subnode_list template tid"),
    # Other notations for the job's size and layout.
    (ResourceHandling.UNSUPPORTED, "geometry procs_bitmap select size taskspn trl vcores"),
    (ResourceHandling.UNSUPPORTED, "mpparch mppdepth mppe mpphost mpplabel mpplabels mppnodect mppnodes"),
    (ResourceHandling.UNSUPPORTED, "mppnppn mppwidth"),
    # Devices and pools that are not tracked.
    (ResourceHandling.UNSUPPORTED, "mics tokens mta mtb mtc mtd mte mtf mtg mth"),
    (ResourceHandling.UNSUPPORTED, "srfs_assist srfs_big srfs_fast srfs_tmp"),
)
HANDLING_BY_NAME = {name: handling for handling, names in _HANDLING_TABLE for name in names.split()}


def get_names(*handlings: ResourceHandling) -> frozenset[str]:
    return frozenset(name for name, handling in HANDLING_BY_NAME.items() if handling in handlings)


def check_supported(resources: Mapping[str, str], extensions: Mapping[str, str]) -> None:
    """Raise ValueError for the first entry of `-l` or `-W x=` that may restrict the job and is not honoured.

    An unknown name in `resources` is accepted: the server admits it only if the site has defined it in
    `extra_resc`. The server does not validate `extensions`, so an unknown key there is rejected.
    """
    for name, value in (*resources.items(), *extensions.items()):
        if HANDLING_BY_NAME.get(name) is ResourceHandling.UNSUPPORTED and value != "0":
            raise ValueError(f"the resource {name} is not supported")
    for key in extensions:
        if key not in HANDLING_BY_NAME:
            raise ValueError(f"the key {key!r} in -W x= is not supported")
        if HANDLING_BY_NAME[key] is ResourceHandling.RESOURCE:
            raise ValueError(f"the key {key!r} in -W x= is not supported: use -l {key}=")
