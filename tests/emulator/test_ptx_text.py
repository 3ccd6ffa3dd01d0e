"""The parser's errors, Triton's operand rules, and the forms that only Blackwell has."""

import math
import random
import re

import pytest
import torch

import toolkit as tk
from tests.emulator.ptx_cases import PROGRAMS
from toolkit.emulator.ptx import PtxError, approximate_instructions, evaluate

X = torch.tensor([1.0, -2.0, 0.5])
F32 = [torch.float32]


@pytest.mark.parametrize(
    ("asm", "says"),
    [
        ("ld.global.f32 $0, [$1];", "ld.global.f32 is a memory instruction"),
        ("shfl.sync.bfly.b32 $0, $1, 1, 31, -1;", "shfl.sync.bfly.b32 is a warp-level instruction"),
        ("{ .reg .pred p; setp.gt.f32 p, $1, 0.0; @p bra DONE; }", "bra is control flow"),
        ("AGAIN: mov.f32 $0, $1;", "AGAIN is a label"),
        ("mov.u32 $0, %laneid;", "special register %laneid"),
        ("cvt.rs.f16.f32 $0, $1, $1;", "cvt.rs.f16.f32 is not a form of cvt"),
        ("cvt.rs.satfinite.e4m3x4.f32 $0, {$1, $1}, $1;", "four values as a vector"),
        ("cvt.rs.satfinite.e4m3x4.f32 $0, $1, $1;", "four values as a vector"),
        ("fma.rz.bf16x2 $0, $1, $1, $1;", "fma.rz.bf16x2 is not a form"),  # ptxas takes it, and a GPU rounds wrongly
        ("tahn.approx.f32 $0, $1;", "Did you mean tanh"),
        ("tanh.f32 $0, $1;", "nearest are tanh.approx.f32"),
        ("add.f32 $0, $1;", "takes 3 operands, not 2"),
        ("add.f32 $0, $1, $3;", r"there is no \$3"),
        ("add.f32 %0, %1, %1;", r"Operands are written \$0"),
        ("add.f32 $0, $1, 1;", "Write 1.0"),
        ("add.f64 $0, $1, $1;", r"needs 64 bits \(.f64\) in \$1, which has 32"),
        ("{ .reg .u32 t; add.f32 t, $1, $1; }", "cannot use the .u32 register t as .f32"),
        ("add.f32 $1, $0, $0;", r"\$0 is read before it is written"),
        ("{ { .reg .b32 t; mov.b32 t, $1; } mov.b32 $0, t; }", "t is not declared here"),
        ("mov.f32 $0, $1", "expected ';', but found the end"),
        ("// nothing", r"\$0 is never written"),
        ("mov.f32 $0, $1; /* open", "comment never ends"),
        ("mov.b32 $0, 1 / 0;", "has no value"),
        ("{" * 1000, "nested more than 64 deep"),
        ("mov.b32 $0, " + "(" * 1000, "nested more than 64 deep"),
        (" " * 300_000, "the limit is 200,000"),
        ("{ .reg .pred p; setp.gt.f32 p, $1, 0.0; @p mov.f32 $0, $1; }", "only written under a predicate"),
    ],
    ids=lambda value: value[:30],
)
def test_what_cannot_be_evaluated_is_refused_by_name(asm, says):
    with pytest.raises(PtxError, match=says):
        evaluate(asm, "=f,f", [X], F32)


def test_an_error_quotes_its_line():
    with pytest.raises(PtxError) as caught:
        evaluate("mov.f32 $0, $1;\n  /* two\nlines */ sqrt.f32 $0, $0;  // here", "=f,f", [X], F32)
    assert re.fullmatch(r"PTX line 3: sqrt\.f32 is not a form .*\n    lines \*/ sqrt.*here", str(caught.value))


@pytest.mark.parametrize(
    ("constraints", "x", "pack", "says"),
    [
        ("=f,f", X.double(), 1, r"\$1 has 32 bits, but with pack=1 it gets 64 bits of float64"),
        ("=f,f", X.half(), 1, "it gets 16 bits of float16"),
        ("=r,r,h,h", X.half(), 2, "list 1 output registers, but with pack=2"),
        ("f,=f", X, 1, "List the outputs"),
        ("=f,q", X, 1, "Cannot use the constraint 'q'"),
        ("=f,f", X, 0, "pack=0"),
        ("=r,r", X.to(torch.int8), 1, "upper bits of an input that is narrower than its register"),
        ("=f,f", X.to("meta"), 1, "takes CPU tensors"),
    ],
)
def test_operands_must_fit_their_registers(constraints, x, pack, says):
    with pytest.raises(PtxError, match=says):
        evaluate("mov.b32 $0, $1;", constraints, [x], F32, pack)


