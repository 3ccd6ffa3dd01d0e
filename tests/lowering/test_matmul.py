"""Contractions: their values, what they compile to, and the int4 linear layer."""

import pytest
import torch
import torch.nn.functional as F

import toolkit as tk
from tests.lowering.harness import Case, check, each_form, randn, refusal
from toolkit import library, ops

BF16 = torch.bfloat16
product = tk.define(lambda a, b: a @ b, name="product")


@tk.define
def linear_gelu(x, weight, bias):
    return ops.gelu(x @ weight.T + bias)


@tk.define
def scores(q, k, scale):
    def element(i, h, j):
        return ops.reduce("sum", q.shape[2], lambda d: q[i, h, d].tanh() * scale[i, j] * k[j, h, d] * k[j, h, d])

    return tk.compute((q.shape[0], q.shape[1], k.shape[0]), element)


def plain_scores(q, k, scale):
    return torch.einsum("ihd,jhd,ij->ihj", q.tanh(), k * k, scale)


def int4_case(name, *rows):
    weight = randn(24, 64, grad=False)
    packed, scales = library.quantize_int4(weight, 32)
    steps = scales.repeat_interleave(32, 1)
    reference = lambda x, packed, scales: F.linear(x, (weight / steps).round() * scales.repeat_interleave(32, 1))
    return Case(name, library.int4_linear, reference, (randn(*rows, 64), packed, scales.requires_grad_()))


@each_form
def test_values_and_gradients(form):
    layer = randn(2, 9, 20), randn(17, 20), randn(17)
    cases = [
        Case("a layer", linear_gelu, lambda *args: F.gelu(F.linear(*args)), layer),
        Case("a sum of products", scores, plain_scores, (randn(6, 2, 16), randn(18, 2, 16), randn(6, 18))),
        Case("bfloat16", product, torch.matmul, (randn(16, 17, dtype=BF16), randn(17, 18, dtype=BF16)), 5e-2),
        int4_case("int4, one row"),
        int4_case("int4, many rows", 2, 8),
    ]
    check(form, cases[1:3] if form == "cpp" else cases)


def test_dynamic_sizes():
    check("emulated", [Case("product", product, torch.matmul, (randn(2, 9, 20), randn(20, 17)))], dynamic=True)


def test_pytorchs_rules_for_vectors_and_batches():
    shapes = [((20,), (20,)), ((20,), (3, 20, 6)), ((3, 6, 20), (20,)), ((2, 1, 6, 20), (3, 20, 7)), ((0, 20), (20, 6))]
    cases = [Case(str(pair), product, torch.matmul, (randn(*pair[0]), randn(*pair[1], seed=1))) for pair in shapes]
    integers = torch.arange(120).view(6, 20)
    cases += [Case("integers", product, torch.matmul, (integers.int(), integers.int().T))]
    cases += [Case("vmap", torch.vmap(product, (0, None)), torch.matmul, (randn(3, 6, 20), randn(20, 7)))]
    check("eager", cases)
    assert "cannot be multiplied" in refusal(lambda: product(integers, integers))
    assert "@tk.define" in refusal(lambda: tk.pointwise(lambda x: x @ x)(integers))


def test_second_derivatives_autocast_and_display():
    args = [randn(*shape, dtype=torch.float64) for shape in ((16, 17), (18, 17), (18,))]
    assert torch.autograd.gradcheck(linear_gelu, args, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(linear_gelu, args, fast_mode=True)
    a, b = randn(16, 17), randn(17, 18)
    with torch.autocast("cpu"):
        result = product(a, b)
    torch.testing.assert_close(result, a @ b)
    assert "mm" in repr(product.loop_ir(a, b))


def meta(*shape, dtype=BF16, grad=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=grad)


@pytest.mark.contract
def test_a_matmul_and_its_gradients_go_to_tensor_cores_with_no_copy():
    op = tk.define(lambda x, weight: x @ weight.T)
    compilation = tk.inspect(op, meta(2, 64, 256, grad=True), meta(512, 256, grad=True), target="h100", backward=True)
    assert len(compilation.extern_calls) == 3 and not compilation.kernels


@pytest.mark.contract
def test_a_template_takes_the_epilogue_and_has_its_blocks_tuned():
    args = meta(256, 256), meta(256, 256), meta(256)
    options = {"max_autotune": True, "max_autotune_gemm_backends": "TRITON"}
    space = {"BLOCK_M": [32, 64], "BLOCK_N": 64, "BLOCK_K": 32, "num_warps": 4, "num_stages": 2}
    tuning = tk.tune(linear_gelu, *args, target="h100", options=options, space=space, variants=False)
    [kernel] = tuning.kernels
    assert "tl.dot" in kernel.source and "erf" in kernel.source and {32, 64} <= set(tuning.trials["BLOCK_M"])


def test_few_rows_of_int4_are_one_kernel_that_never_stores_the_weights():
    args = meta(2, 8192), meta(8192, 1024, dtype=torch.int32), meta(8192, 64)
    compilation = tk.inspect(library.int4_linear, *args, target="h100")
    assert len(compilation.kernels) == 1 and not compilation.extern_calls
    assert "quantize_int4" in refusal(lambda: library.int4_linear(args[0], args[2], args[1]))
