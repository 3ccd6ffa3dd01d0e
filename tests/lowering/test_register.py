"""Lowerings in Inductor's own IR, for ops that exist already."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor.ir import Pointwise
from torch._inductor.lowering import make_pointwise
from torch._inductor.virtualized import ops

import toolkit as tk
from tests.lowering.harness import refusal

X = torch.ones(4)


def custom_op(name, schema="(Tensor x) -> Tensor", function=lambda x: x * 2):
    op = torch.library.custom_op(f"test_register::{name}", function, mutates_args=(), schema=schema)
    op.register_fake(function)
    return op


def times(factor):
    return lambda x, **_: make_pointwise(lambda v: ops.mul(v, ops.constant(factor, torch.float32)))(x)


@pytest.mark.contract
def test_l4_the_latest_lowering_is_used_and_others_are_left_alone():
    op = custom_op("double")
    model, unrelated = torch.compile(lambda x: op(x), fullgraph=True), torch.compile(lambda x: x * 5.0)
    assert (model(X)[0], unrelated(X)[0]) == (2, 5)
    first = tk.register(op)(times(3))
    assert model(X)[0] == 3
    second = tk.register(torch.ops.test_register.double)(times(5))
    assert model(X)[0] == 5
    first.remove()
    assert model(X)[0] == 5 and not first.active
    second.remove()
    assert model(X)[0] == 2
    with torch.compiler.set_stance("fail_on_recompile"):
        unrelated(X)


@pytest.mark.contract
@pytest.mark.parametrize("collected", ["before", "after"])
def test_a_custom_op_that_is_defined_again_takes_the_lowering(collected):
    earlier = [custom_op(f"again_{collected}")]
    op = custom_op(f"again_{collected}")
    if collected == "before":
        earlier.clear()
        gc.collect()
    with tk.register(op, times(3)):
        earlier.clear()
        gc.collect()
        assert torch.compile(lambda x: op(x))(X)[0] == 3


@pytest.mark.contract
def test_l6_a_decomposed_op_takes_the_lowering():
    model, x = torch.compile(lambda x: F.gelu(x)), X.clone().requires_grad_()
    stock = model(x)
    with tk.register(torch.ops.aten.gelu, times(3)):
        assert model(x)[0] == 3
    counters.clear()
    assert torch.equal(model(x), stock)


@pytest.mark.contract
def test_a_piece_of_a_decomposition_is_noticed_and_a_plain_frame_is_spared():
    model, unrelated = torch.compile(lambda x: F.gelu(x)), torch.compile(lambda x: x * 5.0)
    assert (round(model(X)[0].item(), 2), unrelated(X)[0]) == (0.84, 5)
    with tk.register(torch.ops.aten.erf, times(2**0.5)), tk.register(torch.ops.aten.silu, times(3)):
        assert model(X)[0].item() == pytest.approx(1)  # x / 2 * (1 + erf(x / √2))
        with torch.compiler.set_stance("fail_on_recompile"):
            unrelated(X)


@pytest.mark.contract
def test_a_lowering_that_only_the_backward_uses():
    model, x = torch.compile(lambda x: x.sin()), X.clone().requires_grad_()
    slope = lambda: torch.autograd.grad(model(x).sum(), x)[0][0]
    assert slope() < 1
    with tk.register(torch.ops.aten.cos, times(3)):
        assert slope() == 3


@pytest.mark.parametrize(
    ("op", "advice"),
    [
        (torch.ops.aten.linear, "rewrites it into other ops"),
        (torch.ops.aten.tanh_, "in-place"),
        (torch.tanh, "torch.ops.aten.tanh"),
    ],
)
def test_l6_an_op_that_inductor_never_sees_is_refused(op, advice):
    assert advice in refusal(lambda: tk.register(op))


def without_broadcasting(a, b):
    load = a.make_loader()
    return Pointwise.create(device=a.get_device(), dtype=a.get_dtype(), inner_fn=load, ranges=a.get_size())


@pytest.mark.parametrize(
    ("lowering", "dtype", "advice"),
    [
        pytest.param(
            without_broadcasting,
            torch.float32,
            "shape (2, 1), but the op's fake says (2, 3)",
            marks=pytest.mark.contract,
        ),
        (
            lambda a, b: make_pointwise(ops.neg, override_return_dtype=torch.int32)(b),
            torch.float32,
            "gives torch.int32",
        ),
        (lambda a, b: times(2.5)(b), torch.int32, "declares torch.int32, but computes a float"),
        (lambda a, b: make_pointwise(lambda v: v if v > 0 else -v)(b), torch.float32, "ops.where"),
        (lambda a, b: None, torch.float32, "not a tensor"),
        (lambda a, b: a.nothing(), torch.float32, "AttributeError"),
    ],
)
def test_a_lowering_is_checked_against_the_fake(lowering, dtype, advice):
    torch._dynamo.reset_code_caches()
    op = custom_op("add", "(Tensor a, Tensor b) -> Tensor", torch.add)
    with tk.register(op, lowering):
        message = refusal(
            lambda: torch.compile(lambda a, b: op(a, b))(torch.ones(2, 1).to(dtype), torch.ones(2, 3).to(dtype))
        )
    assert message.startswith("The lowering of test_register.add") and advice in message
    assert "test_register.py:" in message


def test_l12_l13_arguments_arrive_whole_and_unpromoted():
    op = custom_op("mixed", "(Tensor x, Tensor at, *, float by=2.5) -> Tensor", lambda x, at, by=2.5: x * by)
    seen = []

    def lowering(x, at, *, by):
        seen.append((at.get_dtype(), by))
        return times(by)(x)

    with tk.register(op, lowering), torch._inductor.config.patch(force_disable_caches=False, fx_graph_cache=False):
        assert torch.compile(lambda x, at: op(x, at))(X.bfloat16(), torch.tensor([257]))[0] == 2.5
    assert seen == [(torch.int64, 2.5)]
