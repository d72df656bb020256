"""Handlers for the maui.cfg keys that set no value: unneeded, ineffective or unsupported ones."""

from collections.abc import Callable

from schedd.config.builder import Directive, DirectiveHandler, reject_if_enabled, reject_keys
from schedd.config.diagnostics import IneffectiveError, UnneededError
from schedd.config.maui.values import parse_boolean, parse_duration, parse_float, parse_integer, parse_word

NODE_LIMIT_MESSAGE = "Maui never counted a TORQUE job's nodes; write MAXPROC, or use `limits.nodes` in TOML"

_UNNEEDED_KEYS = {
    "commands connect through a Unix socket, which authenticates the user without keys": """
        SERVERHOST SERVERPORT SERVERNAME ADMINHOSTS CLIENTCFG CLIENTTIMEOUT MCSOCKETPROTOCOL""",
    "schedd's commands have their own options": "DISPLAYFLAGS USEJOBREGEX",
    "schedd leaves the filtering and rotation of its log to the system": """
        LOGFACILITY LOGFILEMAXSIZE LOGFILEROLLDEPTH USESYSLOG TRAPFUNCTION TRAPJOB TRAPNODE TRAPRES""",
    "schedd writes each change to its state database immediately": """
        CHECKPOINTINTERVAL CHECKPOINTEXPIRATIONTIME LOCKFILE""",
    "paths are relative to this file": "SERVERHOMEDIR TOOLSDIR",
    "schedd has no fixed-size tables": "RESDEPTH",
    "schedd reads every job and node at each poll": """
        NODEPOLLFREQUENCY JOBPURGETIME NODEPURGETIME NODESYNCTIME JOBSYNCTIME JOBMAXSTARTTIME
        APIFAILURETHRESHHOLD MAXSLEEPITERATION RESERVATIONRETRYTIME""",
    "schedd defers a job once three nodes have refused it": "DEFERSTARTCOUNT",
    "schedd uses the names and queues that the server reports": "DEFAULTDOMAIN DEFAULTCLASSLIST RMNAME QOSNAME SRNAME",
    "schedd connects only to pbs_server": "RMAUTHTYPE RMCONFIGFILE RMLOCALDISKFS RMNMPORT DIRECTORYSERVER EVENTSERVER",
    "schedd runs no external programs; monitor its log or its metrics": """
        NOTIFICATIONPROGRAM NOTIFICATIONINTERVAL FEEDBACKPROGRAM""",
    "it affects only Maui's statistics": """
        PLOTMAXPROC PLOTMAXTIME PLOTMINPROC PLOTMINTIME PLOTPROCSCALE PLOTTIMESCALE FEATURENODETYPEHEADER""",
    "it belongs to Maui's simulator; see `schedd simulate`": """
        SIMAUTOSHUTDOWN SIMCHECKPOINTINTERVAL SIMCOMRATE SIMCOMTYPE SIMDEFAULTJOBFLAGS SIMEXITITERATION SIMFLAGS
        SIMIGNOREJOBFLAGS SIMINITIALQUEUEDEPTH SIMJOBSUBMISSIONPOLICY SIMNODECONFIGURATION SIMNODECOUNT
        SIMRANDOMIZEJOBSIZE SIMRESOURCETRACEFILE SIMSCALEJOBRUNTIME SIMSTARTTIME SIMSTOPITERATION SIMTIMEPOLICY
        SIMWCACCURACY SIMWCACCURACYCHANGE SIMWCSCALINGPERCENT SIMWORKLOADTRACEFILE COMINTERFRAMECOST
        COMINTRAFRAMECOST STEPCOUNT""",
    "it does not affect the priority of a pending job": """
        USAGEWEIGHT USAGECAP CONSUMEDWEIGHT CONSUMEDCAP REMAININGWEIGHT REMAININGCAP PERCENTWEIGHT PERCENTCAP
        USAGEEXECUTIONTIMEWEIGHT USAGEEXECUTIONTIMECAP""",
    "it only tunes a feature that another line must enable": """
        BANKAPPENDMACHINENAME BANKCHARGEPOLICY BANKDEFERONJOBFAILURE BANKFALLBACKACCOUNT BANKFLUSHINTERVAL BANKHOST
        BANKPORT BANKPROTOCOL BANKSERVER BANKTIMEOUT BACKFILLMAXSCHEDULES BFPRIORITYPOLICY BFCHUNKDURATION
        RESERVATIONTHRESHOLDVALUE NODESETTOLERANCE METAMAXTASKS""",
    "schedd selects node sets by the node allocation policy": "NODESETPRIORITYTYPE",
    "only JOBPRIOACCRUALPOLICY determines how wait time accrues": "USESYSTEMQUEUETIME",
}
_INEFFECTIVE_KEYS = {
    "Maui accepts this key but never uses its value": """
        ADMIN4 ATTRWEIGHT ATTRCAP ATTRSTATEWEIGHT ATTRATTRWEIGHT ATTRSTATECAP ATTRATTRCAP JOBPRIOF BACKFILLPROCFACTOR
        COMPUTEHOSTS DEFAULTACCOUNT DEFAULTQMHOST FSCONFIGFILE FSENFORCEMENT JOBSIZEPOLICY MACHINECONFIGFILE
        MAILPROGRAM MAXJOBPERITERATION MINDISPATCHTIME NODEDOWNSTATEDELAYTIME PARIGNQUEUELIST REMOTESTARTCOMMAND
        RESLIMITPOLICY RESOURCECOLLECTIONPOLICY RESOURCEDAEMON RESOURCEDATAFILE RESOURCELOCKFILE RESOURCEPORT
        RESOURCEREPORTWAIT RESOURCESAMPLEINTERVAL SERVERCONFIGFILE TASKDISTRIBUTIONPOLICY USECPUTIME
        USELOCALMACHINEPRIORITY SRMAXTASKS SRMINLOAD SRMINTASKS SRTIMELOGIC PARCFG""",
    "Maui omitted it from the priority; use `priority.user_cores` or `user_jobs` in TOML": "UPROCWEIGHT UJOBWEIGHT",
    "Maui never uses its value; write CLASSCFG": "QUEUECFG",
    "Maui never uses its value; write TARGETQUEUETIMEWEIGHT": "QUEUETIMETARGETWEIGHT",
    "Maui never uses its value; write TARGETXFACTORWEIGHT": "XFACTORTARGETWEIGHT",
    "Maui never uses its value; write SRCFG[name] FLAGS=": "SRFLAGS",
    "Maui never uses its value; write QOSCFG[name] QTTARGET=": "QOSTARGETQT",
    "Maui never uses its value; write USERCFG[DEFAULT] MAXPE=": """
        MAXPEPERUSERCOUNT SMAXPEPERUSERCOUNT MAXPEPERUSERPOLICY""",
    "Maui rejects this key and always cancels; use `enforcement.overrun_action` in TOML": "WCVIOLATIONACTION",
    NODE_LIMIT_MESSAGE: """
        MAXNODEPERUSERCOUNT SMAXNODEPERUSERCOUNT MAXNODEPERUSERPOLICY MAXPROCPERGROUPCOUNT SMAXPROCPERGROUPCOUNT
        MAXPROCPERGROUPPOLICY MAXPROCPERACCOUNTCOUNT SMAXPROCPERACCOUNTCOUNT MAXPROCPERACCOUNTPOLICY""",
}


