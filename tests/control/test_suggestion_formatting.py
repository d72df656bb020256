from zoneinfo import ZoneInfo

from schedd.analysis.suggestions import Suggestion
from schedd.formatting.requests import format_suggestion
from tests.support.builders import HOUR, make_job


def format_change(**changes):
    requested = {"cores": 4, "walltime": 2 * HOUR}
    return format_suggestion(
        make_job(1, **requested), Suggestion(make_job(1, **requested | changes), (), "", (), "now"), ZoneInfo("UTC")
    )


def test_qalter_command_is_suggested_only_if_it_is_sufficient():
    assert format_change(walltime=HOUR) == "It starts now with walltime 1:00:00 or less (qalter -l walltime=1:00:00 1)."
    text = format_change(walltime=HOUR, cores=2)
    assert "walltime 1:00:00 or less" in text
    assert "qalter" not in text
