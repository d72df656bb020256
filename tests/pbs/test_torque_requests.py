"""Parsing of TORQUE's `qsub -l` and `-W x=`."""

import pytest

from schedd.model.nodes import Node
from schedd.model.requests import Arrangement, Chunk, ResourceRequest, Sharing, make_amounts
from schedd.model.units import UNLIMITED_WALLTIME
from schedd.pbs.resource_list import parse_resource_list
from schedd.pbs.torque.node_spec import NodeNames
from schedd.pbs.torque.request import parse_request

MB, GB = 1 << 20, 1 << 30
NAMES = NodeNames.from_names(["n1", "n2"], ["fast", "ib"])
NODES, FREE, SCATTER = Arrangement.NODES, Arrangement.FREE, Arrangement.SCATTER


def parse_torque_request(text="", extension=""):
    return parse_request(dict(item.split("=", 1) for item in text.split()), extension, NAMES)


def make_chunk(count, *features, host=None, loose=False, **amount_by_name):
    return Chunk(count, make_amounts(**{"cores": 1, **amount_by_name}), frozenset(features), host, loose)


@pytest.mark.parametrize(
    ("text", "arrangement", "chunks"),
    [
        ("", FREE, [make_chunk(1)]),
        ("nodes=3", NODES, [make_chunk(3)]),
        ("nodes=2:ppn=4", NODES, [make_chunk(2, cores=4)]),
        ("nodes=18:ib:ppn=4+1:ib:ppn=2", NODES, [make_chunk(18, "ib", cores=4), make_chunk(1, "ib", cores=2)]),
        ("nodes=fast", NODES, [make_chunk(1, "fast")]),
        ("nodes=2:rare", NODES, [make_chunk(2, "rare")]),
        ("nodes=n2:ppn=2+n1", NODES, [make_chunk(1, host="n2", cores=2), make_chunk(1, host="n1")]),
        ("nodes=1:n1:ppn=2", NODES, [make_chunk(1, host="n1", cores=2)]),
        ("nodes=n1+n1:ppn=2", NODES, [make_chunk(1, host="n1", cores=3)]),
        ("nodes=nowhere", NODES, [make_chunk(1, host="nowhere")]),
        ("nodes=1+2#fast", NODES, [make_chunk(1, "fast"), make_chunk(2, "fast")]),
        ("nodes=2:ppn=2:gpus=1:exclusive_process", NODES, [make_chunk(2, cores=2, gpus=1)]),
        ("nodes=2 gpus=2", NODES, [make_chunk(2, gpus=2)]),
        ("procs=5", FREE, [make_chunk(5)]),
        ("procs=3 gpus=1", FREE, [make_chunk(1, gpus=1), make_chunk(2)]),
        ("nodes=1:ppn=2 procs=3", NODES, [make_chunk(1, cores=2), make_chunk(3, loose=True)]),
        ("ncpus=6", FREE, [make_chunk(1, cores=6)]),
        ("nodes=1 ncpus=6", NODES, [make_chunk(1, cores=6)]),
        ("nodes=1:ppn=8 ncpus=1", NODES, [make_chunk(1, cores=8)]),
        ("procs=10 tpn=4", SCATTER, [make_chunk(2, cores=4), make_chunk(1, cores=2)]),
        ("nodes=2:ppn=4 mem=8gb", NODES, [make_chunk(2, cores=4, memory=4 * GB)]),
        ("nodes=2:ppn=4 pmem=1GB", NODES, [make_chunk(2, cores=4, memory=4 * GB)]),
        ("nodes=1:ppn=4 mem=1gb pmem=1gb", NODES, [make_chunk(1, cores=4, memory=4 * GB)]),
        ("nodes=1:ppn=3+1 mem=4gb", NODES, [make_chunk(1, cores=3, memory=3 * GB), make_chunk(1, memory=GB)]),
        ("mem=1mw", FREE, [make_chunk(1, memory=4 * MB)]),
        ("procs=2 vmem=2gb file=5gb", FREE, [make_chunk(2, swap=GB, disk=5 * GB)]),
        ("dmem=100 ddisk=2gb", FREE, [make_chunk(1, memory=100 * MB, disk=2 * GB)]),
        ("feature=fast:ib arch=x86_64", FREE, [make_chunk(1, "fast", "ib", "arch=x86_64")]),
        ("procs=2 gres=tape:2,matlab", FREE, [make_chunk(2, tape=2, matlab=1)]),
        ("procs=3 software=abaqus+5", FREE, [make_chunk(1, abaqus=5), make_chunk(2)]),
        ("nodes=1 mics=0", NODES, [make_chunk(1)]),
    ],
)
def test_resource_list_is_parsed_into_chunks_and_arrangement(text, arrangement, chunks):
    assert parse_torque_request(text).request._replace(split_by_parser=False) == ResourceRequest(
        tuple(chunks), arrangement
    )


