import re
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from schedd.cli.install import copy_maui_state, install_service, require_world_readable
from schedd.config.load import ConfigError, load_config, load_with_diagnostics
from schedd.daemon.maui_import import load_maui_state

UNITS = sorted((Path(__file__).parents[2] / "systemd").iterdir())
needs_systemd = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd-analyze is not installed")


def run_install(*arguments):
    return CliRunner().invoke(install_service, list(map(str, arguments)))


def run_systemd_analyze(*arguments):
    result = subprocess.run(["systemd-analyze", *arguments], capture_output=True, text=True, check=True)
    return result.stdout + result.stderr


@needs_systemd
@pytest.mark.parametrize("unit", UNITS, ids=lambda unit: unit.name)
def test_each_unit_is_valid_and_has_a_low_exposure_score(unit):
    assert unit.name not in run_systemd_analyze("verify", unit)
    assert (
        float(re.search(r"Overall exposure.*: ([\d.]+)", run_systemd_analyze("security", "--offline=true", unit))[1])
        < 2.5
    )


def test_install_writes_a_unit_for_this_python_and_a_configuration_that_loads(tmp_path):
    assert run_install("--root", tmp_path).exit_code == 0
    unit = (tmp_path / "etc/systemd/system/schedd.service").read_text()
    assert re.search(r'ExecStart="?(.*?)"? -m schedd run --config /etc/schedd/schedd.toml\n', unit)[1] == sys.executable
    assert load_config(tmp_path / "etc/schedd/schedd.toml").server.wakeup_port == 15004


def test_install_never_replaces_a_configuration_and_a_changed_unit_only_when_forced(tmp_path):
    run_install("--root", tmp_path)
    unit, config = tmp_path / "etc/systemd/system/schedd.service", tmp_path / "etc/schedd/schedd.toml"
    for path in (unit, config):
        path.write_text("# mine")
    result = run_install("--root", tmp_path)
    assert (result.exit_code, unit.read_text()) == (1, "# mine")
    assert "--force" in result.output
    assert run_install("--root", tmp_path, "--force").exit_code == 0
    assert (unit.read_text(), config.read_text()) == (run_install("--print", "unit").output, "# mine")


def test_special_characters_in_a_path_are_escaped_for_systemd(tmp_path):
    config = tmp_path / 'my 50% "$HOME".toml'
    config.touch()
    assert r'/my 50%% \x22$$HOME\x22.toml"' + "\n" in run_install("--print", "unit", "--config", config).output


@pytest.mark.parametrize(
    ("text", "status", "cause"), [("polcy = 1", 2, "polcy"), ('log.file = "log"', 1, "/var/log/schedd")]
)
def test_a_configuration_that_would_not_start_is_not_installed(tmp_path, text, status, cause):
    (tmp_path / "site.toml").write_text(text)
    result = run_install("--root", tmp_path, "--config", tmp_path / "site.toml")
    assert (result.exit_code, (tmp_path / "etc").exists()) == (status, False)
    assert cause in result.output


def test_the_service_takes_mauis_state_from_a_private_copy_that_root_makes(tmp_path):
    config, copy, now = tmp_path / "maui.cfg", tmp_path / "copy", 86400
    config.write_text("FSPOLICY DEDICATEDPS\nFSINTERVAL 24:00:00\n")
    unit = run_install("--print", "unit", "--config", config).output
    assert f"--config {config} --maui-copy /run/schedd/maui\n" in unit
    assert f" -m schedd copy-maui-state {config} /run/schedd/maui\n" in unit.partition("ExecStartPre=-+")[2]

    (tmp_path / "stats").mkdir()
    (tmp_path / f"stats/FS.{now}").write_text("user ann 5.0\nTOTAL TOTAL 5.0\n")
    load_result = load_with_diagnostics(config)
    expected_state = load_maui_state(load_result.maui_files, copy, load_result.config, now)
    assert CliRunner().invoke(copy_maui_state, [str(config), str(copy)]).exit_code == 0
    shutil.rmtree(tmp_path / "stats")
    assert expected_state.usage
    assert load_maui_state(load_result.maui_files, copy, load_result.config, now) == expected_state
    assert copy.stat().st_mode & 0o077 == 0

    (copy / "maui.ck").write_text("nonsense")
    with pytest.raises(ConfigError, match=f"^{tmp_path}/maui.ck: "):
        load_maui_state(load_result.maui_files, copy, load_result.config, now)


def test_a_path_that_the_service_cannot_read_is_refused(tmp_path):
    (tmp_path / "private").mkdir(mode=0o700)
    with pytest.raises(click.ClickException, match="is closed to it"):
        require_world_readable(tmp_path / "private" / "maui.cfg")


def test_the_example_configuration_loads_with_every_line_uncommented(tmp_path):
    example = run_install("--print", "config").output
    (tmp_path / "all.toml").write_text(re.sub(r"^# (?=\[|\w+ = )", "", example, flags=re.M))
    config, default = load_config(tmp_path / "all.toml"), load_config(None)
    assert config.reservations["debug"].max_time.most == 1800
    assert config.server.model_copy(update={"address": None}) == default.server
    assert (config.log, config.scheduling, config.deferral) == (default.log, default.scheduling, default.deferral)
