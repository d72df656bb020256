import pytest

from schedd.pbs import ServerAddress, parse_address


@pytest.mark.parametrize(
    ("text", "pbs_default", "expected"),
    [
        (None, "", ServerAddress("localhost", 15001)),
        (None, "head.site:15051,spare", ServerAddress("head.site", 15051)),
        (" 192.0.2.1:9 ", "head", ServerAddress("192.0.2.1", 9)),
    ],
)
def test_address_is_parsed_from_argument_or_pbs_default(monkeypatch, text, pbs_default, expected):
    monkeypatch.setenv("PBS_DEFAULT", pbs_default)
    assert parse_address(text) == expected


@pytest.mark.parametrize("text", ["", "head:", "head:0", "head:65536", "::1", "a..b", "x" * 64, "a b"])
def test_invalid_address_is_quoted_in_error(text):
    with pytest.raises(ValueError, match=f"the server's address is {text!r}"):
        parse_address(text)
