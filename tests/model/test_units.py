import pytest

from schedd.model.units import UNLIMITED_WALLTIME, format_duration, format_size, parse_duration, parse_size


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 90),
        ("5:00", 300),
        (" 100:00:01 ", 360001),
        ("1:02:00:00", 93600),
        ("00:00:30.75", 30),
        ("999999999999:00:00", UNLIMITED_WALLTIME),
    ],
)
def test_durations_are_parsed(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "-5", "1h", "1::2", "1:2:3:4:5", "\N{ARABIC-INDIC DIGIT THREE}", "9" * 5000])
def test_an_invalid_duration_raises_value_error(text):
    with pytest.raises(ValueError, match="is not a duration"):
        parse_duration(text)


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0, "0:00:00"), (360061, "100:01:01"), (-61, "-0:01:01"), (UNLIMITED_WALLTIME + 5, "unlimited")],
)
def test_durations_are_formatted_in_qsub_syntax(seconds, text):
    assert format_duration(seconds) == text


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("0", 0),
        ("512", 512),
        ("1kb", 1024),
        ("2GB", 2 << 30),
        ("3m", 3 << 20),
        ("1mw", 8 << 20),
        ("64pb", 1 << 56),
    ],
)
def test_sizes_are_parsed_and_round_trip(text, size):
    assert parse_size(text) == size
    assert parse_size(format_size(size)) == size


def test_word_bytes_sets_the_size_of_a_word():
    assert parse_size("1kw", word_bytes=4) == 4096


@pytest.mark.parametrize("text", ["", "gb", "1.5gb", "-1kb", "1 gb", "1xb", "65pb", "9" * 5000])
def test_an_invalid_size_raises_value_error(text):
    with pytest.raises(ValueError, match=r"is not a size|larger than the limit"):
        parse_size(text)


@pytest.mark.parametrize(("size", "text"), [(0, "0b"), (1025, "1025b"), (1536 << 20, "1536mb"), (1 << 50, "1024tb")])
def test_sizes_are_formatted_exactly(size, text):
    assert format_size(size) == text
