"""Matmuls, convolutions and kernels that take longer on the GPU than they need to."""

import re
from collections.abc import Iterator
from dataclasses import replace

from toolkit.codegen.work import MOVES_ONLY, misaligned_stride
from toolkit.profiler.findings.stakes import about, taking, time_us
from toolkit.records.kernel import Finding
from toolkit.records.profile import ProfileRecord, StepCall
from toolkit.records.work import Work
from toolkit.views.profile_rows import grouped

SLOW_CONVOLUTION, SLOW_KERNEL = 0.5, 0.75  # the floor's share of the time, under which each is a finding
_CUDNN_LAYOUT = re.compile(r"nchwToNhwc|nhwcToNchw|nhwcAddPadding|tensorTransform")
_CONVOLUTION_ADVICE = {
    "Depthwise": "Triton kernels; passes.apply(fn, ['depthwise_convolution']) brings them.",
    "Patch": "a matmul over the patches; passes.apply(fn, ['patch_convolution']) does that.",
    "Few-channel": "pad the input's channels to a multiple of 8; passes.apply(fn, ['pad_stem']) does that.",
    "Channels-first": "memory_format=torch.channels_last, for the model and its input.",
    "Other": "torch.backends.cudnn.benchmark = True, or options={'max_autotune': True}.",
}


def findings(p: ProfileRecord) -> Iterator[Finding]:
    for rule in (_misaligned_matmuls, _float32_matmuls, _convolutions, _layout_copies, _kernels, _eager_ops):
        yield from rule(p)


def _floor_share(p: ProfileRecord, calls: list[StepCall]) -> float:
    return sum(p.rates.floor_us(call.work) for call in calls) / (time_us(calls) or 1)


def _misaligned_matmuls(p: ProfileRecord) -> Iterator[Finding]:
    misaligned = (call for call in p.calls if (call.work.kind, call.work.form) == ("matmul", "misaligned"))
    for calls in grouped(misaligned, lambda call: call.site.layer).values():
        matrix = next(filter(misaligned_stride, max(calls, key=lambda call: call.time_us).work.operands), None)
        rows = f"rows of {matrix} are {misaligned_stride(matrix):,} values apart" if matrix else "rows are not aligned"
        yield about(
            "misaligned-matmul",
            calls,
            sum(map(p.lost_us, calls)),
            f"Matmuls take {taking(calls)}: {rows}, and fast kernels need a multiple of 16 bytes.",
            "round that size up to a multiple of 8; passes.apply(fn, ['pad_matmuls']) pads it.",
        )


def _float32_matmuls(p: ProfileRecord) -> Iterator[Finding]:
    calls = [call for call in p.calls if call.work.kind == "matmul" and call.work.precision == "f32"]
    if calls and p.compilation.target and p.compilation.target.capability >= (8, 0):
        yield about(
            "float32-matmul",
            calls,
            time_us(calls) - sum(p.rates.estimate_us(replace(call.work, precision="tf32")) for call in calls),
            f"Matmuls take {taking(calls)} in float32, off the tensor cores.",
            "torch.set_float32_matmul_precision('high'), which rounds the factors to 10 bits, or torch.autocast.",
        )


def _convolution_class(work: Work) -> str:
    image, weight, output = work.operand("input"), work.operand("weight"), work.operand("grad_output", "result")
    if work.form.startswith("depthwise"):
        return "Depthwise"
    if not (image and weight and output):
        return "Other"
    sides = list(zip(image.shape[2:], weight.shape[2:], output.shape[2:], strict=True))
    if all(1 < window == size // patches for size, window, patches in sides):
        return "Patch"
    return "Few-channel" if work.form else "Channels-first" if len(sides) > 1 and image.strides[1] != 1 else "Other"


def _convolutions(p: ProfileRecord) -> Iterator[Finding]:
    slow = (c for c in p.calls if c.work.kind == "convolution" and _floor_share(p, [c]) < SLOW_CONVOLUTION)
    for name, calls in grouped(slow, lambda call: _convolution_class(call.work)).items():
        if name != "Other" or p.basis != "estimated":  # an estimate knows no reason why those would be slow
            cause = f"{name} convolutions take {taking(calls)}, at {_floor_share(p, calls):.0%} of the roofline."
            yield about("slow-convolution", calls, sum(map(p.lost_us, calls)), cause, _CONVOLUTION_ADVICE[name])


def _layout_copies(p: ProfileRecord) -> Iterator[Finding]:
    if calls := [call for call in p.calls if call.work.kind == "copy"]:
        yield about(
            "layout-copy",
            calls,
            time_us(calls),
            f"Kernels that only copy a tensor into another layout take {taking(calls)}.",
            "produce it in the layout that its user needs, or drop a .contiguous() or a reshape after a transpose.",
        )
    inside = (replace(c, spans=tuple(s for s in c.spans if _CUDNN_LAYOUT.search(s.name))) for c in p.calls)
    if calls := [call for call in inside if call.spans]:
        cause = f"cuDNN converts layouts around its convolutions, for {taking(calls)}."
        advice = "memory_format=torch.channels_last, and channels that are a multiple of 8."
        yield about("layout-copy", calls, time_us(calls), cause, advice)


def _kernels(p: ProfileRecord) -> Iterator[Finding]:
    """An estimate gives each kind of kernel one efficiency, so it can single out atomics and nothing else."""
    kinds = ("scatter",) if p.basis == "estimated" else ("scatter", "pointwise", "reduction", "other")
    slow = (c for c in p.calls if c.graph and c.work.kind in kinds and _floor_share(p, [c]) < SLOW_KERNEL)
    for (_, _, kind), calls in grouped(slow, lambda c: (c.site.place, c.site.phase, c.work.kind)).items():
        worst = max(calls, key=lambda call: call.time_us)
        ops = [op.removeprefix("aten.") for op in worst.ops if not MOVES_ONLY.search(f"{op}.")] or list(worst.ops)
        if kind == "scatter":
            advice = "sum by segment, or gather where it now scatters: atomic updates of one address queue up."
        elif worst.kernel is None:
            advice = "write the op with tk.define, or give it a lowering with tk.register."
        else:
            advice = "tk.tune; the kernel's own findings are in tk.explore(p)."
        yield about(
            "slow-kernel",
            calls,
            sum(map(p.lost_us, calls)),
            f"Kernels for {', '.join(ops[:4])}{', ...' * (len(ops) > 4)} take {taking(calls)} ({worst.site.phase}), "
            f"at {_floor_share(p, calls):.0%} of the copy rate.",
            advice,
        )


def _eager_ops(p: ProfileRecord) -> Iterator[Finding]:
    eager = (c for c in p.calls if not c.graph and c.site.place and c.work.kind in ("pointwise", "reduction"))
    for phase, calls in grouped(eager, lambda call: call.site.phase == "optimizer").items():
        advice = "fused=True, or compile optimizer.step." if phase else "compile that code, or remove its graph break."
        cause = f"Elementwise ops and reductions outside any graph take {taking(calls)}. Nothing fuses them."
        yield about("eager-ops", calls, time_us(calls), cause, advice)
