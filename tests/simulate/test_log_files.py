import gzip

import pytest

from schedd.model.jobs import JobCredentials
from schedd.model.requests import Arrangement, Chunk, ResourceRequest, make_amounts
from schedd.model.units import UNLIMITED_WALLTIME
from schedd.simulate.cluster import SimulatedCluster
from schedd.simulate.log_files import read_log
from schedd.simulate.records import SimulationInputError
from tests.support.job_logs import MONDAY, format_end_record, format_swf, format_swf_line, make_record


@pytest.fixture
def write_file(tmp_path):
    def write_content(content, name="log"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write_content


def summarize_records(log):
    return [record[:5] for record in log.records]


def test_swf_jobs_are_sorted_capped_at_their_walltime_and_use_the_requested_cores(write_file):
    lines = (
        format_swf_line(10, 7, 500, 4, 300, allocated_cores=8)
        + format_swf_line(9, 7, 20, -1, 60, allocated_cores=2)
        + format_swf_line(11, 0, 1, 1, 9)
    )
    log = read_log([write_file(";MaxProcs:  16\n; UnixStartTime: 86400\n; TimeZoneString: Europe/Oslo\n" + lines)])
    assert summarize_records(log) == [("11", 0, 1, 9, 1), ("9", 7, 20, 60, 2), ("10", 7, 300, 300, 4)]
    assert (log.core_count, log.epoch, log.time_zone_name, log.records[0].credentials) == (
        16,
        86400,
        "Europe/Oslo",
        JobCredentials("1", "3"),
    )


def test_skipped_swf_records_are_counted_by_cause_with_an_example(write_file):
    invalid_fields = [(0, 0, 1, 9), (0, -1, 1, 9), (0, 5, -1, 9), (0, 5, 1, -1), (-1, 5, 1, 9), (0, 5, 1, 9, -1)]
    lines = [
        format_swf_line(1, *fields) for fields in [*invalid_fields, (0, 5, 33, 9), (10**30, 5, 1, 9), (0, 5, 32, 9)]
    ]
    path = write_file(format_swf([]) + "".join(lines) + "12 5 0 7")
    log = read_log([path])
    SimulatedCluster.create_pool(log.core_count).skip_oversized_jobs(log)
    assert summarize_records(log) == [("1", 0, 5, 9, 32)]
    assert log.skip_counts == {
        "no runtime": 2,
        "no processors": 1,
        "no requested time": 1,
        "no submit time": 1,
        "no user": 1,
        "wider than the machine": 1,
        "a time of over 1,000 years": 1,
        "not a line of 18 numbers": 1,
    }
    assert log.first_skip_locations["no processors"] == f"{path}:6"


@pytest.mark.parametrize(
    "encode_log",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(" ", "\t").replace("\n", " \n\n"),
        lambda text: "; Acknowledge: Søren\n".encode("latin-1") + text.encode(),
        lambda text: text.replace(" 60 ", " 60.0 "),
    ],
)
def test_encoding_compression_and_whitespace_do_not_change_the_records(write_file, encode_log):
    log = read_log([write_file(encode_log(format_swf([make_record(1, 0, 60, 2), make_record(2, 9, 30, 4)])))])
    assert (summarize_records(log), log.core_count, log.skip_counts) == (
        [("1", 0, 60, 60, 2), ("2", 9, 30, 30, 4)],
        32,
        {},
    )


@pytest.mark.parametrize(("nodes", "cores"), [(8, 8), (2, 0)])
def test_max_nodes_is_the_core_count_unless_a_job_is_larger(write_file, nodes, cores):
    assert read_log([write_file(f"; MaxNodes: {nodes} (batch)\n" + format_swf_line(1, 0, 5, 4, 9))]).core_count == cores


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is not a job log"),
        ("job,submit\n1,2\n", "is not a job log"),
        ("01/04/2027 10:00:00;0008;PBS_Server;Job;1.head;Job Queued\n", "is not a job log"),
        (b"\x7fELF\0\0", "not a job log"),
        (format_swf([make_record(1, 0, 5)]).encode("utf-16"), "UTF-16"),
        (gzip.compress(format_swf([make_record(1, 0, 5)]).encode())[:-12], "corrupt or truncated"),
        (format_swf([make_record(1, 0, 5)], "1,024"), "log:2: MaxProcs is '1,024'"),
    ],
    ids=range(7),
)
def test_an_invalid_log_is_rejected_with_the_cause(write_file, content, message):
    with pytest.raises(SimulationInputError, match=message):
        read_log([write_file(content)])