def test_inputs_broadcast_and_a_last_pack_may_be_short():
    a, b = torch.randn(3, 1).half(), torch.randn(10).half()[::2]
    (total,) = evaluate("add.f16x2 $0, $1, $2;", "=r,r,r", [a, b], [torch.float16], pack=2)
    assert torch.equal(total, a + b)
    for shape in ((), (0, 3), (70_001,)):
        x = torch.randn(shape)
        assert torch.equal(evaluate("neg.f32 $0, $1;", "=f,f", [x], F32)[0], -x)


def test_malformed_text_gets_only_clear_errors():
    rng, outcomes = random.Random(0), []
    junk = [*'{}()<>[],;:@!|$%._-~"\\\n\0é٣', "/*", "//", "$9", "0f", "0x", "1e999", "9" * 30, ".reg", ".v4", ".pred"]
    programs = [re.findall(r"[\w$%]+|\s+|.", case.asm) for case in PROGRAMS]
    for _ in range(4000):
        case = PROGRAMS[number := rng.randrange(len(PROGRAMS))]
        pieces = list(programs[number])
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(pieces) + 1)
            pieces[at : at + rng.choice([0, 1, 1, 4])] = rng.choices(rng.choice([junk, *programs]), k=rng.randint(0, 2))
        inputs = [torch.ones(4, dtype=getattr(torch, name)) for name in case.dtypes[len(case.outputs) :]]
        try:
            evaluate("".join(pieces), case.constraints, inputs, [getattr(torch, d) for d in case.outputs], case.pack)
            outcomes.append("ran")
        except PtxError as error:
            assert re.match(r"PTX line \d+: |The result of this PTX", str(error)) and len(str(error)) < 500
            outcomes.append("refused")
    assert 100 < outcomes.count("ran") < 1000


def test_approximate_instructions_are_named_but_not_from_comments():
    asm = "// ex2.approx.f32\n div.full.f32 $0, $1, $1; rcp.rn.f32 $0, $0; tanh.approx.f32 $0, $0;"
    assert approximate_instructions(asm) == ("div.full.f32", "tanh.approx.f32")


def test_an_asm_op_needs_no_reference_on_the_cpu():
    toward_zero = tk.inline_asm("add.rz.f32 $0, $1, $2;")
    a, b = torch.tensor([1.0, -1.0, 1.0]), torch.tensor([-1e-9, 1e-9, 1e-9])
    expected = torch.tensor([1 - 2**-24, -1 + 2**-24, 1.0])
    assert torch.equal(toward_zero(a, b), expected)
    assert torch.equal(torch.compile(toward_zero, fullgraph=True)(a, b), expected)


def test_fp4_rounds_to_nearest_even_and_saturates():
    asm = "{ .reg .b8 t; cvt.rn.satfinite.e2m1x2.f32 t, $1, $2; cvt.rn.f16x2.e2m1x2 $0, t; }"
    x = torch.tensor([0.25, 0.26, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 5.1, 100.0, math.inf])
    (pairs,) = evaluate(asm, "=r,f,f", [x, -x], [torch.int32])
    lower, upper = pairs.view(torch.float16).view(-1, 2).T
    assert upper.tolist() == (-lower).tolist() == [0, 0.5, 1, 1, 2, 2, 4, 4, 6, 6, 6]


@pytest.mark.parametrize(("kind", "largest", "step"), [("e2m3x2", 7.5, 0.125), ("e3m2x2", 28, 0.0625)])
def test_fp6_has_the_ranges_of_the_mx_formats(kind, largest, step):
    asm = f"{{ .reg .b16 t; cvt.rn.satfinite.{kind}.f32 t, $1, $2; cvt.rn.f16x2.{kind} $0, t; }}"
    (pair,) = evaluate(asm, "=r,f,f", [torch.tensor([-1e9]), torch.tensor([step * 0.6])], [torch.int32])
    assert pair.view(torch.float16).tolist() == [step, -largest]


def test_block_scales_are_powers_of_two():
    x = torch.tensor([1.0, 1.01, 0.3, 0.0, 3e38])
    (up,) = evaluate("cvt.rp.satfinite.ue8m0x2.f32 $0, 0.0, $1;", "=h,f", [x], [torch.int16])
    assert up.to(torch.uint8).view(torch.float8_e8m0fnu).double().tolist() == [1, 2, 0.5, 2.0**-127, 2.0**127]
    (back,) = evaluate("cvt.rn.bf16x2.ue8m0x2 $0, $1;", "=r,h", [up], [torch.int32])
    assert back.view(torch.bfloat16)[::2].tolist() == [1, 2, 0.5, 2.0**-127, 2.0**127]


def test_f32_pairs_and_three_way_extremes():
    a, b, c = torch.randn(3, 8)
    (pairs,) = evaluate("mul.rn.f32x2 $0, $1, $2;", "=l,l,l", [a.view(torch.int64), b.view(torch.int64)], [torch.int64])
    assert torch.equal(pairs.view(torch.float32), a * b)
    (top,) = evaluate("max.abs.f32 $0, $1, $2, $3;", "=f,f,f,f", [a, b, c], F32)
    assert torch.equal(top, torch.stack([a, b, c]).abs().amax(0))
