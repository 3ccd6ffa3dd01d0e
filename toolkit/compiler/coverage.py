"""How much of a tuning applies."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from toolkit.compiler.plan import TunedPlan
from toolkit.errors import ToolkitError

STRICT = "With strict=True that is an error: tune again, or leave strict out."


@dataclass(frozen=True, repr=False)
class TuningCoverage:
    """`share` is of the time that the tuning's kernels took, and `covered` counts those that launch as tuned."""

    name: str
    share: float
    covered: int
    kernels: int

    @classmethod
    def of(cls, tuned: TunedPlan, keys: Collection[str] | None) -> "TuningCoverage":
        """`keys` are the kernels that launch as planned, and None if no graph has been compiled under the tuning."""
        covered = [time_us for key, time_us in tuned.times_us.items() if key in (keys or ())]
        share = sum(covered) / sum(tuned.times_us.values()) if tuned.times_us else float(keys is not None)
        return cls(tuned.name, share, len(covered), len(tuned.times_us))

    def require_all(self) -> None:
        if self.share < 1:
            raise ToolkitError(f"{self} {STRICT}")

    def __repr__(self) -> str:
        if self.share and not self.kernels:
            return f"The tuning of {self.name:.60} covers every graph with its passes and settings, and has no kernels."
        percent = math.floor(round(100 * self.share, 6))
        kernels = f"{self.covered} of {self.kernels} kernels"
        return f"The tuning of {self.name:.60} covers {percent}% of its tuned kernel time ({kernels})."
