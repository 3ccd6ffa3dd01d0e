"""Forms with no recording from a GPU, against exact arithmetic, torch's dtypes and the assembler."""

import bisect
import math
import re
import subprocess
from fractions import Fraction

import pytest
import torch

from toolkit._seam.triton import assembler
from toolkit.emulator.ptx import evaluate
from toolkit.emulator.ptx.forms import QUAD, WIDTHS, all_forms


def every(dtype):
    bits = torch.arange(1 << 8 * dtype.itemsize).to({1: torch.uint8, 2: torch.int16}[dtype.itemsize])
    return bits.view(dtype)


def magnitudes(exponent_bits, mantissa_bits):
    """The values of an MX format with no infinity or NaN, in the order of their codes."""
    bias, steps = 2 ** (exponent_bits - 1) - 1, 2**mantissa_bits
    return [(bool(e) + m / steps) * 2.0 ** (max(e, 1) - bias) for e in range(2**exponent_bits) for m in range(steps)]


def finite_magnitudes(dtype):
    values = every(dtype).double()
    return values[values.isfinite() & ~values.signbit()].tolist()


GRIDS = {"e2m1": magnitudes(2, 1), "e2m3": magnitudes(2, 3), "e3m2": magnitudes(3, 2)}
GRIDS |= {"e4m3": finite_magnitudes(torch.float8_e4m3fn), "e5m2": finite_magnitudes(torch.float8_e5m2)}
HALVES = {"f16": torch.float16, "bf16": torch.bfloat16}
SIGNS = {"e2m1": 8, "e2m3": 32, "e3m2": 32, "e4m3": 128, "e5m2": 128}


def random_words(count, seed=0):
    return torch.randint(2**32, (count,), generator=torch.Generator().manual_seed(seed))


def stochastic_code(grid, value, random):
    below = bisect.bisect_right(grid, abs(value)) - 1
    if below == len(grid) - 1:
        return below
    low, high = Fraction(grid[below]), Fraction(grid[below + 1])
    return below + ((Fraction(abs(value)) - low) / (high - low) + random >= 1)


