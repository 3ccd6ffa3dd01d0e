"""Tunings for tests that need a winner, but no search."""

from dataclasses import replace

import toolkit as tk
from toolkit.autotune.result import Tuning
from toolkit.records.timing import Timing
from toolkit.records.tuning import Finalist


def as_if_won(fn, *args, target="h100", variant="default", key="", backward=False, **changes):
    """The tuning of `fn` on `target`, had Inductor's config with these changes won every kernel."""
    settings = {"trials": 1, "variants": False, "store": False, "progress": False}
    record = tk.tune(fn, *args, target=target, backward=backward, **settings).record
    kernels = tuple(
        replace(kernel, finalists=(Finalist(kernel.default | changes, variant, Timing.of([1.0])),), winning_key=key)
        for kernel in record.kernels
    )
    return Tuning(replace(record, basis="recorded", kernels=kernels))
