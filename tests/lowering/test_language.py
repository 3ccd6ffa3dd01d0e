"""Updates in place, text arguments, compiled forward mode, and gradients at kinks."""

import itertools
import math
import operator

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import toolkit as tk
from tests.lowering.harness import Case, check, each_form, randn, refusal, run
from toolkit import ops

AUGMENTED = [
    "iadd",
    "isub",
    "imul",
    "itruediv",
    "ifloordiv",
    "imod",
    "ipow",
    "iand",
    "ior",
    "ixor",
    "ilshift",
    "irshift",
]


def descend(p, g):
    p -= 0.5 * g
    return p


def through_another_name(p, g):
    q = p
    q += g


def assign_item(p, g):
    p[...] = g


def assign_data(p, g):
    p.data = p - g


UPDATES = [descend, through_another_name, assign_item, assign_data]
UPDATES += [lambda p, g, name=name: getattr(operator, name)(p, g) for name in AUGMENTED]
UPDATES += [lambda p, g: p.add_(g), lambda p, g: p.copy_(g), lambda p, g: torch.relu_(p)]
UPDATES += [lambda p, g: torch.add(p, g, out=p), lambda p, g: F.silu(p, inplace=True), lambda p, g: F.relu(p, True)]


@pytest.mark.parametrize("make", [tk.pointwise, tk.define])
def test_an_update_of_an_argument_is_refused_at_its_line(make):
    for update in UPDATES:
        op = make(lambda p, g: update(p, g))  # noqa: B023
        message = refusal(lambda: op(torch.ones(3), torch.ones(3)))  # noqa: B023
        assert "in place" in message and "test_language.py:" in message
    assert "p -= 0.5 * g" in refusal(lambda: make(descend)(torch.ones(3), torch.ones(3)))


@pytest.mark.parametrize("make", [tk.pointwise, tk.define])
def test_a_local_value_may_be_updated(make):
    same = make(lambda x: x)

    def total(x, n: int):
        n += 1
        a, b, c, d = x.clone(), x.float(), same(x), x * n
        a += x
        b *= 2
        c -= 1
        F.relu(d, inplace=True)
        return a + b + c + d + x

    x = randn(5, grad=False)
    torch.testing.assert_close(make(total)(x, 2), 6 * x - 1 + (3 * x).relu())


TEXTS = ["a\nb", "a\rb", 'say "x"', "'''", '"""', "back\\", "\\n\\N{", "*/ // #", "é\u2028\x0c", "{0} %s", "\nraise"]


@tk.pointwise
def scaled_by_text(x, text: str):
    return x * sum(map(ord, text))


@each_form
def test_a_text_argument_stays_text(form):
    def case(text):
        return Case(repr(text), lambda x: scaled_by_text(x, text), lambda x: x * sum(map(ord, text)), (randn(4),))

    check(form, [*map(case, TEXTS)])


def test_a_text_argument_stays_text_in_a_call_of_the_eager_form():
    @tk.pointwise
    def doubled(x, text: str):
        return ops.asm("add.f32 $0, $1, $1;", x) + sum(map(ord, text))

    results = run("cpp", lambda x: [doubled(x, text) for text in TEXTS], torch.ones(2))
    assert [result[0] for result in results] == [2 + sum(map(ord, text)) for text in TEXTS]
    in_cpp = torch.compile(lambda x: doubled(x, TEXTS[0]), options={"cpp_wrapper": True})
    assert "without cpp_wrapper" in refusal(lambda: in_cpp(torch.ones(2)))


@pytest.mark.contract
@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_forward_mode_compiles(backend):
    def derivatives(f, x):
        with forward_ad.dual_level():
            dual = forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent
        return dual, torch.func.jvp(f, (x,), (x.sin(),)), torch.func.jacfwd(f)(x)

    cube, x = tk.pointwise(lambda x: x * x * x), randn(3, grad=False)
    compiled = torch.compile(lambda x: derivatives(cube, x), backend=backend, fullgraph=True)
    torch.testing.assert_close(compiled(x), derivatives(lambda x: x**3, x))


def test_a_refusal_under_compile_leaves_forward_mode_working():
    own, x = tk.pointwise(lambda x: x * 2, backward=lambda grad, x: grad), torch.ones(3)
    wrong = tk.pointwise(lambda x: x if x > 0 else -x)
    for op, advice in ((own, "a backward of its own"), (wrong, "ops.where")):
        torch.compiler.reset()
        assert advice in refusal(lambda: torch.compile(lambda x: torch.func.jvp(op, (x,), (x,)))(x))  # noqa: B023
        assert torch.func.jvp(torch.exp, (x - 1,), (x,))[1].tolist() == [1, 1, 1]


KINKS = {
    "numbers": lambda x, low, high: x.clamp(0, 1),
    "equal numbers": lambda x, low, high: torch.clip(x, 1.0, 1.0),
    "a low number": lambda x, low, high: x.clamp_min(0),
    "a high number": lambda x, low, high: x.clamp_max(1),
    "tensors": lambda x, low, high: torch.clamp(x, low, high),
    "a low tensor": lambda x, low, high: x.clamp(min=low),
    "a high tensor": lambda x, low, high: torch.clamp_max(x, high),
    "extremes": lambda x, low, high: torch.minimum(torch.maximum(x, low), high),
    "relu and abs": lambda x, low, high: torch.relu(x) + low.abs(),
    "atan2": lambda x, low, high: torch.atan2(x, low),
}


@each_form
def test_gradients_at_kinks_are_those_of_the_running_torch(form):
    points = torch.tensor(list(itertools.product([0, 1, 2, math.nan], repeat=3))).T
    args = tuple(each.clone().requires_grad_() for each in points)
    check(form, [Case(name, tk.pointwise(function), function, args) for name, function in KINKS.items()])
