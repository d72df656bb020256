import pytest

from schedd.config.load import ConfigError, load_config, load_with_diagnostics
from schedd.config.settings import Config


def test_no_file_gives_the_defaults():
    assert load_config(None) == Config()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[scheduling]\nbackfil = 'none'", "scheduling.backfil: no such setting; the nearest is backfill"),
        ("[users.ann.limits]\njob = 3", "users.ann.limits.job: no such setting; the nearest is jobs"),
        ("[fairshair]", "fairshair: no such setting; the nearest is fairshare"),
        ("[reservations.a]\nusers = [{nme = 'b'}]", "users[0].nme: no such setting; the nearest is name"),
        ("poll_interval = 3", "poll_interval belongs in [server]"),
        ("[server]\npoll_interval = '5:00'", "server.poll_interval: '5:00' could be hours or minutes"),
        ("[scheduling]\norder = 'x'", "should be 'urgency', 'priority', 'submitted' or 'sorted', not 'x'"),
        ("[access]\nadmins = 'ann'", "access.admins: should be a list"),
        ("[nodes.n1.formula]\nlod = 1", "nodes.n1.formula.lod: should be"),
        ("[server\n", "not valid TOML"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ('"\\u001b[2J" = 1', "\\x1b[2J: no such setting"),
        ('[log]\nfile = "a\\u0000b"', "log.file: the path must not contain a NUL"),
    ],
)
def test_an_error_names_the_file_the_key_and_the_cause(write_file, text, message):
    path = write_file("site.toml", text)
    with pytest.raises(ConfigError) as raised:
        load_with_diagnostics(path)
    assert str(raised.value).startswith(f"{path}: ")
    assert message in str(raised.value)


@pytest.mark.parametrize("name", ["a.toml", "maui.cfg", "sched_config"])
def test_an_unreadable_file_is_reported_with_the_cause(tmp_path, write_file, name):
    with pytest.raises(ConfigError, match="No such file"):
        load_with_diagnostics(tmp_path / name)
    with pytest.raises(ConfigError, match="UTF-16"):
        load_with_diagnostics(write_file(name, "# text".encode("utf-16")))
    with pytest.raises(ConfigError, match="limit of 16 MiB"):
        load_with_diagnostics(write_file(name, b"#" * (17 << 20)))


def test_the_log_file_is_relative_to_the_configuration(write_file):
    path = write_file("site.toml", "[log]\nfile = 'logs/schedd.log'")
    assert load_config(path).log.file == path.parent / "logs/schedd.log"


def test_toml_under_another_name_is_not_read_as_a_maui_cfg(write_file):
    with pytest.raises(ConfigError, match=r"only a file named \*.toml"):
        load_with_diagnostics(write_file("schedd.conf", "[scheduling]\nbackfill = 'none'"))


ENCODING_VARIANTS = {
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "byte-order mark": lambda data: b"\xef\xbb\xbf" + data,
    "tabs": lambda data: data.replace(b" ", b"\t"),
    "trailing blanks": lambda data: data.replace(b"\n", b"  \n"),
    "no final newline": bytes.rstrip,
    "latin-1 comment": lambda data: data + b"# Jos\xe9\n",
}


@pytest.mark.parametrize("variant", ENCODING_VARIANTS)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.toml", b"[scheduling]\nreservation_depth = 3\n"),
        ("maui.cfg", b"RESERVATIONDEPTH 3\nUSERCFG[ann] MAXJOB=2 \\\n  MAXPROC=4\n"),
        ("sched_config", b"strict_fifo: true ALL\nby_queue true\n"),
    ],
)
def test_encoding_and_whitespace_do_not_change_the_configuration(write_file, name, text, variant):
    expected = load_config(write_file(name, text))
    assert (
        load_config(write_file(name, ENCODING_VARIANTS[variant](text))) == expected != load_config(write_file(name, ""))
    )
