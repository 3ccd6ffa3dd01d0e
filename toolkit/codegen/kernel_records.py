"""From a kernel's draft and its loaded module to its record."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

from toolkit._seam.inductor import autotuners
from toolkit._seam.inductor.watching.draft import KernelDraft
from toolkit._seam.triton.configs import as_config, config_dict
from toolkit.kernels.generated import GeneratedKernel
from toolkit.records.kernel import Access, Argument, KernelRecord, Origin, Setting
from toolkit.records.tuning import Config

_KINDS = {"user_autotune": "hand_written", "fixed": "fixed_config"}
_ASSIGNED = re.compile(r"\s*(?:_?(tmp\d+)\w*(?:, )?)+ =")


def cpp_record(name: str, graph: str, draft: KernelDraft) -> KernelRecord:
    accesses = tuple(access for access, _, _ in draft.accesses)
    return KernelRecord(
        name,
        "cpp",
        graph,
        (draft.cpp or "").strip("\n"),
        origins=tuple(draft.origins),
        launches=tuple(draft.launches),
        arguments=tuple(draft.declared.values()),
        accesses=accesses,
        bytes_moved=_bytes_moved(accesses, draft.tensor_bytes),
    )


def triton_record(name: str, graph: str | None, draft: KernelDraft, kernel: Any, winner: Any = None) -> KernelRecord:
    """`kernel` has its candidate configs still. `winner` is the config that a GPU launched, if one did."""
    text = GeneratedKernel.of(kernel)
    module, function, source, module_lines = text.text, text.name, text.listing, text.listing_lines
    kind = _kind(kernel, module)
    in_text = text.memory_lines(list(draft.tensor_bytes))
    located = _locate(draft, in_text)
    accesses = tuple(access for access, _ in located)
    configs = tuple(settings(config) for config in kernel.configs)
    config = kernel.configs[0] if winner is None else winner
    searched = len(configs) > 1 or bool(kernel.inductor_meta.get("coordinate_descent_tuning") and kernel.size_hints)
    extra = kernel.inductor_meta.get("extra_launcher_args", ())
    passed = zip(reversed(extra), reversed(draft.call or ()), strict=False)
    sizes = {**draft.sizes, **{key: value for key, value in passed if value is not None}}
    written = {access.argument for access in accesses if access.kind != "load"}
    return KernelRecord(
        name,
        kind,
        graph,
        source,
        function,
        module,
        module_lines,
        tuple(draft.origins),
        _line_origins(source, draft, located, whole=kind in ("template", "hand_written")),
        tuple(draft.launches),
        _arguments(kernel, config, draft, written if kind == "hand_written" else set(kernel.mutated_arg_names)),
        accesses,
        _bytes_moved(accesses, draft.tensor_bytes),
        {key: int(value) for key, value in (kernel.size_hints or {}).items()},
        _hints(kernel, module),
        configs,
        settings(config),
        "only" if not searched and settings(config) == configs[0] else "guessed" if winner is None else "timed",
        sizes,
        grid_for(kernel, config, sizes),
        tuple(draft.guessed),
    )


def winner_record(
    name: str, graph: str, draft: KernelDraft, default: GeneratedKernel, winner: GeneratedKernel, config: Config
) -> KernelRecord:
    """What a tuning launches in the place of Inductor's kernel."""
    launched, rest = winner.configured(config)
    record = replace(triton_record(name, graph, draft, launched.autotuner, as_config(rest)), config_basis="tuned")
    if winner.text == default.text:
        return record
    # What Inductor knew of the accesses need not hold for a rewrite's, which touch the same memory in other ways.
    accesses = tuple(replace(access, obstacle="", remedy="") for access in record.accesses)
    reported = tuple(access for access, _, _ in draft.accesses)
    return replace(record, accesses=accesses, bytes_moved=_bytes_moved(reported, draft.tensor_bytes))


def settings(config: Any) -> dict[str, Setting]:
    values = config_dict(config).items()
    return {key: v if isinstance(v, (int, float, str, type(None))) else str(v) for key, v in values}