@pytest.mark.parametrize(
    ("text", "extension", "fields"),
    [
        ("naccesspolicy=singlejob", "NACCESSPOLICY:SINGLEJOB", {"sharing": Sharing.WHOLE_NODE}),
        ("naccesspolicy=singleuser", "naccesspolicy=singleuser", {"sharing": Sharing.SAME_USER}),
        ("hostlist=n1+n2", "HOSTLIST:n1,n2", {"hosts": {"n1", "n2"}}),
        ("partition=east:west", "PARTITION:east:west", {"partitions": {"east", "west"}}),
        ("advres=course.0.0", "ADVRES:course", {"reservation": "course"}),
        ("flags=advres:course", "FLAGS:ADVRES:course.0.0", {"reservation": "course"}),
        ("jobflags=restartable,advres", "JOBFLAGS:ADVRES", {"reservation": ""}),
        ("nodeset=oneof:feature:a:b", "NODESET:ONEOF:FEATURE:a,b", {"node_sets": ("a", "b")}),
        ("feature=a|b", "FEATURE:a|b", {"node_sets": ("a", "b")}),
        ("excludenodes=n1:n3", "excludenodes:n1:n3", {"excluded_hosts": {"n1", "n3"}}),
        ("excludenodes=n1+n3", "EXCLUDENODES=n1;EXCLUDENODES=n3", {"excluded_hosts": {"n1", "n3"}}),
        ("excludenodes=n[08-10]", "EXCLUDENODES:n[08,09]:n10", {"excluded_hosts": {"n08", "n09", "n10"}}),
        ("hostlist=n[1-2].x", "SID:Moab\n HOSTLIST : 'n1.x:n2.x'", {"hosts": {"n1.x", "n2.x"}}),
        ("host=n1 hostlist=n1+n2", "HOSTLIST:n1", {"hosts": {"n1"}}),
        ("flags=dedicatednode", "FLAGS:NASINGLETASK;FLAGS:PREEMPTEE", {"sharing": Sharing.WHOLE_NODE}),
        ("pref=feature:fast site_defined=1", "PREF(FEATURE:fast);SJID:7", {}),
    ],
)
def test_extension_is_equivalent_in_resource_list_and_x_attribute(text, extension, fields):
    assert (
        parse_torque_request(text).request
        == parse_torque_request(extension=extension).request
        == ResourceRequest((make_chunk(1),), **fields)
    )


def test_resource_list_overrides_combined_extensions():
    parsed = parse_torque_request("qos=low", '"QOS:high; QUEUEJOB:FALSE;SID:Moab;DMEM:64"')
    assert (parsed.qos, parsed.immediate, parsed.request.get_total("memory")) == ("low", True, 64 * MB)


def test_hosts_excluded_in_either_form_are_all_excluded():
    assert parse_torque_request("excludenodes=n1", "EXCLUDENODES:n2").request.excluded_hosts == {"n1", "n2"}


def test_noqueue_flag_equals_queuejob_false():
    assert (
        parse_torque_request(extension="FLAGS:NOQUEUE")
        == parse_torque_request("queuejob=false")
        != parse_torque_request()
    )


