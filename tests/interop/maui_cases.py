"""Random sites for the comparison with Maui: a cluster, its jobs, a maui.cfg and fairshare history."""

import random
from collections import Counter
from dataclasses import dataclass, field

USERS = {"ann": "chem", "bob": "chem", "cy": "phys", "di": "phys", "ed": "math"}
GROUPS = ("chem", "phys", "math")
ACCOUNTS = ("grant", "course")
QUEUES = ("batch", "short", "long")
QOS = ("high", "low")
CREDENTIAL_NAMES = {"USER": tuple(USERS), "GROUP": GROUPS, "ACCOUNT": ACCOUNTS, "CLASS": QUEUES, "QOS": QOS}
FAIRSHARE_FILE_TYPES = {"USER": "user", "GROUP": "group", "ACCOUNT": "acct", "CLASS": "class", "QOS": "qos"}
MINUTE, HOUR, DAY = 60, 3600, 86400
DEFAULT_WALLTIME = "CLASSCFG[short] DEFAULT.WCLIMIT=0:20:00"


@dataclass
class MauiSite:
    """`nodes`, `queues` and `jobs` hold options for the mock server, with times in seconds relative to `epoch`."""

    epoch: int
    nodes: dict = field(default_factory=dict)
    queues: dict = field(default_factory=dict)
    jobs: list = field(default_factory=list)
    config_lines: list = field(default_factory=list)
    fairshare_files: dict = field(default_factory=dict)

    @property
    def config(self):
        return "\n".join(self.config_lines) + "\n"

    def populate_server(self, server):
        """Add the nodes, the queues and the running jobs to `server`."""
        for name, options in self.nodes.items():
            server.add_node(name, **options)
        for name, attributes in self.queues.items():
            server.set_queue(name, attributes)
        self._submit_jobs(server, running=True)

    def submit_pending_jobs(self, server):
        self._submit_jobs(server, running=False)

    def _submit_jobs(self, server, running):
        elapsed_seconds = server.get_time() - self.epoch - 0.5
        for options in self.jobs:
            if ("hosts" in options) == running:
                times = {key: options[key] - elapsed_seconds for key in ("at", "started") if key in options}
                server.submit(**options | times, resources={"neednodes": options["nodes"]})


class SiteRandom(random.Random):
    def draw_bool(self, probability):
        return self.random() < probability

    def sample_subset(self, items, max_count=2):
        return self.sample(list(items), self.randint(1, min(max_count, len(items))))


def generate_site(seed, epoch):
    """Generate the site for `seed`. Only its times of day, which are in UTC, depend on `epoch`."""
    rng, site = SiteRandom(seed), MauiSite(epoch)
    _add_cluster(rng, site)
    _add_priority(rng, site)
    for add_settings, probability in (
        (_add_fairshare, 0.5),
        (_add_qos, 0.5),
        (_add_limits, 0.5),
        (_add_backfill, 0.7),
        (_add_placement, 0.8),
        (_add_partitions, 0.15),
        (_add_reservations, 0.3),
    ):
        if rng.draw_bool(probability):
            add_settings(rng, site)
    _add_running_jobs(rng, site)
    _add_pending_jobs(rng, site)
    return site


def _add_cluster(rng, site):
    sizes = rng.choice([[4], [4], [8], [2, 4, 8]])
    for number in range(1, rng.randint(3, 9) + 1):
        site.nodes[f"n{number}"] = {
            "cores": rng.choice(sizes),
            "memory": rng.choice(["2gb", "4gb", "4gb", "16gb"]),
            "properties": [rng.choice(["red", "blue"])],
        }
    site.queues = {name: {} for name in QUEUES}
    site.config_lines += [DEFAULT_WALLTIME] * rng.draw_bool(0.2)
    for attribute, values in {
        "Priority": [10, 200],
        "max_user_run": [1, 2],
        "max_running": [2, 4],
        "resources_default.neednodes": ["red"],
        "started": ["False"],
    }.items():
        if rng.draw_bool(0.1):
            site.queues[rng.choice(QUEUES[1:])][attribute] = rng.choice(values)


