"""`schedd install`."""

import re
import stat
import sys
from importlib.resources import files
from pathlib import Path

import click

import schedd
from schedd.cli.preflight import run_preflight_checks
from schedd.config.load import ConfigError, LoadResult, load_with_diagnostics
lazy from schedd.daemon.maui_import import copy_maui_files

UNIT_PATH = Path("etc/systemd/system/schedd.service")
CONFIG_PATH = Path("/etc/schedd/schedd.toml")
_PACKAGED_FILES = {"unit": "schedd.service", "mock-unit": "schedd-mock.service", "config": "schedd.toml"}
_LOG_DIRECTORY = Path("/var/log/schedd")
_MAUI_COPY_DIRECTORY = "/run/schedd/maui"
_PRIVATE_TMP_DIRECTORIES = (Path("/tmp"), Path("/var/tmp"))


@click.command("install")
@click.option("--print", "printed_file", type=click.Choice(list(_PACKAGED_FILES)), help="Only print this file.")
@click.option(
    "--config",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help=f"The file that the service is to read, such as your maui.cfg. Default: {CONFIG_PATH}.",
)
@click.option("--root", type=click.Path(file_okay=False, path_type=Path), default="/", help="The root directory.")
@click.option("--force", is_flag=True, help="Replace a unit that differs. A configuration is never replaced.")
def install_service(printed_file: str | None, config: Path | None, root: Path, force: bool) -> None:
    """Install the systemd unit, set up for this copy of schedd, and an example configuration."""
    config = config and config.absolute()
    if printed_file:
        click.echo(_render_file(printed_file, config), nl=False)
        return
    unit_path, text = root / UNIT_PATH, _render_file("unit", config)
    if config:
        _require_writable_log(_load_config_or_exit(config, preflight=True))
    try:
        if root == Path("/"):
            for path in (Path(sys.executable), Path(schedd.__file__), *filter(None, [config])):
                require_world_readable(path)
        if unit_path.exists() and unit_path.read_bytes() != text.encode() and not force:
            raise click.ClickException(
                f"{unit_path} differs from the unit that would be installed: compare it with "
                "`schedd install --print unit`, and use --force to replace it"
            )
        _write_file(unit_path, text)
        example_path = root / CONFIG_PATH.relative_to("/")
        if config is None and not example_path.exists():
            _write_file(example_path, _render_file("config", None))
    except OSError as error:
        hint = "; run this as root" if isinstance(error, PermissionError) else ""
        raise click.ClickException(f"cannot write {error.filename or unit_path}: {error.strerror}{hint}") from None
    click.echo(
        "Stop Maui (with its own schedctl -k) or pbs_sched, keep it from starting at boot, and then run:\n"
        "  systemctl daemon-reload && systemctl enable --now schedd"
    )


@click.command("copy-maui-state", hidden=True)
@click.argument("config", type=click.Path(path_type=Path))
@click.argument("directory", type=click.Path(path_type=Path))
def copy_maui_state(config: Path, directory: Path) -> None:
    """Copy Maui's state to DIRECTORY. The unit runs this as root, before `schedd run --maui-copy DIRECTORY`."""
    if maui_files := _load_config_or_exit(config).maui_files:
        try:
            copy_maui_files(maui_files, directory)
        except OSError as error:
            raise click.ClickException(f"cannot copy Maui's state: {error}") from None


def _load_config_or_exit(config: Path, *, preflight: bool = False) -> LoadResult:
    try:
        load_result = load_with_diagnostics(config)
        if preflight:
            run_preflight_checks(load_result)
    except ConfigError as error:
        click.echo(f"schedd: {error}", err=True)
        sys.exit(2)
    return load_result


def _render_file(name: str, config: Path | None) -> str:
    text = (files("schedd.daemon") / "files" / _PACKAGED_FILES[name]).read_text(encoding="utf-8")
    if name == "config":
        return text
    if config:
        config_argument = _quote_argument(str(config).replace("$", "$$"))
        if _load_config_or_exit(config).maui_files:
            text = text.replace(
                f"{CONFIG_PATH}\n",
                f"{CONFIG_PATH} --maui-copy {_MAUI_COPY_DIRECTORY}\n"
                "# The service cannot read Maui's state, so root copies it. Only the first start reads it.\n"
                f"ExecStartPre=-+/usr/bin/env schedd copy-maui-state {CONFIG_PATH} {_MAUI_COPY_DIRECTORY}\n",
            )
        text = text.replace(str(CONFIG_PATH), config_argument)
    return text.replace("/usr/bin/env schedd", f"{_quote_argument(sys.executable)} -m schedd")


def _quote_argument(argument: str) -> str:
    """Quote `argument` for a command line of systemd.service(5)."""
    argument = argument.replace("%", "%%")
    if re.fullmatch(r"[\w/.+-]+", argument):
        return argument
    return '"' + re.sub(r'["\\\x00-\x1f]', lambda match: f"\\x{ord(match[0]):02x}", argument) + '"'


def require_world_readable(path: Path) -> None:
    """Raise ClickException unless every user can read `path`, because the service runs as its own user."""
    for component in dict.fromkeys((*path.parents, *path.resolve().parents, path)):
        required_mode = stat.S_IXOTH if component.is_dir() else stat.S_IROTH
        if component in _PRIVATE_TMP_DIRECTORIES or not component.stat().st_mode & required_mode:
            raise click.ClickException(
                f"the service could not read {path}, because {component} is closed to it: "
                "use a directory that every user can read, such as /opt/schedd or /etc/schedd"
            )


def _require_writable_log(load_result: LoadResult) -> None:
    """Raise ClickException if the service cannot write `log.file`. Maui's LOGFILE is optional, and so exempt."""
    file = load_result.config.log.file
    if file and not load_result.maui_files and not file.is_relative_to(_LOG_DIRECTORY):
        raise click.ClickException(
            f"the service could not write {file}: put log.file in {_LOG_DIRECTORY}, or remove it to log to the journal"
        )


def _write_file(path: Path, text: str) -> None:
    if not path.parent.exists():
        path.parent.mkdir(parents=True)
        path.parent.chmod(0o755)
    path.write_text(text, encoding="utf-8")
    path.chmod(0o644)
    click.echo(f"Wrote {path}")
