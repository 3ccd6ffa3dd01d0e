"""Attention that is written out, that runs on a slow backend, or that reads a mask."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from toolkit.profiler.findings.stakes import about, peak_without_gb, taking, time_us
from toolkit.records.kernel import Finding, Place
from toolkit.records.profile import OUTSIDE, ProfileRecord, Site, StepCall
from toolkit.records.work import Operand, Work
from toolkit.views.profile_rows import grouped

AttentionSite = tuple[str, Place | None]  # a module's path, and a line
_MOST_STEPS = 5  # kernels between the two matmuls of written-out attention
_MASKS = "passes.apply(fn, ['attention_masks'])"


def findings(p: ProfileRecord, obstacles: Mapping[AttentionSite, str]) -> Iterator[Finding]:
    """`obstacles` has, for each call of scaled_dot_product_attention, what keeps it from the fused backends."""
    by_line = {place: reason for (_, place), reason in obstacles.items()}

    def why(site: Site) -> str | None:
        return obstacles.get((site.module, site.place), by_line.get(site.place))

    scores = [call for at in _score_matmuls(p.calls) if (call := p.calls[at]).site.phase == "forward"]
    for (_, reason), products in grouped(scores, lambda call: (call.site.place, why(call.site))).items():
        yield _unfused(p, products, reason)
    fused = [call for call in p.calls if call.work.kind == "attention"]
    constant = {call.site for call in fused if _has_constant_mask(p, call)}
    for (_, form, is_constant), calls in grouped(
        fused, lambda c: (c.site.place, c.work.form, c.site in constant)
    ).items():
        yield from _fused(p, calls, form, is_constant, why(calls[0].site))


def _fused(
    p: ProfileRecord, calls: list[StepCall], form: str, is_constant: bool, reason: str | None
) -> Iterator[Finding]:
    def stake_us(share_of_flops: float) -> float:
        best = (replace(call.work, form="cudnn", flops=int(share_of_flops * call.work.flops)) for call in calls)
        return time_us(calls) - sum(p.rates.estimate_us(_without_mask(work)) for work in best)

    if is_constant and "mask" in form:
        yield about(
            "constant-mask",
            calls,
            stake_us(0.5),
            f"Attention takes {taking(calls)}, behind a mask that no input changes. The kernel reads the mask, "
            "and computes the blocks that it hides.",
            f"is_causal=True or no mask; {_MASKS} does that.",
        )
    elif form.startswith("efficient"):
        yield about(
            "attention-backend",
            calls,
            stake_us(1),
            f"Attention takes {taking(calls)} on the memory-efficient backend, the slowest fused one."
            + f" Ruled out, {reason}." * bool(reason),
            "remove that cause, or use flex_attention, which takes any mask or bias.",
        )
    elif "mask" in form:
        yield about(
            "attention-mask",
            calls,
            stake_us(0.5),
            f"Attention takes {taking(calls)}, with a mask from the inputs. The kernel computes every block, "
            "padding too.",
            "pack the sequences, or use flex_attention with a block mask, which skips hidden blocks.",
        )


def _without_mask(work: Work) -> Work:
    mask = work.operand("attn_bias")
    return replace(work, bytes=work.bytes - (mask.bytes if mask else 0))


def _has_constant_mask(p: ProfileRecord, call: StepCall) -> bool:
    """Whether the mask is computed from no tensor from before the step, and from no random numbers."""
    names = [operand.name for operand in call.work.inputs]
    if "attn_bias" not in names:
        return False
    waiting, seen = list(call.sources[names.index("attn_bias")]), set()
    while waiting:
        if (at := waiting.pop()) == OUTSIDE or any(word in p.calls[at].name for word in ("rand", "bernoulli")):
            return False
        if at not in seen:
            seen.add(at)
            waiting += [source for sources in p.calls[at].sources for source in sources]
    return True


def _score_matmuls(calls: Sequence[StepCall]) -> set[int]:
    """The places of batched matmuls whose result goes through a softmax into another."""
    found = set()
    for call in filter(_is_batched, calls):
        paths = [(at, False) for sources in call.sources for at in sources]
        for _ in range(_MOST_STEPS):
            found |= {at for at, softmax in paths if softmax and at != OUTSIDE and _is_batched(calls[at])}
            paths = list(
                {
                    (source, softmax or any("softmax" in op for op in calls[at].ops))
                    for at, softmax in paths
                    if at != OUTSIDE and not calls[at].work.flops
                    for sources in calls[at].sources
                    for source in sources
                }
            )
    return found


def _is_batched(call: StepCall) -> bool:
    return call.work.kind == "matmul" and len(_scores(call).shape) == 3


def _scores(call: StepCall) -> Operand:
    return call.work.operands[-1]


def _unfused(p: ProfileRecord, products: list[StepCall], reason: str | None) -> Finding:
    """`reason` is None where the model does not call scaled_dot_product_attention."""
    sizes = {_scores(call).elements for call in products}
    modules = tuple({f"{call.site.module}." for call in products})

    def is_inside(site: Site) -> bool:
        return f"{site.module}.".startswith(modules)

    calls = [c for c in p.calls if is_inside(c.site) and any(o.elements in sizes for o in c.work.operands)]
    rest = sum(o.bytes for call in calls if call.work.flops for o in call.work.operands if o.elements not in sizes)
    # At best the mask is causal, and a fused kernel skips half of the blocks.
    fused = Work("attention", bytes=rest, flops=sum(call.work.flops for call in calls) // 2, precision="bf16")
    cost = f"It takes {taking(calls)}, with scores such as {_scores(products[0])} in memory."
    if reason is None:
        code, cause = "attention-written-out", f"Attention is written out as two matmuls and a softmax. {cost}"
        advice = "scaled_dot_product_attention or flex_attention; passes.apply(fn, ['fused_attention']) does that."
    else:
        code, cause = "attention-backend", f"Attention falls back to unfused float32 maths. {cost}"
        cause += f" Ruled out, {reason}." * bool(reason)
        advice = f"a contiguous mask; {_MASKS} does that." if "mask's last stride" in reason else "remove that cause."
    found = about(code, calls, time_us(calls) - p.rates.estimate_us(fused), cause, advice)
    stake_gb = peak_without_gb(p, lambda each: is_inside(each.site) and math.prod(each.shape) in sizes)
    return replace(found, place=products[0].site.place, at_stake_gb=stake_gb or None)
