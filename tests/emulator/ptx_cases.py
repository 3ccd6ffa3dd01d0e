"""What is recorded on a GPU: every instruction form that an H100 has, and whole programs, with their inputs."""

import itertools
import json
import lzma
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from toolkit.emulator import floats
from toolkit.emulator.ptx.forms import WIDTHS, all_forms

RECORDING = Path(__file__).parent / "data" / "ptx_h100.xz"
VERSION = 1


class Case(NamedTuple):
    """One call of inline asm. `inputs` names kinds of values; `dtypes` are those of the outputs, then the inputs."""

    name: str
    asm: str
    constraints: str
    inputs: tuple[str, ...]
    dtypes: tuple[str, ...]
    pack: int = 1

    @property
    def outputs(self):
        return self.dtypes[: len(self.dtypes) - len(self.inputs)]


def case_of(form, table="0x96"):
    """A form between the moves that it needs: predicates, bytes and the carry flag cannot be operands of the asm."""
    outputs = [kind.lstrip("|") for kind in form.outputs]
    before, after, places, widths = [], [], [], []
    for i, kind in enumerate([*outputs, *(kind for kind in form.inputs if kind != "imm")]):
        widths.append(max(WIDTHS.get(kind, 1), 16) if kind not in ("pred", "cc") else 32)
        lines, read = (after, False) if i < len(outputs) else (before, True)
        if kind == "pred":
            lines.append(f"setp.ne.b32 p{i}, ${i}, 0;" if read else f"selp.b32 ${i}, 1, 0, p{i};")
        elif kind == "cc":
            lines.append(f"add.cc.u32 t, ${i}, -1;" if read else f"addc.u32 ${i}, 0, 0;")
        elif WIDTHS[kind] == 8:
            lines.append(f"cvt.u8.u16 b{i}, ${i};" if read else f"cvt.u16.u8 ${i}, b{i};")
        places.append(
            None if kind == "cc" else f"p{i}" if kind == "pred" else f"b{i}" if WIDTHS[kind] == 8 else f"${i}"
        )
    sources = list(filter(None, places[len(outputs) :]))
    if "imm" in form.inputs:
        sources.insert(form.inputs.index("imm"), table)
    text = f"{form.name} {'|'.join(filter(None, places[: len(outputs)]))}, {', '.join(sources)};"
    if before or after:
        text = " ".join(["{ .reg .pred p<7>; .reg .b8 b<2>; .reg .b32 t;", *before, text, *after, "}"])
    letters = ["=" * (i < len(outputs)) + {16: "h", 32: "r", 64: "l"}[width] for i, width in enumerate(widths)]
    kinds = tuple({"cc": "pred"}.get(kind, kind) for kind in form.inputs if kind != "imm")
    return Case(form.name, text, ",".join(letters), kinds, tuple(f"int{width}" for width in widths))


def _program(name, asm, constraints, inputs, dtypes, pack=1):
    return Case(f"program: {name}", asm, constraints, tuple(inputs.split()), tuple(dtypes.split()), pack)


