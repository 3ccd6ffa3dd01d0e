"""Time that is lost on the host: to launches, syncs, graph breaks and recompilations."""

from collections.abc import Iterator, Sequence

from toolkit.records.kernel import Finding, Place
from toolkit.records.profile import ProfileRecord, Recompilation
from toolkit.views.plain import cell, count
from toolkit.views.profile_rows import grouped

HOST_BOUND = 0.05  # of the step


def findings(p: ProfileRecord, recompilations: Sequence[Recompilation]) -> Iterator[Finding]:
    def waited_ms(cause: str, place: Place | None = None) -> float:
        return (
            sum(w.time_us for w in p.waits if w.cause == cause and (cause == "launches" or w.site.place == place)) / 1e3
        )

    syncs = grouped((call for call in p.calls if call.syncs), lambda call: call.site.place)
    if (idle_ms := waited_ms("launches")) >= HOST_BOUND * p.step_us / 1e3:
        launches = sum(len(call.spans) for call in p.calls)
        advice = "fewer graphs and less eager code" if p.cuda_graphs else 'mode="reduce-overhead" (CUDA graphs)'
        yield Finding(
            "host-bound",
            f"The GPU waits for the host's {launches:,} launches for {cell(idle_ms)} ms, "
            f"{1e3 * idle_ms / p.step_us:.0%} of the step.",
            f"{advice}, or a larger batch{'; and no syncs, which keep the host from running ahead' * bool(syncs)}.",
            at_stake_ms=idle_ms,
        )
    for place, calls in syncs.items():
        yield Finding(
            "sync",
            f"The host waits for the GPU {count(len(calls), 'time')} a step, at {calls[0].name}. "
            "The GPU then has nothing queued.",
            "keep the value on the GPU, or read it every few steps; copy with non_blocking=True from pinned memory.",
            place=place,
            at_stake_ms=waited_ms("sync", place),
        )
    for place, breaks in grouped(p.compilation.graph_breaks, lambda found: found.place).items():
        # A step cannot but break at its backward pass and its optimizer, and a sync has its own finding.
        if (lost_ms := waited_ms("graph break", place)) or not (place in syncs or _is_unavoidable(place)):
            yield Finding(
                "graph-break",
                f"The graph breaks: {breaks[0].reason.rstrip('.')}. Nothing fuses across a break.",
                "move that line out of the compiled function, or use torch.where or torch.cond for a branch.",
                place=place,
                at_stake_ms=lost_ms,
            )
    for (function, place), times in grouped(recompilations, lambda each: (each.function, each.place)).items():
        recurs = len({each.step for each in times} - {0}) > 1
        yield Finding(
            "recompilation",
            f"{function} was compiled again {count(len(times), 'time')}, since this guard failed: {times[-1].guard}."
            + " That recurs on each step up to Dynamo's limit, and the function then runs eagerly." * recurs,
            "pass what changes as a tensor, or compile with dynamic=True.",
            place=place,
            at_stake_ms=1e3 * times[-1].seconds if recurs else 0.0,
        )


def _is_unavoidable(place: Place | None) -> bool:
    return place is not None and any(call in place.text for call in (".backward(", ".step(", ".zero_grad("))
