"""Ops from the language, tuned, beside the same maths under torch.compile and beside a specialist's kernel."""

from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F

import toolkit as tk
from toolkit import library, ops
from toolkit._seam import specialists
from toolkit._seam.tensors import tensors_in
from toolkit.benchmarks.rivals import COMPILE_MODES
from toolkit.numerics.distances import relative_difference
from toolkit.records.benchmark import Figures

NEEDS_GPU = True
BUDGET_S = 10
# The norm of the difference over the norm of the result. One bfloat16 rounding is about 2e-3.
MAX_DIFFERENCE = 1e-2
_BLOCK = [(768,)] * 6 + [(768, 2304), (2304,), (768, 768), (768, 3072), (3072,), (3072, 768)]
GPT2_SHAPES = [(50257, 768), (1024, 768), *_BLOCK * 12, (768,), (768,)]
Function = Callable[..., Any]


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _rivals(plain: Function) -> dict[str, Function]:
    torch.compiler.reset()
    return {name: torch.compile(plain, mode=mode, dynamic=False) for name, mode in COMPILE_MODES.items()}


def _compiled(ours: Function, plain: Function, args: Sequence[Any], **settings: Any) -> dict[str, Function]:
    rivals = _rivals(plain)
    return {
        "toolkit": tk.tune(ours, *args, budget_s=BUDGET_S, store=False, progress=False, **settings).compiled
    } | rivals


def _require_close(ours: Any, theirs: Any) -> None:
    if not (difference := relative_difference(tensors_in(ours), tensors_in(theirs))) <= MAX_DIFFERENCE:
        raise AssertionError(f"the toolkit's result differs from PyTorch's by {difference:.2g}")


def _figures(callables: Mapping[str, Function], args: Sequence[Any], bytes_moved: int | None = None) -> Figures:
    """With `bytes_moved`, also the toolkit's share of the copy rate."""
    result = tk.bench(callables, *args, bytes_moved=bytes_moved)
    times = {name: result[name].median_us for name in callables}
    figures: Figures = {f"{name}_us": time_us for name, time_us in times.items()}
    figures["over_compiled_x"] = min(times[name] for name in COMPILE_MODES) / times["toolkit"]
    figures |= {f"over_{name}_x": times[name] / times["toolkit"] for name in times.keys() - {"toolkit", *COMPILE_MODES}}
    if bytes_moved and result.record.floor_us:
        figures["of_copy_rate_x"] = result.record.floor_us / times["toolkit"]
    return figures


def int4_linear(rows: int) -> Figures:
    """8192 x 8192 in groups of 128, beside bfloat16 weights on cuBLAS and ATen's int4 kernel."""
    weight = _random(8192, 8192)
    args = _random(rows, 8192), *library.quantize_int4(weight)
    callables = _compiled(library.int4_linear, library.int4_linear.reference, args)
    _require_close(callables["toolkit"](*args), library.int4_linear.reference(*args))
    atens = specialists.int4_linear(8192, 8192, 128)
    return _figures(callables | {"cublas": lambda x, *_: F.linear(x, weight), "aten": lambda x, *_: atens(x)}, args)


@tk.define
def linear_gelu(x: Any, weight: Any, bias: Any) -> Any:
    return ops.gelu(x @ weight.T + bias)


