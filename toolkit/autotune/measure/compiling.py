"""Compiling one candidate, in a worker of the build pool or on a Ray node."""

from dataclasses import dataclass

from toolkit._seam.triton import cache
from toolkit._seam.triton.binaries import output_of
from toolkit.autotune.jobs import Launchable, Outcome
from toolkit.kernels import binaries

COMPILER_CRASHED = "the compiler crashed"


@dataclass(frozen=True)
class CompiledCandidate:
    """The value of a compilation that went well. `files` is its entry in Triton's cache, for another machine."""

    resources: binaries.Resources
    files: tuple[str, dict[str, bytes]] | None


def build(candidate: Launchable, export: bool = False) -> Outcome:
    """Compile into Triton's cache, where the timing worker finds the binary."""
    try:
        compiled = candidate.program.compile(candidate.config)
        files = cache.export_files(compiled) if export else None
        return Outcome(value=CompiledCandidate(binaries.resources(output_of(compiled)), files))
    except Exception as error:
        return Outcome("resources" if type(error).__name__ == "OutOfResources" else "compile-error", _reason(error))


def _reason(error: BaseException) -> str:
    """Triton wraps an error once for each call that it passes through. The innermost says what is wrong."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = [
        line.strip() for line in (getattr(error, "error_message", None) or str(error)).splitlines() if line.strip()
    ]
    telling = [line for line in lines if line.startswith("ptxas") and ("error" in line or "fatal" in line)]
    return f"{type(error).__name__}: {(telling or lines or [''])[0]}".rstrip(": ")[:300]
