"""Slices and reshapes of tensors in a definition, against NumPy and PyTorch."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import toolkit as tk
from tests.lowering.harness import Case, check, each_form, randn
from toolkit import ops

BOUNDS = st.none() | st.integers(-6, 6)
SLICES = st.builds(slice, BOUNDS, BOUNDS, st.sampled_from([None, 1, 2, 3, -1, -2]))
INDICES = st.lists(SLICES | st.integers(-2, 1) | st.sampled_from([None, "ids"]), max_size=3)


@settings(max_examples=60)
@given(INDICES, st.integers(0, 4))
def test_any_index_means_what_it_does_in_numpy(index, ellipsis):
    index = [*index[:ellipsis], *[...] * (ellipsis < 4), *index[ellipsis:]]
    x, ids = torch.arange(60).view(3, 4, 5), torch.tensor([[2, 0], [-1, 1]])
    pick = lambda x, ids: x[tuple(ids if each == "ids" else each for each in index)]
    np.testing.assert_array_equal(tk.define(pick)(x, ids).numpy(), pick(x.numpy(), ids.numpy()), strict=True)


def same(name, function, *args):
    return Case(name, tk.define(function, name=name), function, args)


@tk.define
def row_sums(x):
    return tk.compute(x.shape[0], lambda i: ops.reduce("sum", x.shape[1] // 2, lambda k: x[i][::-2][k]))


@each_form
def test_values_and_gradients(form):
    cases = [
        same("differences", lambda x: x[:, 1:] - x[:, :-1], randn(5, 8)),
        same("gated", lambda x: x[..., ::2] * x[..., 1::2].tanh(), randn(5, 8, dtype=torch.bfloat16)),
        same("outer", lambda x: x[0, :, None] * x.T[None, :3, -1], randn(5, 8)),
        same("rows", lambda x, ids: x[ids, 2:], randn(5, 8), torch.tensor([4, 0, 4])),
        same("reshaped", lambda x: (x.reshape(-1, 2, 4).mT.exp().reshape(-1), x.reshape(-1)), randn(5, 8)),
        Case("in an element", row_sums, lambda x: x[:, 1::2].sum(1), (randn(5, 8),)),
    ]
    check(form, cases[1::3] if form == "cpp" else cases, dynamic=form != "cpp")


def test_a_reshaped_result_is_a_new_tensor_and_costs_no_kernel():
    @tk.define
    def blocks(x):
        y = x.reshape(-1, 32)
        y = y / tk.compute((y.shape[0], 1), lambda b, _: ops.reduce("max", 32, lambda k: y[b, k]))
        return y.reshape(x.shape), y, x.reshape(-1)

    x = torch.rand(6, 64)
    assert len({each.data_ptr() for each in (x, *torch.compile(blocks)(x))}) == 4
    assert len(tk.inspect(lambda x: blocks(x)[0], x, target="h100").kernels) == 1
    torch.testing.assert_close(torch.vmap(blocks)(x)[0], blocks(x)[0])
