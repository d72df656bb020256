from random import Random

import pytest

from schedd.model.columnar import overlay


@pytest.mark.parametrize("seed", range(5))
def test_each_version_equals_the_equivalent_dict(seed, monkeypatch):
    monkeypatch.setattr(overlay, "_OVERLAY_THRESHOLD", 0)
    generator, keys = Random(seed), list(map(str, range(300)))
    versions = [(dict.fromkeys(keys[:200], 1),) * 2]
    for step in range(2, 40):
        version, expected = versions[-1]
        changes = {key: generator.choice([None, step]) for key in generator.sample(keys, generator.randint(1, 4))}
        expected = {key: value for key, value in (expected | changes).items() if value}
        versions.append((overlay.apply_overlay(version, changes, len(expected)), expected))

    assert {type(version) is dict for version, _ in versions[1:]} == {True, False}
    for version, expected in versions:
        assert [(key in version, version.get(key)) for key in keys] == [
            (key in expected, expected.get(key)) for key in keys
        ]
        assert {key: version[key] for key in version} == dict(version.items()) == expected
        assert (len(version), sorted(version.values())) == (len(expected), sorted(expected.values()))
