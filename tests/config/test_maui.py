# ruff: noqa: E501 (one line per test case)
import re
import tomllib

import pytest

from schedd.config.export import dump_value
from schedd.config.load import ConfigError, DirectiveStatus, load_with_diagnostics
from schedd.config.maui.reader import ATTRIBUTE_HANDLERS, KEY_HANDLERS

FAIRSHARE_LINES = "FSPOLICY DEDICATEDPS\nFSUSERWEIGHT 1\n"
NODE_SET_LINES = "NODESETPOLICY ONEOF\nNODESETATTRIBUTE FEATURE\nNODESETLIST a b\n"
FORMULA_PREFIX = "NODEALLOCATIONPOLICY PRIORITY\nNODECFG[n1] "
RESERVATION_PREFIX = "SRCFG[r] HOSTLIST=^n1$ "


def dump_value_at(config, key_path):
    for key in key_path.split("."):
        config = config[key] if isinstance(config, dict) else getattr(config, key)
    return dump_value(config)


def list_line_diagnostics(result):
    return [diagnostic for diagnostic in result.diagnostics if diagnostic.line]


def test_an_empty_file_has_mauis_defaults(load_maui_text):
    result = load_maui_text("")
    config = result.config
    assert (config.server.poll_interval, config.server.obey_scheduling) == (60, False)
    assert (config.scheduling.order, config.scheduling.reservation_depth) == ("priority", 1)
    assert (config.scheduling.backfill, config.scheduling.wait_counts) == ("first_fit", "since_limit")
    weighted = {name for name, factor in config.priority if getattr(factor, "weight", 0)}
    assert weighted == {"credential", "fairshare", "service", "target", "resources", "queue_time"}
    assert config.priority.negative == "raise_to_one"
    fairshare = config.fairshare
    assert (fairshare.measure, fairshare.window, fairshare.depth, fairshare.decay) == ("off", 43200, 8, 1)
    assert (config.placement.prefer, config.placement.pack_nodes, config.placement.multi_part) == (
        "last",
        True,
        False,
    )
    assert (config.enforcement.overrun, fairshare.unlisted_shares) == (600, 0)
    assert "packing is on" in result.diagnostics[0].note


