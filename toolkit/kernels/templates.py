"""Inductor's matmul and flex attention templates, whose block sizes are constants in the kernel's text."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from toolkit.errors import SeamError

_CONSTANT = re.compile(r"(?m)^    (\w+) : tl\.constexpr = (\w+)$")
_SIZE = re.compile(r"(?m)^    ([A-Z_]+) = (\d+)$")

# family -> the constants that may change, and the sizes that the grid depends on
_FAMILIES = {
    "matmul": (("BLOCK_M", "BLOCK_N", "BLOCK_K", "GROUP_M"), ("M", "N", "K")),
    "flex forward": (("BLOCK_M", "BLOCK_N"), ("Q_LEN", "KV_LEN")),
    "flex backward": (("BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2"), ("Q_LEN", "KV_LEN", "HQ", "HKV")),
}
# These tie the blocks to descriptors, workspaces or another grid.
_ENTANGLED = ("NUM_SMS", "SPLIT_KV", "USE_TMA", "NUM_XCCS")


@dataclass(frozen=True)
class Geometry:
    """A template whose blocks can change. `facts` holds its other integer constants and its static sizes."""

    family: str
    blocks: dict[str, int]
    facts: dict[str, int]

    def programs(self, config: Mapping[str, Any]) -> int:
        """The first dimension of the grid. The others do not depend on the blocks."""

        def tiles(size: str, block: str) -> int:
            return -(-self.facts[size] // config[block])

        if self.family == "matmul":
            return tiles("M", "BLOCK_M") * tiles("N", "BLOCK_N")
        if self.family == "flex forward":
            return tiles("Q_LEN", "BLOCK_M")
        return tiles("Q_LEN", "BLOCK_M2") * (self.facts["HQ"] // self.facts["HKV"]) + tiles("KV_LEN", "BLOCK_N1")


def geometry(source: str) -> Geometry | None:
    """None for a template whose blocks cannot change, such as one with dynamic sizes."""
    words = {"True": "1", "False": "0"}
    found = [(name, words.get(text, text)) for name, text in _CONSTANT.findall(source) + _SIZE.findall(source)]
    facts = {name: int(text) for name, text in reversed(found) if text.isdigit()}
    if any(facts.get(name) for name in _ENTANGLED):
        return None
    for family, (blocks, sizes) in _FAMILIES.items():
        if facts.keys() >= {*blocks, *sizes}:
            return Geometry(family, {name: facts.pop(name) for name in blocks}, facts)
    return None


def with_blocks(source: str, blocks: Mapping[str, int]) -> str:
    """The template's text with other block sizes, in the kernel and in its helpers."""

    def changed(line: re.Match[str]) -> str:
        return f"    {line[1]} : tl.constexpr = {int(blocks[line[1]])}" if line[1] in blocks else line[0]

    return _CONSTANT.sub(changed, source)


def with_programs(source: str, count: int) -> str:
    """The template's text with the first dimension of its grid fixed, where the wrapper would pass it."""
    text, places = re.subn(r"('fixed_grid': \[)[^,\]]+", rf"\g<1>{count}", source)
    if places != 1:
        raise SeamError("This template does not state its grid as the toolkit expects. Use a supported torch.")
    return text
