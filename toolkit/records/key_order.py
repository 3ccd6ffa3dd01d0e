"""The order of a record's dicts, which JSON does not promise to keep: a sweep's shapes, a table's columns."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any

Keys = tuple[str, ...]

# The order in which the toolkit writes the keys that it chooses itself. Any other key stands at the "*".
_USUAL = (
    *("eager", "cpu", "gpu"),
    *("toolkit", "Python", "torch", "Triton"),
    *("ttir", "ttgir", "llir", "ptx", "amdgcn", "sass"),
    *("backward", "dynamic"),
    *("XBLOCK", "YBLOCK", "ZBLOCK", "R0_BLOCK", "R1_BLOCK", "x", "y", "z", "r0_", "r1_"),
    *("eager_us", "default_us", "max_autotune_us", "toolkit_us", "liger_us", "floor_us"),
    *("toolkit_over_default_x", "toolkit_over_best_x", "max_autotune_s", "toolkit_s", "default_error", "toolkit_error"),
    "*",
    *("num_warps", "num_stages", "num_ctas", "maxnreg"),
)
_LOOPED = ("XBLOCK", "num_warps", "num_stages", "R0_BLOCK", "R0_UNROLL")  # that rewrite appends its settings


def of(record: Any) -> list[Keys]:
    """The keys of each dict in a record, with no list repeated."""

    def walk(value: Any) -> Iterator[Keys]:
        if is_dataclass(value):
            value = [getattr(value, field.name) for field in fields(value)]
        elif isinstance(value, dict):
            yield tuple(value)
            value = list(value.values())
        for item in value if isinstance(value, (tuple, list)) else ():
            yield from walk(item)

    return [keys for keys in dict.fromkeys(walk(record)) if len(keys) > 1]


def restorer(saved: Sequence[Keys], as_written: bool) -> Callable[[Keys], Keys]:
    """A function from a dict's keys, as a file lists them, to the order that they were saved in.

    An older file has no `saved` orders. Unless it is still `as_written`, its keys get the usual order.
    """
    exact, by_members = set(saved), {frozenset(keys): keys for keys in (_LOOPED, *reversed(saved))}

    @cache
    def restore(keys: Keys) -> Keys:
        if keys in exact or (as_written and not saved and not set(keys) <= set(_USUAL)):
            return keys
        return by_members.get(frozenset(keys)) or tuple(sorted(keys, key=_usual_place))

    return restore


def _usual_place(key: str) -> tuple[int, str, str]:
    """Numbers count by value, so that the label "512" comes before "4096"."""
    return _USUAL.index(key if key in _USUAL else "*"), re.sub(r"\d+", lambda digits: digits[0].zfill(20), key), key
