"""A swap for an equal op never changes what a model computes: a place is swapped rightly, or left with a reason."""

import operator
import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import toolkit as tk
from tests.lowering.harness import randn, refusal
from toolkit.errors import ToolkitWarning
from toolkit.lowering.substitution import Rules
from toolkit.lowering.swapping import Rule

aten = torch.ops.aten


def compare(model, swaps, *, dynamic=False, backward=False, note=""):
    """Run `model` eagerly and with swaps on a (4, 4) pair, compare results and inputs, and give what was swapped."""
    rules, counts = Rules(tuple(Rule(*pair) for pair in swaps.items())), Counter()

    def backend(module, inputs):
        for each in module.modules():
            counts.update(rules.rewrite(each.graph))
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs) if backward else module.forward

    torch._dynamo.reset_code_caches()
    found = []
    for function in (torch.compile(model, backend=backend, dynamic=dynamic), model):
        inputs = [randn(4, 4, dtype=torch.float64, grad=backward, seed=seed) for seed in (0, 1)]
        torch.manual_seed(0)
        result = function(*inputs)
        gradients = torch.autograd.grad(result.sin().sum(), inputs, materialize_grads=True) if backward else ()
        found.append((result, inputs, gradients))
    torch.testing.assert_close(*found, equal_nan=True, msg=lambda text: f"{text}\n{note}")
    return rules.report(counts, has_run=True).swaps


def softmax(x, dim=-1):
    return x.exp() / x.exp().sum(dim, keepdim=True)


def where(condition, a, b):
    return condition * a + ~condition * b


def batch_norm(x, mean, variance, weight=None, bias=None, training=False, momentum=0.1, eps=1e-5):
    return F.batch_norm(x, mean, variance, weight, bias, training, momentum, eps)


def stateless_norm(x, mean, variance, weight, bias, training):
    return F.batch_norm(x, None, None, weight, bias, training)


def training_norm(x, y):
    mean, variance = y[0].clone(), y[1].exp()
    return F.batch_norm(x, mean, variance, training=True) + mean + variance


def statements(*lines):
    """A function of x and y from lines of code, the last of which is its result."""
    scope = {"torch": torch, "F": F, "aten": aten}
    exec("def model(x, y):\n" + "".join(f"    {line}\n" for line in lines[:-1]) + f"    return {lines[-1]}", scope)
    return scope["model"]


TANH = {torch.tanh: lambda x: 2 * (2 * x).sigmoid() - 1}
ADD = {torch.add: lambda a, b, alpha=1: a - (-alpha) * b}
SUB = {torch.sub: lambda a, b: a + -b}
SILU = {lambda x: x * x.sigmoid(): lambda x: F.silu(x)}
SQUARE = {lambda x: x * x: lambda x: x.square()}
WHERE = {lambda c, a, b: torch.where(c, a, b) * 2: lambda c, a, b: where(c, a + a, b + b)}
TRANSPOSED = {torch.t: lambda x: x.t().clone()}
DROPPED = {lambda x: F.dropout(x) * 2: lambda x: F.dropout(x * 2)}
NATIVE_NORM = "torch.batch_norm(x, y[0], y[1], y[2], y[3].exp(), False, 0.1, 1e-3, False)"