@pytest.mark.parametrize(
    ("text", "key_path", "value"),
    [
        ("RMPOLLINTERVAL=15", "server.poll_interval", "15"),
        ("RMPOLLINTERVAL = 00:02:00 # two minutes", "server.poll_interval", "120"),
        ("DEFERTIME 5:00", "deferral.longest", "18000"),
        ("DEFERTIME 1:00:00:01", "deferral.longest", "86401"),
        ("DEFERCOUNT 0x10", "deferral.count", "16"),
        ("SERVERMODE TEST", "server.read_only", "true"),
        ("SCHEDCFG[x] MODE=TEST", "server.read_only", "true"),
        ("RMCFG[base] TYPE=PBS HOST=pbs PORT=15011", "server.address", '"pbs:15011"'),
        ("RMTYPE[0] PBS\nRMSERVER[0] pbs", "server.address", '"pbs"'),
        ("RMCFG[base] EPORT=15005", "server.wakeup_port", "15005"),
        ("RMCFG[base] TIMEOUT=90", "server.timeout", "90"),
        ("JOBAGGREGATIONTIME 4", "server.gather_time", "4"),
        ("LOGLEVEL 9", "log.level", '"debug"'),
        ("ADMIN1 root ann", "access.admins", '["root", "ann"]'),
        ("ADMIN2 ann,bob", "access.operators", '["bob"]'),
        ("ADMIN3 ALL", "access.viewers", '["ALL"]'),
        ("ADMIN1\u00a0josé", "access.admins", '["josé"]'),
        ("BACKFILLPOLICY[0] BESTFIT\nBACKFILLMETRIC SECONDS", "scheduling.best_fit_measure", '"seconds"'),
        ("BACKFILLTYPE OFF", "scheduling.backfill", '"none"'),
        ("BACKFILLDEPTH 7", "scheduling.backfill_depth", "7"),
        ("RESERVATIONPOLICY NEVER", "scheduling.reservation_depth", "0"),
        ("RESERVATIONPOLICY HIGHEST", "scheduling.keep_reservations", "true"),
        ("RESERVATIONDEPTH[0] 4\nRESERVATIONQOSLIST[0] a b", "scheduling.reservation_pools", '[{ qos = ["a", "b"], depth = 4 }]'),
        ("RESERVATIONQOSLIST[0] a\nRESERVATIONDEPTH[1] 3", "scheduling.reservation_depth", "3"),
        ("JOBPRIOACCRUALPOLICY FULLPOLICY", "scheduling.wait_counts", '"since_blocked"'),
        ("XFACTORWEIGHT 010", "priority.expansion.weight", "10"),
        ("XFACTORWEIGHT 1e3", "priority.expansion.weight", "1000"),
        ("QUEUETIMEWEIGHT 0.5", "priority.queue_time.weight", "0.5"),
        ("PROCWEIGHT -2\nPROCCAP 16", "priority.cores", "{ weight = -2, cap = 16 }"),
        ("SERVICEWCAP 100", "priority.service.cap", "100"),
        ("FSPOLICY ON\nUFSWEIGHT 3", "priority.fairshare_user.weight", "3"),
        ("XFMINWCLIMIT 0:10:00", "priority.shortest_walltime", "600"),
        ("ENABLENEGJOBPRIORITY true", "priority.negative", '"allow"'),
        ("ENABLENEGJOBPRIORITY true\nREJECTNEGPRIOJOBS YES", "priority.negative", '"block"'),
        ("FSPOLICY DEDICATEDPES%", "fairshare.relative", "true"),
        ("FSPOLICY UTILIZEDPS", "fairshare.measure", '"cpu_time"'),
        (FAIRSHARE_LINES + "FSDEPTH 28", "fairshare.depth", "24"),
        (FAIRSHARE_LINES + "FSDECAY .75", "fairshare.decay", "0.75"),
        (FAIRSHARE_LINES + "USERCFG[a] FSTARGET=25.5+", "users.a.fairshare_target", '{ value = 25.5, kind = "floor" }'),
        (FAIRSHARE_LINES + "GROUPCFG[a] FSTARGET=40%", "groups.a.fairshare_target", '{ value = 40, kind = "percent_cap" }'),
        ("  USERCFG[a] MAXJOB=2,4", "users.a.limits.jobs", "{ hard = 4, soft = 2 }"),
        ("USERCFG[a] MAXJOB=2\nUSERCFG[a] MAXPS=9", "users.a.limits", "{ jobs = 2, core_seconds = 9 }"),
        ("USERCFG[a] MAXJOB=2 \\\n\n  MAXPE=3", "users.a.limits", "{ jobs = 2, core_equivalents = 3 }"),
        ("USERCFG[a] MAXJOB=0", "users.a.limits.jobs", "unset"),
        ("ACCOUNTCFG[a] MAXIPROC=-1", "accounts.a.idle_limits.cores", "-1"),
        ("USERCFG[a] MAXWC=86400", "users.a.limits.walltime", "86400"),
        ("USERWEIGHT 1\nUSERCFG[DEFAULT] PRIORITY=5\nUSERCFG[a] PRIORITY=0", "users.a.priority", "5"),
        ("MAXJOBPERUSERPOLICY ON\nMAXJOBPERUSERCOUNT 4\nSMAXJOBPERUSERCOUNT 2", "users.DEFAULT.limits.jobs", "{ hard = 4, soft = 2 }"),
        ("MAXJOBQUEUEDPERUSERCOUNT 4", "users.DEFAULT.idle_limits.jobs", "4"),
        ("GROUPCFG[DEFAULT] MAXIJOB=2\nGROUPCFG[g] MAXIPROC=8", "groups.g.idle_limits", "{ jobs = 2, cores = 8 }"),
        ("QOSCFG[DEFAULT] MAXIJOB=2\nQOSCFG[h] MAXJOB=8", "qos.h.idle_limits.jobs", "-1"),
        ("GROUPCFG[DEFAULT] QLIST=a\nGROUPCFG[g] QDEF=b", "groups.g.qos", "[]"),
        ("GROUPCFG[DEFAULT] QDEF=a\nGROUPCFG[g] QLIST=b", "groups.g.default_qos", '""'),
        ("GROUPCFG[g] ADEF=lab", "groups.g.default_account", '"lab"'),
        ("USERCFG[a] MAX.WCLIMIT=60", "users.a.job_limits.walltime", "60"),
        ("QOSCFG[h] DEFAULT.WCLIMIT=60", "qos.h.default_walltime", "60"),
        ("CLASSCFG[q] MAXJOB[USER]=3 MAXPROCPERUSER=8", "queues.q.user_limits", "{ jobs = 3, cores = 8 }"),
        ("CLASSCFG[q] MAX.WCLIMIT=1:00:00 MAXPROCPERJOB=8", "queues.q.job_limits", '{ cores = 8, walltime = "1h" }'),
        ("CLASSCFG[q] DEFAULT.WCLIMIT=60", "queues.q.default_walltime", "60"),
        ("CLASSCFG[q] WCOVERRUN=60", "queues.q.overrun", "60"),
        ("CLASSCFG[q] DEFAULT.FEATURES=a:b", "queues.q.features", '["a", "b"]'),
        ("CLASSCFG[q] JOBFLAGS=PREEMPTEE,RESTARTABLE", "queues.q.flags", '["preemptee"]'),
        ("SYSTEMMAXPROCPERJOB 16\nSYSTEMMAXJOBWALLTIME -1", "system.job_limits", "{ cores = 16 }"),
        ("SYSCFG[base] PLIST=", "system.partitions", "[]"),
        ("SYSCFG QDEF=low", "system.default_qos", '"low"'),
        ("GROUPCFG[g] QLIST=a:b,1-2&", "groups.g.qos", '["a", "b", "1", "2"]'),
        ("GROUPCFG[g] PLIST=a^", "groups.g.partitions_combine", '"only"'),
        ("QOSCFG[h] QFLAGS=PREEMPTOR+NOBF", "qos.h.flags", '["preemptor", "no_backfill"]'),
        ("QOSFLAGS[h] DEDICATED RESERVEALWAYS", "qos.h.flags", '["always_book", "whole_nodes"]'),
        ("QOSCFG[h] QFLAGS=USERESERVED:course", "qos.h.reservation", '"course"'),
        ("QOSCFG[h] QFLAGS=IGNJOBPERUSER", "qos.h.override_limits", "{ jobs = -1 }"),
        ("QOSCFG[h] QFLAGS=IGNSYSTEM", "qos.h.exempt_from", '["job_core_seconds", "job_cores"]'),
        ("QOSCFG[h] OMAXIJOB=9", "qos.h.override_idle_limits", "{ jobs = 9 }"),
        ("QOSCFG[h] QTWEIGHT=5 QTTARGET=1:00:00", "qos.h.queue_time_target", "3600"),
        ("QOSWEIGHT 1\nQOSPRIORITY[2] 50", "qos.2.priority", "50"),
        ("JOBNODEMATCHPOLICY EXACTNODE", "placement.pack_nodes", "false"),
        ("JOBNODEMATCHPOLICY EXACTPROC", "placement.exact_cores", "true"),
        ("ENABLEMULTIREQJOBS TRUE", "placement.multi_part", "true"),
        ("NODEALLOCATIONPOLICY CPULOAD", "placement.prefer", '"least_loaded"'),
        ("NODEAVAILABILITYPOLICY DEDICATED:PROCS COMBINED:MEM", "placement.free_memory", '"both"'),
        ("NODEAVAILABILITYPOLICY COMBINED", "placement.free_cores", '"requested"'),
        ("NODELOADPOLICY ADJUSTPROCS", "placement.free_cores", '"both"'),
        (NODE_SET_LINES, "placement.node_sets_required", "false"),
        (NODE_SET_LINES + "NODESETDELAY 1", "placement.node_sets_required", "true"),
        ("NODEACCESSPOLICY SINGLETASK", "nodes.DEFAULT.access", '"single_job"'),
        ("NODEMAXLOAD 4.5", "nodes.DEFAULT.max_load", "4.5"),
        ("NODECFG[n1] PARTITION=a MAXJOB=2 GRES=tape:2", "nodes.n1", '{ partition = "a", resources = { tape = 2 }, max_jobs = 2 }'),
        (FORMULA_PREFIX + "PRIORITYF='-1.5 * AMEM + APROCS - 2*LOAD'", "nodes.n1.formula", "{ free_memory_mb = -1.5, free_cores = 1, load = -2 }"),
        (FORMULA_PREFIX + "PRIORITYF=-JOBCOUNT PRIORITY=3", "nodes.n1", "{ priority = 3, formula = { jobs = -1 } }"),
        ("PREEMPTPOLICY SUSPEND", "preemption.by", '"suspend"'),
        ("JOBMAXOVERRUN -1", "enforcement.overrun", "unset"),
        ("RESOURCELIMITPOLICY MEM:ALWAYS:CANCEL PROC", "enforcement.cores", '{ action = "requeue", after = 0 }'),
        ("RESOURCELIMITPOLICY MEM:EXTENDEDVIOLATION:CANCEL:00:05:00", "enforcement.memory", '{ action = "cancel", after = "5m" }'),
        (RESERVATION_PREFIX + "DAYS=Mon,FRI", "reservations.r.days", '["mon", "fri"]'),
        (RESERVATION_PREFIX + "STARTTIME=8:00:00 ENDTIME=00:00:00", "reservations.r.end", "unset"),
        (RESERVATION_PREFIX + "PERIOD=WEEK WSTARTTIME=1:08:00:00", "reservations.r.start", "115200"),
        (RESERVATION_PREFIX + "USERLIST=a-", "reservations.r.users", '[{ name = "a", effect = "allow", affinity = "last" }]'),
        (RESERVATION_PREFIX + "QOSLIST=a*", "reservations.r.qos", '[{ name = "a", effect = "require", affinity = "first" }]'),
        (RESERVATION_PREFIX + "GROUPLIST=!a", "reservations.r.groups", '[{ name = "a", effect = "deny", affinity = "first" }]'),
        (RESERVATION_PREFIX + "MAXTIME=1:00:00*", "reservations.r.max_time", '{ most = "1h", required = true, affinity = "first" }'),
        (RESERVATION_PREFIX + "PROCLIMIT<=4", "reservations.r.max_cores.most", "4"),
        (RESERVATION_PREFIX + "FLAGS=BYNAME,OWNERPREEMPT OWNER=ACCT:a", "reservations.r.preempting_owner", '{ credential = "account", name = "a" }'),
        ("SRCFG[r] TASKCOUNT=2 RESOURCES=PROCS:2;MEM:1G", "reservations.r.task_memory_mb", "1024"),
        ("SRHOSTLIST[0] ^a$ ^b$\nSRMAXTIME[0] 60", "reservations.0.max_time.required", "true"),
    ],
)  # fmt: skip
def test_lines_are_applied(load_maui_text, text, key_path, value):
    result = load_maui_text(text)
    expected = None if value == "unset" else tomllib.loads(f"value = {value}")["value"]
    # Compare representations, because True == 1.
    assert repr(dump_value_at(result.config, key_path)) == repr(expected)
    assert {diagnostic.status for diagnostic in result.diagnostics} == {DirectiveStatus.APPLIED}


