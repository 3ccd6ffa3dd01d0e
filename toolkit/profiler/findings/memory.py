"""The tensors that hold the peak."""

import math
from collections.abc import Iterator

from toolkit.profiler.findings.stakes import peak_without_gb
from toolkit.records.kernel import Finding
from toolkit.records.profile import Allocation, ProfileRecord, Role
from toolkit.views.plain import size
from toolkit.views.profile_rows import bytes_by_role, grouped

_PADDING = 1.01  # Inductor may pad the classes to a multiple of 8
_PLURALS = {"activation": "saved activations", "temporary": "temporaries", "optimizer state": "optimizer states"}
_ADVICE: dict[Role, str] = {
    "activation": "torch.utils.checkpoint on the repeated block, activation_memory_budget, or a smaller batch.",
    "temporary": "work through that part in chunks, or a smaller batch.",
    "workspace": "a smaller batch.",
    "input": "a smaller batch or cache, or a narrower dtype for it.",
    "weight": "a narrower dtype, or shard the weights with FSDP.",
    "gradient": "shard the gradients with FSDP, or train fewer weights.",
    "optimizer state": "shard it with FSDP, or use an optimizer with 8-bit state.",
}


def findings(p: ProfileRecord) -> Iterator[Finding]:
    yield from _large_logits(p)
    roles, peak_bytes = bytes_by_role(p), p.peak_bytes
    if not roles:
        return
    role = max(roles, key=roles.__getitem__)
    own = (each for each in p.at_peak() if each.role == role)
    groups = grouped(own, lambda each: (each.site.layer, each.dtype, each.shape)).values()
    largest = sorted(groups, key=lambda group: -sum(each.bytes for each in group))[:2]
    cause = (
        f"{_PLURALS.get(role, f'{role}s').capitalize()} hold {size(roles[role])} of the peak of {size(peak_bytes)}, "
        f"most of all {' and '.join(map(_described, largest))}."
    )
    stake_gb = peak_without_gb(p, lambda each: each.role == role)
    yield Finding("peak-memory", cause, _ADVICE[role], place=largest[0][0].site.place, at_stake_gb=stake_gb)
    if peak_bytes > p.capacity_bytes:
        cause = f"The step needs {size(peak_bytes)}, and the GPU has {size(p.capacity_bytes)}."
        yield Finding("out-of-memory", cause, _ADVICE[role], at_stake_gb=(peak_bytes - p.capacity_bytes) / 1e9)


def _described(group: list[Allocation]) -> str:
    first = group[0]
    tensors = f"{f'{len(group)} x ' * (len(group) > 1)}{first.dtype}{list(first.shape)}" if first.dtype else "buffers"
    return f"{tensors}{f' of {first.site.layer}' * bool(first.site.layer)} ({size(sum(a.bytes for a in group))})"


def _large_logits(p: ProfileRecord) -> Iterator[Finding]:
    losses = [call for call in p.calls if call.site.phase == "forward" and any("log_softmax" in op for op in call.ops)]
    inputs = [(operand, call) for call in losses for operand in call.work.inputs]
    if not inputs:
        return
    logits, loss = max(inputs, key=lambda pair: pair[0].bytes)

    def is_logits(each: Allocation) -> bool:
        ratio = math.prod(each.shape) / logits.elements
        return each.role in ("activation", "temporary") and 1 / _PADDING <= ratio <= _PADDING

    if held := [each for each in p.at_peak() if is_logits(each)]:
        yield Finding(
            "large-logits",
            f"The logits, {logits}, and tensors of their size hold {size(sum(a.bytes for a in held))} of the peak.",
            "compute the loss in chunks; passes.apply(fn, ['chunked_loss']) does that, if one graph makes the logits "
            "and the loss, and does not return the logits.",
            place=loss.site.place,
            at_stake_gb=peak_without_gb(p, is_logits),
        )
