"""No documented name of the release changes or disappears. New names are allowed."""

import pytest

from tests.compatibility.inventories import collect_inventories
from tests.compatibility.readers import GOLDEN_DIRECTORY


@pytest.fixture(scope="module")
def inventories(tmp_path_factory):
    return collect_inventories(tmp_path_factory.mktemp("inventories"))


def test_every_released_name_still_exists(inventories, subtests):
    assert inventories.keys() == {path.stem for path in GOLDEN_DIRECTORY.glob("*.txt")}
    for name, actual_lines in inventories.items():
        with subtests.test(name):
            expected_lines = (GOLDEN_DIRECTORY / f"{name}.txt").read_text().splitlines()
            assert expected_lines
            assert [line for line in expected_lines if line not in actual_lines] == []
