"""The tuner on work that no rewrite was designed for."""

from functools import partial

from toolkit.benchmarks.holdout import HOLDOUT
from toolkit.benchmarks.rivals import compare

NEEDS_GPU = True
SIDE_BY_SIDE = True  # its seconds are then upper bounds
CASES = {name: partial(compare, name.removesuffix("_2"), make, {"toolkit": {}}) for name, make in HOLDOUT.items()}