@pytest.mark.parametrize(
    ("extension", "message"),
    [
        ("DEADLINE:1:00:00", "the resource deadline is not supported"),
        ("MFEATURE:fast", "the resource mfeature is not supported"),
        ("QOS:high;EXCLUDENODE:n1", "the key 'excludenode' in -W x= is not supported"),
        ("!n1", "the key '!n1' in -W x= is not supported"),
        ("OPSYS:linux", "use -l opsys="),
        ("FLAGS:ADVRES:course,NORMSTART", "the job flag 'normstart' is not supported"),
        ("NMATCHPOLICY:EXACTPROC", "only exactnode"),
    ],
)
def test_unsupported_extension_is_rejected_only_in_strict_mode(extension, message):
    with pytest.raises(ValueError, match=message):
        parse_torque_request(extension=extension)
    request = parse_request({"procs": "2"}, f"{extension};NACCESSPOLICY:SINGLEJOB", NAMES, strict=False).request
    assert (request.task_count, request.sharing) == (2, Sharing.WHOLE_NODE)


def test_excl_suffix_requests_exclusive_nodes():
    assert parse_torque_request("nodes=2#excl").request.sharing is Sharing.WHOLE_NODE


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("nodes=0", "the number of nodes"),
        ("nodes=-1", "the number of nodes"),
        ("nodes=1:ppn=0", "ppn"),
        ("nodes=1:ppn=four", "ppn"),
        ("nodes=1:ppn=²", "ppn"),
        ("nodes=1+", "empty part"),
        ("nodes=1:mics=1", "only ppn and gpus"),
        ("nodes=n1:n2", "two hosts"),
        ("nodes=16777216+1", "task count 16777217 exceeds the maximum of 16777216"),
        ("nodes=16777216:ppn=16777216 pmem=1pb", "the total memory of .* exceeds the maximum"),
        ("procs=-2", "procs"),
        ("mem=1.5gb", "mem: '1.5gb' is not a size"),
        ("select=2:ncpus=4", "select is not supported"),
        ("mppwidth=64", "mppwidth is not supported"),
        ("nodes=1:ppn=2+1 tpn=4", "contradicts"),
        ("naccesspolicy=alone", "not one of"),
        ("nodeset=oneof:memory:512", "not supported"),
        ("nodeset=oneof:feature", "not supported"),
        ("depend=12", "depend is not supported"),
        ("termtime=10:00", "termtime is not supported"),
        ("minprocspeed=2000", "minprocspeed is not supported"),
        ("excludenodes=n*", "not a host name or a range"),
        ("excludenodes=n[1-2", "not a host name or a range"),
        ("excludenodes=n[3-1]", "ascending range"),
        ("excludenodes=n[1-999999999]", "more than 65536 hosts"),
        ("host=n1 hostlist=n2", "is not in hostlist"),
        ("feature=a|b:c", "cannot be combined"),
        ("gres=2tapes", "not a list of generic resources"),
    ],
)
def test_invalid_or_unsupported_request_raises_with_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_torque_request(text)


def test_command_line_resource_list_is_parsed_like_job_request():
    nodes = [Node("n1", make_amounts(cores=4), frozenset({"fast"}))]
    request, walltime, qos = parse_resource_list("nodes=fast,hostlist=n1,n2, walltime=1:30,qos=high", nodes)
    assert (request, walltime, qos) == (
        ResourceRequest((make_chunk(1, "fast"),), NODES, hosts={"n1", "n2"}),
        90,
        "high",
    )
    assert parse_resource_list("") == (ResourceRequest((make_chunk(1),)), UNLIMITED_WALLTIME, "")
    selected = parse_resource_list("select=2:ncpus=4:ngpus=1:rack=a,place=scatter").request
    assert selected == ResourceRequest((make_chunk(2, "rack=a", cores=4, gpus=1),), SCATTER)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("nodes", "NAME=VALUE"), ("node=2", "'node' is not a resource"), ("walltime=1h", "not a duration")],
)
def test_invalid_command_line_resource_list_raises_with_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_resource_list(text)
