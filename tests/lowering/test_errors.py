"""A wrong definition or call gets a few lines that name the op, the user's line and the way out."""

import math

import pytest
import torch

import toolkit as tk
from tests.lowering.harness import refusal
from toolkit import ops

X, M = torch.randn(4), torch.randn(4, 3)


def returns_nothing(x):
    x + 1


POINTWISE = [
    (lambda v: v if v > 0 else 0, "ops.where"),  # L7
    (lambda v: max(v, 0), "ops.maximum"),
    (lambda v: (v > 0) and (v < 1), "ops.where"),
    (lambda v: v in {1, 2}, "ops.where"),
    (lambda v: math.exp(v), "ops.exp"),  # L9
    (lambda v: ops.tahn(v), "Did you mean ops.tanh?"),
    (lambda v: ops.to_dtype(v, torch.int32), "Did you mean ops.cast?"),
    (lambda v: int(v), "ops.cast"),
    (lambda v: v >> 1, "needs integers"),
    (lambda v: v * X, "Pass it to the op as an argument"),
    (lambda v: torch.cumsum(v, 0), "not part of the language"),
    (lambda v: v[0], "@tk.define"),
    (lambda v: ops.where(v, 1, 2), "c != 0"),
    (lambda v: ops.bitcast(v, torch.int64), "one width"),
    (lambda v: v * undefined, "NameError"),  # noqa: F821
    (lambda v: torch.add(v, v, alpha=2), "ops.add() got an unexpected keyword argument 'alpha'"),
    (returns_nothing, "`return` missing"),
]
DEFINED = [
    (lambda x: tk.compute(4, lambda i: 0 if i == 0 else x[i, 0]), "ops.where"),  # L7
    (lambda x: tk.compute(4, lambda i: x[i]), "x has 2 dimension(s), and is indexed with 1"),  # L9
    (lambda x: tk.compute(x.shape, lambda i: x[i, 0]), "The shape has 2 dimension(s)"),
    (lambda x: tk.compute(4, lambda i: x[i, 0] * 2.5, dtype=torch.int32), "declares int32"),  # L10
    (lambda x: tk.compute(4, lambda i: x[i / 2, 0]), "must be an integer"),
    (lambda x: x[0, 0, :], "x has 2 dimension(s), and is indexed with 3"),
    (lambda x: tk.compute(2, lambda i: x[i : i + 2, 0][0]), "a window that moves"),
    (lambda x: x[::0], "step of zero"),
    (lambda x: x.reshape(5, -1), "cannot be reshaped to (5, -1)"),
    (lambda x: x.sum(1), "Use ops.reduce"),
    (lambda x: tk.compute(-1, lambda i: 0), "negative length"),
    (lambda x: tk.compute(4, lambda i: ops.reduce("sum", i, lambda k: x[k, 0])), "ops.masked"),
    (lambda x: ops.reduce("mean", 4, lambda k: x[k, 0]), "It has sum, prod"),
    (lambda x: ops.reduce("max", 0, lambda k: x[k, 0]), "length 0"),
    (lambda x: tk.compute(4, lambda i: ops.masked(i > 0, x[i - 1, 0])), "lambda: x[i]"),
    (lambda x: tk.compute(4, lambda i: ops.masked(i > 0, lambda: i, 0.5)), "cannot hold the fill value"),
    (lambda x: ops.scan(lambda a, b: a + b * x[0, 0], x), "two arguments alone"),
    (lambda x: ops.scatter_add(4, 4, lambda i: x[i, 0]), "(index, value)"),
    (lambda x: tk.compute(5, lambda i: x[i, 0]), "index 4 is out of range for dimension 0 of x"),
    (lambda x: tk.compute(4, lambda i: ops.check(x[i, 0] > 99, "too small")), "too small"),
]


@pytest.mark.parametrize(("function", "advice"), POINTWISE + DEFINED, ids=[advice for _, advice in POINTWISE + DEFINED])
def test_a_wrong_definition_is_refused_at_its_line(function, advice):
    make, arg = (tk.pointwise, X) if (function, advice) in POINTWISE else (tk.define, M)
    message = refusal(lambda: make(function, name="mine")(arg))
    assert message.startswith("mine: ") and advice in message
    assert f"test_errors.py:{function.__code__.co_firstlineno}: " in message


@pytest.mark.contract
@pytest.mark.parametrize("fullgraph", [False, True])
def test_the_error_is_the_same_under_compile(fullgraph):
    op = tk.pointwise(lambda v: v if v > 0 else 0, name="branching")
    with pytest.raises(tk.ToolkitError, match="branching: Python cannot branch") as caught:
        torch.compile(lambda x: op(x) + 1, fullgraph=fullgraph)(X)
    assert len(str(caught.value).splitlines()) < 20


@tk.pointwise
def scaled(x, y, by: int = 2):
    return x * y * by


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda: scaled(X), "argument: 'y'. Its parameters are (x, y, by=2)"),
        (lambda: scaled(X, X, 1, 2), "but 4 were given"),
        (lambda: scaled(X, X, size=3), "unexpected keyword argument 'size'"),
        (lambda: scaled(X, X, by=2.5), "by is annotated int"),
        (lambda: scaled(X, [1.0]), "y must be a tensor"),
        (lambda: scaled(1, 2), "none of its arguments"),
        (lambda: scaled(X, M), "do not broadcast"),
        (lambda: scaled(X, X.to("meta")), "cpu and meta"),
        (lambda: scaled(X, X.cfloat()), "complex64"),
        (lambda: tk.pointwise(lambda *x: x), "Name each parameter"),
        (lambda: tk.pointwise(lambda: 1), "no tensor parameter"),
        (lambda: tk.pointwise(3), "Python function"),
        (lambda: tk.pointwise(lambda x: x, tolerance=1e-3), "(rtol, atol)"),
        (lambda: tk.compute(3, lambda i: i), "@tk.define"),
        (lambda: scaled.register_fake(torch.empty_like), "from its definition"),
    ],
)
def test_a_wrong_call_is_refused(call, advice):
    assert advice in refusal(call)


@pytest.mark.contract
def test_keywords_and_defaults_bind_alike_under_compile():
    @tk.pointwise
    def affine(x, bias=None, *, by: int, power: int = 2):
        return x**power * by + (0 if bias is None else bias)

    def calls(x):
        return affine(x, by=3), affine(by=2, bias=x, x=x, power=1)

    for form in (calls, torch.compile(calls, backend="eager", fullgraph=True)):
        torch.testing.assert_close(form(X), (3 * X**2, 3 * X))
    for form in (affine, torch.compile(lambda *args: affine(*args), backend="eager")):
        assert "(x, bias=None, *, by, power=2)" in refusal(lambda: form(X, X, 3))  # noqa: B023


def test_a_kernel_of_an_op_points_at_its_caller_or_else_at_its_definition():
    def model(x):
        return scaled(x, x)

    for function, args, text in ((model, (X,), "return scaled(x, x)"), (scaled, (X, X), "@tk.pointwise")):
        [origin] = tk.inspect(function, *args, target="h100").kernels[0].origins
        assert (origin.place.file, origin.place.text) == ("test_errors.py", text)


@pytest.mark.parametrize(
    ("backward", "advice"), [(lambda g, x, y: g, "1 gradient(s) for 2"), (lambda g, x, y: (g[:2], g), "shape (2,)")]
)
def test_a_wrong_backward_is_refused(backward, advice):
    op = tk.pointwise(lambda x, y: x * y, backward=backward)
    assert advice in refusal(lambda: op(X.clone().requires_grad_(), X).sum().backward())