PROGRAMS = [
    _program("bytes, 4 a register", "prmt.b32 $0, $1, $2, 0x7531;", "=r,r,r", "u8 u8", "int8 int8 int8", 4),
    _program("halves, 2 a register", "fma.rn.f16x2 $0, $1, $2, $1;", "=r,r,r", "f16 f16", "float16 " * 3, 2),
    _program(
        "halves, 2 registers", "mul.bf16x2 $0, $2, $3; neg.bf16x2 $1, $2;", "=&r,=&r,r,r", "bf16", "bfloat16 " * 2, 4
    ),
    _program(
        "words in pairs",
        "{ .reg .b32 t; sub.s32 t, $2, $3; mov.b32 $1, $2; mov.b32 $0, t; }",
        "=r,=r,r,r",
        "s32",
        "int32 int32",
        2,
    ),
    _program(
        "bytes to two outputs",
        "{ .reg .b8 b<4>; mov.b32 {b0, b1, b2, b3}, $5; mov.b32 $4, {b3, b0, b0, b1};"
        " cvt.rn.f32.s8 $0, b0; cvt.rn.f32.s8 $1, b1; cvt.rn.f32.u8 $2, b2; cvt.rn.f32.u8 $3, b3; }",
        "=f,=f,=f,=f,=r,r",
        "u8",
        "float32 int8 int8",
        4,
    ),
    _program(
        "a byte in a wider register",
        "{ .reg .b16 t; and.b16 t, $1, 0xFF; shr.u16 $0, t, 3; }",
        "=h,h",
        "u8",
        "int8 int8",
    ),
    _program("a half word in a wider register", "bfe.s32 $0, $1, 3, 13;", "=r,r", "s16", "int16 int16"),
    _program("split", "mov.b64 {$0, $1}, $2;", "=r,=r,l", "u64", "int32 int32 int64"),
    _program(
        "join and discard",
        "{ .reg .b16 a, b; mov.b64 {_, a, _, b}, $1; mov.b64 $0, {b, a, 7, b}; }",
        "=l,l",
        "u64",
        "int64 int64",
    ),
    _program(
        "vector register",
        "{ .reg .v2 .b16 v; mov.b32 v, $1; add.s16 v.x, v.x, v.y; mov.b32 $0, v; }",
        "=r,r",
        "b32",
        "int32 int32",
    ),
    _program("tied operand", "mad.lo.s32 $0, $0, $2, 5;", "=r,0,r", "s32 s32", "int32 int32 int32"),
    _program(
        "predicates and blocks",
        """{
            .reg .pred p, q;  // two at once
            .reg .f32 t;
            setp.gtu.f32 p|q, $1, $2;
            @p add.rn.f32 t, $1, 0f3FC00000; /* 1.5 */
            @!p mul.rn.f32 t, $2, -2.5e-1;
            { .reg .f32 t; abs.f32 t, $1; setp.lt.and.f32 q, t, 1.0, !q; }
            selp.f32 $0, t, 0d3FB999999999999A, q;
        }""",
        "=f,f,f",
        "f32 f32",
        "float32 " * 3,
    ),
    _program(
        "literals",
        "{ .reg .b32 %t<2>; add.s32 %t0, ${1}, -010; xor.b32 %t1, %t0, 0b1010 << 4 | ~0xFFFFU;"
        " mad.lo.s32 $0, %t1, -7 / 2, 2 + 3 * 4; }",
        "=r,r",
        "s32",
        "int32 int32",
    ),
    _program("f64 literals", "fma.rn.f64 $0, $1, 0.1, 0f3DCCCCCD;", "=d,d", "f64", "float64 float64"),
    _program(
        "cvt extends into a wide register",
        "cvt.rni.s8.f32 $0, $2; cvt.u8.s16 $1, $3;",
        "=&r,=&r,f,r",
        "f32 s32",
        "int32 int32 float32 int32",
    ),
    _program(
        "cvt reads a wide register",
        "{ .reg .b32 t; cvt.f32.f16 t, $1; cvt.rz.f16.f32 $0, t; }",
        "=r,r",
        "f16x2",
        "int32 int32",
    ),
    _program(
        "128-bit difference",
        "{ .reg .b64 t; sub.cc.u64 t, $2, $3; subc.u64 $1, $3, $2; mov.b64 $0, t; }",
        "=&l,=&l,l,l",
        "u64 u64",
        "int64 " * 4,
    ),
    _program(
        "int4 to bf16",
        "{ .reg .b32 t, k; lop3.b32 t, $1, 0x000F000F, 0x43004300, (0xF0 & 0xCC) | 0xAA;"
        " mov.b32 k, 0x43084308; sub.bf16x2 $0, t, k; }",
        "=r,r",
        "s16",
        "bfloat16 int16",
        2,
    ),
]


def all_cases():
    forms = [form for form in all_forms() if not form.family.blackwell]
    lop3 = next(form for form in forms if form.name == "lop3.b32")
    tables = [case_of(lop3, table)._replace(name=f"lop3.b32 {table}") for table in ("0", "0xE8", "0x1B", "0xCA", "255")]
    return [*map(case_of, forms), *tables, *PROGRAMS]


_FLOATS = {"f16": floats.F16, "bf16": floats.BF16, "f32": floats.F32, "f64": floats.F64}