def _add_priority(rng, site):
    factors = {
        "QUEUETIME": ([0, 2, 10], 60), "XFACTOR": ([10, 100], 3), "PROC": ([-3, 5, 50], 4), "MEM": ([1], 500),
        "WALLTIME": ([1, -2], 2 * HOUR), "PS": ([1], 5 * HOUR), "PE": ([20], 6), "NODE": ([40], 2),
        "UPROC": ([-10], 0), "UJOB": ([-50], 0), "TARGETXFACTOR": ([1000], 2),
    }  # fmt: skip
    for stem, (weights, cap) in factors.items():
        if rng.draw_bool(0.2):
            site.config_lines.append(f"{stem}WEIGHT {rng.choice(weights)}")
            site.config_lines += [f"{stem}CAP {cap}"] * (rng.draw_bool(0.3) and cap > 0)
    for stem, cap in {"CRED": "CREDCAP", "FS": "FSCAP", "SERVICE": "SERVICEWCAP", "RES": "RESCAP"}.items():
        site.config_lines += [f"{stem}WEIGHT {rng.choice([0, 2, 5])}"] * rng.draw_bool(0.15)
        site.config_lines += [f"{cap} {rng.choice([50, 300])}"] * rng.draw_bool(0.1)
    for kind, names in CREDENTIAL_NAMES.items():
        if rng.draw_bool(0.3):
            site.config_lines.append(f"{kind}WEIGHT {rng.choice([1, 3])}")
            for name in rng.sample_subset([*names, "DEFAULT"], 3):
                site.config_lines.append(f"{kind}CFG[{name}] PRIORITY={rng.choice([-400, 0, 30, 100, 1000])}")
    site.config_lines += [f"{rng.choice(['ENABLENEGJOBPRIORITY', 'REJECTNEGPRIOJOBS'])} TRUE"] * rng.draw_bool(0.4)


