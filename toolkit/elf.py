"""Just enough of little-endian 64-bit ELF, the format of both torch's libraries and NVIDIA's binaries."""

import mmap
import struct
from typing import NamedTuple

import numpy as np

SYMBOL_TABLE, EXECUTABLE = 2, 4


class Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int


def sections(image: bytes | mmap.mmap) -> list[Section]:
    (first,), (step, count) = struct.unpack_from("<Q", image, 0x28), struct.unpack_from("<HH", image, 0x3A)
    return [Section(*struct.unpack_from("<IIQQQQI", image, first + i * step)) for i in range(count)]


def symbol_values(image: mmap.mmap, *names: str) -> list[int | None]:
    """Look names up in the static symbol table. None for a name that is not there."""
    found = sections(image)
    table = next((section for section in found if section.kind == SYMBOL_TABLE), None)
    if table is None:
        return [None] * len(names)
    strings = found[table.link]
    layout = np.dtype([("name", "<u4"), ("kind", "<u4"), ("value", "<u8"), ("size", "<u8")])
    symbols = np.frombuffer(image[table.offset : table.offset + table.size], layout)

    def value(name: str) -> int | None:
        at = strings.offset
        while (at := image.find(name.encode() + b"\0", at + 1, strings.offset + strings.size)) > 0:
            if len(values := symbols["value"][symbols["name"] == at - strings.offset]):
                return int(values[0])
        return None

    return [value(name) for name in names]
