"""First in, first out."""

from typing import override

import numpy as np

from schedd.model.columnar.table import Floats
from schedd.policy.priority.base import PriorityPolicy, add_priority_offsets


class FifoPriority(PriorityPolicy):
    @override
    def compute_priorities(self) -> Floats:
        return add_priority_offsets(self.context, np.zeros(len(self.context.jobs)))
