import numpy as np
import pytest

from schedd.policy.ranked_queue import sort_by_priority


@pytest.mark.parametrize("scale", [1, 0.5, 1e9, 1e12])
def test_sorting_by_priority_is_descending_and_stable(scale):
    priority = np.random.default_rng(1).integers(-10, 10, 3000) * float(scale)
    assert sort_by_priority(priority).tolist() == sorted(range(3000), key=lambda row: -priority[row])
