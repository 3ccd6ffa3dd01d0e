"""What hardware approximations add on the fifteen workloads."""

from functools import partial

from toolkit.benchmarks.rivals import compare
from toolkit.benchmarks.workloads import WORKLOADS

NEEDS_GPU = True
SIDE_BY_SIDE = True  # its seconds are then upper bounds
_TUNINGS = {"approximate": {"approximate": True}}
CASES = {name: partial(compare, name, make, _TUNINGS, ["default"]) for name, make in WORKLOADS.items()}
