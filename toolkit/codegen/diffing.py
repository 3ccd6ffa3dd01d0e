"""`tk.diff`: two compilations side by side, or each winner of a tuning beside the default that it replaces."""

import ast
import difflib
import os
import re
from collections import Counter
from typing import Any

from toolkit.codegen import output_code
from toolkit.codegen.compilation import Compilation
from toolkit.codegen.kernel import EditedKernel, Kernel, complete
from toolkit.codegen.profile_diff import between_profiles, settings_of
from toolkit.errors import ToolkitError
from toolkit.records.compilation import CompilationRecord, unified_diff
from toolkit.records.difference import Difference, KernelChange, changes_between
from toolkit.records.kernel import KernelRecord
from toolkit.records.profile import ProfileRecord
from toolkit.records.tuning import DEFAULT, Finalist, KernelTuning, TuningRecord
from toolkit.views import compilation as views
from toolkit.views.plain import size
from toolkit.views.tuning import origin, time_us

# Kernels less alike than this are reported as one removed and one added.
_ALIKE = 0.4
_OP_VERSION = re.compile(r"_[0-9a-f]{10}(?![0-9a-z])")  # a toolkit op's name ends in a digest of its definition
_NUMBERED = re.compile(r"(?<![A-Za-z0-9])(tmp|in_out_ptr|in_ptr|out_ptr|ks|r\d_|[xyz])(\d+)(?![A-Za-z0-9])")


def diff(before: Any, after: Any = None) -> Difference:
    """Compare two compilations, kernels or profiles, or a tuning's winners with its defaults. A path stands for one.

    >>> tk.diff(tk.inspect(fn, x, target="a100"), tk.inspect(fn, x, target="h100"))
    >>> tk.diff(tk.tune(fn, x))
    >>> tk.diff(kernel.edit(source))
    """
    if after is None and isinstance(before, EditedKernel):
        before, after = before.original, before
    if after is None:
        return against_defaults(_opened(before))
    if isinstance(before, Kernel) and isinstance(after, Kernel):
        complete([before]), complete([after])  # type: ignore[func-returns-value]
        changed = _compare(before.record, after.record)
        context = changes_between({"card": before.target}, {"card": after.target})
        return Difference(before.name, after.name, context, (), (changed,) if changed else (), int(not changed))
    sides = [_opened(before), _opened(after)]
    profiles = [record for side in sides if isinstance(record := getattr(side, "record", side), ProfileRecord)]
    if len(profiles) == 2:
        return between_profiles(*profiles)
    old, new = map(_record, sides)
    changes = [_compare(*pair) for pair in _pair(old.kernels, new.kernels)]
    return Difference(
        old.function,
        new.function,
        changes_between(_context(old), _context(new)),
        changes_between(_structure(old), _structure(new), absent="0"),
        tuple(change for change in changes if change),
        changes.count(None),
    )


def _opened(side: Any) -> Any:
    return output_code.read(side) if isinstance(side, (str, os.PathLike)) else side


def _record(found: Any) -> CompilationRecord:
    if isinstance(found, Compilation):
        return found.completed()
    if not isinstance(found, CompilationRecord):
        raise ToolkitError(
            f"diff compares two results of tk.inspect, two of tk.profile, or two kernels, not a {type(found).__name__}."
        )
    return found


def _context(c: CompilationRecord) -> dict[str, str]:
    return {"card": c.platform.card, "torch": c.platform.torch, "Triton": c.platform.triton, **settings_of(c)}


def _structure(c: CompilationRecord) -> dict[str, Any]:
    return {
        **Counter(f"{graph.direction} graphs" for graph in c.graphs),
        "graph breaks": len(c.graph_breaks),
        "kernels": len(c.kernels),
        "launches": sum(len(kernel.launches) for kernel in c.kernels),
        "bytes moved": f"{views.total_bytes(c):,}",
        **Counter(f"calls to {call.name}" for graph in c.graphs for call in graph.extern_calls),
        **Counter(f"{finding.code} findings" for finding in c.findings),
    }


def normalised(kernel: KernelRecord) -> str:
    """The source with the kernel's name gone, and numbered names renumbered in order of appearance."""
    numbers: dict[str, dict[str, int]] = {}

    def renumber(found: re.Match[str]) -> str:
        known = numbers.setdefault(found[1], {})
        return f"{found[1]}{known.setdefault(found[2], len(known))}"

    source = kernel.source.replace(f"def {kernel.function}(", "def kernel(", 1)
    source = _OP_VERSION.sub("", source)
    return source if kernel.kind == "hand_written" else _NUMBERED.sub(renumber, source)


def _shape(kernel: KernelRecord) -> list[str]:
    """Lines with no numbers in their temporaries, so that one inserted line does not change all that follow."""
    return re.sub(r"tmp\d+", "tmp", normalised(kernel)).splitlines()