def test_ptxas_assembles_every_form(tmp_path):
    tool, architecture, version = assembler.ptxas(100)

    def operand(kind):
        return "{r32, r32, r32, r32}" if kind == QUAD else f"r{WIDTHS[kind]}"

    def ptx_version(form):
        to, source = form.types[0], form.type
        if form.opcode == "cvt" and to == "bf16x2" and source.startswith("e"):
            return 9.2
        return 9.1 if to.startswith("e") and source.endswith("16x2") else 8.7

    forms = [form for form in all_forms() if form.family.blackwell and ptx_version(form) <= float(version)]
    lines = [f"{form.name} {', '.join(map(operand, form.outputs + form.inputs))};" for form in forms]
    head = [f".version {version}", f".target {architecture}", ".address_size 64", ".visible .entry forms() {"]
    registers = [f".reg .b{bits} r{bits};" for bits in (8, 16, 32, 64)]
    (tmp_path / "forms.ptx").write_text("\n".join([*head, *registers, *lines, "ret;", "}"]))
    command = [tool, f"--gpu-name={architecture}", "forms.ptx", "-o", "forms.cubin"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert sum(bool(re.match(r"cvt\.rs", line)) for line in lines) == 18


def test_stochastic_bf16_adds_the_random_bits_to_what_is_cut_off():
    a, b, rbits = (random_words(20_000, seed) for seed in range(3))
    a[:3], rbits[:3] = torch.tensor([0x7F7FFFFF, 0x7F800000, 0x80000000]), 0xFFFFFFFF
    (pairs,) = evaluate("cvt.rs.bf16x2.f32 $0, $1, $2, $3;", "=r,r,r,r", [t.int() for t in (a, b, rbits)], torch.int32)
    lower, upper = pairs.view(torch.bfloat16).view(-1, 2).T
    for got, bits, random in ((upper, a, rbits >> 16), (lower, b, rbits & 0xFFFF)):
        nan = bits.int().view(torch.float32).isnan()
        assert torch.equal(got.isnan(), nan)
        assert torch.equal(got.view(torch.int16)[~nan], ((bits + random) >> 16).short()[~nan])


def test_stochastic_f16_is_unbiased_and_saturates_on_request():
    def convert(value, modifiers=""):
        asm, rbits = f"cvt.rs{modifiers}.f16x2.f32 $0, $1, $1, $2;", torch.arange(2**13, dtype=torch.int32) * 0x10001
        return evaluate(asm, "=r,f,r", [torch.tensor(value), rbits], torch.int32)[0].view(torch.float16).double()

    for value in (1.0, 0.1, -3.14159, 2047.9, 2.75 * 2**-24):
        assert convert(value).mean() == torch.tensor(value).double() and len(convert(value).unique()) <= 2
    assert convert(65520.0).unique().tolist() == [65504, math.inf] and convert(1e6).isinf().all()
    assert convert(-math.inf, ".satfinite").eq(-65504).all() and convert(-0.1, ".relu").eq(0).all()


@pytest.mark.parametrize("kind", GRIDS)
def test_stochastic_quads(kind):
    grid, width, rbits = GRIDS[kind], 4 if kind == "e2m1" else 8, random_words(300)
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(4, 300, generator=generator) * grid[-1] ** (torch.rand(4, 300, generator=generator) * 3 - 2)
    letter, dtype = ("h", torch.int16) if kind == "e2m1" else ("r", torch.int32)
    asm = f"cvt.rs.satfinite.{kind}x4.f32 $0, {{$4, $3, $2, $1}}, $5;"
    (packed,) = evaluate(asm, f"={letter},f,f,f,f,r", [*values, rbits.int()], dtype)
    for got, four, word in zip(packed.tolist(), values.T.tolist(), rbits.tolist(), strict=True):
        text = f"{word:032b}"
        low, high = (text[8:16] + text[24:], text[:8] + text[16:24]) if kind == "e2m1" else (text[16:], text[:16])
        for at, (value, bits) in enumerate(zip(four, (low, low[::-1], high, high[::-1]), strict=True)):
            expected = stochastic_code(grid, value, Fraction(int(bits, 2), 2**16)) + SIGNS[kind] * (value < 0)
            assert (got >> width * at) % 2**width == expected


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("kind", GRIDS)
def test_every_16_bit_value_narrows_to_the_nearest_even_code_and_back(kind, half):
    x, grid = every(HALVES[half]), torch.tensor(GRIDS[kind], dtype=torch.float64)
    x = x[~x.isnan()]
    narrow, wide = f"{kind}x2", f"{half}x2"
    asm = f"{{ .reg .b{WIDTHS[narrow]} t; cvt.rn.satfinite.{narrow}.{wide} t, $1; cvt.rn.{wide}.{narrow} $0, t; }}"
    (got,) = evaluate(asm, "=r,r", [x], x.dtype, pack=2)
    middles, size = (grid[1:] + grid[:-1]) / 2, x.double().abs()
    down, up = torch.bucketize(size, middles), torch.bucketize(size, middles, right=True)
    expected = grid[torch.where(down % 2 == 0, down, up)].copysign(x.double()).to(x.dtype)
    assert torch.equal(got.view(torch.int16), expected.view(torch.int16))


@pytest.mark.parametrize("kind", GRIDS)
def test_widening_multiplies_by_each_e8m0_scale(kind):
    grid, width = torch.tensor(GRIDS[kind], dtype=torch.float64), WIDTHS[kind + "x2"]
    codes, scales = torch.arange(len(grid))[:, None], torch.arange(256)
    pair = codes << width // 2 | codes | SIGNS[kind]
    asm = f"{{ .reg .b{width} t; cvt.u{width}.u32 t, $1; cvt.rn.scaled::n2::ue8m0.bf16x2.{kind}x2 $0, t, $2; }}"
    (got,) = evaluate(asm, "=r,r,h", [pair.int(), (scales << 8 | 126).short()], torch.int32)
    lower, upper = got.view(torch.bfloat16).unflatten(1, (-1, 2)).unbind(-1)
    expected = (grid[:, None] * every(torch.float8_e8m0fnu).double()).bfloat16()
    torch.testing.assert_close(upper, expected, rtol=0, atol=0, equal_nan=True)
    assert lower.eq(-grid[:, None] / 2).all()


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("opcode", ["add", "sub", "fma"])
def test_mixed_precision_rounds_the_exact_result_once(opcode, half):
    generator = torch.Generator().manual_seed(0)
    a, b, c = torch.randn(3, 300, generator=generator) * 2.0 ** torch.randint(-12, 12, (3, 300), generator=generator)
    a, b = a.to(HALVES[half]), b.to(HALVES[half])

    def run(modifiers):
        asm = f"{opcode}{modifiers}.f32.{half} $0, $1, {'$2, ' * (opcode == 'fma')}$3;"
        return evaluate(asm, "=f,h,h,f", [a, b, c], torch.float32)[0]

    nearest, down, up, inward = map(run, (".rn", ".rm", ".rp", ".rz"))
    assert torch.equal(run(".rn.sat"), nearest.clamp(0, 1)) and (down != up).any()
    assert (down.nextafter(up) == up).all() and torch.equal(inward, torch.where(up > 0, down, up))
    for row in zip(*(t.tolist() for t in (a, b, c, nearest, down, up)), strict=True):
        x, y, z, near, low, high = map(Fraction, row)
        exact = {"add": x + z, "sub": x - z, "fma": x * y + z}[opcode]
        assert low == exact == high or low < exact < high
        assert abs(near - exact) == min(exact - low, high - exact)
