"""Equal configurations have equal hashes."""

from schedd.config.settings import Config


def test_equal_configs_are_one_dictionary_key():
    first = Config.model_validate({"users": {"ann": {"priority": 1}, "bob": {}}, "deferral": {}})
    second = Config.model_validate({"users": {"bob": {}, "ann": {"priority": 1.0}}})
    assert first == second
    assert len({first, second, Config(), Config()}) == 2


def test_a_modified_copy_does_not_keep_the_hash_of_its_original():
    original = Config()
    cache = {original: "original"}
    assert original.copy_with_policy("fcfs") not in cache
    assert cache[original.model_copy()] == "original"


def test_the_order_of_standing_reservations_distinguishes_configs():
    first, second = (
        Config.model_validate({"reservations": {name: {"tasks": 1} for name in names}}) for names in ("ab", "ba")
    )
    assert first != second