SWAPPED = {
    "axis": ({torch.softmax: softmax}, "x.softmax(axis=0)"),
    "dtype": ({F.softmax: lambda x, dim, to: softmax(x.to(to), dim)}, "x.softmax(0, torch.float32)"),
    "dtype in a subgraph": (
        {lambda x: F.softmax(x, -1, dtype=torch.float32).to(x.dtype): lambda x: x.float().softmax(-1)},
        "F.softmax(x, dim=1, dtype=torch.float32).to(x.dtype)",
    ),
    "no signature": ({torch.einsum: lambda text, a, b: a @ b}, "torch.einsum('ij,jk->ik', x, y)"),
    "a list": ({torch.cat: lambda parts, dim=1: torch.concat(parts, dim)}, "torch.cat([x, y])"),
    "an implicit dim": ({torch.softmax: softmax}, "F.softmax(x.view(2, 2, 4))"),
    "keepdims": ({torch.sum: lambda x, dim, keepdim=False: x.mean(dim, keepdim) * 4}, "x.sum(axis=1, keepdims=True)"),
    "x1 and x2": (SUB, "torch.sub(x2=x, x1=y)"),
    "x": (TANH, "torch.tanh(x=x)"),
    "alpha": (ADD, "x.add(y, alpha=3)"),
    "a reflected operator": (SUB, "2 - x"),
    "a reflected method": (SUB, "x.__rsub__(y)"),
    "an operator for a pattern": ({operator.sub: lambda a, b: a + -b}, "torch.subtract(other=x, input=y)"),
    "a method with another order": ({torch.where: where}, "x.where(x > 0, y)"),
    "a method for a pattern": ({torch.Tensor.where: lambda a, c, b: where(c, a, b)}, "torch.where(x > 0, x, y)"),
    "another order in a subgraph": (WHERE, "x.where(x > 0, y) * 2"),
    "torch.batch_norm": ({F.batch_norm: batch_norm}, NATIVE_NORM),
    "F.batch_norm": (
        {torch.batch_norm: lambda x, w, b, m, v, training, momentum, eps, cudnn: (x - m) / (v + eps).sqrt() * w + b},
        "F.batch_norm(x, y[2], y[3].exp(), y[0], y[1])",
    ),
    "running statistics": ({F.batch_norm: batch_norm}, training_norm),
    "layer_norm": (
        {F.layer_norm: lambda x, shape, weight, bias, eps=1.0: F.layer_norm(x, shape, None, None, eps) * weight + bias},
        "torch.layer_norm(x, (4,), y[0], y[1])",
    ),
    "embedding": ({F.embedding: lambda ids, table: table[ids]}, "torch.embedding(x, y.argmax(0))"),
    "another default": ({F.leaky_relu: lambda x, negative_slope=0.5: x.maximum(x * negative_slope)}, "F.leaky_relu(x)"),
    "another position": ({torch.clamp: lambda x, max=None, min=None: x.clip(min, max)}, "x.clamp(min=0.1)"),
    "an overload": ({lambda a, b: torch.max(a, b): lambda a, b: a.maximum(b)}, "x.max(other=y)"),
    "a parameter for dim": ({lambda x, dim: x.softmax(dim): softmax}, "F.softmax(x, dim=0)"),
    "several results": ({torch.max: lambda x, dim: (x.amax(dim), x.argmax(dim))}, "x.max(dim=1).values"),
    "sizes one by one": ({torch.reshape: lambda x, shape: x.view(shape)}, "x.reshape(2, 8)"),
    "a shorthand for a pattern": ({torch.square: lambda x: x * x}, "x.square()"),
    "type_as": ({lambda x, y: x.float().type_as(y): lambda x, y: x.float().to(y.dtype)}, "x.float().type_as(y)"),
    "in place through a view": (ADD, "a = x.clone()", "a[1:].add_(y[1:], alpha=2)", "a"),
    "in place on itself": ({torch.mul: lambda a, b: a / (1 / b)}, "a = x.clone()", "a.mul_(a.detach().clone())", "a"),
    "inplace=True": ({F.relu: lambda x: x * (x > 0)}, "a = x.clone()", "F.relu(a.t(), True)", "a"),
    "a replacement that writes": ({torch.tanh: lambda x: x.tanh_()}, "a = x + y", "a.tanh() + a"),
    "a replacement that returns its input": ({torch.clone: lambda x: x}, "a = x + y", "a.clone().mul_(2) + a"),
    "a replacement with other strides": ({torch.tanh: lambda x: x.t().contiguous().tanh().t()}, "x.tanh().view(16)"),
    "a write to what a backward saved": ({torch.neg: lambda x: -x.exp().log()}, "a = x + y", "b = -a", "a.mul_(2) + b"),
    "a view that is only read": (TRANSPOSED, "x.t() + y"),
    "one call twice": (SQUARE, "x.sin() * x.sin()"),
    "a whole match without gradients": (SILU, "with torch.no_grad(): a = x * x.sigmoid()", "a * x"),
    "autocast": (
        {F.linear: lambda x, w: x @ w.t()},
        "with torch.autocast('cpu'): a = F.linear(x.bfloat16(), y.float())",
        "a",
    ),
    "a checkpoint": (TANH, lambda x, y: checkpoint(lambda x: x.tanh() * y, x, use_reentrant=False)),
    "a branch": (TANH, lambda x, y: torch.cond(y.sum() > 0, lambda x: x.tanh(), lambda x: x.sin(), (x,))),
    "vmap": (TANH, lambda x, y: torch.vmap(lambda row: row.tanh())(x)),
}

