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


@tk.define
def mean_product(a, b):
    """In float16 the sum alone overflows, and what is left of it after the subtraction would be lost."""
    size = *a.shape[:-1], b.shape[-2]
    return tk.compute(
        size, lambda *i: ops.reduce("sum", 32, lambda k: a[*i[:-1], k] * b[*i[:-2], i[-1], k]) / 32 - 4096
    )


@each_form
def test_a_sum_of_products_is_not_rounded_before_what_follows(form):
    plain = lambda a, b: (a.double() @ b.double().mT / 32 - 4096).to(a.dtype)
    near_64 = lambda *shape: (64 + randn(*shape, 32, grad=False)).half()
    shapes = [((6,), (7,)), ((2, 6), (2, 7))]
    check(form, [Case(str(a), mean_product, plain, (near_64(*a), near_64(*b))) for a, b in shapes])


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
    @tk.define
    def summed(x, w):
        return tk.compute(
            (x.shape[0], w.shape[0]), lambda i, j: ops.reduce("sum", x.shape[1], lambda k: x[i, k] * w[j, k])
        )

    linear = tk.define(lambda x, weight: x @ weight.T)
    args = [meta(*shape, grad=True) for shape in ((2, 64, 256), (512, 256), (64, 32), (48, 32))]
    compilation = tk.inspect(lambda *a: (linear(*a[:2]), summed(*a[2:])), *args, target="h100", backward=True)
    assert len(compilation.extern_calls) == 6 and not compilation.kernels


@pytest.mark.contract
def test_a_template_takes_the_epilogue_and_has_its_blocks_tuned():
    args = meta(256, 256), meta(256, 256), meta(256)
    options = {"max_autotune": True, "max_autotune_gemm_backends": "TRITON"}
    space = {"BLOCK_M": [32, 64], "BLOCK_N": 64, "BLOCK_K": 32, "num_warps": 4, "num_stages": 2}
    tuning = tk.tune(linear_gelu, *args, target="h100", options=options, space=space, variants=False)
    [kernel] = tuning.kernels
    assert "tl.dot" in kernel.source and "erf" in kernel.source and {32, 64} <= set(tuning.trials["BLOCK_M"])


@tk.define
def int8_linear(x, codes, scales, bias):
    weight = tk.compute(codes.shape, lambda j, k: codes[j, k] * scales[j, k // 32])
    return x @ weight.T + bias


@pytest.mark.contract
@pytest.mark.parametrize("form", ["emulated", pytest.param("cuda-compiled", marks=pytest.mark.gpu)])
def test_a_packed_operand_is_unpacked_inside_the_matmul(form):
    half = lambda *shape: randn(*shape, dtype=torch.float16, grad=False)
    weight, x = half(2830, 256) / 16, half(7, 256)
    packed, scales = library.quantize_int4(weight, 64)
    codes = (weight * 400).char()[:, 64:]
    unpacked = lambda x, codes, scales, bias: F.linear(x, codes * scales.repeat_interleave(32, 1), bias)
    cases = [
        Case("int4", library.int4_linear, library.int4_linear.reference, (x, packed, scales), 1e-2),
        Case("int8", int8_linear, unpacked, (x[:, 64:], codes, half(2830, 6) / 400, half(2830)), 1e-2),
    ]
    check(form, cases)
    compilation = tk.inspect(lambda: [case.op(*case.args) for case in cases], target="h100")
    assert ["tl.dot" in kernel.source for kernel in compilation.kernels] == [True, True]


def test_few_rows_of_int4_are_one_kernel_that_never_stores_the_weights():
    args = meta(2, 8192), meta(8192, 1024, dtype=torch.int32), meta(8192, 64)
    compilation = tk.inspect(library.int4_linear, *args, target="h100")
    assert len(compilation.kernels) == 1 and not compilation.extern_calls
    assert "quantize_int4" in refusal(lambda: library.int4_linear(args[0], args[2], args[1]))
