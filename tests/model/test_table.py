from random import Random
from weakref import WeakSet

import pytest

from schedd.model.columnar.table import Table


def generate_key(generator):
    """Return a random key from a small range, so that keys often share a prefix."""
    return generator.randrange(-2, 6), generator.choice([0, 10**18]) + generator.randrange(4), generator.randrange(3)


@pytest.mark.parametrize("seed", range(10))
def test_a_table_matches_a_sorted_dict_and_is_never_mutated(seed):
    generator, table, expected = Random(seed), Table.create_empty(4), {}
    for step in range(40):
        removed = generator.sample(list(expected), generator.randint(0, len(expected)))
        kept = {key: value for key, value in expected.items() if key not in removed}
        added = {generate_key(generator): step for _ in range(generator.choice([0, 1, 10, 60]))}
        added = {key: value for key, value in added.items() if key not in kept}

        old_table, table = table, table.update_rows(removed, [(key, str(key), (*key, step)) for key in added])

        for version, rows in ((old_table, expected), (table, expected := kept | added)):
            assert list(version.keys) == sorted(rows)
            assert list(version.items) == [str(key) for key in version.keys]
            assert version.columns.T.tolist() == [[*key, rows[key]] for key in version.keys]
            assert [version.find_row(key) for key in version.keys] == list(range(len(version)))


def test_discarded_derived_tables_retain_few_items():
    class Item:
        pass

    table, live_items = (
        Table.create_empty(1).update_rows([], [((key, 0), Item(), (key,)) for key in range(100)]),
        WeakSet(),
    )
    for _ in range(500):
        live_items.add(item := Item())
        assert table.update_rows([(7, 0)], [((7, 0), item, (0,))]).items[7] is item
    assert len(live_items) < 50