def matmul_gelu() -> Figures:
    """4096 cubed in bfloat16. The default rival is cuBLAS followed by the fused activation."""

    def plain(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return F.gelu(F.linear(x, weight, bias))

    args = _random(4096, 4096), _random(4096, 4096) / 64, _random(4096)
    callables = _compiled(linear_gelu, plain, args, options={"max_autotune": True})
    _require_close(callables["toolkit"](*args), plain(*args))
    return _figures(callables, args)


def plain_adamw(params: Any, means: Any, squares: Any, grads: Any, step: torch.Tensor, lr: torch.Tensor) -> None:
    """AdamW with its defaults, and stochastic rounding as it is written in PyTorch."""
    for param, mean, square, grad in zip(params, means, squares, grads, strict=True):
        first = 0.9 * mean.float() + 0.1 * grad.float()
        second = 0.999 * square.float() + 0.001 * grad.float().square()
        change = lr / (1 - 0.9**step) * first / ((second / (1 - 0.999**step)).sqrt() + 1e-8)
        for old, new in ((param, param.float() * (1 - lr * 0.01) - change), (mean, first), (square, second)):
            noise = torch.randint_like(new, 1 << 16, dtype=torch.int32)
            old.copy_(((new.view(torch.int32) + noise) & -(1 << 16)).view(torch.float32))


def adamw(shapes: Sequence[tuple[int, ...]] = GPT2_SHAPES) -> Figures:
    """Parameters, moments and gradients in bfloat16. PyTorch's fused AdamW rounds to nearest.

    The compiled rivals get all tensors joined into one. That is their best case: one kernel, which compiles in seconds.
    Ours is not tuned, as its kernels have no blocks to choose.
    """
    params, means, squares, grads = ([_random(*shape).abs() for shape in shapes] for _ in range(4))
    args = params, means, squares, grads, torch.tensor(10.0, device="cuda"), torch.tensor(0.1, device="cuda")
    joined = [[torch.cat([each.flatten() for each in tensors])] for tensors in args[:4]]
    rivals = {name: lambda *_, f=rival: f(*joined, *args[4:]) for name, rival in _rivals(plain_adamw).items()}
    callables: dict[str, Function] = {"toolkit": torch.compile(library.adamw_step, dynamic=False), **rivals}
    copies = [[each.clone() for each in tensors] for tensors in args[:3]]
    callables["toolkit"](*args)
    plain_adamw(copies[0], copies[1], copies[2], *args[3:])
    _require_close(args[:3], copies)
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    fused = torch.optim.AdamW(params, fused=True)
    return _figures(callables | {"fused": lambda *_: fused.step()}, args, 7 * sum(each.nbytes for each in params))


def plain_mxfp8(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Section 6.3 of the OCP MX specification, for e4m3 elements."""
    blocks = x.float().unflatten(-1, (-1, 32))
    exponent = (blocks.abs().amax(-1, keepdim=True).view(torch.int32) >> 23) & 255
    scales = torch.where(exponent == 255, 255, (exponent - 8).clamp(min=0))
    inverse = torch.where(exponent == 255, torch.nan, ((254 - scales) << 23).view(torch.float32))
    data = (blocks * inverse).clamp(-448, 448).to(torch.float8_e4m3fn)
    return data.flatten(-2), scales.squeeze(-1).to(torch.uint8).view(torch.float8_e8m0fnu)


def mxfp8() -> Figures:
    """16384 x 8192 bfloat16, equal to PyTorch's result bit for bit."""
    x = _random(16384, 8192)
    callables, expected = _compiled(library.quantize_mxfp8, plain_mxfp8, [x]), plain_mxfp8(x)
    for ours, theirs in zip(callables["toolkit"](x), expected, strict=True):
        if not torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8)):
            raise AssertionError(f"the {ours.dtype} result differs from PyTorch's")
    return _figures(callables, [x], x.nbytes + sum(each.nbytes for each in expected))


def _with_backward(callables: Mapping[str, Function], args: Sequence[torch.Tensor]) -> dict[str, Function]:
    """Each gives the result and the gradients. The first two must agree."""
    grad, leaves = torch.randn_like(args[0]), [each for each in args if each.requires_grad]

    def step(function: Function) -> Function:
        return lambda *args: (result := function(*args), torch.autograd.grad(result, leaves, grad))

    steps = {name: step(function) for name, function in callables.items()}
    _require_close(steps["toolkit"](*args), steps["default"](*args))
    return steps


def rope() -> Figures:
    """(4, 32, 4096, 128) bfloat16, forward and backward. Liger's kernel also wants keys, and gets one head."""
    angles = _random(4096, 64).repeat(1, 2)
    args = _random(4, 32, 4096, 128).requires_grad_(), angles.cos(), angles.sin()
    callables = _compiled(library.rope, library.rope.reference, args, backward=True)
    if find_spec("liger_kernel"):
        from liger_kernel.transformers.functional import liger_rope

        keys = _random(4, 1, 4096, 128)
        callables["liger"] = lambda x, cos, sin: liger_rope(x, keys, cos[None], sin[None])[0]
    return _figures(_with_backward(callables, args), args, 4 * args[0].nbytes)


def plain_recurrence(gate: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """In log2(time) steps, which PyTorch can differentiate and compile."""
    gate, state = gate.float(), x.float()
    for distance in (1 << k for k in range((x.shape[1] - 1).bit_length())):
        state = state + gate * F.pad(state[:, :-distance], (0, 0, distance, 0))
        gate = gate * F.pad(gate[:, :-distance], (0, 0, distance, 0))
    return state.to(x.dtype)


def recurrence() -> Figures:
    """8 x 4096 x 2048 bfloat16. The forward moves three such tensors, and the backward five."""
    args = _random(8, 4096, 2048).sigmoid().requires_grad_(), _random(8, 4096, 2048).requires_grad_()
    callables = _compiled(library.gated_recurrence, plain_recurrence, args, backward=True)
    return _figures(_with_backward(callables, args), args, 8 * args[0].nbytes)


CASES: dict[str, Callable[[], Figures]] = {
    "int4_linear_1": lambda: int4_linear(1),
    "int4_linear_16": lambda: int4_linear(16),
    "int4_linear_256": lambda: int4_linear(256),
    "matmul_gelu": matmul_gelu,
    "adamw": adamw,
    "mxfp8": mxfp8,
    "rope": rope,
    "recurrence": recurrence,
}