LEFT = {
    "out": ("out=", TANH, "a = torch.zeros_like(x)", "torch.tanh(x, out=a)", "a"),
    "out in a subgraph": ("out=", SILU, "a = torch.zeros_like(x)", "torch.mul(x, x.sigmoid(), out=a)", "a"),
    "alpha": ("alpha=3", SUB, "x.sub(y, alpha=3)"),
    "dtype": ("does not take", {torch.softmax: softmax}, "x.softmax(0, dtype=torch.float32)"),
    "rounding_mode": ("floor", {torch.div: lambda a, b: a * (1 / b)}, "x.div(y, rounding_mode='floor')"),
    "a number for a tensor": ("is a number", {torch.sub: lambda a, b: a.add(-b)}, "2 - x"),
    "another op of the same name": ("same meaning", {F.unfold: lambda x, *sizes: x}, "x.unfold(0, 2, 1)"),
    "another meaning of a number": (
        "same meaning",
        {F.embedding: lambda ids, table, padding: F.embedding(ids, table, padding)},
        "torch.embedding(x, y.argmax(0), -1)",
    ),
    "statistics that would be lost": ("updates an argument", {F.batch_norm: stateless_norm}, training_norm),
    "equal calls and a write": ("in-place", SQUARE, "a, b = x.sin(), x.sin()", "a[0] = 1", "a * b"),
    "equal calls around a write": ("in-place", SQUARE, "a = x.sin()", "x.t().add_(1)", "a * x.sin()"),
    "a write by keyword": ("in-place", SILU, "a = x.sigmoid()", "torch.neg(y, out=x)", "x * a"),
    "a write to a list": ("between", SILU, "a = x.sigmoid()", "torch._foreach_add_([x], 1)", "x * a"),
    "a write by inplace=True": ("in-place", SILU, "a = x.sigmoid()", "F.relu(a[0], True)", "x * a"),
    "a part in place": ("in-place", SILU, "x * x.sigmoid_()"),
    "a write through the result": ("shares memory", TRANSPOSED, "x.t()[0].zero_()", "x + y"),
    "a write under the result": ("shares memory", TRANSPOSED, "a = x.t()", "x.add_(1)", "a + y"),
    "a write after a graph break": (
        "shares memory",
        TRANSPOSED,
        *("a = x.t()", "torch._dynamo.graph_break()", "a.add_(1)", "x + y"),
    ),
    "a new shape in place": ("changes the shape", TRANSPOSED, "a = x + y", "a.t_()", "a"),
    "a mask that is used again": ("random", DROPPED, "a = F.dropout(x)", "a * 2 + a"),
    "one draw for two": (
        "random",
        {lambda x: torch.rand_like(x) - torch.rand_like(x): lambda x: -(torch.rand_like(x) - torch.rand_like(x))},
        *("a = torch.rand_like(x)", "a - a"),
    ),
    "grad mode": ("between its parts", SILU, "with torch.no_grad(): a = x.sigmoid()", "x * a"),
    "autocast": (
        "between its parts",
        {lambda a, b: (a @ b).float().exp(): lambda a, b: (a @ b).exp()},
        *("with torch.autocast('cpu'): a = x.float() @ y.float()", "a.float().exp()"),
    ),
}

UNMATCHED = {
    "two draws": (SQUARE, "torch.rand_like(x) * torch.rand_like(x)"),
    "two draws with another name": (SQUARE, "torch.poisson(x.exp()) * torch.poisson(x.exp())"),
    "alpha does not commute": ({lambda a, b: a.exp() + b: lambda a, b: b + a.exp()}, "y.add(x.exp(), alpha=2)"),
    "another default": ({lambda x: F.dropout(x): lambda x: F.dropout(x)}, "torch.dropout(x, 0.5, False)"),
    "an int for a float": ({lambda x: (x * 2).sum(): lambda x: x.sum() * 2}, "(x.long() * 2.0).sum()"),
    "a bool for an index": ({lambda x: x[1]: lambda x: x.select(0, 1)}, "x[True]"),
}


def model_of(lines):
    return statements(*lines) if isinstance(lines[0], str) else lines[0]


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize("case", SWAPPED)
def test_a_place_is_swapped_with_its_meaning(case):
    swaps, *lines = SWAPPED[case]
    has_gradient = "batch_norm" not in case and case != "running statistics"
    (swap,) = compare(model_of(lines), swaps, backward=has_gradient)
    assert (swap.matches, swap.skipped) == (1, ())


@pytest.mark.parametrize("case", LEFT)
def test_a_place_is_left_with_a_reason(case):
    reason, swaps, *lines = LEFT[case]
    (swap,) = compare(model_of(lines), swaps, backward=case == "grad mode")
    assert swap.matches == 0 and reason in swap.problem


@pytest.mark.parametrize("case", UNMATCHED)
def test_another_computation_does_not_match(case):
    swaps, *lines = UNMATCHED[case]
    assert compare(model_of(lines), swaps)[0].matches == 0


def adds_in_place(x):
    y = x.exp()
    y.add_(1)
    return y


def scales_without_gradient(x):
    with torch.no_grad():
        scale = x.amax()
    return x / scale


