"""The tuner on the fifteen workloads: launch configs alone, and with variants of the code."""

from functools import partial

from toolkit.benchmarks.rivals import compare
from toolkit.benchmarks.workloads import WORKLOADS

NEEDS_GPU = True
SIDE_BY_SIDE = True  # its seconds are then upper bounds
CASES = {
    name: partial(compare, name, make, {"configs": {"variants": False}, "toolkit": {}})
    for name, make in WORKLOADS.items()
}
