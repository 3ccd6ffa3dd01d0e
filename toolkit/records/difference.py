"""How two compilations differ."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from toolkit.records.base import Record


@dataclass(frozen=True)
class Change:
    """One figure or setting that is not the same on both sides."""

    what: str
    before: str
    after: str


def changes_between(old: Mapping[str, Any], new: Mapping[str, Any], absent: str = "") -> tuple[Change, ...]:
    """The keys whose values differ. `absent` stands for a value that one side lacks."""
    pairs = {
        key: [absent if side.get(key) is None else str(side[key]) for side in (old, new)] for key in {**old, **new}
    }
    return tuple(Change(key, a, b) for key, (a, b) in pairs.items() if a != b)


@dataclass(frozen=True)
class KernelChange:
    """A kernel that changed, or that only one side has (then `before` or `after` is None).

    `source` is a unified diff with generated names normalised.
    """

    before: str | None
    after: str | None
    changes: tuple[Change, ...] = ()
    source: str = ""


@dataclass(frozen=True, repr=False)
class Difference(Record, kind="difference", version=1):
    """False when both compile to the same code. `context` (GPU, versions, options) does not count toward that.

    `origin` says where any times in it come from.
    """

    before: str
    after: str
    context: tuple[Change, ...]
    structure: tuple[Change, ...]
    kernels: tuple[KernelChange, ...]
    unchanged: int
    origin: str = ""

    @property
    def same(self) -> bool:
        return not self.structure and not self.kernels

    def __bool__(self) -> bool:
        return not self.same
