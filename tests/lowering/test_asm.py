"""Inline assembly: operands, packing, the CPU forms, and what is refused."""

import pytest
import torch

import toolkit as tk
from tests.lowering.harness import Case, check, each_form, randn, refusal
from toolkit import library, ops
from toolkit.lowering.asm_call import kernel_of
from toolkit.lowering.signature import TensorType

asm = tk.inline_asm
SEVERAL_LINES = """
    .reg .f32 t;          // it's a "temporary", \\n and ''' too
    /* a block
       comment */
    mul.f32 t, $1, $1;
    add.f32 $0, t, $1;
"""


def data(count, dtype):
    return (torch.arange(count) * 37 % 101).to(dtype)


def cases():
    half_add = asm("add.f16 $0, $1, $2;", "=h,h,h")
    pair_add = asm("add.f16x2 $0, $1, $2;", pack=2)
    split = asm("mov.b64 {$0, $1}, $2;", dtype=(torch.int32, torch.int32))
    two = torch.tensor([1.0, 2.0], dtype=torch.float16)
    wide = torch.tensor([1 << 40 | 5, -2, 7])
    exp2 = tk.pointwise(lambda x: ops.asm("ex2.approx.f32 $0, $1;", x * 0.5, reference=torch.exp2) * x, name="inner")
    return [
        Case("A2 halves", half_add, torch.add, (two, two)),
        Case("A3 lines, quotes and comments", asm(SEVERAL_LINES), lambda x: x * x + x, (randn(70, grad=False),)),
        Case("A4 pack=2 on 3", pair_add, torch.add, (data(3, torch.float16),) * 2),
        Case("A4 pack=2 on 1", pair_add, torch.add, (data(1, torch.float16),) * 2),
        Case("A4 pack=2, broadcast", pair_add, torch.add, (data(70, torch.float16), data(5, torch.float16)[:, None])),
        Case("A4 pack=4", asm("not.b32 $0, $1;", "=r,r", pack=4), torch.bitwise_not, (data(256, torch.uint8),)),
        Case("pack=2 of float32", asm("neg.f32 $0, $2; neg.f32 $1, $3;", pack=2), torch.neg, (data(9, torch.float32),)),
        Case("A5 two outputs", split, lambda x: (x.int(), (x >> 32).int()), (wide,)),
        Case("bfloat16", asm("neg.bf16 $0, $1;"), torch.neg, (data(9, torch.bfloat16),)),
        Case("float64", asm("add.f64 $0, $1, $2;"), torch.add, (data(9, torch.float64) / 7,) * 2),
        Case("r takes bits", asm("and.b32 $0, $1, 0x7fffffff;", "=r,r"), torch.abs, (randn(9, grad=False),)),
        Case(
            "integers", asm("popc.b32 $0, $1;"), lambda x: sum((x >> k) & 1 for k in range(8)), (data(9, torch.int32),)
        ),
        Case("cvt says its type", asm("cvt.rzi.s32.f32 $0, $1;"), lambda x: x.int(), (data(9, torch.float32) / 8,)),
        Case("impure", asm("mov.b32 $0, $1;", is_pure=False), lambda x: x, (data(9, torch.int32),)),
        Case("float32 code on halves", library.tanh_approx, torch.tanh, (randn(70, dtype=torch.bfloat16),)),
        Case("broadcast gradients", library.add_custom, torch.add, (randn(5, 1), randn(9))),
        Case("a number", lambda x: library.add_custom(x, 1), lambda x: x + 1, (randn(9),)),
        Case("in a definition", exp2, lambda x: torch.exp2(x * 0.5) * x, (randn(70),)),
        Case(
            "a reference outside the language",
            asm("max.f32 $0, $1, 0f00000000;", reference=lambda x: torch.nn.functional.threshold(x, 0, 0)),
            torch.relu,
            (randn(9),),
        ),
    ]


@pytest.mark.parametrize(
    "form", [pytest.param(f, marks=pytest.mark.contract) if f == "emulated" else f for f in each_form.args[1]]
)
def test_assembly_agrees_with_pytorch(form):
    check(form, cases())


def test_every_case_assembles_for_a_gpu():
    chosen = [case for case in cases() if "pack" in case.name or "A5" in case.name]
    ops_, args = [case.op for case in chosen], [case.args for case in chosen]
    kernels = tk.inspect(
        lambda args: [op(*each) for op, each in zip(ops_, args, strict=True)], args, target="a100"
    ).kernels
    assert all(kernel.registers for kernel in kernels)
    assert sum(kernel.source.count("mov.b64 {$0, $1}") for kernel in kernels) == 1  # A5: one call gives both