@pytest.mark.parametrize(
    ("line", "expected_note"),
    [
        ("FSPOLICY PSDEDICATED", "write DEDICATEDPS"),
        ("backfillpolicy NONE", "write BACKFILLPOLICY"),
        ("BACKFILLPOLICY bestfit", "write BESTFIT"),
        ("BACKFILLPOLICY ON", "write FIRSTFIT"),
        ("  BACKFILLPOLICY NONE", "start the line with BACKFILLPOLICY"),
        ("BACKFILLPOLICY", "no value"),
        ("SYSTEMMAXPROCPERJBO 16", "write SYSTEMMAXPROCPERJOB"),
        ("TARGWEIGHT 0", "write TARGETWEIGHT"),
        ("ADMINHOST head", "write ADMINHOSTS"),
        ("ADMIN3 all", "ADMIN3 ALL"),
        ("ENABLEMULTIREQJOBS on", "write TRUE or FALSE"),
        ("UPROCWEIGHT -10", "priority.user_cores"),
        ("PROCWEIGHT -1", "rejects -1"),
        ("XFACTORWEIGHT 0.5", "read 0.5 as 0"),
        ("NODEACCESSPOLICY DEDICATED", "write SINGLEJOB"),
        ("QOSCFG[h] FLAGS=PREEMPTOR", "write QFLAGS"),
        ("CLASSCFG[q] QFLAGS=PREEMPTEE", "write JOBFLAGS"),
        ("CLASSCFG[q] FLAGS=PREEMPTEE", "write JOBFLAGS"),
        ("QOSCFG[h] QFLAGS=NORESERVATION", "no_booking"),
        ("QOSCFG[h] MAXJOBPERUSER=1", "only on CLASSCFG"),
        ("CLASSCFG[q] MAXPROC[USER]=4", "MAXPROCPERUSER="),
        ("CLASSCFG[q] MAXJOB[USER:ann]=4", "MAXJOBPERUSER="),
        ("CLASSCFG[DEFAULT] MAXJOB=4", "a line for each class"),
        ("CLASSCFG[q] NODEACCESSPOLICY=SINGLEJOB", "node_access"),
        ("USERCFG[DEFAULT] MAX.WCLIMIT=60", "SYSTEMMAXJOBWALLTIME"),
        ("USERCFG[a] MAXNODE=4", "write MAXPROC"),
        ("USERCFG[a] MAXMEM=4", "limits.memory_mb"),
        ("USERCFG[a] MAXJOB = 4", "write MAXJOB=value"),
        ("USERCFG [a] MAXJOB=4", "write USERCFG[a]"),
        ("USERCFG MAXJOB=4", "USERCFG[DEFAULT]"),
        ("NODECFG[n1] ACCESS=SINGLEJOB", "write NODEACCESSPOLICY"),
        ("WCVIOLATIONACTION PREEMPT", "overrun_action"),
        ("QUEUETIMEWEIGHT[big] 5", "remove [big]"),
        ("RESERVATIONDEPTH[1] 5", "write RESERVATIONQOSLIST[0]"),
        ("NODESETLIST a b", "NODESETPOLICY ONEOF"),
        ("SRCFG[r] USERLIST=ann", "needs a HOSTLIST or a TASKCOUNT"),
        ("SRCFG[r] HOSTLIST=n1 STARTTIME=20:00:00 ENDTIME=6:00:00", "each side of midnight"),
        ("SRCFG[r] HOSTLIST=n1 DAYS=mon", "write MON,TUE"),
        ("SRCFG[r] HOSTLIST=n1 RESOURCES=MEM:512", "need PROCS"),
        ("#INCLUDE missing.cfg", "there is no file"),
    ],
)
def test_an_ineffective_line_changes_nothing_and_gets_a_suggestion(load_maui_text, line, expected_note):
    result = load_maui_text(f"# A comment\n{line}")
    assert result.config == load_maui_text("").config
    assert {(diagnostic.line, diagnostic.status) for diagnostic in list_line_diagnostics(result)} == {
        (2, DirectiveStatus.INEFFECTIVE)
    }
    assert expected_note in list_line_diagnostics(result)[0].note


