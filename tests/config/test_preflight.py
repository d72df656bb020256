"""`config check` and `install` fail on every error that would prevent `schedd run` from starting."""

import json
from pathlib import Path

import trio
from click.testing import CliRunner

from schedd.cli.main import main
from schedd.mock import MockServer


def invoke_schedd(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def test_check_and_install_fail_on_a_corrupt_checkpoint(write_file, tmp_path):
    config = write_file("maui.cfg", "DEFERCOUNT 3")
    write_file("maui.ck", 'JOB 1 5 <job Hold="8"></job>\nJOB 2 5 <job Hold="')
    check_result = invoke_schedd("config", "check", "--json", config)
    report = json.loads(check_result.stdout)
    assert (check_result.exit_code, report["lines"][0]["verdict"]) == (2, "applied")
    assert "maui.ck:2: " in report["errors"][0]
    install_result = invoke_schedd("install", "--config", config, "--root", tmp_path / "root")
    assert (install_result.exit_code, (tmp_path / "root").exists()) == (2, False)


def test_check_fails_on_an_invalid_server_address(write_file):
    assert invoke_schedd("config", "check", write_file("maui.cfg", "RMCFG[a] HOST=head:port")).exit_code == 2


def test_check_without_permission_says_that_the_state_was_not_checked(write_file, monkeypatch):
    config, checkpoint = write_file("maui.cfg", "DEFERCOUNT 3"), write_file("maui.ck", "")
    open_path = Path.open

    def deny_checkpoint(path, *arguments, **options):
        if path == checkpoint:
            raise PermissionError(13, "Permission denied")
        return open_path(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", deny_checkpoint)
    result = invoke_schedd("config", "check", config)
    assert result.exit_code == 0
    assert f"state was not checked ({checkpoint}: Permission denied)" in result.stdout


async def test_check_with_a_server_warns_of_a_reservation_that_would_be_lost(write_file, nursery):
    server = MockServer("torque-2.5")
    server.add_nodes(2, cores=1)
    port = await nursery.start(server.serve_tcp, 0)
    write_file("maui.ck", 'RESERVATION r.0 5 <res HostExp="gone" starttime="5" endtime="9000000000"></res>\n')
    arguments = ("config", "check", write_file("maui.cfg", "DEFERCOUNT 3"), "--server", f"127.0.0.1:{port}")
    result = await trio.to_thread.run_sync(invoke_schedd, *arguments)
    assert "warning: Maui's reservation r.0 matches no node" in result.stdout
