"""Index arithmetic that repeats from plane to plane is done once for several planes."""

import ast
import math

import sympy

from toolkit.autotune.rewrites.analysis import need_plain
from toolkit.autotune.rewrites.kernel import Kernel, need, rewrite
from toolkit.autotune.rewrites.memory import Quotient, Remainder, accesses, index, symbol
from toolkit.autotune.rewrites.seeds import powers
from toolkit.autotune.rewrites.syntax import (
    calls,
    expression,
    find,
    integer,
    match,
    reads,
    renamed,
    replaced,
    statements,
    text,
    writes,
)

_LEAST_SHARED_OPERATIONS = 12


@rewrite
def share_planes(kernel: Kernel) -> None:
    """Gives a thread the same place in several planes, so that they share its index arithmetic and its weights."""
    need_plain(kernel)
    need(kernel.kind == "pointwise" and kernel.tunables == ["XBLOCK"], "a pointwise kernel with one axis")
    length = need(kernel.size("xnumel"), "a fixed size")
    usual = match("xoffset + tl.arange(0, XBLOCK)[:]", kernel.definition("xindex")) is not None
    need(usual and text(kernel.definition("xoffset") or ast.Pass()) == "tl.program_id(0) * XBLOCK", "the usual index")
    plane, steps = _planes(kernel)
    everything = accesses(kernel)
    need([a.is_store for a in everything] == sorted(a.is_store for a in everything), "all loads ahead of the stores")
    moving = {a.statement: step for a in everything if (step := _step(kernel, a.offset, plane))}
    need(all(a.statement in moving for a in everything if a.is_store), "stores that move with the plane")
    _need_only_in_addresses(kernel, steps)
    varying = kernel.downstream(set().union(*map(writes, moving)))
    repeated = [s for s in kernel.body if s in moving or reads(s) & varying]
    shared = [s for s in kernel.body if s not in repeated and any(n.startswith("tmp") for n in writes(s))]
    work = [s for s in shared if not calls(s, "tl.full")]
    need(len(work) >= _LEAST_SHARED_OPERATIONS, "enough arithmetic that all planes share")
    need(length % plane == 0 and plane >= 16, "whole planes of some size")
    count = math.gcd(length // plane, 8 if len(moving) <= 6 else 4)
    need(count > 1, "an even number of planes")

    for statement in repeated:
        copies = [renamed(statement, {name: f"{name}_{n}" for name in varying}) for n in range(count)]
        for n, copy in enumerate(copies):
            if statement in moving and n:
                (call,) = calls(copy, "tl.load", "tl.store")
                call.args[0] = expression(f"{text(call.args[0])} + {n * moving[statement]}")
        kernel.splice(statement, copies)
    # The grid stays as it is: a program has 1 / count of the lanes, and does each in count planes.
    replaced(ast.Module(kernel.body, []), lambda node: "XLANES" if text(node) == "XBLOCK" else None)
    ((old, _),) = find("xindex = $value", kernel.body)
    kernel.splice(
        old,
        f"""
        xplace = xoffset + tl.arange(0, XLANES)
        xindex = xplace // {plane} * {count * plane} + xplace % {plane}
        """,
    )
    head = f"tl.static_assert(XBLOCK >= {count} and XBLOCK <= 4096)\nXLANES: tl.constexpr = XBLOCK // {count}"
    need(length + count * (plane + 4096) < 2**31, "offsets that fit in 32 bits")
    kernel.body[:0] = statements(head)
    kernel.axes["XBLOCK"] = powers(32 * count, 4096)
    tiles = ((2, 4), (4, 4), (4, 2), (2, 8), (1, 4), (8, 2))
    kernel.seeds = [{"XBLOCK": 32 * warps * each * count, "num_warps": warps} for each, warps in tiles]


def _planes(kernel: Kernel) -> tuple[int, set[str]]:
    """The least period of all the indices that wrap around, and the names of those that do not."""
    plane, growing = 1, {"xindex"}
    for statement, holes in find("$name = $value", kernel.body):
        if "xindex" not in reads(statement) or text(statement) == "xmask = xindex < xnumel":
            continue
        value = holes["value"]
        forms = ("xindex // $a % $b", "xindex % $b", "xindex // $a", "xindex")
        numbers = need([found for form in forms if (found := match(form, value)) is not None], "plain indices")[0]
        plane = math.lcm(plane, math.prod(need(integer(n), "fixed sizes") for n in numbers.values()))
        if "b" not in numbers:
            growing |= writes(statement)
    return plane, growing


def _step(kernel: Kernel, offset: ast.expr, plane: int) -> int:
    """By how much an offset grows from one plane to the next, apart from the temporaries in it."""
    x, turn = symbol("xindex"), symbol("turn")
    before = index(kernel, offset)
    moved = {x: x + plane * turn}
    for part in before.atoms(Quotient, Remainder):
        top, bottom = part.args
        if top == x and bottom.is_Integer and plane % bottom == 0:
            moved[part] = part + (plane // bottom * turn if part.func == Quotient else 0)
        elif part.func == Remainder and top.func == Quotient and top.args[0] == x:
            period = top.args[1] * bottom
            if period.is_Integer and plane % period == 0:
                moved[part] = part
    step = sympy.expand((before.xreplace(moved) - before) / turn)
    need(step.is_Integer, "addresses that grow evenly with the plane")
    return int(step)


def _need_only_in_addresses(kernel: Kernel, growing: set[str]) -> None:
    for statement in kernel.body:
        rest = renamed(statement, {})
        found = calls(rest, "tl.load", "tl.store")
        for call in found:
            call.args[0] = ast.Constant(0)
        need(len(found) <= 1, "one access a statement")
        is_index = bool(writes(statement)) and all(name.startswith("x") for name in writes(statement))
        need(not reads(rest) & (growing - {"xindex"} if is_index else growing), "a plane's number in addresses alone")