@pytest.mark.parametrize(
    ("text", "expected_note"),
    [
        ("FSWEIGHT 10\nFSPOLICY DEDICATEDPS", "FSUSERWEIGHT is 0"),
        ("FSUSERWEIGHT 10", "write FSPOLICY DEDICATEDPS"),
        ("USERCFG[a] FSTARGET=10", "write FSPOLICY DEDICATEDPS"),
        ("QOSCFG[h] PRIORITY=10", "QOSWEIGHT is 0"),
        ("PROCWEIGHT 10\nRESWEIGHT 0", "RESWEIGHT is 0"),
        ("NODECFG[n1] PRIORITYF=LOAD", "NODEALLOCATIONPOLICY PRIORITY"),
        ("ADMIN2 ann\nADMIN2 bob", "line 2 replaces it"),
        ("USERCFG[a] MAXJOB=1\nUSERCFG[a] MAXJOB=2", "line 2 replaces it"),
        ("GROUPCFG[DEFAULT] MAXIJOB=2", "write it for each group"),
        ("MAXJOBQUEUEDPERACCOUNTCOUNT 4", "write it for each account"),
        ("USERCFG[DEFAULT] QLIST=a&", "ended in & or ^"),
        ("QOSCFG[h] MAXJOB=1 OMAXJOB=2", "replaces it"),
        ("USERCFG[DEFAULT] PLIST=a&", "write it on SYSCFG"),
        ("MAXJOBPERUSERCOUNT 4\nMAXJOBPERUSERPOLICY OFF", "turns it off"),
        ("MAXJOBPERUSERCOUNT 4\nUSERCFG[DEFAULT] MAXJOB=2", "line 2 replaces it"),
        ("SRCFG[r] STARTTIME=8:00:00 PERIOD=INFINITY TASKCOUNT=1", "only PERIOD=DAY"),
    ],
)
def test_a_line_that_another_makes_ineffective_is_reported(load_maui_text, text, expected_note):
    first = load_maui_text(text).diagnostics[0]
    assert first.status is DirectiveStatus.INEFFECTIVE
    assert expected_note in first.note


