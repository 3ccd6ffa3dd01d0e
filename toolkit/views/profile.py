"""How a profile shows itself: a summary that fits one screen."""

from toolkit.records.profile import ProfileRecord
from toolkit.views import compilation, layout
from toolkit.views.plain import cell, size
from toolkit.views.profile_rows import bytes_by_role, time_rows

MOST_FINDINGS = 5


def origin(p: ProfileRecord) -> str:
    """Where the figures come from."""
    if p.basis == "estimated":
        return f"Estimated, not measured, for {p.platform}"
    return f"{p.basis.capitalize()} on {p.platform}{f', {p.date}' * (p.basis == 'recorded')}"


def title(p: ProfileRecord) -> str:
    return f"{p.compilation.function} on {p.platform.card} ({p.basis})"


def totals(p: ProfileRecord) -> str:
    about = "about " * (p.basis == "estimated")
    roles = ", ".join(f"{role} {size(held)}" for role, held in bytes_by_role(p).items() if held >= p.peak_bytes / 100)
    return (
        f"A step takes {about}{cell(p.step_us / 1e3)} ms{' under CUDA graphs' * p.cuda_graphs}, "
        f"and the GPU is busy for {cell(p.gpu_us / 1e3)}. "
        f"Memory peaks at {about}{size(p.peak_bytes)} of {size(p.capacity_bytes)}: {roles}."
    )


def method(p: ProfileRecord) -> str:
    rates = f"{p.rates.bytes_per_us / 1e6:.2f} TB/s and {p.rates.matmul('bf16') / 1e6:.0f} TFLOP/s in 16 bits"
    words = f"{origin(p)}. The floor is the time at {rates}."
    words += f" {size(p.other_bytes)} in other tensors is not counted." * (p.other_bytes >= p.peak_bytes / 100)
    rest = f"; and {len(p.guesses) - 2} more in .guesses" * (len(p.guesses) > 2)
    return words + f" Guessed: {'; '.join(p.guesses[-2:])}{rest}." * bool(p.guesses)


@layout.register
def _profile(p: ProfileRecord) -> layout.Layout:
    rows = sorted(time_rows(p, "kind"), key=lambda row: -row.time_ms)
    header = "kind", "estimated ms" if p.basis == "estimated" else "ms", "floor", "lost", "launches", "most in"
    cells = [
        (row.name, row.time_ms, row.floor_ms, row.lost_ms, row.launches or None, row.module)
        for row in rows
        if 1e3 * row.time_ms >= p.step_us / 200
    ]
    more = len(p.findings) - MOST_FINDINGS
    return title(p), [
        layout.paragraph(totals(p)),
        layout.table(header, cells),
        *map(compilation.finding_fragment, p.findings[:MOST_FINDINGS]),
        layout.note(f"{more} more in .findings. " * (more > 0) + method(p)),
    ]