def _add_fairshare(rng, site):
    window, depth = rng.choice([12 * HOUR, DAY]), rng.randint(2, 5)
    site.config_lines += [
        f"FSPOLICY {rng.choice(['DEDICATEDPS', 'DEDICATEDPS', 'DEDICATEDPES', 'DEDICATEDPS%'])}",
        f"FSINTERVAL {window}",
        f"FSDEPTH {depth}",
        f"FSDECAY {rng.choice([0.5, 0.8, 1])}",
    ]
    for kind in rng.sample_subset(CREDENTIAL_NAMES, 3):
        site.config_lines.append(f"FS{kind}WEIGHT {rng.choice([1, 10, 100])}")
        site.config_lines += [f"FS{kind}CAP 10"] * rng.draw_bool(0.15)
        for name in rng.sample_subset([*CREDENTIAL_NAMES[kind], "DEFAULT"], 3):
            target = f"{rng.choice([10, 25, 40.5])}{rng.choice(['', '', '+', '-'])}"
            site.config_lines.append(f"{kind}CFG[{name}] FSTARGET={target}")
    for age in range(depth + 1):
        usage = Counter()
        for user in rng.sample_subset(USERS, 4):
            names = {kind: rng.choice(names) for kind, names in CREDENTIAL_NAMES.items()}
            amount = rng.randint(1, 90) * 100_000
            usage["sched total"] += amount
            for kind, name in (names | {"USER": user, "GROUP": USERS[user]}).items():
                usage[f"{FAIRSHARE_FILE_TYPES[kind]} {name}"] += amount
        start = (site.epoch // window - age) * window
        site.fairshare_files[f"stats/FS.{start}"] = "".join(f"{key} {amount}.000\n" for key, amount in usage.items())


def _add_qos(rng, site):
    site.config_lines += ["QOSCFG[high] PRIORITY=500", "QOSCFG[low] PRIORITY=1", "QOSWEIGHT 1"]
    for kind in rng.sample_subset(["USER", "GROUP", "ACCOUNT", "CLASS"], 3):
        exclusive_list = rng.choice(["QLIST=low&", "QLIST=high^"])
        grant = rng.choice(["QDEF=high", "QDEF=low", "QLIST=high:low", "QLIST=high:low QDEF=low", exclusive_list])
        site.config_lines.append(f"{kind}CFG[{rng.choice([*CREDENTIAL_NAMES[kind], 'DEFAULT'])}] {grant}")
    for name in QOS:
        for attribute in rng.sample_subset(
            [
                f"QFLAGS={rng.choice(['NOBF', 'DEDICATED', 'IGNJOBPERUSER', 'RESERVEALWAYS'])}",
                "QTWEIGHT=3",
                "XFWEIGHT=20",
                "XFTARGET=50",
                "DEFAULT.WCLIMIT=1:10:00",
                "OMAXJOB=3",
                "OMAXPROC=10",
            ]
        ):
            site.config_lines.append(f"QOSCFG[{name}] {attribute}")


def _add_limits(rng, site):
    limits = {
        "MAXJOB": ["1", "2", "3", "1,3", "2,4"], "MAXPROC": ["4", "8", "4,12"], "MAXPE": ["6", "4,10"],
        "MAXPS": ["50000", "30000,200000"], "MAXWC": ["20000"], "MAXIJOB": ["1", "2", "1,3"], "MAXIPROC": ["6"],
    }  # fmt: skip
    for _ in range(rng.randint(1, 3)):
        kind, limit = rng.choice(list(CREDENTIAL_NAMES)), rng.choice(list(limits))
        name = rng.choice(["DEFAULT", rng.choice(CREDENTIAL_NAMES[kind])])
        site.config_lines.append(f"{kind}CFG[{name}] {limit}={rng.choice(limits[limit])}")
    others = [
        "CLASSCFG[batch] MAXJOBPERUSER=1", "CLASSCFG[batch] MAXPROCPERUSER=4", "CLASSCFG[short] MAX.WCLIMIT=2:00:00",
        "CLASSCFG[batch] MAXPROCPERJOB=4", "USERCFG[ann] MAX.WCLIMIT=2:00:00", "GROUPCFG[phys] MAX.WCLIMIT=2:00:00",
        "GROUPCFG[chem] ADEF=grant", "USERCFG[DEFAULT] ADEF=course", "QOSCFG[low] ADEF=grant",
        "USERCFG[DEFAULT] MAX.WCLIMIT=2:00:00", "SYSTEMMAXPROCPERJOB 6", "SYSTEMMAXJOBWALLTIME 4:00:00",
        "SYSTEMMAXPROCSECONDPERJOB 60000",
    ]  # fmt: skip
    site.config_lines += rng.sample_subset(others) if rng.draw_bool(0.5) else []


def _add_backfill(rng, site):
    policy = rng.choice(["FIRSTFIT", "FIRSTFIT", "BESTFIT", "NONE"])
    site.config_lines += [f"BACKFILLPOLICY {policy}", f"RESERVATIONDEPTH {rng.choice([0, 1, 2, 3, 20])}"]
    site.config_lines += [f"BACKFILLMETRIC {rng.choice(['PROCS', 'SECONDS', 'PROCSECONDS'])}"] * (policy == "BESTFIT")
    site.config_lines += [f"RESERVATIONPOLICY {rng.choice(['HIGHEST', 'NEVER'])}"] * rng.draw_bool(0.2)


def _add_placement(rng, site):
    policy = rng.choice(["FIRSTAVAILABLE", "LASTAVAILABLE", "MINRESOURCE", "CPULOAD", "PRIORITY"])
    site.config_lines.append(f"NODEALLOCATIONPOLICY {policy}")
    if policy == "PRIORITY":
        formula = rng.choice(["PRIORITY", "-JOBCOUNT", "APROCS", "-APROCS", "PRIORITY - 2*CPROCS", "-CMEM"])
        site.config_lines.append(f"NODECFG[DEFAULT] PRIORITYF='{formula}'")
        site.config_lines += [
            f"NODECFG[{name}] PRIORITY={rng.randint(1, 50)}" for name in rng.sample_subset(site.nodes, 4)
        ]
    site.config_lines += ["JOBNODEMATCHPOLICY EXACTNODE"] * rng.draw_bool(0.6)
    site.config_lines += [f"NODEACCESSPOLICY {rng.choice(['SINGLEJOB', 'SINGLEUSER'])}"] * rng.draw_bool(0.25)
    if rng.draw_bool(0.15):
        access = rng.choice(["NODEACCESSPOLICY=SINGLEJOB", "JOBFLAGS=DEDICATEDNODE"])
        site.config_lines.append(f"CLASSCFG[batch] {access}")
    if rng.draw_bool(0.15):
        limit = rng.choice(["MAXJOB=1", "MAXJOB=2", "MAXJOBPERUSER=1"])
        site.config_lines.append(f"NODECFG[{rng.choice([*site.nodes, 'DEFAULT'])}] {limit}")


def _add_partitions(rng, site):
    split_index = rng.randint(1, len(site.nodes) - 1)
    for index, name in enumerate(site.nodes):
        site.config_lines.append(f"NODECFG[{name}] PARTITION={'west' if index < split_index else 'east'}")
    site.config_lines += ["SYSCFG[base] PLIST="] * rng.draw_bool(0.6)
    group_entries = [f"GROUPCFG[{group}]" for group in GROUPS]
    for entry in rng.choice(
        [group_entries, group_entries, ["USERCFG[DEFAULT]", "CLASSCFG[short]"], ["GROUPCFG[DEFAULT]"]]
    ):
        grant = rng.choice(["west", "east", "east&", "east& PDEF=east", "west:east", "west:east PDEF=east"])
        site.config_lines.append(f"{entry} PLIST={grant}")


def _add_reservations(rng, site):
    for name in ("one", "two")[: rng.randint(1, 2)]:
        hosts = ",".join(f"^{node}$" for node in rng.sample_subset(site.nodes, 3))
        # Maui cannot span midnight, so late in the day the reservation starts tomorrow.
        start = (site.epoch // HOUR + rng.choice([0, 2, 4])) % 24
        hours = f"STARTTIME={start}:00:00 ENDTIME={min(start + 3, 24)}:00:00"
        period = rng.choice(["PERIOD=INFINITY", f"PERIOD=DAY DAYS=ALL DEPTH=7 {hours}"])
        lists = [
            f"{kind}LIST={rng.choice(CREDENTIAL_NAMES[kind])}{rng.choice(['', '', '-', '='])}"
            for kind in ("USER", "GROUP", "ACCOUNT", "CLASS")
        ]
        access = " ".join(rng.sample_subset([*lists, "MAXTIME=1:00:00"]))
        partial_resources = " RESOURCES=PROCS:1 TASKCOUNT=1" if "," not in hosts and rng.draw_bool(0.5) else ""
        site.config_lines.append(f"SRCFG[{name}] HOSTLIST={hosts}{partial_resources} {period} {access}")


def _choose_credentials(rng):
    user = rng.choice(list(USERS))
    owner = {"user": user, "group": USERS[user], "queue": rng.choice(["batch", *QUEUES])}
    return owner | ({"account": rng.choice(ACCOUNTS)} if rng.draw_bool(0.4) else {})


def _add_running_jobs(rng, site):
    load = rng.choice([0, 0.3, 0.6, 0.9])
    for name, node in site.nodes.items():
        if rng.draw_bool(load):
            cores, elapsed_seconds = rng.randint(1, node["cores"]), rng.randint(1, 100) * MINUTE
            # End times lie between the pending jobs' round walltimes, so that a one-second offset changes no decision.
            remaining_seconds = rng.randint(1, 30) * 10 * MINUTE + 5 * MINUTE
            shape = {
                "nodes": f"1:ppn={cores}",
                "hosts": f"{name}:ppn={cores}",
                "walltime": elapsed_seconds + remaining_seconds,
            }
            site.jobs.append({**_choose_credentials(rng), **shape, "at": -elapsed_seconds, "started": -elapsed_seconds})


def _add_pending_jobs(rng, site):
    max_cores = max(node["cores"] for node in site.nodes.values())
    for wait_minutes in sorted(rng.sample(range(1, 300), rng.randint(4, 14)), reverse=True):
        count = rng.choice([1, 1, 1, 2, 2, 3, rng.randint(1, len(site.nodes))])
        feature = f":{rng.choice(['red', 'blue'])}" * rng.draw_bool(0.1)
        job = {
            **_choose_credentials(rng),
            "nodes": f"{count}:ppn={rng.choice([1, 1, 2, max_cores // 2, max_cores])}{feature}",
            "walltime": rng.choice([10, 30, 50, 90, 180, 360, 720]) * MINUTE,
            "at": -wait_minutes * MINUTE,
        }
        if job["queue"] == "short" and DEFAULT_WALLTIME in site.config_lines and rng.draw_bool(0.5):
            del job["walltime"]
        if rng.draw_bool(0.15):
            job["pmem"] = rng.choice(["256mb", "1gb"])
        if rng.draw_bool(0.2) and "QOSWEIGHT 1" in site.config_lines:
            job["attributes"] = {"x": f"QOS:{rng.choice(QOS)}"}
        site.jobs.append(job | ({"hold": "u"} if rng.draw_bool(0.03) else {}))