@pytest.mark.parametrize(
    "line",
    [
        "SERVERPORT 42559",
        "RESDEPTH 3",
        "AMCFG[bank] TYPE=NONE",
        "USEMACHINESPEED OFF",
        "CLASSCFG[q] JOBFLAGS=RESTARTABLE",
    ],
)
def test_an_unneeded_line_has_a_note(load_maui_text, line):
    [diagnostic] = list_line_diagnostics(load_maui_text(line))
    assert diagnostic.status is DirectiveStatus.UNNEEDED
    assert diagnostic.note


@pytest.mark.parametrize(
    "line",
    [
        "AMCFG[bank] TYPE=GOLD",
        "BACKFILLPOLICY GREEDY",
        "PREEMPTPOLICY CHECKPOINT",
        "RMCFG[b] TYPE=WIKI",
        "RMCFG[b] HOST=other",
        "NODECPUOVERCOMMITFACTOR 2",
        "NODEALLOCATIONPOLICY[big] CPULOAD",
        "RESOURCELIMITPOLICY MEM DISK",
        "FSDECAY 1.5",
        "FSINTERVAL 0",
        "SRCFG[r] HOSTLIST=n1 STARTTIME=30:00:00",
        "NODECFG[n1] PRIORITYF=\"__import__('os').system('true')\"",
    ],
)
def test_a_line_that_maui_applies_and_schedd_cannot_is_an_error_with_its_number(load_maui_text, line):
    with pytest.raises(ConfigError, match=r"maui.cfg:2: error: ") as raised:
        load_maui_text(f"RMCFG[a] HOST=pbs\n{line}")
    assert raised.value.diagnostics[0].status is DirectiveStatus.APPLIED