def _source_diff(old: KernelRecord, new: KernelRecord) -> str:
    """Lines are aligned by shape, and a temporary on the right takes the name of the one that it is aligned with."""
    left, right = normalised(old).splitlines(), normalised(new).splitlines()
    names: dict[str, str] = {}
    for a, b, length in difflib.SequenceMatcher(None, _shape(old), _shape(new), autojunk=False).get_matching_blocks():
        for ours, theirs in zip(left[a : a + length], right[b : b + length], strict=True):
            first, second = (
                re.findall(r"tmp\d+", line.partition(" = ")[0] * (" = " in line)) for line in (ours, theirs)
            )
            for name, other in zip(first, second, strict=True):
                if name not in names.values():
                    names.setdefault(other, name)
    fresh: dict[str, str] = {}

    def rename(found: re.Match[str]) -> str:
        return names.get(found[0]) or fresh.setdefault(found[0], f"new{len(fresh)}")

    if left == right:
        return ""
    return str(unified_diff("\n".join(left), re.sub(r"tmp\d+", rename, "\n".join(right)), context=1))


def _pair(old: tuple[KernelRecord, ...], new: tuple[KernelRecord, ...]) -> list[tuple[Any, Any]]:
    """Equal sources pair first, in order. The rest pair by how many lines and ops they share."""
    unpaired: dict[str, list[int]] = {}
    for at, kernel in enumerate(new):
        unpaired.setdefault(normalised(kernel), []).append(at)
    partner = {i: same.pop(0) for i, kernel in enumerate(old) if (same := unpaired.get(normalised(kernel)))}
    lefts = {i: _traits(kernel) for i, kernel in enumerate(old) if i not in partner}
    rights = {j: _traits(new[j]) for places in unpaired.values() for j in places}
    scores = [(-_likeness(a, b), abs(i - j), i, j) for i, a in lefts.items() for j, b in rights.items()]
    for score, _, i, j in sorted(scores):
        only_pair = len(scores) == 1
        if (-score >= _ALIKE or only_pair) and i not in partner and j in rights:
            partner[i] = j
            del rights[j]
    pairs = [(kernel, new[partner[i]] if i in partner else None) for i, kernel in enumerate(old)]
    return pairs + [(None, new[j]) for j in sorted(rights)]


def _traits(kernel: KernelRecord) -> tuple[set[str], set[str]]:
    return set(_shape(kernel)), {origin.decomposed_from or origin.op for origin in kernel.origins}


def _likeness(first: tuple[set[str], ...], second: tuple[set[str], ...]) -> float:
    return sum(len(a & b) / max(len(a | b), 1) for a, b in zip(first, second, strict=True)) / len(first)


def _figures(kernel: KernelRecord) -> dict[str, Any]:
    row = views.kernel_row(kernel)
    figures = {name.replace("_", " "): row[name] for name in ("kind", "launches", "grid", "registers", "spills")}
    figures |= {"bytes moved": f"{kernel.bytes_moved:,}", "load bytes": row["load_bytes"], "findings": row["findings"]}
    if kernel.binary:
        figures |= {"shared memory": size(kernel.binary.shared_bytes), "occupancy": f"{row['occupancy']:.0%}"}
    signature = [f"{a.type}{':16' * a.divisible_by_16}" for a in kernel.arguments if a.type != "constexpr"]
    return {**figures, **kernel.config, "signature": ", ".join(signature)}


def _compare(old: KernelRecord | None, new: KernelRecord | None) -> KernelChange | None:
    if old is None or new is None:
        return KernelChange(old.name if old else None, new.name if new else None)
    changes, source = changes_between(_figures(old), _figures(new)), _source_diff(old, new)
    return KernelChange(old.name, new.name, changes, source) if changes or source else None


def against_defaults(tuning: Any) -> Difference:
    record = getattr(tuning, "record", tuning)
    if not isinstance(record, TuningRecord):
        raise ToolkitError(f"diff takes two compilations or one tuning, not one {type(tuning).__name__}.")
    if record.basis == "compiled":
        raise ToolkitError("This tuning was compiled for a target, so nothing won. Tune on a GPU.")
    changes = tuple(filter(None, map(_winner_change, sorted(record.used, key=time_us, reverse=True))))
    shape = changes_between({"code shape": DEFAULT}, {"code shape": record.code_shape})
    return Difference(record.name, "its winners", (), shape, changes, len(record.used) - len(changes), origin(record))


def _winner_change(kernel: KernelTuning) -> KernelChange | None:
    if kernel.winner is None or kernel.winner is kernel.baseline:
        return None
    old = _finalist_figures(kernel, kernel.baseline) if kernel.baseline else {}
    source = unified_diff(_tidy(kernel.source), _tidy(kernel.winning_source or kernel.source), context=1)
    return KernelChange(
        kernel.name, kernel.name, changes_between(old, _finalist_figures(kernel, kernel.winner)), str(source)
    )


def _finalist_figures(kernel: KernelTuning, one: Finalist) -> dict[str, Any]:
    trial = next((t for t in kernel.trials if (t.variant, t.config) == (one.variant, one.config)), None)
    return {
        "time": f"{one.timing.median_us:.1f} µs",
        "variant": one.variant,
        **one.config,
        **{name.replace("_", " "): getattr(trial, name, None) for name in ("registers", "spills", "load_bytes")},
        "distance from float64": None if one.error is None else f"{one.error:.1e}",
    }


def _tidy(source: str) -> str:
    """A rewrite prints the whole kernel anew, with other brackets and spaces."""
    try:
        return ast.unparse(ast.parse(source))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return source