@pytest.mark.parametrize(
    ("pattern", "advice"),
    [(adds_in_place, "in place"), (lambda x: x.t().neg_() * x, "in place"), (scales_without_gradient, "grad mode")],
)
def test_a_pattern_with_effects_is_refused(pattern, advice):
    assert advice in refusal(lambda: tk.substitute(torch.sin, {pattern: torch.cos}))


@pytest.mark.contract
def test_inductor_compiles_swaps_in_place_and_in_subgraphs_and_a_later_place_is_warned_of():
    def model(x, into=None):
        a = x.clone()
        a[1:].tanh_()
        if into is not None:
            return torch.tanh(a, out=into)
        return checkpoint(torch.tanh, a, use_reentrant=False)

    fast, x = tk.substitute(model, TANH), randn(4, grad=False)
    torch.testing.assert_close(fast(x), model(x))
    assert fast.matches == {torch.tanh: 2}
    with pytest.warns(ToolkitWarning, match="out="):
        torch.testing.assert_close(fast(x, torch.empty(4)), model(x))


@pytest.mark.contract
def test_an_op_that_inductor_moves_before_a_cat_is_still_swapped():
    fast = tk.substitute(lambda x: torch.cat([x, -x]).tanh().sin(), {torch.tanh: torch.exp, torch.sin: torch.cos})
    x = randn(4, grad=False)
    torch.testing.assert_close(tk.emulate(fast, x), torch.cat([x, -x]).exp().cos())


# Each form takes (4, 4) tensors A, B and C. An expression gives another.
EXPRESSIONS = [
    *("A.tanh()", "torch.tanh(x=A)", "aten.tanh.default(A)", "torch.tanh(A, out=B.clone())", "A.sigmoid()"),
    *("A + B", "A.add(B, alpha=2)", "torch.add(x2=A, x1=B)", "1 - A", "A - B", "torch.sub(A, other=B, alpha=3)"),
    *("A * A", "A * B", "A * A.sigmoid()", "A.sin() * A.sin()", "A.sigmoid().mul(B)", "torch.zeros_like(A)"),
    *("A.softmax(axis=0)", "F.softmax(A, -1)", "A.sum(axis=0, keepdims=True) + B", "torch.sum(A, 1) + B"),
    *("A.where(B > 0, C) * 2", "torch.where(A > 0, other=B, input=C)", "A.clamp(max=0.5)", "torch.clip(A, -0.5)"),
    *("A.t()", "A.t().contiguous()", "A.contiguous()", "A.clone()", "A.reshape(16).view(4, 4)", "A[:]"),
    *("F.relu(A, inplace=True)", "F.relu(A)", "A.div(B.exp(), rounding_mode='floor')", "A / 3"),
]
WRITES = [
    *("A.add_(B.clone(), alpha=0.5)", "A[1:] = B[:3].clone()", "A.t()[0].tanh_()", "A *= 0.5", "A[:, 2].zero_()"),
    *("torch.tanh(B.clone(), out=A)", "A[0] -= 1", "A.clamp_(min=-0.3)", "torch._dynamo.graph_break()"),
]
EQUAL = {
    **TANH,
    **ADD,
    **SUB,
    **SILU,
    **SQUARE,
    **WHERE,
    **TRANSPOSED,
    lambda a, b: a.sigmoid() * b: lambda a, b: b / (1 + (-a).exp()),
    torch.softmax: softmax,
    torch.where: where,
    torch.sum: lambda x, dim, keepdim=False: x.mean(dim, keepdim) * 4,
    torch.clamp: lambda x, max=None, min=None: x.clip(min, max),
    torch.div: lambda a, b: a * (1 / b),
    torch.clone: lambda x: x,
    torch.reshape: lambda x, shape: x.clone().reshape(shape),
    torch.Tensor.contiguous: lambda x: x.clone(memory_format=torch.contiguous_format),
    F.relu: lambda x: x.clamp_(min=0),
}


def random_program(rng):
    names, lines = ["x", "y"], []
    for step in range(10):
        is_write = rng.random() < 0.3
        line = rng.choice(WRITES if is_write else EXPRESSIONS)
        for letter in "ABC":
            line = line.replace(letter, rng.choice(names[-4:]))
        lines.append(line if is_write else f"v{step} = {line}")
        names += [] if is_write else [f"v{step}"]
    return [*lines, f"[{', '.join(rng.sample(names, min(3, len(names))))}, {names[-1]}]"]


def test_random_programs_with_views_writes_and_keywords_equal_eager():
    swapped = left = 0
    for seed in range(60):
        lines = random_program(random.Random(seed))
        swaps = compare(statements(*lines), EQUAL, dynamic=seed % 10 == 0, note="\n".join(lines))
        swapped += sum(swap.matches for swap in swaps)
        left += sum(len(swap.skipped) for swap in swaps)
    assert swapped > 300 and left > 30, (swapped, left)