@pytest.mark.parametrize(
    ("expression", "expected_nodes"),
    [
        ("n1", "n1 n10 gn1"),
        ("^n1$", "n1"),
        ("^N1", "n1 n10"),
        ("n[0-13]$", "n1 n3 gn1"),
        ("^n2$|0", "n2 n10"),
        ("^n[[:digit:]]$", "n1 n2 n3"),
        ("ALL", "n1 n2 n3 n10 gn1"),
        ("n2,n(", "n2"),
    ],
)
def test_host_expressions_match_what_they_matched_in_maui(load_maui_text, expression, expected_nodes):
    patterns = load_maui_text(f"SRCFG[r] HOSTLIST={expression}").config.reservations["r"].hosts
    nodes = ["n1", "n2", "n3", "n10", "gn1"]
    assert [
        node for node in nodes if any(re.fullmatch(pattern, node, re.I) for pattern in patterns)
    ] == expected_nodes.split()


def test_included_files_come_last_and_are_read_once(write_file):
    write_file("more.cfg", "DEFERCOUNT 2\n#INCLUDE maui.cfg")
    result = load_with_diagnostics(write_file("maui.cfg", "#INCLUDE more.cfg\nDEFERCOUNT 1"))
    assert result.config.deferral.count == 2
    assert result.diagnostics[1].note == "line 1 of more.cfg replaces it"