def make_value_matcher(*values: str) -> Callable[[Directive], bool]:
    return lambda directive: parse_word(directive) in values


def _is_scale_factor_set(directive: Directive) -> bool:
    return parse_float(directive) not in (0, 1)


ALLOCATION_MANAGER_HANDLER = reject_if_enabled(
    make_value_matcher("GOLD", "QBANK", "RESD", "FILE"), "schedd does not support allocation managers"
)

IGNORED_KEYS: dict[str, DirectiveHandler] = {
    "BANKTYPE": ALLOCATION_MANAGER_HANDLER,
    "ALLOCLOCALITYPOLICY": reject_if_enabled(
        make_value_matcher("BESTEFFORT", "FORCED", "RMSPECIFIC"),
        "schedd does not model network locality; use NODESETLIST",
    ),
    "BFCHUNKSIZE": reject_if_enabled(
        parse_integer, "schedd does not delay backfill for large jobs; raise RESERVATIONDEPTH"
    ),
    "ENABLEMULTINODEJOBS": reject_if_enabled(
        lambda directive: not parse_boolean(directive), "schedd cannot force jobs onto one node; limit nodect with qmgr"
    ),
    "FEATUREPARTITIONHEADER": reject_if_enabled(
        parse_word, "schedd does not derive partitions from features; write NODECFG PARTITION="
    ),
    "FEATUREPROCSPEEDHEADER": reject_if_enabled(
        parse_word, "schedd does not derive speeds from features; write NODECFG SPEED="
    ),
    "FSSECONDARYGROUPS": reject_if_enabled(parse_boolean, "schedd charges the group that the server reports"),
    "IGNPBSGROUPLIST": reject_if_enabled(parse_boolean, "schedd uses the group that the server reports"),
    "MINADMINSTIME": reject_if_enabled(parse_duration, "schedd has no minimum suspension time"),
    "NODEALLOCMAXPS": reject_if_enabled(parse_boolean, "schedd counts core-seconds, not node-seconds"),
    "NODECPUOVERCOMMITFACTOR": reject_if_enabled(
        _is_scale_factor_set, "schedd does not overcommit cores; raise the nodes' np with qmgr"
    ),
    "NODEMEMOVERCOMMITFACTOR": reject_if_enabled(_is_scale_factor_set, "schedd does not overcommit memory"),
    "NODEUNTRACKEDLOADFACTOR": reject_if_enabled(parse_float, "schedd does not scale load; write NODEMAXLOAD"),
    "RESCTLPOLICY": reject_if_enabled(make_value_matcher("ANY"), "only ADMIN1 and ADMIN2 users may make reservations"),
    "RESERVATIONTHRESHOLDTYPE": reject_if_enabled(
        make_value_matcher("BYPASS", "QUEUETIME", "XFACTOR"),
        "schedd makes job reservations by priority only; use RESERVATIONDEPTH",
    ),
    "USEMACHINESPEED": reject_if_enabled(parse_boolean, "schedd does not scale walltime by a node's speed"),
    "USEMACHINESPEEDFORFS": reject_if_enabled(parse_boolean, "schedd does not scale usage by a node's speed"),
}
for _message, _keys in _UNNEEDED_KEYS.items():
    IGNORED_KEYS |= reject_keys(UnneededError(_message), _keys)
for _message, _keys in _INEFFECTIVE_KEYS.items():
    IGNORED_KEYS |= reject_keys(IneffectiveError(_message), _keys)
