import doctest
from pathlib import Path

import pytest
import trio

from schedd.mock import MockServer, ScenarioError, apply_scenario, load_scenario
from tests.support.protocol_client import ALL_DIALECTS, EPOCH, serve_mock

EXAMPLE = Path(__file__).parents[2] / "conf/scenario.toml"


@pytest.mark.parametrize("dialect", ALL_DIALECTS)
async def test_the_example_scenario_runs_on_every_dialect(autojump_clock, dialect):
    async with serve_mock(dialect, node_count=0) as (server, _):
        apply_scenario(server, load_scenario(EXAMPLE))
        climate = server.get_job("climate")
        assert (climate.submit_time, climate.start_time) == (EPOCH - 7200, EPOCH - 1800)
        assert climate.placement == {"n1": 8, "n2": 8}
        assert (len(server.list_jobs()), server.get_node("n6").behaviour) == (27, "refuse")
        await trio.sleep(1201)
        assert (climate.end_time, server.get_node("n6").behaviour) == (EPOCH + 1200, "ok")
        assert server.get_job("train").walltime == 3600


def test_byte_order_mark_line_endings_and_tabs_do_not_change_a_scenario(tmp_path):
    path = tmp_path / "saved.toml"
    lines = EXAMPLE.read_bytes().replace(b" = ", b"\t=\t").splitlines()
    path.write_bytes(b"\xef\xbb\xbf# caf\xe9\r\n" + b" \r\n".join(lines))
    assert load_scenario(path) == load_scenario(EXAMPLE)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("[[nodes]]\ncors = 4", "nodes[0].cors: no such key; the nearest is cores"),
        ("[resources.fpga]\nflag = 'h'", "the nearest is flags"),
        ("[[jobs]]\nwalltime = 'soon'", "jobs[0].walltime: 'soon' is not a duration"),
        ("[[jobs]]\nmem = 'lots'", "jobs[0].mem: 'lots' is not a count or a size"),
        ("[[nodes]]\nname = 'a b'", "nodes[0].name: 'a b' must be a name of letters, digits"),
        ("[[jobs]]\nstarted = -5", "needs hosts"),
        ("[[jobs]]\nqueue = 'nope'", "jobs[0]: Unknown queue"),
        ("[[jobs]]\narray = '1-999999999'", "at most 1000000 subjobs"),
        ("[[jobs]]\ncount = 1000\narray = '1-100000'", "at most 1000000 jobs"),
        ("[[nodes]]\ncount = 60000\n[[nodes]]\ncount = 60000", "at most 100000 nodes"),
        ("[[events]]\nat = 5\naction = 'qdel'", "qdel needs a job"),
        ("[[events]]\nat = 5\naction = 'set_node'\nnode = 'zz'", "there is no node zz"),
        ("nodes = ", "not valid TOML"),
    ],
)
def test_an_invalid_scenario_error_names_the_file_and_key(tmp_path, text, expected_message):
    path = tmp_path / "bad.toml"
    path.write_text(text)
    with pytest.raises(ScenarioError) as error_info:
        apply_scenario(MockServer(), load_scenario(path), str(path))
    assert str(error_info.value).startswith(f"{path}: ")
    assert expected_message in str(error_info.value)


async def test_a_step_refused_later_is_reported_and_the_scenario_continues(autojump_clock, tmp_path):
    path = tmp_path / "late.toml"
    path.write_text("[[events]]\nat = 5\naction = 'qdel'\njob = 'A'\n[[jobs]]\nat = 6\nname = 'A'")
    messages = []
    async with serve_mock() as (server, _):
        apply_scenario(server, load_scenario(path), "late", messages.append)
        await trio.sleep(7)
        assert (messages, server.get_job("A").state) == (["late: events[0]: Unknown Job Id MSG=A"], "Q")


async def test_the_job_stream_is_determined_by_its_seed_and_stops_at_its_backlog(autojump_clock):
    async def collect_streamed_jobs(seed):
        async with serve_mock() as (server, _):
            server.stream_jobs(seed=seed, backlog=40)
            await trio.sleep(86400)
            return [(job.user, job.runtime, job.attributes) for job in server.list_jobs()]

    first_jobs = await collect_streamed_jobs(1)
    assert len(first_jobs) == 40
    assert first_jobs == await collect_streamed_jobs(1) != await collect_streamed_jobs(2)


@pytest.mark.parametrize("page", ["mock.md", "protocol.md"])
def test_the_documented_examples_run(page):
    failed_count, attempted_count = doctest.testfile(str(EXAMPLE.parents[1] / "docs" / page), module_relative=False)
    assert (failed_count, attempted_count > 0) == (0, True)
