"""What would win a step's time or memory back. Each rule reads the profile alone; docs/profiling.md lists them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from toolkit.profiler.findings import attention, gpu, host, memory
from toolkit.records.kernel import Finding
from toolkit.records.profile import ProfileRecord, Recompilation

LEAST_SHARE = 0.01  # of the step's time, or of its peak
_ALWAYS = ("recompilation", "sync", "graph-break", "peak-memory", "out-of-memory")


def of_profile(
    p: ProfileRecord, recompilations: Sequence[Recompilation], obstacles: Mapping[attention.AttentionSite, str]
) -> tuple[Finding, ...]:
    """Largest first. Time counts as a share of the step, and memory as a share of what the GPU has."""
    peak_bytes = p.peak_bytes

    def share(finding: Finding, memory_bytes: int) -> float:
        return max(1e3 * (finding.at_stake_ms or 0) / p.step_us, 1e9 * (finding.at_stake_gb or 0) / memory_bytes)

    found = [*attention.findings(p, obstacles), *gpu.findings(p), *host.findings(p, recompilations)]
    found = [f for f in (*found, *memory.findings(p)) if f.code in _ALWAYS or share(f, peak_bytes) >= LEAST_SHARE]
    found = [replace(finding, estimated=p.basis == "estimated") for finding in found]
    return tuple(sorted(found, key=lambda f: (f.code != "out-of-memory", -share(f, p.capacity_bytes))))