def _float_edges(form):
    one, step, infinity = int(form.encode(np.ones(1))[0]), 1 << form.mantissa_bits, form.largest + 1
    core = [0, 1, step - 1, step, one, one - 1, one + step // 2, form.largest, infinity, infinity + 1, form.nan - 4]
    limits = [2.0**e for e in (7, 8, 15, 16, 31, 32, 63, 64, 126, 127, 128, -6, -9, -10, -14, -16, -17, -24, -25)]
    limits += [2.0**e for e in (-126, -133, -134, -149, -150)] + [0.5, 2.5, 3.5, 127.5, 255.5, 448, 464, 57344, 61440]
    limits += [65504, 65520, 32767.5, 3.3895313892515355e38, 3.39617752923046e38, 3.4028235677973366e38]
    limits += [2.0**-126 * (1 - 2.0**-24), 2.0**-126 * (1 - 2.0**-25)]
    limits += [1 + odd * 2.0**-e for e in (3, 4, 8, 11, 24) for odd in (1, 3)]
    near = [int(bits) + nudge for bits in form.encode(np.array(limits)) for nudge in (-1, 0, 1)]
    near += [step + 1, step // 2, 2 * step - 1, form.largest - 1, form.nan, infinity + step // 2]
    return ([bits % form.sign | sign for bits in group for sign in (0, form.sign)] for group in (core, near))


def _kind_values(kind, count, rng):
    """(the edge values that are crossed with each other, more edge values, random values)."""
    if kind == "pred":
        return [0, 1], [], rng.integers(0, 2, count, np.uint64)
    width = WIDTHS[kind]
    noise = rng.integers(0, 2**width, count, np.uint64)
    if kind.endswith("x2") and kind[:-2] in WIDTHS:
        core, more, low = _kind_values(kind[:-2], count, rng)
        high = _kind_values(kind[:-2], count, rng)[2]
        return (
            [a | b << 16 for a, b in zip(core, core[3:] + core[:3], strict=True)],
            [a * 65537 for a in more],
            low | high << 16,
        )
    if kind in _FLOATS:
        form, style = _FLOATS[kind], rng.integers(0, 8, count)
        short = np.round(rng.normal(size=count) * 64) / 16  # few bits, so sums cancel and products tie
        tiny = rng.normal(size=count) * form.smallest_normal * 2
        scaled = rng.normal(size=count) * 2.0 ** np.where(
            style == 3, rng.integers(-30, 66, count), rng.integers(-2, 5, count)
        )
        return *_float_edges(form), np.where(
            style == 0, noise, form.encode(np.select([style == 1, style == 2], [short, tiny], scaled))
        )
    top = 1 << (width - 1)
    core = [
        value % 2**width
        for value in (0, 1, 2, 8, 15, 16, 31, 32, 33, 63, 64, 255, 256, 259, top - 1, top, top + 1, -1, -2)
    ]
    more = [(sign * 2**e + nudge) % 2**width for e in range(width) for sign in (1, -1) for nudge in (-1, 0, 1)]
    more = more[:: max(width // 16 - 1, 1) | 1] if width > 8 else list(range(256))
    more += [(2**e + 2 ** (e - p) + n) % 2**width for e in (26, 30, 62) for p in (8, 11, 24) for n in (0, 1)]
    style = rng.integers(0, 4, count)
    short = noise >> rng.integers(0, width, count, np.uint64)
    return core, more, np.select([style == 0, style == 1], [noise % np.uint64(40), short], noise)


@np.errstate(all="ignore")
def values(kinds, count):
    """Inputs as uint64 bit patterns: every pair of edge values, more edge values, then random ones."""
    rng = np.random.default_rng(zlib.crc32(" ".join(kinds).encode()))
    cores, mores, columns = zip(*(_kind_values(kind, count, rng) for kind in kinds), strict=True)
    rows = [[*pair, *(core[rng.integers(len(core))] for core in cores[2:])] for pair in itertools.product(*cores[:2])]
    for i, more in enumerate(mores if len(kinds) == 1 or kinds[0] not in _FLOATS else mores[:2]):
        chosen = more if len(kinds) == 1 else [more[j] for j in rng.permutation(len(more))[: count // 12]]
        rows += [
            [value if j == i else column[-1 - n] for j, column in enumerate(columns)] for n, value in enumerate(chosen)
        ]
    table = np.stack(columns).astype(np.uint64)
    table[:, : len(rows)] = np.array(rows, np.uint64).T[:, :count]
    if len(kinds) == 3 and kinds[0] in _FLOATS and len(set(kinds)) == 1:  # an addend that all but cancels the product
        form, last = _FLOATS[kinds[0]], slice(-count // 16, None)
        table[2, last] = form.encode(-form.decode(table[0, last].copy()) * form.decode(table[1, last].copy()))
    return table


def as_tensor(bits, dtype):
    dtype = getattr(torch, dtype)
    return torch.from_numpy(bits.astype(f"u{dtype.itemsize}")).view(dtype)


def inputs_of(case, table):
    return [as_tensor(bits, dtype) for bits, dtype in zip(table, case.dtypes[len(case.outputs) :], strict=True)]


def write(path, origin, tables, results):
    """One line of JSON, then each table of inputs and each case's outputs, little-endian, all under xz."""
    count = next(iter(tables.values())).shape[1]
    header = {"version": VERSION, "origin": origin, "count": count, "tables": list(tables), "cases": list(results)}
    arrays = [*tables.values(), *(output for outputs in results.values() for output in outputs)]
    content = b"".join([json.dumps(header).encode(), b"\n", *(array.tobytes() for array in arrays)])
    Path(path).write_bytes(lzma.compress(content, preset=6 if count <= 2048 else 1))


def read(path=RECORDING):
    """(where it was recorded, {case: (input tensors, the bits of each output)})."""
    line, _, content = lzma.decompress(Path(path).read_bytes()).partition(b"\n")
    header, position = json.loads(line), 0
    assert header["version"] == VERSION

    def take(itemsize):
        nonlocal position
        position += itemsize * header["count"]
        return np.frombuffer(content, f"<u{itemsize}", header["count"], position - itemsize * header["count"])

    tables = {tuple(kinds): [take(8) for _ in kinds] for kinds in header["tables"]}
    cases = [Case(*(tuple(item) if isinstance(item, list) else item for item in case)) for case in header["cases"]]
    return header["origin"], {
        case: (inputs_of(case, tables[case.inputs]), [take(getattr(torch, d).itemsize) for d in case.outputs])
        for case in cases
    }