def grid_for(kernel: Any, config: Any, sizes: dict[str, int]) -> tuple[int, int, int] | None:
    """None where the grid of a hand-written kernel is known for other configs only."""
    try:
        return autotuners.grid(kernel, config, sizes)
    except (NameError, AssertionError):
        return None


def _kind(kernel: Any, module: str) -> str:
    if kernel.inductor_meta.get("RSPLIT_SIZE"):
        return "mix_order_reduction"
    decorator = re.findall(r"@triton_heuristics\.(\w+)\(", module)[0]
    if "reduction" in decorator and "tl.associative_scan(" in module:
        return "scan"
    return _KINDS.get(decorator, decorator)


def _hints(kernel: Any, module: str) -> tuple[str, ...]:
    decorator = re.findall(r"_hint=((?:Reduction|Tile)Hint\.\w+)", module)
    return (*decorator, *sorted(map(str, kernel.inductor_meta.get("autotune_hints", ()))))


def _arguments(kernel: Any, config: Any, draft: KernelDraft, mutated: set[str]) -> tuple[Argument, ...]:
    meta = kernel.triton_meta
    constants = {**meta["constants"], **config.kwargs}
    arguments = []
    for at, param in enumerate(kernel.fn.params):
        name = param.name
        kind = str(meta["signature"].get(name, "constexpr"))
        known = draft.declared.get(name, Argument(name, kind, "constexpr"))
        divisible = any(list(hint) == ["tt.divisibility", 16] for hint in meta["configs"][0].get((at,), ()))
        one = not param.is_constexpr and type(constants.get(name)) is int and constants[name] == 1
        value = str(constants[name]) if name in constants else known.value
        why_not = "" if divisible or kind == "constexpr" else known.why_not
        role = "size" if one else known.role
        arguments.append(Argument(name, kind, role, value, divisible, one, name in mutated, why_not, known.elements))
    return tuple(arguments)


def _locate(draft: KernelDraft, in_text: list[tuple[Access, str | None]]) -> list[tuple[Access, Origin | None]]:
    """Pair the accesses in the text with those that Inductor reported: loads by variable, the rest in order."""
    waiting = defaultdict(list)
    for access, variable, origin in draft.accesses:
        waiting[access.argument, access.kind, variable].append((access, origin))
    located: list[tuple[Access, Origin | None]] = []
    for seen, variable in in_text:
        if queue := waiting.get((seen.argument, seen.kind, variable if seen.kind == "load" else None)):
            access, origin = queue.pop(0)
            located.append(
                (replace(access, line=seen.line, loop=seen.loop, eviction_policy=seen.eviction_policy), origin)
            )
        else:
            located.append((replace(seen, bytes=draft.tensor_bytes[seen.argument]), None))
    return located


def _bytes_moved(accesses: tuple[Access, ...], tensor_bytes: dict[str, int]) -> int:
    """Each element counts once for being read and once for being written. An atomic does both."""
    touched: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)
    for access in accesses:
        for direction in ("load", "store") if access.kind == "atomic" else (access.kind,):
            touched[access.argument, direction][access.expression] = access.bytes
    return sum(min(sum(parts.values()), tensor_bytes.get(name, 0)) for (name, _), parts in touched.items())


def _line_origins(
    source: str, draft: KernelDraft, located: list[tuple[Access, Origin | None]], whole: bool
) -> tuple[int | None, ...]:
    """A line belongs to the node that made its variable or its store. A template's body belongs to its op."""
    position = {origin.node: at for at, origin in enumerate(draft.origins)}
    by_line = {access.line: origin for access, origin in located if origin}
    op = (
        next((o for o in draft.origins if re.search(r"mm|conv|attention|triton_kernel", o.op)), None) if whole else None
    )
    found = []
    for number, line in enumerate(source.split("\n"), 1):
        named = re.search(r"tmp\d+", line) if _ASSIGNED.match(line) or "device_assert" in line else None
        origin = by_line.get(number) or (draft.variables.get(named[0]) if named else None) or op
        found.append(position.get(origin.node) if origin and line.strip() else None)
    return tuple(found)
