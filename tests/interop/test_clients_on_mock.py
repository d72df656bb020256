"""The clients of TORQUE, OpenPBS and Maui against the mock server, as an independent check of its protocol."""

import os
import re
from pathlib import Path

import pytest

from tests.interop.openpbs import OpenPbsCluster
from tests.interop.sandbox import HEAD, wait_until
from tests.interop.torque import TorqueCluster


def start_mock(sandbox, dialect):
    options = ("--dialect", dialect, "--name", HEAD, "--nodes", 2, "--cores", 4)
    # `head` is not a loopback address. The sandbox has no outside route, so binding all addresses is safe.
    mock = sandbox.spawn_process("schedd", "mock-server", "--bind", "0.0.0.0", *options)
    wait_until(lambda: "listening" in mock.read_output(), "the mock to listen")
    return mock


@pytest.fixture
def torque_commands(request):
    """Yield a function that runs a shell line with TORQUE's commands against a mock of the same version."""
    if reason := TorqueCluster.get_skip_reason():
        pytest.skip(reason)
    sandbox = request.getfixturevalue("sandbox")
    prefix = Path(os.environ["TORQUE_PREFIX"])
    sandbox.add_programs(prefix)
    about = sandbox.run_command("pbs_server", "--about", check=False)
    home = re.search(r"(?i)serverhome:\s*(\S+)", about.stdout + about.stderr)[1]
    sandbox.run_shell(f"mount --mkdir -t tmpfs -o mode=755 tmpfs {home}; umask 022; echo {HEAD} > {home}/server_name")
    has_trqauthd = (prefix / "sbin/trqauthd").exists()
    mock = start_mock(sandbox, "torque-6.1" if has_trqauthd else "torque-2.5")
    if has_trqauthd:
        sandbox.spawn_process("trqauthd", "-F")
        wait_until(lambda: "trqauthd" in sandbox.run_shell("ss --listening --unix"), "trqauthd to listen")
    yield lambda line, user="user1": sandbox.run_shell(line, user=user)
    assert mock.is_running


def test_torques_commands_submit_list_run_and_delete(torque_commands):
    shell = torque_commands
    assert shell("echo sleep 600 | qsub -N demo -l nodes=2:ppn=2,walltime=600") == "1.head\n"
    assert shell("echo sleep 1 | qsub -t 0-2%2") == "2[].head\n"
    assert shell("echo true | qsub -W depend=afterok:1.head") == "3.head\n"
    assert re.search(r"1\.head +demo +user1 +0 Q batch", shell("qstat"))
    assert re.search(r"2\[2\]\.head .* H batch", shell("qstat -t"))
    shell("qrun -H n1:ppn=2+n2:ppn=2 1.head", user="root")
    assert re.search(r"exec_host = n1/(1\+n1/0|0-1)\+n2", shell("qstat -f 1"))
    assert "n2/" in shell("qstat -n -u user1")
    assert re.search(r"batch +0 +5 +yes +yes", shell("qstat -Q"))
    assert "Active" in shell("qstat -B")
    shell("qhold 2[0]; qalter -l walltime=60 2[0]; qrls 2[0]")
    assert "Resource_List.walltime = 00:01:00" in shell("qstat -f 2[0]")
    shell("pbsnodes -o -N broken n2; qmgr -c 'set queue batch max_running = 3'", user="root")
    assert shell("pbsnodes -ln").split() == ["n2", "offline", "broken"]
    assert "/1.head" in shell("pbsnodes -a")
    assert "max_running = 3" in shell("qmgr -c 'print server'")
    shell("qdel 1 2[]")
    wait_until(lambda: "exit_status = 271" in shell("qstat -f 1"), "the job to end")
    # Over TCP, 2.5's qdel garbles this message from a real server too, so only the status is certain.
    assert shell("qdel 99 2>/dev/null || echo $?") == f"{15001 % 256}\n"


def test_maui_schedules_the_mock(start_maui, sandbox):
    start_mock(sandbox, "torque-2.5")
    submit = ("schedd", "mock-server", "submit", "--user", "user1")
    sandbox.run_command(*submit, "-l", "nodes=2:ppn=4,walltime=600", "--runtime", 2)
    sandbox.run_command(*submit, "-l", "nodes=1:ppn=3,walltime=600", "--count", 3)
    start_maui("RMPOLLINTERVAL 00:00:01")

    def list_states():
        return [line.split()[2] for line in sandbox.run_shell("schedd mock-server list").splitlines()[1:]]

    wait_until(lambda: list_states() == ["C", "R", "R", "Q"], "Maui to run three jobs", timeout=30)
    assert "n1/" not in sandbox.run_shell("schedd mock-server list").splitlines()[-1]


def test_openpbs_commands_submit_list_run_reserve_and_delete(request):
    if reason := OpenPbsCluster.get_skip_reason():
        pytest.skip(reason)
    sandbox = request.getfixturevalue("sandbox")
    prefix = os.environ["OPENPBS_PREFIX"]
    sandbox.add_programs(prefix)
    sandbox.write_file("/etc/pbs.conf", f"PBS_EXEC={prefix}\nPBS_HOME=/var/spool/pbs\nPBS_SERVER={HEAD}\n")
    start_mock(sandbox, "openpbs")
    shell = sandbox.run_shell
    assert shell("echo sleep 600 | qsub -f -N demo -l select=2:ncpus=2 -l walltime=600") == "1.head\n"
    assert shell("qsub -f -J 1-3 -- /bin/sleep 600") == "2[].head\n"
    assert re.search(r"1\.head +demo +root +0 Q batch", shell("qstat"))
    shell("qrun -H '(n1:ncpus=2)+(n2:ncpus=2)' 1; qrun -H '(n1:ncpus=1)' '2[2]'")
    assert "exec_vnode = (n1:ncpus=2)+(n2:ncpus=2)" in shell("qstat -f 1")
    assert re.findall(r"(\S+)\.head .* (\w) batch", shell("qstat -t")) == [
        ("1", "R"),
        ("2[]", "B"),
        ("2[1]", "Q"),
        ("2[2]", "R"),
        ("2[3]", "Q"),
    ]
    assert "resources_assigned.ncpus = 3" in shell("pbsnodes -av")
    assert shell("pbs_rsub -R 203501010000 -D 120 -l select=1:ncpus=2") == "R3.head UNCONFIRMED\n"
    assert "RESV_UNCONFIRMED" in shell("pbs_rstat -f")
    shell("pbs_rdel R3; qdel 1 '2[]'")
    wait_until(lambda: not shell("qstat; pbs_rstat"), "the jobs to end")
