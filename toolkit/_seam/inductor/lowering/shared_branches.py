"""In Inductor's kernel for a list of tensors, branches that differ only in their tensor become calls of one function.

With a copy of a long computation for each tensor, the kernel takes 20 s to compile.
"""

import re
import textwrap
from collections import Counter
from typing import NamedTuple

_BRANCH = re.compile(r"(?m)(?<=:\n)( {8}pid_offset = .*\n)((?: {8}.*\n)+)")
_LENGTH = re.compile(r"(?m)^ {8}xnumel = (\d{1,9})\n")
_SEED_OFFSET = re.compile(r"tl\.full\(\[1\], (\d{10,}), tl\.int64\)")
_NUMBERED = re.compile(r"\b(tmp|x|y)\d+\b")
# Some versions mask a scalar, and all that follows from it is then computed for each element.
_MASKED_SCALAR = re.compile(r"( {8}(\w+) = tl\.broadcast_to\(\w+, \[XBLOCK\]\)\n {8}\w+ = )tl\.where\(xmask, \2, \S+\)")


class _Body(NamedTuple):
    """Triton gives a function what all of its callers guarantee, so an odd length must not share one."""

    text: str
    parameters: tuple[str, ...]
    is_aligned: bool


def share_branches(source: str) -> str:
    """A branch that is like no other stays where it is."""
    source = _MASKED_SCALAR.sub(r"\1\2", source)
    start, end = source.index("@triton_heuristics."), source.rindex("@triton.jit")
    preamble = _BRANCH.split(source[end:])[0]
    outer = {"pid_offset", *re.findall(r"(\w+)(?: ?: tl\.constexpr)?(?:,|\):| =)", preamble)}
    bodies = {found[2]: _body(found[2], outer) for found in _BRANCH.finditer(source)}
    counts = Counter(bodies[found[2]][0] for found in _BRANCH.finditer(source))
    names = {body: f"branch_{place}" for place, body in enumerate(body for body in counts if counts[body] > 1)}

    def call(found: re.Match[str]) -> str:
        body, arguments = bodies[found[2]]
        return f"{found[1]}        {names[body]}({', '.join(arguments)})\n" if body in names else found[0]

    functions = [
        f"@triton.jit(noinline=True)\ndef {name}({', '.join(body.parameters)}):\n{body.text}\n"
        for body, name in names.items()
    ]
    return source[:start] + "".join(functions) + _BRANCH.sub(call, source[start:])


def _body(text: str, outer: set[str]) -> tuple[_Body, list[str]]:
    """A branch under names that do not depend on its place, and what to call it with."""
    given: dict[str, str] = {}
    if length := _LENGTH.search(text):
        text, given["xnumel"] = text.replace(length[0], ""), f"tl.full([], {length[1]}, tl.int32)"

    def parameter(argument: str, stem: str) -> str:
        name = next((name for name in given if given[name] == argument), f"{stem}_{len(given)}")
        given[name] = argument
        return name

    def outer_name(found: re.Match[str]) -> str:
        if found[0] in outer and not found[0][-1].isdigit():
            given[found[0]] = found[0]
        elif found[0] in outer:
            return parameter(found[0], found[0].rstrip("_0123456789"))
        return found[0]

    text = re.sub(r"(?<![\w.%$])[A-Za-z]\w*", outer_name, text)
    text = _SEED_OFFSET.sub(lambda found: parameter(f"tl.full([], {found[1]}, tl.int64)", "offset"), text)
    local: dict[str, str] = {}
    text = _NUMBERED.sub(lambda found: local.setdefault(found[0], f"{found[1]}{len(local)}"), text)
    parameters = tuple(name + ": tl.constexpr" * name.isupper() for name in given)
    is_aligned = length is not None and int(length[1]) % 16 == 0
    return _Body(textwrap.indent(textwrap.dedent(text), "    "), parameters, is_aligned), [*given.values()]
