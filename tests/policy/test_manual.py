"""The examples in docs/policy.md."""

import re
from pathlib import Path

import pytest

from schedd.config.load import load_config
from tests.support.builders import create_validated_plan, get_started_jobs, make_job, make_nodes, make_snapshot

MANUAL = (Path(__file__).parents[2] / "docs" / "policy.md").read_text()
EXAMPLES = dict(re.findall(r"^## (\w+)\n.*?^```toml\n(.*?)^```", MANUAL, re.DOTALL | re.MULTILINE))


def test_each_section_has_its_example():
    assert len(EXAMPLES) == MANUAL.count("\n## ") == MANUAL.count("```toml")


@pytest.mark.parametrize("section", EXAMPLES)
def test_the_example_loads_and_lets_an_ordinary_job_run(tmp_path, section):
    (tmp_path / "site.toml").write_text(EXAMPLES[section])
    plan = create_validated_plan(make_snapshot(make_nodes(3), [make_job(1)]), load_config(tmp_path / "site.toml"))
    assert list(get_started_jobs(plan)) == ["1"]
