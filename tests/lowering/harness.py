"""Running many cases in one compilation, on each form that an op has, against PyTorch in float64."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

import toolkit as tk

FORMS = ["eager", "cpp", "emulated"]
FORMS += [pytest.param(form, marks=pytest.mark.gpu) for form in ("cuda-eager", "cuda-compiled")]
each_form = pytest.mark.parametrize("form", FORMS)
TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


class Case(NamedTuple):
    name: str
    op: Callable
    reference: Callable
    args: tuple
    tolerance: float = 0.0
    widen: bool = True  # False where the reference depends on the dtype, as a bitcast does


def randn(*shape, dtype=torch.float32, grad=True, seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape) + len(shape))
    return torch.randn(shape, generator=generator).to(dtype).requires_grad_(grad)


def _copy(arg, device="cpu", widen=False):
    if not isinstance(arg, torch.Tensor):
        return arg
    dtype = torch.float64 if widen and arg.is_floating_point() else arg.dtype
    return arg.detach().to(device, dtype, copy=True).requires_grad_(arg.requires_grad)


def as_tuple(result):
    return tuple(result) if isinstance(result, (tuple, list)) else (result,)


def run(form, function, *args, dynamic=False):
    """`function(*args)` in one form. If outputs need gradients, a backward seeded with ones fills `.grad`."""
    if form == "emulated":
        tensors = torch.utils._pytree.tree_leaves(args)
        backward = any(isinstance(t, torch.Tensor) and t.requires_grad for t in tensors)
        return tk.emulate(function, *args, target="h100", backward=backward, dynamic=dynamic)
    compiled = function if form.endswith("eager") else torch.compile(function, fullgraph=True, dynamic=dynamic)
    result = compiled(*args)
    if ends := [t for t in torch.utils._pytree.tree_leaves(result) if t is not None and t.requires_grad]:
        torch.autograd.backward(ends, [torch.ones_like(t) for t in ends])
    return result


def device_of(form):
    return "cuda" if form.startswith("cuda") else "cpu"


def _weighted(outputs, weights):
    """Weights make a backward that is seeded with ones as good as a random one, and give the op a neighbour."""
    return [out if weight is None else out * weight for out, weight in zip(as_tuple(outputs), weights, strict=True)]


def check(form, cases, dynamic=False):
    """Values, dtypes, shapes and gradients of all cases, which compile as one graph."""
    torch._dynamo.reset_code_caches()
    device, ops = device_of(form), [case.op for case in cases]
    natives = [as_tuple(case.reference(*case.args)) for case in cases]
    weights = [[randn(*t.shape, dtype=t.dtype, grad=False) if t.requires_grad else None for t in n] for n in natives]
    args = [[_copy(arg, device) for arg in case.args] for case in cases]

    def everything(args, weights):
        return [_weighted(op(*each), w) for op, each, w in zip(ops, args, weights, strict=True)]

    results = run(form, everything, args, [[_copy(w, device) for w in each] for each in weights], dynamic=dynamic)
    failures = []
    for case, native, weight, given, result in zip(cases, natives, weights, args, results, strict=True):
        wide = [_copy(arg, widen=case.widen) for arg in case.args]
        expected = run("eager", lambda: _weighted(case.reference(*wide), weight))  # noqa: B023
        pairs = [
            (f"output {k}", a, b, n.dtype) for k, (a, b, n) in enumerate(zip(result, expected, native, strict=True))
        ]
        for k, (mine, theirs) in enumerate(zip(given, wide, strict=True)):
            if isinstance(mine, torch.Tensor) and mine.requires_grad:
                grads = [torch.zeros_like(t) if t.grad is None else t.grad for t in (mine, theirs)]
                pairs.append((f"gradient {k}", *grads, mine.dtype))
        involved = [t.dtype for t in (*native, *case.args) if isinstance(t, torch.Tensor)]
        for what, actual, wanted, dtype in pairs:
            loosest = max(TOLERANCES.get(each, 0) for each in involved) if dtype.is_floating_point else 0
            tolerance = max(case.tolerance, loosest)
            try:
                assert actual.dtype == dtype, f"the dtype is {actual.dtype}, not {dtype}"
                actual = actual.detach().cpu().to(wanted.dtype)
                torch.testing.assert_close(actual, wanted.detach(), rtol=tolerance, atol=tolerance, equal_nan=True)
            except AssertionError as error:
                failures.append(f"{case.name}, {what}: {' '.join(str(error).split())}")
    assert not failures, "\n".join(failures)


def refusal(call):
    """The message of the toolkit error that `call` raises. It is a few lines."""
    with pytest.raises(tk.ToolkitError) as caught:
        call()
    assert len(str(caught.value).splitlines()) <= 4
    return str(caught.value)
