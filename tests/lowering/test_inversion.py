"""The gradient of an index that can be inverted is a gather, and equals what autograd scatters."""

import functools
import random

import pytest
import torch

import toolkit as tk
from tests.lowering.harness import Case, check, each_form, randn
from toolkit import ops
from toolkit.lowering import derivative, ir, tracing
from toolkit.lowering.signature import TensorType

# Each is a function of an index and a length, and works on traced values and on tensors.
INDICES = {
    "rotation": lambda j, n: (j + n // 2) % n,
    "rotation back": lambda j, n: (j - 3) % n,
    "negative index": lambda j, n: j - n // 2,
    "flip": lambda j, n: n - 1 - j,
    "flip from the end": lambda j, n: -1 - j,
    "halves by where": lambda j, n: torch.where(j < n // 2, j + n // 2, j - n // 2),
    "pairs by xor": lambda j, n: j ^ 1,
    "pairs by parity": lambda j, n: j + 1 - 2 * (j % 2),
    "pairs by where": lambda j, n: torch.where(j % 2 == 0, j + 1, j - 1),
    "first of a pair": lambda j, n: j // 2 * 2,
    "second of a pair": lambda j, n: j | 1,
    "interleave": lambda j, n: j // 2 + j % 2 * (n // 2),
    "deinterleave": lambda j, n: j % (n // 2) * 2 + j // (n // 2),
    "either half": lambda j, n: j % (n // 2),
    "clamped shift": lambda j, n: torch.clamp(j + 1, max=n - 1),
    "reflection": lambda j, n: abs(j - 2),
}


def indexed(index, name="indexed"):
    op = tk.define(lambda x: tk.compute(x.shape, lambda i, j: x[i, index(j, x.shape[1])]), name=name)
    return op, lambda x: x[:, index(torch.arange(x.shape[1], device=x.device), x.shape[1])]


def scatters(op, *args):
    forward = op._definition.trace([TensorType(tuple(arg.shape), arg.dtype) for arg in args])
    grads = [ir.Array("input", out.shape, out.dtypes) for out in forward.outputs]
    backward = tracing.run("backward", lambda: derivative.gradients(forward, grads, forward.inputs[:1])[0])
    return any(array.kind == "scatter" for array in ir.arrays([backward]))


def masked_shift(x):
    return tk.compute(x.shape, lambda i, j: ops.masked(j >= 2, lambda: x[i, j - 2]))


def flat_transpose(x):
    return tk.compute(x.numel(), lambda k: x[k % x.shape[0], k // x.shape[0]])


def window(x):
    return tk.compute((x.shape[0], x.shape[1] - 2), lambda i, j: ops.reduce("sum", 3, lambda k: x[i, j + k] * (k + 1)))


def strided(x):
    return tk.compute((x.shape[1] // 2, x.shape[0]), lambda j, i: x[i, 2 * j + 1])


def diagonal(x):
    return tk.compute(x.shape[0], lambda i: x[i, i])


CASES = [Case(name, *indexed(index, name), (randn(3, 12),)) for name, index in INDICES.items()] + [
    Case(function.__name__, tk.define(function), reference, (randn(3, 12),))
    for function, reference in [
        (masked_shift, lambda x: torch.nn.functional.pad(x[:, :-2], (2, 0))),
        (flat_transpose, lambda x: x.T.flatten()),
        (window, lambda x: x[:, :-2] + 2 * x[:, 1:-1] + 3 * x[:, 2:]),
        (strided, lambda x: x[:, 1::2].T),
        (diagonal, lambda x: x.diagonal()),
    ]
]


@each_form
def test_gradients_equal_autograds(form):
    check(form, CASES)


@pytest.mark.parametrize(("form", "cases"), [("cpp", CASES[::5]), ("emulated", CASES)], ids=["cpp", "emulated"])
def test_gradients_under_dynamic_shapes(form, cases):
    check(form, cases, dynamic=True)


# An index that guards on an even length has a graph of its own, since its guard would hide one that another lacks.
@pytest.mark.parametrize("names", [("rotation", "halves by where"), ("either half",), ("interleave",)], ids=", ".join)
def test_one_dynamic_graph_is_right_for_other_lengths(names):
    torch._dynamo.reset_code_caches()
    cases = [case for case in CASES if case.name in names]
    indexing = [case.op for case in cases]
    compiled = torch.compile(
        lambda xs: [op(x) * x for op, x in zip(indexing, xs, strict=True)], dynamic=True, fullgraph=True
    )
    at_odd_lengths = "fail_on_recompile" if len(names) > 1 else "default"
    for length, stance in ((12, "default"), (7, at_odd_lengths), (20, "fail_on_recompile")):
        xs = [randn(3, length) for _ in cases]
        with torch.compiler.set_stance(stance):
            got = compiled(xs)
        wanted = [case.reference(x) * x for case, x in zip(cases, xs, strict=True)]
        torch.testing.assert_close(*(torch.autograd.grad([y.sum() for y in ys], xs) for ys in (got, wanted)))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_no_scatter_is_left_and_higher_derivatives_hold(case):
    assert not scatters(case.op, *case.args)
    x = randn(2, 6, dtype=torch.float64)
    assert torch.autograd.gradcheck(case.op, x, check_forward_ad=True, check_batched_grad=False, fast_mode=True)


def test_an_index_whose_gather_would_be_quadratic_stays_a_scatter():
    assert scatters(indexed(lambda j, n: j * 389 % n)[0], randn(2, 1000))
    assert scatters(indexed(lambda j, n: j * j % n)[0], randn(2, 1000))


def random_index(rng, depth):
    if depth == 0:
        return rng.choice(["i", "j", "j"])
    a, b, c = random_index(rng, depth - 1), random_index(rng, rng.randrange(depth)), rng.randint(1, 5)
    forms = [f"{a} + {b}", f"{a} - {b}", f"{a} * {c}", f"{c} - {a}", f"{a} - {c}", f"{a} // {c}", f"{a} % {c}"]
    forms += [f"{a} ^ {c}", f"{a} & {c - 3}", f"{a} | {c}", f"{a} >> 1", f"abs({a})", f"torch.minimum({a}, {b})"]
    forms += [f"torch.where({b} < {c}, {a}, {b} + 1)", f"torch.where({b} % 2 == 0, {a}, -{a})", f"{a} + ({b} > {c})"]
    return f"({rng.choice(forms)})"


def test_random_indices():
    rng, gathers = random.Random(0), 0
    for _ in range(150):
        source = f"lambda i, j: ({random_index(rng, rng.randrange(3))}, {random_index(rng, rng.randint(1, 3))})"
        index, loop = eval(source), (rng.randint(1, 5), rng.randint(1, 9))
        at = torch.broadcast_tensors(*index(*torch.meshgrid(*map(torch.arange, loop), indexing="ij")))
        x = randn(*(max(each.max() + 1, -each.min()).item() + rng.randrange(2) for each in at), dtype=torch.float64)
        op = tk.define(lambda x: tk.compute(loop, lambda i, j: x[index(i, j)]))  # noqa: B023
        weights = randn(*loop, dtype=torch.float64, grad=False)
        got, wanted = (torch.autograd.grad(y, x, weights) for y in (op(x), x[tuple(at)]))
        torch.testing.assert_close(got, wanted, msg=f"{source} over {loop} of {x.shape}")
        gathers += not scatters(op, x)
    assert gathers > 120


def halves(x, cos, sin):
    def element(b, s, j):
        half = x.shape[2] // 2
        turned = ops.where(j < half, -x[b, s, (j + half) % x.shape[2]], x[b, s, j - half])
        return x[b, s, j] * cos[s, j % half] + turned * sin[s, j % half]

    return tk.compute(x.shape, element)


def halves_by_masks(x, cos, sin):
    def element(b, s, j):
        half = x.shape[2] // 2
        turned = ops.masked(j >= half, lambda: x[b, s, j - half]) - ops.masked(j < half, lambda: x[b, s, j + half])
        return x[b, s, j] * cos[s, j % half] + turned * sin[s, j % half]

    return tk.compute(x.shape, element)


def halves_by_pairs(x, cos, sin):
    def element(b, s, j):
        half = x.shape[2] // 2
        k = j % half
        first, second = x[b, s, k], x[b, s, k + half]
        return ops.where(j < half, first * cos[s, k] - second * sin[s, k], second * cos[s, k] + first * sin[s, k])

    return tk.compute(x.shape, element)


def interleaved(x, cos, sin):
    def element(b, s, j):
        return x[b, s, j] * cos[s, j // 2] + ops.where(j % 2 == 0, -1, 1) * x[b, s, j ^ 1] * sin[s, j // 2]

    return tk.compute(x.shape, element)


def interleaved_by_pairs(x, cos, sin):
    def element(b, s, j):
        k = j // 2
        even, odd = x[b, s, 2 * k], x[b, s, 2 * k + 1]
        return ops.where(j % 2 == 0, even * cos[s, k] - odd * sin[s, k], odd * cos[s, k] + even * sin[s, k])

    return tk.compute(x.shape, element)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_backward_of_rope_is_one_launch(dynamic):
    ropes = [*map(tk.define, [halves, halves_by_masks, halves_by_pairs, interleaved, interleaved_by_pairs])]
    meta = functools.partial(torch.empty, dtype=torch.bfloat16, device="meta")
    # Each has inputs and a batch size of its own, so that no two fuse.
    args = [(meta(32 + k, 512, 128).requires_grad_(), meta(512, 64), meta(512, 64)) for k in range(len(ropes))]

    def model(args):
        return [rope(*each) for rope, each in zip(ropes, args, strict=True)]

    compilation = tk.inspect(model, args, target="h100", backward=True, dynamic=dynamic)
    for kernel in compilation.kernels:
        assert (kernel.kind, kernel.atomic_adds) == ("pointwise", 0)
        assert len({origin.op for origin in kernel.origins if "toolkit" in origin.op}) == 1
    assert sum(len(kernel.launches) for kernel in compilation.kernels) == 2 * len(ropes)
    assert not compilation.extern_calls