@pytest.mark.parametrize(
    "line",
    [
        "CLIENTCFG[AM:bank] CSKEY=s3cret CSALGO=HMAC",
        " clientcfg[x] s3cret",
        "RMCFG[base] CSKEY=s3cret TYPE=PBS",
        "RMCFG[base] CSKEY='a s3cret'",
        "AMCFG[bank] cskey = s3cret",
        "AMCFG[bank] CSKEY=\\\n s3cret",
        "AMCFG[bank] KEY=s3cret",
        "ADMIN1 root CSKEY=s3cret",
        "CSKEY s3cret",
        "#INCLUDE maui-private.cfg",
    ],
)
def test_secret_keys_are_never_stored(load_maui_text, write_file, line):
    write_file("maui-private.cfg", "CLIENTCFG[x] CSKEY=s3cret")
    result = load_maui_text(line)
    assert list_line_diagnostics(result)
    assert "s3cret" not in repr(result)


def test_the_log_file_is_used_where_it_can_be_written(load_maui_text, tmp_path):
    assert load_maui_text("LOGFILE maui.log").config.log.file is None
    (tmp_path / "log").mkdir()
    assert load_maui_text("LOGFILE maui.log").config.log.file == tmp_path / "log/maui.log"


@pytest.mark.parametrize("value", ["", "0", "-1", "7", "x", "1e99", "9" * 30, ":", ",", "-1:00", "*", "TRUE", "'"])
def test_any_value_of_any_directive_gets_a_status(load_maui_text, value):
    lines = [f"{key}[0] {value}" for key in KEY_HANDLERS]
    lines += [f"{key}[0] {name}={value}" for key, names in ATTRIBUTE_HANDLERS.items() for name in names]
    try:
        diagnostics = load_maui_text("\n".join(lines)).diagnostics
    except ConfigError as error:
        diagnostics = error.diagnostics
    assert {diagnostic.line for diagnostic in diagnostics} - {0} == set(range(1, len(lines) + 1))
    assert all(diagnostic.note for diagnostic in diagnostics if diagnostic.status is not DirectiveStatus.APPLIED)
    assert not [
        diagnostic for diagnostic in diagnostics if diagnostic.status is DirectiveStatus.ERROR and not diagnostic.line
    ]