@pytest.mark.contract
def test_the_eager_gpu_kernel_is_right_when_emulated():
    op = asm("mov.b64 {$0, $1}, $2;", dtype=(torch.int32, torch.float32))
    call = op._definition.trace([TensorType((3,), torch.int64)]).assembly[0].data.call
    x, low, high = torch.tensor([0x3F800000_00000005] * 3), torch.empty(3, dtype=torch.int32), torch.empty(3)
    tk.emulate(kernel_of(call), x, low, high, 3, grid=(1,))
    assert (low.tolist(), high.tolist()) == ([5] * 3, [1.0] * 3)


F32, F16 = torch.ones(4), torch.ones(4, dtype=torch.float16)


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda: library.tanh_approx(F32.double()), "input 1 (operand $1) is float64"),  # A1
        (lambda: asm("mov.b32 $0, $1;", "=r,r", dtype=torch.int32)(F32.long()), "(operand $1) is int64"),
        (lambda: asm("add.f16 $0, $1, $1;")(F32.bfloat16()), "bfloat16, but `add.f16` takes f16"),
        (lambda: library.tanh_approx(F32.int()), "The reference gives float32"),
        (lambda: asm("neg.f32 $0, $1;", "=f,f")(F32.int()), "'f' is a float register"),
        (lambda: asm("not.b32 $0, $1;")(F32.byte()), "use pack=4"),
        (lambda: asm("add.f16 $0, $2, $3;", "=h,=h,h,h", pack=2)(F16), "1 register(s) of 32 bits, written '=r'"),  # A4
        (lambda: asm("mov.b32 $0, $1;", pack=3), "power of two"),
        (lambda: asm("tanh.aprox.f32 $0, $1;")(F32), "ptxas refuses"),  # A6
        (lambda: asm("neg.f32 $0, $1")(F32), "Is a ; or a } missing?"),
        (lambda: asm("add.f32 $0, $1, $3;", "=f,f"), "uses $3, but the constraints"),
        (lambda: asm("add.f32 $0, $1, $3;")(F32, F32), "operands up to $3"),
        (lambda: asm("neg.f32 $0, $1;", "=f,x"), "'x' is unknown"),
        (lambda: asm("neg.f32 $0, $1;", "f,=f"), "must start with the outputs"),
        (lambda: asm("neg.f32 $0, $1; '); import os; ('"), "outside a comment"),
        (lambda: asm("neg.f32 $0, $99999999;"), "limit is 32"),
        (lambda: asm(" // nothing"), "empty"),
        (lambda: asm("mov.u32 $0, %laneid;")(F32.int()), "reference="),
        (
            lambda: asm("neg.f32 $0, $1;")(F32.clone().requires_grad_()).sum().backward(),
            "no gradient without reference=",
        ),
    ],
)
def test_what_is_refused(call, advice):
    with pytest.raises(tk.ToolkitError) as caught:
        call()
    assert advice in str(caught.value) and len(str(caught.value).splitlines()) <= 5


@pytest.mark.parametrize(
    ("text", "target", "reason"),
    [
        pytest.param("tanh.approx.bf16 $0, $1;", "a100", "sm_90", marks=pytest.mark.contract),
        ("neg.bf16 $0, $1;", "mi300x", "the assembly is PTX, and the target is AMD's gfx942"),
    ],
)
def test_a6_the_target_is_checked(text, target, reason):
    with pytest.raises(tk.ToolkitError) as caught:
        tk.inspect(asm(text), F32.bfloat16(), target=target)
    assert reason in str(caught.value) and len(str(caught.value).splitlines()) <= 6


def test_amd_assembly_of_several_lines_compiles():
    op = asm("v_mul_f32 $0, $1, $1 ; a comment\nv_add_f32 $0, $0, $0", "=&v,v", reference=lambda x: 2 * x * x)
    assert op(F32)[0] == 2
    assert "v_add_f32" in tk.inspect(op, F32, target="mi300x").kernels[0].sass


@pytest.mark.gpu
def test_a_gpu_runs_the_assembly_and_not_the_reference():
    op = asm("neg.f32 $0, $1;", reference=torch.abs)
    for call in (op, torch.compile(op)):
        assert call(F32.cuda())[0] == -1
    assert "cuda:0" in refusal(lambda: library.add_custom(F32, F32.cuda()))