def test_torque_accounting_gives_requests_credentials_and_peak_core_counts(write_file):
    lines = [f"12/28/2026 09:00:00;Q;{job}.head.example.org;queue=batch\n" for job in (7, 8, 20, "30[]")] + [
        format_end_record(
            8, 0, 50, 150, "nodes=2:ppn=4,walltime=00:10:00", "n1/0-3+n2/0-3", extra_attributes="account=chem "
        ),
        format_end_record(7, 0, 100, 400, "nodes=1:ppn=2", "n1/4+n1/5", user="bob", eligible_time=30),
        format_end_record("30[2]", 40, 400, 460, "walltime=00:00:50", "n3/0"),
        format_end_record(9, 0, 0, 10, "nodes=1:ppn=lots", host=""),
        format_end_record(10, 0, -MONDAY, 10, "nodes=1"),
        "12/28/2026 09:00:00;D;21.head.example.org;requestor=ann@head\n",
    ]
    log = read_log([write_file("".join(lines + lines[4:5]))])
    assert summarize_records(log) == [
        ("8", MONDAY, 100, 600, 8),
        ("7", MONDAY + 30, 300, UNLIMITED_WALLTIME, 2),
        ("30[2]", MONDAY + 40, 50, 50, 1),
    ]
    assert log.records[0].request == ResourceRequest((Chunk(2, make_amounts(cores=4)),), Arrangement.NODES)
    assert log.records[0].credentials == JobCredentials("ann", "lab", "chem")
    assert log.core_count == 6 + 4 + 1
    assert log.skip_counts == {
        "resources that schedd does not understand": 1,
        "never started": 1,
        "a repeated record": 1,
        "had not ended when the log ends": 1,
        "deleted, with no record of a run": 1,
    }


def test_openpbs_accounting_is_read_from_a_directory_of_daily_files(write_file, tmp_path):
    select = "ncpus=8,place=scatter,select=2:ncpus=4:mem=1gb,walltime=01:00:00"
    write_file(
        format_end_record(2, 5, 9, 19, select, "a/0*4+b/0*4", extra_attributes='account="big user=x" '), "20261228"
    )
    write_file("", "20261229")
    write_file(
        gzip.compress(
            (format_end_record(1, 5, 9, 99, "select=1", "a/1") + format_end_record("3[]", 0, 1, 9, select)).encode()
        ),
        "z.gz",
    )
    log = read_log([tmp_path])
    assert (summarize_records(log), log.core_count) == (
        [("1", MONDAY + 5, 90, UNLIMITED_WALLTIME, 1), ("2", MONDAY + 5, 10, 3600, 8)],
        9,
    )
    assert log.records[1].credentials == JobCredentials("ann", "lab", "big user=x")
    on_nodes = ResourceRequest((Chunk(2, make_amounts(cores=4)),), Arrangement.SCATTER)
    assert SimulatedCluster.create_uniform(8, 4).build_request(log.records[1]) == on_nodes
    assert SimulatedCluster.create_pool(9).build_request(log.records[1]) == ResourceRequest(
        (Chunk(1, make_amounts(cores=8)),)
    )


def test_a_nodes_file_gives_cores_gpus_properties_and_ranges(write_file):
    cluster = SimulatedCluster.from_file(
        write_file("# racks\nn[08-10] np=4 fast\r\nbig np = 32 gpus=2 # new\nold:ts\n")
    )
    assert [(node.name, dict(node.capacity), *node.features) for node in cluster.nodes] == [
        *((name, {"cores": 4}, "fast") for name in ("n08", "n09", "n10")),
        ("big", {"cores": 32, "gpus": 2}),
        ("old", {"cores": 1}),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("n1 np=many\n", "log:1: np is 'many'"),
        ("n1\nn1\n", "log:2: the node n1 is listed twice"),
        ("n[1-999999999]\n", "limit of 100,000 nodes"),
        ("; MaxProcs: 4\n", "not a host name"),
        ("# none\n", "lists no nodes"),
    ],
)
def test_an_invalid_nodes_file_is_rejected_with_the_line_number(write_file, text, message):
    with pytest.raises(SimulationInputError, match=message):
        SimulatedCluster.from_file(write_file(text))
